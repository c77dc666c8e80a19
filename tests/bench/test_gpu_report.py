import json
import os
import shutil
import time

import gpu_baselines
import gpu_comparisons
import gpu_rates
import gpu_report
import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.decomposition import KernelPCA

from karhunen._backend import get_backend_by_name
from karhunen.bench import data


def test_a_step_that_fails_hangs_or_dies_does_not_hide_the_rest(capsys):
    steps = [
        ("warms up", 1000, int, ()),
        ("hangs", 1, time.sleep, (600,)),
        ("raises", 100, int, ("x",)),
        ("dies", 100, os._exit, (7,)),
        ("works", 100, int, ()),
    ]
    assert gpu_report.run_steps(steps, 120) == 1
    endings = [line[:15].strip() for line in capsys.readouterr().out.splitlines()[-4:]]
    assert endings == ["TIMED OUT", "FAILED", "FAILED", "passed"]


def test_a_result_is_in_the_file_while_its_step_still_runs(tmp_path):
    path = tmp_path / "report.txt"
    path.write_text("an earlier run\n")
    # The step ends only when it has seen its own line in the file.
    step = f"""if True:
        import pathlib, time
        print("a result", flush=True)
        while "a result" not in pathlib.Path({str(path)!r}).read_text():
            time.sleep(0.01)
    """
    assert gpu_report.run_steps([("waits", 1, exec, (step, {}))], 60, path) == 0
    assert path.read_text().startswith("an earlier run\n")


def test_json_is_complete_before_the_next_step_starts(tmp_path):
    path = tmp_path / "report.json"
    records = [{"seconds": 0.5, "error": float("nan"), "verdict": "MISSED"}]
    steps = [
        ("first", 1, gpu_report.print_results, (["a line", *records],)),
        ("second", 1, shutil.copy, (path, tmp_path / "copy.json")),
    ]
    assert gpu_report.run_steps(steps, 120, json_path=path) == 1
    (result,) = json.loads((tmp_path / "copy.json").read_text()).values()
    assert result["status"] == "TARGET MISSED"
    assert result["records"] == [{"seconds": 0.5, "error": "NaN", "verdict": "MISSED"}]
    assert json.loads(path.read_text())["second"]["status"] == "passed"


def test_the_h100_targets_come_first():
    names = [step[0] for step in gpu_report.plan_steps(["cupy"])]
    assert names[:3] == ["nystrom_1m", "nystrom_100m", "kernel_pca_1m"]


def test_steps_are_chosen_by_name(monkeypatch):
    monkeypatch.setattr(gpu_report, "run_steps", lambda steps, *_: [step[0] for step in steps])
    names = gpu_report.main(["--steps", "rates", "pca"])
    assert names == ["pca", "rates:torch:cuda", "rates:cupy"]


def test_the_baseline_is_the_smallest_count_that_reaches_max_error():
    variants = {
        "accurate": gpu_comparisons.bind_counts(lambda count: (1 / count,), (1, 10, 100)),
        "inaccurate": {None: lambda: (1.0,)},
    }
    case = gpu_comparisons.Case(torch.ones(1), lambda X: (X / 16,), variants, float, 0.1)
    records = [*gpu_comparisons.compare_with_torch(lambda _: case, [get_backend_by_name("numpy")])]
    assert [record["count"] for record in records[1:3]] == [10, None]
    assert (records[-1]["error"], records[-1]["baseline_error"]) == (1 / 16, 0.1)


@pytest.mark.parametrize(
    ("fit", "count"), [(gpu_baselines.fit_nystrom, 300), (gpu_baselines.fit_kernel_pca, 2)]
)
@pytest.mark.parametrize("tile_entries", [2**15, 2**29])
def test_kernel_baselines_agree_with_scikit_learn(monkeypatch, fit, count, tile_entries):
    monkeypatch.setattr(gpu_baselines, "TILE_ENTRIES", tile_entries)
    X = data.clustered(400, 5).astype(np.float64)
    reference = KernelPCA(3, kernel="rbf", gamma=0.02)
    expected_scores = reference.fit_transform(X)
    values, scores = fit(torch.from_numpy(X), 3, 0.02, count)
    np.testing.assert_allclose(values, reference.eigenvalues_, rtol=1e-5)
    np.testing.assert_allclose(scores.abs(), np.abs(expected_scores), atol=1e-3)


def test_the_simulation_baseline_has_the_law_of_the_dense_model(rng):
    torch.manual_seed(0)
    X = rng.standard_normal((5000, 12, 5)) * np.sqrt([3, 1, 1, 1, 1])
    values, vectors = np.linalg.eigh(X.mT @ X / 12)
    actual = gpu_baselines.simulate_one_spike(12, 5, 2.0, 5000, 5, "cpu")
    assert stats.ks_2samp(actual[0].numpy(), values[:, -1]).pvalue > 1e-3
    assert stats.ks_2samp(actual[1].numpy(), vectors[:, 0, -1] ** 2).pvalue > 1e-3


def test_rate_coefficients_are_recovered_from_timings():
    sizes = np.array([512, 1024, 2048, 4096])
    actual = gpu_rates.fit_coefficients(sizes, 2e4 * sizes**2 + 25 * sizes**3, [2, 3])
    np.testing.assert_allclose(actual, [2e4, 25])
