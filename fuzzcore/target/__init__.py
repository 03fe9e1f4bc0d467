"""Running the model under test."""
