import numpy as np
import pytest
import reference as ref
import torch

from karhunen.bench import WORKLOADS


def test_randomized_svd(timer):
    values = np.arange(1, 4001) ** -0.5
    X = ref.draw_with_singular_values(np.random.default_rng(0), 20_000, 4000, values).astype(
        np.float32
    )
    S, sklearn_ratio = timer.run_spec(WORKLOADS["randomized_svd"].make_spec(X, k=50), 7, 7)
    ref.assert_eigenvalues(S**2, values**2, np.float32)
    torch_ratio = timer.measure_peer(
        "svd_lowrank", lambda: torch.svd_lowrank(torch.from_numpy(X), 60, 7), 7
    )
    assert sklearn_ratio >= 3
    assert torch_ratio >= 2


@pytest.mark.parametrize("digits", [0, 6, 12])
def test_thin_svd(timer, digits):
    """The condition number is 10**digits."""
    X = ref.draw_with_singular_values(
        np.random.default_rng(0), 100_000, 200, np.logspace(0, -digits, 200)
    ).astype(np.float64)
    (U, S, Vh), ratio = timer.run_spec(WORKLOADS["thin_svd"].make_spec(X), 5, 5)
    assert np.abs(S - np.linalg.svd(X, compute_uv=False)).max() < 1e-14
    assert np.abs(U.T @ U - np.eye(200)).max() < 1e-14
    assert np.linalg.norm(U * S @ Vh - X, 2) < 1e-14
    assert ratio >= 2.5
