"""Locks are released after KeyboardInterrupt, and an undetected BLAS still gets every core."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import joblib
import numpy as np
import pytest

from karhunen._backend import blas
from karhunen._backend.override import SharedOverride, call_with_lock
from karhunen._data import store
from karhunen._execution import executor


def create_override_case():
    override = SharedOverride(lambda: 0, lambda value: None, lambda original, requests: 1)

    def make_request():
        with override.apply_request(1):
            override.get_original()

    return override._lock, make_request


def create_store_case():
    source = store.Store(np.ones((4, 3)), "X")
    return store._READ_LOCK, lambda: source.read_rows(slice(0, 2))


def create_progress_case():
    bar = executor.Progress("test", "rows", delay=1000)
    return bar._lock, lambda: bar.advance_by(1)


def is_unlocked(lock):
    if is_acquired := lock.acquire(blocking=False):
        lock.release()
    return is_acquired


@pytest.mark.parametrize(
    "create_case", [create_override_case, create_store_case, create_progress_case]
)
def test_no_interrupt_leaves_a_lock_held(create_case):
    """Python runs signal handlers when a function starts and when a built-in returns."""
    lock, call = create_case()

    def raise_interrupt(frame, event, _):
        if event in ("call", "c_return") and next(events) == event_index:
            raise KeyboardInterrupt

    with ThreadPoolExecutor(1) as other_thread:
        for event_index in count():
            events = count()
            try:
                sys.setprofile(raise_interrupt)
                call()
                sys.setprofile(None)
            except KeyboardInterrupt:
                assert other_thread.submit(is_unlocked, lock).result(), event_index
            else:
                break
    assert event_index > 3


def test_an_interrupt_while_waiting_for_the_lock_propagates():
    class InterruptedLock:
        release = threading.RLock().release

        def acquire(self):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        call_with_lock(InterruptedLock(), list)


@pytest.mark.parametrize(("limit", "expected"), [("", 8), ("3", 3), ("64", 8), ("0", 8), ("a", 8)])
def test_an_undetected_blas_uses_every_allowed_core(monkeypatch, limit, expected):
    monkeypatch.setattr(joblib, "cpu_count", lambda: 8)
    monkeypatch.setattr(blas, "_OMP_NUM_THREADS", limit)
    monkeypatch.setattr(blas, "_get_libraries", lambda per_thread: [])
    monkeypatch.setattr(blas, "_find_numpy_library_indices", list)
    monkeypatch.setattr(blas, "_count_cores", blas._count_cores.__wrapped__)
    monkeypatch.setattr(blas._THREAD_COUNT_OVERRIDE, "get_original", list)
    assert blas.get_available_threads() == expected
