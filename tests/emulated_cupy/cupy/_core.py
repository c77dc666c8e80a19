"""The compute type of float32 products. As in CuPy, CUPY_TF32=1 selects TF32 at import."""

import os
from types import SimpleNamespace

_routines_linalg = SimpleNamespace(COMPUTE_TYPE_DEFAULT=1, COMPUTE_TYPE_TF32=7)
_compute_types = {"float32": 7 if os.environ.get("CUPY_TF32") == "1" else 1}


def get_compute_type(dtype):
    return _compute_types[dtype.__name__]


def set_compute_type(dtype, compute_type):
    _compute_types[dtype.__name__] = compute_type
