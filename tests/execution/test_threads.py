"""Our own threads. What a call leaves behind is tested in backend/test_process_settings.py."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import numpy as np
import pytest
import reference as ref
from settings_scenarios import call_on_another_thread
from threadpoolctl import ThreadpoolController

from karhunen import KernelPCA, NystromKernelPCA
from karhunen._backend import blas
from karhunen._data.inputs import as_rows
from karhunen._execution.executor import enter_execution_context

BLAS = ThreadpoolController().select(user_api="blas")


@pytest.fixture(autouse=True)
def _three_threads():
    with BLAS.limit(limits=3):
        yield


def get_blas_thread_counts():
    return {library.num_threads for library in BLAS.lib_controllers}


def run_on_worker(process_block):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(copy_context().run, process_block).result()


@pytest.mark.parametrize(
    ("model", "parameters", "n_rows"),
    [(NystromKernelPCA, {"n_landmarks": 100}, 12_000), (KernelPCA, {}, 1500)],
)
def test_concurrent_fits_agree(rng, model, parameters, n_rows):
    X = ref.draw_clusters(rng, n_rows, 12)

    def compute_scores(_=None):
        return model(3, random_state=0, **parameters).fit_transform(X)

    with call_on_another_thread():  # BLAS stays held: on a busy machine its threads only spin.
        expected = compute_scores()
        np.testing.assert_array_equal(compute_scores(), expected)
        with ThreadPoolExecutor(3) as pool:
            for actual in pool.map(compute_scores, range(3)):
                ref.assert_rounding(actual, expected, np.float64)
    assert get_blas_thread_counts() == {3}
    with BLAS.limit(limits=1):
        ref.assert_rounding(compute_scores(), expected, np.float64)


@pytest.mark.parametrize("limit", [1, 3])
def test_our_threads_follow_the_limit_on_blas(limit):
    rows = as_rows(np.broadcast_to(1.0, (50_000, 100)))
    with BLAS.limit(limits=limit), enter_execution_context(rows.backend, "test"):
        together = threading.Barrier(limit, timeout=20)

        def get_thread_ids(_, span):
            if span.start < limit * (span.stop - span.start):
                together.wait()
            return {threading.get_ident()}

        assert len(rows.reduce_blocks(get_thread_ids, set.union)) == limit


@pytest.mark.parametrize(("n", "blocks", "given"), [(50, 1, 1), (8000, 1, 3), (20_000, 3, 3)])
def test_a_wide_covariance_gets_blas_threads_unless_it_is_small(n, blocks, given):
    rows = as_rows(np.broadcast_to(np.float32(1), (n, 2000)))
    with enter_execution_context(rows.backend, "test"):
        actual = rows.reduce_blocks(
            lambda *_: [get_blas_thread_counts()], list.__add__, summary_bytes=8 * 2000**2
        )
    assert actual == [{given}] * blocks


@pytest.mark.parametrize("failing", [0, 1])
def test_an_interrupt_in_any_worker_stops_the_pass_and_restores_blas(failing):
    rows, done = as_rows(np.broadcast_to(1.0, (5_000_000, 100))), []

    def process_block(block, span):
        if span.start == failing * len(block):
            raise KeyboardInterrupt
        done.append(block.sum())
        return 0

    with pytest.raises(KeyboardInterrupt), enter_execution_context(rows.backend, "test"):
        rows.reduce_blocks(process_block)
    assert len(done) < 300  # of 1221
    assert get_blas_thread_counts() == {3}


@pytest.mark.parametrize(("count", "given"), [(None, 3), (1, 1), (2, 2), (8, 3)])
def test_released_gives_blas_a_count_that_nested_blocks_keep(count, given):
    def read_nested_counts():
        with blas.limit_blas_threads(), blas.restore_blas_threads():
            return get_blas_thread_counts(), blas.get_available_threads()

    with blas.limit_blas_threads():
        with blas.restore_blas_threads(count):
            assert read_nested_counts() == run_on_worker(read_nested_counts) == ({given}, 3)
        assert (get_blas_thread_counts(), blas.get_available_threads()) == ({1}, 3)
    assert (get_blas_thread_counts(), blas.get_available_threads()) == ({3}, 3)


def test_released_does_nothing_on_a_worker_or_outside_a_call():
    def read_restored_counts():
        with blas.limit_blas_threads(), blas.restore_blas_threads(2):
            return get_blas_thread_counts()

    with blas.limit_blas_threads():
        assert run_on_worker(read_restored_counts) == {1}
    with blas.restore_blas_threads(2):
        assert get_blas_thread_counts() == {3}


def test_released_waits_for_another_call():
    with blas.limit_blas_threads(), blas.restore_blas_threads():
        with call_on_another_thread():
            assert get_blas_thread_counts() == {1}
        assert get_blas_thread_counts() == {3}
