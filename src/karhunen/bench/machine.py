"""The hardware and the library versions that times depend on."""

import importlib.metadata
import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
from threadpoolctl import threadpool_info

import karhunen
from karhunen._backend import HOST, Backend

BACKGROUND_LOAD_KEY = "other programs"
_MIN_LOAD_FRACTION = 0.1  # Of the CPUs.
_MIN_LOAD_SECONDS = 1  # The system counts processor time too coarsely for a shorter run.


def describe_machine(backends: Sequence[Backend]) -> dict[str, str]:
    """Describe the hardware and the versions. The key "GPU" requires a GPU backend."""
    blas_versions = {
        f"{b['internal_api']} {b['version']} {b.get('architecture', '')}".strip()
        for b in _list_blas_libraries()
    }
    versions = {str(backend): backend.get_version() for backend in backends if backend != HOST}
    gpu_names = dict.fromkeys(versions[str(b)].partition(" on ")[2] for b in backends if b.is_gpu)
    return {
        "CPU": get_cpu_name(),
        **({"GPU": ", ".join(gpu_names)} if gpu_names else {}),
        "system": f"{platform.system()} {platform.machine()}, {os.cpu_count()} CPUs",
        "memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "BLAS": ", ".join(sorted(blas_versions)),
        "threads": str(get_blas_thread_count()),
        "Python": platform.python_version(),
        "karhunen": karhunen.__version__,
        **{name: importlib.metadata.version(name) for name in ("numpy", "scipy", "scikit-learn")},
        **versions,
    }


@contextmanager
def record_background_load(machine: dict[str, str]) -> Iterator[None]:
    """Set `machine[BACKGROUND_LOAD_KEY]` if other processes load the CPUs during the block."""

    def get_background_seconds() -> float:
        times = psutil.cpu_times()
        return float(times.user + times.system - time.process_time())

    start_time, before = time.perf_counter(), get_background_seconds()
    yield
    elapsed = time.perf_counter() - start_time
    fraction = (get_background_seconds() - before) / elapsed / (os.cpu_count() or 1)
    if elapsed > _MIN_LOAD_SECONDS and fraction > _MIN_LOAD_FRACTION:
        machine[BACKGROUND_LOAD_KEY] = f"took {fraction:.0%} of the CPUs"


def _list_blas_libraries() -> list[dict[str, Any]]:
    return [library for library in threadpool_info() if library["user_api"] == "blas"]


def get_blas_thread_count() -> int:
    return int(min((library["num_threads"] for library in _list_blas_libraries()), default=1))


def get_cpu_name() -> str:
    """The processor's model. On Linux and macOS, `platform` gives only the architecture."""
    if sys.platform == "darwin":
        command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()
    if sys.platform == "linux":
        return parse_cpu_name(Path("/proc/cpuinfo").read_text(encoding="utf-8"))
    return platform.processor()


def parse_cpu_name(cpuinfo: str) -> str:
    """The model in Linux's description. ARM kernels give only its maker's and its part's codes."""
    fields = dict(re.findall(r"(?m)^(.+?)[ \t]*:[ \t]*(.*)$", cpuinfo)[::-1])
    if "model name" in fields:
        return " ".join(fields["model name"].split())
    codes = [f"{key} {fields[key]}" for key in ("CPU implementer", "CPU part") if key in fields]
    return ", ".join([platform.machine(), *codes])
