"""Reduction of the data to a small problem, and cross-validation, from summaries of the rows.

The summaries of each fold's training and test rows come from one reading of the data.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from itertools import chain, islice, pairwise
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.model_selection import check_cv

from karhunen._arguments import check_count
from karhunen._backend import Array, DType, asarray
from karhunen._data.checks import check_finite
from karhunen._data.moments import Weights
from karhunen._data.source import RowSource, compute_median_row
from karhunen._execution.budget import require_memory
from karhunen._warnings import emit_warning
from karhunen.linalg._moments import CentredQR
from karhunen.linalg._operators import estimate_eigh_flops
from karhunen.linalg._precision import (
    ExtremeValues,
    solve_with_float64_fallback,
    zero_constant_norms,
)
from karhunen.linalg._scaling import compute_column_norms, compute_scale_factor
from karhunen.linalg._summaries import RowSummarizer
from karhunen.regression._path import RegressionPath
from karhunen.regression._reduced import ColumnScaling, NormalEquations, ReducedProblem, SpanFinder

type RowSelection = slice | NDArray[np.intp]
"""Consecutive rows, or ascending indices."""

ORIGIN_SAMPLE_ROWS = 9  # Their median approximates the centre of Y, and is robust to outliers.
_MIN_COSTLY_SVD_FEATURES = 128  # Under this many, the SVD takes about a millisecond.

# Held-out rows this many times larger than all the training rows together decide the mean error.
_EXTREME_FOLD_RATIO = 10


class FoldSummaries(NamedTuple):
    """The summaries of a fold's training and test rows, and the number of training rows."""

    training: CentredQR
    test: CentredQR
    n_training: int


class Folds:
    """The splits of n rows that scikit-learn's `cv` argument describes.

    If the test sets partition the rows and each training set is the complement, every row is read
    once: a training set's summary is the merge of the other test sets' summaries.

    Rows of weight 0 are dropped after the split, so `test_sets` index the rows that are left.
    """

    def __init__(self, cv: Any, n: int, weights: Weights) -> None:
        self._n = n
        # Empty if the test sets' summaries are enough.
        self._training_sets: list[RowSelection] = []
        self.test_sets: list[RowSelection] = []
        self._build_splits(cv)
        if weights is not None and not weights.all():
            self._filter_rows(weights > 0)

    def compute_summaries(
        self, summarize: Callable[[RowSelection], CentredQR]
    ) -> tuple[CentredQR, Iterator[FoldSummaries]]:
        """Return the summary of all the rows, and an iterator over each fold's summaries."""
        if self._training_sets:
            folds = (
                FoldSummaries(summarize(training), summarize(test), _count_rows(training))
                for training, test in zip(self._training_sets, self.test_sets, strict=True)
            )
            return summarize(slice(0, self._n)), folds
        tests = [summarize(test) for test in self.test_sets]
        sizes = [self._n - _count_rows(test) for test in self.test_sets]
        complements = _iter_complement_summaries(tests, [])
        return _merge_summaries(tests), map(FoldSummaries, complements, tests, sizes)

    def _build_splits(self, cv: Any) -> None:
        n = self._n
        if isinstance(cv, Integral):  # The folds of `KFold`, as slices instead of index arrays.
            count = check_count("cv", cv, minimum=2, maximum=("n_samples", n))
            edges = [j * (n // count) + min(j, n % count) for j in range(count + 1)]
            self.test_sets = [slice(*ends) for ends in pairwise(edges)]
            return
        splits = check_cv(cv)
        test_counts = np.zeros(n, np.intp)
        trains_on_complement = True
        for training, test in self._iter_validated_splits(splits):
            self.test_sets.append(test)
            np.add.at(test_counts, test, 1)
            if not len(training) + len(test) == n == len(np.union1d(training, test)):
                trains_on_complement = False
        if not self.test_sets:
            raise ValueError("cv gave no split. A generator can be used only once: pass a list.")
        if not (trains_on_complement and (test_counts == 1).all()):
            pairs = list(self._iter_validated_splits(splits))
            self._training_sets = [training for training, _ in pairs]
            self.test_sets = [test for _, test in pairs]

    def _filter_rows(self, mask: NDArray[np.bool_]) -> None:
        """Keep the rows in `mask`, and drop the folds left with no training or no test rows."""
        position = np.concatenate([[0], np.cumsum(mask)])

        def remap_selection(part: RowSelection) -> RowSelection:
            if isinstance(part, slice):
                return slice(int(position[part.start]), int(position[part.stop]))
            return np.asarray(position[part[mask[part]]])

        self._n = int(position[-1])
        tests = [remap_selection(test) for test in self.test_sets]
        if self._training_sets:
            pairs = zip(map(remap_selection, self._training_sets), tests, strict=True)
            usable = [pair for pair in pairs if all(map(_count_rows, pair))]
            self._training_sets = [training for training, _ in usable]
            self.test_sets = [test for _, test in usable]
        else:
            self.test_sets = [test for test in tests if 0 < _count_rows(test) < self._n]
        if not self.test_sets:
            raise ValueError(
                "In every fold of cv, sample_weight is zero for all the training rows or all the "
                "test rows. Use more folds, or shuffle them with KFold(5, shuffle=True)."
            )

    def _iter_validated_splits(
        self, splits: Any
    ) -> Iterator[tuple[NDArray[np.intp], NDArray[np.intp]]]:
        """Yield each split's training and test indices, with errors reworded to name `cv`."""
        all_indices = np.arange(self._n)
        try:
            pairs = splits.split(all_indices[:, None])
            first = list(islice(pairs, 1))
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"cv could not split {self._n:,} rows ({error}). If it needs y or groups, pass "
                "list(cv.split(X, y, groups))."
            ) from None
        for pair in chain(first, pairs):
            try:
                training, test = (all_indices[asarray(part, "numpy")] for part in pair)
            except IndexError as error:
                raise ValueError(f"cv must give indices of the {self._n} rows: {error}.") from None
            if not (len(training) and len(test)):
                raise ValueError("cv gave a split with no training rows or no test rows.")
            yield np.sort(training), np.sort(test)


def _count_rows(selection: RowSelection) -> int:
    return int(selection.stop - selection.start) if isinstance(selection, slice) else len(selection)


def _merge_summaries(summaries: Sequence[CentredQR]) -> CentredQR:
    return reduce(CentredQR.merge, summaries)


def _iter_complement_summaries(
    summaries: Sequence[CentredQR], others: list[CentredQR]
) -> Iterator[CentredQR]:
    """For each of f summaries, yield the merge of all the remaining ones and of `others`.

    Divide and conquer takes f·log f merges instead of f².
    """
    if len(summaries) == 1:
        yield _merge_summaries(others)
        return
    middle = len(summaries) // 2
    first, second = summaries[:middle], summaries[middle:]
    yield from _iter_complement_summaries(first, [_merge_summaries([*others, *second])])
    yield from _iter_complement_summaries(second, [_merge_summaries([*others, *first])])


@dataclass(frozen=True)
class RegressionProblem:
    """The rows of X and Y, their positive weights, and whether to centre and scale columns."""

    rows: RowSource
    targets: RowSource
    weights: Weights
    centre: bool
    scale: bool

    def create_summarizer(self, selection: RowSelection, dtype: DType) -> RowSummarizer:
        """Summarise [X, Y − y_origin] on the rows in `selection`, with products in `dtype`."""
        rows, targets = self.rows, self.targets
        # Skip a selection of all the rows, since `select_rows` may copy them.
        if not (isinstance(selection, slice) and selection == slice(0, len(rows))):
            rows, targets = rows.select_rows(selection), targets.select_rows(selection)
        # Shift Y before the cast, since it may have a higher precision than `dtype`.
        shifted = targets.astype(rows.backend.xp.float64).subtract_row(self._y_origin).astype(dtype)
        joint_rows = rows.astype(dtype).concat_columns(shifted)
        weights = None if self.weights is None else self.weights[selection]
        try:
            return RowSummarizer(joint_rows, weights)
        except ValueError:
            check_finite(self.rows)  # Report the row's position in X, not in the fold.
            raise

    def compute_summary(self, selection: RowSelection, dtype: DType) -> CentredQR:
        """Compute the QR summary of [X, Y] on the rows in `selection`."""
        return self.finalize_summary(self.create_summarizer(selection, dtype))

    def finalize_summary(self, summarizer: RowSummarizer) -> CentredQR:
        """Compute the QR summary of [X, Y], with the origin of Y added back."""
        summary = summarizer.compute_summary()
        return replace(summary, origin=summary.origin + self._origin)

    def reduce_summary(
        self, summary: CentredQR, n: int, extremes: ExtremeValues | None
    ) -> ReducedProblem:
        """Reduce the problem on the n rows that `summary` represents."""
        d = self.rows.width
        factor = summary.factor if self.centre else summary.compute_uncentered_factor()
        norms = compute_column_norms(self.rows.backend, factor)
        columns = self._compute_column_scaling(n, summary.count, summary.mean, norms, extremes)
        X = factor[:, :d] * columns.x_multipliers
        return ReducedProblem.from_matrices(columns, X, factor[:, d:] * columns.y_multipliers)

    def build_normal_equations(self, summarizer: RowSummarizer) -> NormalEquations | None:
        """Return XᵀX and XᵀY, or None if they were not computed or X has extreme values."""
        if (moments := summarizer.moments) is None:
            return None
        rows, xp = self.rows, self.rows.backend.xp
        mean = moments.mean + self._origin
        products = moments.scatter
        if not self.centre:
            products = products + (moments.count * mean[:, None]) * mean
        norms = xp.sqrt(xp.abs(xp.linalg.diagonal(products)))
        if not bool(xp.all(xp.isfinite(norms))):
            return None
        columns = self._compute_column_scaling(len(rows), moments.count, mean, norms, None)
        if rows.dtype != xp.float64 and ExtremeValues.from_sample(rows, columns.spreads):
            return None
        d, multipliers = rows.width, columns.x_multipliers
        gram = products[:d, :d] * multipliers
        gram *= multipliers[:, None]
        cross = products[:d, d:] * multipliers[:, None] * columns.y_multipliers
        return NormalEquations(columns, gram, cross)

    @property
    def svd_is_costly(self) -> bool:
        """Whether the SVD would add over a tenth to the time of the pass."""
        rows, d = self.rows, self.rows.width
        pass_flops = min(rows.product_entries, len(rows) * d) * d
        svd_flops = estimate_eigh_flops(rows.backend.profile, d)
        return d >= _MIN_COSTLY_SVD_FEATURES and 10 * svd_flops > pass_flops

    def _compute_column_scaling(
        self, n: int, count: float, mean: Array, norms: Array, extremes: ExtremeValues | None
    ) -> ColumnScaling:
        """Scale n rows [X, Y] of total weight `count`, given their `mean` and `norms` (d + t,).

        The norms are those of the deviations from the mean, or from 0 without centring.
        """
        backend, xp = self.rows.backend, self.rows.backend.xp
        d = self.rows.width
        mean = mean if self.centre else xp.zeros_like(mean)
        x_eps = backend.get_eps(self.rows.dtype)
        eps = backend.full(mean.shape, backend.get_eps(self.targets.dtype))
        eps[:d] = x_eps
        norms = zero_constant_norms(backend, norms, mean, count, eps)
        if self.scale:
            # Bessel's correction removes one repeat, or one row if the weights average under 1.
            divisor = count - min(1, count / n) if n > 1 else count
            scales = xp.where(norms > 0, norms / math.sqrt(divisor), 1.0)
        else:
            scales = xp.ones_like(norms)
            scales[:d] = compute_scale_factor(backend, xp.max(norms[:d]))
            scales[d:] = compute_scale_factor(backend, xp.max(norms[d:]))

        # The rounding of a column's entries grows with their distance from 0.
        x_norms = norms[:d]
        rounding = x_eps * (4 * x_norms + math.sqrt(count) * xp.abs(mean[:d]))
        rounding = xp.where(x_norms > 0, rounding, 0.0)
        if extremes is not None:  # An extreme row's rounding perturbs only its own direction.
            rounding = xp.minimum(rounding, extremes.compute_rounding_bound(x_eps, count))
        rounding += 10 * backend.get_eps(xp.float64) * math.sqrt(d) * x_norms  # The SVD's error.
        return ColumnScaling(
            backend,
            n_rows=n,
            count=count,
            x_mean=mean[:d],
            y_mean=mean[d:],
            x_scale=scales[:d],
            y_scale=scales[d:],
            unit=1.0 if self.scale else float(scales[0]),
            norms=x_norms,
            y_norms=norms[d:],
            rounding=rounding / scales[:d],
            max_rank=min(n - 1 if self.centre else n, int(xp.count_nonzero(x_norms))),
            dtype=self.rows.dtype if extremes is None else xp.float64,
            extremes=extremes,
        )

    @cached_property
    def _y_origin(self) -> Array:
        return self.rows.backend.to_float64(compute_median_row(self.targets, ORIGIN_SAMPLE_ROWS))

    @property
    def _origin(self) -> Array:
        backend = self.rows.backend
        return backend.xp.concat([backend.full((self.rows.width,), 0.0), self._y_origin])


class Decomposition(NamedTuple):
    """The reduced problem on all the rows, and the summaries of each fold.

    If `equations` is set, `reduced` covers only the span of one fit, and the SVD is deferred.
    """

    reduced: ReducedProblem
    folds: Iterable[FoldSummaries] = ()
    equations: NormalEquations | None = None


def decompose_problem(
    problem: RegressionProblem, folds: Folds | None, find_span: SpanFinder | None
) -> Decomposition:
    """Read the data and reduce the problem. With `find_span`, the SVD may be deferred."""
    rows = problem.rows
    if folds is not None:
        width = rows.width + problem.targets.width
        count = len(folds.test_sets)
        # Two float64 copies of every fold's QR factor.
        nbytes = 16 * width * min(len(rows), count * width)
        require_memory(rows.backend, nbytes, f"Validating on {count:,} folds", "Use fewer folds")

    return solve_with_float64_fallback(
        rows.backend,
        rows.dtype,
        rows.dtype,
        partial(_read_and_reduce, problem, folds, find_span),
        lambda result: 1.0 if result.equations else result.reduced.min_singular_ratio,
        lambda result: ExtremeValues.from_sample(rows, result.reduced.spreads),
    )[0]


def _read_and_reduce(
    problem: RegressionProblem,
    folds: Folds | None,
    find_span: SpanFinder | None,
    extremes: ExtremeValues | None,
) -> Decomposition:
    """Summarise the rows and reduce the problem, in float64 if there are `extremes`."""
    rows, n = problem.rows, len(problem.rows)
    dtype = rows.dtype if extremes is None else rows.backend.xp.float64
    if folds is not None:
        summary, by_fold = folds.compute_summaries(partial(problem.compute_summary, dtype=dtype))
        return Decomposition(problem.reduce_summary(summary, n, extremes), by_fold)
    summarizer = problem.create_summarizer(slice(0, n), dtype)
    if find_span and not extremes and problem.svd_is_costly:
        equations = problem.build_normal_equations(summarizer)
        reduced = equations and equations.restrict_to_span(find_span, summarizer.product_error)
        if reduced:
            return Decomposition(reduced, equations=equations)
        del equations
    summary = problem.finalize_summary(summarizer)
    del summarizer  # Free its memory before the SVD.
    return Decomposition(problem.reduce_summary(summary, n, extremes))


def cross_validate_path(
    problem: RegressionProblem,
    reduced: ReducedProblem,
    fold_summaries: Iterable[FoldSummaries],
    fit_path: Callable[[ReducedProblem], RegressionPath],
) -> tuple[Array, Array]:
    """Compute the held-out mean squared errors (fits, folds), and their means (fits,).

    The means are divided by the squared scale of Y, so they can be compared without overflow.
    They leave out a fold that holds out extreme values which its training rows lack: its error is
    least for coefficients of 0, whatever the other rows show.
    """
    xp = reduced.backend.xp
    unit = float(xp.max(reduced.y_scale))
    fold_errors, fold_excesses = [], []
    for training, test, n_training in fold_summaries:
        fold = problem.reduce_summary(training, n_training, reduced.extremes)
        fold_errors.append(fit_path(fold).compute_errors(test, unit))
        fold_excesses.append(_detect_extreme_test_columns(fold, test))
    errors = xp.stack(fold_errors, axis=1)
    included_folds = _select_non_extreme_folds(problem.rows, reduced, xp.stack(fold_excesses))
    return errors * unit * unit, xp.mean(xp.take(errors, included_folds, axis=1), axis=1)


def _detect_extreme_test_columns(training: ReducedProblem, test: CentredQR) -> Array:
    """Flag the columns of X (d,) that deviate far more in the test rows than in training."""
    backend, xp = training.backend, training.backend.xp
    d = training.norms.shape[0]
    shift = math.sqrt(test.count) * (test.mean[:d] - training.x_mean)
    norms = xp.hypot(compute_column_norms(backend, test.factor[:, :d]), shift)
    return (training.norms > 0) & (norms > _EXTREME_FOLD_RATIO * training.norms)


def _select_non_extreme_folds(rows: RowSource, reduced: ReducedProblem, exceeds: Array) -> Array:
    """Return the indices of the folds that exceed their training rows in no extreme column.

    `exceeds` is (folds, d). If no fold is left, they are all returned, with a warning.
    """
    backend, xp = rows.backend, rows.backend.xp
    all_folds = backend.arange(slice(0, exceeds.shape[0]))
    if not bool(xp.any(exceeds)):
        return all_folds
    extremes = ExtremeValues.from_sample(rows, reduced.spreads, _EXTREME_FOLD_RATIO)
    if extremes is None:
        return all_folds
    ordinary = xp.nonzero(~xp.any(exceeds & extremes.is_extreme, axis=1))[0]
    if ordinary.shape[0] > 0:
        return ordinary
    emit_warning(
        "Every fold of cv holds out values of X far larger than any in its training rows, and "
        "their errors decide the choice. If they are fill values, drop those rows."
    )
    return all_folds
