"""Turning findings into a more robust model."""
