"""The input of the shrinkers: the normalized data, their spectrum and their noise variance."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from karhunen._backend import Array, Floats, get_backend
from karhunen._data.centered import CenteredRows
from karhunen._data.moments import Weights
from karhunen._data.rows import Rows
from karhunen._data.source import Indices, RowSource
from karhunen.linalg._axes import Scaling, compute_axes_from_summary
from karhunen.linalg._moments import CentredQR, check_sums, compute_gram, require_summary_memory
from karhunen.linalg._precision import compute_gram_spectrum, zero_constant_norms
from karhunen.linalg._results import resolve_tolerance
from karhunen.linalg._scaling import compute_safe_column_statistics, compute_scale_factor
from karhunen.rmt._rank.spectral_rules import drop_null_dimensions, estimate_noise_by_median

_MIN_VALUE_COUNT = 3  # With fewer singular values, the median depends on the largest.
_NEGLIGIBLE_NOISE = 1e-40  # Of the largest eigenvalue. Rounding is about 1e-32 of it.


@dataclass(frozen=True)
class NormalizedData:
    """Y = (X − mean)/(unit·scales), in which a column that varies only by rounding is 0.

    Attributes
    ----------
    mean : (d,), zeros if X is not to be centred
    norms : (d,), those of the columns of Y
    shape : the rows' degrees of freedom, and the number of columns of Y that are not 0
    scales : (d,) or None for ones, the columns' relative noise deviations
    weights : (n,) or None for ones, with 0 for a row that is left out and is 0 in Y
    """

    source: RowSource
    mean: Array
    unit: float
    norms: Array
    shape: tuple[int, int]
    scales: Array | None = None
    weights: Weights = None

    @classmethod
    def from_rows(cls, source: RowSource, center: bool, weights: Weights = None) -> Self:
        """Compute the statistics in one pass, and raise for NaN or infinity."""
        backend, xp = source.backend, source.backend.xp
        n = len(source) if weights is None else int(weights.sum())
        mean, norms = compute_safe_column_statistics(source, weights)
        if center:
            deviations = zero_constant_norms(backend, norms, mean, n, backend.get_eps(source.dtype))
            deviations = deviations / math.sqrt(n)
        else:
            deviations = xp.hypot(norms / math.sqrt(n), mean)
            mean = xp.zeros_like(mean)
        check_sums(source, xp.max(deviations) + 0 * mean)
        unit = float(compute_scale_factor(backend, xp.max(deviations)))
        shape = (n - 1 if center else n, int(xp.count_nonzero(deviations)))
        return cls(source, mean, unit, deviations / unit * math.sqrt(n), shape, weights=weights)

    @property
    def nonzero_columns(self) -> Indices:
        return np.flatnonzero(self.source.backend.to_host(self.norms))

    def whiten_columns(self, log_variances: Floats) -> "NormalizedData":
        """Divide the nonzero columns of Y by these noise deviations, over their geometric mean."""
        deviations = np.ones(self.source.width)
        deviations[self.nonzero_columns] = np.exp((log_variances - log_variances.mean()) / 2)
        scales = self.source.backend.asarray(deviations)
        product = scales if self.scales is None else scales * self.scales
        return replace(self, norms=self.norms / scales, scales=product)

    def to_rows(self, *, transposed: bool = False) -> Rows:
        """Y or Yᵀ, in float64."""
        xp = self.source.backend.xp
        scale = None
        if self.unit != 1 or self.scales is not None or self.shape[1] < self.source.width:
            ones = xp.ones_like(self.norms) if self.scales is None else self.scales
            scale = xp.where(self.norms > 0, self.unit * ones, math.inf)
        elif self.weights is None and not xp.any(self.mean != 0):  # This saves a copy in each pass.
            return (self.source.transpose() if transposed else self.source).astype(xp.float64)
        return CenteredRows(
            self.source,
            self.mean,
            scale,
            transposed=transposed,
            dtype=xp.float64,
            weights=self.weights,
        )

    def compute_spectrum(
        self, rows: Rows, level: Callable[[Floats], float]
    ) -> tuple[Floats, Array]:
        """The r nonzero eigenvalues of AᵀA, descending, and their eigenvectors (width, r).

        A is `rows`, which is Y or Yᵀ. Each eigenvalue is accurate relative to itself or to
        `level(eigenvalues)`, whichever is larger. They come from the Gram matrix where squaring
        allows that, and otherwise from a QR decomposition.
        """
        backend, dtype, count = rows.backend, self.source.dtype, min(self.shape)
        require_summary_memory(backend, min(rows.shape), rows.width)
        if len(rows) >= rows.width:
            result = compute_gram_spectrum(backend, compute_gram(rows), rows.dtype)
            rounding = (4 * backend.get_eps(dtype)) ** 2 * result.column_squares
            values, errors = (
                backend.to_host(x)[:count] for x in (result.values, result.errors + rounding)
            )
            tolerance = resolve_tolerance(None, backend, dtype)
            if np.all(errors <= tolerance * values.clip(level(values))):
                return _drop_zero_eigenpairs(np.where(values > errors, values, 0), result.vectors)
            del result
        origin = backend.full((rows.width,), 0.0)
        factor = CentredQR.from_rows(rows).compute_uncentered_factor()
        summary = CentredQR(len(rows), origin, origin, factor)
        axes = compute_axes_from_summary(summary, dtype, Scaling(standardize=False))
        values = backend.to_host(axes.singular_values)[:count] ** 2
        return _drop_zero_eigenpairs(values, axes.directions.mT)

    def get_noise_shape(self, values: Floats) -> tuple[int, int]:
        """`shape`, less the exact dependencies that these nonzero eigenvalues reveal."""
        return drop_null_dimensions(values, self.shape[0] + 1, self.shape[1])[1]

    def estimate_noise_variance(self, values: Floats, known_variance: float | None) -> float:
        """That of an entry of Y, from that of X if it is given. It is 0 for noiseless data."""
        if known_variance is not None:
            variance = known_variance / self.unit / self.unit
            return variance if variance > _NEGLIGIBLE_NOISE * values[0] else 0.0
        if min(self.shape) < _MIN_VALUE_COUNT:
            raise ValueError(
                f"X, of shape {self.source.shape}, has only {min(self.shape)} singular value(s) "
                f"that can be nonzero, and estimating the noise takes {_MIN_VALUE_COUNT}. "
                "Pass noise_variance."
            )
        shape = self.get_noise_shape(values)
        return estimate_noise_by_median(values, shape) if len(values) == min(shape) else 0.0


def _drop_zero_eigenpairs(values: Floats, vectors: Array) -> tuple[Floats, Array]:
    backend, indices = get_backend(vectors), np.flatnonzero(values)
    return values[indices], backend.xp.take(vectors, backend.asarray(indices), axis=1)
