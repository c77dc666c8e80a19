"""Ridge regression."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from karhunen._arguments import check_flag, check_number
from karhunen._backend import Array, asarray
from karhunen._schema import DeviceArray, Scalar, register_schema
from karhunen.regression._base import Regressor, SelectedFit
from karhunen.regression._path import RegressionPath
from karhunen.regression._reduced import NormalEquations, ReducedProblem

_DEFAULT_GRID_SIZE = 100


@register_schema(
    "Ridge",
    alpha_=Scalar(float),
    df_=Scalar(float),
    alphas_=DeviceArray("p"),
    df_path_=DeviceArray("p"),
)
class Ridge(Regressor):
    """Minimise ‖y − Xβ‖² + α‖β‖², which gives β = Σⱼ vⱼ·σⱼ·uⱼᵀy/(σⱼ² + α).

    One pass of n·d·min(n, d) operations gives the fit for every penalty, and their
    cross-validation. Nearly collinear columns take a second, narrower pass.

    Parameters
    ----------
    alpha : float, default=1.0
        The penalty α, unless `df` or `cv` is set. 0 gives the minimum-norm least-squares solution.
    df : float, optional
        Use the penalty with Σ σⱼ²/(σⱼ² + α) = `df`. The intercept is not counted.
    alphas : array-like of shape (fits,), optional
        The penalties of the path. The default is 100 values, evenly spaced in the logarithm from
        100·σ₁² down to a hundredth of the smallest σ².
    fit_intercept : bool, default=True
        Centre X and y.
    scale : bool, default=False
        Divide each column of X by its standard deviation, so that units do not affect the penalty.
        Without an intercept, the deviations are from 0.
    cv : int, splitter, list of (train, test) indices or None, default=None
        Select one of `alphas` by the mean squared error on held-out rows. An int is a number of
        consecutive folds. Each fold is centred, scaled and fitted on its training rows alone.

    Attributes
    ----------
    coef_ : array of shape (d,) or (t, d)
        The coefficients.
    intercept_ : float or array of shape (t,)
        The intercepts.
    alpha_, df_ : float
        The penalty in use, and its effective degrees of freedom.
    alphas_, df_path_ : array of shape (fits,)
        The penalties of the path, and their effective degrees of freedom.
    shrinkage_factors_ : array of shape (rank,)
        The ratio of each principal component's coefficient to its least-squares value.
    mse_path_ : array of shape (fits, folds) or None
        The held-out error of each fit on the path, or None without `cv`.
    singular_values_ : array of shape (rank,)
        The singular values of X after centring and scaling.
    rank_ : int
        The number of directions in which X varies by more than its rounding error.

    References
    ----------
    Hoerl and Kennard (1970), "Ridge regression: biased estimation for nonorthogonal problems".

    Examples
    --------
    >>> from karhunen import Ridge
    >>> model = Ridge(2.0).fit([[-1.0], [0.0], [1.0]], [-3.0, 0.0, 3.0])
    >>> model.coef_.round(3), round(model.df_, 3)
    (array([1.5]), 0.5)
    """

    _spectral_attributes = (*Regressor._spectral_attributes, "_path", "alphas_", "df_", "df_path_")

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        df: float | None = None,
        alphas: ArrayLike | None = None,
        fit_intercept: bool = True,
        scale: bool = False,
        cv: Any = None,
    ) -> None:
        self.alpha = alpha
        self.df = df
        self.alphas = alphas
        self.fit_intercept = fit_intercept
        self.scale = scale
        self.cv = cv

    @property
    def _fits_intercept(self) -> bool:
        return check_flag("fit_intercept", self.fit_intercept)

    def _check_parameters(self, n: int, d: int) -> None:
        if check_number("alpha", self.alpha) < 0:
            raise ValueError(f"alpha={self.alpha!r} must be at least 0.")
        if self.df is not None:
            check_number("df", self.df, above=0)
            if self.cv is not None:
                raise ValueError(f"df={self.df!r} and cv each choose the penalty. Set only one.")
        if self.alphas is not None:
            alphas = asarray(self.alphas, "numpy")
            is_list = alphas.ndim == 1 and alphas.size and alphas.dtype.kind in "iuf"
            if not (is_list and (np.isfinite(alphas) & (alphas >= 0)).all()):
                raise ValueError(
                    f"alphas={self.alphas!r} must list finite penalties of at least 0."
                )

    def _get_span_size(self, t: int) -> int | None:
        return t if self.df is None else None

    def _compute_span(self, equations: NormalEquations) -> Array:
        """Compute the coefficients (XᵀX + αI)⁻¹XᵀY by a Cholesky factorisation."""
        backend, unit = equations.columns.backend, equations.columns.unit
        lower = backend.cholesky(equations.shift_diagonal(float(self.alpha) / unit / unit))
        half_solved = backend.solve_lower(lower, equations.cross)
        return backend.solve_lower(lower, half_solved, transposed=True)

    def _build_grid(self, reduced: ReducedProblem) -> NDArray[np.float64]:
        """Return the square roots of the penalties, since the penalties may overflow."""
        if self.alphas is not None:
            return np.asarray(np.sqrt(asarray(self.alphas, "numpy").astype(np.float64)))
        singular = reduced.singular_values
        largest, smallest = (float(singular[0]), float(singular[-1])) if reduced.rank else (1, 1)
        grid = np.geomspace(10 * largest, smallest / 10, _DEFAULT_GRID_SIZE)
        return np.asarray(reduced.unit * grid)

    def _fit_path(self, reduced: ReducedProblem, grid: NDArray[np.float64]) -> RegressionPath:
        loadings = reduced.targets / reduced.singular_values[:, None]
        gains = _compute_shrinkage(reduced, grid)
        return RegressionPath.from_basis(reduced, reduced.axes, gains, loadings)

    def _select_fit(
        self, reduced: ReducedProblem, grid: NDArray[np.float64], errors: Array | None
    ) -> SelectedFit:
        backend, xp = reduced.backend, reduced.backend.xp
        if errors is not None:
            best_index = int(xp.argmin(errors))
            sqrt_alpha = float(grid[best_index])
            if self.alphas is None:
                alpha = sqrt_alpha * sqrt_alpha
            else:
                alpha = float(asarray(self.alphas, "numpy")[best_index])
        elif self.df is not None:
            singular = backend.to_host(reduced.singular_values)
            sqrt_alpha = reduced.unit * _solve_sqrt_alpha(singular, self.df)
            alpha = sqrt_alpha * sqrt_alpha
        else:
            sqrt_alpha = math.sqrt(self.alpha)
            alpha = float(self.alpha)
        path = self._fit_path(reduced, np.array([sqrt_alpha]))
        attributes = {
            "alpha_": alpha,
            "df_": float(xp.sum(path.gains)),
            "alphas_": backend.asarray(grid) ** 2,
            "df_path_": xp.sum(_compute_shrinkage(reduced, grid), axis=1),
        }
        return SelectedFit(path, path.gains[0, :], attributes)


def _compute_shrinkage(reduced: ReducedProblem, grid: NDArray[np.float64]) -> Array:
    """Compute the factors σⱼ²/(σⱼ² + α), (fits, rank), for each √α in `grid`."""
    sqrt_alphas = reduced.backend.asarray(grid[:, None] / reduced.unit)
    return 1 / (1 + (sqrt_alphas / reduced.singular_values) ** 2)


def _solve_sqrt_alpha(singular: NDArray[np.float64], df: float) -> float:
    """Find the √α that leaves `df` degrees of freedom."""
    from scipy.optimize import brentq

    if df > (rank := len(singular)):
        raise ValueError(f"df={df!r} exceeds the rank of X, {rank}. Lower it to {rank} or less.")
    if df == rank:
        return 0.0

    def compute_excess_df(log_sqrt_alpha: float) -> float:
        return float(np.sum(1 / (1 + (math.exp(log_sqrt_alpha) / singular) ** 2)) - df)

    # At the lower end every factor rounds to 1, and at the upper end their sum is below df.
    lower = math.log(singular[-1]) - 20
    upper = math.log(singular[0]) + math.log(rank / df) / 2 + 1
    return math.exp(brentq(compute_excess_df, lower, upper, xtol=1e-14))
