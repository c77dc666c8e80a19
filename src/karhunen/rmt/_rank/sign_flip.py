"""The rank rule for noise whose variance differs among rows and among columns.

The data are rescaled until the noise has one variance. Random signs on the entries then destroy
any signal and keep the noise's sizes (Hong, Sheng and Dobriban, 2020), which gives the null law.
"""

import math
from typing import NamedTuple

import numpy as np

from karhunen._backend import Floats
from karhunen._data.rows import Rows
from karhunen._data.source import RowSource
from karhunen._execution.executor import generate_slices, map_reduce
from karhunen._execution.planner import Budget, allocate_threads
from karhunen.linalg._eigh import EigenSolver
from karhunen.linalg._moments import check_sums, compute_gram, estimate_summary_bytes
from karhunen.linalg._operators import NormalOperator, estimate_break_even_passes
from karhunen.linalg._precision import zero_constant_norms
from karhunen.linalg._scaling import compute_safe_column_statistics
from karhunen.rmt._laws.tracy_widom import TracyWidom
from karhunen.rmt._rank.dependencies import find_redundancy, transpose_residuals
from karhunen.rmt._rank.resampling import compute_critical_order
from karhunen.rmt._rank.rescaling import RescaledFit, Rescaler
from karhunen.rmt._rank.spectral_rules import RankEstimate, count_leading_true

_MIN_GAP_RATIO = 1.5  # The ratio of two successive eigenvalues.
# In Tracy-Widom scales from the edge of Gaussian noise. Its largest eigenvalue passes the first
# bound in about 1 draw of 500, and its fourth lies about 6 scales under the edge.
_OUTLIER_SCALES = 3
_BULK_SCALES = 12
_INITIAL_EIGENVALUE_COUNT = 16  # The eigenvalues to compute before anything is known of the rank.
_MIN_EXTRA_EIGENVALUES = 4  # The fewest eigenvalues to compute after those that pass.
_MAX_ROUNDS = 4  # Of looking for a later gap, and of removing signal that follows a gap.
_TOL = 2e-3  # Of the eigenvalues. Those of the null law vary by more than this.
# A flipped copy needs only its largest eigenvalue, for which the narrowest block is fastest.
_LANCZOS_WIDTH = 2
# The top of a spectrum of noise has no gap, so Lanczos takes about this many passes to reach _TOL.
_LANCZOS_PASSES = 60


class SignFlipResult(NamedTuple):
    """The leading eigenvalues of the rescaled scatter matrix, and the rank with its evidence."""

    values: Floats
    estimate: RankEstimate
    shape: tuple[int, int]
    """The numbers of rows that take part, and of columns that vary."""


class _FlipTest(NamedTuple):
    """The eigenvalues of a fit, and those of its residual under each flip, (flips, count)."""

    fit: RescaledFit
    null: Floats
    order: int
    """An eigenvalue passes if it beats all but `order` − 1 of the flips."""

    @property
    def thresholds(self) -> Floats:
        return np.asarray(np.sort(self.null, axis=0)[-self.order])

    @property
    def extra_signal_count(self) -> int:
        """How many eigenvalues after the first k are above the largest that noise would give."""
        return count_leading_true(self.fit.values[self.fit.k :] > self.thresholds[0])

    def count_significant(self, values: Floats) -> int:
        """How many leading `values` each beat the null's eigenvalue of the same position."""
        indices = np.minimum(np.arange(len(values)), self.null.shape[1] - 1)
        return count_leading_true(values > self.thresholds[indices])


def run_sign_flip_test(
    rows: RowSource,
    level: float,
    flip_count: int,
    min_count: int,
    rng: np.random.Generator,
    budget: Budget,
) -> SignFlipResult:
    """The rank, with at least `min_count` eigenvalues if the data have so many.

    Real data have no clean noise floor, and testing one component after another would run on to
    half the columns. So the rank is the count that passes with nothing removed. Strong components
    inflate that reference, so the rank is raised to a later clear gap if noise follows the gap.
    The distance from the edge of the bulk to an eigenvalue well above it is such a gap too.
    """
    backend = rows.backend
    order = compute_critical_order(level, flip_count)
    mean, raw_norms = compute_safe_column_statistics(rows)
    check_sums(rows, raw_norms)
    norms = zero_constant_norms(backend, raw_norms, mean, len(rows), backend.get_eps(rows.dtype))
    redundancy = find_redundancy(rows, mean, norms)
    row_indices, varying_count = redundancy.rows, len(redundancy.columns)
    size = min(len(row_indices) - 1, varying_count)
    if size < 2:
        n = len(rows)
        values = np.full(min(varying_count, 1), float(n))
        return SignFlipResult(values, RankEstimate(0), (n, varying_count))
    rescaler = Rescaler(rows, redundancy, norms, EigenSolver(_TOL, rng), budget.total)
    seeds = rng.integers(2**63, size=flip_count).tolist()
    shape = (len(row_indices) - 1, varying_count)
    rank, test = _RankSearch(rows, rescaler, shape, seeds, order, budget).find_rank()

    transposed = transpose_residuals(rows, mean, norms, redundancy, budget.total) if rank else None
    if transposed is not None:
        # Least squares along the rows has correlated any columns of unequal noise. Only the test of
        # the transpose undoes that, but it misreads shares, so a component must pass both tests.
        other = run_sign_flip_test(transposed, level, flip_count, min(size, min_count), rng, budget)
        if other.estimate.rank < rank:
            return other._replace(shape=(len(row_indices), varying_count))

    values = rescaler.compute_eigenvalues(test.fit, min(size, min_count))
    null = test.null if test.fit.k == 0 else test.null[:, :1]
    null = null[:, np.minimum(np.arange(len(values)), null.shape[1] - 1)]
    p_values = (1 + (null >= values).sum(axis=0)) / (flip_count + 1)
    estimate = RankEstimate(rank, np.sort(null, axis=0)[-order], p_values)
    return SignFlipResult(values, estimate, (len(row_indices), varying_count))


class _RankSearch:
    """The tests that settle the rank of data with this `shape`. All use the same signs."""

    def __init__(
        self,
        rows: RowSource,
        rescaler: Rescaler,
        shape: tuple[int, int],
        seeds: list[int],
        order: int,
        budget: Budget,
    ) -> None:
        self._backend = rows.backend
        self._rescaler = rescaler
        self._shape = shape
        self._size = size = min(shape)
        self._max_rank = size // 2
        self._order = order
        self._seeds = seeds
        self._budget = budget
        self._rounding = (100 * rows.backend.get_eps(rows.dtype)) ** 2
        is_small = math.prod(rows.shape) <= 5 * rows.backend.profile.small_entries
        min_count = self._max_rank + 1 if is_small else 0
        self._eigenvalue_count = min(size, max(_INITIAL_EIGENVALUE_COUNT, min_count))
        """How many eigenvalues each fit computes."""

    def find_rank(self) -> tuple[int, _FlipTest]:
        """The rank, and the test that decided it."""
        rank, first = self._count_without_deflation()
        if rank == 0:
            return 0, first
        if (exact := self._find_noiseless_rank(first.fit.values)) is not None:
            return exact, first
        return self._advance_to_gap(rank) or self._verify_rank(rank, first)

    def _count_without_deflation(self) -> tuple[int, _FlipTest]:
        """Test the data as they are, computing eigenvalues until a few of them fail."""
        test = self._run_flip_test(self._fit_rank(0))
        spectrum = self._rescaler.full_spectrum
        expected = 0 if spectrum is None else test.count_significant(spectrum)
        rank = test.count_significant(test.fit.values)
        while self._eigenvalue_count < min(rank + _MIN_EXTRA_EIGENVALUES, self._size):
            next_count = max(2 * self._eigenvalue_count, expected + _INITIAL_EIGENVALUE_COUNT)
            self._eigenvalue_count = min(self._size, next_count)
            test = test._replace(fit=self._fit_rank(0))
            rank = test.count_significant(test.fit.values)
        return rank, test

    def _find_noiseless_rank(self, values: Floats) -> int | None:
        """The count of values above rounding, if it is so low that the data can have no noise."""
        count = int(np.count_nonzero(values > self._rounding * values[0]))
        return count if count <= min(self._max_rank, self._eigenvalue_count - 1) else None

    def _verify_rank(self, rank: int, first: _FlipTest) -> tuple[int, _FlipTest]:
        """Lower the rank until its last component is signal with the earlier ones removed.

        After a real component, `first` compares the largest eigenvalue of the noise with the
        null's second. So one that has not also beaten the null's first needs a test of its own.
        """
        deciding = first
        while rank > first.extra_signal_count:
            test = self._run_flip_test(self._fit_rank(rank - 1))
            if test.extra_signal_count:
                break
            rank, deciding = rank - 1, test
        return rank, deciding

    def _advance_to_gap(self, rank: int) -> tuple[int, _FlipTest] | None:
        """The last clear gap after `rank`, if what precedes it is signal and noise follows."""
        fit = self._fit_at_last_gap(rank)
        if fit is None or fit.k == rank:
            return None
        test = self._run_flip_test(fit)
        is_signal = fit.values[fit.k - 1] > test.thresholds[0]
        return (fit.k, test) if is_signal and self._has_noise_floor(test) else None

    def _fit_at_last_gap(self, k: int) -> RescaledFit | None:
        """A fit of rank k or more that no clear gap follows. Each rescaling can uncover a gap."""
        for _ in range(_MAX_ROUNDS):
            if k > self._max_rank or k >= self._eigenvalue_count:
                break
            fit = self._fit_rank(k)
            values = fit.values[: self._max_rank + 1]
            gaps = np.flatnonzero(values[:-1] > _MIN_GAP_RATIO * values[1:]) + 1
            if (last := max([*gaps.tolist(), self._count_above_noise(fit)])) <= k:
                return fit
            k = last
        return None

    def _count_above_noise(self, fit: RescaledFit) -> int:
        """The count of values well above the edge of unit noise, or 0 if no bulk follows them."""
        n, d = (size - fit.k for size in self._shape)
        edge, scale = np.multiply(TracyWidom().scaling(n, d), n)
        count = count_leading_true(fit.values > edge * fit.null_inflation + _OUTLIER_SCALES * scale)
        fourth = fit.values[count + 3 : count + 4]
        return count if count <= self._max_rank and any(fourth > edge - _BULK_SCALES * scale) else 0

    def _has_noise_floor(self, test: _FlipTest) -> bool:
        """Whether removing the signal that follows a test's fit soon leaves only noise."""
        for _ in range(_MAX_ROUNDS):
            if not test.extra_signal_count:
                return True
            k = test.fit.k + test.extra_signal_count
            if k >= min(self._max_rank, self._eigenvalue_count):
                break
            test = self._run_flip_test(self._fit_rank(k))
        return False

    def _fit_rank(self, k: int) -> RescaledFit:
        return self._rescaler.fit(k, self._eigenvalue_count)

    def _run_flip_test(self, fit: RescaledFit) -> _FlipTest:
        backend, flipped, budget = self._backend, fit.make_sign_flipper(), self._budget

        def compute_spectrum(span: slice) -> list[tuple[int, Floats]]:
            seed = self._seeds[span.start]
            return [(span.start, _compute_null_spectrum(flipped(seed), seed, budget.total))]

        flip_count = len(self._seeds)
        max_workers = min(flip_count, _compute_max_concurrent_flips(flipped(0), budget))
        worker_count = allocate_threads(backend.profile, max_workers)[0]
        spectra = map_reduce(
            backend, generate_slices(flip_count, 1), compute_spectrum, list.__add__, worker_count
        )
        null = np.stack([values for _, values in sorted(spectra)])
        return _FlipTest(fit, null * fit.null_inflation, self._order)


def _should_solve_directly(rows: Rows, max_bytes: int) -> bool:
    """Whether the whole spectrum costs less than iterating to the edge of noise."""
    backend, d = rows.backend, rows.width
    cost = NormalOperator(rows).cost
    passes = estimate_break_even_passes(
        backend.profile, cost, backend.get_itemsize(rows.product_dtype), d, _LANCZOS_WIDTH
    )
    return passes < _LANCZOS_PASSES and estimate_summary_bytes(d, d) <= max_bytes


def _compute_max_concurrent_flips(rows: Rows, budget: Budget) -> float:
    if _should_solve_directly(rows, budget.total):
        return 2 * budget.factor / estimate_summary_bytes(rows.width, rows.width)
    return 2 * budget.factor / rows.product_entries


def _compute_null_spectrum(rows: Rows, seed: int, max_bytes: int) -> Floats:
    """All the eigenvalues of XᵀX, descending, or for a large matrix only the first.

    Near the edge of a large matrix's noise they are too close for the difference to matter.
    """
    backend = rows.backend
    if _should_solve_directly(rows, max_bytes):
        return backend.to_host(backend.eigvalsh(compute_gram(rows)))[::-1]
    solver = EigenSolver(_TOL, np.random.default_rng(seed), "lanczos", width=_LANCZOS_WIDTH)
    return backend.to_host(solver.find_eigenpairs(NormalOperator(rows), 1).values)
