"""Half blocks meet the contract, also where an eigenvalue is repeated many times."""

import numpy as np
import pytest
from reference import TOL, assert_eigenvalues

from karhunen._execution.executor import enter_execution_context
from karhunen.linalg import _eigh
from karhunen.linalg._operators import Operator, OperatorCost, Product

N, K = 900, 50
J = np.arange(1.0, N + 1)
SPECTRA = {
    "power law": 1 / J,
    "spikes over a bulk": np.r_[np.linspace(30, 5, 20), np.linspace(2, 0.5, N - 20) ** 2 / 2],
    "45 copies": np.r_[np.full(45, 2.0), 1 / J[45:] ** 0.2 * 2 - 0.45],
    "32 copies among others": np.r_[9, 7, np.full(32, 3.0), 1 / J[: N - 34]],
    "a tight cluster": np.r_[1 + 1e-5 * J[:40], 0.5 / J[: N - 40]],
    "rank 10": np.r_[1 / J[:10], np.zeros(N - 10)],
}


class Diagonal(Operator):
    """It claims that each column is costly, and records the widths of its products."""

    def __init__(self, backend, values):
        super().__init__(backend, backend.xp.float64, N, OperatorCost(0, 1e13, 1e23))
        self.values = backend.asarray(values[:, None])
        self.widths = []

    def matmul(self, block):
        self.widths.append(block.shape[-1])
        return Product(self.values * block)

    def to_dense(self):
        raise AssertionError


def solve_spectrum(backend, values, dtype, k=K, **settings):
    operator = Diagonal(backend.backend, values)
    solver = _eigh.EigenSolver(TOL[dtype], np.random.default_rng(0), **settings)
    with enter_execution_context(backend.backend, "test"):
        actual = solver.find_eigenpairs(operator, k)
    return backend.to_numpy(actual.values), operator.widths


@pytest.mark.parametrize("spectrum", SPECTRA)
def test_contract(backend, dtype, spectrum):
    values, widths = solve_spectrum(backend, SPECTRA[spectrum], dtype)
    assert_eigenvalues(values, np.sort(SPECTRA[spectrum])[::-1], dtype)
    assert len(values) == K
    assert widths[0] == 32


def test_fewer_columns_in_all_and_the_check_is_needed(backend, monkeypatch):
    half = sum(solve_spectrum(backend, SPECTRA["power law"], np.float32)[1])
    monkeypatch.setattr(_eigh, "may_miss_multiplicity", lambda *_: False)
    planted = np.r_[np.full(45, 2.0), 1 / J[: N - 45]]
    assert solve_spectrum(backend, planted, np.float32)[0][44] < 1.5
    monkeypatch.setattr(_eigh, "compute_half_width", lambda width: width)
    assert half < 0.85 * sum(solve_spectrum(backend, SPECTRA["power law"], np.float32)[1])


@pytest.mark.parametrize("spectrum", ["power law", "45 copies"])
def test_a_max_iter_that_is_enough_for_whole_blocks_is_kept(backend, monkeypatch, spectrum):
    with monkeypatch.context() as patch:
        patch.setattr(_eigh, "compute_half_width", lambda width: width)
        pass_count = max(8, len(solve_spectrum(backend, SPECTRA[spectrum], np.float64)[1]))
    values, widths = solve_spectrum(backend, SPECTRA[spectrum], np.float64, max_passes=pass_count)
    assert_eigenvalues(values, np.sort(SPECTRA[spectrum])[::-1], np.float64)
    assert len(widths) <= pass_count


@pytest.mark.parametrize(("k", "above"), [(5, 0), (12, 0), (20, 8), (35, 11), (35, 22), (41, 17)])
def test_a_tight_cluster_that_starts_within_k_and_is_wider_than_a_block(backend, k, above):
    for seed in range(3):
        cluster = 1 + 1e-3 * np.sort(np.random.default_rng(seed).random(100))[::-1]
        exact = np.r_[np.linspace(5, 1.5, above), cluster, 0.3 / J[: N - 100 - above]]
        assert_eigenvalues(solve_spectrum(backend, exact, np.float32, k)[0], exact, np.float32)
