"""The PCA estimator, its state between batches, and its printable summary."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from karhunen._arguments import Seed, check_choice, check_count, check_flag
from karhunen._backend import Array, DType, asarray
from karhunen._data.checks import collect_finite, compute_finite_mean
from karhunen._data.inputs import get_column_names
from karhunen._data.moments import Weights
from karhunen._data.rows import Rows
from karhunen._data.source import RowSource, enter_data_context
from karhunen._data.weights import (
    count_repeated_rows,
    count_weighted_rows,
    drop_zero_weight_rows,
    sample_weighted_indices,
    sum_weights,
    validate_weights,
)
from karhunen._estimator import Transformer
from karhunen._estimator.decorators import (
    differentiable_method,
    model_method,
    row_wise_method,
    support_set_output,
)
from karhunen._schema import DeviceArray, NestedObject, Scalar, register_schema
from karhunen._tables import format_table
from karhunen.linalg._axes import PrincipalAxes, Scaling, SolverOptions, resolve_component_count
from karhunen.linalg._eigh import EigenSolver
from karhunen.linalg._moments import CentredQR
from karhunen.linalg._outliers import (
    GRAM_ROW_COUNT,
    SAMPLE_ROW_BOUNDS,
    ResidualSpectrum,
    compute_threshold,
)
from karhunen.linalg._pca_solvers import BatchAccumulator, compute_principal_axes
from karhunen.linalg._planning import plan_sample_size
from karhunen.linalg._precision import is_scale_change
from karhunen.pca._subspace import Subspace
from karhunen.rmt._rank.spectral_rules import select_by_minka

_MAX_DISPLAY_ROWS = 20
_MAX_DISPLAY_FEATURES = 3

_SAMPLE_ENTRIES = 2**23  # Of the training rows whose errors `is_outlier` compares with.

_SOLVERS = ("auto", "full", "covariance_eigh", "gram", "randomized", "arpack")


@register_schema(
    "PCA",
    n_components_=Scalar(int, "k"),
    n_samples_=Scalar(int),
    svd_solver_=Scalar(str),
    noise_variance_=Scalar(float),
    components_=DeviceArray("k d"),
    explained_variance_=DeviceArray("k"),
    explained_variance_ratio_=DeviceArray("k"),
    singular_values_=DeviceArray("k"),
    mean_=DeviceArray("d"),
    scale_=DeviceArray("d", optional=True),
    subspace=NestedObject(Subspace, {"k": "k", "d": "d"}, attribute="_subspace"),
    summary=NestedObject(CentredQR, {"d": "d"}, attribute="_summary", optional=True),
    training_errors=DeviceArray("_", "float64", attribute="_training_errors", optional=True),
    residual_spectrum=NestedObject(ResidualSpectrum, attribute="_residual_spectrum", optional=True),
)
class PCA(Transformer):
    """Compute principal components: the SVD of the centred, and optionally scaled, data.

    Scores are z = V(x − mean)/scale, for the orthonormal rows V of `components_`. Tall or wide
    data takes one pass of n·d·min(n, d) operations; a few components of a large square matrix
    take about six passes of 4·n·d·(k + 20).

    Parameters
    ----------
    n_components : int, float, "mle" or None, default=None
        A count from 0 to min(n, d); a fraction of the variance, between 0 and 1; Minka's choice,
        but at least 1, which on noiseless data is the exact rank; or None for all.
    copy : bool, default=True
        Has no effect: X is never written to.
    whiten : bool, default=False
        Scale each score to variance 1. A component that has no variance scores 0.
    svd_solver : {"auto", "full", "covariance_eigh", "gram", "randomized"}, default="auto"
        All meet `tol`. "auto" takes the cheapest for the shape, k, the dtype, the sparsity and the
        cost of reading the data. "arpack" means "randomized".
    tol : float, default=0.0
        Each variance's relative accuracy. 0 means 1e-4 in float32 and 1e-8 in float64.
    standardize : bool, default=False
        Divide each column by its standard deviation, which makes it PCA of the correlations.
    constant_columns : {"raise", "ignore"}, default="raise"
        What `standardize` does with a column that is constant, or varies only by rounding, such as
        one of 0.3 and 0.1 + 0.2. "ignore" gives it a scale of 1 and a weight of 0.
    ddof : int, default=1
        Variances divide by n − ddof, where n is the total weight if the rows have weights.
    random_state : int, Generator or None, default=0
        Seeds the iterative solvers, which changes results only within `tol`.

    Attributes
    ----------
    components_ : array of shape (k, d)
        The principal axes, as orthonormal rows.
    loadings_ : array of shape (d, k)
        Each component times its standard deviation: the covariances of the features with the
        whitened scores, which with `standardize` are correlations.
    explained_variance_, explained_variance_ratio_, singular_values_ : array of shape (k,)
        Each component's variance, its fraction of the total, and its singular value.
    mean_ : array of shape (d,)
        The column means.
    scale_ : array of shape (d,) or None
        The standard deviations, or None without `standardize`.
    noise_variance_ : float
        The discarded variance over d − k.
    n_components_, n_samples_ : int
        The number of components k, and the number of rows.
    svd_solver_ : str
        The solver that gave the result.

    Notes
    -----
    Squaring the data loses small components. "covariance_eigh" estimates that loss for each
    requested component. If it exceeds `tol`, float32 data is squared again in float64, and if that
    is not enough, "full" takes over. "gram" and "randomized" find small components in a further
    round, and resolve singular values down to 10·eps of the largest. For a fraction of the
    variance, "randomized" adds components until they reach it.

    A singular value at rounding level is reported as 0. Its component is the same on every backend
    and with every solver.

    References
    ----------
    Tipping and Bishop (1999), "Probabilistic principal component analysis", for the likelihood.

    Minka (2000), "Automatic choice of dimensionality for PCA", for "mle".

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from karhunen import PCA
    >>> model = PCA(2).fit(load_iris().data)
    >>> model.explained_variance_ratio_.round(3)
    array([0.925, 0.053])
    """

    n_samples_: int
    svd_solver_: str
    mean_: Array
    components_: Array
    explained_variance_ratio_: Array
    _subspace: Subspace
    _summary: CentredQR | None
    _training_errors: Array | None
    _residual_spectrum: ResidualSpectrum | None

    def __init__(
        self,
        n_components: float | str | None = None,
        *,
        copy: bool = True,
        whiten: bool = False,
        svd_solver: str = "auto",
        tol: float | None = 0.0,
        standardize: bool = False,
        constant_columns: str = "raise",
        ddof: int = 1,
        random_state: Seed = 0,
    ) -> None:
        self.n_components = n_components
        self.copy = copy
        self.whiten = whiten
        self.svd_solver = svd_solver
        self.tol = tol
        self.standardize = standardize
        self.constant_columns = constant_columns
        self.ddof = ddof
        self.random_state = random_state

    @model_method
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Learn the components of X.

        Parameters
        ----------
        X : array of shape (n, d)
            The training rows.
        y : None
            Ignored.
        sample_weight : array of shape (n,), optional
            Repeat counts: 2 equals the row twice, and 0 omits it.

        Returns
        -------
        PCA
            This estimator.

        Raises
        ------
        ValueError
            If an argument is invalid, or `X` is not finite or has unresolvable extreme values.
        """
        self._fit(X, sample_weight, return_scores=False)
        return self

    @support_set_output
    @model_method
    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Array:
        """Learn the components of X, and return its scores.

        Parameters
        ----------
        X : array of shape (n, d)
            The training rows.
        y : None
            Ignored.
        sample_weight : array of shape (n,), optional
            Repeat counts: 2 equals the row twice, and 0 omits it.

        Returns
        -------
        array of shape (n, k)
            The scores, which equal `transform(X)`.

        Raises
        ------
        ValueError
            If an argument is invalid, or `X` is not finite or has unresolvable extreme values.
        """
        return self._fit(X, sample_weight, return_scores=True)

    @model_method
    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Add any number of rows to those seen. The result is that of one `fit`.

        After the first call it only accumulates, at d² operations a row, and the components are
        computed when a result is next read. Until there are enough rows, there are fewer components
        than `n_components`, and a column that has not yet varied is not scaled.

        Parameters
        ----------
        X : array of shape (n, d)
            The training rows.
        y : None
            Ignored.
        sample_weight : array of shape (n,), optional
            Repeat counts: 2 equals the row twice, and 0 omits it.

        Returns
        -------
        PCA
            This estimator.

        Raises
        ------
        ValueError
            As in `fit`, or if an earlier `fit` stored no scatter matrix.
        """
        accumulator, dtype = self._get_accumulator()
        rows = self._as_rows(X) if accumulator.summary is None else self._validate_new_rows(X)
        weights = validate_weights(sample_weight, len(rows), allow_all_zero=accumulator.count > 0)
        if weights is not None and not weights.any():
            return self
        n_components, _, solver = self._validate_settings(rows, ("n_features", rows.width))
        scaling = Scaling(self.standardize, check_count("ddof", self.ddof, minimum=0))
        options = SolverOptions(n_components, scaling, solver, rows.dtype)
        dtype = rows.dtype if dtype is None else dtype
        fit = IncrementalFit(accumulator, options, dtype, self.n_components == "mle")
        with (
            enter_data_context(rows, "PCA.partial_fit") as rows,
            drop_zero_weight_rows(rows, weights) as batch,
        ):
            fitted = fit.add_batch(*batch)
        if accumulator.summary is None:
            self._store_fit(X, rows)
        self._set_fitted(**fitted, _training_errors=None, _residual_spectrum=None)
        return self

    @support_set_output
    @differentiable_method
    def transform(self, X: Any) -> Array:
        """Project X onto the components, in one pass.

        Parameters
        ----------
        X : array of shape (..., d)
            Rows with the features of the fit.

        Returns
        -------
        array of shape (..., k)
            The scores.

        Raises
        ------
        ValueError
            If `X` is not finite, or its features or backend differ from those of the fit.
        """
        rows = self._validate_new_rows(X)
        with enter_data_context(rows, "PCA.transform") as rows:
            return collect_finite(self._build_subspace().compute_scores(rows, self.whiten), rows)

    @differentiable_method
    def inverse_transform(self, X: Any) -> Array:
        """Map scores to points of the fitted subspace.

        Parameters
        ----------
        X : array of shape (..., k)
            The scores.

        Returns
        -------
        array of shape (..., d)
            The points, in the units of the data.

        Raises
        ------
        ValueError
            If `X` is not finite, or does not have `n_components_` columns.
        """
        if getattr(self, "n_components_", None) == 0 and tuple(np.shape(X))[1:] == (0,):
            return self._backend.xp.tile(self.mean_[None, :], (np.shape(X)[0], 1))
        rows = self._validate_scores(X)
        with enter_data_context(rows, "PCA.inverse_transform") as rows:
            return collect_finite(self._build_subspace().reconstruct_rows(rows, self.whiten), rows)

    @differentiable_method
    def reconstruction_error(self, X: Any) -> Array:
        """Compute each row's squared distance from the subspace.

        Parameters
        ----------
        X : array of shape (..., d)
            Rows with the features of the fit.

        Returns
        -------
        array of shape (...,)
            The squared distances, in the standardised features if `standardize` is set.

        Raises
        ------
        ValueError
            If `X` is not finite, or its features or backend differ from those of the fit.
        """
        return self._evaluate_per_row(X, Subspace.compute_squared_residuals)

    @differentiable_method
    def mahalanobis(self, X: Any) -> Array:
        """Compute each row's Mahalanobis distance from the mean, under `get_covariance()`.

        Parameters
        ----------
        X : array of shape (..., d)
            Rows with the features of the fit.

        Returns
        -------
        array of shape (...,)
            The distances, not squared. With every component kept, they are the classical ones.

        Raises
        ------
        ValueError
            If `X` is not finite, or its features or backend differ from those of the fit.
        """
        return self._evaluate_per_row(X, Subspace.compute_mahalanobis)

    @row_wise_method
    def is_outlier(self, X: Any, quantile: float = 0.99) -> Array:
        """Flag the rows whose reconstruction error exceeds a quantile of that of clean new rows.

        The threshold is a quantile of the errors that the training rows would have if each were
        left out of the fit. They are estimated without refitting, from each row's leverage and the
        discarded eigenvalues. Large data is sampled: 10,000 rows, or down to 2,000 for many
        features. A quantile beyond 1 − 1/(n + 1) is an extrapolation.

        Parameters
        ----------
        X : array of shape (..., d)
            Rows with the features of the fit.
        quantile : float, default=0.99
            The fraction of clean new rows that are not flagged.

        Returns
        -------
        array of shape (...,)
            True for each outlier.

        Raises
        ------
        ValueError
            If `noise_variance_` is 0, or the model was fitted by `partial_fit`.
        """
        errors = self._evaluate_per_row(X, Subspace.compute_relative_residuals, in_float64=True)
        if self._subspace.noise == 0:
            raise ValueError(
                "is_outlier requires noise_variance_ > 0, and it is 0 with "
                f"n_components_={self.n_components_}. Lower n_components."
            )
        if self._training_errors is None:
            raise ValueError(
                "is_outlier needs the training rows' errors, which partial_fit does not store. "
                "Compare reconstruction_error(X) with a quantile of it on known inliers."
            )
        calibration = self._training_errors, self._residual_spectrum
        return errors > compute_threshold(self._backend, *calibration, quantile)

    @differentiable_method
    def score_samples(self, X: Any) -> Array:
        """Compute each row's log-likelihood under probabilistic PCA.

        Parameters
        ----------
        X : array of shape (..., d)
            Rows with the features of the fit.

        Returns
        -------
        array of shape (...,)
            The log-likelihoods. A variance of 0 is raised to rounding level.

        Raises
        ------
        ValueError
            If `X` is not finite, or its features or backend differ from those of the fit.
        """
        return self._evaluate_per_row(X, Subspace.compute_log_densities)

    @model_method
    def score(self, X: Any, y: Any = None) -> float:
        """Compute the mean log-likelihood of the rows of X.

        Parameters
        ----------
        X : array of shape (n, d)
            Rows with the features of the fit.
        y : None
            Ignored.

        Returns
        -------
        float
            The mean of `score_samples(X)`.

        Raises
        ------
        ValueError
            If `X` is not finite, or its features or backend differ from those of the fit.
        """
        rows = self._validate_new_rows(X)
        with enter_data_context(rows, "PCA.score") as rows:
            return compute_finite_mean(self._build_subspace().compute_log_densities(rows), rows)

    @model_method
    def get_covariance(self) -> Array:
        """Compute the covariance matrix of probabilistic PCA.

        Returns
        -------
        array of shape (d, d)
            The covariance, in the units of the data.
        """
        return self._compute_feature_matrix(
            lambda: self._build_subspace().to_gaussian().compute_covariance()
        )

    @model_method
    def get_precision(self) -> Array:
        """Compute the precision matrix of probabilistic PCA.

        Returns
        -------
        array of shape (d, d)
            The inverse of `get_covariance()`.
        """
        return self._compute_feature_matrix(
            lambda: self._build_subspace().to_gaussian().compute_precision()
        )

    @model_method
    def summary(self) -> "Summary":
        """Tabulate each component's variance, its fraction of the total and its main features.

        Returns
        -------
        Summary
            A printable table. Its `table()` method returns the columns.
        """
        self._check_fitted()
        names = getattr(self, "feature_names_in_", [f"x{j}" for j in range(self.n_features_in_)])
        parts = (self._subspace.deviations, self.explained_variance_ratio_, self.components_)
        return Summary(list(names), *map(self._backend.to_host, parts))

    def _fit(self, X: Any, sample_weight: Any, return_scores: bool) -> Array:
        rows = self._validate_training_rows(X)
        weights = validate_weights(sample_weight, len(rows))
        n, d = count_weighted_rows(len(rows), weights), rows.width
        upper_bound = ("min(n_samples, n_features)", min(n, d))
        n_components, method, solver = self._validate_settings(rows, upper_bound)
        ddof = check_count("ddof", self.ddof, minimum=0, maximum=("n_samples - 1", n - 1))
        check_degrees_of_freedom(sum_weights(n, weights), ddof)
        column_names = get_column_names(X) if self.standardize else None
        scaling = Scaling(self.standardize, ddof, self.constant_columns == "raise", column_names)
        with enter_data_context(rows, "PCA.fit") as rows:
            with drop_zero_weight_rows(rows, weights) as (data, weights):
                axes = compute_principal_axes(data, n_components, method, scaling, solver, weights)
            axes, subspace = select_axes(axes, n_components, ddof, self.n_components == "mle")
            subspace = subspace.refine_noise(data, axes, ddof, solver.tol, weights)
            errors = measure_training_errors(subspace, data, weights, ddof)
            scores = None
            if return_scores:
                scores = collect_finite(subspace.compute_scores(rows, self.whiten), rows)
            fitted = build_fitted_attributes(axes, subspace, rows.dtype)
            # Drop the summary of wide data: it is as large as X, and only `partial_fit` reads it.
            if len(data) < d:
                fitted["_summary"] = None
            self._store_fit(X, rows, **errors, **fitted)
        return scores

    def _get_accumulator(self) -> tuple[BatchAccumulator, DType]:
        """Return the rows seen so far, and float64 if extreme values required it, else None."""
        if isinstance(pending := self._pending, IncrementalFit):
            batches, dtype, data_dtype = pending.batches, pending.dtype, pending.options.data_dtype
        elif not hasattr(self, "_subspace"):
            return BatchAccumulator(), None
        elif self._summary is None:
            raise ValueError(
                f"partial_fit cannot follow fit with svd_solver_={self.svd_solver_!r}: no scatter "
                "matrix was stored, because X was wide or not every eigenvalue was computed "
                "accurately. Pass every batch to partial_fit, including the first."
            )
        else:
            batches = BatchAccumulator(self._summary, self.n_samples_, self._summary.count)
            dtype, data_dtype = self._subspace.dtype, self.components_.dtype
        return batches, None if dtype == data_dtype else dtype

    def _validate_settings(
        self, rows: Rows, upper_bound: tuple[str, int]
    ) -> tuple[float | None, str, EigenSolver]:
        """Validate the parameters, and return (n_components, SVD method, eigensolver).

        The first is a count, a fraction of the variance, or None if every eigenvalue is needed.
        `upper_bound` is the name and the value of the upper bound on a count.
        """
        for flag in ("whiten", "standardize"):
            check_flag(flag, getattr(self, flag))
        check_choice("constant_columns", self.constant_columns, ("raise", "ignore"))
        method = check_choice("svd_solver", self.svd_solver, _SOLVERS)
        method = "randomized" if method == "arpack" else method
        k, seed = self.n_components, self.random_state
        solver = EigenSolver.from_arguments(rows, self.tol, ("solver", "auto"), None, seed)
        if isinstance(k, Integral):
            return check_count("n_components", k, minimum=0, maximum=upper_bound), method, solver
        if isinstance(k, Real) and 0 < float(k) < 1:
            return float(k), method, solver
        if k is None or (isinstance(k, str) and k == "mle"):
            return None, method, solver
        raise ValueError(
            f"n_components={k!r} must be a count, a fraction between 0 and 1, 'mle' or None."
        )

    def _build_subspace(self) -> Subspace:
        """The fitted subspace, with the user's changes, if any, to `components_` or `mean_`."""
        backend, fitted = self._backend, self._subspace

        def apply_user_edits(precise: Array, public: Array) -> Array:
            """Return `precise`, with the entries that were changed in its rounded `public` copy."""
            if precise.dtype == public.dtype or precise.shape != public.shape:
                return public
            is_unchanged = backend.cast(precise, public.dtype) == public
            return backend.xp.where(is_unchanged, precise, backend.to_float64(public))

        mean = backend.to_float64(apply_user_edits(fitted.mean, self.mean_))
        directions = apply_user_edits(fitted.directions, self.components_)
        return replace(fitted, mean=mean, directions=directions)

    @property
    @model_method
    def loadings_(self) -> Array:
        """Each component times its standard deviation, of shape (d, k)."""
        self._check_fitted()
        deviations = self._backend.cast(self._subspace.deviations, self.components_.dtype)
        return self.components_.mT * deviations

    def _evaluate_per_row(
        self, X: Any, measure: Callable[[Subspace, RowSource], Rows], *, in_float64: bool = False
    ) -> Array:
        """Evaluate `measure`, which gives one number for each row of X, as an array (n,)."""
        rows = self._validate_new_rows(X)
        with enter_data_context(rows, "PCA") as rows:
            dtype = rows.backend.xp.float64 if in_float64 else rows.dtype
            return collect_finite(measure(self._build_subspace(), rows), rows, dtype)[:, 0]


def check_degrees_of_freedom(weight: float, ddof: int) -> None:
    """Raise ValueError unless the total `weight` exceeds `ddof`."""
    if weight <= ddof * (1 + 1e-6):
        raise ValueError(
            f"sample_weight adds up to {weight:g}, and variances divide by that less ddof={ddof}, "
            "because a weight counts repeats of a row. Divide the weights by their mean, or set "
            "ddof=0."
        )


def select_axes(
    axes: PrincipalAxes, n_components: float | None, ddof: int, use_mle: bool
) -> tuple[PrincipalAxes, Subspace]:
    """Resolve `n_components`. Return the axes, completed to that count, and their subspace."""
    max_count = min(axes.count, axes.mean.shape[0])
    if use_mle:
        shape = (max(1, axes.count - 1), max(1, axes.nonconstant_count))
        ratios = asarray(axes.variance_ratios, "numpy")[: min(shape)]
        k = max(1, select_by_minka(np.pad(ratios, (0, min(shape) - len(ratios))), shape).rank)
    elif isinstance(n_components, float):
        k = resolve_component_count(n_components, axes.variance_ratios)
    else:
        k = max_count if n_components is None else min(n_components, max_count)
    axes = axes.complete_null_axes(k)
    return axes, Subspace.from_axes(axes, k, ddof)


def measure_training_errors(
    subspace: Subspace, rows: RowSource, weights: Weights, ddof: int
) -> dict[str, Any]:
    """Compute the attributes for the threshold of `is_outlier`, from a fixed sample of rows."""
    if subspace.noise == 0:
        return {"_training_errors": None, "_residual_spectrum": None}
    count = max(SAMPLE_ROW_BOUNDS[0], min(SAMPLE_ROW_BOUNDS[1], _SAMPLE_ENTRIES // rows.width))
    n = count_weighted_rows(len(rows), weights)
    if weights is not None or n > count:
        rows = rows.select_rows(sample_weighted_indices(len(rows), weights, count))
    rows = rows.persist_rows()  # The sample is read twice.
    errors = subspace.estimate_leave_one_out_residuals(rows, n, ddof).collect(local=True)[:, 0]
    if subspace.scale is not None and n > 3:  # E[σ²/s²], for a scale s estimated without the row.
        errors = errors * ((n - 1) / (n - 3))
    gram_count = plan_sample_size(rows.backend, 24 * rows.width, 2, GRAM_ROW_COUNT)
    gram_rows = rows.take(np.arange(0, len(rows), math.ceil(len(rows) / gram_count)))
    return {
        "_training_errors": rows.backend.xp.sort(errors, stable=False),
        "_residual_spectrum": subspace.measure_residual_spectrum(gram_rows, n, ddof),
    }


def build_fitted_attributes(
    axes: PrincipalAxes, subspace: Subspace, dtype: DType
) -> dict[str, Any]:
    """Return the estimator's attributes by name, with the public arrays in `dtype`."""
    k, cast = subspace.directions.shape[0], subspace.backend.cast
    copy_as = subspace.backend.xp.astype  # For the arrays that `subspace` also holds.
    return {
        "components_": cast(subspace.directions, dtype),
        "explained_variance_": cast(subspace.deviations**2, dtype),
        "explained_variance_ratio_": cast(axes.variance_ratios[:k], dtype),
        "singular_values_": cast(axes.singular_values[:k], dtype),
        "mean_": copy_as(axes.mean, dtype),
        "scale_": None if axes.scale is None else copy_as(axes.scale, dtype),
        "noise_variance_": subspace.noise * subspace.noise,
        "n_components_": k,
        "n_samples_": axes.count,
        "svd_solver_": axes.solver,
        "_subspace": subspace,
        "_summary": axes.summary,
    }


@dataclass(frozen=True)
class IncrementalFit:
    """The fit of some batches, which is solved when one of its attributes is first read.

    `dtype` is the minimum working precision.
    """

    batches: BatchAccumulator
    options: SolverOptions
    dtype: DType
    use_mle: bool

    names: ClassVar = frozenset(
        [
            "components_",
            "explained_variance_",
            "explained_variance_ratio_",
            "singular_values_",
            "mean_",
            "scale_",
            "noise_variance_",
            "n_components_",
            "svd_solver_",
            "_subspace",
            "_summary",
        ]
    )

    def add_batch(self, batch: RowSource, weights: Weights) -> dict[str, Any]:
        """Return the estimator's attributes after one more batch, most of them pending.

        The first batch is solved immediately, and so is one of a very different scale. An invalid
        batch then raises in this call, and the earlier fit stays usable.
        """
        previous, weight = self.batches, sum_weights(len(batch), weights)
        fraction = weight / (previous.weight + weight)
        can_defer = previous.weight > self.options.scaling.ddof + 1
        if (
            can_defer
            and previous.summary
            and not is_scale_change(previous.summary, batch, fraction)
        ):
            batches = previous.add_batch(batch, weights)
            count = count_repeated_rows(batches.count, batches.weight)
            return {"_pending": replace(self, batches=batches), "n_samples_": count}
        summary = previous.flush_buffer().summary
        batches = BatchAccumulator(summary, previous.count, previous.weight).add_batch(
            batch, weights
        )
        return replace(self, batches=batches).compute_attributes(summary, batch)

    def compute_attributes(
        self, previous_summary: CentredQR | None = None, batch: RowSource | None = None
    ) -> dict[str, Any]:
        """Solve the fit. The arguments are those of `BatchAccumulator.compute_axes`."""
        ddof, weight = self.options.scaling.ddof, self.batches.weight
        if count_repeated_rows(self.batches.count, weight) <= ddof:  # Too few rows for `ddof` yet.
            ddof = math.ceil(weight * (1 - 1e-6)) - 1
        check_degrees_of_freedom(weight, ddof)
        options = self.options._replace(scaling=replace(self.options.scaling, ddof=ddof))
        axes = self.batches.compute_axes(options, self.dtype, previous_summary, batch)
        axes, subspace = select_axes(axes, options.n_components, ddof, self.use_mle)
        return build_fitted_attributes(axes, subspace, options.data_dtype)


@dataclass(frozen=True, repr=False)
class Summary:
    """The result of `PCA.summary`. Print it, or pass `table()` to a data frame.

    Attributes
    ----------
    features : list of str
        The names of the d features.
    deviations, shares : ndarray of shape (k,)
        Each component's standard deviation, and its fraction of the total variance.
    components : ndarray of shape (k, d)
        The principal axes.
    """

    features: list[str]
    deviations: NDArray[Any]
    shares: NDArray[Any]
    components: NDArray[Any]

    def table(self) -> dict[str, NDArray[Any]]:
        """Return named columns with one row per component."""
        return {
            "component": np.arange(1, len(self.shares) + 1),
            "standard_deviation": self.deviations,
            "variance": self.deviations**2,
            "share": self.shares,
            "cumulative_share": np.cumsum(self.shares, dtype=np.float64),
        }

    def __repr__(self) -> str:
        columns = {name: column[:_MAX_DISPLAY_ROWS] for name, column in self.table().items()}
        cells = {
            "component": [str(j) for j in columns["component"]],
            "std dev": [f"{x:.4g}" for x in columns["standard_deviation"]],
            "variance": [f"{x:.4g}" for x in columns["variance"]],
            "share": [f"{x:.1%}" for x in columns["share"]],
            "cumulative": [f"{x:.1%}" for x in columns["cumulative_share"]],
            "largest weights": [*map(self._format_weights, self.components[:_MAX_DISPLAY_ROWS])],
        }
        lines = format_table(cells, left_aligned=["largest weights"])
        if (omitted_count := len(self.shares) - _MAX_DISPLAY_ROWS) > 0:
            lines.append(f"and {omitted_count} more, to a cumulative {self.shares.sum():.1%}")
        return "\n".join(lines)

    def _format_weights(self, weights: NDArray[Any]) -> str:
        # Round first, so that equal weights are listed in the same order on every backend.
        largest = np.argsort(-np.abs(weights).round(6), kind="stable")[:_MAX_DISPLAY_FEATURES]
        return ", ".join(f"{self.features[i]} {weights[i]:+.2f}" for i in largest)
