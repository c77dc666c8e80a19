"""Plots of results. They need matplotlib, which the `plot` extra installs."""

import importlib.util

if importlib.util.find_spec("matplotlib") is None:
    raise ImportError("Plots need matplotlib. Install karhunen with its 'plot' extra.")

from karhunen.plot._components import biplot, loadings, scores
from karhunen.plot._phase import finite_size, phase_diagram, phase_transition
from karhunen.plot._points import embedding
from karhunen.plot._regression import shrinkage, validation_curve
from karhunen.plot._spectra import scree, spectrum
from karhunen.plot._timings import benchmark

__all__ = [
    "benchmark",
    "biplot",
    "embedding",
    "finite_size",
    "loadings",
    "phase_diagram",
    "phase_transition",
    "scores",
    "scree",
    "shrinkage",
    "spectrum",
    "validation_curve",
]
