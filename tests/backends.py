"""Putting test data on a backend, and getting results back with their type and device checked."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import ClassVar

import numpy as np

import karhunen
from karhunen._backend import get_backend, get_backend_by_name

CPU_BACKENDS = ("numpy", "torch", "strict")
EMULATION_DIRECTORY = str(Path(__file__).with_name("emulated_cupy"))


def detect_backends():
    tool = shutil.which("nvidia-smi")
    has_gpu = tool and b"GPU" in subprocess.run([tool, "-L"], capture_output=True).stdout
    return [*CPU_BACKENDS, "cupy", "torch:cuda"] if has_gpu else CPU_BACKENDS


def emulate_cupy():
    """Make `import cupy` give the emulation, in this process and in those that it starts."""
    if "cupy" in sys.modules and not sys.modules["cupy"].__file__.startswith(EMULATION_DIRECTORY):
        raise ValueError(
            "The emulation of CuPy needs a process that has not imported the real one."
        )
    if sys.path[0] != EMULATION_DIRECTORY:
        sys.path.insert(0, EMULATION_DIRECTORY)
        inherited = filter(None, [os.environ.get("PYTHONPATH")])
        os.environ["PYTHONPATH"] = os.pathsep.join([EMULATION_DIRECTORY, *inherited])


def create_backend_fixtures(labels):
    """The backends with these labels, which must be able to share a process."""
    if any(label.startswith("emulated-") for label in labels):
        if real := [label for label in labels if label.startswith(("cupy", "torch:cuda"))]:
            raise ValueError(f"The emulation of CuPy cannot share a run with {real[0]}.")
        emulate_cupy()
    return [BackendFixture(label) for label in labels]


class BackendFixture:
    """A backend by label.

    "strict" is array-api-strict on a device that is not its default. "emulated-cupy" and
    "emulated-cupy:1" are the two devices of tests/emulated_cupy, whose `name` is the one that
    karhunen knows: "cupy" or "cupy:1".
    """

    _inputs: ClassVar[list] = []

    def __init__(self, label):
        self.label = label
        self.name = name = label.removeprefix("emulated-")
        self.is_emulated = name != label
        if name == "strict":
            import array_api_strict as xp

            self.backend = get_backend(xp.zeros(1, device=xp.Device("device1")))
        else:
            self.backend = get_backend_by_name(name)

    def to_device(self, x, dtype=None):
        original = np.array(x, dtype=dtype)
        copy = original.copy()
        copy.flags.writeable = False
        array = karhunen.asarray(copy, self.backend)
        self._inputs.append((array, original))
        return array

    def to_numpy(self, x, dtype=None):
        """A result as float64 on the host, having checked where it was and its dtype."""
        assert get_backend(x) == self.backend
        host = karhunen.asarray(x, "numpy")
        assert dtype is None or host.dtype == dtype
        return host.astype(np.float64)

    @classmethod
    def check_inputs(cls):
        inputs, cls._inputs = cls._inputs, []
        for array, original in inputs:
            np.testing.assert_array_equal(karhunen.asarray(array, "numpy"), original)
