"""Searches for the failure nearest to a seed. The built-in mutators and `minimize` share them."""
