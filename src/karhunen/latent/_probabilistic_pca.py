"""The probabilistic PCA estimator."""

from collections.abc import Callable
from typing import Any, Self

from karhunen._arguments import Seed, check_count, check_number
from karhunen._backend import Array
from karhunen._data.checks import collect_finite
from karhunen._data.inputs import get_column_names
from karhunen._data.rows import Rows
from karhunen._data.source import RowSource, enter_data_context
from karhunen._data.weights import count_weighted_rows, drop_zero_weight_rows, validate_weights
from karhunen._estimator.decorators import model_method, row_wise_method
from karhunen._schema import DeviceArray, Scalar, register_schema
from karhunen.latent._base import LatentModel
from karhunen.latent._ppca_solvers import (
    GaussianFit,
    fit_complete_data,
    fit_incomplete_data,
    fit_summary,
)
from karhunen.linalg._eigh import EigenSolver
from karhunen.linalg._moments import CentredQR
from karhunen.pca._gaussian import Posterior


@register_schema(
    "ProbabilisticPCA", explained_variance_=DeviceArray("k"), noise_variance_=Scalar(float)
)
class ProbabilisticPCA(LatentModel):
    """Fit the Gaussian N(mean, WWᵀ + σ²I) by maximum likelihood, with NaN for missing entries.

    Complete data has a closed form that costs as much as `PCA`: σ² is the discarded variance over
    d − k, and W = V(Λ − σ²)^½, with variances that divide by n. With entries missing, each round
    of EM makes two passes of about 4·n·d·k² operations.

    Parameters
    ----------
    n_components : int or None, default=2
        The number of components k, from 1 to min(n, d). None means min(n, d).
    tol : float, default=1e-7
        EM stops when two rounds together gain less than `tol` in log-likelihood per row.
    max_iter : int, default=1000
        The maximum number of rounds of EM.
    random_state : int, Generator or None, default=0
        The seed of the eigensolver's start.

    Attributes
    ----------
    components_ : array of shape (k, d)
        Wᵀ, whose rows are orthogonal and in descending order of norm.
    mean_ : array of shape (d,)
        The mean of each feature.
    noise_variance_ : float
        σ².
    explained_variance_ : array of shape (k,)
        The model's variance along each component, including σ².
    posterior_covariance_ : array of shape (k, k)
        The covariance of the latent variables given a complete row.
    loglike_ : list of float
        The log-likelihood of the observed entries after each round, which never decreases.
    n_components_, n_samples_, n_iter_ : int
        The numbers of components, training rows and rounds.

    Notes
    -----
    If k components leave no variance, `noise_variance_` is 0, and densities use a noise of 10⁻⁶
    times the smallest component's standard deviation. EM bounds the noise below by the rounding
    error of the median column, or by 10⁻¹³ of the total spread if that is larger.

    A row with no observed entry does not affect the fit, scores 0, and is imputed with the mean.

    References
    ----------
    Tipping and Bishop (1999), "Probabilistic principal component analysis".

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn.datasets import load_iris
    >>> from karhunen import ProbabilisticPCA
    >>> model = ProbabilisticPCA(2).fit(load_iris().data)
    >>> model.impute([[5.1, 3.5, np.nan, 0.2]]).round(1)
    array([[5.1, 3.5, 1.6, 0.2]])
    """

    _allows_nan = True

    def __init__(
        self,
        n_components: int | None = 2,
        *,
        tol: float = 1e-7,
        max_iter: int = 1000,
        random_state: Seed = 0,
    ) -> None:
        self.n_components = n_components
        self.tol = tol
        self.max_iter = max_iter
        self.random_state = random_state

    @model_method
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the model to the observed entries of X.

        Parameters
        ----------
        X : array-like of shape (n, d)
            Training rows, in which missing entries are NaN or masked.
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
            If a parameter is invalid, or X has an infinity, an unobserved column or no variance.
        ConvergenceError
            If `max_iter` rounds do not reach `tol`.
        """
        rows = self._validate_training_rows(X)
        xp = rows.backend.xp
        weights = validate_weights(sample_weight, len(rows))
        count = count_weighted_rows(len(rows), weights)
        k = self._resolve_n_components(count, rows.width)
        tol = check_number("tol", self.tol, above=0)
        max_iter = check_count("max_iter", self.max_iter)
        solver = EigenSolver.from_arguments(rows, None, ("solver", "auto"), None, self.random_state)
        with (
            enter_data_context(rows, "ProbabilisticPCA.fit") as rows,
            drop_zero_weight_rows(rows, weights) as (rows, weights),
        ):
            if bool(xp.any(xp.isnan(rows.compute_max_abs()))):
                names = get_column_names(X)
                fit = fit_incomplete_data(rows, weights, k, solver, tol, max_iter, names)
            else:
                fit = fit_complete_data(rows, k, solver, weights)
            self._store_gaussian_fit(X, rows, fit, count)
        return self

    @row_wise_method
    def impute(self, X: Any) -> Array:
        """Replace each missing entry by its expectation, given the rest of its row.

        Parameters
        ----------
        X : array-like of shape (n, d)
            Input rows.

        Returns
        -------
        array of shape (n, d)
            The completed rows. The columns of a data frame keep their order.

        Raises
        ------
        ValueError
            If X has an invalid value, or its features or backend differ from those of the fit.
        """
        rows = self._validate_new_rows(X)
        xp = rows.backend.xp
        model = self._model

        def impute_block(block: Array, posterior: Posterior) -> Array:
            expected = model.mean + posterior.mean @ model.weights.mT
            return xp.where(xp.isnan(block), expected, rows.backend.to_float64(block))

        result = self._evaluate_per_row(rows, impute_block, rows.width)
        input_names = get_column_names(X)
        if input_names is None or self._columns is None or input_names == self._columns:
            return result
        column_indices = {name: j for j, name in enumerate(self._columns)}
        return result[:, [column_indices[name] for name in input_names if name in column_indices]]

    @row_wise_method
    def posterior(self, X: Any) -> tuple[Array, Array]:
        """Compute the posterior distribution of the latent variables for each row.

        Parameters
        ----------
        X : array-like of shape (n, d)
            Input rows.

        Returns
        -------
        means : array of shape (n, k)
            The posterior means.
        covariances : array of shape (n, k, k)
            The posterior covariance matrices.

        Raises
        ------
        ValueError
            If X has an invalid value, or its features or backend differ from those of the fit.
        """
        rows = self._validate_new_rows(X)
        xp = rows.backend.xp
        k = self.n_components_

        def pack_moments(block: Array, posterior: Posterior) -> Array:
            covariances = xp.broadcast_to(posterior.covariance, (block.shape[0], k, k))
            flattened = xp.reshape(covariances, (block.shape[0], k * k))
            return xp.concat([posterior.mean, flattened], axis=1)

        flat = self._evaluate_per_row(rows, pack_moments, k + k * k)
        return flat[:, :k], xp.reshape(flat[:, k:], (len(rows), k, k))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _compute_posterior_means(self, rows: RowSource) -> Rows:
        """Use one product for complete rows, and a solve for each row of a block with NaN."""
        backend, xp = rows.backend, rows.backend.xp
        model = self._model
        complete = super()._compute_posterior_means(rows)

        def compute_block_means(means: Array, span: slice) -> Array:
            # On a GPU, testing each block for NaN would synchronise with the host every time.
            if not backend.is_gpu and not bool(xp.any(xp.isnan(means))):
                return means
            posterior = model.compute_posterior(rows.read_block(span), has_missing=True)
            return backend.cast(posterior.mean, means.dtype)

        if backend.is_gpu and rows.is_array and not bool(xp.any(xp.isnan(rows.compute_max_abs()))):
            return complete
        return complete.map_with_index(
            compute_block_means, row_scratch=model.estimate_row_scratch()
        )

    def _evaluate_per_row(
        self, rows: RowSource, function: Callable[[Array, Posterior], Array], width: int
    ) -> Array:
        with enter_data_context(rows, "ProbabilisticPCA") as rows:
            computed = self._model.map_posterior(rows, function, width, allow_nan=True)
            return collect_finite(computed, self._mask_missing(rows))

    def _fit_summary(self, X: Any, rows: RowSource, summary: CentredQR) -> None:
        count = int(summary.count)
        k = self._resolve_n_components(count, rows.width)
        self._store_gaussian_fit(X, rows, fit_summary(summary, k, rows.dtype), count)

    def _store_gaussian_fit(self, X: Any, rows: RowSource, fit: GaussianFit, count: int) -> None:
        backend = rows.backend
        model = fit.model
        variances = backend.compute_squared_norms(model.weights.mT) + model.noise[0] ** 2
        self._store_model(
            X,
            rows,
            model,
            backend.eye(model.k),
            explained_variance_=backend.cast(variances, rows.dtype),
            noise_variance_=fit.noise * fit.noise,
            loglike_=fit.history,
            n_iter_=len(fit.history),
            n_samples_=count,
        )
