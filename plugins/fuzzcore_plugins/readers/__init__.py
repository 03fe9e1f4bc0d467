"""Built-in forms of SEEDS."""
