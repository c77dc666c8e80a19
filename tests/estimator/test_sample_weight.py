"""In PCA and the latent models, a weight counts repeats of its row."""

import dask.array as da
import numpy as np
import pytest
import reference as ref
import sklearn
from scipy import sparse
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

import karhunen as k

SOLVERS = ["auto", "full", "covariance_eigh", "gram", "randomized"]


def draw_data(rng, shape):
    return ref.draw_clusters(rng, *shape) * np.linspace(2, 1, shape[1]) + 1


def compute_weighted_variances(X, weights, standardize=False):
    deviations = (X - np.average(X, 0, weights)) * np.sqrt(weights / (weights.sum() - 1))[:, None]
    deviations /= np.linalg.norm(deviations, axis=0) if standardize else 1
    return np.linalg.svd(deviations, compute_uv=False) ** 2


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("shape", [(260, 110), (130, 260)])
def test_pca_equals_that_of_the_repeated_rows(backend, dtype, rng, solver, shape):
    X, weights = draw_data(rng, shape).astype(dtype), rng.integers(4, size=shape[0])
    exact = k.PCA(4, svd_solver="full").fit(np.repeat(X, weights, 0).astype(np.float64))
    X[weights == 0] = np.nan
    model = k.PCA(4, svd_solver=solver).fit(
        backend.to_device(X), sample_weight=backend.to_device(weights)
    )
    ref.assert_eigenvalues(
        backend.to_numpy(model.explained_variance_), exact.explained_variance_, dtype
    )
    ref.assert_rounding(backend.to_numpy(model.mean_), exact.mean_, dtype)
    assert model.noise_variance_ == pytest.approx(exact.noise_variance_, rel=1e-4)
    assert model.n_samples_ == weights.sum()
    errors = backend.to_numpy(model._training_errors)
    np.testing.assert_allclose(errors, exact._training_errors, rtol=2e-2)


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("shape", [(300, 120), (120, 300)])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array, lambda X: da.from_array(X, 100)])
def test_fractional_weights_on_each_source(rng, shape, form, standardize):
    X, weights = draw_data(rng, shape) * (rng.random(shape) < 0.4), rng.exponential(size=shape[0])
    weights[::7] = 0
    exact = compute_weighted_variances(X, weights, standardize)
    for solver in ("auto", "randomized"):
        model = k.PCA(3, svd_solver=solver, standardize=standardize)
        scores = np.asarray(model.fit_transform(form(X), sample_weight=weights))
        ref.assert_eigenvalues(model.explained_variance_, exact[:3], np.float64)
        assert model.explained_variance_ratio_[0] == pytest.approx(exact[0] / exact.sum())
        np.testing.assert_allclose(weights @ scores**2 / (weights.sum() - 1), exact[:3], rtol=1e-7)


@pytest.mark.parametrize(
    "model", [k.ProbabilisticPCA(2, tol=1e-10), k.FactorAnalysis(2)], ids=["ppca", "factor"]
)
def test_latent_models(backend, rng, model):
    X, weights = draw_data(rng, (150, 8)), rng.integers(4, size=150)
    gaps = np.where(rng.random(X.shape) < 0.1, np.nan, X)
    for rows in (X, gaps) if hasattr(model, "impute") else (X,):
        exact = clone(model).fit(np.repeat(rows, weights, 0))
        actual = clone(model)
        scores = actual.fit_transform(backend.to_device(rows), sample_weight=weights)
        np.testing.assert_allclose(backend.to_numpy(scores), exact.transform(rows), atol=1e-4)
        assert actual.loglike_[-1] == pytest.approx(exact.loglike_[-1], rel=1e-9)
        assert actual.n_samples_ == exact.n_samples_


def test_weights_that_add_up_to_one(rng):
    X, weights = draw_data(rng, (50, 6)), rng.dirichlet(np.ones(50))
    exact = np.linalg.eigvalsh(np.cov(X.T, aweights=weights, ddof=0))[::-1]
    for model in (k.PCA(ddof=0), k.ProbabilisticPCA(5)):
        actual = model.fit(X, sample_weight=weights).explained_variance_
        np.testing.assert_allclose(actual, exact[: len(actual)])
        assert len(actual) >= 5
    with pytest.raises(ValueError, match="adds up to 1, and variances divide"):
        k.PCA().fit(X, sample_weight=weights)


def test_batches(rng):
    X, weights = draw_data(rng, (300, 7)), rng.exponential(size=300) * (np.arange(300) % 9 > 0)
    model = k.PCA()
    for part in np.array_split(np.arange(300), 11):
        model.partial_fit(X[part], sample_weight=weights[part])
    np.testing.assert_allclose(model.explained_variance_, compute_weighted_variances(X, weights))


@pytest.mark.parametrize("model", [k.PCA(2), k.ProbabilisticPCA(), k.FactorAnalysis()])
def test_bad_weights_leave_the_earlier_fit(rng, model):
    X = draw_data(rng, (200, 8))
    before = model.fit(X).transform(X)
    ones = np.ones(200)
    for weights, message in [
        (np.r_[ones[1:], -1], "not negative, and is -1 at row 199"),
        (np.r_[np.nan, ones[1:]], "finite"),
        (0 * ones, "zero for every row"),
        (ones[1:], r"shape \(200,\)"),
        (ones.astype(str), "numbers only"),
        (np.eye(200)[0], "1 sample"),
        (1e300 * ones, "Divide it by its mean"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.fit(X, sample_weight=weights)
    np.testing.assert_array_equal(model.transform(X), before)
    X[[2, 30]] = np.inf
    with pytest.raises(ValueError, match="first at row 30,"):
        model.fit(X, sample_weight=np.arange(200) > 9)


def test_single_rows_with_counts_and_batches_that_weigh_too_little(rng):
    X, counts = draw_data(rng, (30, 4)), np.r_[1, rng.integers(3, size=29)]
    model = k.PCA()
    for row, count in zip(X, counts, strict=True):
        model.partial_fit(row[None], sample_weight=[count])
    np.testing.assert_allclose(model.explained_variance_, compute_weighted_variances(X, counts))
    with pytest.raises(ValueError, match="adds up to 1, and variances divide"):
        k.PCA().partial_fit(X, sample_weight=1 / 30)


@pytest.mark.skipif(
    "enable_metadata_auto_requests" not in sklearn.get_config(), reason="needs scikit-learn 1.10"
)
@pytest.mark.parametrize(
    "model",
    [
        k.PCA(2),
        k.ProbabilisticPCA(2),
        k.FactorAnalysis(1),
        k.PCR(2),
        k.PLSRegression(2),
        k.Ridge(),
        make_pipeline(k.PCA(2), k.Ridge()),
        make_pipeline(k.FactorAnalysis(1), k.Ridge()),
    ],
    ids=repr,
)
def test_metadata_routing_passes_weights_without_a_request(rng, model):
    X = rng.standard_normal((90, 5)) + 2 * rng.standard_normal((90, 1))
    y, weights = X[:, 0] ** 2, rng.integers(1, 5, len(X))
    expected = clone(model).fit(np.repeat(X, weights, 0), np.repeat(y, weights))
    with sklearn.config_context(enable_metadata_routing=True):
        search = GridSearchCV(model, {}, cv=2, error_score="raise").fit(X, y, sample_weight=weights)
    assert search.best_estimator_.score(X, y) == pytest.approx(expected.score(X, y), rel=1e-6)
