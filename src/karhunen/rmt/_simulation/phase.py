"""The phase transition of one spike over its strength, and the phase diagram over d/n too."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from karhunen._arguments import check_choice, check_count, check_number
from karhunen._backend import Array, Backend, DevicePickleMixin, Floats, asarray
from karhunen._execution.executor import enter_execution_context
from karhunen._schema import (
    DeviceArray,
    HostArray,
    HostCollection,
    NestedObject,
    Scalar,
    register_schema,
)
from karhunen._tables import format_table
from karhunen.linalg._results import compute_quantiles
from karhunen.rmt._simulation.dense import Estimator
from karhunen.rmt._simulation.model import (
    MAX_SIZE,
    MAX_STRENGTH,
    SpikedModel,
    create_spiked_model,
    validate_spikes,
)
from karhunen.rmt._simulation.simulate import Experiment, SimulationOptions, format_function

# How many trials of pure noise should exceed the critical value, which sets its standard error.
# Banded trials are cheap, so that method can afford more.
_NULL_EXCEEDANCES = {"banded": 500, "dense": 10}
_MAX_NULL_TRIALS = 10**6

_SUMMARIES = [
    f"{name}_{kind}" for name in ("eigenvalue", "overlap") for kind in ("mean", "se", "limit")
]
_PRINTED_RATIOS = 8


@register_schema(
    "curve",
    mean=HostArray("s"),
    standard_error=HostArray("s"),
    quantiles=HostArray("q s"),
    limit=HostArray("s"),
)
@dataclass(frozen=True)
class Curve:
    """The summary of one quantity over s strengths.

    Attributes
    ----------
    mean, standard_error : ndarray of shape (s,)
        The mean over the trials, and its standard error.
    quantiles : ndarray of shape (levels, s)
        The quantiles over the trials.
    limit : ndarray of shape (s,)
        The asymptotic limit, or NaN if `PhaseTransition.has_limits` is false.
    """

    mean: Floats
    standard_error: Floats
    quantiles: Floats
    limit: Floats


@register_schema(
    "PhaseTransition",
    model=NestedObject(SpikedModel),
    strengths=HostArray("s"),
    eigenvalues=DeviceArray("s t"),
    overlaps=DeviceArray("s t"),
    eigenvalue=NestedObject(Curve, {"s": "s", "q": "q"}),
    overlap=NestedObject(Curve, {"s": "s", "q": "q"}),
    quantile_levels=HostArray("q"),
    level=Scalar(float),
    critical_value=Scalar(float),
    power=HostArray("s"),
    power_standard_error=HostArray("s"),
    left_overlaps=DeviceArray("s t", optional=True),
    left_overlap=NestedObject(Curve, {"s": "s", "q": "q"}, optional=True),
    estimator=Scalar(str, optional=True),
    settings=HostCollection(dict, optional=True),
)
@dataclass(frozen=True, repr=False)
class PhaseTransition(DevicePickleMixin):
    """The result of `phase_transition`. Printing it gives a short table.

    Attributes
    ----------
    model : SpikedModel
        The simulated model.
    strengths : ndarray of shape (s,)
        The strengths of the spike.
    eigenvalues, overlaps : array of shape (s, n_trials)
        The draws, on the backend that made them.
    eigenvalue, overlap : Curve
        Their `mean`, `standard_error`, `quantiles` and asymptotic `limit`.
    quantile_levels : ndarray of shape (levels,)
        The levels of the quantiles.
    level, critical_value : float
        The false-alarm rate of the test, and the eigenvalue above which it rejects noise.
    power, power_standard_error : ndarray of shape (s,)
        The fraction of trials that the test detects, and its standard error, which includes the
        error of the critical value.
    left_overlaps, left_overlap : array and Curve, or None
        The overlaps of the left singular vector and their summary, in the signal model.
    estimator : str or None
        The name of the user's estimator. `eigenvalues` is then the variance along its
        direction, and the limits and the threshold are still PCA's.
    settings : dict or None
        As in `SpikedDraws`.

    Examples
    --------
    >>> import karhunen
    >>> karhunen.phase_transition(40, 10, [0, 4], 20, level=0.5).overlaps.shape
    (2, 20)
    """

    model: SpikedModel
    strengths: Floats
    eigenvalues: Array
    overlaps: Array
    eigenvalue: Curve
    overlap: Curve
    quantile_levels: Floats
    level: float
    critical_value: float
    power: Floats
    power_standard_error: Floats
    left_overlaps: Array | None = None
    left_overlap: Curve | None = None
    estimator: str | None = None
    settings: dict[str, Any] | None = None

    @property
    def n_samples(self) -> int:
        """The number of rows of each matrix."""
        return self.model.n_samples

    @property
    def n_features(self) -> int:
        """The number of columns of each matrix."""
        return self.model.n_features

    @property
    def threshold(self) -> float:
        """The model's, such as √(d/n). It is NaN unless `has_limits`."""
        return self.model.threshold

    @property
    def _curves(self) -> dict[str, Curve]:
        curves = {"eigenvalue": self.eigenvalue, "overlap": self.overlap}
        return curves if self.left_overlap is None else curves | {"left_overlap": self.left_overlap}

    @property
    def n_trials(self) -> int:
        """The number of trials at each strength."""
        return int(self.eigenvalues.shape[1])

    @property
    def has_limits(self) -> bool:
        """Whether the threshold and the asymptotic limits are known to hold for the noise.

        They need independent entries of variance 1 with a finite fourth moment. That excludes
        Student's t with df ≤ 4, and cannot be known of a noise function. In unequal noise they also
        need random directions.
        """
        return self.model.has_limits

    def table(self) -> dict[str, Floats]:
        """Return the summaries as columns with one row per strength.

        Returns
        -------
        dict of str to ndarray
            The columns, for `pandas.DataFrame` or Polars.
        """
        columns = {"strength": self.strengths}
        for name, curve in self._curves.items():
            columns |= {f"{name}_mean": curve.mean, f"{name}_se": curve.standard_error}
            for level, row in zip(self.quantile_levels, curve.quantiles, strict=True):
                columns[f"{name}_q{100 * level:.12g}"] = row
            columns[f"{name}_limit"] = curve.limit
        return columns | {"power": self.power, "power_se": self.power_standard_error}

    def plot(self, axes: Sequence[Any] | None = None, *, label: str | None = None) -> Any:
        """Draw the eigenvalue and overlap panels, as `plot.phase_transition` does.

        Parameters
        ----------
        axes : pair of matplotlib.axes.Axes, optional
            The axes to draw on. By default a new figure is created.
        label : str, optional
            The curve's name in the legend.

        Returns
        -------
        matplotlib.figure.Figure
            The figure that holds the axes.
        """
        from karhunen.plot import phase_transition

        return phase_transition(self, axes, label=label)

    def __repr__(self) -> str:
        columns = {"strength": self.strengths}
        for name, curve in self._curves.items():
            columns[name] = curve.mean
            if self.has_limits:
                columns[f"{name} limit"] = curve.limit
        columns["power"] = self.power
        # The eigenvalues differ from 1 by about √(d/n), so a small ratio needs more digits.
        digits = 4 + max(0, round(math.log10(self.n_samples / self.n_features) / 2))
        cells = {name: [f"{x:.{digits}g}" for x in column] for name, column in columns.items()}

        heading = f"One spike in {self.model}: means of {self.n_trials:,} trials a strength."
        if self.has_limits:
            lines = [f"{heading} The threshold is {self.threshold:.4g}."]
        else:
            lines = [
                heading,
                "No asymptotic theory is shown: it needs noise known to have independent entries "
                "of variance 1 and a finite fourth moment, or random directions in unequal noise.",
            ]
        if self.estimator is not None:
            lines.append(
                f"The direction is from {self.estimator}, and the eigenvalue is the variance along "
                "it. The theory is PCA's."
            )
        lines.append(
            f"Power is the share of top eigenvalues above {self.critical_value:.5g}, "
            f"which {100 * self.level:g}% of pure noise exceeds."
        )
        return "\n".join([*lines, "", *format_table(cells)])


def phase_transition(
    n_samples: int,
    n_features: int | None = None,
    strengths: Any = None,
    n_trials: int = 1000,
    *,
    model: str = "covariance",
    beta: int = 1,
    noise_variances: Any = None,
    estimator: Estimator | None = None,
    quantiles: Sequence[float] = (0.1, 0.5, 0.9),
    level: float = 0.05,
    center: bool = False,
    **options: Any,
) -> PhaseTransition:
    """Simulate one spike at each strength, and compare the trials with the limits.

    This is the BBP transition. The threshold and the limits are NaN for "student-t" noise with
    df ≤ 4, where they do not hold, and for a noise function, whose law is unknown.

    Parameters
    ----------
    n_samples, n_features : int
        The shape n × d of the data. For a Wigner matrix, give its size alone.
    strengths : array of shape (s,), optional
        By default 25, evenly spaced from 0 to four times the threshold. Pass them with a noise
        function whose variance is far from 1.
    n_trials : int, default=1000
        The number of independent trials at each point.
    model : {"covariance", "signal", "wigner"}, default="covariance"
        The model of `simulate_spiked` or `simulate_wigner`.
    beta : {1, 2}, default=1
        1 for real entries, 2 for complex entries.
    noise_variances : array of shape (d,), optional
        The noise variance of each column. By default all are 1.
    estimator : callable, optional
        Used instead of PCA. It takes a copy of a batch of matrices (trials, n, d) on the
        backend, in `dtype` and centred if `center`, and returns a direction of any length for
        each, (trials, d). It may be called from several threads.
    quantiles : sequence of float, default=(0.1, 0.5, 0.9)
        The levels of the bands, each between 0 and 1.
    level : float, default=0.05
        The false-alarm rate at which to report the power. The critical value is a quantile of
        further trials without a spike, so it holds at any size and for any noise. They number
        `n_trials` or, if more, 500/`level` up to a million (10/`level` with the dense method).
    center : bool, default=False
        Subtract the sample mean, and use n − 1 instead of n.
    **options
        The options of `simulate_spiked`.

    Returns
    -------
    PhaseTransition
        The draws, their summaries and the power.

    Raises
    ------
    ValueError
        If an argument is out of range, or conflicts with another.
    MemoryError
        If the results exceed the memory, or the smallest batch of trials exceeds the budget.

    References
    ----------
    - Baik, Ben Arous and Péché (2005), "Phase transition of the largest eigenvalue for nonnull
      complex sample covariance matrices", Annals of Probability 33(5).

    Examples
    --------
    >>> import karhunen
    >>> curve = karhunen.phase_transition(400, 100, [0, 1], 200, level=0.5, random_state=0)
    >>> print(curve.threshold, curve.overlap.mean.round(1))
    0.5 [0.  0.6]
    """
    spiked_model = create_spiked_model(model, n_samples, n_features, center, beta, noise_variances)
    trial_count = check_count("n_trials", n_trials, minimum=2)
    if strengths is None:
        strengths = np.linspace(0, min(4 * spiked_model.threshold, MAX_STRENGTH), 25)
    grid = _validate_strengths(strengths)
    levels = np.array(
        [check_number("quantiles", q, above=0, below=1) for q in np.ravel(quantiles).tolist()]
    )
    level = check_number("level", level, above=1e-5, below=1)
    experiment = Experiment(spiked_model, strengths, 1, SimulationOptions(**options), estimator)
    device, spiked_model = experiment.backend, experiment.model
    null_count = min(math.ceil(_NULL_EXCEEDANCES[experiment.method] / level), _MAX_NULL_TRIALS)

    with enter_execution_context(device, "phase_transition", unit="trials"):
        spiked, null = experiment.run_batches(
            experiment.create_trials(grid[:, None], trial_count),
            experiment.create_trials(np.zeros((1, 1)), max(trial_count, null_count)),
        )
        eigenvalues, overlaps, *left = (draws[..., 0] for draws in spiked)
        critical_value, power, power_error = _estimate_power(
            device, eigenvalues, null[0][0, :, 0], level
        )
        summarize = partial(_summarize_draws, device, levels, grid)
        return PhaseTransition(
            model=spiked_model,
            strengths=grid,
            eigenvalues=eigenvalues,
            overlaps=overlaps,
            eigenvalue=summarize(eigenvalues, spiked_model.eigenvalue_limit),
            overlap=summarize(overlaps, spiked_model.overlap_limit),
            quantile_levels=levels,
            level=level,
            critical_value=critical_value,
            power=power,
            power_standard_error=power_error,
            left_overlaps=left[0] if left else None,
            left_overlap=summarize(left[0], spiked_model.left_overlap_limit) if left else None,
            estimator=None if estimator is None else getattr(estimator, "__name__", "an estimator"),
            settings=experiment.settings,
        )


def _estimate_power(
    backend: Backend, eigenvalues: Array, null_eigenvalues: Array, level: float
) -> tuple[float, Floats, Floats]:
    """The critical value, the power (s,) of the test that uses it, and the power's standard error.

    `eigenvalues` is (s, trials), and `null_eigenvalues` holds the trials of pure noise. The error
    combines the binomial error with the change in power when the critical value moves by its own
    standard error.
    """
    trial_count = eigenvalues.shape[1]
    level_error = math.sqrt(level * (1 - level) / null_eigenvalues.shape[0])
    levels = np.clip(1 - level + np.array([0, -level_error, level_error]), 0, 1)
    critical_values = compute_quantiles(backend, null_eigenvalues, levels).tolist()
    power, high, low = (
        backend.to_host(backend.xp.count_nonzero(eigenvalues > value, axis=1)) / trial_count
        for value in critical_values
    )
    error = np.sqrt(power * (1 - power) / trial_count + ((high - low) / 2) ** 2)
    return critical_values[0], power, error


def _validate_strengths(strengths: Any) -> Floats:
    array = np.atleast_1d(asarray(strengths, "numpy"))
    if array.ndim > 1:
        raise ValueError(
            f"strengths must be 1-D, and its shape is {array.shape}. "
            "For several spikes in one model, use simulate_spiked."
        )
    return validate_spikes(array[:, None], 1, 1, "strengths")[:, 0]


def _summarize_draws(
    backend: Backend, levels: Floats, strengths: Floats, draws: Array, limit: Callable[[Any], Any]
) -> Curve:
    """Summarise `draws`, which is (strengths, trials), over its trials."""
    xp = backend.xp
    strength_count, trial_count = draws.shape
    # A row at a time, so that sorting copies only a small part of a large run.
    rows = (backend.to_float64(draws[i, :]) for i in range(strength_count))
    summaries = [
        (xp.mean(x), xp.std(x, correction=1), compute_quantiles(backend, x, levels)) for x in rows
    ]
    means, deviations, bands = zip(*summaries, strict=True)
    mean, deviation = (backend.to_host(xp.stack(x)) for x in (means, deviations))
    return Curve(
        mean, deviation / math.sqrt(trial_count), np.stack(bands, axis=1), limit(strengths)
    )


@register_schema(
    "PhaseDiagram",
    n_samples=Scalar(int),
    n_trials=Scalar(int),
    ratios=HostArray("g"),
    strengths=HostArray("s"),
    thresholds=HostArray("g"),
    **dict.fromkeys(_SUMMARIES, HostArray("g s")),
    settings=HostCollection(dict, optional=True),
)
@dataclass(frozen=True, repr=False)
class PhaseDiagram:
    """The result of `phase_diagram`, in NumPy arrays. The draws are not kept.

    Attributes
    ----------
    n_samples, n_trials : int
        The number of rows of each matrix, and of trials at each point.
    ratios : ndarray of shape (g,)
        The ratios d/n, after d has been rounded.
    strengths : ndarray of shape (s,)
        The strengths of the spike.
    thresholds : ndarray of shape (g,)
        Like the limits, they are NaN where the theory does not hold.
    eigenvalue_mean, eigenvalue_se, eigenvalue_limit : ndarray of shape (g, s)
        The largest eigenvalue's mean, the mean's standard error, and the asymptotic limit.
    overlap_mean, overlap_se, overlap_limit : ndarray of shape (g, s)
        The same for the overlap.
    settings : dict or None
        As in `SpikedDraws`, and also `model`, `beta`, `center` and `estimator`.

    Examples
    --------
    >>> import karhunen
    >>> karhunen.phase_diagram(40, [0.25, 1], [0, 1, 4], 10).overlap_mean.shape
    (2, 3)
    """

    n_samples: int
    n_trials: int
    ratios: Floats
    strengths: Floats
    thresholds: Floats
    eigenvalue_mean: Floats
    eigenvalue_se: Floats
    eigenvalue_limit: Floats
    overlap_mean: Floats
    overlap_se: Floats
    overlap_limit: Floats
    settings: dict[str, Any] | None = None

    def table(self) -> dict[str, Floats]:
        """Return the summaries as columns with one row per point.

        Returns
        -------
        dict of str to ndarray
            The columns, for `pandas.DataFrame` or Polars.
        """
        ratios, strengths = np.meshgrid(self.ratios, self.strengths, indexing="ij")
        columns = {"ratio": ratios, "strength": strengths}
        columns |= {name: getattr(self, name) for name in _SUMMARIES}
        return {name: column.ravel() for name, column in columns.items()}

    def plot(self, ax: Any = None) -> Any:
        """Draw the mean overlap as a heat map, with the threshold on it.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default a new figure is created.

        Returns
        -------
        matplotlib.figure.Figure
            The figure that holds the axes.
        """
        from karhunen.plot import phase_diagram

        return phase_diagram(self, ax)

    def __repr__(self) -> str:
        cells = {"strength": [f"{strength:.4g}" for strength in self.strengths]}
        for i in np.linspace(0, len(self.ratios) - 1, _PRINTED_RATIOS).round().astype(int):
            cells[f"d/n {self.ratios[i]:.3g}"] = [f"{x:.3f}" for x in self.overlap_mean[i]]
        heading = (
            f"One spike in {self.n_samples:,} samples, at {len(self.ratios)} ratios: the mean "
            f"overlap of {self.n_trials:,} trials a point."
        )
        return "\n".join([heading, "", *format_table(cells)])


def phase_diagram(
    n_samples: int,
    ratios: Any = None,
    strengths: Any = None,
    n_trials: int = 1000,
    *,
    model: str = "covariance",
    beta: int = 1,
    estimator: Estimator | None = None,
    center: bool = False,
    **options: Any,
) -> PhaseDiagram:
    """Simulate one spike at each ratio d/n and each strength.

    Parameters
    ----------
    n_samples : int
        The number of rows n.
    ratios : array of shape (g,), optional
        Each gives n_features = ratio·n_samples, rounded. By default 30, from 1/15 to 2.
    strengths : array of shape (s,), optional
        By default 30, from 0 to twice the largest threshold.
    n_trials : int, default=1000
        The number of independent trials at each point.
    model : {"covariance", "signal"}, default="covariance"
        As in `simulate_spiked`. A Wigner matrix has no ratio.
    beta : {1, 2}, default=1
        1 for real entries, 2 for complex entries.
    estimator : callable, optional
        As in `phase_transition`.
    center : bool, default=False
        Subtract the sample mean, and use n − 1 instead of n.
    **options
        The options of `simulate_spiked`. `directions` cannot be an array, since d varies.

    Returns
    -------
    PhaseDiagram
        The means, their standard errors and the limits.

    Raises
    ------
    ValueError
        If an argument is out of range, or conflicts with another.
    MemoryError
        If the results exceed the memory, or the smallest batch of trials exceeds the budget.

    Examples
    --------
    >>> import karhunen
    >>> karhunen.phase_diagram(40, [0.25, 1], [0, 4], 10, random_state=0).thresholds
    array([0.5, 1. ])
    """
    check_choice("model", model, ("covariance", "signal"))
    n = check_count("n_samples", n_samples, maximum=("the limit", MAX_SIZE))
    trial_count = check_count("n_trials", n_trials, minimum=2)
    if len(np.shape(options.get("directions", "random"))):
        raise ValueError("directions must be 'random' or a support size, since d varies.")
    models = [
        create_spiked_model(model, n, d, center, beta, None)
        for d in _compute_feature_counts(n, ratios)
    ]
    if strengths is None:
        strengths = np.linspace(0, 2 * max(spiked_model.threshold for spiked_model in models), 30)
    grid = _validate_strengths(strengths)
    smallest = min(models, key=lambda each: each.n_features)
    experiment = Experiment(smallest, strengths, 1, SimulationOptions(**options), estimator)
    device = experiment.backend
    models = [replace(each, has_limits=experiment.model.has_limits) for each in models]
    batches = [
        replace(experiment.create_trials(grid[:, None], trial_count), model=each) for each in models
    ]
    summaries: dict[str, list[Floats]] = {name: [] for name in _SUMMARIES}
    with enter_execution_context(device, "phase_diagram", unit="trials"):
        results = experiment.run_batches(*batches)
        for spiked_model, (eigenvalues, overlaps, *_) in zip(models, results, strict=True):
            for name, draws in (("eigenvalue", eigenvalues), ("overlap", overlaps)):
                values = device.to_float64(draws[..., 0])
                deviations = device.to_host(device.xp.std(values, axis=1, correction=1))
                summaries[f"{name}_mean"].append(device.to_host(device.xp.mean(values, axis=1)))
                summaries[f"{name}_se"].append(deviations / trial_count**0.5)
            summaries["eigenvalue_limit"].append(spiked_model.eigenvalue_limit(grid))
            summaries["overlap_limit"].append(spiked_model.overlap_limit(grid))
    settings = experiment.settings | {
        "model": model,
        "beta": experiment.model.beta,
        "center": experiment.model.center,
        "estimator": None if estimator is None else format_function(estimator),
    }
    return PhaseDiagram(
        n,
        trial_count,
        np.array([spiked_model.n_features / n for spiked_model in models]),
        grid,
        np.array([spiked_model.threshold for spiked_model in models]),
        **{name: np.stack(rows) for name, rows in summaries.items()},
        settings=settings,
    )


def _compute_feature_counts(n: int, ratios: Any) -> list[int]:
    array = np.atleast_1d(np.arange(1, 31) / 15 if ratios is None else asarray(ratios, "numpy"))
    if array.ndim > 1 or array.size == 0:
        raise ValueError(f"ratios must be 1-D and not empty, and its shape is {array.shape}.")
    validated = (check_number("ratios", ratio, above=0, below=MAX_SIZE) for ratio in array.tolist())
    return [max(1, round(n * ratio)) for ratio in validated]
