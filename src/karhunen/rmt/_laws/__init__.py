"""Limiting laws of random matrices, and the limits of a spike."""
