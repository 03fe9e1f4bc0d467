"""Built-in coverage criteria."""
