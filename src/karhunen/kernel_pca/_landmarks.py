"""Landmarks: the points on which a Nyström approximation is built, and the ways to choose them.

Besides sampled rows, they can be the pivots of randomly pivoted Cholesky (Chen, Epperly, Tropp and
Webber, 2022), or k-means centers (Zhang, Tsang and Kwok, 2008).

A centre averages away the noise that each row brings, so far fewer centres than rows are needed.
More rows for each centre help more than more steps of Lloyd's iteration. So the steps run on a
part of the sample, and rows are assigned in a few principal directions, which loses little.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from karhunen._arguments import check_choice
from karhunen._backend import HOST, Array, Backend, asarray
from karhunen._data.centered import CenteredRows
from karhunen._data.checks import check_finite, check_result
from karhunen._data.inputs import as_rows
from karhunen._data.rows import Rows
from karhunen._data.source import (
    ArrayRows,
    Indices,
    RowSource,
    compute_median_row,
    draw_uniform_indices,
    sample_indices,
)
from karhunen._execution.budget import get_memory_budget, require_workspace
from karhunen._execution.executor import generate_slices
from karhunen._kernels.base import Kernel
from karhunen._kernels.metrics import Euclidean
from karhunen._kernels.operator import (
    KernelOperator,
    compute_kernel_diagonal,
    compute_kernel_matrix,
)
from karhunen._kernels.rounding import OVERFLOW_REMEDY
from karhunen._kernels.user_defined import Precomputed
from karhunen.linalg._scaling import compute_column_norms

_PROJECTION_DIMENSION = 32
_RANGE_SAMPLE_ROWS = 1024
_LLOYD_ITERATIONS = 3
_LLOYD_ROWS_PER_CENTER = (6, 40)  # The minimum and maximum.
_LLOYD_COST_FRACTION = 0.02  # Of the cost of a pass over all the rows, between those limits.

_CANDIDATES_PER_LANDMARK = 10
_MIN_CANDIDATES = 20_000
_PROPOSAL_COUNT = 128

_LANDMARK_METHODS = ("auto", "kmeans", "uniform", "rpcholesky")
_SQUARE_COPIES = 3  # K_mm, its Cholesky factor, and one more while that is made.
_SAMPLE_ROWS_PER_CENTER = (20, 80)  # The minimum and maximum that k-means is given.
_MAX_OVERSAMPLED_ROWS = 40_000
_MAX_COPY_COUNT = 8  # A landmark that stands for more rows than this singles out none of them.
_DISCLOSURE_SAMPLE_ROWS = 256


class Clustering:
    """A sample of the rows, with their float64 coordinates in its leading directions.

    In float32, rounding would assign some rows differently on each backend.
    """

    def __init__(self, rows: RowSource, count: int, rng: np.random.Generator) -> None:
        backend, xp = rows.backend, rows.backend.xp
        max_rows = max(
            2, get_memory_budget(backend).sample // (8 * min(rows.width, _PROJECTION_DIMENSION))
        )
        count = min(count, max_rows)
        # Reading them all costs less than gathering most.
        if len(rows) <= min(1.5 * count, max_rows):
            self._sample = rows if rows.is_cheap_to_sample else rows.take(np.arange(len(rows)))
        else:
            self._sample = rows.select_rows(draw_uniform_indices(len(rows), count, rng), local=True)
        self._rng = rng
        self._step_rows = _LLOYD_COST_FRACTION * len(rows) * (1 + rows.width / 150)
        subsample = self._sample
        if rows.width > _PROJECTION_DIMENSION:
            entries = min(2**21, get_memory_budget(backend).sample // 8)
            subsample = subsample.sample_rows(
                min(_RANGE_SAMPLE_ROWS, max(_PROJECTION_DIMENSION, entries // rows.width))
            )
        origin = backend.to_float64(compute_median_row(subsample))
        centered: Rows = CenteredRows(self._sample, origin, None, offset=0, dtype=xp.float64)
        if rows.width > _PROJECTION_DIMENSION:
            centered = centered.matmul(_estimate_leading_directions(subsample, rng))
        # A last column of ones turns distances into products, and counts the rows in sums.
        self._points = backend.empty((len(centered), centered.width + 1), xp.float64)
        coordinates = centered.collect(self._points[:, :-1])
        coordinates /= backend.compute_max_abs(coordinates) + 1e-300  # Squares stay in range.
        self._points[:, -1] = 1.0

    def __len__(self) -> int:
        return len(self._sample)

    def compute_centers(self, count: int) -> RowSource:
        """`count` points, at most as many as the sample has rows, in the rows' dtype."""
        sample, rng = self._sample, self._rng
        backend = sample.backend
        order = rng.permutation(len(sample))
        min_per_center, max_per_center = _LLOYD_ROWS_PER_CENTER
        size = int(np.clip(self._step_rows, min_per_center * count, max_per_center * count))
        part = backend.gather(self._points, backend.asarray(order[:size]), 0)
        centers = part[:count, :-1]
        # On data of few distinct values, rounding would otherwise have to break exact ties.
        jitter = backend.asarray(1 + 1e-7 * rng.standard_normal(centers.shape))
        for _ in range(_LLOYD_ITERATIONS):
            labels = _find_nearest_centers(backend, part, centers * jitter)
            sums = _sum_by_label(ArrayRows(part, backend), labels, count)
            centers = backend.xp.where(sums[:, -1:] > 0, sums[:, :-1] / sums[:, -1:], centers)
        labels = _find_nearest_centers(backend, self._points, centers * jitter)
        return ArrayRows(
            _compute_cluster_means(sample, labels, sample.select_rows(order[:count])), backend
        )


def _estimate_leading_directions(rows: RowSource, rng: np.random.Generator) -> Array:
    """A rough basis (d, 32) of the leading principal directions, by subspace iteration."""
    backend, xp = rows.backend, rows.backend.xp
    centered = backend.to_float64(rows.collect()) - backend.to_float64(compute_median_row(rows))
    # Rows of one length keep a few extreme ones from taking all the directions.
    lengths = compute_column_norms(backend, centered.mT)
    centered /= xp.where(lengths > 0, lengths, 1.0)[:, None]
    directions = backend.asarray(rng.standard_normal((rows.width, _PROJECTION_DIMENSION)))
    for _ in range(2):
        directions = xp.linalg.qr(centered.mT @ (centered @ directions) + 1e-6 * directions)[0]
    return directions


def _find_nearest_centers(backend: Backend, points: Array, centers: Array) -> Array:
    """The index (n,) of the nearest centre for each of the points, whose last column is ones."""
    xp = backend.xp
    # [x, 1] · [c, −‖c‖²/2] is largest for the nearest c.
    extended = xp.concat([centers, backend.compute_squared_norms(centers)[:, None] / -2], axis=1).mT
    labels = ArrayRows(points, backend).map_blocks(
        lambda block: xp.argmax(block @ extended, axis=1, keepdims=True),
        1,
        xp.int64,
        row_scratch=8 * centers.shape[0],
        allocates=True,
    )
    return labels.collect()[:, 0]


def _compute_cluster_means(rows: Rows, labels: Array, seeds: Rows) -> Array:
    """The mean of the rows with each label, or its seed where there are none.

    Means too wide for the budget are made a few at a time, with one more label for the other rows.
    """
    backend, xp = rows.backend, rows.backend.xp
    sizes = backend.scatter_add(labels, backend.full(labels.shape, 1.0), len(seeds))[:, None]
    means = backend.empty(seeds.shape, rows.dtype)
    for span in generate_slices(
        len(seeds), max(1, get_memory_budget(backend).sample // (16 * rows.width))
    ):
        count, local_labels = span.stop - span.start, labels
        if count < len(seeds):
            local_labels = xp.where(
                (local_labels >= span.start) & (local_labels < span.stop),
                local_labels - span.start,
                count,
            )
        averages = _sum_by_label(rows, local_labels, count + 1)[:count, :] / sizes[span, :]
        means[span, :] = xp.where(
            sizes[span, :] > 0, backend.cast(averages, rows.dtype), seeds.read_block(span)
        )
    return means


def _sum_by_label(rows: Rows, labels: Array, count: int) -> Array:
    """The float64 sum of the rows with each label, (count, d)."""
    backend = rows.backend
    return rows.reduce_blocks(
        lambda block, span: backend.to_float64(backend.sum_by_label(block, labels[span], count)),
        row_scratch=4 * count if backend.is_gpu else 0,
        summary_bytes=min(8 * count * rows.width, backend.profile.tile_bytes),
    )


def draw_cholesky_pivots(
    rows: RowSource, kernel: Kernel, count: int, rng: np.random.Generator
) -> NDArray[np.intp]:
    """Randomly pivoted Cholesky: draw each row with probability ∝ its residual k(x, x).

    The factor has a column for each candidate, so the candidates are a subsample that fits the
    budget. Pivots are proposed in blocks and thinned by rejection, which keeps the law of
    drawing one at a time (Epperly, Tropp and Webber's accelerated method).
    """
    backend, xp, n = rows.backend, rows.backend.xp, len(rows)
    max_size = get_memory_budget(backend).factor // (8 * (count + 4 * _PROPOSAL_COUNT + rows.width))
    size = min(n, max(_CANDIDATES_PER_LANDMARK * count, _MIN_CANDIDATES), max(max_size, count))
    candidates = draw_uniform_indices(n, size, rng)
    reference_points = kernel.select_reference_points(rows, candidates)
    kernel = kernel.calibrate_to_points(reference_points)
    operator = KernelOperator(kernel, reference_points, xp.float64)
    diagonal_values = backend.to_host(
        compute_kernel_diagonal(
            kernel, rows.select_rows(candidates, local=True), candidates
        ).collect()
    )[:, 0]
    residual = check_result(HOST, diagonal_values, "The kernel", OVERFLOW_REMEDY).copy()
    # Below this, rounding would choose the pivots, and differently on each backend.
    negligible = max(1e-9, 100 * kernel.resolution) * np.abs(diagonal_values)
    factor = backend.empty((count, size), xp.float64)
    pivots: list[int] = []
    while len(pivots) < count and (weights := np.where(residual > negligible, residual, 0)).any():
        proposed = rng.choice(size, _PROPOSAL_COUNT, p=weights / weights.sum())
        pivot_count = len(pivots)
        device_indices = backend.asarray(proposed)
        schur = operator.evaluate_rows(rows.select_rows(candidates[proposed], local=True)).collect()
        if pivot_count:
            schur -= (
                xp.take(factor[:pivot_count, :], device_indices, axis=1).mT
                @ factor[:pivot_count, :]
            )
        gram = backend.to_host(xp.take(schur, device_indices, axis=1))
        thresholds = np.maximum(
            rng.random(_PROPOSAL_COUNT) * weights[proposed], negligible[proposed]
        )
        accepted = accept_pivots(gram, thresholds)[: count - pivot_count]
        # The first proposal is always accepted, unless rounding has used up its residual.
        residual[proposed[0]] = 0
        if accepted:
            inverse = backend.asarray(HOST.inverse_cholesky(gram[np.ix_(accepted, accepted)]))
            new_rows = inverse.mT @ xp.take(schur, backend.asarray(np.array(accepted)), axis=0)
            factor[pivot_count : pivot_count + len(accepted), :] = new_rows
            residual -= backend.to_host(backend.compute_squared_norms(new_rows.mT))
            pivots += proposed[accepted].tolist()
    # Once the kernel's rank is exhausted, any other rows will do.
    others = rng.permutation(np.setdiff1d(np.arange(size), pivots))
    return candidates[np.array([*pivots, *others[: count - len(pivots)]], np.intp)]


def accept_pivots(gram: NDArray[np.float64], thresholds: NDArray[np.float64]) -> list[int]:
    """The proposals whose residual, after those accepted before them, passes their threshold.

    It is a left-looking Cholesky factorisation of their Gram matrix `gram`.
    """
    factor, residuals = np.empty_like(gram), np.diagonal(gram).copy()
    accepted: list[int] = []
    for index, threshold in enumerate(thresholds):
        if residuals[index] > threshold:
            partial_factor = factor[: len(accepted)]
            column = (gram[index] - partial_factor[:, index] @ partial_factor) / np.sqrt(
                residuals[index]
            )
            factor[len(accepted)] = column
            residuals -= column * column
            accepted.append(index)
    return accepted


@dataclass(frozen=True)
class Landmarks:
    """The `points` as rows of data and as `reference_points`, and their row `indices`.

    The two differ only for a precomputed kernel. `indices` is None unless all points are rows.
    """

    points: RowSource
    reference_points: RowSource
    indices: Indices | None

    @classmethod
    def from_rows(cls, rows: RowSource, kernel: Kernel, indices: Indices) -> "Landmarks":
        reference_points = kernel.select_reference_points(rows, indices)
        is_precomputed = isinstance(kernel, Precomputed)
        return cls(
            rows.select_rows(indices, local=True) if is_precomputed else reference_points,
            reference_points,
            indices,
        )

    @classmethod
    def from_points(cls, points: RowSource) -> "Landmarks":
        return cls(points, points, None)

    def __len__(self) -> int:
        return len(self.reference_points)

    def contains_most_rows(self, rows: RowSource, kernel: Kernel) -> bool:
        """Whether more than half of the `rows` equal a landmark, as a cluster of one row does."""
        if isinstance(kernel, Precomputed) or len(rows) > _MAX_COPY_COUNT * len(self):
            return False
        if self.indices is not None and 2 * len(np.unique(self.indices)) > len(rows):
            return True
        metric = Euclidean(rows.backend).calibrate_to_points(self.reference_points)
        sample = rows.select_rows(sample_indices(len(rows), _DISCLOSURE_SAMPLE_ROWS), local=True)
        squares = rows.backend.to_host(compute_kernel_matrix(metric, sample, self.reference_points))
        return bool(np.mean(squares.min(axis=1) <= 1e-9 * np.median(squares, axis=1)) > 0.5)


def compute_max_landmarks(backend: Backend) -> int:
    """The most that the budget holds."""
    return math.isqrt(get_memory_budget(backend).workspace // (8 * _SQUARE_COPIES))


def require_landmark_memory(backend: Backend, count: int) -> None:
    nbytes = 8 * _SQUARE_COPIES * count**2
    require_workspace(backend, nbytes, f"A fit on {count:,} landmarks", "Use fewer landmarks")


class LandmarkSampler:
    """Draws landmarks for these rows by one method. The draws are made on the host."""

    def __init__(
        self, rows: RowSource, kernel: Kernel, method: str, rng: np.random.Generator
    ) -> None:
        check_choice(
            "landmarks",
            method,
            _LANDMARK_METHODS,
            alternative="an array of row indices or of points",
        )
        if method == "auto":
            method = "kmeans" if kernel.supports_kmeans and not rows.omits_zeros else "uniform"
        if method == "kmeans":
            _validate_not_precomputed(kernel, "landmarks='kmeans'")
        self._rows = rows
        self._kernel = kernel
        self._method = method
        self._rng = rng
        self._clustering: Clustering | None = None

    def draw_landmarks(self, count: int, planned_count: int = 0) -> Landmarks:
        """`count` landmarks, or all the rows if they are no more.

        The k-means sample, which later draws reuse, is made large enough for `planned_count`.
        """
        rows, n = self._rows, len(self._rows)
        require_landmark_memory(rows.backend, min(count, n))
        if self._method == "uniform" or count >= n:
            return Landmarks.from_rows(
                rows, self._kernel, draw_uniform_indices(n, count, self._rng)
            )
        if self._method == "rpcholesky":
            indices = np.sort(draw_cholesky_pivots(rows, self._kernel, count, self._rng))
            return Landmarks.from_rows(rows, self._kernel, indices)
        min_rows, max_rows = (
            min(n, factor * max(count, planned_count)) for factor in _SAMPLE_ROWS_PER_CENTER
        )
        if self._clustering is None or len(self._clustering) < min_rows:
            self._clustering = Clustering(
                rows, max(min_rows, min(2 * max_rows, _MAX_OVERSAMPLED_ROWS)), self._rng
            )
        return Landmarks.from_points(
            self._clustering.compute_centers(min(count, len(self._clustering)))
        )

    def merge_landmarks(self, first: Landmarks, second: Landmarks) -> Landmarks:
        """Both sets together, with no row twice."""
        if first.indices is not None and second.indices is not None:
            return self.select_rows(np.union1d(first.indices, second.indices))
        backend = self._rows.backend
        points = backend.xp.concat([first.points.collect(), second.points.collect()])
        return Landmarks.from_points(ArrayRows(points, backend))

    def select_rows(self, indices: Indices) -> Landmarks:
        return Landmarks.from_rows(self._rows, self._kernel, indices)

    def replace_landmarks(self, landmarks: Landmarks, indices: Indices) -> Landmarks:
        """As many landmarks, with the rows at `indices` instead of some at random."""
        count = len(landmarks) - len(indices)
        if landmarks.indices is not None:
            others = np.setdiff1d(landmarks.indices, indices)
            retained = self.select_rows(others[draw_uniform_indices(len(others), count, self._rng)])
        else:
            selected = draw_uniform_indices(len(landmarks), count, self._rng)
            retained = Landmarks.from_points(landmarks.points.take(selected))
        return self.merge_landmarks(retained, self.select_rows(indices))


def validate_landmarks(rows: RowSource, kernel: Kernel, user_landmarks: Any) -> Landmarks:
    """The user's landmarks: row indices (m,), or points (m, d)."""
    if len(np.shape(user_landmarks)) == 2:
        landmarks = Landmarks.from_points(_validate_points(rows, kernel, user_landmarks))
    else:
        landmarks = Landmarks.from_rows(rows, kernel, _validate_indices(user_landmarks, len(rows)))
    require_landmark_memory(rows.backend, len(landmarks))
    return landmarks


def _validate_points(rows: RowSource, kernel: Kernel, user_landmarks: Any) -> RowSource:
    _validate_not_precomputed(kernel, "An array of points for landmarks")
    source = as_rows(user_landmarks, "landmarks")
    if source.width != rows.width:
        raise ValueError(
            f"landmarks has {source.width} columns, and X has {rows.width}. Pass points with the "
            "features of X, or a 1-D array of integer row indices."
        )
    with source.backend.enter_scope():
        copied = asarray(source.collect(), rows.backend)
    points = ArrayRows(rows.backend.cast(copied, rows.dtype), rows.backend)
    check_finite(points, "landmarks")
    kernel.check_domain(points, "landmarks")
    return points


def _validate_indices(landmarks: Any, n: int) -> Indices:
    indices = asarray(landmarks, "numpy")
    if indices.ndim != 1 or indices.size == 0 or indices.dtype.kind not in "iu":
        raise ValueError(
            "landmarks must be the name of a method, an (m, d) array of points, or a non-empty 1-D "
            f"array of integer row indices, and it has shape {indices.shape} and dtype "
            f"{indices.dtype}."
        )
    if (out_of_range := indices[(indices < 0) | (indices >= n)]).size:
        raise ValueError(
            f"landmarks holds {out_of_range[0]}, and row indices run from 0 to {n - 1}."
        )
    return np.array(indices, dtype=np.intp)


def _validate_not_precomputed(kernel: Kernel, option: str) -> None:
    if isinstance(kernel, Precomputed):
        raise ValueError(
            f"{option} needs the kernel at new points, which kernel='precomputed' cannot give. Use "
            "'uniform', 'rpcholesky' or row indices."
        )
