"""Finding landmarks with which each eigenvalue is within `max_error` of exact kernel PCA's.

Fits on a subsample of the rows predict how many are needed. A fit on all the rows then confirms
it. If it does not, landmarks are added to those there are, and the next fit starts from this one.
"""

import math
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from karhunen._data.source import Indices, RowSource, draw_uniform_indices
from karhunen._kernels.base import Kernel
from karhunen._kernels.user_defined import Precomputed
from karhunen.kernel_pca._components import sum_kernel_diagonal
from karhunen.kernel_pca._error_estimate import (
    Coverage,
    ErrorEstimate,
    check_coverage,
    compute_coverage_sample_size,
    compute_error_sample_size,
    estimate_error,
    find_isolated_rows,
    select_priority_rows,
)
from karhunen.kernel_pca._landmarks import Landmarks, LandmarkSampler, compute_max_landmarks
from karhunen.kernel_pca._nystrom_solver import (
    LandmarkBasis,
    NystromFit,
    WarmStart,
    compute_nystrom_components,
)
from karhunen.linalg._eigh import EigenSolver
from karhunen.linalg._planning import can_hold_scores

_EXTRA_COMPONENTS = 4  # One of them may overtake the k-th, once its error is counted.
_COUNT_MULTIPLE = 32  # Also the least count.
_SUBSAMPLE_ROWS = (4096, 16_384)  # The minimum and maximum.
_FIT_OPERATION_COUNT = 600  # About the array operations of one fit.
_TARGET_FRACTION = 0.62  # Of `max_error`. Too many landmarks cost far less than a second fit.
_RIDGE_BIAS = 0.05  # Of `max_error`.
_GROWTH = (1.25, 4.0)  # The minimum and maximum in one round.
_SMALL_COUNT = 256
_MAX_ROUNDS = 16
_MAX_PRECAUTIONARY_ROUNDS = 2  # Those that cover groups although no error has been shown.
_MAX_ISOLATED_ROUNDS = 2  # Those that add isolated rows instead of more centres.
_MAX_EXCHANGES = 2
_SHORT_TEST_ROWS = 1024  # The coverage test's sample, unless it decides that `max_error` is met.


class FitWithError(NamedTuple):
    """A fit, its error, and the rows that would cover the groups that it misses."""

    fit: NystromFit
    error: ErrorEstimate
    coverage: Coverage


class Decision(Enum):
    """How the search ends."""

    ACCEPT = auto()
    SOLVE_EXACTLY = auto()


class _Growth(NamedTuple):
    """The next fit's landmark count, and the indices of rows that must be among them."""

    landmark_count: int
    pivots: Indices


class _Round(NamedTuple):
    landmark_count: int
    error: float


def should_solve_exactly(n: int, count: float) -> bool:
    """Whether `count` landmarks are too many to save time or to hide n rows."""
    return n < 2 * count


def choose_first_count(rows: RowSource, k: int) -> int:
    """The landmarks of the first fit. A GPU takes more, because few would be no faster there."""
    free_count = min(rows.backend.profile.min_landmark_count, len(rows) // 16)
    return _round_up(max(2 * k, free_count))


def fit_and_estimate_error(
    rows: RowSource,
    kernel: Kernel,
    landmarks: Landmarks,
    k: int,
    solver: EigenSolver,
    *,
    keep_scores: bool,
    warm_start: WarmStart | None = None,
    max_error: float | None = None,
    ridge_bias: float = 0.0,
    population: int | None = None,
) -> FitWithError:
    """Fit on these landmarks, estimate the error, and test for missed components.

    That test is complete only for a fit that otherwise meets `max_error`. There is none if `rows`
    are a subsample of `population` rows, in which a single outlier can look like a group.
    """
    seed = solver.rng.random()
    # The solver's starts get a stream of their own, so that its passes do not change later draws.
    solver = replace(
        solver, rng=np.random.default_rng(solver.rng.integers(2**63)), extra_pairs=_EXTRA_COMPONENTS
    )
    basis = LandmarkBasis.from_landmarks(kernel, landmarks)
    fit = compute_nystrom_components(rows, basis, k, solver, warm_start, ridge_bias)
    # The scores are read several times, and computing them again can take a pass.
    if can_hold_scores(fit.projections, is_result=keep_scores) or not rows.is_cheap_to_sample:
        fit = fit.materialize_projections()

    diagonal_sum, diagonal_abs_sum = sum_kernel_diagonal(rows, fit.basis.kernel)
    error_count = compute_error_sample_size(rows, fit, is_subsample=bool(population))
    test_count = 0 if population else compute_coverage_sample_size(fit, k, diagonal_sum)
    short_count = min(test_count, _SHORT_TEST_ROWS)
    counts = error_count, test_count if max_error else short_count
    error_ranking, coverage_ranking = select_priority_rows(
        rows, fit, k, diagonal_abs_sum, counts, seed
    )
    sample = error_ranking.take_sample(error_count)
    error = estimate_error(rows, fit, k, solver.tol, sample, diagonal_sum, population)
    if test_count == 0:
        return FitWithError(fit, error, Coverage())
    is_decisive = max_error is not None and error.bounds.max() <= max_error
    sample = coverage_ranking.take_sample(test_count if is_decisive else short_count)
    result = check_coverage(rows, fit, k, sample, max_error or 0.01)
    return FitWithError(fit, error.include_missed_variance(fit, result.missed_variance), result)


def fit_fixed_count(
    rows: RowSource,
    kernel: Kernel,
    sampler: LandmarkSampler,
    count: int,
    k: int,
    solver: EigenSolver,
    *,
    keep_scores: bool,
    covers_groups: bool,
) -> FitWithError:
    """A fit on `count` landmarks. With `covers_groups`, rows of missed groups replace a few."""
    landmarks = sampler.draw_landmarks(count)
    assessed = fit_and_estimate_error(rows, kernel, landmarks, k, solver, keep_scores=keep_scores)
    added = np.empty(0, np.intp)
    for _ in range(_MAX_EXCHANGES if covers_groups else 0):
        pivots = assessed.coverage.pivots[: len(landmarks) // 8]
        if len(pivots) == 0 or not _has_missed_component(assessed, k):
            break
        added = np.union1d(added, pivots)
        warm_start = WarmStart.from_fit(assessed.fit, k)
        del assessed  # The next fit needs its memory.
        mixed = sampler.replace_landmarks(landmarks, added)
        assessed = fit_and_estimate_error(
            rows, kernel, mixed, k, solver, keep_scores=keep_scores, warm_start=warm_start
        )
    return assessed


def fit_to_error(
    rows: RowSource,
    kernel: Kernel,
    sampler: LandmarkSampler,
    k: int,
    max_error: float,
    solver: EigenSolver,
    *,
    keep_scores: bool,
    allows_exact: bool,
) -> FitWithError | Decision:
    """The first fit that meets `max_error`, or else the best that the budget holds.

    With `allows_exact`, it is `Decision.SOLVE_EXACTLY` if that would take more landmarks than half
    the rows.
    """
    max_count = min(len(rows), compute_max_landmarks(rows.backend))
    count = max(k, min(choose_first_count(rows, k), max_count))
    if allows_exact and should_solve_exactly(len(rows), count):
        return Decision.SOLVE_EXACTLY
    if _is_subsample_worthwhile(rows, kernel, count):
        # Subsample fits are cheap, so they start from fewer landmarks than a fit on all the rows.
        count = max(k, min(count, _round_up(max(2 * k, count / 4))))
        landmarks, warm_start = _search_subsample(
            rows, kernel, sampler, count, max_count, k, max_error, solver
        )
    else:
        landmarks, warm_start = sampler.draw_landmarks(count, _SMALL_COUNT), None

    policy = _GrowthPolicy(rows, k, max_error, max_count, allows_exact, solver.rng)
    while True:
        assessed = fit_and_estimate_error(
            rows,
            kernel,
            landmarks,
            k,
            solver,
            keep_scores=keep_scores,
            warm_start=warm_start,
            max_error=max_error,
            ridge_bias=_RIDGE_BIAS * max_error / 2**policy.fit_count,
        )
        step = policy.choose_next_step(assessed)
        if isinstance(step, Decision):
            return assessed if step is Decision.ACCEPT else step
        warm_start = WarmStart.from_fit(assessed.fit, k)
        del assessed  # The next fit needs its memory.
        landmarks = _extend_landmarks(sampler, landmarks, step.pivots, step.landmark_count)


@dataclass
class _GrowthPolicy:
    """Decides after each fit on all the rows whether to stop, or which landmarks to add."""

    rows: RowSource
    k: int
    max_error: float
    max_count: int
    allows_exact: bool
    rng: np.random.Generator
    rounds: list[_Round] = field(default_factory=list)
    fit_count: int = 0
    precautionary_round_count: int = 0
    isolated_round_count: int = 0

    def choose_next_step(self, assessed: FitWithError) -> _Growth | Decision:
        self.fit_count += 1
        current_count, pivots = len(assessed.fit.basis), assessed.coverage.pivots
        step: _Growth | Decision = _Growth(current_count + len(pivots), pivots)
        if assessed.error.bounds.max() <= self.max_error:
            step = self._cover_groups_or_stop(assessed)
        elif len(pivots) and _has_missed_component(assessed, self.k):
            self.rounds.clear()  # The error of a missed group says nothing about the count.
        else:
            step = self._grow_to_prediction(assessed)
        if isinstance(step, Decision):
            return step

        count = step.landmark_count
        if self._prefers_exact(count):
            # The most landmarks that are allowed get one attempt, if they are a step forward.
            count = len(self.rows) // 2
            if count < _GROWTH[0] * current_count:
                return Decision.SOLVE_EXACTLY
        if current_count >= self.max_count or self.fit_count == _MAX_ROUNDS:
            return Decision.ACCEPT
        return _Growth(min(count, self.max_count), step.pivots)

    def _cover_groups_or_stop(self, assessed: FitWithError) -> _Growth | Decision:
        """The step after a fit whose error bounds meet `max_error`."""
        n, pivots = len(self.rows), assessed.coverage.pivots
        count = len(assessed.fit.basis) + len(pivots)
        self.precautionary_round_count += 1
        has_space = count <= self.max_count and not should_solve_exactly(n, count)
        has_rounds = self.precautionary_round_count <= _MAX_PRECAUTIONARY_ROUNDS
        if len(pivots) and has_space and has_rounds:
            return _Growth(count, pivots)
        # Any error that is left comes from the ridge, which only the exact method avoids.
        is_exact_cheap = self.allows_exact and n <= 4 * self.max_count
        if is_exact_cheap and assessed.error.eigenvalue_errors.max() > self.max_error:
            return Decision.SOLVE_EXACTLY
        return Decision.ACCEPT

    def _grow_to_prediction(self, assessed: FitWithError) -> _Growth | Decision:
        """The step after a fit whose error is too large, and not that of a missed group."""
        count, pivots = len(assessed.fit.basis), assessed.coverage.pivots
        self.rounds.append(_Round(count, float(assessed.error.eigenvalue_errors.max())))
        predicted_count = _predict_count(self.rounds, self.max_error)
        # From the third round the prediction is good to a factor of 2, so it can end the search.
        if len(self.rounds) > 2 and self._prefers_exact(predicted_count / 2):
            return Decision.SOLVE_EXACTLY
        isolated = find_isolated_rows(self.rows, assessed.fit, self.k, self.rng.random())
        isolated = np.setdiff1d(isolated, pivots)
        if len(isolated) and self.isolated_round_count < _MAX_ISOLATED_ROUNDS:
            self.isolated_round_count += 1
            predicted_count = 0  # Their error says nothing about the count either.
            self.rounds.clear()
        pivots = np.r_[pivots, isolated]
        return _Growth(max(count + len(pivots), _limit_growth(count, predicted_count)), pivots)

    def _prefers_exact(self, count: float) -> bool:
        return self.allows_exact and should_solve_exactly(len(self.rows), count)


def _extend_landmarks(
    sampler: LandmarkSampler, landmarks: Landmarks, pivots: Indices, count: int
) -> Landmarks:
    """Up to `count` landmarks: these, then the rows at `pivots`, and then new draws."""
    pivots = np.sort(pivots[: count - len(landmarks)])
    if len(pivots):
        landmarks = sampler.merge_landmarks(landmarks, sampler.select_rows(pivots))
    if (missing_count := count - len(landmarks)) > 0:
        landmarks = sampler.merge_landmarks(landmarks, sampler.draw_landmarks(missing_count))
    return landmarks


def _is_subsample_worthwhile(rows: RowSource, kernel: Kernel, count: int) -> bool:
    """Whether a pass with `count` landmarks costs more than the fixed cost of another fit."""
    if isinstance(kernel, Precomputed):  # It has n columns, so a row subsample is not square.
        return False
    profile = rows.backend.profile
    pass_flops = len(rows) * count * (2 * rows.width + 2 * profile.kernel_entry_flops)
    is_large = len(rows) >= 4 * _SUBSAMPLE_ROWS[0]
    return is_large and pass_flops > _FIT_OPERATION_COUNT * profile.launch_flops


def _search_subsample(
    rows: RowSource,
    kernel: Kernel,
    sampler: LandmarkSampler,
    count: int,
    max_count: int,
    k: int,
    max_error: float,
    solver: EigenSolver,
) -> tuple[Landmarks, WarmStart | None]:
    """Landmarks that fits on a subsample predict to be enough, and the last such fit."""
    n = len(rows)
    size = int(np.clip(n // 16, *_SUBSAMPLE_ROWS))
    landmarks = sampler.draw_landmarks(count, _SMALL_COUNT)
    subsample = rows.select_rows(draw_uniform_indices(n, size, solver.rng), local=True)
    coarse_solver = replace(solver, tol=max(solver.tol, max_error / 10))
    warm_start = None
    rounds: list[_Round] = []
    while 4 * count < size:
        fit, estimate, _ = fit_and_estimate_error(
            subsample,
            kernel,
            landmarks,
            k,
            coarse_solver,
            keep_scores=True,
            warm_start=warm_start,
            ridge_bias=_RIDGE_BIAS * max_error,
            population=n,
        )
        warm_start = WarmStart.from_fit(fit, k)
        del fit
        error = float(np.minimum(estimate.eigenvalue_errors, estimate.bounds).max())
        if error <= _TARGET_FRACTION * max_error or count >= max_count:
            break
        # Stop if more centres do not lower the error. At small counts it varies too much to tell.
        if rounds and count >= _SMALL_COUNT and error > rounds[-1].error / 1.4:
            break
        rounds.append(_Round(count, error))
        # The error falls fastest for the first landmarks, so a power above 1 would not last.
        predicted_count = _predict_count(rounds, max_error, max_power=1.0)
        count = min(max_count, _limit_growth(count, predicted_count), _round_up(predicted_count))
        landmarks = sampler.draw_landmarks(count)
        if count >= predicted_count:
            break
    return landmarks, warm_start


def _has_missed_component(assessed: FitWithError, k: int) -> bool:
    return bool(assessed.coverage.missed_variance > assessed.fit.eigenvalues[k - 1])


def _predict_count(rounds: list[_Round], max_error: float, max_power: float = 2.0) -> float:
    """The count at which the error should reach its target, if it falls as a power of the count.

    The power is about 1 on images and on clustered data. Two rounds measure it.
    """
    (count, error), power = rounds[-1], 1.0
    if len(rounds) > 1 and rounds[-2].error > 0 and error > 0 and count > rounds[-2].landmark_count:
        power = math.log(rounds[-2].error / error) / math.log(count / rounds[-2].landmark_count)
        power = float(np.clip(power, 0.7, max_power))
    return float(count * (error / (_TARGET_FRACTION * max_error)) ** (1 / power))


def _limit_growth(count: int, predicted_count: float) -> int:
    """The next count. The smallest counts say little and cost little, so they may grow faster."""
    min_count, max_count = (factor * count for factor in _GROWTH)
    if predicted_count > 4 * _SMALL_COUNT:
        max_count = max(max_count, _SMALL_COUNT)
    return _round_up(float(np.clip(predicted_count, min_count, max_count)))


def _round_up(count: float) -> int:
    """To a multiple of 32, so that rounding in an estimate seldom changes the count."""
    return _COUNT_MULTIPLE * math.ceil(count / _COUNT_MULTIPLE)
