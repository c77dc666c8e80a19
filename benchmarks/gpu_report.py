"""Compare each kernel with hand-written Torch, measure the device's rates and run the parity tests.

It runs offline and within 8 minutes. Each step has its own process and timeout, so one that fails,
hangs or breaks the CUDA context cannot hide the others. Each line is written as it arrives. On CPU
backends, and on "emulated-cupy", it makes a dry run at a small size.
"""

import argparse
import importlib.util
import json
import multiprocessing
import os
import re
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT / name) for name in ("src", "tests", "benchmarks")]
os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
os.environ["SCIPY_ARRAY_API"] = "1"

import gpu_checks  # noqa: E402
import gpu_comparisons  # noqa: E402
import gpu_rates  # noqa: E402
from backends import create_backend_fixtures  # noqa: E402

SECONDS = 465
_GRACE = 5
_MISSED = 9
_RECORD_PREFIX = "record: "
_OPTIONAL = (
    "anndata",
    "dask",
    "h5py",
    "jax",
    "netCDF4",
    "numpydoc",
    "polars",
    "pyarrow",
    "xarray",
    "zarr",
)


def run_parity_tests(names):
    arguments = ["-q", "--tb=short", "-m", "parity", "--backends", ",".join(names)]
    arguments += ["--continue-on-collection-errors", "-p", "no:cacheprovider"]
    missing = [package for package in _OPTIONAL if not importlib.util.find_spec(package)]
    for path in sorted(ROOT.glob("tests/**/test_*.py")):
        imported = re.findall(r"(?m)^(?:import|from) (\w+)", path.read_text(encoding="utf-8"))
        if needed := sorted(set(imported) & set(missing)):
            print(f"  {path.relative_to(ROOT)} is left out: it needs {', '.join(needed)}.")
            arguments += ["--ignore", str(path)]
    sys.stdout.flush()
    if not any(
        gpu_checks.is_real_gpu(fixture.backend) for fixture in create_backend_fixtures(names)
    ):
        arguments += ["tests/linalg/test_moments_and_centring.py"]
    elif importlib.util.find_spec("xdist"):
        arguments += ["-n", str(min(os.cpu_count(), 14))]
    os.chdir(ROOT)
    command = [sys.executable, "-m", "pytest", *arguments]
    os.execve(sys.executable, command, os.environ | {"OMP_NUM_THREADS": "1"})


def run_check(function, backend_name):
    print_results(function(create_backend_fixtures([backend_name])[0].backend))


def run_comparison(build_case, backend_names):
    backends = [fixture.backend for fixture in create_backend_fixtures(backend_names)]
    print_results(gpu_comparisons.compare_with_torch(build_case, backends))


def print_results(results):
    """Print lines and records, and exit with `_MISSED` if a record has missed its target."""
    is_missed = False
    for result in results:
        if isinstance(result, dict):
            is_missed |= result.get("verdict") == "MISSED"
            print(_RECORD_PREFIX + json.dumps(result, default=str), flush=True)
        else:
            print(f"  {result}", flush=True)
    sys.exit(_MISSED * is_missed)


def _run_in_process_group(output, function, *arguments):
    os.setpgrp()
    for stream in (sys.stdout, sys.stderr):
        os.dup2(output.fileno(), stream.fileno())
    function(*arguments)


def _copy_lines(output, write_line):
    with output, open(output.fileno(), errors="replace", closefd=False) as lines:
        for line in lines:
            write_line(line.rstrip("\n"))


def run_in_process(timeout, write_line, function, *arguments):
    """Run it in a process of its own, pass its output to `write_line`, and return its status."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["gpu_comparisons", "gpu_rates"])
    reader, writer = context.Pipe(duplex=False)
    process = context.Process(target=_run_in_process_group, args=(writer, function, *arguments))
    with writer:
        process.start()
    relay = threading.Thread(target=_copy_lines, args=(reader, write_line), daemon=True)
    relay.start()
    try:
        process.join(timeout)
        if process.exitcode is not None:
            return {0: "passed", _MISSED: "TARGET MISSED"}.get(process.exitcode, "FAILED")
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGINT)  # pytest then names what has failed so far.
        process.join(_GRACE)
        return "TIMED OUT"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.join()
        relay.join(_GRACE)


def format_value(value):
    if isinstance(value, list):
        return f"[{', '.join(map(format_value, value))}]"
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def run_steps(steps, seconds, text_path=None, json_path=None):
    """Run steps (name, weight, function, arguments), and return the exit status.

    A step's timeout is three times its weight's fraction of the remaining `seconds`.
    """
    results = {}

    def write_line(line):
        if line.startswith(_RECORD_PREFIX):
            # JSON has no NaN or infinity, so they are stored as strings.
            record = json.loads(line.removeprefix(_RECORD_PREFIX), parse_constant=str)
            results[name]["records"].append(record)
            line = "  " + "  ".join(f"{key}={format_value(x)}" for key, x in record.items())
        print(line, flush=True)
        if text_path:
            with text_path.open("a", encoding="utf-8") as file:
                print(line, file=file)

    start = time.monotonic()
    for j, (name, weight, function, arguments) in enumerate(steps):
        elapsed = time.monotonic() - start
        write_line(f"\n{name}, {elapsed:.0f} s from the start")
        fraction = weight / sum(step[1] for step in steps[j:])
        timeout = min(3 * fraction, 1) * max(seconds - elapsed, 0)
        results[name] = {"records": []}
        status = run_in_process(timeout, write_line, function, *arguments)
        results[name] |= {"status": status, "seconds": time.monotonic() - start - elapsed}
        write_line(f"  {status}")
        if json_path:
            json_path.write_text(json.dumps(results, indent=1), encoding="utf-8")
    write_line("")
    for name, result in results.items():
        speedups = (
            f"  {record['backend']} {format_value(record['seconds'])} s"
            f" ({format_value(record['speedup'])}x)"
            for record in result["records"]
            if "speedup" in record
        )
        write_line(f"{result['status']:15}{name}{''.join(speedups)}")
    return int(any(result["status"] != "passed" for result in results.values()))


def plan_steps(backend_names):
    """The comparisons come first. Each has one process, in which the backends share a baseline."""

    def plan_for_each_backend(name, weight, function):
        return [
            (f"{name}:{backend}", weight, run_check, (function, backend))
            for backend in backend_names
        ]

    return [
        *(
            (name, weight, run_comparison, (build_case, backend_names))
            for name, (weight, build_case) in gpu_comparisons.CASES.items()
        ),
        *plan_for_each_backend("rates", 4, gpu_rates.measure_rates),
        *plan_for_each_backend("libraries", 2, gpu_checks.check_libraries),
        *plan_for_each_backend("streamed_nystrom", 2, gpu_checks.measure_streamed_nystrom),
        ("parity", 20, run_parity_tests, (backend_names,)),
    ]


def main(arguments=None):
    names = list(dict.fromkeys(step[0].partition(":")[0] for step in plan_steps([""])))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", default=["torch:cuda", "cupy"])
    parser.add_argument("--steps", nargs="+", choices=names, default=names, help="default: all")
    parser.add_argument("--out", type=Path, help="a file to which each line is appended as well")
    parser.add_argument(
        "--json", type=Path, help="a file of the results, rewritten after each step"
    )
    options = parser.parse_args(arguments)
    steps = [s for s in plan_steps(options.backends) if s[0].partition(":")[0] in options.steps]
    return run_steps(steps, SECONDS, options.out, options.json)


if __name__ == "__main__":
    sys.exit(main())
