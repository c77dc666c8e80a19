"""Double-centring of a Gram matrix."""

import math
from collections.abc import Callable
from typing import Any

from karhunen._backend import Array, preserve_jax_type
from karhunen._data.checks import check_finite, check_square
from karhunen._data.inputs import as_rows
from karhunen._data.rows import Rows, add_in_place
from karhunen._data.source import RowSource, enter_data_context
from karhunen._execution.budget import require_memory
from karhunen.linalg._planning import apply_to_stack_chunks, reduce_tiles

_SCRATCH_VECTOR_COUNT = 16  # The float64 vectors of length n that are held at once.


@preserve_jax_type
def double_center(K: Any) -> Array:
    """Return HKH with H = I − 11ᵀ/n: the Gram matrix of the same points, centred.

    The means are summed in float64, and subtracted with all their digits, so a large offset costs
    about as much as it cost K itself. It takes two passes and O(n²) operations.

    Parameters
    ----------
    K : array of shape (..., n, n)
        A Gram matrix, or a stack of them.

    Returns
    -------
    array of shape (..., n, n)
        HKH, with the library, device and float dtype of `K`.

    Raises
    ------
    ValueError
        If `K` is not square or not finite, or its means overflow its dtype.

    Examples
    --------
    >>> import numpy as np
    >>> from karhunen.linalg import double_center
    >>> double_center(np.eye(2))
    array([[ 0.5, -0.5],
           [-0.5,  0.5]])
    """
    rows = as_rows(K, "K", batched=True)
    check_square(rows, "K")
    with enter_data_context(rows, "double_center") as rows:
        return double_center_into(rows, rows.backend.empty(rows.shape, rows.dtype), can_fuse=True)


def double_center_into(rows: RowSource, out: Array, *, can_fuse: bool = False) -> Array:
    """Write HKH to `out`, and return it. Without `can_fuse`, `out` may be K itself."""

    def center_chunk(part: RowSource, index: tuple[Any, ...]) -> None:
        if not _try_double_center(part, out[index], can_fuse):
            check_finite(rows, "K")
            raise ValueError(f"The means of K overflow {rows.dtype}. Rescale K.")

    apply_to_stack_chunks(rows, center_chunk, _estimate_min_scratch_bytes(rows))
    return out


def _try_double_center(rows: RowSource, out: Array, can_fuse: bool) -> bool:
    """Write Kᵢⱼ − rᵢ − cⱼ, with c the column means and r the row means less the grand mean.

    It returns False, and writes nothing, if the means are not finite.
    """
    backend, xp = rows.backend, rows.backend.xp
    n = len(rows)
    remedy = "Use a smaller matrix or batch"
    require_memory(backend, _estimate_min_scratch_bytes(rows), "A single row", remedy)
    ones = backend.full((n,), 1.0)
    is_fused = can_fuse and math.prod(rows.shape) >= backend.profile.bandwidth_bound_entries
    row_sums = backend.empty(rows.shape[:-1], xp.float64)
    # Shift float64 entries by the first one, because no wider dtype is available for their sums.
    is_float64 = rows.dtype == xp.float64
    origin: Array = rows.read_block(slice(0, 1))[..., :1] if is_float64 else 0.0

    def sum_block(span: slice) -> Array:
        block = rows.read_block(span) - origin if is_float64 else rows.read_block(span)
        if is_fused and not is_float64:
            row_sums[..., span] = backend.sum_in_float64(block, -1)
            return backend.sum_in_float64(block, -2)
        block = backend.to_float64(block)
        # Unlike `@`, `tensordot` lets NumPy's other threads run while it makes a short vector.
        row_sums[..., span] = xp.tensordot(block, ones, axes=1)
        return ones[span] @ block

    c = reduce_tiles(rows, sum_block, add_in_place) / n
    r = row_sums / n - xp.mean(c, axis=-1, keepdims=True)
    if is_float64:
        c += origin[..., 0]
    bound = 2 * xp.max(xp.maximum(xp.abs(r), xp.abs(c)), axis=-1, keepdims=True)
    if not bool(xp.all(bound < xp.finfo(rows.dtype).max)):
        return False
    parts = [] if is_fused else _split_high_low(rows, r, c, bound)
    terms = [_make_outer_sum(rows, *pair) for pair in parts]

    def subtract_block_means(span: slice) -> None:
        block, source = out[..., span, :], rows.read_block(span)
        if is_fused:
            subtract = backend.fuse_elementwise(_subtract_means)
            subtract(block, source, r[..., span, None], c[..., None, :])
            return
        backend.subtract_into(block, source, terms[0](span))
        for term in terms[1:]:
            block -= term(span)

    reduce_tiles(rows, subtract_block_means, lambda done, _: done)
    return True


def _subtract_means(out: Array, block: Array, r: Array, c: Array) -> None:
    """Write block − c − r. As one fused kernel, it keeps float64 intermediates in registers."""
    out[...] = block - c - r


def _split_high_low(rows: Rows, r: Array, c: Array, bound: Array) -> list[tuple[Array, Array]]:
    """Split (r, c), which are below `bound`, into pairs that lose no digits in the rows' dtype.

    For float32, the leading pair lies on a grid on which rᵢ + cⱼ is exact. See Rump, Ogita and
    Oishi (2008), "Accurate floating-point summation part I: faithful rounding".
    """
    if rows.dtype == rows.backend.xp.float64:
        return [(r, c)]
    shift = 2.0**31 * bound  # Adding it in float64 rounds away all but 22 bits.
    r_high = (r + shift) - shift
    c_high = (c + shift) - shift
    return [(r_high, c_high), (r - r_high, c - c_high)]


def _make_outer_sum(rows: Rows, r: Array, c: Array) -> Callable[[slice], Array]:
    """Blocks of the matrix rᵢ + cⱼ in the rows' dtype. A product is faster than broadcasting."""
    backend, xp = rows.backend, rows.backend.xp
    ones = xp.ones_like(r)
    left = backend.cast(xp.stack([r, ones], axis=-1), rows.dtype)
    right = backend.cast(xp.stack([ones, c], axis=-2), rows.dtype)
    return lambda span: left[..., span, :] @ right


def _estimate_min_scratch_bytes(rows: Rows) -> int:
    """Estimate the bytes of the means in all their forms, and of a block of one row."""
    return _SCRATCH_VECTOR_COUNT * 8 * math.prod(rows.shape[:-1])
