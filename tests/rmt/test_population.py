"""The Marchenko-Pastur law of any population, the semicircle, and limits that broadcast."""

import numpy as np
import pytest
from scipy import integrate, stats

from karhunen import rmt

SPECTRA = {  # The variances, the ratio, and the number of intervals.
    "split": (np.repeat([1.0, 10], 150), 0.1, 2),
    "joined": (np.repeat([1.0, 3], 300), 0.6, 1),
    "wide": (np.repeat([1.0, 30], [800, 40]), 2, 2),
    "spread": (np.geomspace(1e-3, 1, 400), 0.5, 1),
}


@pytest.mark.parametrize("name", SPECTRA)
def test_it_matches_a_large_draw(rng, name):
    variances, ratio, count = SPECTRA[name]
    d = len(variances)
    X = rng.standard_normal((round(d / ratio), d)) * np.sqrt(variances)
    values = np.linalg.svd(X, compute_uv=False)[::-1] ** 2 / len(X)
    law = rmt.MarchenkoPastur(ratio, variances)
    assert len(law.intervals()) == count
    empirical = (d - len(values) + np.arange(len(values)) + 0.5) / d
    np.testing.assert_allclose(law.cdf(values), empirical, atol=4 / d)
    edges = np.linspace(*law.support(), 21)
    np.testing.assert_allclose(
        np.diff(law.cdf(edges)), np.histogram(values, edges)[0] / d, atol=5 / d
    )


@pytest.mark.parametrize("name", ["split", "joined", "wide"])
def test_density_mass_and_quantiles_agree(name):
    variances, ratio, _ = SPECTRA[name]
    law, mean = rmt.MarchenkoPastur(ratio, variances), 0
    for low, high in law.intervals():
        angles = np.linspace(0, np.pi / 2, 801)
        x = low + (high - low) * np.sin(angles) ** 2
        weights = law.pdf(x) * (high - low) * np.sin(2 * angles)
        mass = integrate.cumulative_simpson(weights, x=angles, initial=0)
        np.testing.assert_allclose(law.cdf(x) - law.cdf(low), mass, atol=1e-7)
        np.testing.assert_allclose(law.ppf(law.cdf(x[20:-20:40])), x[20:-20:40], rtol=1e-7)
        mean += integrate.simpson(x * weights, x=angles)
    assert mean == pytest.approx(variances.mean(), rel=1e-7)
    assert law.ppf(1.0) == law.support()[1]


@pytest.mark.parametrize("ratio", [0.01, 0.5, 1, 3])
def test_equal_variances_give_the_closed_forms(backend, ratio):
    general, white = (rmt.MarchenkoPastur(ratio, variance) for variance in ([2.5] * 3, 2.5))
    np.testing.assert_allclose(general.support(), white.support(), atol=1e-12)
    x = np.r_[-1, np.linspace(0.01, 22, 50), np.inf]
    for method, points in [("pdf", x), ("cdf", x), ("ppf", np.array([0, 0.1, 0.7, 0.99, 1]))]:
        actual = backend.to_numpy(getattr(general, method)(backend.to_device(points)))
        np.testing.assert_allclose(
            actual, getattr(white, method)(points), atol=1e-9, err_msg=method
        )
    strengths = np.array([0, 0.1, 3, 40.0])
    for limit in (
        rmt.spike_eigenvalue,
        rmt.spike_overlap,
        rmt.spike_left_overlap,
        rmt.spike_strength,
    ):
        actual = backend.to_numpy(limit(backend.to_device(strengths), ratio, [2.5] * 3))
        np.testing.assert_allclose(actual, limit(strengths, ratio, 2.5), atol=1e-9)
    assert rmt.spike_threshold(ratio, [2.5] * 3) == pytest.approx(2.5 * ratio**0.5)


@pytest.mark.parametrize("variance", [1.0, [1, 1, 4]], ids=str)
def test_limits_broadcast_over_ratios(backend, variance):
    strengths, ratios = np.array([[0.2], [9], [30]]), np.array([0.1, 2])
    actual = backend.to_numpy(rmt.spike_eigenvalue(strengths, backend.to_device(ratios), variance))
    expected = [[rmt.spike_eigenvalue(s, r, variance) for r in ratios] for s in strengths[:, 0]]
    np.testing.assert_allclose(actual, expected)
    np.testing.assert_allclose(
        actual[0], [rmt.MarchenkoPastur(r, variance).support()[1] for r in ratios]
    )
    np.testing.assert_allclose(
        rmt.spike_strength(actual[1:], ratios, variance), strengths[1:] + 0 * ratios
    )
    assert rmt.spike_threshold(ratios, variance).shape == (2,)


def test_the_semicircle(backend):
    law, exact = rmt.Semicircle(), stats.semicircular(scale=2)
    x, q = np.linspace(-3, 3, 25), np.linspace(0, 1, 9)
    for method, points in [("pdf", x), ("cdf", x), ("sf", x), ("ppf", q), ("isf", q)]:
        actual = backend.to_numpy(getattr(law, method)(backend.to_device(points)))
        np.testing.assert_allclose(actual, getattr(exact, method)(points), atol=1e-12)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rmt.MarchenkoPastur(1, [1, -1]), "variance holds -1"),
        (lambda: rmt.MarchenkoPastur(1, np.eye(2)), "1-D array"),
        (lambda: rmt.spike_overlap(1, [0.5, 0]), "ratio=0"),
        (lambda: rmt.spike_overlap(-1, 0.5, [1, 2]), "must not be negative"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_unequal_noise_vanishes_with_a_huge_spike():
    huge = np.array([1e20, 1e200, np.inf])
    for limit in (rmt.spike_eigenvalue, rmt.spike_strength):
        np.testing.assert_allclose(limit(huge, 0.5, [1, 2]), huge, rtol=1e-12)
    for limit in (rmt.spike_overlap, rmt.spike_left_overlap):
        np.testing.assert_allclose(limit(huge, 0.5, [1, 2]), 1, rtol=1e-12)
