"""The entry point of the rank rules, and its result."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from karhunen._arguments import (
    Seed,
    check_choice,
    check_count,
    check_flag,
    check_number,
    check_random_state,
)
from karhunen._backend import Floats
from karhunen._data.inputs import as_rows
from karhunen._data.source import RowSource, enter_data_context, select_columns
from karhunen._execution.budget import get_memory_budget, require_result_memory
from karhunen._schema import HostArray, Scalar, register_schema
from karhunen._tables import format_table
from karhunen._warnings import emit_warning
from karhunen.linalg._axes import Scaling
from karhunen.linalg._eigh import EigenSolver
from karhunen.linalg._pca_solvers import compute_principal_axes
from karhunen.linalg._results import resolve_tolerance
from karhunen.rmt._rank.dependencies import Redundancy, count_independent, find_redundancy
from karhunen.rmt._rank.resampling import cross_validate_rank, run_parallel_analysis
from karhunen.rmt._rank.sign_flip import run_sign_flip_test
from karhunen.rmt._rank.spectral_rules import (
    RankEstimate,
    detect_unequal_noise,
    drop_null_dimensions,
    estimate_noise_variances,
    select_by_elbow,
    select_by_gavish_donoho,
    select_by_marchenko_pastur,
    select_by_minka,
    select_by_tracy_widom,
)

_MAX_RESAMPLES = 100_000
_METHODS = (
    "sign-flip",
    "parallel",
    "marchenko-pastur",
    "tracy-widom",
    "gavish-donoho",
    "mle",
    "cv",
    "elbow",
)


@register_schema(
    "RankSelection",
    rank=Scalar(int),
    method=Scalar(str),
    eigenvalues=HostArray("p"),
    thresholds=HostArray("p", optional=True),
    p_values=HostArray("p", optional=True),
    scores=HostArray("_", optional=True),
    noise_variance=Scalar(float),
    n_samples=Scalar(int),
    n_features=Scalar(int),
    is_rescaled=Scalar(bool),
    caveat=Scalar(str, optional=True),
)
@dataclass(frozen=True, repr=False)
class RankSelection:
    """A rank and the evidence for it, in NumPy arrays. Printing it gives a short table.

    Attributes
    ----------
    rank : int
        The number of signal components.
    method : str
        The rule that chose it.
    eigenvalues : ndarray of shape (p,)
        The sample covariance's, with p = min(n − 1, d) less any exact dependencies. If
        `is_rescaled`, they are those of the rescaled data, and only the leading ones.
    thresholds, p_values : ndarray of shape (p,) or None
        The value that each eigenvalue had to exceed, and its p-value.
    scores : ndarray or None
        The criterion for each rank from 0, which `rank` maximises.
    noise_variance : float
        With k = `rank`, the residual sum of squares over (n − 1 − k)(d − k). It is NaN if
        `is_rescaled`, because the noise is then not taken to have one variance.
    n_samples, n_features : int
        The shape of X, less duplicates, empty rows and constant features.
    is_rescaled : bool
        Whether the evidence is for rescaled rows and columns, as with "sign-flip".
    caveat : str or None
        How the data violate the rule's assumption about the noise.

    Examples
    --------
    >>> import karhunen
    >>> X, _ = karhunen.sample_spiked(100, 20, [20, 10], random_state=0)
    >>> result = karhunen.select_rank(X, "gavish-donoho")
    >>> print(result.eigenvalues[:3] > result.thresholds[:3])
    [ True  True False]
    """

    rank: int
    method: str
    eigenvalues: Floats
    thresholds: Floats | None
    p_values: Floats | None
    scores: Floats | None
    noise_variance: float
    n_samples: int
    n_features: int
    is_rescaled: bool = False
    caveat: str | None = None

    def __repr__(self) -> str:
        columns = {
            "eigenvalue": self.eigenvalues,
            "threshold": self.thresholds,
            "p-value": self.p_values,
        }
        if self.scores is not None:
            columns["gain in score"] = np.diff(self.scores[np.isfinite(self.scores)])
        shown = {name: column for name, column in columns.items() if column is not None}
        indices = range(max(0, self.rank - 10), min(self.rank + 3, *map(len, shown.values())))
        cells = {"component": [str(j + 1) for j in indices]}
        for name, column in shown.items():
            cells[name] = [f"{column[j]:.5g}" for j in indices]
        cells[""] = ["signal" if j < self.rank else "" for j in indices]
        if self.is_rescaled:
            detail = "the evidence is for rescaled rows and columns"
        else:
            detail = f"the noise's variance is {self.noise_variance:.4g}"
        lines = [f"Rank {self.rank} by the {self.method!r} rule; {detail}."]
        if self.caveat is not None:
            lines.append(self.caveat)
        return "\n".join([*lines, "", *format_table(cells)])


def select_rank(
    X: Any,
    method: str = "sign-flip",
    *,
    level: float = 0.05,
    standardize: bool = False,
    n_permutations: int | None = None,
    min_eigenvalues: int = 1,
    random_state: Seed = 0,
) -> RankSelection:
    """Count the principal components of X that stand out from noise.

    "sign-flip" needs only products with X, so it takes large sparse matrices and memory maps. The
    other rules need every eigenvalue, which costs n·d·min(n, d) operations. "parallel" repeats that
    for each permutation, and "cv" for each of five folds.

    Parameters
    ----------
    X : array, data frame or sparse matrix of shape (n, d)
        The data.
    method : str, default="sign-flip"
        "sign-flip" rescales the rows and the columns, and compares with copies whose entries
        have random signs. It allows noise whose variance differs among rows and among columns.
        "parallel" compares with copies whose columns are shuffled, and needs rows of one scale.
        "marchenko-pastur", "tracy-widom", "gavish-donoho", "mle" (Minka's evidence) and "cv"
        (held-out likelihood) assume noise of one variance.
        "elbow" is a heuristic, which finds an elbow in pure noise too.
    level : float, default=0.05
        "sign-flip", "parallel" and "tracy-widom" find signal in pure noise at most this often,
        if the noise is as they assume.
    standardize : bool, default=False
        Scale each column to variance 1 first. "sign-flip" does not depend on the columns'
        units.
    n_permutations : int, optional
        The number of copies: by default 99 for "parallel". For "sign-flip" it is the fewest
        that the level allows, which is 19 for 0.05, or about twice that for small data.
    min_eigenvalues : int, default=1
        Give at least this many eigenvalues, if X has them. "sign-flip" otherwise stops a little
        after the rank. It has no effect on the rank.
    random_state : int, Generator or None, default=0
        Seeds the signs, the permutations and the folds, which are the same on every backend.

    Returns
    -------
    RankSelection
        The rank and the evidence for it.

    Raises
    ------
    ValueError
        If X is not finite or has under 3 rows (10 for "cv"), or `n_permutations` is too small
        for `level`.
    MemoryError
        If the rule's scratch exceeds the memory budget.

    Warns
    -----
    UserWarning
        If the rule assumes one noise variance, and the residuals of the rows or of the columns
        differ in variance by more than chance, a single row or column makes up a component, or
        over half of the components pass. With fewer than ten components nothing is checked.

    Notes
    -----
    "sign-flip" scales rows only as far as they differ by more than chance, which two halves of the
    columns reveal. That correlates skewed noise slightly, so the thresholds are raised: by about
    10% for exponential noise at 20,000 × 20. On sparse data, the stored entries and a sample of the
    zeros are flipped. A clear gap is a ratio of 1.5 between two eigenvalues, or a step down to the
    edge of the noise's bulk.

    Duplicate rows and columns (in any units), empty rows and adjacent columns that sum to 1 are
    found by hashing, at any shape. Discrete data keep the duplicates and the empty rows that
    independent entries would give by chance. Other dependencies are found in the Gram matrix of the
    shorter axis. "sign-flip" forms it only if it fits the budget and is cheap: to an order of about
    4000 in 1 GiB, and less for very sparse data.

    Where covariates were regressed out, "sign-flip" repeats the regression with its row weights, so
    the rows' noise may be unequal. If X is tall and its rows sum to 0, as with residuals or
    log-ratios, a component must also pass in the transpose, so the columns' noise may be unequal
    too. That takes a copy of X, and is skipped if the copy exceeds the budget.

    If half of the dimensions or more are null after duplicates are dropped, the data are taken to
    have low rank and no noise. So are fewer than ten distinct rows or columns that repeat many
    times.

    Examples
    --------
    >>> import karhunen
    >>> X, _ = karhunen.sample_spiked(100, 20, [20, 10], random_state=0)
    >>> karhunen.select_rank(X).rank
    2
    """
    rows = as_rows(X)
    rng = check_random_state(random_state)
    method = check_choice("method", method, _METHODS)
    level = check_number("level", level, above=0, below=1)
    resample_count = _resolve_resample_count(n_permutations, method, level, rows)
    min_count = check_count("min_eigenvalues", min_eigenvalues)
    check_flag("standardize", standardize)
    if len(rows) < 3:
        raise ValueError(
            f"X has {len(rows)} row(s), and telling signal from noise needs at least 3."
        )

    with enter_data_context(rows, "select_rank") as rows:
        if method == "sign-flip":
            return _select_by_sign_flips(rows, level, resample_count, min_count, rng)
        selection = _select_by_spectrum(rows, method, level, standardize, resample_count, rng)
    if selection.caveat is not None:
        emit_warning(selection.caveat)
    return selection


def _resolve_resample_count(
    n_permutations: int | None, method: str, level: float, rows: RowSource
) -> int:
    if n_permutations is None and method != "sign-flip":
        return 99
    if n_permutations is None:
        # More flips give a little more power, and for small data they cost next to nothing.
        order = 2 if math.prod(rows.shape) <= 5 * rows.backend.profile.small_entries else 1
        if level * _MAX_RESAMPLES < order:
            raise ValueError(f"level={level:g} would take over {_MAX_RESAMPLES:,} flips. Raise it.")
        return max(19, math.ceil(order / level - 1e-9) - 1)
    return check_count("n_permutations", n_permutations, maximum=("the limit", _MAX_RESAMPLES))


def _select_by_sign_flips(
    rows: RowSource, level: float, resample_count: int, min_count: int, rng: np.random.Generator
) -> RankSelection:
    values, estimate, (n, varying_count) = run_sign_flip_test(
        rows, level, resample_count, min_count, rng, get_memory_budget(rows.backend)
    )
    return RankSelection(
        rank=estimate.rank,
        method="sign-flip",
        eigenvalues=values / (n - 1),
        thresholds=None if estimate.thresholds is None else estimate.thresholds / (n - 1),
        p_values=estimate.p_values,
        scores=None,
        noise_variance=math.nan,
        n_samples=n,
        n_features=max(1, varying_count),
        is_rescaled=True,
    )


def _drop_redundant(rows: RowSource, redundancy: Redundancy, method: str) -> RowSource:
    """The rows and the columns that `redundancy` lists, in a copy if they are read by columns."""
    n, d = len(redundancy.rows), len(redundancy.columns)
    if d < rows.width and rows.can_transpose and (n < d or method == "parallel"):
        nbytes = len(rows) * rows.row_bytes
        require_result_memory(rows.backend, nbytes, "Dropping duplicates", "Use method='sign-flip'")
        rows = rows.transpose().take(redundancy.columns).transpose()
    elif d < rows.width:
        rows = select_columns(rows, redundancy.columns)
    return rows.select_rows(redundancy.rows)


def _select_by_spectrum(
    rows: RowSource,
    method: str,
    level: float,
    standardize: bool,
    resample_count: int,
    rng: np.random.Generator,
) -> RankSelection:
    solver = EigenSolver(resolve_tolerance(None, rows.backend, rows.dtype), rng)
    axes = compute_principal_axes(rows, None, "auto", Scaling(standardize), solver)
    size = min(len(rows) - 1, axes.nonconstant_count)
    has_full_rank = count_independent(axes, axes.nonconstant_count) == size
    redundancy = find_redundancy(rows, axes.mean, axes.norms, has_full_rank=has_full_rank)
    columns = np.arange(rows.width)
    distinct = len(redundancy.rows), len(redundancy.columns)
    if distinct != (len(rows), axes.nonconstant_count) and distinct[0] >= 3:
        del axes
        rows, columns = _drop_redundant(rows, redundancy, method), redundancy.columns
        axes = compute_principal_axes(rows, None, "auto", Scaling(standardize), solver)
    n, dimension = len(rows), min(redundancy.dimension, axes.nonconstant_count)
    values = np.array(rows.backend.to_host(axes.variance_ratios))
    values[count_independent(axes, dimension) :] = 0
    values, shape = drop_null_dimensions(values, n, dimension)
    estimate: RankEstimate = {
        "parallel": lambda: run_parallel_analysis(
            rows, axes, values, shape, level, resample_count, rng, get_memory_budget(rows.backend)
        ),
        "marchenko-pastur": lambda: select_by_marchenko_pastur(values, shape),
        "tracy-widom": lambda: select_by_tracy_widom(values, shape, level),
        "gavish-donoho": lambda: select_by_gavish_donoho(values, shape),
        "mle": lambda: select_by_minka(values, shape),
        "cv": lambda: cross_validate_rank(rows, axes, shape, rng),
        "elbow": lambda: select_by_elbow(values),
    }[method]()
    caveat = None
    if method not in ("parallel", "elbow") and (
        violation := detect_unequal_noise(rows, axes, estimate.rank, columns)
    ):
        caveat = (
            f"The {method!r} rule assumes noise of one variance, and here {violation}. Its rank "
            "is not to be trusted: use method='sign-flip'."
        )
    total = np.float64(axes.norm) ** 2
    noise_variances = np.r_[estimate_noise_variances(values, shape), 0] * total
    return RankSelection(
        rank=estimate.rank,
        method=method,
        eigenvalues=values * total / (n - 1),
        thresholds=None if estimate.thresholds is None else estimate.thresholds * total / (n - 1),
        p_values=estimate.p_values,
        scores=estimate.scores,
        noise_variance=float(noise_variances[estimate.rank]),
        n_samples=n,
        n_features=shape[1],
        caveat=caveat,
    )
