"""A covariance matrix from few samples, by shrinking the sample covariance's eigenvalues.

Nonlinear shrinkage applies to any population spectrum. Donoho, Gavish and Johnstone's shrinkers
apply to a covariance that is white except for a few spikes.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from karhunen._arguments import check_choice, check_flag, check_number
from karhunen._backend import Array, Backend, Floats, preserve_jax_type
from karhunen._data.checks import check_result, validate_columns
from karhunen._data.inputs import as_rows
from karhunen._data.source import ArrayRows, enter_data_context
from karhunen._execution.budget import require_result_memory
from karhunen.rmt._laws.limits import spike_overlap, spike_strength
from karhunen.rmt._spectrum import NormalizedData

_BANDWIDTH = 1.5  # η·|m|·√n, so that the sampling error of m is about 1/√n of it.
# Each iteration at least halves the error of log η, which is largest near 0 for d close to n.
_MAX_ITERATIONS = 12
_LOG_WIDTH_TOL = 0.25  # Of log η. The estimate is valid at any η, so a rough one suffices.

SHRINKERS: dict[str, Callable[[Floats, Floats, Floats], Floats]] = {
    "frobenius": lambda spike, cos2, sin2: spike * cos2 + sin2,
    "operator": lambda spike, cos2, sin2: spike,
    "nuclear": lambda spike, cos2, sin2: 1 + (spike - 1) * np.maximum(cos2 - sin2, 0),
    "stein": lambda spike, cos2, sin2: spike / (cos2 + spike * sin2),
}
"""For each loss, the best eigenvalue in unit noise.

The arguments are the population's eigenvalue, and the squared cosine and sine of the angle between
its eigenvector and the sample's.
"""


@preserve_jax_type
def shrink_covariance(
    X: Any,
    method: str = "nonlinear",
    *,
    loss: str = "frobenius",
    noise_variance: float | None = None,
    center: bool = True,
) -> Array:
    """Estimate the covariance of the rows of X, where d is comparable to n or exceeds it.

    The result has the eigenvectors of the sample covariance, and eigenvalues corrected for the
    spread that sampling adds. It costs about n·d² + 10·d³ operations in float64, or for d > n about
    n·d² + 6·n²·d.

    Parameters
    ----------
    X : array, sparse matrix or Dask array of shape (n, d)
        The data.
    method : {"nonlinear", "spiked"}, default="nonlinear"
        "nonlinear" suits any spectrum. "spiked" assumes white noise plus a few strong
        directions.
    loss : {"frobenius", "operator", "nuclear", "stein"}, default="frobenius"
        What "spiked" minimises: a norm of the estimate E less the truth Σ, or Stein's loss
        tr(Σ⁻¹E) − log det(Σ⁻¹E) − d. "nonlinear" minimises the Frobenius norm. The "operator"
        shrinker is discontinuous at the edge of the bulk: a noise eigenvalue above the edge
        becomes a spike of 1 + √(d/n) times the noise variance.
    noise_variance : float, optional
        For "spiked", the variance of the white part. By default it is estimated from the median
        eigenvalue. If at least half of the eigenvalues are 0, there is no noise and no
        shrinkage.
    center : bool, default=True
        Whether to subtract the columns' means, and count n − 1 samples. False takes them to be
        0.

    Returns
    -------
    array of shape (d, d)
        On the backend and in the float dtype of X. It is symmetric, and positive definite
        unless X has a constant column or an exact dependency among its columns, whose variance
        stays 0.

    Raises
    ------
    ValueError
        If X is not finite or has too few rows, if a column's variance is lost to rounding, or
        if `loss` or `noise_variance` is given with "nonlinear".
    MemoryError
        If the result exceeds the memory, or the scratch exceeds the budget.

    References
    ----------
    - Ledoit and Péché (2011), "Eigenvectors of some large sample covariance matrix ensembles",
      Probability Theory and Related Fields 151.
    - Donoho, Gavish and Johnstone (2018), "Optimal shrinkage of eigenvalues in the spiked
      covariance model", Annals of Statistics 46(4).

    Examples
    --------
    >>> import numpy as np
    >>> from karhunen import rmt
    >>> X = np.random.default_rng(0).standard_normal((20, 40))
    >>> print(np.linalg.matrix_rank(np.cov(X.T)), np.linalg.matrix_rank(rmt.shrink_covariance(X)))
    19 40
    """
    rows = as_rows(X, distributed=True)
    backend, d = rows.backend, rows.width
    method = check_choice("method", method, ("nonlinear", "spiked"))
    loss = check_choice("loss", loss, SHRINKERS)
    center = check_flag("center", center)
    if noise_variance is not None:
        noise_variance = check_number("noise_variance", noise_variance, above=0)
    if method == "nonlinear" and (loss != "frobenius" or noise_variance is not None):
        unused = f"loss={loss!r}" if loss != "frobenius" else f"noise_variance={noise_variance!r}"
        raise ValueError(f"{unused} needs method='spiked'. Pass that, or leave it out.")
    if center and len(rows) < 2:
        raise ValueError(
            "X has 1 row, and a covariance about the mean needs at least 2. If the mean is known "
            "to be 0, pass center=False."
        )
    require_result_memory(backend, d * rows.row_bytes, "The covariance", "Use fewer features")

    with enter_data_context(rows, "shrink_covariance") as rows:
        data = NormalizedData.from_rows(rows, center)
        if data.shape[1] == 0:
            return backend.full((d, d), 0.0, rows.dtype)
        values, vectors = data.compute_spectrum(data.to_rows(), lambda _: 0.0)
        _check_resolved(data, values, vectors)
        if method == "nonlinear":
            shape = data.get_noise_shape(values)
            variances, null_variance = estimate_variances(backend, values / data.shape[0], shape)
        else:
            variances, null_variance = _estimate_spiked_variances(
                data, values, loss, noise_variance
            )
        return _assemble_covariance(data, vectors, variances, null_variance)


def estimate_variances(
    backend: Backend, values: Floats, shape: tuple[int, int]
) -> tuple[Floats, float]:
    """Estimate the variance along each eigenvector, and in the null space which d > n forces.

    `values` are the r nonzero eigenvalues λⱼ of the covariance S of n × d data, descending. Let m
    be the Stieltjes transform of these and n − r zeros. Ledoit and Péché's identity,
    tr Σ(S − z)⁻¹/n = −1/(z·m(z)) − 1, makes Im(−1/m − z)/Im(z·m) a mean of the true variances
    uⱼᵀΣuⱼ with the weights λⱼ/|λⱼ − z|². It is taken at z = λ + iη for each λ. Being a mean, it is
    positive, and right for white noise at any η. It costs 15·r² to 90·r² operations.
    """
    from scipy.optimize import isotonic_regression

    xp, (n, d), rank = backend.xp, shape, len(values)
    unit = math.sqrt(values[0]) * math.sqrt(values[-1])
    poles = backend.asarray(values / unit)
    has_null_space = rank == n < d
    # The last point gives the least variance that any direction can have.
    points = np.r_[values, 0 if has_null_space else values[-1]] / unit
    step = _BANDWIDTH / math.sqrt(n)

    def compute_means(widths: Floats, terms: Array) -> Floats:
        """The sums of each column of `terms` (r, 2) over n·|λⱼ − z|², at each z."""

        def sum_block(z: Array) -> Array:
            squares = backend.apply_in_place("square", poles - z[:, :1])
            squares += z[:, 1:] ** 2
            return backend.apply_in_place("reciprocal", squares) @ terms

        rows = ArrayRows(backend.asarray(np.stack([points, widths], axis=1)), backend)
        sums = rows.map_blocks(sum_block, 2, row_scratch=16 * rank).collect()
        return np.asarray(backend.to_host(sums).T / n)

    widths = step * np.r_[values, values[-1]] / unit
    terms = xp.stack([xp.ones_like(poles), poles], axis=1)
    for iteration in range(1, _MAX_ITERATIONS + 1):
        total, weighted = compute_means(widths, terms)
        total += (1 - rank / n) / (points**2 + widths**2)
        real = weighted - points * total
        squared_modulus = real**2 + (widths * total) ** 2
        updated = step / np.sqrt(squared_modulus)
        if abs(np.log(updated / widths)).max() < _LOG_WIDTH_TOL or iteration == _MAX_ITERATIONS:
            break
        widths = updated

    null_variance, floor = 0.0, points[-1]
    if has_null_space:  # The mean at z = iη, with the weights 1/|λⱼ − z|² for all d eigenvalues.
        denominator = widths[-1] ** 2 * total[-1] + d / n - 1
        null_variance = floor = float(real[-1] / squared_modulus[-1] / denominator)
    means = np.maximum((total / squared_modulus - 1) / weighted, floor)[:-1]
    # Averaging pulls a spike towards the bulk. One Richardson-Lucy step undoes most of that.
    smooth = isotonic_regression(means, increasing=False).x
    convolved = compute_means(widths, terms * backend.asarray(np.c_[smooth]))[1] / weighted
    variances = isotonic_regression(means * smooth / convolved[:-1], increasing=False).x
    return np.maximum(variances, floor) * unit, null_variance * unit


def shrink_spiked_eigenvalues(values: Floats, ratio: float, loss: str) -> Floats:
    """The best eigenvalue for each of these sample eigenvalues, in unit noise. 1 in the bulk."""
    strengths = spike_strength(values, ratio)
    is_spike = strengths > 0
    strengths = strengths[is_spike]
    # 1 − cos² would round to 0 for a strong spike, and Stein's shrinker multiplies it by the spike.
    sin2 = ratio / strengths * (strengths + 1) / (strengths + ratio)
    variances = np.ones_like(values)
    variances[is_spike] = SHRINKERS[loss](1 + strengths, spike_overlap(strengths, ratio), sin2)
    return variances


def _check_resolved(data: NormalizedData, values: Floats, vectors: Array) -> None:
    """Raise for columns whose variance was lost in the rounding of far larger ones."""
    backend = data.source.backend
    explained = vectors**2 @ backend.asarray(values)
    error = backend.xp.abs(explained / data.norms / data.norms - 1)
    is_unresolved = (data.norms > 0) & (error > 0.01)
    message = (
        "The column(s) {} of X have a variance below the rounding error of the other "
        "columns. Standardise the columns, or remove any fill values."
    )
    validate_columns(backend, is_unresolved, None, message)


def _estimate_spiked_variances(
    data: NormalizedData, values: Floats, loss: str, noise_variance: float | None
) -> tuple[Floats, float]:
    """The variance along each eigenvector of the scatter, and that in the other directions."""
    n, d = data.get_noise_shape(values)
    sample = values / data.shape[0]
    # Repeated rows leave n independent ones, whose scatter is n times the sample covariance.
    noise = data.estimate_noise_variance(n * sample, noise_variance)
    if noise == 0:
        return sample, 0.0
    variances = noise * shrink_spiked_eigenvalues(sample / noise, d / n, loss)
    has_dependent_columns = len(values) < min(n, data.shape[1])
    return variances, 0.0 if has_dependent_columns else noise


def _assemble_covariance(
    data: NormalizedData, vectors: Array, variances: Floats, null_variance: float
) -> Array:
    """V·diag(variances)·Vᵀ + null_variance·(I − VVᵀ) on the varying columns, in the units of X.

    Each strip of the upper triangle is mirrored, which makes the result exactly symmetric.
    """
    backend, dtype, d = data.source.backend, data.source.dtype, data.source.width
    xp, varies = backend.xp, backend.to_float64(data.norms > 0)
    indices = np.flatnonzero(variances != null_variance)
    vectors = xp.take(vectors, backend.asarray(indices), axis=1) * varies[:, None]
    excess = backend.asarray(variances[indices] - null_variance)
    result = backend.empty((d, d), dtype)

    def fill_strip(block: Array, span: slice) -> int:
        size = span.stop - span.start
        strip = (block * excess) @ vectors[span.start :, :].mT
        square = strip[:, :size]
        null_diagonal = backend.eye(size) * (null_variance * varies[span])
        strip[:, :size] = (square + square.mT) / 2 + null_diagonal
        strip = backend.cast(strip * data.unit * data.unit, dtype)
        result[span, span.start :] = strip
        result[span.start :, span] = strip.mT
        return 0

    ArrayRows(vectors, backend).reduce_blocks(fill_strip, row_scratch=16 * d)
    is_too_small = xp.linalg.diagonal(result) < xp.finfo(dtype).smallest_normal
    message = f"The variance of the column(s) {{}} of X underflows {dtype}. Rescale X."
    validate_columns(backend, is_too_small & (varies > 0), None, message)
    return check_result(backend, result, "The covariance", "Rescale X")
