"""Classical multidimensional scaling: kernel PCA of −½d², on all the points or on landmarks."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from karhunen._arguments import Seed, check_count, check_flag
from karhunen._backend import Array, Backend
from karhunen._data.checks import check_result, collect_finite
from karhunen._data.inputs import as_rows, materialize_rows
from karhunen._data.source import ArrayRows, RowSource, draw_uniform_indices, enter_data_context
from karhunen._estimator.decorators import differentiable_method, support_set_output
from karhunen._execution.budget import require_memory
from karhunen._kernels.base import Kernel
from karhunen._kernels.dot_product import Linear, Projection
from karhunen._kernels.metrics import Euclidean, HalfSquaredDistance, Metric, UserDefinedMetric
from karhunen._kernels.operator import KernelExpansion, KernelOperator, compute_kernel_matrix
from karhunen._kernels.user_defined import Precomputed
from karhunen._schema import (
    DeviceArray,
    HostArray,
    HostCollection,
    NestedObject,
    Scalar,
    register_schema,
)
from karhunen.kernel_pca._exact import compute_exact_components
from karhunen.linalg._axes import PrincipalAxes, Scaling
from karhunen.linalg._centering import double_center_into
from karhunen.linalg._eigh import EigenSolver
from karhunen.linalg._moments import CentredQR
from karhunen.linalg._pca_solvers import compute_principal_axes
from karhunen.linalg._results import compute_sign_flips
from karhunen.manifold._base import DistanceEmbedding
from karhunen.pca._subspace import Subspace


@register_schema(
    eigenvalues_=DeviceArray("k"),
    negative_eigenvalue_=Scalar(float),
    landmark_indices_=HostArray("_", "integer", optional=True),
    expansion=NestedObject(KernelExpansion, {"k": "k"}, attribute="_expansion"),
)
class ScalingEmbedding(DistanceEmbedding):
    """The base class of `ClassicalMDS` and `Isomap`, which both end in classical scaling."""

    n_components: int
    n_landmarks: int | None
    tol: float | None
    random_state: Seed
    _expansion: KernelExpansion

    def _resolve_landmark_count(self, n: int) -> int:
        """Validate `n_components` and `n_landmarks`, and return the order of the matrix B."""
        if self.n_landmarks is None or check_count("n_landmarks", self.n_landmarks, minimum=2) >= n:
            check_count("n_components", self.n_components, maximum=("n_samples", n))
            return n
        check_count("n_components", self.n_components, maximum=("n_landmarks", self.n_landmarks))
        return int(self.n_landmarks)

    def _prepare_scaling(self, rows: RowSource) -> tuple[EigenSolver, NDArray[np.intp] | None]:
        """Create the eigensolver, and draw the landmarks. None means all the rows."""
        seed = self.random_state
        solver = EigenSolver.from_arguments(rows, self.tol, ("solver", "auto"), None, seed)
        n, m = len(rows), self._resolve_landmark_count(len(rows))
        return solver, None if m == n else draw_uniform_indices(n, m, solver.rng)


@register_schema(
    "ClassicalMDS",
    spectrum_=DeviceArray("_", optional=True),
    goodness_of_fit_=HostCollection(tuple, optional=True),
)
class ClassicalMDS(ScalingEmbedding):
    """Embed points from their distances D, by the leading eigenpairs of B = −½HD²H.

    It is also called principal coordinates analysis. B is never stored: each of some ten to twenty
    passes costs about 60·n² operations, plus the distances where they cannot be cached. With m
    landmarks, one pass over n·m distances embeds all the points. For the "euclidean" metric the
    result is PCA of the points, and is computed as that.

    Parameters
    ----------
    n_components : int, default=2
        The dimension k. A component whose eigenvalue is not positive has coordinates of 0.
    metric : str or callable, default="euclidean"
        "euclidean", "sqeuclidean", "cityblock" (or "manhattan"), "chebyshev", "minkowski",
        "cosine", "correlation", "braycurtis", "precomputed", or a function from blocks (a, d) and
        (b, d) to their distances (a, b). Zero rows under "cosine", and constant rows under
        "correlation", are at distance 0 from each other and 1 from every other row.
    metric_params : dict, optional
        `p` for "minkowski", or keyword arguments for a callable.
    n_landmarks : int, optional
        Decompose the distances among m random points. All the points are then embedded from their
        distances to those, and rotated to their own principal axes.
    full_spectrum : bool, default=False
        Also compute every eigenvalue, which costs n³ operations, or m³ with landmarks.
    tol : float, optional
        The relative accuracy of each eigenvalue: by default 1e-4 in float32 and 1e-8 in float64.
    random_state : int, Generator or None, default=0
        The seed of the landmarks and of the eigensolver's start.

    Attributes
    ----------
    embedding_ : array of shape (n, k)
        The coordinates of the training points.
    eigenvalues_ : array of shape (k,)
        The sums of squares of the columns of `embedding_`.
    landmark_indices_ : numpy.ndarray of shape (m,) or None
        The indices of the landmarks.
    n_components_ : int
        The dimension k.
    negative_eigenvalue_ : float
        The most negative eigenvalue of B, which is 0 for Euclidean distances. With landmarks it is
        that of their matrix, times n/m. For large n it comes from a search of up to 72 passes,
        which can miss or understate one that is tiny compared with the largest.
    spectrum_ : array of shape (n,) or (m,), or None
        With `full_spectrum`, every eigenvalue in descending order. With landmarks it is the
        spectrum of their matrix, which is about m/n times as large.
    goodness_of_fit_ : tuple of two floats, or None
        With `full_spectrum`, the sum of the first k eigenvalues, divided by the sum of all the
        absolute values and by the sum of the positive ones, as in R's `cmdscale`.

    References
    ----------
    Torgerson (1952), "Multidimensional scaling: I. Theory and method".

    de Silva and Tenenbaum (2004), "Sparse multidimensional scaling using landmark points".

    Examples
    --------
    >>> from karhunen import ClassicalMDS
    >>> distances = [[0.0, 1.0, 5.0], [1.0, 0.0, 4.0], [5.0, 4.0, 0.0]]
    >>> ClassicalMDS(1, metric="precomputed").fit_transform(distances).round(3).ravel()
    array([-2., -1.,  3.])
    """

    def __init__(
        self,
        n_components: int = 2,
        *,
        metric: Any = "euclidean",
        metric_params: Mapping[str, Any] | None = None,
        n_landmarks: int | None = None,
        full_spectrum: bool = False,
        tol: float | None = None,
        random_state: Seed = 0,
    ) -> None:
        self.n_components = n_components
        self.metric = metric
        self.metric_params = metric_params
        self.n_landmarks = n_landmarks
        self.full_spectrum = full_spectrum
        self.tol = tol
        self.random_state = random_state

    @support_set_output
    @differentiable_method
    def transform(self, X: Any) -> Array:
        """Embed new points.

        Parameters
        ----------
        X : array-like of shape (n, d)
            Points, or with `metric="precomputed"` their distances to the training points.

        Returns
        -------
        array of shape (n, k)
            The coordinates.

        Raises
        ------
        ValueError
            If X has an invalid value, or its features or backend differ from those of the fit.
        """
        rows = self._validate_new_rows(X)
        with enter_data_context(rows, "ClassicalMDS.transform") as rows:
            self._check_values(rows)
            return collect_finite(self._expansion(rows), rows)

    def _check_parameters(self, rows: RowSource) -> None:
        m = self._resolve_landmark_count(len(rows))
        if check_flag("full_spectrum", self.full_spectrum):
            purpose = f"The full spectrum of {m:,} points"
            require_memory(rows.backend, 24 * m * m, purpose, "Set n_landmarks")

    def _compute_embedding(self, rows: RowSource, metric: Metric) -> dict[str, Any]:
        backend, xp = rows.backend, rows.backend.xp
        k = int(self.n_components)
        solver, landmarks = self._prepare_scaling(rows)
        fit = ClassicalScaling.from_rows(rows, metric, k, solver, landmarks)
        spectrum = goodness = None
        if self.full_spectrum:
            values = fit.compute_spectrum(solver)
            positive = xp.where(values > 0, values, 0.0)
            retained = float(xp.sum(positive[:k]))
            totals = (xp.abs(values), positive)
            goodness = tuple(retained / float(xp.sum(x)) if retained else 1.0 for x in totals)
            spectrum = backend.cast(values, rows.dtype)
        return fit.build_attributes(rows) | {
            "spectrum_": spectrum,
            "goodness_of_fit_": goodness,
            "landmark_indices_": landmarks,
        }


@dataclass(frozen=True)
class ClassicalScaling:
    """The coordinates (n, k), the out-of-sample map and the eigenvalues, in float64."""

    points: Array
    expansion: KernelExpansion
    eigenvalues: Array
    negative_eigenvalue: float
    rows: RowSource
    """The points whose distance matrix was decomposed: all of them, or the landmarks."""

    kernel: Kernel

    @classmethod
    def from_rows(
        cls,
        rows: RowSource,
        metric: Metric,
        k: int,
        solver: EigenSolver,
        landmarks: NDArray[np.intp] | None = None,
        columns: NDArray[np.intp] | None = None,
    ) -> "ClassicalScaling":
        """Embed the rows in k dimensions, through the rows `landmarks` if they are given.

        For precomputed distances, `columns` says which columns hold the distances to the
        landmarks. By default they have the same indices as the landmarks' rows.
        """
        backend = rows.backend
        is_linear = isinstance(metric, Euclidean) and not metric.is_squared
        kernel = Linear(backend) if is_linear else HalfSquaredDistance(backend, metric)
        if landmarks is None and is_linear:
            return cls(*compute_principal_coordinates(rows, k, solver), 0.0, rows, kernel)
        if landmarks is None:
            fit = compute_exact_components(rows, kernel, k, solver)[0]
            points, negative = fit.scores.collect(), fit.negative_eigenvalue
            return cls(points, fit.expansion, fit.eigenvalues, negative, rows, kernel)
        if not (isinstance(metric, UserDefinedMetric) and isinstance(metric.inner, Precomputed)):
            return cls.from_rows(rows.take(landmarks), metric, k, solver)._extend_to_rows(rows)
        columns = landmarks if columns is None else columns
        reference_points = kernel.select_reference_points(rows, columns)
        to_landmarks = KernelOperator(metric, reference_points, rows.dtype)
        distances = to_landmarks.evaluate_rows(rows.select_rows(landmarks, local=True))
        landmark_fit = cls.from_rows(materialize_rows(distances), metric, k, solver)
        expansion = replace(landmark_fit.expansion, reference_points=reference_points)
        return replace(landmark_fit, expansion=expansion)._extend_to_rows(rows)

    def compute_spectrum(self, solver: EigenSolver) -> Array:
        """Compute every eigenvalue of the decomposed matrix, in descending order."""
        rows = self.rows
        backend, xp = rows.backend, rows.backend.xp
        if isinstance(self.kernel, Linear):
            axes = compute_principal_axes(rows, None, "auto", Scaling(False), solver)
            return _compute_padded_eigenvalues(backend, axes, len(rows))
        reference_points = self.kernel.select_reference_points(rows, np.arange(len(rows)))
        kernel = self.kernel.calibrate_to_points(reference_points)
        K = compute_kernel_matrix(kernel, rows, reference_points)
        with backend.enable_library_threads():
            return xp.flip(backend.eigvalsh(double_center_into(as_rows(K), K)))

    def build_attributes(self, rows: RowSource) -> dict[str, Any]:
        """Return the fitted attributes that `ClassicalMDS` and `Isomap` share."""
        return {
            "embedding_": rows.backend.cast(self.points, rows.dtype),
            "eigenvalues_": rows.backend.cast(self.eigenvalues, rows.dtype),
            "negative_eigenvalue_": self.negative_eigenvalue,
            "_expansion": self.expansion,
        }

    def _extend_to_rows(self, rows: RowSource) -> "ClassicalScaling":
        """Embed all the rows by this fit of the landmarks, and rotate to their principal axes."""
        backend, xp = rows.backend, rows.backend.xp
        expansion = self.expansion
        points = collect_finite(expansion(rows), rows, xp.float64)
        summary = CentredQR.from_rows(as_rows(points))
        _, singular, right = backend.svd(summary.factor)
        axes = right.mT * backend.to_float64(self.eigenvalues > 0)
        points = (points - summary.mean) @ axes
        flips = compute_sign_flips(backend, points)
        weights = expansion.weights @ axes
        offset = (expansion.offset + summary.mean) @ axes
        return replace(
            self,
            points=points * flips,
            expansion=replace(expansion, weights=weights * flips, offset=(offset * flips)[0, :]),
            eigenvalues=xp.where(self.eigenvalues > 0, singular**2, 0.0),
            negative_eigenvalue=self.negative_eigenvalue * len(rows) / len(self.rows),
        )


def compute_principal_coordinates(
    rows: RowSource, k: int, solver: EigenSolver
) -> tuple[Array, KernelExpansion, Array]:
    """Compute the coordinates (n, k), the out-of-sample map and the eigenvalues (k,) by PCA.

    They are float64, and 0 beyond the rank of the centred rows. Decomposing the points preserves
    small components that the n × n matrix would lose to rounding.
    """
    backend, xp = rows.backend, rows.backend.xp
    rank = min(k, *rows.shape)
    axes = compute_principal_axes(rows, rank, "auto", Scaling(False), solver)
    eigenvalues = _compute_padded_eigenvalues(backend, axes, k)
    subspace = Subspace.from_axes(axes, rank, 0)
    padding = backend.eye(k)[:rank, :] * backend.to_float64(eigenvalues > 0)
    points = subspace.compute_scores(rows, whiten=False).astype(xp.float64).collect() @ padding
    flips = compute_sign_flips(backend, points)
    directions = (padding * flips).mT @ backend.to_float64(subspace.directions)
    origin = backend.cast(axes.mean, rows.dtype)
    expansion = KernelExpansion(
        Projection(backend, origin),
        ArrayRows(directions, backend),
        backend.eye(k),
        directions @ (axes.mean - backend.to_float64(origin)),
        axes.dtype,
    )
    return points * flips, expansion, eigenvalues


def _compute_padded_eigenvalues(backend: Backend, axes: PrincipalAxes, count: int) -> Array:
    """Return the leading squared singular values, padded with zeros to `count`."""
    squares = axes.singular_values[: min(count, axes.singular_values.shape[0])] ** 2
    check_result(backend, squares, "The squared distance", "Rescale X")
    return backend.xp.concat([squares, backend.full((count - squares.shape[0],), 0.0)])
