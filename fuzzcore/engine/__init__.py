"""The fuzzing loop, its queue and findings, and the checks on the components that it calls."""
