"""Kernel functions and distances, and their matrices in tiles."""
