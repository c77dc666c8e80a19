"""scikit-learn's protocol for estimators that read `Rows` on any backend."""

from collections import Counter
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from karhunen._backend import HOST, Array, Backend, disable_torch_tracing, get_backend_by_name
from karhunen._data.checks import format_columns
from karhunen._data.inputs import (
    as_rows,
    get_column_names,
    select_frame_columns,
    validate_not_distributed,
)
from karhunen._data.source import RowSource, enter_data_context, select_columns
from karhunen._estimator.decorators import convert_attributes_to_jax
from karhunen._estimator.transfer import move_to_backend
from karhunen._execution.budget import require_result_memory
from karhunen._execution.executor import enter_execution_context
from karhunen._schema import HostArray, HostCollection, Scalar, register_schema
from karhunen._warnings import emit_warning


class LazyAttributes(Protocol):
    """Fitted attributes that are computed only when one of them is first read."""

    @property
    def names(self) -> Collection[str]: ...

    def compute_attributes(self) -> dict[str, Any]: ...


@register_schema(
    n_features_in_=Scalar(int, "d"),
    feature_names_in_=HostArray("d", "text", conditional=True),
    column_names=HostCollection(list, attribute="_columns", optional=True),
    output_config=HostCollection(dict, attribute="_sklearn_output_config", conditional=True),
)
class Estimator(BaseEstimator):
    """The base of every estimator.

    A fit computes in local variables and ends in `_store_fit`, so a failed fit changes nothing. It
    may defer attributes to a `LazyAttributes` object in `_pending`.

    A subclass applies a decorator from `decorators.py` to each public method and property:
    `model_method` selects the device and converts JAX arrays, `row_wise_method` also accepts X of
    shape (..., d), and `differentiable_method` also attaches a gradient. `support_set_output`
    moves a result to the host for a data frame.
    """

    n_features_in_: int
    _backend: Backend
    _columns: list[Any] | None
    _dask_support: ClassVar[str] = "any"
    """The Dask input that `fit` accepts: "any", "tall" (no fewer rows than columns) or "none"."""
    _is_differentiable: ClassVar[bool] = True
    _auto_request_sample_weight = True
    """Metadata routing passes `sample_weight` unasked. scikit-learn 1.10's `AutoRequestMixin`
    consists of this attribute, and earlier releases ignore it."""
    _pending: LazyAttributes | None = None
    _shows_jax = False
    """Whether the public arrays are JAX's, as those of the fit were."""

    if not TYPE_CHECKING:  # mypy would accept any attribute.

        def __getattr__(self, name: str) -> Any:
            pending = self._pending  # Another thread may clear it.
            if pending is None or name not in pending.names:
                return object.__getattribute__(self, name)
            self._resolve_lazy_attributes()
            return vars(self)[name]

    def __dir__(self) -> list[str]:
        pending = self._pending.names if self._pending else ()
        return sorted({*pending, *super().__dir__()})

    @disable_torch_tracing
    def _resolve_lazy_attributes(self) -> None:
        """Compute any pending attributes."""
        if (pending := self._pending) is None:
            return
        with enter_execution_context(self._backend, type(self).__name__):
            attributes = pending.compute_attributes()
        # An attribute that the user has assigned in the meantime stays.
        self.__dict__.update({name: x for name, x in attributes.items() if name not in vars(self)})
        self.__dict__.pop("_pending", None)
        if self._shows_jax:
            convert_attributes_to_jax(self)

    def __getstate__(self) -> dict[str, Any]:
        """A GPU model is pickled from the host: CuPy would unpickle it onto the current device."""
        self._resolve_lazy_attributes()
        backend = getattr(self, "_backend", HOST)
        if not backend.is_gpu:
            return dict(super().__getstate__())
        return vars(move_to_backend(self, HOST)) | {"_pickled_from": (backend, self._shows_jax)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        backend, exposes_jax = state.pop("_pickled_from", (None, False))
        super().__setstate__(state)
        if backend is not None:
            self.__dict__.update(vars(move_to_backend(self, backend)))
        if exposes_jax:
            convert_attributes_to_jax(self)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _check_fitted(self) -> None:
        if not hasattr(self, "_backend"):
            check_is_fitted(self)

    def to(self, backend: str) -> Self:
        """Return a copy of this fitted model on another backend.

        Parameters
        ----------
        backend : str
            "numpy", "torch", "torch:cuda", "torch:cuda:1", "cupy" or "cupy:1".

        Returns
        -------
        estimator
            The copy. It shares the arrays that are already on `backend`.

        Raises
        ------
        NotFittedError
            If the model has not been fitted.
        ValueError
            If `backend` is not a backend's name, or its device does not exist.
        """
        self._check_fitted()
        return move_to_backend(self, get_backend_by_name(backend))

    def _as_rows(self, X: Any) -> RowSource:
        """X as rows. Raise TypeError for Dask input if this estimator does not support it."""
        rows = as_rows(X, distributed=True)
        if self._dask_support == "none":
            validate_not_distributed(
                rows,
                f"{type(self).__name__} compares every pair of rows, and cannot be distributed. "
                "Pass X.compute() or a sample of it, or use NystromKernelPCA.",
            )
        return rows

    def _validate_training_rows(self, X: Any) -> RowSource:
        """X as rows, if it has a shape that can be fitted."""
        rows = self._as_rows(X)
        if len(rows) < 2:
            raise ValueError("X has 1 sample (n_samples=1), and variance needs at least 2 rows.")
        if self._dask_support == "tall" and len(rows) < rows.width:
            message = (
                f"X has fewer rows than columns, {rows.shape}, which {type(self).__name__} does "
                "not support for Dask input. Call X.compute() first."
            )
            validate_not_distributed(rows, message, ValueError)
        return rows

    def _store_fit(self, X: Any, rows: RowSource, **fitted: Any) -> None:
        """Set the `fitted` attributes, and record the width, column names and backend of X."""
        columns = get_column_names(X)
        if columns and len(set(columns)) < len(columns):
            repeated = next(name for name, count in Counter(columns).items() if count > 1)
            raise ValueError(f"X has more than one column named {repeated!r}. Rename them.")
        self.__dict__.pop("feature_names_in_", None)
        if columns and all(isinstance(name, str) for name in columns):
            fitted["feature_names_in_"] = np.array(columns, dtype=object)
        self._set_fitted(
            **fitted, n_features_in_=rows.width, _columns=columns, _backend=rows.backend
        )

    def _set_fitted(self, _pending: LazyAttributes | None = None, **fitted: Any) -> None:
        """Set these attributes, and drop the earlier values of those that are pending."""
        self.__dict__.pop("_pending", None)
        if _pending is not None:
            for name in _pending.names:
                self.__dict__.pop(name, None)
            self._pending = _pending
        self.__dict__.update(fitted)

    def _validate_new_rows(self, X: Any) -> RowSource:
        """X as rows, if it has the features and the backend of the fit."""
        X = self._reorder_columns(X)
        name = type(self).__name__
        rows = self._validate_backend(X)
        if rows.width != self.n_features_in_:
            raise ValueError(
                f"X has {rows.width} features, but {name} is expecting {self.n_features_in_} "
                "features as input."
            )
        if hasattr(self, "feature_names_in_") and get_column_names(X) is None:
            emit_warning(
                f"X does not have valid feature names, but {name} was fitted with feature names"
            )
        return rows

    def _reorder_columns(self, X: Any) -> Any:
        """X with the fit's columns in the fit's order, if both have column names."""
        actual = get_column_names(X)
        expected = getattr(self, "_columns", None)
        if actual is None or not expected or actual == expected:
            return X
        if missing := sorted(set(expected) - set(actual), key=str):
            columns_text = format_columns(range(len(missing)), missing)
            raise ValueError(
                f"X lacks the column(s) {columns_text}, which {type(self).__name__} was fitted on."
            )
        if not isinstance(X, RowSource):
            return select_frame_columns(X, expected)
        reordered = select_columns(X, np.array([actual.index(name) for name in expected]))
        reordered.column_names = expected
        return reordered

    def _validate_backend(self, X: Any) -> RowSource:
        """X as rows, if it is on the backend of the fit."""
        self._check_fitted()
        rows = self._as_rows(X)
        if rows.backend != self._backend:
            raise ValueError(
                f"X is on {rows.backend}, and this {type(self).__name__} was fitted on "
                f"{self._backend}. Move it with karhunen.asarray(X, '{self._backend}'), "
                f"or the model with its to('{rows.backend}')."
            )
        return rows

    def _compute_feature_matrix(self, compute: Callable[[], Array]) -> Array:
        """The d × d result of `compute`, if memory can hold three of them in float64."""
        self._check_fitted()
        backend = self._backend
        d = self.n_features_in_
        require_result_memory(backend, 24 * d * d, f"A {d:,} × {d:,} matrix", "Use components_")
        with backend.enter_scope():
            return backend.cast(compute(), self.components_.dtype)


class Transformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator):
    """The base of the estimators that map rows to `n_components_` new features."""

    n_components_: int

    @property
    def _n_features_out(self) -> int:
        return self.n_components_

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _fit_then_transform(self, X: Any, y: Any, *others: Any, **fit_options: Any) -> Any:
        """Run `fit` and `transform` in one data context, so that a stream is uploaded once."""
        with enter_data_context(self._as_rows(X), f"{type(self).__name__}.fit_transform") as rows:
            rows.column_names = get_column_names(X)
            return self.fit(rows, y, **fit_options).transform(rows, *others)

    def _validate_scores(self, scores: Any) -> RowSource:
        """The argument of `inverse_transform` as rows."""
        rows = self._validate_backend(scores)
        if rows.width != self._n_features_out:
            raise ValueError(
                f"X has {rows.width} columns, and inverse_transform takes scores, with one column "
                f"for each of the {self._n_features_out} components."
            )
        return rows
