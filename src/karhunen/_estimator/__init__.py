"""What the estimators share."""

from karhunen._estimator.base import Estimator, LazyAttributes, Transformer

__all__ = ["Estimator", "LazyAttributes", "Transformer"]
