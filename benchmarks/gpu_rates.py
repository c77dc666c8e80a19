"""Measure the rates of a device, and the fields of `DeviceProfile` that follow from them."""

from functools import partial

import numpy as np
from gpu_checks import is_real_gpu
from scipy.optimize import nnls

import karhunen
from karhunen.bench.timing import measure_call


def measure_rates(backend):
    with backend.enter_scope():
        yield from RateBenchmark(backend).generate_records()


def fit_coefficients(sizes, times, powers):
    """Non-negative c that minimise the relative error of Σ cᵢ·size^powers[i] against `times`."""
    terms = np.array(sizes, float)[:, None] ** powers / np.array(times)[:, None]
    scales = terms.max(axis=0)
    return (nnls(terms / scales, np.ones(len(sizes)))[0] / scales).tolist()


class RateBenchmark:
    def __init__(self, backend):
        self.backend, self.xp, self.draws = backend, backend.xp, backend.make_sampler(0)
        self.size = 8192 if is_real_gpu(backend) else 128
        self.matrix = self.draw_normal(self.size, self.size, dtype=self.xp.float32)
        self.flop_seconds = self.measure_product(self.matrix)
        """The profile's unit: one float32 operation inside a large matrix product."""

    def generate_records(self):
        yield {"version": self.backend.get_version()}
        yield from self.measure_latencies()
        yield from self.measure_throughputs()
        yield from self.measure_factorizations()
        yield from self.measure_lanczos()

    def draw_normal(self, *shape, dtype=None):
        return self.backend.cast(self.draws.draw_normal(shape), dtype or self.xp.float64)

    def draw_definite(self, *shape):
        A = self.draw_normal(*shape, shape[-1])
        return A @ A.mT + self.backend.eye(shape[-1])

    def measure_seconds(self, call, repeat_count=1):
        """Seconds per call. Repeats are queued without a synchronization between them."""

        def call_repeatedly():
            for _ in range(repeat_count):
                call()

        rounds = 3 if is_real_gpu(self.backend) else 1
        return measure_call(call_repeatedly, self.backend, rounds=rounds).seconds / repeat_count

    def measure_product(self, A):
        return self.measure_seconds(lambda: A @ A) / (2 * len(A) ** 3)

    def compare_field(self, name, measured):
        return {"field": name, "measured": measured, "profile": getattr(self.backend.profile, name)}

    def compare_flops(self, name, seconds):
        return self.compare_field(name, seconds / self.flop_seconds)

    def measure_latencies(self):
        x, repeat_count = self.draw_normal(8), self.size // 8
        launch = self.measure_seconds(lambda: x + x, repeat_count)
        yield self.compare_field("launch_microseconds", 1e6 * launch)
        yield self.compare_flops("launch_flops", launch)
        launch_and_read = self.measure_seconds(lambda: float((x + x)[0]), repeat_count)
        yield {"synchronization_microseconds": 1e6 * (launch_and_read - launch)}

    def measure_throughputs(self):
        backend, A, entry_count = self.backend, self.matrix, self.size**2
        wide = backend.to_float64(A)
        yield {
            "float32_teraflops": 1e-12 / self.flop_seconds,
            "float64_teraflops": 1e-12 / self.measure_product(wide),
        }
        host = backend.to_host(A)
        gigabytes = 4e-9 * entry_count
        yield {
            "memory_gigabytes_per_second": 2 * gigabytes / self.measure_seconds(lambda: -A, 10),
            "upload_gigabytes_per_second": gigabytes
            / self.measure_seconds(lambda: backend.asarray(host)),
        }
        entry_seconds = self.measure_seconds(lambda: wide + wide, 10) / entry_count
        yield self.compare_field("entry_microseconds", 1e6 * entry_seconds)
        vector, tile = A[0, :], -self.xp.abs(A)
        yield self.compare_flops(
            "read_flops", self.measure_seconds(lambda: A @ vector, 10) / entry_count
        )
        exp_seconds = self.measure_seconds(partial(backend.apply_in_place, "exp", tile))
        yield self.compare_flops("kernel_entry_flops", exp_seconds / entry_count)

    def measure_factorizations(self):
        backend, xp = self.backend, self.xp
        functions = {"eigh": backend.eigh, "cholesky": backend.cholesky, "qr": xp.linalg.qr}
        functions |= {"inverse_cholesky": backend.inverse_cholesky, "svd": backend.svd}
        sizes = [2**power for power in range(4, 13) if 2**power <= self.size]
        eigh_flops = []
        for size in sizes:
            A = self.draw_definite(size)
            seconds = {
                name: self.measure_seconds(partial(function, A))
                for name, function in functions.items()
                if name != "svd" or size <= 512
            }
            seconds["float32_eigh"] = self.measure_seconds(
                partial(backend.eigh, backend.cast(A, xp.float32))
            )
            eigh_flops.append(seconds["eigh"] / self.flop_seconds)
            yield {"size": size} | {f"{name}_ms": 1e3 * value for name, value in seconds.items()}
        linear, square, cubic = fit_coefficients(sizes, eigh_flops, [1, 2, 3])
        yield self.compare_field("eigh_linear_flops", linear)
        yield self.compare_field("eigh_square_flops", square)
        yield self.compare_field("eigh_cubic_flops", cubic)
        sizes, count, times = (8, 32, 64, 128), self.size // 64, []
        for size in sizes:
            stack = self.draw_definite(count, size)
            times.append(1e6 * self.measure_seconds(partial(backend.eigh, stack)) / count)
            yield {"size": size, "stacked_eigh_microseconds": times[-1]}
        coefficients = fit_coefficients(sizes, times, [0, 2, 3])
        yield self.compare_field("small_eigh_microseconds", coefficients)

    def measure_lanczos(self):
        """The terms of a step's cost, for blocks of 32 vectors and a basis of four blocks."""
        backend, width, length = self.backend, 32, 32 * self.size
        basis, block = self.draw_normal(length, 4 * width), self.draw_normal(length, width)

        def orthogonalize_block():
            remainder = block - basis @ (basis.mT @ block)
            return remainder @ backend.inverse_cholesky(remainder.mT @ remainder, check=False)

        seconds = 2 * self.measure_seconds(orthogonalize_block)
        yield self.compare_flops("orthogonalisation_flops", seconds / (length * width**2))
        seconds = self.measure_seconds(partial(backend.eigh, self.draw_definite(4 * width)))
        yield self.compare_flops("ritz_flops", seconds / width**3)
        model = karhunen.KernelPCA(2, kernel="precomputed", eigen_solver="lanczos")
        seconds = self.measure_seconds(partial(model.fit, self.draw_definite(min(self.size, 512))))
        yield self.compare_flops("lanczos_step_flops", seconds / model.n_iter_)
