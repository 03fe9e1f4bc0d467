"""The code that several benchmarks share."""
