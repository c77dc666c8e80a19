"""The container: one .npz file with a JSON description, and the arrays that it names."""

import json
import math
import os
import tokenize
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from karhunen._files import write_atomically
from karhunen._storage.records import MALFORMED_DATA_ERRORS

CORRUPTION_ERRORS = (
    *MALFORMED_DATA_ERRORS,
    EOFError,
    OSError,
    RuntimeError,
    SyntaxError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)
"""What reading a damaged .npy or .npz file raises. NumPy parses an array's header as Python."""

_DESCRIPTION_MEMBER = "karhunen"
_HEADER_READERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}
_MAX_COMPRESSION_RATIO = 1032  # The limit of deflate, for a file that a user has compressed.


def write_archive(path: Path, description: Any, arrays: Mapping[str, NDArray[Any]]) -> None:
    """The file appears only once it is whole."""
    text = json.dumps(description, allow_nan=False)
    members = {_DESCRIPTION_MEMBER: np.frombuffer(text.encode(), np.uint8), **arrays}
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, allow_pickle=False, **members)


class Archive:
    """Reads an open .npz file, and allocates no more for a member than the file can hold."""

    def __init__(self, file: BinaryIO) -> None:
        self._file_bytes = os.fstat(file.fileno()).st_size
        self._zip = zipfile.ZipFile(file)
        self._arrays: dict[str, NDArray[Any]] = {}

    def read_description(self) -> Any:
        """The parsed JSON, or None for an .npz file from elsewhere."""
        if f"{_DESCRIPTION_MEMBER}.npy" not in self._zip.namelist():
            return None
        return json.loads(self.get_array(_DESCRIPTION_MEMBER).tobytes())

    def get_array(self, name: str) -> NDArray[Any]:
        """A member is read once, so that the fields that shared an array share it again."""
        if name not in self._arrays:
            self._arrays[name] = self._read_member(name)
        return self._arrays[name]

    def _read_member(self, name: str) -> NDArray[Any]:
        entry = self._zip.getinfo(f"{name}.npy")
        compression = 1 if entry.compress_type == zipfile.ZIP_STORED else _MAX_COMPRESSION_RATIO
        max_bytes = min(entry.file_size, compression * self._file_bytes)
        with self._zip.open(entry) as member:
            shape, _, dtype = _HEADER_READERS[npy.read_magic(member)](member)
            if min(shape, default=0) < 0 or math.prod(shape) * max(1, dtype.itemsize) > max_bytes:
                raise ValueError(
                    f"the member {name!r} declares the shape {shape}, and holds at most "
                    f"{max_bytes:,} bytes"
                )
            member.seek(0)
            array: NDArray[Any] = npy.read_array(member, allow_pickle=False)
            # `zipfile` verifies the CRC only at the end of a member, which a damaged header can
            # keep `read_array` from reaching.
            if member.read(1):
                raise ValueError(f"the member {name!r} is longer than its header declares")
        return array
