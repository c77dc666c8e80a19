"""Running the workloads on each backend."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from karhunen._arguments import check_count, check_flag, check_number
from karhunen._backend import HOST, Backend, get_backend_by_name
from karhunen._execution.budget import config_context, get_config
from karhunen._execution.executor import report_steps, show_progress_bar
from karhunen.bench.case import BenchmarkCase
from karhunen.bench.machine import describe_machine, record_background_load
from karhunen.bench.measurement import Measurement, Run
from karhunen.bench.plan import BenchmarkPlan, to_name_list, validate_settings
from karhunen.bench.report import Report
from karhunen.bench.rounds import StoppingRule, describe_error, run_interleaved

_BASE_SECONDS = 15
_SECONDS_PER_WORKLOAD = 5
# Of the free memory, for the inputs of the workloads that are interleaved.
_INPUT_MEMORY_FRACTION = 0.2


def run(
    X: Any = None,
    *,
    workloads: Sequence[str] | None = None,
    backends: Sequence[str] | None = None,
    dtype: DTypeLike = "float32",
    k: int | None = None,
    n_landmarks: int | None = None,
    landmarks: str | None = None,
    max_error: float | None = None,
    kernel: str | None = None,
    gamma: float | None = None,
    n: int | None = None,
    d: int | None = None,
    strength: float | None = None,
    noise: str | None = None,
    shape: Sequence[int] | None = None,
    rows: Sequence[int] | Mapping[str, Sequence[int]] | None = None,
    scale: float = 1,
    n_sizes: int | None = None,
    peers: bool = True,
    rounds: int | None = None,
    precision: float = 0.05,
    max_seconds: float | None = None,
    label: str | None = None,
) -> Report:
    """Time each workload and its peers on each backend, and measure their errors.

    A call that raises, or a backend that cannot start, is recorded as a `failure`, and the run
    continues.

    Parameters
    ----------
    X : array or sparse matrix of shape (n, d), or array of shape (matrices, n, d), optional
        Data to use instead of the built-in data. Unless `rows` or `scale` asks for more, at most
        200,000 rows are sampled, or 2,000 to 10,000 for methods that compare all pairs.
    workloads : sequence of str, optional
        Names of estimators or of functions in `linalg`, or "simulate_spiked". By default, all that
        accept the given settings and, for sparse `X`, keep it sparse: `PCA`, `Ridge`,
        `randomized_svd` and both kinds of kernel PCA. Any other gets a dense copy.
    backends : sequence of str, optional
        By default, all that are available.
    dtype : {"float32", "float64"}, default="float32"
        The precision of the inputs.
    k : int, optional
        The number of components. It is lowered if a size is too small for it.
    n_landmarks : int, optional
        The Nyström landmark count. The default is 500.
    landmarks : str, optional
        The Nyström landmark rule. The default is "uniform", or "auto" with `max_error`.
    max_error : float, optional
        The Nyström target error. Each peer gets the fewest landmarks that reach it, from a fixed
        list of counts up to 4096.
    kernel : str, optional
        The kernel's name. The default is "rbf".
    gamma : float, optional
        The kernel's coefficient. The default is the median rule.
    n, d : int, optional
        The sample and feature counts of `simulate_spiked`. The defaults are 300 and 100.
    strength : float, optional
        The simulated spike's strength. The default is 1.
    noise : {"gaussian", "rademacher"}, optional
        The simulated noise. The default is "gaussian".
    shape : sequence of int, optional
        The largest built-in input: (n,), (n, d), or (matrices, n, d) for `thin_svd`.
    rows : sequence of int, or mapping from workload to sequence of int, optional
        Every size to time: the numbers of rows, of trials, or of matrices in a stack.
    scale : float, default=1
        A factor on the largest size.
    n_sizes : int, optional
        The number of sizes, each a quarter of the last and at least 50 rows. The default is 5.
    peers : bool, default=True
        Whether to time the peers. `Report.compare` does not need them.
    rounds : int, optional
        An exact number of rounds, which overrides `precision` and `max_seconds`.
    precision : float, default=0.05
        Stop, after at least 10 s, when each median is known to within this fraction.
    max_seconds : float, optional
        Stop the rounds after this long, once each call under 5 s has had three. The default is 15
        plus 5 for each workload. It excludes the warm-up and the references.
    label : str, optional
        The run's name in a merged report. By default, that of the GPU or else of the CPU.

    Returns
    -------
    Report
        A measurement for each workload, size, backend and peer.

    Raises
    ------
    ValueError
        If a workload is unknown, or a setting or a size is invalid.

    Notes
    -----
    A peer counts as equally accurate if its error is within twice karhunen's, or within
    `max_error`, or else within 1e-4 in float32 and 1e-8 in float64.

    Above 60,000 rows, the Nyström reference is an estimate: a fit on 1500 other landmarks, plus a
    first-order correction from sampled pairs of rows. A simulation is tested against up to 2000
    direct trials. Its peers run 10 or 200 trials, so their tests are weak and their times are
    scaled.

    Examples
    --------
    >>> from karhunen import bench
    >>> report = bench.run(workloads=["PCA"], backends=["numpy"], rows=[100], peers=False, rounds=1)
    >>> [(m.workload, m.rows, m.failure) for m in report.measurements]
    [('PCA', 100, None)]
    """
    date = datetime.now(UTC).isoformat(timespec="seconds")
    precision_name = np.dtype(HOST.resolve_float_dtype(dtype)).name
    settings = validate_settings(
        k=k,
        n_landmarks=n_landmarks,
        landmarks=landmarks,
        max_error=max_error,
        kernel=kernel,
        gamma=gamma,
        n=n,
        d=d,
        strength=strength,
        noise=noise,
    )
    plan = BenchmarkPlan(X, workloads, settings, shape, rows, scale, n_sizes)
    peers = check_flag("peers", peers)
    if max_seconds is None:
        max_seconds = _BASE_SECONDS + _SECONDS_PER_WORKLOAD * len(plan.names)
    stopping = StoppingRule(
        None if rounds is None else check_count("rounds", rounds),
        check_number("precision", precision, above=0),
        check_number("max_seconds", max_seconds, above=0),
    )
    started, unavailable = _start_backends(to_name_list(backends))
    machine = describe_machine(started)  # Query first: a failed GPU cannot report its name.
    if budget := get_config().memory_budget:
        machine["memory budget"] = f"{budget / 2**20:,.0f} MiB"
    label = str(label or machine.get("GPU") or machine["CPU"])

    def prepare_cases(name: str) -> list[BenchmarkCase]:
        return [
            BenchmarkCase(case, precision_name, started, unavailable, peers)
            for case in plan.generate_cases(name)
        ]

    with warnings.catch_warnings(action="ignore"), record_background_load(machine):
        results = list(_measure_workloads(plan.names, prepare_cases, stopping, label))
    parameters = {
        "workloads": plan.names,
        "backends": [*map(str, started), *unavailable],
        "dtype": precision_name,
        **settings,
        "shape": plan.shape,
        "rows": plan.sizes,
        "peers": peers,
        "rounds": stopping.rounds,
        "precision": stopping.precision,
        "max_seconds": stopping.seconds,
    }
    return Report(
        [m for m in results if m.is_ours],
        precision_name,
        machine,
        [m for m in results if not m.is_ours],
        [Run(label, date, machine, parameters)],
    )


def _measure_workloads(
    names: Sequence[str],
    prepare: Callable[[str], list[BenchmarkCase]],
    stopping: StoppingRule,
    label: str,
) -> Iterator[Measurement]:
    """Time the workloads in interleaved batches whose inputs fit in host memory."""
    available_bytes = _INPUT_MEMORY_FRACTION * HOST.get_free_bytes()
    pending = list(names)
    while pending:
        batch = list[list[BenchmarkCase]]()
        with _show_progress("errors and memory", "workloads", len(pending)) as advance:
            while (
                pending and sum(case.nbytes for cases in batch for case in cases) <= available_bytes
            ):
                batch.append(prepare(pending.pop(0)))
                advance(1)
        batch_rule = stopping._replace(seconds=stopping.seconds * len(batch) / len(names))
        with _show_progress("timing", "rounds", stopping.rounds or 0) as advance:
            run_interleaved(
                [[case.implementations for case in cases] for cases in batch], batch_rule, advance
            )
        yield from [m for cases in batch for case in cases for m in case.get_measurements(label)]


@contextmanager
def _show_progress(label: str, unit: str, count: int) -> Iterator[Callable[[int], None]]:
    """Show one progress bar, and hide the methods' own. A count of 0 is an unknown one."""
    with (
        show_progress_bar(label, unit),
        report_steps(count) as advance,
        config_context(progress=False),
    ):
        yield advance


def _start_backends(names: Sequence[str]) -> tuple[list[Backend], dict[str, str]]:
    """Return the backends that start, and the error of each requested one that does not."""
    started = dict[Backend, None]()
    errors = dict[str, Exception]()
    for name in names or ("numpy", "torch", "torch:cuda", "cupy"):
        try:
            started[get_backend_by_name(name)] = None
        except Exception as error:
            if str(name).partition(":")[0] not in ("torch", "cupy"):
                raise
            if names or not isinstance(
                error, ImportError | ValueError
            ):  # These mean not installed.
                errors[name] = error
    if not started:
        raise next(iter(errors.values()))
    return list(started), {name: describe_error(error) for name, error in errors.items()}
