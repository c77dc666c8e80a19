"""The Nyström kernel PCA estimator."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.exceptions import ConvergenceWarning

from karhunen._arguments import Seed, check_choice, check_count, check_number
from karhunen._backend import Array, Floats
from karhunen._data.inputs import get_stored_data
from karhunen._data.source import RowSource
from karhunen._estimator.decorators import model_method
from karhunen._kernels.base import Kernel
from karhunen._kernels.factory import KernelSpec
from karhunen._kernels.user_defined import Precomputed
from karhunen._schema import DeviceArray, HostArray, Scalar, register_schema
from karhunen._warnings import emit_warning
from karhunen.kernel_pca._base import FitResult, KernelEmbedding
from karhunen.kernel_pca._exact import compute_exact_components, compute_exact_trace
from karhunen.kernel_pca._landmark_search import (
    FitWithError,
    choose_first_count,
    fit_and_estimate_error,
    fit_fixed_count,
    fit_to_error,
    should_solve_exactly,
)
from karhunen.kernel_pca._landmarks import LandmarkSampler, validate_landmarks
from karhunen.linalg._eigh import EigenSolver

_LANDMARKS_FOR_ALL_COMPONENTS = 1000
_SOLVER_ERROR_FRACTION = 0.2  # Of `max_error`.


@register_schema(
    "NystromKernelPCA",
    approximation_error_=DeviceArray("k"),
    eigenvalue_error_=DeviceArray("k"),
    landmark_indices_=HostArray("m", "integer", optional=True),
    regularization_=Scalar(float),
    holds_training_rows=Scalar(bool, attribute="_holds_training_rows"),
)
class NystromKernelPCA(KernelEmbedding):
    """Kernel PCA to a chosen accuracy, on any number of rows, by the Nyström approximation.

    It is kernel PCA of K_nm K_mm⁻¹ K_mn for m landmarks, centred on all n rows. Nothing of size
    n × m is needed. Each pass costs about n·m·(2d + 4k + 80) operations, and a decaying spectrum
    takes one to three. X may be a memory map larger than RAM, or a `stream` to a GPU.

    Parameters
    ----------
    n_components : int or None, default=2
        At most the number of landmarks. None keeps every component that has variance.
    max_error : float, default=0.01
        With n_landmarks="auto", the relative error allowed in each eigenvalue, against exact kernel
        PCA. Where the memory budget cannot reach it, a `ConvergenceWarning` says so.
    n_landmarks : "auto" or int, default="auto"
        "auto" takes as many as `max_error` needs, from 32 up, or on a GPU from up to 512. If that
        is more than half the rows, it solves the exact problem, and `save` then needs
        `include_rows=True`. An int fixes m, or n if that is less. An array in `landmarks`
        overrules it.
    landmarks : {"auto", "kmeans", "uniform", "rpcholesky"} or array, default="auto"
        "auto" is the centres of k-means for dense rows and kernels for which a centre makes sense,
        and otherwise uniform rows. "rpcholesky" is rows by randomly pivoted Cholesky. An array
        holds row indices (m,) or points (m, d).
    kernel, gamma, degree, coef0, nu, kernel_params, preimage, alpha : object
        As in `KernelPCA`.
    fit_inverse_transform : bool, default=False
        Learn ridge pre-images in `fit`, from up to 3000 training rows, which a saved model then
        reveals. Otherwise they are learned from the landmarks.
    eigen_solver : {"auto", "dense", "lanczos"}, default="auto"
        As in `KernelPCA`.
    tol : float, optional
        The eigensolver's relative accuracy. When `max_error` chooses the landmarks, a fifth of
        that is the default and the most. Otherwise it is as in `KernelPCA`.
    max_iter, remove_zero_eig : object
        As in `KernelPCA`.
    random_state : int, Generator or None, default=None
        Seeds the landmarks. For one count, a seed gives the same ones on every backend.

    Attributes
    ----------
    eigenvalue_error_ : array of shape (k,)
        The estimate of each eigenvalue's relative error.
    approximation_error_ : array of shape (k,)
        ‖K̃u − λu‖/λ for the exact centred kernel K̃, estimated from a sample of its rows. The
        scores are off by about that over the relative gap to the next eigenvalue. It is infinite
        for a component that the landmarks miss altogether.
    landmarks_ : array of shape (m, d) or None
        The landmarks, or None for a precomputed kernel.
    landmark_indices_ : NumPy array of shape (m,) or None
        Their row indices, or None where the landmarks are not all rows of X.
    n_landmarks_ : int
        The number of landmarks, m.
    regularization_ : float
        The ridge that was added to the diagonal of K_mm.
    eigenvalues_, explained_variance_, explained_variance_ratio_ : array of shape (k,)
        As in `KernelPCA`. The ratio is to the trace of the exact K̃.
    negative_eigenvalue_, gamma_, n_components_, eigen_solver_, n_iter_, kernel_path_ : object
        As in `KernelPCA`.

    Examples
    --------
    >>> import numpy as np
    >>> from karhunen import NystromKernelPCA
    >>> X = np.random.default_rng(0).standard_normal((5000, 4))
    >>> model = NystromKernelPCA(3, max_error=0.01, random_state=0)
    >>> model.fit_transform(X).shape
    (5000, 3)
    >>> bool(model.eigenvalue_error_.max() <= 0.01)
    True
    """

    _signs_by_skewness = True

    def __init__(
        self,
        n_components: int | None = 2,
        *,
        max_error: float = 0.01,
        n_landmarks: int | str = "auto",
        landmarks: str | ArrayLike = "auto",
        kernel: KernelSpec = "rbf",
        gamma: float | str | None = "median",
        degree: float = 3,
        coef0: float = 1,
        nu: float = 1.5,
        kernel_params: Mapping[str, Any] | None = None,
        preimage: str = "auto",
        alpha: float = 1.0,
        fit_inverse_transform: bool = False,
        eigen_solver: str = "auto",
        tol: float | None = None,
        max_iter: int | None = None,
        remove_zero_eig: bool = False,
        random_state: Seed = None,
    ) -> None:
        self.n_components = n_components
        self.max_error = max_error
        self.n_landmarks = n_landmarks
        self.landmarks = landmarks
        self.kernel = kernel
        self.gamma = gamma
        self.degree = degree
        self.coef0 = coef0
        self.nu = nu
        self.kernel_params = kernel_params
        self.preimage = preimage
        self.alpha = alpha
        self.fit_inverse_transform = fit_inverse_transform
        self.eigen_solver = eigen_solver
        self.tol = tol
        self.max_iter = max_iter
        self.remove_zero_eig = remove_zero_eig
        self.random_state = random_state

    @property
    @model_method
    def landmarks_(self) -> Array:
        self._check_fitted()
        reference_points = self._expansion.reference_points
        if isinstance(self._expansion.kernel, Precomputed):
            return None
        return (
            get_stored_data(reference_points)
            if reference_points.omits_zeros
            else reference_points.collect(copy=False)
        )

    @property
    @model_method
    def n_landmarks_(self) -> int:
        self._check_fitted()
        return len(self._expansion.reference_points)

    def _compute_components(
        self, rows: RowSource, kernel: Kernel, solver: EigenSolver, keep_scores: bool
    ) -> FitResult:
        n = len(rows)
        max_error = check_number("max_error", self.max_error, above=0, below=1)
        if isinstance(self.n_landmarks, str):
            check_choice("n_landmarks", self.n_landmarks, ["auto"], alternative="a count")
        if not isinstance(self.landmarks, str):
            landmarks = validate_landmarks(rows, kernel, self.landmarks)
            k = self._resolve_n_components("n_landmarks", len(landmarks))
            return self._build_fit_result(
                rows,
                fit_and_estimate_error(rows, kernel, landmarks, k, solver, keep_scores=keep_scores),
                k,
            )

        sampler = LandmarkSampler(rows, kernel, self.landmarks, solver.rng)
        if self.n_landmarks != "auto" or self.n_components is None:
            count = (
                _LANDMARKS_FOR_ALL_COMPONENTS if self.n_landmarks == "auto" else self.n_landmarks
            )
            count = min(check_count("n_landmarks", count), n)
            k = self._resolve_n_components("n_landmarks", count)
            covers_groups = self.landmarks in ("auto", "kmeans") and count < n
            assessed = fit_fixed_count(
                rows,
                kernel,
                sampler,
                count,
                k,
                solver,
                keep_scores=keep_scores,
                covers_groups=covers_groups,
            )
        else:
            k = self._resolve_n_components("n_samples", n)
            tol = _SOLVER_ERROR_FRACTION * max_error
            # An explicit tol, and the default one of an exact solution, may only be tighter.
            if self.tol or should_solve_exactly(n, choose_first_count(rows, k)):
                tol = min(tol, solver.tol)
            solver = replace(solver, tol=tol)
            allows_exact = solver.is_feasible(rows.backend, n, k)
            search_result = fit_to_error(
                rows,
                kernel,
                sampler,
                k,
                max_error,
                solver,
                keep_scores=keep_scores,
                allows_exact=allows_exact,
            )
            if not isinstance(search_result, FitWithError):
                return self._solve_exactly(rows, kernel, k, solver)
            assessed = search_result
        result = self._build_fit_result(rows, assessed, k)
        if self.n_landmarks == "auto":
            self._warn_if_inaccurate(assessed, result.components.scores.width, max_error)
        return result

    def _build_fit_result(self, rows: RowSource, assessed: FitWithError, k: int) -> FitResult:
        backend, (fit, error, _) = rows.backend, assessed
        components = self._truncate_components(fit.components, k)

        def to_attribute(errors: Floats) -> Array:
            return backend.cast(backend.asarray(errors[: components.scores.width]), rows.dtype)

        attributes = {
            "approximation_error_": to_attribute(error.residuals),
            "eigenvalue_error_": to_attribute(error.eigenvalue_errors),
            "landmark_indices_": fit.basis.landmarks.indices,
            "regularization_": fit.basis.ridge,
            "_holds_training_rows": fit.basis.landmarks.contains_most_rows(rows, fit.basis.kernel),
        }
        return FitResult(components, error.trace, attributes)

    def _solve_exactly(
        self, rows: RowSource, kernel: Kernel, k: int, solver: EigenSolver
    ) -> FitResult:
        """Every row is a landmark, and only the solver leaves an error."""
        backend, xp, all_indices = rows.backend, rows.backend.xp, np.arange(len(rows))
        local = rows if rows.is_cheap_to_sample else rows.take(all_indices)
        components = self._truncate_components(
            compute_exact_components(local, kernel, k, solver)[0], k
        )
        if local is not rows:  # The scores belong where the rows are.
            components = replace(components, scores=components.expansion(rows))
        values = components.eigenvalues
        residuals = xp.where(values > 0, components.residuals / values, 0.0)
        attributes = {
            "approximation_error_": backend.cast(residuals, rows.dtype),
            "eigenvalue_error_": backend.cast(
                xp.where(residuals < solver.tol, residuals, solver.tol), rows.dtype
            ),
            "landmark_indices_": all_indices,
            "regularization_": 0.0,
            "_holds_training_rows": not isinstance(kernel, Precomputed),
        }
        return FitResult(components, compute_exact_trace(local, components), attributes)

    def _warn_if_inaccurate(self, assessed: FitWithError, k: int, max_error: float) -> None:
        bounds, count = assessed.error.bounds[:k], len(assessed.fit.basis)
        errors = np.maximum(bounds, assessed.error.eigenvalue_errors[:k])
        if errors.max(initial=0) <= max_error:
            return
        if self.n_components is None:
            remedy = "Set n_components, so that landmarks can be added, or set n_landmarks"
        elif bounds.max() <= max_error:
            remedy = (
                "The weakest components are too near rounding for more landmarks to help. Ask for "
                "fewer components or a narrower kernel (a higher gamma), or use KernelPCA"
            )
        else:
            remedy = (
                "Raise memory_budget (karhunen.config_context) to allow more, or ask for fewer "
                "components, a wider kernel (a lower gamma) or a larger max_error"
            )
        emit_warning(
            f"With {count:,} landmarks, the eigenvalues have a relative error of up to "
            f"{errors.max():.2g}, and max_error={max_error:g}. {remedy}.",
            ConvergenceWarning,
        )
