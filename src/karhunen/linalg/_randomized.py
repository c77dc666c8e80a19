"""The leading singular triplets, by block Lanczos from a random start."""

import math
from typing import Any

from karhunen._arguments import Seed, check_count
from karhunen._backend import Array, preserve_jax_type
from karhunen._data.checks import check_finite
from karhunen._data.inputs import as_rows, materialize_rows
from karhunen._data.rows import Rows
from karhunen._data.source import enter_data_context
from karhunen.linalg._eigh import EigenSolver
from karhunen.linalg._moments import CentredQR
from karhunen.linalg._operators import NormalOperator
from karhunen.linalg._results import SVD
from karhunen.linalg._scaling import rescale_to_safe_range
from karhunen.linalg._svd import restore_scale_and_orientation, tall_svd


@preserve_jax_type
def randomized_svd(
    X: Any,
    k: int,
    *,
    tol: float | None = None,
    max_iter: int | None = None,
    random_state: Seed = 0,
) -> SVD:
    """Compute the k largest singular values of X and their vectors, to a measured accuracy.

    Block Lanczos on XᵀX finds the subspace, and the SVD of X on it gives the triplets. Singular
    values that squaring would lose are found in a further round. Each pass costs about
    4·n·d·(k + 20) operations, and a decaying spectrum needs four to six. Where the spectrum is so
    flat that a direct solver is cheaper, that takes over.

    Parameters
    ----------
    X : array of shape (..., n, d)
        A matrix, or a stack of them.
    k : int
        The number of triplets, from 1 to min(n, d).
    tol : float, optional
        The relative accuracy of each S²: by default 1e-4 in float32 and 1e-8 in float64.
        Rounding adds about 10·eps·S[0] to each S.
    max_iter : int, optional
        The maximum number of passes, 500 by default.
    random_state : int, Generator or None, default=0
        Seeds the starting block.

    Returns
    -------
    SVD
        `U` (..., n, k), `S` (..., k) and `Vh` (..., k, d).

    Raises
    ------
    ValueError
        If `X` is not finite, or an argument is out of range.
    ConvergenceError
        If `tol` is not met in `max_iter` passes and no direct solver fits the memory budget.

    References
    ----------
    Musco and Musco (2015), "Randomized block Krylov methods for stronger and faster approximate
    singular value decomposition".

    Examples
    --------
    >>> import numpy as np
    >>> from karhunen.linalg import randomized_svd
    >>> randomized_svd(np.diag([1.0, 5.0, 3.0]), 2).S.round(6)
    array([5., 3.])
    """
    rows = as_rows(X, batched=True)
    is_wide = len(rows) < rows.width
    k = check_count("k", k, maximum=("min(n, d)", min(rows.shape[-2:])))
    solver = EigenSolver.from_arguments(rows, tol, ("solver", "auto"), max_iter, random_state)
    with enter_data_context(rows, "randomized_svd") as rows:
        max_magnitude = check_finite(rows)
        tall, unit = rescale_to_safe_range(rows.transpose() if is_wide else rows, max_magnitude)
        svd = leading_svd(tall, k, solver)
        return restore_scale_and_orientation(rows.backend, svd, unit, is_wide)


def leading_svd(
    rows: Rows, k: int, solver: EigenSolver, *, compute_u: bool = True, start: Array | None = None
) -> SVD:
    """The leading k triplets of rows with n ≥ d. S and Vh stay in float64.

    `start` holds initial estimates of the right singular vectors, as columns.

    The eigenvectors of XᵀX give the subspace, and the SVD of X on it gives the values. Forming XᵀX
    loses the directions whose singular values are far below the largest. If the k-th is among
    them, the large singular values are reduced to a cap, and the leading eigenvectors of that
    better-conditioned matrix are added to the subspace.
    """
    backend, xp = rows.backend, rows.backend.xp

    def compute_subspace_svd(basis: Array, image: Rows) -> SVD:
        """Rayleigh-Ritz on the span of an orthonormal basis, given X @ basis."""
        if compute_u:
            U, S, Vh = tall_svd(materialize_rows(image))
            return SVD(U[..., :k], S[..., :k], Vh[..., :k, :] @ basis.mT)
        _, S, Vh = backend.svd(CentredQR.from_rows(image).compute_uncentered_factor())
        return SVD(None, S[:k], Vh[:k, :] @ basis.mT)

    rounding = 10 * backend.get_eps(rows.dtype)
    # One round resolves the singular values down to this fraction of the largest.
    resolution = min(0.1, math.sqrt(rounding / math.sqrt(solver.tol)))
    cache_bytes = solver.compute_cache_budget(backend, rows.width, k) / math.prod(rows.shape[:-2])
    normal = NormalOperator(rows, cache_bytes)
    basis = solver.find_eigenpairs(normal, k, start).vectors
    svd = compute_subspace_svd(basis, normal.data_matmul(basis))
    del normal
    level = resolution
    while level > rounding:
        current_vectors = svd.Vh.mT
        cap = level * svd.S[..., :1]
        if bool(xp.all(svd.S[..., -1:] >= cap)):
            break
        deflated = _deflate_rows(rows, current_vectors, xp.where(cap < svd.S, 1 - cap / svd.S, 0.0))
        new_vectors = solver.find_eigenpairs(NormalOperator(deflated), k, current_vectors).vectors
        basis = xp.linalg.qr(xp.concat([current_vectors, new_vectors], axis=-1))[0]
        svd = compute_subspace_svd(basis, rows.matmul(basis))
        level *= resolution
    return svd


def _deflate_rows(rows: Rows, vectors: Array, fractions: Array) -> Rows:
    """Remove the fraction `fractions[j]` of each row's component along `vectors[:, j]`."""
    projection = rows.backend.cast(vectors, rows.dtype)
    reconstruction = rows.backend.cast((vectors * fractions[..., None, :]).mT, rows.dtype)
    return rows.map_blocks(lambda block: block - (block @ projection) @ reconstruction)
