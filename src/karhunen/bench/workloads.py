"""What is timed: for each method, our call and the peers', on the same input."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import linalg
from scipy.sparse.linalg import eigsh, svds
from sklearn import cross_decomposition, decomposition, linear_model, manifold, random_projection
from sklearn.metrics.pairwise import pairwise_distances
from sklearn.pipeline import make_pipeline
from sklearn.utils.extmath import randomized_svd

import karhunen
from karhunen._backend import Array, get_backend
from karhunen._data.sparse import is_sparse
from karhunen.bench import baselines, data, error_metrics, kernel_workloads
from karhunen.bench.baselines import draw_and_eigh
from karhunen.bench.estimator_calls import fit_coefficients, fit_transform
from karhunen.bench.spec import BenchmarkSpec, ErrorMetric, Peer, Workload

__all__ = ["WORKLOADS", "BenchmarkSpec", "Workload", "draw_and_eigh"]

_MAX_GRAM_COLUMNS = 2000  # Beyond this, no expert would decompose a d × d matrix in full.
_DENSE_TRIALS = 10
_TRIDIAGONAL_TRIALS = 200


def _make_thin_svd_spec(X: Any) -> BenchmarkSpec:
    peers = [Peer("{library}.linalg.svd", baselines.library_svd, "all")]
    if X.ndim == 2:  # Unlike NumPy, SciPy computes float32 in float32.
        svd = partial(linalg.svd, full_matrices=False, check_finite=False)
        peers.append(Peer("scipy.linalg.svd", svd))
    return BenchmarkSpec.from_peers(
        peers, (X,), karhunen.linalg.thin_svd, make_metric=error_metrics.make_thin_svd_metric
    )


def _make_randomized_svd_spec(X: Any, *, k: int = 20) -> BenchmarkSpec:
    k = min(k, *X.shape)
    peers = [Peer("scikit-learn", lambda X: randomized_svd(X, k, random_state=0)[1])]
    if is_sparse(X):
        peers.append(Peer("scipy svds", lambda X: svds(X, k, random_state=0)[1]))
    else:
        iterate = partial(baselines.run_subspace_iteration, k=k)
        peers.append(Peer("subspace iteration in {library}", iterate, "all"))
    return BenchmarkSpec.from_peers(
        peers,
        (X,),
        lambda X: karhunen.linalg.randomized_svd(X, k).S,
        make_metric=partial(error_metrics.make_truncated_svd_metric, k=k),
        effective_settings={"k": k},
    )


def _make_spiked_spec(
    X: Any, *, n: int = 300, d: int = 100, strength: float = 1, noise: str = "gaussian"
) -> BenchmarkSpec:
    """Simulate as many trials as X has rows, on X's backend. X's values are not used."""
    trials, dtype = len(X), X.dtype

    def run_karhunen(X: Array) -> Any:
        draws = karhunen.simulate_spiked(
            n, d, strength, trials, noise=noise, backend=get_backend(X), dtype=dtype, random_state=0
        )
        return draws.eigenvalues, draws.overlaps

    def make_loop_peer(
        name: str, trial: Callable[[np.random.Generator], Any], max_trials: int
    ) -> Peer:
        count = min(max_trials, trials)

        def run_trials(_: Any) -> Any:
            rng = np.random.default_rng(0)
            return [np.array(x) for x in zip(*(trial(rng) for _ in range(count)), strict=True)]

        return Peer(name, run_trials, repeats=trials / count)

    dense = partial(draw_and_eigh, n=n, d=d, spikes=[strength], noise=noise)
    peers = [make_loop_peer("draw and eigh", dense, _DENSE_TRIALS)]
    if noise == "gaussian":
        tridiagonal = partial(baselines.run_tridiagonal_trial, n=n, d=d, strength=strength)
        peers.append(make_loop_peer("scipy, tridiagonal model", tridiagonal, _TRIDIAGONAL_TRIALS))
        if d > _MAX_GRAM_COLUMNS or n * d > 10**8:
            del peers[0]
    return BenchmarkSpec.from_peers(
        peers,
        (X[:1],),
        run_karhunen,
        make_metric=lambda _: error_metrics.make_spiked_law_metric(n, d, strength, noise),
    )


def _get_component_settings(estimator: Any) -> dict[str, int]:
    return {"k": estimator.n_components} if hasattr(estimator, "n_components") else {}


def _make_transformer_spec(
    X: Any,
    estimator: Any,
    peer_estimator: Any,
    make_metric: Callable[[Any], ErrorMetric],
    *extra_peers: Peer,
) -> BenchmarkSpec:
    """Compare karhunen's `fit_transform` with scikit-learn's, and with `extra_peers`."""
    peers = [Peer("scikit-learn", partial(fit_transform, peer_estimator)), *extra_peers]
    return BenchmarkSpec.from_peers(
        peers,
        (X,),
        partial(fit_transform, estimator),
        models=(estimator, peer_estimator),
        make_metric=make_metric,
        effective_settings=_get_component_settings(estimator),
    )


def _make_regressor_spec(
    X: Any,
    estimator: Any,
    peer_estimator: Any,
    make_metric: Callable[..., ErrorMetric],
    *extra_peers: Peer,
) -> BenchmarkSpec:
    """The same for `fit` of two regressions, on a simulated response."""
    y = data.make_response(X)
    peers = [Peer("scikit-learn", partial(fit_coefficients, peer_estimator)), *extra_peers]
    return BenchmarkSpec.from_peers(
        peers,
        (X, y),
        partial(fit_coefficients, estimator),
        models=(estimator, peer_estimator),
        make_metric=partial(make_metric, y=y),
        effective_settings=_get_component_settings(estimator),
    )


def _make_gram_peers(X: Any, name: str, call: Callable[..., Any]) -> list[Peer]:
    """A peer that forms XᵀX on each backend, for data where that makes sense."""
    return [Peer(name, call, "all")] if _is_tall(X) and not is_sparse(X) else []


def _is_tall(X: Any) -> bool:
    return bool(X.shape[1] <= min(X.shape[0], _MAX_GRAM_COLUMNS))


def _make_pca_spec(estimator: Any, X: Any, *, k: int = 10) -> BenchmarkSpec:
    k = min(k, *X.shape)
    extra_peers = _make_gram_peers(
        X, "covariance and eigh in {library}", partial(baselines.run_covariance_pca, k=k)
    )
    peer_estimator = decomposition.PCA(k, random_state=0)
    if is_sparse(X) and _is_tall(X):  # Its default for sparse data is ARPACK.
        direct = decomposition.PCA(k, svd_solver="covariance_eigh")
        extra_peers.append(Peer("scikit-learn, covariance_eigh", partial(fit_transform, direct)))
    return _make_transformer_spec(
        X, estimator(k), peer_estimator, partial(error_metrics.make_pca_metric, k=k), *extra_peers
    )


def _make_factor_analysis_spec(X: Any, *, k: int = 10) -> BenchmarkSpec:
    k = min(k, max(1, min(X.shape) // 3))
    make_metric = partial(error_metrics.make_factor_analysis_metric, k=k)
    return _make_transformer_spec(
        X, karhunen.FactorAnalysis(k), decomposition.FactorAnalysis(k), make_metric
    )


def _make_pcr_spec(X: Any, *, k: int = 10) -> BenchmarkSpec:
    k = min(k, *X.shape)
    peer_estimator = make_pipeline(
        decomposition.PCA(k, random_state=0), linear_model.LinearRegression()
    )
    return _make_regressor_spec(
        X, karhunen.PCR(k), peer_estimator, partial(error_metrics.make_pcr_metric, k=k)
    )


def _make_ridge_spec(X: Any) -> BenchmarkSpec:
    extra_peers = _make_gram_peers(
        X, "normal equations in {library}", baselines.solve_normal_equations
    )
    if is_sparse(X):  # It then iterates, by default only to a residual of 1e-4.
        tight = partial(fit_coefficients, linear_model.Ridge(tol=1e-8))
        extra_peers.append(Peer("scikit-learn, tol=1e-8", tight))
    return _make_regressor_spec(
        X, karhunen.Ridge(), linear_model.Ridge(), error_metrics.make_ridge_metric, *extra_peers
    )


def _make_pls_spec(X: Any, *, k: int = 10) -> BenchmarkSpec:
    k = min(k, *X.shape)
    peer_estimator = cross_decomposition.PLSRegression(k)
    return _make_regressor_spec(
        X, karhunen.PLSRegression(k), peer_estimator, partial(error_metrics.make_pls_metric, k=k)
    )


def _make_mds_spec(X: Any, *, k: int = 2) -> BenchmarkSpec:
    k = min(k, len(X) - 1)

    def run_peer(X: Any) -> Any:
        inner_products = baselines.center_kernel(
            pairwise_distances(X, metric="cityblock") ** 2 / -2
        )
        values, vectors = eigsh(inner_products, k, which="LA")
        return None, vectors * np.sqrt(np.maximum(values, 0))

    return BenchmarkSpec.from_peers(
        [Peer("scipy eigsh", run_peer)],
        (X,),
        partial(fit_transform, karhunen.ClassicalMDS(k, metric="cityblock")),
        make_metric=partial(error_metrics.make_cityblock_mds_metric, k=k),
        effective_settings={"k": k},
    )


def _make_isomap_spec(X: Any, *, k: int = 2) -> BenchmarkSpec:
    n_neighbors, k = min(10, len(X) - 1), min(k, len(X) - 1)
    estimator = karhunen.Isomap(n_neighbors=n_neighbors, n_components=k, disconnected="bridge")
    peer_estimator = manifold.Isomap(n_neighbors=n_neighbors, n_components=k)
    return _make_transformer_spec(
        X,
        estimator,
        peer_estimator,
        partial(error_metrics.make_isomap_metric, n_neighbors=n_neighbors, k=k),
    )


def _make_tsne_spec(X: Any, steps: int = 300) -> BenchmarkSpec:
    if not np.ptp(X, axis=0).any():  # scikit-learn's t-SNE would crash the process.
        raise ValueError("All the rows are equal, so they have no neighbours to keep.")
    settings: dict[str, Any] = {"perplexity": min(30, max(len(X) / 4, 1)), "max_iter": steps}
    peer_estimator = manifold.TSNE(n_jobs=-1, random_state=0, **settings)
    return _make_transformer_spec(
        X, karhunen.TSNE(**settings), peer_estimator, error_metrics.make_trustworthiness_metric
    )


def _make_projection_spec(name: str, X: Any, *, k: int = 100) -> BenchmarkSpec:
    estimator, peer_estimator = (
        getattr(module, name)(k, random_state=0) for module in (karhunen, random_projection)
    )
    return _make_transformer_spec(
        X, estimator, peer_estimator, error_metrics.make_distortion_metric
    )


_TALL_DATA = partial(data.factors, d=100)
_SQUARE_DATA = partial(data.make_decaying, d=1000)

WORKLOADS = {
    "thin_svd": Workload(_make_thin_svd_spec, _TALL_DATA, 20_000, takes_stacks=True),
    "randomized_svd": Workload(_make_randomized_svd_spec, _SQUARE_DATA, 5000, takes_sparse=True),
    "top_eigh": Workload(
        kernel_workloads.make_top_eigh_spec, data.clustered, 3000, 5000, is_pairwise=True
    ),
    "double_center": Workload(
        kernel_workloads.make_double_center_spec, data.clustered, 3000, 5000, is_pairwise=True
    ),
    "NystromKernelPCA": Workload(
        kernel_workloads.make_nystrom_spec, data.clustered, 30_000, takes_sparse=True
    ),
    "simulate_spiked": Workload(
        _make_spiked_spec, lambda n, d=1: np.zeros((n, 1)), 20_000, 20_000, False
    ),
    "KernelPCA": Workload(
        kernel_workloads.make_kernel_pca_spec, data.clustered, 4000, 10_000, takes_sparse=True
    ),
    "PCA": Workload(partial(_make_pca_spec, karhunen.PCA), _TALL_DATA, 50_000, takes_sparse=True),
    "ProbabilisticPCA": Workload(
        partial(_make_pca_spec, karhunen.ProbabilisticPCA), _TALL_DATA, 50_000
    ),
    "FactorAnalysis": Workload(_make_factor_analysis_spec, _TALL_DATA, 10_000),
    "PCR": Workload(_make_pcr_spec, _TALL_DATA, 50_000),
    "Ridge": Workload(_make_ridge_spec, _TALL_DATA, 50_000, takes_sparse=True),
    "PLSRegression": Workload(_make_pls_spec, _TALL_DATA, 20_000),
    "ClassicalMDS": Workload(_make_mds_spec, data.clustered, 1500, 5000, is_pairwise=True),
    "Isomap": Workload(_make_isomap_spec, data.make_swiss_roll, 800, 3000, is_pairwise=True),
    "TSNE": Workload(_make_tsne_spec, data.clustered, 300, 2000),
    **{
        name: Workload(partial(_make_projection_spec, name), _SQUARE_DATA, 5000)
        for name in ("GaussianRandomProjection", "SparseRandomProjection")
    },
    "RandomFourierFeatures": Workload(kernel_workloads.make_fourier_spec, data.clustered, 20_000),
}
