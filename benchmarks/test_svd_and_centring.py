"""`thin_svd` and `double_center` in float32, with each side's error in units of float32's eps."""

import numpy as np
import pytest
import torch
from speed_targets import assert_lower_bound, mark_known_miss

from karhunen.linalg import double_center, thin_svd

EPS = np.finfo(np.float32).eps


def compute_svd_errors(X, exact, svd):
    """The largest errors of S and of U·S·Vh over S[0], and of the orthogonality of U and V."""
    U, S, Vh = (np.asarray(factor, np.float64) for factor in svd)
    identity = np.eye(S.shape[-1])
    errors = {
        "S": np.abs(S - exact) / exact[..., :1],
        "U": np.abs(U.mT @ U - identity),
        "V": np.abs(Vh @ Vh.mT - identity),
        "X": np.linalg.norm(U * S[..., None, :] @ Vh - X, 2, axis=(-2, -1)) / exact[..., 0],
    }
    return {name: error.max() / EPS for name, error in errors.items()}


def format_errors(errors):
    return ", ".join(f"{name} {error:.1f}" for name, error in errors.items())


@pytest.mark.parametrize(
    "shape", [(200, 300, 100), (5000, 40, 20), (3000, 1500), (1500, 1500)], ids=str
)
def test_thin_svd_in_float32(timer, shape):
    X = np.random.default_rng(0).standard_normal(shape, np.float32)

    def run_torch_svd():
        return torch.linalg.svd(torch.from_numpy(X), full_matrices=False)

    svd = timer.measure_karhunen(lambda: thin_svd(X))
    ratio = timer.measure_peer("torch.linalg.svd", run_torch_svd)
    exact = np.linalg.svd(X.astype(np.float64), compute_uv=False)
    errors = compute_svd_errors(X, exact, svd)
    peer_errors = compute_svd_errors(X, exact, [factor.numpy() for factor in run_torch_svd()])
    timer.add_note(
        f"errors in eps: {format_errors(errors)}; the peer's: {format_errors(peer_errors)}"
    )
    assert all(errors[name] <= peer_errors[name] for name in errors)
    assert ratio >= 1


def centre_in_numpy(K):
    centred = K - K.mean(axis=0)
    centred -= centred.mean(axis=1, keepdims=True)
    return centred


@pytest.mark.parametrize(
    "n",
    [pytest.param(2000, marks=mark_known_miss("0.69x: the means are summed in float64")), 12_000],
)
def test_double_center(timer, n):
    X = np.random.default_rng(0).standard_normal((n, 10), np.float32) + 3
    K = X @ X.T
    actual = timer.measure_karhunen(lambda: double_center(K), rounds=9)
    ratio = timer.measure_peer("NumPy", lambda: centre_in_numpy(K), rounds=9)
    exact = K[:500] - K.mean(axis=0, dtype=np.float64)
    exact -= exact.mean(axis=1, keepdims=True)
    error, peer_error = (
        np.abs(centred[:500] - exact).max() / np.abs(exact).max() / EPS
        for centred in (actual, centre_in_numpy(K))
    )
    timer.add_note(f"error in eps: {error:.1f}; the peer's: {peer_error:.1f}")
    assert error <= 1
    assert_lower_bound(ratio, 1)
