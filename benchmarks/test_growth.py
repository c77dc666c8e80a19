"""Ten times the input costs no more than the method needs, with half as much again for caches."""

from functools import partial

import numpy as np
import pytest

from karhunen.bench import WORKLOADS

# The smaller number of rows, and the power of it that the cost follows.
COMPLEXITIES = {name: (workload.default_rows, 1) for name, workload in WORKLOADS.items()} | {
    "top_eigh": (1000, 2),
    "double_center": (1000, 2),
    "KernelPCA": (3000, 2),
    "ClassicalMDS": (1000, 2),
    "Isomap": (600, 2),
    "TSNE": (2000, 2),  # The neighbours are exact.
}


@pytest.mark.parametrize("name", COMPLEXITIES)
def test_growth(timer, name):
    (n, power), workload = COMPLEXITIES[name], WORKLOADS[name]
    small, large = (
        workload.make_spec(workload.make_data(m).astype(np.float32)) for m in (n, 10 * n)
    )
    timer.measure_karhunen(partial(small.call, *small.inputs), rounds=2)
    ratio = timer.measure_peer("ten times the rows", partial(large.call, *large.inputs), 1)
    assert ratio <= 1.5 * 10**power
