"""The libraries' own memory limits, and CuPy's TF32 setting."""

import numpy as np
import pytest

from karhunen import KernelPCA
from karhunen._backend import get_backend_by_name
from karhunen._execution.budget import get_memory_budget

GIB = 2**30


def test_the_budget_respects_torchs_memory_fraction(torch_gpu, monkeypatch):
    monkeypatch.setattr("torch.cuda.get_per_process_memory_fraction", lambda _: 0.1)
    monkeypatch.setattr("torch.cuda.memory_allocated", lambda _: 2 * GIB)
    monkeypatch.setattr("torch.cuda.memory_reserved", lambda _: 3 * GIB)
    assert get_memory_budget(get_backend_by_name("torch")).total == (8 - 2) * GIB // 2


def test_the_budget_respects_cupys_pool_limit(cupy, monkeypatch):
    monkeypatch.setattr(cupy.cuda.MemoryPool, "get_limit", lambda _: 5 * GIB)
    monkeypatch.setattr(cupy.cuda.MemoryPool, "used_bytes", lambda _: GIB)
    assert get_memory_budget(get_backend_by_name("cupy")).total == (5 - 1) * GIB // 2


@pytest.mark.emulated
def test_tf32_is_suspended_during_a_call(cupy, monkeypatch, rng):
    types, seen = cupy._core._routines_linalg, set()
    monkeypatch.setitem(cupy._core._compute_types, "float32", types.COMPUTE_TYPE_TF32)

    def compute_kernel(a, b):
        seen.add(cupy._core.get_compute_type(np.float32))
        return a @ b.T

    KernelPCA(kernel=compute_kernel).fit(cupy.asarray(rng.random((20, 3), np.float32)))
    assert seen == {types.COMPUTE_TYPE_DEFAULT}
    assert cupy._core.get_compute_type(np.float32) == types.COMPUTE_TYPE_TF32
