"""The Gaussian likelihood of probabilistic PCA and Minka's evidence, from a spectrum."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from karhunen._backend import Array


def compute_log_density(
    xp: Any, variances: Array, noise: float, d: int, squares: Array, residual: Array
) -> Array:
    """The log-density of a d-dimensional Gaussian with k principal axes and isotropic noise.

    The covariance has `variances` (k,) along the axes, and the variance `noise` in the other d − k
    dimensions. `squares` (..., k) are a point's squared scores, and `residual` is its squared
    distance from the axes' span. See Tipping and Bishop (1999).
    """
    noise_dimension = d - variances.shape[0]
    total = d * math.log(2 * math.pi) + xp.sum(xp.log(variances)) + squares @ (1 / variances)
    if noise_dimension:
        total = total + noise_dimension * math.log(noise) + residual / noise
    return -total / 2


def compute_minka_evidence(values: NDArray[np.float64], n: int) -> NDArray[np.float64]:
    """Minka's (2000) Laplace approximation to the log evidence for each rank from 0 to d − 1.

    `values` are all d eigenvalues of the covariance of n ≥ d samples. Where the discarded ones
    are all 0 the evidence is infinite, and beyond that rank it is −∞.

    See Minka (2000), "Automatic choice of dimensionality for PCA". Cumulative sums give all the
    ranks in O(d²) operations.
    """
    from scipy.special import gammaln

    d = len(values)
    rank = int(np.count_nonzero(values))
    evidence = np.full(d, -np.inf)
    ranks = np.arange(min(rank, d))
    if rank < d:
        evidence[rank] = np.inf
    if rank == 0:
        return evidence
    values = values / values[0]
    noise = (np.cumsum(values[::-1])[::-1] / np.arange(d, 0, -1))[ranks]

    def compute_prefix_sums(terms: Any) -> Any:
        """The sum of the first k terms, for each k."""
        return np.cumsum(np.r_[0, terms])[ranks]

    def sum_log_gaps(gaps: Any) -> Any:
        return np.log(np.maximum(gaps, 1e-16)).sum()  # Exact ties would claim infinite evidence.

    leading, discarded_counts = values[ranks], d - ranks
    halves = discarded_counts / 2
    log_prior = compute_prefix_sums(gammaln(halves) - np.log(np.pi) * halves - np.log(2))
    log_determinant = compute_prefix_sums(np.log(leading)) + discarded_counts * np.log(noise)
    free_angles = d * ranks - ranks * (ranks + 1) / 2  # The parameters of k orthonormal directions.
    log_det_hessian = (
        compute_prefix_sums([sum_log_gaps(leading[i] - values[i + 1 :]) for i in ranks])
        + compute_prefix_sums([sum_log_gaps(1 / leading[j] - 1 / leading[:j]) for j in ranks])
        + discarded_counts * np.array([sum_log_gaps(1 / noise[k] - 1 / leading[:k]) for k in ranks])
        + free_angles * np.log(n)
    )
    log_volume = (free_angles + ranks) * np.log(2 * np.pi) - log_det_hessian - ranks * np.log(n)
    evidence[ranks] = log_prior + (log_volume - n * log_determinant) / 2
    return evidence
