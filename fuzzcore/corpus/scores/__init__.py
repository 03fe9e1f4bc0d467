"""Turning the stored scores of `conditions` into its result. This needs no model and no plugin."""
