import pickle
import tracemalloc

import numpy as np
import pytest
import reference as ref
import scipy.sparse

from karhunen import KernelPCA, NystromKernelPCA, config_context
from karhunen.linalg import double_center, randomized_svd, thin_svd, top_eigh

BUDGET = 24 * 2**20


def measure_scratch_bytes(call, X):
    """The peak, less what the result and the model still hold afterwards."""
    with config_context(memory_budget=BUDGET):
        tracemalloc.start()
        result = call(X)
        held, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    del result
    return peak - held


def make_nystrom(k=4, **arguments):
    return NystromKernelPCA(k, n_landmarks=300, random_state=0, **arguments)


@pytest.mark.parametrize(
    ("call", "shape"),
    [
        (make_nystrom().fit, (300_000, 32)),
        (make_nystrom().fit_transform, (60_000, 160)),
        (make_nystrom(150).fit_transform, (30_000, 8)),
        (make_nystrom(kernel="sigmoid").fit_transform, (30_000, 8)),
        (make_nystrom(landmarks="rpcholesky").fit_transform, (60_000, 8)),
        (make_nystrom().fit_transform, (1500, 6000)),
        (KernelPCA(4).fit_transform, (7000, 8)),
        (KernelPCA(4).fit_transform, (4000, 1000)),
        (thin_svd, (200_000, 50)),
        (thin_svd, (50, 200_000)),
        (lambda X: randomized_svd(X, 5), (30_000, 900)),
    ],
)
def test_a_memory_map_is_fitted_inside_the_budget(rng, tmp_path, call, shape):
    np.save(tmp_path / "X.npy", ref.draw_clusters(rng, *shape).astype(np.float32))
    assert measure_scratch_bytes(call, np.load(tmp_path / "X.npy", mmap_mode="r")) <= BUDGET


@pytest.mark.parametrize(
    "call", [double_center, lambda K: top_eigh(K, 3), KernelPCA(kernel="precomputed").fit]
)
def test_a_square_matrix_is_not_copied(rng, call):
    X = ref.draw_clusters(rng, 3500, 5).astype(np.float32)
    assert measure_scratch_bytes(call, X @ X.T) <= BUDGET


def test_columns_of_zeros_do_not_cost_a_copy(rng):
    X = rng.standard_normal((100_000, 60), np.float32) * (np.arange(60) % 7 > 0)
    assert measure_scratch_bytes(thin_svd, X) <= BUDGET


def test_preimages_fit_their_examples_to_the_budget(rng):
    assert (
        measure_scratch_bytes(
            make_nystrom(fit_inverse_transform=True).fit, ref.draw_clusters(rng, 5000, 6)
        )
        <= BUDGET
    )


def test_integers_are_promoted_block_by_block(rng):
    assert (
        measure_scratch_bytes(
            make_nystrom().fit, (20 * ref.draw_clusters(rng, 60_000, 100)).astype(np.int8)
        )
        <= BUDGET
    )


@pytest.mark.parametrize(
    "model", [make_nystrom(2, kernel="cosine"), KernelPCA(2, kernel="cosine")], ids=str
)
def test_sparse_input_is_never_densified_whole(model):
    X = scipy.sparse.random_array((700, 12_000), density=0.002, rng=0, format="csr")
    assert measure_scratch_bytes(model.fit, X) <= BUDGET
    assert len(pickle.dumps(model)) < BUDGET / 10


def test_settings_are_checked_and_restored():
    X = np.eye(300)
    with (
        config_context(memory_budget="9.8K"),
        pytest.raises(MemoryError, match=r"budget is 9\.8 KiB"),
    ):
        KernelPCA().fit(X)
    assert KernelPCA().fit(X).n_components_ == 2
    with (
        pytest.raises(ValueError, match="memory_budget='lots'"),
        config_context(memory_budget="lots"),
    ):
        pass
