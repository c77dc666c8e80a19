"""The thin SVD: by a float64 Gram matrix, by iterated rotation, or by the library's routine."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from karhunen._backend import Array, Backend, preserve_jax_type
from karhunen._data.checks import check_finite
from karhunen._data.inputs import as_rows
from karhunen._data.rows import Rows
from karhunen._data.source import RowSource, enter_data_context
from karhunen._execution.budget import get_memory_budget, require_memory
from karhunen.linalg._moments import compute_gram, compute_gram_bytes
from karhunen.linalg._orthogonalization import orthonormalize_block, project_out
from karhunen.linalg._planning import apply_to_stack_chunks
from karhunen.linalg._results import SVD, compute_sign_flips
from karhunen.linalg._scaling import rescale_to_safe_range

# The singular values are known to this fraction of the largest.
_SINGULAR_VALUE_RESOLUTION = 2.0**-26
# Above this fraction s, XV/S is orthonormal to 2⁻⁵²/s², or float32's eps/20.
_MIN_ORTHONORMAL_RATIO = 2e-4
_NOISE_SEED = 7_305_861  # Not one that the data might have been drawn with.

_MIN_ASPECT = 2  # With fewer rows per column, reducing to a d × d factor saves nothing.
_MIN_TALL_SKINNY_ASPECT = 16  # From here on, the passes take longer than the d × d algebra.
_MAX_ROUNDS = 6  # Then the library's SVD takes over.
_SQUARE_MATRIX_COPIES = 10  # The d × d matrices held at once.
_MAX_COSINE_CONDITION = 4  # Below this condition number, Cholesky QR is accurate to rounding.


@preserve_jax_type
def thin_svd(X: Any) -> SVD:
    """Compute X = U diag(S) Vh, as accurately as LAPACK at any condition number.

    Parameters
    ----------
    X : array of shape (..., n, d)
        A matrix, or a stack of them.

    Returns
    -------
    SVD
        `U` (..., n, r), `S` (..., r) and `Vh` (..., r, d), with r = min(n, d).

    Raises
    ------
    ValueError
        If `X` is not finite.
    MemoryError
        If the decomposition does not fit the memory budget.

    Notes
    -----
    The method depends on the shape and the dtype:

    - With one side at least eight times the other (twice on a GPU), the columns are rotated until
      they are nearly orthogonal, and Cholesky QR finishes. `X` is not copied. A round takes two
      passes and 3·n·d² operations: one if the columns are nearly orthogonal, two up to a condition
      number of 1/√eps, and three beyond.
    - Other float32 matrices, and small ones in a stack, take the eigenvectors V of XᵀX in float64,
      and U from XV. Squaring loses half of float64's digits, which leaves more than float32 has.
    - Other float64 matrices, and input of under 20,000 entries, take the library's SVD in float64.

    Examples
    --------
    >>> import numpy as np
    >>> from karhunen.linalg import thin_svd
    >>> U, S, Vh = thin_svd(np.array([[3.0, 0.0], [0.0, 4.0], [0.0, 0.0]]))
    >>> S.round(6)
    array([4., 3.])
    """
    rows = as_rows(X, batched=True)
    with enter_data_context(rows, "thin_svd") as rows:
        max_magnitude = check_finite(rows)
        if _should_split_stack(rows):
            return _compute_chunked_svd(rows, max_magnitude)
        return _compute_svd(rows, max_magnitude)


def _compute_svd(rows: RowSource, max_magnitude: Array) -> SVD:
    """The SVD of finite rows of any shape, given each matrix's largest magnitude."""
    is_wide = len(rows) < rows.width
    tall, unit = rescale_to_safe_range(rows.transpose() if is_wide else rows, max_magnitude)
    return restore_scale_and_orientation(rows.backend, tall_svd(tall), unit, is_wide)


def _should_split_stack(rows: RowSource) -> bool:
    """Whether to take a stack in parts. Long, thin matrices are better split by their rows."""
    backend, profile = rows.backend, rows.backend.profile
    count = max(rows.shape[:-2], default=1)
    d, n = sorted(rows.shape[-2:])
    is_tall_skinny = n >= _MIN_TALL_SKINNY_ASPECT * d and n * d >= profile.gram_svd_entries
    is_small = math.prod(rows.shape) < profile.small_entries
    fits_budget = _estimate_stack_bytes(rows) / count < get_memory_budget(backend).total
    return count > 1 and fits_budget and not (is_small or is_tall_skinny)


def _estimate_stack_bytes(rows: RowSource) -> int:
    """The most scratch that the matrices need when they are decomposed in memory."""
    return estimate_gram_svd_bytes(rows.transpose() if len(rows) < rows.width else rows)


def _compute_chunked_svd(rows: RowSource, max_magnitude: Array) -> SVD:
    *batch, n, d = rows.shape
    r = min(n, d)
    shapes = [(*batch, n, r), (*batch, r), (*batch, r, d)]
    result = SVD(*(rows.backend.empty(shape, rows.dtype) for shape in shapes))

    def decompose_chunk(part: RowSource, index: tuple[Any, ...]) -> None:
        for output, factor in zip(result, _compute_svd(part, max_magnitude[index]), strict=True):
            output[index] = factor

    apply_to_stack_chunks(rows, decompose_chunk, _estimate_stack_bytes(rows))
    return result


def restore_scale_and_orientation(backend: Backend, svd: SVD, unit: Array, is_wide: bool) -> SVD:
    """Undo the scaling and the transposition, and fix the signs by the rows of Vh."""
    U, S, Vh = svd
    S, Vh = backend.cast(S * unit[..., 0], U.dtype), backend.cast(Vh, U.dtype)
    if is_wide:
        U, Vh = Vh.mT, U.mT
    flips = compute_sign_flips(backend, Vh.mT)
    U *= flips
    Vh *= flips.mT
    return SVD(U, S, Vh)


def tall_svd(rows: Rows) -> SVD:
    """The SVD of rows with n ≥ d. S and Vh stay in float64."""
    backend, profile = rows.backend, rows.backend.profile
    n, d = len(rows), rows.width
    available_bytes = get_memory_budget(backend).total
    if math.prod(rows.shape) < profile.small_entries:
        return _householder_svd(rows)
    is_float32 = rows.dtype == backend.xp.float32
    is_near_square = n < profile.tall_svd_aspect * d
    gram_is_faster = is_float32 and (is_near_square or n * d < profile.gram_svd_entries)
    if gram_is_faster and estimate_gram_svd_bytes(rows) <= available_bytes:
        return gram_svd(rows)
    library_is_faster = is_near_square or n * d < profile.small_entries
    library_fits = _estimate_householder_bytes(rows) < available_bytes
    if n < _MIN_ASPECT * d or (library_is_faster and library_fits):
        return _householder_svd(rows)
    return _compute_iterative_svd(rows)


def gram_svd(rows: Rows) -> SVD:
    """The SVD of float32 rows (..., n, d) with n ≥ d, held in memory. S and Vh stay in float64.

    Forming XᵀX loses half the digits, and half of float64's are more than float32 has. Let V be the
    eigenvectors of XᵀX, S the roots of its eigenvalues, and U the Q of a QR decomposition of XV.
    Then X = U diag(S) Vᵀ holds to about 2⁻²⁶·S[0], at any condition number.

    It takes 3·n·d² operations and one eigendecomposition. Only the columns of U whose singular
    values are below 2·10⁻⁴ of the largest then need orthogonalising.
    """
    backend, xp = rows.backend, rows.backend.xp
    X = rows.astype(xp.float64).collect(copy=False)
    with _enter_blas_thread_context(backend, X):
        values, V = backend.eigh(X.mT @ X)
        S = xp.sqrt(backend.clamp_min(values, 0.0))
        largest = xp.where(S[..., :1] > 0, S[..., :1], 1.0)
        U = X @ (V / xp.maximum(S, _SINGULAR_VALUE_RESOLUTION * largest)[..., None, :])
    del X
    orthonormal_count = int(xp.min(xp.count_nonzero(_MIN_ORTHONORMAL_RATIO * largest < S, axis=-1)))
    if rows.width - orthonormal_count > backend.profile.householder_fraction * rows.width:
        U = _compute_householder_q(backend, U)
    elif orthonormal_count < rows.width:
        _apply_gram_schmidt(backend, U, orthonormal_count)
    return SVD(backend.cast(U, rows.dtype), S, V.mT)


def estimate_gram_svd_bytes(rows: Rows) -> int:
    """The scratch of `gram_svd`: at most six float64 copies each of n × d and d × d."""
    return 6 * 8 * math.prod(rows.shape[:-2]) * (len(rows) + rows.width) * rows.width


def _compute_householder_q(backend: Backend, columns: Array) -> Array:
    """The Q of the QR decomposition whose R has no negative diagonal entry."""
    xp = backend.xp
    with _enter_blas_thread_context(backend, columns):
        Q, R = xp.linalg.qr(columns)
    return xp.where(xp.linalg.diagonal(R)[..., None, :] < 0, -Q, Q)


def _apply_gram_schmidt(backend: Backend, U: Array, start: int) -> None:
    """Orthonormalise U's columns from `start` on, in place. Their norms are at most about 1.

    Zero or dependent columns get new directions.
    """
    basis = U[..., :start] if start else None
    if basis is not None:
        U[..., start:] = project_out(backend, basis, U[..., start:])[1]
    noise = backend.make_sampler(_NOISE_SEED).draw_normal((U.shape[-2], U.shape[-1] - start))
    norms = backend.full((1, 1), 1.0)
    U[..., start:] = orthonormalize_block(backend, U[..., start:], norms, basis, noise)


def _enter_blas_thread_context(backend: Backend, X: Array) -> AbstractContextManager[object]:
    """Enable the library's threads if the decomposition of X outweighs their start-up cost."""
    profile = backend.profile
    flops = profile.eigh_cubic_flops * math.prod(X.shape) * X.shape[-1]
    return backend.enable_library_threads() if flops > profile.long_routine_flops else nullcontext()


def _compute_iterative_svd(rows: Rows) -> SVD:
    """The SVD by passes over the rows, in their own dtype and with no copy of them.

    Each round scales the columns to length 1 and rotates them by the eigenvectors of their Gram
    matrix, both of which are backward stable. That orthogonalises the directions down to √eps of
    the largest, and the next round resolves the smaller ones. Once the columns are nearly
    orthogonal, Cholesky QR is accurate, and the SVD of its d × d factor gives the result.

    The rounds are those of SVQB: Stathopoulos and Wu (2002), "A block orthogonalization procedure
    with constant synchronization requirements".
    """
    backend, xp = rows.backend, rows.backend.xp
    d = rows.width
    nbytes = _SQUARE_MATRIX_COPIES * compute_gram_bytes(rows)
    require_memory(backend, nbytes, f"The SVD of {d:,} columns", "Use randomized_svd")
    U = backend.empty(rows.shape, rows.dtype)
    # Invariant: X = columns @ factor.
    columns = rows
    factor = backend.eye(d)
    for _ in range(_MAX_ROUNDS):
        gram_matrix = compute_gram(columns)
        norms = xp.sqrt(xp.linalg.diagonal(gram_matrix))[..., None]
        # Treat a norm under eps² as 0, because the squares of that column would underflow.
        is_zero = norms < backend.get_eps(rows.dtype) ** 2
        if bool(xp.any(is_zero)):
            columns = _replace_zero_columns(columns, is_zero.mT, U)
            factor = xp.where(is_zero, 0.0, factor)
            continue
        cosines = gram_matrix / norms / norms.mT
        factor = norms * factor
        values, rotation = backend.eigh(cosines)
        if bool(xp.all(values[..., 0] < _MAX_COSINE_CONDITION * values[..., -1])):
            inverse = backend.inverse_cholesky(cosines)
            left, S, Vh = backend.svd(inverse.mT @ cosines @ factor)
            return SVD(columns.matmul(inverse @ left / norms).collect(U), S, Vh)
        columns = as_rows(columns.matmul(rotation / norms).collect(U), batched=True)
        factor = rotation.mT @ factor
    del columns, U
    return _householder_svd(rows)


def _replace_zero_columns(rows: Rows, is_zero: Array, out: Array) -> Rows:
    """Copy the rows to `out`, with noise in the zero columns, so that U can be orthonormal."""
    backend, xp = rows.backend, rows.backend.xp
    frequencies = backend.asarray(np.random.default_rng(0).uniform(1, 2, rows.width))

    def fill_block(block: Array, span: slice) -> int:
        # Hash the row index, so that the noise does not depend on the block size.
        indices = backend.to_float64(backend.arange(span) + 1)[:, None]
        noise = xp.sin(1e4 * xp.sin(indices * frequencies))
        out[..., span, :] = xp.where(is_zero, backend.cast(noise, rows.dtype), block)
        return 0

    rows.reduce_blocks(fill_block, row_scratch=2 * rows.row_bytes)
    return as_rows(out, batched=True)


def _estimate_householder_bytes(rows: Rows) -> float:
    """The scratch of the library's SVD: four float64 copies each of n × d and d × d."""
    return 4 * compute_gram_bytes(rows) * (len(rows) / rows.width + 1)


def _householder_svd(rows: Rows) -> SVD:
    """The library's own SVD, in float64: in float32, CUDA's is off by far more than eps."""
    backend = rows.backend
    purpose = f"The SVD of shape {rows.shape}"
    require_memory(backend, _estimate_householder_bytes(rows), purpose, "Use randomized_svd")
    U, S, Vh = backend.svd(rows.astype(backend.xp.float64).collect())
    return SVD(backend.cast(U, rows.dtype), S, Vh)
