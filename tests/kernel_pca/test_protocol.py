"""scikit-learn's conventions, and bad input."""

import importlib
import pickle

import numpy as np
import pandas as pd
import pytest
import reference as ref
from sklearn.datasets import make_circles
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline

import karhunen
from karhunen import NystromKernelPCA


def test_grid_search_finds_the_width_that_separates_rings(estimator):
    X, ring = make_circles(300, factor=0.35, noise=0.06, random_state=0)
    pipeline = make_pipeline(estimator(2), LogisticRegression())
    name = pipeline.steps[0][0]
    search = GridSearchCV(pipeline, {f"{name}__gamma": [0.01, 5.0]}, cv=3).fit(X, ring)
    assert (search.best_params_, search.best_score_) == ({f"{name}__gamma": 5.0}, 1)
    given = make_pipeline(estimator(2, kernel="precomputed"), LogisticRegression())
    assert cross_val_score(given, ref.compute_kernel("rbf", X, X, 5.0), ring, cv=3).min() == 1


def test_device_arrays_pass_through_a_pipeline_and_pickle(backend, estimator, rng):
    X = ref.draw_clusters(rng, 60, 4)
    pipeline, expected = (make_pipeline(estimator(3), estimator(2)) for _ in "ab")
    restored = pickle.loads(pickle.dumps(pipeline.fit(backend.to_device(X))))
    actual = backend.to_numpy(restored.transform(backend.to_device(X)))
    np.testing.assert_allclose(actual, expected.fit_transform(X), atol=1e-7)


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_data_frames(estimator, rng, library):
    library = importlib.import_module(library)
    frame = library.DataFrame(dict(zip("abc", ref.draw_clusters(rng, 40, 3).T, strict=True)))
    model = estimator(2).set_output(transform=library.__name__)
    scores = model.fit_transform(frame)
    assert list(model.feature_names_in_) == ["a", "b", "c"]
    assert list(scores.columns) == [f"{type(model).__name__.lower()}{j}" for j in (0, 1)]
    np.testing.assert_allclose(scores.to_numpy(), estimator(2).fit_transform(frame.to_numpy()))


def replace_entry(value):
    X = np.ones((6, 3))
    X[4, 2] = value
    return X


BAD_DATA = {
    "NaN, first at row 4, column 2": replace_entry(np.nan),
    "infinity.*, first at row 4, column 2": replace_entry(-np.inf),
    "Complex data not supported": np.ones((6, 3), complex),
    "empty: it has 0 sample": np.ones((0, 3)),
    "empty: it has 0 feature": np.ones((6, 0)),
    r"1-D with shape \(6,\). Reshape": np.ones(6),
    "3-D": np.ones((6, 3, 1)),
}


@pytest.mark.parametrize("message", BAD_DATA)
def test_bad_data_is_refused_and_the_earlier_fit_survives(backend, estimator, rng, message):
    X, bad = backend.to_device(rng.random((20, 3))), backend.to_device(BAD_DATA[message])
    model = estimator(2).fit(X)
    before = backend.to_numpy(model.transform(X))
    for method in (model.fit, model.fit_transform):
        with pytest.raises(ValueError, match=message):
            method(bad)
    # `transform` takes leading axes, so there the fault of a 3-D array is its width.
    with pytest.raises(ValueError, match="has 1 features" if message == "3-D" else message):
        model.transform(bad)
    np.testing.assert_array_equal(backend.to_numpy(model.transform(X)), before)


def test_a_fit_that_fails_late_changes_nothing(estimator, rng):
    frame = pd.DataFrame(rng.random((20, 3)), columns=list("abc"))
    model = estimator(2).fit(frame)
    before = model.transform(frame)
    with pytest.raises(ValueError, match="Pre-images"):
        model.set_params(kernel="precomputed", fit_inverse_transform=True).fit(np.eye(5))
    np.testing.assert_array_equal(model.transform(frame), before)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"n_components": 21}, "n_components=21 exceeds n_samples=20"),
        ({"n_components": 0.9}, "n_components=0.9 must be an integer"),
        ({"kernel": "gauss"}, "kernel='gauss' must be one of .*'rbf'"),
        ({"gamma": -1}, "gamma=-1 must be a finite number above 0"),
        ({"gamma": np.nan}, "gamma=nan"),
        ({"gamma": "scale"}, "gamma='scale' must be one of 'median'"),
        ({"kernel_params": {"gamma": 2}}, "kernel_params=.* is for a callable"),
        ({"kernel": "poly", "degree": 0}, "degree=0"),
        ({"kernel": "poly", "degree": 0.5, "coef0": -9}, "gave NaN.*degree or coef0"),
        ({"kernel": "poly", "degree": 900, "gamma": 9}, "overflowed.*Rescale X"),
        ({"kernel": "precomputed"}, r"must be square, and its shape is \(20, 3\)"),
        ({"kernel": lambda a, b: np.exp(-((a - b) ** 2).sum())}, "two blocks of rows"),
        ({"kernel": np.dot}, "two blocks of rows"),
        ({"kernel": lambda a, b: a @ (b**2).T}, "must be symmetric"),
        ({"kernel": lambda a, b: np.log(-a @ b.T)}, "finite values"),
        ({"eigen_solver": "lobpcg"}, "eigen_solver='lobpcg'"),
        ({"alpha": 0}, "alpha=0"),
        ({"max_iter": 0}, "max_iter=0"),
    ],
)
def test_bad_arguments(estimator, rng, arguments, message):
    with pytest.raises(ValueError, match=message):
        estimator(**arguments).fit(rng.random((20, 3)))


def test_asymmetric_precomputed_kernel(backend, estimator, dtype):
    with pytest.raises(ValueError, match="precomputed kernel must be symmetric"):
        estimator(kernel="precomputed").fit(backend.to_device(np.tri(6), dtype))


def test_wrong_feature_and_component_counts(backend, estimator, rng):
    model, other = (
        estimator(2).fit(backend.to_device(rng.random((9, 3)))),
        backend.to_device(np.ones((2, 4))),
    )
    with pytest.raises(ValueError, match=r"X has 4 features, but \w+ is expecting 3"):
        model.transform(other)
    with pytest.raises(ValueError, match=r"X has 4 columns.*2 components"):
        model.inverse_transform(other)


def test_data_on_another_backend_is_refused(estimator, rng):
    X = rng.random((9, 3))
    with pytest.raises(ValueError, match=r"fitted on numpy.*asarray\(X, 'numpy'\)"):
        estimator(2).fit(X).transform(karhunen.asarray(X, "torch"))


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (np.array([["1", "2"], ["3", "4"]]), "numbers only"),
        (pd.DataFrame({"a": [1, 2], "b": ["x", "y"]}), "numbers only.*column.* 'b'"),
        (np.ma.masked_equal([[1, 2], [3, -999]], -999), "masked"),
        (np.ones((1, 3)), "1 sample"),
    ],
)
def test_data_that_is_not_a_matrix_of_numbers(estimator, X, message):
    with pytest.raises(ValueError, match=message):
        estimator(1).fit(X)


@pytest.mark.parametrize("make", [int, np.random.default_rng, np.random.RandomState])
def test_every_kind_of_seed_repeats(rng, make):
    X = rng.random((60, 3))
    first, second = (NystromKernelPCA(n_landmarks=9, random_state=make(1)) for _ in "ab")
    np.testing.assert_array_equal(first.fit_transform(X), second.fit_transform(X))


def test_unfitted(estimator):
    with pytest.raises(NotFittedError):
        estimator().inverse_transform(np.ones((2, 2)))
