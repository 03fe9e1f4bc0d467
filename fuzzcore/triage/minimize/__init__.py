"""Moving each finding as close to its seed as it will go."""
