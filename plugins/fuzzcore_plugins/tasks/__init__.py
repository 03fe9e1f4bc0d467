"""The built-in tasks, which say what a model's output means."""
