"""The libraries of the `cli` extra, each imported only for a format that needs it."""

import importlib
import sys
from typing import Any


def import_optional(name: str, purpose: str) -> Any:
    """Import the module `name`, or raise an error that says how to install it."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        remedy = "Install karhunen with its 'cli' extra"
        if name.startswith(("anndata", "h5py")) and sys.version_info >= (3, 15):
            remedy += " on Python 3.14: h5py, which HDF5 and AnnData need, has no later wheel"
        raise ImportError(f"{purpose} needs {error.name}. {remedy}.") from None
