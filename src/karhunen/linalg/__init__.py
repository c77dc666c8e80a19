"""Decompositions written once for every backend. Each accepts leading batch axes."""

from karhunen.linalg._centering import double_center
from karhunen.linalg._eigh import top_eigh
from karhunen.linalg._moments import Moments
from karhunen.linalg._randomized import randomized_svd
from karhunen.linalg._results import SVD, ConvergenceError, Spectrum
from karhunen.linalg._svd import thin_svd

__all__ = [
    "SVD",
    "ConvergenceError",
    "Moments",
    "Spectrum",
    "double_center",
    "randomized_svd",
    "thin_svd",
    "top_eigh",
]
