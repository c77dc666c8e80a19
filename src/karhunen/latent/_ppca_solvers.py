"""The solvers of probabilistic PCA (Tipping and Bishop, 1999).

Complete data have a closed form. Rows with missing entries are fitted by EM on the observed values.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from karhunen._backend import Array, DType
from karhunen._data.checks import check_finite, validate_columns
from karhunen._data.moments import Weights
from karhunen._data.rows import Rows
from karhunen._data.source import RowSource
from karhunen._data.weights import apply_weights, sum_weights
from karhunen._execution.budget import require_memory
from karhunen.linalg import ConvergenceError
from karhunen.linalg._axes import Scaling, compute_axes_from_summary
from karhunen.linalg._eigh import EigenSolver
from karhunen.linalg._likelihood import compute_log_density
from karhunen.linalg._moments import CentredQR, sum_rows
from karhunen.linalg._operators import NormalOperator
from karhunen.linalg._pca_solvers import compute_principal_axes
from karhunen.linalg._precision import (
    MAX_RATIO_EM,
    MAX_RATIO_SVD,
    ExtremeValues,
    validate_column_spreads,
)
from karhunen.linalg._results import compute_sign_flips
from karhunen.linalg._scaling import rescale_to_safe_range
from karhunen.pca._gaussian import LatentGaussian
from karhunen.pca._subspace import Subspace

_INITIAL_LANCZOS_PASSES = 3  # EM needs only an approximate initialisation.
_STEP_GROWTH = 4.0  # The first limit on SQUAREM's step length, and the factor by which it grows.
_CONSTANT_DATA_MESSAGE = "Every column of X is constant, so there is no variance to model."


class GaussianFit(NamedTuple):
    """A model, its noise's standard deviation, and the log-likelihood after each round.

    `noise` is 0 if the components explain all the variance. `model` then has a tiny positive one.
    """

    model: LatentGaussian
    noise: float
    history: list[float]


def fit_complete_data(
    rows: RowSource, k: int, solver: EigenSolver, weights: Weights
) -> GaussianFit:
    """Fit the closed form: σ² is the discarded variance over d − k, and W = V(Λ − σ²)^½."""
    axes = compute_principal_axes(rows, k, "auto", Scaling(False), solver, weights)
    axes = axes.complete_null_axes(k)
    subspace = Subspace.from_axes(axes, k, 0).refine_noise(rows, axes, 0, solver.tol, weights)
    return _build_fit_from_subspace(subspace, axes.weight)


def fit_summary(summary: CentredQR, k: int, dtype: DType) -> GaussianFit:
    """Fit the closed form to the summary of a user's covariance matrix."""
    # A given matrix may have full rank, however few its rows were.
    axes = compute_axes_from_summary(summary, dtype, Scaling(False), n=summary.factor.shape[1] + 1)
    if axes.compute_min_singular_ratio(k) == 0:
        validate_column_spreads(axes.spreads, MAX_RATIO_SVD)
    return _build_fit_from_subspace(Subspace.from_axes(axes, k, 0), summary.count)


def _build_fit_from_subspace(subspace: Subspace, count: float) -> GaussianFit:
    xp = subspace.backend.xp
    noise = subspace.noise or _compute_noise_floor(subspace)
    model = subspace.to_gaussian(noise)
    # The training rows' mean squared scores and residual are known, so no pass is needed.
    squares = (subspace.deviations / noise) ** 2
    residual = (len(model) - model.k) * (subspace.noise / noise) ** 2
    variances = xp.where(squares > 1, squares, 1.0)
    per_row = compute_log_density(xp, variances, 1.0, len(model), squares, residual)
    likelihood = count * (float(per_row) - len(model) * math.log(noise))
    return GaussianFit(model, subspace.noise, [likelihood])


def _compute_noise_floor(subspace: Subspace) -> float:
    """Return a standard deviation to replace a noise of 0, so that the covariance is invertible."""
    backend = subspace.backend
    deviations = subspace.deviations[subspace.deviations > 0]
    if deviations.shape[0] == 0:
        raise ValueError(_CONSTANT_DATA_MESSAGE)
    rounding = 4 * backend.get_eps(subspace.dtype) * float(deviations[0])
    # Cover the data's rounding error if possible, but stay below the smallest component.
    return max(1e-6 * float(deviations[-1]), min(rounding, float(deviations[-1]) / 2))


def fill_nan_with_zero(rows: Rows) -> Rows:
    """Return lazy rows in which NaN is replaced by 0."""
    xp = rows.backend.xp
    return rows.map_blocks(lambda block: xp.where(xp.isnan(block), 0.0, block))


def fit_incomplete_data(
    rows: RowSource,
    weights: Weights,
    k: int,
    solver: EigenSolver,
    tol: float,
    max_iter: int,
    feature_names: Sequence[object] | None,
) -> GaussianFit:
    """Fit k components. The history is the observed entries' log-likelihood after each round.

    Each round extrapolates from two EM steps, and falls back to the plain step if that lowers the
    likelihood. This is SQUAREM: Varadhan and Roland (2008), "Simple and globally convergent
    methods for accelerating the convergence of any EM algorithm".
    """
    backend = rows.backend
    d = rows.width
    purpose = f"EM for {k:,} components of {d:,} features"
    require_memory(backend, 64 * d * (k + 1) ** 2, purpose, "Use fewer components")
    model, noise_floor = _initialize_model(rows, weights, k, solver, feature_names)
    likelihood, first_iterate = _run_em_step(rows, weights, model, noise_floor)
    history = [likelihood]
    max_length = _STEP_GROWTH
    for _ in range(max_iter):
        # `first_iterate` and `second_iterate` are `model` after one and two EM steps.
        plain_likelihood, second_iterate = _run_em_step(rows, weights, first_iterate, noise_floor)
        candidate, length = _extrapolate_model(
            model, first_iterate, second_iterate, max_length, noise_floor
        )
        likelihood, successor = _run_em_step(rows, weights, candidate, noise_floor)
        if likelihood >= plain_likelihood:
            if length == max_length:
                max_length *= _STEP_GROWTH
        else:
            candidate = first_iterate
            successor = second_iterate
            likelihood = plain_likelihood
            max_length = max(2.0, length / 2)
        if not likelihood > history[-1]:  # EM is monotone, so only rounding error is left.
            break
        model = candidate
        first_iterate = successor
        history.append(likelihood)
        # Test the gain over two rounds, because a rejected extrapolation makes one gain small.
        if len(history) > 2 and likelihood - history[-3] <= tol * sum_weights(len(rows), weights):
            break
    else:
        raise ConvergenceError(
            f"EM did not converge to tol={tol:g} in max_iter={max_iter} rounds. Raise either, or "
            "lower n_components."
        )
    # Rotate the weights to the axes, order and signs of the closed form.
    axes, lengths, _ = backend.svd(model.weights)
    aligned = replace(model, weights=axes * lengths * compute_sign_flips(backend, axes))
    return GaussianFit(aligned, float(model.noise[0]), history)


def _initialize_model(
    rows: RowSource,
    weights: Weights,
    k: int,
    solver: EigenSolver,
    feature_names: Sequence[object] | None,
) -> tuple[LatentGaussian, float]:
    """Return an approximate PCA of the mean-imputed rows, and a lower bound on the noise."""
    backend, xp = rows.backend, rows.backend.xp
    n, d = sum_weights(len(rows), weights), rows.width

    def compute_weighted_sums(terms: Rows) -> Array:
        return sum_rows(apply_weights(terms, weights))

    max_magnitude = check_finite(fill_nan_with_zero(rows))
    counts = compute_weighted_sums(rows.map_blocks(lambda block: ~xp.isnan(block)))
    message = "X has no observed value in the column(s) {}. Drop them."
    validate_columns(backend, counts == 0, feature_names, message)
    scaled, unit = rescale_to_safe_range(rows.astype(xp.float64), max_magnitude)
    mean = compute_weighted_sums(fill_nan_with_zero(scaled)) / counts
    filled = fill_nan_with_zero(scaled.subtract_row(mean))
    column_variances = compute_weighted_sums(filled.map_blocks(xp.square)) / counts
    variance = float(xp.mean(column_variances))
    if variance <= (4 * backend.get_eps(xp.float64)) ** 2 * float(xp.mean(mean**2)):
        raise ValueError(_CONSTANT_DATA_MESSAGE)
    unit = float(unit[0, 0])
    spreads = xp.sqrt(column_variances) * unit
    if extremes := ExtremeValues.from_sample(rows, spreads):
        extremes.validate_ratio(MAX_RATIO_EM)
    validate_column_spreads(spreads, MAX_RATIO_SVD)
    spreads = extremes.ordinary_spreads if extremes else spreads
    normal = NormalOperator(apply_weights(filled, None if weights is None else np.sqrt(weights)))
    if solver.can_iterate(d, k):
        spectrum = solver.estimate_eigenpairs(normal, k, _INITIAL_LANCZOS_PASSES)
    else:
        spectrum = solver.find_eigenpairs(normal, k)
    # EM cannot move a weight or a noise away from 0, so both start above it.
    variances = backend.clamp_min(spectrum.values[:k] / n, 1e-6 * variance)
    noise = max(variance - float(xp.sum(variances)) / d, 1e-4 * variance) ** 0.5
    loadings = spectrum.vectors[:, :k] * xp.sqrt(variances) * unit
    # Noise below the rounding of a typical column, or of a whole row, cannot be measured.
    median_spread = float(xp.sort(spreads)[(d - 1) // 2])
    column_rounding = max(4 * backend.get_eps(rows.dtype), 1e-9) * median_spread
    row_rounding = 1e-13 * (d * variance) ** 0.5 * unit
    model = LatentGaussian(backend, mean * unit, loadings, backend.full((d,), noise * unit))
    return model, max(column_rounding, row_rounding)


def _run_em_step(
    rows: Rows, weights: Weights, model: LatentGaussian, noise_floor: float
) -> tuple[float, LatentGaussian]:
    """Compute the model's log-likelihood and its EM successor, in one pass.

    The M step also fits a mean and a covariance for the latent variables, and absorbs them into
    the model. Without that, the weights' lengths converge very slowly when the noise is low. See
    Liu, Rubin and Wu (1998), "Parameter expansion to accelerate EM: the PX-EM algorithm".
    """
    backend, xp = rows.backend, rows.backend.xp
    d, k = model.weights.shape

    def compute_block_statistics(block: Array, span: slice) -> tuple[Array, ...]:
        """Run the E step: a block's sufficient statistics, with 1 appended to z for the mean."""
        posterior = model.compute_posterior(block, has_missing=True)
        count = block.shape[0]
        assert posterior.observed is not None
        z = xp.concat([posterior.mean, backend.full((count, 1), 1.0)], axis=1)
        second_moments = z[:, :, None] * z[:, None, :]
        second_moments[:, :k, :k] += posterior.covariance
        second_moments = xp.reshape(second_moments, (count, (k + 1) ** 2))
        unexplained = posterior.squared_residual + (k - xp.linalg.trace(posterior.covariance))
        densities = posterior.log_density
        if weights is not None:
            block_weights = backend.asarray(weights[span])
            second_moments *= block_weights[:, None]
            z = z * block_weights[:, None]
            unexplained = unexplained * block_weights
            densities = densities * block_weights
        sums = (xp.sum(x, axis=0) for x in (second_moments, unexplained, densities))
        return posterior.observed.mT @ second_moments, posterior.deviations.mT @ z, *sums

    feature_moments, products, latent_moments, unexplained, likelihood = rows.reduce_blocks(
        compute_block_statistics,
        row_scratch=2 * model.estimate_row_scratch(),
        summary_bytes=8 * d * (k + 1) ** 2,
    )
    feature_moments = xp.reshape(feature_moments, (d, k + 1, k + 1))
    # The M step regresses each feature on z. Inflating the diagonal by 1e-14 of itself keeps the
    # system positive definite for a feature that is observed in too few rows.
    inverse_factor = backend.inverse_cholesky(feature_moments * (1 + 1e-14 * backend.eye(k + 1)))
    solutions = inverse_factor @ (inverse_factor.mT @ products[..., None])
    coefficients = solutions[..., 0] * model.noise[:, None]
    latent_moments = xp.reshape(latent_moments, (k + 1, k + 1)) / sum_weights(len(rows), weights)
    latent_mean = latent_moments[:k, k]
    latent_cholesky = backend.cholesky(latent_moments[:k, :k] - latent_mean[:, None] * latent_mean)
    noise = model.noise * xp.sqrt(xp.abs(unexplained) / xp.sum(feature_moments[:, k, k]))
    return float(likelihood), LatentGaussian(
        backend,
        model.mean + (coefficients[:, k] + coefficients[:, :k] @ latent_mean),
        coefficients[:, :k] @ latent_cholesky,
        backend.clamp_min(noise, noise_floor),
    )


def _extrapolate_model(
    model: LatentGaussian,
    first_iterate: LatentGaussian,
    second_iterate: LatentGaussian,
    max_length: float,
    noise_floor: float,
) -> tuple[LatentGaussian, float]:
    """Return SQUAREM's extrapolation from three successive models, and its step length.

    A length of 1 gives `second_iterate`, and the length is at most `max_length`.
    """
    backend, xp = model.backend, model.backend.xp
    k = model.k
    unit = xp.max(xp.abs(model.weights)) + model.noise[0]

    start, once, twice = (
        xp.concat([m.weights, (m.mean - model.mean)[:, None], m.noise[:, None]], axis=1) / unit
        for m in (model, first_iterate, second_iterate)
    )
    first = once - start
    second = twice - once - first
    curvature = float(xp.linalg.vector_norm(second))
    length = min(max(float(xp.linalg.vector_norm(first)) / (curvature or 1.0), 1.0), max_length)
    extrapolated = (start + 2 * length * first + length**2 * second) * unit
    mean = model.mean + extrapolated[:, k]
    noise = xp.maximum(extrapolated[:, k + 1], second_iterate.noise / 10)
    noise = backend.clamp_min(noise, noise_floor)
    return replace(model, mean=mean, weights=extrapolated[:, :k], noise=noise), length
