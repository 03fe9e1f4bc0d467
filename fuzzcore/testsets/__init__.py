"""Judging a set of test inputs: its coverage, its ranking and its mutation score."""
