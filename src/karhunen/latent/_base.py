"""The base class of probabilistic PCA and factor analysis."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

from karhunen._arguments import Seed, check_count, check_random_state
from karhunen._backend import Array, asarray
from karhunen._data.checks import check_finite, collect_finite, compute_finite_mean
from karhunen._data.inputs import as_rows
from karhunen._data.rows import Rows
from karhunen._data.source import RowSource, enter_data_context
from karhunen._estimator import Transformer
from karhunen._estimator.decorators import differentiable_method, model_method, support_set_output
from karhunen._execution.budget import require_result_memory
from karhunen._schema import DeviceArray, HostCollection, NestedObject, Scalar, register_schema
from karhunen.latent._ppca_solvers import fill_nan_with_zero
from karhunen.linalg._moments import CentredQR
from karhunen.linalg._summaries import summarize_covariance
from karhunen.pca._gaussian import LatentGaussian


@register_schema(
    n_components_=Scalar(int, "k"),
    n_samples_=Scalar(int),
    n_iter_=Scalar(int),
    loglike_=HostCollection(list),
    components_=DeviceArray("k d"),
    mean_=DeviceArray("d"),
    posterior_covariance_=DeviceArray("k k"),
    gaussian=NestedObject(LatentGaussian, {"k": "k", "d": "d"}, attribute="_model"),
    score_rotation=DeviceArray("k k", "float64", attribute="_score_rotation"),
)
class LatentModel(Transformer, ABC):
    """The base of the linear Gaussian latent-variable models.

    `_model` has uncorrelated latent variables z. `transform` returns z @ `_score_rotation`, which
    matches the rotated loadings.
    """

    n_components: int | None
    components_: Array
    _model: LatentGaussian
    _score_rotation: Array
    _allows_nan: ClassVar[bool] = False

    @abstractmethod
    def _fit_summary(self, X: Any, rows: RowSource, summary: CentredQR) -> None:
        """Fit to the mean and covariance in `summary`, and set the fitted attributes."""

    @model_method
    def fit_covariance(self, S: Any, n_samples: int, *, mean: Any = None) -> Self:
        """Fit the model to a covariance or correlation matrix.

        Parameters
        ----------
        S : array-like of shape (d, d)
            The matrix, which is used with no change of divisor.
        n_samples : int
            The number of rows that S was computed from.
        mean : array-like of shape (d,), optional
            The mean of those rows, by default 0.

        Returns
        -------
        self
            The fitted estimator.

        Raises
        ------
        ValueError
            If S is not finite, symmetric and positive semidefinite, or a parameter is invalid.
        """
        rows = as_rows(S, "S")
        count = check_count("n_samples", n_samples, minimum=2)
        backend = rows.backend
        d = rows.width
        with enter_data_context(rows, f"{type(self).__name__}.fit_covariance") as rows:
            centre = backend.full((d,), 0.0) if mean is None else asarray(mean, backend)
            if tuple(centre.shape) != (d,):
                raise ValueError(f"mean must have the shape ({d},), not {tuple(centre.shape)}.")
            check_finite(as_rows(centre[None, :], "mean"), "mean")
            summary = summarize_covariance(
                rows, count, backend.xp.astype(centre, backend.xp.float64)
            )
            self._fit_summary(S, rows, summary)
        return self

    @support_set_output
    @model_method
    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Array:
        """Fit the model, and return `transform(X)`.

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
        array of shape (n, k)
            The posterior means of the latent variables.
        """
        return self._fit_then_transform(X, y, sample_weight=sample_weight)

    @support_set_output
    @differentiable_method
    def transform(self, X: Any) -> Array:
        """Compute the posterior means of the latent variables, in one pass.

        Parameters
        ----------
        X : array-like of shape (n, d)
            Input rows.

        Returns
        -------
        array of shape (n, k)
            The posterior means.

        Raises
        ------
        ValueError
            If X has an invalid value, or its features or backend differ from those of the fit.
        """
        rows = self._validate_new_rows(X)
        with enter_data_context(rows, f"{type(self).__name__}.transform") as rows:
            return collect_finite(self._compute_posterior_means(rows), self._mask_missing(rows))

    @differentiable_method
    def inverse_transform(self, X: Any) -> Array:
        """Compute the expected rows for given values of the latent variables.

        Parameters
        ----------
        X : array-like of shape (n, k)
            Values of the latent variables.

        Returns
        -------
        array of shape (n, d)
            X @ `components_` + `mean_`.

        Raises
        ------
        ValueError
            If X is not finite, or does not have one column for each component.
        """
        rows = self._validate_scores(X)
        with enter_data_context(rows, f"{type(self).__name__}.inverse_transform") as rows:
            return collect_finite(rows.matmul(self.components_, -self._model.mean), rows)

    @differentiable_method
    def score_samples(self, X: Any) -> Array:
        """Compute the log-likelihood of each row.

        Parameters
        ----------
        X : array-like of shape (n, d)
            Input rows.

        Returns
        -------
        array of shape (n,)
            The log-likelihoods.

        Raises
        ------
        ValueError
            If X has an invalid value, or its features or backend differ from those of the fit.
        """
        rows = self._validate_new_rows(X)
        with enter_data_context(rows, f"{type(self).__name__}.score_samples") as rows:
            densities = self._model.compute_log_densities(rows, allow_nan=self._allows_nan)
            return collect_finite(densities, self._mask_missing(rows))[:, 0]

    @model_method
    def score(self, X: Any, y: Any = None) -> float:
        """Compute the mean log-likelihood of the rows.

        Parameters
        ----------
        X : array-like of shape (n, d)
            Input rows.
        y : None
            Ignored.

        Returns
        -------
        float
            The mean of `score_samples(X)`.

        Raises
        ------
        ValueError
            If X has an invalid value, or its features or backend differ from those of the fit.
        """
        with enter_data_context(self._validate_new_rows(X), f"{type(self).__name__}.score") as rows:
            densities = self._model.compute_log_densities(rows, allow_nan=self._allows_nan)
            return compute_finite_mean(densities, self._mask_missing(rows))

    @model_method
    def sample(self, n_samples: int = 1, random_state: Seed = None) -> Array:
        """Draw rows from the fitted distribution.

        Parameters
        ----------
        n_samples : int, default=1
            The number of rows.
        random_state : int, Generator or None, default=None
            The seed, which gives the same rows on every backend.

        Returns
        -------
        array of shape (n_samples, d)
            The rows.

        Raises
        ------
        MemoryError
            If the result exceeds the memory of the device.
        """
        self._check_fitted()
        backend = self._backend
        count = check_count("n_samples", n_samples)
        rng = check_random_state(random_state)
        nbytes = count * self.n_features_in_ * backend.get_itemsize(self.components_.dtype)
        require_result_memory(backend, nbytes, f"Holding {count:,} samples", "Lower n_samples")
        with backend.enter_scope():
            return self._model.draw_samples(count, rng, self.components_.dtype)

    @model_method
    def get_covariance(self) -> Array:
        """Compute the covariance matrix of the model.

        Returns
        -------
        array of shape (d, d)
            The covariance matrix.
        """
        return self._compute_feature_matrix(lambda: self._model.compute_covariance())

    @model_method
    def get_precision(self) -> Array:
        """Compute the precision matrix of the model.

        Returns
        -------
        array of shape (d, d)
            The inverse of `get_covariance()`.
        """
        return self._compute_feature_matrix(lambda: self._model.compute_precision())

    @property
    @model_method
    def loadings_(self) -> Array:
        """The transpose of `components_`, of shape (d, k)."""
        self._check_fitted()
        return self.components_.mT

    def _compute_posterior_means(self, rows: RowSource) -> Rows:
        return self._model.compute_complete_row_means(rows, self._score_rotation)

    def _mask_missing(self, rows: Rows) -> Rows:
        """Replace NaN with 0 if it marks a missing entry, for the check of finiteness."""
        return fill_nan_with_zero(rows) if self._allows_nan else rows

    def _resolve_n_components(self, n: int, d: int) -> int:
        k = min(n, d) if self.n_components is None else self.n_components
        return check_count("n_components", k, maximum=("min(n_samples, n_features)", min(n, d)))

    def _store_model(
        self, X: Any, rows: RowSource, model: LatentGaussian, rotation: Array, **attributes: Any
    ) -> None:
        """Set the fitted attributes. The public loadings are W @ `rotation`."""
        backend, xp = rows.backend, rows.backend.xp
        score_rotation = xp.linalg.inv(rotation).mT
        self._store_fit(
            X,
            rows,
            components_=xp.astype((model.weights @ rotation).mT, rows.dtype),
            mean_=xp.astype(model.mean, rows.dtype),
            posterior_covariance_=backend.cast(
                score_rotation.mT @ model.get_posterior_covariance() @ score_rotation, rows.dtype
            ),
            n_components_=model.k,
            _model=model,
            _score_rotation=score_rotation,
            **attributes,
        )
