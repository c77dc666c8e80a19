"""The primitive exp(A·Bᵀ)·V: its definition, and the choice of a fused kernel to replace it.

The transposed product exp(A·Bᵀ)ᵀ·V is the same primitive with A and B exchanged.
"""

import importlib.util
import math
import time
from collections.abc import Callable
from functools import cache

import numpy as np

from karhunen._backend.base import Array, Backend
from karhunen._warnings import emit_warning

type ExpProduct = Callable[[Backend, Array, Array, Array, Array | None, float], Array]

CALIBRATION_BYTES = 2**28
"""The scratch that the comparison at first use may take."""

_MIN_CAPABILITY = 80  # Earlier tensor cores have no instructions that Triton uses.
_CALIBRATION_SHAPE = (500, 31)  # The rows of B and the columns of V. Both leave ragged tiles.
_REFERENCE_ROW_COUNT = 300
_MAX_ERROR_RATIO = 8  # To the error of the Array API form in float32.
_TIMING_ROUNDS = 3

_failed_backends: set[Backend] = set()


def compute_plain_product(
    backend: Backend, a: Array, b: Array, v: Array, offset: Array | None, scale: float
) -> Array:
    """exp(a·bᵀ)·v − offset, for a (n, p), b (m, p), v (m, q) and offset (q,) or None.

    A fused kernel may assume that no exponent is above 1, and that `scale` brings the first p − 2
    columns of a·scale and b/scale to the order of the exponents' square roots.
    """
    product = backend.apply_in_place("exp", a @ b.mT) @ v
    return product if offset is None else product - offset


def compute_exp_product(
    backend: Backend, a: Array, b: Array, v: Array, offset: Array | None, scale: float
) -> Array:
    """`compute_plain_product` by the implementation that is faster on this device."""
    implementation = _load_kernel() if is_fused(backend, a.shape[1]) else compute_plain_product
    return implementation(backend, a, b, v, offset, scale)


def is_fused(backend: Backend, width: int) -> bool:
    """Whether the Triton kernel computes the products of float32 operands with `width` columns."""
    return (
        backend.triton_capability >= _MIN_CAPABILITY
        and backend not in _failed_backends
        and _calibrate_kernel(backend, width)
    )


def _load_kernel() -> ExpProduct:
    from karhunen._backend import triton_kernel

    return triton_kernel.compute_exp_product


@cache
def _calibrate_kernel(backend: Backend, width: int) -> bool:
    """Compile the kernel for `width`, and return whether it is accurate and the faster form."""
    if importlib.util.find_spec("triton") is None:
        return False
    problems = _make_problems(backend, width)
    plain_seconds = _measure_seconds(backend, compute_plain_product, problems)
    try:
        kernel = _load_kernel()
        for operands in problems:
            _validate_accuracy(backend, kernel, *operands)
        seconds = _measure_seconds(backend, kernel, problems)
    except Exception as error:  # Triton, its C compiler and the driver each raise their own types.
        _failed_backends.add(backend)
        emit_warning(
            f"The fused Triton kernel is disabled on {backend}, and kernel products use the plain "
            f"Array API path, which is slower. Cause: {type(error).__name__}: {error}",
            RuntimeWarning,
        )
        return False
    return seconds < plain_seconds


def _make_problems(backend: Backend, width: int) -> list[tuple[Array, ...]]:
    """Operands (a, b, v, offset) of a Gaussian kernel's product and of its transpose."""
    xp, sampler = backend.xp, backend.make_sampler(0)
    b_count, column_count = _CALIBRATION_SHAPE
    b_count = min(b_count, max(3, CALIBRATION_BYTES // (64 * width)))
    a_count = CALIBRATION_BYTES // (4 * b_count + 32 * (width + column_count)) | 1

    def draw_points(count: int, *, is_left: bool) -> Array:
        points = sampler.draw_normal((count, width - 2)) / math.sqrt(width)
        half_norms = backend.compute_squared_norms(points)[:, None] / -2
        terms = [half_norms, xp.ones_like(half_norms)]
        return backend.cast(
            xp.concat([points, *terms[:: 1 if is_left else -1]], axis=1), xp.float32
        )

    def draw_vectors(count: int) -> Array:
        magnitudes = backend.asarray(np.geomspace(1e-6, 1e6, column_count))
        return backend.cast(sampler.draw_normal((count, column_count)) * magnitudes, xp.float32)

    a, b = draw_points(a_count, is_left=True), draw_points(b_count, is_left=False)
    return [
        (a, b, draw_vectors(b_count), draw_vectors(1)[0, :]),
        (b, a, draw_vectors(a_count), draw_vectors(1)[0, :]),
    ]


def _validate_accuracy(
    backend: Backend, kernel: ExpProduct, a: Array, b: Array, v: Array, offset: Array
) -> None:
    """Raise unless every row agrees with the plain form, and the last rows with float64."""
    xp = backend.xp
    fused, plain = (each(backend, a, b, v, offset, 1.0) for each in (kernel, compute_plain_product))
    tail = slice(-max(1, min(_REFERENCE_ROW_COUNT, a.shape[0] // 16)), None)
    operands = map(backend.to_float64, (a[tail, :], b, v, offset))
    exact = compute_plain_product(backend, *operands, 1.0)  # type: ignore[call-arg]
    units = xp.linalg.vector_norm(backend.to_float64(v), axis=0)

    def measure_error(actual: Array, expected: Array) -> float:
        return float(
            xp.max(xp.abs(backend.to_float64(actual) - backend.to_float64(expected)) / units)
        )

    bound = _MAX_ERROR_RATIO * max(
        measure_error(plain[tail, :], exact), backend.get_eps(xp.float32)
    )
    # The difference of two rounded results is larger, and more so as a maximum over all rows.
    for error in (measure_error(fused[tail, :], exact), measure_error(fused, plain) / 4):
        if not error <= bound:
            raise ArithmeticError(f"its relative error is {error:.1e}, and the bound {bound:.1e}.")


def _measure_seconds(
    backend: Backend, implementation: ExpProduct, problems: list[tuple[Array, ...]]
) -> float:
    """The shortest time of a few rounds over all the problems."""
    durations = []
    for _ in range(_TIMING_ROUNDS):
        backend.synchronize()
        start = time.perf_counter()
        for a, b, v, offset in problems:
            implementation(backend, a, b, v, offset, 1.0)
        backend.synchronize()
        durations.append(time.perf_counter() - start)
    return min(durations)
