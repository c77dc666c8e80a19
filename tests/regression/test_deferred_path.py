"""With many features, a fit solves only for its own coefficients, and the SVD is deferred."""

import pickle

import numpy as np
import pytest
import reference as ref
from regression_reference import fit_reference
from scipy import sparse
from sklearn.base import clone

import karhunen
from karhunen import PCR, PLSRegression, Ridge
from karhunen.regression import _fitting

N, D = 400, 130
each_model = pytest.mark.parametrize(
    "model", [PCR(4), Ridge(5.0), PLSRegression(4)], ids=lambda model: type(model).__name__
)


def draw_problem(rng, t=2):
    X = (
        rng.standard_normal((N, D)) * np.arange(1, D + 1) ** -0.5 @ ref.draw_orthonormal(rng, D, D)
        + 2
    )
    return X, X @ rng.standard_normal((D, t)) + rng.standard_normal((N, t)) - 4


def is_deferred(model):
    return "singular_values_" not in vars(model)


def assert_same_as_by_svd(model, data, dtype, get=np.asarray):
    """Compare every public attribute with those of a fit that decomposes X at once."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_fitting.RegressionProblem, "svd_is_costly", False)
        expected = clone(model).fit(*data)
    assert not is_deferred(expected)
    names = [name for name in dir(expected) if name.endswith("_") and name[0] != "_"]
    assert {"coef_path_", "rank_"} < set(names)
    for name in names:
        actual, expected_value = getattr(model, name), getattr(expected, name)
        if hasattr(expected_value, "shape"):
            assert actual.dtype == expected_value.dtype
            ref.assert_rounding(get(actual), get(expected_value), dtype)
        else:
            assert actual is expected_value or actual == pytest.approx(
                expected_value, rel=ref.TOL[dtype]
            ), name


@each_model
@pytest.mark.parametrize(("t", "scale"), [(1, False), (3, True)])
def test_the_fit_and_what_follows_it_are_those_of_the_svd(backend, dtype, rng, model, t, scale):
    X, Y = (x.astype(dtype) for x in draw_problem(rng, t))
    data = backend.to_device(X), backend.to_device(Y)
    model = clone(model).set_params(scale=scale).fit(*data)
    slopes, intercepts = fit_reference(model, X, Y)
    ref.assert_rounding(backend.to_numpy(model.coef_, dtype), slopes, dtype)
    predicted = backend.to_numpy(model.predict(data[0]), dtype)
    ref.assert_rounding(predicted, X @ slopes.T + intercepts, dtype)
    assert is_deferred(model)
    assert_same_as_by_svd(model, data, dtype, backend.to_numpy)


def set_constant_columns(X, Y):
    X[:, [0, 7]] = 0.3
    X[::2, 7] = np.nextafter(X[0, 7], 1, dtype=X.dtype)
    return X, Y


def set_entries(X, index, values):
    X[index] = values
    return X


ILL_CONDITIONED_CASES = {
    "constant columns": (True, set_constant_columns),
    "no noise": (True, lambda X, Y: (X, X.astype(float)[:, :9].sum(1))),
    "large units": (True, lambda X, Y: (X * 2.0**30, Y * 1e-9)),
    "far from 0": (True, lambda X, Y: (X + 1000, Y + 1.7e9)),
    "a repeated response": (True, lambda X, Y: (X, Y[:, [0, 0]])),
    "a sum of columns": (False, lambda X, Y: (set_entries(X, np.s_[:, 5], X[:, 0] + X[:, 1]), Y)),
    "a fill value": (False, lambda X, Y: (set_entries(X, 0, 99999999), Y)),
    "a column in huge units": (None, lambda X, Y: (set_entries(X, np.s_[:, 5], 1e14 * X[:, 5]), Y)),
    "a constant response": (None, lambda X, Y: (X, 0 * Y + 0.1)),
}


@each_model
@pytest.mark.parametrize("case", ILL_CONDITIONED_CASES)
def test_hard_data_get_the_answer_of_the_svd(dtype, rng, model, case):
    may_defer, change = ILL_CONDITIONED_CASES[case]
    X, Y = draw_problem(rng)
    data = change(X.astype(dtype), Y)
    model = clone(model).fit(*data)
    assert may_defer in (None, is_deferred(model))
    assert_same_as_by_svd(model, data, dtype)


@pytest.mark.parametrize(
    "model",
    [
        Ridge(0.0),
        Ridge(1e300),
        Ridge(3.0, fit_intercept=False, scale=True),
        Ridge(alphas=[1, 2]),
        PLSRegression(12, scale=False),
    ],
    ids=str,
)
def test_other_settings_with_weights(rng, model):
    data = (*draw_problem(rng, 1), rng.integers(0, 4, N) / 7)
    model = clone(model).fit(*data)
    assert is_deferred(model)
    assert_same_as_by_svd(model, data, np.float64)


@each_model
def test_sparse_rows_give_the_dense_fit(dtype, rng, model):
    X = (rng.random((2000, D)) < 0.02) * rng.lognormal(size=(2000, D)) * np.geomspace(5, 1, D)
    X[:, 3] = 0
    X[:, 4] = 2000 + rng.standard_normal(2000)
    X = X.astype(dtype)
    y = X @ rng.standard_normal(D) + rng.standard_normal(2000)
    weights = rng.integers(0, 3, 2000)
    model = clone(model).fit(sparse.csr_array(X), y, weights)
    assert is_deferred(model)
    assert_same_as_by_svd(model, (X, y, weights), dtype)


def test_the_path_is_that_of_the_fit_whatever_happens_later(rng, tmp_path):
    X, Y = draw_problem(rng)
    expected = np.stack([fit_reference(Ridge(alpha), X, Y)[0] for alpha in (9, 1)])

    def save_and_load(model):
        karhunen.save(model, tmp_path / "m")
        return karhunen.load(tmp_path / "m")

    for copy_model in (
        save_and_load,
        lambda m: pickle.loads(pickle.dumps(m)),
        lambda m: m.to("numpy"),
    ):
        rows, alphas = X.copy(), [9, 1]
        model = Ridge(alphas=alphas).fit(X[:, :5], Y).fit(rows, Y)
        rows[:] = alphas[0] = 0
        model.set_params(alpha=70.0, scale=True)
        assert is_deferred(model)
        np.testing.assert_allclose(copy_model(model).coef_path_, expected, atol=1e-10)
        assert model.alpha_ == 1


def test_a_deferred_model_holds_no_row(rng):
    X, Y = draw_problem(rng)
    pickled = pickle.dumps(Ridge().fit(np.tile(X, (5, 1)), np.tile(Y, (5, 1)))._pending)
    assert len(pickled) < 1.1 * 8 * D * D


@pytest.mark.parametrize("model", [Ridge(), PLSRegression(3, scale=False)], ids=str)
@pytest.mark.parametrize("constants", [1, 100])
def test_constant_columns_with_dependent_responses(backend, dtype, rng, model, constants):
    X = rng.standard_normal((N, D)).astype(dtype)
    X[:, :constants] = 1
    y = X @ rng.standard_normal(D) + 30 * X[:, 1]
    z = X @ rng.standard_normal(D)
    Y = np.c_[y, np.ones(N), y, z, z, y, z]
    model = clone(model).fit(backend.to_device(X), backend.to_device(Y))
    assert is_deferred(model)
    ref.assert_rounding(backend.to_numpy(model.coef_, dtype), fit_reference(model, X, Y)[0], dtype)


@pytest.mark.parametrize("model", [PCR(25), PLSRegression(25, scale=False)], ids=str)
@pytest.mark.parametrize("others", ["zeros", "copies"])
def test_more_components_than_the_rank_give_least_squares(backend, rng, model, others):
    X = rng.standard_normal((N, 6))[:, np.arange(D) % 6]
    if others == "zeros":
        X[:, :3] = X[:, 9:] = 0
    Y = (X @ rng.standard_normal((D, 2)) + rng.standard_normal((N, 2)))[:, [0, 0, 1, 1]]
    model = clone(model).fit(backend.to_device(X), backend.to_device(Y))
    expected = np.linalg.lstsq(X - X.mean(0), Y - Y.mean(0))[0].T
    ref.assert_rounding(backend.to_numpy(model.coef_), expected, np.float64)
    assert model.n_components_ == model.rank_ == 6


@each_model
def test_no_column_varies(rng, model):
    y = rng.standard_normal(N)
    X = np.full((N, D), 3.0)
    np.testing.assert_allclose(clone(model).fit(X, y).predict(X + 1), y.mean())
