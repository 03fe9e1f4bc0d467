"""Showing a stored explanation: in words, and as boxes and masks on a seed and its mutant."""
