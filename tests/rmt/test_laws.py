import numpy as np
import pytest
from scipy import integrate, special, stats

from karhunen import rmt, simulate_spiked
from karhunen.rmt import MarchenkoPastur, TracyWidom

RATIOS = [1e-4, 1 / 3, 0.999, 1, 2.5, 1e3]


@pytest.mark.parametrize("ratio", RATIOS)
def test_marchenko_pastur_against_quadrature(ratio):
    law = MarchenkoPastur(ratio, variance=2)
    low, high = law.support()

    def integrate_function(f, a, b):
        return integrate.quad(f, a, b, epsabs=1e-12, limit=200)[0]

    assert integrate_function(lambda x: x * law.pdf(x), low, high) == pytest.approx(2)
    assert integrate_function(lambda x: x * x * law.pdf(x), low, high) == pytest.approx(
        4 * (1 + ratio)
    )
    for x in low + (high - low) * np.array([0.01, 0.4, 0.9, 0.9999]):
        above = integrate_function(law.pdf, x, high)
        assert law.sf(x) == pytest.approx(above, rel=1e-7)
        assert law.cdf(x) == pytest.approx(1 - above, abs=1e-9)
        assert law.ppf(law.cdf(x)) == pytest.approx(x, rel=1e-7)
        assert law.isf(law.sf(x)) == pytest.approx(x, rel=1e-9)


@pytest.mark.parametrize("ratio", RATIOS)
def test_marchenko_pastur_at_and_past_its_edges(backend, ratio):
    law, atom = MarchenkoPastur(ratio), max(0, 1 - 1 / ratio)
    low, high = (1 - ratio**0.5) ** 2, (1 + ratio**0.5) ** 2
    x = backend.to_device([-np.inf, -1, 0, low / 2, low, high, high + 1, np.inf, np.nan])
    below = np.array([0, 0, atom, atom, atom, 1, 1, 1, np.nan])
    np.testing.assert_array_equal(backend.to_numpy(law.pdf(x)), [0] * 8 + [np.nan])
    np.testing.assert_array_equal(backend.to_numpy(law.cdf(x)), below)
    np.testing.assert_array_equal(backend.to_numpy(law.sf(x)), 1 - below)
    start = 0 if atom else low
    np.testing.assert_array_equal(
        backend.to_numpy(law.ppf(backend.to_device([0, atom, 1.0]))), [start, start, high]
    )


@pytest.mark.parametrize("shape", [(1200, 400), (400, 1200)])
def test_marchenko_pastur_describes_noise(rng, shape):
    X = 3 * rng.standard_normal(shape)
    values = np.linalg.eigvalsh(X.T @ X / shape[0])
    x = np.linspace(0.01, 70, 200)
    expected = MarchenkoPastur(shape[1] / shape[0], 9).cdf(x)
    np.testing.assert_allclose((values < x[:, None]).mean(1), expected, atol=0.01)


@pytest.mark.parametrize(
    ("beta", "mean", "variance"),
    [(1, -1.2065335745820, 1.607781034581), (2, -1.771086807411, 0.8131947928329)],
)
def test_tracy_widom_has_bornemanns_moments(beta, mean, variance):
    x = np.arange(-12, 16, 0.05)  # The trapezoid rule is exact to rounding on such a density.
    mass = 0.05 * TracyWidom(beta).pdf(x)
    moments = mass.sum(), mass @ x, mass @ (x - mean) ** 2
    np.testing.assert_allclose(moments, [1, mean, variance], atol=1e-10, rtol=0)


@pytest.mark.parametrize("s", [9, 14, 25, 40, 60])
def test_tracy_widom_far_into_the_upper_tail(s):
    """There, 1 − F is the trace of the operator, which has a closed form."""
    ai, slope, _, _ = special.airy(s)
    complex_case = (2 * s * s * ai * ai - 2 * s * slope * slope - ai * slope) / 3
    real_case = (
        integrate.quad(lambda x: special.airy(x)[0], s, s + 15, epsabs=0, epsrel=1e-12)[0] / 2
    )
    assert TracyWidom(1).sf(s) == pytest.approx(real_case, rel=1e-10 if s > 9 else 1e-8, abs=0)
    assert TracyWidom(2).sf(s) == pytest.approx(complex_case, rel=1e-7, abs=0)
    assert TracyWidom(1).pdf(s) == pytest.approx(ai / 2, rel=1e-8, abs=0)


def test_tracy_widom_in_the_lower_tail():
    """Against the expansion with its known constants, which the library does not use."""
    s, log_tau = np.array([7, 9, 12]), -0.1654211437004509
    complex_case = -(s**3) / 12 - np.log(s) / 8 + np.log(2) / 24 + log_tau + 3 / (64 * s**3)
    real_case = complex_case / 2 - (s**1.5 / 3 + 1 / (24 * s**1.5)) / 2**0.5 - np.log(2) / 4
    np.testing.assert_allclose(TracyWidom(2).cdf(-s), np.exp(complex_case), rtol=1e-4)
    np.testing.assert_allclose(TracyWidom(1).cdf(-s), np.exp(real_case), rtol=1e-4)


@pytest.mark.parametrize("beta", [1, 2])
def test_tracy_widom_quantiles_and_ends(backend, beta):
    law, q = TracyWidom(beta), np.array([1e-200, 1e-12, 0.05, 0.5, 0.99])
    np.testing.assert_allclose(
        backend.to_numpy(law.cdf(law.ppf(backend.to_device(q)))), q, rtol=1e-9
    )
    np.testing.assert_allclose(
        backend.to_numpy(law.sf(law.isf(backend.to_device(q)))), q, rtol=1e-9
    )
    ends = backend.to_device([-np.inf, -1e9, 1e9, np.inf])
    np.testing.assert_array_equal(backend.to_numpy(law.cdf(ends)), [0, 0, 1, 1])
    np.testing.assert_array_equal(backend.to_numpy(law.pdf(ends)), 0)
    np.testing.assert_array_equal(
        backend.to_numpy(law.ppf(backend.to_device([0.0, 1]))), [-np.inf, np.inf]
    )


def test_finite_size_scaling_of_real_noise():
    centre, scale = TracyWidom().scaling(300, 100)
    top = simulate_spiked(300, 100, 0, 100_000, random_state=0).eigenvalues[:, 0]
    assert stats.kstest((top - centre) / scale, TracyWidom().cdf).statistic < 0.012


def test_finite_size_scaling_of_complex_noise(rng):
    Z = rng.standard_normal((3000, 60, 25, 2)) @ [1, 1j] / 2**0.5
    centre, scale = TracyWidom(2).scaling(60, 25)
    top = np.linalg.svd(Z, compute_uv=False)[:, 0] ** 2 / 60
    assert stats.kstest((top - centre) / scale, TracyWidom(2).cdf).statistic < 0.03


def test_limits_of_the_worked_example(backend, dtype):
    strengths = backend.to_device([8, 3, 0.4], dtype)
    values = rmt.spike_eigenvalue(strengths, 1 / 3)
    np.testing.assert_allclose(backend.to_numpy(values, dtype), [9.375, 4.4444, 2.4880], atol=1e-4)
    cosines = backend.to_numpy(rmt.spike_overlap(strengths, 1 / 3), dtype) ** 0.5
    np.testing.assert_allclose(cosines, [0.98, 0.93, 0], atol=0.005)
    debiased = rmt.spike_strength(backend.to_device([9.375, 40 / 9, 2.4], dtype), 1 / 3)
    np.testing.assert_allclose(backend.to_numpy(debiased, dtype), [8, 3, 0], rtol=1e-6)


@pytest.mark.parametrize(("n", "d"), [(40_000, 10_000), (10_000, 30_000)])
def test_limits_and_fluctuation_match_large_simulations(n, d):
    draws = simulate_spiked(n, d, 4, 20_000, random_state=0)
    assert draws.eigenvalues.mean() == pytest.approx(rmt.spike_eigenvalue(4, d / n), rel=5e-4)
    assert draws.overlaps.mean() == pytest.approx(rmt.spike_overlap(4, d / n), rel=1e-3)
    assert draws.eigenvalues.std() == pytest.approx(rmt.spike_fluctuation(4, n, d), rel=0.02)


def test_numbers_give_numbers_and_shapes_are_kept():
    assert isinstance(TracyWidom().cdf(0), float)
    assert isinstance(rmt.spike_overlap(2, 0.5), float)
    assert MarchenkoPastur(0.5).ppf(np.full((2, 0, 3), 0.5)).shape == (2, 0, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MarchenkoPastur(0), "ratio=0 must be"),
        (lambda: MarchenkoPastur(1, -2), "variance=-2 must be"),
        (lambda: TracyWidom(4), "beta=4 must be 1"),
        (lambda: TracyWidom().ppf(95), "probabilities"),
        (lambda: TracyWidom().cdf(1j), "real numbers"),
        (lambda: rmt.spike_eigenvalue(-1, 0.5), "negative"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
