import numpy as np
import pytest
from reference import TOL, assert_columns, assert_eigenvalues, draw_with_eigenvalues

from karhunen import ConvergenceError, config_context
from karhunen._data.inputs import as_rows
from karhunen._execution.executor import enter_execution_context
from karhunen.linalg import top_eigh
from karhunen.linalg._eigh import EigenSolver
from karhunen.linalg._operators import MatrixOperator

N = 400
J = np.arange(1.0, N + 1)
SPECTRA = {
    "power law": lambda rng: J ** -rng.uniform(0.2, 2),
    "geometric": lambda rng: rng.uniform(0.5, 0.99) ** J,
    "uniform": lambda rng: rng.random(N),
    "cluster wider than a block": lambda rng: np.r_[
        1 + 1e-3 * rng.random(60), 0.1 * rng.random(N - 60)
    ],
    "repeated": lambda rng: np.repeat(rng.random(20), 20),
    "dominant negatives": lambda rng: np.r_[1 / J[:-3], -50, -20, -3],
    "all negative": lambda rng: -np.sqrt(J),
    "rank 2": lambda rng: np.r_[2, 1, np.zeros(N - 2)],
    "identity": lambda rng: np.ones(N),
}


@pytest.mark.parametrize("solver", ["lanczos", "auto"])
@pytest.mark.parametrize("spectrum", SPECTRA)
def test_contract(backend, dtype, rng, spectrum, solver):
    A = draw_with_eigenvalues(rng, SPECTRA[spectrum](rng)).astype(dtype)
    actual = top_eigh(backend.to_device(A), 6, solver=solver)
    values, vectors = (backend.to_numpy(part, dtype) for part in actual)
    A, eps = A.astype(np.float64), np.finfo(dtype).eps
    exact = np.linalg.eigvalsh(A)[::-1]
    assert_eigenvalues(values, exact, dtype)
    assert np.abs(vectors.T @ vectors - np.eye(6)).max() < 100 * eps
    residuals = np.linalg.norm(A @ vectors - vectors * values, axis=0)
    floor = 200 * eps * np.abs(exact).max()
    assert (residuals <= TOL[dtype] ** 0.5 * np.abs(values) + floor).all()
    np.testing.assert_allclose(backend.to_numpy(actual.residual), residuals, rtol=0.01, atol=floor)


@pytest.mark.parametrize("seed", range(27))
def test_contract_on_random_spectra(dtype, seed):
    rng = np.random.default_rng(seed)
    values = np.sort([*SPECTRA.values()][seed % len(SPECTRA)](rng))[::-1]
    A, k = draw_with_eigenvalues(rng, values).astype(dtype), rng.choice([1, 2, 10, 18, 30])
    assert_eigenvalues(top_eigh(A, k, solver="lanczos", random_state=seed).values, values, dtype)


@pytest.mark.parametrize("solver", ["lanczos", "dense"])
def test_batch_members_converge_on_their_own_scales(backend, dtype, rng, solver):
    spectra = np.array([0.9 ** J[:120], np.zeros(120), 1e-20 / J[:120], 1e15 * (J[:120] < 3)])
    A = np.stack([draw_with_eigenvalues(rng, values) for values in spectra]).reshape(2, 2, 120, 120)
    values, vectors = top_eigh(backend.to_device(A, dtype), 2, solver=solver)
    assert vectors.shape == (2, 2, 120, 2)
    np.testing.assert_allclose(
        backend.to_numpy(values).reshape(4, 2), spectra[:, :2], rtol=TOL[dtype]
    )
    exact = np.linalg.eigh(A[0, 0])[1][:, ::-1]
    assert_columns(backend.to_numpy(vectors)[0, 0], exact, spectra[0], dtype)


def test_a_warm_start_of_the_wrong_exact_eigenvectors_is_detected(backend):
    values = np.r_[5.0, np.linspace(2, 1, 30), np.full(N - 31, 1e-3)]
    rows = as_rows(backend.to_device(np.diag(values)))
    with enter_execution_context(rows.backend, "test"):
        solver = EigenSolver(1e-8, np.random.default_rng(0), "lanczos")
        actual = solver.find_eigenpairs(
            MatrixOperator(rows), 3, start=backend.to_device(np.eye(N)[:, 1:25])
        )
    assert_eigenvalues(backend.to_numpy(actual.values), values, np.float64)


def test_the_dense_solver_takes_over_from_a_slow_iteration(rng):
    values = np.linspace(1, 0.5, 1300)
    actual = top_eigh(draw_with_eigenvalues(rng, values), 2, max_iter=3)
    assert (actual.solver, actual.passes) == ("dense", 4)
    assert_eigenvalues(actual.values, values, np.float64)


def test_it_raises_when_no_dense_fallback_fits(rng):
    A = draw_with_eigenvalues(rng, np.linspace(1, 0.5, N))
    with config_context(memory_budget=3e6), pytest.raises(ConvergenceError, match="max_iter"):
        top_eigh(A, 2, max_iter=3)


def test_a_tighter_tolerance_costs_passes_and_gains_digits(rng):
    A = draw_with_eigenvalues(rng, J**-0.3)
    loose, tight = (top_eigh(A, 3, tol=tol, solver="lanczos") for tol in (1e-2, 1e-12))
    assert loose.passes < tight.passes
    np.testing.assert_allclose(tight.values, J[:3] ** -0.3, rtol=1e-12)


def test_one_asymmetric_entry_is_refused(backend, dtype, rng):
    A = draw_with_eigenvalues(rng, rng.random(N))
    A[7, 300] += 0.01
    with pytest.raises(ValueError, match="A must be symmetric"):
        top_eigh(backend.to_device(A, dtype), 2)


@pytest.mark.parametrize(
    ("A", "arguments", "message"),
    [
        (np.ones((3, 4)), {"k": 1}, "square"),
        (np.eye(3), {"k": 4}, "k=4 exceeds n=3"),
        (np.eye(3), {"k": 0}, "k=0 must be an integer of at least 1"),
        (np.eye(3), {"k": 1.5}, "k=1.5 must be an integer"),
        (np.eye(3), {"k": 1, "tol": -1}, "tol=-1"),
        (np.eye(3), {"k": 1, "solver": "qr"}, "solver='qr' must be one of"),
        (np.eye(3), {"k": 1, "random_state": "a"}, "random_state='a'"),
        (np.diag([1, np.nan]), {"k": 1}, "A contains NaN, first at row 1, column 1"),
    ],
)
def test_bad_arguments(A, arguments, message):
    with pytest.raises(ValueError, match=message):
        top_eigh(A, **arguments)


@pytest.mark.parametrize(("cluster", "band"), [(24, 3e-3), (40, 3e-3), (70, 1e-3)])
@pytest.mark.parametrize("k", [5, 10, 20])
def test_a_cluster_wider_than_k_does_not_stop_it_early(rng, cluster, band, k):
    values = np.r_[1 + band * rng.random(cluster), 0.9 * rng.random(500 - cluster)]
    actual = top_eigh(draw_with_eigenvalues(rng, values).astype(np.float32), k, solver="lanczos")
    assert_eigenvalues(actual.values, np.sort(values)[::-1], np.float32)
