"""Leading eigenvalues, and what follows from them, in float64 by NumPy and SciPy alone."""

from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, optimize
from scipy.sparse.linalg import LinearOperator, aslinearoperator, eigsh

from karhunen._data.sparse import is_sparse
from karhunen.bench.kernels import KernelFunction

_MAX_DENSE_ROWS = 1000  # Beyond this, Lanczos is cheaper than a full decomposition.
_MAX_STORED_ROWS = 6000  # Beyond this, the kernel matrix is computed in tiles and never held.
_TILE_ROWS = 1000
_MIN_LANDMARKS = 1500
_EXTRA_VECTORS = 30
_MAX_PASSES = 40
_MAX_LIKELIHOOD_EVALUATIONS = 150
_MIN_UNIQUENESS = 1e-6


class _FeatureMap(NamedTuple):
    """Maps a block of rows to its kernel values against `points`, times `weights`."""

    kernel: KernelFunction
    points: Any
    weights: Any

    def __call__(self, block: Any) -> Any:
        return self.kernel(block, self.points) @ self.weights


def center_kernel(K: Any) -> Any:
    """HKH, with H = I − 11ᵀ/n."""
    return K - K.mean(0) - K.mean(1, keepdims=True) + K.mean()


def compute_leading_eigenvalues(A: Any, k: int) -> Any:
    """The k largest eigenvalues of a symmetric matrix, descending, to rounding."""
    n = A.shape[0]
    if n <= max(_MAX_DENSE_ROWS, 10 * k):
        return np.linalg.eigvalsh(A @ np.eye(n) if isinstance(A, LinearOperator) else A)[::-1][:k]
    start = np.random.default_rng(0).standard_normal(n)
    return np.sort(eigsh(A, k, which="LA", v0=start, return_eigenvectors=False))[::-1]


def center_columns(X: Any) -> Any:
    """X less its column means: an array, or an operator if X is sparse."""
    if not is_sparse(X):
        return X - X.mean(0)
    means = aslinearoperator(np.asarray(X.mean(0)).reshape(1, -1))
    return aslinearoperator(X) - aslinearoperator(np.ones((X.shape[0], 1))) @ means


def compute_squared_singular_values(X: Any, k: int) -> Any:
    """The k largest, descending, from the smaller Gram matrix."""
    X = aslinearoperator(X) if is_sparse(X) else X
    return compute_leading_eigenvalues(X.T @ X if X.shape[0] > X.shape[1] else X @ X.T, k)


def maximize_factor_likelihood(root: Any, k: int) -> float:
    """The largest log-likelihood of a row under k factors, for the covariance rootᵀ·root.

    It leaves out the constant d·log(2π)/2. For given noise variances, the best loadings are leading
    eigenvectors, so L-BFGS need only search the noise (Jöreskog, 1967). The maximum may be local.
    """
    variances = np.sum(root**2, axis=0)
    standard = root / np.sqrt(variances)
    size = len(root)
    correlation = standard.T @ standard if size == len(variances) else None
    leading = size - min(k, size), size - 1

    def compute_deviance(log_noise: Any) -> tuple[float, Any]:
        scales = np.exp(-log_noise / 2)
        if correlation is None:
            whitened = standard * scales
            values, left = linalg.eigh(whitened @ whitened.T, subset_by_index=leading)
            values = np.maximum(values, 1)
            vectors = whitened.T @ left / np.sqrt(values)
        else:
            whitened = scales[:, None] * correlation * scales
            values, vectors = linalg.eigh(whitened, subset_by_index=leading)
            values = np.maximum(values, 1)
        value = np.sum(log_noise + scales**2) + np.sum(np.log(values) + 1 - values)
        return value, 1 - scales**2 + vectors**2 @ (values - 1)

    result = optimize.minimize(
        compute_deviance,
        np.zeros_like(variances),
        jac=True,
        method="L-BFGS-B",
        bounds=optimize.Bounds(np.log(_MIN_UNIQUENESS), 0),
        options={"maxfun": _MAX_LIKELIHOOD_EVALUATIONS, "ftol": 1e-13, "gtol": 1e-6},
    )
    return float(-(result.fun + np.log(variances).sum()) / 2)


def solve_exact_kernel_pca(X: Any, kernel: KernelFunction, k: int, tol: float) -> Any:
    """The k leading eigenvalues of the centred kernel matrix, to a relative error of about `tol`.

    For many rows it is block Lanczos from a Nyström start. Each pass computes n²/2 kernel values,
    and one or two passes reach 1e-5.
    """
    if X.shape[0] <= _MAX_STORED_ROWS:
        return compute_leading_eigenvalues(center_kernel(kernel(X, X)), k)
    block = _compute_nystrom_scores(X, _build_feature_map(X, kernel, k), k + _EXTRA_VECTORS)
    basis = products = np.empty((X.shape[0], 0))
    for _ in range(_MAX_PASSES):
        for _ in range(2):  # Orthogonalize twice, in case the block is nearly in the basis.
            block = np.linalg.qr(block - basis @ (basis.T @ block))[0]
        basis = np.c_[basis, block]
        products = np.c_[products, _multiply_centered_kernel(X, kernel, block)]
        values, rotation = np.linalg.eigh(basis.T @ products)
        values = values[::-1][: block.shape[1]]
        rotation = rotation[:, ::-1][:, : block.shape[1]]
        block = products @ rotation - basis @ rotation * values
        # A Ritz value's error is about its squared residual over its gap to the rest.
        gaps = np.maximum(values[:k] - values[-1], 1e-6 * values[0])
        errors = np.sum(block[:, :k] ** 2, axis=0) / gaps
        if np.all(errors <= tol * np.maximum(values[:k], 1e-6 * values[0])):
            return values[:k]
    raise ArithmeticError(f"Exact kernel PCA did not converge in {_MAX_PASSES} passes.")


def estimate_kernel_pca(X: Any, kernel: KernelFunction, k: int) -> Any:
    """The same eigenvalues at a cost linear in n: a Nyström fit, plus what it leaves out.

    With U the fit's eigenvectors and R the kernel minus its Nyström approximation, they are the
    eigenvalues of Λ + UᵀRU, to first order in R. UᵀRU is a sum over pairs of rows, and is
    estimated without bias from the pairs inside random groups.
    """
    n = X.shape[0]
    features = _build_feature_map(X, kernel, k)
    scores = _compute_nystrom_scores(X, features, k + _EXTRA_VECTORS)
    U = np.linalg.qr(scores)[0]
    projected = (U.T @ scores) @ (scores.T @ U)
    groups = np.array_split(np.random.default_rng(1).permutation(n), -(-n // (2 * _TILE_ROWS)))
    pairs_per_sampled_pair = n * (n - 1) / sum(len(group) * (len(group) - 1) for group in groups)
    for group in groups:
        mapped = features(X[group])
        residual = kernel(X[group], X[group]) - mapped @ mapped.T
        diagonal = residual.diagonal().copy()
        residual *= pairs_per_sampled_pair
        np.fill_diagonal(residual, diagonal)
        projected += U[group].T @ residual @ U[group]
    return np.linalg.eigvalsh(projected)[::-1][:k]


def _split_into_tiles(n: int) -> list[slice]:
    return [slice(start, start + _TILE_ROWS) for start in range(0, n, _TILE_ROWS)]


def _build_feature_map(X: Any, kernel: KernelFunction, k: int) -> _FeatureMap:
    """The Nyström features of a block of rows, for uniform landmarks that no timed call uses."""
    count = min(max(_MIN_LANDMARKS, 4 * k), X.shape[0])
    points = X[np.random.default_rng(2).choice(X.shape[0], count, replace=False)]
    values, vectors = np.linalg.eigh(kernel(points, points))
    # Columns of 0 stand for the directions dropped, so that any number of scores can be asked for.
    scales = np.where(values > 1e-12 * values[-1], values, np.inf) ** -0.5
    return _FeatureMap(kernel, points, vectors * scales)


def _compute_nystrom_scores(X: Any, features: _FeatureMap, count: int) -> Any:
    """The `count` leading principal scores (n, count) of the features, in two passes."""
    shift = features(X[:_TILE_ROWS]).mean(0)  # Summing around it prevents cancellation.
    total = np.zeros_like(shift)
    scatter = np.zeros((len(shift), len(shift)))
    for tile in _split_into_tiles(X.shape[0]):
        mapped = features(X[tile]) - shift
        total += mapped.sum(0)
        scatter += mapped.T @ mapped
    axes = np.linalg.eigh(scatter - np.outer(total, total) / X.shape[0])[1][:, ::-1][:, :count]
    project = features._replace(weights=features.weights @ axes)
    scores = np.concatenate([project(X[tile]) for tile in _split_into_tiles(X.shape[0])])
    return scores - scores.mean(0)


def _multiply_centered_kernel(X: Any, kernel: KernelFunction, block: Any) -> Any:
    """HKH times a block of vectors, from the tiles of K on and above its diagonal."""
    block = block - block.mean(0)
    product = np.zeros_like(block)
    tiles = _split_into_tiles(X.shape[0])
    for j, rows in enumerate(tiles):
        for columns in tiles[j:]:
            values = kernel(X[rows], X[columns])
            product[rows] += values @ block[columns]
            if columns != rows:
                product[columns] += values.T @ block[rows]
    return product - product.mean(0)
