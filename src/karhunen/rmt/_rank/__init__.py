"""Rules that count the principal components that are signal."""
