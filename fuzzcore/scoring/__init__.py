"""`fuzzcore conditions`: scoring a model at each level of some transformations."""
