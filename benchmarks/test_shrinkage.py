import numpy as np
import pytest
import reference as ref
from speed_targets import assert_lower_bound, mark_known_miss

from karhunen import rmt


def denoise_with_full_svd(X, bulk_median):
    """The full SVD, shrunk and multiplied back, with only the components that survive."""
    beta = min(X.shape) / max(X.shape)
    U, s, Vh = np.linalg.svd(X, full_matrices=False)
    unit = np.median(s) / bulk_median**0.5
    y = s[s > unit * (1 + beta**0.5)] / unit
    shrunk = unit * np.sqrt((y**2 - beta - 1) ** 2 - 4 * beta) / y
    return U[:, : len(y)] * shrunk @ Vh[: len(y)]


@pytest.mark.parametrize(
    ("n", "d", "dtype"),
    [
        pytest.param(600, 400, "float64", marks=mark_known_miss("1.65x: one eigh dominates")),
        (2000, 1000, "float64"),
        (20_000, 300, "float32"),
        (300, 20_000, "float64"),
    ],
)
def test_denoise(timer, n, d, dtype):
    rng = np.random.default_rng(0)
    signal = ref.draw_orthonormal(rng, n, 4) * [8, 4, 2, 1.5] @ ref.draw_orthonormal(rng, d, 4).T
    X = ((n * d) ** 0.25 * signal + rng.standard_normal((n, d))).astype(dtype)
    bulk_median = float(rmt.MarchenkoPastur(min(n, d) / max(n, d)).ppf(0.5))
    actual = timer.measure_karhunen(lambda: rmt.denoise(X))
    ratio = timer.measure_peer("NumPy's SVD", lambda: denoise_with_full_svd(X, bulk_median))
    assert (
        np.abs(actual - denoise_with_full_svd(X, bulk_median)).max() < 1e-4 * np.abs(actual).max()
    )
    assert_lower_bound(ratio, 2)
