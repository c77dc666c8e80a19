"""Saving, loading, merging, printing and drawing reports, in Python and by the command."""

import csv
import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from karhunen import bench
from karhunen.bench import machine
from karhunen.bench.loading import _FORMAT_1_SETTINGS
from karhunen.bench.plan import BenchmarkPlan
from karhunen.bench.tables import format_significant
from karhunen.cli import main

# Version 0.1.0 wrote these. They are never rewritten.
OLD = Path(__file__).with_name("report-0.1.0.json")
OLD_FAILURES = Path(__file__).with_name("report-0.1.0-failures.json")


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def report():
    return bench.run(workloads="PCA", backends="numpy", shape=(240, 6), k=2, n_sizes=2, rounds=3)


def run_command(line, *more):
    return main(["bench", *line.split(), *map(str, more)])


def test_a_report_comes_back_whole_and_its_parameters_repeat_it(report):
    report.save("a.json")
    loaded = bench.load("a.json")
    assert loaded == report
    assert all(len(m.timings) == 3 for m in loaded.measurements + loaded.peers)
    assert loaded.runs[0].date.endswith("+00:00")
    assert len(bench.run(**loaded.runs[0].parameters).compare(loaded).changes) == 2


@pytest.mark.parametrize("path", [OLD, OLD_FAILURES])
def test_a_file_of_the_released_version_loads_whole(path):
    original = json.loads(path.read_text())
    report = bench.load(path)
    written = json.loads(report.to_json())
    for key in ("machine", "dtype", "gpu_wins_from_rows"):
        assert written[key] == original[key]
    for now, before in zip(written["measurements"], original["measurements"], strict=True):
        assert before.items() <= now.items()
    assert all(report.peer_of(m).seconds == m.peer_seconds for m in report.measurements if m.ratio)
    report.save("new.json")
    assert bench.load("new.json") == report
    assert run_command("--table t.csv --plot t.png --load", path) == 0


def test_the_default_jobs_are_still_those_of_the_released_version():
    plan = BenchmarkPlan(None, None, {}, None, None, 1, None)
    assert {
        n: plan.get_settings(n) for n in plan.names if plan.get_settings(n)
    } == _FORMAT_1_SETTINGS


def test_the_command_repeats_the_job_of_a_released_file_and_compares(capsys):
    job = "--workloads PCA --backends numpy --no-peers --rounds 1 --tolerance 1000 --table t.csv"
    assert run_command(f"{job} --compare", OLD) == 0
    rows = list(csv.DictReader(Path("t.csv").read_text().splitlines()))
    before = [m for m in bench.load(OLD).by_workload()["PCA"] if m.backend == "numpy"]
    assert [(int(r["rows"]), float(r["old_seconds"])) for r in rows] == [
        (m.rows, m.seconds) for m in before
    ]
    assert all(float(r["high"]) > 1.2 * float(r["ratio"]) for r in rows)
    assert "14 time(s) in the old report were not compared" in capsys.readouterr().out


def slow_down(report, factor, **others):
    timed = {"seconds": factor, "timings": [[factor]] * 9, "control_timings": [[0.01, 0.01]] * 9}
    measurements = [replace(m, **timed, **others) for m in report.measurements]
    return replace(report, measurements=measurements)


def test_the_command_exits_with_3_after_writing_its_files(report, capsys):
    slow_down(report, 1).save("old.json")
    slow_down(report, 1.3).save("new.json")
    with pytest.raises(SystemExit, match="3"):
        run_command("--load new.json --compare old.json --table t.md")
    assert "1.30x  1.20 to 1.41  slower" in capsys.readouterr().out
    assert "| 1.30x | 1.20 to 1.41 | slower |" in Path("t.md").read_text()
    assert run_command("--load new.json --compare old.json --tolerance 0.35") == 0
    assert run_command("--load old.json --compare new.json") == 0


def test_a_call_that_now_fails_is_a_regression(report):
    failed = [replace(m, seconds=None, failure="Out of memory") for m in report.measurements]
    comparison = replace(report, measurements=failed).compare(report)
    assert [change.verdict for change in comparison.regressions] == ["fails"] * 2
    assert "PCA on numpy fails: Out of memory" in str(comparison)


@pytest.mark.parametrize(
    "other", [{"settings": {"k": 3}}, {"dtype": "float64"}, {"data": "CRC-32 0"}, {"columns": 7}]
)
def test_other_work_is_never_compared(report, other):
    with pytest.raises(ValueError, match="nothing in common"):
        slow_down(report, 1, **other).compare(report)


def test_merged_runs_stay_apart_and_are_compared_on_the_same_hardware(report):
    (run,) = report.runs
    far = replace(slow_down(report, 9), runs=[replace(run, machine=run.machine | {"CPU": "Other"})])
    merged = bench.merge(far, report, report, bench.load(OLD_FAILURES))
    assert [r.label for r in merged.runs] == [run.label, f"{run.label} (2)", "Linux x86_64, 2 CPUs"]
    assert merged.dtype == "float32 and float64"
    assert "CPU" not in merged.machine
    assert [change.ratio for change in report.compare(merged).changes] == [1, 1]
    assert f"CPU was Other, and is {run.machine['CPU']}." in report.compare(far).notes
    assert f"{run.label} (2)" in merged.to_markdown()
    assert len(merged.plot().axes) == 3
    merged.save("all.json")
    assert bench.load("all.json") == merged


def test_the_csv_has_every_size_and_each_peers_own_error_and_memory(report):
    rows = list(csv.DictReader(report.to_csv().splitlines()))
    for row, m in zip(rows, report.measurements + report.peers, strict=True):
        assert (row["name"], float(row["error"])) == (m.name, m.error)
        assert int(row["peak_bytes"]) == m.peak_bytes
        assert float(row["seconds_low"]) < m.seconds < float(row["seconds_high"])
    assert float(rows[0]["ratio_low"]) < report.measurements[0].ratio < float(rows[0]["ratio_high"])


def test_merged_jobs_that_differ_are_told_apart(report):
    wider = slow_down(report, 1, columns=7)
    assert [ax.get_title() for ax in bench.merge(report, replace(wider, peers=[])).plot().axes] == [
        "PCA\n6 columns, k=2",
        "PCA\n7 columns, k=2",
    ]
    lines = str(bench.merge(report, slow_down(report, 1, settings={"k": 3}))).splitlines()
    assert [line.count(" k=2 ") - line.count(" k=3 ") for line in lines if "PCA  " in line] == [
        1,
        -1,
    ]


@pytest.mark.parametrize(("theirs", "noted"), [(2, False), (20, True)])
def test_a_run_concurrent_with_other_programs_says_so(report, monkeypatch, theirs, noted):
    state = SimpleNamespace(user=0, system=0, own=0, now=0)
    clock = SimpleNamespace(perf_counter=lambda: state.now, process_time=lambda: state.own)
    monkeypatch.setattr(machine, "time", clock)
    monkeypatch.setattr(machine, "psutil", SimpleNamespace(cpu_times=lambda: state))
    monkeypatch.setattr(machine, "os", SimpleNamespace(cpu_count=lambda: 4))
    with machine.record_background_load(facts := {}):
        vars(state).update(user=15 + theirs, own=15, now=10)
    busy = replace(report, runs=[replace(report.runs[0], machine=facts)])
    assert ("old run, other programs took 50% of the CPUs" in str(report.compare(busy))) == noted


def test_a_result_that_became_wrong_is_pointed_out(report):
    notes = slow_down(report, 1, error=0.02).compare(slow_down(report, 1, error=1e-7)).notes
    assert "The error of PCA on numpy at 240 x 6 was 1.0e-07, and is 2.0e-02." in notes
    assert "error" not in str(
        slow_down(report, 1, error=5e-5).compare(slow_down(report, 1, error=1e-7))
    )


def test_times_that_cannot_be_compared_are_still_written(report, capsys):
    report.save("old.json")
    assert run_command("--compare old.json -k 3 --rounds 1 --no-peers --out new.json") == 1
    assert "nothing in common" in capsys.readouterr().err
    assert bench.load("new.json").measurements[0].settings == {"k": 3}


def test_nothing_prints_as_zero():
    printed = [format_significant(x) for x in (0.000123, 0.04, 0.9996, 12.34, 12345.6, 0, None)]
    assert printed == ["0.000123", "0.0400", "1.00", "12.3", "12,346", "0", ""]
    m = bench.Measurement("PCA", "numpy", False, 9, 2, "peer", 1e-6, 1, 0, 0, 100)
    assert " 0.00000100x " in str(bench.Report([m], "float32", {}))


def test_the_error_bars_are_the_intervals(report):
    bars = report.plot().axes[0].containers[0].lines[2][0].get_segments()
    np.testing.assert_allclose(np.array(bars)[..., 1], [m.interval for m in report.measurements])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-9], "not a report"),
        (lambda _: "[1]", "not a report"),
        (lambda _: "{}", "lacks 'dtype'"),
        (lambda text: text.replace('"rows": 60', '"rows": "60"'), "not a number"),
        (lambda text: text.replace('"format": 2', '"format": 3'), "Upgrade karhunen"),
    ],
)
def test_a_damaged_file_is_refused(report, damage, message):
    Path("a.json").write_text(damage(report.to_json()))
    with pytest.raises(ValueError, match=message):
        bench.load("a.json")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--tolerance 0.2", "is for --compare"),
        ("--compare a.json --tolerance -1", "at least 0"),
        ("--compare a.json --out a.json", "also --compare"),
        ("--compare b.json", "cannot read b.json"),
        ("--compare a.json", "Name the same file"),
        ("--load a.json -k 3", "times nothing"),
        ("--table t.txt", ".md or .csv"),
    ],
)
def test_the_command_refuses_before_the_work(report, line, message, capsys):
    slow_down(report, 1, data="CRC-32 0").save("a.json")
    assert run_command(line) == 1
    assert message in capsys.readouterr().err


def test_a_gpu_wins_from_where_it_stays_ahead_transfer_included():
    def make_report(*gpu_seconds):
        measurements = []
        for rows, seconds in zip((10, 40, 160, 640), gpu_seconds, strict=True):
            measurements.append(
                bench.Measurement("PCA", "numpy", False, rows, 2, "peer", 3, 1, 0, 0, 0)
            )
            measurements.append(
                bench.Measurement("PCA", "cupy", True, rows, 2, "peer", 3, seconds, 0, 0.2, 0)
            )
        return bench.Report(measurements, "float32", {})

    assert make_report(0.1, 0.9, 0.5, 0.1).crossover("PCA", "cupy") == 160
    assert make_report(0.1, 0.1, 0.1, 0.9).crossover("PCA", "cupy") is None
    winning = make_report(2, 0.5, 0.5, 0.1)
    assert str(winning).splitlines()[2].split()[-3:] == ["30.0x", "peer", "40"]
    assert json.loads(winning.to_json())["gpu_wins_from_rows"] == {"PCA": {"cupy": 40}}
    assert [40, 40] in [list(line.get_xdata()) for line in winning.plot().axes[0].lines]


def test_the_command_reports_a_refusal_and_goes_on(tmp_path, monkeypatch, capsys, rng):
    monkeypatch.chdir(tmp_path)
    np.save("X.npy", np.c_[rng.random((300, 5)), np.ones(300)])
    options = "--workloads FactorAnalysis PCA --backends numpy --rounds 1 -o t.json --plot t.png"
    assert main(["bench", "X.npy", *options.split()]) == 0
    assert "FactorAnalysis on numpy did not run" in capsys.readouterr().out
    saved = json.loads(Path("t.json").read_text())
    assert [(m["rows"], m["ratio"] > 0) for m in saved["measurements"][3:]] == [
        (50, True),
        (75, True),
        (300, True),
    ]
    assert saved["machine"]["numpy"] == np.__version__
    assert Path("t.png").read_bytes().startswith(b"\x89PNG")
