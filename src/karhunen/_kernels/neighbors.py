"""Exact nearest neighbours, from tiles of distances."""

import math
from functools import partial
from typing import NamedTuple

from karhunen._backend import Array, Backend
from karhunen._data.checks import collect_finite
from karhunen._data.source import ArrayRows, RowSource
from karhunen._execution.executor import generate_slices
from karhunen._kernels.dot_product import Linear
from karhunen._kernels.metrics import Euclidean, Metric, Minkowski
from karhunen._kernels.operator import KernelOperator, compute_kernel_diagonal


class Neighbors(NamedTuple):
    """For each row, nearest first: reference point indices (n, k), and float64 distances."""

    indices: Array
    distances: Array

    @classmethod
    def from_packed(cls, backend: Backend, packed: Array) -> "Neighbors":
        """From rows of the result of `find_nearest`."""
        k = packed.shape[1] // 2
        return cls(backend.xp.astype(packed[:, :k], backend.xp.int64), packed[:, k:])


def find_nearest(rows: RowSource, metric: Metric, reference_points: RowSource, k: int) -> Array:
    """(n, 2k) in float64: each row's k nearest reference points' indices, then their distances.

    Tiles are in float64, because float32 would misorder close neighbours far from the origin.
    """
    backend, xp = rows.backend, rows.backend.xp
    candidates = KernelOperator(metric, reference_points, xp.float64).select_smallest(rows, k)
    if isinstance(metric, Euclidean) and reference_points.is_array:
        candidates = candidates.zip_with(
            rows, partial(_recompute_distances, backend, reference_points.collect(copy=False))
        )

    def sort_by_distance(packed: Array) -> Array:
        order = xp.argsort(packed[:, k:], axis=1)
        halves = packed[:, :k], metric.to_distances(packed[:, k:])
        return xp.concat([xp.take_along_axis(half, order, axis=1) for half in halves], axis=1)

    packed = candidates.map_blocks(sort_by_distance).collect()
    if isinstance(metric, Euclidean):
        _recompute_distant_rows(rows, metric, reference_points, packed)
    return packed


def build_neighbor_graph(
    rows: RowSource, metric: Metric, reference_points: RowSource, k: int
) -> Neighbors:
    """Each row's k nearest other rows. The reference points are all the rows."""
    backend, xp = rows.backend, rows.backend.xp

    def drop_self_match(packed: Array, span: slice) -> Array:
        """Among equal rows, a row may find itself late or never. Then the farthest is dropped."""
        is_self = packed[:, : k + 1] == backend.to_float64(backend.arange(span))[:, None]
        shifts = xp.cumulative_sum(xp.astype(is_self, xp.int64), axis=1)[:, :k]
        columns = backend.arange(slice(0, k)) + shifts
        return xp.take_along_axis(packed, xp.concat([columns, columns + k + 1], axis=1), axis=1)

    candidates = ArrayRows(find_nearest(rows, metric, reference_points, k + 1), backend)
    others = collect_finite(candidates.map_with_index(drop_self_match, 2 * k), rows, xp.float64)
    return Neighbors.from_packed(backend, others)


def _recompute_distances(
    backend: Backend, reference_points: Array, packed: Array, block: Array
) -> Array:
    """The squared distances again, from differences: a product leaves √eps between equal rows."""
    indices, squares = Neighbors.from_packed(backend, packed)
    step = backend.profile.tile_bytes // (8 * math.prod(block.shape)) + 1
    for part in generate_slices(indices.shape[1], step):
        differences = backend.to_float64(backend.gather(reference_points, indices[:, part], 0))
        differences -= backend.to_float64(block)[:, None, :]
        squares[:, part] = backend.compute_squared_norms(differences)
    return packed


def _recompute_distant_rows(
    rows: RowSource, metric: Euclidean, reference_points: RowSource, packed: Array
) -> None:
    """Search by differences for rows so far from the origin that a product lost their distances."""
    backend, xp = metric.backend, metric.backend.xp
    k = packed.shape[1] // 2
    power = 2 if metric.is_squared else 1
    farthest = packed[:, -1] ** (2 / power)
    from_origin = compute_kernel_diagonal(Linear(backend, metric.origin), rows).collect()[:, 0]
    is_inaccurate = farthest < 1e-9 * from_origin
    if reference_points.is_array:  # These were remeasured, so a distance of 0 is a true one.
        is_inaccurate &= farthest > 0
    distant_indices = xp.nonzero(is_inaccurate)[0]
    if distant_indices.shape[0]:
        exact = find_nearest(
            rows.select_rows(backend.to_host(distant_indices)),
            Minkowski(backend, 2),
            reference_points,
            k,
        )
        exact[:, k:] **= power
        backend.put(packed.mT, distant_indices, exact.mT)
