"""After overlapping calls, Ctrl-C or a fork, the process has the settings that it had.

A limit on threads around a test would hide a failure, so these run in a fresh process.
"""

import os
import subprocess
import sys

import joblib
import pytest
import settings_scenarios

ON_EVERY_BACKEND = ["overlapping_calls", "fork_during_another_call", "interrupt_at_every_moment"]
UNDER_LIMITS = [
    "call_under_another_threads_limit",
    "limit_that_ends_during_a_call",
    "limit_after_a_call_on_another_thread",
]


@pytest.mark.skipif(joblib.cpu_count() == 1, reason="BLAS has only one thread to lose.")
@pytest.mark.parametrize(
    ("library", "scenarios"),
    [
        pytest.param("numpy", ON_EVERY_BACKEND + UNDER_LIMITS, id="blas"),
        pytest.param("numpy", ["first_call_after_local_cluster"], id="blas-loaded-late"),
        pytest.param("torch", ON_EVERY_BACKEND, id="torch"),
    ],
)
def test_settings_are_restored(library, scenarios):
    environment = {k: v for k, v in os.environ.items() if not k.endswith("_NUM_THREADS")}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, settings_scenarios.__file__, library, *scenarios]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert process.returncode == 0, process.stderr
