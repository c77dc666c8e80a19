import numpy as np
import pytest
from scipy import sparse

from karhunen import config_context
from karhunen._data.inputs import as_rows
from karhunen._data.sparse import CompressedRows

N, D = 9000, 200


def make_ragged_matrix(rng):
    """Rows of many lengths, some of them empty, with each column's entries split and unsorted."""
    lengths = rng.geometric(0.5, N) - 1
    lengths[17] = 3 * D
    starts = np.r_[0, lengths.cumsum()]
    parts = rng.lognormal(size=starts[-1]), rng.integers(1, D, starts[-1]), starts
    return sparse.csr_array(parts, shape=(N, D))


def make_matrix_with_full_columns(rng):
    X = make_ragged_matrix(rng).toarray()
    X[:, 3] = 1e8 + rng.standard_normal(N)
    X[:, 9] = 0.1
    return sparse.csr_array(X)


def make_dominant_weights(rng):
    return np.where(np.arange(N) == 17, 1e9, rng.random(N))


@pytest.mark.parametrize("make", [make_ragged_matrix, make_matrix_with_full_columns])
@pytest.mark.parametrize(
    "weigh", [lambda rng: None, make_dominant_weights], ids=["plain", "weighted"]
)
@pytest.mark.parametrize("t", [0, 2])
@pytest.mark.parametrize("budget", [2**21, 2**30])
def test_moments_make_no_block_dense(monkeypatch, rng, make, weigh, t, budget):
    X, Y, weights = make(rng), 50 + rng.standard_normal((N, t)), weigh(rng)
    given = X.indices.copy()
    both = np.c_[X.toarray(), Y]
    shifted = both - both[17]
    offset = np.average(shifted, 0, weights)
    own = np.ones(N) if weights is None else weights
    expected = (own * (shifted - offset).T) @ (shifted - offset)

    monkeypatch.delattr(CompressedRows, "read_block")
    with config_context(memory_budget=budget):
        actual = (as_rows(X).concat_columns(as_rows(Y)) if t else as_rows(X)).compute_moments(
            weights
        )
    norms = np.sqrt(expected.diagonal())
    assert (np.abs(actual.scatter - expected) <= 1e-12 * np.outer(norms, norms)).all()
    np.testing.assert_allclose(actual.mean, both[17] + offset, rtol=1e-12, atol=1e-10)
    assert actual.count == pytest.approx(own.sum())
    np.testing.assert_array_equal(X.indices, given)
