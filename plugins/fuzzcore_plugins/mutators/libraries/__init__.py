"""The attacks of other libraries, as mutators."""
