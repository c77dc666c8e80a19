"""Extreme values, such as fill values, must not erase what the other rows determine."""

import numpy as np
import pytest
import scipy.sparse
from scipy.special import softmax
from sklearn import decomposition, linear_model
from sklearn.base import clone
from sklearn.model_selection import cross_val_score

from karhunen import (
    PCA,
    PCR,
    ClassicalMDS,
    FactorAnalysis,
    KernelPCA,
    NystromKernelPCA,
    PLSRegression,
    ProbabilisticPCA,
    Ridge,
    select_rank,
)

COEFFICIENTS = np.array([1.0, -2, 3, -4, 2])
SOLVERS = ["auto", "full", "covariance_eigh", "gram", "randomized"]
REGRESSIONS = [Ridge(1e-3), PCR(5), PLSRegression(5), PLSRegression(5, scale=False)]
LOCATIONS = {"a row": (0,), "a tenth of the rows": (slice(3, None, 10),), "an entry": (3, 2)}
TALL, WIDE = (400, 7), (40, 600)
every_location = pytest.mark.parametrize("location", LOCATIONS)
every_regression = pytest.mark.parametrize("model", REGRESSIONS, ids=repr)


def draw_with_fill_values(rng, shape, location="a row", fill=99999999):
    """float32 X, the y of its first five columns before the fill, and the ordinary rows."""
    X = rng.standard_normal(shape).astype(np.float32)
    X[:, :5] *= [60, 40, 25, 15, 10]
    y, is_ordinary = X[:, :5] @ COEFFICIENTS, np.ones(len(X), bool)
    X[LOCATIONS[location]] = fill
    is_ordinary[LOCATIONS[location][0]] = False
    return X, y, is_ordinary


def assert_equals_float64(model, X, scores, get=np.asarray):
    centred = X - X.mean(axis=0, dtype=np.float64)
    U, S, _ = np.linalg.svd(centred, full_matrices=False)
    np.testing.assert_allclose(get(model.singular_values_), S[:4], rtol=1e-4)
    np.testing.assert_allclose(abs(get(scores))[:, 1:], abs(U * S)[:, 1:4], atol=0.05)
    assert model.noise_variance_ == pytest.approx(
        np.sum(S[4:] ** 2) / (len(X) - 1) / (X.shape[1] - 4), rel=1e-3
    )


@pytest.mark.parametrize("shape", [TALL, WIDE])
@pytest.mark.parametrize("solver", SOLVERS)
def test_every_solver_resolves_the_ordinary_rows(backend, rng, solver, shape):
    X = draw_with_fill_values(rng, shape)[0]
    model = PCA(4, svd_solver=solver).fit(backend.to_device(X))
    scores = model.transform(backend.to_device(X))
    assert_equals_float64(model, X, scores, lambda x: backend.to_numpy(x, np.float32))


@every_location
@pytest.mark.parametrize("fill", [-9999, 99999999, 1e11])
@pytest.mark.parametrize("shape", [TALL, WIDE, (20_000, 12)])
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_any_fill_in_any_location(rng, form, shape, fill, location):
    X, model = draw_with_fill_values(rng, shape, location, fill)[0], PCA(4)
    assert_equals_float64(model, X, model.fit_transform(form(X)))


@pytest.mark.parametrize("shape", [TALL, WIDE])
@pytest.mark.parametrize(("order", "cuts"), [(1, [10, 25]), (-1, [10, 25]), (1, [1, 39])], ids=str)
def test_the_extreme_row_may_come_in_the_first_or_the_last_batch(rng, shape, order, cuts):
    X, model = draw_with_fill_values(rng, shape)[0], PCA(4)
    for batch in np.split(X, cuts)[::order]:
        model.partial_fit(batch)
    assert_equals_float64(model, X, model.transform(X))


@pytest.mark.parametrize("shape", [TALL, WIDE])
@pytest.mark.parametrize("position", [2, 20, 39])
def test_the_extreme_row_may_be_a_batch_of_its_own(backend, rng, shape, position):
    X, model = np.roll(draw_with_fill_values(rng, shape)[0], position, axis=0), PCA(4)
    for batch in filter(len, np.split(X, [position, position + 1])):
        model.partial_fit(backend.to_device(batch))
    scores = model.transform(backend.to_device(X))
    assert_equals_float64(model, X, scores, lambda x: backend.to_numpy(x, np.float32))


@pytest.mark.parametrize("position", [2, 11])
def test_the_extreme_row_may_come_in_a_stream_of_single_rows(rng, position):
    X, model = np.roll(draw_with_fill_values(rng, (12, 7))[0], position, axis=0), PCA(4)
    for row in X:
        model.partial_fit(row[None, :])
    assert_equals_float64(model, X, model.transform(X))


@pytest.mark.parametrize("count", [1, 5])
def test_a_batch_too_extreme_for_float64_is_refused_and_changes_nothing(backend, dtype, rng, count):
    model = PCA(3).partial_fit(backend.to_device(rng.standard_normal(TALL), dtype))
    with pytest.raises(ValueError, match="fill values"):
        model.partial_fit(backend.to_device(np.full((count, TALL[1]), 1e20), dtype))
    assert model.n_samples_ == TALL[0]


@pytest.mark.parametrize("fill", [-9999, 99999999, 1e9])
def test_em_finds_the_noise_with_an_extreme_row(backend, rng, fill):
    X = rng.standard_normal((400, 2)) @ rng.normal(0, 2, (2, 8)) + rng.normal(0, 0.1, (400, 8))
    X[0] = fill
    X = X.astype(np.float32)
    variances = np.linalg.svd(X - X.mean(axis=0, dtype=float), compute_uv=False) ** 2 / len(X)
    X[5, 1] = np.nan
    model = ProbabilisticPCA(3).fit(backend.to_device(X))
    np.testing.assert_allclose(
        backend.to_numpy(model.explained_variance_), variances[:3], rtol=1e-2
    )
    assert model.noise_variance_ == pytest.approx(variances[3:].mean(), rel=1e-2)


@pytest.mark.parametrize("fill", [1e12, 1e20, 9.97e36])
def test_em_refuses_rows_too_extreme_for_float64(backend, dtype, rng, fill):
    X = draw_with_fill_values(rng, TALL, fill=fill)[0]
    X[rng.random(TALL) < 0.2] = np.nan
    with pytest.raises(ValueError, match="fill values"):
        ProbabilisticPCA(3).fit(backend.to_device(X, dtype))


@every_location
@pytest.mark.parametrize("make", [PCA, ProbabilisticPCA])
def test_densities_of_the_ordinary_rows(backend, rng, make, location):
    X, _, is_ordinary = draw_with_fill_values(rng, TALL, location)
    centred = X - X.mean(axis=0, dtype=np.float64)
    _, S, Vh = np.linalg.svd(centred, full_matrices=False)
    variances = S**2 / (len(X) - (make is PCA))
    variances[4:] = variances[4:].mean()
    terms = (centred[is_ordinary] @ Vh.T) ** 2 / variances + np.log(2 * np.pi * variances)
    actual = make(4).fit(backend.to_device(X)).score_samples(backend.to_device(X[is_ordinary]))
    np.testing.assert_allclose(
        backend.to_numpy(actual, np.float32), -terms.sum(axis=1) / 2, rtol=1e-4
    )


@every_location
@pytest.mark.parametrize("shape", [TALL, WIDE])
def test_euclidean_scaling_resolves_the_ordinary_rows(backend, rng, shape, location):
    X = draw_with_fill_values(rng, shape, location)[0]
    U, S, _ = np.linalg.svd(X - X.mean(axis=0, dtype=np.float64), full_matrices=False)
    model = ClassicalMDS(4, full_spectrum=True).fit(backend.to_device(X))
    for eigenvalues in (model.eigenvalues_, model.spectrum_[:4]):
        np.testing.assert_allclose(backend.to_numpy(eigenvalues), S[:4] ** 2, rtol=1e-4)
    for points in (model.embedding_, model.transform(backend.to_device(X))):
        actual = backend.to_numpy(points, np.float32)
        np.testing.assert_allclose(abs(actual)[:, 1:], abs(U * S)[:, 1:4], atol=0.05)


@pytest.mark.parametrize("n_landmarks", [20, 399])
def test_euclidean_scaling_with_the_extreme_row_among_the_landmarks_or_not(rng, n_landmarks):
    X = draw_with_fill_values(rng, TALL)[0]
    S = np.linalg.svd(X - X.mean(axis=0, dtype=np.float64), compute_uv=False)
    model = ClassicalMDS(7, n_landmarks=n_landmarks).fit(X)
    assert (0 in model.landmark_indices_) == (n_landmarks == 399)
    np.testing.assert_allclose(model.eigenvalues_, S**2, rtol=1e-4)


def test_standardising_and_missing_values_with_an_extreme_row(rng):
    X = draw_with_fill_values(rng, TALL)[0]
    scaled = X / X.std(axis=0, ddof=1, dtype=np.float64)
    expected = decomposition.PCA(4, svd_solver="full").fit(scaled).explained_variance_
    actual = PCA(4, standardize=True).fit(X).explained_variance_
    np.testing.assert_allclose(actual, expected, rtol=1e-4)
    expected = decomposition.PCA(4, svd_solver="full").fit(X.astype(float)).explained_variance_
    X[5, 6] = np.nan  # In a column of little variance, so that it hardly moves the answer.
    actual = ProbabilisticPCA(4).fit(X).explained_variance_
    np.testing.assert_allclose(actual, expected * (1 - 1 / len(X)), rtol=1e-3)


@every_regression
@pytest.mark.parametrize("location", ["a row", "a tenth of the rows"])
def test_regressions_find_the_coefficients(backend, rng, model, location):
    X, y, is_ordinary = draw_with_fill_values(rng, (1000, 5), location)
    model = clone(model).fit(backend.to_device(X), backend.to_device(y, np.float32))
    np.testing.assert_allclose(backend.to_numpy(model.coef_).ravel(), COEFFICIENTS, rtol=1e-3)
    expected = linear_model.Ridge(0, solver="svd").fit(X.astype(float), y)
    rest = X[is_ordinary]
    predicted = backend.to_numpy(model.predict(backend.to_device(rest)), np.float32)
    np.testing.assert_allclose(predicted, expected.predict(rest.astype(float)), atol=0.02)
    assert model.score(backend.to_device(rest), backend.to_device(y[is_ordinary])) > 0.999


@every_location
def test_wide_regressions(rng, location):
    X, y, is_ordinary = draw_with_fill_values(rng, WIDE, location)
    U, S, _ = np.linalg.svd(X - X.mean(axis=0, dtype=np.float64), full_matrices=False)
    factors = {Ridge(500): S**2 / (S**2 + 500), PCR(5): np.arange(len(S)) < 5}
    for model, factor in factors.items():
        expected = y.mean() + U @ (factor * (U.T @ (y - y.mean())))
        predicted = model.fit(X, y).predict(X[is_ordinary])
        np.testing.assert_allclose(predicted, expected[is_ordinary], atol=0.05)


@every_regression
@pytest.mark.parametrize("fill", [1e20, 9.97e36])
def test_one_column_may_have_any_fill_in_a_regression(rng, model, fill):
    X, y, is_ordinary = draw_with_fill_values(rng, (1000, 5), "an entry", fill)
    scaled = X / X.std(axis=0, dtype=np.float64)
    expected = linear_model.LinearRegression().fit(scaled, y).predict(scaled[is_ordinary])
    np.testing.assert_allclose(clone(model).fit(X, y).predict(X[is_ordinary]), expected, atol=0.02)


def test_cross_validation_equals_refitting_in_float64(backend, rng):
    X, y, _ = draw_with_fill_values(rng, (1000, 5), "a tenth of the rows")
    y += rng.normal(0, 20, len(y))
    peer = linear_model.Ridge(1, solver="svd")
    expected = -cross_val_score(peer, X.astype(float), y, scoring="neg_mean_squared_error")
    for model in (Ridge(alphas=[1e9, 1], cv=5), PCR(cv=5), PLSRegression(5, cv=5)):
        errors = backend.to_numpy(model.fit(backend.to_device(X), backend.to_device(y)).mse_path_)
        np.testing.assert_allclose(errors[errors.mean(axis=1).argmin()], expected, rtol=1e-3)


@pytest.mark.parametrize("fill", [-99999, 99999999])
@pytest.mark.parametrize("location", ["a row", "an entry"])
@pytest.mark.parametrize("model", [Ridge(cv=5), PCR(cv=2), PLSRegression(5, cv=5)], ids=repr)
def test_a_held_out_extreme_row_does_not_decide_cv(backend, dtype, rng, model, location, fill):
    X, y, is_ordinary = draw_with_fill_values(rng, (1000, 5), location, fill)
    model = clone(model).fit(backend.to_device(X, dtype), backend.to_device(y, dtype))
    best = linear_model.Ridge(0, solver="svd").fit(X.astype(float), y)
    expected = best.score(X[is_ordinary].astype(float), y[is_ordinary])
    actual = model.score(
        backend.to_device(X[is_ordinary], dtype), backend.to_device(y[is_ordinary], dtype)
    )
    assert actual == pytest.approx(expected, abs=1e-3)


def test_cv_warns_if_every_fold_holds_out_an_extreme_row(rng):
    X, y, _ = draw_with_fill_values(rng, (1000, 5))
    with pytest.warns(UserWarning, match="fill values") as caught:
        Ridge(cv=[(np.arange(200, 1000), np.arange(200))]).fit(X, y)
    assert caught[0].filename == __file__


def test_cv_counts_every_fold_of_sorted_peaks(rng):
    X = make_peaks(rng)
    model = Ridge(cv=5).fit(X, np.linspace(0, 1, len(X)))
    assert model.alpha_ == model.alphas_[model.mse_path_.mean(axis=1).argmin()]


def make_peaks(_, last=1):
    return np.exp(-((np.linspace(0, last, 400)[:, None] - np.linspace(0, 1, 60)) ** 2) / 0.0018)


def draw_probabilities(rng, lead=0):
    return softmax(25 * rng.standard_normal((500, 10)) + lead * np.eye(10)[0], axis=1)


def draw_one_hot(rng, frequencies=(0.4, 0.3, 0.3)):
    return np.eye(3)[rng.choice(3, 500, p=frequencies)]


TAILS = {
    "peaks": make_peaks,
    "tall peaks": lambda rng: 1e15 * make_peaks(rng),
    "mostly blank spectra": lambda rng: 1e4 * make_peaks(rng, last=3),
    "blank spectra first": lambda rng: 1e4 * make_peaks(rng, last=3)[::-1],
    "probabilities": draw_probabilities,
    "probabilities of one usual class": lambda rng: draw_probabilities(rng, lead=100),
    "dummies and p-values": lambda rng: np.c_[draw_one_hot(rng), 10 ** -rng.uniform(0, 40, 500)],
    "rounded dummies": lambda rng: (
        draw_one_hot(rng, (0.9, 0.05, 0.05)) + rng.normal(0, 1e-17, (500, 3))
    ),
}


@pytest.mark.parametrize("kind", TAILS)
def test_tails_near_0_are_not_fill_values(backend, dtype, rng, kind):
    X = TAILS[kind](rng)
    data, y = backend.to_device(X, dtype), backend.to_device(X[:, 0], dtype)
    expected = np.linalg.eigvalsh(np.cov(X.T))[::-1]
    streamed = PCA()
    for batch in np.array_split(X, 4):
        streamed.partial_fit(backend.to_device(batch, dtype))
    for model in (PCA().fit(data), streamed):
        np.testing.assert_allclose(
            backend.to_numpy(model.explained_variance_),
            expected,
            atol=100 * np.finfo(dtype).eps * expected[0],
        )
    assert Ridge(0).fit(data, y).score(data, y) > 0.999


def draw_dependent_with_fill(rng, column):
    X = rng.standard_normal((1000, 6)).astype(np.float32)
    X[0, column] = -9999
    X[:, 5] = X[:, :3].sum(axis=1)
    return X


DEPENDENT = {
    "probabilities": draw_probabilities,
    "probabilities of one usual class": lambda rng: draw_probabilities(rng, lead=100),
    "a fill outside the sum": lambda rng: draw_dependent_with_fill(rng, 4),
    "a fill in the sum": lambda rng: draw_dependent_with_fill(rng, 0),
    "a fill, far from 0": lambda rng: draw_dependent_with_fill(rng, 4) + np.float32(300),
}


@pytest.mark.parametrize("kind", DEPENDENT)
def test_float32_rounding_does_not_become_a_direction(backend, rng, kind):
    X = backend.to_device(DEPENDENT[kind](rng), np.float32)
    n, d = X.shape
    for cv in (None, 3):
        model = PCR(cv=cv).fit(X, backend.to_device(rng.standard_normal(n)))
        assert model.rank_ == d - 1
    for model in (*(PCA(svd_solver=s).fit(X) for s in SOLVERS), PCA().partial_fit(X)):
        assert np.count_nonzero(backend.to_numpy(model.singular_values_)) == d - 1


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_column_of_float32_rounding_stays_constant_with_a_fill(rng, solver):
    X, y, _ = draw_with_fill_values(rng, TALL)
    X[:, 6] = rng.choice([np.float32(0.3), np.nextafter(np.float32(0.3), np.float32(1))], len(X))
    model = PCA(4, svd_solver=solver, standardize=True, constant_columns="ignore").fit(X)
    assert not model.components_[:, 6].any()
    assert PCR(scale=True).fit(X, y).coef_[6] == 0


@pytest.mark.parametrize(("units", "fill"), [(1e-12, -9999), ([1, 1, 1, 1, 1, 1, 1e10], 1e20)])
def test_a_fill_is_refused_in_any_units(rng, units, fill):
    X = rng.standard_normal(TALL) * units
    X[0] = fill
    with pytest.raises(ValueError, match="fill values"):
        PCA(4).fit(X)


@pytest.mark.parametrize("fill", [1e20, 9.97e36])
@pytest.mark.parametrize("shape", [TALL, WIDE])
@pytest.mark.parametrize(
    "model",
    [
        *(PCA(4, svd_solver=s) for s in SOLVERS),
        ProbabilisticPCA(4),
        ClassicalMDS(4),
        PCR(cv=5),
        *REGRESSIONS,
    ],
    ids=repr,
)
def test_rows_too_extreme_for_float64_are_refused(dtype, rng, model, shape, fill):
    X, y, _ = draw_with_fill_values(rng, shape, "a tenth of the rows", fill)
    with pytest.raises(ValueError, match="fill values"):
        clone(model).fit(X.astype(dtype), y)


@pytest.mark.parametrize("location", ["a row", "an entry"])
def test_the_rank_is_that_of_the_ordinary_rows(backend, rng, location):
    X = rng.standard_normal((200, 2)) @ rng.standard_normal((2, 30)) + rng.normal(0, 0.5, (200, 30))
    X[LOCATIONS[location]] = 99999999
    assert select_rank(backend.to_device(X, np.float32), n_permutations=19).rank == 2


@pytest.mark.parametrize("shape", [(100, 3000), (3000, 20)])
@pytest.mark.parametrize("entries", [([0, 1], 0), (0, [0, 1])], ids=["column", "row"])
@pytest.mark.parametrize(
    "call",
    [*(PCA(2, svd_solver=s).fit for s in SOLVERS), PCA(2).partial_fit, select_rank],
    ids=[*SOLVERS, "partial_fit", "select_rank"],
)
def test_the_largest_float_is_refused_in_either_shape(rng, call, entries, shape):
    X = rng.standard_normal(shape)
    X[entries] = np.finfo(float).max
    with pytest.raises(ValueError, match="overflow float64"):
        call(X)


PATTERNS = {
    "five cells of a 0/1 column": (slice(5), slice(1)),
    "60% of a column": (slice(240), slice(1)),
    "60% of two columns": (slice(240), slice(2)),
    "60% of the rows": (slice(240), slice(None)),
    "all rows but ten": (slice(10, None), slice(None)),
    "the first row": (slice(1), slice(None)),
    "two cells of the first row": (slice(1), slice(2)),
}
every_pattern = pytest.mark.parametrize("pattern", PATTERNS)


def make_filled(rng, pattern, fill):
    """Return float32 X, whose first column is 0 or 1, and its variances after the first.

    They are the limits for an infinite fill: the filled rows' indicator is regressed out of the
    other entries, and the direction of the filled columns is projected out.
    """
    X = (rng.standard_normal(TALL) * np.arange(TALL[1])).astype(np.float32)
    X[:, 0] = rng.random(len(X)) < 0.02
    mask = np.zeros(TALL)
    mask[PATTERNS[pattern]] = 1
    design = np.c_[np.ones(len(X)), mask[:, 0]]
    residuals = X * (1 - mask) - design @ np.linalg.lstsq(design, X * (1 - mask))[0]
    direction = mask.max(axis=0) / np.linalg.norm(mask.max(axis=0))
    residuals -= np.outer(residuals @ direction, direction)
    X[PATTERNS[pattern]] = fill
    return X, np.linalg.svd(residuals, compute_uv=False) ** 2 / (len(X) - 1)


@every_pattern
@pytest.mark.parametrize("solver", SOLVERS)
def test_any_pattern_of_resolvable_fill_values_keeps_the_variances(backend, rng, solver, pattern):
    X, expected = make_filled(rng, pattern, 99999999)
    model = PCA(3, svd_solver=solver).fit(backend.to_device(X))
    np.testing.assert_allclose(
        backend.to_numpy(model.explained_variance_)[1:], expected[:2], rtol=1e-3
    )
    noise = PCA(1, svd_solver=solver).fit(backend.to_device(X)).noise_variance_
    assert noise == pytest.approx(expected.sum() / (TALL[1] - 1), rel=1e-3)


@every_pattern
@pytest.mark.parametrize(
    "model",
    [
        *(PCA(count, svd_solver=solver) for solver in SOLVERS[1:] for count in (1, 3)),
        ProbabilisticPCA(3),
        ClassicalMDS(3),
        KernelPCA(None, kernel="linear"),
        KernelPCA(3, kernel="poly", degree=2, gamma=1e-20),
        NystromKernelPCA(3, kernel="linear", random_state=0),
    ],
    ids=repr,
)
def test_any_pattern_of_unresolvable_fill_values_is_an_error(dtype, rng, model, pattern):
    X = make_filled(rng, pattern, 1e20)[0].astype(dtype)
    with pytest.raises(ValueError, match=r"Column \d of X .* has extreme values"):
        clone(model).fit(X)


@pytest.mark.parametrize("pattern", ["60% of two columns", "60% of the rows", "all rows but ten"])
@pytest.mark.parametrize(
    "model", [PCA(standardize=True), FactorAnalysis(2), *REGRESSIONS], ids=repr
)
def test_scaling_the_columns_does_not_hide_a_majority_of_fill_values(rng, model, pattern):
    X = make_filled(rng, pattern, 1e20)[0]
    X[-9:, 0] = np.where(X[-9:, 0] > 1, X[-9:, 0], 1)  # The column varies in the ordinary rows.
    with pytest.raises(ValueError, match="extreme values"):
        clone(model).fit(X, rng.standard_normal(len(X)))


@every_pattern
def test_em_refuses_any_pattern_of_unresolvable_fill_values(backend, rng, pattern):
    X = make_filled(rng, pattern, 1e20)[0]
    X[7, -1] = np.nan
    with pytest.raises(ValueError, match="extreme values"):
        ProbabilisticPCA(3).fit(backend.to_device(X))


@every_pattern
@pytest.mark.parametrize("batch_count", [1, 8])
def test_a_stream_that_is_read_after_each_batch_keeps_the_variances(rng, pattern, batch_count):
    X, expected = make_filled(rng, pattern, 99999999)
    model = PCA(3)
    for batch in np.split(X, batch_count):
        variances = model.partial_fit(batch).explained_variance_
    np.testing.assert_allclose(variances[1:], expected[:2], rtol=1e-3)


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("is_read", [False, True])
@pytest.mark.parametrize("fill_index", [0, 1, 2])
def test_a_fill_among_the_first_single_rows_is_refused_in_time(
    backend, dtype, rng, fill_index, is_read, standardize
):
    X, model = rng.standard_normal((3, 7)), PCA(3, standardize=standardize)
    X[fill_index] = 1e20
    for row in X[:2]:
        model.partial_fit(backend.to_device(row[None, :], dtype))
        assert not is_read or model.components_.shape[1] == 7
    with pytest.raises(ValueError, match="extreme values"):
        model.partial_fit(backend.to_device(X[2:], dtype))
    assert (model.n_samples_, model.n_components_) == (2, 2)


def test_a_batch_of_fill_values_is_refused_when_it_is_the_majority(rng):
    model = PCA(3).partial_fit(rng.standard_normal((10, 7)))
    with pytest.raises(ValueError, match="extreme values"):
        model.partial_fit(np.full(TALL, 1e20))


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_column_in_huge_units_is_resolved_or_refused(backend, rng, solver):
    X = rng.standard_normal(TALL) * np.arange(1, 8)
    design = np.c_[np.ones(len(X)), X[:, 0]]
    residuals = X[:, 1:] - design @ np.linalg.lstsq(design, X[:, 1:])[0]
    model = PCA(3, svd_solver=solver).fit(backend.to_device(X * [1e8, *[1] * 6], np.float32))
    expected = np.linalg.svd(residuals, compute_uv=False)[:2]
    np.testing.assert_allclose(backend.to_numpy(model.singular_values_)[1:], expected, rtol=1e-4)
    X[:, 0] *= 1e20
    with pytest.raises(ValueError, match=r"Column 0 .* of column 1.*standardise"):
        model.fit(backend.to_device(X))
    standardised = model.set_params(standardize=True).fit(backend.to_device(X)).explained_variance_
    expected = np.linalg.eigvalsh(np.corrcoef(X.T))[:-4:-1]
    np.testing.assert_allclose(backend.to_numpy(standardised), expected, rtol=1e-6)


def test_a_given_covariance_with_a_column_in_huge_units_is_refused():
    with pytest.raises(ValueError, match="Column 0"):
        ProbabilisticPCA(2).fit_covariance(np.diag([1e40, 4, 3, 2]), 100)


def test_a_wide_stream_measures_the_noise_after_one_huge_component(rng):
    X = rng.standard_normal((600, 300))
    X[:, 0] *= 1e9
    expected = np.sum(np.linalg.svd(X - X.mean(axis=0), compute_uv=False)[1:] ** 2) / 599 / 299
    assert PCA(1).partial_fit(X).noise_variance_ == pytest.approx(expected, rel=1e-6)


NULL_DIRECTIONS = {
    "a residue column": lambda rng: rng.standard_normal((200, 3)) * [1e3, 1, 1e-14],
    "levels that differ by rounding": lambda rng: np.c_[
        draw_one_hot(rng), rng.choice([0, 30, 100 * (0.1 + 0.2)], 500, p=[0.1, 0.45, 0.45])
    ],
    "timestamps and dummies": lambda rng: np.c_[draw_one_hot(rng), 1.7e12 + 3e10 * rng.random(500)],
}


@pytest.mark.parametrize("kind", NULL_DIRECTIONS)
def test_a_direction_with_no_variance_is_not_an_error(rng, kind):
    X = NULL_DIRECTIONS[kind](rng)
    assert np.count_nonzero(PCA().fit(X).singular_values_) == X.shape[1] - 1


@pytest.mark.parametrize("kind", TAILS)
def test_tails_may_be_streamed_and_read_row_by_row(dtype, rng, kind):
    X, model = TAILS[kind](rng)[::5], PCA()
    for row in X.astype(dtype):
        variances = model.partial_fit(row[None, :]).explained_variance_
    expected = np.linalg.eigvalsh(np.cov(X.T))[::-1]
    np.testing.assert_allclose(variances, expected, atol=100 * np.finfo(dtype).eps * expected[0])
