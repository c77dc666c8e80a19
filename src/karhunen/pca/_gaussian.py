"""The model x = mean + Wz + ε, with z ~ N(0, I) and independent Gaussian noise ε."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from karhunen._backend import Array, Backend, DType
from karhunen._data.centered import CenteredRows
from karhunen._data.rows import Rows
from karhunen._data.source import RowSource
from karhunen._execution.executor import generate_slices
from karhunen._schema import DeviceArray, register_schema

# Above this condition number, a row's normal equations are replaced by a QR decomposition.
_MAX_CONDITION = 1e7
# Above this ratio of variances, centring in float32 would round by a visible part of the noise.
_MAX_FLOAT32_SIGNAL_TO_NOISE = 1e8
# Entries in the temporary arrays of one block.
_SAMPLE_BLOCK_ENTRIES = 2**20
_OUTER_BLOCK_ENTRIES = 2**22
_QR_BLOCK_ENTRIES = 2**18


class Posterior(NamedTuple):
    """The posterior of the latent variables z for a block of rows x, in float64.

    Attributes
    ----------
    mean : (rows, k), E[z | x]
    covariance : (k, k), or (rows, k, k) if entries are missing
    log_density : (rows,), the log-likelihood of each row's observed entries
    observed : (rows, d), 1 where x is observed and 0 elsewhere, or None if nothing is missing
    deviations : (rows, d), (x − mean)/noise, with 0 where x is missing
    squared_residual : (rows,), the squared distance from the reconstruction, in units of the noise
    squared_distance : (rows,), the squared Mahalanobis distance from the mean
    """

    mean: Array
    covariance: Array
    log_density: Array
    observed: Array | None
    deviations: Array
    squared_residual: Array
    squared_distance: Array


@register_schema(
    "gaussian",
    mean=DeviceArray("d", "float64"),
    weights=DeviceArray("d k", "float64"),
    noise=DeviceArray("d", "float64"),
)
@dataclass(frozen=True)
class LatentGaussian:
    """The Gaussian N(mean, WWᵀ + diag(noise²)), in float64.

    `mean` is (d,), `weights` is W (d, k), and `noise` (d,) holds standard deviations.

    Everything is computed in units of the noise, where the posterior's precision is I + AᵀA for
    A = W/noise. Nothing of size d × d is needed. See Tipping and Bishop (1999).
    """

    backend: Backend
    mean: Array
    weights: Array
    noise: Array

    @property
    def k(self) -> int:
        return int(self.weights.shape[1])

    @cached_property
    def whitened(self) -> Array:
        """A = W/noise, (d, k)."""
        return self.weights / self.noise[:, None]

    def get_posterior_covariance(self) -> Array:
        """The covariance (I + AᵀA)⁻¹ of z, (k, k), given a row with no entry missing."""
        return self._complete_inverse[0]

    def compute_posterior(self, block: Array, has_missing: bool) -> Posterior:
        """The posterior for each row of `block` (rows, d).

        With `has_missing`, NaN marks an entry as missing. Otherwise NaN propagates to the result.
        """
        backend, xp = self.backend, self.backend.xp
        A = self.whitened
        constants = 2 * xp.log(self.noise) + math.log(2 * math.pi)
        deviations = backend.to_float64(block) - self.mean
        deviations /= self.noise
        if has_missing:
            missing = xp.isnan(block)
            observed = backend.to_float64(~missing)
            deviations = xp.where(missing, 0.0, deviations)
            mean, covariance, log_determinant = self._solve_with_missing(observed, deviations)
            constant = observed @ constants
            residual = mean @ A.mT
            residual *= observed
        else:
            observed = None
            covariance, log_determinant = self._complete_inverse
            mean = deviations @ A @ covariance
            constant = xp.sum(constants)
            residual = mean @ A.mT
        # Form the residual explicitly, because the usual difference of squares would cancel.
        residual -= deviations
        squared_residual = backend.compute_squared_norms(residual)
        squared_distance = squared_residual + backend.compute_squared_norms(mean)
        log_density = -(constant + log_determinant + squared_distance) / 2
        return Posterior(
            mean, covariance, log_density, observed, deviations, squared_residual, squared_distance
        )

    def estimate_row_scratch(self) -> int:
        """The bytes that `compute_posterior` needs for each row."""
        return 8 * int(max(self.mean.shape[0], (self.k + 1) ** 2))

    def map_posterior(
        self,
        rows: Rows,
        function: Callable[[Array, Posterior], Array],
        width: int,
        *,
        allow_nan: bool,
    ) -> Rows:
        """Return lazy float64 rows (n, width): `function(block, posterior)` for each block."""
        xp = self.backend.xp

        def process_block(block: Array) -> Array:
            has_missing = allow_nan and bool(xp.any(xp.isnan(block)))
            return function(block, self.compute_posterior(block, has_missing))

        scratch = self.estimate_row_scratch()
        return rows.map_blocks(process_block, width, xp.float64, row_scratch=scratch)

    def compute_log_densities(self, rows: Rows, *, allow_nan: bool = False) -> Rows:
        """Each row's log-likelihood, as lazy rows (n, 1)."""
        return self.map_posterior(
            rows, lambda _, posterior: posterior.log_density[:, None], 1, allow_nan=allow_nan
        )

    def compute_mahalanobis(self, rows: Rows) -> Rows:
        """Each row's Mahalanobis distance from the mean, as lazy rows (n, 1)."""
        xp = self.backend.xp

        def compute_distances(_: Array, posterior: Posterior) -> Array:
            squares = posterior.squared_distance[:, None]
            is_mean = squares == 0  # The root has no finite derivative there.
            return xp.where(is_mean, 0.0, xp.sqrt(xp.where(is_mean, 1.0, squares)))

        return self.map_posterior(rows, compute_distances, 1, allow_nan=False)

    def compute_complete_row_means(self, rows: RowSource, rotation: Array) -> Rows:
        """E[z | x] @ `rotation` for rows with no missing entry, by one matrix product."""
        xp = self.backend.xp
        gain = self.whitened @ self.get_posterior_covariance() / self.noise[:, None]
        offset = float(xp.linalg.vector_norm(self.mean / self.noise))
        dtype = xp.float64 if self._signal_to_noise > _MAX_FLOAT32_SIGNAL_TO_NOISE else rows.dtype
        centered = CenteredRows(rows, self.mean, None, offset=offset, dtype=dtype)
        return centered.matmul(gain @ rotation)

    def compute_covariance(self) -> Array:
        """WWᵀ + diag(noise²), (d, d)."""
        return self.weights @ self.weights.mT + self.backend.eye(len(self)) * self.noise**2

    def compute_precision(self) -> Array:
        """The inverse of the covariance, (d, d), by the Woodbury identity."""
        scaled = self.whitened / self.noise[:, None]
        explained = scaled @ self.get_posterior_covariance() @ scaled.mT
        return self.backend.eye(len(self)) / self.noise**2 - explained

    def draw_samples(self, count: int, rng: np.random.Generator, dtype: DType) -> Array:
        """Draw rows (count, d). The host's generator is used, so every backend gets the same."""
        backend = self.backend
        d, k = self.weights.shape
        rows = backend.empty((count, d), dtype)
        for span in generate_slices(count, _SAMPLE_BLOCK_ENTRIES // d + 1):
            draws = backend.asarray(rng.standard_normal((span.stop - span.start, k + d)))
            block = self.mean + draws[:, :k] @ self.weights.mT + draws[:, k:] * self.noise
            rows[span, :] = backend.cast(block, dtype)
        return rows

    def __len__(self) -> int:
        return int(self.mean.shape[0])

    @cached_property
    def _complete_inverse(self) -> tuple[Array, Array]:
        """(I + AᵀA)⁻¹ and log det(I + AᵀA), which all complete rows share."""
        return self._invert_precision(self.whitened.mT @ self.whitened)

    @cached_property
    def _signal_to_noise(self) -> float:
        """The largest diagonal entry of AᵀA."""
        if self.k == 0:
            return 0.0
        return float(self.backend.xp.max(self.backend.compute_squared_norms(self.whitened.mT)))

    def _solve_with_missing(self, observed: Array, deviations: Array) -> tuple[Array, Array, Array]:
        """Each row's posterior mean and covariance, and the log-determinant of its precision."""
        xp = self.backend.xp
        information = self._compute_information(observed)
        covariance, log_determinant = self._invert_precision(information)
        # The product of the two diagonals estimates the condition number of the normal equations.
        # The signal-to-noise ratio bounds it, so most models can skip the check.
        if self._signal_to_noise > _MAX_CONDITION:
            condition = xp.max(xp.linalg.diagonal(information) * xp.linalg.diagonal(covariance))
            if bool(condition > _MAX_CONDITION):
                return self._solve_by_qr(observed, deviations)
        mean = (covariance @ (deviations @ self.whitened)[..., None])[..., 0]
        return mean, covariance, log_determinant

    def _compute_information(self, observed: Array) -> Array:
        """AᵀA over each row's observed features, (rows, k, k), from one product with the mask."""
        xp, A, k = self.backend.xp, self.whitened, self.k
        total = 0.0
        for span in generate_slices(len(self), _OUTER_BLOCK_ENTRIES // (k * k + 1) + 1):
            outer = xp.reshape(A[span, :, None] * A[span, None, :], (span.stop - span.start, k * k))
            total = total + observed[:, span] @ outer
        return xp.reshape(total, (observed.shape[0], k, k))

    def _solve_by_qr(self, observed: Array, deviations: Array) -> tuple[Array, Array, Array]:
        """The means, covariances and log-determinants by a QR decomposition for each row.

        This is slower than the normal equations, and is needed when a row determines some latent
        directions far better than others.
        """
        backend, xp, A, k = self.backend, self.backend.xp, self.whitened, self.k
        factors = []
        for span in generate_slices(observed.shape[0], _QR_BLOCK_ENTRIES // (len(self) * k) + 1):
            augmented = xp.concat([observed[span, :, None] * A, deviations[span, :, None]], axis=2)
            prior = xp.broadcast_to(backend.eye(k + 1)[:k, :], (augmented.shape[0], k, k + 1))
            factor = backend.compute_r_factor(xp.concat([augmented, prior], axis=1))
            factors.append(factor[:, :k, :])
        R = xp.concat(factors)
        inverse = xp.linalg.inv(R[..., :k])
        log_determinant = 2 * xp.sum(xp.log(xp.abs(xp.linalg.diagonal(R[..., :k]))), axis=-1)
        mean = xp.linalg.solve(R[..., :k], R[..., k:])[..., 0]
        return mean, inverse @ inverse.mT, log_determinant

    def _invert_precision(self, information: Array) -> tuple[Array, Array]:
        """The inverse of I + information, and that matrix's log-determinant."""
        backend, xp = self.backend, self.backend.xp
        # With almost no noise, I is lost in rounding and a row with few observed entries gives a
        # singular matrix. Inflating the diagonal by 1e-14 of itself keeps it positive definite.
        precision = information + backend.eye(self.k) * (1 + 1e-14 * information)
        factor = backend.inverse_cholesky(precision, check=False)
        return factor @ factor.mT, -2 * xp.sum(xp.log(xp.linalg.diagonal(factor)), axis=-1)
