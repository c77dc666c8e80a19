"""Partial least squares regression."""

from dataclasses import dataclass
from typing import Any

from karhunen._backend import Array, Backend
from karhunen._data.centered import CenteredRows
from karhunen._data.checks import collect_finite
from karhunen._data.source import enter_data_context
from karhunen._estimator import Transformer
from karhunen._estimator.decorators import differentiable_method, model_method, support_set_output
from karhunen._schema import DeviceArray, Scalar, register_schema
from karhunen.linalg._precision import estimate_gram_error
from karhunen.linalg._results import compute_sign_flips
from karhunen.regression._base import ComponentRegressor, SelectedFit
from karhunen.regression._path import RegressionPath
from karhunen.regression._reduced import NormalEquations, ReducedProblem


@register_schema(
    "PLSRegression",
    n_components_=Scalar(int),
    x_weights_=DeviceArray("d k"),
    x_loadings_=DeviceArray("d k"),
    x_rotations_=DeviceArray("d k"),
    y_weights_=DeviceArray("t k"),
    y_loadings_=DeviceArray("t k"),
    y_rotations_=DeviceArray("t k"),
    x_scale=DeviceArray("d", "float64", attribute="_x_scale"),
    y_scale=DeviceArray("t", "float64", attribute="_y_scale"),
)
class PLSRegression(ComponentRegressor, Transformer):
    """Fit least squares on k directions, each of greatest covariance with the residual of Y.

    The result is that of NIPALS run to convergence, at the cost of `PCR`. Components stop at the
    rank of X, or when no covariance is left; later columns of the arrays are 0.

    Parameters
    ----------
    n_components : int or None, default=2
        The count k, or with `cv` its maximum. None is the rank of X.
    scale : bool, default=True
        Divide each column of X and of Y by its standard deviation.
    cv : int, splitter, list of (train, test) indices or None, default=None
        Select the count by the mean squared error on held-out rows. An int is a number of
        consecutive folds. Each fold is centred, scaled and fitted on its training rows alone.

    Attributes
    ----------
    coef_ : array of shape (t, d)
        The coefficients, even for one response: y ≈ X @ `coef_`.T + `intercept_`.
    intercept_ : array of shape (t,)
        The intercepts.
    x_weights_, x_loadings_, x_rotations_ : array of shape (d, k)
        The weights, loadings and rotations of X. The scaled X times the rotations is the scores.
    y_weights_, y_loadings_, y_rotations_ : array of shape (t, k)
        The weights, loadings and rotations of Y.
    n_components_ : int
        The number of non-zero components in use.
    shrinkage_factors_ : array of shape (rank,) or None
        As in `PCR`, but they can exceed 1. None for several responses.
    mse_path_ : array of shape (fits, folds) or None
        The held-out error of each fit on the path, or None without `cv`.
    singular_values_ : array of shape (rank,)
        The singular values of X after centring and scaling.
    rank_ : int
        The number of directions in which X varies by more than its rounding error.

    References
    ----------
    Wold, Sjöström and Eriksson (2001), "PLS-regression: a basic tool of chemometrics".

    Examples
    --------
    >>> from karhunen import PLSRegression
    >>> X = [[0.0, 0.0], [1.0, 1.0], [2.0, 2.0]]
    >>> PLSRegression(1).fit(X, [1.0, 5.0, 9.0]).predict([[3.0, 3.0]]).round(3)
    array([13.])
    """

    x_loadings_: Array
    x_rotations_: Array
    y_rotations_: Array
    _x_scale: Array
    _y_scale: Array

    def __init__(self, n_components: int | None = 2, *, scale: bool = True, cv: Any = None) -> None:
        self.n_components = n_components
        self.scale = scale
        self.cv = cv

    @support_set_output
    @differentiable_method
    def transform(self, X: Any, y: Any = None) -> Array:
        """Compute the scores of X, and those of y if it is given.

        Parameters
        ----------
        X : array-like of shape (n, d)
            Input rows.
        y : array-like of shape (n,) or (n, t), optional
            Responses.

        Returns
        -------
        array of shape (n, k), or a tuple of two
            The scores of X, or (scores of X, scores of y).

        Raises
        ------
        ValueError
            If X is not finite, or its features or backend differ from those of the fit.
        """
        rows = self._validate_new_rows(X)
        with enter_data_context(rows, "PLSRegression.transform") as rows:
            centred = CenteredRows(rows, self._chosen.x_mean, self._x_scale)
            x_scores = collect_finite(centred.matmul(self.x_rotations_), rows)
            if y is None:
                return x_scores
            targets = self._validate_new_targets(y, rows)
            centred = CenteredRows(targets, self._chosen.y_mean, self._y_scale)
            return x_scores, collect_finite(centred.matmul(self.y_rotations_), targets, rows.dtype)

    @support_set_output
    @model_method
    def fit_transform(
        self, X: Any, y: Any = None, sample_weight: Any = None
    ) -> tuple[Array, Array]:
        """Fit the model, and compute the scores of every row, whatever its weight.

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
        x_scores, y_scores : array of shape (n, k)
            The scores of X and of y.
        """
        scores: tuple[Array, Array] = self._fit_then_transform(X, y, y, sample_weight=sample_weight)
        return scores

    @differentiable_method
    def inverse_transform(self, X: Any) -> Array:
        """Reconstruct rows from their scores.

        Parameters
        ----------
        X : array-like of shape (n, k)
            Scores.

        Returns
        -------
        array of shape (n, d)
            The reconstructed rows.

        Raises
        ------
        ValueError
            If X is not finite, or does not have one column for each component.
        """
        rows = self._validate_scores(X)
        with enter_data_context(rows, "PLSRegression.inverse_transform") as rows:
            loadings = rows.backend.to_float64(self.x_loadings_.mT) * self._x_scale
            return collect_finite(rows.matmul(loadings).subtract_row(-self._chosen.x_mean), rows)

    @property
    def _n_features_out(self) -> int:
        return int(self.x_rotations_.shape[1])

    @property
    def _drops_response_axis(self) -> bool:
        return False

    def _get_span_size(self, t: int) -> int | None:
        return None if self.n_components is None else t + self.n_components

    def _compute_span(self, equations: NormalEquations) -> Array:
        """Compute XᵀY and the k loadings, which also span the weights.

        This deflates only XᵀY: see Dayal and MacGregor (1997), "Improved PLS algorithms".
        """
        backend, xp = equations.columns.backend, equations.columns.backend.xp
        covariances = equations.cross
        squares = xp.linalg.diagonal(equations.gram)[:, None]
        rounding = estimate_gram_error(backend, xp.float64) * squares
        shape = (covariances.shape[0], self.n_components or 0)
        weights, loadings, rotations = (backend.full(shape, 0.0) for _ in range(3))
        for j in range(shape[1]):
            weight = _compute_next_weight(backend, weights, covariances)
            rotation = weight - rotations @ (loadings.mT @ weight)
            loading = equations.gram @ rotation
            square = rotation.mT @ loading
            if not bool(square[0, 0] > xp.sum(rounding * rotation**2)):  # j exceeds the rank.
                break
            column = slice(j, j + 1)
            weights[:, column] = weight
            rotations[:, column] = rotation
            loadings[:, column] = loading / square
            covariances = covariances - loadings[:, column] @ (rotation.mT @ covariances)
        return xp.concat([equations.cross, loadings], axis=1)

    def _fit_path(self, reduced: ReducedProblem, grid: int) -> RegressionPath:
        return _PLSComponents.from_problem(reduced, grid).to_path(reduced)

    def _select_fit(self, reduced: ReducedProblem, grid: int, errors: Array | None) -> SelectedFit:
        backend, xp = reduced.backend, reduced.backend.xp
        k = self._select_component_count(reduced, grid, errors)
        fit = _PLSComponents.from_problem(reduced, k)
        shrinkage = None
        if reduced.targets.shape[1] == 1:
            fitted = reduced.singular_values * (fit.rotations @ fit.y_loadings[0, :])
            targets = reduced.targets[:, 0]
            is_nonzero = xp.abs(targets) > 1e-12 * xp.linalg.vector_norm(targets)
            shrinkage = xp.where(is_nonzero, fitted / targets, 0.0)
        x_weights = reduced.axes @ fit.weights
        flips = compute_sign_flips(backend, x_weights)
        # Undo the powers of two that scale X and Y when they are not standardised.
        x_unit = reduced.unit
        y_unit = 1.0 if self.scale else float(reduced.y_scale[0])
        y_loadings = fit.y_loadings * flips
        attributes = {
            "n_components_": fit.count,
            "x_weights_": x_weights * flips,
            "x_loadings_": reduced.axes @ fit.x_loadings * flips,
            "x_rotations_": reduced.axes @ fit.rotations * flips,
            "y_weights_": y_loadings * (y_unit / x_unit),
            "y_loadings_": y_loadings * (y_unit / x_unit),
            "y_rotations_": xp.linalg.pinv(y_loadings, rtol=1e-12).mT * (x_unit / y_unit),
            "_x_scale": reduced.x_scale / x_unit,
            "_y_scale": reduced.y_scale / y_unit,
        }
        return SelectedFit(fit.to_path(reduced).select_fit(k), shrinkage, attributes)


@dataclass(frozen=True)
class _PLSComponents:
    """k PLS components in the basis of X's principal axes. Only the first `count` are not 0."""

    weights: Array
    x_loadings: Array
    y_loadings: Array
    rotations: Array
    count: int

    @classmethod
    def from_problem(cls, reduced: ReducedProblem, k: int) -> "_PLSComponents":
        """Extract k components as NIPALS does, with an SVD instead of its inner iteration.

        X is diagonal in this basis. Its products are projected, so it is never deflated itself.
        """
        backend, xp = reduced.backend, reduced.backend.xp
        r = reduced.rank
        singular = reduced.singular_values[:, None]
        residual = reduced.targets
        weights, scores, x_loadings, rotations = (backend.full((r, k), 0.0) for _ in range(4))
        y_loadings = backend.full((residual.shape[1], k), 0.0)
        rounding = 1e-14 * float(xp.linalg.vector_norm(reduced.y_norms / reduced.y_scale))
        count = 0
        while count < min(k, r) and float(xp.linalg.vector_norm(residual)) > rounding:
            weight = _compute_next_weight(backend, weights, singular * residual)
            score = _project_out(scores, singular * weight)
            score_norm = xp.linalg.vector_norm(score)
            column = slice(count, count + 1)
            rotations[:, column] = weight - rotations @ (x_loadings.mT @ weight)
            weights[:, column] = weight
            scores[:, column] = score / score_norm
            x_loadings[:, column] = singular * score / score_norm**2
            y_loadings[:, column] = residual.mT @ score / score_norm**2
            residual = _project_out(scores, residual)
            count += 1
        return cls(weights, x_loadings, y_loadings, rotations, count)

    def to_path(self, reduced: ReducedProblem) -> RegressionPath:
        basis = reduced.axes @ self.rotations
        k = basis.shape[1]
        return RegressionPath.from_component_counts(reduced, basis, self.y_loadings.mT, k)


def _compute_next_weight(backend: Backend, weights: Array, covariances: Array) -> Array:
    """Return the unit vector of greatest covariance that is orthogonal to the earlier `weights`."""
    leading = backend.svd(_project_out(weights, covariances))[0][:, :1]
    weight = _project_out(weights, leading)
    return weight / backend.xp.linalg.vector_norm(weight)


def _project_out(basis: Array, block: Array) -> Array:
    """Return the part of `block` orthogonal to `basis`, whose columns are orthonormal or 0.

    This is Gram-Schmidt with one reorthogonalisation, which removes the first step's rounding.
    """
    for _ in range(2):
        block = block - basis @ (basis.mT @ block)
    return block
