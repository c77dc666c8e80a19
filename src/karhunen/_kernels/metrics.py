"""Distances in tiles, and the kernel −½d² of multidimensional scaling."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from karhunen._arguments import check_choice, check_number
from karhunen._backend import Array, DType
from karhunen._data.rows import Rows
from karhunen._data.source import RowSource, compute_median_row
from karhunen._data.sparse import InnerProductSpace
from karhunen._kernels.base import Kernel
from karhunen._kernels.radial import Gaussian
from karhunen._kernels.user_defined import CallableKernel, Precomputed
from karhunen._schema import DeviceArray, NestedObject, Scalar, register_schema

_POWERS = {"cityblock": 1.0, "manhattan": 1.0, "l1": 1.0, "chebyshev": math.inf}
_METRIC_NAMES = (
    *("euclidean", "l2", "sqeuclidean", *_POWERS, "minkowski"),
    *("cosine", "correlation", "braycurtis", "precomputed"),
)


@dataclass(frozen=True)
class Metric(Kernel):
    """A tile holds anything that rises with the distance, and `to_distances` turns it into that."""

    is_costly = True

    def calibrate_to_points(self, reference_points: RowSource) -> Self:
        return self

    def to_distances(self, tile: Array) -> Array:
        return tile


@register_schema("euclidean", is_squared=Scalar(bool), origin=DeviceArray("d"))
@dataclass(frozen=True)
class Euclidean(Metric):
    """‖x − y‖², or its root, by one product about an origin near the data, as in `Gaussian`."""

    is_squared: bool = False
    origin: Array = None

    @property
    def space(self) -> InnerProductSpace:
        return InnerProductSpace(self.origin)

    def calibrate_to_points(self, reference_points: RowSource) -> Self:
        return replace(self, origin=compute_median_row(reference_points))

    def prepare_left(self, block: Array, dtype: DType) -> Array:
        return Gaussian(self.backend, 1.0, self.origin).prepare_left(block, dtype)

    def prepare_right(self, block: Array, dtype: DType) -> Array:
        return -Gaussian(self.backend, 1.0, self.origin).prepare_right(block, dtype)

    def compute_tile(self, left: Array, right: Array) -> Array:
        return left @ right.mT

    def compute_from_products(
        self, products: Array, left: Array, right: Array, dtype: DType
    ) -> Array:
        return self.backend.cast(left - 2 * products + right, dtype)

    def to_distances(self, tile: Array) -> Array:
        tile = self.backend.clamp_min(tile, 0.0)
        return tile if self.is_squared else self.backend.apply_in_place("sqrt", tile)


@register_schema("minkowski", power=Scalar(float))
@dataclass(frozen=True)
class Minkowski(Metric):
    power: float

    def compute_tile(self, left: Array, right: Array) -> Array:
        return self.backend.compute_distances(left, right, self.power)

    def to_distances(self, tile: Array) -> Array:
        return tile if self.power in (1, math.inf) else tile ** (1 / self.power)


@register_schema("angular", is_centred=Scalar(bool))
@dataclass(frozen=True)
class Angular(Metric):
    """1 − the cosine, or the correlation.

    Rows with no direction share an extra axis, so they are 0 from each other and 1 from the rest.
    """

    is_centred: bool

    def prepare_left(self, block: Array, dtype: DType) -> Array:
        if self.is_centred:
            block = self.backend.to_float64(block - block[:, :1])
            block -= self.backend.xp.mean(block, axis=1, keepdims=True)
        xp, block = self.backend.xp, self.backend.cast(block, dtype)
        largest = xp.max(xp.abs(block), axis=1, keepdims=True)
        is_zero = xp.astype(largest == 0, dtype)
        directions = xp.concat([block, is_zero], axis=1)
        directions /= largest + is_zero  # Otherwise the squares could overflow or underflow.
        directions /= xp.sqrt(self.backend.compute_squared_norms(directions))[:, None]
        return directions

    def compute_tile(self, left: Array, right: Array) -> Array:
        return self.backend.clamp_min(1 - left @ right.mT, 0.0)


@register_schema("braycurtis")
@dataclass(frozen=True)
class BrayCurtis(Metric):
    """Σ|x − y| / Σ|x + y|, and 0 between rows of zeros."""

    def compute_tile(self, left: Array, right: Array) -> Array:
        numerator, denominator = (
            self.backend.compute_distances(left, side, 1) for side in (right, -right)
        )
        return self.backend.xp.where(numerator > 0, numerator / denominator, 0.0)


@register_schema(inner=NestedObject(Kernel, {"d": "d"}))
@dataclass(frozen=True)
class _KernelWrapper(Kernel):
    """A kernel that prepares its operands as another does."""

    inner: Kernel
    is_costly = True

    @property
    def resolution(self) -> float:
        return self.inner.resolution

    def select_reference_points(self, rows: RowSource, indices: NDArray[np.intp]) -> RowSource:
        return self.inner.select_reference_points(rows, indices)

    def calibrate_to_points(self, reference_points: RowSource) -> Self:
        return replace(self, inner=self.inner.calibrate_to_points(reference_points))

    def prepare_left(self, block: Array, dtype: DType) -> Array:
        return self.inner.prepare_left(block, dtype)

    def prepare_right(self, block: Array, dtype: DType) -> Array:
        return self.inner.prepare_right(block, dtype)


@register_schema("given-metric")
@dataclass(frozen=True)
class UserDefinedMetric(_KernelWrapper, Metric):
    """Distances that the user has computed, or that the user's function does."""

    def calibrate_to_points(self, reference_points: RowSource) -> Self:
        calibrated, xp = super().calibrate_to_points(reference_points), self.backend.xp
        if isinstance(self.inner, CallableKernel):
            sample = self.backend.to_float64(reference_points.sample_rows(32).collect())
            tile = self.inner.compute_tile(sample, sample)
            violation = xp.maximum(xp.max(xp.linalg.diagonal(tile)), -xp.min(tile))
            if bool(violation > 2e-3 * xp.max(xp.abs(tile))):
                raise ValueError(
                    "A metric function must give 0 from a row to itself, and nothing negative. "
                    "If it gives similarities, pass it to KernelPCA as the kernel."
                )
        return calibrated

    def compute_tile(self, left: Array, right: Array) -> Array:
        tile = self.inner.compute_tile(left, right)
        if isinstance(self.inner, CallableKernel) and bool(self.backend.xp.any(~(tile >= -1e-6))):
            raise ValueError("The metric function returned a distance that is negative or NaN.")
        return tile


@register_schema("half-squares", inner=NestedObject(Metric, {"d": "d"}))
@dataclass(frozen=True)
class HalfSquaredDistance(_KernelWrapper):
    """−½d², whose centred matrix is the Gram matrix of points that are d apart."""

    inner: Metric
    is_from_distances = True

    @property
    def is_definite(self) -> bool:
        return False

    def compute_tile(self, left: Array, right: Array) -> Array:
        distances = self.inner.to_distances(self.inner.compute_tile(left, right))
        squares = distances * distances
        squares *= -0.5
        return squares


def make_metric(rows: Rows, metric: Any, metric_params: Mapping[str, Any] | None) -> Metric:
    """From scikit-learn's arguments."""
    backend, params = rows.backend, dict(metric_params or {})
    if callable(metric):
        return UserDefinedMetric(
            backend, CallableKernel(backend, 2.0**-52, partial(metric, **params))
        )
    name = check_choice(
        "metric", metric, _METRIC_NAMES, alternative="a function of two blocks of rows"
    )
    power = params.pop("p", 2) if name == "minkowski" else _POWERS.get(name, 2)
    if params:
        raise ValueError(f"metric={name!r} does not take metric_params={params!r}.")
    if name == "precomputed":
        return UserDefinedMetric(backend, Precomputed(backend, backend.get_eps(rows.dtype)))
    if name in ("cosine", "correlation"):
        return Angular(backend, name == "correlation")
    if name == "braycurtis":
        return BrayCurtis(backend)
    if power == 2:
        return Euclidean(backend, name == "sqeuclidean")
    return Minkowski(backend, power if power == math.inf else check_number("p", power, above=0))
