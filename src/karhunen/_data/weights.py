"""Weights of rows. They count repeats: a weight of 2 equals the row twice, and 0 leaves it out."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from karhunen._backend import HOST, Array, asarray, is_dask
from karhunen._data.checks import NotFiniteError, check_finite
from karhunen._data.inputs import to_numeric_array
from karhunen._data.moments import Weights
from karhunen._data.rows import Rows
from karhunen._data.source import Indices, RowSource, sample_indices
from karhunen._data.store import call_reader

_WEIGHT_RANGE = (1e-15, 1e15)  # Of the total. Inside it, weighted squares stay in float32's range.


def validate_weights(sample_weight: Any, n: int, *, allow_all_zero: bool = False) -> Weights:
    """The user's `sample_weight` for n rows: None, one number, or (n,) on any backend."""
    if sample_weight is None:
        return None
    raw_weights = sample_weight.compute() if is_dask(sample_weight) else sample_weight
    weights = to_numeric_array(
        call_reader("sample_weight", asarray, raw_weights, HOST), "sample_weight"
    )
    if weights.dtype.kind == "c":
        raise ValueError(f"sample_weight must be real, and is complex: dtype={weights.dtype}.")
    weights = weights.astype(np.float64)
    if weights.ndim == 0:
        weights = np.full(n, weights)
    if weights.shape != (n,):
        raise ValueError(
            f"sample_weight must have the shape ({n},), with one weight for each row of X, and it "
            f"has {weights.shape}."
        )
    if not (is_valid := np.isfinite(weights) & (weights >= 0)).all():
        row = int(is_valid.argmin())
        raise ValueError(
            f"sample_weight must be finite and not negative, and is {weights[row]:g} at row {row} "
            "(from 0). A weight of 0 leaves a row out."
        )
    if not weights.any():
        if allow_all_zero:
            return np.asarray(weights)
        raise ValueError("sample_weight is zero for every row. At least one must be positive.")
    min_total, max_total = _WEIGHT_RANGE
    if not min_total <= weights.sum() <= max_total:
        raise ValueError(
            f"sample_weight adds up to {weights.sum():g}, and must add up to between {min_total:g} "
            f"and {max_total:g}. Divide it by its mean."
        )
    return np.asarray(weights)


def sum_weights(n: int, weights: Weights) -> float:
    """Return the total weight, which replaces n in a mean or a variance."""
    return n if weights is None else float(weights.sum())


def count_repeated_rows(n: int, weight: float) -> int:
    """The rows that n rows of this total weight stand for: the total, but at least n.

    It replaces n where an integer is required, as in the bound on a rank.
    """
    return max(n, math.floor(weight * (1 + 1e-12)))


def count_weighted_rows(n: int, weights: Weights) -> int:
    """The `count_repeated_rows` of those of n rows whose weight is not 0."""
    if weights is None:
        return n
    if (count := count_repeated_rows(int(np.count_nonzero(weights)), weights.sum())) < 2:
        raise ValueError(
            "sample_weight leaves 1 sample (n_samples=1), and variance needs at least 2 rows."
        )
    return count


def sample_weighted_indices(n: int, weights: Weights, count: int) -> Indices:
    """`sample_indices` of the rows once they are repeated, as ascending indices of these n."""
    if weights is None:
        return sample_indices(n, count)
    cumulative_weights = np.cumsum(weights)
    repeats = count_repeated_rows(n, cumulative_weights[-1])
    step = cumulative_weights[-1] / repeats
    targets: NDArray[np.float64] = (sample_indices(repeats, count) + 0.5) * step
    return np.searchsorted(cumulative_weights, targets)


def apply_weights(rows: Rows, weights: Weights) -> Rows:
    """Each row multiplied by its weight."""
    if weights is None:
        return rows
    backend = rows.backend
    return rows.map_with_index(
        lambda block, span: block * backend.asarray(weights[span, None], block.dtype)
    )


@contextmanager
def drop_zero_weight_rows(
    rows: RowSource, weights: Weights, name: str = "X"
) -> Iterator[tuple[RowSource, Weights]]:
    """The rows whose weight is not 0, and their weights. The others may hold anything."""
    if weights is None or weights.all():
        yield rows, weights
        return
    nonzero_indices = np.flatnonzero(weights)
    try:
        yield rows.select_rows(nonzero_indices), weights[nonzero_indices]
    except NotFiniteError:
        # Name the row by its position among all the rows.
        def mask_block(block: Array, span: slice) -> Array:
            return rows.backend.xp.where(rows.backend.asarray(weights[span, None] > 0), block, 0.0)

        check_finite(rows.map_with_index(mask_block), name)
        raise
