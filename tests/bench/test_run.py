"""Real runs at tiny sizes. No test depends on how long a call takes."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import reference as ref
from scipy import sparse
from sklearn.cross_decomposition import PLSRegression
from sklearn.decomposition import FactorAnalysis

import karhunen
from karhunen import bench
from karhunen.bench import baselines, error_metrics, reference_spectra
from karhunen.bench.kernels import KERNELS, compute_median_gamma, make_kernel
from karhunen.bench.machine import parse_cpu_name
from karhunen.bench.timing import measure_call

QUICK = {"n_sizes": 1, "rounds": 1}
SMALL_MODEL = {"n": 12, "d": 5}


def test_every_estimator_has_a_workload():
    estimators = {name for name in karhunen.__all__ if hasattr(getattr(karhunen, name), "fit")}
    assert estimators < set(bench.WORKLOADS)


def test_every_workload_and_peer_runs_and_agrees_with_its_reference(backend, rng):
    X = rng.standard_normal((60, 3)) @ rng.standard_normal((3, 12)) + rng.random((60, 12))
    names = [name for name in bench.WORKLOADS if name != "TSNE" or backend.name == "numpy"]
    report = bench.run(X, workloads=names, backends=[backend.backend], **SMALL_MODEL, **QUICK)
    assert [m.workload for m in report.measurements] == names
    widths = {"simulate_spiked": 0, "top_eigh": 60, "double_center": 60}
    for m in report.measurements + report.peers:
        assert m.failure is None
        assert (m.rows, m.columns) == (60, widths.get(m.workload, 12))
        assert min(m.seconds, m.peak_bytes) > 0
        assert (m.transfer_seconds > 0) == m.is_gpu
        if m.workload == "simulate_spiked":
            assert m.law_p_value > 1e-3
        elif "Random" in m.workload or m.workload == "TSNE":
            assert 0 < m.error < 0.3
        elif m.name == "karhunen":
            assert m.error < 1e-4
        else:  # scikit-learn stops factor analysis early.
            assert m.error < (0.1 if m.workload == "FactorAnalysis" else 1e-3)
    assert all(report.peer_of(m).name == m.peer for m in report.measurements)


def test_the_peak_is_that_of_the_call(backend):
    device = backend.backend

    def allocate_twice():
        with device.enter_scope():
            for _ in range(2):
                device.full((2**20,), 1.0)

    assert 2**23 <= device.measure_peak_bytes(allocate_twice) < 1.5 * 2**23


def test_the_first_call_only_warms_up(monkeypatch):
    clock = iter(np.cumsum([0, 0.4, 0, 0.1, 0, 0.3, 0, 0.2]))
    fake = SimpleNamespace(perf_counter=lambda: next(clock), sleep=lambda _: None)
    monkeypatch.setattr("karhunen.bench.timing.time", fake)
    assert measure_call(lambda: 7) == pytest.approx((0.2, 0.1, 7))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workloads": ["pca"]}, "must be one of"),
        ({"backends": ["numpy", "jax"]}, "jax"),
        ({"scale": 0}, "above 0"),
        ({"X": [[1, np.nan], [2, 3]]}, "NaN"),
        ({"max_error": 0.01, "n_landmarks": 5}, "Pass it or n_landmarks"),
        ({"workloads": "PCA", "kernel": "poly"}, "kernel='poly' is for top_eigh"),
        ({"kernel": "rbf", "strength": 2}, "No one workload"),
        ({"workloads": ["PCA", "thin_svd"], "shape": (2, 3, 4)}, "only by thin_svd"),
        ({"X": np.eye(3), "shape": (3, 3)}, "built-in"),
        ({"X": np.eye(3), "rows": [4]}, "exceeds len"),
        ({"rows": [100], "scale": 2}, "every size"),
        ({"shape": (0, 3)}, "at least 1"),
        ({"workloads": "top_eigh", "rows": [10**6]}, "top_eigh on 1,000,000 rows needs"),
        ({"workloads": "PCA", "rows": [10**10]}, "PCA on 10,000,000,000 rows needs"),
    ],
)
def test_bad_arguments_are_refused_before_the_work(options, message):
    with pytest.raises((ValueError, MemoryError), match=message):
        bench.run(**options)


def test_the_error_shows_what_float32_loses_and_scale_takes_a_sample(rng):
    X = rng.standard_normal((800, 8)) + 1e9
    report = bench.run(X, workloads="PCA", backends="numpy", scale=0.1, **QUICK)
    assert [(m.rows, m.error) for m in report.measurements] == [(80, 1)]


def test_the_error_is_that_of_the_users_job_against_exact_kernel_pca(rng):
    X = ref.draw_clusters(rng, 300, 4)
    job = {"n_landmarks": 20, "landmarks": "kmeans", "kernel": "laplacian", "gamma": 0.3}
    (m,) = bench.run(X, backends="numpy", dtype="float64", k=3, **job, **QUICK).measurements
    actual = karhunen.NystromKernelPCA(3, random_state=0, **job).fit(X).eigenvalues_
    exact = ref.solve_kernel_pca(ref.compute_kernel("laplacian", X, X, 0.3))[0][:3]
    assert m.error == pytest.approx(np.abs(actual / exact - 1).max(), rel=1e-4)
    assert m.settings == {
        "k": 3,
        "m": 20,
        "landmarks": "kmeans",
        "kernel": "laplacian",
        "gamma": 0.3,
    }


def test_each_peer_gets_the_fewest_landmarks_that_reach_max_error(backend):
    job = {"k": 3, "max_error": 0.02}
    report = bench.run(backends=[backend.backend], shape=(300, 4), **job, **QUICK)
    assert len(report.peers) == 2 + backend.backend.is_gpu
    assert all(m.error <= 0.02 and m.n_landmarks for m in report.measurements + report.peers)
    X = bench.data.clustered(300, 4)
    spec = bench.WORKLOADS["NystromKernelPCA"].make_spec(X, **job)
    peer, metric = spec.peers[0], spec.make_metric(X.astype(np.float64))
    fewer = [count for count in peer.landmark_counts if count < report.peers[0].n_landmarks]
    assert fewer
    assert all(metric.evaluate(peer.call(X, count=count)).error > 0.02 for count in fewer)


@pytest.mark.parametrize("name", [name for name in KERNELS if name != "polynomial"])
def test_the_references_kernels_and_gamma_are_the_librarys(name, rng):
    X = rng.random((40, 3))
    gamma = compute_median_gamma(X, name)
    np.testing.assert_allclose(
        make_kernel(name, gamma)(X, X), ref.compute_kernel(name, X, X, gamma)
    )
    used = karhunen.KernelPCA(2, kernel=name).fit(X).gamma_
    assert used is None or gamma == pytest.approx(used, rel=0.05)


def test_the_references_for_many_rows_agree_with_a_dense_decomposition(monkeypatch, rng):
    for name, value in {"_MAX_STORED_ROWS": 0, "_TILE_ROWS": 130, "_MIN_LANDMARKS": 60}.items():
        monkeypatch.setattr(reference_spectra, name, value)
    X, kernel = ref.draw_clusters(rng, 700, 8), make_kernel("rbf", 0.05)
    exact = ref.solve_kernel_pca(ref.compute_kernel("rbf", X, X, 0.05))[0][:4]
    np.testing.assert_allclose(
        reference_spectra.solve_exact_kernel_pca(X, kernel, 4, 1e-10), exact, 1e-9
    )
    scores = reference_spectra._compute_nystrom_scores(
        X, reference_spectra._build_feature_map(X, kernel, 4), 4
    )
    uncorrected = np.abs(np.sum(scores**2, axis=0) / exact - 1).max()
    estimate = reference_spectra.estimate_kernel_pca(X, kernel, 4)
    assert np.abs(estimate / exact - 1).max() < uncorrected / 4


@pytest.mark.parametrize("shape", [(200, 12), (15, 30)], ids=["tall", "wide"])
def test_the_reference_likelihood_is_that_of_a_long_run_of_em(shape):
    X = bench.data.factors(*shape, k=2)
    model = FactorAnalysis(2, tol=1e-11, max_iter=5000, svd_method="lapack").fit(X)
    root = np.linalg.qr(X - X.mean(0), mode="r") / np.sqrt(len(X))
    best = reference_spectra.maximize_factor_likelihood(root, 2) - shape[1] * np.log(2 * np.pi) / 2
    assert best == pytest.approx(model.score(X), abs=1e-6)


@pytest.mark.parametrize("k", [1, 3, 6])
def test_the_reference_for_pls_is_what_nipals_finds(k):
    X = bench.data.factors(50, 6, k=2)
    y = bench.data.make_response(X)
    assert (
        error_metrics.make_pls_metric(X, y, k).evaluate(PLSRegression(k).fit(X, y).coef_).error
        < 1e-10
    )


@pytest.mark.parametrize("dense_rows", [0, 1000], ids=["Lanczos", "dense"])
def test_sparse_data_is_timed_as_it_is(backend, dense_rows, monkeypatch):
    monkeypatch.setattr(reference_spectra, "_MAX_DENSE_ROWS", dense_rows)
    X = sparse.random_array((90, 40), density=0.2, rng=0, format="csr")
    report = bench.run(X, backends=[backend.backend], dtype="float64", **QUICK)
    names = ["randomized_svd", "NystromKernelPCA", "KernelPCA", "PCA", "Ridge"]
    assert [m.workload for m in report.measurements] == names
    assert all(m.error < 1e-8 for m in report.measurements)
    assert all(m.nonzeros == X.nnz and m.seconds for m in report.measurements + report.peers)
    assert "90 x 40, 20% full" in str(report)


def test_the_table_says_what_was_timed_instead_of_what_was_requested():
    X = sparse.random_array((90, 8), density=0.5, rng=0, format="csr")
    report = bench.run(X, workloads="PCR", backends="numpy", k=500, **QUICK)
    assert "PCR (k=8)" in str(report)
    assert "dense copy of the sparse data: PCR" in str(report)


def test_the_built_in_data_suits_a_kernel_of_histograms():
    job = {"workloads": "KernelPCA", "kernel": "chi2", "shape": (60, 4)}
    (m,) = bench.run(backends="numpy", **job, **QUICK).measurements
    assert m.error < 1e-4


def test_a_stack_shrinks_by_its_count_of_matrices(backend):
    report = bench.run(backends=[backend.backend], shape=(8, 12, 5), n_sizes=2, rounds=1)
    assert [(m.workload, m.shape) for m in report.measurements] == [
        ("thin_svd", (2, 12, 5)),
        ("thin_svd", (8, 12, 5)),
    ]
    assert all(0 < m.error < 1e-5 for m in report.measurements + report.peers)
    assert "8 x 12 x 5" in str(report)


@pytest.mark.parametrize(("n", "d"), [(12, 5), (4, 9)])
def test_the_test_of_the_law_passes_the_right_model_and_fails_a_wrong_one(n, d, rng):
    def compute_p_value(strength):
        trials = [baselines.run_tridiagonal_trial(rng, n, d, strength) for _ in range(1000)]
        samples = [np.array(sample) for sample in zip(*trials, strict=True)]
        return (
            error_metrics.make_spiked_law_metric(n, d, 1, "gaussian").evaluate(samples).law_p_value
        )

    assert compute_p_value(1) > 0.01
    assert compute_p_value(2) < 1e-4


def test_a_simulation_of_other_noise_agrees_in_law_with_its_reference():
    job = {"noise": "rademacher", "peers": False, **SMALL_MODEL}
    (m,) = bench.run(backends="numpy", rows=[2000], rounds=1, **job).measurements
    assert m.law_p_value > 0.01


def test_equal_rows_are_not_given_to_a_peer_that_they_crash():
    (m,) = bench.run(np.ones((60, 3)), workloads="TSNE", backends="numpy", **QUICK).measurements
    assert "rows are equal" in m.failure


def test_the_speed_up_is_over_the_fastest_peer_that_is_as_accurate(monkeypatch, clock):
    workload = bench.WORKLOADS["double_center"]

    def make_call(seconds, offset=0):
        return lambda K: clock.advance_time(seconds) or ref.center_kernel(K) + offset

    def make_spec(X):
        real = workload.make_spec(X)
        calls = {"slow": make_call(4), "best": make_call(3), "sloppy": make_call(1, 0.1)}
        calls["broken"] = lambda K: K * np.nan
        peers = [replace(real.peers[1], name=name, call=call) for name, call in calls.items()]
        return replace(real, call=make_call(2), peers=peers)

    monkeypatch.setitem(bench.WORKLOADS, "double_center", replace(workload, make_spec=make_spec))
    report = bench.run(workloads="double_center", backends="numpy", rows=[20], rounds=1)
    assert [(m.peer, m.ratio) for m in report.measurements] == [("best", 1.5)]
    assert "by broken on numpy did not run on 20 rows: The result is not finite" in str(report)


def test_a_backend_that_cannot_start_does_not_hide_the_others():
    report = bench.run(workloads="PCA", backends=["torch:cuda:99", "numpy"], rows=[60], rounds=1)
    assert [(m.backend, bool(m.seconds)) for m in report.measurements] == [
        ("numpy", True),
        ("torch:cuda:99", False),
    ]
    assert "PCA on torch:cuda:99 did not run" in str(report)
    with pytest.raises((ImportError, ValueError), match="torch"):
        bench.run(backends=["torch:cuda:99"])


def test_workloads_that_do_not_fit_together_are_timed_in_turn(monkeypatch):
    monkeypatch.setattr("karhunen.bench.runner._INPUT_MEMORY_FRACTION", 0)
    report = bench.run(workloads=["PCA", "PCR"], backends="numpy", shape=(60, 4), **QUICK)
    assert [(m.workload, len(m.timings)) for m in report.measurements] == [("PCA", 1), ("PCR", 1)]


def test_the_report_names_the_hardware(backend):
    report = bench.run(workloads="PCA", backends=[backend.backend], shape=(60, 4), **QUICK)
    assert ("GPU" in report.machine) == backend.backend.is_gpu
    assert report.runs[0].label == report.machine.get("GPU", report.machine["CPU"]) != ""
    assert (
        parse_cpu_name("model\t\t: 143\nmodel name\t: Xeon(R)  8480C\npower:\n") == "Xeon(R) 8480C"
    )
    assert parse_cpu_name("CPU implementer\t: 0x41\nCPU part\t: 0xd4f\n").endswith("part 0xd4f")
