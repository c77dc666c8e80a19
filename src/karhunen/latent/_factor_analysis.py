"""Maximum-likelihood factor analysis: the estimator, the optimiser and the rotations.

Given the uniquenesses ψ of a correlation matrix BᵀB, the best loadings come from the eigenvectors
of Ψ^-½ BᵀB Ψ^-½, so only ψ is optimised. The EM-like update sets ψ to the variance that the
loadings leave. It never lowers the likelihood, but converges slowly if a uniqueness is small or a
factor is weak, so Newton's step is tried first.

References
----------
Jöreskog (1967), "Some contributions to maximum likelihood factor analysis".
Jennrich (2001), "A simple general procedure for orthogonal rotation".
Hendrickson and White (1964), "Promax: a quick method for rotation to oblique simple structure".
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from karhunen._arguments import check_choice, check_count, check_number
from karhunen._backend import Array, Backend
from karhunen._data.checks import format_columns, validate_columns
from karhunen._data.inputs import as_rows, get_column_names
from karhunen._data.source import RowSource, enter_data_context
from karhunen._data.weights import count_weighted_rows, drop_zero_weight_rows, validate_weights
from karhunen._estimator.decorators import model_method
from karhunen._schema import DeviceArray, HostArray, Scalar, register_schema
from karhunen._warnings import emit_warning
from karhunen.latent._base import LatentModel
from karhunen.linalg import ConvergenceError
from karhunen.linalg._eigh import EigenSolver
from karhunen.linalg._moments import CentredQR, compute_gram
from karhunen.linalg._operators import NormalOperator
from karhunen.linalg._precision import MAX_RATIO_GRAM, ExtremeValues, zero_constant_norms
from karhunen.linalg._results import compute_sign_flips
from karhunen.linalg._scaling import compute_column_norms
from karhunen.linalg._summaries import summarize_rows
from karhunen.pca._gaussian import LatentGaussian

_INITIAL_EM_STEPS = 3  # From a distant start, EM leads to better local optima than Newton does.
_MAX_STEP = 2.0  # The largest change of any log ψ in one step.
_LINE_SEARCH_STEPS = 4
_MAX_CG_STEPS = 50
_MIN_LANCZOS_SIZE = 500  # A smaller matrix is faster to decompose fully.
_DEVIANCE_TIE = 1e-7  # Optima this close count as equal, so that rounding does not choose.

_ROTATIONS = ("varimax", "quartimax", "promax")
_MAX_ROTATION_STEPS = 100_000
_ROTATION_TOLERANCE = 1e-11  # Converged when no entry of the rotation changes by this much.
_PROMAX_POWER = 4  # The default of R's `promax`.

_MIN_UNIQUENESS = 1e-13  # The fit squares the data, so a smaller one is lost in rounding.


class HeywoodWarning(UserWarning):
    """Warn that the likelihood is greatest where the noise variance of a feature is 0.

    Examples
    --------
    >>> import warnings
    >>> from karhunen import FactorAnalysis
    >>> S = [[1, 0.8, 0.8], [0.8, 1, 0.5], [0.8, 0.5, 1]]
    >>> with warnings.catch_warnings(record=True, action="always") as caught:
    ...     model = FactorAnalysis(1).fit_covariance(S, 100)
    >>> caught[0].category.__name__, model.heywood_features_.tolist()
    ('HeywoodWarning', [0])
    """


class LikelihoodRatioTest(NamedTuple):
    """The χ² statistic, its degrees of freedom and its p-value."""

    statistic: float
    df: int
    p_value: float


@register_schema(
    "FactorAnalysis",
    noise_variance_=DeviceArray("d"),
    uniquenesses_=DeviceArray("d"),
    heywood_features_=HostArray("_", "integer"),
    factor_correlation_=DeviceArray("k k"),
    discrepancy=Scalar(float, attribute="_discrepancy"),
)
class FactorAnalysis(LatentModel):
    """Fit the Gaussian N(mean, WWᵀ + Ψ), with Ψ diagonal, by maximum likelihood.

    One pass of n·d·min(n, d) operations gives the correlations. Each step after that costs about
    d·min(n, d)², and ten to thirty are usual. Rescaling a feature rescales its loadings and its
    noise, and changes nothing else.

    Parameters
    ----------
    n_components : int or None, default=2
        The number of factors k, from 1 to min(n, d). None means min(n, d). The loadings are
        identified only while (d − k)² ≥ d + k.
    rotation : {None, "varimax", "quartimax", "promax"}, default=None
        Applied to the standardised loadings with Kaiser's normalisation, as in R. Promax uses the
        fourth power. Rotated factors are ordered by their sums of squared standardised loadings.
    tol : float, default=1e-11
        Stop when the log-likelihood per row is within `tol` of its maximum, by Newton's estimate.
    max_iter : int, default=1000
        The maximum number of steps from each of two starts (one for wide data).
    min_uniqueness : float, default=1e-6
        The minimum ratio of a feature's noise to its variance. In a column with extreme values,
        such as fill values, the variance is that of the other entries.

    Attributes
    ----------
    components_ : array of shape (k, d)
        Wᵀ after the rotation, in the units of the data.
    noise_variance_ : array of shape (d,)
        The diagonal of Ψ.
    uniquenesses_ : array of shape (d,)
        The noise variances as fractions of the features' variances.
    heywood_features_ : numpy.ndarray
        The indices of the features held at `min_uniqueness`.
    factor_correlation_ : array of shape (k, k)
        The identity, except after promax.
    posterior_covariance_ : array of shape (k, k)
        The covariance of the factors given a row.
    mean_ : array of shape (d,)
        The mean of each feature.
    loglike_ : list of float
        The log-likelihood after each step.
    n_components_, n_samples_, n_iter_ : int
        The numbers of factors, training rows and steps.

    References
    ----------
    Jöreskog (1967), "Some contributions to maximum likelihood factor analysis".

    Examples
    --------
    >>> from karhunen import FactorAnalysis
    >>> S = [[1, 0.72, 0.63], [0.72, 1, 0.56], [0.63, 0.56, 1]]
    >>> FactorAnalysis(1).fit_covariance(S, n_samples=100).components_.round(2)
    array([[0.9, 0.8, 0.7]])
    """

    _dask_support = "tall"
    n_samples_: int
    _discrepancy: float

    def __init__(
        self,
        n_components: int | None = 2,
        *,
        rotation: str | None = None,
        tol: float = 1e-11,
        max_iter: int = 1000,
        min_uniqueness: float = 1e-6,
    ) -> None:
        self.n_components = n_components
        self.rotation = rotation
        self.tol = tol
        self.max_iter = max_iter
        self.min_uniqueness = min_uniqueness

    @model_method
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the model to the rows of X.

        Parameters
        ----------
        X : array-like of shape (n, d)
            Training rows.
        y : None
            Ignored.
        sample_weight : array-like of shape (n,), optional
            Repeat counts: 2 equals the row twice, and 0 omits it.

        Returns
        -------
        self
            The fitted estimator.

        Raises
        ------
        ValueError
            If a parameter is invalid, X is not finite, or a column is constant up to rounding.
        ConvergenceError
            If `max_iter` steps do not reach `tol`.

        Warns
        -----
        HeywoodWarning
            If a uniqueness is held at `min_uniqueness`.
        """
        rows = self._validate_training_rows(X)
        weights = validate_weights(sample_weight, len(rows))
        count = count_weighted_rows(len(rows), weights)
        self._validate_settings(count, rows.width)
        with (
            enter_data_context(rows, "FactorAnalysis.fit") as rows,
            drop_zero_weight_rows(rows, weights) as (rows, weights),
        ):
            self._fit_summary(X, rows, summarize_rows(rows, weights), count)
        return self

    @model_method
    def likelihood_ratio_test(self) -> LikelihoodRatioTest:
        """Test k factors against an unrestricted covariance, with Bartlett's correction.

        Returns
        -------
        LikelihoodRatioTest
            The named tuple (statistic, df, p_value). A small p-value indicates too few factors.

        Raises
        ------
        ValueError
            If (d − k)² ≤ d + k, or the sample covariance is singular, as it is for n ≤ d.
        """
        from scipy.special import chdtrc

        self._check_fitted()
        n, d, k = self.n_samples_, self.n_features_in_, self.n_components_
        df = ((d - k) ** 2 - d - k) // 2
        if df < 1:
            raise ValueError(
                f"{k} factor(s) of {d} features leave the test {df} degrees of freedom, and it "
                "needs at least 1. Lower n_components."
            )
        if n <= d or self._discrepancy == math.inf:
            raise ValueError(
                f"The test needs a covariance of full rank, and that of n_samples_={n} rows and "
                f"{d} features is singular. Add rows, or drop features that depend on others."
            )
        statistic = (n - 1 - (2 * d + 5) / 6 - 2 * k / 3) * self._discrepancy
        return LikelihoodRatioTest(statistic, df, float(chdtrc(df, statistic)))

    def _validate_settings(self, n: int, d: int) -> tuple[int, float, float, int]:
        """Validate the parameters, and return (k, min_uniqueness, tol, max_iter)."""
        if self.rotation is not None:
            check_choice("rotation", self.rotation, _ROTATIONS, alternative="None")
        return (
            self._resolve_n_components(n, d),
            check_number("min_uniqueness", self.min_uniqueness, above=_MIN_UNIQUENESS, below=1),
            check_number("tol", self.tol, above=0),
            check_count("max_iter", self.max_iter),
        )

    def _fit_summary(
        self, X: Any, rows: RowSource, summary: CentredQR, count: int | None = None
    ) -> None:
        """Fit to `summary`. `count` is None if `rows` are a covariance matrix."""
        backend, xp = rows.backend, rows.backend.xp
        has_data = count is not None
        n = summary.count
        count = count or int(n)
        d = rows.width
        k, floor, tol, max_iter = self._validate_settings(count, d)
        names = get_column_names(X)
        eps = backend.get_eps(rows.dtype)
        norms = compute_column_norms(backend, summary.factor)
        norms = zero_constant_norms(backend, norms, summary.mean, n, eps)
        message = "The column(s) {} are constant, which makes the likelihood infinite. Drop them."
        validate_columns(backend, norms == 0, names, message)
        standardised = summary.factor / norms
        floors = backend.full((d,), floor)
        fit, deviances = fit_factors(backend, standardised, k, floors, tol, max_iter)
        is_at_bound = fit.log_psi <= xp.log(floors)
        deviations = norms / math.sqrt(n)
        needs_search = has_data and bool(xp.any(is_at_bound))
        extremes = ExtremeValues.from_sample(rows, deviations) if needs_search else None
        if extremes and bool(xp.any(is_at_bound & extremes.is_extreme)):
            # Extreme values inflate the variances, and with them the bound on the noise.
            extremes.validate_ratio(MAX_RATIO_GRAM)
            variance_ratios = (extremes.ordinary_spreads / deviations) ** 2
            floors = backend.clamp_min(floor * variance_ratios, _MIN_UNIQUENESS)
            fit, deviances = fit_factors(backend, standardised, k, floors, tol, max_iter)

        loadings = fit.compute_loadings(k)
        rotation = compute_rotation(backend, loadings, self.rotation)
        noise = deviations * xp.exp(fit.log_psi / 2)
        constant = d * math.log(2 * math.pi) + 2 * float(xp.sum(xp.log(deviations)))
        heywood = backend.to_host(xp.nonzero(fit.log_psi <= xp.log(floors))[0])
        if heywood.size:
            column_list = format_columns(heywood.tolist(), names)
            emit_warning(
                f"The factors explain all of the column(s) {column_list}, "
                f"whose uniqueness is held at min_uniqueness={floor:g} (a Heywood case). There may "
                "be too many factors, too few rows, a redundant column or fill values.",
                HeywoodWarning,
            )
        correlation = xp.linalg.inv(rotation.mT @ rotation)
        self._store_model(
            X,
            rows,
            LatentGaussian(backend, summary.mean, loadings * deviations[:, None], noise),
            rotation,
            noise_variance_=backend.cast(noise**2, rows.dtype),
            uniquenesses_=backend.cast(xp.exp(fit.log_psi), rows.dtype),
            heywood_features_=heywood,
            factor_correlation_=backend.cast(correlation, rows.dtype),
            loglike_=[-n * (constant + deviance) / 2 for deviance in deviances],
            n_samples_=count,
            n_iter_=len(deviances),
            _discrepancy=fit.discrepancy,
        )


@dataclass(frozen=True)
class FactorSolution:
    """The best loadings for given uniquenesses, from the eigenpairs (λ, V) of Ψ^-½ BᵀB Ψ^-½.

    Attributes
    ----------
    log_psi : (d,), the logarithms of the uniquenesses
    values, scaled : λ and V√λ, for all the eigenpairs
    axes : the columns of V for the factors, which are at most k and have λ > 1
    deviance : −2·log-likelihood per row, less d·log 2π
    has_full_spectrum : if False, the columns of `scaled` after the k-th are not eigenvectors, but
        only a factor of the remaining matrix, and `values` holds their squared norms
    """

    backend: Backend
    log_psi: Array
    values: Array
    scaled: Array
    axes: Array
    deviance: float
    has_full_spectrum: bool

    @classmethod
    def from_uniquenesses(
        cls, backend: Backend, B: Array, log_psi: Array, k: int, *, full_spectrum: bool = False
    ) -> "FactorSolution":
        """Compute the best k factors for `log_psi`, and with `full_spectrum` every eigenpair."""
        xp = backend.xp
        whitened = (B * xp.exp(-log_psi / 2)).mT
        scaled = None if full_spectrum else _split_leading_subspace(backend, whitened, k)
        has_full_spectrum = scaled is None
        if scaled is None:
            rows = as_rows(whitened)
            scaled = rows.matmul(backend.eigh(compute_gram(rows))[1]).collect()
        # Squared norms are accurate even if one eigenvalue dominates, unlike those of `eigh`.
        values = xp.sum(scaled * scaled, axis=0)
        k = int(xp.count_nonzero(values[: min(k, values.shape[0])] > 1))
        deviance = xp.sum(log_psi) + xp.sum(xp.log(values[:k]) + 1) + xp.sum(values[k:])
        axes = scaled[:, :k] / xp.sqrt(values[:k])
        return cls(backend, log_psi, values, scaled, axes, float(deviance), has_full_spectrum)

    def compute_loadings(self, k: int) -> Array:
        """Return the standardised loadings (d, k), with 0 for each factor whose λ is at most 1."""
        xp = self.backend.xp
        d, factor_count = self.axes.shape
        lengths = xp.sqrt(self.values[:factor_count] - 1)
        loadings = self.axes * lengths * xp.exp(self.log_psi / 2)[:, None]
        return xp.concat([loadings, self.backend.full((d, k - factor_count), 0.0)], axis=1)

    @property
    def discrepancy(self) -> float:
        """The deviance minus an unrestricted covariance's. It is infinite if BᵀB is singular."""
        xp = self.backend.xp
        d, k = self.axes.shape
        trailing_values = self.values[k:]
        if self.values.shape[0] < d or bool(xp.any(trailing_values < 1e-9)):
            return math.inf
        return float(xp.sum(trailing_values - xp.log(trailing_values) - 1))

    def compute_gradient(self) -> tuple[Array, Array]:
        """Return the deviance's gradient in log ψ and the diagonal of I − axes·axesᵀ, both (d,)."""
        unexplained = 1 - self.backend.compute_squared_norms(self.axes)
        discarded = self.scaled[:, self.axes.shape[1] :]
        return unexplained - self.backend.compute_squared_norms(discarded), unexplained

    def compute_newton_step(self, gradient: Array, unexplained: Array, free: Array) -> Array:
        """Solve H·step = gradient by preconditioned conjugate gradients, for the Hessian H.

        `free` (d,) is 1 for the features that may move, and 0 for those held at their bound.
        """
        backend, xp = self.backend, self.backend.xp
        axes = self.axes
        k = axes.shape[1]
        leading_values, trailing_values = self.values[:k], self.values[k:, None]
        gaps = backend.clamp_min(leading_values - trailing_values, 1e-9)
        coupling = xp.concat(
            [xp.broadcast_to(-1 / leading_values[:, None], (k, k)), 2 * (1 - leading_values) / gaps]
        )

        def multiply_hessian(x: Array) -> Array:
            product = x[:, None] * axes
            product += self.scaled @ (coupling * (self.scaled.mT @ product))
            return free * ((unexplained - 2 * gradient) * x + xp.sum(axes * product, axis=1))

        # The preconditioner approximates the inverse of H's diagonal.
        scales = 1 / (unexplained**2 + xp.abs(gradient) + 1e-12)
        step = xp.zeros_like(gradient)
        residual = free * gradient
        direction = scales * residual
        residual_square = initial_square = float(residual @ direction)
        for _ in range(_MAX_CG_STEPS):
            # Solve more accurately as the gradient shrinks, which keeps the convergence quadratic.
            if residual_square <= min(0.01, initial_square) * initial_square:
                break
            image = multiply_hessian(direction)
            curvature = float(direction @ image)
            step_length = residual_square / max(abs(curvature), 1e-6 * residual_square)
            step = step + step_length * direction
            residual = residual - step_length * image
            if curvature <= 0:
                break
            previous = residual_square
            residual_square = float(residual @ (scales * residual))
            direction = scales * residual + residual_square / previous * direction
        return step


def fit_factors(
    backend: Backend, B: Array, k: int, floor: Array, tol: float, max_iter: int
) -> tuple[FactorSolution, list[float]]:
    """Return the better of the optima reached from two starts, and its deviance after each step.

    B (rank, d) has columns of length 1, and `floor` (d,) is the lower bound on each uniqueness.
    """
    xp = backend.xp
    rank, d = B.shape
    starts = [backend.full((d,), math.log(0.5))]
    if rank >= d:  # Jöreskog's start, ψⱼ = (1 − k/2d)/(R⁻¹)ⱼⱼ, needs an invertible R = BᵀB.
        inverse = backend.inverse_cholesky(B.mT @ B + floor * backend.eye(d))
        starts.insert(0, xp.log((1 - k / d / 2) / backend.compute_squared_norms(inverse)))
    best, history = _minimize_deviance(backend, B, starts[0], k, floor, tol, max_iter)
    for start in starts[1:]:
        other, other_history = _minimize_deviance(backend, B, start, k, floor, tol, max_iter)
        if other.deviance < best.deviance - _DEVIANCE_TIE:
            best, history = other, other_history
    if rank >= d and not best.has_full_spectrum:  # The test of fit needs every eigenvalue.
        best = FactorSolution.from_uniquenesses(backend, B, best.log_psi, k, full_spectrum=True)
    return best, history


def _minimize_deviance(
    backend: Backend, B: Array, log_psi: Array, k: int, floor: Array, tol: float, max_iter: int
) -> tuple[FactorSolution, list[float]]:
    """Return the local optimum reached from `log_psi`, and the deviance after each step."""
    xp = backend.xp
    bound = xp.log(floor)
    full_spectrum = False

    def evaluate_factors(log_psi: Array) -> FactorSolution:
        return FactorSolution.from_uniquenesses(
            backend, B, xp.where(log_psi > bound, log_psi, bound), k, full_spectrum=full_spectrum
        )

    def run_line_search(fit: FactorSolution, step: Array) -> FactorSolution | None:
        """Backtrack along −step until the deviance falls. None if it never does."""
        step = step / max(1.0, float(xp.max(xp.abs(step))) / _MAX_STEP)
        trials = (evaluate_factors(fit.log_psi - step / 4**i) for i in range(_LINE_SEARCH_STEPS))
        return next((trial for trial in trials if trial.deviance < fit.deviance), None)

    fit = evaluate_factors(log_psi)
    full_spectrum = fit.has_full_spectrum  # Skip Lanczos from now on if it failed at the start.
    history = [fit.deviance]
    for iteration in range(max_iter):
        gradient, unexplained = fit.compute_gradient()
        candidate = None
        if iteration >= _INITIAL_EM_STEPS:
            free = backend.to_float64((fit.log_psi > bound) | (gradient < 0))
            step = fit.compute_newton_step(gradient, unexplained, free)
            expected_gain = float(gradient @ step) / 4  # The gain in log-likelihood still to come.
            if expected_gain <= tol:
                final_fit = evaluate_factors(fit.log_psi - step)
                if final_fit.deviance < fit.deviance:
                    return final_fit, [*history, final_fit.deviance]
                return fit, history
            candidate = run_line_search(fit, step)
        if candidate is None:  # The EM-like update multiplies ψ by 1 − gradient.
            log_factors = xp.log(backend.clamp_min(1 - gradient, 1e-300))
            candidate = evaluate_factors(fit.log_psi + log_factors)
        if candidate.deviance < fit.deviance:
            fit = candidate
            history.append(fit.deviance)
        elif iteration >= _INITIAL_EM_STEPS:
            # Stop when neither update lowers the deviance: only rounding error is left.
            return fit, history
    raise ConvergenceError(
        f"Factor analysis did not converge to tol={tol:g} in max_iter={max_iter} steps. Raise "
        "either, or lower n_components."
    )


def _split_leading_subspace(backend: Backend, columns: Array, k: int) -> Array | None:
    """Return [CV, C − CVVᵀ] for the k leading right singular vectors V of C = `columns`, or None.

    None means that C is small, or that Lanczos did not converge in a few passes. It does converge
    when the factors are well separated from the rest, whose individual eigenvalues then hardly
    affect the Hessian.
    """
    if columns.shape[1] < max(_MIN_LANCZOS_SIZE, 10 * k):
        return None
    try:
        solver = EigenSolver(1e-14, np.random.default_rng(0), "lanczos", max_passes=8)
        vectors = solver.find_eigenpairs(NormalOperator(as_rows(columns)), k).vectors
    except ConvergenceError:
        return None
    leading = columns @ vectors
    return backend.xp.concat([leading, columns - leading @ vectors.mT], axis=1)


def compute_rotation(backend: Backend, loadings: Array, method: str | None) -> Array:
    """Return T (k, k) such that `loadings @ T` is rotated, ordered by sum of squares, and signed.

    The loadings (d, k) must be standardised, so that the features' units do not matter. Columns of
    zeros, which come last, are not rotated.
    """
    xp = backend.xp
    rotation = backend.eye(loadings.shape[1])
    k = int(xp.count_nonzero(backend.compute_squared_norms(loadings.mT)))
    if method is not None and k > 1:
        T = _compute_orthomax(backend, loadings[:, :k], 0.0 if method == "quartimax" else 1.0)
        if method == "promax":
            T = T @ _compute_promax(backend, loadings[:, :k] @ T)
        order = xp.argsort(-backend.compute_squared_norms((loadings[:, :k] @ T).mT))
        rotation[:k, :k] = xp.take(T, order, axis=1)
    return rotation * compute_sign_flips(backend, loadings @ rotation)


def _compute_orthomax(backend: Backend, loadings: Array, weight: float) -> Array:
    """Compute varimax (`weight` 1) or quartimax (0) on unit rows (Kaiser's normalisation)."""
    xp = backend.xp
    k = loadings.shape[1]
    norms = xp.sqrt(backend.clamp_min(backend.compute_squared_norms(loadings), 1e-24))
    rows = loadings / norms[:, None]

    def evaluate_criterion(T: Array) -> tuple[float, Array]:
        rotated = rows @ T
        squares = rotated * rotated
        gradient = rows.mT @ (rotated * (squares - weight * xp.mean(squares, axis=0)))
        return float(xp.sum(gradient * T)), gradient

    # For symmetric loadings the identity is a saddle or a minimum, so start slightly away from it.
    index = backend.to_float64(backend.arange(slice(0, k)))
    T = _find_nearest_rotation(backend, backend.eye(k) + 1e-3 * xp.sin(index[:, None] - index))
    value, gradient = evaluate_criterion(T)
    damping = 0.05 * rows.shape[0] / k
    for _ in range(_MAX_ROTATION_STEPS):
        # Without damping, the iteration can alternate between two rotations. The damping doubles
        # whenever the criterion rises by less than its gradient predicts.
        proposal = _find_nearest_rotation(backend, gradient + damping * T)
        if float(xp.max(xp.abs(proposal - T))) < _ROTATION_TOLERANCE:
            return proposal
        next_value, next_gradient = evaluate_criterion(proposal)
        if next_value - value < float(xp.sum(gradient * (proposal - T))) - 1e-12 * abs(value):
            damping *= 2
        else:
            T = proposal
            value, gradient = next_value, next_gradient
    raise ConvergenceError(
        f"Rotating {k} factors did not converge. Lower n_components, or set rotation=None."
    )


def _find_nearest_rotation(backend: Backend, matrix: Array) -> Array:
    """Return the orthogonal factor of the polar decomposition."""
    left, _, right = backend.svd(matrix)
    return left @ right


def _compute_promax(backend: Backend, loadings: Array) -> Array:
    """Fit an oblique map to a power of the loadings, scaled so that each factor has variance 1."""
    xp = backend.xp
    target = loadings * xp.abs(loadings) ** (_PROMAX_POWER - 1)
    T = xp.linalg.solve(loadings.mT @ loadings, loadings.mT @ target)
    return T * xp.sqrt(backend.compute_squared_norms(xp.linalg.inv(T)))
