"""Sums over rows, and the count, mean and centered scatter, which can be merged across blocks.

The sums avoid the drift of a float32 accumulator.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from karhunen._backend import Array, Backend, DevicePickleMixin, get_backend

type Weights = NDArray[np.float64] | None
"""A weight of at least 0 for each row, on the host. None gives every row a weight of 1."""

MAX_FLOAT32_TERMS = 4096  # The most terms that are added in float32.
_SINGLE_PRODUCT_ROWS = 2**15  # Up to here, the launches of the runs cost a GPU more than they save.

_MAX_DEFERRED_BLOCKS = 128


def compute_cross_product(backend: Backend, a: Array, b: Array) -> Array:
    """aᵀb in float64, for a (..., n, p) and b (..., n, q) with q ≤ p.

    Long sums are cut into runs that are added in float64. That bounds the rounding, and it
    gives a GPU many products to work on where a single one would fill few of its cores.
    """
    xp = backend.xp
    n = a.shape[-2]
    # Runs of at least 4q rows keep the stack of partial sums smaller than a.
    run = MAX_FLOAT32_TERMS * math.ceil(4 * b.shape[-1] / MAX_FLOAT32_TERMS)
    if n < 2 * run or (backend.is_gpu and a.dtype == xp.float64 and n <= _SINGLE_PRODUCT_ROWS):
        return backend.to_float64(a.mT @ b)
    aligned_count = n - n % run
    a_runs, b_runs = (
        xp.reshape(x[..., :aligned_count, :], (*x.shape[:-2], n // run, run, x.shape[-1]))
        for x in (a, b)
    )
    # The thin operand is the transposed one, because CuPy may copy a transposed stack.
    total = xp.sum(backend.multiply_transposed(b_runs, a_runs), axis=-3, dtype=xp.float64)
    if aligned_count < n:
        total += backend.to_float64(b[..., aligned_count:, :].mT @ a[..., aligned_count:, :])
    return total.mT


@dataclass
class RunningSum:
    """A sum of products over blocks of rows, added up in their own dtype for a run at a time.

    Where a product is large compared with its block, converting each to float64 would cost
    a tenth of the time.
    """

    backend: Backend
    partial_sum: Array
    row_count: int
    flushed_sum: Array = 0.0

    @classmethod
    def from_product(cls, backend: Backend, a: Array, b: Array) -> "RunningSum":
        """aᵀb, for one block of rows of each."""
        n = b.shape[-2]
        product = compute_cross_product(backend, a, b) if n >= MAX_FLOAT32_TERMS else (b.mT @ a).mT
        return cls(backend, product, n)

    @property
    def total(self) -> Array:
        return self.backend.to_float64(self.partial_sum) + self.flushed_sum

    def merge(self, other: "RunningSum") -> "RunningSum":
        if self.row_count + other.row_count > MAX_FLOAT32_TERMS:
            return RunningSum(
                self.backend, other.partial_sum, other.row_count, self.total + other.flushed_sum
            )
        self.partial_sum += other.partial_sum
        self.row_count += other.row_count
        self.flushed_sum += other.flushed_sum
        return self


def sum_columns(backend: Backend, block: Array, weights: Array | None = None) -> Array:
    """The sum of the rows in float64, (..., 1, d), each times its weight (n, 1) if there are any.

    A product is faster than a reduction.
    """
    if weights is None:
        weights = backend.full((block.shape[-2], 1), 1.0, block.dtype)
    return compute_cross_product(backend, block, weights).mT


@dataclass(frozen=True)
class RowMoments(DevicePickleMixin):
    """What `Rows.compute_moments` gives. `karhunen.linalg.Moments` documents the fields."""

    count: float
    mean: Array
    scatter: Array
    remainder: Array

    @classmethod
    def from_offset(cls, count: float, origin: Array, offset: Array, scatter: Array) -> Self:
        """Build the moments whose mean is `origin + offset`, and keep that sum's rounding error.

        Parameters
        ----------
        count : float
            The total weight of the rows.
        origin, offset : array of shape (..., d)
            A point near the mean, and the mean's difference from it.
        scatter : array of shape (..., d, d)
            The centered scatter matrix.

        Returns
        -------
        Moments
            The moments.
        """
        mean = origin + offset
        return cls(count, mean, scatter, (origin - mean) + offset)

    def merge(self, other: Self) -> Self:
        """Combine these moments with those of other rows, by the pairwise update.

        Parameters
        ----------
        other : Moments
            The moments of rows with the same features.

        Returns
        -------
        Moments
            The moments of both sets of rows.

        Raises
        ------
        ValueError
            If the means have different shapes.
        """
        if self.mean.shape != other.mean.shape:
            shapes = f"{tuple(self.mean.shape)} and {tuple(other.mean.shape)}"
            raise ValueError(
                f"Moments merge only on the same features, and the means are {shapes}."
            )
        if self.count == 0 or other.count == 0:
            return self if other.count == 0 else other
        count = self.count + other.count
        with get_backend(self.mean).enter_device():
            step = (other.mean - self.mean) + (other.remainder - self.remainder)
            scatter = (self.count * other.count / count * step[..., :, None]) * step[..., None, :]
            scatter += self.scatter
            scatter += other.scatter
            offset = self.remainder + other.count / count * step
            return self.from_offset(count, self.mean, offset, scatter)


@dataclass
class BlockProducts:
    """The sum of some blocks' Gram matrices, each taken about an origin of its own.

    Merging only adds them. The terms that move them to the common mean are of rank 1, and are
    applied for many blocks at once, which spares several passes over a d × d matrix for each.

    Attributes
    ----------
    total : (..., d, d)
    weights, origins, offsets : each block's, as in `CenteredBlock`, in float64
    """

    backend: Backend
    total: Array
    weights: list[float]
    origins: list[Array]
    offsets: list[Array]

    @classmethod
    def from_block(
        cls, backend: Backend, block: Array, weights: Weights, span: slice
    ) -> "BlockProducts":
        """Compute the products of a dense block, by one symmetric product in its dtype."""
        centered = CenteredBlock.from_block(backend, block, weights, span)
        total = compute_cross_product(backend, centered.rows, centered.rows)
        origin = backend.to_float64(centered.origin)
        return cls(backend, total, [centered.weight], [origin], [centered.offset])

    @classmethod
    def from_uncentered(cls, backend: Backend, block: Array) -> "BlockProducts":
        """Compute the products about the origin 0, without copying the block."""
        n = block.shape[-2]
        mean = sum_columns(backend, block) / n
        origin = backend.xp.zeros_like(mean)
        return cls(backend, compute_cross_product(backend, block, block), [n], [origin], [mean])

    def merge(self, other: "BlockProducts") -> "BlockProducts":
        """Add `other` in place. Neither operand may be used afterwards."""
        self.total += other.total
        self.weights += other.weights
        self.origins += other.origins
        self.offsets += other.offsets
        if len(self.weights) < _MAX_DEFERRED_BLOCKS:
            return self
        moments = self.to_moments()
        center = [moments.mean[..., None, :]], [moments.remainder[..., None, :]]
        return BlockProducts(self.backend, moments.scatter, [moments.count], *center)

    def to_moments(self) -> RowMoments:
        """Shift the products to their common mean, overwriting `total`."""
        xp, count = self.backend.xp, sum(self.weights)
        origin = self.origins[int(np.argmax(self.weights))]
        if len(self.weights) == 1:
            offset = self.offsets[0]
            self.total -= (count * offset.mT) * offset
        else:
            weights = self.backend.asarray(np.array(self.weights, np.float64)[:, None])
            offsets = xp.concat(self.offsets, axis=-2)
            steps = (xp.concat(self.origins, axis=-2) - origin) + offsets
            offset = weights.mT @ steps / (count or 1)
            terms = xp.concat([steps - offset, offsets], axis=-2)
            self.total += terms.mT @ (xp.concat([weights, -weights]) * terms)
        return RowMoments.from_offset(count, origin[..., 0, :], offset[..., 0, :], self.total)


class CenteredBlock(NamedTuple):
    """A block of rows less an `origin` near their mean, each times the root of its weight.

    `weight` is their total weight, and `offset` (..., 1, d) the float64 mean less the origin.
    `sqrt_weights` (n, 1) are the weights' square roots, or 1.
    """

    rows: Array
    weight: float
    origin: Array
    offset: Array
    sqrt_weights: Array

    @classmethod
    def from_block(
        cls, backend: Backend, block: Array, weights: Weights, span: slice
    ) -> "CenteredBlock":
        n = block.shape[-2]
        if weights is None:
            sample = block[..., :: max(1, n // 32), :]
        else:  # Sample by weight, because a row of low weight may be far from the mean.
            indices = compute_quantile_indices(weights[span], 32)
            sample = backend.gather(block, backend.asarray(indices), 0)
        # A few rows' mean is near enough to prevent cancellation. Taken about one of them, it
        # leaves a constant column at exactly 0.
        first = sample[..., :1, :]
        origin = first + backend.xp.mean(sample - first, axis=-2, keepdims=True)
        rows = block - origin
        if weights is None:
            return cls(rows, n, origin, sum_columns(backend, rows) / n, 1.0)
        count = float(weights[span].sum())
        roots = backend.asarray(np.sqrt(weights[span])[:, None], block.dtype)
        rows *= roots
        offset = compute_cross_product(backend, rows, roots).mT / (count or 1)
        return cls(rows, count, origin, offset, roots)


def compute_quantile_indices(weights: NDArray[np.float64], count: int) -> NDArray[np.intp]:
    """Return the indices of `count` rows at equal steps of the cumulative weight."""
    cumulative = np.cumsum(weights)
    return np.searchsorted(cumulative, (np.arange(count) + 0.5) * (cumulative[-1] / count))
