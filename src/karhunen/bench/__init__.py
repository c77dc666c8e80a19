"""Benchmarks of each method on each backend, compared with its peers at a known accuracy.

A method's peers are the best ways to get the same result without karhunen: scikit-learn, SciPy,
or a few lines in the array library itself.
"""

from karhunen.bench.comparison import Change, Comparison
from karhunen.bench.loading import load
from karhunen.bench.measurement import Measurement, Run
from karhunen.bench.report import Report, merge
from karhunen.bench.runner import run
from karhunen.bench.workloads import WORKLOADS

__all__ = [
    "WORKLOADS",
    "Change",
    "Comparison",
    "Measurement",
    "Report",
    "Run",
    "load",
    "merge",
    "run",
]
