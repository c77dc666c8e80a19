"""The calls by which estimators are timed. Each fits a fresh copy."""

from typing import Any

from sklearn.base import clone
from sklearn.pipeline import Pipeline

from karhunen._backend import Array


def fit_transform(estimator: Any, X: Array) -> tuple[Any, Array]:
    """The fitted model, and the scores of X."""
    model = clone(estimator)
    return model, model.fit_transform(X)


def fit_coefficients(estimator: Any, X: Array, y: Array) -> Array:
    """The coefficients of a regression, or of a pipeline of PCA and a regression."""
    model = clone(estimator).fit(X, y)
    return model[1].coef_ @ model[0].components_ if isinstance(model, Pipeline) else model.coef_
