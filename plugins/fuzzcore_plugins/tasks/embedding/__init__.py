"""The task of a model that returns a vector, by which inputs are matched."""
