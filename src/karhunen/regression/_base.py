"""The regressions' base class: targets, cross-validation, the path, predictions and R²."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

from sklearn.base import MultiOutputMixin, RegressorMixin, clone

from karhunen._arguments import check_count, check_flag
from karhunen._backend import Array, DType
from karhunen._data.checks import check_finite, collect_finite
from karhunen._data.inputs import make_target_rows
from karhunen._data.moments import Weights
from karhunen._data.rows import Rows
from karhunen._data.source import RowSource, compute_median_row, enter_data_context
from karhunen._data.weights import (
    apply_weights,
    count_repeated_rows,
    drop_zero_weight_rows,
    sum_weights,
    validate_weights,
)
from karhunen._estimator import Estimator
from karhunen._estimator.decorators import differentiable_method, model_method
from karhunen._schema import DeviceArray, DeviceArrayOrFloat, NestedObject, Scalar, register_schema
from karhunen._warnings import emit_warning
from karhunen.linalg._moments import sum_rows
from karhunen.regression._fitting import (
    ORIGIN_SAMPLE_ROWS,
    Folds,
    RegressionProblem,
    cross_validate_path,
    decompose_problem,
)
from karhunen.regression._path import RegressionPath
from karhunen.regression._reduced import NormalEquations, ReducedProblem

_FEATURES_PER_DIRECTION = 4  # With fewer, finding a span takes as long as the SVD.


class SelectedFit(NamedTuple):
    """The model that `predict` uses, as a path with one fit, and its fitted attributes."""

    path: RegressionPath
    shrinkage: Array | None
    attributes: dict[str, Any]


@register_schema(
    rank_=Scalar(int, "r"),
    singular_values_=DeviceArray("r"),
    shrinkage_factors_=DeviceArray("r", optional=True),
    mse_path_=DeviceArray("p _", optional=True),
    is_flat=Scalar(bool, attribute="_y_is_1d"),
    path=NestedObject(RegressionPath, {"d": "d", "t": "t", "p": "p"}, attribute="_path"),
    chosen=NestedObject(RegressionPath, {"d": "d", "t": "t"}, attribute="_chosen"),
    coef_=DeviceArray("... d"),
    intercept_=DeviceArrayOrFloat("t"),
)
class Regressor(MultiOutputMixin, RegressorMixin, Estimator, ABC):
    """The base class of PCR, PLS and ridge, which each fit a path over one parameter.

    A subclass gives the parameter's values (`_build_grid`), fits all of them to a `ReducedProblem`
    (`_fit_path`), and selects one (`_select_fit`). Without `cv`, it can also find a few directions
    that span the selected fit (`_compute_span`). The problem is then restricted to those, and the
    SVD is deferred until one of the `_spectral_attributes` is read.
    """

    _dask_support = "tall"
    _path_is_over_counts: ClassVar[bool] = False
    _spectral_attributes: tuple[str, ...] = ("rank_", "singular_values_", "shrinkage_factors_")
    scale: bool
    cv: Any
    coef_: Array
    _path: RegressionPath
    _chosen: RegressionPath
    _y_is_1d: bool

    @abstractmethod
    def _check_parameters(self, n: int, d: int) -> None:
        """Validate the parameters before the data are read."""

    @abstractmethod
    def _get_span_size(self, t: int) -> int | None:
        """Return the width of `_compute_span` for t responses, or None if the SVD is needed."""

    @abstractmethod
    def _compute_span(self, equations: NormalEquations) -> Array:
        """Compute vectors (d, m) in whose span the problem has the same selected fit."""

    @abstractmethod
    def _build_grid(self, reduced: ReducedProblem) -> Any:
        """Choose the parameter's values along the path, from the problem on all the rows."""

    @abstractmethod
    def _fit_path(self, reduced: ReducedProblem, grid: Any) -> RegressionPath:
        """Compute the fit for each value of the grid."""

    @abstractmethod
    def _select_fit(self, reduced: ReducedProblem, grid: Any, errors: Array | None) -> SelectedFit:
        """Select one fit. `errors` are the mean validation errors on the grid, or None."""

    @model_method
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the path, and cross-validate it if `cv` is set.

        Parameters
        ----------
        X : array-like of shape (n, d)
            Training rows.
        y : array-like of shape (n,) or (n, t)
            Responses.
        sample_weight : array-like of shape (n,), optional
            Repeat counts: 2 equals the row twice, and 0 omits it.

        Returns
        -------
        self
            The fitted estimator.

        Raises
        ------
        ValueError
            If a parameter is invalid, X or y is not finite, or float64 cannot resolve the other
            rows because of extreme values.
        MemoryError
            If the features or the folds exceed the memory budget.

        Notes
        -----
        With `scale=True`, a variance has the divisor Σw − 1. If the n positive weights average
        under 1, it is Σw·(n − 1)/n, so that equal weights give the unweighted scales.

        `cv` splits all the rows, whatever their weights, and each fold's error is a weighted mean.
        A fold whose training or test rows have no weight is omitted from `mse_path_`. The selection
        ignores a fold whose test rows have over 10 times the norm of its training rows in a column
        that a few rows dominate; `mse_path_` still has that fold. If that applies to every fold,
        they all count, and `fit` warns.

        Without `cv`, a fit on tall data with at least 128 features stores XᵀX and XᵀY, and defers
        the SVD. It does not defer it for nearly collinear data, extreme values, `Ridge(df=...)`,
        more than about d/4 components or responses, or if the pass takes far longer than the SVD.

        In sparse X, columns with under about 7% of their entries stored (on two cores; less on
        more) stay sparse, and a row of m such entries costs m²/2 operations. The other columns are
        made dense a block at a time.
        """
        rows = self._validate_training_rows(X)
        targets, y_is_1d = self._validate_targets(y, rows)
        weights = validate_weights(sample_weight, len(rows))
        if (n := _count_effective_rows(len(rows), weights)) < 2:
            raise ValueError("sample_weight is zero for all rows but 1, and variance needs 2.")
        self._check_parameters(n, rows.width)
        folds = None if self.cv is None else Folds(self.cv, len(rows), weights)
        scale = check_flag("scale", self.scale)
        with (
            enter_data_context(rows, f"{type(self).__name__}.fit") as rows,
            drop_zero_weight_rows(targets, weights, "y") as (targets, _),
            drop_zero_weight_rows(rows, weights) as (rows, weights),
        ):
            check_finite(targets, "y")
            problem = RegressionProblem(rows, targets, weights, self._fits_intercept, scale)
            fitted = self._fit_problem(problem, folds)
            coefficients = fitted["_chosen"].compute_coefficients()
            intercepts = fitted["_chosen"].compute_intercepts()
            self._store_fit(X, rows, _y_is_1d=y_is_1d, **fitted)
            self.coef_ = self._format_output(coefficients, rows.dtype)[0, ...]
            intercept = self._format_output(intercepts, rows.dtype)[0, ...]
            self.intercept_ = float(intercepts[0, 0]) if intercept.ndim == 0 else intercept
        return self

    @differentiable_method
    def predict(self, X: Any) -> Array:
        """Predict the responses with the selected fit, in one pass.

        Parameters
        ----------
        X : array-like of shape (n, d)
            Input rows.

        Returns
        -------
        array of shape (n,) or (n, t)
            The predictions, with as many dimensions as y had.

        Raises
        ------
        ValueError
            If X is not finite, or its features or backend differ from those of the fit.
        """
        rows = self._validate_new_rows(X)
        with enter_data_context(rows, f"{type(self).__name__}.predict") as rows:
            values = collect_finite(self._chosen.predict_rows(rows), rows)
            return values[:, 0] if self._y_is_1d else values

    @differentiable_method
    def predict_path(self, X: Any) -> Array:
        """Predict the responses with every fit on the path.

        Parameters
        ----------
        X : array-like of shape (n, d)
            Input rows.

        Returns
        -------
        array of shape (n, fits) or (n, fits, t)
            The predictions.

        Raises
        ------
        ValueError
            If X is not finite, or its features or backend differ from those of the fit.
        """
        rows = self._validate_new_rows(X)
        with enter_data_context(rows, f"{type(self).__name__}.predict_path") as rows:
            values = collect_finite(self._path.predict_rows(rows), rows)
            shape = (len(rows), len(self._path), -1)
            return values if self._y_is_1d else rows.backend.xp.reshape(values, shape)

    @model_method
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Compute R², averaged over the responses.

        Parameters
        ----------
        X : array-like of shape (n, d)
            Input rows.
        y : array-like of shape (n,) or (n, t)
            Responses.
        sample_weight : array-like of shape (n,), optional
            Repeat counts: 2 equals the row twice, and 0 omits it.

        Returns
        -------
        float
            R², or NaN for one row. A constant response scores 1 if it is predicted exactly, or 0.

        Raises
        ------
        ValueError
            If X or y is not finite, or has different columns from those of the fit.
        """
        rows = self._validate_new_rows(X)
        targets = self._validate_new_targets(y, rows)
        weights = validate_weights(sample_weight, len(rows))
        if _count_effective_rows(len(rows), weights) < 2:
            emit_warning("R² is not defined for one row.")
            return float("nan")
        with (
            enter_data_context(rows, f"{type(self).__name__}.score") as rows,
            drop_zero_weight_rows(targets, weights, "y") as (targets, _),
            drop_zero_weight_rows(rows, weights) as (rows, weights),
        ):
            return compute_r_squared(self._chosen, rows, targets, weights)

    @property
    @model_method
    def coef_path_(self) -> Array:
        """The `coef_` of every fit on the path, stacked along a first axis."""
        self._check_fitted()
        return self._format_output(self._path.compute_coefficients())

    @property
    @model_method
    def intercept_path_(self) -> Array:
        """The `intercept_` of every fit on the path, stacked along a first axis."""
        self._check_fitted()
        return self._format_output(self._path.compute_intercepts())

    @property
    def _fits_intercept(self) -> bool:
        """Whether X and y are centred, which fits an intercept."""
        return True

    @property
    def _drops_response_axis(self) -> bool:
        """Whether `coef_` and the like omit their axis over the responses."""
        return self._y_is_1d

    def _format_output(self, values: Array, dtype: Any = None) -> Array:
        """Cast values (fits, t, ...) to the public dtype, and drop the response axis if need be."""
        values = self._backend.xp.astype(values, self.coef_.dtype if dtype is None else dtype)
        return values[:, 0, ...] if self._drops_response_axis else values

    def _validate_targets(self, y: Any, rows: RowSource) -> tuple[RowSource, bool]:
        """Return the responses as rows (n, t), and whether y was one-dimensional."""
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        return make_target_rows(rows, y, "y")

    def _validate_new_targets(self, y: Any, rows: RowSource) -> RowSource:
        """Return the responses as rows (n, t), if t is that of the fit."""
        targets = self._validate_targets(y, rows)[0]
        if targets.width != (t := self._chosen.y_mean.shape[0]):
            raise ValueError(f"y has {targets.width} column(s), and the model was fitted on {t}.")
        return targets

    def _fit_problem(self, problem: RegressionProblem, folds: Folds | None) -> dict[str, Any]:
        """Compute the fitted attributes. Those that need the SVD may be left to `_pending`."""
        dtype = problem.rows.dtype
        size = self._get_span_size(problem.targets.width)
        uses_span = size is not None and _FEATURES_PER_DIRECTION * size <= problem.rows.width
        reduced, fold_summaries, equations = decompose_problem(
            problem, folds, self._compute_span if uses_span else None
        )
        errors = mean_errors = None
        if folds is not None:
            fit_path = partial(self._fit_path, grid=self._build_grid(reduced))
            errors, mean_errors = cross_validate_path(problem, reduced, fold_summaries, fit_path)
            errors = reduced.backend.cast(errors, dtype)
        fitted = self._build_attributes(reduced, mean_errors, dtype) | {"mse_path_": errors}
        if equations is None:
            return fitted
        pending = _LazySpectralAttributes(clone(self), equations, dtype)
        eager = {name: value for name, value in fitted.items() if name not in pending.names}
        return eager | {"_pending": pending}

    def _build_attributes(
        self, reduced: ReducedProblem, errors: Array | None, dtype: DType
    ) -> dict[str, Any]:
        """Compute the attributes of the reduced problem, with the public arrays in `dtype`."""
        grid = self._build_grid(reduced)
        path = self._fit_path(reduced, grid)
        selected = self._select_fit(reduced, grid, errors)
        attributes = selected.attributes | {
            "rank_": reduced.rank,
            "singular_values_": reduced.singular_values * reduced.unit,
            "shrinkage_factors_": selected.shrinkage,
            "_path": path.remove_row_space(is_over_counts=self._path_is_over_counts),
            "_chosen": selected.path.remove_row_space(is_over_counts=False),
        }
        for name, value in attributes.items():
            if name.endswith("_") and hasattr(value, "dtype"):
                attributes[name] = reduced.backend.xp.astype(value, dtype)
        return attributes


@dataclass(frozen=True)
class _LazySpectralAttributes:
    """The attributes that need the SVD. `estimator` is a clone, unaffected by `set_params`."""

    estimator: Regressor
    equations: NormalEquations
    dtype: DType

    @property
    def names(self) -> tuple[str, ...]:
        return self.estimator._spectral_attributes

    def compute_attributes(self) -> dict[str, Any]:
        reduced = self.equations.to_reduced_problem()
        attributes = self.estimator._build_attributes(reduced, None, self.dtype)
        return {name: attributes[name] for name in self.names}


class ComponentRegressor(Regressor):
    """A regression whose path is over the number of components."""

    _path_is_over_counts = True
    n_components: int | None

    def _check_parameters(self, n: int, d: int) -> None:
        if self.n_components is not None:
            upper_bound = ("min(n_samples, n_features)", min(n, d))
            check_count("n_components", self.n_components, maximum=upper_bound)

    def _build_grid(self, reduced: ReducedProblem) -> int:
        return max(1, reduced.rank) if self.n_components is None else int(self.n_components)

    def _select_component_count(
        self, reduced: ReducedProblem, max_count: int, errors: Array | None
    ) -> int:
        """Select the fewest components, at least 1, whose error is minimal up to rounding."""
        if errors is None:
            return max_count
        xp = reduced.backend.xp
        errors = errors[1:]  # The path starts with the fit on no components.
        return 1 + int(xp.nonzero(errors <= (1 + 1e-9) * xp.min(errors))[0][0])


def _count_effective_rows(n: int, weights: Weights) -> int:
    """Return the number of repeated rows that n weighted rows represent."""
    if weights is None:
        return n
    return count_repeated_rows(int((weights > 0).sum()), float(weights.sum()))


def compute_r_squared(
    fit: RegressionPath, rows: RowSource, targets: RowSource, weights: Weights
) -> float:
    """Compute 1 − Σ w·(y − ŷ)² / Σ w·(y − ȳ)², averaged over the responses, in one pass over X."""
    backend, xp = rows.backend, rows.backend.xp
    unit = float(check_finite(targets, "y")[0, 0]) or 1.0
    targets = targets.astype(xp.float64)

    def sum_squares(values: Rows) -> Array:
        squares = values.map_blocks(lambda block: (block / unit) ** 2)
        return sum_rows(apply_weights(squares, weights))

    # Subtract the fitted mean from y and from the predictions, to keep float32's digits.
    predicted = replace(fit, y_mean=0 * fit.y_mean).predict_rows(rows).astype(xp.float64)
    residuals = targets.subtract_row(fit.y_mean).zip_with(predicted, xp.subtract)
    residual_squares = sum_squares(residuals)
    if not bool(xp.all(xp.isfinite(residual_squares))):
        check_finite(rows)
    # Shift by a median, so that a constant response is exactly 0.
    shifted = targets.subtract_row(compute_median_row(targets, ORIGIN_SAMPLE_ROWS))
    mean = sum_rows(apply_weights(shifted, weights)) / sum_weights(len(rows), weights)
    total_squares = sum_squares(shifted.subtract_row(mean))
    constant_scores = backend.to_float64(residual_squares == 0)
    scores = xp.where(total_squares > 0, 1 - residual_squares / total_squares, constant_scores)
    return float(xp.mean(scores))
