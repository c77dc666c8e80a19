"""Textbook answers in float64, written without the library, and the accuracy it promises."""

import numpy as np
from scipy.sparse.linalg import eigsh
from scipy.spatial.distance import cdist
from sklearn.gaussian_process.kernels import Matern
from sklearn.metrics.pairwise import chi2_kernel

TOL = {np.float32: 1e-4, np.float64: 1e-8}


def draw_orthonormal(rng, n, k):
    return np.linalg.qr(rng.standard_normal((n, k)))[0]


def draw_with_singular_values(rng, n, d, values):
    return draw_orthonormal(rng, n, len(values)) * values @ draw_orthonormal(rng, d, len(values)).T


def draw_with_eigenvalues(rng, values):
    q = draw_orthonormal(rng, len(values), len(values))
    a = q * values @ q.T
    return (a + a.T) / 2


def draw_clusters(rng, n, d, cluster_count=8, spread=0.6):
    centres = rng.standard_normal((cluster_count, d)) * np.linspace(1.5, 0.5, d)
    return centres[rng.integers(cluster_count, size=n)] + spread * rng.standard_normal((n, d))


def compute_kernel(name, a, b, gamma=1.0, degree=3, coef0=1.0, nu=1.5):
    a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
    return {
        "rbf": lambda: np.exp(-gamma * cdist(a, b, "sqeuclidean")),
        "laplacian": lambda: np.exp(-gamma * cdist(a, b, "cityblock")),
        "poly": lambda: (gamma * a @ b.T + coef0) ** degree,
        "sigmoid": lambda: np.tanh(gamma * a @ b.T + coef0),
        "cosine": lambda: 1 - cdist(a, b, "cosine"),
        "linear": lambda: a @ b.T,
        "matern": lambda: Matern(gamma**-0.5, nu=nu)(a, b),
        "chi2": lambda: chi2_kernel(a, b, gamma=gamma),
        "tanimoto": lambda: a @ b.T / (cdist(a, b, "sqeuclidean") + a @ b.T),
    }[name]()


def center_kernel(K):
    return (
        K - K.mean(-1, keepdims=True) - K.mean(-2, keepdims=True) + K.mean((-2, -1), keepdims=True)
    )


def solve_kernel_pca(K, K_new=None):
    """All the eigenvalues, descending, and the scores of the training rows or of new ones."""
    values, vectors = np.linalg.eigh(center_kernel(K))
    values, vectors = values[::-1], vectors[:, ::-1]
    rows = K if K_new is None else K_new
    rows = rows - rows.mean(1, keepdims=True) - K.mean(0) + K.mean()
    return values, rows @ vectors / np.sqrt(np.maximum(values, 1e-300))


def solve_nystrom(K_nm, K_mm, ridge=None):
    """The same for the Nyström features, with a ridge or else the pseudo-inverse cut at 1e-12."""
    values, vectors = np.linalg.eigh(K_mm)
    mask = values > (1e-12 * values[-1] if ridge is None else -ridge / 2)
    features = K_nm @ (vectors[:, mask] / np.sqrt(values[mask] + (ridge or 0)))
    features -= features.mean(0)
    values, axes = np.linalg.eigh(features.T @ features)
    return values[::-1], features @ axes[:, ::-1]


def assert_eigenvalues(actual, exact, dtype):
    expected = exact[..., : actual.shape[-1]]
    largest = np.abs(exact).max(-1, keepdims=True)
    tolerance = TOL[dtype] * np.abs(expected) + 10 * np.finfo(dtype).eps * largest
    assert (np.abs(actual - expected) / tolerance).max() <= 1


def assert_columns(actual, exact, values, dtype):
    """Up to sign, each column is within √tol over its eigenvalue's relative gap."""
    for j in range(actual.shape[1]):
        gap = min(1, np.abs(np.delete(values, j) - values[j]).min() / abs(values[j]))
        error = min(np.linalg.norm(actual[:, j] - sign * exact[:, j]) for sign in (1, -1))
        assert error <= TOL[dtype] ** 0.5 / gap * np.linalg.norm(exact[:, j]), f"column {j}"


def assert_rounding(actual, expected, dtype):
    scale = np.abs(expected).max()
    assert np.abs(actual - expected).max() <= (1e-4 if dtype == np.float32 else 1e-9) * scale


def compute_leading_eigenpairs(A, k):
    values, vectors = eigsh(A, k, which="LA", v0=np.cos(np.arange(len(A))))
    return values[::-1], vectors[:, ::-1]
