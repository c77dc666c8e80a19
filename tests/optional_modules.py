"""h5py and anndata. On Python 3.15, where they cannot be installed, using one skips the test."""

import importlib
import sys

import pytest

HAS_HDF5 = sys.version_info < (3, 15)


def skip_without_hdf5():
    if not HAS_HDF5:
        pytest.skip("h5py and anndata require Python 3.14.")


class _MissingModule:
    def __getattr__(self, attribute):
        if attribute.startswith("_") or attribute == "pytestmark":  # Collection probes these.
            raise AttributeError(attribute)
        skip_without_hdf5()


anndata, h5py = (
    importlib.import_module(name) if HAS_HDF5 else _MissingModule() for name in ("anndata", "h5py")
)
