"""Built-in forms of MODEL."""
