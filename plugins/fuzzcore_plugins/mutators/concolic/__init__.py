"""Concolic generation: choosing an uncovered goal, and solving for an input that reaches it."""
