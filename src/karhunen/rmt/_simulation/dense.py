"""Trials that draw the whole matrix, for any noise distribution and any estimator.

Each model's matrices are drawn together with their true directions.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from karhunen._arguments import check_choice, check_count, check_number
from karhunen._backend import Array, Backend, DType, RandomSampler, asarray
from karhunen._data.checks import check_finite
from karhunen._data.inputs import as_rows
from karhunen._execution.executor import generate_slices
from karhunen.linalg._eigh import EigenSolver
from karhunen.linalg._operators import MatrixOperator
from karhunen.linalg._results import resolve_tolerance
from karhunen.rmt._simulation.model import (
    SpikedModel,
    Trials,
    adjoint,
    as_complex,
    compute_squared_magnitude,
    conj,
    draw_standard_normal,
    is_complex,
    real,
)

type Noise = str | Callable[[np.random.Generator, tuple[int, ...]], Any]
type Sampler = Callable[[RandomSampler, int, tuple[int, ...]], Array]

_NOISES = ("gaussian", "rademacher", "uniform", "student-t")
_MAX_NOISE_ENTRY = 1e15  # Sums of squares of larger entries could overflow float32.

type Estimator = Callable[[Array], Any]

# In units of the least noise variance. In float32, the rounding of a stronger spike, or of a
# variance that is as far above the least, would bias the eigenvalues below it.
_MAX_FLOAT32_SPIKE = 100


def create_sampler(noise: Noise, df: float) -> Sampler:
    """A function (generator, seed, shape) that draws noise of mean 0 and variance 1."""
    if callable(noise):
        return lambda draws, seed, shape: _draw_user_noise(draws.backend, noise, seed, shape)
    name = check_choice(
        "noise", noise, _NOISES, alternative="a function of a Generator and a shape"
    )
    if name == "student-t":
        df = check_number("df", df, above=2)

    def draw_noise(draws: RandomSampler, _: int, shape: tuple[int, ...]) -> Array:
        if name == "rademacher":
            return draws.draw_signs(shape)
        if name == "uniform":
            return (draws.draw_uniform(shape) - 0.5) * math.sqrt(12)
        backend = draws.backend
        values = draws.draw_normal(shape)
        if name == "student-t":
            values /= backend.xp.sqrt(draws.draw_chi_square(backend.full((), df), shape) / (df - 2))
        return values

    return draw_noise


def _draw_user_noise(
    backend: Backend, noise: Callable[..., Any], seed: int, shape: tuple[int, ...]
) -> Array:
    """Call the user's noise function, validate its result, and return it in float64."""
    values = asarray(noise(np.random.default_rng(seed), shape), backend)
    if tuple(values.shape) != shape:
        raise ValueError(f"noise(rng, {shape}) must return that shape, not {tuple(values.shape)}.")
    rows = as_rows(values, "The noise", batched=True)
    if float(backend.xp.max(check_finite(rows, "The noise"))) > _MAX_NOISE_ENTRY:
        raise ValueError("The noise has entries beyond 1e15. Scale it to variance 1.")
    return rows.astype(backend.xp.float64).collect()


def has_fourth_moment(noise: Noise, df: float) -> bool:
    """Whether the noise is known to have independent entries, variance 1 and a fourth moment.

    Without a finite fourth moment, the largest eigenvalue of the noise alone is unbounded.
    """
    return not callable(noise) and (noise != "student-t" or df > 4)


class MatrixBatch(NamedTuple):
    """X is (trials, n, d), `directions` (trials, d, r), and a signal's `left` (trials, n, r)."""

    X: Array
    directions: Array
    left: Array | None


@dataclass(frozen=True)
class Directions:
    """The true directions: `fixed` as (d, r), or `support` entries of ±1/√support, or random."""

    fixed: np.ndarray[Any, Any] | None = None
    support: int | None = None

    @property
    def is_uniform(self) -> bool:
        return self.fixed is None and self.support is None

    def draw_vectors(self, draws: RandomSampler, shape: tuple[int, int, int], beta: int) -> Array:
        """Orthonormal columns, (trials, d, r)."""
        backend, xp, (count, d, r) = draws.backend, draws.backend.xp, shape
        dtype = xp.float64 if beta == 1 else xp.complex128
        if self.fixed is not None:
            return xp.broadcast_to(backend.asarray(self.fixed, dtype), shape)
        if self.support is None:
            return _orthonormalize_columns(backend, draw_standard_normal(draws, shape, beta))
        # A random permutation assigns the features to the spikes.
        spike_indices = xp.argsort(draws.draw_uniform((count, d)), axis=-1) // self.support
        is_member = backend.to_float64(spike_indices[..., None] == backend.arange(slice(0, r)))
        return backend.cast(is_member * draws.draw_signs(shape) / math.sqrt(self.support), dtype)


def validate_directions(directions: Any, model: SpikedModel, r: int) -> Directions:
    d = model.n_features
    if isinstance(directions, str):
        check_choice("directions", directions, ["random"], alternative="a support size or an array")
        return Directions()
    if not len(np.shape(directions)):
        upper_bound = (f"n_features over the {r} spike(s)", d // r)
        return Directions(support=check_count("directions", directions, maximum=upper_bound))
    array = np.atleast_2d(asarray(directions, "numpy"))
    if array.shape != (r, d) or array.dtype.kind not in ("biuf" if model.beta == 1 else "biufc"):
        raise ValueError(
            f"directions must have one row for each spike, of shape ({r}, {d}), and be real unless "
            f"beta=2. It has shape {array.shape} and dtype {array.dtype}."
        )
    with np.errstate(all="ignore"):
        unit = array / np.abs(array).max(axis=1, keepdims=True).astype(np.float64)
        unit /= np.linalg.norm(unit, axis=1, keepdims=True)
    if not np.allclose(unit @ unit.conj().T, np.eye(r), atol=1e-5):
        raise ValueError(
            "The rows of directions must be finite, not zero, and orthogonal to each other. "
            "numpy.linalg.qr makes them so."
        )
    return Directions(fixed=np.ascontiguousarray(unit.T))


def draw_matrices(
    trials: Trials, noise: Sampler, directions: Directions, span: slice
) -> MatrixBatch:
    """Noise plus the spikes, in float64 or complex128. Data are not yet centred."""
    backend, xp, model = trials.backend, trials.backend.xp, trials.model
    count, n, d, r = span.stop - span.start, model.n_samples, model.n_features, trials.r
    draws = backend.make_sampler(trials.derive_seed(span.start))
    right = directions.draw_vectors(draws, (count, d, r), model.beta)
    strengths = trials.get_strengths(span)[:, None, :]
    left = None
    if model.is_wigner:
        factors = right * strengths
    else:
        factors = draw_standard_normal(draws, (count, n, r), model.beta)
        if model.name == "signal":
            if model.center:
                center_columns(backend, factors)
            left = _orthonormalize_columns(backend, factors)
            factors = left * math.sqrt(model.dof)
        factors = factors * xp.sqrt(strengths)

    parts = [
        noise(draws, trials.derive_seed(span.start, i), (count, n, d)) for i in range(model.beta)
    ]
    X = parts[0] if model.beta == 1 else as_complex(backend, *parts)
    del parts
    if model.is_wigner:
        X = (X + adjoint(backend, X)) / math.sqrt(2 * n)
    if model.noise_variances is not None:
        X *= backend.asarray(np.sqrt(model.noise_variances))
    # One spike makes an outer product, for which `matmul` is slow.
    X += factors * adjoint(backend, right) if r == 1 else factors @ adjoint(backend, right)
    return MatrixBatch(X, right, left)


def center_columns(backend: Backend, X: Array) -> None:
    """Subtract the columns' means, in place."""
    X -= backend.xp.sum(X, axis=-2, keepdims=True) / X.shape[-2]


def _orthonormalize_columns(backend: Backend, columns: Array) -> Array:
    """The Q of each QR decomposition whose R has a positive diagonal. It is uniformly random."""
    xp = backend.xp
    if columns.shape[-1] == 1:
        squares = xp.sum(compute_squared_magnitude(backend, columns), axis=-2, keepdims=True)
        return columns / xp.sqrt(squares)
    for _ in range(2):  # Cholesky QR, twice, is orthonormal to rounding.
        lower = backend.cholesky(adjoint(backend, columns) @ columns)
        columns = adjoint(backend, backend.solve_lower(lower, adjoint(backend, columns)))
    return columns


class DenseMethod:
    """Draws X (n, d), and decomposes the smaller of XᴴX and XXᴴ, or a Wigner matrix itself."""

    def __init__(
        self, trials: Trials, noise: Sampler, directions: Directions, dtype: DType
    ) -> None:
        xp, model, profile = trials.backend.xp, trials.model, trials.backend.profile
        self.trials = trials
        self._noise = noise
        self._directions = directions
        self._is_float32 = dtype == xp.float32 and self._supports_float32()
        dtypes = (xp.float64, xp.float32) if model.beta == 1 else (xp.complex128, xp.complex64)
        self._dtype = dtypes[self._is_float32]
        n, d = model.n_samples, model.n_features
        self._size = min(n, d)
        self.trial_bytes = 8 * model.beta * (4 * n * d + 6 * self._size**2)
        self.block_size = max(1, profile.dense_seed_block_bytes // self.trial_bytes)
        """The number of consecutive trials that are drawn from one seed."""
        blocks_per_chunk = 4 if self.block_size == 1 and not profile.is_gpu else 16
        self.chunk_size = self.block_size * blocks_per_chunk
        """The number of trials that it is fastest to solve as one stack."""
        self.remedy = "Use smaller sizes, or white Gaussian noise with the banded method"

    def run_trials(self, span: slice) -> tuple[Array, ...]:
        """The results, each (trials, width), for whole blocks of trials."""
        trials, backend, xp = self.trials, self.trials.backend, self.trials.backend.xp
        model, r, count = trials.model, trials.r, span.stop - span.start
        matrices = backend.empty((count, self._size, self._size), self._dtype)
        targets = []
        for part in generate_slices(count, self.block_size):
            drawn = self._draw_block(slice(span.start + part.start, span.start + part.stop))
            matrices[part, ...], block_targets = self._reduce_matrices(drawn)
            targets.append(block_targets)
        values, vectors = self._compute_eigenpairs(matrices)

        overlaps = []
        is_wide = model.n_samples < model.n_features
        for is_left, parts in enumerate(zip(*targets, strict=True)):
            cosines = xp.sum(conj(backend, vectors[..., :r]) * xp.concat(parts), axis=-2)
            squares = compute_squared_magnitude(backend, cosines)
            if is_left != is_wide:  # The singular vector on the other side is Xv/σ or Xᴴu/σ.
                squares = xp.where(values[:, :r] > 0, squares / values[:, :r], 0.0)
            overlaps.append(squares)
        return values if model.is_wigner else values / model.dof, *overlaps

    def _supports_float32(self) -> bool:
        variances = self.trials.model.noise_variances
        variances = np.ones(1) if variances is None else variances
        excess = self.trials.spikes.max() + np.ptp(variances)
        return bool(excess <= _MAX_FLOAT32_SPIKE * variances.min())

    def _draw_block(self, span: slice) -> MatrixBatch:
        drawn = draw_matrices(self.trials, self._noise, self._directions, span)
        if self.trials.model.center:
            center_columns(self.trials.backend, drawn.X)
        return drawn

    def _reduce_matrices(self, drawn: MatrixBatch) -> tuple[Array, list[Array]]:
        """The matrix to decompose, and the true directions in the space of its eigenvectors."""
        backend, model, (X, right, left) = self.trials.backend, self.trials.model, drawn
        rounded = backend.cast(X, self._dtype)
        if model.is_wigner:
            return rounded, [right]
        if model.n_samples < model.n_features:
            targets = [X @ right] if left is None else [X @ right, left]
            return rounded @ adjoint(backend, rounded), targets
        targets = [right] if left is None else [right, adjoint(backend, X) @ left]
        return adjoint(backend, rounded) @ rounded, targets

    def _compute_eigenpairs(self, matrices: Array) -> tuple[Array, Array]:
        trials, backend, xp = self.trials, self.trials.backend, self.trials.backend.xp
        if is_complex(backend, matrices):  # The iterative solver is for real matrices.
            values, vectors = backend.eigh(backend.cast(matrices, xp.complex128))
            return values[:, : trials.k], vectors[..., : trials.k]
        # Choose the method here, because "auto" is tuned for one large matrix. On a stack of small
        # ones, Lanczos is faster only if few of their eigenvalues are requested.
        uses_lanczos = self._size >= backend.profile.stacked_lanczos_size * (trials.k + 2)
        solver = EigenSolver(
            1e-6 if self._is_float32 else resolve_tolerance(None, backend, xp.float64),
            np.random.default_rng(trials.seed),
            "lanczos" if uses_lanczos else "dense",
            max_passes=10 * self._size,
            width=trials.k + 1,
        )
        result = solver.find_eigenpairs(MatrixOperator(as_rows(matrices, batched=True)), trials.k)
        return result.values, result.vectors


class EstimatorMethod(DenseMethod):
    """The user's estimator finds one direction. Its "eigenvalue" is the variance along it."""

    def __init__(
        self,
        trials: Trials,
        noise: Sampler,
        directions: Directions,
        dtype: DType,
        estimator: Estimator,
    ) -> None:
        super().__init__(trials, noise, directions, dtype)
        self._estimator = estimator
        self.remedy = "Use smaller sizes"

    def run_trials(self, span: slice) -> tuple[Array, ...]:
        blocks = map(self._run_block, generate_slices(span.stop, self.block_size, span.start))
        return tuple(map(self.trials.backend.xp.concat, zip(*blocks, strict=True)))

    def _supports_float32(self) -> bool:
        """The estimator gets the dtype that was asked for. Its answer is scored in float64."""
        return True

    def _run_block(self, span: slice) -> tuple[Array, ...]:
        backend, xp, model = self.trials.backend, self.trials.backend.xp, self.trials.model

        def compute_inner(a: Array, b: Array) -> Array:
            return xp.sum(conj(backend, a) * b, axis=-2)

        X, right, left = self._draw_block(span)
        estimate = self._estimate_directions(X)
        scores = X @ estimate
        overlap = compute_squared_magnitude(backend, compute_inner(estimate, right))
        if model.is_wigner:
            return real(backend, compute_inner(estimate, scores)), overlap
        squares = real(backend, compute_inner(scores, scores))
        if left is None:
            return squares / model.dof, overlap
        left_overlap = compute_squared_magnitude(backend, compute_inner(scores, left)) / squares
        return squares / model.dof, overlap, xp.where(squares > 0, left_overlap, 0.0)

    def _estimate_directions(self, X: Array) -> Array:
        """Return unit directions, (trials, d, 1). The estimator may overwrite its copy of X."""
        backend, xp, (count, _, d) = self.trials.backend, self.trials.backend.xp, X.shape
        output = self._estimator(xp.astype(X, self._dtype, copy=True))
        if not isinstance(output, list) and not hasattr(output, "shape"):
            raise TypeError(f"estimator must return an array, and it returned {type(output)}.")
        estimate = asarray(output, backend)
        if tuple(estimate.shape) != (count, d):
            raise ValueError(
                f"estimator got a batch of shape {tuple(X.shape)}, so it must return one direction "
                f"for each matrix, of shape {(count, d)}. It returned {tuple(estimate.shape)}."
            )
        if is_complex(backend, estimate) and not is_complex(backend, X):
            raise ValueError("estimator returned complex directions for real data.")
        estimate = backend.cast(estimate, X.dtype)
        largest = xp.max(xp.abs(estimate), axis=-1, keepdims=True)
        if not bool(xp.all(xp.isfinite(largest) & (largest > 0))):
            raise ValueError(
                "estimator returned a direction with NaN or infinity, or one of zeros. "
                "Where it finds nothing, let it return any other vector."
            )
        estimate = estimate / largest
        squares = xp.sum(compute_squared_magnitude(backend, estimate), axis=-1, keepdims=True)
        return (estimate / xp.sqrt(squares))[..., None]
