"""From scikit-learn's kernel arguments to a `Kernel`, including the numeric value of `gamma`."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from karhunen._arguments import check_choice, check_number
from karhunen._backend import Array, DType
from karhunen._backend.pairwise import PairwiseTerm, PowerOfDifference
from karhunen._data.source import RowSource
from karhunen._kernels import dot_product, radial  # noqa: F401  They register their kernels.
from karhunen._kernels.base import KERNEL_REGISTRY, Kernel, KernelArguments
from karhunen._kernels.metrics import Euclidean, Metric
from karhunen._kernels.operator import compute_kernel_matrix
from karhunen._kernels.user_defined import CallableKernel

type KernelSpec = str | Callable[..., Array]

_DEFAULT_PARAMETERS: dict[str, tuple[Any, ...]] = {
    "gamma": ("median", None),
    "degree": (3,),
    "coef0": (1,),
    "nu": (1.5,),
}


def resolve_gamma(rows: RowSource, gamma: float | str | None, distance: PairwiseTerm) -> float:
    """None is 1/d, and "median" is `compute_median_gamma`."""
    if gamma is None:
        return 1 / rows.width
    if isinstance(gamma, str):
        check_choice("gamma", gamma, ["median"], alternative="a number above 0, or None")
        return compute_median_gamma(rows, distance)
    return check_number("gamma", gamma, above=0)


def compute_median_gamma(rows: RowSource, distance: PairwiseTerm) -> float:
    """1 over the median non-zero Σ distance(xₖ, yₖ) in a fixed sample, or 1 if all are equal."""
    backend, xp = rows.backend, rows.backend.xp
    sample = rows.sample_rows(max(150, min(1000, math.isqrt(10**9 // rows.width))))
    is_euclidean = distance == PowerOfDifference(2)
    metric = (
        _ThresholdedEuclidean(backend).calibrate_to_points(sample)
        if is_euclidean
        else _TermSumMetric(backend, distance)
    )
    distances = compute_kernel_matrix(metric, sample, sample)
    ordered = xp.sort(xp.reshape(distances, (-1,)), stable=False)
    size = ordered.shape[0]
    # Each pair is there twice, so the count of positive distances is even.
    lower = size - 1 - xp.count_nonzero(ordered > 0, keepdims=True) // 2
    middle = backend.gather(ordered, xp.concat([lower, (lower + 1) % size]), 0)
    median = float(backend.to_host(middle).mean())
    if median == 0:
        return 1.0
    if not 1e-300 < median < 1e300:
        raise ValueError("The distances between rows of X overflow float64. Rescale X.")
    return 1 / median


@dataclass(frozen=True)
class _ThresholdedEuclidean(Euclidean):
    """Squared distances in which equal rows, which a product leaves a little apart, count as 0."""

    def compute_from_products(
        self, products: Array, left: Array, right: Array, dtype: DType
    ) -> Array:
        return self._remove_rounding_error(
            super().compute_from_products(products, left, right, dtype), left
        )

    def compute_tile(self, left: Array, right: Array) -> Array:
        return self._remove_rounding_error(super().compute_tile(left, right), left[:, -2:-1])

    def _remove_rounding_error(self, squares: Array, squared_norms: Array) -> Array:
        return self.backend.xp.where(squares > 1e-13 * squared_norms, squares, 0.0)


@dataclass(frozen=True)
class _TermSumMetric(Metric):
    term: PairwiseTerm

    def compute_tile(self, left: Array, right: Array) -> Array:
        if isinstance(self.term, PowerOfDifference):
            return self.backend.compute_distances(left, right, self.term.power)
        return self.backend.sum_over_features(self.term, left, right)


def make_kernel(
    rows: RowSource, kernel: KernelSpec, kernel_params: Mapping[str, Any] | None, **parameters: Any
) -> Kernel:
    """The kernel for these training rows. The `parameters` are gamma, degree, coef0 and nu."""
    backend = rows.backend
    if callable(kernel):
        for name, value in parameters.items():
            if value not in _DEFAULT_PARAMETERS[name]:
                raise ValueError(
                    f"{name}={value!r} is for the named kernels, and a kernel function would never "
                    f"see it. Pass kernel_params={{{name!r}: {value!r}}} instead."
                )
        return CallableKernel(
            backend, backend.get_eps(backend.xp.float64), partial(kernel, **(kernel_params or {}))
        )
    name = check_choice(
        "kernel", kernel, sorted(KERNEL_REGISTRY), alternative="a function of two blocks of rows"
    )
    if kernel_params:
        raise ValueError(
            f"kernel_params={kernel_params!r} is for a callable kernel, and kernel={name!r}. "
            "Pass gamma, degree, coef0 and nu as arguments of their own."
        )
    gamma = partial(resolve_gamma, rows, parameters.pop("gamma"))
    return KERNEL_REGISTRY[name](KernelArguments(backend, rows.dtype, gamma, **parameters))
