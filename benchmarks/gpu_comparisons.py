"""Each kernel on each backend, compared with hand-written Torch on the same device and data.

Both must reach the same `max_error` against a float64 reference. The baseline is the fastest
variant that does, TF32 included, at the smallest iteration or landmark count that does.
"""

import math
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import dropwhile

import gpu_baselines as baselines
import torch
from gpu_checks import get_verdict, is_real_gpu, scale_size
from scipy import stats

import karhunen
from karhunen import asarray, linalg
from karhunen._backend import get_backend_by_name
from karhunen.bench import data
from karhunen.bench.timing import measure_call

_TIMING_SECONDS = 1  # A call is repeated for about this long.


@dataclass(frozen=True)
class Case:
    """`run(X)` and each baseline return tuples of arrays, which `compute_error` takes unpacked."""

    X: torch.Tensor
    run: Callable
    baselines: dict[str, dict[int | None, Callable]]
    """For each variant, its calls by increasing iteration or landmark count."""
    compute_error: Callable
    max_error: float
    model: object = None
    min_speedup: float = 1
    max_seconds: float = math.inf


def compare_with_torch(build_case, backends):
    """Yield a record for each backend's timing and each baseline's, and then the verdicts."""
    torch_backend = get_backend_by_name("torch:cuda" if is_real_gpu(backends[0]) else "torch")
    torch.manual_seed(0)
    case = build_case(torch_backend)
    yield {"shape": list(case.X.shape), "max_error": case.max_error}
    records = []
    for record in measure_baselines(case, torch_backend):
        records.append(record)
        yield record
    accurate = [record for record in records if record["error"] <= case.max_error]
    # If no baseline is accurate enough, the most accurate one is compared.
    best = min(accurate or records, key=lambda record: record["seconds" if accurate else "error"])
    failed_backends = []
    for backend in backends:
        release_cached_memory(backends)
        try:
            yield measure_karhunen(case, backend, best)
        except Exception:
            traceback.print_exc()
            failed_backends.append(str(backend))
    assert not failed_backends, failed_backends


def release_cached_memory(backends):
    """Torch and CuPy cannot allocate from each other's pools."""
    torch.cuda.empty_cache()
    if any(is_real_gpu(backend) and str(backend).startswith("cupy") for backend in backends):
        import cupy

        cupy.get_default_memory_pool().free_all_blocks()


def measure_once(call, backend):
    backend.synchronize()
    start = time.perf_counter()
    result = call()
    backend.synchronize()
    return time.perf_counter() - start, result


def measure_repeatedly(call, backend, estimated_seconds):
    """The median of the calls that fit in `_TIMING_SECONDS`, or of one call."""
    rounds = min(int(_TIMING_SECONDS / estimated_seconds), 20)
    if rounds < 2:
        return measure_once(call, backend)[0]
    return measure_call(call, backend, rounds=rounds).seconds


def measure_baselines(case, backend):
    is_gpu, best_seconds = is_real_gpu(backend), math.inf
    for precision in ("ieee", "tf32") if is_gpu else ("ieee",):
        for name, calls in case.baselines.items():
            for count, call in calls.items():
                torch.backends.cuda.matmul.fp32_precision = precision
                try:
                    seconds, result = measure_once(call, backend)
                except torch.linalg.LinAlgError:
                    continue
                error = float(case.compute_error(*result))
                del result
                is_accurate = error <= case.max_error
                if is_accurate and is_gpu and seconds < 3 * _TIMING_SECONDS:
                    seconds = measure_repeatedly(call, backend, seconds)
                record = {"baseline": f"{name}, {precision}", "count": count, "seconds": seconds}
                if is_accurate or seconds > best_seconds + 0.1 or count == list(calls)[-1]:
                    best_seconds = min(best_seconds, seconds if is_accurate else math.inf)
                    yield record | {"error": math.inf if math.isnan(error) else error}
                    break
    torch.backends.cuda.matmul.fp32_precision = "ieee"


def measure_karhunen(case, backend, baseline):
    call = partial(case.run, asarray(case.X, backend))
    first_seconds, result = measure_once(call, backend)  # It includes compilation.
    print(f"  {backend}: first call {first_seconds:.3g} s", flush=True)
    reference_backend = "torch:cuda" if is_real_gpu(backend) else "torch"
    error = float(case.compute_error(*(asarray(x, reference_backend) for x in result)))
    del result
    seconds = first_seconds
    if is_real_gpu(backend):
        seconds = measure_once(call, backend)[0]
        if seconds < _TIMING_SECONDS:
            seconds = measure_repeatedly(call, backend, seconds)
    speedup = baseline["seconds"] / seconds
    record = {"backend": str(backend), "seconds": seconds, "error": error, "speedup": speedup}
    record |= {f"baseline_{key}": baseline[key] for key in ("seconds", "error")}
    record |= {"first_seconds": first_seconds, "min_speedup": case.min_speedup}
    if case.max_seconds < math.inf:
        record["max_seconds"] = case.max_seconds
    if case.model is not None:
        for name in ("kernel_path_", "n_landmarks_", "eigen_solver_", "n_iter_"):
            record[name] = getattr(case.model, name, None)
    is_fast = speedup >= case.min_speedup and seconds <= case.max_seconds
    return record | {"verdict": get_verdict(backend, is_fast and error <= case.max_error)}


def bind_counts(function, counts, *arguments):
    return {count: partial(function, *arguments, count) for count in counts}


def compute_relative_error(expected, actual, *_):
    return (actual.double() / expected - 1).abs().max()


def generate_clusters(backend, row_count):
    """The rows, and γ by the median heuristic."""
    host = data.clustered(scale_size(backend, row_count, 600))
    return asarray(host, backend), data.compute_rbf_gamma(host)


def generate_power_law(backend, row_count, column_count, exponent):
    """Gaussian rows whose j-th principal standard deviation is j^−exponent."""
    row_count = scale_size(backend, row_count, 500)
    column_count = column_count if is_real_gpu(backend) else 128
    draw_normal = partial(torch.randn, device=backend.device)
    deviations = torch.arange(1, column_count + 1, device=backend.device) ** -exponent
    axes = torch.linalg.qr(draw_normal(column_count, column_count)).Q
    return draw_normal(row_count, column_count) * deviations @ axes


def generate_kernel_problem(backend, row_count):
    """Distinct rows, how many copies of them make `row_count`, γ, and their exact eigenvalues.

    Copying the rows multiplies each eigenvalue by the number of copies. So the reference is exact
    at sizes where a float64 pass over the whole kernel matrix would take too long.
    """
    distinct_count = min(row_count, 100_000)
    rows, gamma = generate_clusters(backend, distinct_count)
    copy_count = min(row_count // distinct_count, math.inf if is_real_gpu(backend) else 2)
    return rows, copy_count, gamma, baselines.fit_kernel_pca(rows.double(), 10, gamma, 3)[0]


def fit_kernel_model(model, X):
    scores = model.fit_transform(X)
    return model.eigenvalues_, scores


def build_nystrom_case(backend, row_count, **targets):
    rows, copy_count, gamma, expected = generate_kernel_problem(backend, row_count)
    X, max_error = rows.repeat(copy_count, 1), 1e-3

    def is_too_small(count):
        """Skip counts by the distinct rows, on which a fit is quick."""
        actual = baselines.fit_nystrom(rows, 10, gamma, count)[0]
        return compute_relative_error(expected, actual) > 1.5 * max_error

    counts = dropwhile(is_too_small, [*range(64, 1024, 64), *range(1024, 4097, 256)])
    variants = {"k-means Nyström": bind_counts(baselines.fit_nystrom, counts, X, 10, gamma)}
    model = karhunen.NystromKernelPCA(10, gamma=gamma, max_error=max_error, random_state=0)
    run = partial(fit_kernel_model, model)
    compute_error = partial(compute_relative_error, copy_count * expected)
    return Case(X, run, variants, compute_error, max_error, model, **targets)


def build_kernel_pca_case(backend, row_count, **targets):
    rows, copy_count, gamma, expected = generate_kernel_problem(backend, row_count)
    X, model = rows.repeat(copy_count, 1), karhunen.KernelPCA(10, gamma=gamma)
    variants = {"subspace iteration": bind_counts(baselines.fit_kernel_pca, (1, 2), X, 10, gamma)}
    run = partial(fit_kernel_model, model)
    compute_error = partial(compute_relative_error, copy_count * expected)
    return Case(X, run, variants, compute_error, 1e-4, model, **targets)


def build_thin_svd_case(backend):
    X = generate_power_law(backend, 200_000, 256, 1.0)
    expected = baselines.compute_gram_svd(X.double())[1]

    def compute_error(*factors):
        """The largest of the errors in S, in UᵀU = I and in U·S·Vh = X."""
        U, S, Vh = (factor.double() for factor in factors)
        errors = [
            (S - expected).abs().max() / expected[0],
            (U.T @ U - torch.eye(len(S), device=U.device)).abs().max(),
            torch.dist(U * S @ Vh, X.double()) / expected.norm(),
        ]
        return torch.stack(errors).max()

    variants = {"float64 Gram": {None: partial(baselines.compute_gram_svd, X)}}
    for driver in ("gesvd", "gesvdj", "gesvda") if X.is_cuda else (None,):
        variants[f"svd {driver}"] = {None: partial(torch.linalg.svd, X, False, driver=driver)}
    return Case(X, linalg.thin_svd, variants, compute_error, 2e-5)


def build_randomized_svd_case(backend):
    X, k = generate_power_law(backend, 20_000, 2000, 0.5), 50
    expected = baselines.compute_gram_svd(X.double(), k)[1] ** 2
    variants = {
        "Cholesky QR": bind_counts(baselines.compute_subspace_svd, range(1, 16), X, k),
        "svd_lowrank": bind_counts(baselines.compute_lowrank_svd, range(1, 16), X, k),
        "float64 Gram": {None: partial(baselines.compute_gram_svd, X, k)},
    }

    def compute_error(U, S, Vh):
        return compute_relative_error(expected, S.double() ** 2)

    return Case(X, partial(linalg.randomized_svd, k=k), variants, compute_error, 1e-4)


def build_double_center_case(backend):
    X, gamma = generate_clusters(backend, 8000)
    K = torch.cat([*baselines.generate_rbf_tiles(X, X, gamma)])
    expected = baselines.center_gram_matrix(K.double())
    return Case(
        K,
        lambda K: (linalg.double_center(K),),
        {"float32 means": {None: lambda: (baselines.center_gram_matrix(K),)}},
        lambda centered: (centered - expected).abs().max(),
        1e-6,
    )


def build_pca_case(backend):
    X = generate_power_law(backend, 500_000, 256, 0.5)
    return Case(
        X,
        lambda X: (karhunen.PCA(20).fit(X).explained_variance_,),
        {"covariance": {None: partial(baselines.fit_pca, X, 20)}},
        partial(compute_relative_error, baselines.fit_pca(X.double(), 20)[0]),
        1e-5,
    )


def build_simulation_case(backend):
    """The error is the Kolmogorov-Smirnov distance from trials of the untruncated model."""
    n, d = (2000, 1000) if is_real_gpu(backend) else (40, 20)
    spike, trial_count = 0.71, scale_size(backend, 1_000_000)
    simulate = partial(baselines.simulate_one_spike, n, d, spike, device=backend.device)
    expected = simulate(trial_count // 5, d)

    def run_simulation(spikes):
        draws = karhunen.simulate_spiked(n, d, spikes, trial_count, random_state=0)
        return draws.eigenvalues[:, 0], draws.overlaps[:, 0]

    def compute_error(*actual):
        pairs = zip(actual, expected, strict=True)
        return max(stats.ks_2samp(a.cpu(), b.cpu(), method="asymp").statistic for a, b in pairs)

    row_count = min(d, 101)  # As many as `simulate_spiked` takes for this model.
    variants = {"tridiagonal bisection": bind_counts(simulate, [row_count], trial_count)}
    spikes = torch.tensor([spike], dtype=torch.float64, device=backend.device)
    max_distance = 2.3 * math.sqrt(6 / trial_count)  # p = 5e-5
    return Case(spikes, run_simulation, variants, compute_error, max_distance)


CASES = {
    "nystrom_1m": (10, partial(build_nystrom_case, row_count=1_000_000, min_speedup=2)),
    "nystrom_100m": (
        8,
        partial(build_nystrom_case, row_count=100_000_000, min_speedup=5, max_seconds=0.4),
    ),
    "kernel_pca_1m": (16, partial(build_kernel_pca_case, row_count=1_000_000, max_seconds=5)),
    "thin_svd": (3, build_thin_svd_case),
    "randomized_svd": (3, build_randomized_svd_case),
    "double_center": (3, build_double_center_case),
    "simulate_spiked": (8, build_simulation_case),
    "pca": (2, build_pca_case),
    "kernel_pca_20k": (2, partial(build_kernel_pca_case, row_count=20_000)),
}
"""By step name: the step's weight in the time limit, and the function that builds its case."""
