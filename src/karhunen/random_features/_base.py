"""The base class of the random maps."""

from abc import ABC, abstractmethod
from copy import copy
from typing import Any, Self

import numpy as np

from karhunen._arguments import Seed, check_random_state
from karhunen._backend import Array
from karhunen._data.checks import check_finite, collect_finite
from karhunen._data.rows import Rows
from karhunen._data.source import ComputedRows, RowSource, enter_data_context
from karhunen._estimator import Transformer
from karhunen._estimator.decorators import differentiable_method, model_method, support_set_output
from karhunen._execution.executor import enter_execution_context
from karhunen._schema import Scalar, register_schema


@register_schema(n_components_=Scalar(int, "k"))
class RandomMap(Transformer, ABC):
    """The base of the random maps. They are drawn on the host, so every backend gets the same."""

    random_state: Seed

    @abstractmethod
    def _draw_map(self, rows: RowSource, rng: np.random.Generator) -> dict[str, Any]:
        """Draw the map, and return the fitted attributes by name."""

    @abstractmethod
    def _map_rows(self, rows: RowSource) -> Rows:
        """Apply the map, and return lazy rows (n, n_components)."""

    @model_method
    def fit(self, X: Any, y: Any = None) -> Self:
        """Draw the random map.

        Parameters
        ----------
        X : array-like of shape (n, d)
            Training rows.
        y : None
            Ignored.

        Returns
        -------
        self
            The fitted estimator.

        Raises
        ------
        ValueError
            If a parameter is invalid, or X is not finite.
        MemoryError
            If the map exceeds the memory of the device.
        """
        rows = self._as_rows(X)
        rng = check_random_state(self.random_state)
        with enter_data_context(rows, f"{type(self).__name__}.fit") as rows:
            check_finite(rows)
            self._store_fit(X, rows, **self._draw_map(rows, rng))
        return self

    @support_set_output
    @model_method
    def fit_transform(self, X: Any, y: Any = None) -> Array:
        """Draw the random map, and apply it to X.

        Parameters
        ----------
        X : array-like of shape (n, d)
            Training rows.
        y : None
            Ignored.

        Returns
        -------
        array of shape (n, n_components)
            The mapped rows.
        """
        return self._fit_then_transform(X, y)

    @support_set_output
    @differentiable_method
    def transform(self, X: Any) -> Array:
        """Apply the map to each row, in one pass.

        Parameters
        ----------
        X : array-like of shape (n, d)
            Input rows.

        Returns
        -------
        array of shape (n, n_components)
            The mapped rows.

        Raises
        ------
        ValueError
            If X is not finite, or its features or backend differ from those of the fit.
        """
        rows = self._validate_new_rows(X)
        with enter_data_context(rows, f"{type(self).__name__}.transform") as rows:
            return collect_finite(self._map_rows(rows), rows)

    @model_method
    def lazy_transform(self, X: Any) -> RowSource:
        """Apply the map lazily: each block is computed when it is read, and is not stored.

        Parameters
        ----------
        X : array-like of shape (n, d)
            Input rows.

        Returns
        -------
        RowSource of shape (n, n_components)
            The mapped rows, which any estimator accepts instead of an array.
        """
        rows = self._validate_new_rows(X)
        with enter_execution_context(rows.backend, f"{type(self).__name__}.lazy_transform"):
            # Copy the model, so that refitting it does not change the result.
            return ComputedRows(rows, copy(self)._map_rows)
