"""Gaussian latent-variable models."""

from karhunen.latent._factor_analysis import FactorAnalysis, HeywoodWarning
from karhunen.latent._probabilistic_pca import ProbabilisticPCA

__all__ = ["FactorAnalysis", "HeywoodWarning", "ProbabilisticPCA"]
