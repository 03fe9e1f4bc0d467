"""Proofs: sweeps of a transformation, and verification of a ball or a property."""
