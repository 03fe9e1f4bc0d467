"""The loop, and the contracts of the components that it drives."""
