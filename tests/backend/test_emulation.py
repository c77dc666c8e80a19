"""The emulation of CuPy catches planted faults, and counts what it says that it counts."""

import pickle

import numpy as np
import pytest
import reference as ref

import karhunen
from karhunen._backend import get_backend_by_name

pytestmark = pytest.mark.emulated


@pytest.fixture
def x(cupy):
    return cupy.asarray(np.arange(6.0).reshape(3, 2))


@pytest.mark.parametrize(
    "fault",
    [
        lambda cupy, x: x + np.ones(2),
        lambda cupy, x: np.ones(2) * x,
        lambda cupy, x: x @ np.ones(2),
        lambda cupy, x: x + [1.0, 2.0],  # noqa: RUF005
        lambda cupy, x: cupy.concatenate([x, np.ones((1, 2))]),
        lambda cupy, x: cupy.sum([1.0, 2.0]),
        lambda cupy, x: np.asarray(x),
    ],
)
def test_a_numpy_operand_is_refused(cupy, x, fault):
    with pytest.raises(TypeError, match=r"Unsupported type|Implicit conversion"):
        fault(cupy, x)


def test_only_the_wheels_names_and_keywords_exist(cupy, x):
    assert hasattr(np.linalg, "multi_dot")
    assert not hasattr(cupy.linalg, "multi_dot")
    with pytest.raises(TypeError, match="initial"):
        cupy.max(x, initial=0.0)
    with pytest.raises(TypeError, match="hermitian"):
        cupy.linalg.svd(x, hermitian=True)


def test_work_on_another_device_is_refused(cupy, x):
    with cupy.cuda.Device(1):
        for fault in (lambda: x + 1, lambda: x.mT @ x, lambda: x.sum(), lambda: x.astype("f")):
            with pytest.raises(ValueError, match=r"resides \(0\).*current device \(1\)"):
                fault()
        assert x[::-1].T.device.id == 0
        assert cupy.asarray(x).device.id == 1
        assert pickle.loads(pickle.dumps(x)).device.id == 1


def test_faults_planted_in_a_fit_are_caught(cupy, rng):
    X = karhunen.asarray(rng.random((20, 3)), "cupy:1")
    on_device_0 = cupy.ones(1)

    def fit(term):
        return karhunen.KernelPCA(kernel=lambda a, b: a @ b.T + term()).fit(X)

    fit(lambda: cupy.ones(1))
    with pytest.raises(TypeError, match="Unsupported type"):
        fit(lambda: np.ones(1))
    with pytest.raises(ValueError, match="current device"):
        fit(lambda: on_device_0)
    with pytest.raises(ValueError, match=r"NaN|finite"):
        fit(lambda: cupy.empty(1))


def test_a_read_of_empty_spoils_the_result(cupy, x):
    assert np.isnan(float((cupy.empty(2) + x).sum()))
    assert np.isnan(float(cupy.empty_like(x).max()))
    with pytest.raises(IndexError):
        x[cupy.empty(1, np.int64)]


def test_a_failed_factorisation_is_silent_unless_asked(cupy):
    import cupyx

    indefinite = cupy.asarray([[1.0, 2.0], [2.0, 1.0]])
    assert cupy.isfinite(cupy.linalg.cholesky(indefinite)).all()
    with cupyx.errstate(linalg="raise"), pytest.raises(np.linalg.LinAlgError):
        cupy.linalg.cholesky(indefinite)


@pytest.mark.parametrize(
    "solve",
    [
        lambda linalg, A: linalg.eigvalsh(A),
        lambda linalg, A: linalg.eigh(A)[0],
        lambda linalg, A: linalg.svd(A, full_matrices=False)[1],
        lambda linalg, A: linalg.cholesky(A),
        lambda linalg, A: linalg.qr(A, mode="r"),
        lambda linalg, A: linalg.qr(A)[0],
        lambda linalg, A: linalg.inv(A),
        lambda linalg, A: linalg.solve(A, A * A),
    ],
)
def test_float32_is_computed_in_float32(cupy, rng, solve):
    A = np.stack([ref.draw_with_eigenvalues(rng, np.linspace(1, 9, 30))] * 2).astype(np.float32)
    actual = solve(cupy.linalg, cupy.asarray(A)).get()
    rounded = solve(np.linalg, A.astype(np.float64)).astype(np.float32)
    assert actual.dtype == np.float32
    assert not np.array_equal(actual, rounded)
    ref.assert_rounding(actual, rounded, np.float32)


def test_counts(cupy, x):
    with cupy.counters.count_operations() as counts:
        y = cupy.asarray(np.ones(2))
        float((x[::-1] + cupy.broadcast_to(y, x.shape)).sum())
    expected = {"launches": 2, "syncs": 1, "uploaded": 16, "downloaded": 8}
    assert +counts == {**expected, "traffic": (48 + 16 + 48) + (48 + 8)}


def test_reductions_that_miss_cub(cupy):
    def misses(array, axis):
        with cupy.counters.count_operations() as counts:
            array.sum(axis=axis)
        return counts["strided_reductions"], counts["column_reductions"]

    X = cupy.ones((1024, 256))
    assert misses(X, None) == misses(X, 1) == misses(X.T, 0) == (0, 0)
    assert misses(X, 0) == (0, 1)
    assert misses(X.T, 1) == misses(X[:, :128], None) == (1, 0)


def test_the_pool_measures_the_peak(cupy):
    def call():
        for _ in range(3):
            cupy.ones(1000) + 1

    assert get_backend_by_name("cupy").measure_peak_bytes(call) == 16_000


def test_a_fused_function_is_one_launch(cupy, x):
    fused = cupy.fuse(lambda a, b: cupy.exp(-cupy.abs(a - b)))
    with cupy.counters.count_operations() as counts:
        actual = fused(x[:, :1], x[:, 1])
    assert +counts == {"launches": 1, "traffic": 24 + 24 + 72}
    np.testing.assert_array_equal(actual.get(), np.exp(-abs(x.get()[:, :1] - x.get()[:, 1])))


def test_a_fused_function_does_not_read_an_argument_that_it_only_writes(cupy, x):
    def assign(out, a):
        out[...] = 2 * a

    def accumulate(out, a):
        out += a

    for function, array_count in ((assign, 2), (accumulate, 3)):
        out = x.copy()
        with cupy.counters.count_operations() as counts:
            cupy.fuse(function)(out, x)
        assert counts["traffic"] == array_count * x.nbytes
        np.testing.assert_array_equal(out.get(), 2 * x.get())


@pytest.mark.parametrize(
    "fault",
    [
        lambda cupy, x: cupy.fuse(lambda a: a[:, 0])(x),
        lambda cupy, x: cupy.fuse(lambda a: a @ a)(x),
        lambda cupy, x: cupy.fuse(lambda a: abs(a))(x),
        lambda cupy, x: cupy.fuse(lambda a: a + x)(x),
        lambda cupy, x: cupy.fuse(lambda a, p: a if p == 1 else -a)(x, 1),
        lambda cupy, x: cupy.fuse(lambda a, b: a + b)(x, b=x),
        lambda cupy, x: cupy.fuse(lambda a, b: a + b[0])(x, [x]),
    ],
)
def test_fuse_takes_only_elementwise_work_on_positional_arguments(cupy, x, fault):
    with pytest.raises(TypeError):
        fault(cupy, x)


class TestAsynchronousUpload:
    @pytest.fixture(autouse=True)
    def _start_the_copy(self, cupy):
        import cupyx

        self.pinned = cupyx.empty_pinned(4)
        self.pinned[...] = 7.0
        self.compute = cupy.cuda.get_current_stream()
        self.copying = cupy.cuda.Stream(non_blocking=True)
        self.target = cupy.empty(4)
        with cupy.counters.count_operations() as self.counts:
            self.copying.wait_event(self.compute.record())
            self.target.set(self.pinned, stream=self.copying)
            self.copied = self.copying.record()
            yield
        cupy.cuda.Device().synchronize()

    def test_done_properly(self, cupy):
        cupy.ones(3)
        self.compute.wait_event(self.copied)
        doubled = 2 * self.target
        self.copied.synchronize()
        self.pinned[...] = 0.0
        assert (self.counts["copy_waits"], self.counts["syncs"]) == (1, 0)
        assert self.counts["uploaded_async"] == self.counts["uploaded_overlapped"] == 32
        assert doubled.tolist() == [14.0] * 4

    def test_a_wait_at_once_overlaps_nothing(self):
        self.compute.wait_event(self.copied)
        assert (self.counts["uploaded_async"], self.counts["uploaded_overlapped"]) == (32, 0)

    def test_a_read_with_no_wait(self, cupy):
        for fault in (lambda: self.target[1:] + 1, self.target.get):
            with pytest.raises(cupy.cuda.RaceError, match="no wait"):
                fault()

    def test_a_refill_before_the_host_has_waited(self, cupy):
        self.compute.wait_event(self.copied)
        self.pinned[...] = 0.0
        with pytest.raises(cupy.cuda.RaceError, match="refilled"):
            self.target.get()

    def test_an_overwrite_of_memory_in_use(self, cupy):
        self.compute.wait_event(self.copied)
        self.target.sum()
        with pytest.raises(cupy.cuda.RaceError, match="overwrite"):
            self.target.set(self.pinned, stream=self.copying)
