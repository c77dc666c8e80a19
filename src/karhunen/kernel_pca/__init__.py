"""Kernel PCA, exact and by the Nyström approximation."""

from karhunen.kernel_pca._exact import KernelPCA
from karhunen.kernel_pca._nystrom import NystromKernelPCA

__all__ = ["KernelPCA", "NystromKernelPCA"]
