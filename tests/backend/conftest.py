from typing import NamedTuple

import pytest

import karhunen


class CountedGPU(NamedTuple):
    """A backend that takes a GPU's code path, and the module that counts its work."""

    name: str
    counters: object

    def to_device(self, X):
        return karhunen.asarray(X, self.name)

    def count_operations(self, call, *args):
        with self.counters.count_operations() as counts:
            call(*args)
        return counts


@pytest.fixture
def torch_gpu(monkeypatch):
    from backend import torch_as_gpu

    torch_as_gpu.simulate_gpu(monkeypatch)
    return CountedGPU("torch", torch_as_gpu)


@pytest.fixture
def cupy_gpu(cupy):
    return CountedGPU("cupy:1", cupy.counters)


@pytest.fixture(params=["torch", pytest.param("cupy", marks=pytest.mark.emulated)])
def gpu(request):
    return request.getfixturevalue(f"{request.param}_gpu")
