"""Worked examples with known answers."""

import numpy as np
import pytest
from sklearn.datasets import load_digits, load_wine
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_score, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from karhunen import PCA, select_rank


def test_four_people(backend, dtype):
    people = backend.to_device([[180, 78], [160, 58], [175, 63], [165, 73]], dtype)
    model = PCA(ddof=0).fit(people)
    np.testing.assert_allclose(backend.to_numpy(model.explained_variance_), [100, 25], rtol=1e-6)
    np.testing.assert_allclose(
        backend.to_numpy(model.explained_variance_ratio_), [0.8, 0.2], rtol=1e-6
    )
    np.testing.assert_allclose(
        backend.to_numpy(model.components_) * 2**0.5, [[1, 1], [1, -1]], rtol=1e-6
    )
    scores = backend.to_numpy(model.transform(people))
    np.testing.assert_allclose(scores[[0, 2]], [[14.142, 0], [0, 7.071]], atol=1e-3)
    errors = PCA(1).fit(people).reconstruction_error(people)
    np.testing.assert_allclose(backend.to_numpy(errors), [0, 0, 50, 50], atol=1e-4)


def test_wine(backend, dtype):
    X = backend.to_device(load_wine().data, dtype)
    assert backend.to_numpy(PCA().fit(X).explained_variance_ratio_)[0] == pytest.approx(
        0.998, abs=5e-4
    )
    shares = backend.to_numpy(PCA(2, standardize=True).fit(X).explained_variance_ratio_)
    np.testing.assert_allclose(shares, [0.36, 0.19], atol=0.005)


def test_spiked_example():
    rng = np.random.default_rng(0)
    Q, _ = np.linalg.qr(rng.normal(size=(100, 3)))
    X = rng.normal(size=(300, 100)) + (rng.normal(size=(300, 3)) * np.sqrt([8, 3, 0.4])) @ Q.T
    scores = [cross_val_score(PCA(k), X, cv=5).mean() for k in range(4)]
    np.testing.assert_allclose(scores, [-146.60, -144.63, -144.12, -144.29], atol=0.005)
    assert [select_rank(X, method).rank for method in ("parallel", "cv", "mle")] == [2, 2, 2]
    assert PCA("mle").fit(X).n_components_ == 2


def test_digits_pipeline():
    X, y = load_digits(return_X_y=True)
    X, X_test, y, y_test = train_test_split(X, y, test_size=0.3, stratify=y, random_state=0)
    assert PCA(0.9).fit(StandardScaler().fit_transform(X)).n_components_ == 30
    pipeline = make_pipeline(StandardScaler(), PCA(), LogisticRegression(max_iter=5000))
    search = GridSearchCV(pipeline, {"pca__n_components": [5, 10, 20, 30, 40, 50, 64]}).fit(X, y)
    assert search.best_params_ == {"pca__n_components": 64}
    assert search.score(X_test, y_test) == pytest.approx(0.972, abs=5e-4)
