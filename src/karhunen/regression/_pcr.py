"""Principal components regression."""

import math
from typing import Any

import numpy as np

from karhunen._backend import Array
from karhunen._data.inputs import as_rows
from karhunen._schema import DeviceArray, Scalar, register_schema
from karhunen.linalg._eigh import EigenSolver
from karhunen.linalg._operators import MatrixOperator
from karhunen.linalg._results import compute_sign_flips
from karhunen.regression._base import ComponentRegressor, SelectedFit
from karhunen.regression._path import RegressionPath
from karhunen.regression._reduced import NormalEquations, ReducedProblem


@register_schema("PCR", n_components_=Scalar(int, "k"), components_=DeviceArray("k d"))
class PCR(ComponentRegressor):
    """Fit least squares on the first k principal components: β = Σⱼ vⱼ·uⱼᵀy/σⱼ.

    One pass of n·d·min(n, d) operations gives the fit for every count from 0 to k, and their
    cross-validation. Nearly collinear columns take a second, narrower pass.

    Parameters
    ----------
    n_components : int or None, default=None
        The count k, or with `cv` its maximum. None is the rank of X, which gives least squares.
    scale : bool, default=False
        Divide each column of X by its standard deviation.
    cv : int, splitter, list of (train, test) indices or None, default=None
        Select the count by the mean squared error on held-out rows. An int is a number of
        consecutive folds. Each fold is centred, scaled and fitted on its training rows alone.

    Attributes
    ----------
    coef_ : array of shape (d,) or (t, d)
        The coefficients.
    intercept_ : float or array of shape (t,)
        The intercepts.
    n_components_ : int
        The count in use, which is at most `rank_`.
    components_ : array of shape (`n_components_`, d)
        The principal axes.
    shrinkage_factors_ : array of shape (rank,)
        The ratio of each principal component's coefficient to its least-squares value.
    mse_path_ : array of shape (fits, folds) or None
        The held-out error of each fit on the path, or None without `cv`.
    singular_values_ : array of shape (rank,)
        The singular values of X after centring and scaling.
    rank_ : int
        The number of directions in which X varies by more than its rounding error.

    Examples
    --------
    >>> from karhunen import PCR
    >>> X = [[0.0, 0.0], [1.0, 1.0], [2.0, 2.0]]
    >>> PCR(1).fit(X, [1.0, 5.0, 9.0]).coef_.round(3)
    array([2., 2.])
    """

    def __init__(
        self, n_components: int | None = None, *, scale: bool = False, cv: Any = None
    ) -> None:
        self.n_components = n_components
        self.scale = scale
        self.cv = cv

    def _get_span_size(self, t: int) -> int | None:
        return self.n_components

    def _compute_span(self, equations: NormalEquations) -> Array:
        """Compute the k leading eigenvectors of XᵀX."""
        k = self.n_components or 0
        # An eigenvector's error is about the square root of its eigenvalue's.
        tol = (equations.tol / 10) ** 2
        width = 8 * math.ceil((k + 4) / 8)  # Products are cheap, so a narrow block is faster.
        solver = EigenSolver(tol, np.random.default_rng(0), width=width)
        return solver.find_eigenpairs(MatrixOperator(as_rows(equations.gram)), k).vectors

    def _fit_path(self, reduced: ReducedProblem, grid: int) -> RegressionPath:
        k = min(grid, reduced.rank)
        basis = reduced.axes[:, :k] / reduced.singular_values[:k]
        return RegressionPath.from_component_counts(reduced, basis, reduced.targets[:k, :], grid)

    def _select_fit(self, reduced: ReducedProblem, grid: int, errors: Array | None) -> SelectedFit:
        backend = reduced.backend
        k = min(self._select_component_count(reduced, grid, errors), reduced.rank)
        axes = reduced.axes[:, :k]
        return SelectedFit(
            self._fit_path(reduced, k).select_fit(k),
            backend.to_float64(backend.arange(slice(0, reduced.rank)) < k),
            {"n_components_": k, "components_": (axes * compute_sign_flips(backend, axes)).mT},
        )
