"""Entrywise work on the data less a matrix of low rank: sums of squares, and random signs.

A dense source does it a block at a time. A sparse one does it on its stored entries and on a
random sample of its zeros, so that nothing becomes dense.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from karhunen._backend import HOST, Array
from karhunen._data.centered import CenteredRows
from karhunen._data.inputs import get_stored_data
from karhunen._data.rows import Rows
from karhunen._data.source import RowSource
from karhunen._data.sparse import SparseRows, replace_csr_values
from karhunen._execution.budget import get_memory_budget, require_workspace
from karhunen._execution.executor import generate_slices

_MAX_SPARSE_DENSITY = 0.13  # The fraction of stored entries from which dense blocks are faster.


class LowRank(NamedTuple):
    """The matrix `left` @ `right`ᵀ, for float64 factors (n, r) and (d, r)."""

    left: Array
    right: Array


class Residual(ABC):
    """E = (X − mean)/scale − L, for a `LowRank` L. Weights and scales are float64 vectors.

    The `Rows` that it gives are transposed if X is wide, which `is_transposed` tells.
    """

    is_transposed: bool

    def sum_row_squares(self, column_weights: Array) -> Array:
        """Σⱼ wⱼ·Eᵢⱼ², (n,)."""
        return self._sum_squares(column_weights, along_rows=not self.is_transposed)

    def sum_column_squares(self, row_weights: Array) -> Array:
        """Σᵢ wᵢ·Eᵢⱼ², (d,)."""
        return self._sum_squares(row_weights, along_rows=self.is_transposed)

    def scale_entries(self, row_scales: Array, column_scales: Array) -> Rows:
        """diag(row_scales)·E·diag(column_scales), in float64."""
        return self._scale_oriented(*self._orient_axes(row_scales, column_scales))

    def make_sign_flipper(self, row_scales: Array, column_scales: Array) -> Callable[[int], Rows]:
        """A function from a seed to the scaled E with a random sign on each entry."""
        return self._make_oriented_flipper(*self._orient_axes(row_scales, column_scales))

    def _orient_axes(self, row_values: Array, column_values: Array) -> tuple[Array, Array]:
        return (column_values, row_values) if self.is_transposed else (row_values, column_values)

    @abstractmethod
    def _sum_squares(self, weights: Array, along_rows: bool) -> Array: ...

    @abstractmethod
    def _scale_oriented(self, long_scales: Array, short_scales: Array) -> Rows: ...

    @abstractmethod
    def _make_oriented_flipper(
        self, long_scales: Array, short_scales: Array
    ) -> Callable[[int], Rows]: ...


def make_residual_factory(
    rows: RowSource, mean: Array, scale: Array
) -> Callable[[LowRank], Residual]:
    """A function from L to the `Residual` of these rows."""
    is_transposed = rows.can_transpose and len(rows) < rows.width
    if isinstance(rows, SparseRows) and rows.stored_per_row < _MAX_SPARSE_DENSITY * rows.width:
        return _SparsePattern(get_stored_data(rows), mean, scale, is_transposed).make_residual
    backend = rows.backend
    centered = CenteredRows(rows, mean, scale, transposed=is_transposed, dtype=backend.xp.float64)
    return partial(_DenseResidual, _cache_if_small(centered), is_transposed)


def _cache_if_small(rows: Rows) -> Rows:
    nbytes = len(rows) * rows.row_bytes
    is_small = nbytes <= get_memory_budget(rows.backend).intermediate
    return rows.cache_rows(nbytes) if is_small else rows


def _generate_signs(seed: int, word_offset: int, word_count: int) -> NDArray[np.int8]:
    """64 signs for each word of a seeded stream, which can be entered at any word."""
    words = np.random.PCG64(seed).advance(word_offset).random_raw(word_count)
    return 1 - 2 * np.unpackbits(words.view(np.uint8)).view(np.int8)


class _DenseResidual(Residual):
    def __init__(self, centered: Rows, is_transposed: bool, low_rank: LowRank) -> None:
        self.is_transposed = is_transposed
        long_factor, short_factor = self._orient_axes(*low_rank)
        lazy = centered.map_with_index(
            lambda block, span: block - long_factor[span, :] @ short_factor.mT
        )
        self._rows = _cache_if_small(lazy)

    def _sum_squares(self, weights: Array, along_rows: bool) -> Array:
        if along_rows:
            sums = self._rows.map_blocks(lambda block: (block * block) @ weights[:, None], 1)
            return sums.collect()[:, 0]
        return self._rows.reduce_blocks(lambda block, span: weights[span] @ (block * block))

    def _scale_oriented(self, long_scales: Array, short_scales: Array) -> Rows:
        def scale_block(block: Array, span: slice) -> Array:
            block = block * short_scales
            block *= long_scales[span][:, None]
            return block

        return self._rows.map_with_index(scale_block)

    def _make_oriented_flipper(
        self, long_scales: Array, short_scales: Array
    ) -> Callable[[int], Rows]:
        backend = self._rows.backend
        width = self._rows.width
        # The entries are of moderate size by now, and the null law needs only a few digits.
        scaled = self._scale_oriented(long_scales, short_scales).astype(backend.xp.float32)
        scaled = scaled.cache_rows(get_memory_budget(backend).operand)
        word_count = math.ceil(width / 64)

        def flip_signs(seed: int, block: Array, span: slice) -> Array:
            signs = _generate_signs(seed, span.start * word_count, block.shape[0] * word_count)
            on_device = backend.asarray(signs.reshape(block.shape[0], -1)[:, :width])
            return block * backend.cast(on_device, block.dtype)

        return lambda seed: scaled.map_with_index(partial(flip_signs, seed))


class _SparsePattern:
    """The stored entries of X/scale, and a sample of its zeros that represents all of them.

    A zero's residual is small and dense. Sampling the zeros with probability p, and dividing their
    residuals by √p, keeps the expected sum of squares of every row and column.
    """

    def __init__(self, matrix: Any, mean: Array, scale: Array, is_transposed: bool) -> None:
        from scipy.sparse import csr_array

        n, d = matrix.shape
        require_workspace(HOST, 48 * matrix.nnz, "Flipping signs", "Pass a sample of the rows")
        scaled = csr_array(matrix, dtype=np.float64).multiply(1 / scale)
        self.matrix = (scaled.T if is_transposed else scaled).tocsr()
        self.is_transposed = is_transposed
        self._mean = LowRank(np.ones((n, 1)), (mean / scale)[:, None])

        count = max(matrix.nnz // 4, 16 * max(n, d))
        flat_indices = np.unique(np.random.default_rng(0).integers(n * d, size=count))
        shape = self.matrix.shape
        sample = csr_array(
            (np.ones(len(flat_indices), np.int8), np.divmod(flat_indices, shape[1])), shape=shape
        )
        # 1 marks a sampled zero, and 2 or 3 a stored entry.
        kinds = sample + 2 * (self.matrix != 0).astype(np.int8)
        kinds.sort_indices()
        self.pattern = kinds
        self.is_stored = kinds.data > 1
        self.zero_factor = math.sqrt(n * d / len(flat_indices))
        self.matrix.eliminate_zeros()
        self.matrix.sort_indices()

    def make_residual(self, low_rank: LowRank) -> Residual:
        with_mean = LowRank(*(np.hstack(pair) for pair in zip(self._mean, low_rank, strict=True)))
        return _SparseResidual(self, with_mean)


class _SparseResidual(Residual):
    def __init__(self, source: _SparsePattern, low_rank: LowRank) -> None:
        self.is_transposed = source.is_transposed
        self._source = source
        self._long_factor, self._short_factor = self._orient_axes(*low_rank)

    @cached_property
    def _entries(self) -> NDArray[np.float64]:
        """E on the pattern."""
        source, pattern = self._source, self._source.pattern
        entries = np.empty(pattern.nnz)
        rows_per_block = 2**19 * pattern.shape[0] // (pattern.nnz * self._long_factor.shape[1]) + 1
        for span in generate_slices(pattern.shape[0], rows_per_block):
            starts = pattern.indptr[span.start : span.stop + 1]
            part = slice(starts[0], starts[-1])
            long_factor = np.repeat(self._long_factor[span], np.diff(starts), axis=0)
            short_factor = self._short_factor[pattern.indices[part]]
            entries[part] = -np.einsum("ij,ij->i", long_factor, short_factor)
        entries[source.is_stored] += source.matrix.data
        entries[~source.is_stored] *= source.zero_factor
        return entries

    def _sum_squares(self, weights: Array, along_rows: bool) -> Array:
        squares = replace_csr_values(self._source.pattern, self._entries**2)
        return squares @ weights if along_rows else squares.T @ weights

    def _scale_oriented(self, long_scales: Array, short_scales: Array) -> Rows:
        matrix = self._source.matrix.multiply(long_scales[:, None]).multiply(short_scales).tocsr()
        P = -self._long_factor * long_scales[:, None]
        return _SparsePlusLowRank(matrix, P, self._short_factor * short_scales[:, None])

    def _make_oriented_flipper(
        self, long_scales: Array, short_scales: Array
    ) -> Callable[[int], Rows]:
        pattern = self._source.pattern
        entries = self._entries * np.repeat(long_scales, np.diff(pattern.indptr))
        entries *= short_scales[pattern.indices]

        def flip_signs(seed: int) -> Rows:
            signs = _generate_signs(seed, 0, math.ceil(len(entries) / 64))[: len(entries)]
            return SparseRows(replace_csr_values(pattern, entries * signs), np.float64)

        return flip_signs


class _SparsePlusLowRank(Rows):
    """A + PQᵀ, for a CSR matrix A."""

    def __init__(self, matrix: Any, P: Array, Q: Array) -> None:
        super().__init__(HOST, matrix.shape, np.float64)
        self._sparse = SparseRows(matrix, np.float64)
        self._P = P
        self._Q = Q
        self._cross_term = matrix.T @ P

    @property
    def product_entries(self) -> float:
        return self._sparse.product_entries

    def read_block(self, span: slice) -> Array:
        return self._sparse.read_block(span) + self._P[span] @ self._Q.T

    def matmul(self, matrix: Array, offset: Array | None = None) -> Rows:
        inner = self._Q.T @ matrix
        product = self._sparse.matmul(matrix, offset)
        return product.map_with_index(lambda block, span: block + self._P[span] @ inner)

    def transposed_matmul(self, matrix: Array) -> Array:
        return self._sparse.transposed_matmul(matrix) + self._Q @ (self._P.T @ matrix)

    def normal_matmul(self, matrix: Array, product_out: Array | None = None) -> Array:
        inner = self._Q.T @ matrix
        product = self._sparse.normal_matmul(matrix, product_out)
        if product_out is not None:
            product_out += self._P @ inner
        product += self._cross_term @ inner
        return product + self._Q @ (self._cross_term.T @ matrix + (self._P.T @ self._P) @ inner)
