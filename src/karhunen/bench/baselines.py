"""The peers that an expert would write by hand. Most run in whichever library holds X."""

import math
from typing import Any

import numpy as np
from scipy.linalg import eigh_tridiagonal
from sklearn.cluster import MiniBatchKMeans

from karhunen._backend import Array, get_backend
from karhunen._data.sparse import is_sparse
from karhunen.bench.data import as_dense
from karhunen.bench.kernels import KernelFunction


def library_svd(X: Array) -> Any:
    """The array library's own thin SVD."""
    return get_backend(X).xp.linalg.svd(X, full_matrices=False)


def compute_library_eigenvalues(K: Array, k: int) -> Array:
    """The k largest eigenvalues, from the library's full decomposition with its vectors."""
    return get_backend(K).xp.linalg.eigh(K)[0][-k:]


def run_subspace_iteration(X: Array, k: int, steps: int = 7) -> Array:
    """The k largest singular values, as `torch.svd_lowrank` finds them, with their vectors.

    Halko, Martinsson and Tropp (2011), "Finding structure with randomness", algorithm 4.4.
    """
    backend = get_backend(X)
    linalg = backend.xp.linalg
    start = np.random.default_rng(0).standard_normal((X.shape[1], min(k + 10, *X.shape)))
    basis = linalg.qr(X @ backend.asarray(start, X.dtype))[0]
    for _ in range(steps):
        basis = linalg.qr(X @ linalg.qr(X.mT @ basis)[0])[0]
    left, values, _ = linalg.svd(basis.mT @ X, full_matrices=False)
    basis @ left[:, :k]  # Timed, because our call forms U too.
    return values[:k]


def center_kernel(K: Array) -> Array:
    """HKH with one new array: subtract the column means, and then the row means of that."""
    xp = get_backend(K).xp
    centred = K - xp.mean(K, axis=0)
    centred -= xp.mean(centred, axis=1, keepdims=True)
    return centred


def run_covariance_pca(X: Array, k: int) -> tuple[None, Array]:
    """No model, and the k leading scores, from the eigenvectors of the scatter matrix."""
    xp = get_backend(X).xp
    centred = X - xp.mean(X, axis=0)
    return None, centred @ xp.linalg.eigh(centred.mT @ centred)[1][:, -k:]


def solve_normal_equations(X: Array, y: Array) -> Array:
    """Ridge's coefficients at a penalty of 1, with an intercept."""
    backend = get_backend(X)
    xp = backend.xp
    centred = X - xp.mean(X, axis=0)
    gram = centred.mT @ centred + backend.cast(backend.eye(X.shape[1]), X.dtype)
    return xp.linalg.solve(gram, centred.mT @ (y - xp.mean(y))[:, None])


def compute_gaussian_kernel(a: Array, b: Array, gamma: float) -> Array:
    """exp(−γ‖a − b‖²) for each pair of rows, by one product."""
    xp = get_backend(a).xp
    exponent = a @ (2 * gamma * b).mT
    exponent -= gamma * xp.sum(a * a, axis=1, keepdims=True)
    exponent -= gamma * xp.sum(b * b, axis=1)
    return xp.exp(exponent)


def run_nystrom(X: Array, points: Any, kernel: KernelFunction, k: int) -> tuple[None, Array]:
    """PCA of the Nyström features for landmarks `points` (m, d), with all n × m of them held."""
    backend = get_backend(X)
    xp = backend.xp
    points = backend.asarray(as_dense(points), X.dtype)
    values, vectors = xp.linalg.eigh(kernel(points, points))
    floor = backend.get_eps(X.dtype) * float(values[-1])
    whitening = vectors / xp.sqrt(backend.clamp_min(values, floor))
    return run_covariance_pca(kernel(X, points) @ whitening, k)


def sample_rows(X: Array, count: int) -> Array:
    """`count` distinct rows, drawn uniformly."""
    indices = np.random.default_rng(0).choice(X.shape[0], count, replace=False)
    if is_sparse(X):
        return X[indices]
    backend = get_backend(X)
    return backend.xp.take(X, backend.asarray(indices), axis=0)


def find_kmeans_centers(X: Any, count: int) -> Any:
    """Centres from three epochs of mini-batch k-means, on 60 rows for each centre."""
    k_means = MiniBatchKMeans(
        count,
        init="random",
        batch_size=4096,
        max_iter=3,
        n_init=1,
        compute_labels=False,
        random_state=0,
    )
    return k_means.fit(sample_rows(X, min(60 * count, X.shape[0]))).cluster_centers_


def draw_and_eigh(
    rng: np.random.Generator, n: int, d: int, spikes: list[float], noise: str = "gaussian"
) -> Any:
    """One trial of the spiked model the direct way: draw the data and decompose its covariance."""
    r = len(spikes)
    if noise == "gaussian":  # Its law is the same in every basis, so the spikes can lie on axes.
        directions = np.eye(d, r)
        X = rng.standard_normal((n, d))
        X[:, :r] *= np.sqrt(1 + np.array(spikes))
    else:
        directions = np.linalg.qr(rng.standard_normal((d, r)))[0]
        X = 2.0 * rng.integers(2, size=(n, d), dtype=bool) - 1
        X += np.dot(rng.standard_normal((n, r)) * np.sqrt(spikes), directions.T)
    values, vectors = np.linalg.eigh(X.T @ X / n)
    return values[-r:], (directions.T @ vectors[:, -r:]) ** 2


def run_tridiagonal_trial(rng: np.random.Generator, n: int, d: int, strength: float) -> Any:
    """The same for one spike in Gaussian noise, from the covariance's tridiagonal model.

    Bloemendal and Virág (2013), "Limits of spiked random matrices I".
    """
    size = min(d, n + 1)
    diagonal = np.sqrt(rng.gamma((n - np.arange(size)) / 2, 2))
    subdiagonal = np.sqrt(rng.gamma((d - np.arange(1, size)) / 2, 2))
    diagonal[0] *= math.sqrt(1 + strength)
    values, vectors = eigh_tridiagonal(
        diagonal**2 + np.r_[0, subdiagonal**2],
        diagonal[:-1] * subdiagonal,
        select="i",
        select_range=(size - 1, size - 1),
    )
    return values / n, vectors[:1] ** 2
