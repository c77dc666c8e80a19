"""A stream crosses the bus once if it fits on the device, or else overlaps with computation."""

import numpy as np
import pytest
import reference as ref
from backend.workloads import WORKLOADS

from karhunen import asarray, config_context, stream

CALLS = [
    (name, method)
    for name, workload in WORKLOADS.items()
    for method in ("fit", "fit_transform")
    if hasattr(workload.model, method)
]
# The others hold all the rows on the device, or a table of all their pairs.
ROW_BY_ROW = [name for name, workload in WORKLOADS.items() if not workload.is_pairwise]
ROW_BY_ROW.remove("nystrom-laplacian")  # It reads its rows as "nystrom" does, and is slow on a CPU.


@pytest.mark.parametrize(("name", "method"), CALLS)
def test_a_stream_that_fits_crosses_the_bus_once(gpu, name, method):
    workload = WORKLOADS[name]
    X, y = workload.make_data(*((60, 600) if workload.is_pairwise else (10_000, 32)))
    uploaded = gpu.count_operations(getattr(workload, method), stream(X, gpu.name), y)["uploaded"]
    assert uploaded <= 1.25 * X.nbytes  # The rest is y, samples of the rows and random starts.
    assert uploaded >= X.nbytes or method == "fit"  # A random map's fit need not read all of X.


@pytest.mark.parametrize("name", ROW_BY_ROW)
def test_a_stream_that_does_not_fit_is_copied_beside_the_work(gpu, name):
    workload = WORKLOADS[name]
    X, y = workload.make_data(workload.budget // 64, 32)  # Twice the budget.

    def outputs(rows):
        if hasattr(workload.model, "transform"):
            return workload.fit(rows, y).transform(rows)
        return workload.fit(rows, y).predict(rows)

    with config_context(memory_budget=workload.budget):
        with gpu.counters.count_operations() as counts:
            actual = outputs(stream(X, gpu.name))
        expected = outputs(gpu.to_device(X))
    ref.assert_rounding(asarray(actual, "numpy"), asarray(expected, "numpy"), np.float32)
    assert counts["uploaded"] >= X.nbytes
    assert counts["uploaded_async"] >= 0.85 * counts["uploaded"]
    # The first block of a pass has no computation to overlap with.
    assert counts["uploaded_overlapped"] >= 0.75 * counts["uploaded_async"]
