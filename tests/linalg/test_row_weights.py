"""An integer weight equals repeating the row, and a weight of 0 equals leaving it out."""

import numpy as np
import pytest

from karhunen import config_context
from karhunen._data.inputs import as_rows
from karhunen._data.source import enter_data_context
from karhunen.linalg._moments import CentredQR, Moments
from karhunen.linalg._summaries import summarize_rows

SUMMARIES = {"moments": Moments.of_rows, "qr": CentredQR.from_rows, "summarise": summarize_rows}
every_summary = pytest.mark.parametrize("name", SUMMARIES)


def compute_summary(backend, name, X, weights):
    """The count, mean and scatter. The budget cuts 20,000 rows into several blocks."""
    with (
        config_context(memory_budget=2**19),
        enter_data_context(as_rows(backend.to_device(X)), "test") as rows,
    ):
        actual = SUMMARIES[name](rows, weights.astype(np.float64))
        if name == "moments":
            return actual.count, backend.to_numpy(actual.mean), backend.to_numpy(actual.scatter)
        factor = backend.to_numpy(actual.factor)
        return actual.count, backend.to_numpy(actual.mean), factor.T @ factor


def assert_equals_repeating(actual, X, weights):
    tol = 1e-4 if X.dtype == np.float32 else 1e-10
    repeated = np.repeat(X.astype(np.float64), weights, axis=0)
    centred = repeated - repeated.mean(axis=0)
    expected = centred.T @ centred
    count, mean, scatter = actual
    assert count == len(repeated)
    np.testing.assert_allclose(mean, repeated.mean(axis=0), rtol=0, atol=tol)
    np.testing.assert_allclose(scatter, expected, rtol=0, atol=tol * expected.max())


@every_summary
@pytest.mark.parametrize("shape", [(40, 5), (8, 30), (20_000, 8)])
def test_integer_weights_repeat_rows(backend, dtype, rng, name, shape):
    X = (rng.standard_normal(shape) + np.linspace(100, 103, shape[0])[:, None]).astype(dtype)
    weights = rng.integers(0, 4, shape[0])
    assert_equals_repeating(compute_summary(backend, name, X, weights), X, weights)


@every_summary
@pytest.mark.parametrize("dropped", [slice(9000), slice(9000, None), slice(0, None, 2)], ids=str)
def test_extreme_rows_and_whole_blocks_without_weight_are_left_out(backend, rng, name, dropped):
    X, weights = rng.standard_normal((20_000, 8), np.float32), rng.integers(1, 4, 20_000)
    X[dropped], weights[dropped] = 9.97e36, 0
    assert_equals_repeating(compute_summary(backend, name, X, weights), X, weights)


@pytest.mark.parametrize("name", ["qr", "summarise"])
def test_a_direction_in_which_columns_nearly_cancel_is_weighted_too(backend, rng, name):
    X, weights = rng.standard_normal((20_000, 8), np.float32), rng.integers(0, 4, 20_000)
    X[:, 0] = X[:, 1] + 1e-4 * weights * X[:, 0]
    expected = np.cov(X.T.astype(np.float64), fweights=weights, ddof=0) * weights.sum()
    scatter = compute_summary(backend, name, X, weights)[2]
    np.testing.assert_allclose(np.linalg.eigvalsh(scatter), np.linalg.eigvalsh(expected), rtol=1e-4)


@every_summary
def test_fractional_weights(backend, rng, name):
    X, weights = rng.standard_normal((20_000, 8)), rng.random(20_000) * 1e-6
    count, mean, scatter = compute_summary(backend, name, X, weights)
    assert count == pytest.approx(weights.sum(), rel=1e-12)
    np.testing.assert_allclose(mean, np.average(X, axis=0, weights=weights), atol=1e-12)
    np.testing.assert_allclose(scatter / count, np.cov(X.T, aweights=weights, ddof=0), atol=1e-12)
