"""The records of a benchmark: one timed call, and the run that it was part of."""

import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from karhunen.bench.intervals import (
    DEFAULT_DEVIATION,
    MIN_ROUNDS,
    RUN_DEVIATION,
    Estimate,
    estimate_mean_ratio,
    estimate_median,
)

LIBRARY_NAME = "karhunen"
CHECKSUM_PREFIX = "CRC-32"
DENSIFIED_SUFFIX = ", made dense"
_DEFAULT_MAX_ERROR = {"float32": 1e-4, "float64": 1e-8}


@dataclass(frozen=True)
class Measurement:
    """One workload at one size on one backend, by karhunen or by a peer.

    Parameters
    ----------
    workload, backend : str
        The names of the workload and the backend.
    is_gpu : bool
        Whether the backend is a GPU.
    rows, columns : int
        The input's shape. For a simulation, the number of trials and 0.
    peer : str
        The fastest peer that is as accurate, on the CPU or on this backend. If there is none, the
        most accurate.
    peer_seconds : float or None
        That peer's time.
    seconds, spread : float or None
        The median of the rounds' times, and half their range.
    transfer_seconds : float or None
        The median time to copy the input to a GPU, which `seconds` excludes.
    peak_bytes : int or None
        The call's peak allocation on the backend, its result included. It excludes the internal
        workspace of compiled code. On CuPy it is the final size of a new memory pool.
    error : float or None
        The distance from an independent float64 reference.
    failure : str or None
        The message, if the call raised an exception.
    name : str
        "karhunen", or the peer's name.
    stack : int or None
        The number of matrices, if the input is a stack.
    dtype : str
        The precision.
    settings : dict
        The job's other parameters, such as k.
    data : str or None
        "built-in" with the number of features, or a checksum of the user's rows.
    metric : str
        A description of what `error` measures.
    law_distance, law_p_value : float or None
        The Kolmogorov-Smirnov distance and p-value of a simulation.
    n_landmarks : int or None
        The landmark count with which a Nyström fit reached `max_error`.
    timings : sequence of sequence of float
        The seconds of each call, by round. A round's time is their median.
    repeats : float
        The factor from `timings` to `seconds`, for a peer that ran a fraction of the trials.
    transfer_timings : sequence of float
        The seconds of each copy to a GPU.
    run : str
        The label of its `Run`.
    control_timings : sequence of sequence of float
        The control's single-threaded and multithreaded seconds, by round.
    busy_cores : float or None
        The processor time of its rounds over their elapsed time.
    nonzeros : int or None
        The number of stored entries, if the input is sparse.
    lowered : dict
        The values used for the settings that were too large for this input.

    Examples
    --------
    >>> from karhunen.bench import Measurement
    >>> timing = Measurement("PCA", "numpy", False, 1000, 8, peer_seconds=3.0, seconds=1.5)
    >>> timing.ratio, timing.shape
    (2.0, (1000, 8))
    """

    workload: str
    backend: str
    is_gpu: bool
    rows: int
    columns: int
    peer: str = ""
    peer_seconds: float | None = None
    seconds: float | None = None
    spread: float | None = None
    transfer_seconds: float | None = None
    peak_bytes: int | None = None
    error: float | None = None
    failure: str | None = None
    name: str = LIBRARY_NAME
    stack: int | None = None
    dtype: str = ""
    settings: dict[str, Any] = field(default_factory=dict, hash=False)
    data: str | None = None
    metric: str = ""
    law_distance: float | None = None
    law_p_value: float | None = None
    n_landmarks: int | None = None
    timings: Sequence[Sequence[float]] = field(default_factory=list, hash=False)
    repeats: float = 1
    transfer_timings: Sequence[float] = field(default_factory=list, hash=False)
    run: str = ""
    control_timings: Sequence[Sequence[float]] = field(default_factory=list, hash=False)
    busy_cores: float | None = None
    nonzeros: int | None = None
    lowered: dict[str, int] = field(default_factory=dict, hash=False)

    @property
    def ratio(self) -> float | None:
        """The peer's time divided by `seconds`."""
        return self.peer_seconds / self.seconds if self.peer_seconds and self.seconds else None

    @property
    def is_ours(self) -> bool:
        """False for a peer's measurement."""
        return self.name == LIBRARY_NAME

    @property
    def size(self) -> int:
        """The length of the input's first axis: its rows, trials or stacked matrices."""
        return self.stack or self.rows

    @property
    def is_of_own_data(self) -> bool:
        """Whether the rows are known to be the user's, and not built in."""
        return (self.data or "").startswith(CHECKSUM_PREFIX)

    @property
    def job(self) -> tuple[str, str, str]:
        """The workload, dtype and settings, which must match for two times to be comparable."""
        return self.workload, self.dtype, json.dumps(self.settings, sort_keys=True)

    @property
    def shape(self) -> tuple[int, ...]:
        """The input's shape, or the number of trials."""
        return tuple(length for length in (self.stack, self.rows, self.columns) if length)

    @property
    def interval(self) -> tuple[float, float] | None:
        """A 95% interval for `seconds`, which allows for the differences between runs."""
        return self.estimate().compute_interval() if self.seconds else None

    def allowed_error(self, factor: float) -> float:
        """Compute the largest error that counts as equally accurate.

        Parameters
        ----------
        factor : float
            The accepted multiple of `error`.

        Returns
        -------
        float
            The larger of `factor` times `error`, and the job's `max_error` or default tolerance.
        """
        max_error = self.settings.get("max_error", _DEFAULT_MAX_ERROR.get(self.dtype, 0))
        return float(max(max_error, factor * (self.error or 0)))

    def estimate(self) -> Estimate:
        """Estimate the median time and its standard error, which requires `seconds`.

        The error adds the variation between runs to that of the rounds: 5.5% and half the median's
        excess over the fastest round, or 15% with under three rounds.

        Returns
        -------
        Estimate
            The time, the standard error of its logarithm, and the degrees of freedom.
        """
        assert self.seconds
        if len(self.timings) < MIN_ROUNDS:
            scatter = (self.spread or 0) / self.seconds
            return Estimate(self.seconds, scatter).add_uncertainty(DEFAULT_DEVIATION)
        times = self._get_round_times()
        # Add the delay from background load as an error, because it differs between runs.
        load = math.log(self.seconds / min(times)) / 2
        return estimate_median(times).add_uncertainty(math.hypot(RUN_DEVIATION, load))

    def over_control(self, threaded_share: float) -> Estimate | None:
        """Estimate the time relative to the control's.

        It is the 20% trimmed mean of the rounds' logarithms. Its error adds 3% for the variation
        between runs.

        Parameters
        ----------
        threaded_share : float
            The weight of the control's multithreaded time, from 0 to 1.

        Returns
        -------
        Estimate or None
            The ratio, or None on a GPU or with under three rounds.
        """
        count = min(len(self.control_timings), len(self.timings))
        if self.is_gpu or count < MIN_ROUNDS:
            return None
        blends = [
            serial * (parallel / serial) ** threaded_share
            for serial, parallel in self.control_timings
        ]
        return estimate_mean_ratio(self._get_round_times()[-count:], blends[-count:])

    def speed_up_interval(self, peer: "Measurement") -> tuple[float, float]:
        """Compute a 95% interval for the time of `peer` divided by this time.

        It uses the scatter of each round's own ratio, plus 3% for the variation between runs.

        Parameters
        ----------
        peer : Measurement
            A measurement from the same run.

        Returns
        -------
        tuple of float
            The lower and upper bounds.
        """
        ratio = peer.estimate().divide_by(self.estimate())
        if len(self.timings) == len(peer.timings) >= MIN_ROUNDS:
            ratio = estimate_mean_ratio(peer._get_round_times(), self._get_round_times()).shift_to(
                ratio.value
            )
        return ratio.compute_interval()

    def _get_round_times(self) -> list[float]:
        return [self.repeats * statistics.median(calls) for calls in self.timings]


@dataclass(frozen=True)
class Run:
    """One call of `run`.

    Parameters
    ----------
    label : str
        Its name in a merged report: the one given, or else that of its GPU or CPU.
    date : str or None
        Its start time in ISO 8601, or None in a file of version 0.1.0.
    machine : dict
        The hardware and the library versions.
    parameters : dict
        The keyword arguments with which `run` repeats it.

    Examples
    --------
    >>> from karhunen.bench import Run
    >>> Run("laptop", None, {"CPU": "M2"}, {"workloads": ["PCA"]}).parameters
    {'workloads': ['PCA']}
    """

    label: str
    date: str | None
    machine: dict[str, str]
    parameters: dict[str, Any]
