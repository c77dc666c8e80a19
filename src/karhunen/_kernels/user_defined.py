"""Kernels whose values come from the user: a precomputed matrix, or a function."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from karhunen._backend import Array, DType, get_backend
from karhunen._data.checks import check_result, check_symmetric
from karhunen._data.inputs import as_rows
from karhunen._data.source import RowSource
from karhunen._kernels.base import ORIGIN_SAMPLE_ROWS, Kernel, KernelArguments, register_kernel
from karhunen._schema import Function, Scalar, register_schema


@register_schema(eps=Scalar(float))
@dataclass(frozen=True)
class UserDefinedKernel(Kernel):
    """A kernel whose values come from the user, with the relative precision `eps`."""

    eps: float
    is_costly = True

    @property
    def is_definite(self) -> bool:
        return False

    @property
    def resolution(self) -> float:
        return self.eps


@register_schema("precomputed")
@dataclass(frozen=True)
class Precomputed(UserDefinedKernel):
    """A row holds the kernel against every training row. A reference point is a column index."""

    def select_reference_points(self, rows: RowSource, indices: NDArray[np.intp]) -> RowSource:
        return as_rows(self.backend.asarray(indices[:, None]))

    def prepare_right(self, block: Array, dtype: DType) -> Array:
        return self.backend.to_float64(block)  # float32 would round large indices.

    def compute_tile(self, left: Array, right: Array) -> Array:
        xp = self.backend.xp
        return xp.take(left, xp.astype(right[:, 0], xp.int64), axis=1)

    def compute_diagonal(self, block: Array, positions: Array) -> Array:
        entries = self.backend.xp.take_along_axis(block, positions[:, None], axis=1)
        return self.backend.to_float64(entries[:, 0])


@register_schema("function", function=Function())
@dataclass(frozen=True)
class CallableKernel(UserDefinedKernel):
    """The user's function of two blocks of rows."""

    function: Callable[[Array, Array], Array]

    def calibrate_to_points(self, reference_points: RowSource) -> Kernel:
        backend = self.backend
        sample = backend.to_float64(reference_points.sample_rows(ORIGIN_SAMPLE_ROWS).collect())
        try:
            # Only unequal blocks can show a wrong shape.
            self._call_function(sample[:1, :], sample)
        except (RuntimeError, ValueError) as error:
            raise ValueError(
                "A kernel or metric takes two blocks of rows, (a, d) and (b, d), and returns all "
                f"their pairs, (a, b). For a = 1 and b = {sample.shape[0]}: {error}"
            ) from error
        values = as_rows(self._call_function(sample, sample), "The kernel's result")
        largest = backend.to_float64(values.compute_max_abs())
        check_result(backend, largest, "The kernel function", "Make it return finite values")
        check_symmetric(values, largest, "The kernel function's Gram matrix")
        return replace(self, eps=backend.get_eps(values.dtype))

    def compute_tile(self, left: Array, right: Array) -> Array:
        return self.backend.cast(self._call_function(left, right), left.dtype)

    def compute_diagonal(self, block: Array, positions: Array) -> Array:
        xp, count = self.backend.xp, block.shape[0]
        run = self.backend.profile.callable_diagonal_rows
        runs = (
            self.backend.to_float64(block[i : min(i + run, count), :]) for i in range(0, count, run)
        )
        return xp.concat([xp.linalg.diagonal(self.compute_tile(rows, rows)) * 1 for rows in runs])

    def _call_function(self, a: Array, b: Array) -> Array:
        values, shape = self.function(a, b), (a.shape[0], b.shape[0])
        actual_shape = tuple(getattr(values, "shape", ()))
        if actual_shape != shape or get_backend(values) != self.backend:
            raise ValueError(
                f"The kernel function must return shape {shape} on {self.backend}, and it "
                f"returned shape {actual_shape} on {get_backend(values)}."
            )
        return values


@register_kernel("precomputed")
def _make_precomputed(arguments: KernelArguments) -> Kernel:
    return Precomputed(arguments.backend, arguments.backend.get_eps(arguments.dtype))
