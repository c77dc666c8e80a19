"""Isomap: the estimator, the neighbour graph, and its shortest paths (by SciPy, on the host)."""

from collections.abc import Mapping
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse import csgraph

from karhunen._arguments import Seed, check_choice, check_count
from karhunen._backend import Array
from karhunen._data.checks import collect_finite
from karhunen._data.inputs import as_rows
from karhunen._data.source import ArrayRows, RowSource, enter_data_context
from karhunen._estimator.decorators import differentiable_method, support_set_output
from karhunen._execution.budget import require_memory, require_result_memory
from karhunen._execution.executor import generate_slices, map_reduce
from karhunen._kernels.metrics import Metric, make_metric
from karhunen._kernels.neighbors import Neighbors, build_neighbor_graph, find_nearest
from karhunen._schema import DataRows, DeviceArray, NestedObject, Scalar, register_schema
from karhunen.manifold._mds import ClassicalScaling, ScalingEmbedding

# The length of an edge between equal rows, since SciPy would drop a zero.
_MIN_EDGE_LENGTH = 1e-300
_ZERO_PATH_THRESHOLD = 1e-290  # A shorter path consists only of such edges.
_MAX_LISTED_COMPONENTS = 8
_MAX_SOURCES_PER_TASK = 64


@register_schema(
    "Isomap",
    dist_matrix_=DeviceArray("n _"),
    metric=NestedObject(Metric, {"d": "d"}, attribute="_metric"),
    training_rows=DataRows("n _", attribute="_reference_points"),
    neighbour_count=Scalar(int, attribute="_neighbour_count"),
)
class Isomap(ScalingEmbedding):
    """Embed points by classical scaling of the shortest paths in their nearest-neighbour graph.

    The exact neighbours cost about 2·n²·d operations in float64 on the device; ties may be broken
    differently on different backends. SciPy finds the paths on the host, by one search of the graph
    for each point or landmark, and the model stores their lengths.

    Parameters
    ----------
    n_neighbors : int, default=5
        Two rows are joined if either is among the `n_neighbors` nearest to the other.
    n_components : int, default=2
        The dimension k.
    metric : str or callable, default="euclidean"
        The distance, as in `ClassicalMDS`.
    metric_params : dict, optional
        `p` for "minkowski", or keyword arguments for a callable.
    n_landmarks : int, optional
        Find paths from m random points only, so that the model stores n·m lengths, not n².
    disconnected : {"raise", "bridge"}, default="raise"
        The action if the graph is disconnected. "bridge" joins the connected components by their
        closest pairs of rows, which then determine their relative positions.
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
        As in `ClassicalMDS`.
    dist_matrix_ : array of shape (n, n) or (n, m)
        The lengths of the shortest paths to every point, or to the landmarks.

    References
    ----------
    Tenenbaum, de Silva and Langford (2000), "A global geometric framework for nonlinear
    dimensionality reduction".

    Examples
    --------
    >>> from karhunen import Isomap
    >>> corner = [[0.0, 1.0], [0.0, 0.0], [4.0, 0.0]]
    >>> Isomap(n_neighbors=1, n_components=1).fit_transform(corner).round(3).ravel()
    array([-2., -1.,  3.])
    """

    dist_matrix_: Array
    _metric: Metric
    _reference_points: RowSource
    _neighbour_count: int

    def __init__(
        self,
        *,
        n_neighbors: int = 5,
        n_components: int = 2,
        metric: Any = "euclidean",
        metric_params: Mapping[str, Any] | None = None,
        n_landmarks: int | None = None,
        disconnected: str = "raise",
        tol: float | None = None,
        random_state: Seed = 0,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.n_components = n_components
        self.metric = metric
        self.metric_params = metric_params
        self.n_landmarks = n_landmarks
        self.disconnected = disconnected
        self.tol = tol
        self.random_state = random_state

    @support_set_output
    @differentiable_method
    def transform(self, X: Any) -> Array:
        """Embed new points by the paths through their nearest training points.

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
        backend = rows.backend
        training_paths = self.dist_matrix_

        def extend_paths(packed: Array) -> Array:
            indices, distances = Neighbors.from_packed(backend, packed)
            distances = backend.cast(distances, training_paths.dtype)
            candidates = (
                backend.gather(training_paths, indices[:, j], 0) + distances[:, j : j + 1]
                for j in range(indices.shape[1])
            )
            return reduce(backend.xp.minimum, candidates)

        with enter_data_context(rows, "Isomap.transform") as rows:
            self._check_values(rows)
            packed = find_nearest(rows, self._metric, self._reference_points, self._neighbour_count)
            width, dtype = training_paths.shape[1], training_paths.dtype
            lengths = ArrayRows(packed, backend).map_blocks(extend_paths, width, dtype)
            return collect_finite(self._expansion(lengths), rows)

    def _check_parameters(self, rows: RowSource) -> None:
        backend = rows.backend
        n = len(rows)
        k = check_count("n_neighbors", self.n_neighbors, maximum=("n_samples - 1", n - 1))
        check_choice("disconnected", self.disconnected, ("raise", "bridge"))
        m = self._resolve_landmark_count(n)
        purpose = f"Holding {n:,} × {m:,} path lengths"
        nbytes = 1.5 * n * m * backend.get_itemsize(rows.dtype)
        require_result_memory(backend, nbytes, purpose, "Set a lower n_landmarks")
        require_memory(backend, 128 * n * k, f"The graph of {n:,} rows", "Lower n_neighbors")

    def _compute_embedding(self, rows: RowSource, metric: Metric) -> dict[str, Any]:
        k = int(self.n_components)
        neighbor_count = int(self.n_neighbors)
        solver, landmarks = self._prepare_scaling(rows)
        all_indices = np.arange(len(rows))
        sources = all_indices if landmarks is None else landmarks
        reference_points = metric.select_reference_points(rows, all_indices)
        metric = metric.calibrate_to_points(reference_points)
        allow_bridges = self.disconnected == "bridge"
        graph = build_connected_graph(rows, metric, reference_points, neighbor_count, allow_bridges)
        paths = as_rows(compute_path_lengths(graph, sources, rows, neighbor_count))
        path_metric = make_metric(paths, "precomputed", None)
        columns = np.arange(len(sources))
        fit = ClassicalScaling.from_rows(paths, path_metric, k, solver, landmarks, columns)
        return fit.build_attributes(rows) | {
            "dist_matrix_": paths.collect(copy=False),
            "landmark_indices_": landmarks,
            "_metric": metric,
            "_reference_points": reference_points,
            "_neighbour_count": neighbor_count,
        }


def build_connected_graph(
    rows: RowSource, metric: Metric, reference_points: RowSource, k: int, allow_bridges: bool
) -> Any:
    """Build the symmetric graph that joins each row to its k nearest, as a SciPy sparse array.

    With `allow_bridges`, each connected component but the largest is joined to the nearest row
    outside it, until one component is left.
    """
    n = len(rows)
    neighbours = build_neighbor_graph(rows, metric, reference_points, k)
    targets, lengths = (rows.backend.to_host(x).ravel() for x in neighbours)
    graph = _build_symmetric_graph(np.repeat(np.arange(n), k), targets, lengths, n)
    while True:
        component_count, labels = csgraph.connected_components(graph, directed=False)
        if component_count == 1:
            return graph
        sizes = np.bincount(labels)
        if not allow_bridges:
            largest = [f"{size:,}" for size in np.sort(sizes)[::-1][:_MAX_LISTED_COMPONENTS]]
            size_list = ", ".join(largest) + (", ..." if component_count > len(largest) else "")
            raise ValueError(
                f"With n_neighbors={k} the graph falls into {component_count:,} parts, of "
                f"{size_list} rows, with no path between them. Raise n_neighbors, embed each part "
                "separately, or set disconnected='bridge' to join them by their closest pairs."
            )
        minor_labels = np.delete(np.arange(component_count), sizes.argmax())
        bridges = np.array([_find_closest_pair(rows, metric, labels == j) for j in minor_labels])
        pairs, first = np.unique(bridges[:, :2].astype(np.intp), axis=0, return_index=True)
        new_edges = _build_symmetric_graph(pairs[:, 0], pairs[:, 1], bridges[first, 2], n)
        graph = graph.maximum(new_edges)


def _build_symmetric_graph(sources: Any, targets: Any, lengths: Any, n: int) -> Any:
    """Build the symmetric sparse graph on n nodes that has these edges."""
    pairs = (sources.astype(np.int32), targets.astype(np.int32))
    graph = sparse.csr_array((np.maximum(lengths, _MIN_EDGE_LENGTH), pairs), shape=(n, n))
    return graph.maximum(graph.T)


def _find_closest_pair(
    rows: RowSource, metric: Metric, is_inside: NDArray[np.bool_]
) -> tuple[int, int, float]:
    """Return (lower index, higher index, distance) for the closest inside and outside rows."""
    inside, outside = np.flatnonzero(is_inside), np.flatnonzero(~is_inside)
    reference_points = metric.select_reference_points(rows, inside)
    neighbors = find_nearest(rows.select_rows(outside), metric, reference_points, 1)
    best_index = int(rows.backend.xp.argmin(neighbors[:, 1]))
    pair = int(outside[best_index]), int(inside[int(neighbors[best_index, 0])])
    return min(pair), max(pair), float(neighbors[best_index, 1])


def compute_path_lengths(graph: Any, sources: NDArray[np.intp], rows: RowSource, k: int) -> Array:
    """Compute the shortest path lengths (n, sources) in a graph of k nearest neighbours."""
    backend = rows.backend
    n = len(rows)
    lengths = backend.empty((n, len(sources)), rows.dtype)
    # Renumber the nodes, because the search is faster if neighbours are close in memory.
    order = csgraph.reverse_cuthill_mckee(graph, symmetric_mode=True)
    graph = graph[order][:, order]
    new_index = np.argsort(order)

    def process_sources(span: slice) -> None:
        distances = csgraph.dijkstra(graph, indices=new_index[sources[span]])
        distances = distances.take(new_index, axis=1)
        distances[distances < _ZERO_PATH_THRESHOLD] = 0
        lengths[:, span] = backend.cast(backend.start_upload(distances)(), rows.dtype).mT

    # Limit a task to 64·n·k bytes (16·n for each source), within what was required for the graph.
    step = min(_MAX_SOURCES_PER_TASK, 4 * k)
    map_reduce(backend, generate_slices(len(sources), step), process_sources)
    return lengths
