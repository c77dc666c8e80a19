"""Sparse data as a source of rows. Their products and statistics never make a block dense.

Moments cost as much as the pairs of entries that share a row. Kernels are computed from inner
products with the rows, at the cost of the stored entries.
"""

import math
import sys
from abc import abstractmethod
from collections.abc import Iterator
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from karhunen._backend import HOST, Array, DType
from karhunen._backend.profile import make_worker_pool_profile
from karhunen._data.moments import MAX_FLOAT32_TERMS, CenteredBlock, RowMoments, Weights
from karhunen._data.rows import Rows, add_in_place
from karhunen._data.source import SMALL_OFFSET, ColumnStatistics, Indices, RowSource, Scales
from karhunen._execution.budget import get_memory_budget, require_memory
from karhunen._execution.executor import generate_slices

_BATCH_ENTRIES = 2**17  # The pairs formed at once. Smaller batches miss the cache more often.
_MIN_FILL_RATIO = 0.85  # The shortest row of a batch over the longest, to which it is padded.


# SciPy adds a row's terms one by one, so equal terms err by up to their count times eps/6.
_MAX_FLOAT32_ROW_LENGTH = 1024


def validate_sparse_indices(matrix: Any) -> None:
    """Raise ValueError if a SciPy sparse matrix from a file has an index out of bounds.

    SciPy's compiled routines do not check bounds, so call this before any product or conversion.
    """
    if matrix.format not in ("csr", "csc", "bsr"):  # The other constructors validate their input.
        return
    # `check_format` skips this test when the last offset is 0.
    if np.any(matrix.indptr[1:] < matrix.indptr[:-1]):
        raise ValueError("a sparse matrix's indptr decreases")
    matrix.check_format(full_check=True)


def is_sparse(X: Any) -> bool:
    # Nothing is sparse until SciPy's module has been imported, and importing it is slow.
    return "scipy.sparse" in sys.modules and bool(sys.modules["scipy.sparse"].issparse(X))


class CompressedRows(RowSource):
    """Rows whose blocks are CSR matrices, on the NumPy backend, wherever those come from."""

    omits_zeros = True

    @property
    @abstractmethod
    def stored_per_row(self) -> float:
        """The mean number of entries in a row, or an estimate of it."""

    @abstractmethod
    def read_stored_block(self, span: slice) -> Any:
        """The rows as a CSR matrix of any dtype, which must not be written to."""

    @property
    def product_entries(self) -> float:
        return make_worker_pool_profile(1).sparse_slowdown * self.stored_per_row * len(self)

    def read_block(self, span: slice) -> Array:
        return self.read_stored_block(span).astype(self.dtype, copy=False).toarray()

    def as_csr_blocks(self) -> Rows:
        """The blocks as they are stored, in float64. They are only for sparse operations."""
        return _CompressedBlocks(self, np.float64)

    def matmul(self, matrix: Array, offset: Array | None = None) -> Rows:
        blocks = _CompressedBlocks(self, self._fastest_dtype)
        rounded = np.ascontiguousarray(matrix, blocks.dtype)
        product = blocks.map_blocks(lambda block: _multiply_block(block, rounded), matrix.shape[-1])
        return (product if offset is None else product.subtract_row(offset)).astype(self.dtype)

    def transposed_matmul(self, matrix: Array) -> Array:
        nbytes = 8 * self.width * math.prod(matrix.shape[1:])
        return self.as_csr_blocks().reduce_blocks(
            lambda block, span: block.T @ matrix[span], summary_bytes=nbytes, is_sum=True
        )

    def normal_matmul(self, matrix: Array, product_out: Array | None = None) -> Array:
        blocks = _CompressedBlocks(self, self._fastest_dtype)
        rounded = np.ascontiguousarray(matrix, blocks.dtype)

        def multiply_block(block: Any, span: slice) -> Array:
            image = _multiply_block(block, rounded)
            if product_out is not None:
                product_out[span, :] = image
            run_length = MAX_FLOAT32_TERMS if blocks.dtype == np.float32 else len(image)
            runs = generate_slices(len(image), run_length)
            products = (_slice_csr_rows(block, run).T @ image[run] for run in runs)
            return reduce(add_in_place, map(HOST.to_float64, products))

        return blocks.reduce_blocks(
            multiply_block,
            row_scratch=4 * matrix.shape[1],
            summary_bytes=8 * matrix.size,
            is_sum=True,
        )

    @property
    def _fastest_dtype(self) -> DType:
        """float32 halves the time of a product, but its long sums have to be cut into runs.

        It is faster only if a run has many more entries than the columns that it adds to, and if
        few rows are long.
        """
        suits_float32 = (
            8 * self.width / MAX_FLOAT32_TERMS <= self.stored_per_row <= _MAX_FLOAT32_ROW_LENGTH
        )
        return self.dtype if suits_float32 else np.float64

    def concat_columns(self, other: Rows) -> Rows:
        if self._has_few_pairs:
            return _SparseDenseRows(self, other)
        return super().concat_columns(other)

    def compute_moments(self, weights: Weights = None) -> RowMoments:
        if not self._has_few_pairs:
            return super().compute_moments(weights)
        return compute_sparse_moments(self.as_csr_blocks(), None, weights, self.stored_per_row)

    @property
    def _has_few_pairs(self) -> bool:
        return self.stored_per_row < compute_density_threshold() * self.width

    def compute_max_abs(self) -> Array:
        def compute_block_max(block: Any, _: slice) -> Array:
            return np.abs(block.data).max(initial=0).reshape(1, 1).astype(self.dtype)

        return self.as_csr_blocks().reduce_blocks(compute_block_max, np.maximum)

    def compute_column_statistics(
        self, unit: float | Array | None = None, weights: Weights = None
    ) -> ColumnStatistics:
        d = self.width
        units = np.broadcast_to(np.float64(1) if unit is None else unit, d)

        def compute_block_moments(block: Any, span: slice) -> _ColumnMoments:
            if not block.has_canonical_format:
                block = block.copy()
                block.sum_duplicates()
            columns = block.indices.astype(np.intp)
            values = block.data if unit is None else block.data / units[columns]
            if weights is None:
                return _ColumnMoments.from_entries(columns, values, None, block.shape[0], d)
            entry_weights = np.repeat(weights[span], np.diff(block.indptr))
            return _ColumnMoments.from_entries(
                columns, values, entry_weights, weights[span].cumsum()[-1], d
            )

        moments = self.as_csr_blocks().reduce_blocks(
            compute_block_moments, _ColumnMoments.merge, summary_bytes=16 * d
        )
        return ColumnStatistics(moments.mean * units, np.sqrt(moments.squares) * units)

    def compute_column_max_abs(self) -> Array:
        def compute_block_max(block: Any, _: slice) -> Array:
            largest = np.zeros(self.width)
            np.maximum.at(largest, block.indices, np.abs(block.data))
            return largest

        return self.as_csr_blocks().reduce_blocks(
            compute_block_max, np.maximum, summary_bytes=8 * self.width
        )

    def _make_uncentered(self, scales: Scales, offset: float) -> Rows | None:
        if offset > 1e3:  # Products in float64 can afford a larger offset than dense ones.
            return None
        dtype = self._fastest_dtype if offset <= SMALL_OFFSET else np.float64
        return _ScaledRows(self, scales, dtype)

    def _sparse_matmul(self, matrix: Any) -> Rows:
        by_rows = matrix.tocsr()
        return self.as_csr_blocks().map_blocks(
            lambda block: (block @ by_rows).toarray(), matrix.shape[1], self.dtype
        )


class SparseRows(CompressedRows):
    """A CSR matrix in memory."""

    is_in_memory = True
    can_transpose = True

    def __init__(self, matrix: Any, dtype: DType) -> None:
        super().__init__(HOST, matrix.shape, dtype)
        self._stored = matrix

    @property
    def stored_per_row(self) -> float:
        return int(self._stored.nnz) / max(1, len(self))

    def read_stored_block(self, span: slice) -> Any:
        return _slice_csr_rows(self._stored, span)

    def take(self, indices: Indices) -> RowSource:
        return SparseRows(self._stored[indices], self.dtype)

    def select_rows(self, part: Indices | slice, *, local: bool = False) -> RowSource:
        return SparseRows(self._stored[part], self.dtype)

    def transpose(self) -> RowSource:
        return SparseRows(self._stored.T.tocsr(), self.dtype)

    def astype(self, dtype: DType) -> RowSource:
        return SparseRows(self._stored, dtype)

    def make_inner_products(self, space: "InnerProductSpace") -> "SparseInnerProducts | None":
        shifted_column_count = 0 if space.origin is None else np.count_nonzero(space.origin)
        # Above a tenth of the entries, dense products are faster.
        if 10 * (self.stored_per_row + shifted_column_count) > self.width:
            return None
        return SparseInnerProducts(self._stored, space)


class _ScaledRows(CompressedRows):
    """Sparse rows with each row and each column multiplied by a number of its own."""

    def __init__(self, source: CompressedRows, scales: Scales, dtype: DType) -> None:
        super().__init__(HOST, source.shape, dtype)
        self._copy_schedule(source)
        self._source = source
        self._scales = scales

    @property
    def stored_per_row(self) -> float:
        return self._source.stored_per_row

    def read_stored_block(self, span: slice) -> Any:
        block = self._source.read_stored_block(span)
        row_scales, column_scales = self._scales
        values = block.data
        if row_scales is not None:
            values = values * np.repeat(row_scales[span], np.diff(block.indptr))
        if column_scales is not None:
            values = values * column_scales[block.indices]
        return replace_csr_values(block, values)

    def take(self, indices: Indices) -> RowSource:
        rows = self._source.take(indices)
        assert isinstance(rows, CompressedRows)
        row_scales, column_scales = self._scales
        scales = Scales(None if row_scales is None else row_scales[indices], column_scales)
        return _ScaledRows(rows, scales, self.dtype)


class _SparseDenseRows(Rows):
    """Sparse columns followed by dense ones, whose moments use the sparse product."""

    def __init__(self, sparse: CompressedRows, dense: Rows) -> None:
        self._joined = Rows.concat_columns(sparse, dense)
        super().__init__(HOST, self._joined.shape, sparse.dtype)
        self._copy_schedule(self._joined)
        self.peak_row_bytes = self._joined.peak_row_bytes
        self.product_dtype = np.float64
        self._sparse = sparse
        self._dense = dense

    def read_block(self, span: slice) -> Array:
        return self._joined.read_block(span)

    def astype(self, dtype: DType) -> Rows:
        return self._sparse.astype(dtype).concat_columns(self._dense.astype(dtype))

    def compute_moments(self, weights: Weights = None) -> RowMoments:
        sparse = self._sparse
        return compute_sparse_moments(
            sparse.as_csr_blocks(), self._dense, weights, sparse.stored_per_row
        )


class _CompressedBlocks(Rows):
    def __init__(self, source: CompressedRows, dtype: DType) -> None:
        super().__init__(HOST, source.shape, dtype)
        self._copy_schedule(source)
        self.peak_row_bytes = 64 + int(12 * source.stored_per_row)
        self._source = source

    def read_block(self, span: slice) -> Array:
        block = self._source.read_stored_block(span)
        return replace_csr_values(block, block.data.astype(self.dtype, copy=False))


def _multiply_block(block: Any, matrix: Array) -> Array:
    """block @ matrix in the dtype of both, with long rows summed in float64."""
    image = block @ matrix
    if block.dtype == np.float32:
        long_rows = np.flatnonzero(np.diff(block.indptr) > _MAX_FLOAT32_ROW_LENGTH)
        if long_rows.size:
            image[long_rows] = block[long_rows] @ HOST.to_float64(matrix)
    return image


def _slice_csr_rows(matrix: Any, span: slice) -> Any:
    """A slice of a CSR matrix. SciPy's own slicing tests the column of every entry."""
    if span.stop - span.start == matrix.shape[0]:
        return matrix
    starts = matrix.indptr[span.start : span.stop + 1]
    entries = slice(starts[0], starts[-1])
    parts = (matrix.data[entries], matrix.indices[entries], starts - starts[0])
    return type(matrix)(parts, shape=(len(starts) - 1, matrix.shape[1]))


def replace_csr_values(block: Any, values: Array) -> Any:
    """A CSR block with other stored values. SciPy's `astype` would copy and sort the indices."""
    if values is block.data:
        return block
    return type(block)((values, block.indices, block.indptr), shape=block.shape)


def compute_density_threshold() -> float:
    """The fraction of stored entries from which columns are multiplied faster as dense ones.

    The sparse product has one thread, and its cost grows with the square of this fraction.
    """
    return HOST.profile.dense_column_fraction / math.sqrt(HOST.profile.threads)


def compute_sparse_moments(
    blocks: Rows, dense_rows: Rows | None, weights: Weights, stored_per_row: float
) -> RowMoments:
    """Compute the moments of [blocks, dense_rows], where `blocks` are float64 CSR matrices."""
    density_threshold = compute_density_threshold()

    def summarize_blocks(block: Any, dense: Array, span: slice) -> RowMoments:
        block_weights = None if weights is None else weights[span]
        return _compute_block_moments(
            block, HOST.to_float64(dense), block_weights, density_threshold
        )

    # The full columns take at most 8/density_threshold bytes per entry, and are copied once.
    row_scratch = int(4 * stored_per_row / density_threshold)
    if dense_rows is None:
        return blocks.reduce_blocks(
            lambda block, span: summarize_blocks(block, np.empty((block.shape[0], 0)), span),
            RowMoments.merge,
            row_scratch=row_scratch,
            summary_bytes=8 * blocks.width**2,
        )
    return dense_rows.reduce_blocks(
        lambda dense, span: summarize_blocks(blocks.read_block(span), dense, span),
        RowMoments.merge,
        row_scratch=row_scratch + 8 * dense_rows.width,
        summary_bytes=8 * (blocks.width + dense_rows.width) ** 2,
        also_reads=blocks,
    )


def _compute_block_moments(
    block: Any, dense_block: Array, weights: Weights, density_threshold: float
) -> RowMoments:
    """Compute the moments of [block, dense_block], where `block` is CSR and both are float64.

    Columns with entries in over `density_threshold` of the rows, or in half of their weight, are
    made dense and centred. In the others the mean is at most the standard deviation, so removing
    it after the product cancels no digits.
    """
    n, d = block.shape
    width = d + dense_block.shape[1]
    is_full = np.bincount(block.indices, minlength=d) > density_threshold * n
    if weights is not None:
        entry_weights = np.repeat(weights, np.diff(block.indptr))
        is_full |= 2 * np.bincount(block.indices, entry_weights, d) > weights.sum()
    full = np.flatnonzero(is_full)
    if full.size:
        dense_block = np.concatenate([block[:, full].toarray(), dense_block], axis=1)
        block = _drop_columns(block, is_full)
    dense = np.concatenate([full, np.arange(d, width)])
    centered = CenteredBlock.from_block(HOST, dense_block, weights, slice(0, n))
    roots = np.ones(n) if weights is None else np.sqrt(weights)
    if weights is not None:
        block = replace_csr_values(block, block.data * np.repeat(roots, np.diff(block.indptr)))

    origin, offset = np.zeros((2, width))
    origin[dense] = centered.origin[0]
    offset[:d] = block.T @ roots / (centered.weight or 1)
    offset[dense] = centered.offset[0]
    # The scatter is this plus its transpose, so each pair of entries is added only once.
    half = np.outer(offset, -centered.weight / 2 * offset)
    _add_pairs(half, block)
    half[np.diag_indices(d)] += np.bincount(block.indices, block.data**2 / 2, d)
    half[:d, dense] += block.T @ centered.rows
    half[np.ix_(dense, dense)] += centered.rows.T @ centered.rows / 2
    return RowMoments.from_offset(centered.weight, origin, offset, half + half.T)


def _drop_columns(block: Any, is_dropped: NDArray[np.bool_]) -> Any:
    """A block of the same shape, with nothing stored in these columns."""
    retained = np.flatnonzero(~is_dropped[block.indices])
    parts = (block.data[retained], block.indices[retained], np.searchsorted(retained, block.indptr))
    return type(block)(parts, shape=block.shape)


def _add_pairs(total: Array, block: Any) -> None:
    """Add xᵢ·xⱼ to total[i, j] for each entry xᵢ of a row and each xⱼ that is stored after it.

    This is three times as fast as SciPy's XᵀX, which visits each pair four times.
    """
    flat = total.reshape(-1)
    lengths = np.diff(block.indptr)
    for rows in _group_rows_by_length(lengths):
        offsets = np.arange(lengths[rows[0]])[:, None]
        entries = block.indptr[rows] + offsets
        columns = block.indices.take(entries, mode="clip").astype(np.intp)
        values = np.where(offsets < lengths[rows], block.data.take(entries, mode="clip"), 0.0)
        for first in range(len(offsets) - 1):
            positions = columns[first] * total.shape[1] + columns[first + 1 :]
            np.add.at(flat, positions.ravel(), (values[first] * values[first + 1 :]).ravel())


def _group_rows_by_length(lengths: NDArray[np.intp]) -> Iterator[NDArray[np.intp]]:
    """Batches of the rows that have a pair of entries, longest first."""
    order = np.argsort(-lengths, kind="stable")
    negated = -lengths[order]
    start = 0
    while start < len(order) and (max_length := -int(negated[start])) > 1:
        min_length = math.ceil(_MIN_FILL_RATIO * max_length)
        group_stop = int(np.searchsorted(negated, -min_length, "right"))
        stop = min(group_stop, start + math.ceil(_BATCH_ENTRIES / max_length))
        yield order[start:stop]
        start = stop


class _ColumnMoments(NamedTuple):
    """The total weight of some rows, and each column's mean and sum of squared deviations."""

    weight: float
    mean: Array
    squares: Array

    @classmethod
    def from_entries(
        cls, columns: Indices, values: Array, weights: Weights, total: float, d: int
    ) -> "_ColumnMoments":
        """From the stored entries, each with its column and its row's weight."""

        def sum_by_column(terms: Array) -> Array:
            return np.bincount(columns, terms if weights is None else terms * weights, d)

        zeros = total - np.bincount(columns, weights, d)
        mean = sum_by_column(values) / (total or 1)
        mean += (sum_by_column(values - mean[columns]) - zeros * mean) / (total or 1)
        return cls(total, mean, sum_by_column((values - mean[columns]) ** 2) + zeros * mean**2)

    def merge(self, other: "_ColumnMoments") -> "_ColumnMoments":
        weight = self.weight + other.weight
        fraction = other.weight / (weight or 1)
        step = other.mean - self.mean
        squares = self.squares + other.squares + self.weight * fraction * step**2
        return _ColumnMoments(weight, self.mean + fraction * step, squares)


def sparse_matmul(rows: RowSource, matrix: Any) -> Rows:
    """The rows of X @ matrix for a SciPy sparse `matrix`, which is made dense if that is faster."""
    backend = rows.backend
    d, k = matrix.shape
    nbytes = 16 * d * k
    is_dense_faster = (
        100 * matrix.nnz >= d * k
        and len(rows) > 16
        and not rows.omits_zeros
        and nbytes <= get_memory_budget(backend).total
    )
    if backend == HOST and not is_dense_faster:
        return rows._sparse_matmul(matrix)
    purpose = f"The dense form of a {k:,} × {d:,} map"
    require_memory(backend, nbytes, purpose, "Use the 'numpy' backend")
    return rows.matmul(backend.asarray(matrix.toarray()))


class InnerProductSpace(NamedTuple):
    """How rows are mapped before they are multiplied: x ↦ scale·x − origin, or to length 1."""

    origin: Array | None = None
    scale: float = 1.0
    normalize: bool = False


class _PreparedBlock(NamedTuple):
    rows: Any
    squared_norms: Array


class SparseInnerProducts:
    """x·y in float64 between any rows and a fixed CSR matrix, both mapped into `space`."""

    def __init__(self, matrix: Any, space: InnerProductSpace) -> None:
        self._space = space
        self._fixed, self.squared_norms = self._map_to_space(matrix)
        self.cached_bytes = 12 * self._fixed.nnz + 16 * matrix.shape[0]

    def get_blocks(self, rows: Rows) -> Rows:
        """The rows in the form that `prepare_block` takes."""
        return rows.as_csr_blocks() if isinstance(rows, CompressedRows) else rows

    def prepare_block(self, block: Any) -> _PreparedBlock:
        """A block mapped and transposed, with its squared norms. A dense block stays dense."""
        rows, squared_norms = self._map_to_space(block)
        transposed = rows.T.tocsr() if is_sparse(block) else rows.T.toarray(order="C")
        return _PreparedBlock(transposed, squared_norms)

    def compute_products(self, prepared: _PreparedBlock, part: slice) -> Array:
        """Multiply the fixed rows in `part` by a prepared block: (fixed rows, block's rows)."""
        products = self._fixed[part] @ prepared.rows
        return products.toarray() if is_sparse(products) else products

    def _map_to_space(self, block: Any) -> _PreparedBlock:
        from scipy.sparse import csr_array

        space = self._space
        rows: Any = csr_array(block, dtype=np.float64)
        if space.normalize:
            largest = abs(rows).max(axis=1).toarray().reshape(-1, 1)  # Squares could overflow.
            rows = rows.multiply(1 / np.where(largest > 0, largest, 1))
            rows = rows.multiply(rows.multiply(rows).sum(axis=1).clip(1)[:, None] ** -0.5).tocsr()
        if space.scale != 1:
            rows = rows * space.scale
        if space.origin is not None and space.origin.any():
            # The origin is a median, which is 0 in all but the columns that are mostly full.
            rows = rows - csr_array(np.ones((rows.shape[0], 1))) @ csr_array(space.origin[None, :])
        return _PreparedBlock(rows, rows.multiply(rows).sum(axis=1))
