"""The spiked model and its limits, the seeds of its trials, and helpers for complex arrays."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from karhunen._arguments import check_choice, check_count, check_flag
from karhunen._backend import Array, Backend, Floats, RandomSampler, asarray
from karhunen._schema import HostArray, Scalar, register_schema
from karhunen.rmt._laws.limits import (
    Semicircle,
    spike_eigenvalue,
    spike_left_overlap,
    spike_overlap,
    spike_threshold,
    wigner_eigenvalue,
    wigner_overlap,
)
from karhunen.rmt._laws.marchenko_pastur import MarchenkoPastur
from karhunen.rmt._laws.population import validate_variances
from karhunen.rmt._laws.tracy_widom import TracyWidom

MODELS = ("covariance", "signal", "wigner")
# In larger data, float64 could not resolve the fluctuations of the eigenvalues.
MAX_SIZE = 10**12
_VARIANCE_RANGE = (1e-8, 1e8)  # Beyond it, products in float32 could leave the range.
MAX_STRENGTH = 1e8


@register_schema(
    "spiked-model",
    name=Scalar(str),
    n_samples=Scalar(int),
    n_features=Scalar(int),
    center=Scalar(bool),
    beta=Scalar(int),
    noise_variances=HostArray("_", optional=True),
    has_limits=Scalar(bool),
)
@dataclass(frozen=True, eq=False)
class SpikedModel:
    """The `model` of a simulation's result. Its limits are NaN unless `has_limits`.

    Parameters
    ----------
    name : {"covariance", "signal", "wigner"}
        The kind of matrix.
    n_samples, n_features : int
        Its shape. For a Wigner matrix, both are its size.
    center : bool, default=False
        Whether the sample mean is subtracted.
    beta : {1, 2}, default=1
        1 for real entries, 2 for complex entries.
    noise_variances : ndarray of shape (d,), optional
        The noise variance of each column, or None for unit noise.
    has_limits : bool, default=True
        Whether the noise and the directions are known to meet the limits' conditions.

    Examples
    --------
    >>> from karhunen import rmt
    >>> rmt.SpikedModel("covariance", 400, 100).threshold
    0.5
    """

    name: str
    n_samples: int
    n_features: int
    center: bool = False
    beta: int = 1
    noise_variances: Floats | None = None
    has_limits: bool = True

    @property
    def dof(self) -> int:
        """The degrees of freedom, which divide the covariance: n, or n − 1 for centred data."""
        return self.n_samples - self.center

    @property
    def ratio(self) -> float:
        """The ratio of `n_features` to `dof`."""
        return self.n_features / self.dof

    @property
    def rank(self) -> int:
        """The rank of the matrix."""
        return min(self.dof, self.n_features)

    @property
    def is_wigner(self) -> bool:
        """Whether the matrix is a Wigner matrix."""
        return self.name == "wigner"

    @property
    def bulk(self) -> MarchenkoPastur | Semicircle:
        """The limiting law of the noise's eigenvalues."""
        return Semicircle() if self.is_wigner else MarchenkoPastur(self.ratio, self._variance)

    @property
    def threshold(self) -> float:
        """The strength above which a spike leaves the bulk."""
        if not self.has_limits:
            return math.nan
        return 1.0 if self.is_wigner else float(spike_threshold(self.ratio, self._variance))

    def edge_scaling(self) -> tuple[float, float]:
        """Compute the constants with which unit noise's top eigenvalue is `TracyWidom(beta)`.

        Returns
        -------
        tuple of float
            The centre and the scale.
        """
        if self.is_wigner:
            return 2.0, self.n_features ** (-2 / 3)
        return TracyWidom(self.beta).scaling(self.dof, self.n_features)

    def eigenvalue_limit(self, strengths: Any) -> Any:
        """Compute the limit of a spike's eigenvalue.

        Parameters
        ----------
        strengths : float or array
            The strengths, on any backend.

        Returns
        -------
        float or array
            The limits, or NaN unless `has_limits`.
        """
        return self._compute_limit(strengths, spike_eigenvalue, wigner_eigenvalue)

    def overlap_limit(self, strengths: Any) -> Any:
        """Compute the limit of the squared cosine with the true direction.

        Parameters
        ----------
        strengths : float or array
            The strengths, on any backend.

        Returns
        -------
        float or array
            The limits, or NaN unless `has_limits`.
        """
        return self._compute_limit(strengths, spike_overlap, wigner_overlap)

    def left_overlap_limit(self, strengths: Any) -> Any:
        """Compute the limit of the squared cosine with the true left singular vector.

        Parameters
        ----------
        strengths : float or array
            The strengths, on any backend.

        Returns
        -------
        float or array
            The limits, or NaN unless `has_limits`.
        """
        return self._compute_limit(strengths, spike_left_overlap, wigner_overlap)

    def __str__(self) -> str:
        kinds = {"covariance": "", "signal": "signal-plus-noise data", "wigner": "Wigner matrices"}
        notes = [
            "complex" if self.beta == 2 else "",
            kinds[self.name],
            "" if self.noise_variances is None else "with unequal noise",
        ]
        return " ".join(filter(None, [f"{self.n_samples:,} x {self.n_features:,}", *notes]))

    @property
    def _variance(self) -> Any:
        return 1.0 if self.noise_variances is None else self.noise_variances

    def _compute_limit(self, strengths: Any, data_limit: Any, wigner_limit: Any) -> Any:
        if self.is_wigner:
            limit = wigner_limit(strengths)
        else:
            limit = data_limit(strengths, self.ratio, self._variance)
        return limit if self.has_limits else math.nan * limit


def create_spiked_model(
    name: str, n_samples: int, n_features: int | None, center: bool, beta: int, variances: Any
) -> SpikedModel:
    check_choice("model", name, MODELS)
    center = check_flag("center", center)
    if isinstance(beta, bool) or beta not in (1, 2):
        raise ValueError(f"beta={beta!r} must be 1 for real entries or 2 for complex ones.")
    upper_bound = ("the limit", MAX_SIZE)
    size_name = "size" if name == "wigner" else "n_samples"
    n = check_count(size_name, n_samples, minimum=2 if center else 1, maximum=upper_bound)
    if name == "wigner":
        if n_features not in (None, n):
            raise ValueError(
                f"A Wigner matrix is square, and n_features={n_features!r} is not its size, {n}. "
                "Leave n_features out."
            )
        if center or variances is not None:
            raise ValueError(
                f"{'center' if center else 'noise_variances'} is for data matrices, and there is "
                "no such Wigner model. Use model='covariance' or 'signal'."
            )
        return SpikedModel(name, n, n, beta=int(beta))
    d = check_count("n_features", n_features, maximum=upper_bound)
    if variances is not None:
        variances = _validate_noise_variances(variances, d)
    return SpikedModel(name, n, d, center, int(beta), variances)


def _validate_noise_variances(values: Any, d: int) -> Floats:
    variances = validate_variances(values, "noise_variances")
    if len(variances) != d:
        raise ValueError(
            f"noise_variances has {len(variances)} entries, and n_features={d}. Give one variance "
            "for each feature; numpy.repeat makes them from a few levels."
        )
    low, high = _VARIANCE_RANGE
    if not low <= np.max(variances) <= high:
        raise ValueError(
            f"The largest of noise_variances is {np.max(variances):g}, and it must be from {low:g} "
            f"to {high:g}. Divide the variances and the strengths by one number."
        )
    return variances


@dataclass(frozen=True)
class Trials:
    """A grid of sets of spikes in one model. Trials are numbered consecutively from set to set.

    Attributes
    ----------
    spikes : (sets, r), the strengths of each set's r spikes, descending
    trials_per_set : the number of trials of each set
    k : the number of leading eigenvalues that each trial returns
    seed : the root of every trial's seed
    """

    backend: Backend
    model: SpikedModel
    spikes: NDArray[np.float64]
    trials_per_set: int
    k: int
    seed: int

    def __len__(self) -> int:
        return len(self.spikes) * self.trials_per_set

    @property
    def r(self) -> int:
        """The number of spikes in each set."""
        return int(self.spikes.shape[1])

    @property
    def widths(self) -> tuple[int, ...]:
        """Those of a trial's results: eigenvalues, overlaps, and left overlaps for a signal."""
        return (self.k, self.r, self.r) if self.model.name == "signal" else (self.k, self.r)

    def get_strengths(self, span: slice) -> Array:
        """The spikes of these trials, (trials, r), on the backend."""
        backend = self.backend
        first = span.start // self.trials_per_set
        last = (span.stop - 1) // self.trials_per_set
        sets = backend.asarray(self.spikes[first : last + 1])
        return backend.xp.take(sets, backend.arange(span) // self.trials_per_set - first, axis=0)

    def derive_seed(self, *key: int) -> int:
        """An independent seed for each key, such as the first trial of a block."""
        return int(np.random.SeedSequence(self.seed, spawn_key=key).generate_state(1, np.uint64)[0])


def validate_spikes(spikes: Any, n: int, d: int, name: str = "spikes") -> NDArray[np.float64]:
    """The strengths as (..., r) on the host, each row in descending order."""
    array = np.atleast_1d(asarray(spikes, "numpy"))
    if array.dtype.kind not in "iuf" or array.size == 0:
        raise ValueError(
            f"{name} must hold one or more real strengths, and it has shape {array.shape} and "
            f"dtype {array.dtype}. For noise alone, pass 0."
        )
    if (invalid := array[~((array >= 0) & (array <= MAX_STRENGTH))]).size:
        raise ValueError(
            f"{name} holds {invalid[0]:g}. A strength is the variance above the noise's, and must "
            "be from 0 to 1e8."
        )
    if array.shape[-1] > min(n, d):
        raise ValueError(
            f"{name} has {array.shape[-1]} spikes on its last axis, and data with n_features={d} "
            f"and {n} independent samples allows at most {min(n, d)}. For a grid of single spikes, "
            "pass the shape (strengths, 1)."
        )
    return np.asarray(-np.sort(-array.astype(np.float64), axis=-1))


def draw_standard_normal(draws: RandomSampler, shape: tuple[int, ...], beta: int) -> Array:
    """Real, or for `beta` = 2 complex, with a mean square of 1."""
    first = draws.draw_normal(shape)
    return first if beta == 1 else as_complex(draws.backend, first, draws.draw_normal(shape))


def as_complex(backend: Backend, first: Array, second: Array) -> Array:
    """Complex entries with the mean square of the two real ones."""
    first, second = (backend.cast(x, backend.xp.complex128) for x in (first, second))
    return (first + 1j * second) * math.sqrt(0.5)


def is_complex(backend: Backend, x: Array) -> bool:
    return bool(x.dtype == backend.xp.complex128 or x.dtype == backend.xp.complex64)


def conj(backend: Backend, x: Array) -> Array:
    return backend.xp.conj(x) if is_complex(backend, x) else x


def real(backend: Backend, x: Array) -> Array:
    return backend.xp.real(x) if is_complex(backend, x) else x


def adjoint(backend: Backend, x: Array) -> Array:
    """The conjugate transpose of each matrix."""
    return conj(backend, x).mT


def compute_squared_magnitude(backend: Backend, x: Array) -> Array:
    return real(backend, conj(backend, x) * x)


def compute_real_inner_product(backend: Backend, a: Array, b: Array) -> Array:
    """The real part of Σᵢ conj(aᵢ)·bᵢ along the first axis."""
    return real(backend, backend.sum_of_products(conj(backend, a), b))
