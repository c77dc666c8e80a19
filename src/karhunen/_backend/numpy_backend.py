"""The NumPy backend: worker threads over cache-sized blocks, and SciPy's compiled routines."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from karhunen._backend import blas
from karhunen._backend.base import Array, Backend, DType
from karhunen._backend.override import safe_contextmanager
from karhunen._backend.profile import DeviceProfile, make_worker_pool_profile


def is_ml_dtype(dtype: np.dtype[Any]) -> bool:
    """Whether it is a real type from `ml_dtypes`, such as bfloat16, which is read as float32."""
    return dtype.type.__module__ == "ml_dtypes" and np.can_cast(dtype, np.float32)


@dataclass(frozen=True)
class NumPyBackend(Backend):
    namespace: str = "numpy"
    device: Any = "cpu"

    def __str__(self) -> str:
        return "numpy"

    @property
    def xp(self) -> Any:
        return np

    @property
    def profile(self) -> DeviceProfile:
        return make_worker_pool_profile(blas.get_available_threads())

    def enable_library_threads(self, count: int | None = None) -> AbstractContextManager[object]:
        return blas.restore_blas_threads(count)

    @safe_contextmanager
    def enter_scope(self) -> Iterator[None]:
        with super().enter_scope(), blas.limit_blas_threads():
            yield

    def asarray(self, x: Any, dtype: DType = None) -> Array:
        array = np.asarray(x, dtype)
        return array.astype(np.float32) if is_ml_dtype(array.dtype) else array

    def to_host(self, x: Array) -> np.ndarray[Any, Any]:
        return np.asarray(x)

    def make_contiguous(self, x: Array) -> Array:
        return np.ascontiguousarray(x)

    def apply_in_place(self, function: str, x: Array) -> Array:
        return getattr(np, function)(x, out=x)

    def subtract_into(self, out: Array, a: Array, b: Array) -> None:
        np.subtract(a, b, out=out)

    def clamp_min(self, x: Array, floor: float) -> Array:
        return np.clip(x, floor, np.inf, out=x)  # Two bounds take a faster loop than one.

    def put(self, x: Array, indices: Array, values: Array) -> None:
        x[..., indices] = values

    def sum_of_products(self, a: Array, b: Array) -> Array:
        return np.einsum("i...,i...->...", a, b)

    def compute_squared_norms(self, x: Array) -> Array:
        return np.vecdot(x, x)

    def compute_distances(self, a: Array, b: Array, power: float) -> Array:
        from scipy.spatial.distance import cdist

        metric_names: dict[float, Any] = {1: "cityblock", 2: "sqeuclidean", math.inf: "chebyshev"}
        if power in metric_names:
            return self.cast(cdist(a, b, metric_names[power]), a.dtype)
        return self.cast(cdist(a, b, "minkowski", p=power) ** power, a.dtype)

    def select_smallest(self, x: Array, k: int) -> Array:
        return np.argpartition(x, k - 1, axis=-1)[..., :k]

    def scatter_add(self, indices: Array, values: Array, size: int) -> Array:
        return np.bincount(indices, values, size)

    def sum_by_label(self, rows: Array, labels: Array, count: int) -> Array:
        from scipy.sparse import csc_array

        n = len(labels)
        return (
            csc_array((np.ones(n, rows.dtype), labels, np.arange(n + 1)), shape=(count, n)) @ rows
        )

    def gather(self, x: Array, indices: Array, axis: int) -> Array:
        return x.take(indices, axis, mode="wrap")  # The fastest mode.

    @property
    def fft(self) -> Any:
        import scipy.fft  # Several times faster than NumPy's in float32.

        return scipy.fft

    def enable_fft_threads(self) -> AbstractContextManager[object]:
        workers: AbstractContextManager[object] = self.fft.set_workers(self.profile.threads)
        return workers

    def cholesky(self, a: Array, *, check: bool = True) -> Array:
        if a.ndim > 2 or 0 in a.shape:
            return super().cholesky(a)
        from scipy.linalg.lapack import dpotrf  # Twice as fast as NumPy's, which copies twice.

        with self._enable_threads_for(a, 1 / 3):
            lower, failed = dpotrf(a.T, lower=1)
        return self.full(a.shape, np.nan) if failed else lower

    def is_definite(self, a: Array) -> bool:
        # NumPy's Cholesky lets other threads run, unlike SciPy's.
        with self._enable_threads_for(a, 1 / 3):
            return math.isfinite(super().cholesky(a.T)[-1, -1])

    def solve_lower(self, lower: Array, b: Array, *, transposed: bool = False) -> Array:
        if lower.ndim > 2 or 0 in b.shape:
            return super().solve_lower(lower, b, transposed=transposed)
        from scipy.linalg.blas import dtrsm

        with self._enable_threads_for(lower, b.shape[1] / b.shape[0]):
            return dtrsm(1.0, lower, b.T, side=1, lower=1, trans_a=not transposed).T

    def compute_r_factor(self, a: Array) -> Array:
        with self._enable_threads_for(a, 10):
            return np.linalg.qr(a, mode="r")

    def shuffle_within_rows(self, rows: Array, generators: list[np.random.Generator]) -> Array:
        copies = np.empty((len(generators), *rows.shape), rows.dtype)
        for copy, rng in zip(copies, generators, strict=True):
            rng.permuted(rows, axis=1, out=copy)
        return copies

    def eigh(self, a: Array) -> tuple[Array, Array]:
        with self._enable_threads_for(a, 25):
            values, vectors = super().eigh(a)
        return values.copy(), vectors.copy()  # BLAS cannot read reversed views.

    def leading_eigh(self, a: Array, k: int) -> tuple[Array, Array]:
        n = a.shape[0]
        if n * n <= self.profile.small_entries or k > self.profile.partial_eigh_fraction * n:
            return self.eigh(a)
        from scipy.linalg import eigh

        with self._enable_threads_for(a, 10):
            values, vectors = eigh(a, subset_by_index=(n - k, n - 1), check_finite=False)
        if len(values) < k:  # LAPACK can lose eigenvalues that tie at the end of the range.
            return self.eigh(a)
        return values[::-1].copy(), vectors[:, ::-1].copy()

    def svd(self, a: Array) -> tuple[Array, Array, Array]:
        with self._enable_threads_for(a, 40):
            return super().svd(a)

    def _enable_threads_for(self, a: Array, weight: float) -> AbstractContextManager[object]:
        """Enable BLAS's threads if a routine is long, at `weight` flops per entry and column."""
        operations = weight * math.prod(a.shape) * min(a.shape[-2:])
        is_long = operations > self.profile.long_routine_flops
        return self.enable_library_threads() if is_long else nullcontext()
