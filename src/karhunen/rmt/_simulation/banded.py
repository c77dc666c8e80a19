"""Gaussian trials without the data, from the first rows of a banded matrix with the same law.

Reflections reduce the matrix to a band of r + 1 independent entries a row (Dumitriu and Edelman,
2002; Bloemendal and Virág, 2016). The spikes lie along the first r axes, which the reflections
leave alone. With rows counted from 0, and χ(ν) the length of ν real or complex standard normals:

- Data become an upper banded U, with U[i, i] ~ χ(n − i) and U[i, i + r] ~ χ(d − r − i).
- A Wigner matrix stays symmetric, with a normal diagonal and A[i, i − r] ~ χ(size − i).

The entries in between are standard normal. The last axis of every array here counts the trials.

The leading eigenvectors decay within about (r²·min(n, d))^⅓ rows, so only those are drawn. A
trial whose eigenvectors reach the cut is continued, because redrawing would bias the law.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from karhunen._backend import HOST, Array, Floats, RandomSampler
from karhunen._execution.executor import generate_slices
from karhunen._execution.planner import Budget
from karhunen.rmt._laws.limits import spike_fluctuation
from karhunen.rmt._simulation.banded_eigh import banded_eigh, estimate_banded_bytes
from karhunen.rmt._simulation.model import (
    Trials,
    compute_real_inner_product,
    compute_squared_magnitude,
    conj,
    draw_standard_normal,
)

_TAIL_TOL = 2e-9  # Of an eigenvector, at the cut. The errors that it causes go with its square.
# The solver loops over a band's rows in Python, so a longer band would take hours for a curve.
_MAX_ROWS = 50_000


class Band(NamedTuple):
    """A semidefinite matrix as `banded_eigh` takes it, and how its eigenpairs give the results."""

    bands: Array
    compute_results: Callable[[Array, Array], tuple[Array, ...]]


class CovarianceForm:
    """The spikes scale the first r columns of U."""

    def __init__(self, trials: Trials) -> None:
        self._backend = trials.backend
        self._model = trials.model
        self._r = trials.r
        # With one spike there are no entries in between, and the band is real.
        self.is_complex = trials.model.beta == 2 and trials.r > 1

    @property
    def full_size(self) -> int:
        return min(self._model.n_features, self._model.dof + self._r)

    def draw_rows(self, draws: RandomSampler, rows: slice, count: int) -> Array:
        """U[i, i + j] for these rows i and j from 0 to r, as (rows, r + 1, count)."""
        n, r, i = self._model.dof, self._r, np.arange(rows.start, rows.stop)
        degrees = np.stack([n - i, self._model.n_features - r - i], axis=1)
        U = self._draw_inner_entries(draws, self._draw_chi(draws, degrees, count))
        if rows.stop > n:  # U has only n rows. Entries past its last column are never read.
            U[max(0, n - rows.start) :, ...] = 0.0
        return U

    def draw_extras(self, draws: RandomSampler, count: int) -> list[Array]:
        """Draw the random inputs of `build_band` other than the rows."""
        return []

    def build_band(self, U: Array, strengths: Array, *extras: Array) -> Band:
        """`strengths` is (r, count)."""
        bands, (size, width, _) = self._compute_covariance(U), U.shape
        scales = self._backend.xp.sqrt(1 + strengths)
        for column in range(self._r):
            bands[column, ...] *= scales[column, :]
            for b in range(min(width, size - column)):
                bands[column + b, b, :] *= scales[column, :]
        return Band(bands, lambda values, vectors: (values, self._compute_overlaps(vectors)))

    def estimate_entries(self, i: Floats) -> tuple[Floats, Floats]:
        """The typical diagonal and outer entries of the band in the rows i."""
        n = self._model.dof
        a = np.maximum(n - i, 1e-3) / n
        b = np.maximum(self._model.n_features - self._r - i, 1e-3) / n
        return a + b, np.sqrt(a * b)

    def estimate_fluctuation(self, strengths: Floats) -> Floats:
        """About the standard deviation of a spike's eigenvalue."""
        return np.asarray(spike_fluctuation(strengths, self._model.dof, self._model.n_features))

    def _draw_chi(self, draws: RandomSampler, degrees: Array, count: int) -> Array:
        """(*degrees.shape, count). Degrees below 1 count as 1, and must not be used."""
        backend, beta = draws.backend, self._model.beta
        positive = backend.asarray(beta * np.maximum(degrees, 1.0)[..., None])
        squares = draws.draw_chi_square(positive, (*degrees.shape, count))
        return backend.apply_in_place("sqrt", squares if beta == 1 else squares / beta)

    def _draw_inner_entries(self, draws: RandomSampler, ends: Array) -> Array:
        """Rows with these first and last entries, (rows, 2, count), and normal ones between."""
        backend, r, (size, _, count) = draws.backend, self._r, ends.shape
        if r == 1:
            return ends
        between = draw_standard_normal(draws, (size, r - 1, count), self._model.beta)
        ends = backend.cast(ends, between.dtype)
        return backend.xp.concat([ends[:, :1, :], between, ends[:, 1:, :]], axis=1)

    def _compute_covariance(self, U: Array) -> Array:
        """The leading square of UᴴU/n."""
        backend, (size, width, _) = self._backend, U.shape
        bands = backend.full(U.shape, 0.0, U.dtype)
        for j in range(min(width, size)):
            # Row i of U puts conj(U[i, i + j])·U[i, i + j − b] into band b of row i + j.
            for b in range(j + 1):
                bands[j:, b, :] += conj(backend, U[: size - j, j, :]) * U[: size - j, j - b, :]
        bands *= 1 / self._model.dof
        return bands

    def _compute_overlaps(self, vectors: Array) -> Array:
        diagonal = self._backend.xp.stack([vectors[j, j, :] for j in range(self._r)])
        return compute_squared_magnitude(self._backend, diagonal)


class SignalForm(CovarianceForm):
    """The signal adds √(nℓ) to the first r diagonal entries of the data.

    So U's first r × r triangle is the R of a QR decomposition of the data's first r columns. Their
    first r rows are drawn in full, and the others as a triangle of their own.
    """

    def draw_extras(self, draws: RandomSampler, count: int) -> list[Array]:
        """Those columns without the signal, (2r, r, count), and r coordinates of unit vectors."""
        backend, r, beta = draws.backend, self._r, self._model.beta
        residual_dof = self._model.dof - r
        columns = draw_standard_normal(draws, (2 * r, r, count), beta)
        diagonal = self._draw_chi(draws, residual_dof - np.arange(r), count)
        diagonal = backend.cast(diagonal, columns.dtype)
        for i in range(r):
            columns[r + i, i, :] = diagonal[i, :]
            columns[r + i, : i if i < residual_dof else r, :] = 0.0
        coordinates = draw_standard_normal(draws, (r, count), beta)
        residual_norm = self._draw_chi(draws, np.full(r, residual_dof - 1), count)
        residual_norm *= float(residual_dof > 1)
        squares = compute_squared_magnitude(backend, coordinates) + residual_norm**2
        return [columns, coordinates / backend.xp.sqrt(squares)]

    def build_band(self, U: Array, strengths: Array, *extras: Array) -> Band:
        """It overwrites U's first triangle."""
        backend, xp, r, n = self._backend, self._backend.xp, self._r, self._model.dof
        noise, coordinates = extras
        orthonormal: list[Array] = []
        for j in range(r):  # Gram-Schmidt.
            column = xp.asarray(noise[:, j, :], copy=True)
            column[j, :] += xp.sqrt(n * strengths[j, :])
            for i, earlier in enumerate(orthonormal):
                U[i, j - i, :] = backend.sum_of_products(conj(backend, earlier), column)
                column -= earlier * U[i, j - i, :]
            length = xp.sqrt(compute_real_inner_product(backend, column, column))
            U[j, 0, :] = backend.cast(length, U.dtype)
            orthonormal.append(column / length)
        Q = xp.stack(orthonormal, axis=1)

        def compute_left_overlap(j: int, value: Array, vector: Array) -> Array:
            """The left singular vector is Uv/σ. Outside Q's span, its direction is random."""
            parts = []
            for i in range(r):
                reach = min(r + 1, U.shape[0] - i)
                parts.append(backend.sum_of_products(U[i, :reach, :], vector[i : i + reach, :]))
            inside = xp.stack(parts) / xp.sqrt(n * value)
            outside = [
                backend.clamp_min(1 - compute_real_inner_product(backend, x, x), 0.0)
                for x in (inside, Q[j, ...])
            ]
            # The coordinate's law has no preferred sign, so the solver's sign is left out.
            cosine = xp.abs(xp.sum(Q[j, ...] * inside, axis=0))
            return compute_squared_magnitude(
                backend, cosine + coordinates[j, :] * xp.sqrt(outside[0] * outside[1])
            )

        def compute_results(values: Array, vectors: Array) -> tuple[Array, ...]:
            left = [compute_left_overlap(j, values[j, :], vectors[:, j, :]) for j in range(r)]
            return values, self._compute_overlaps(vectors), xp.stack(left)

        return Band(self._compute_covariance(U), compute_results)


class WignerForm(CovarianceForm):
    """The spikes are added to the first r diagonal entries."""

    @property
    def full_size(self) -> int:
        return self._model.n_features

    def draw_rows(self, draws: RandomSampler, rows: slice, count: int) -> Array:
        """A[i, i − j] for these rows i and j from 0 to r, as (rows, r + 1, count)."""
        i = np.arange(rows.start, rows.stop)
        diagonal = draws.draw_normal((len(i), count)) * math.sqrt(2 / self._model.beta)
        outer = self._draw_chi(draws, self.full_size - i, count)
        return self._draw_inner_entries(draws, draws.backend.xp.stack([diagonal, outer], axis=1))

    def build_band(self, U: Array, strengths: Array, *extras: Array) -> Band:
        xp, r = self._backend.xp, self._r
        bands = U * self.full_size**-0.5
        shift = (2 * r + 1) * xp.max(xp.abs(bands), axis=(0, 1))  # It makes them semidefinite.
        bands[:, 0, :] += shift
        bands[:r, 0, :] += strengths
        return Band(
            bands, lambda values, vectors: (values - shift, self._compute_overlaps(vectors))
        )

    def estimate_entries(self, i: Floats) -> tuple[Floats, Floats]:
        return 0 * i, np.sqrt(np.maximum(self.full_size - i, 1e-3) / self.full_size)

    def estimate_fluctuation(self, strengths: Floats) -> Floats:
        return np.asarray(np.sqrt(2 * self._model.overlap_limit(strengths) / self.full_size))


BAND_FORMS = {"covariance": CovarianceForm, "signal": SignalForm, "wigner": WignerForm}


class BandedMethod:
    """Draws and solves truncated bands, and extends those whose eigenvectors reach the cut."""

    def __init__(self, trials: Trials, budget: Budget) -> None:
        self.trials = trials
        self._budget = budget
        self._form = BAND_FORMS[trials.model.name](trials)
        self.size = _estimate_row_count(trials)
        if self.size > _MAX_ROWS:
            model = trials.model
            raise ValueError(
                f"With n_samples={model.n_samples:,} and n_features={model.n_features:,}, a trial "
                f"of {trials.k:,} eigenvalue(s) needs a banded matrix of more than {_MAX_ROWS:,} "
                "rows, which is the limit. Use smaller sizes, or fewer spikes or eigenvalues. For "
                "large sizes, rmt.TracyWidom and rmt.spike_eigenvalue give the limits without a "
                "simulation."
            )
        itemsize = 16 if self._form.is_complex else 8
        self.trial_bytes = estimate_banded_bytes(self.size, trials.r, trials.k, itemsize)
        self.block_size = max(1, trials.backend.profile.banded_seed_block_bytes // self.trial_bytes)
        """Trials that share a seed."""
        self.chunk_size = _choose_chunk_size(trials)
        """Trials that are best solved together."""
        self.remedy = "Use a smaller model"

    def run_trials(self, span: slice) -> tuple[Array, ...]:
        """The results, each (trials, width), for whole blocks of trials."""
        trials, backend, form = self.trials, self.trials.backend, self._form
        blocks = []
        for part in generate_slices(span.stop, self.block_size, span.start):
            draws = backend.make_sampler(trials.derive_seed(part.start))
            count = part.stop - part.start
            rows = form.draw_rows(draws, slice(0, self.size), count)
            blocks.append([rows, *form.draw_extras(draws, count)])
        rows, *extras = (backend.xp.concat(parts, axis=-1) for parts in zip(*blocks, strict=True))
        del blocks
        inputs = [trials.get_strengths(span).mT, *extras]
        results = self._solve_bands(rows, inputs, backend.arange(span))
        return tuple(result.mT for result in results)

    def _solve_bands(
        self, rows: Array, inputs: list[Array], trial_indices: Array
    ) -> tuple[Array, ...]:
        """Solve the trials at `trial_indices`. `inputs` are the strengths and the extras."""
        trials = self.trials
        backend, xp = trials.backend, trials.backend.xp
        form = self._form
        size = rows.shape[0]
        r = trials.r
        band = form.build_band(rows, *inputs)
        values, vectors = banded_eigh(backend, band.bands, trials.k, self._budget)
        results = band.compute_results(values, vectors)
        if size == form.full_size:
            return results
        unconverged = xp.nonzero(xp.max(xp.abs(vectors[-r:, ...]), axis=(0, 1)) > _TAIL_TOL)[0]
        del band, vectors
        extra_rows = slice(size, min(form.full_size, size + size // 2 + r))
        for part in generate_slices(unconverged.shape[0], max(1, rows.shape[-1] // 2)):
            indices = unconverged[part]
            retry_indices, first_rows, *retry_inputs = (
                xp.take(x, indices, axis=x.ndim - 1) for x in (trial_indices, rows, *inputs)
            )
            # Each trial has its own stream for this, so that chunking cannot change it.
            streams = (
                HOST.make_sampler(trials.derive_seed(int(i), size))
                for i in backend.to_host(retry_indices)
            )
            added = np.concat([form.draw_rows(draws, extra_rows, 1) for draws in streams], axis=-1)
            retry_results = self._solve_bands(
                xp.concat([first_rows, backend.asarray(added)]), retry_inputs, retry_indices
            )
            for result, refined in zip(results, retry_results, strict=True):
                backend.put(result, indices, refined)
        return results


def create_banded_methods(trials: Trials, budget: Budget) -> list[BandedMethod]:
    """One method for each run of the grid, since strong spikes need a shorter band than weak ones.

    The runs depend on the grid alone, and so do the draws.
    """
    count = max(1, round(len(trials) / _choose_chunk_size(trials))) if trials.k == trials.r else 1
    runs = generate_slices(len(trials.spikes), max(1, len(trials.spikes) // count))
    seeds = [trials.seed, *(trials.derive_seed(run.start, 0, 0) for run in runs[1:])]
    return [
        BandedMethod(replace(trials, spikes=trials.spikes[run], seed=seed), budget)
        for run, seed in zip(runs, seeds, strict=True)
    ]


def _choose_chunk_size(trials: Trials) -> int:
    return trials.backend.profile.banded_chunk_entries // (trials.k * math.isqrt(trials.r)) + 1


def _estimate_row_count(trials: Trials) -> int:
    """Estimate the rows within which eigenvector k decays, for a low draw of its eigenvalue.

    It is only a first guess. Beyond the point where the eigenvalue leaves the spectrum of the
    local entries, the eigenvector shrinks by a known factor every r rows.
    """
    model, r, k = trials.model, trials.r, trials.k
    form = BAND_FORMS[model.name](trials)
    centre, scale = model.edge_scaling()
    low = centre - scale * ((1.5 * math.pi * k) ** (2 / 3) + 2)
    if k == r:
        min_strength = np.asarray(trials.spikes[:, -1].min())
        if r == 1:  # Fitted to the longest eigenvectors of simulated trials.
            threshold_ratio = model.threshold / max(float(min_strength), model.threshold)
            spread = 2.7 * form.estimate_fluctuation(min_strength) + 6 * scale * threshold_ratio**4
        else:  # Neighbouring spikes push the weakest further down.
            spread = (3 + 2 * math.sqrt(r)) * form.estimate_fluctuation(min_strength) + 6 * scale
        low = max(low, model.eigenvalue_limit(min_strength) - spread)
    upper_bound = 100 * r + int(60 * math.cbrt(r * r * k * model.rank))
    rows = np.arange(min(form.full_size, upper_bound, _MAX_ROWS), dtype=float)
    diagonal, outer = form.estimate_entries(rows)
    decay = np.cumsum(np.arccosh(np.maximum((low - diagonal) / (2 * outer), 1))) / r
    row_count = max(int(np.searchsorted(decay, -math.log(_TAIL_TOL) - 1)) + 2 * r + 1, k + r)
    return min(form.full_size, row_count)
