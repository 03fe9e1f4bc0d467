"""Finding plugins, and turning names and options into components."""
