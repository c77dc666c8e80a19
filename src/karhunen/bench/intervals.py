"""Confidence intervals for a time, and for a ratio of two times.

Times vary by factors, so the statistics are of their logarithms. An interval has two parts: the
scatter of the rounds, and the difference between one run and the next, which no number of rounds
in one process can show (Kalibera and Jones, 2013, "Rigorous benchmarking in reasonable time").
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

CONFIDENCE_LEVEL = 0.95
MIN_ROUNDS = 3
"""The minimum number of rounds for a variance estimate."""
RUN_DEVIATION = 0.055
"""The standard deviation allowed for what a whole run's rounds have in common."""
PAIRED_RUN_DEVIATION = 0.03
"""The same for a ratio of paired times, from which the machine's load cancels."""
DEFAULT_DEVIATION = 0.15
"""The standard deviation allowed for a time whose rounds are unknown, or are too few."""


class Estimate(NamedTuple):
    """A positive number, with the standard error of its logarithm and its degrees of freedom."""

    value: float
    log_error: float
    df: float = math.inf

    def compute_interval(self, level: float = CONFIDENCE_LEVEL) -> tuple[float, float]:
        """Student's interval. Its ends are equal factors below and above the value."""
        margin = float(special.stdtrit(min(self.df, 1e6), (1 + level) / 2)) * self.log_error
        factor = math.exp(min(margin, 100))  # One degree of freedom can overflow.
        return self.value / factor, self.value * factor

    def compute_margin(self) -> float:
        """How far the interval reaches above the value, as a fraction of it."""
        return self.compute_interval()[1] / self.value - 1

    def divide_by(self, other: "Estimate") -> "Estimate":
        """The ratio of two independent estimates, with Welch-Satterthwaite degrees of freedom."""
        log_error = math.hypot(self.log_error, other.log_error)
        weight = self.log_error**4 / self.df + other.log_error**4 / other.df
        df = log_error**4 / weight if weight else math.inf
        return Estimate(self.value / other.value, log_error, df)

    def shift_to(self, value: float) -> "Estimate":
        """Another estimate of the same number, whose distance from this one adds to the error."""
        return Estimate(value, math.hypot(self.log_error, math.log(value / self.value)), self.df)

    def add_uncertainty(self, deviation: float) -> "Estimate":
        """The same value, with a further error of known standard deviation."""
        return self.divide_by(Estimate(1, deviation))


def estimate_median(times: Sequence[float]) -> Estimate:
    """The median of the rounds, with the error that their scatter shows.

    The error is the exact bootstrap deviation of the median (Maritz and Jarrett, 1978), so a few
    rounds that another program disturbed move neither the value nor the interval by much.
    """
    logs = np.log(np.sort(times))
    count = len(logs)
    shape = (count + 1) / 2
    weights = np.diff(special.betainc(shape, shape, np.linspace(0, 1, count + 1)))
    variance = weights @ (logs - weights @ logs) ** 2
    return Estimate(float(np.median(times)), math.sqrt(variance), count - 1)


def estimate_mean_ratio(times: Sequence[float], other_times: Sequence[float]) -> Estimate:
    """The typical ratio of two times that are paired by round.

    It is the 20% trimmed mean of the logarithms, with Tukey and McLaughlin's (1963) standard error.
    That ignores a few disturbed rounds as the median does, and needs fewer rounds than the median.
    """
    logs = np.sort(np.log(times) - np.log(other_times))
    trim_count = len(logs) // 5
    trimmed = logs[trim_count : len(logs) - trim_count]
    squares = len(logs) * np.var(np.clip(logs, trimmed[0], trimmed[-1]))
    error = math.sqrt(squares / (len(trimmed) * (len(trimmed) - 1)))
    return Estimate(math.exp(trimmed.mean()), error, len(trimmed) - 1).add_uncertainty(
        PAIRED_RUN_DEVIATION
    )
