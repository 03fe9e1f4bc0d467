"""Gradient steps on surrogates, for a target that gives no gradients."""
