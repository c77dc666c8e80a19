"""Work on a tile reads and writes it only a few times, and in the order that is fast."""

import numpy as np
import pytest
import reference as ref
from backend.workloads import WORKLOADS

from karhunen import Isomap, NystromKernelPCA, config_context


def test_the_laplacian_kernel_moves_at_most_twice_the_memory_of_rbf(gpu, rng):
    # With many more rows than landmarks, tiles make up nearly all the traffic, as on a card.
    X = gpu.to_device(ref.draw_clusters(rng, 20_000, 32).astype(np.float32))

    def measure_traffic(kernel):
        model = NystromKernelPCA(5, n_landmarks=256, kernel=kernel, random_state=0)
        return gpu.count_operations(model.fit_transform, X)["traffic"]

    assert measure_traffic("laplacian") <= 2 * measure_traffic("rbf")


@pytest.mark.parametrize("name", [n for n, w in WORKLOADS.items() if not w.is_pairwise])
def test_fortran_order_adds_no_reduction_that_misses_cub(cupy_gpu, monkeypatch, name):
    """A block of the rows of a Fortran-ordered array is contiguous in neither order."""
    monkeypatch.setattr("cupy._routines.LARGE_ENTRIES", 1024)  # Blocks are small here.
    workload = WORKLOADS[name]
    X, y = workload.make_data(768, 28)

    def misses(order):
        with config_context(memory_budget=workload.budget):
            counts = cupy_gpu.count_operations(
                workload.fit, cupy_gpu.to_device(np.asarray(X, order=order)), y
            )
        return counts["strided_reductions"]

    assert misses("F") <= misses("C")


def test_nearest_neighbours_are_found_without_sorting_all_distances(cupy_gpu, rng):
    n = 1000
    X = cupy_gpu.to_device(rng.standard_normal((n, 4), np.float32))
    assert (
        cupy_gpu.count_operations(Isomap(n_neighbors=10, n_landmarks=32).fit, X)["sorted"]
        < n * n / 10
    )
