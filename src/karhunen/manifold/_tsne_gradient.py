"""t-SNE's sparse affinities P, and the attractive and repulsive parts of its gradient.

Let wᵢⱼ = 1/(1 + ‖yᵢ − yⱼ‖²) for points Y (c, n). `compute_exact_repulsion` and `GridRepulsion` both
return the forces Σⱼ wᵢⱼ²(yᵢ − yⱼ) as (c, n), and the sum of w over all pairs i ≠ j.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.fft import next_fast_len

from karhunen._backend import Array, Backend, DType
from karhunen._data.inputs import as_rows
from karhunen._execution.budget import require_memory
from karhunen._execution.executor import map_reduce
from karhunen._kernels.metrics import Euclidean
from karhunen._kernels.neighbors import Neighbors

_LOG_RANGE = 64.0  # Bisection searches for log β within ± this.
_BISECTION_STEPS = 32
_MIN_EXPONENT = -600.0  # Keeps exp() from underflowing in float64.
_MIN_POINTS_FOR_THREADS = 2000
_MAX_DEGREE_RATIO = 1.25  # Within a group of points, which bounds the padding.
_MAX_HUB_WEIGHT = 2  # The cap on a point's affinity sum, in units of 1/n, when P is split.
_BYTES_PER_EDGE = 16  # Scratch in `compute_attraction`.

# In a wider embedding, float32's error in ‖yᵢ − yⱼ‖² is not small compared with the 1 in w.
_MAX_FLOAT32_EXTENT = 150
_MAX_SPACING = 0.3  # Of the grid. It must resolve w, whose width is about 1.
_MIN_NODES = 48  # Across the embedding. A small embedding gets a finer grid.
# Extra nodes, which keep every pair of points away from the kink where the periodic kernel wraps.
_MARGIN = 12
# The cubic B-spline's weights on four nodes, as polynomials in the offset from the second.
_SPLINE = [[1, -3, 3, -1], [4, 0, -6, 3], [1, 3, 3, -3], [0, 0, 0, 1]]


def compute_conditional_affinities(backend: Backend, distances: Array, perplexity: float) -> Array:
    """Compute p(j|i) ∝ exp(−βᵢd²) over each row's neighbours (n, k), with the given perplexity.

    Bisection finds log β for all rows at once. If more neighbours than the perplexity are tied for
    nearest, they share the probability equally.
    """
    xp = backend.xp

    def calibrate_block(block: Array) -> Array:
        # Scale by the farthest neighbour and shift by the nearest, so that exp() stays in range.
        block = block / xp.where(block[:, -1:] > 0, block[:, -1:], 1.0)
        excess = block[:, :1] ** 2 - block * block
        log_beta = xp.zeros_like(block[:, :1])
        for step in range(1, _BISECTION_STEPS + 1):
            exponents = backend.clamp_min(excess * xp.exp(log_beta), _MIN_EXPONENT)
            weights = xp.exp(exponents)
            total = xp.sum(weights, axis=1, keepdims=True)
            entropy = xp.log(total) - xp.sum(weights * exponents, axis=1, keepdims=True) / total
            is_too_wide = backend.to_float64(entropy > math.log(perplexity))
            log_beta += (2 * is_too_wide - 1) * (_LOG_RANGE / 2**step)
        return weights / total

    row_scratch = 32 * distances.shape[1]
    return as_rows(distances).map_blocks(calibrate_block, row_scratch=row_scratch).collect()


@dataclass(frozen=True)
class SlicedEllMatrix:
    """A sparse matrix in the sliced ELLPACK format, whose products need no scatter.

    `groups` are ranges of points, and `blocks[group.start]` holds a group's column indices and
    values as two zero-padded arrays (neighbours, points).
    """

    backend: Backend
    groups: list[slice]
    blocks: dict[int, tuple[Array, Array]]

    def compute_attraction(self, Y: Array) -> Array:
        """Compute Σⱼ pᵢⱼ(yᵢ − yⱼ)/(1 + ‖yᵢ − yⱼ‖²) for points Y (c, n)."""
        backend = self.backend
        force = backend.xp.zeros_like(Y)
        if not self.groups:
            return force

        def process_group(group: slice) -> None:
            differences, denominators = self._compute_differences(Y, group)
            weights = self.blocks[group.start][1] / denominators
            for axis in range(Y.shape[0]):
                force[axis, group] = backend.sum_of_products(weights, differences[axis, ...])

        worker_count = backend.profile.max_workers if Y.shape[1] > _MIN_POINTS_FOR_THREADS else 1
        map_reduce(backend, self.groups, process_group, worker_count=worker_count)
        return -force

    def sum_log_ratios(self, Y: Array) -> Array:
        """Compute Σ pᵢⱼ·log(pᵢⱼ/wᵢⱼ) in float64."""
        xp = self.backend.xp
        total = self.backend.full((), 0.0)
        for group in self.groups:
            p = self.backend.to_float64(self.blocks[group.start][1])
            denominators = self._compute_differences(Y, group)[1]
            total += xp.sum(p * xp.log(xp.where(p > 0, p, 1.0) * denominators))
        return total

    def _compute_differences(self, Y: Array, group: slice) -> tuple[Array, Array]:
        """Return yⱼ − yᵢ as (c, neighbours, points), and 1 + its squared length."""
        differences = self.backend.gather(Y, self.blocks[group.start][0], 1)
        differences -= Y[:, None, group]
        denominators = self.backend.sum_of_products(differences, differences)
        denominators += 1
        return differences, denominators


@dataclass(frozen=True)
class Affinities:
    """P = (p(j|i) + p(i|j))/2n, with the points renumbered by how many neighbours they have.

    Point i is the data's row `order[i]`. P is the sum of two parts. `strong` has each point's
    largest entries, and `weak` has the rest: usually most of the entries, but little of their sum.
    """

    backend: Backend
    order: Array
    strong: SlicedEllMatrix
    weak: SlicedEllMatrix

    @classmethod
    def from_neighbors(
        cls,
        backend: Backend,
        neighbours: Neighbors,
        perplexity: float,
        dtype: DType,
        weak_fraction: float,
    ) -> "Affinities":
        """Build P, with at most `weak_fraction` of each group's affinity sum in `weak`."""
        xp = backend.xp
        n = neighbours.indices.shape[0]
        values = compute_conditional_affinities(backend, neighbours.distances, perplexity) / (2 * n)
        keys, values = _symmetrize_edges(backend, neighbours.indices, backend.cast(values, dtype))
        starts = xp.searchsorted(keys, backend.arange(slice(0, n + 1)) * n)
        degrees = xp.diff(starts)
        order = xp.argsort(degrees)
        columns = xp.take(xp.argsort(order), keys % n)
        starts, degrees = xp.take(starts, order), xp.take(degrees, order)
        widths = backend.to_host(degrees)
        groups = _group_by_degree(widths, backend.profile.tile_bytes // _BYTES_PER_EDGE)
        strong, weak = {}, {}
        for group in groups:
            slots = backend.arange(slice(0, int(widths[group.stop - 1])))[:, None]
            is_used = slots < degrees[group]
            positions = xp.where(is_used, starts[group] + slots, 0)
            block = xp.where(is_used, backend.gather(values, positions, 0), 0.0)
            indices = backend.gather(columns, positions, 0)
            # Cap the sum, because at a high-degree point even a small fraction of it is stiff.
            total = min(float(xp.sum(block)), _MAX_HUB_WEIGHT * block.shape[1] / n)
            strong[group.start], weak[group.start] = _split_weak_edges(
                backend, indices, block, weak_fraction * total
            )
        weak_groups = [group for group in groups if weak[group.start][0].shape[0]]
        strong_matrix = SlicedEllMatrix(backend, groups, strong)
        return cls(backend, order, strong_matrix, SlicedEllMatrix(backend, weak_groups, weak))

    def compute_divergence(self, Y: Array, normaliser: Array) -> float:
        """Compute KL(P‖Q), where qᵢⱼ = wᵢⱼ/normaliser."""
        log_ratios = self.strong.sum_log_ratios(Y) + self.weak.sum_log_ratios(Y)
        return float(log_ratios + self.backend.xp.log(normaliser))


def _group_by_degree(degrees: NDArray[np.intp], max_edges: int) -> list[slice]:
    """Split ascending `degrees` into ranges of similar degree, with about `max_edges` in each."""
    groups, start = [], 0
    while start < len(degrees):
        stop = int(np.searchsorted(degrees, _MAX_DEGREE_RATIO * degrees[start], side="right"))
        groups.append(slice(start, min(stop, start + 1 + max_edges // int(degrees[start]))))
        start = groups[-1].stop
    return groups


def _split_weak_edges(
    backend: Backend, columns: Array, values: Array, weak_sum: float
) -> list[tuple[Array, Array]]:
    """Split a block into (strong, weak). The weak values are the smallest, up to `weak_sum`."""
    xp = backend.xp
    order = xp.argsort(values, axis=0, stable=False)
    columns, values = (
        backend.make_contiguous(xp.take_along_axis(part, order, axis=0))
        for part in (columns, values)
    )
    sums = xp.cumulative_sum(xp.sum(values, axis=1))
    count = int(xp.count_nonzero(sums < weak_sum))
    return [(columns[part, :], values[part, :]) for part in (slice(count, None), slice(0, count))]


def _symmetrize_edges(backend: Backend, indices: Array, values: Array) -> tuple[Array, Array]:
    """Return the sorted keys i·n + j and the values of A + Aᵀ, for A[i, indices[i]] = values[i]."""
    xp = backend.xp
    n = indices.shape[0]
    row_indices = backend.arange(slice(0, n))[:, None]
    keys = xp.reshape(xp.stack([row_indices * n + indices, indices * n + row_indices]), (-1,))
    order = xp.argsort(keys, stable=False)
    keys = xp.take(keys, order)
    values = xp.take(xp.reshape(values, (-1,)), order % (order.shape[0] // 2))
    del order
    # Mutual neighbours appear twice in a row. Add the second entry to the first, and drop it.
    is_repeated = keys == xp.roll(keys, 1)
    values += xp.roll(xp.where(is_repeated, values, 0.0), -1)
    return keys[~is_repeated], values[~is_repeated]


def compute_exact_repulsion(backend: Backend, Y: Array) -> tuple[Array, Array]:
    """Sum over all pairs, a block of rows at a time, in O(n²·c) operations."""
    xp = backend.xp
    c, n = Y.shape
    if Y.dtype == xp.float32 and bool(xp.max(Y) - xp.min(Y) > _MAX_FLOAT32_EXTENT):
        force, total = compute_exact_repulsion(backend, backend.to_float64(Y))
        return backend.cast(force, Y.dtype), total
    metric = Euclidean(backend, origin=xp.mean(Y, axis=1))
    points = Y.mT
    right = metric.prepare_right(points, Y.dtype)
    right[:, c + 1] += 1  # The product is then 1 + ‖yᵢ − yⱼ‖².
    moments = xp.concat([points - metric.origin, backend.full((n, 1), 1.0, Y.dtype)], axis=1)

    def sum_block_forces(block: Array) -> Array:
        denominators = metric.compute_tile(metric.prepare_left(block, Y.dtype), right)
        weights = backend.apply_in_place("reciprocal", denominators)
        total = weights @ moments[:, c:]
        squared = backend.apply_in_place("square", weights) @ moments
        force = (block - metric.origin) * squared[:, c:] - squared[:, :c]
        return xp.concat([force, total - 1], axis=1)

    row_scratch = n * backend.get_itemsize(Y.dtype)
    result = as_rows(points).map_blocks(sum_block_forces, c + 1, row_scratch=row_scratch).collect()
    return result[:, :c].mT, xp.sum(result[:, c], dtype=xp.float64)


class GridRepulsion:
    """The smooth particle-mesh method, in O(n) operations and two FFTs.

    The points are spread on a grid by cubic B-splines and convolved with w. That gives the
    potential φ(y) = Σⱼ w(y − yⱼ). Interpolating φ at the points gives the sum of w, and the force
    is −∇φ/2.

    See Essmann and others (1995), "A smooth particle mesh Ewald method", and for FFTs in t-SNE
    Linderman and others (2019), "Fast interpolation-based t-SNE for improved visualization of
    single-cell RNA-seq data".
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._cached_grid = (0.0, 0)  # The spacing and the nodes for which `_kernel` was computed.
        xp = backend.xp
        with backend.enter_scope():
            values = backend.to_float64(backend.asarray(_SPLINE)) / 6
            slopes = xp.roll(values * backend.to_float64(backend.arange(slice(0, 4))), -1, axis=1)
            self._spline = xp.stack([values, slopes])

    def __call__(self, Y: Array) -> tuple[Array, Array]:
        backend, xp = self._backend, self._backend.xp
        c, n = Y.shape
        Y = Y - xp.min(Y, axis=1, keepdims=True)
        spacing, nodes = self._choose_grid(float(xp.max(Y)), c)
        Y = Y / spacing
        cells = xp.floor(Y)
        t = Y - cells
        cells = xp.astype(cells, xp.int64)
        powers = xp.stack([xp.ones_like(t), t, t * t, t * t * t], axis=1)
        weights, slopes = (backend.cast(self._spline[j, ...], Y.dtype) @ powers for j in (0, 1))
        # Each point touches four nodes along each axis. The indices are into the flattened grid.
        node_indices = cells[0, :] + backend.arange(slice(0, 4))[:, None]
        node_weights = weights[0, ...]
        if c == 2:
            columns = cells[1, :] + backend.arange(slice(0, 4))[:, None]
            node_indices = node_indices[:, None, :] * nodes + columns
            node_weights = node_weights[:, None, :] * weights[1, ...]

        density = backend.scatter_add(
            xp.reshape(node_indices, (-1,)), xp.reshape(node_weights, (-1,)), nodes**c
        )
        density = xp.reshape(backend.cast(density, Y.dtype), (nodes,) * c)
        with backend.enable_fft_threads():
            convolved = self._convolve_density(density, spacing)

        # Interpolate along one axis at a time. The derivative along an axis takes its slopes.
        potential = backend.gather(xp.reshape(convolved, (-1,)), node_indices, 0)
        gradient: list[Array] = []
        for axis in range(c):
            shape = (4, *(1,) * (c - 1 - axis), n)
            weight, slope = (xp.reshape(factor[axis, ...], shape) for factor in (weights, slopes))
            gradient = [backend.sum_of_products(part, weight) for part in gradient]
            gradient.append(backend.sum_of_products(potential, slope))
            potential = backend.sum_of_products(potential, weight)
        # Restore the constant that was taken out of w, and remove each point's own wᵢᵢ = 1.
        total = xp.sum(potential, dtype=xp.float64) + (self._offset * n - 1) * n
        return xp.stack(gradient) * (-0.5 / spacing), total

    def _choose_grid(self, extent: float, c: int) -> tuple[float, int]:
        """Choose the spacing and the node count, rounded so that the kernel's FFT is reused."""
        if not math.isfinite(extent):
            raise ValueError("The embedding diverged. Lower learning_rate or early_exaggeration.")
        target_spacing = max(extent, 1e-12) / _MIN_NODES
        spacing = _MAX_SPACING * 2.0 ** min(0, math.floor(math.log2(target_spacing / _MAX_SPACING)))
        nodes = next_fast_len(16 * math.ceil((extent / spacing + 4 + _MARGIN) / 16), real=True)
        purpose = f"The grid for an embedding {extent:.3g} wide"
        require_memory(self._backend, 48 * (2 * nodes) ** c, purpose, "Lower learning_rate")
        return spacing, nodes

    def _convolve_density(self, density: Array, spacing: float) -> Array:
        """Convolve the density with w. One FFT for each axis skips the rows of zero padding."""
        fft = self._backend.fft
        nodes = density.shape[0]
        if self._cached_grid != (spacing, nodes):
            self._kernel = self._compute_kernel_spectrum(density, spacing)
            self._cached_grid = (spacing, nodes)
        spectrum = fft.rfft(density, n=2 * nodes, axis=-1)
        if density.ndim == 1:
            return fft.irfft(spectrum * self._kernel, n=2 * nodes)[:nodes]
        spectrum = fft.fft(spectrum, n=2 * nodes, axis=0)
        spectrum *= self._kernel
        return fft.irfft(fft.ifft(spectrum, axis=0)[:nodes, :], n=2 * nodes, axis=1)[:, :nodes]

    def _compute_kernel_spectrum(self, density: Array, spacing: float) -> Array:
        """Compute the FFT of w on the zero-padded grid, over the squared FFT of the spline.

        The division undoes the smoothing by the spline, once in spreading and once in reading.
        """
        backend, xp = self._backend, self._backend.xp
        nodes = density.shape[0]
        index = backend.to_float64(backend.arange(slice(0, 2 * nodes)))
        squares = (xp.minimum(index, 2 * nodes - index) * spacing) ** 2
        smoothing = ((2 + xp.cos(index * (math.pi / nodes))) / 3) ** 2
        if density.ndim == 2:
            squares = squares[:, None] + squares
            smoothing = smoothing[:, None] * smoothing
        # While all the points are close, w is nearly 1. Convolve with w − 1, to keep its digits.
        if nodes * spacing < 2:
            self._offset = 1.0
            kernel = -squares / (1 + squares)
        else:
            self._offset = 0.0
            kernel = 1.0 / (1 + squares)
        spectrum = xp.real(backend.fft.rfftn(kernel)) / smoothing[..., : nodes + 1]
        return backend.cast(spectrum, density.dtype)
