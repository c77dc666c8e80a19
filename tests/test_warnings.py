"""A warning points at the caller's line, however deep in the library it is raised."""

import numpy as np
import pytest
from sklearn.pipeline import make_pipeline

from karhunen import PCA, FactorAnalysis, HeywoodWarning, Ridge


@pytest.mark.parametrize(
    "call",
    [
        lambda model, X: model.fit(X),
        lambda model, X: model.fit_transform(X),
        lambda model, X: model.fit_covariance(np.cov(X.T), len(X)),
        lambda model, X: make_pipeline(model, PCA(1)).fit(X),
    ],
)
def test_a_heywood_case(rng, call):
    X = rng.standard_normal((50, 5))
    X[:, 1] = X[:, 0]
    with pytest.warns(HeywoodWarning) as caught:
        call(FactorAnalysis(1), X)
    assert [warning.filename for warning in caught] == [__file__]


def test_the_score_of_one_row(rng):
    X, y = rng.standard_normal((20, 3)), rng.standard_normal(20)
    with pytest.warns(UserWarning, match="one row") as caught:
        Ridge().fit(X, y).score(X[:1], y[:1])
    assert [warning.filename for warning in caught] == [__file__]
