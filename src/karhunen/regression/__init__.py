"""Linear regression on components, with whole paths and their cross-validation from one pass."""

from karhunen.regression._pcr import PCR
from karhunen.regression._pls import PLSRegression
from karhunen.regression._ridge import Ridge

__all__ = ["PCR", "PLSRegression", "Ridge"]
