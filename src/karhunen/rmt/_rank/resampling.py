"""Rank rules that resample the data: parallel analysis and cross-validation."""

import math

import numpy as np

from karhunen._backend import HOST, Array, Floats
from karhunen._data.source import RowSource
from karhunen._execution.budget import require_memory, require_workspace
from karhunen._execution.executor import generate_slices, map_reduce
from karhunen._execution.planner import Budget, plan_items
from karhunen.linalg._axes import PrincipalAxes, Scaling
from karhunen.linalg._eigh import EigenSolver
from karhunen.linalg._likelihood import compute_log_density
from karhunen.linalg._pca_solvers import compute_principal_axes
from karhunen.linalg._results import resolve_tolerance
from karhunen.rmt._rank.spectral_rules import RankEstimate, count_leading_true, normalize_rows

_FOLD_COUNT = 5
_MAX_BATCH_BYTES = 2**26  # Bounds on the shuffled copies that are decomposed as one stack.
_MAX_BATCH_COPIES = 4096


def compute_critical_order(level: float, resample_count: int) -> int:
    """Return m such that exceeding the m-th largest resample is significant at `level`."""
    # Rounding must not lower an exact integer.
    order = math.floor(level * (resample_count + 1) + 1e-9)
    if order < 1:
        raise ValueError(
            f"n_permutations={resample_count} cannot give a p-value as small as level={level:g}. "
            f"Raise it to at least {math.ceil(1 / level) - 1}."
        )
    return order


def run_parallel_analysis(
    rows: RowSource,
    axes: PrincipalAxes,
    values: Floats,
    shape: tuple[int, int],
    level: float,
    resample_count: int,
    rng: np.random.Generator,
    budget: Budget,
) -> RankEstimate:
    """Test each eigenvalue against those of copies with shuffled columns (Horn's method).

    `values` are the eigenvalues of the scatter matrix over its trace, and `shape` is that of the
    noise, less any dependencies.
    """
    backend = rows.backend
    n, d = rows.shape
    order = compute_critical_order(level, resample_count)
    data_bytes = n * rows.row_bytes
    copy_bytes = 2 * data_bytes + 32 * min(n, d) ** 2
    if backend != HOST:
        copy_bytes += 16 * n * d  # Other backends shuffle through arrays of indices.
    remedy = "Use method='sign-flip', which needs no copy"
    require_memory(backend, data_bytes + copy_bytes, "Shuffling the data", remedy)
    batch_bytes = min(backend.profile.tile_bytes, _MAX_BATCH_BYTES)
    best_batch = max(1, min(batch_bytes // data_bytes, resample_count // 2, _MAX_BATCH_COPIES))
    available = budget.total - data_bytes
    batch, worker_count, _ = plan_items(
        backend.profile, available, resample_count, copy_bytes, best_batch
    )

    columns = normalize_rows(rows, axes, transposed=True).collect()
    seeds = rng.integers(2**63, size=resample_count)
    null = np.empty((resample_count, len(values)))

    def decompose_batch(span: slice) -> None:
        generators = [np.random.default_rng(seed) for seed in seeds[span]]
        copies = backend.shuffle_within_rows(columns, generators)
        grams = copies @ copies.mT if d <= n else copies.mT @ copies
        ascending = backend.to_host(backend.eigvalsh(backend.to_float64(grams)))
        null[span] = ascending[:, ::-1][:, : len(values)]

    map_reduce(
        backend, generate_slices(resample_count, batch), decompose_batch, worker_count=worker_count
    )
    # Shuffling destroys dependencies, which confine the same trace to fewer dimensions.
    edge, shuffled_edge = (
        (a**-0.5 + b**-0.5) ** 2 for a, b in (shape, (n - 1, axes.nonconstant_count or 1))
    )
    null *= edge / shuffled_edge
    # A resample that ties with the data, up to rounding, counts as exceeding it.
    p_values = (1 + (null >= values * (1 - 1e-5)).sum(axis=0)) / (resample_count + 1)
    rank = count_leading_true(p_values <= level + 1e-12)
    return RankEstimate(rank, np.sort(null, axis=0)[-order], p_values)


def cross_validate_rank(
    rows: RowSource, axes: PrincipalAxes, shape: tuple[int, int], rng: np.random.Generator
) -> RankEstimate:
    """The mean log-likelihood of probabilistic PCA on five shuffled folds, for each rank."""
    backend = rows.backend
    n = len(rows)
    if n < 2 * _FOLD_COUNT:
        raise ValueError(f"method='cv' needs at least {2 * _FOLD_COUNT} rows, and X has {n}.")
    folds = (rng.permutation(n) % _FOLD_COUNT).astype(np.uint8)
    solver = EigenSolver(resolve_tolerance(None, backend, rows.dtype), rng)
    # Wide training sets are read by columns, which needs a copy. Tall ones are read in place.
    is_wide = n * (_FOLD_COUNT - 1) < rows.width * _FOLD_COUNT
    select_rows = rows.take if is_wide else rows.select_rows
    if is_wide:
        require_workspace(
            backend, n * rows.row_bytes, "Copying the folds", "Use method='sign-flip'"
        )
    paths = []
    for fold in range(_FOLD_COUNT):
        train, test = (select_rows(np.flatnonzero(mask)) for mask in (folds != fold, folds == fold))
        fit = compute_principal_axes(train, None, "auto", Scaling(axes.scale is not None), solver)
        paths.append(_compute_likelihood_path(fit, test, shape[1])[: min(shape)] * len(test) / n)
    scores = np.sum([path[: min(map(len, paths))] for path in paths], axis=0)
    return RankEstimate(int(np.argmax(scores)), scores=scores)


def _compute_likelihood_path(fit: PrincipalAxes, test: RowSource, d: int) -> Floats:
    """The test rows' mean log-likelihood for each rank at which the fit leaves some noise.

    The model has d dimensions, which leaves out constant and dependent columns.
    """
    backend, xp = test.backend, test.backend.xp
    unit = fit.norm or 1
    directions = backend.to_float64(fit.directions)

    def sum_squares(block: Array, _: slice) -> tuple[Array, Array]:
        scores = block @ directions.mT
        return xp.sum(scores**2, axis=0), xp.sum((block - scores @ directions) ** 2)

    centered = normalize_rows(test, fit, dtype=xp.float64)
    squares, residual = (
        backend.to_host(x) / len(test) for x in centered.reduce_blocks(sum_squares)
    )
    values = backend.to_host(fit.singular_values / unit) ** 2 / (fit.count - 1)
    # If the rows lie exactly in a subspace, its rank wins, with the noise at rounding level.
    floor = (10 * backend.get_eps(test.dtype)) ** 2 / fit.count
    ranks = range(min(int(np.count_nonzero(values)) + 1, d, fit.count - 1))
    noise = [max(values[k:].sum() / (d - k), floor) for k in ranks]
    path = [
        compute_log_density(np, values[:k], noise[k], d, squares[:k], residual + squares[k:].sum())
        for k in ranks
    ]
    # Convert the densities from the scaled features back to the data's own units.
    log_jacobian = d * math.log(unit)
    if fit.scale is not None:
        log_jacobian += float(xp.sum(xp.log(fit.scale)))
    return np.asarray(np.subtract(path, log_jacobian))
