"""Models and results in files. docs/file-format.md describes the format."""

from karhunen._storage.archive import CORRUPTION_ERRORS
from karhunen._storage.models import FORMAT, load, save

__all__ = ["CORRUPTION_ERRORS", "FORMAT", "load", "save"]
