"""Symmetric matrices defined by their product with a block of vectors, and their cost model.

The cost model makes every choice between iteration and a direct solver. A cache of the products XV
from Lanczos passes saves a final pass over X.
"""

import math
from abc import ABC, abstractmethod
from functools import reduce
from operator import add
from typing import NamedTuple

from karhunen._backend import Array, Backend, DeviceProfile, DType
from karhunen._data.rows import Rows
from karhunen._data.source import ArrayRows
from karhunen.linalg._moments import compute_gram

# The time of finding a few eigenpairs, over that of finding them all.
_PARTIAL_EIGH_COST_RATIO = 0.4

_PASS_FLOPS = 100  # About the cost of the final pass, for each entry of X.
_OPERATION_COUNT = 40  # About the array operations that filling and reading the cache take.


class OperatorCost(NamedTuple):
    """The flops of an operator in float32, for one matrix of a stack.

    A product with w columns costs `per_pass` + w·`per_column`, and forming the matrix `dense`.
    """

    per_pass: float
    per_column: float
    dense: float

    @classmethod
    def from_normal_matrix(
        cls, profile: DeviceProfile, n: int, d: int, entries: float, is_slow_to_read: bool = False
    ) -> "OperatorCost":
        """That of XᵀX, for X (n, d) whose products visit the equivalent of `entries` entries."""
        read_flops = profile.file_read_flops if is_slow_to_read else profile.read_flops
        return cls(read_flops * entries, 4 * entries, n * d * d)

    def estimate_product_flops(self, itemsize: int, width: int) -> float:
        return itemsize / 4 * (self.per_pass + width * self.per_column)


def estimate_lanczos_overhead(
    profile: DeviceProfile, size: int, width: int, batch_size: int = 1
) -> float:
    """The flops of a Lanczos step besides its product. A stack shares the fixed part."""
    return (
        profile.lanczos_step_flops / math.sqrt(batch_size)
        + profile.orthogonalisation_flops * size * width**2
        + profile.ritz_flops * width**3
        + profile.eigh_linear_flops * 3 * width  # The basis has about three blocks.
    )


def estimate_eigh_flops(profile: DeviceProfile, size: int, pair_count: float = math.inf) -> float:
    """Those of `eigh`, or of `leading_eigh` for this many pairs."""
    flops = profile.eigh_cubic_flops * size**3 + profile.eigh_square_flops * size**2
    flops += profile.eigh_linear_flops * size
    is_partial = pair_count <= profile.partial_eigh_fraction * size
    return _PARTIAL_EIGH_COST_RATIO * flops if is_partial else flops


def estimate_break_even_passes(
    profile: DeviceProfile,
    cost: OperatorCost,
    itemsize: int,
    size: int,
    width: int,
    batch_size: int = 1,
    pair_count: float = math.inf,
) -> float:
    """Estimate the Lanczos passes that cost as much as a direct solve for `pair_count` pairs."""
    direct_flops = itemsize / 4 * cost.dense + estimate_eigh_flops(profile, size, pair_count)
    overhead = estimate_lanczos_overhead(profile, size, width, batch_size)
    return direct_flops / (cost.estimate_product_flops(itemsize, width) + overhead)


class ProductCache:
    """XV for each block V of an orthonormal basis. It empties itself if they exceed `max_bytes`."""

    def __init__(self, rows: Rows, max_bytes: float) -> None:
        self._backend = rows.backend
        self._dtype = rows.product_dtype
        self._row_count = len(rows)
        profile = rows.backend.profile
        saves_time = _PASS_FLOPS * rows.product_entries > _OPERATION_COUNT * profile.launch_flops
        is_enabled = saves_time or rows.is_slow_to_read
        self._free_bytes = rows.get_cacheable_bytes(max_bytes) if is_enabled else 0
        self._entries: list[tuple[Array, Array]] = []

    def allocate_entry(self, block: Array) -> Array | None:
        """An array (..., n, columns) for the caller to fill with X @ block, or None if full."""
        shape = (*block.shape[:-2], self._row_count, block.shape[-1])
        self._free_bytes -= math.prod(shape) * self._backend.get_itemsize(self._dtype)
        if self._free_bytes < 0:
            self.discard_entries()
            return None
        self._entries.append((block, self._backend.empty(shape, self._dtype)))
        return self._entries[-1][1]

    def discard_entries(self) -> None:
        """Free the products, and store no more."""
        self._entries = []
        self._free_bytes = 0

    def matmul(self, vectors: Array) -> Rows | None:
        """X @ vectors as lazy rows, or None if the vectors are outside the cached blocks' span."""
        xp = self._backend.xp
        if not self._entries or vectors.shape[-1] == 0:
            return None
        parts = [(block, image, block.mT @ vectors) for block, image in self._entries]
        norms = xp.linalg.vector_norm(vectors, axis=-2, keepdims=True)
        rebuilt = sum(block @ weights for block, _, weights in parts)
        if bool(xp.any(xp.abs(rebuilt - vectors) > 1e-12 * norms)):
            return None  # A restart has replaced the basis.
        terms = (ArrayRows(image, self._backend).matmul(weights) for _, image, weights in parts)
        return reduce(lambda total, term: total.zip_with(term, add), terms)


class Product(NamedTuple):
    """An operator's result. One that centres its data finds their `mean` in the same pass."""

    values: Array
    mean: Array = None


class Operator(ABC):
    """A symmetric matrix (*batch, size, size). It takes and returns float64 arrays."""

    noise = 0.0
    """The absolute level under which eigenvalues are rounding error, where one is known."""

    extra_columns = 0
    """Columns that a product appends to the block, such as one of ones for the mean."""

    reserved_bytes = 0.0
    """Scratch that the operator's owner holds while it is being solved."""

    def __init__(
        self,
        backend: Backend,
        dtype: DType,
        size: int,
        cost: OperatorCost,
        batch: tuple[int, ...] = (),
    ) -> None:
        self.backend = backend
        self.dtype = dtype
        """The precision that products are computed in."""
        self.size = size
        self.cost = cost
        self.batch = batch
        self.column_bytes = 8 * math.prod(batch) * size

    @abstractmethod
    def matmul(self, block: Array) -> Product:
        """The product with `block`, (*batch, size, columns), in one pass."""

    @abstractmethod
    def to_dense(self) -> Product:
        """The matrix itself."""


class MatrixOperator(Operator):
    """A symmetric matrix that is stored."""

    def __init__(self, rows: Rows) -> None:
        n = len(rows)
        cost = OperatorCost(rows.backend.profile.read_flops * n * n, 2 * n * n, 0)
        super().__init__(rows.backend, rows.dtype, n, cost, rows.shape[:-2])
        self._rows = rows

    def matmul(self, block: Array) -> Product:
        return Product(self._rows.matmul(block).astype(self.backend.xp.float64).collect())

    def to_dense(self) -> Product:
        return Product(self._rows.astype(self.backend.xp.float64).collect())


class NormalOperator(Operator):
    """XᵀX. It caches the intermediate products XV, up to `max_cache_bytes`."""

    def __init__(self, rows: Rows, max_cache_bytes: float = 0) -> None:
        cost = OperatorCost.from_normal_matrix(
            rows.backend.profile, len(rows), rows.width, rows.product_entries, rows.is_slow_to_read
        )
        super().__init__(rows.backend, rows.product_dtype, rows.width, cost, rows.shape[:-2])
        self._rows = rows
        self._cache = ProductCache(rows, max_cache_bytes)

    def matmul(self, block: Array) -> Product:
        return Product(self._rows.normal_matmul(block, self._cache.allocate_entry(block)))

    def to_dense(self) -> Product:
        self._cache.discard_entries()
        return Product(compute_gram(self._rows))

    def data_matmul(self, vectors: Array) -> Rows:
        """The rows of X @ vectors, from the cache if it has them."""
        cached = self._cache.matmul(vectors)
        return self._rows.matmul(vectors) if cached is None else cached.astype(self._rows.dtype)


class NegatedOperator(Operator):
    """−A, whose largest eigenvalue is A's most negative. `noise` is as in `Operator`."""

    def __init__(self, operator: Operator, noise: float) -> None:
        super().__init__(
            operator.backend, operator.dtype, operator.size, operator.cost, operator.batch
        )
        self.noise = noise
        self.reserved_bytes = operator.reserved_bytes
        self._operator = operator

    def matmul(self, block: Array) -> Product:
        return Product(-self._operator.matmul(block).values)

    def to_dense(self) -> Product:
        return Product(-self._operator.to_dense().values)
