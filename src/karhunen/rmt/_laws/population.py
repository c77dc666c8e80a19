"""The sample spectrum that a population spectrum gives, as n, d → ∞ with d/n → γ.

With H the distribution of the population's variances t, everything follows from the map
ψ(α) = α + γα∫t/(α − t) dH. A real α with ψ'(α) > 0 gives a point ψ(α) outside the support, and a
point inside it has one α above the real axis (Silverstein and Choi, 1995). All is on the host.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from karhunen._backend import Floats, asarray
from karhunen.rmt._laws.base import bisect_root

_MAX_BLOCK_ENTRIES = 2**18  # Of a (points, variances) array.
_NEWTON_STEPS = 3


def validate_variances(variances: Any, name: str) -> Floats:
    array = np.asarray(asarray(variances, "numpy"))
    if array.ndim != 1 or array.size == 0 or array.dtype.kind not in "iuf":
        raise ValueError(
            f"{name} must be a 1-D array of real variances, and it has shape {array.shape} and "
            f"dtype {array.dtype}."
        )
    if (invalid := array[~(np.isfinite(array) & (array > 0))]).size:
        raise ValueError(
            f"{name} holds {invalid[0]:g}, and every variance must be above 0 and finite."
        )
    return array.astype(np.float64)


class Population:
    """The distribution H, in units of its largest variance, which is `unit`."""

    def __init__(self, variances: Floats) -> None:
        distinct, counts = np.unique(variances, return_counts=True)
        self.unit = float(distinct[-1])
        self._variances = distinct / self.unit
        self._weights = counts / counts.sum()

    def compute_mean(self, term: Callable[[Any, Any], Any], alpha: Any) -> Any:
        """∫term(α, t) dH for each α of a 1-D array."""
        block_count = max(1, len(alpha) * len(self._variances) // _MAX_BLOCK_ENTRIES)
        blocks = np.array_split(alpha, block_count)
        return np.concatenate([term(a[:, None], self._variances) @ self._weights for a in blocks])

    def compute_psi(self, alpha: Any, ratio: Any) -> Any:
        """ψ(α)."""
        return alpha * (1 + ratio * self.compute_mean(lambda a, t: t / (a - t), alpha))

    def compute_psi_slope(self, alpha: Any, ratio: Any) -> Any:
        """ψ'(α)."""
        return 1 - ratio * self.compute_mean(lambda a, t: (t / (a - t)) ** 2, alpha)

    def find_critical_alpha(self, ratio: Floats) -> Floats:
        """The largest α with ψ'(α) = 0, for each ratio. It maps to the upper edge."""
        distinct, inverse = np.unique(ratio, return_inverse=True)
        root = bisect_root(
            lambda a: self.compute_psi_slope(a, distinct) < 0, distinct, 1.0, 1 + np.sqrt(distinct)
        )
        return np.asarray(root[inverse])

    def find_intervals(self, ratio: float) -> Floats:
        """The ends of the support's intervals, (intervals, 2), ascending."""
        t, weights = self._variances, self._weights
        # ψ' is concave between neighbouring variances. Their own two terms rule out most gaps.
        terms = np.cbrt(weights * t * t)
        is_wide = ratio * (terms[:-1] + terms[1:]) ** 3 < np.diff(t) ** 2
        left, right = t[:-1][is_wide], t[1:][is_wide]
        peaks = bisect_root(
            lambda a: self.compute_mean(lambda a, t: t * t / (a - t) ** 3, a) > 0, left, left, right
        )
        has_gap = self.compute_psi_slope(peaks, ratio) > 0
        left, peaks, right = left[has_gap], peaks[has_gap], right[has_gap]
        ends = bisect_root(lambda a: self.compute_psi_slope(a, ratio) < 0, left, left, peaks)
        lows, highs = np.r_[t[0] - math.sqrt(ratio), peaks], np.r_[t[0], right]
        starts = bisect_root(lambda a: self.compute_psi_slope(a, ratio) > 0, lows, lows, highs)
        ends = np.r_[ends, self.find_critical_alpha(np.array([ratio]))]
        edges = [self.compute_psi(alpha, ratio) for alpha in (starts, ends)]
        return np.stack(edges, axis=1).clip(min=0.0)

    def invert_psi(self, x: Floats, ratio: float) -> Any:
        """The α with ψ(α) = x > 0, on or above the real axis.

        Far above the axis ψ is nearly the identity. Newton's method follows the root down.
        """
        height = 4 * (1 + math.sqrt(ratio)) ** 2
        alpha = x + 1j * height
        while height > 1e-17 * x.min(initial=math.inf):
            height /= 4
            for _ in range(_NEWTON_STEPS):
                residual = self.compute_psi(alpha, ratio) - (x + 1j * np.maximum(height, 1e-17 * x))
                alpha = alpha - residual / self.compute_psi_slope(alpha, ratio)
                alpha.imag = np.abs(alpha.imag)
        return alpha

    def compute_density(self, alpha: Any, ratio: float) -> Floats:
        """The density at ψ(α)."""
        return np.asarray((-1 / alpha).imag / (math.pi * ratio))

    def compute_tail_mass(self, alpha: Any, ratio: float) -> Floats:
        """The mass above ψ(α), from the closed form of the integral of the Stieltjes transform."""
        angles = self.compute_mean(lambda a, t: np.angle(a - t) + (t / (a - t)).imag, alpha)
        return np.asarray(((1 / ratio - 1) * np.angle(alpha) + angles) / math.pi)
