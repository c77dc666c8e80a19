"""A library and a device: the operations that the Array API lacks, and bulk random sampling."""

import importlib
import math
import tracemalloc
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from karhunen._backend.pairwise import (
    FEATURES_PER_GROUP,
    PairwiseTerm,
    PowerOfDifference,
    make_group_function,
)
from karhunen._backend.profile import (
    GPU,
    DeviceProfile,
    get_host_memory,
    make_library_threaded_profile,
)

type Array = Any
type DType = Any
type Floats = np.ndarray[Any, np.dtype[np.float64]]


class RandomSampler(ABC):
    """A seeded stream on one backend."""

    def __init__(self, backend: "Backend") -> None:
        self.backend = backend

    @abstractmethod
    def draw_normal(self, shape: tuple[int, ...]) -> Array: ...

    @abstractmethod
    def draw_uniform(self, shape: tuple[int, ...]) -> Array:
        """Draw from the uniform distribution on [0, 1)."""

    def draw_signs(self, shape: tuple[int, ...]) -> Array:
        return 2 * self.backend.to_float64(self.draw_uniform(shape) < 0.5) - 1

    def draw_chi_square(self, degrees: Array, shape: tuple[int, ...]) -> Array:
        """Draw χ² variates. `degrees` is an array of values ≥ 1 that broadcasts to `shape`.

        Marsaglia and Tsang's rejection sampler needs normals and uniforms alone, and its bound
        holds for any number of degrees above 2/3.
        """
        xp = self.backend.xp
        scale = xp.broadcast_to(degrees / 2 - 1 / 3, shape)
        normal = self.draw_normal(shape)
        root = 1 + normal / (3 * xp.sqrt(degrees / 2 - 1 / 3))
        cube = root * root * root
        bound = normal * normal / 2 + scale * (1 - cube + xp.log(cube))  # NaN where cube < 0.
        rejected = ~(xp.log(self.draw_uniform(shape)) < bound)
        draws = 2 * scale * cube
        if (rejected_degrees := xp.broadcast_to(degrees, shape)[rejected]).shape[0]:
            draws[rejected] = self.draw_chi_square(rejected_degrees, tuple(rejected_degrees.shape))
        return draws


class HostSampler(RandomSampler):
    """NumPy's generator, which is the fastest for every backend that shares the host's memory."""

    def __init__(self, backend: "Backend", seed: int) -> None:
        super().__init__(backend)
        self._rng = np.random.Generator(np.random.SFC64(seed))

    def draw_normal(self, shape: tuple[int, ...]) -> Array:
        return self.backend.asarray(self._rng.standard_normal(shape))

    def draw_uniform(self, shape: tuple[int, ...]) -> Array:
        return self.backend.asarray(self._rng.random(shape))

    def draw_signs(self, shape: tuple[int, ...]) -> Array:
        bits = self._rng.integers(2, size=shape, dtype=bool)  # Each takes one bit of the stream.
        return self.backend.to_float64(self.backend.asarray(2 * bits.view(np.int8) - 1))

    def draw_chi_square(self, degrees: Array, shape: tuple[int, ...]) -> Array:
        return self.backend.asarray(self._rng.chisquare(self.backend.to_host(degrees), shape))


@dataclass(frozen=True)
class Backend:
    """An array library and one of its devices.

    The methods here use only the Array API standard. Subclasses override them with faster calls.
    """

    namespace: str
    device: Any

    def __str__(self) -> str:
        return f"{self.namespace}:{self.device}"

    @property
    def xp(self) -> Any:
        return importlib.import_module(self.namespace)

    # The machine

    @property
    def is_gpu(self) -> bool:
        return False

    @property
    def profile(self) -> DeviceProfile:
        return GPU if self.is_gpu else make_library_threaded_profile(1)

    def get_free_bytes(self) -> int:
        """The memory that is not in use now."""
        return get_host_memory().free

    def get_total_bytes(self) -> int:
        """The bytes of memory that a result could take at most."""
        return get_host_memory().total

    def enable_library_threads(self, count: int | None = None) -> AbstractContextManager[object]:
        """Inside `enter_scope`, give the library `count` threads, or its original count."""
        return nullcontext()

    def enter_device(self) -> AbstractContextManager[object]:
        """Make this the current device. Any arithmetic on its arrays needs at least that."""
        return nullcontext()

    def enter_scope(self) -> AbstractContextManager[object]:
        """The device and the settings that a call runs under.

        Floating-point warnings are off, because overflow is detected in the results.
        """
        return np.errstate(all="ignore")

    def get_version(self) -> str:
        """Return the library's version, and the name of any GPU."""
        return str(importlib.import_module(self.namespace).__version__)

    def synchronize(self) -> None:
        """Wait for the work that the device has been given."""

    def measure_peak_bytes(self, call: Callable[[], object]) -> int:
        """Run `call`, and return its peak allocation on this backend."""
        was_tracing = tracemalloc.is_tracing()
        tracemalloc.start()
        tracemalloc.reset_peak()
        before = tracemalloc.get_traced_memory()[0]
        try:
            call()
            return tracemalloc.get_traced_memory()[1] - before
        finally:
            if not was_tracing:
                tracemalloc.stop()

    # Triton

    @property
    def triton_capability(self) -> int:
        """The CUDA compute capability, such as 90, or 0 if a Triton kernel cannot be used now."""
        return 0

    def launch_triton(
        self,
        kernel: Any,
        grid: tuple[int, int, int],
        arrays: tuple[Array, ...],
        scalars: tuple[float, ...],
        options: dict[str, int],
    ) -> None:
        """Run a kernel on this device's current stream. It reads the arrays in C order."""
        raise NotImplementedError

    # Gradients

    def requires_gradient(self, x: Array) -> bool:
        """Whether the library is recording what is computed from x."""
        return False

    def attach_gradient(
        self, X: Array, result: Array, function: Callable[[Array], Array], available_bytes: float
    ) -> Array:
        """`result`, made differentiable in X. It is `function(X)`, which acts on each row alone.

        The backward pass calls `function` again, on blocks of rows that fit in `available_bytes`.
        """
        raise NotImplementedError

    # Making and moving arrays

    def asarray(self, x: Any, dtype: DType = None) -> Array:
        """Put a host array, or one of this library, on this device."""
        return self.xp.asarray(x, dtype=dtype, device=self.device)

    def start_upload(self, block: np.ndarray[Any, Any]) -> Callable[[], Array]:
        """Begin to copy a host block to the device. The function returned gives the copy.

        On a GPU the copy overlaps the computation that is queued in the meantime.
        """
        return partial(self.asarray, block)

    def make_contiguous(self, x: Array) -> Array:
        """x in the memory order that this library needs for fast reductions and for DLPack."""
        return x

    def to_host(self, x: Array) -> np.ndarray[Any, Any]:
        return np.from_dlpack(x, device="cpu")

    def cast(self, x: Array, dtype: DType) -> Array:
        return x if x.dtype == dtype else self.xp.astype(x, dtype)

    def to_float64(self, x: Array) -> Array:
        return self.cast(x, self.xp.float64)

    def full(self, shape: tuple[int, ...], value: float, dtype: DType = None) -> Array:
        """A constant array, in float64 unless told otherwise."""
        dtype = self.xp.float64 if dtype is None else dtype
        return self.xp.full(shape, value, dtype=dtype, device=self.device)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        return self.xp.empty(shape, dtype=dtype, device=self.device)

    def eye(self, size: int) -> Array:
        return self.xp.eye(size, dtype=self.xp.float64, device=self.device)

    def arange(self, span: slice) -> Array:
        return self.xp.arange(span.start, span.stop, device=self.device)

    def make_sampler(self, seed: int) -> RandomSampler:
        return HostSampler(self, seed)

    def get_working_dtype(self, dtype: DType) -> DType:
        """Half floats become float32; integers and booleans become float64."""
        narrow = self.xp.isdtype(dtype, "real floating") and self.xp.finfo(dtype).bits <= 32
        return self.xp.float32 if narrow else self.xp.float64

    def resolve_float_dtype(self, dtype: DTypeLike) -> DType:
        """This library's float32 or float64, from a user's `dtype` in any library's terms."""
        name = str(getattr(dtype, "__name__", dtype)).rpartition(".")[2]
        if name not in ("float32", "float64", "float"):
            raise ValueError(f"dtype={dtype!r} must be float32 or float64.")
        return self.xp.float32 if name == "float32" else self.xp.float64

    def get_eps(self, dtype: DType) -> float:
        return 2.0**-52 if dtype == self.xp.float64 else 2.0**-23

    def get_itemsize(self, dtype: DType) -> int:
        return 8 if dtype == self.xp.float64 else 4

    # Arithmetic

    def apply_in_place(self, function: str, x: Array) -> Array:
        """Apply the elementwise `function` of the standard, reusing x's memory where possible."""
        return getattr(self.xp, function)(x)

    def subtract_into(self, out: Array, a: Array, b: Array) -> None:
        """out[...] = a − b, with no array in between where the library allows it."""
        out[...] = a - b

    def clamp_min(self, x: Array, floor: float) -> Array:
        """max(x, floor), reusing x's memory where possible."""
        return self.xp.maximum(x, floor)

    def put(self, x: Array, indices: Array, values: Array) -> None:
        """x[..., indices] = values, which the standard does not allow."""
        for source, target in enumerate(self.to_host(indices).tolist()):
            x[..., target] = values[..., source]

    def sum_of_products(self, a: Array, b: Array) -> Array:
        """Σᵢ aᵢ·bᵢ along the first axis."""
        return self.xp.sum(a * b, axis=0)

    def sum_in_float64(self, x: Array, axis: int) -> Array:
        """The sum along `axis`, accumulated in float64 without a float64 copy of x on a GPU."""
        return self.xp.sum(x, axis=axis, dtype=self.xp.float64)

    def multiply_transposed(self, a: Array, b: Array) -> Array:
        """aᵀb, for a (..., n, p) and b (..., n, q)."""
        return a.mT @ b

    def add_to_diagonal(self, a: Array, value: Array | float) -> None:
        """A += diag(value), in place, for a contiguous square matrix."""
        flat = self.xp.reshape(a, (-1,), copy=False)
        flat[:: a.shape[0] + 1] += value

    def compute_max_abs(self, x: Array) -> Array:
        """max |x| of each matrix, (..., 1, 1). It is NaN if any entry is."""
        high = self.xp.max(x, axis=(-2, -1), keepdims=True)
        return self.xp.maximum(high, -self.xp.min(x, axis=(-2, -1), keepdims=True))

    def compute_squared_norms(self, x: Array) -> Array:
        """Σ x² along the last axis. In Torch and CuPy, `vecdot` makes many tiny products."""
        return self.xp.sum(x * x, axis=-1)

    def write_squared_norms(self, out: Array, x: Array) -> None:
        """out[...] = `compute_squared_norms(x)`."""
        out[...] = self.compute_squared_norms(x)

    def compute_distances(self, a: Array, b: Array, power: float) -> Array:
        """Σ |aᵢ − bⱼ|^power over the features, (n, m), or for an infinite power the largest."""
        return self.sum_over_features(PowerOfDifference(power), a, b)

    def sum_over_features(self, term: PairwiseTerm, a: Array, b: Array) -> Array:
        """Σₖ term(aᵢₖ, bⱼₖ) for the rows of a (n, d) and b (m, d), as (n, m)."""
        accumulate_features = self.fuse_elementwise(make_group_function(self.xp, term))
        a_columns, b_columns = self.make_contiguous(a.mT), self.make_contiguous(b.mT)
        total = None
        for first in range(0, a.shape[1], FEATURES_PER_GROUP):
            arguments = []
            for k in range(first, min(first + FEATURES_PER_GROUP, a.shape[1])):
                arguments += [a_columns[k, :, None], b_columns[k, None, :]]
            if total is not None:
                arguments.append(total)
            total = accumulate_features(*arguments)
        return total

    def fuse_elementwise(self, function: Callable[..., Array]) -> Callable[..., Array]:
        """An elementwise function of arrays as one kernel, where the library can compile it."""
        return function

    def select_smallest(self, x: Array, k: int) -> Array:
        """Return the indices of the k smallest entries in each row of a matrix, in any order."""
        return self.xp.argsort(x, axis=-1)[..., :k]

    def scatter_add(self, indices: Array, values: Array, size: int) -> Array:
        """The sum of the values at each index from 0 to size − 1, in float64."""
        xp = self.xp
        order = xp.argsort(indices)
        sums = xp.cumulative_sum(self.to_float64(xp.take(values, order)), include_initial=True)
        ends = xp.searchsorted(xp.take(indices, order), self.arange(slice(0, size + 1)))
        return xp.diff(xp.take(sums, ends))

    def sum_by_label(self, rows: Array, labels: Array, count: int) -> Array:
        """The sum of the rows (n, d) with each label from 0 to count − 1, as (count, d)."""
        members = self.arange(slice(0, count))[:, None] == labels
        return self.xp.astype(members, rows.dtype) @ rows

    def gather(self, x: Array, indices: Array, axis: int) -> Array:
        """`take`, for indices of any shape that are known to be in range."""
        taken = self.xp.take(x, self.xp.reshape(indices, (-1,)), axis=axis)
        return self.xp.reshape(taken, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))

    def gather_along_rows(self, x: Array, indices: Array) -> Array:
        """`take_along_axis` on the last axis, for indices that are known not to be negative."""
        return self.xp.take_along_axis(x, indices, axis=-1)

    @property
    def fft(self) -> Any:
        return self.xp.fft

    def enable_fft_threads(self) -> AbstractContextManager[object]:
        """Let the functions of `fft` use all the cores, where they do not by themselves."""
        return nullcontext()

    def cholesky(self, a: Array, *, check: bool = True) -> Array:
        """Lower triangular L with LLᵀ = A, (..., n, n). NaN if A is not positive definite.

        For a matrix that is known to be definite, `check=False` avoids a device synchronization.
        """
        try:
            return self.xp.linalg.cholesky(a)
        except np.linalg.LinAlgError:
            return self.full(a.shape, np.nan, a.dtype)

    def is_definite(self, a: Array) -> bool:
        """Whether a symmetric matrix is positive definite, by a Cholesky factorisation."""
        return math.isfinite(float(self.cholesky(a)[-1, -1]))

    def solve_lower(self, lower: Array, b: Array, *, transposed: bool = False) -> Array:
        """L⁻¹B or L⁻ᵀB, for B (..., n, columns) with the batch axes of L."""
        return self.xp.linalg.solve(lower.mT if transposed else lower, b)

    def compute_r_factor(self, a: Array) -> Array:
        """The R of a QR decomposition."""
        return self.xp.linalg.qr(a)[1]

    def shuffle_within_rows(self, rows: Array, generators: list[np.random.Generator]) -> Array:
        """For each host generator, a copy of `rows` (d, n) with every row permuted."""
        positions = np.broadcast_to(np.arange(rows.shape[1]), rows.shape)
        orders = self.asarray(np.stack([rng.permuted(positions, axis=1) for rng in generators]))
        return self.xp.take_along_axis(self.xp.broadcast_to(rows, orders.shape), orders, axis=-1)

    def inverse_cholesky(self, a: Array, *, check: bool = True) -> Array:
        """Upper triangular W with WᵀAW = I."""
        identity = self.xp.broadcast_to(self.eye(a.shape[-1]), a.shape)
        return self.solve_lower(self.cholesky(a, check=check), identity, transposed=True)

    def eigh(self, a: Array) -> tuple[Array, Array]:
        """All eigenpairs of a symmetric matrix, algebraically largest first."""
        xp = self.xp
        count = math.prod(a.shape[:-2])
        # cuSOLVER is reported to fail on stacks of 2¹⁴ matrices, or of 2³¹ entries.
        if self.is_gpu and count > 1 and (count > 2**13 or math.prod(a.shape) > 2**30):
            flat = xp.reshape(a, (count, *a.shape[-2:]))
            halves = self.eigh(flat[: count // 2, ...]), self.eigh(flat[count // 2 :, ...])
            values, vectors = (xp.concat(parts) for parts in zip(*halves, strict=True))
            return xp.reshape(values, a.shape[:-1]), xp.reshape(vectors, a.shape)
        values, vectors = xp.linalg.eigh(a)
        return xp.flip(values, axis=-1), xp.flip(vectors, axis=-1)

    def leading_eigh(self, a: Array, k: int) -> tuple[Array, Array]:
        """As `eigh` for one matrix, but it may stop after the k largest pairs."""
        return self.eigh(a)

    def eigvalsh(self, a: Array) -> Array:
        """All eigenvalues of a symmetric matrix, in ascending order."""
        return self.xp.linalg.eigvalsh(a)

    def svd(self, a: Array) -> tuple[Array, Array, Array]:
        u, s, vh = self.xp.linalg.svd(a, full_matrices=False)
        return u, s, vh
