from functools import reduce

import numpy as np
import pytest
from reference import center_kernel

from karhunen import config_context
from karhunen.linalg import Moments, double_center


@pytest.mark.parametrize(("dtype", "offset"), [(np.float32, 1e4), (np.float64, 1.7e9)])
@pytest.mark.parametrize("budget", [2e4, 1e9])
def test_a_large_offset_costs_no_accuracy(backend, rng, dtype, offset, budget):
    X = np.sort(rng.standard_normal((2, 1000, 3)) * [3, 2, 1], axis=1) + offset
    X = X.astype(dtype)
    with config_context(memory_budget=budget):
        moments = Moments.of(backend.to_device(X))
    deviations = X.astype(np.float64) - offset
    np.testing.assert_allclose(
        backend.to_numpy(moments.mean) - offset, deviations.mean(1), atol=1e-6
    )
    deviations -= deviations.mean(1, keepdims=True)
    np.testing.assert_allclose(
        backend.to_numpy(moments.scatter), deviations.mT @ deviations, rtol=1e-5
    )


@pytest.mark.parametrize("unit", [1e-25, 1e18])
def test_extreme_units(backend, rng, unit):
    X = rng.standard_normal((1000, 3))
    scatter = backend.to_numpy(Moments.of(backend.to_device(X * unit, np.float32)).scatter)
    np.testing.assert_allclose(scatter / unit**2, 999 * np.cov(X.T), atol=1e-2)


def test_moments_refuse_nan_and_unlike_features():
    with pytest.raises(ValueError, match="NaN"):
        Moments.of([[1, np.nan]])
    with pytest.raises(ValueError, match="same features"):
        Moments.of(np.eye(3)).merge(Moments.of(np.ones((3, 1))))


def test_long_float32_sums(backend):
    moments = Moments.of(backend.to_device(np.tile([180, 220, 241], (100_000, 1)), np.float32))
    assert moments.count == 100_000
    np.testing.assert_array_equal(backend.to_numpy(moments.mean), [180, 220, 241])
    np.testing.assert_array_equal(backend.to_numpy(moments.scatter), 0)


@pytest.mark.parametrize("size", [1, 10])
def test_any_chunking_gives_the_one_shot_moments(backend, dtype, rng, size):
    X = (rng.standard_normal((101, 4)) + 5).astype(dtype)
    parts = (Moments.of(backend.to_device(X[i : i + size])) for i in range(0, 101, size))
    scatter = backend.to_numpy(reduce(Moments.merge, parts).scatter)
    np.testing.assert_allclose(scatter, 100 * np.cov(X.T), atol=1e3 * np.finfo(dtype).eps)


@pytest.mark.parametrize("offset", [0, 1e4])
def test_double_center(backend, dtype, rng, offset):
    K = (rng.standard_normal((3, 70, 70)) + offset).astype(dtype)
    with config_context(memory_budget=2e5):
        actual = backend.to_numpy(double_center(backend.to_device(K)), dtype)
    H = np.eye(70) - 1 / 70
    expected = H @ (K.astype(np.float64) - offset) @ H
    np.testing.assert_allclose(actual, expected, atol=4 * np.finfo(dtype).eps + 1e-14 * offset)


@pytest.mark.parametrize("unit", [1e-30, 1, 1e30])
@pytest.mark.parametrize("shape", [(600, 600), (2, 40, 9, 9)])
def test_double_center_is_exact_to_the_results_rounding(backend, rng, shape, unit):
    """Large row and column effects of both signs would cost float32 arithmetic four digits."""
    r, c = 1e4 * rng.standard_normal((2, *shape[:-1], 1))
    K = (unit * (rng.standard_normal(shape) + r + c.mT)).astype(np.float32)
    with config_context(memory_budget=1e6 if len(shape) == 2 else 5e4):
        actual = backend.to_numpy(double_center(backend.to_device(K)), np.float32)
    H = np.eye(shape[-1]) - 1 / shape[-1]
    expected = H @ K.astype(np.float64) @ H
    np.testing.assert_allclose(actual, expected, rtol=2.0**-23, atol=1e-8 * unit)


def test_double_center_promotes_integers(backend):
    K = np.arange(16).reshape(4, 4) ** 2
    np.testing.assert_allclose(
        backend.to_numpy(double_center(backend.to_device(K)), np.float64), center_kernel(K)
    )


@pytest.mark.parametrize(
    ("K", "message"),
    [
        (np.ones((2, 3)), "square"),
        ([[1, np.inf]] * 2, "infinity"),
        ([[[1, 2], [3, 4]], [[1, 2], [np.nan, 4]]], "NaN, first at row 1, column 0"),
        (np.full((3, 3), 1e308), "overflow"),
        (np.float32(3e38) * np.float32([[1, 1, 1], [1, 1, 1], [1, 1, -1]]), "overflow"),
    ],
)
def test_double_center_refuses(K, message):
    with pytest.raises(ValueError, match=message):
        double_center(K)


@pytest.mark.parametrize("entry", [0.1, 46_280.3**3])
def test_a_constant_matrix_is_centred_to_exactly_zero(backend, dtype, entry):
    K = backend.to_device(np.full((600, 600), entry), dtype)
    np.testing.assert_allclose(backend.to_numpy(double_center(K)), 0, rtol=0, atol=0)
