"""PCA and its family on NumPy, Torch and CuPy."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from karhunen import bench, linalg, plot, rmt  # noqa: F401
    from karhunen._backend import asarray
    from karhunen._data.inputs import stream
    from karhunen._execution.budget import config_context
    from karhunen._storage import load, save
    from karhunen.kernel_pca import KernelPCA, NystromKernelPCA
    from karhunen.latent import FactorAnalysis, HeywoodWarning, ProbabilisticPCA
    from karhunen.linalg import ConvergenceError
    from karhunen.manifold import TSNE, ClassicalMDS, Isomap
    from karhunen.pca import PCA
    from karhunen.random_features import (
        GaussianRandomProjection,
        RandomFourierFeatures,
        SparseRandomProjection,
    )
    from karhunen.regression import PCR, PLSRegression, Ridge
    from karhunen.rmt import (
        phase_diagram,
        phase_transition,
        sample_spiked,
        select_rank,
        simulate_spiked,
        simulate_wigner,
    )

__version__ = "0.2.0"

__all__ = [
    "PCA",
    "PCR",
    "TSNE",
    "ClassicalMDS",
    "ConvergenceError",
    "FactorAnalysis",
    "GaussianRandomProjection",
    "HeywoodWarning",
    "Isomap",
    "KernelPCA",
    "NystromKernelPCA",
    "PLSRegression",
    "ProbabilisticPCA",
    "RandomFourierFeatures",
    "Ridge",
    "SparseRandomProjection",
    "asarray",
    "config_context",
    "linalg",
    "load",
    "phase_diagram",
    "phase_transition",
    "rmt",
    "sample_spiked",
    "save",
    "select_rank",
    "simulate_spiked",
    "simulate_wigner",
    "stream",
]

# Names are imported on first use, because scikit-learn alone takes a second to load.
_MODULE_BY_NAME = {
    name: module_name
    for module_name, names in {
        "_backend": "asarray",
        "latent": "FactorAnalysis HeywoodWarning ProbabilisticPCA",
        "linalg": "ConvergenceError",
        "pca": "PCA",
        "manifold": "ClassicalMDS Isomap TSNE",
        "kernel_pca": "KernelPCA NystromKernelPCA",
        "random_features": "GaussianRandomProjection RandomFourierFeatures SparseRandomProjection",
        "regression": "PCR PLSRegression Ridge",
        "rmt": (
            "phase_diagram phase_transition sample_spiked select_rank simulate_spiked "
            "simulate_wigner"
        ),
        "_execution.budget": "config_context",
        "_data.inputs": "stream",
        "_storage": "load save",
    }.items()
    for name in names.split()
}


def __getattr__(name: str) -> Any:
    if name in _MODULE_BY_NAME:
        return getattr(importlib.import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
    if name in (*__all__, "bench", "plot"):  # `import *` must not need matplotlib.
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
