"""The counters on Torch see what they are there to see."""

import numpy as np
import pytest
import torch


@pytest.fixture
def X(torch_gpu):
    return torch_gpu.to_device(np.ones((3, 2)))


def test_copies_to_and_from_the_host(torch_gpu, X):
    assert torch_gpu.count_operations(X.cpu)["downloaded"] == 48
    assert torch_gpu.count_operations(torch_gpu.to_device, np.ones(5))["uploaded"] == 40


def test_syncs(torch_gpu, X):
    assert torch_gpu.count_operations(lambda: [float(row.sum()) for row in X])["syncs"] == 3
    assert torch_gpu.count_operations(lambda: X[X > 0])["syncs"] == 1
    assert torch_gpu.count_operations(lambda: X.mT @ X)["syncs"] == 0


def test_a_compiled_function_is_one_launch(torch_gpu, X):
    def function(x):
        return torch.exp(x * x)

    plain = torch_gpu.count_operations(function, X)
    fused = torch_gpu.count_operations(torch.compile(function), X)
    assert (plain["launches"], plain["traffic"]) == (2, 5 * 48)
    assert (fused["launches"], fused["traffic"]) == (1, 2 * 48)


def test_a_missing_device_raises(torch_gpu, X):
    with pytest.raises(RuntimeError, match="device"):
        torch_gpu.count_operations(lambda: X + torch.ones(2))
