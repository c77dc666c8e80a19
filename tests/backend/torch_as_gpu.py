"""Torch on the CPU, made to take a GPU's code path and counted as a GPU would be.

The amounts have the names and meanings of those in emulated_cupy/cupy/counters.py. One more,
`blocking_uploads`, counts copies from pageable memory, each of which Torch waits for.
"""

import math
import weakref
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from karhunen._backend import exp_product
from karhunen._backend.torch_backend import TorchBackend

FREE_BYTES = 78 * 2**30
TOTAL_BYTES = 80 * 2**30

_SYNCS = {"_local_scalar_dense", "_linalg_eigh", "_linalg_svd", "_linalg_check_errors"}
_SYNCS |= {"equal", "masked_select", "nonzero"}
_INDEXING = {"index", "index_put", "index_put_"}
_GATHERS = {"gather", "index", "index_select"}

watchers = []
_state = SimpleNamespace(is_fusing=False, is_copying=False, in_flight=0, overlapped=0)
_pinned = weakref.WeakSet()


def record(operation, **amounts):
    for watcher in watchers:
        watcher(operation, amounts)


def _record_launch(operation, operands, syncs=0):
    _state.overlapped += _state.in_flight
    _state.in_flight = 0
    tensors = (x for x in tree_leaves(operands) if isinstance(x, torch.Tensor))
    record(operation, launches=1, syncs=syncs, traffic=sum(map(_count_stored_bytes, tensors)))


def _count_stored_bytes(tensor):
    lengths = (n for n, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(lengths) * tensor.itemsize


class _Kernels(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        output = function(*args, **(kwargs or {}))
        name = function.overloadpacket.__name__
        is_view = function.is_view or name in ("_unsafe_view", "squeeze_")
        if is_view or "empty" in name or _state.is_fusing:
            return output
        indices = args[1] if name in _INDEXING else ()
        has_mask = any(index is not None and index.dtype == torch.bool for index in indices)
        read = (output, args[1:]) if name in _GATHERS else args
        _record_launch(name, (read, output), syncs=int(name in _SYNCS or has_mask))
        return output


class _Transfers(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = function.__name__
        if name == "to" and args[0].untyped_storage() in _pinned and "non_blocking" in kwargs:
            is_async = _state.is_copying and kwargs.get("non_blocking", False)
            record(name, uploaded=args[0].nbytes, uploaded_async=is_async * args[0].nbytes)
            _state.in_flight += is_async * args[0].nbytes
            return function(*args, **kwargs, copy=True)
        if name in ("tensor", "as_tensor", "asarray") and isinstance(args[0], np.ndarray):
            record(name, uploaded=args[0].nbytes, blocking_uploads=1)
        elif name in ("cpu", "tolist", "__array__"):
            record(name, syncs=1, downloaded=args[0].nbytes)
        return function(*args, **kwargs)


class _Event:
    def synchronize(self):
        record("synchronize", copy_waits=1)


class _Stream:
    def __init__(self, device=None):
        pass

    def record_event(self):
        return _Event()

    def wait_event(self, event):
        record("wait_event", uploaded_overlapped=_state.overlapped)
        _state.overlapped = 0


@contextmanager
def _enter_copy_stream(stream):
    _state.is_copying = True
    try:
        yield
    finally:
        _state.is_copying = False


def _simulate_compile(function, **options):
    """In place of `torch.compile`: one launch, whose traffic is the arguments and the result."""

    def run_fused(*args):
        _state.is_fusing = True
        try:
            output = function(*args)
        finally:
            _state.is_fusing = False
        _record_launch("compile", (args, output))
        return output

    return run_fused


def _allocate_tensor(*args, pin_memory=False, empty=torch.empty, **kwargs):
    """Replaces `torch.empty`, which cannot pin memory without a driver."""
    tensor = empty(*args, **kwargs)
    if pin_memory:
        _pinned.add(tensor.untyped_storage())
    return tensor


def _describe_device(capability):
    return SimpleNamespace(major=capability // 10, minor=capability % 10, total_memory=TOTAL_BYTES)


def _simulate_triton_launch(backend, kernel, grid, arrays, scalars, options):
    """Compute the fused product by Torch, counted as one launch that touches each array once."""
    a, b, v, offset, result = arrays = [x.contiguous() for x in arrays]
    has_offset = scalars[3] > 0
    _state.is_fusing = True
    try:
        result.zero_()
        for first in range(0, len(b), 4096):
            result[0] += (a @ b[first : first + 4096].T).exp_() @ v[first : first + 4096]
        if has_offset:
            result[0] -= offset
    finally:
        _state.is_fusing = False
    _record_launch("triton", arrays)


def simulate_fused_kernel(monkeypatch):
    """As `simulate_gpu`, on a card where the Triton kernel has passed its check at first use."""
    simulate_gpu(monkeypatch, capability=90)
    monkeypatch.setattr(exp_product, "_calibrate_kernel", lambda backend, width: True)
    monkeypatch.setattr(TorchBackend, "launch_triton", _simulate_triton_launch)


def simulate_gpu(monkeypatch, capability=75):
    """Until the patches are undone, the "torch" backend behaves as a card of 80 GiB.

    The default compute capability is too low for the Triton kernel.
    """
    monkeypatch.setattr(TorchBackend, "is_gpu", True)
    monkeypatch.setattr(torch, "compile", _simulate_compile)
    monkeypatch.setattr(torch, "empty", _allocate_tensor)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)
    for name, replacement in {
        "mem_get_info": lambda _: (FREE_BYTES, TOTAL_BYTES),
        "memory_allocated": lambda _: 0,
        "memory_reserved": lambda _: 0,
        "get_per_process_memory_fraction": lambda _: 1.0,
        "get_device_properties": lambda _: _describe_device(capability),
        "synchronize": lambda _: record("synchronize", syncs=1),
        "Stream": _Stream,
        "current_stream": _Stream,
        "stream": _enter_copy_stream,
    }.items():
        monkeypatch.setattr(torch.cuda, name, replacement)


@contextmanager
def observe_operations(watcher):
    """Call `watcher(operation, amounts)` for each operation.

    As on a GPU, the default device is not the data's, so a missing `device=` raises.
    """
    watchers.append(watcher)
    try:
        with torch.device("meta"), _Transfers(), _Kernels():
            yield
    finally:
        watchers.remove(watcher)


@contextmanager
def count_operations():
    """Yield a Counter of the amounts, which grows until the block ends."""
    totals = Counter()
    with observe_operations(lambda _, amounts: totals.update(amounts)):
        yield totals
