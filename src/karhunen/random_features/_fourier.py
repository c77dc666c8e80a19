"""Random Fourier features."""

import math
from typing import Any

import numpy as np

from karhunen._arguments import Seed, check_choice, check_count
from karhunen._backend import Array
from karhunen._backend.pairwise import PowerOfDifference
from karhunen._data.centered import CenteredRows
from karhunen._data.rows import Rows
from karhunen._data.source import RowSource, compute_median_row
from karhunen._execution.budget import require_result_memory
from karhunen._kernels.factory import resolve_gamma
from karhunen._schema import DeviceArray, Scalar, register_schema
from karhunen.random_features._base import RandomMap


@register_schema(
    "RandomFourierFeatures",
    random_weights_=DeviceArray("d h"),
    random_offset_=DeviceArray("h"),
    gamma_=Scalar(float),
    origin=DeviceArray("d", attribute="_origin"),
)
class RandomFourierFeatures(RandomMap):
    """Compute m features whose inner products estimate a kernel, with an error of about 1/√m.

    The features are √(2/m) times the cosines, and then the sines, of m/2 angles ωᵀx + b, with each
    ω drawn from the kernel's spectral density. A row costs d·m operations.
    `PCA().fit(model.lazy_transform(X))` is kernel PCA that never stores the n × m features.

    Parameters
    ----------
    n_components : int, default=1000
        The number of features m.
    kernel : {"rbf", "laplacian"}, default="rbf"
        The kernel to approximate.
    gamma : float, "median" or None, default="median"
        The kernel's coefficient, as in `KernelPCA`.
    random_state : int, Generator or None, default=None
        The seed, which gives the same map on every backend.

    Attributes
    ----------
    random_weights_ : array of shape (d, ⌈m/2⌉)
        The frequencies ω.
    random_offset_ : array of shape (⌈m/2⌉,)
        The phases b, at an origin near the training rows.
    gamma_ : float
        The coefficient in use.
    n_components_ : int
        The number of features m.

    References
    ----------
    Rahimi and Recht (2007), "Random features for large-scale kernel machines".

    Examples
    --------
    >>> from karhunen import RandomFourierFeatures
    >>> model = RandomFourierFeatures(10_000, gamma=0.5, random_state=0)
    >>> features = model.fit_transform([[0.0], [1.0]])
    >>> (features @ features.T).round(1)  # exp(-0.5) is 0.61.
    array([[1. , 0.6],
           [0.6, 1. ]])
    """

    random_weights_: Array
    random_offset_: Array
    _origin: Array

    def __init__(
        self,
        n_components: int = 1000,
        *,
        kernel: str = "rbf",
        gamma: float | str | None = "median",
        random_state: Seed = None,
    ) -> None:
        self.n_components = n_components
        self.kernel = kernel
        self.gamma = gamma
        self.random_state = random_state

    def _draw_map(self, rows: RowSource, rng: np.random.Generator) -> dict[str, Any]:
        backend = rows.backend
        m = check_count("n_components", self.n_components)
        kernel = check_choice("kernel", self.kernel, ("rbf", "laplacian"))
        shape = (rows.width, (m + 1) // 2)
        purpose = f"Holding {shape[0]:,} × {shape[1]:,} frequencies"
        require_result_memory(backend, 16 * math.prod(shape), purpose, "Lower n_components")
        gamma = resolve_gamma(rows, self.gamma, PowerOfDifference(2 if kernel == "rbf" else 1))
        if kernel == "rbf":
            weights = math.sqrt(2 * gamma) * rng.standard_normal(shape)
        else:
            weights = gamma * rng.standard_cauchy(shape)
        phases = rng.uniform(0, 2 * math.pi, shape[1])
        return {
            "random_weights_": backend.cast(backend.asarray(weights), rows.dtype),
            "random_offset_": backend.cast(backend.asarray(phases), rows.dtype),
            "gamma_": gamma,
            "n_components_": m,
            # Measuring x from a point in the data keeps the angles small, and so accurate.
            "_origin": compute_median_row(rows),
        }

    def _map_rows(self, rows: RowSource) -> Rows:
        backend, xp = rows.backend, rows.backend.xp
        m = self.n_components_
        phases = backend.cast(self.random_offset_, rows.dtype)

        def compute_features(angles: Array) -> Array:
            angles += phases
            cosines = xp.cos(angles)  # First, because the sines overwrite `angles`.
            waves = xp.concat([cosines, backend.apply_in_place("sin", angles)[:, : m // 2]], axis=1)
            waves *= math.sqrt(2 / m)
            return waves

        origin = backend.to_float64(self._origin)
        # The origin's largest angle tells `CenteredRows` whether it must centre before multiplying.
        offset = float(xp.max(xp.abs(origin) @ backend.to_float64(xp.abs(self.random_weights_))))
        centred = CenteredRows(rows, origin, None, offset=offset)
        return centred.matmul(self.random_weights_).map_blocks(compute_features, m)
