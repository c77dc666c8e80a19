import importlib

import numpy as np
import pandas as pd
import pytest
import reference as ref
import sklearn.decomposition
from scipy import stats
from sklearn.datasets import load_wine

from karhunen import PCA, KernelPCA, NystromKernelPCA


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize("n_components", [None, 3, 0.8, "mle"])
def test_it_matches_scikit_learn(rng, n_components, whiten):
    X, new = np.split(ref.draw_clusters(rng, 340, 12, cluster_count=5) + 2, [300])
    model = PCA(n_components, whiten=whiten).fit(X)
    reference = sklearn.decomposition.PCA(n_components, whiten=whiten, svd_solver="full").fit(X)
    for name in (name for name in vars(reference) if name.endswith("_")):
        np.testing.assert_allclose(getattr(model, name), getattr(reference, name), atol=1e-10)
    scores = reference.transform(new)
    np.testing.assert_allclose(model.transform(new), scores, atol=1e-10)
    np.testing.assert_allclose(model.inverse_transform(scores), reference.inverse_transform(scores))
    reference.whiten = False  # With it, scikit-learn's covariance is not the data's.
    np.testing.assert_allclose(model.get_covariance(), reference.get_covariance(), atol=1e-10)
    np.testing.assert_allclose(model.score_samples(new), reference.score_samples(new))


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("k", [0, 2, 6])
def test_the_gaussian_model(backend, dtype, rng, k, standardize):
    X, new = np.split((ref.draw_clusters(rng, 230, 6) * np.arange(1, 7) + 9).astype(dtype), [200])
    model = PCA(k, standardize=standardize).fit(backend.to_device(X))
    X, data = X.astype(np.float64), backend.to_device(new)
    scale = X.std(0, ddof=1) if standardize else np.ones(6)
    values, vectors = np.linalg.eigh(np.cov((X / scale).T))
    values[: 6 - k] = values[: 6 - k].sum() / max(6 - k, 1)
    covariance = (vectors * values @ vectors.T) * np.outer(scale, scale)
    deviations, discarded = new - X.mean(0), vectors[:, : 6 - k]
    residuals = deviations / scale @ discarded @ discarded.T
    densities = stats.multivariate_normal(X.mean(0), covariance).logpdf(new)
    for actual, expected in (
        (model.get_covariance(), covariance),
        (model.get_precision(), np.linalg.inv(covariance)),
        (model.score_samples(data), densities),
        (
            model.mahalanobis(data),
            np.vecdot(deviations, np.linalg.solve(covariance, deviations.T).T) ** 0.5,
        ),
        (model.reconstruction_error(data), (residuals**2).sum(1)),
        (model.inverse_transform(model.transform(data)), new - residuals * scale),
    ):
        ref.assert_rounding(backend.to_numpy(actual, dtype), expected, dtype)
    assert model.score(data) == pytest.approx(densities.mean(), rel=1e-5)


def test_an_outlier_is_off_the_subspace_not_far_along_it(backend, dtype, rng):
    X = rng.standard_normal((2000, 1)) * [3, 3] + 0.1 * rng.standard_normal((2000, 2))
    model = PCA(1).fit(backend.to_device(X, dtype))
    assert backend.to_numpy(
        model.is_outlier(backend.to_device([[20, 20], [1, -1]], dtype)), bool
    ).tolist() == [0, 1]
    # A training row's error is a little under the left-out error that sets the threshold.
    assert 95 <= backend.to_numpy(model.is_outlier(backend.to_device(X, dtype), 0.95)).sum() <= 100


@pytest.mark.parametrize(("n", "d"), [(200, 100), (100, 1000)])
def test_is_outlier_flags_few_clean_new_rows_after_a_small_fit(backend, dtype, rng, n, d):
    axes = np.linalg.qr(rng.standard_normal((d, 10)))[0].T
    X = rng.normal(0, 10, (n + 1000, 10)) @ axes + rng.standard_normal((n + 1000, d))
    model = PCA(10).fit(backend.to_device(X[:n], dtype))
    assert backend.to_numpy(model.is_outlier(backend.to_device(X[n:], dtype))).mean() < 0.04
    assert (
        0.3 < backend.to_numpy(model.is_outlier(backend.to_device(X[n:], dtype), 0.5)).mean() < 0.7
    )


@pytest.mark.parametrize("ddof", [0, 1])
def test_the_outlier_threshold_is_near_that_of_actual_refits(rng, ddof):
    X, new = np.split(rng.standard_normal((2060, 30)), [60])
    left_out = [PCA(8).fit(np.delete(X, i, axis=0)).reconstruction_error(X)[i] for i in range(60)]
    model = PCA(8, ddof=ddof).fit(X)
    threshold = model.reconstruction_error(new)[model.is_outlier(new, 0.7)].min()
    assert threshold == pytest.approx(np.quantile(left_out, 0.7), rel=0.05)
    assert threshold > 1.3 * np.quantile(model.reconstruction_error(X), 0.7)


def test_is_outlier_raises_without_noise_or_training_errors(rng):
    X = rng.random((9, 3))
    with pytest.raises(ValueError, match="requires noise_variance_ > 0"):
        PCA().fit(X).is_outlier(X)
    with pytest.raises(ValueError, match="partial_fit"):
        PCA(1).partial_fit(X).is_outlier(X)


def test_repeated_calls_change_nothing(backend, dtype, rng):
    X = backend.to_device(ref.draw_clusters(rng, 50, 4), dtype)
    model = PCA(3, whiten=True).fit(X)
    components, first = backend.to_numpy(model.components_), backend.to_numpy(model.transform(X))
    model.inverse_transform(backend.to_device(first, dtype)), model.score(X), model.get_precision()
    np.testing.assert_array_equal(backend.to_numpy(model.transform(X)), first)
    np.testing.assert_array_equal(backend.to_numpy(model.components_), components)


def test_a_flipped_component_flips_its_scores(rng):
    X = ref.draw_clusters(rng, 50, 4)
    model = PCA(2).fit(X)
    before = model.transform(X)
    model.components_[1] *= -1
    np.testing.assert_allclose(model.transform(X), before * [1, -1])


def test_integer_labels_are_names_too(rng):
    frame = pd.DataFrame(rng.random((9, 3)))
    model = PCA(2).fit(frame)
    np.testing.assert_array_equal(model.transform(frame[[2, 0, 1]]), model.transform(frame))


def test_standardised_loadings_are_correlations_and_the_summary_names_them():
    wine = load_wine(as_frame=True).data
    model = PCA(2, standardize=True)
    correlations = np.corrcoef(wine.T, model.fit_transform(wine).T)[:13, 13:]
    np.testing.assert_allclose(model.loadings_, correlations)
    assert "36.2%       36.2%  flavanoids +0.42, total_phenols +0.39" in str(model.summary())
    assert pd.DataFrame(model.summary().table()).cumulative_share[1] == pytest.approx(
        0.554, abs=1e-3
    )


@pytest.mark.parametrize("solver", ["full", "covariance_eigh", "gram", "randomized"])
def test_a_constant_column_is_refused_by_name_only_when_standardising(dtype, rng, solver):
    frame = pd.DataFrame({"a": rng.random(9001), "year": 2024.1, "b": rng.random(9001)}).astype(
        dtype
    )
    frame = frame[:300] if solver == "gram" else frame
    assert PCA(3, svd_solver=solver).fit(frame).explained_variance_[2] == 0
    with pytest.raises(ValueError, match=r"constant column\(s\) 'year'\."):
        PCA(2, svd_solver=solver, standardize=True).fit(frame)


@pytest.mark.parametrize("library", ["pandas", "polars"])
@pytest.mark.parametrize("estimator", [PCA, KernelPCA, NystromKernelPCA])
def test_columns_are_matched_by_name(rng, library, estimator):
    library = importlib.import_module(library)
    columns = dict(zip("abc", ref.draw_clusters(rng, 40, 3).T, strict=True))
    frame = library.DataFrame(columns)
    model = estimator(2).fit(frame)
    shuffled = library.DataFrame({"id": ["x"] * 40, **dict(reversed(columns.items()))})
    ref.assert_rounding(model.transform(shuffled), model.transform(frame), np.float64)
    with pytest.raises(ValueError, match=r"lacks the column\(s\) 'b'"):
        model.transform(frame[["c", "a"]])
    named = model.set_output(transform=library.__name__).transform(shuffled)
    assert list(named.columns) == [f"{estimator.__name__.lower()}{j}" for j in (0, 1)]


@pytest.mark.parametrize("solver", ["full", "covariance_eigh", "gram", "randomized"])
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (np.inf, "infinity")])
def test_bad_data_is_refused_and_the_earlier_fit_survives(backend, dtype, rng, solver, value, word):
    X = rng.random((30, 4))
    good, model = backend.to_device(X, dtype), PCA(2, svd_solver=solver)
    before = backend.to_numpy(model.fit_transform(good))
    X[7, 1] = value
    for method in (model.fit, model.transform, model.score, model.is_outlier, PCA().partial_fit):
        with pytest.raises(ValueError, match=f"{word}.*row 7, column 1"):
            method(backend.to_device(X, dtype))
    np.testing.assert_array_equal(backend.to_numpy(model.transform(good)), before)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"n_components": 5}, r"n_components=5 exceeds min\(n_samples, n_features\)=4"),
        ({"n_components": -1}, "n_components=-1"),
        ({"n_components": 1.5}, "a fraction between 0 and 1"),
        ({"n_components": "all"}, "'mle' or None"),
        ({"svd_solver": "qr"}, "svd_solver='qr'"),
        ({"ddof": 9}, "ddof=9 exceeds"),
        ({"whiten": "no"}, "whiten='no' must be True or False"),
    ],
)
def test_bad_arguments(rng, arguments, message):
    with pytest.raises(ValueError, match=message):
        PCA(**arguments).fit(rng.random((9, 4)))
