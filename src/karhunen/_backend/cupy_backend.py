"""The CuPy backend, with asynchronous uploads and a device random generator."""

import math
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, Self

import cupy
import cupyx
import numpy as np

from karhunen._backend.base import Array, Backend, DType, RandomSampler
from karhunen._backend.override import SharedOverride, safe_contextmanager

# CUPY_TF32=1 leaves float32 products with three digits, so every call selects the default type.
_COMPUTE_TYPE: SharedOverride[int, None] = SharedOverride(
    read=lambda: cupy._core.get_compute_type(np.float32),
    write=lambda compute_type: cupy._core.set_compute_type(np.float32, compute_type),
    choose=lambda original, requests: cupy._core._routines_linalg.COMPUTE_TYPE_DEFAULT,
)


@dataclass(frozen=True)
class CuPyBackend(Backend):
    """`device` is the GPU's index. CuPy ignores `device=`, so allocate inside `enter_scope`."""

    @classmethod
    def from_device(cls, index: int | None) -> Self:
        try:
            count = cupy.cuda.runtime.getDeviceCount()
        except cupy.cuda.runtime.CUDARuntimeError:
            count = 0
        if (index or 0) >= count:
            raise ValueError(
                f"CuPy was asked for CUDA device {index or 0} and finds {count}. "
                "Check the driver, or use the 'numpy' backend."
            )
        device = cupy.cuda.runtime.getDevice() if index is None else index
        _check_installation(device)
        return cls("array_api_compat.cupy", device)

    def __str__(self) -> str:
        return f"cupy:{self.device}"

    @property
    def is_gpu(self) -> bool:
        return True

    def get_free_bytes(self) -> int:
        with self.enter_device():
            pool = cupy.get_default_memory_pool()
            unused = cupy.cuda.runtime.memGetInfo()[0] + pool.free_bytes()
            return int(max(0, min(unused, self.get_total_bytes() - pool.used_bytes())))

    def get_total_bytes(self) -> int:
        with self.enter_device():
            total = cupy.cuda.runtime.memGetInfo()[1]
            limit = cupy.get_default_memory_pool().get_limit()  # 0 means that there is none.
            return int(min(total, limit or total))

    def get_version(self) -> str:
        name = cupy.cuda.runtime.getDeviceProperties(self.device)["name"].decode()
        return f"{cupy.__version__} on {name}"

    def synchronize(self) -> None:
        cupy.cuda.Device(self.device).synchronize()

    def measure_peak_bytes(self, call: Callable[[], object]) -> int:
        pool = cupy.cuda.MemoryPool()
        with self.enter_device(), cupy.cuda.using_allocator(pool.malloc):
            call()
            return int(pool.total_bytes())

    def make_sampler(self, seed: int) -> RandomSampler:
        return CuPySampler(self, seed)

    def enter_device(self) -> AbstractContextManager[object]:
        scope: AbstractContextManager[object] = cupy.cuda.Device(self.device)
        return scope

    @safe_contextmanager
    def enter_scope(self) -> Iterator[None]:
        with self.enter_device(), _COMPUTE_TYPE.apply_request(None):
            yield

    @property
    def triton_capability(self) -> int:
        return int(cupy.cuda.Device(self.device).compute_capability)

    def launch_triton(
        self,
        kernel: Any,
        grid: tuple[int, int, int],
        arrays: tuple[Array, ...],
        scalars: tuple[float, ...],
        options: dict[str, int],
    ) -> None:
        with self.enter_device():
            arguments = (*(_Pointer(self.make_contiguous(x)) for x in arrays), *scalars)
            # `kernel[grid]` would launch on Torch's stream or on the default one.
            compiled = kernel.warmup(*arguments, grid=grid, **options)
            compiled[grid](*arguments, stream=cupy.cuda.get_current_stream().ptr)

    def asarray(self, x: Any, dtype: DType = None) -> Array:
        with self.enter_device():
            return cupy.asarray(x, dtype=dtype)

    def start_upload(self, block: np.ndarray[Any, Any]) -> Callable[[], Array]:
        return _get_uploader(self.device, threading.get_ident()).start_upload(block)

    def make_contiguous(self, x: Array) -> Array:
        # CuPy reduces any other layout without CUB, in one thread block for each output.
        return x if x.flags.c_contiguous else cupy.ascontiguousarray(x)

    def to_host(self, x: Array) -> np.ndarray[Any, Any]:
        return np.asarray(cupy.asnumpy(x))

    def full(self, shape: tuple[int, ...], value: float, dtype: DType = None) -> Array:
        return cupy.full(shape, value, dtype=cupy.float64 if dtype is None else dtype)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        return cupy.empty(shape, dtype=dtype)

    def eye(self, size: int) -> Array:
        return cupy.eye(size, dtype=cupy.float64)

    def arange(self, span: slice) -> Array:
        return cupy.arange(span.start, span.stop)

    def put(self, x: Array, indices: Array, values: Array) -> None:
        x[..., indices] = values

    def scatter_add(self, indices: Array, values: Array, size: int) -> Array:
        sums = self.full((size,), 0.0)
        cupy.add.at(sums, indices, self.to_float64(values))
        return sums

    def multiply_transposed(self, a: Array, b: Array) -> Array:
        # `matmul` copies a transposed stack into C order. cuBLAS can read it as it is.
        is_stack = a.ndim > 2 and a.shape[:-1] == b.shape[:-1] and a.size > 0 and b.size > 0
        is_contiguous = a.flags.c_contiguous and b.flags.c_contiguous
        if not (is_stack and is_contiguous and a.dtype == b.dtype and a.dtype.char in "fd"):
            return super().multiply_transposed(a, b)
        (*batch, n, p), q = a.shape, b.shape[-1]
        product = self.empty((*batch, p, q), a.dtype)
        one, zero = np.ones(1, a.dtype), np.zeros(1, a.dtype)
        cublas = cupy.cuda.cublas
        gemm = cublas.sgemmStridedBatched if a.dtype.char == "f" else cublas.dgemmStridedBatched
        # cuBLAS is column-major, so it sees aᵀ and bᵀ, and has to write bᵀa.
        gemm(
            cupy.cuda.get_cublas_handle(),
            *(cublas.CUBLAS_OP_N, cublas.CUBLAS_OP_T, q, p, n),
            *(one.ctypes.data, b.data.ptr, q, n * q, a.data.ptr, p, n * p),
            *(zero.ctypes.data, product.data.ptr, q, p * q),
            math.prod(batch),
        )
        return product

    def add_to_diagonal(self, a: Array, value: float) -> None:
        cupy.fill_diagonal(a, a.diagonal() + value)

    def apply_in_place(self, function: str, x: Array) -> Array:
        return getattr(cupy, function)(x, out=x)

    def subtract_into(self, out: Array, a: Array, b: Array) -> None:
        cupy.subtract(a, b, out=out)

    def clamp_min(self, x: Array, floor: float) -> Array:
        return cupy.maximum(x, floor, out=x)

    def fuse_elementwise(self, function: Callable[..., Array]) -> Callable[..., Array]:
        return _compile_fused(function)

    def select_smallest(self, x: Array, k: int) -> Array:
        # `argsort` sorts whole rows, and `argpartition` waits for the device. `partition` does
        # neither, and the positions follow from the k-th value.
        count, width = x.shape
        kth = cupy.partition(x, k - 1, axis=1)[:, k - 1 : k]
        below, tied = x < kth, x == kth
        tie_count = k - cupy.sum(below, axis=1, keepdims=True)
        is_selected = below | (tied & (cupy.cumsum(tied, axis=1) <= tie_count))
        # Each chosen entry gets one of k slots. The others all go to slot k, which is dropped.
        slots = cupy.where(is_selected, cupy.cumsum(is_selected, axis=1) - 1, k)
        positions = cupy.zeros((count, k + 1), dtype=cupy.int64)
        positions[cupy.arange(count)[:, None], slots] = cupy.arange(width)
        return positions[:, :k]

    def compute_r_factor(self, a: Array) -> Array:
        return cupy.linalg.qr(a, mode="r")

    def cholesky(self, a: Array, *, check: bool = True) -> Array:
        # By default CuPy ignores cuSOLVER's status. Reading it waits for the device.
        with cupyx.errstate(linalg="raise" if check else "ignore"):
            return super().cholesky(a)

    def eigh(self, a: Array) -> tuple[Array, Array]:
        with cupyx.errstate(linalg="raise"):
            return super().eigh(a)

    def eigvalsh(self, a: Array) -> Array:
        with cupyx.errstate(linalg="raise"):
            return super().eigvalsh(a)

    def svd(self, a: Array) -> tuple[Array, Array, Array]:
        with cupyx.errstate(linalg="raise"):
            return super().svd(a)

    def solve_lower(self, lower: Array, b: Array, *, transposed: bool = False) -> Array:
        if lower.ndim > 2:
            return super().solve_lower(lower, b, transposed=transposed)
        import cupyx.scipy.linalg

        return cupyx.scipy.linalg.solve_triangular(lower, b, trans=int(transposed), lower=True)


@cache
def _check_installation(device: int) -> None:
    """Use each CUDA library once. CuPy loads them lazily, so a fit would fail half way through."""
    try:
        with cupy.cuda.Device(device):
            identity = cupy.eye(2)
            cupy.linalg.cholesky(cupy.exp(identity @ identity))  # NVRTC, cuBLAS and cuSOLVER.
            cupy.random.RandomState(0)  # cuRAND.
    except Exception as error:
        raise ImportError(
            f"CuPy finds CUDA device {device} and cannot compute on it ({error}). Its CUDA "
            "libraries are missing, or do not match the driver. Install karhunen with the "
            "'cuda12' or 'cuda13' extra, whichever version nvidia-smi shows, and keep only one "
            "CuPy package."
        ) from error


@cache
def _compile_fused(function: Callable[..., Array]) -> Callable[..., Array]:
    kernel: Callable[..., Array] = cupy.fuse(function)
    return kernel


class _Pointer:
    """An array as an argument of a Triton kernel, which reads `dtype` and `data_ptr()`."""

    def __init__(self, array: Array) -> None:
        self.array = array
        self.dtype = array.dtype

    def data_ptr(self) -> int:
        return int(self.array.data.ptr)


class _Uploader:
    """Copies blocks to a device on a stream of its own, through pinned host buffers."""

    def __init__(self) -> None:
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._in_flight = deque[tuple[Any, Any]]()
        """The last two buffers, each with the event at the end of its copy."""

    def start_upload(self, block: np.ndarray[Any, Any]) -> Callable[[], Array]:
        if len(self._in_flight) == 2:
            # A buffer may return to CuPy's pinned pool only once its copy has ended.
            self._in_flight[0][1].synchronize()
            self._in_flight.popleft()
        pinned = cupyx.empty_pinned(block.shape, block.dtype)
        pinned[...] = block
        target = cupy.empty(block.shape, dtype=block.dtype)
        compute = cupy.cuda.get_current_stream()
        self._stream.wait_event(compute.record())  # Queued work may still use the target's memory.
        target.set(pinned, stream=self._stream)
        copied = self._stream.record()
        self._in_flight.append((pinned, copied))

        def finish_upload() -> Array:
            compute.wait_event(copied)
            return target

        # Wait for the copy even if `finish_upload` is never called: its memory would be reused.
        weakref.finalize(finish_upload, compute.wait_event, copied)
        return finish_upload


@lru_cache(maxsize=16)
def _get_uploader(device: int, thread: int) -> _Uploader:
    """Return the cached uploader of this device and calling thread."""
    return _Uploader()


class CuPySampler(RandomSampler):
    def __init__(self, backend: Backend, seed: int) -> None:
        super().__init__(backend)
        self._state = cupy.random.RandomState(seed)  # `Generator` would cut the seed to 32 bits.

    def draw_normal(self, shape: tuple[int, ...]) -> Array:
        return self._state.standard_normal(shape)

    def draw_uniform(self, shape: tuple[int, ...]) -> Array:
        return self._state.random_sample(shape)
