"""Limit BLAS to one thread during a call, so that the worker threads can use the cores.

NumPy's elementwise functions use one thread, so whole blocks are the better unit of work. And
after each threaded product BLAS's idle threads spin for about 0.1 s, on the workers' cores.
"""

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path
from threading import get_ident
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import ThreadpoolController

from karhunen._backend.override import SharedOverride, safe_contextmanager


class _BlasLibrary(NamedTuple):
    """One loaded BLAS, and the functions that read and write its thread count."""

    path: str
    get_thread_count: Callable[[], int]
    set_thread_count: Callable[[int], object]
    per_thread: bool


class _CallState(NamedTuple):
    """The call that is running, and the threads that each of its BLAS routines is to use."""

    thread_id: int
    available_threads: int
    blas_threads: int = 1
    is_restored: bool = False


_CALL_STATE: ContextVar[_CallState | None] = ContextVar("karhunen.blas", default=None)
_OMP_NUM_THREADS = os.environ.get("OMP_NUM_THREADS", "")  # Like BLAS, read it only on import.


def get_available_threads() -> int:
    """Return BLAS's thread limit, which OMP_NUM_THREADS, threadpoolctl and joblib set.

    It is the same inside a call, outside one, and while another thread's call limits BLAS.
    """
    call = _CALL_STATE.get()
    if call is not None:
        return call.available_threads
    # Prefer NumPy's count: SciPy's BLAS may have been loaded later, under other limits. Dask's
    # LocalCluster, for example, leaves OMP_NUM_THREADS=1 in the environment of its parent.
    local_counts = _read_thread_counts(_get_libraries(per_thread=True))
    counts = _THREAD_COUNT_OVERRIDE.get_original() + local_counts
    numpy_counts = [counts[index] for index in _find_numpy_library_indices()]
    return min(numpy_counts or counts or [_count_cores()])


def limit_blas_threads() -> AbstractContextManager[None]:
    """Limit BLAS to one thread. Inside a call that does so already, it keeps that call's count.

    A worker thread that runs in a copy of the call's context enters this too, because some
    libraries have a count for each thread.
    """
    call = _CALL_STATE.get()
    if call is None:
        return _enter_call_state(_CallState(get_ident(), get_available_threads()))
    return nullcontext() if call.thread_id == get_ident() else _limit_this_thread(call.blas_threads)


def restore_blas_threads(count: int | None = None) -> AbstractContextManager[None]:
    """Give BLAS `count` threads, or all that it is allowed, unless another call limits it.

    It has no effect outside a call, when nested, or on a worker thread.
    """
    call = _CALL_STATE.get()
    if call is None or call.is_restored or call.thread_id != get_ident():
        return nullcontext()
    count = call.available_threads if count is None else min(count, call.available_threads)
    return _enter_call_state(call._replace(blas_threads=count, is_restored=True))


@safe_contextmanager
def _enter_call_state(call: _CallState) -> Iterator[None]:
    outer = _CALL_STATE.get()
    with (
        _THREAD_COUNT_OVERRIDE.apply_request(call.blas_threads),
        _limit_this_thread(call.blas_threads),
    ):
        try:
            _CALL_STATE.set(call)  # Ctrl-C could lose a token before it was stored.
            yield
        finally:
            _CALL_STATE.set(outer)


def _limit_this_thread(count: int) -> AbstractContextManager[None]:
    libraries = _get_libraries(per_thread=True)
    return _limit_libraries(libraries, count) if libraries else nullcontext()


@safe_contextmanager
def _limit_libraries(libraries: list[_BlasLibrary], count: int) -> Iterator[None]:
    original = _read_thread_counts(libraries)
    try:
        _write_thread_counts(libraries, [count] * len(libraries))
        yield
    finally:
        try:
            _write_thread_counts(libraries, original)
        except BaseException:  # Ctrl-C arrived part of the way through.
            _write_thread_counts(libraries, original)
            raise


@cache
def _count_cores() -> int:
    """Return the thread count for a BLAS that threadpoolctl cannot see, such as Accelerate."""
    import joblib

    core_count = int(joblib.cpu_count())  # It respects CPU affinity and container quotas.
    limit = int(_OMP_NUM_THREADS) if _OMP_NUM_THREADS.isdecimal() else 0
    return min(limit or core_count, core_count)


@cache
def _find_numpy_library_indices() -> list[int]:
    """Return the indices of the libraries in NumPy's wheel, in numpy.libs or numpy/.dylibs."""
    package = str(Path(np.__file__).resolve().parent)
    libraries = _get_libraries(per_thread=False) + _get_libraries(per_thread=True)
    return [index for index, library in enumerate(libraries) if library.path.startswith(package)]


@cache
def _get_libraries(*, per_thread: bool) -> list[_BlasLibrary]:
    return [library for library in _find_libraries() if library.per_thread == per_thread]


@cache
def _find_libraries() -> list[_BlasLibrary]:
    _load_scipy_blas()
    controllers = ThreadpoolController().select(user_api="blas").lib_controllers
    return [_describe_library(controller) for controller in controllers]


def _load_scipy_blas() -> None:
    """Load SciPy's BLAS, because threadpoolctl finds only loaded libraries.

    Importing scipy.linalg would add 0.2 s to the first call. Loading the file of SciPy's public
    BLAS module loads only the library that it links to.
    """
    import scipy

    spec = PathFinder.find_spec("cython_blas", [str(Path(scipy.__file__).with_name("linalg"))])
    if spec is None or spec.origin is None:  # An editable install keeps its modules elsewhere.
        import scipy.linalg
    else:
        ctypes.CDLL(spec.origin)


def _describe_library(controller: Any) -> _BlasLibrary:
    path, dynlib, symbols = controller.filepath, controller.dynlib, controller.check_symbols
    if controller.internal_api != "openblas":
        # Newer versions of threadpoolctl set MKL's count for the calling thread only.
        per_thread = "MKL_Set_Num_Threads_Local" in symbols
        return _BlasLibrary(
            path, controller.get_num_threads, controller.set_num_threads, per_thread
        )
    if controller.threading_layer == "openmp" and hasattr(dynlib, "omp_set_num_threads"):
        return _BlasLibrary(path, dynlib.omp_get_max_threads, dynlib.omp_set_num_threads, True)
    # threadpoolctl 3.8 lets one thread at a time set OpenBLAS's count, and ignores the others.
    getter = next(name for name in symbols if hasattr(dynlib, name))
    setter = getter.replace("_get_", "_set_")
    return _BlasLibrary(path, getattr(dynlib, getter), getattr(dynlib, setter), False)


def _read_thread_counts(libraries: list[_BlasLibrary]) -> list[int]:
    return [library.get_thread_count() for library in libraries]


def _write_thread_counts(libraries: list[_BlasLibrary], counts: list[int]) -> None:
    for library, count in zip(libraries, counts, strict=True):
        library.set_thread_count(count)


_THREAD_COUNT_OVERRIDE: SharedOverride[list[int], int] = SharedOverride(
    read=lambda: _read_thread_counts(_get_libraries(per_thread=False)),
    write=lambda counts: _write_thread_counts(_get_libraries(per_thread=False), counts),
    choose=lambda original, requests: [min(requests)] * len(original),
)
