"""The data that benchmarks run on. Each is the same on every call."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.distance import pdist
from sklearn.metrics import pairwise_distances

from karhunen._data.sparse import is_sparse


def clustered(n: int, d: int = 32, count: int = 20) -> NDArray[np.float32]:
    """Equal Gaussian clusters whose centres are about twice as spread out as their members."""
    rng = np.random.default_rng(0)
    centres = 2 * rng.standard_normal((count, d), np.float32)
    X = rng.standard_normal((n, d), np.float32)
    X += centres[rng.integers(count, size=n)]
    return X


def make_decaying(n: int, d: int) -> Any:
    """Gaussian float32 rows whose j-th principal variance is 1/j."""
    rng = np.random.default_rng(0)
    rank = min(n, d)
    axes = np.linalg.qr(rng.standard_normal((d, rank), np.float32))[0]
    deviations = np.arange(1, rank + 1, dtype=np.float32) ** -0.5
    return rng.standard_normal((n, rank), np.float32) * deviations @ axes.T


def factors(n: int, d: int, k: int = 10) -> NDArray[np.float64]:
    """k common factors, in noise whose level differs by column."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n, d)) * rng.uniform(0.5, 2, d)
    X += rng.standard_normal((n, k)) @ rng.standard_normal((k, d))
    return X


def make_swiss_roll(n: int, d: int = 3) -> Any:
    """n points (t·cos t, height, t·sin t) on a rolled-up sheet, with t and the height uniform.

    For another d, they are mapped to d dimensions at random.
    """
    angle, height = np.random.default_rng(0).uniform([1.5 * np.pi, 0], [4.5 * np.pi, 21], (n, 2)).T
    roll = np.c_[angle * np.cos(angle), height, angle * np.sin(angle)]
    return roll if d == 3 else roll @ np.random.default_rng(1).standard_normal((3, d)) / d**0.5


def make_response(X: Any) -> Any:
    """A random linear function of the rows, plus Gaussian noise of the same variance."""
    rng = np.random.default_rng(1)
    signal = X @ rng.standard_normal(X.shape[1]).astype(X.dtype)
    return signal + (signal.std() * rng.standard_normal(X.shape[0])).astype(X.dtype)


def compute_rbf_gamma(X: Any) -> float:
    """1 over the median squared distance, as a number, since scikit-learn has no gamma="median"."""
    return 1 / compute_median_distance(X, "euclidean", 2)


def compute_median_distance(
    X: Any, metric: Literal["euclidean", "cityblock"], power: int = 1
) -> float:
    """The median of that power of the distances between the first 1000 rows, or 1 if it is 0."""
    rows = X[:1000]
    if is_sparse(rows):
        distances = pairwise_distances(rows, metric=metric)[np.triu_indices(rows.shape[0], 1)]
    else:
        distances = pdist(rows, metric)
    return float(np.median(distances**power) or 1)


def as_dense(X: Any) -> Any:
    return X.toarray() if is_sparse(X) else X
