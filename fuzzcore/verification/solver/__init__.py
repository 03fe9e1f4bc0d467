"""Deciding a property of a ReLU network: bounds, branching, and the search for an example."""
