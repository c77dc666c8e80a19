"""cuRAND's generator. The numbers are NumPy's, so only their law is that of a card."""

import numpy as np

from cupy import counters
from cupy._array import launch, result
from cupy.cuda.runtime import current


class RandomState:
    def __init__(self, seed=None):
        self._generator = np.random.Generator(np.random.SFC64(seed))
        self._device = current.device
        counters.record("RandomState", launches=1, syncs=1)  # cuRAND allocates and seeds its state.

    def standard_normal(self, size=None, dtype=float):
        return self._draw("standard_normal", self._generator.standard_normal, size, dtype)

    def random_sample(self, size=None, dtype=float):
        draws = self._draw("random_sample", self._generator.random, size, dtype)
        launch("random_sample", draws, draws)  # CuPy then maps cuRAND's (0, 1] to [0, 1).
        return draws

    def _draw(self, name, sampler, size, dtype):
        if current.device != self._device:
            raise ValueError(f"The generator of device {self._device} is used on another device.")
        draws = result(sampler(size, dtype=dtype))
        launch(name, draws)
        return draws
