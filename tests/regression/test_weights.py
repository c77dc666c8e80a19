import dask.array
import numpy as np
import pytest
import reference as ref
import sklearn.linear_model
from scipy import sparse
from sklearn.base import clone
from sklearn.metrics import r2_score
from sklearn.model_selection import KFold, ShuffleSplit, TimeSeriesSplit, check_cv

from karhunen import PCR, PLSRegression, Ridge

each_model = pytest.mark.parametrize(
    "model", [PCR(3), Ridge(5.0), PLSRegression(3)], ids=lambda model: type(model).__name__
)


def draw_problem(rng, n=90, d=6):
    X = rng.standard_normal((n, d)) * np.geomspace(3, 0.3, d) + 2
    Y = X @ rng.standard_normal((d, 2)) + rng.standard_normal((n, 2)) - 4
    return X, Y, rng.integers(0, 4, n)


def corrupt_zero_weight_rows(values, weights):
    """NaN and fill values in the rows of weight 0."""
    fill = np.resize([np.nan, 1e30, np.inf], len(values))[:, None]
    return np.where(weights[:, None] > 0, values, fill)


@each_model
@pytest.mark.parametrize(("n", "d", "scale"), [(90, 6, False), (4000, 12, True), (15, 40, True)])
def test_a_weight_repeats_the_row(backend, dtype, rng, model, n, d, scale):
    X, Y, weights = draw_problem(rng, n, d)
    X = X.astype(dtype).astype(float)
    model = clone(model).set_params(scale=scale)
    expected = clone(model).fit(X.repeat(weights, 0), Y.repeat(weights, 0))
    arguments = (
        backend.to_device(corrupt_zero_weight_rows(X, weights), dtype),
        corrupt_zero_weight_rows(Y, weights),
        backend.to_device(weights),
    )
    model.fit(*arguments)
    assert model.rank_ == expected.rank_
    for name in ("coef_", "intercept_", "singular_values_", "coef_path_"):
        actual = backend.to_numpy(getattr(model, name), dtype)
        ref.assert_rounding(actual, getattr(expected, name), dtype)
    score = r2_score(Y, expected.predict(X), sample_weight=weights)
    assert model.score(*arguments) == pytest.approx(score, abs=ref.TOL[dtype])


@each_model
@pytest.mark.parametrize(
    "cv",
    [
        4,
        KFold(3, shuffle=True, random_state=0),
        TimeSeriesSplit(4),
        ShuffleSplit(2, random_state=0),
    ],
    ids=["int", "shuffled", "time", "overlapping"],
)
@pytest.mark.parametrize(
    "source", [np.asarray, sparse.csr_array, lambda X: dask.array.from_array(X, (50, -1))]
)
def test_validation_repeats_the_rows_of_each_fold(rng, model, cv, source):
    X, Y, weights = draw_problem(rng)
    weights[:25] = 0  # This empties a test set of cv=4, and a training set of the time series.
    origins = np.arange(len(X)).repeat(weights)
    splits = [
        [np.flatnonzero(np.isin(origins, part)) for part in pair] for pair in check_cv(cv).split(X)
    ]
    usable = [pair for pair in splits if all(map(len, pair))]
    expected = clone(model).set_params(cv=usable, scale=True).fit(X[origins], Y[origins])
    model = (
        clone(expected)
        .set_params(cv=cv)
        .fit(source(corrupt_zero_weight_rows(X, weights)), Y, weights)
    )
    np.testing.assert_allclose(model.mse_path_, expected.mse_path_, rtol=1e-8)
    np.testing.assert_allclose(model.predict(X), expected.predict(X), rtol=1e-8)


@pytest.mark.parametrize("total", [1e-6, 1, 37.5, 1e9])
@pytest.mark.parametrize("shape", [(4000, 12), (15, 40)])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_ridge_equals_scikit_learn(backend, rng, total, shape, fit_intercept):
    X, Y, _ = draw_problem(rng, *shape)
    weights = total * rng.dirichlet(np.ones(len(X)))
    settings = {"alpha": 0.3 * total, "fit_intercept": fit_intercept}
    peer = sklearn.linear_model.Ridge(**settings).fit(X, Y, weights)
    model = Ridge(**settings).fit(backend.to_device(X), Y, weights)
    np.testing.assert_allclose(backend.to_numpy(model.coef_), peer.coef_, atol=1e-10)
    assert model.score(backend.to_device(X), Y, weights) == pytest.approx(peer.score(X, Y, weights))


def test_equal_weights_that_add_up_to_one_give_the_unweighted_scores(rng):
    X, Y, _ = draw_problem(rng)
    actual = PLSRegression(3).fit_transform(X, Y, sample_weight=np.full(len(X), 1 / len(X)))
    np.testing.assert_allclose(actual, PLSRegression(3).fit_transform(X, Y), atol=1e-10)


def test_pls_fit_transform_uses_the_weights(rng):
    X, Y, weights = draw_problem(rng)
    expected = PLSRegression(3).fit(X.repeat(weights, 0), Y.repeat(weights, 0)).transform(X, Y)
    actual = PLSRegression(3).fit_transform(X, Y, sample_weight=weights)
    np.testing.assert_allclose(actual, expected, atol=1e-10)


@pytest.mark.parametrize("weight", [1e-3, 1, 50])
def test_a_weighted_fill_value_hides_no_row(rng, weight):
    X = rng.standard_normal((1000, 5)).astype(np.float32)
    y = X @ (slopes := np.array([1.0, -2, 3, -4, 2]))
    X[0] = 99999999
    np.testing.assert_allclose(PCR().fit(X, y, weight).coef_, slopes, atol=1e-4)
    X[0] = 1e20
    with pytest.raises(ValueError, match="cannot resolve the smaller variances"):
        PCR().fit(X, y, weight)


@each_model
def test_bad_weights_are_refused_and_leave_the_fit(rng, model):
    X, Y, _ = draw_problem(rng)
    before = (model := clone(model).set_params(cv=3)).fit(X, Y).predict(X)
    index = np.arange(len(X))
    invalid = np.where(index[:, None] == 70, np.nan, X)
    for arguments, message in [
        ((X, Y, index - 1), "not negative, and is -1 at row 0"),
        ((X, Y, 0 * index), "zero for every row"),
        ((X, Y, index[1:]), r"shape \(90,\)"),
        ((X, Y, index == 4), "all rows but 1"),
        ((X, Y, index < 30), "every fold of cv"),
        ((invalid, Y, index > 9), "X contains NaN, first at row 70"),
        ((X, invalid[:, 0], index > 9), "y contains NaN, first at row 70"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.fit(*arguments)
    np.testing.assert_array_equal(model.predict(X), before)
