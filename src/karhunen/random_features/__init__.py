"""Random projections and random Fourier features."""

from karhunen.random_features._fourier import RandomFourierFeatures
from karhunen.random_features._projections import GaussianRandomProjection, SparseRandomProjection

__all__ = ["GaussianRandomProjection", "RandomFourierFeatures", "SparseRandomProjection"]
