import tracemalloc

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import reference as ref
import sklearn.cross_decomposition
from regression_reference import fit_reference
from scipy import sparse
from sklearn.base import clone
from sklearn.metrics import r2_score
from sklearn.model_selection import (
    GroupKFold,
    KFold,
    LeaveOneOut,
    ShuffleSplit,
    StratifiedKFold,
    TimeSeriesSplit,
    check_cv,
)

from karhunen import (
    PCR,
    FactorAnalysis,
    PLSRegression,
    ProbabilisticPCA,
    Ridge,
    config_context,
    plot,
    stream,
)

MODELS = [PCR(3), Ridge(5.0), PLSRegression(3)]
each_model = pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)


def draw_problem(rng, n=120, d=7, t=2):
    X = rng.standard_normal((n, d)) * np.geomspace(3, 0.3, d) @ ref.draw_orthonormal(rng, d, d) + 2
    return X, X @ rng.standard_normal((d, t)) + rng.standard_normal((n, t)) - 4


@each_model
@pytest.mark.parametrize(("n", "d", "scale"), [(120, 7, False), (4000, 12, True), (15, 40, True)])
def test_against_the_textbook(backend, dtype, rng, model, n, d, scale):
    X, Y = (x.astype(dtype) for x in draw_problem(rng, n, d))
    model = (
        clone(model)
        .set_params(scale=scale)
        .fit(device_X := backend.to_device(X), backend.to_device(Y))
    )
    slopes, intercepts = fit_reference(model, X, Y)
    ref.assert_rounding(backend.to_numpy(model.coef_, dtype), slopes, dtype)
    ref.assert_rounding(backend.to_numpy(model.intercept_, dtype), intercepts, dtype)
    predicted = X @ slopes.T + intercepts
    ref.assert_rounding(backend.to_numpy(model.predict(device_X), dtype), predicted, dtype)
    assert model.score(device_X, Y) == pytest.approx(r2_score(Y, predicted), abs=ref.TOL[dtype])


@each_model
@pytest.mark.parametrize(
    "cv",
    [
        4,
        LeaveOneOut(),
        KFold(3, shuffle=True, random_state=0),
        TimeSeriesSplit(2),
        ShuffleSplit(2, random_state=0),
    ],
    ids=["int", "loo", "shuffled", "time", "overlapping"],
)
def test_the_path_and_its_validation_equal_refitting_every_fold(backend, rng, model, cv):
    X, Y = draw_problem(rng, 30, 5)
    y, is_ridge = Y[:, 0], isinstance(model, Ridge)
    values = [30, 3, 0] if is_ridge else range(4)
    model = clone(model).set_params(cv=cv, scale=True, **{"alphas": values} if is_ridge else {})
    model.fit(backend.to_device(X), y)

    def predict_reference(rows, value):
        slopes, intercepts = fit_reference(model, X[rows], y[rows], value)
        return X @ slopes[0] + intercepts

    errors = [
        [
            np.mean((predict_reference(training, value) - y)[test] ** 2)
            for training, test in check_cv(cv).split(X)
        ]
        for value in values
    ]
    np.testing.assert_allclose(backend.to_numpy(model.mse_path_), errors, rtol=1e-8)
    path = np.stack([predict_reference(slice(None), value) for value in values], axis=1)
    np.testing.assert_allclose(backend.to_numpy(model.predict_path(backend.to_device(X))), path)
    slopes, intercepts = backend.to_numpy(model.coef_path_), backend.to_numpy(model.intercept_path_)
    np.testing.assert_allclose(X @ slopes.reshape(len(values), 5).T + intercepts.ravel(), path)
    best = np.mean(errors, axis=1)[1 - is_ridge :].argmin() + 1 - is_ridge
    assert (model.alpha_ if is_ridge else model.n_components_) == values[best]
    np.testing.assert_allclose(backend.to_numpy(model.predict(backend.to_device(X))), path[:, best])


@pytest.mark.parametrize("scale", [True, False])
def test_pls_has_the_weights_and_scores_of_nipals(backend, rng, scale):
    X, Y = draw_problem(rng, t=3)
    peer = sklearn.cross_decomposition.PLSRegression(3, scale=scale, tol=1e-28, max_iter=9999).fit(
        X, Y
    )
    model = PLSRegression(3, scale=scale)
    scores = model.fit_transform(backend.to_device(X), backend.to_device(Y))
    for actual, expected in zip(scores, peer.transform(X, Y), strict=True):
        np.testing.assert_allclose(backend.to_numpy(actual), expected, atol=1e-8)
    for name in (
        f"{side}_{part}_" for side in "xy" for part in ("weights", "loadings", "rotations")
    ):
        np.testing.assert_allclose(
            backend.to_numpy(getattr(model, name)), getattr(peer, name), atol=1e-8
        )
    reconstructed = peer.inverse_transform(peer.transform(X))
    np.testing.assert_allclose(
        backend.to_numpy(model.inverse_transform(scores[0])), reconstructed, atol=1e-8
    )


@pytest.mark.parametrize("model", [PCR(3), Ridge(df=3.5), PLSRegression(3, scale=False)])
def test_shrinkage_factors_scale_the_least_squares_coefficients(backend, rng, model):
    X, y = draw_problem(rng, t=1)
    model = clone(model).fit(backend.to_device(X), y)
    U, S, Vh = np.linalg.svd(X - X.mean(0), full_matrices=False)
    factors = backend.to_numpy(model.shrinkage_factors_)
    np.testing.assert_allclose(backend.to_numpy(model.coef_)[0], factors * (y[:, 0] @ U) / S @ Vh)
    np.testing.assert_allclose(backend.to_numpy(model.singular_values_), S)
    if isinstance(model, Ridge):
        assert np.sum(S**2 / (S**2 + model.alpha_)) == pytest.approx(3.5) == model.df_


def test_ridge_without_an_intercept(backend, rng):
    X, Y = draw_problem(rng)
    model = Ridge(2.0, fit_intercept=False).fit(backend.to_device(X), Y)
    expected = np.linalg.solve(X.T @ X + 2 * np.eye(7), X.T @ Y)
    np.testing.assert_allclose(backend.to_numpy(model.predict(backend.to_device(X))), X @ expected)


@pytest.mark.parametrize("model", [PCR(6), Ridge(0.0), PLSRegression(6, scale=False)])
@pytest.mark.parametrize(("n", "offset"), [(50, 0), (6000, 0), (6000, 1000)])
def test_collinear_and_constant_columns_get_the_shortest_solution(
    backend, dtype, rng, model, n, offset
):
    X, y = draw_problem(rng, n, 3, 1)
    wide = np.c_[X, X[:, 0] + X[:, 1], X[:, 2], np.full(n, 0.1)]
    model = clone(model).fit(backend.to_device(wide + offset, dtype), y)
    expected = np.linalg.lstsq(wide - wide.mean(0), y - y.mean(), rcond=1e-9)[0].T
    assert model.rank_ == 3
    np.testing.assert_allclose(backend.to_numpy(model.coef_), expected, atol=ref.TOL[dtype])


def test_pls_stops_at_the_rank(backend, dtype, rng):
    x, y = rng.standard_normal((2, 40))
    model = PLSRegression(2).fit(backend.to_device(np.c_[x, np.full(40, 0.3)], dtype), y)
    assert model.n_components_ == 1
    ref.assert_rounding(
        backend.to_numpy(model.coef_), np.array([[np.polyfit(x, y, 1)[0], 0]]), dtype
    )


@pytest.mark.parametrize(("dtype", "digits"), [(np.float32, 4), (np.float64, 9)])
def test_ill_conditioned_columns_keep_their_digits(backend, rng, dtype, digits):
    X = ref.draw_with_singular_values(rng, 5000, 8, np.logspace(0, -digits, 8)).astype(dtype)
    y = X.astype(float) @ (slopes := rng.standard_normal(8))
    actual = backend.to_numpy(PCR().fit(backend.to_device(X), y).coef_)
    np.testing.assert_allclose(actual, slopes, atol=10.0**digits * np.finfo(dtype).eps * 10)


@each_model
@pytest.mark.parametrize("unit", [1e-22, 1, 1e18])
def test_offsets_and_extreme_units(backend, rng, model, unit):
    X, y = draw_problem(rng, 4000, 7, 1)
    X, model = ((X + 1e4) * unit).astype(np.float32), clone(model).set_params(scale=True)
    model.fit(backend.to_device(X), y + 1.7e9)
    ref.assert_rounding(backend.to_numpy(model.coef_), fit_reference(model, X, y)[0], np.float32)
    assert model.score(backend.to_device(X), y + 1.7e9) > 0.5


@each_model
def test_nothing_to_fit_predicts_the_mean(backend, rng, model):
    X, y = draw_problem(rng, t=1)
    for rows, targets in ((np.ones_like(X), y), (X, np.full_like(y, 0.1))):
        fitted = clone(model).set_params(cv=3).fit(backend.to_device(rows), targets)
        np.testing.assert_allclose(
            backend.to_numpy(fitted.predict(backend.to_device(X))), targets.mean()
        )


@each_model
def test_every_source_and_block_size_gives_the_same_fit(backend, rng, model, tmp_path):
    X, Y = draw_problem(rng, 5000)
    np.save(tmp_path / "X.npy", X)
    model = clone(model).set_params(cv=KFold(2, shuffle=True, random_state=0))
    expected = model.fit(X, Y).predict(X)
    for source in (sparse.csr_array(X), np.load(tmp_path / "X.npy", mmap_mode="r")):
        with config_context(memory_budget=300_000):
            rows = stream(source, backend.backend)
            actual = model.fit(rows, pd.DataFrame(Y)).predict(rows)
        np.testing.assert_allclose(backend.to_numpy(actual), expected, atol=1e-9)


@pytest.mark.parametrize("model", [*MODELS, PCR(3, cv=3), FactorAnalysis(1), ProbabilisticPCA(2)])
def test_wide_data_needs_no_square_matrix(rng, model):
    X = rng.standard_normal((12, 20_000))
    tracemalloc.start()
    assert np.isfinite(clone(model).fit(X, X[:, 0]).score(X, X[:, 0]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * X.nbytes


@each_model
def test_bad_input_is_refused_and_leaves_the_fit(rng, model):
    X, Y = draw_problem(rng)
    before = (model := clone(model)).fit(X, Y).predict(X)
    invalid = np.where(np.arange(120)[:, None] == 70, np.nan, X)
    for arguments, settings, message in [
        ((X, Y[1:]), {}, r"shape \(120,\) or \(120, t\).*\(119, 2\)"),
        ((X, invalid[:, 0]), {}, "y contains NaN, first at row 70"),
        ((invalid, Y), {"cv": 4}, "X contains NaN, first at row 70"),
        ((X, np.array(["a"] * 120)), {}, "y must hold numbers"),
        ((X, Y), {"cv": 121}, "cv=121 exceeds n_samples"),
        ((X, Y), {"cv": [([0, 1], [500])]}, "indices of the 120 rows"),
        ((X, Y), {"df": 8} if isinstance(model, Ridge) else {"n_components": 8}, "=8 exceeds"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.set_params(**{"cv": None} | settings).fit(*arguments)
    np.testing.assert_array_equal(model.predict(X), before)


def test_plots_show_the_models_own_numbers(rng):
    X, y = draw_problem(rng, t=1)
    models = [clone(model).set_params(cv=4).fit(X, y) for model in MODELS]
    for line, model in zip(plot.shrinkage(*models).axes[0].lines, models, strict=False):
        np.testing.assert_array_equal(line.get_ydata(), model.shrinkage_factors_)
        curve = plot.validation_curve(model).axes[0].lines[0].get_ydata()
        np.testing.assert_allclose(np.sort(curve), np.sort(model.mse_path_.mean(1)))
    plt.close("all")
    with pytest.raises(ValueError, match="without cv"):
        plot.validation_curve(PCR().fit(X, y))


@pytest.mark.parametrize(
    "model", [PLSRegression(4), PCR(scale=True), Ridge(0.0, scale=True), PCR()]
)
def test_a_column_that_varies_only_by_rounding_is_constant(backend, dtype, rng, model):
    X = np.c_[Z := rng.standard_normal((200, 4)), np.full(200, 0.3)].astype(dtype)
    X[::2, 4] = np.nextafter(X[0, 4], 1, dtype=dtype)
    actual = backend.to_numpy(clone(model).fit(backend.to_device(X), Z.sum(1)).coef_)
    np.testing.assert_allclose(actual.ravel(), [1, 1, 1, 1, 0], atol=1e-4)


@pytest.mark.parametrize("d", [4, 40])
@pytest.mark.parametrize("unit", [1e9, 1e14, 1e20])
def test_a_column_in_huge_units_hides_no_other(backend, rng, unit, d):
    Z, units = rng.standard_normal((200, d)), np.r_[1, unit, unit**0.5, np.ones(d - 3)]
    model = PCR().fit(backend.to_device(Z * units), Z.sum(1))
    np.testing.assert_allclose(backend.to_numpy(model.coef_) * units, 1, rtol=1e-8)


@pytest.mark.parametrize("unit", [1e-170, 1e170])
def test_the_choice_does_not_depend_on_the_units_of_y(rng, unit):
    X, y = rng.standard_normal((2, 60, 5))
    y = y[:, 0] + X.sum(1)
    assert Ridge(cv=3).fit(X, y * unit).alpha_ == pytest.approx(Ridge(cv=3).fit(X, y).alpha_)


@pytest.mark.parametrize("cv", [StratifiedKFold(3), GroupKFold(3)])
def test_a_splitter_that_needs_more_than_x_gets_the_remedy(rng, cv):
    with pytest.raises(ValueError, match=r"list\(cv.split"):
        PCR(cv=cv).fit(rng.random((30, 3)), np.arange(30) % 2)
