"""Random-matrix laws, simulation of spiked models, rank rules and shrinkage."""

from karhunen.rmt._covariance import shrink_covariance
from karhunen.rmt._denoising import denoise
from karhunen.rmt._laws.limits import (
    Semicircle,
    spike_eigenvalue,
    spike_fluctuation,
    spike_left_overlap,
    spike_overlap,
    spike_strength,
    spike_threshold,
    wigner_eigenvalue,
    wigner_overlap,
)
from karhunen.rmt._laws.marchenko_pastur import MarchenkoPastur
from karhunen.rmt._laws.tracy_widom import TracyWidom
from karhunen.rmt._rank.select import RankSelection, select_rank
from karhunen.rmt._simulation.model import SpikedModel
from karhunen.rmt._simulation.phase import (
    PhaseDiagram,
    PhaseTransition,
    phase_diagram,
    phase_transition,
)
from karhunen.rmt._simulation.simulate import (
    SpikedDraws,
    SpikedSample,
    sample_spiked,
    simulate_spiked,
    simulate_wigner,
)

__all__ = [
    "MarchenkoPastur",
    "PhaseDiagram",
    "PhaseTransition",
    "RankSelection",
    "Semicircle",
    "SpikedDraws",
    "SpikedModel",
    "SpikedSample",
    "TracyWidom",
    "denoise",
    "phase_diagram",
    "phase_transition",
    "sample_spiked",
    "select_rank",
    "shrink_covariance",
    "simulate_spiked",
    "simulate_wigner",
    "spike_eigenvalue",
    "spike_fluctuation",
    "spike_left_overlap",
    "spike_overlap",
    "spike_strength",
    "spike_threshold",
    "wigner_eigenvalue",
    "wigner_overlap",
]
