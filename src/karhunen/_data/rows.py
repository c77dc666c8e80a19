"""`Rows`: a matrix that is read a block of rows at a time, as often as needed."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from karhunen._backend import Array, Backend, DType
from karhunen._data.moments import (
    BlockProducts,
    RowMoments,
    RunningSum,
    Weights,
    compute_cross_product,
)
from karhunen._execution.budget import get_memory_budget, require_memory
from karhunen._execution.cluster import Partition
from karhunen._execution.executor import generate_slices, map_reduce
from karhunen._execution.planner import Plan, Windows, compute_min_block_bytes, plan_pass


def add_in_place(total: Any, term: Any) -> Any:
    """Add arrays, or tuples of them, into the first argument."""
    if isinstance(total, tuple):
        return tuple(map(add_in_place, total, term))
    total += term
    return total


class Rows(ABC):
    """A lazy matrix (..., n, width) of one float dtype on one backend.

    Methods that return `Rows` compute nothing. The others make one pass, in blocks that fit the
    budget, on worker threads or on a cluster's workers.
    """

    def __init__(self, backend: Backend, shape: tuple[int, ...], dtype: DType) -> None:
        self.backend = backend
        self.shape = shape
        self.dtype = dtype
        self.width = shape[-1]
        self.row_bytes = math.prod(shape[:-2]) * max(self.width, 1) * backend.get_itemsize(dtype)
        self.peak_row_bytes = self.row_bytes
        """The bytes per row of the largest array that a read passes through."""
        self.cached_bytes = 0
        """The scratch that `cache_rows` took."""
        self.product_dtype = dtype
        """The dtype in which products are computed."""
        self._reads_new_arrays = False
        """Whether each read allocates its block, which `collect` then need not copy."""
        self._partition: Partition | None = None
        """The Dask arrays that the rows come from, if passes run on a cluster."""
        self._windows: Windows | None = None
        """The runs of rows that a file gives at once, if the rows come from one."""

    def __len__(self) -> int:
        return self.shape[-2]

    def __repr__(self) -> str:
        return f"<Rows {self.shape} of {self.dtype} on {self.backend}>"

    @property
    def product_entries(self) -> float:
        """The cost of a product with one matrix, as a number of dense entries."""
        return len(self) * self.width

    @property
    def is_slow_to_read(self) -> bool:
        """Whether each pass goes to a file or to a cluster."""
        return bool(self._windows or self._partition)

    @abstractmethod
    def read_block(self, span: slice) -> Array:
        """One dense block. It may be a view of the user's data, so it must not be written to."""

    # Lazy operations

    def map_blocks(
        self,
        function: Callable[[Array], Array],
        width: int | None = None,
        dtype: DType = None,
        *,
        row_scratch: int = 0,
        allocates: bool = False,
    ) -> "Rows":
        """The rows `function(block)`, which needs `row_scratch` bytes a row besides its result.

        `allocates` promises that the result is always a new array in C order, and never a view.
        """
        mapped = self.map_with_index(
            lambda block, _: function(block), width, dtype, row_scratch=row_scratch
        )
        mapped._reads_new_arrays = allocates
        return mapped

    def map_with_index(
        self,
        function: Callable[[Array, slice], Array],
        width: int | None = None,
        dtype: DType = None,
        *,
        row_scratch: int = 0,
    ) -> "Rows":
        """As `map_blocks`, for a function of the block and of the slice of rows that it holds."""
        shape = (*self.shape[:-1], self.width if width is None else width)
        return _MappedRows(
            self, function, shape, self.dtype if dtype is None else dtype, row_scratch
        )

    def zip_with(
        self, other: "Rows", function: Callable[[Array, Array], Array], width: int | None = None
    ) -> "Rows":
        """The rows `function(block, other's block)`, in this dtype."""
        aligned = self._align_with(other)
        return aligned.map_with_index(
            lambda block, span: function(block, other.read_block(span)), width
        )

    def concat_columns(self, other: "Rows") -> "Rows":
        """The rows [X, other], for others of this dtype."""
        concat = self.backend.xp.concat
        return self.zip_with(other, lambda *both: concat(both, axis=-1), self.width + other.width)

    def astype(self, dtype: DType) -> "Rows":
        return self if dtype == self.dtype else self.map_blocks(lambda block: block, dtype=dtype)

    def subtract_row(self, row: Array) -> "Rows":
        """The rows of X − row, computed in X's dtype."""
        return _ShiftedRows(self, self.backend.cast(row, self.dtype))

    def matmul(self, matrix: Array, offset: Array | None = None) -> "Rows":
        """The rows of X @ matrix − offset, computed in X's dtype or a wider one."""
        matrix = self.backend.cast(matrix, self.dtype)
        product = self.map_blocks(lambda block: block @ matrix, matrix.shape[-1])
        return product if offset is None else product.subtract_row(offset)

    # Passes

    def reduce_blocks[T](
        self,
        function: Callable[[Array, slice], T],
        merge: Callable[[T, T], T] = add_in_place,
        *,
        row_scratch: int = 0,
        summary_bytes: int = 0,
        also_reads: "Rows | None" = None,
        is_sum: bool = False,
    ) -> T:
        """Merge `function(block, span)` over all blocks. Each result has about `summary_bytes`.

        A function that reads the same span of other rows has to name them in `also_reads`.
        `is_sum` says that a merge costs only a few additions, however large the results are.
        """
        rows = self if also_reads is None else self._align_with(also_reads)
        plan = rows._plan_pass(max(rows.peak_row_bytes, row_scratch), summary_bytes, is_sum)

        def process_block(span: slice) -> T:
            return function(self.read_block(span), span)

        def reduce_range(part: slice) -> T:
            return rows._run_pass(part, plan, process_block, merge)

        if rows._partition:
            return rows._partition.reduce_chunks(reduce_range, merge)
        return reduce_range(slice(0, len(self)))

    def transposed_matmul(self, matrix: Array) -> Array:
        """Xᵀ @ matrix in float64, for a matrix (n, columns)."""
        backend = self.backend
        rounded = backend.cast(matrix, self.dtype)
        return self.reduce_blocks(
            lambda block, span: compute_cross_product(backend, block, rounded[span, :])
        )

    def normal_matmul(self, matrix: Array, product_out: Array | None = None) -> Array:
        """Xᵀ(X @ matrix) in float64. X @ matrix is written to `product_out`, if that is given."""
        backend = self.backend
        rounded = backend.cast(matrix, self.dtype)

        def multiply_block(block: Array, span: slice) -> RunningSum:
            image = block @ rounded
            if product_out is not None:
                product_out[..., span, :] = image
            return RunningSum.from_product(backend, block, image)

        nbytes = 8 * math.prod(matrix.shape)
        return self.reduce_blocks(multiply_block, RunningSum.merge, summary_bytes=nbytes).total

    def compute_moments(self, weights: Weights = None) -> RowMoments:
        """The total weight, the mean and the centred scatter matrix, in float64."""
        return self._reduce_moments(
            lambda block, span: BlockProducts.from_block(self.backend, block, weights, span)
        )

    def compute_max_abs(self) -> Array:
        """max |x| of each matrix, (..., 1, 1). It is NaN if any entry is."""
        backend = self.backend
        return self.reduce_blocks(
            lambda block, _: backend.compute_max_abs(block), backend.xp.maximum
        )

    def collect(self, out: Array = None, *, copy: bool = True, local: bool = False) -> Array:
        """All the rows in one array, or the first that fit into `out`.

        With `copy=False`, rows that are an array already are returned as they are. Rows on a
        cluster give a lazy Dask array, unless `local` asks for them in this process.
        """
        if self._partition:
            lazy = self._partition.assemble_array(self._collect_range, self.width, self.dtype)
            return lazy.compute() if local else lazy
        return self._collect_range(slice(0, len(self) if out is None else out.shape[-2]), out)

    def cache_rows(self, max_bytes: float) -> "Rows":
        """The same rows, with as many as fit into `max_bytes` computed now and held."""
        count = min(len(self), int(self.get_cacheable_bytes(max_bytes) // self.row_bytes))
        if count < max(1, len(self) // 8):  # A smaller cache saves too little time.
            return self
        return _CachedRows(self, self._collect_range(slice(0, count)))

    def get_cacheable_bytes(self, max_bytes: float) -> float:
        """How much of `max_bytes` a pass can fill with results for its rows: none on a cluster."""
        return 0 if self._partition else max_bytes

    def _reduce_moments(self, multiply: Callable[[Array, slice], BlockProducts]) -> RowMoments:
        nbytes = 8 * math.prod(self.shape[:-2]) * self.width**2
        total = self.reduce_blocks(multiply, BlockProducts.merge, summary_bytes=nbytes, is_sum=True)
        return total.to_moments()

    def _align_with(self, other: "Rows") -> "Rows":
        """The same rows, planned and scheduled for a pass that also reads the other's."""
        aligned = self.map_blocks(lambda block: block, row_scratch=other.peak_row_bytes)
        aligned._partition = self._partition and self._partition.join_arrays(other._partition)
        aligned._windows = self._windows or other._windows
        return aligned

    def _collect_range(self, part: slice, out: Array = None) -> Array:
        plan = self._plan_pass(self.peak_row_bytes, 0)._replace(blas_threads=1)
        count = part.stop - part.start
        if out is None:
            if self._reads_new_arrays and 0 < count <= plan.block_size and not self._windows:
                return self._run_pass(part, plan, self.read_block, lambda first, _: first)
            out = self.backend.empty((*self.shape[:-2], count, self.width), self.dtype)

        def copy_block(span: slice) -> None:
            self._read_into(out[..., span.start - part.start : span.stop - part.start, :], span)

        self._run_pass(part, plan, copy_block, lambda first, _: first)
        return out

    def _read_into(self, out: Array, span: slice) -> None:
        out[...] = self.read_block(span)

    def _run_pass[T](
        self, part: slice, plan: Plan, work: Callable[[slice], T], merge: Callable[[T, T], T]
    ) -> T:
        """Merge `work(span)` over the blocks of `part`. One worker reads a whole window."""
        size, worker_count, blas_threads = plan
        if self._windows is None:
            blocks = generate_slices(part.stop, size, part.start)
            return map_reduce(self.backend, blocks, work, merge, worker_count, blas_threads)

        def reduce_segment(segment: slice) -> T:
            blocks = generate_slices(segment.stop, size, segment.start)
            return functools.reduce(merge, map(work, blocks))

        segments = self._windows.split_range(part, size)
        worker_count = min(worker_count, self._windows.worker_count)
        return map_reduce(self.backend, segments, reduce_segment, merge, worker_count, blas_threads)

    def _copy_schedule(self, source: "Rows") -> None:
        """Schedule passes as those of the rows that these are computed from."""
        self._partition = source._partition
        self._windows = source._windows

    def _plan_pass(self, row_bytes: int, summary_bytes: int, is_sum: bool = False) -> Plan:
        backend = self.backend
        remedy = "Use fewer features or a smaller batch"
        require_memory(backend, compute_min_block_bytes(row_bytes), "A single row", remedy)
        profile = self._partition.make_worker_profile() if self._partition else backend.profile
        return plan_pass(
            profile, get_memory_budget(backend), len(self), row_bytes, summary_bytes, is_sum=is_sum
        )


class _MappedRows(Rows):
    def __init__(
        self,
        source: Rows,
        function: Callable[[Array, slice], Array],
        shape: tuple[int, ...],
        dtype: DType,
        row_scratch: int,
    ) -> None:
        super().__init__(source.backend, shape, dtype)
        self._source = source
        self._function = function
        self._copy_schedule(source)
        self.peak_row_bytes = max(self.row_bytes, source.peak_row_bytes, row_scratch)

    def read_block(self, span: slice) -> Array:
        return self.backend.cast(self._function(self._source.read_block(span), span), self.dtype)


class _ShiftedRows(_MappedRows):
    """X − row. Collecting it subtracts straight into the result, which saves a copy."""

    def __init__(self, source: Rows, row: Array) -> None:
        super().__init__(source, lambda block, _: block - row, source.shape, source.dtype, 0)
        self._row = row

    def _read_into(self, out: Array, span: slice) -> None:
        self.backend.subtract_into(out, self._source.read_block(span), self._row)


class _CachedRows(Rows):
    def __init__(self, source: Rows, head: Array) -> None:
        super().__init__(source.backend, source.shape, source.dtype)
        self._source = source
        self._head = head
        self.cached_bytes = head.shape[-2] * self.row_bytes
        if head.shape[-2] < len(source):
            self.peak_row_bytes = source.peak_row_bytes
            self._windows = source._windows

    def read_block(self, span: slice) -> Array:
        if span.stop <= self._head.shape[-2]:
            return self._head[..., span, :]
        return self._source.read_block(span)
