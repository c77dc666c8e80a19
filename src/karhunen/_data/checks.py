"""Input validation: objects that cannot be read as a matrix, and checks of the values."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, NoReturn

import numpy as np

from karhunen._backend import Array, Backend, DType
from karhunen._data.rows import Rows
from karhunen._data.sparse import is_sparse


def validate_readable(X: Any, name: str) -> None:
    """Raise a TypeError for a path, a collection of arrays, a lazy query or a one-way stream.

    Only the type's attributes are inspected, so that X is not read or consumed.
    """
    if is_sparse(X):  # A DOK matrix is a dictionary too.
        return
    kind = type(X)

    def raise_type_error(reason: str) -> NoReturn:
        raise TypeError(f"{name} is of type {kind.__name__}, {reason}")

    if isinstance(X, str | os.PathLike):
        raise_type_error(
            "and not data. Open the file, as with np.load(path, mmap_mode='r') or h5py.File."
        )
    if hasattr(kind, "X") and not hasattr(kind, "dtype"):
        raise_type_error("which holds several matrices. Pass its X, or one of its layers or obsm.")
    if isinstance(X, Mapping) or hasattr(kind, "variables") or hasattr(kind, "array_keys"):
        keys = list(islice(getattr(X, "variables", X).keys(), 10))
        raise_type_error(
            f"which holds several arrays. Pass one of them: {', '.join(map(repr, keys))}."
        )
    if hasattr(kind, "collect") and not hasattr(kind, "shape"):
        raise_type_error("a query that has not been run. Pass its collect().")
    is_indexable = hasattr(kind, "__getitem__") or hasattr(kind, "__array__")
    if isinstance(X, Iterable) and not is_indexable:
        raise_type_error(
            "which gives its items only one after another, and rows are read several times. Pass "
            "an array, or anything with a shape, a dtype and row slices. To use batches as they "
            "come, give each to PCA.partial_fit."
        )


class NotFiniteError(ValueError):
    """The data hold NaN or infinity, at a position that the message names."""


def check_finite(rows: Rows, name: str = "X") -> Array:
    """Raise on NaN or infinity, and return each matrix's largest magnitude, (..., 1, 1)."""
    max_abs = rows.compute_max_abs()
    if not np.isfinite(rows.backend.to_host(max_abs)).all():
        location = rows.reduce_blocks(
            lambda block, span: _find_first_nonfinite(rows.backend, block, span), min
        )
        _raise_not_finite(rows, name, *location)
    return rows.backend.to_float64(max_abs)


def validate_finite_rows(rows: Rows) -> Rows:
    """The same rows, checked for NaN and infinity: now, or on a cluster as they are read."""
    if not rows._partition:
        check_finite(rows)
        return rows

    def validate_block(block: Array, span: slice) -> Array:
        if not bool(rows.backend.xp.all(rows.backend.xp.isfinite(block))):
            _raise_not_finite(rows, "X", *_find_first_nonfinite(rows.backend, block, span))
        return block

    return rows.map_with_index(validate_block)


def _raise_not_finite(rows: Rows, name: str, row: float, column: int, value: float) -> NoReturn:
    is_double = rows.dtype == rows.backend.xp.float64
    infinity = "infinity" if is_double else "infinity (or is too large for float32)"
    raise NotFiniteError(
        f"{name} contains {'NaN' if math.isnan(value) else infinity}, first at row {row}, "
        f"column {column} (from 0). Drop or impute the entries that are masked or not finite."
    )


def _find_first_nonfinite(backend: Backend, block: Array, span: slice) -> tuple[float, int, float]:
    host = np.moveaxis(backend.to_host(block), -2, 0)
    is_nonfinite = ~np.isfinite(host)
    if not is_nonfinite.any():
        return math.inf, 0, 0.0
    index = np.unravel_index(is_nonfinite.argmax(), is_nonfinite.shape)
    return span.start + int(index[0]), int(index[-1]), float(host[index])


def check_result(backend: Backend, result: Array, name: str, remedy: str) -> Array:
    """Return `result`, unless finite input has led to NaN or infinity in it."""
    xp = backend.xp
    if np.isfinite(backend.to_host(xp.sum(result))):  # One pass. A sum can overflow by itself.
        return result
    if not bool(xp.isfinite(xp.max(result)) & xp.isfinite(xp.min(result))):
        raise ValueError(f"{name} overflowed or gave NaN. {remedy}.")
    return result


def collect_finite(
    computed: Rows, source: Rows, dtype: DType = None, *, remedy: str = "Rescale X"
) -> Array:
    """The computed rows in one array, by default in the dtype of their `source`.

    NaN and infinity in the source reach the result, so it needs a pass of its own only to name
    them. On a cluster the array is lazy, and so is its check.
    """
    dtype = source.dtype if dtype is None else dtype
    computed = computed.astype(dtype)
    if computed.width == 0:
        source = validate_finite_rows(source)
    if not computed._partition:
        return _validate_result(computed.collect(copy=False), source, remedy)
    return computed.map_with_index(
        lambda block, span: _validate_result(block, source, remedy, span)
    ).collect()


def compute_finite_mean(computed: Rows, source: Rows) -> float:
    """Return the mean of one computed column, validated as in `collect_finite`."""
    total = computed.reduce_blocks(lambda block, _: source.backend.xp.sum(block))
    return float(_validate_result(total, source, "Rescale X")) / len(source)


def _validate_result(values: Array, source: Rows, remedy: str, span: slice | None = None) -> Array:
    """Return finite `values`. Otherwise report a non-finite entry of `source`, or an overflow.

    A cluster's task passes its `span`, because it can read no other rows.
    """
    try:
        return check_result(source.backend, values, "The result", remedy)
    except ValueError:
        if span is None:
            check_finite(source)
        else:
            validate_finite_rows(source).read_block(span)
        raise


def validate_columns(
    backend: Backend, is_invalid: Array, names: Sequence[object] | None, message: str
) -> None:
    """Raise ValueError if any column `is_invalid`, with their names in `message`'s `{}`."""
    if indices := backend.to_host(backend.xp.nonzero(is_invalid)[0]).tolist():
        raise ValueError(message.format(format_columns(indices, names)))


def format_columns(indices: Sequence[int], names: Sequence[object] | None) -> str:
    """The names of these columns, or their indices, for a message. At most ten are spelt out."""
    labels = [repr(j if names is None else names[j]) for j in indices[:10]]
    return ", ".join(labels) + (f" and {len(indices) - 10} more" if indices[10:] else "")


def make_non_numeric_error(
    name: str, detail: str, error_type: type[Exception] = ValueError
) -> Exception:
    """Return the error for an argument that holds values other than numbers."""
    return error_type(
        f"{name} must hold numbers only. Drop or encode its text and dates: {detail}."
    )


def check_square(rows: Rows, name: str) -> None:
    if len(rows) != rows.width:
        raise ValueError(f"{name} must be square, and its shape is {rows.shape}.")


def check_symmetric(rows: Rows, max_abs: Array, name: str, rtol: float | None = None) -> None:
    """Raise ValueError if a matrix differs from its transpose by more than rounding.

    One pass compares Aw with Aᵀw for random signs w, without reading columns. `max_abs` is
    what `check_finite` returned. `rtol` is the error allowed in a typical entry, relative to
    `max_abs`, and by default follows the dtype.
    """
    backend, xp = rows.backend, rows.backend.xp
    n = len(rows)
    check_square(rows, name)
    probe = backend.asarray(np.random.default_rng(0).choice([-1.0, 1.0], (n, 4)))

    def compute_asymmetry(block: Array, span: slice) -> Array:
        block = backend.to_float64(block)
        difference = block.mT @ probe[span, :]
        difference[..., span, :] -= block @ probe
        return difference

    asymmetry = rows.reduce_blocks(compute_asymmetry, row_scratch=2 * rows.row_bytes)
    max_asymmetry = xp.max(xp.abs(asymmetry), axis=(-2, -1))
    # Kernels computed in floating point are often asymmetric by many times eps.
    rtol = rtol or (1e-10 if rows.dtype == xp.float64 else 1e-5)
    tolerance = rtol * math.sqrt(n) * max_abs[..., 0, 0]
    if bool(xp.any(max_asymmetry > tolerance)):
        raise ValueError(
            f"{name} must be symmetric, and it differs from its transpose by more than rounding. "
            "If that is only noise, pass its average with its transpose. If it holds one "
            "triangle, add its transpose."
        )
