"""Principal component analysis."""

from karhunen.pca._pca import PCA

__all__ = ["PCA"]
