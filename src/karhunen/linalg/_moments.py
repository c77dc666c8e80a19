"""Summaries of a data matrix: its count, weighted mean, and centered scatter or its square root.

Gram matrices and sums are accumulated in float64.
"""

import math
from dataclasses import dataclass
from typing import Any

from karhunen._backend import Array, Backend, get_backend
from karhunen._data.checks import check_finite
from karhunen._data.inputs import as_rows
from karhunen._data.moments import (
    CenteredBlock,
    RowMoments,
    Weights,
    compute_cross_product,
    sum_columns,
)
from karhunen._data.rows import Rows
from karhunen._data.source import enter_data_context
from karhunen._execution.budget import require_memory
from karhunen._schema import DeviceArray, Scalar, register_schema
from karhunen.linalg._scaling import rescale_to_safe_range

_SQUARE_COPIES = 8  # A decomposition of the summary holds this many matrices of its size.


def compute_gram(rows: Rows) -> Array:
    """XᵀX in float64, in one pass."""
    return rows.reduce_blocks(
        lambda block, _: compute_cross_product(rows.backend, block, block),
        summary_bytes=compute_gram_bytes(rows),
        is_sum=True,
    )


def compute_gram_bytes(rows: Rows) -> int:
    """The size of a float64 matrix with a row and a column for each feature."""
    return 8 * math.prod(rows.shape[:-2]) * rows.width**2


def sum_rows(rows: Rows) -> Array:
    """The sum of all the rows in float64, (d,), in one pass."""
    return rows.reduce_blocks(lambda block, _: sum_columns(rows.backend, block))[0, :]


class Moments(RowMoments):
    """The first two moments of some rows, in float64. `merge` adds those of other rows.

    Attributes
    ----------
    count : float
        The number of rows, or their total weight.
    mean : array of shape (..., d)
        The column means.
    scatter : array of shape (..., d, d)
        Σ (x − mean)(x − mean)ᵀ.
    remainder : array of shape (..., d)
        The rounding error of `mean`, which matters far from 0.

    Examples
    --------
    >>> import numpy as np
    >>> from karhunen.linalg import Moments
    >>> X = np.array([[0.0], [2.0], [4.0], [6.0]])
    >>> moments = Moments.of(X[:2]).merge(Moments.of(X[2:]))
    >>> moments.mean, moments.scatter
    (array([3.]), array([[20.]]))
    """

    @classmethod
    def of(cls, X: Any) -> "Moments":
        """Compute the moments of X, in two passes and n·d² operations.

        Each block is shifted by its own mean before its product, so a large offset loses no digits.

        Parameters
        ----------
        X : array of shape (..., n, d)
            A matrix, or a stack of them.

        Returns
        -------
        Moments
            The moments of each matrix.

        Raises
        ------
        ValueError
            If `X` is not finite.
        """
        rows = as_rows(X, batched=True, distributed=True)
        with enter_data_context(rows, "Moments.of") as rows:
            scaled, unit = rescale_to_safe_range(rows, check_finite(rows))
            moments = cls.of_rows(scaled)
            mean, remainder = moments.mean * unit[..., 0], moments.remainder * unit[..., 0]
            return cls(moments.count, mean, moments.scatter * unit * unit, remainder)

    @classmethod
    def of_rows(cls, rows: Rows, weights: Weights = None) -> "Moments":
        """Compute the moments of validated rows, in one pass.

        Parameters
        ----------
        rows : Rows
            Finite rows whose squares neither overflow nor underflow.
        weights : ndarray of shape (n,), optional
            The weight of each row.

        Returns
        -------
        Moments
            The weighted moments.
        """
        return cls(**vars(rows.compute_moments(weights)))


@register_schema(
    "summary",
    count=Scalar(float),
    origin=DeviceArray("d", "float64"),
    offset=DeviceArray("d", "float64"),
    factor=DeviceArray("_ d", "float64"),
)
@dataclass(frozen=True)
class CentredQR:
    """Rows of total weight `count`, whose mean is `origin + offset` and whose scatter is RᵀR.

    The `factor` R is float64, has at most d rows, and has the centred data's own singular values:
    nothing is squared. Summaries merge, so blocks, batches and folds all use this one. The mean is
    held in two parts, which keeps its digits when the data lie far from 0.
    """

    count: float
    origin: Array
    offset: Array
    factor: Array

    @classmethod
    def from_rows(cls, rows: Rows, weights: Weights = None) -> "CentredQR":
        """Summarize by Householder QR of each block (TSQR), in one pass of 2·n·d² operations."""
        backend = rows.backend

        def summarize_block(block: Array, span: slice) -> CentredQR:
            shifted = CenteredBlock.from_block(backend, backend.to_float64(block), weights, span)
            deviations, offset = shifted.rows, shifted.offset
            deviations -= offset if weights is None else shifted.sqrt_weights * offset
            factor = _compress_rows(backend, deviations)
            return cls(shifted.weight, shifted.origin[0, :], offset[0, :], factor)

        nbytes = 8 * rows.width * min(rows.shape)
        return rows.reduce_blocks(
            summarize_block, cls.merge, row_scratch=8 * rows.width, summary_bytes=nbytes
        )

    @classmethod
    def from_unvalidated_rows(cls, rows: Rows, weights: Weights = None) -> "CentredQR":
        """The same for rows that have not been checked for NaN and infinity."""
        summary = cls.from_rows(rows, weights)
        check_sums(rows, summary.offset)
        return summary

    @property
    def mean(self) -> Array:
        return self.origin + self.offset

    def merge(self, other: "CentredQR") -> "CentredQR":
        if self.count == 0 or other.count == 0:
            return self if other.count == 0 else other
        backend = get_backend(self.factor)
        count = self.count + other.count
        mean_difference = (other.origin - self.origin) + (other.offset - self.offset)
        between_groups_row = math.sqrt(self.count * other.count / count) * mean_difference[None, :]
        stacked = backend.xp.concat([self.factor, other.factor, between_groups_row])
        offset = self.offset + other.count / count * mean_difference
        return CentredQR(count, self.origin, offset, _compress_rows(backend, stacked))

    def compute_uncentered_factor(self) -> Array:
        """A matrix whose Gram matrix is that of the rows as they are."""
        at_mean = math.sqrt(self.count) * self.mean[None, :]
        return get_backend(self.factor).xp.concat([self.factor, at_mean])

    def replace_factor(self, factor: Array) -> "CentredQR":
        """The same moments with another square root, and the mean for the origin.

        A model keeps this form: a summary of few rows would otherwise hold the rows themselves.
        """
        mean = self.mean
        return CentredQR(self.count, mean, (self.origin - mean) + self.offset, factor)


def check_sums(rows: Rows, sums: Array) -> None:
    """Raise ValueError if `sums` are not finite, for a non-finite entry or else for overflow."""
    if not math.isfinite(float(rows.backend.xp.sum(sums))):
        check_finite(rows)
        raise ValueError("The sums of the columns of X overflow float64. Rescale X.")


def estimate_summary_bytes(rank: int, d: int) -> int:
    """The scratch for making and decomposing a summary with `rank` rows."""
    return 8 * _SQUARE_COPIES * rank * d


def require_summary_memory(backend: Backend, rank: int, d: int) -> None:
    remedy = "Use fewer features, or a PCA with a count of components and the 'auto' solver"
    require_memory(backend, estimate_summary_bytes(rank, d), f"Decomposing {d:,} features", remedy)


def _compress_rows(backend: Backend, rows: Array) -> Array:
    return backend.compute_r_factor(rows) if rows.shape[0] > rows.shape[1] else rows
