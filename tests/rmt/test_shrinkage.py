import subprocess
import sys
from functools import cache

import numpy as np
import pytest
import reference as ref
from scipy import integrate, optimize, sparse
from sklearn.covariance import LedoitWolf

import karhunen
from karhunen import rmt
from karhunen.rmt._rank.spectral_rules import estimate_noise_by_median, select_by_gavish_donoho

METHODS = ["nonlinear", "spiked"]
SHAPES = [(90, 40), (50, 50), (40, 90)]


def draw_signal_and_data(rng, n, d, sizes=(6, 3, 1.5)):
    """The signal's singular values are `sizes` times the threshold of detection."""
    left, right = ref.draw_orthonormal(rng, n, len(sizes)), ref.draw_orthonormal(rng, d, len(sizes))
    signal = left * np.multiply(sizes, (n * d) ** 0.25) @ right.T
    return signal, signal + rng.standard_normal((n, d))


def assert_close(actual, expected, dtype=np.float64):
    tolerance = 1e-8 if dtype == np.float64 else 1e-5
    assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()


@cache
def compute_bulk_median(ratio):
    low, high = (1 - ratio**0.5) ** 2, (1 + ratio**0.5) ** 2

    def compute_density(root):
        return np.sqrt((high - root**2) * (root**2 - low)) / (np.pi * ratio * root)

    def compute_excess_mass(x):
        return (
            integrate.quad(compute_density, low**0.5, x**0.5, epsabs=1e-12, epsrel=1e-12)[0] - 0.5
        )

    return optimize.brentq(compute_excess_mass, low + 0.01, high - 0.01)


def denoise_reference(X, variance=None, center=False):
    mean = X.mean(0) * center
    short, long = sorted((len(X) - center, X.shape[1]))
    U, s, Vh = np.linalg.svd(X - mean, full_matrices=False)
    beta = short / long
    unit = (
        np.sqrt(long * variance)
        if variance
        else np.median(s[:short]) / compute_bulk_median(beta) ** 0.5
    )
    y = s[s > unit * (1 + beta**0.5)] / unit
    shrunk = unit * np.sqrt((y**2 - beta - 1) ** 2 - 4 * beta) / y
    return U[:, : len(y)] * shrunk @ Vh[: len(y)] + mean


def sample_spectrum(X, center):
    n = len(X) - center
    _, s, Vh = np.linalg.svd(X - X.mean(0) * center)
    return n, s[:n] ** 2 / n, Vh.T


def compute_nonlinear_reference(X, center=True):
    """In complex arithmetic, from the Stieltjes transform of the n × n matrix's eigenvalues."""
    (n, values, V), d = sample_spectrum(X, center), X.shape[1]
    poles = np.r_[values, np.zeros(n - len(values))]
    z = np.r_[values, values[-1] * (d <= n)] + 1.5j / n**0.5 * np.r_[values, values[-1]]
    while True:
        m = np.mean(1 / (poles - z[:, None]), axis=1)
        if abs(np.log(z.imag * abs(m) * n**0.5 / 1.5)).max() < 0.25:
            break
        z = z.real + 1.5j / n**0.5 / abs(m)
    floor = ((-1 / (z * m)).imag / (m - (d / n - 1) / z).imag)[-1] if d > n else values[-1]
    means = np.maximum(((-1 / m - z).imag / (z * m).imag)[:-1], floor)
    smooth = optimize.isotonic_regression(means, increasing=False).x
    weights = values / abs(values - z[:-1, None]) ** 2
    sharpened = means * smooth * weights.sum(axis=1) / (weights @ smooth)
    variances = np.maximum(optimize.isotonic_regression(sharpened, increasing=False).x, floor)
    return V * np.r_[variances, np.full(d - len(values), floor)] @ V.T


def compute_stein_loss(truth, E):
    ratio = np.linalg.solve(truth, E)
    return np.trace(ratio) - np.linalg.slogdet(ratio)[1] - len(E)


LOSSES = {
    "frobenius": lambda truth, E: np.sum((E - truth) ** 2),
    "operator": lambda truth, E: np.linalg.norm(E - truth, 2),
    "nuclear": lambda truth, E: np.linalg.norm(E - truth, "nuc"),
    "stein": compute_stein_loss,
}


def compute_spiked_reference(X, loss="frobenius", variance=None, center=True):
    """With each eigenvalue found by minimising the loss in the plane of the two eigenvectors."""
    (n, values, V), d = sample_spectrum(X, center), X.shape[1]
    c = d / n
    if variance is None:
        variance = np.median(values**0.5) ** 2 / max(c, 1) / compute_bulk_median(min(c, 1 / c))
    shrunk = np.ones(d)
    for i, value in enumerate(values[values > variance * (1 + c**0.5) ** 2] / variance):
        spike = (value + 1 - c + np.sqrt((value + 1 - c) ** 2 - 4 * value)) / 2
        cos2 = (1 - c / (spike - 1) ** 2) / (1 + c / (spike - 1))
        v = np.sqrt([cos2, 1 - cos2])

        def compute_loss(eta, spike=spike, v=v):
            return LOSSES[loss](np.diag([spike, 1]), np.eye(2) + (eta - 1) * np.outer(v, v))

        options = {"xatol": 1e-9}
        shrunk[i] = optimize.minimize_scalar(compute_loss, bounds=(1, 2 * spike), options=options).x
    return variance * V * shrunk @ V.T


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("variance", "center"), [(None, False), (None, True), (1.1, False)])
def test_denoise_follows_the_paper(backend, dtype, rng, shape, variance, center):
    X = (draw_signal_and_data(rng, *shape)[1] + rng.uniform(0, 3, shape[1])).astype(dtype)
    actual = rmt.denoise(backend.to_device(X), noise_variance=variance, center=center)
    assert_close(
        backend.to_numpy(actual, dtype), denoise_reference(X.astype(float), variance, center), dtype
    )


@pytest.mark.parametrize("sizes", [(8, 4, 2, 1.5), (3, 2, 1.2, 0.8), (100, 50, 20, 10)])
def test_denoise_is_within_5_percent_of_the_best_shrinker_that_knows_the_truth(rng, sizes):
    signal, X = draw_signal_and_data(rng, 600, 400, sizes)
    U, _, Vh = np.linalg.svd(X, full_matrices=False)
    best = U * np.sum(U * (signal @ Vh.T), axis=0) @ Vh
    assert np.sum((rmt.denoise(X) - signal) ** 2) <= 1.05 * np.sum((best - signal) ** 2)


@pytest.mark.parametrize("shape", [(90, 40), (40, 90)])
@pytest.mark.parametrize("variance", [None, 1.0])
def test_denoise_finds_noise_that_squaring_would_hide(backend, rng, shape, variance):
    X = draw_signal_and_data(rng, *shape, sizes=(1e9, 5, 2))[1]
    actual = backend.to_numpy(rmt.denoise(backend.to_device(X), noise_variance=variance))
    assert np.abs(actual - denoise_reference(X, variance)).max() < 1e-4


@pytest.mark.parametrize("shape", [(40, 200), (40, 90), (90, 40)])
@pytest.mark.parametrize("center", [False, True])
def test_empty_rows_change_nothing_else(backend, dtype, rng, shape, center):
    X = (draw_signal_and_data(rng, *shape)[1] + center).astype(dtype)
    padded = np.zeros((shape[0] + 100, shape[1]), dtype)
    indices = np.sort(rng.choice(len(padded), len(X), replace=False))
    padded[indices] = X
    actual = backend.to_numpy(rmt.denoise(backend.to_device(padded), center=center), dtype)
    assert_close(actual[indices], denoise_reference(X.astype(float), center=center), dtype)
    np.testing.assert_array_equal(np.delete(actual, indices, axis=0), 0)


NOISE_DEVIATIONS = {
    "lognormal": lambda rng, d: rng.lognormal(0, 1, d),
    "slightly unequal": lambda rng, d: rng.lognormal(0, 0.3, d),
    "one noisy column": lambda rng, d: np.r_[30, np.ones(d - 1)],
    "two levels": lambda rng, d: np.resize([10.0, 1, 1, 1, 1], d),
}


@pytest.mark.parametrize("shape", [(80, 200), (500, 50), (150, 120)])
@pytest.mark.parametrize("name", NOISE_DEVIATIONS)
def test_unequal_columns_are_denoised_as_if_their_noise_were_known(backend, rng, name, shape):
    signal = rng.standard_normal((shape[0], 2)) @ rng.standard_normal((2, shape[1]))
    deviations = NOISE_DEVIATIONS[name](rng, shape[1])
    X = signal + rng.standard_normal(shape) * deviations
    actual = backend.to_numpy(rmt.denoise(backend.to_device(X)))
    expected = denoise_reference(X / deviations) * deviations
    assert np.sum((actual - signal) ** 2) < 1.15 * np.sum((expected - signal) ** 2)
    given = backend.to_numpy(rmt.denoise(backend.to_device(X), noise_variance=2))
    assert_close(given, denoise_reference(X, 2))


@pytest.mark.parametrize("shape", [(60, 150), (150, 30)])
def test_whitening_allows_for_empty_rows_and_constant_columns(backend, rng, shape):
    X = draw_signal_and_data(rng, *shape)[1] * rng.lognormal(0, 1, shape[1]) + 3
    padded = np.pad(X, [(0, 40), (0, 20)])
    actual = backend.to_numpy(rmt.denoise(backend.to_device(padded), center=True))
    assert_close(actual, np.pad(rmt.denoise(X, center=True), [(0, 40), (0, 20)]))


@pytest.mark.parametrize("shape", [(80, 200), (500, 50)])
def test_equal_noise_is_not_whitened(rng, shape):
    n, d = shape
    factors = rng.standard_normal((n, 2))
    in_four_columns = 5 * factors @ np.pad([[1, 1, 0, 0], [0, 0, 1, 0.5]], [(0, 0), (0, d - 4)])
    rare_events = 4 * (rng.random(shape) < 0.05)
    for X in (
        in_four_columns + rng.standard_normal(shape),
        factors @ rng.standard_normal((2, d)) + rare_events - 0.2,
    ):
        assert_close(rmt.denoise(X), denoise_reference(X))


def test_the_noise_level_is_that_of_the_rank_rule(rng):
    values = np.linalg.svd(3 * rng.standard_normal((80, 80)), compute_uv=False) ** 2
    threshold = select_by_gavish_donoho(values, (80, 80)).thresholds[0]
    assert threshold == pytest.approx(16 / 3 * 80 * estimate_noise_by_median(values, (80, 80)))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("center", [True, False])
def test_nonlinear_shrinkage_matches_the_reference(backend, dtype, rng, shape, center):
    X = (rng.standard_normal(shape) * rng.uniform(1, 3, shape[1]) + 5 * center).astype(dtype)
    actual = backend.to_numpy(rmt.shrink_covariance(backend.to_device(X), center=center), dtype)
    assert_close(actual, compute_nonlinear_reference(X.astype(float), center), dtype)
    np.testing.assert_array_equal(actual, actual.T)
    assert np.linalg.eigvalsh(actual)[0] > 0


@pytest.mark.parametrize("shape", [(199, 200), (201, 200), (202, 200), (220, 200), (30, 600)])
def test_the_covariance_of_white_noise_is_near_the_identity(rng, shape):
    values = np.linalg.eigvalsh(rmt.shrink_covariance(rng.standard_normal(shape)))
    assert 0.75 < values[0] <= values[-1] < 1.4


@pytest.mark.parametrize("n", [199, 201, 203])
def test_each_variance_is_near_the_true_one_where_d_is_near_n(rng, n):
    variances = np.geomspace(1, 100, 200)
    X = rng.standard_normal((n, 200)) * np.sqrt(variances)
    V = np.linalg.eigh(np.cov(X.T))[1]
    ratios = np.sum(V * (rmt.shrink_covariance(X) @ V), axis=0) / (variances @ V**2)
    assert 0.6 < ratios.min() <= ratios.max() < 1.6


def test_equal_sample_eigenvalues_give_a_definite_covariance():
    for X in (np.eye(6), np.tile(np.eye(6), 3)):
        assert np.linalg.eigvalsh(rmt.shrink_covariance(X, center=False))[0] > 1e-3


def test_nonlinear_shrinkage_of_variances_that_span_twenty_decades(backend, rng):
    scales = np.logspace(5, -5, 30)
    X = rng.standard_normal((200, 30)) * scales
    actual = backend.to_numpy(rmt.shrink_covariance(backend.to_device(X))) / np.outer(
        scales, scales
    )
    assert_close(actual, compute_nonlinear_reference(X) / np.outer(scales, scales))
    assert np.abs(np.log(np.diag(actual))).max() < 0.5


@pytest.mark.parametrize("shape", [(90, 40), (40, 90)])
@pytest.mark.parametrize("loss", LOSSES)
def test_each_spiked_shrinker_minimises_its_loss(rng, shape, loss):
    X = 2 * draw_signal_and_data(rng, *shape)[1]
    actual = rmt.shrink_covariance(X, "spiked", loss=loss, noise_variance=4, center=False)
    np.testing.assert_allclose(actual, compute_spiked_reference(X, loss, 4, False), atol=1e-5)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("sizes", [(6, 3, 1.5), (0,)])
def test_spiked_shrinkage_estimates_the_noise(backend, dtype, rng, shape, sizes):
    X = (2 * draw_signal_and_data(rng, *shape, sizes)[1] + 5).astype(dtype)
    actual = backend.to_numpy(rmt.shrink_covariance(backend.to_device(X), "spiked"), dtype)
    np.testing.assert_allclose(actual, compute_spiked_reference(X.astype(float)), atol=1e-5)


def test_steins_shrinker_divides_a_huge_spike_by_one_plus_the_ratio(rng):
    X = draw_signal_and_data(rng, 81, 40, sizes=(1e10,))[1]
    assert_close(rmt.shrink_covariance(X, "spiked", loss="stein"), np.cov(X.T) / 1.5)


@pytest.mark.parametrize(("n", "d"), [(600, 200), (150, 300)])
@pytest.mark.parametrize("method", METHODS)
def test_losses_compared_with_the_sample_the_linear_shrinker_and_the_oracle(rng, method, n, d):
    """The oracle has the sample's eigenvectors, and the true variance along each."""
    if method == "spiked":
        variances = np.r_[30, 15, 8, np.ones(d - 3)]
    else:
        variances = np.repeat([1, 3, 10], [d // 5, 2 * d // 5, 2 * d // 5])
    X = rng.standard_normal((n, d)) * np.sqrt(variances)
    V = np.linalg.eigh(np.cov(X.T))[1]
    nonlinear, sample, linear, oracle = (
        LOSSES["frobenius"](np.diag(variances), estimate)
        for estimate in (
            rmt.shrink_covariance(X, method),
            np.cov(X.T),
            LedoitWolf(store_precision=False).fit(X).covariance_,
            V * (variances @ V**2) @ V.T,
        )
    )
    assert oracle < nonlinear < min(linear, sample)
    # No estimator can know a spike λ to a mean squared error under 2λ²/n, and the oracle does.
    unavoidable = np.sum(2 * variances[:3] ** 2 / n) if method == "spiked" else 0
    assert nonlinear < 1.05 * (oracle + unavoidable)


CALLS = {
    "denoise": rmt.denoise,
    "centred": lambda X: rmt.denoise(X, center=True),
    "nonlinear": rmt.shrink_covariance,
    "spiked": lambda X: rmt.shrink_covariance(X, "spiked"),
}


@pytest.mark.parametrize("shape", [(60, 20), (20, 60)])
@pytest.mark.parametrize("call", CALLS)
def test_extreme_units(backend, dtype, rng, shape, call):
    X = draw_signal_and_data(rng, *shape)[1].astype(dtype)
    power = 2 if call in METHODS else 1
    exponent = (120 if dtype == np.float32 else 1000) // power
    expected = CALLS[call](X)
    for unit in (2.0**exponent, 2.0 ** -(exponent - 10)):
        actual = backend.to_numpy(CALLS[call](backend.to_device(X * unit)), dtype)
        assert_close(actual / unit**power, expected, dtype)


@pytest.mark.parametrize(("unit", "word"), [(1e30, "overflowed"), (1e-30, "underflows")])
def test_a_covariance_outside_the_float_range_is_refused(rng, unit, word):
    with pytest.raises(ValueError, match=f"{word}.*Rescale X"):
        rmt.shrink_covariance((unit * rng.standard_normal((30, 5))).astype(np.float32))


def test_a_given_noise_level_is_in_the_units_of_the_data(rng):
    X = draw_signal_and_data(rng, 60, 20)[1]
    assert_close(rmt.denoise(1e100 * X, noise_variance=1e200) / 1e100, denoise_reference(X, 1))
    np.testing.assert_array_equal(rmt.denoise(X, noise_variance=1e-320), X)
    np.testing.assert_array_equal(rmt.denoise(1e-200 * X, noise_variance=1), 0)


@pytest.mark.parametrize("shape", [(60, 20), (20, 60)])
def test_noiseless_data_are_not_shrunk(backend, dtype, rng, shape):
    X = draw_signal_and_data(rng, *shape)[0].astype(dtype)
    for center in (False, True):
        np.testing.assert_array_equal(
            backend.to_numpy(rmt.denoise(backend.to_device(X), center=center)), X
        )
    spiked, nonlinear = (
        backend.to_numpy(rmt.shrink_covariance(backend.to_device(X), method))
        for method in METHODS[::-1]
    )
    assert_close(spiked, np.cov(X.T), dtype)
    assert np.linalg.matrix_rank(nonlinear, rtol=1e-6) == 3


@pytest.mark.parametrize("value", [0, 0.1])
def test_constant_data(backend, dtype, value):
    X = np.full((12, 5), value, dtype)
    for call, function in CALLS.items():
        expected = np.zeros((5, 5)) if call in METHODS else X
        np.testing.assert_array_equal(
            backend.to_numpy(function(backend.to_device(X)), dtype), expected
        )


@pytest.mark.parametrize("shape", [(60, 20), (20, 60)])
@pytest.mark.parametrize("call", CALLS)
def test_constant_columns_change_nothing_else(backend, rng, shape, call):
    X = draw_signal_and_data(rng, *shape)[1]
    constant = rng.choice([0.3, 0.1 + 0.2], (len(X), 30)) * (call != "denoise")
    actual = backend.to_numpy(CALLS[call](backend.to_device(np.c_[constant, X])))
    if call in METHODS:
        assert_close(actual[30:, 30:], CALLS[call](X))
        np.testing.assert_array_equal(actual[:30], 0)
    else:
        assert_close(actual[:, 30:], CALLS[call](X))
        np.testing.assert_allclose(actual[:, :30], constant, rtol=1e-15)


@pytest.mark.parametrize("call", CALLS)
def test_dependent_columns_are_shrunk_within_their_span(dtype, rng, call):
    X, basis = draw_signal_and_data(rng, 80, 20)[1], ref.draw_orthonormal(rng, 26, 20)
    expected = CALLS[call](X) @ basis.T
    actual = CALLS[call]((X @ basis.T).astype(dtype))
    assert_close(actual, basis @ expected if call in METHODS else expected, dtype)


@pytest.mark.parametrize("method", METHODS)
def test_repeated_rows_of_wide_data_leave_the_estimate_definite(rng, method):
    X = rng.standard_normal((40, 100))
    values = np.linalg.eigvalsh(rmt.shrink_covariance(np.r_[X, X[:3]], method))
    assert 0.5 < values[0] <= values[-1] < 2.5


def test_variances_that_rounding_would_erase_are_refused(rng):
    X = rng.standard_normal((50, 4))
    X[0, 0] = 1e30
    with pytest.raises(ValueError, match=r"column\(s\) 1, 2, 3 .* fill values"):
        rmt.shrink_covariance(X)


@pytest.mark.parametrize("shape", [(60, 20), (20, 60)])
@pytest.mark.parametrize("call", CALLS)
def test_sparse_integer_and_streamed_input(rng, shape, call):
    X = rng.poisson(0.5 * np.outer(rng.uniform(0, 4, shape[0]), rng.uniform(0, 2, shape[1])))
    expected = CALLS[call](X.astype(float))
    for data in (X, sparse.csr_array(X), karhunen.stream(X, "torch")):
        assert_close(karhunen.asarray(CALLS[call](data), "numpy"), expected)


def test_the_covariance_of_a_dask_array(rng):
    import dask.array

    X = draw_signal_and_data(rng, 60, 20)[1]
    assert_close(
        rmt.shrink_covariance(dask.array.from_array(X, (25, 20))), compute_nonlinear_reference(X)
    )


@pytest.mark.parametrize(
    ("call", "shape"),
    [
        ("denoise", (20_000, 40)),
        ("centred", (40, 20_000)),
        ("nonlinear", (20_000, 40)),
        ("nonlinear", (400, 160)),
        ("spiked", (20, 1200)),
    ],
)
def test_scratch_stays_inside_the_budget(rng, call, shape):
    X = draw_signal_and_data(rng, *shape)[1]
    expected, actual = CALLS[call](X), []
    with karhunen.config_context(memory_budget="2M"):
        peak = karhunen._backend.HOST.measure_peak_bytes(lambda: actual.append(CALLS[call](X)))
    assert peak - expected.nbytes < 2 * 2**20
    assert_close(actual[0], expected)


@pytest.mark.parametrize("call", CALLS)
def test_bad_data_is_refused(rng, call):
    X = rng.standard_normal((200, 100))
    with karhunen.config_context(memory_budget="200K"), pytest.raises(MemoryError, match="budget"):
        CALLS[call](X)
    for bad, message in [(X[0], "2-D"), (X[:0], "empty"), (X + 1j, "Complex")]:
        with pytest.raises(ValueError, match=message):
            CALLS[call](bad)
    for value, word in [(np.nan, "NaN"), (np.inf, "infinity")]:
        X[3, 2] = value
        with pytest.raises(ValueError, match=f"{word}, first at row 3, column 2"):
            CALLS[call](X)


@pytest.mark.parametrize(
    ("function", "shape", "arguments", "message"),
    [
        (rmt.denoise, (9, 5), {"noise_variance": -1}, "noise_variance=-1 must be"),
        (rmt.denoise, (9, 5), {"center": "yes"}, "center='yes' must be"),
        (rmt.denoise, (9, 2), {}, "Pass noise_variance"),
        (rmt.shrink_covariance, (1, 5), {}, "at least 2"),
        (rmt.shrink_covariance, (9, 5), {"method": "linear"}, "'nonlinear', 'spiked'"),
        (rmt.shrink_covariance, (9, 5), {"loss": "l1"}, "loss='l1' must be one of"),
        (rmt.shrink_covariance, (9, 5), {"loss": "stein"}, "needs method='spiked'"),
        (rmt.shrink_covariance, (9, 5), {"noise_variance": 1}, "needs method='spiked'"),
    ],
)
def test_bad_arguments_are_refused(rng, function, shape, arguments, message):
    with pytest.raises(ValueError, match=message):
        function(rng.standard_normal(shape), **arguments)


@pytest.mark.parametrize("shape", [(2, 1), (2, 6), (5, 1), (5, 4), (6, 30)])
def test_nonlinear_shrinkage_of_tiny_samples_is_definite(rng, shape):
    assert np.linalg.eigvalsh(rmt.shrink_covariance(rng.standard_normal(shape)))[0] > 0


def test_shrinkage_does_not_import_scikit_learn():
    program = (
        "import sys, numpy as np; from karhunen import rmt; X = np.vander(np.arange(9.0), 4);"
        "rmt.denoise(X); rmt.shrink_covariance(X); assert 'sklearn' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
