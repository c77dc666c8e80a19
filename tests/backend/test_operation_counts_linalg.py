"""Bounds on the launches and memory traffic of PCA, `double_center` and `simulate_spiked`."""

from dataclasses import replace

import numpy as np
import pytest

from karhunen import PCA, asarray, config_context, simulate_spiked
from karhunen._backend import get_backend_by_name
from karhunen.linalg import Moments, double_center
from karhunen.rmt._simulation.banded_eigh import banded_eigh, densify_bands


def override_profile(monkeypatch, gpu, **fields):
    backend = get_backend_by_name(gpu.name)
    monkeypatch.setattr(type(backend), "profile", replace(backend.profile, **fields))


def test_pca_moves_at_most_5_times_the_input(gpu, rng):
    """At full size, because the sample for the outlier thresholds has a fixed number of rows.

    The means are 0. Data with large means are also centered, once in `fit` and once in `transform`.
    """
    X = gpu.to_device(np.tile(rng.standard_normal((10_000, 256), np.float32), (50, 1)))
    assert gpu.count_operations(PCA(20).fit_transform, X)["traffic"] <= 5 * X.nbytes


@pytest.mark.parametrize("memory_budget", [None, 4e5])
@pytest.mark.parametrize("offset", [0, 0.1])
def test_moments_without_centering_are_accurate(gpu, monkeypatch, rng, offset, memory_budget):
    override_profile(monkeypatch, gpu, bandwidth_bound_entries=0)
    monkeypatch.delattr("karhunen._data.moments.CenteredBlock")
    X = rng.standard_normal((2**15, 5), np.float32) + offset
    with config_context(memory_budget=memory_budget):
        actual = Moments.of(gpu.to_device(X))
    mean = X.mean(axis=0, dtype=np.float64)
    np.testing.assert_allclose(asarray(actual.mean, "numpy"), mean, rtol=0, atol=1e-6)
    np.testing.assert_allclose(
        asarray(actual.scatter, "numpy"),
        (X - mean).T @ (X - mean),
        rtol=0,
        atol=10 * 2.0**-23 * len(X),
    )


@pytest.mark.parametrize("column", ["shifted", "constant", "periodic"])
def test_one_column_with_a_large_mean_forces_centering(gpu, monkeypatch, rng, column):
    X = rng.standard_normal((2**15, 5), np.float32)
    X[:, 2] = 0.1 if column == "constant" else X[:, 2] + 1000
    if column == "periodic":  # A sample of every 32nd row has a mean of 0.
        X[::32, 2] -= 1000
    expected = asarray(Moments.of(gpu.to_device(X)).scatter, "numpy")
    override_profile(monkeypatch, gpu, bandwidth_bound_entries=0)
    np.testing.assert_array_equal(asarray(Moments.of(gpu.to_device(X)).scatter, "numpy"), expected)


@pytest.mark.parametrize("batch", [(3,), (2, 3)])
def test_cupy_multiplies_a_transposed_stack_without_copying_it(cupy_gpu, rng, dtype, batch):
    a, b = (rng.standard_normal((*batch, 7, width)).astype(dtype) for width in (4, 5))
    backend, operands = (
        get_backend_by_name(cupy_gpu.name),
        (cupy_gpu.to_device(a), cupy_gpu.to_device(b)),
    )
    with backend.enter_scope(), cupy_gpu.counters.count_operations() as counts:
        product = backend.multiply_transposed(*operands)
    assert counts["launches"] == 1
    np.testing.assert_allclose(asarray(product, "numpy"), a.mT @ b, atol=20 * np.finfo(dtype).eps)


def test_double_center_moves_at_most_5_times_the_input(gpu, monkeypatch, rng):
    """800 × 800 with a hundredth of the threshold: the ratio is 4.0 here and at 8000 × 8000."""
    threshold = get_backend_by_name(gpu.name).profile.bandwidth_bound_entries
    override_profile(monkeypatch, gpu, bandwidth_bound_entries=threshold / 100)
    K = gpu.to_device(rng.standard_normal((800, 800), np.float32))
    assert gpu.count_operations(double_center, K)["traffic"] <= 5 * K.nbytes


@pytest.mark.parametrize("shape", [(300, 300), (2, 40, 9, 9)])
def test_fused_double_center_is_exact_to_rounding(gpu, monkeypatch, rng, dtype, shape):
    override_profile(monkeypatch, gpu, bandwidth_bound_entries=0)
    row_effects, column_effects = 1e4 * rng.standard_normal((2, *shape[:-1], 1))
    K = (rng.standard_normal(shape) + row_effects + column_effects.mT).astype(dtype)
    with config_context(memory_budget=3e5):
        actual = asarray(double_center(gpu.to_device(K)), "numpy")
    H = np.eye(shape[-1]) - 1 / shape[-1]
    assert actual.dtype == dtype
    np.testing.assert_allclose(actual, H @ K @ H, rtol=np.finfo(dtype).eps, atol=1e-9)


def test_10000_trials_with_three_spikes_take_at_most_5000_launches(gpu):
    """Weak spikes need the longest bands and the most iterations."""
    with gpu.counters.count_operations() as counts:
        simulate_spiked(2000, 1000, [1, 0.7, 0.5], 10_000, backend=gpu.name, random_state=0)
    assert 0 < counts["launches"] <= 5000


@pytest.mark.parametrize(("size", "r"), [(5, 1), (16, 2), (19, 3)])
def test_fused_banded_solver_agrees_with_lapack(gpu, monkeypatch, rng, size, r):
    """Sizes that are not multiples of 8 have a padded group of rows."""
    override_profile(monkeypatch, gpu, launch_microseconds=0, entry_microseconds=0)
    monkeypatch.delattr(
        "karhunen.rmt._simulation.banded_eigh._dense_eigh"
    )  # A fallback would hide a fault.
    bands = rng.uniform(-1, 1, (size, r + 1, 20))
    bands[:, 0, :] += 10 + 4 * np.arange(size)[::-1, None]
    matrices = densify_bands(get_backend_by_name("numpy"), bands)
    backend = get_backend_by_name(gpu.name)
    with backend.enter_scope():
        values, vectors = (
            asarray(x, "numpy") for x in banded_eigh(backend, gpu.to_device(bands), 2)
        )
    expected_values, expected_vectors = np.linalg.eigh(matrices)
    np.testing.assert_allclose(values.T, expected_values[:, :-3:-1], rtol=1e-13)
    np.testing.assert_allclose(
        np.abs(vectors.transpose(2, 0, 1)), np.abs(expected_vectors[..., :-3:-1]), atol=1e-10
    )
