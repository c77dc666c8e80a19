"""The benchmark specs of the methods that take a kernel."""

from functools import partial
from typing import Any

import numpy as np
from scipy.sparse.linalg import eigsh
from sklearn import decomposition, kernel_approximation, preprocessing
from sklearn.pipeline import make_pipeline

import karhunen
from karhunen._backend import HOST, Array
from karhunen.bench import baselines, error_metrics
from karhunen.bench.estimator_calls import fit_transform
from karhunen.bench.kernels import SKLEARN_KERNELS, compute_median_gamma, make_kernel
from karhunen.bench.spec import BenchmarkSpec, Peer

_DEFAULT_LANDMARKS = 500
# The counts that a peer tries in turn, until it reaches `max_error`.
_LANDMARK_COUNTS = (
    16,
    24,
    32,
    48,
    64,
    96,
    128,
    192,
    256,
    384,
    512,
    768,
    1024,
    1536,
    2048,
    3072,
    4096,
)
_PEER_COPIES = 3  # How many arrays of the kernel matrix's size a peer holds at once.


def make_top_eigh_spec(
    X: Any, *, k: int = 10, kernel: str = "rbf", gamma: float | None = None
) -> BenchmarkSpec:
    function = make_kernel(kernel, gamma or compute_median_gamma(X, kernel))
    k = min(k, X.shape[0] - 1)
    tol = 1e-4 if X.dtype == np.float32 else 1e-8
    peers = [
        Peer("scipy eigsh", lambda K: eigsh(K, k, which="LA", tol=tol)[0]),
        Peer("{library}.linalg.eigh", partial(baselines.compute_library_eigenvalues, k=k), "gpu"),
    ]
    return BenchmarkSpec.from_peers(
        peers,
        (function(X, X).astype(X.dtype, copy=False),),
        lambda K: karhunen.linalg.top_eigh(K, k).values,
        make_metric=partial(error_metrics.make_top_eigh_metric, kernel=function, k=k),
        effective_settings={"k": k},
    )


def make_double_center_spec(
    X: Any, *, kernel: str = "rbf", gamma: float | None = None
) -> BenchmarkSpec:
    function = make_kernel(kernel, gamma or compute_median_gamma(X, kernel))
    peers = [
        Peer("three lines of {library}", baselines.center_kernel, "all"),
        Peer("scikit-learn", preprocessing.KernelCenterer().fit_transform),
    ]
    return BenchmarkSpec.from_peers(
        peers,
        (function(X, X).astype(X.dtype, copy=False),),
        karhunen.linalg.double_center,
        make_metric=partial(error_metrics.make_double_center_metric, kernel=function),
    )


def make_kernel_pca_spec(
    X: Any, solver: str = "arpack", *, k: int = 10, kernel: str = "rbf", gamma: float | None = None
) -> BenchmarkSpec:
    """`solver` is that of the usual peer."""
    gamma = gamma or compute_median_gamma(X, kernel)
    function = make_kernel(kernel, gamma)
    k = min(k, X.shape[0] - 1)

    def run_peer(X: Any, solver: str) -> Any:
        _require_host_memory(X, X.shape[0])
        model = decomposition.KernelPCA(
            k, kernel="precomputed", eigen_solver=solver, copy_X=False, random_state=0
        )
        return model, model.fit_transform(function(X, X))

    solvers = dict.fromkeys([solver, "arpack", "randomized"])
    estimator = karhunen.KernelPCA(k, kernel=kernel, gamma=gamma)
    tol = 1e-8 if X.dtype == np.float32 else 1e-12
    return BenchmarkSpec.from_peers(
        [Peer(f"scikit-learn, {name}", partial(run_peer, solver=name)) for name in solvers],
        (X,),
        partial(fit_transform, estimator),
        models=(
            estimator,
            decomposition.KernelPCA(k, kernel=kernel, gamma=gamma, eigen_solver=solver),
        ),
        make_metric=partial(error_metrics.make_kernel_pca_metric, kernel=function, k=k, tol=tol),
        effective_settings={"k": k},
    )


def make_nystrom_spec(
    X: Any,
    gamma_factor: float = 1,
    *,
    k: int = 10,
    m: int = _DEFAULT_LANDMARKS,
    landmarks: str = "uniform",
    max_error: float | None = None,
    kernel: str = "rbf",
    gamma: float | None = None,
) -> BenchmarkSpec:
    """k components from m landmarks, or from as many as `max_error` needs.

    `gamma_factor` multiplies γ, which flattens the spectrum.
    """
    gamma = gamma_factor * (gamma or compute_median_gamma(X, kernel))
    function = make_kernel(kernel, gamma)
    shared: dict[str, Any] = {"gamma": gamma, "kernel": kernel, "random_state": 0}
    k, m = min(k, X.shape[0]), min(m, X.shape[0])
    size: dict[str, Any] = {"max_error": max_error} if max_error else {"n_landmarks": m}
    estimator = karhunen.NystromKernelPCA(k, landmarks=landmarks, **size, **shared)

    def run_on_host(X: Any, count: int = m, *, choose: Any) -> Any:
        _require_host_memory(X, count)
        points = choose(X, count)
        if kernel not in SKLEARN_KERNELS:
            return baselines.run_nystrom(X, points, function, k)
        features = kernel_approximation.Nystroem(n_components=count, **shared).fit(points)
        return fit_transform(decomposition.PCA(k, random_state=0), features.transform(X))

    def run_on_gpu(X: Array, count: int = m) -> Any:
        gaussian = partial(baselines.compute_gaussian_kernel, gamma=gamma)
        return baselines.run_nystrom(X, baselines.sample_rows(X, count), gaussian, k)

    counts = (
        sorted({min(max(count, k), X.shape[0]) for count in _LANDMARK_COUNTS}) if max_error else []
    )
    peer = partial(Peer, landmark_counts=counts)
    library = "scikit-learn" if kernel in SKLEARN_KERNELS else "numpy"
    peers = [peer(f"{library}, random rows", partial(run_on_host, choose=baselines.sample_rows))]
    if max_error or landmarks != "uniform":
        peers.append(
            peer(f"{library}, k-means", partial(run_on_host, choose=baselines.find_kmeans_centers))
        )
    if kernel == "rbf":
        peers.append(peer("{library}, random rows", run_on_gpu, "gpu"))
    features = kernel_approximation.Nystroem(n_components=m, **shared)
    return BenchmarkSpec.from_peers(
        peers,
        (X,),
        partial(fit_transform, estimator),
        models=(estimator, make_pipeline(features, decomposition.PCA(k))),
        make_metric=partial(
            error_metrics.make_nystrom_metric,
            kernel=function,
            k=k,
            tol=min(max_error or 1, 1e-3) / 100,
        ),
        max_error=max_error,
        effective_settings={"k": k, "m": m},
    )


def make_fourier_spec(X: Any, *, k: int = 500, gamma: float | None = None) -> BenchmarkSpec:
    gamma = gamma or compute_median_gamma(X, "rbf")
    estimator = karhunen.RandomFourierFeatures(k, gamma=gamma, random_state=0)
    peer = kernel_approximation.RBFSampler(gamma=gamma, n_components=k, random_state=0)
    return BenchmarkSpec.from_peers(
        [Peer("scikit-learn", partial(fit_transform, peer))],
        (X,),
        partial(fit_transform, estimator),
        models=(estimator, peer),
        make_metric=partial(
            error_metrics.make_kernel_feature_metric, kernel=make_kernel("rbf", gamma)
        ),
    )


def _require_host_memory(X: Any, column_count: int) -> None:
    """Raise if a peer exceeds host memory, because the system would kill the whole process."""
    required_bytes = _PEER_COPIES * X.shape[0] * column_count * X.dtype.itemsize
    if required_bytes > 2**30 and required_bytes > HOST.get_free_bytes():
        raise MemoryError(
            f"It needs {required_bytes / 2**30:,.0f} GiB, which is more than is free."
        )
