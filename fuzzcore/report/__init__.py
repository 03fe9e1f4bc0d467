"""A campaign as people read it."""
