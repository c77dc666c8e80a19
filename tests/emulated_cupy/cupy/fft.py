"""cuFFT's routines. NumPy's keep float32 in float32."""

import numpy as _np

from cupy import _routines

globals().update(_routines.namespace("cupy.fft", _np.fft, {}))
