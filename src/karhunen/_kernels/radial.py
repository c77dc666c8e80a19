"""Kernels that fall with a distance: Gaussian, laplacian, Matérn and chi-squared."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from karhunen._backend import Array, Backend, DType
from karhunen._backend.pairwise import PairwiseTerm, PowerOfDifference
from karhunen._data.source import RowSource, compute_median_row
from karhunen._data.sparse import InnerProductSpace
from karhunen._kernels.base import ORIGIN_SAMPLE_ROWS, Kernel, KernelArguments, register_kernel
from karhunen._schema import DeviceArray, Scalar, register_schema

_MIN_EXPONENT = -60.0  # Equivalent to −∞ compared with the kernel's largest value, which is 1.
_MIN_SQUARE = 1e-36  # As good as 0, and its root has a finite derivative.
# Past it, even a product in float64 loses the digits that `tol` asks for.
_MAX_SQUARED_RADIUS = 1e6


def compute_clamped_exp(backend: Backend, exponent: Array) -> Array:
    """exp in place. On a CPU the exponent is clamped, because subnormal results are very slow."""
    if not backend.is_gpu:
        exponent = backend.clamp_min(exponent, _MIN_EXPONENT)
    return backend.apply_in_place("exp", exponent)


@register_schema("radial", gamma=Scalar(float), power=Scalar(int))
@dataclass(frozen=True)
class Radial(Kernel):
    """exp(−γ Σ|x − y|^power) from the differences themselves: the laplacian kernel for power 1."""

    gamma: float
    power: int
    is_costly = True
    supports_kmeans = True

    @property
    def cancellation(self) -> float:
        return 1.0 if 1e-20 < self.gamma < 1e20 else 1e3  # Beyond that, float32 has no range.

    @property
    def length_scale(self) -> float:
        return float(self.gamma ** (-1 / self.power))

    def compute_tile(self, left: Array, right: Array) -> Array:
        exponent = self.backend.compute_distances(left, right, self.power)
        exponent *= -self.gamma
        return compute_clamped_exp(self.backend, exponent)


@register_kernel("laplacian")
def _make_laplacian(arguments: KernelArguments) -> Kernel:
    return Radial(arguments.backend, arguments.gamma(PowerOfDifference(1)), 1)


@register_schema(
    "rbf",
    gamma=Scalar(float),
    origin=DeviceArray("d"),
    reach=Scalar(float, attribute="squared_radius"),
)
@dataclass(frozen=True)
class Gaussian(Kernel):
    """exp(−γ‖x − y‖²), with the whole exponent from one matrix product.

    With z = x − origin, the exponent is [z, ‖z‖², 1] · γ[2z', −1, −‖z'‖²]. Its terms are as large
    as `squared_radius`, the reference points' largest γ‖z'‖², and cancel.
    """

    gamma: float
    origin: Array = None
    squared_radius: float = 0.0
    supports_kmeans = True

    @property
    def space(self) -> InnerProductSpace | None:
        return InnerProductSpace(self.origin)

    @property
    def cancellation(self) -> float:
        return 1 + 2 * self.squared_radius

    @property
    def length_scale(self) -> float:
        return float(self.gamma**-0.5)

    @property
    def exponent_scale(self) -> float | None:
        return math.sqrt(2 * self.gamma) * self._unit

    def calibrate_to_points(self, reference_points: RowSource) -> Kernel:
        return replace(
            self, origin=compute_median_row(reference_points, ORIGIN_SAMPLE_ROWS)
        ).extend_to_points(reference_points)

    def extend_to_points(self, points: RowSource) -> Kernel:
        squared_radius = self._measure_squared_radius(points)
        if squared_radius < _MAX_SQUARED_RADIUS:
            return replace(self, squared_radius=squared_radius)
        return Radial(self.backend, self.gamma, 2)

    def prepare_left(self, block: Array, dtype: DType) -> Array:
        terms = self._subtract_origin(block, dtype)
        self.backend.write_squared_norms(terms[:, -2], terms[:, :-2])
        terms[:, -1] = 1.0
        return terms

    def prepare_right(self, block: Array, dtype: DType) -> Array:
        terms = self._subtract_origin(block, dtype)
        norms = terms[:, -1]
        self.backend.write_squared_norms(norms, terms[:, :-2])
        norms *= -0.5
        terms[:, -2] = -0.5
        terms *= 2 * self.gamma * self._unit * self._unit
        return terms

    def compute_tile(self, left: Array, right: Array) -> Array:
        return self._compute_from_exponent(left @ right.mT)

    def compute_from_products(
        self, products: Array, left: Array, right: Array, dtype: DType
    ) -> Array:
        products -= left / 2
        products -= right / 2
        products *= 2 * self.gamma
        return self._compute_from_exponent(self.backend.cast(products, dtype))

    @property
    def _unit(self) -> float:
        """What z is divided by, so that its squares stay in range in extreme units."""
        return 1.0 if 1e-10 < self.gamma < 1e10 else self.gamma**-0.5

    @cached_property
    def _float64_origin(self) -> Array:
        return self.backend.to_float64(self.origin)

    def _subtract_origin(self, block: Array, dtype: DType) -> Array:
        """An array (n, d + 2) with z in its first d columns, and the other two not yet written."""
        backend, (count, d) = self.backend, block.shape
        terms = backend.empty((count, d + 2), dtype)
        z = terms[:, :d]
        if dtype == backend.xp.float64:  # The origin promotes the block.
            backend.subtract_into(z, block, self._float64_origin)
        else:
            backend.subtract_into(z, backend.cast(block, dtype), backend.cast(self.origin, dtype))
        if self._unit != 1:
            z /= self._unit
        return terms

    def _measure_squared_radius(self, reference_points: RowSource) -> float:
        """The largest γ‖x − origin‖² among the reference points."""
        backend, xp = self.backend, self.backend.xp
        if products := reference_points.make_inner_products(InnerProductSpace(self.origin)):
            return self.gamma * float(products.squared_norms.max())

        def find_largest(block: Array, _: slice) -> Array:
            return xp.max(
                backend.compute_squared_norms(self._subtract_origin(block, xp.float64)[:, :-2])
            )

        largest = reference_points.reduce_blocks(
            find_largest, xp.maximum, row_scratch=8 * reference_points.width
        )
        return self.gamma * self._unit * self._unit * float(largest)

    def _compute_from_exponent(self, exponent: Array) -> Array:
        """The kernel from −γ‖x − y‖², which it overwrites."""
        if -2 * self.squared_radius < _MIN_EXPONENT:
            return compute_clamped_exp(self.backend, exponent)
        return self.backend.apply_in_place("exp", exponent)


@register_kernel("rbf")
def _make_rbf(arguments: KernelArguments) -> Kernel:
    return Gaussian(arguments.backend, arguments.gamma(PowerOfDifference(2)))


@register_schema("matern", nu=Scalar(float))
@dataclass(frozen=True)
class Matern(Gaussian):
    """e⁻ˢ, (1 + s)e⁻ˢ or (1 + s + s²/3)e⁻ˢ for ν = ½, 3/2 or 5/2, with s = √(2νγ)·‖x − y‖.

    See Rasmussen and Williams (2006), section 4.2. Their length scale is 1/√γ.
    """

    nu: float = 1.5

    @property
    def is_from_differences(self) -> bool:
        """For ν = ½ the kernel has a corner at 0, where it would show a product's √eps error."""
        return self.nu == 0.5 or not self.squared_radius < _MAX_SQUARED_RADIUS

    @property
    def space(self) -> InnerProductSpace | None:
        return None if self.is_from_differences else super().space

    @property
    def cancellation(self) -> float:
        if self.is_from_differences:
            return Radial(self.backend, self.gamma, 2).cancellation
        return 2 * super().cancellation

    @property
    def exponent_scale(self) -> None:
        return None

    def extend_to_points(self, points: RowSource) -> Kernel:
        return replace(self, squared_radius=self._measure_squared_radius(points))

    def prepare_left(self, block: Array, dtype: DType) -> Array:
        if self.is_from_differences:
            return self.backend.cast(block, dtype)
        return super().prepare_left(block, dtype)

    def prepare_right(self, block: Array, dtype: DType) -> Array:
        return (
            self.prepare_left(block, dtype)
            if self.is_from_differences
            else super().prepare_right(block, dtype)
        )

    def compute_tile(self, left: Array, right: Array) -> Array:
        if not self.is_from_differences:
            return super().compute_tile(left, right)
        exponent = self.backend.compute_distances(left, right, 2)
        exponent *= -self.gamma
        return self._compute_from_exponent(exponent)

    def _compute_from_exponent(self, exponent: Array) -> Array:
        backend = self.backend
        exponent *= -2 * self.nu
        s = backend.apply_in_place("sqrt", backend.clamp_min(exponent, _MIN_SQUARE))
        minus_s = backend.clamp_min(-s, _MIN_EXPONENT)  # The polynomial must stop growing too.
        if self.nu == 0.5:
            return backend.apply_in_place("exp", minus_s)
        polynomial = 1 - minus_s if self.nu == 1.5 else 1 + minus_s * (minus_s / 3 - 1)
        polynomial *= backend.apply_in_place("exp", minus_s)
        return polynomial


@register_kernel("matern")
def _make_matern(arguments: KernelArguments) -> Kernel:
    if arguments.nu not in (0.5, 1.5, 2.5):
        raise ValueError(f"nu={arguments.nu!r} must be 0.5, 1.5 or 2.5.")
    return Matern(arguments.backend, arguments.gamma(PowerOfDifference(2)), nu=float(arguments.nu))


@dataclass(frozen=True)
class ChiSquaredTerm(PairwiseTerm):
    """(x − y)²/(x + y), and 0 where both are 0."""

    def __call__(self, xp: Any, x: Array, y: Array) -> Array:
        difference = x - y
        # The addend is lost in any x that is not next to 0, and it keeps 0/0 away.
        return difference * (difference / ((x + 1e-37) + y))


@register_schema("chi2", gamma=Scalar(float))
@dataclass(frozen=True)
class ChiSquared(Kernel):
    """exp(−γ Σ (x − y)²/(x + y)), for histograms (Zhang, Marszałek, Lazebnik and Schmid, 2007)."""

    gamma: float
    is_costly = True
    supports_kmeans = True

    @property
    def length_scale(self) -> float:
        return 1 / self.gamma

    def check_domain(self, rows: RowSource, name: str = "X") -> None:
        xp = self.backend.xp
        minimum = self.backend.to_host(
            rows.reduce_blocks(lambda block, _: xp.min(block), xp.minimum)
        )
        if minimum < 0:
            raise ValueError(
                f"Negative values in data: {name} holds {minimum:.3g}, and kernel='chi2' takes "
                "counts or histograms, which are at least 0. Use another kernel for signed data."
            )

    def compute_tile(self, left: Array, right: Array) -> Array:
        exponent = self.backend.sum_over_features(ChiSquaredTerm(), left, right)
        exponent *= -self.gamma
        return compute_clamped_exp(self.backend, exponent)


@register_kernel("chi2")
def _make_chi2(arguments: KernelArguments) -> Kernel:
    return ChiSquared(arguments.backend, arguments.gamma(ChiSquaredTerm()))


def is_gaussian(kernel: Kernel) -> bool:
    """Whether it is exp(−γ‖x − y‖²), in either of its two forms."""
    return type(kernel) is Gaussian or (isinstance(kernel, Radial) and kernel.power == 2)
