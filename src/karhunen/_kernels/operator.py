"""The kernel matrix between any rows and fixed reference points, which is never stored whole.

The reference points are the landmarks for Nyström's method, and all the training rows for exact
methods. A fitted model is an expansion: weighted sums of the kernel against those points.

A product with the matrix either computes and stores tiles, from dense blocks or from sparse inner
products, or is *fused*: one GPU kernel computes exp(A·Bᵀ)·V from the prepared rows and reference
points, and stores no tile.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, NamedTuple, Self

import numpy as np

from karhunen._backend import Array, Backend, DType, exp_product
from karhunen._data.moments import compute_cross_product
from karhunen._data.rows import Rows, add_in_place
from karhunen._data.source import ArrayRows, Indices, RowSource
from karhunen._data.sparse import SparseInnerProducts
from karhunen._execution.budget import get_memory_budget
from karhunen._execution.executor import generate_slices
from karhunen._execution.planner import choose_tile_width
from karhunen._kernels.base import Kernel
from karhunen._schema import DataRows, DeviceArray, FloatDType, NestedObject, register_schema

# Features from which a tile costs more to compute than to store and load.
_MIN_FEATURES_TO_CACHE = 100
# Columns whose minimum stands for them all in a search for the least entries.
_SELECTION_GROUP_SIZE = 16
_MAX_CACHED_OPERATOR_BYTES = 2**25
_FUSED_COLUMNS = 32  # A fused product computes its tiles again for each group of so many columns.


class DenseTiles:
    """The kernel prepares both sides. The prepared reference points are cached if they fit."""

    def __init__(
        self, kernel: Kernel, reference_points: RowSource, dtype: DType, available_bytes: float
    ) -> None:
        backend, profile = kernel.backend, kernel.backend.profile
        self._kernel = kernel
        self._dtype = dtype
        self.allocates = kernel.space is not None
        """Whether a tile is known to be a new array in C order, as that of a matrix product is."""
        elementwise = (
            profile.costly_kernel_entry_flops if kernel.is_costly else profile.kernel_entry_flops
        )
        self.entry_flops = 2 * reference_points.width + elementwise
        self.tile_width = choose_tile_width(profile, backend.get_itemsize(dtype))

        is_small = 32 * len(reference_points) * reference_points.width <= min(
            available_bytes, profile.tile_bytes
        )
        first = kernel.prepare_right(
            reference_points.read_block(slice(0, len(reference_points) if is_small else 1)), dtype
        )
        prepared = reference_points.map_blocks(
            lambda block: kernel.prepare_right(block, dtype), first.shape[1], first.dtype
        )
        nbytes = len(reference_points) * prepared.row_bytes
        if is_small:
            prepared = ArrayRows(first, backend)
        # A dense copy of sparse reference points can be thousands of times larger than they are.
        elif nbytes <= available_bytes and (
            reference_points.is_array or nbytes < profile.tile_bytes
        ):
            prepared = prepared.cache_rows(available_bytes)
        else:
            max_bytes = min(4 * profile.tile_bytes, get_memory_budget(backend).blocks // 16)
            self.tile_width = max(1, min(self.tile_width, max_bytes // prepared.peak_row_bytes))
        self.cached_bytes = nbytes if is_small else prepared.cached_bytes
        self._reference_points = prepared
        self.cached_points = (
            prepared.read_block(slice(0, len(reference_points)))
            if self.cached_bytes == nbytes
            else None
        )
        """All the prepared reference points as one array, or None if they are not held."""

    def get_blocks(self, rows: Rows) -> Rows:
        """The rows in the form that `prepare_block` takes."""
        return rows

    def prepare_block(self, block: Array) -> Any:
        return self._kernel.prepare_left(block, self._dtype)

    def compute_tile(self, prepared: Any, columns: slice) -> Array:
        return self._kernel.compute_tile(prepared, self._reference_points.read_block(columns))

    def estimate_row_scratch(self, rows: Rows, columns: int) -> int:
        """The bytes for each row of the largest array on the way to a tile."""
        return rows.backend.get_itemsize(self._dtype) * max(rows.width, columns)


class InnerProductTiles:
    """The sparse source supplies x·y and the norms, at the cost of its stored entries."""

    def __init__(self, kernel: Kernel, products: SparseInnerProducts, dtype: DType) -> None:
        backend = kernel.backend
        self._kernel = kernel
        self._products = products
        self._dtype = dtype
        self.entry_flops = backend.profile.sparse_kernel_entry_flops
        self.tile_width = choose_tile_width(backend.profile, backend.get_itemsize(dtype))
        self.cached_bytes = products.cached_bytes
        self.cached_points = None
        self.allocates = False

    def get_blocks(self, rows: Rows) -> Rows:
        return self._products.get_blocks(rows)

    def prepare_block(self, block: Array) -> Any:
        return self._products.prepare_block(block)

    def compute_tile(self, prepared: Any, columns: slice) -> Array:
        products = self._products.compute_products(prepared, columns)
        reference_norms = self._products.squared_norms[columns, None]
        return self._kernel.compute_from_products(
            products, reference_norms, prepared.squared_norms, self._dtype
        ).T

    def estimate_row_scratch(self, rows: Rows, columns: int) -> int:
        return max(self.get_blocks(rows).peak_row_bytes, 12 * columns)


def make_inner_products(kernel: Kernel, rows: RowSource) -> SparseInnerProducts | None:
    """Those of the rows' source, if it has its own and the kernel is a function of them."""
    return None if kernel.space is None else rows.make_inner_products(kernel.space)


def compute_kernel_diagonal(
    kernel: Kernel, rows: RowSource, positions: Indices | None = None
) -> Rows:
    """k(x, x), (n, 1) in float64, for the training rows or for those at `positions` among them."""
    backend = rows.backend
    if products := make_inner_products(kernel, rows):
        norms = products.squared_norms[:, None]
        return ArrayRows(
            kernel.compute_from_products(norms.copy(), norms, norms, np.float64), backend
        )

    if kernel.length_scale is not None:  # Such a kernel is 1 at distance 0.
        return rows.map_blocks(
            lambda block: backend.full((block.shape[0], 1), 1.0),
            1,
            backend.xp.float64,
            allocates=True,
        )

    def evaluate_block(block: Array, span: slice) -> Array:
        indices = backend.arange(span) if positions is None else backend.asarray(positions[span])
        return kernel.compute_diagonal(block, indices)[:, None]

    return rows.map_with_index(
        evaluate_block, 1, backend.xp.float64, row_scratch=2 * rows.row_bytes
    )


class KernelProducts(NamedTuple):
    """The matrix K by blocks of rows, with the two products of one such block.

    `multiply(block_size, weights, offset)` is K·weights − offset, and `multiply_transposed(block,
    vectors)` is Kᵀ·vectors in float64. The other operands have the operator's dtype.
    """

    blocks: Rows
    multiply: Callable[[Array, Array, Array], Array]
    multiply_transposed: Callable[[Array, Array], Array]


class KernelOperator:
    """k(·, reference points) in tiles of `dtype`, which caches up to `available_bytes`."""

    def __init__(
        self,
        kernel: Kernel,
        reference_points: RowSource,
        dtype: DType,
        available_bytes: float | None = None,
    ) -> None:
        self.backend = kernel.backend
        self.kernel = kernel
        self.dtype = dtype
        self.size = len(reference_points)
        self.itemsize = self.backend.get_itemsize(dtype)
        self._tiles: DenseTiles | InnerProductTiles
        if products := make_inner_products(kernel, reference_points):
            self._tiles = InnerProductTiles(kernel, products, dtype)
        else:
            available_bytes = (
                get_memory_budget(self.backend).operand
                if available_bytes is None
                else available_bytes
            )
            self._tiles = DenseTiles(kernel, reference_points, dtype, available_bytes)
        self.entry_flops = self._tiles.entry_flops
        self.cached_bytes = self._tiles.cached_bytes
        self.tile_width = self._tiles.tile_width
        """Reference points per tile."""
        self._is_costly = kernel.is_costly or reference_points.width >= _MIN_FEATURES_TO_CACHE

    @classmethod
    def from_sample(cls, kernel: Kernel, points: RowSource, dtype: DType) -> "KernelOperator":
        """An operator that caches `points` within the budget for samples."""
        return cls(kernel, points, dtype, get_memory_budget(kernel.backend).sample)

    def should_cache(self, entries: float) -> bool:
        """Whether this many entries are faster to keep between passes than to compute again."""
        return self._is_costly or entries * self.itemsize < 8 * self.backend.profile.tile_bytes

    def is_fused(self, column_count: int) -> bool:
        """Whether products with this many columns are fused."""
        backend, reference_points = self.backend, self._tiles.cached_points
        if reference_points is None or self.kernel.exponent_scale is None or self.itemsize != 4:
            return False
        # Tensor cores compute a tile twice in the time that a plain product computes it once.
        repeated_flops = (
            (math.ceil(column_count / _FUSED_COLUMNS) / 2 - 1) * 2 * reference_points.shape[1]
        )
        return (
            column_count > 0
            and repeated_flops <= 4 * backend.profile.read_flops
            and get_memory_budget(backend).total >= exp_product.CALIBRATION_BYTES
            and exp_product.is_fused(backend, reference_points.shape[1])
        )

    def get_blocks(self, rows: Rows) -> Rows:
        """The rows in the form that `iter_tiles` takes."""
        return self._tiles.get_blocks(rows)

    def iter_tiles(self, block: Array, runs: Sequence[slice]) -> Iterator[tuple[slice, Array]]:
        """The one loop over tiles: each slice of reference points, and its tile."""
        prepared = self._tiles.prepare_block(block)
        for columns in runs:
            yield columns, self._tiles.compute_tile(prepared, columns)

    def estimate_row_scratch(self, rows: Rows, columns: int) -> int:
        """The bytes for each row of the largest array on the way to a tile of so many columns."""
        return self._tiles.estimate_row_scratch(rows, columns)

    def evaluate_rows(self, rows: Rows) -> Rows:
        """The (n, m) matrix K."""
        runs = generate_slices(self.size, self.size if self.cached_bytes else self.tile_width)

        def evaluate_block(block: Array) -> Array:
            parts = [tile for _, tile in self.iter_tiles(block, runs)]
            return parts[0] if len(parts) == 1 else self.backend.xp.concat(parts, axis=1)

        scratch = self.estimate_row_scratch(rows, self.size)
        return self.get_blocks(rows).map_blocks(
            evaluate_block,
            self.size,
            self.dtype,
            row_scratch=scratch,
            allocates=self._tiles.allocates,
        )

    def make_products(self, rows: Rows, column_count: int) -> KernelProducts:
        """The (n, m) matrix K, for products with about `column_count` columns."""
        backend, reference_points = self.backend, self._tiles.cached_points
        if reference_points is None or not self.is_fused(column_count):
            return KernelProducts(
                self.evaluate_rows(rows),
                lambda tile, weights, offset: _subtract_in_place(tile @ weights, offset),
                lambda tile, vectors: compute_cross_product(backend, tile, vectors),
            )
        scale, compute = self.kernel.exponent_scale or 1.0, exp_product.compute_exp_product
        scratch = self.itemsize * column_count
        return KernelProducts(
            rows.map_blocks(
                self._tiles.prepare_block,
                reference_points.shape[1],
                self.dtype,
                row_scratch=scratch,
                allocates=True,
            ),
            lambda block, weights, offset: backend.cast(
                compute(backend, block, reference_points, weights, offset, scale), self.dtype
            ),
            lambda block, vectors: backend.to_float64(
                compute(backend, reference_points, block, vectors, None, 1 / scale)
            ),
        )

    def matmul(self, rows: Rows, weights: Array, offset: Array) -> Rows:
        """The rows of K @ weights − offset."""
        weights = self.backend.cast(weights, self.dtype)
        offset = self.backend.cast(offset, self.dtype)
        column_count = weights.shape[1]
        if self.is_fused(column_count):
            blocks, multiply, _ = self.make_products(rows, column_count)
            return blocks.map_blocks(
                lambda block: multiply(block, weights, offset), column_count, allocates=True
            )
        runs = generate_slices(self.size, self.tile_width)

        def multiply_block(block: Array) -> Array:
            terms = (tile @ weights[columns, :] for columns, tile in self.iter_tiles(block, runs))
            return _subtract_in_place(reduce(add_in_place, terms), offset)

        scratch = self.estimate_row_scratch(rows, runs[0].stop)
        return self.get_blocks(rows).map_blocks(
            multiply_block, column_count, self.dtype, row_scratch=scratch, allocates=True
        )

    def select_smallest(self, rows: Rows, k: int) -> Rows:
        """The rows (n, 2k): the positions of each row's k least entries, then their values."""
        backend, xp = self.backend, self.backend.xp
        step = max(self.tile_width, 32 * _SELECTION_GROUP_SIZE * k if self.cached_bytes else k)
        runs = generate_slices(
            self.size, _SELECTION_GROUP_SIZE * math.ceil(step / _SELECTION_GROUP_SIZE)
        )

        def select_in_block(block: Array) -> Array:
            positions, values = [], []
            for columns, tile in self.iter_tiles(block, runs):
                local_indices, smallest = _select_smallest(backend, tile, k)
                positions.append(local_indices + columns.start)
                values.append(smallest)
            selected, smallest = _select_smallest(backend, xp.concat(values, axis=1), k)
            selected = xp.take_along_axis(xp.concat(positions, axis=1), selected, axis=1)
            return xp.concat([backend.to_float64(selected), backend.to_float64(smallest)], axis=1)

        scratch = self.estimate_row_scratch(rows, max(runs[0].stop // 2, k * len(runs)))
        return self.get_blocks(rows).map_blocks(
            select_in_block, 2 * k, xp.float64, row_scratch=scratch
        )


class OperatorCache:
    """The operators of one kernel and set of reference points, by dtype. Small ones are cached.

    Threads that race store equal operators. If the cache `is_shared` between calls, which may use
    different CUDA streams, an operator is stored only once the device has computed it.
    """

    def __init__(
        self, kernel: Kernel, reference_points: RowSource, *, is_shared: bool = False
    ) -> None:
        self._is_shared = is_shared
        self._kernel = kernel
        self._reference_points = reference_points
        self._operators: dict[int, KernelOperator] = {}

    def get_operator(self, dtype: DType) -> KernelOperator:
        backend = self._kernel.backend
        if operator := self._operators.get(backend.get_itemsize(dtype)):
            return operator
        operator = KernelOperator.from_sample(self._kernel, self._reference_points, dtype)
        if (
            0
            < operator.cached_bytes
            <= min(_MAX_CACHED_OPERATOR_BYTES, get_memory_budget(backend).intermediate / 2)
        ):
            if self._is_shared:
                backend.synchronize()
            self._operators[operator.itemsize] = operator
        return operator


def compute_kernel_matrix(
    kernel: Kernel, rows: Rows, reference_points: RowSource, dtype: DType = None
) -> Array:
    """The whole (n, m) matrix, in float64 unless told otherwise."""
    dtype = kernel.backend.xp.float64 if dtype is None else dtype
    return KernelOperator(kernel, reference_points, dtype).evaluate_rows(rows).collect()


def _subtract_in_place(product: Array, offset: Array) -> Array:
    product -= offset
    return product


def _select_smallest(backend: Backend, tile: Array, k: int) -> tuple[Array, Array]:
    """The positions and values of each row's k least entries.

    Selecting costs many times as much as a minimum. The k least lie in the k groups of columns
    whose minima are least, so only those are selected from.
    """
    xp, (count, width) = backend.xp, tile.shape
    groups = width // _SELECTION_GROUP_SIZE
    if groups < 4 * k:
        positions = backend.select_smallest(tile, min(k, width))
        return positions, xp.take_along_axis(tile, positions, axis=1)
    aligned_width = groups * _SELECTION_GROUP_SIZE
    minima = xp.min(
        xp.reshape(tile[:, :aligned_width], (count, _SELECTION_GROUP_SIZE, groups)), axis=1
    )
    members = (
        backend.select_smallest(minima, k)[:, None, :]
        + groups * backend.arange(slice(0, _SELECTION_GROUP_SIZE))[:, None]
    )
    ragged = xp.broadcast_to(
        backend.arange(slice(aligned_width, width)), (count, width - aligned_width)
    )
    candidates = xp.concat([xp.reshape(members, (count, -1)), ragged], axis=1)
    selected, values = _select_smallest(backend, xp.take_along_axis(tile, candidates, axis=1), k)
    return xp.take_along_axis(candidates, selected, axis=1), values


@register_schema(
    "expansion",
    kernel=NestedObject(Kernel, {"d": "d"}),
    anchors=DataRows("m d", attribute="reference_points"),
    weights=DeviceArray("m k", "float64"),
    offset=DeviceArray("k", "float64"),
    dtype=FloatDType(),
)
@dataclass(frozen=True)
class KernelExpansion:
    """The functions x ↦ Σⱼ k(x, pointⱼ)·weightsⱼ − offset.

    `weights` (m, k) and `offset` (k,) are float64. `dtype` is the least that tiles need.
    """

    kernel: Kernel
    reference_points: RowSource
    weights: Array
    offset: Array
    dtype: DType

    def __call__(self, rows: Rows) -> Rows:
        operator = self._operators.get_operator(rows.backend.xp.result_type(self.dtype, rows.dtype))
        return operator.matmul(rows, self.weights, self.offset)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_operators"}

    def replace_weights(self, weights: Array, offset: Array) -> "KernelExpansion":
        """Other functions of the same reference points, which share their prepared form."""
        return replace(self, weights=weights, offset=offset).share_operators(self._operators)

    def select_columns(self, columns: slice) -> "KernelExpansion":
        """Some of the functions."""
        return self.replace_weights(self.weights[:, columns], self.offset[columns])

    def share_operators(self, operators: OperatorCache) -> Self:
        """Use `operators`, which are of this kernel and these reference points. Return self."""
        vars(self)["_operators"] = operators
        return self

    @cached_property
    def _operators(self) -> OperatorCache:
        return OperatorCache(self.kernel, self.reference_points, is_shared=True)
