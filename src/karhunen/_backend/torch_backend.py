"""Torch, on the CPU or CUDA, with gradients of row-wise functions in bounded memory.

The forward pass records nothing. The backward pass computes the function again on a few rows at a
time, now under autograd. This is gradient checkpointing (Chen, Xu, Zhang and Guestrin, 2016).
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from karhunen._backend.base import Array, Backend, DType, RandomSampler
from karhunen._backend.override import SharedOverride, safe_contextmanager, set_context_variable
from karhunen._backend.profile import GPU, DeviceProfile, make_library_threaded_profile
from karhunen._backend.tracing import disable_torch_tracing

IS_RECORDING = ContextVar("karhunen.recording", default=False)
"""Whether a backward pass is running. At any other time, tensors are kept out of the graph."""

_INITIAL_BLOCK_ROWS = 64  # The first block measures the graph's bytes per row.
_BYTES_PER_SAVED_BYTE = 3  # The saved tensors, their gradients, and those not saved.

_MAX_PINNED_BYTES = 2**24  # Torch never frees pinned memory, so large arrays do not use it.
_ENGINES = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)
_ENGINE_PARENTS = (torch.backends.cudnn, torch.backends.mkldnn)

_ReducedPrecision = tuple[str | None, list[str]] | None
"""Torch's older switch and each engine's own setting, or None if products are IEEE."""


def _read_precision() -> _ReducedPrecision:
    effective_settings = [engine.fp32_precision for engine in _ENGINES]
    if {"none", "ieee"}.issuperset(effective_settings):
        return None
    # An engine that is set to "none" shows its parent's setting, and must go on following it.
    pairs = zip(effective_settings, _ENGINE_PARENTS, strict=True)
    settings = ["none" if own == parent.fp32_precision else own for own, parent in pairs]
    return _get_legacy_precision(), settings


def _write_precision(precision: _ReducedPrecision) -> None:
    # The older switch has to agree with the engines, or Torch's getters raise.
    legacy_precision, settings = precision or (
        _get_legacy_precision() and "highest",
        ["ieee", "ieee"],
    )
    if legacy_precision is not None:
        torch.set_float32_matmul_precision(legacy_precision)
    for engine, setting in zip(_ENGINES, settings, strict=True):
        engine.fp32_precision = setting


def _get_legacy_precision() -> str | None:
    try:
        return str(torch.get_float32_matmul_precision())
    except RuntimeError:  # The program has set the engines, and they disagree with it.
        return None


# TF32 and bfloat16 products keep three digits or fewer, so every call asks for IEEE ones.
_PRECISION: SharedOverride[_ReducedPrecision, None] = SharedOverride(
    _read_precision, _write_precision, choose=lambda original, requests: None
)


@dataclass(frozen=True)
class TorchBackend(Backend):
    @classmethod
    def from_device(cls, device: Any) -> Self:
        device = torch.device(device)
        if device.type == "cuda":
            if (device.index or 0) >= (count := torch.cuda.device_count()):
                raise ValueError(
                    f"Torch was asked for CUDA device {device.index or 0} and finds {count}. "
                    "Check the driver and that Torch is a CUDA build, or use the 'torch' backend."
                )
            if device.index is None:
                device = torch.device("cuda", torch.cuda.current_device())
        elif device.type != "cpu":
            raise ValueError(
                f"Torch's {device.type!r} device is not supported. Use 'cpu' or 'cuda'."
            )
        return cls("array_api_compat.torch", device)

    def __str__(self) -> str:
        return f"torch:{self.device}" if self.is_gpu else "torch"

    @property
    def is_gpu(self) -> bool:
        return bool(self.device.type == "cuda")

    @property
    def profile(self) -> DeviceProfile:
        return GPU if self.is_gpu else make_library_threaded_profile(torch.get_num_threads())

    def get_free_bytes(self) -> int:
        if not self.is_gpu:
            return super().get_free_bytes()
        allocated = torch.cuda.memory_allocated(self.device)
        pooled = torch.cuda.memory_reserved(self.device) - allocated
        unused = torch.cuda.mem_get_info(self.device)[0] + pooled
        return int(max(0, min(unused, self.get_total_bytes() - allocated)))

    def get_total_bytes(self) -> int:
        if not self.is_gpu:
            return super().get_total_bytes()
        fraction = torch.cuda.get_per_process_memory_fraction(self.device)
        return int(fraction * torch.cuda.get_device_properties(self.device).total_memory)

    def get_version(self) -> str:
        suffix = f" on {torch.cuda.get_device_name(self.device)}" if self.is_gpu else ""
        return f"{torch.__version__}{suffix}"

    def synchronize(self) -> None:
        if self.is_gpu:
            torch.cuda.synchronize(self.device)

    def measure_peak_bytes(self, call: Callable[[], object]) -> int:
        if self.is_gpu:
            torch.cuda.reset_peak_memory_stats(self.device)
            before = torch.cuda.memory_allocated(self.device)
            call()
            return int(torch.cuda.max_memory_allocated(self.device) - before)
        with _AllocationTracker() as allocations:
            call()
        return int(allocations.peak_bytes)

    def make_sampler(self, seed: int) -> RandomSampler:
        return TorchSampler(self, seed) if self.is_gpu else super().make_sampler(seed)

    def enter_device(self) -> AbstractContextManager[object]:
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()

    @safe_contextmanager
    def enter_scope(self) -> Iterator[None]:
        no_autocast = torch.autocast(self.device.type, enabled=False)
        with (
            torch.inference_mode(False),  # A model made in that mode could give no gradient later.
            torch.set_grad_enabled(IS_RECORDING.get()),
            no_autocast,
            _PRECISION.apply_request(None),
        ):
            yield

    @property
    def triton_capability(self) -> int:
        if not self.is_gpu or IS_RECORDING.get() or torch.version.hip:
            return 0
        properties = torch.cuda.get_device_properties(self.device)
        return int(10 * properties.major + properties.minor)

    def launch_triton(
        self,
        kernel: Any,
        grid: tuple[int, int, int],
        arrays: tuple[Array, ...],
        scalars: tuple[float, ...],
        options: dict[str, int],
    ) -> None:
        with self.enter_device():  # Triton uses Torch's current device and its current stream.
            kernel[grid](*(x.contiguous() for x in arrays), *scalars, **options)

    def requires_gradient(self, x: Array) -> bool:
        is_dual = torch.autograd.forward_ad.unpack_dual(x).tangent is not None
        if is_dual or torch._C._functorch.is_functorch_wrapped_tensor(x):
            raise TypeError(
                "X comes from forward-mode differentiation or from torch.func, which karhunen "
                "does not support. Use backward() or torch.autograd.grad."
            )
        return bool(x.requires_grad and torch.is_grad_enabled())

    def attach_gradient(
        self, X: Array, result: Array, function: Callable[[Array], Array], available_bytes: float
    ) -> Array:
        return RowWiseCheckpoint.apply(X, lambda: result, function, available_bytes)

    def asarray(self, x: Any, dtype: DType = None) -> Array:
        if isinstance(x, torch.Tensor):
            if x.layout != torch.strided:
                raise ValueError("Sparse tensors are not supported. Pass a SciPy sparse matrix.")
            return (x if IS_RECORDING.get() else x.detach()).to(self.device, dtype)
        host = np.asarray(x, order="C")
        if min(host.strides, default=0) < 0:  # C order allows it on an axis of length 1.
            host = host.copy()
        # Copying keeps Torch from sharing read-only memory; it cannot read reversed views at all.
        if self.is_gpu and host.nbytes <= _MAX_PINNED_BYTES:  # A pageable copy blocks the host.
            return _copy_to_pinned(host).to(self.device, non_blocking=True).to(dtype=dtype)
        return torch.tensor(host, device=self.device).to(dtype=dtype)

    def start_upload(self, block: np.ndarray[Any, Any]) -> Callable[[], Array]:
        if not self.is_gpu:
            return super().start_upload(block)
        pinned = _copy_to_pinned(block)
        compute, stream = torch.cuda.current_stream(self.device), _get_copy_stream(self.device)
        compute_reached = compute.record_event()
        with torch.cuda.stream(stream):
            target = pinned.to(self.device, non_blocking=True)
        copied = stream.record_event()

        def finish_upload() -> Array:
            compute_reached.synchronize()  # Else the host would pin the whole stream ahead.
            compute.wait_event(copied)
            target.record_stream(compute)
            return target

        return finish_upload

    def to_host(self, x: Array) -> np.ndarray[Any, Any]:
        if x.dtype == torch.bfloat16:
            x = x.float()
        return np.asarray(x.detach().cpu().numpy())

    def eye(self, size: int) -> Array:
        return torch.eye(size, dtype=torch.float64, device=self.device)

    def apply_in_place(self, function: str, x: Array) -> Array:
        return getattr(x, f"{function}_")()

    def subtract_into(self, out: Array, a: Array, b: Array) -> None:
        if a.requires_grad or b.requires_grad:  # Autograd does not follow `out=`.
            out[...] = a - b
        else:
            torch.sub(a, b, out=out)

    def clamp_min(self, x: Array, floor: float) -> Array:
        return x.clamp_(min=floor)

    def put(self, x: Array, indices: Array, values: Array) -> None:
        x[..., indices] = values

    def sum_in_float64(self, x: Array, axis: int) -> Array:
        # Uncompiled, it copies x to float64 first.
        return self.fuse_elementwise(_sum_in_float64)(x, axis)

    def add_to_diagonal(self, a: Array, value: float) -> None:
        a.diagonal().add_(value)

    def compute_max_abs(self, x: Array) -> Array:
        if not self.is_gpu:
            return super().compute_max_abs(x)
        return torch.linalg.vector_norm(x, np.inf, dim=(-2, -1), keepdim=True)  # One read of x.

    def compute_squared_norms(self, x: Array) -> Array:
        if not self.is_gpu or IS_RECORDING.get():
            return super().compute_squared_norms(x)
        return torch.linalg.vector_norm(x, dim=-1).square_()  # It does not store x².

    def write_squared_norms(self, out: Array, x: Array) -> None:
        if not self.is_gpu or IS_RECORDING.get():
            super().write_squared_norms(out, x)
        else:
            torch.square(torch.linalg.vector_norm(x, dim=-1), out=out)

    def compute_distances(self, a: Array, b: Array, power: float) -> Array:
        if self.is_gpu:
            return super().compute_distances(a, b, power)
        roots = torch.cdist(a, b, p=power, compute_mode="donot_use_mm_for_euclid_dist")
        return roots if power in (1, np.inf) else roots.pow_(power)

    def fuse_elementwise(self, function: Callable[..., Array]) -> Callable[..., Array]:
        return _compile_function(function) if self.is_gpu and not IS_RECORDING.get() else function

    def compute_r_factor(self, a: Array) -> Array:
        return torch.linalg.qr(a, mode="r").R

    def select_smallest(self, x: Array, k: int) -> Array:
        return torch.topk(x, k, largest=False, sorted=False).indices

    def scatter_add(self, indices: Array, values: Array, size: int) -> Array:
        return self.full((size,), 0.0).index_add_(0, indices, values.double())

    def sum_by_label(self, rows: Array, labels: Array, count: int) -> Array:
        sums = self.full((count, rows.shape[1]), 0.0, rows.dtype)
        if self.is_gpu:  # This sorts the labels. The atomics of `index_add_` are nondeterministic.
            return sums.index_put_((labels,), rows, accumulate=True)
        return sums.index_add_(0, labels, rows)

    def gather(self, x: Array, indices: Array, axis: int) -> Array:
        taken = x.index_select(axis, indices.reshape(-1))
        return taken.reshape(*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])

    def gather_along_rows(self, x: Array, indices: Array) -> Array:
        return x.gather(-1, indices)

    def cholesky(self, a: Array, *, check: bool = True) -> Array:
        lower, info = torch.linalg.cholesky_ex(a)
        # `cholesky_ex` returns finite, invalid values when `info != 0`.
        return lower.masked_fill_(info[..., None, None] != 0, np.nan) if check else lower

    def solve_lower(self, lower: Array, b: Array, *, transposed: bool = False) -> Array:
        return torch.linalg.solve_triangular(lower.mT if transposed else lower, b, upper=transposed)


class RowWiseCheckpoint(torch.autograd.Function):
    """Joins a result that is already known to the graph of X."""

    @staticmethod
    def forward(
        X: Array,
        get_result: Callable[[], Array],
        function: Callable[[Array], Array],
        available_bytes: float,
    ) -> Array:
        result = get_result()
        return result if result._base is None else result.clone()  # A view could not be edited.

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: Array) -> None:
        X, _, context.function, context.available_bytes = inputs
        context.save_for_backward(X)

    @staticmethod
    @disable_torch_tracing
    def backward(context: Any, *gradients: Array) -> tuple[Array, None, None, None]:
        (X,) = context.saved_tensors
        parts, start, size = [], 0, _INITIAL_BLOCK_ROWS
        while start < len(X):
            span = slice(start, start + size)
            part, saved_bytes = _compute_block_gradient(context.function, X, gradients[0], span)
            parts.append(part)
            start += size
            block_bytes = _BYTES_PER_SAVED_BYTE * saved_bytes
            size = max(1, int(size * context.available_bytes / block_bytes))
        return torch.cat(parts), None, None, None


def _compute_block_gradient(
    function: Callable[[Array], Array], X: Array, gradient: Array, span: slice
) -> tuple[Array, int]:
    """The gradient in these rows of X, and the bytes that their graph took."""
    is_differentiated_again = torch.is_grad_enabled()
    saved_bytes = X[span].nbytes

    def pack_tensor(tensor: Array) -> Array:
        nonlocal saved_bytes
        if not tensor.requires_grad:
            return tensor
        saved_bytes += tensor.nbytes
        return tensor.detach().clone()  # The kernels overwrite their arrays afterwards.

    hooks = torch.autograd.graph.saved_tensors_hooks(pack_tensor, lambda x: x)
    with set_context_variable(IS_RECORDING, True), torch.enable_grad(), hooks:
        rows = X[span]
        result = function(rows)
    if result.numel() == 0:
        return torch.zeros_like(rows), saved_bytes
    if not result.requires_grad:
        raise RuntimeError(
            "The result has no gradient in X, because it is computed outside Torch. "
            "Write a kernel function in Torch operations, or pass X.detach()."
        )
    (part,) = torch.autograd.grad(
        result, rows, gradient[span], create_graph=is_differentiated_again
    )
    return part, saved_bytes


def _copy_to_pinned(x: np.ndarray[Any, Any]) -> Array:
    """A pinned copy. Torch's allocator does not reuse its memory until its upload has ended."""
    dtype = torch.from_numpy(np.empty(0, x.dtype)).dtype
    pinned = torch.empty(x.shape, dtype=dtype, device="cpu", pin_memory=True)
    pinned.numpy()[...] = x
    return pinned


def _sum_in_float64(x: Array, axis: int) -> Array:
    return x.sum(axis, dtype=torch.float64)


@cache
def _get_copy_stream(device: Any) -> Any:
    return torch.cuda.Stream(device)


@cache
def _compile_function(function: Callable[..., Array]) -> Callable[..., Array]:
    compiled = torch.compile(function, dynamic=True)

    def call_compiled(*arrays: Array) -> Array:
        # Each dtype, term and size of group is one compilation, and Torch stops at its limit.
        # Without a compiler, it logs the cause and runs the function as it is.
        with torch._dynamo.config.patch(recompile_limit=256, suppress_errors=True):
            return compiled(*arrays)

    return call_compiled


class _AllocationTracker(TorchDispatchMode):
    """Counts the bytes of live tensors. Torch keeps no such figure for the host."""

    live_bytes = peak_bytes = 0

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        for storage in _collect_storages(result) - _collect_storages((args, kwargs)):
            self._add_bytes(storage.nbytes())
            weakref.finalize(storage, self._add_bytes, -storage.nbytes())
        return result

    def _add_bytes(self, nbytes: int) -> None:
        self.live_bytes += nbytes
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)


def _collect_storages(values: Any) -> set[Any]:
    return {x.untyped_storage() for x in tree_leaves(values) if isinstance(x, torch.Tensor)}


class TorchSampler(RandomSampler):
    def __init__(self, backend: Backend, seed: int) -> None:
        super().__init__(backend)
        stream = torch.Generator(backend.device).manual_seed(seed)
        self._options = {"generator": stream, "dtype": torch.float64, "device": backend.device}

    def draw_normal(self, shape: tuple[int, ...]) -> Array:
        return torch.randn(shape, **self._options)

    def draw_uniform(self, shape: tuple[int, ...]) -> Array:
        return torch.rand(shape, **self._options)
