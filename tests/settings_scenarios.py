"""Programs that must leave the process's settings as they found them.

Run them as `python settings_scenarios.py numpy|torch SCENARIO...`, with no limit on threads.
SciPy is imported late, because the order in which libraries load is under test.
"""

import os
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import count

from threadpoolctl import ThreadpoolController

from karhunen._backend import HOST, get_backend
from karhunen._execution.executor import enter_execution_context


@cache
def get_blas_controller():
    import scipy.linalg  # noqa: F401

    return ThreadpoolController().select(user_api="blas")


class BlasThreads:
    backend = HOST

    def read_value(self):
        return [library.num_threads for library in get_blas_controller().lib_controllers]

    def is_overridden(self):
        return set(self.read_value()) == {1}


class TorchPrecision:
    def __init__(self):
        import torch

        self.torch = torch
        self.backend = get_backend(torch.ones(1))
        torch.set_float32_matmul_precision("medium")

    def read_value(self):
        engines = (self.torch.backends.cuda.matmul, self.torch.backends.mkldnn.matmul)
        return [self.torch.get_float32_matmul_precision(), *(e.fp32_precision for e in engines)]

    def is_overridden(self):
        return self.read_value() == ["highest", "ieee", "ieee"]


@contextmanager
def call_on_another_thread(backend=HOST):
    """Start a call, and give the function that ends it. Its thread lives on, as in a pool."""
    started, may_end = threading.Event(), threading.Event()

    def run_call():
        with enter_execution_context(backend, "test"):
            started.set()
            may_end.wait()

    def finish_call():
        may_end.set()
        future.result()

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(run_call)
        try:
            assert started.wait(60)
            yield finish_call
        finally:
            finish_call()


def assert_restored(scenario):
    def run_scenario(setting):
        before = setting.read_value()
        assert not setting.is_overridden()
        scenario(setting)
        assert setting.read_value() == before, f"{scenario.__name__} left {setting.read_value()}"

    return run_scenario


@assert_restored
def overlapping_calls(setting):
    with (
        call_on_another_thread(setting.backend) as end_first,
        call_on_another_thread(setting.backend) as end_second,
    ):
        end_first()
        assert setting.is_overridden()
        end_second()


@assert_restored
def fork_during_another_call(setting):
    before = setting.read_value()
    with call_on_another_thread(setting.backend):
        child = os.fork()
        if child == 0:
            passed = False
            try:
                restored = setting.read_value() == before
                with enter_execution_context(setting.backend, "test"):
                    overridden = setting.is_overridden()
                passed = restored and overridden and setting.read_value() == before
            finally:
                os._exit(0 if passed else 1)
        assert os.waitpid(child, 0)[1] == 0
        assert setting.is_overridden()


@assert_restored
def interrupt_at_every_moment(setting):
    """Python handles a signal as a function starts or resumes, or as a built-in returns."""
    before = setting.read_value()

    def raise_interrupt(frame, event, _):
        if event in ("call", "c_return") and next(events) == event_index:
            raise KeyboardInterrupt

    def run_call():
        with (
            enter_execution_context(setting.backend, "test"),
            setting.backend.enable_library_threads(),
        ):
            pass

    run_call()
    for event_index in count():  # noqa: B007
        events = count()
        try:
            sys.setprofile(raise_interrupt)
            run_call()
            sys.setprofile(None)
        except KeyboardInterrupt:  # The traceback is still alive here, as it is in a notebook.
            assert setting.read_value() == before, traceback.format_exc()
        else:
            break
        with enter_execution_context(setting.backend, "test"):
            assert setting.is_overridden()
    assert next(events) <= event_index, "An interrupt was swallowed."


@assert_restored
def call_under_another_threads_limit(setting):
    with get_blas_controller().limit(limits=3):
        with call_on_another_thread():
            assert setting.is_overridden()
        assert set(setting.read_value()) == {3}


@assert_restored
def limit_that_ends_during_a_call(setting):
    with ExitStack() as limit:
        limit.enter_context(get_blas_controller().limit(limits=max(setting.read_value()) + 1))
        with call_on_another_thread():
            limit.close()


@assert_restored
def limit_after_a_call_on_another_thread(setting):
    with call_on_another_thread() as end:
        end()
        with get_blas_controller().limit(limits=1):
            assert setting.is_overridden()


def first_call_after_local_cluster(setting):
    """Dask's LocalCluster sets these for its workers, in the environment of their parent."""
    assert "scipy.linalg" not in sys.modules
    (numpy_blas,) = ThreadpoolController().select(user_api="blas").lib_controllers
    before = numpy_blas.num_threads
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")
    with enter_execution_context(HOST, "test"):
        assert HOST.profile.threads == before
        with HOST.enable_library_threads():
            assert set(setting.read_value()) == {before}
    assert numpy_blas.num_threads == before


def main(library, *scenarios):
    setting = {"numpy": BlasThreads, "torch": TorchPrecision}[library]()
    for name in scenarios:
        globals()[name](setting)


if __name__ == "__main__":
    main(*sys.argv[1:])
