"""Kernels that are functions of x·y: linear, cosine, polynomial, sigmoid and Tanimoto."""

import math
from dataclasses import dataclass, replace

from karhunen._arguments import check_number
from karhunen._backend import Array, DType
from karhunen._backend.pairwise import PowerOfDifference
from karhunen._data.source import RowSource
from karhunen._data.sparse import InnerProductSpace
from karhunen._kernels.base import ORIGIN_SAMPLE_ROWS, Kernel, KernelArguments, register_kernel
from karhunen._schema import DeviceArray, Scalar, register_schema


@register_schema("dot-product")
@dataclass(frozen=True)
class DotProduct(Kernel):
    """A function of x·y."""

    has_finite_rank = True
    supports_kmeans = True

    @property
    def space(self) -> InnerProductSpace | None:
        return InnerProductSpace()

    def apply_link(self, products: Array) -> Array:
        """That function. It may overwrite its argument."""
        return products

    def compute_tile(self, left: Array, right: Array) -> Array:
        return self.apply_link(left @ right.mT)

    def compute_from_products(
        self, products: Array, left: Array, right: Array, dtype: DType
    ) -> Array:
        return self.apply_link(self.backend.cast(products, dtype))

    def compute_diagonal(self, block: Array, positions: Array) -> Array:
        return self.apply_link(
            self.backend.compute_squared_norms(self.prepare_left(block, self.backend.xp.float64))
        )


@register_schema("linear", origin=DeviceArray("d"))
@dataclass(frozen=True)
class Linear(DotProduct):
    """x·y, about an origin near the data. Centring removes the difference."""

    origin: Array = None

    @property
    def space(self) -> InnerProductSpace | None:
        return InnerProductSpace(self.origin)

    def calibrate_to_points(self, reference_points: RowSource) -> Kernel:
        backend, xp = self.backend, self.backend.xp
        sample = backend.to_float64(reference_points.sample_rows(ORIGIN_SAMPLE_ROWS).collect())
        mean = xp.mean(sample, axis=0)
        spread = math.sqrt(float(xp.mean(backend.compute_squared_norms(sample - mean))))
        offset = float(xp.linalg.vector_norm(mean))
        # Stopping short of the mean, on the line to it, keeps the reference points' span.
        fraction = 1 - spread / offset if offset > spread > 0 else 0.0
        return replace(self, origin=backend.cast(fraction * mean, reference_points.dtype))

    def prepare_left(self, block: Array, dtype: DType) -> Array:
        return self.backend.cast(block, dtype) - self.backend.cast(self.origin, dtype)


@register_schema("projection")
@dataclass(frozen=True)
class Projection(Linear):
    """(x − origin)·y, where the reference points y are directions and not rows of the data."""

    @property
    def space(self) -> None:
        return None

    def prepare_right(self, block: Array, dtype: DType) -> Array:
        return self.backend.cast(block, dtype)


@register_schema("cosine")
@dataclass(frozen=True)
class Cosine(DotProduct):
    """x·y / (‖x‖‖y‖), and 0 for a row of zeros."""

    def prepare_left(self, block: Array, dtype: DType) -> Array:
        backend, xp = self.backend, self.backend.xp
        block = backend.cast(block, dtype)
        largest = xp.max(xp.abs(block), axis=1, keepdims=True)  # Squares could leave the range.
        block = block / xp.where(largest > 0, largest, 1.0)
        return (
            block / xp.sqrt(backend.clamp_min(backend.compute_squared_norms(block), 1.0))[:, None]
        )

    @property
    def space(self) -> InnerProductSpace | None:
        return InnerProductSpace(normalize=True)


@register_schema(gamma=Scalar(float), coef0=Scalar(float))
@dataclass(frozen=True)
class Affine(DotProduct):
    """A function of γ x·y + coef0."""

    gamma: float
    coef0: float

    def prepare_left(self, block: Array, dtype: DType) -> Array:
        return self.backend.cast(block, dtype) * math.sqrt(self.gamma)

    @property
    def space(self) -> InnerProductSpace | None:
        return InnerProductSpace(scale=math.sqrt(self.gamma))


@register_schema("sigmoid")
@dataclass(frozen=True)
class Sigmoid(Affine):
    """tanh(γ x·y + coef0)."""

    has_finite_rank = False

    @property
    def is_definite(self) -> bool:
        return False

    def apply_link(self, products: Array) -> Array:
        products += self.coef0
        return self.backend.apply_in_place("tanh", products)


@register_schema("polynomial", degree=Scalar(float))
@dataclass(frozen=True)
class Polynomial(Affine):
    """(γ x·y + coef0)^degree."""

    degree: float

    @property
    def is_definite(self) -> bool:
        return self.coef0 >= 0 and self.degree.is_integer()

    def apply_link(self, products: Array) -> Array:
        products += self.coef0
        if self.degree not in (2, 3, 4, 5):
            return products**self.degree
        power = products * products  # A few products are many times faster than `pow`.
        for _ in range(int(self.degree) - 2):
            power *= products
        return power


@register_schema("tanimoto")
@dataclass(frozen=True)
class Tanimoto(Kernel):
    """x·y / (‖x‖² + ‖y‖² − x·y), and 1 between rows of zeros (Ralaivola and others, 2005).

    For rows of bits it is the Jaccard similarity. A mean of such rows is not one, so its landmarks
    are rows.
    """

    @property
    def space(self) -> InnerProductSpace:
        return InnerProductSpace()

    def compute_tile(self, left: Array, right: Array) -> Array:
        norms = self.backend.compute_squared_norms
        return self.compute_from_products(
            left @ right.mT, norms(left)[:, None], norms(right), left.dtype
        )

    def compute_from_products(
        self, products: Array, left: Array, right: Array, dtype: DType
    ) -> Array:
        union = left + right - products
        is_empty = self.backend.cast(union == 0, union.dtype)
        return self.backend.cast((products + is_empty) / (union + is_empty), dtype)


@register_kernel("tanimoto")
def _make_tanimoto(arguments: KernelArguments) -> Kernel:
    return Tanimoto(arguments.backend)


@register_kernel("linear")
def _make_linear(arguments: KernelArguments) -> Kernel:
    return Linear(arguments.backend)


@register_kernel("cosine")
def _make_cosine(arguments: KernelArguments) -> Kernel:
    return Cosine(arguments.backend)


@register_kernel("sigmoid")
def _make_sigmoid(arguments: KernelArguments) -> Kernel:
    gamma = arguments.gamma(PowerOfDifference(2))
    return Sigmoid(arguments.backend, gamma, check_number("coef0", arguments.coef0))


@register_kernel("poly", "polynomial")
def _make_polynomial(arguments: KernelArguments) -> Kernel:
    gamma = arguments.gamma(PowerOfDifference(2))
    coef0 = check_number("coef0", arguments.coef0)
    return Polynomial(
        arguments.backend, gamma, coef0, check_number("degree", arguments.degree, above=0)
    )
