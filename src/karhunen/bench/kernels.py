"""The named kernels by scikit-learn and SciPy, for the peers and the references."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from sklearn.gaussian_process.kernels import Matern
from sklearn.metrics import pairwise

from karhunen.bench.data import as_dense, compute_median_distance, compute_rbf_gamma

type KernelFunction = Callable[[Any, Any], Any]

SKLEARN_KERNELS = ("rbf", "laplacian", "poly", "polynomial", "sigmoid", "cosine", "linear", "chi2")
NON_NEGATIVE_KERNELS = ("chi2", "tanimoto")
"""The kernels of counts and histograms."""
KERNELS = (*SKLEARN_KERNELS, "matern", "tanimoto")


def make_kernel(name: str, gamma: float) -> KernelFunction:
    """The function from blocks (a, d) and (b, d) to the kernel's values (a, b)."""
    sklearn_kernel = partial(
        pairwise.pairwise_kernels, metric=name, filter_params=True, gamma=gamma
    )
    dense_only = {
        "matern": Matern(gamma**-0.5, nu=1.5),
        "tanimoto": _compute_tanimoto,
        "chi2": sklearn_kernel,
    }
    if name in dense_only:
        return lambda a, b: dense_only[name](as_dense(a), as_dense(b))
    return sklearn_kernel


def compute_median_gamma(X: Any, name: str) -> float:
    """1 over the median of the distance that this kernel's γ multiplies, in the first rows."""
    if name == "laplacian":
        return 1 / compute_median_distance(X, "cityblock")
    if name == "chi2":
        rows = np.array(as_dense(X[:1000]))
        return float(1 / (np.median(-pairwise.additive_chi2_kernel(rows)) or 1))
    return compute_rbf_gamma(X)


def _compute_tanimoto(a: Any, b: Any) -> Any:
    products = a @ b.T
    unions = np.vecdot(a, a)[:, None] + np.vecdot(b, b) - products
    return np.divide(products, unions, out=np.ones_like(products), where=unions > 0)
