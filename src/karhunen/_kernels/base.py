"""What a kernel function is. Each computes one tile, and `KernelOperator` has the loop."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from karhunen._backend import Array, Backend, DType
from karhunen._backend.pairwise import PairwiseTerm
from karhunen._data.source import RowSource
from karhunen._data.sparse import InnerProductSpace

ORIGIN_SAMPLE_ROWS = 65
"""The number of reference points from which a kernel calibrates itself."""


class KernelArguments(NamedTuple):
    """The user's parameters, from which a named kernel takes those that it needs.

    `gamma(distance)` gives γ. For "median" that is 1 over the median of Σ distance(xₖ, yₖ).
    """

    backend: Backend
    dtype: DType
    gamma: Callable[[PairwiseTerm], float]
    degree: float
    coef0: float
    nu: float


KERNEL_REGISTRY: dict[str, Callable[[KernelArguments], "Kernel"]] = {}
"""How to make each kernel that the `kernel` parameter can name."""


def register_kernel(*names: str) -> Callable[[Callable[[KernelArguments], "Kernel"]], Any]:
    """Register a function that makes a kernel from the user's parameters."""

    def register_factory(factory: Callable[[KernelArguments], "Kernel"]) -> Any:
        KERNEL_REGISTRY.update(dict.fromkeys(names, factory))
        return factory

    return register_factory


@dataclass(frozen=True)
class Kernel:
    """k(x, y) for x in a block of rows and y in a set of reference points.

    Each operand is prepared once, by `prepare_left` or `prepare_right`, and then serves many tiles.
    """

    backend: Backend

    is_costly: ClassVar[bool] = False
    """Whether tiles are worth keeping between passes even for few features."""

    has_finite_rank: ClassVar[bool] = False
    """Whether its Gram matrices' eigenvalues drop to 0 at once, rather than fading away."""

    is_from_distances: ClassVar[bool] = False
    """Whether it is a kernel only after centring, so that Nyström's method does not apply."""

    supports_kmeans: ClassVar[bool] = False
    """Whether a mean of similar rows is a good landmark, so that the default is k-means."""

    @property
    def is_definite(self) -> bool:
        """Whether every Gram matrix is known to be positive semidefinite."""
        return True

    @property
    def cancellation(self) -> float:
        """The largest relative error of an entry, in units of the tile's eps."""
        return 1.0

    @property
    def resolution(self) -> float:
        """The relative error of an entry at best, which is in a float64 tile."""
        return self.cancellation * 2.0**-52

    @property
    def length_scale(self) -> float | None:
        """For a kernel that falls from 1 to 0 with distance, about the distance of that fall."""
        return None

    @property
    def exponent_scale(self) -> float | None:
        """If a tile is exp(left·rightᵀ), the `scale` that `compute_exp_product` takes."""
        return None

    @property
    def space(self) -> InnerProductSpace | None:
        """How sparse rows are mapped, for a kernel that has `compute_from_products`."""
        return None

    def select_reference_points(self, rows: RowSource, indices: NDArray[np.intp]) -> RowSource:
        """What has to be kept of the chosen rows to evaluate the kernel against them."""
        return rows.take(indices)

    def calibrate_to_points(self, reference_points: RowSource) -> "Kernel":
        """The same kernel, calibrated to be accurate near these reference points."""
        return self

    def extend_to_points(self, points: RowSource) -> "Kernel":
        """A kernel with exactly the same values, which is accurate against these points."""
        return self

    def check_domain(self, rows: RowSource, name: str = "X") -> None:
        """Refuse finite data on which the kernel is not defined."""

    def prepare_left(self, block: Array, dtype: DType) -> Array:
        """A block of rows, prepared for `compute_tile`."""
        return self.backend.cast(block, dtype)

    def prepare_right(self, block: Array, dtype: DType) -> Array:
        """A block of reference points, prepared for `compute_tile`."""
        return self.prepare_left(block, dtype)

    def compute_tile(self, left: Array, right: Array) -> Array:
        """The kernel (a, b) between prepared rows and reference points, as a new array."""
        raise NotImplementedError

    def compute_from_products(
        self, products: Array, left: Array, right: Array, dtype: DType
    ) -> Array:
        """The kernel from x·y, which it may overwrite, ‖x‖² and ‖y‖², in `space` and float64."""
        raise NotImplementedError

    def compute_diagonal(self, block: Array, positions: Array) -> Array:
        """k(x, x) in float64 for the rows at `positions` in the training data. By default, 1."""
        return self.backend.full((block.shape[0],), 1.0)
