"""Random linear maps that approximately preserve distances."""

import math
from abc import abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from karhunen._arguments import Seed, check_choice, check_count, check_number
from karhunen._backend import HOST, Array
from karhunen._data.checks import check_finite, collect_finite
from karhunen._data.inputs import materialize_rows
from karhunen._data.rows import Rows
from karhunen._data.source import RowSource, enter_data_context, sample_indices
from karhunen._data.sparse import sparse_matmul
from karhunen._estimator.decorators import differentiable_method, model_method
from karhunen._execution.budget import require_memory, require_result_memory
from karhunen._execution.executor import enter_execution_context
from karhunen._kernels.metrics import Euclidean
from karhunen._kernels.operator import compute_kernel_matrix
from karhunen._schema import DeviceArray, HostSparse, Scalar, register_schema
from karhunen.random_features._base import RandomMap

# Rows are concentrated if the usual density adds this much to the variance of a squared distance,
# which for a Gaussian map is 2, in units of 1/k.
_MAX_EXCESS_VARIANCE = 0.5
_SAMPLE_ENTRIES = 2**20
_MAX_AUTO_DENSITY_ENTRIES = 2**24  # The automatic density is not raised beyond a map of this size.


class RandomProjection(RandomMap):
    """The base of the maps x ↦ Rx with a random matrix R (k, d)."""

    n_components: int | str
    eps: float
    components_: Any

    @abstractmethod
    def _draw_matrix(self, rows: RowSource, k: int, rng: np.random.Generator) -> dict[str, Any]:
        """Draw R, and return it as `components_` with any other fitted attributes."""

    @model_method
    def distortion(self, X: Any, n_samples: int = 1000) -> float:
        """Measure the largest relative change of a squared distance, which `eps` bounds.

        Pairs of rows that differ only by rounding are omitted.

        Parameters
        ----------
        X : array-like of shape (n, d)
            Input rows.
        n_samples : int, default=1000
            The maximum number of rows to sample. All their pairs are compared.

        Returns
        -------
        float
            The largest relative change.

        Raises
        ------
        ValueError
            If X is not finite, or its features or backend differ from those of the fit.
        MemoryError
            If the distances among `n_samples` rows exceed the memory budget.
        """
        rows = self._validate_new_rows(X)
        backend, xp = rows.backend, rows.backend.xp
        count = min(len(rows), check_count("n_samples", n_samples, minimum=2))
        require_memory(backend, 48 * count**2, f"Comparing {count:,} rows", "Lower n_samples")
        with enter_execution_context(backend, f"{type(self).__name__}.distortion"):
            sample = rows.take(sample_indices(len(rows), count)).astype(xp.float64)
            check_finite(sample)
            before = _compute_squared_distances(sample)
            after = _compute_squared_distances(materialize_rows(self._map_rows(sample)))
            # A distance's rounding error grows with the pair's distances from the medoid.
            medoid = int(xp.argmin(xp.sum(xp.abs(before) ** 0.5, axis=0)))
            sizes = before[medoid, :]
            is_distinct = before > 1e-10 * (sizes + sizes[:, None] + xp.sort(sizes)[count // 2])
            return float(xp.max(xp.where(is_distinct, xp.abs(after / before - 1), 0.0)))

    @differentiable_method
    def inverse_transform(self, X: Any) -> Array:
        """Compute the minimum-norm rows that the projection maps to X.

        Parameters
        ----------
        X : array-like of shape (n, n_components)
            Projected rows.

        Returns
        -------
        array of shape (n, d)
            The product of X with the transposed pseudo-inverse of `components_`.

        Raises
        ------
        ValueError
            If X is not finite, or does not have one column for each component.
        MemoryError
            If the pseudo-inverse exceeds the memory budget.
        """
        rows = self._validate_scores(X)
        backend = rows.backend
        k, d = self.components_.shape
        require_memory(backend, 40 * k * d, "The pseudo-inverse of the map", "Use fewer components")
        with enter_data_context(rows, f"{type(self).__name__}.inverse_transform") as rows:
            components = backend.to_float64(self._get_dense_components())
            inverse = backend.xp.linalg.pinv(components, rtol=1e-12)
            return collect_finite(rows.matmul(inverse.mT), rows)

    def _get_dense_components(self) -> Array:
        return self.components_

    def _map_rows(self, rows: RowSource) -> Rows:
        return rows.matmul(self._get_dense_components().mT)

    def _draw_map(self, rows: RowSource, rng: np.random.Generator) -> dict[str, Any]:
        n, d = rows.shape
        if not isinstance(self.n_components, str):
            k = check_count("n_components", self.n_components)
        else:
            check_choice("n_components", self.n_components, ["auto"], alternative="a count")
            eps = check_number("eps", self.eps, above=0, below=1)
            # The Johnson-Lindenstrauss bound, as given by Dasgupta and Gupta (2003).
            k = max(1, math.ceil(4 * math.log(n) / (eps**2 / 2 - eps**3 / 3)))
            if k > d:
                raise ValueError(
                    f"eps={eps:g} for {n:,} rows calls for {k:,} dimensions, and X has only "
                    f"{d:,}. Raise eps, or set n_components and measure its distortion()."
                )
        return {"n_components_": k, **self._draw_matrix(rows, k, rng)}


@register_schema("GaussianRandomProjection", components_=DeviceArray("k d"))
class GaussianRandomProjection(RandomProjection):
    """Project x to Rx, where R has independent N(0, 1/k) entries.

    A row costs 2·d·k operations.

    Parameters
    ----------
    n_components : int or "auto", default="auto"
        The output dimension k. "auto" is the Johnson-Lindenstrauss dimension,
        4·log n/(eps²/2 − eps³/3) rounded up.
    eps : float, default=0.1
        The relative change in squared distances that "auto" allows, between 0 and 1.
    random_state : int, Generator or None, default=None
        The seed, which gives the same map on every backend.

    Attributes
    ----------
    components_ : array of shape (k, d)
        The matrix R.
    n_components_ : int
        The output dimension k.

    References
    ----------
    Dasgupta and Gupta (2003), "An elementary proof of a theorem of Johnson and Lindenstrauss".

    Examples
    --------
    >>> import numpy as np
    >>> from karhunen import GaussianRandomProjection
    >>> X = np.eye(20, 500)
    >>> model = GaussianRandomProjection(eps=0.5, random_state=0).fit(X)
    >>> model.transform(X).shape, model.distortion(X) < 0.5
    ((20, 144), True)
    """

    def __init__(
        self, n_components: int | str = "auto", *, eps: float = 0.1, random_state: Seed = None
    ) -> None:
        self.n_components = n_components
        self.eps = eps
        self.random_state = random_state

    def _draw_matrix(self, rows: RowSource, k: int, rng: np.random.Generator) -> dict[str, Any]:
        backend = rows.backend
        d = rows.width
        purpose = f"A {k:,} × {d:,} map"
        require_result_memory(backend, 16 * k * d, purpose, "Use SparseRandomProjection")
        draws = backend.cast(backend.asarray(rng.standard_normal((d, k), np.float32)), rows.dtype)
        draws /= math.sqrt(k)
        return {"components_": draws.mT}


@register_schema("SparseRandomProjection", components_=HostSparse("k d"), density_=Scalar(float))
class SparseRandomProjection(RandomProjection):
    """Project x to Rx, where each entry of R is ±1/√(k·density) with probability `density`, or 0.

    Rows that differ in few entries, such as one-hot rows or word counts, are distorted by more
    than `eps` unless the density is high enough: measure it with `distortion`.

    Parameters
    ----------
    n_components : int or "auto", default="auto"
        The output dimension k. "auto" is the Johnson-Lindenstrauss dimension,
        4·log n/(eps²/2 − eps³/3) rounded up.
    density : float or "auto", default="auto"
        Above 0 and at most 1. "auto" is 1/√d, unless a sample of X has such rows. Then it is
        raised to 2/√k, as far as a map of 2²⁴ entries allows, and every column of R has the same
        number of entries.
    eps : float, default=0.1
        The relative change in squared distances that "auto" allows, between 0 and 1.
    random_state : int, Generator or None, default=None
        The seed, which gives the same map on every backend.

    Attributes
    ----------
    components_ : scipy.sparse.csr_array of shape (k, d)
        The matrix R, which is on the host for every backend.
    density_ : float
        The density in use.
    n_components_ : int
        The output dimension k.

    References
    ----------
    Li, Hastie and Church (2006), "Very sparse random projections".

    Kane and Nelson (2014), "Sparser Johnson-Lindenstrauss transforms".

    Examples
    --------
    >>> import numpy as np
    >>> from karhunen import SparseRandomProjection
    >>> model = SparseRandomProjection(100, random_state=0).fit(np.eye(20, 400))
    >>> model.density_, model.components_.nnz
    (0.2, 8000)
    """

    density_: float

    def __init__(
        self,
        n_components: int | str = "auto",
        *,
        density: float | str = "auto",
        eps: float = 0.1,
        random_state: Seed = None,
    ) -> None:
        self.n_components = n_components
        self.density = density
        self.eps = eps
        self.random_state = random_state

    def _draw_matrix(self, rows: RowSource, k: int, rng: np.random.Generator) -> dict[str, Any]:
        d = rows.width
        draw_positions = _draw_independent_positions
        if isinstance(self.density, str) and self.density == "auto":
            density = d**-0.5
            if (1 / density - 3) * _estimate_concentration(rows) > _MAX_EXCESS_VARIANCE:
                column_entry_count = min(2 * math.sqrt(k), k, _MAX_AUTO_DENSITY_ENTRIES // d)
                density = math.ceil(max(k * density, column_entry_count)) / k
                draw_positions = _draw_balanced_positions
        else:
            density = check_number("density", self.density, above=0, below=1 + 1e-15)
        purpose = f"A {k:,} × {d:,} map"
        require_result_memory(HOST, 40 * k * d * density, purpose, "Lower the density")
        positions = draw_positions(k, d, density, rng)
        values = rng.choice([-1.0, 1.0], len(positions)) / math.sqrt(k * density)
        values = values.astype(HOST.resolve_float_dtype(rows.dtype))
        matrix = sparse.csr_array((values, np.divmod(positions, d)), shape=(k, d))
        return {"components_": matrix, "density_": density}

    def _get_dense_components(self) -> Array:
        return self._backend.asarray(self.components_.toarray())

    def _map_rows(self, rows: RowSource) -> Rows:
        return sparse_matmul(rows, self.components_.T)


def _estimate_concentration(rows: RowSource) -> float:
    """Average Σv⁴/(Σv²)² over differences v of sampled rows. It is 1/m for m equal entries.

    A map of density ρ changes ‖v‖² by a fraction whose variance is (2 + (1/ρ − 3)·this)/k.
    """
    backend, xp = rows.backend, rows.backend.xp
    if len(rows) < 2:
        return 0.0
    count = max(3, min(64, _SAMPLE_ENTRIES // rows.width))
    # Halve the rows, so that their differences cannot overflow.
    halves = backend.to_float64(rows.sample_rows(count).collect()) / 2
    differences = xp.abs(halves[1:, :] - halves[:-1, :])
    largest = xp.max(differences, axis=1)
    squares = (differences / largest[:, None]) ** 2
    ratios = backend.compute_squared_norms(squares) / xp.sum(squares, axis=1) ** 2
    distinct_count = max(1, int(xp.count_nonzero(largest)))
    return float(xp.sum(xp.where(largest > 0, ratios, 0.0))) / distinct_count


def _draw_independent_positions(
    k: int, d: int, density: float, rng: np.random.Generator
) -> NDArray[np.int64]:
    """Draw flat indices into (k, d), each with probability `density`."""
    expected = k * d * density
    # The gaps between non-zero entries are geometric. Drawing ten standard deviations more
    # than the expected number of them is enough to pass the end of the matrix.
    gaps = rng.geometric(density, int(expected + 10 * expected**0.5 + 50))
    positions = np.cumsum(gaps) - 1
    return positions[positions < k * d]


def _draw_balanced_positions(
    k: int, d: int, density: float, rng: np.random.Generator
) -> NDArray[np.int64]:
    """Draw flat indices into (k, d), one for each column in each of k·density bands of rows.

    Every column of the map then has the norm 1, so the variance is at most 2/k for any row.
    """
    bands = round(k * density)
    edges = np.arange(bands + 1)[:, None] * k // bands
    return np.ravel(rng.integers(edges[:-1], edges[1:], (bands, d)) * d + np.arange(d))


def _compute_squared_distances(rows: RowSource) -> Array:
    """Return the squared distances (n, n) between the rows."""
    return compute_kernel_matrix(Euclidean(rows.backend).calibrate_to_points(rows), rows, rows)
