"""How each kind of result is compared with a reference that does not use karhunen.

Each function takes the rows in float64, and returns an `ErrorMetric`. An estimator's result is the
pair (model, scores).
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from scipy import linalg, stats
from scipy.sparse.linalg import lsqr
from scipy.spatial.distance import cdist, pdist
from sklearn import manifold

import karhunen
from karhunen._backend import HOST, Array, asarray
from karhunen._data.sparse import is_sparse
from karhunen.bench import baselines
from karhunen.bench import reference_spectra as spectra
from karhunen.bench.kernels import KernelFunction
from karhunen.bench.spec import Accuracy, ErrorMetric

_EIGENVALUE_DESCRIPTION = "the largest relative error of an eigenvalue"
_MIN_EIGENVALUE_RATIO = 1e-6  # Of the largest. A smaller one's error is relative to this.
_MAX_EXACT_ROWS = 60_000  # A pass over the exact kernel then takes about 10 s on two cores.
_SAMPLED_ROWS = 300
_MAX_DENSE_TRIAL_FLOPS = 1e9
_REFERENCE_FLOPS = 5e10
_MAX_LSQR_STEPS = 20_000


def _to_host(x: Array) -> Any:
    return asarray(x, HOST).astype(np.float64, copy=False)


def _make_metric(description: str, compute_error: Callable[[Any], Any]) -> ErrorMetric:
    return ErrorMetric(description, lambda result: Accuracy(float(compute_error(result))))


def make_entry_metric(exact: Any, noun: str) -> ErrorMetric:
    """Compare an array with `exact`, whose entries `noun` names."""

    def compute_error(actual: Array) -> Any:
        difference = _to_host(actual).reshape(exact.shape) - exact
        return np.abs(difference).max() / (np.abs(exact).max() or 1)

    return _make_metric(f"the largest error of any {noun}, over the largest {noun}", compute_error)


def _sum_squared_scores(result: tuple[Any, Array]) -> Any:
    """The scores' sums of squares, which are the eigenvalues for every kind of PCA."""
    return np.sum(_to_host(result[1]) ** 2, axis=0)


def make_eigenvalue_metric(
    exact: Any, read: Callable[[Any], Any] = _to_host, suffix: str = ""
) -> ErrorMetric:
    """Compare the values that `read` takes from a result, in any order, with `exact`."""
    sizes = np.maximum(np.abs(exact), _MIN_EIGENVALUE_RATIO * np.abs(exact).max() or 1)

    def compute_error(result: Any) -> Any:
        actual = np.sort(read(result))[::-1][: len(exact)]
        return np.max(np.abs(np.pad(actual, (0, len(exact) - len(actual))) - exact) / sizes)

    return _make_metric(_EIGENVALUE_DESCRIPTION + suffix, compute_error)


def make_thin_svd_metric(X: Any) -> ErrorMetric:
    exact = np.linalg.svd(X, compute_uv=False)
    norms = np.where(exact[..., :1] > 0, exact[..., :1], 1)

    def compute_error(result: Any) -> Any:
        U, S, Vh = map(_to_host, result)
        residual = np.linalg.norm(U * S[..., None, :] @ Vh - X, axis=-2)
        identity = np.eye(S.shape[-1])
        parts = (S - exact) / norms, residual / norms, U.mT @ U - identity, Vh @ Vh.mT - identity
        return np.max([np.abs(part).max() for part in parts])

    return _make_metric(
        "the largest error in S, in U·S·Vh (both over ‖X‖) or in orthogonality", compute_error
    )


def make_truncated_svd_metric(X: Any, k: int) -> ErrorMetric:
    return make_eigenvalue_metric(
        spectra.compute_squared_singular_values(X, k), lambda S: _to_host(S) ** 2
    )


def make_top_eigh_metric(X: Any, kernel: KernelFunction, k: int) -> ErrorMetric:
    return make_eigenvalue_metric(spectra.compute_leading_eigenvalues(kernel(X, X), k))


def make_double_center_metric(X: Any, kernel: KernelFunction) -> ErrorMetric:
    return make_entry_metric(spectra.center_kernel(kernel(X, X)), "entry")


def make_pca_metric(X: Any, k: int) -> ErrorMetric:
    def read_eigenvalues(result: tuple[Any, Array]) -> Any:
        if isinstance(result[0], karhunen.ProbabilisticPCA):  # Its scores are shrunk.
            return X.shape[0] * _to_host(result[0].explained_variance_)
        return _sum_squared_scores(result)

    return make_eigenvalue_metric(
        spectra.compute_squared_singular_values(spectra.center_columns(X), k), read_eigenvalues
    )


def make_kernel_pca_metric(X: Any, kernel: KernelFunction, k: int, tol: float) -> ErrorMetric:
    exact = spectra.solve_exact_kernel_pca(X, kernel, k, tol)
    return make_eigenvalue_metric(exact, _sum_squared_scores, ", against exact kernel PCA")


def make_nystrom_metric(X: Any, kernel: KernelFunction, k: int, tol: float) -> ErrorMetric:
    if X.shape[0] <= _MAX_EXACT_ROWS:
        return make_kernel_pca_metric(X, kernel, k, tol)
    estimate = spectra.estimate_kernel_pca(X, kernel, k)
    return make_eigenvalue_metric(
        estimate, _sum_squared_scores, ", against an estimate of exact kernel PCA"
    )


def make_cityblock_mds_metric(X: Any, k: int) -> ErrorMetric:
    inner_products = spectra.center_kernel(cdist(X, X, "cityblock") ** 2 / -2)
    return make_eigenvalue_metric(
        np.maximum(spectra.compute_leading_eigenvalues(inner_products, k), 0), _sum_squared_scores
    )


def make_isomap_metric(X: Any, n_neighbors: int, k: int) -> ErrorMetric:
    paths = manifold.Isomap(n_neighbors=n_neighbors, n_components=1).fit(X).dist_matrix_
    exact = spectra.compute_leading_eigenvalues(spectra.center_kernel(paths**2 / -2), k)
    return make_eigenvalue_metric(np.maximum(exact, 0), _sum_squared_scores)


def make_factor_analysis_metric(X: Any, k: int) -> ErrorMetric:
    root = np.linalg.qr(X - X.mean(0), mode="r") / np.sqrt(len(X))
    max_likelihood = spectra.maximize_factor_likelihood(root, k)

    def compute_likelihood_gap(result: tuple[Any, Array]) -> Any:
        model = result[0]
        deviations = np.sqrt(_to_host(model.noise_variance_))
        _, values, axes = np.linalg.svd(
            _to_host(model.components_) / deviations, full_matrices=False
        )
        whitened = root / deviations
        explained = np.sum((whitened @ axes.T) ** 2 * values**2 / (1 + values**2))
        log_determinant = 2 * np.log(deviations).sum() + np.log1p(values**2).sum()
        return np.maximum(
            max_likelihood + (log_determinant + np.sum(whitened**2) - explained) / 2, 0
        )

    return _make_metric("the shortfall in log-likelihood for each row", compute_likelihood_gap)


def _make_coefficient_metric(exact: Any) -> ErrorMetric:
    return make_entry_metric(exact, "coefficient")


def make_ridge_metric(X: Any, y: Any) -> ErrorMetric:
    if is_sparse(X):
        centred = spectra.center_columns(X)
        exact, _, steps, *_ = lsqr(
            centred, _to_host(y), damp=1, atol=1e-14, btol=1e-14, conlim=0, iter_lim=_MAX_LSQR_STEPS
        )
        if steps >= _MAX_LSQR_STEPS:
            raise ArithmeticError(f"LSQR did not converge in {steps:,} steps.")
        return _make_coefficient_metric(exact)
    U, S, Vh = linalg.svd(X - X.mean(0), full_matrices=False)
    return _make_coefficient_metric(Vh.T @ (S / (S**2 + 1) * (U.T @ _to_host(y))))


def make_pcr_metric(X: Any, y: Any, k: int) -> ErrorMetric:
    U, S, Vh = linalg.svd(X - X.mean(0), full_matrices=False)
    k = min(k, int(np.sum(S / (S[0] or 1) > 1e-12)))
    return _make_coefficient_metric(Vh[:k].T @ (U[:, :k].T @ _to_host(y) / S[:k]))


def make_pls_metric(X: Any, y: Any, k: int) -> ErrorMetric:
    """Least squares on the standardised columns Z, in the Krylov space of ZᵀZ and Zᵀy."""
    scales = np.where(X.std(0) > 0, X.std(0), 1)
    Z = (X - X.mean(0)) / scales
    basis = np.empty((Z.shape[1], 0))
    direction = Z.T @ _to_host(y)
    for _ in range(k):
        length = np.linalg.norm(direction)
        for _ in range(2):
            direction = direction - basis @ (basis.T @ direction)
        if np.linalg.norm(direction) <= 1e-12 * length:
            break
        basis = np.c_[basis, direction / np.linalg.norm(direction)]
        direction = Z.T @ (Z @ basis[:, -1])
    return _make_coefficient_metric(basis @ np.linalg.lstsq(Z @ basis, _to_host(y))[0] / scales)


def _sample_indices(X: Any) -> Any:
    return np.random.default_rng(0).permutation(len(X))[:_SAMPLED_ROWS]


def make_trustworthiness_metric(X: Any) -> ErrorMetric:
    """Venna and Kaski's (2001) measure with 10 neighbours, averaged over a sample of the rows."""
    n, sample = len(X), _sample_indices(X)
    count = max(min(10, (n - 1) // 2), 1)
    ranks = np.argsort(np.argsort(cdist(X[sample], X), axis=1), axis=1)

    def compute_error(result: tuple[Any, Array]) -> Any:
        points = _to_host(result[1])
        nearest = np.argsort(cdist(points[sample], points), axis=1)[:, 1 : count + 1]
        excess = np.maximum(np.take_along_axis(ranks, nearest, axis=1) - count, 0)
        return 2 * excess.mean() / max(2 * n - 3 * count - 1, 1)

    return _make_metric("1 minus the trustworthiness of 10 neighbours", compute_error)


def make_distortion_metric(X: Any) -> ErrorMetric:
    sample = _sample_indices(X)
    before = pdist(X[sample], "sqeuclidean")

    def compute_error(result: tuple[Any, Array]) -> Any:
        after = pdist(_to_host(result[1])[sample], "sqeuclidean")
        changes = np.divide(after - before, before, out=np.zeros_like(before), where=before > 0)
        return np.sqrt(np.mean(changes**2))

    return _make_metric("the root-mean-square relative change of a squared distance", compute_error)


def make_kernel_feature_metric(X: Any, kernel: KernelFunction) -> ErrorMetric:
    sample = _sample_indices(X)
    exact = kernel(X[sample], X[sample])

    def compute_error(result: tuple[Any, Array]) -> Any:
        features = _to_host(result[1])[sample]
        return np.sqrt(np.mean((features @ features.T - exact) ** 2))

    return _make_metric("the root-mean-square error of a kernel value", compute_error)


@lru_cache(maxsize=1)  # Every number of trials is compared with the same draws.
def make_spiked_law_metric(n: int, d: int, strength: float, noise: str) -> ErrorMetric:
    """Two-sample Kolmogorov-Smirnov tests of the top eigenvalue and of its overlap.

    The p-value is the smaller of the two, doubled (Bonferroni). A result is the pair of samples.
    """
    rng = np.random.default_rng(1)
    flops = n * d * d + 5 * d**3
    if flops > _MAX_DENSE_TRIAL_FLOPS and noise == "gaussian":
        count = int(np.clip(2e6 / min(n, d), 30, 2000))
        source = "trials of the tridiagonal model"
        trials = [baselines.run_tridiagonal_trial(rng, n, d, strength) for _ in range(count)]
    else:
        count = int(np.clip(_REFERENCE_FLOPS / flops, 30, 2000))
        source = "dense trials"
        trials = [baselines.draw_and_eigh(rng, n, d, [strength], noise) for _ in range(count)]
    exact = [np.ravel(sample) for sample in zip(*trials, strict=True)]

    def compute_accuracy(result: Any) -> Accuracy:
        pairs = zip(result, exact, strict=True)
        tests = [stats.ks_2samp(_to_host(actual).ravel(), expected) for actual, expected in pairs]
        distance = np.max([test.statistic for test in tests])
        p_value = np.minimum(2 * np.min([test.pvalue for test in tests]), 1)
        return Accuracy(law_distance=float(distance), law_p_value=float(p_value))

    return ErrorMetric(
        f"the p-value of Kolmogorov-Smirnov tests against {count:,} {source}", compute_accuracy
    )
