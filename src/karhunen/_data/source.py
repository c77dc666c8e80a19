"""`RowSource`: the user's data, whose rows can also be selected by index."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from karhunen._backend import HOST, Array, Backend, DType
from karhunen._backend.override import safe_contextmanager
from karhunen._data.moments import (
    BlockProducts,
    RowMoments,
    Weights,
    compute_quantile_indices,
    sum_columns,
)
from karhunen._data.rows import Rows
from karhunen._execution.budget import get_memory_budget, reserve_memory
from karhunen._execution.executor import enter_execution_context

type Indices = NDArray[np.intp]

SMALL_OFFSET = 4
"""A mean within this many standard deviations of 0 is subtracted with no special care."""

_NEGLIGIBLE_OFFSET = 0.25  # In standard deviations. Not subtracting it adds 6% to XᵀX's error.
_OFFSET_SAMPLE_ROWS = 1024  # They give the mean to 1/32 of a standard deviation.


class ColumnStatistics(NamedTuple):
    """Each column's mean, and the norm of its deviations from that, (d,) in float64."""

    mean: Array
    norms: Array


class Scales(NamedTuple):
    """The factors by which rows (n,) and columns (d,) are multiplied. None stands for 1."""

    row_scales: Array | None
    column_scales: Array | None


def draw_uniform_indices(n: int, count: int, rng: np.random.Generator) -> Indices:
    """At most `count` of n row indices, drawn without replacement, in ascending order."""
    return np.sort(rng.choice(n, min(count, n), replace=False))


def sample_indices(n: int, count: int) -> Indices:
    """At most `count` of n indices, ascending, and the same on every call.

    They are random, because evenly spaced rows would alias with periodic data.
    """
    return draw_uniform_indices(n, count, np.random.default_rng(0))


class RowSource(Rows):
    """Data as the user keeps it. Each kind of source overrides what it can do better."""

    column_names: list[Any] | None = None
    """Those of the data frame that the rows came from."""

    is_array: bool = False
    """Whether the rows are one dense array on the backend, which `collect` need not copy."""

    is_in_memory: bool = False
    """Whether the rows are one array or sparse matrix in this process."""

    can_transpose: bool = False
    """Whether the columns can be read in blocks too."""

    is_cheap_to_sample: bool = True
    """Whether taking a few rows costs much less than a pass."""

    omits_zeros: bool = False
    """Whether entries that are not stored are read as 0."""

    @abstractmethod
    def take(self, indices: Indices) -> "RowSource":
        """A copy of the chosen rows, held in this process."""

    def select_rows(self, part: Indices | slice, *, local: bool = False) -> "RowSource":
        """The chosen rows, left where they are. With `local`, this process can read them."""
        return _SelectedRows(self, np.arange(len(self))[part] if isinstance(part, slice) else part)

    def persist_rows(self) -> "RowSource":
        """The same rows. On a cluster, the workers compute them once and keep them in memory."""
        return self

    def sample_rows(self, count: int) -> "RowSource":
        """At most `count` rows from all over the data, the same ones on every call."""
        if len(self) <= count and self.is_in_memory:
            return self
        return self.take(sample_indices(len(self), count))

    def transpose(self) -> "RowSource":
        raise ValueError(
            f"X, of shape {self.shape}, can be read only by rows, and this method has to read "
            "it by columns. Use PCA with a count of components, or pass an array."
        )

    def astype(self, dtype: DType) -> "RowSource":
        if dtype == self.dtype:
            return self
        return ComputedRows(self, lambda rows: Rows.astype(rows, dtype))

    def compute_column_statistics(
        self, unit: float | Array | None = None, weights: Weights = None
    ) -> ColumnStatistics:
        """One pass. Given a `unit`, () or (d,), deviations over it are squared in float64."""
        backend, xp = self.backend, self.backend.xp
        n = len(self) if weights is None else float(weights.sum())
        # Shifting by a median prevents cancellation, and leaves a constant column at exactly 0.
        shift = compute_median_row(self, 9, weights)

        def sum_block(block: Array, span: slice) -> tuple[Array, Array]:
            block = block - shift if unit is None else (backend.to_float64(block) - shift) / unit
            block_weights = (
                None if weights is None else backend.asarray(weights[span, None], block.dtype)
            )
            first = sum_columns(backend, block, block_weights)
            second = sum_columns(backend, backend.apply_in_place("square", block), block_weights)
            return first[0, :], second[0, :]

        first, second = self.reduce_blocks(
            sum_block, row_scratch=0 if unit is None else 8 * self.width
        )
        norms = xp.sqrt(backend.clamp_min(second - first * first / n, 0.0))
        factor = 1.0 if unit is None else unit
        return ColumnStatistics(backend.to_float64(shift) + first / n * factor, norms * factor)

    def compute_column_max_abs(self) -> Array:
        """Each column's largest absolute value, (d,) in float64, in one pass."""
        xp = self.backend.xp
        largest = self.reduce_blocks(lambda block, _: xp.max(xp.abs(block), axis=0), xp.maximum)
        return self.backend.to_float64(largest)

    def make_inner_products(self, space: Any) -> Any:
        """Return `SparseInnerProducts` in an `InnerProductSpace`, or None to use dense blocks."""
        return None

    def _prepare_for_call(self, available_bytes: float) -> tuple["RowSource", int]:
        """The source to read during one call, and the bytes of `available_bytes` that it takes."""
        return self, 0

    def _make_uncentered(self, scales: Scales, offset: float) -> Rows | None:
        """These rows times the `scales`, or None if they must be centred first.

        `offset` is as in `CenteredRows`. Subtracting the mean after a product, instead of before,
        multiplies the rounding error by about that much.
        """
        is_unscaled = all(scale is None for scale in scales)
        return self if offset <= SMALL_OFFSET and is_unscaled else None

    def _sparse_matmul(self, matrix: Any) -> Rows:
        """The rows of X @ matrix, for a SciPy sparse matrix and the NumPy backend."""
        by_rows = matrix.T.tocsr()
        # A row of the matrix can be all 0, and would hide a NaN from the check of the result.
        return self.map_blocks(
            lambda block: (by_rows @ block.T).T + 0 * block.sum(1, keepdims=True), matrix.shape[1]
        )


def compute_median_row(rows: RowSource, count: int = 65, weights: Weights = None) -> Array:
    """The columns' medians in a sample: an origin near the data, which no extreme row can move."""
    xp = rows.backend.xp
    if weights is not None:
        rows = rows.select_rows(compute_quantile_indices(weights, count), local=True)
    elif len(rows) > count:
        rows = rows.select_rows(sample_indices(len(rows), count), local=True)
    sample = rows.collect(copy=False, local=True)
    return xp.asarray(xp.sort(sample, axis=0, stable=False)[sample.shape[0] // 2, :], copy=True)


@safe_contextmanager
def enter_data_context(rows: RowSource, label: str) -> Iterator[RowSource]:
    """Enter the execution context, and yield the source to read: a stream is uploaded once."""
    with enter_execution_context(rows.backend, label):
        source, cached_bytes = rows._prepare_for_call(get_memory_budget(rows.backend).streamed_data)
        with reserve_memory(rows.backend, cached_bytes) if cached_bytes else nullcontext():
            yield source


class ArrayRows(RowSource):
    """A dense array or memory map on the backend, promoted to `dtype` a block at a time."""

    is_array = True
    is_in_memory = True
    can_transpose = True

    def __init__(self, array: Array, backend: Backend, dtype: DType = None) -> None:
        super().__init__(backend, tuple(array.shape), array.dtype if dtype is None else dtype)
        self._stored = array

    def read_block(self, span: slice) -> Array:
        block = self._stored[..., span, :]
        if self.backend.is_gpu:
            block = self.backend.make_contiguous(block)
        return self.backend.cast(block, self.dtype)

    def take(self, indices: Indices) -> RowSource:
        backend = self.backend
        if backend == HOST:  # `np.take` would first copy all of a Fortran-ordered file.
            return ArrayRows(self._stored[indices], backend, self.dtype)
        selected = backend.gather(self._stored, backend.asarray(indices), 0)
        return ArrayRows(selected, backend, self.dtype)

    def select_rows(self, part: Indices | slice, *, local: bool = False) -> RowSource:
        if isinstance(part, slice):
            return ArrayRows(self._stored[part, :], self.backend, self.dtype)
        return _DeviceSelectedRows(self, part) if self.backend.is_gpu else super().select_rows(part)

    def compute_moments(self, weights: Weights = None) -> RowMoments:
        """On a GPU, a large array whose means are negligible is multiplied without centering."""
        backend, xp = self.backend, self.backend.xp
        step = len(self) // _OFFSET_SAMPLE_ROWS
        is_large = math.prod(self.shape) >= backend.profile.bandwidth_bound_entries
        if weights is not None or not is_large or step < 32:
            return super().compute_moments(weights)

        def is_negligible(mean: Array, variance: Array) -> bool:
            return bool(xp.all(mean * mean <= _NEGLIGIBLE_OFFSET**2 * variance))

        sample = backend.to_float64(self._stored[..., ::step, :])
        if is_negligible(xp.mean(sample, axis=-2), xp.var(sample, axis=-2)):
            del sample
            result = self._reduce_moments(
                lambda block, _: BlockProducts.from_uncentered(backend, block)
            )
            # Outliers or periodic rows can mislead the sample, so all the rows must confirm it.
            if is_negligible(result.mean, xp.linalg.diagonal(result.scatter) / len(self)):
                return result
        return super().compute_moments()

    def transpose(self) -> RowSource:
        return ArrayRows(self._stored.mT, self.backend, self.dtype)

    def astype(self, dtype: DType) -> RowSource:
        if self.dtype != self._stored.dtype and self.dtype == self.backend.xp.float32:
            return super().astype(dtype)  # Rows that were rounded to float32 must stay rounded.
        return ArrayRows(self._stored, self.backend, dtype)

    def collect(self, out: Array = None, *, copy: bool = True, local: bool = False) -> Array:
        if copy or out is not None:
            return super().collect(out)
        return self.backend.cast(self._stored, self.dtype)


class ComputedRows(RowSource):
    """`function(source)`, which acts on each row alone, as a source that is never stored."""

    def __init__(self, source: RowSource, function: Callable[[RowSource], Rows]) -> None:
        self._source = source
        self._function = function
        self._rows = function(source)
        super().__init__(source.backend, self._rows.shape, self._rows.dtype)
        self.peak_row_bytes = self._rows.peak_row_bytes
        self.is_cheap_to_sample = source.is_cheap_to_sample
        self._copy_schedule(source)

    def read_block(self, span: slice) -> Array:
        return self._rows.read_block(span)

    def take(self, indices: Indices) -> RowSource:
        return ArrayRows(self._function(self._source.take(indices)).collect(), self.backend)

    def select_rows(self, part: Indices | slice, *, local: bool = False) -> RowSource:
        return ComputedRows(self._source.select_rows(part, local=local), self._function)

    def _prepare_for_call(self, available_bytes: float) -> tuple[RowSource, int]:
        source, cached_bytes = self._source._prepare_for_call(available_bytes)
        prepared = self if source is self._source else ComputedRows(source, self._function)
        return prepared, cached_bytes


def select_columns(rows: RowSource, indices: Indices) -> RowSource:
    """These columns of the rows, in this order, picked a block at a time."""
    backend = rows.backend
    order = backend.asarray(indices)
    return ComputedRows(
        rows,
        lambda rows: rows.map_blocks(lambda block: backend.gather(block, order, 1), len(indices)),
    )


class _SelectedRows(RowSource):
    """Chosen rows of a source, fetched a block at a time."""

    def __init__(self, source: RowSource, indices: Indices) -> None:
        super().__init__(source.backend, (len(indices), source.width), source.dtype)
        self._source = source
        self._indices = indices
        self.can_transpose = source.can_transpose

    def read_block(self, span: slice) -> Array:
        return self._source.take(self._indices[span]).read_block(slice(0, span.stop - span.start))

    def take(self, indices: Indices) -> RowSource:
        return self._source.take(self._indices[indices])

    def select_rows(self, part: Indices | slice, *, local: bool = False) -> RowSource:
        return _SelectedRows(self._source, self._indices[part])

    def transpose(self) -> RowSource:
        return select_columns(self._source.transpose(), self._indices)

    def astype(self, dtype: DType) -> RowSource:
        return (
            self if dtype == self.dtype else self._source.astype(dtype).select_rows(self._indices)
        )


class _DeviceSelectedRows(_SelectedRows):
    """Chosen rows of a GPU's array. The indices are uploaded once, as an upload blocks."""

    def __init__(self, source: ArrayRows, indices: Indices) -> None:
        super().__init__(source, indices)
        self._stored = source._stored
        self._device_indices = self.backend.asarray(indices)
        self._reads_new_arrays = True

    def read_block(self, span: slice) -> Array:
        block = self.backend.gather(self._stored, self._device_indices[span], 0)
        return self.backend.cast(self.backend.make_contiguous(block), self.dtype)
