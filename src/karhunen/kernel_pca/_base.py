"""What the two kernel PCA estimators share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from karhunen._arguments import Seed, check_choice, check_count, check_flag, check_number
from karhunen._backend import Array, DType
from karhunen._data.checks import (
    check_finite,
    check_square,
    check_symmetric,
    collect_finite,
    validate_finite_rows,
)
from karhunen._data.rows import Rows
from karhunen._data.source import RowSource, enter_data_context, sample_indices
from karhunen._estimator import Transformer
from karhunen._estimator.decorators import (
    differentiable_method,
    model_method,
    row_wise_method,
    support_set_output,
)
from karhunen._kernels.base import Kernel
from karhunen._kernels.dot_product import Linear, Polynomial
from karhunen._kernels.factory import KernelSpec, make_kernel
from karhunen._kernels.operator import KernelExpansion
from karhunen._kernels.radial import is_gaussian
from karhunen._kernels.rounding import OVERFLOW_REMEDY
from karhunen._kernels.user_defined import Precomputed
from karhunen._schema import DataRows, DeviceArray, NestedObject, Scalar, register_schema
from karhunen.kernel_pca._components import (
    Components,
    FeatureMean,
    TrainingErrors,
    compute_errors,
    extend_saturated,
    measure_training_errors,
    project_rows,
)
from karhunen.kernel_pca._preimage import (
    MAX_PREIMAGE_ROWS,
    compute_fixed_point_preimages,
    fit_preimage_map,
)
from karhunen.linalg._eigh import EigenSolver
from karhunen.linalg._outliers import SAMPLE_ROW_BOUNDS, ResidualSpectrum, compute_threshold
from karhunen.linalg._precision import MAX_RATIO_GRAM, validate_resolution
from karhunen.linalg._results import compute_skewness_signs

_SAMPLE_FLOPS = 1e9
_TYPICAL_LANDMARK_COUNT = 512
# The least eigenvalue, over the largest, that a Gram matrix in float64 holds.
_MIN_EIGENVALUE_RATIO = 1e-12


class FitResult(NamedTuple):
    """The components, the centred Gram matrix's trace, and the subclass's own attributes."""

    components: Components
    trace: float
    attributes: dict[str, Any]


@register_schema(
    n_components_=Scalar(int, "k"),
    eigenvalues_=DeviceArray("k"),
    explained_variance_=DeviceArray("k"),
    explained_variance_ratio_=DeviceArray("k"),
    negative_eigenvalue_=Scalar(float),
    gamma_=Scalar(float, optional=True),
    eigen_solver_=Scalar(str),
    n_iter_=Scalar(int),
    kernel_path_=Scalar(str),
    expansion=NestedObject(KernelExpansion, {"k": "k", "m": "m"}, attribute="_expansion"),
    preimage_rows=DataRows("_ d", attribute="_examples", optional=True),
    preimage=NestedObject(
        KernelExpansion, {"k": "d", "d": "k"}, attribute="_preimage", optional=True
    ),
    feature_mean=NestedObject(FeatureMean, {"m": "m"}, attribute="_mean", optional=True),
    training_errors=DeviceArray("_", "float64", attribute="_training_errors", optional=True),
    residual_spectrum=NestedObject(ResidualSpectrum, attribute="_residual_spectrum", optional=True),
)
class KernelEmbedding(Transformer, ABC):
    """Validation, the fitted attributes, `transform`, novelty and pre-images. Subclasses solve."""

    n_components: int | None
    kernel: KernelSpec
    gamma: float | str | None
    degree: float
    coef0: float
    nu: float
    kernel_params: Mapping[str, Any] | None
    preimage: str
    alpha: float
    fit_inverse_transform: bool
    eigen_solver: str
    tol: float | None
    max_iter: int | None
    remove_zero_eig: bool
    random_state: Seed

    _signs_by_skewness: ClassVar[bool] = False
    """Whether the solver leaves the signs open, because its largest score depends on the seed."""

    negative_eigenvalue_: float
    _expansion: KernelExpansion
    _mean: FeatureMean | None
    _training_errors: Array | None
    _residual_spectrum: ResidualSpectrum | None
    _examples: RowSource | None
    """Rows that replace the reference points in the pre-image regression. Only `load` sets it."""
    _preimage: KernelExpansion | None

    @abstractmethod
    def _compute_components(
        self, rows: RowSource, kernel: Kernel, solver: EigenSolver, keep_scores: bool
    ) -> FitResult: ...

    @model_method
    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn the components of X.

        Parameters
        ----------
        X : array of shape (n, d)
            The training rows, or their (n, n) kernel matrix if `kernel` is "precomputed".
        y : object, optional
            Ignored.

        Returns
        -------
        Self
            The fitted estimator.

        Raises
        ------
        ValueError
            If a parameter is invalid, or X has NaN or infinity.
        MemoryError
            If the problem does not fit in `memory_budget`.
        ConvergenceError
            If the eigensolver does not reach `tol` in `max_iter` passes.
        """
        self._fit(X, keep_scores=False)
        return self

    @support_set_output
    @model_method
    def fit_transform(self, X: Any, y: Any = None) -> Array:
        """Learn the components of X, and return its scores.

        Parameters
        ----------
        X : array of shape (n, d)
            The training rows, or their (n, n) kernel matrix if `kernel` is "precomputed".
        y : object, optional
            Ignored.

        Returns
        -------
        array of shape (n, n_components)
            The scores, equal to `transform(X)`.

        Raises
        ------
        ValueError
            If a parameter is invalid, or X has NaN or infinity.
        MemoryError
            If the problem does not fit in `memory_budget`.
        ConvergenceError
            If the eigensolver does not reach `tol` in `max_iter` passes.
        """
        return self._fit(X, keep_scores=True)

    @support_set_output
    @differentiable_method
    def transform(self, X: Any) -> Array:
        """Compute the scores of X in one pass.

        Parameters
        ----------
        X : array of shape (n, d)
            New rows. For a precomputed kernel, each row's kernel against all the training rows.

        Returns
        -------
        array of shape (n, n_components)
            The scores.
        """
        with enter_data_context(
            self._validate_new_rows(X), f"{type(self).__name__}.transform"
        ) as rows:
            expansion = self._expansion
            # exp(left·rightᵀ) turns NaN and infinity into NaN, which the result's check finds.
            is_exponential = (
                expansion.kernel.exponent_scale and not expansion.reference_points.omits_zeros
            )
            scores = expansion(rows if is_exponential else self._validate_rows(rows))
            return collect_finite(scores, rows, remedy=OVERFLOW_REMEDY)

    @differentiable_method
    def inverse_transform(self, X: Any) -> Array:
        """Find pre-images of the scores X, by the method that `preimage` names.

        Parameters
        ----------
        X : array of shape (n, n_components)
            The scores.

        Returns
        -------
        array of shape (n, d)
            Rows whose scores are close to X.

        Raises
        ------
        ValueError
            If the kernel is precomputed, or no component has variance.
        """
        with enter_data_context(
            self._validate_scores(X), f"{type(self).__name__}.inverse_transform"
        ) as rows:
            expansion = self._expansion
            _check_invertible(expansion)
            if self._uses_fixed_point(expansion.kernel):
                preimages = compute_fixed_point_preimages(
                    validate_finite_rows(rows), expansion, self._get_feature_mean()
                )
            elif self._preimage is not None:
                preimages = self._preimage(validate_finite_rows(rows))
            else:
                examples = expansion.reference_points if self._examples is None else self._examples
                preimages = fit_preimage_map(expansion, examples, self._validate_alpha())(
                    validate_finite_rows(rows)
                )
            return collect_finite(preimages, rows)

    @differentiable_method
    def reconstruction_error(self, X: Any) -> Array:
        """Compute each row's squared distance from the fitted subspace in feature space.

        It is large for a row unlike the training rows, even where the row's scores look ordinary.

        Parameters
        ----------
        X : array of shape (n, d)
            New rows.

        Returns
        -------
        array of shape (n,)
            The squared distances.

        Raises
        ------
        ValueError
            If the kernel is precomputed or indefinite.
        """
        with enter_data_context(
            self._validate_new_rows(X), f"{type(self).__name__}.reconstruction_error"
        ) as rows:
            return self._compute_errors(rows, rows.dtype)

    @row_wise_method
    def is_outlier(self, X: Any, quantile: float = 0.99) -> Array:
        """Flag the rows whose reconstruction error exceeds a quantile of clean new rows'.

        The quantile comes from the errors that the training rows would have if each were left out
        of the fit. For large data, a fixed sample of 2,000 to 10,000 rows is used. Rows that are
        too distant for the kernel to tell apart are ranked by their Euclidean distance.

        Parameters
        ----------
        X : array of shape (n, d)
            New rows.
        quantile : float, default=0.99
            The fraction of clean new rows that should not be flagged.

        Returns
        -------
        bool array of shape (n,)
            True for an outlier.

        Raises
        ------
        ValueError
            If the kernel is precomputed or indefinite.
        """
        with enter_data_context(
            self._validate_new_rows(X), f"{type(self).__name__}.is_outlier"
        ) as rows:
            errors = self._compute_errors(rows, rows.backend.xp.float64)
            threshold = compute_threshold(
                rows.backend, self._training_errors, self._residual_spectrum, quantile
            )
            return (
                extend_saturated(rows, errors, self._expansion, self._get_feature_mean())
                > threshold
            )

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == "precomputed"
        tags.input_tags.positive_only = self.kernel == "chi2"
        return tags

    def _fit(self, X: Any, keep_scores: bool) -> Array:
        rows = self._validate_training_rows(X)
        self._resolve_n_components("n_samples", len(rows))
        self._validate_alpha()
        check_flag("fit_inverse_transform", self.fit_inverse_transform)
        method = ("eigen_solver", self.eigen_solver)
        solver = EigenSolver.from_arguments(
            rows, self.tol, method, self.max_iter, self.random_state
        )
        with enter_data_context(rows, f"{type(self).__name__}.fit") as rows:
            kernel = self._make_validated_kernel(rows)
            fits_preimage = not self._uses_fixed_point(kernel) and self.fit_inverse_transform
            components, trace, subclass_attributes = self._compute_components(
                rows, kernel, solver, keep_scores
            )
            _validate_component_resolution(rows, kernel, components.eigenvalues, self.n_components)
            components, (errors, spectrum) = self._finish_components(rows, components)
            scores = None
            if keep_scores:
                scores = collect_finite(components.scores, rows, remedy=OVERFLOW_REMEDY)
            expansion = components.expansion
            attributes = subclass_attributes | _build_common_attributes(rows, components, trace)
            attributes |= {"_training_errors": errors, "_residual_spectrum": spectrum}
            del components  # It may hold tiles, and learning pre-images needs their memory.
            preimage = None
            if fits_preimage:
                _check_invertible(expansion)
                preimage = fit_preimage_map(
                    expansion, rows.sample_rows(MAX_PREIMAGE_ROWS), self._validate_alpha()
                )
            self._store_fit(X, rows, _examples=None, _preimage=preimage, **attributes)
        return scores

    def _finish_components(
        self, rows: RowSource, components: Components
    ) -> tuple[Components, TrainingErrors]:
        """Fix the signs and measure the errors on a sample of rows, which no seed affects."""
        backend, expansion = rows.backend, components.expansion
        is_precomputed = isinstance(expansion.kernel, Precomputed)
        has_errors = not is_precomputed and components.negative_eigenvalue == 0
        errors = TrainingErrors()
        if not (has_errors or self._signs_by_skewness):
            return components, errors
        reference_count = _TYPICAL_LANDMARK_COUNT if self._signs_by_skewness else len(rows)
        count = np.clip(
            _SAMPLE_FLOPS / reference_count / (2 * rows.width + 100), *SAMPLE_ROW_BOUNDS
        )
        sample = rows.select_rows(sample_indices(len(rows), int(count)), local=True)
        projections = backend.to_float64(project_rows(sample, expansion, components.mean).collect())
        if has_errors:
            errors = measure_training_errors(sample, projections, components)
        if self._signs_by_skewness:
            components = components.flip_signs(compute_skewness_signs(backend, projections[:, :-1]))
        return components, errors

    def _resolve_n_components(self, bound_name: str, maximum: int) -> int:
        """The number of components to solve for."""
        if self.n_components is None:
            return maximum
        return check_count("n_components", self.n_components, maximum=(bound_name, maximum))

    def _truncate_components(self, components: Components, k: int) -> Components:
        """The first k components, less those without variance if the parameters say so."""
        components = components.select_leading(k)
        drops_null = self.n_components is None or self.remove_zero_eig
        return components.drop_null() if drops_null else components

    def _validate_alpha(self) -> float:
        return check_number("alpha", self.alpha, above=0)

    def _make_validated_kernel(self, rows: RowSource) -> Kernel:
        if self.kernel == "precomputed":
            check_square(rows, "A precomputed kernel")
        largest = check_finite(rows)
        if self.kernel == "precomputed":
            check_symmetric(rows, largest, "A precomputed kernel")
        parameters = {name: getattr(self, name) for name in ("gamma", "degree", "coef0", "nu")}
        kernel = make_kernel(rows, self.kernel, self.kernel_params, **parameters)
        kernel.check_domain(rows)
        return kernel

    def _validate_rows(self, rows: RowSource) -> Rows:
        validated = validate_finite_rows(rows)
        self._expansion.kernel.check_domain(rows)
        return validated

    def _uses_fixed_point(self, kernel: Kernel) -> bool:
        """Whether pre-images come from the fixed point. Setting `alpha` asks for the regression."""
        method = check_choice("preimage", self.preimage, ("auto", "fixed-point", "ridge"))
        if method == "fixed-point" and not is_gaussian(kernel):
            raise ValueError(
                f"preimage='fixed-point' is for kernel='rbf', and kernel={self.kernel!r}. "
                "Use 'ridge'."
            )
        return method == "fixed-point" or (
            method == "auto" and is_gaussian(kernel) and self.alpha == 1
        )

    def _get_feature_mean(self) -> FeatureMean:
        if self._mean is None:
            raise ValueError(
                "This model was saved without the mean of its features, which novelty and "
                "fixed-point pre-images need. Fit it again."
            )
        return self._mean

    def _compute_errors(self, rows: RowSource, dtype: DType) -> Array:
        mean = self._get_feature_mean()
        if isinstance(self._expansion.kernel, Precomputed):
            raise ValueError(
                "A reconstruction error needs k(x, x) for each new row, which "
                "kernel='precomputed' does not give. Use a named or callable kernel."
            )
        if self._training_errors is None:
            raise ValueError(
                f"The kernel has a negative eigenvalue, {self.negative_eigenvalue_:.3g}, "
                "so there are no distances in feature space. Use another, such as 'rbf'."
            )
        self._validate_rows(rows)
        errors = compute_errors(rows, self._expansion, mean)
        return collect_finite(errors, rows, dtype, remedy=OVERFLOW_REMEDY)[:, 0]


def _build_common_attributes(
    rows: RowSource, components: Components, trace: float
) -> dict[str, Any]:
    """The fitted attributes that both estimators take from their components."""
    backend, xp = rows.backend, rows.backend.xp
    kernel, eigenvalues = components.expansion.kernel, components.eigenvalues
    # Negative eigenvalues can cancel most of the trace, which is then no total of the variances.
    is_total = trace > 0 and (kernel.is_definite or not xp.any(eigenvalues > 1.01 * trace))
    ratios = eigenvalues / trace if is_total else xp.where(eigenvalues > 0, xp.nan, eigenvalues)
    return {
        "n_components_": eigenvalues.shape[0],
        "eigenvalues_": backend.cast(eigenvalues, rows.dtype),
        "explained_variance_": backend.cast(eigenvalues / (len(rows) - 1), rows.dtype),
        "explained_variance_ratio_": backend.cast(ratios, rows.dtype),
        "negative_eigenvalue_": components.negative_eigenvalue,
        "gamma_": getattr(kernel, "gamma", None),
        "eigen_solver_": components.solver,
        "n_iter_": components.passes,
        "kernel_path_": "fused" if components.is_fused else "plain",
        "_expansion": components.expansion,
        "_mean": components.mean,
    }


def _validate_component_resolution(
    rows: RowSource, kernel: Kernel, eigenvalues: Array, n_components: int | None
) -> None:
    """Raise ValueError if products of extreme values have left a requested component unresolved."""
    xp = rows.backend.xp
    if not isinstance(kernel, Linear | Polynomial) or eigenvalues.shape[0] == 0:
        return
    # Components without variance may already have been dropped.
    expected_count = n_components or min(len(rows) - 1, rows.width)
    if eigenvalues.shape[0] >= expected_count and bool(
        eigenvalues[-1] > _MIN_EIGENVALUE_RATIO * eigenvalues[0]
    ):
        return
    spreads = rows.astype(xp.float64).compute_column_statistics().norms / len(rows) ** 0.5
    validate_resolution(rows, spreads, MAX_RATIO_GRAM ** (1 / getattr(kernel, "degree", 1)))


def _check_invertible(expansion: KernelExpansion) -> None:
    if isinstance(expansion.kernel, Precomputed):
        raise ValueError(
            "Pre-images are rows of the data, which kernel='precomputed' never sees. "
            "Pass the data with a named or callable kernel."
        )
    if expansion.weights.shape[1] == 0:
        raise ValueError("No component has any variance, so there are no scores to invert.")
