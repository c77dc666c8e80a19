"""The options and the result of the PCA solvers, and the solver for a QR summary."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from karhunen._backend import Array, Backend, DType, get_backend
from karhunen._data.checks import validate_columns
from karhunen._data.weights import count_repeated_rows
from karhunen._execution.budget import require_result_memory
from karhunen.linalg._eigh import EigenSolver
from karhunen.linalg._moments import CentredQR
from karhunen.linalg._precision import zero_constant_norms
from karhunen.linalg._scaling import compute_column_norms

SVD_ZERO_THRESHOLD = 100 * 2.0**-52
"""A bound on a float64 SVD's value for a zero singular value, relative to the largest.

LAPACK's divide-and-conquer SVD returns up to about 32·eps instead of 0.
"""
_MIN_SINGULAR_RATIO = 1e-14  # Under this, a float64 SVD leaves at most one correct digit.


@dataclass(frozen=True)
class Scaling:
    """Whether to divide each column by its standard deviation, with this `ddof`."""

    standardize: bool
    ddof: int = 1
    rejects_constant_columns: bool = False
    column_names: Sequence[object] | None = None

    def compute_scale(self, backend: Backend, norms: Array, count: float) -> Array | None:
        """Compute the divisors from the centered columns' `norms`. A constant column gets 1."""
        if not self.standardize:
            return None
        if self.rejects_constant_columns:
            message = (
                "standardize=True divides each column by its standard deviation, which is 0 (or "
                "only rounding) for the constant column(s) {}. Drop them, or set "
                "constant_columns='ignore'."
            )
            validate_columns(backend, norms == 0, self.column_names, message)
        return backend.xp.where(norms > 0, norms / math.sqrt(count - self.ddof), 1.0)


class SolverOptions(NamedTuple):
    """The options that all PCA solvers share.

    Attributes
    ----------
    n_components : a count of axes, a fraction of the variance, or None for all
    data_dtype : that of the rows before any promotion. It decides what counts as constant.
    """

    n_components: float | None
    scaling: Scaling
    solver: EigenSolver
    data_dtype: DType


@dataclass(frozen=True)
class PrincipalAxes:
    """The SVD of √weights·(X − mean)/scale, in float64: complete, or at least the k requested.

    Attributes
    ----------
    count, weight : `count_repeated_rows` and the total weight. Without weights both are n.
    singular_values, directions : (r,) and (r, d). A singular value at rounding level is 0.
    norms : (d,), those of the columns' deviations before scaling, with 0 for a constant column
    norm : the Frobenius norm after scaling
    dtype : the working precision, in which new rows are projected too
    summary : lets more rows be added, if the solver has computed one
    """

    count: int
    weight: float
    mean: Array
    scale: Array | None
    singular_values: Array
    directions: Array
    norms: Array
    norm: float
    solver: str
    dtype: DType
    summary: CentredQR | None = None

    @cached_property
    def backend(self) -> Backend:
        return get_backend(self.norms)

    @cached_property
    def variance_ratios(self) -> Array:
        """Each axis's fraction of the total variance."""
        return (self.singular_values / (self.norm or 1)) ** 2

    @cached_property
    def nonconstant_count(self) -> int:
        return int(self.backend.xp.count_nonzero(self.norms))

    @property
    def max_rank(self) -> int:
        return min(self.count - 1, self.nonconstant_count)

    @property
    def spreads(self) -> Array:
        """The root mean square deviation of each column before scaling, (d,)."""
        return self.norms / math.sqrt(self.weight)

    def compute_min_singular_ratio(self, n_components: float | None) -> float:
        """Compute the smallest required singular value over the largest, or 0 if unresolved."""
        k = resolve_component_count(n_components, self.variance_ratios)
        if k == 0 or self.max_rank == 0:
            return 1.0
        if self.dtype != self.backend.xp.float64 and self.is_noise_cancelled(k):
            return 0.0
        # Include axis k + 1, because the noise variance is a result too.
        last = min(k + 1, self.max_rank, self.singular_values.shape[0]) - 1
        ratio = float(self.singular_values[last]) / (float(self.singular_values[0]) or 1.0)
        return ratio if ratio > _MIN_SINGULAR_RATIO else 0.0

    def is_noise_cancelled(self, k: int) -> bool:
        """Return whether the variance after k axes, found by subtraction, is lost to rounding."""
        if self.solver == "full" or k >= self.max_rank:
            return False
        discarded = 1 - float(self.backend.xp.sum(self.variance_ratios[:k]))
        return discarded <= 1e3 * self.backend.get_eps(self.dtype)

    def complete_null_axes(self, k: int) -> Self:
        """Return at least k axes. Those without variance depend only on the span of the others.

        A decomposition determines them by rounding, so they would differ by backend and solver.
        """
        backend, xp, (axis_count, d) = self.backend, self.backend.xp, self.directions.shape
        padding = max(0, k - axis_count)
        is_null = backend.to_host(self.singular_values[:k]) == 0
        if padding == 0 and not is_null.any():
            return self
        require_result_memory(backend, 24 * k * d, f"Holding {k:,} components", "Ask for fewer")
        indices = np.append(np.flatnonzero(is_null), np.arange(axis_count, k))
        singular = xp.concat([self.singular_values, backend.full((padding,), 0.0)])
        directions = backend.to_float64(self.directions)
        directions = xp.concat([directions, backend.full((padding, d), 0.0)])
        spanned = directions * backend.to_float64(singular > 0)[:, None]
        complement = backend.asarray(np.random.default_rng(0).standard_normal((len(indices), d)).T)
        for _ in range(2):  # The second round removes the rounding of the first.
            complement = xp.linalg.qr(complement - spanned.mT @ (spanned @ complement))[0]
        backend.put(directions.mT, backend.asarray(indices), complement)
        return replace(self, singular_values=singular, directions=directions)

    def zero_rounding_noise(self, errors: Array) -> Self:
        """Set to 0 each singular value that column errors of the norms `errors` (d,) explain."""
        scaled, values = errors if self.scale is None else errors / self.scale, self.singular_values
        floor = compute_column_norms(self.backend, (self.directions * scaled).mT)
        return replace(self, singular_values=self.backend.xp.where(values > floor, values, 0.0))

    def zero_constant_columns(self) -> Self:
        """Give constant columns a weight of exactly 0 in every axis that has variance."""
        if self.nonconstant_count == self.norms.shape[0]:
            return self
        is_rounding = (self.singular_values[:, None] > 0) & (self.norms == 0)
        return replace(self, directions=self.backend.xp.where(is_rounding, 0.0, self.directions))


def resolve_component_count(n_components: float | None, variances: Array, total: float = 1) -> int:
    """Convert a count, a fraction of `total` or None to a number of the descending `variances`."""
    size = int(variances.shape[0])
    if not isinstance(n_components, float):
        return size if n_components is None else min(n_components, size)
    xp = get_backend(variances).xp
    # Lower the target by 1e-7, so that rounding cannot decide a fraction that is reached exactly.
    count = int(xp.count_nonzero(xp.cumulative_sum(variances) < n_components * (1 - 1e-7) * total))
    return max(1, min(count + 1, int(xp.count_nonzero(variances > 0))))


def compute_axes_from_summary(
    summary: CentredQR, dtype: DType, scaling: Scaling, data_dtype: DType = None, n: int = 0
) -> PrincipalAxes:
    """Compute the axes from the SVD of the summary's factor. Nothing is squared.

    `dtype` is the data's, unless they were promoted to it from `data_dtype`. n is the number of
    rows, which matters if their weights add up to less.
    """
    factor, weight, mean = summary.factor, summary.count, summary.mean
    backend, count = get_backend(factor), count_repeated_rows(n, weight)
    eps = backend.get_eps(dtype)
    data_eps = eps if data_dtype is None else backend.get_eps(data_dtype)
    norms = compute_column_norms(backend, factor)
    norms = zero_constant_norms(backend, norms, mean, weight, data_eps)
    scale = scaling.compute_scale(backend, norms, weight)
    divisor = 1.0 if scale is None else scale
    left, singular, directions = backend.svd(factor * (backend.to_float64(norms > 0) / divisor))
    summary = summary.replace_factor(left.mT @ factor)
    rank = min(count, mean.shape[0])
    singular, directions = singular[:rank], directions[:rank, :]
    # Zero the singular values under the rounding error of the entries plus that of the SVD.
    scaled_norms = norms / divisor
    floor = 4 * eps * compute_column_norms(backend, (directions * scaled_norms).mT)
    singular = backend.xp.where(singular > floor + SVD_ZERO_THRESHOLD * singular[0], singular, 0.0)
    norm = math.hypot(*backend.to_host(scaled_norms).tolist())  # `hypot` cannot overflow early.
    return PrincipalAxes(
        count, weight, mean, scale, singular, directions, norms, norm, "full", dtype, summary
    )
