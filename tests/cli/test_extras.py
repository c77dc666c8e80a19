"""The error for a missing library names the Python version only when that is the cause."""

import sys
from types import SimpleNamespace

import pytest

from karhunen.cli import _extras


@pytest.mark.parametrize(
    ("module", "version", "names_python"),
    [
        ("h5py", (3, 15), True),
        ("anndata.io", (3, 15), True),
        ("zarr", (3, 15), False),
        ("h5py", (3, 14), False),
    ],
)
def test_hdf5_and_anndata_need_python_3_14(monkeypatch, module, version, names_python):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setattr(_extras, "sys", SimpleNamespace(version_info=version))
    with pytest.raises(ImportError, match="Install karhunen with its 'cli' extra") as error:
        _extras.import_optional(module, "The file")
    assert ("Python 3.14" in str(error.value)) == names_python
