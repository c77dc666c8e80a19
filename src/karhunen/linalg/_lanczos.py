"""Block Lanczos with thick restarts: the one iterative eigensolver.

The basis is in float64 and kept fully orthogonal. Each pass multiplies its newest block, takes
Ritz pairs from the whole basis, and measures their error.

References
----------
Golub and Underwood (1977), "The block Lanczos method for computing eigenvalues".
Wu and Simon (2000), "Thick-restart Lanczos method for large symmetric eigenvalue problems".
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from karhunen._backend import Array, Backend, Floats
from karhunen._data.moments import compute_cross_product
from karhunen.linalg._operators import Operator
from karhunen.linalg._orthogonalization import (
    compute_block_norms,
    orthonormalize_block,
    project_out,
)
from karhunen.linalg._results import EigenSolution

PROBE_COUNT = 8
"""The number of random columns added to a warm start, to detect eigenvectors that it lacks."""

# A χ² variable with PROBE_COUNT degrees of freedom is below this with probability 0.001.
_CHI_SQUARE_QUANTILE = 0.86
_ERROR_SAFETY_FACTOR = 2.0  # The bound ‖r‖²/gap uses an estimate of the gap.
_WORK_BLOCKS = 7  # Temporary blocks held during a pass, besides the basis.
_TINY = 1e-300  # Keeps the rounding level positive for a zero matrix.
_NEAR_CONVERGENCE_RATIO = 5000  # An error of this many times `tol` needs about two more passes.
_NARROW_GAP_OFFSET = 3  # With narrow blocks, the gap is taken this far after the k-th pair.
_WIDTH_MULTIPLE = 16  # BLAS is fastest on a multiple of this many columns.


def choose_block_width(k: int) -> int:
    """Columns per pass for k eigenpairs: k, the probes and some oversampling, rounded up."""
    oversampling = max(6, k // 8)
    return _WIDTH_MULTIPLE * math.ceil((k + PROBE_COUNT + oversampling) / _WIDTH_MULTIPLE)


def compute_half_width(width: int) -> int:
    """About half of `width`, as a multiple of the width that BLAS prefers."""
    return _WIDTH_MULTIPLE * max(1, width // (2 * _WIDTH_MULTIPLE))


def compute_min_width(k: int) -> int:
    """The fewest columns per pass for k eigenpairs, used when memory is short."""
    return k + PROBE_COUNT + 3


def estimate_lanczos_bytes(column_bytes: int, width: int, blocks: int = 2) -> int:
    """The scratch for a basis of `blocks` blocks, part of which is held twice at a restart."""
    return column_bytes * width * (2 * blocks + _WORK_BLOCKS)


def run_lanczos(
    operator: Operator,
    k: int,
    *,
    tol: float,
    rng: np.random.Generator,
    start: Array | None,
    width: int,
    max_blocks: int,
    max_passes: int,
    extra_pairs: int = 0,
    step: int | None = None,
    first_tested_pass: int = 1,
) -> tuple[EigenSolution, bool]:
    """The k leading Ritz pairs, and whether they met `tol` within `max_passes`.

    `start` (*batch, size, columns) holds initial estimates, best first. The basis grows by up to
    `width` columns a pass, and is truncated to its leading half at `max_blocks` blocks.
    The result also has the next `extra_pairs` Ritz pairs, which need not have converged.

    With no `start`, `step` sets fewer columns a pass than `width`. That takes more passes and fewer
    columns in all, but finds at most `step` copies of an eigenvalue: see `may_miss_multiplicity`.
    Passes before `first_tested_pass` only extend the basis, and must fit in `max_blocks`.
    """
    backend, xp = operator.backend, operator.backend.xp
    noise = backend.asarray(rng.standard_normal((operator.size, width), np.float32))
    noise = xp.broadcast_to(backend.to_float64(noise), (*operator.batch, operator.size, width))
    block = noise = noise[..., :step]
    probes = None
    # The Ritz pair after the k-th from which the gap to the rest of the spectrum is estimated.
    gap_index = max(k, width - PROBE_COUNT - 1)
    if step:
        gap_index = k + _NARROW_GAP_OFFSET
        first_tested_pass = math.ceil(2 * width / step)  # A smaller basis cannot show the gap.
    if start is not None:
        start_count = min(start.shape[-1], width - PROBE_COUNT)
        block = xp.concat([start[..., :start_count], noise[..., start_count:]], axis=-1)
        probes = noise[..., -PROBE_COUNT:]
    block_norms = compute_block_norms(backend, block)
    block = orthonormalize_block(backend, block, block_norms, None, xp.roll(noise, 1, axis=-2))
    storage = backend.empty((*operator.batch, max_blocks * width, operator.size), xp.float64)
    basis = _append_to_basis(storage, 0, block)
    projected = backend.empty((*operator.batch, 0, 0), xp.float64)  # QᵀAQ, for the basis Q.
    # The residual directions that earlier passes have not yet added to the basis.
    pending = _ResidualFactors(block[..., :0], projected, block_norms[..., :0])

    for passes in range(1, max_passes + 1):
        # Multiply the newest block, and take the Ritz pairs of the whole basis.
        image, mean = operator.matmul(block)
        overlap, residual_block = project_out(backend, basis, image)
        projected = _extend_projected_matrix(backend, projected, overlap)
        scales = compute_block_norms(backend, image)
        residuals = pending.append_block(backend, residual_block, scales)
        if passes < min(first_tested_pass, max_passes):
            perturbation, scales = xp.roll(noise, passes + 1, axis=-2), residuals.scales
            block = orthonormalize_block(backend, residual_block, scales, basis, perturbation)
            pending = residuals.remove_block(backend, block)
            basis = _append_to_basis(storage, basis.shape[-1], block)
            continue
        values, rotation = backend.eigh(projected)
        # Ritz pair j has the residual `residual_block @ residual_weights[:, j]`.
        residual_block = residuals.vectors
        residual_weights = residuals.coupling @ rotation
        residual_gram = compute_cross_product(backend, residual_block, residual_block)
        squares = xp.sum(residual_weights * (residual_gram @ residual_weights), axis=-2)

        # Compare each error with `tol`, on the host. A residual at rounding level has converged.
        host_values, norms = backend.to_host(xp.stack([values, squares]))
        norms = np.sqrt(np.abs(norms))
        largest = np.abs(host_values).max(axis=-1, keepdims=True)
        floor = 10 * backend.get_eps(operator.dtype) * largest + (operator.noise + _TINY)
        error_ratios = _compute_error_ratios(host_values, norms, gap_index, tol, floor)
        max_error_ratios = error_ratios[..., :k].reshape(-1, k).max(axis=0)
        is_restart = basis.shape[-1] + width > max_blocks * width
        if probes is not None and (is_restart or max_error_ratios.max() < _NEAR_CONVERGENCE_RATIO):
            weights = _compute_probe_weights(host_values, error_ratios, k, tol, floor)
            probe_coordinates = rotation.mT @ compute_cross_product(backend, basis, probes)
            probe_coordinates = backend.asarray(weights[..., None]) * probe_coordinates
            probe_residuals = residual_block @ (residual_weights @ probe_coordinates)
            if not _verify_no_missing_eigenvalues(backend, probe_residuals):
                max_error_ratios[:] = np.inf
        converged = bool((max_error_ratios <= 1).all())
        if converged or passes == max_passes:
            break

        # The next block spans the residuals of the pairs that still need work.
        pairs = _select_pairs_to_refine(max_error_ratios, gap_index, width, operator.extra_columns)
        count = min(pairs.stop - pairs.start, noise.shape[-1])
        if count < noise.shape[-1]:
            residuals = residuals.rotate_factors(backend, residual_weights[..., pairs])
        perturbation = xp.roll(noise[..., :count], passes + 1, axis=-2)
        block, scales = residuals.vectors[..., :count], residuals.scales[..., :count]
        block = orthonormalize_block(backend, block, scales, basis, perturbation)
        pending = residuals.remove_block(backend, block)
        if basis.shape[-1] + count > max_blocks * width:
            # Thick restart: keep the leading Ritz vectors, on which QᵀAQ is diagonal.
            retained_count = max_blocks // 2 * width
            basis = _append_to_basis(storage, 0, basis @ rotation[..., :retained_count])
            pending = pending._replace(coupling=pending.coupling @ rotation[..., :retained_count])
            projected = backend.eye(retained_count) * values[..., None, :retained_count]
            if probes is not None:
                probes = probe_residuals
        basis = _append_to_basis(storage, basis.shape[-1], block)

    k += extra_pairs
    vectors = basis @ rotation[..., :k]
    images = vectors * values[..., None, :k] + residual_block @ residual_weights[..., :k]
    residual = backend.asarray(norms[..., :k])
    solution = EigenSolution(
        values[..., :k], vectors, "lanczos", passes, residual, images, values[..., -1], mean
    )
    return solution, converged


def may_miss_multiplicity(values: NDArray[np.float64], k: int, step: int, tol: float) -> bool:
    """Whether a cluster among the first k Ritz `values` may have more members than were found.

    A block of `step` columns sees only `step` directions of a cluster that is narrow compared with
    its distance from the remaining eigenvalues, which `values[-1]` represents. A cluster that
    includes the pair at which the gap is taken needs no check: its small gap prevents convergence.
    """
    # A random block can be nearly singular on a cluster of its own size.
    cluster_size = 3 * step // 4
    end = k + _NARROW_GAP_OFFSET
    first, last = values[: max(0, end - cluster_size + 1)], values[cluster_size - 1 : end]
    return bool((first - last <= (last - values[-1]) / 4 + 2 * tol * np.abs(last)).any())


class _ResidualFactors(NamedTuple):
    """The part of A @ basis that lies outside the basis, as `vectors @ coupling`.

    `scales` (..., 1, columns) are the lengths of the columns of `vectors` before the basis was
    projected out of them, which set the size of their rounding errors.
    """

    vectors: Array
    coupling: Array
    scales: Array

    def append_block(self, backend: Backend, vectors: Array, scales: Array) -> "_ResidualFactors":
        """Append the part of the newest block's product that lies outside the basis."""
        xp = backend.xp
        *batch, factor_count, basis_size = self.coupling.shape
        block_size = vectors.shape[-1]
        selection = backend.eye(basis_size + block_size)[basis_size:, :]
        selection = xp.broadcast_to(selection, (*batch, *selection.shape))
        if not factor_count:
            return _ResidualFactors(vectors, selection, scales)
        padding = backend.full((*batch, factor_count, block_size), 0.0)
        coupling = xp.concat([xp.concat([self.coupling, padding], axis=-1), selection], axis=-2)
        vectors = xp.concat([self.vectors, vectors], axis=-1)
        return _ResidualFactors(vectors, coupling, xp.concat([self.scales, scales], axis=-1))

    def rotate_factors(self, backend: Backend, combinations: Array) -> "_ResidualFactors":
        """Rotate the factors so that the first columns span `vectors @ combinations`."""
        rotation = backend.xp.linalg.qr(combinations, mode="complete")[0]
        scales = backend.xp.sqrt(self.scales**2 @ rotation**2)
        return _ResidualFactors(self.vectors @ rotation, rotation.mT @ self.coupling, scales)

    def remove_block(self, backend: Backend, block: Array) -> "_ResidualFactors":
        """The remaining factors once `block`, which spans the first columns, is in the basis."""
        rest = slice(block.shape[-1], self.vectors.shape[-1])
        vectors = self.vectors[..., rest]
        if vectors.shape[-1]:
            vectors = project_out(backend, block, vectors)[1]
        return _ResidualFactors(vectors, self.coupling[..., rest, :], self.scales[..., rest])


def _select_pairs_to_refine(
    error_ratios: NDArray[np.float64], gap_index: int, width: int, extra_columns: int
) -> slice:
    """The Ritz pairs whose residuals the next pass multiplies, given their errors over `tol`.

    Converged pairs are skipped. Near the end, so are the pairs after `gap_index`. That pair keeps
    being refined, because the eigengap is estimated from it and would otherwise be overstated.
    The operator adds `extra_columns` to each product, which count toward the rounded width.
    """
    first = int(np.argmin(error_ratios <= 1))
    stop = gap_index + 1 if error_ratios.max() < _NEAR_CONVERGENCE_RATIO else width
    product_width = _WIDTH_MULTIPLE * math.ceil((stop - first + extra_columns) / _WIDTH_MULTIPLE)
    count = product_width - extra_columns
    if count >= width:
        return slice(0, width)
    first = min(first, width - count)
    return slice(first, first + count)


def _append_to_basis(storage: Array, basis_size: int, block: Array) -> Array:
    """Write `block` after `basis_size` rows of `storage`, and return all of them as columns."""
    storage[..., basis_size : basis_size + block.shape[-1], :] = block.mT
    return storage[..., : basis_size + block.shape[-1], :].mT


def _extend_projected_matrix(backend: Backend, projected: Array, overlap: Array) -> Array:
    """Grow QᵀAQ by the newest block's columns and their mirror image.

    The new diagonal block is symmetric only to rounding, and `eigh` reads one triangle of it.
    """
    top = backend.xp.concat([projected, overlap[..., : projected.shape[-1], :]], axis=-1)
    return backend.xp.concat([top, overlap.mT], axis=-2)


def _compute_error_ratios(
    values: Floats, norms: Floats, gap_index: int, tol: float, floor: Floats
) -> Floats:
    """Each Ritz value's error over the error that `tol` allows, or 0 for a norm under `floor`.

    The error is about ‖r‖²/gap and at most about ‖r‖. The gap is the distance to the eigenvalues
    that the basis has not captured. The largest of them is estimated by the Ritz value at
    `gap_index` plus its residual norm. Inferring the gap from the rate of convergence would save a
    pass, but stops too early on a cluster wider than the block.
    """
    with np.errstate(all="ignore"):
        gap = np.minimum(values - (values + norms)[..., gap_index, None], np.abs(values))
        errors = _ERROR_SAFETY_FACTOR * np.where(gap > norms, norms**2 / gap, norms)
        return np.asarray(np.where(norms <= floor, 0.0, errors / (tol * np.abs(values))))


def _compute_probe_weights(
    values: Floats, error_ratios: Floats, k: int, tol: float, floor: Floats
) -> Floats:
    """1/(σ − θ) for each unconverged Ritz value θ after the k-th, with σ just above the k-th."""
    shift = values[..., k - 1, None] + tol * np.abs(values[..., k - 1, None]) + floor
    with np.errstate(all="ignore"):
        weights = np.where(error_ratios <= 1, 0.0, 1 / (shift - values))
    weights[..., :k] = 0.0
    return np.asarray(weights)


def _verify_no_missing_eigenvalues(backend: Backend, probe_residuals: Array) -> bool:
    """Whether no eigenvalue larger than the k-th can be missing from the basis.

    Small residuals cannot show that: a warm start may consist of exact eigenvectors that are
    not the leading ones. So take Gaussian probes G and solve (σ − A)X = G in the basis, with σ
    just above the k-th Ritz value. A missing eigenvector u with eigenvalue ≥ σ leaves at least
    uᵀG in the residual of that system, and ‖uᵀG‖² is χ²-distributed. A residual smaller than any
    likely value of it rules u out.
    """
    gram = backend.to_host(compute_cross_product(backend, probe_residuals, probe_residuals))
    # ‖M²‖_F^½ is a close upper bound on M's largest eigenvalue, and needs no decomposition.
    with np.errstate(all="ignore"):
        return bool(((gram @ gram) ** 2).sum(axis=(-2, -1)).max() ** 0.25 < _CHI_SQUARE_QUANTILE)
