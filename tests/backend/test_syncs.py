"""The host waits for the device a number of times that does not depend on the blocks."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pytest
import reference as ref
from backend.workloads import WORKLOADS

import karhunen
from karhunen import KernelPCA, NystromKernelPCA, config_context
from karhunen._data.rows import Rows
from karhunen.linalg import randomized_svd, thin_svd


def find_subclasses(cls):
    return {cls}.union(*map(find_subclasses, cls.__subclasses__()))


@pytest.fixture
def reads(monkeypatch):
    """The starts of the blocks that are read, by the lengths of their source and of the block."""
    starts = defaultdict(set)

    def make_spy(read):
        def spy(rows, span):
            starts[len(rows), span.stop - span.start].add(span.start)
            return read(rows, span)

        return spy

    for cls in find_subclasses(Rows):
        if "read_block" in vars(cls):
            monkeypatch.setattr(cls, "read_block", make_spy(cls.read_block))
    return starts


class Fit(NamedTuple):
    blocks: int  # The most that a pass over X takes.
    waits: int
    eigendecompositions: int


def measured(gpu, reads, workload, X, y):
    X, y = gpu.to_device(X), gpu.to_device(y)
    reads.clear()
    operations = []
    with (
        config_context(memory_budget=workload.budget),
        gpu.counters.observe_operations(
            lambda operation, amounts: operations.append((operation, amounts))
        ),
    ):
        (workload.fit_transform if hasattr(workload.model, "transform") else workload.fit)(X, y)
    return Fit(
        max(len(starts) for (length, _), starts in reads.items() if length == len(X)),
        sum(a.get("syncs", 0) + a.get("blocking_uploads", 0) for _, a in operations),
        sum(operation.endswith("eigh") for operation, _ in operations),
    )


def test_every_estimator_has_a_workload():
    public = (getattr(karhunen, name) for name in karhunen.__all__)
    estimators = {thing for thing in public if hasattr(thing, "fit")}
    assert estimators == {type(workload.model) for workload in WORKLOADS.values()}


@pytest.mark.parametrize("name", WORKLOADS)
def test_syncs_do_not_grow_with_the_blocks(gpu, reads, name):
    workload = WORKLOADS[name]
    if workload.is_pairwise:
        sizes = workload.make_data(1100, 4), workload.make_data(2200, 4)
    else:  # Repeated rows have the same covariance, so an iteration takes the same steps.
        data = workload.make_data(1536, 28)
        sizes = data, [np.concatenate([x] * 3) for x in data]
    small, large = (measured(gpu, reads, workload, *data) for data in sizes)
    assert small.blocks >= 3
    assert large.blocks >= 2 * small.blocks
    allowed = small.waits
    if workload.is_pairwise and large.eigendecompositions > small.eigendecompositions:
        # Lanczos may take more steps on the larger matrix, and each ends in an eigendecomposition.
        allowed *= large.eigendecompositions / small.eigendecompositions
    assert large.waits <= allowed


@pytest.mark.parametrize(
    ("call", "n", "launches", "syncs"),
    [
        (
            NystromKernelPCA(
                5, n_landmarks=400, landmarks="uniform", eigen_solver="lanczos", random_state=0
            ).fit_transform,
            100_000,
            1400,
            60,
        ),
        (KernelPCA(5).fit_transform, 9000, 2000, 90),
        (lambda X: randomized_svd(X, 5), 200_000, 200, 15),
        (thin_svd, 200_000, 200, 15),
    ],
    ids=["nystrom", "exact", "randomized_svd", "thin_svd"],
)
def test_work_that_fits_one_tile_takes_few_launches_and_syncs(gpu, rng, call, n, launches, syncs):
    counts = gpu.count_operations(
        call, gpu.to_device(ref.draw_clusters(rng, n, 24).astype(np.float32))
    )
    assert 0 < counts["launches"] <= launches
    assert 0 < counts["syncs"] <= syncs
    assert counts["downloaded"] <= 8 * 1100  # Only the indices of a sample.
