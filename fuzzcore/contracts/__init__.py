"""Everything that a plugin author reads: the base classes, and the batches that they get."""
