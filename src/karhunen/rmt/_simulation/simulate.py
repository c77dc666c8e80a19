"""Monte Carlo for spiked random matrices: the leading eigenvalues and their vectors' overlaps.

Every public simulation runs an experiment: a model with its noise, its method and its backend.
"""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from karhunen._arguments import Seed, check_choice, check_count, check_random_state
from karhunen._backend import (
    Array,
    Backend,
    DevicePickleMixin,
    Floats,
    asarray,
    resolve_backend,
)
from karhunen._execution.budget import get_memory_budget, require_memory, require_result_memory
from karhunen._execution.cluster import map_on_cluster
from karhunen._execution.executor import enter_execution_context, generate_slices, map_reduce
from karhunen._execution.planner import Budget, plan_items
from karhunen._schema import (
    DeviceArray,
    HostArray,
    HostCollection,
    NestedObject,
    Scalar,
    register_schema,
)
from karhunen.rmt._simulation.banded import BandedMethod, create_banded_methods
from karhunen.rmt._simulation.dense import (
    DenseMethod,
    Directions,
    Estimator,
    EstimatorMethod,
    Noise,
    create_sampler,
    draw_matrices,
    has_fourth_moment,
    validate_directions,
)
from karhunen.rmt._simulation.model import SpikedModel, Trials, create_spiked_model, validate_spikes

type _Method = BandedMethod | DenseMethod


@dataclass(frozen=True, kw_only=True)
class SimulationOptions:
    """The keyword arguments that every simulation accepts. `simulate_spiked` documents them."""

    directions: Any = "random"
    noise: Noise = "gaussian"
    df: float = 5
    method: str = "auto"
    backend: str | Backend | None = None
    dtype: DTypeLike = "float64"
    random_state: Seed = None
    client: Any = None


@register_schema(
    "SpikedDraws",
    eigenvalues=DeviceArray("... t _"),
    overlaps=DeviceArray("... t r"),
    spikes=HostArray("... r"),
    method=Scalar(str),
    left_overlaps=DeviceArray("... t r", optional=True),
    model=NestedObject(SpikedModel, optional=True),
    settings=HostCollection(dict, optional=True),
)
@dataclass(frozen=True, repr=False)
class SpikedDraws(DevicePickleMixin):
    """The trials of `simulate_spiked` or `simulate_wigner`.

    Attributes
    ----------
    eigenvalues : array of shape (..., n_trials, n_eigenvalues)
        The largest eigenvalues, descending.
    overlaps : array of shape (..., n_trials, r)
        The squared cosine between eigenvector j and spike j. For equal spikes the pairing is
        arbitrary.
    spikes : ndarray of shape (..., r)
        The strengths, descending.
    method : {"banded", "dense"}
        The method that ran.
    left_overlaps : array of shape (..., n_trials, r) or None
        The overlaps of the left singular vectors, in the signal model.
    model : SpikedModel or None
        The model, with its threshold and limits. It is None in a file of format 1.
    settings : dict or None
        The keyword arguments `noise`, `df`, `directions`, `method`, `dtype` and `random_state`
        that repeat the run. A function is recorded by its name only. It is None in a file of
        format 1 or 2.

    Examples
    --------
    >>> import karhunen
    >>> karhunen.simulate_spiked(30, 10, 2, n_trials=5)
    <SpikedDraws by the banded method: eigenvalues (5, 1), overlaps (5, 1)>
    """

    eigenvalues: Array
    overlaps: Array
    spikes: NDArray[np.float64]
    method: str
    left_overlaps: Array | None = None
    model: SpikedModel | None = None
    settings: dict[str, Any] | None = None

    def __repr__(self) -> str:
        shapes = (
            f"eigenvalues {tuple(self.eigenvalues.shape)}, overlaps {tuple(self.overlaps.shape)}"
        )
        return f"<SpikedDraws by the {self.method} method: {shapes}>"


class SpikedSample(NamedTuple):
    """The result of `sample_spiked`.

    Attributes
    ----------
    X : array of shape (n, d)
        The data matrix.
    directions : array of shape (r, d)
        The true directions, strongest first.

    Examples
    --------
    >>> import karhunen
    >>> karhunen.sample_spiked(30, 10, [4, 2]).directions.shape
    (2, 10)
    """

    X: Array
    directions: Array


def simulate_spiked(
    n_samples: int,
    n_features: int,
    spikes: Any,
    n_trials: int = 1000,
    *,
    model: str = "covariance",
    beta: int = 1,
    noise_variances: Any = None,
    n_eigenvalues: int | None = None,
    center: bool = False,
    **options: Any,
) -> SpikedDraws:
    """Draw the leading eigenvalues of a spiked sample covariance, and the eigenvectors' overlaps.

    A trial with white Gaussian noise costs about r³·(r²·min(n, d))^⅓ operations, and never forms
    the data. Any other costs n·d·min(n, d).

    Parameters
    ----------
    n_samples, n_features : int
        The shape n × d of the data.
    spikes : float or array of shape (..., r)
        The strengths ℓ, from 0 to 1e8. The last axis holds one model's spikes, and the others
        are a grid of models, so a range of single spikes has the shape (strengths, 1).
    n_trials : int, default=1000
        The number of independent trials for each model.
    model : {"covariance", "signal"}, default="covariance"
        "covariance" has independent rows, whose covariance is the noise's plus Σ ℓⱼ vⱼvⱼᵀ.
        "signal" is the fixed matrix Σ √(nℓⱼ)·uⱼvⱼᵀ plus noise, and has `left_overlaps` too.
    beta : {1, 2}, default=1
        1 for real entries, 2 for complex entries.
    noise_variances : array of shape (d,), optional
        The noise variance of each column. By default all are 1.
    n_eigenvalues : int, optional
        From r, the default, up to the matrix's rank.
    center : bool, default=False
        Subtract the sample mean and use n − 1 instead of n, in a signal's size too. By default
        the covariance is XᵀX/n.
    **options
        These keyword arguments, which all the simulations share.

        directions : "random", int or array of shape (r, d), default="random"
            The true vⱼ: uniformly random, or with this many entries of equal size on a random
            support, or given as orthogonal rows, strongest first.
        noise : {"gaussian", "rademacher", "uniform", "student-t"} or callable, default="gaussian"
            The law of the noise's entries, scaled to variance 1. A callable takes a NumPy
            Generator and a shape (trials, n, d), and may be called from several threads. Its
            draws are not rescaled. Complex noise is two draws over √2.
        df : float, default=5
            The degrees of freedom of "student-t", above 2.
        method : {"auto", "banded", "dense"}, default="auto"
            "auto" is "banded" for white Gaussian noise, where the two have the same law.
        backend : str, optional
            Where to run. By default, where `spikes` is.
        dtype : {"float64", "float32"}, default="float64"
            The results' dtype. Only the dense method computes in float32, and only for spikes
            and variances up to about 100 times the smallest noise variance.
        random_state : int, Generator or None, default=None
            A seed gives the same draws on every CPU backend, whatever the budget and the threads.
            A GPU has its own stream.
        client : distributed.Client, optional
            Share the trials among its workers. The result does not depend on their number.

    Returns
    -------
    SpikedDraws
        The eigenvalues and the overlaps of every trial.

    Raises
    ------
    ValueError
        If an argument is out of range, or conflicts with another.
    MemoryError
        If the results exceed the memory, or the smallest batch of trials exceeds the budget.

    Notes
    -----
    The banded method draws about 10·(r²·min(n, d))^⅓ rows of a band, and raises above 50,000 rows:
    for one spike at or below the threshold, from about n = d = 2e11. Each left overlap has its
    exact law, but the terms of order 1/n in those of several spikes are drawn independently.

    For a few eigenvalues of a large real matrix, the dense method iterates to a relative error of
    1e-8 (1e-6 in float32), which leaves the overlaps accurate to about 1e-3. A trial needs about
    32·n·d + 48·min(n, d)² bytes of the budget, and twice that if it is complex.

    Trials are seeded in fixed blocks, so a long run needs a budget of at least 4 MiB (banded) or 8
    MiB (dense) on the host, and 256 or 512 MiB on a GPU. Eigenvalues under about 1e-14 of the first
    are lost to rounding.

    References
    ----------
    - Johnstone (2001), "On the distribution of the largest eigenvalue in principal components
      analysis", Annals of Statistics 29(2).

    Examples
    --------
    >>> import karhunen
    >>> draws = karhunen.simulate_spiked(400, 100, 1, n_trials=200, random_state=0)
    >>> print(f"{draws.eigenvalues.mean():.1f} {draws.overlaps.mean():.1f}")
    2.5 0.6
    """
    check_choice("model", model, ("covariance", "signal"), alternative="a call of simulate_wigner")
    spiked_model = create_spiked_model(model, n_samples, n_features, center, beta, noise_variances)
    return _simulate_model(spiked_model, spikes, n_trials, n_eigenvalues, options)


def simulate_wigner(
    size: int,
    spikes: Any,
    n_trials: int = 1000,
    *,
    beta: int = 1,
    n_eigenvalues: int | None = None,
    **options: Any,
) -> SpikedDraws:
    """Draw the leading eigenvalues of (G + Gᵀ)/√(2·size) + Σ θⱼ uⱼuⱼᵀ, and the overlaps.

    G has independent entries. The bulk ends at 2, and a spike separates from it above θ = 1.

    Parameters
    ----------
    size : int
        The order of the matrix.
    spikes : float or array of shape (..., r)
        The strengths θ, as in `simulate_spiked`.
    n_trials : int, default=1000
        The number of independent trials for each model.
    beta : {1, 2}, default=1
        1 for real entries, 2 for complex entries.
    n_eigenvalues : int, optional
        From r, the default, up to the matrix's rank.
    **options
        The options of `simulate_spiked`.

    Returns
    -------
    SpikedDraws
        The eigenvalues and the overlaps of every trial.

    Raises
    ------
    ValueError
        If an argument is out of range, or conflicts with another.
    MemoryError
        If the results exceed the memory, or the smallest batch of trials exceeds the budget.

    Examples
    --------
    >>> import karhunen
    >>> draws = karhunen.simulate_wigner(400, 2, n_trials=200, random_state=0)
    >>> print(f"{draws.eigenvalues.mean():.1f}")
    2.5
    """
    model = create_spiked_model("wigner", size, None, False, beta, None)
    return _simulate_model(model, spikes, n_trials, n_eigenvalues, options)


def sample_spiked(
    n_samples: int,
    n_features: int,
    spikes: Any,
    *,
    model: str = "covariance",
    beta: int = 1,
    noise_variances: Any = None,
    **options: Any,
) -> SpikedSample:
    """Draw one matrix of a spiked model.

    Parameters
    ----------
    n_samples, n_features : int
        The shape n × d of the matrix.
    spikes : float or array of shape (r,)
        The strengths, from 0 to 1e8.
    model : {"covariance", "signal", "wigner"}, default="covariance"
        The model of `simulate_spiked` or `simulate_wigner`.
    beta : {1, 2}, default=1
        1 for real entries, 2 for complex entries.
    noise_variances : array of shape (d,), optional
        The noise variance of each column. By default all are 1.
    **options
        `directions`, `noise`, `df`, `backend`, `dtype` and `random_state`, as in
        `simulate_spiked`.

    Returns
    -------
    SpikedSample
        It unpacks as `X, directions`.

    Raises
    ------
    ValueError
        If an argument is out of range, or conflicts with another.
    MemoryError
        If the matrix exceeds the memory.

    Examples
    --------
    >>> import karhunen
    >>> X, directions = karhunen.sample_spiked(30, 10, [4, 2], random_state=0)
    >>> X.shape, directions.shape
    ((30, 10), (2, 10))
    """
    if unused := sorted(options.keys() & {"method", "client"}):
        raise TypeError(f"sample_spiked() got an unexpected keyword argument {unused[0]!r}.")
    spiked_model = create_spiked_model(model, n_samples, n_features, False, beta, noise_variances)
    n, d = spiked_model.n_samples, spiked_model.n_features
    strengths = validate_spikes(spikes, n if model == "signal" else d, d)
    if strengths.ndim > 1:
        raise ValueError(f"spikes must be one model's, of shape (r,), and it is {strengths.shape}.")
    r = len(strengths)
    experiment = Experiment(spiked_model, spikes, r, SimulationOptions(**options))
    _check_pairing(spikes, strengths, experiment.directions)
    device = experiment.backend
    with enter_execution_context(device, "sample_spiked"):
        # Two float64 copies each of the data, the factors and the directions.
        nbytes = 16 * beta * (n * d + r * (n + d))
        purpose = f"A {n:,} × {d:,} sample with {r:,} spike(s)"
        require_result_memory(device, nbytes, purpose, "Ask for a smaller one")
        trials = experiment.create_trials(strengths[None], 1)
        X, V, _ = draw_matrices(trials, experiment.noise, experiment.directions, slice(0, 1))
        xp, precision = device.xp, experiment.dtype
        if beta == 2:
            precision = xp.complex64 if precision == xp.float32 else xp.complex128
        return SpikedSample(device.cast(X[0, ...], precision), xp.astype(V[0, ...].mT, precision))


def _simulate_model(
    model: SpikedModel, spikes: Any, n_trials: int, k: int | None, options: dict[str, Any]
) -> SpikedDraws:
    grid = validate_spikes(spikes, model.dof, model.n_features)
    trial_count = check_count("n_trials", n_trials)
    r = grid.shape[-1]
    bound = "size" if model.is_wigner else "the covariance's rank"
    k = check_count("n_eigenvalues", r if k is None else k, minimum=r, maximum=(bound, model.rank))
    experiment = Experiment(model, spikes, r, SimulationOptions(**options))
    _check_pairing(spikes, grid, experiment.directions)
    device, label = experiment.backend, "simulate_wigner" if model.is_wigner else "simulate_spiked"
    with enter_execution_context(device, label, unit="trials"):
        trials = experiment.create_trials(grid.reshape(-1, r), trial_count, k)
        (results,) = experiment.run_batches(trials)
        shape = (*grid.shape[:-1], trial_count, -1)
        eigenvalues, overlaps, *left = (device.xp.reshape(x, shape) for x in results)
    return SpikedDraws(
        eigenvalues,
        overlaps,
        grid,
        experiment.method,
        left[0] if left else None,
        experiment.model,
        experiment.settings,
    )


def _check_pairing(spikes: Any, descending: NDArray[np.float64], directions: Directions) -> None:
    if directions.fixed is not None and not np.all(asarray(spikes, "numpy") == descending):
        raise ValueError(
            "With given directions, spikes must be in descending order, so that each goes with its "
            "row. Reorder both."
        )


class Experiment:
    """The validated options for a model with r spikes, and the loop that runs its trials.

    `settings` are the keyword arguments that repeat the run, which each result records.
    """

    def __init__(
        self,
        model: SpikedModel,
        spikes: Any,
        r: int,
        options: SimulationOptions,
        estimator: Estimator | None = None,
    ) -> None:
        noise, random_state = options.noise, options.random_state
        if estimator is not None and not callable(estimator):
            raise TypeError(f"estimator={estimator!r} must be a function of a batch of matrices.")
        if random_state is None:  # JSON readers keep integers exact up to 2⁵³.
            random_state = int(check_random_state(None).integers(2**53))
        self.backend = resolve_backend(options.backend, spikes)
        self.noise = create_sampler(noise, options.df)
        self.directions = validate_directions(options.directions, model, r)
        self.estimator = estimator
        self.method = _resolve_method(options.method, model, noise, estimator)
        self.dtype = self.backend.resolve_float_dtype(options.dtype)
        self.client = options.client
        # In unequal noise, the limits hold only for uniformly random directions.
        is_isotropic = self.directions.is_uniform or model.noise_variances is None
        has_limits = is_isotropic and has_fourth_moment(noise, options.df)
        self.model = replace(model, has_limits=has_limits)
        self.settings: dict[str, Any] = {
            "noise": format_function(noise) if callable(noise) else noise,
            "df": float(options.df) if noise == "student-t" else None,
            "directions": self.directions.support or "random",
            "method": self.method,
            "dtype": f"float{8 * self.backend.get_itemsize(self.dtype)}",
            "random_state": _copy_random_state(random_state),
        }
        if self.directions.fixed is not None:
            self.settings["directions"] = asarray(options.directions, "numpy").copy()
        self.rng = check_random_state(random_state)

    def create_trials(self, spikes: Floats, trial_count: int, k: int | None = None) -> Trials:
        """`trial_count` trials for each row of `spikes`, with a new seed."""
        seed = int(self.rng.integers(2**63))
        return Trials(self.backend, self.model, spikes, trial_count, k or spikes.shape[1], seed)

    def run_batches(self, *batches: Trials) -> list[list[Array]]:
        """For each batch: eigenvalues, overlaps and a signal's left overlaps, (sets, count, width).

        All their chunks share one pass, and so the threads and the progress bar. A batch may have
        sizes of its own.
        """
        backend = self.backend
        total = sum(map(len, batches))
        nbytes = sum(len(trials) * sum(trials.widths) for trials in batches)
        nbytes *= backend.get_itemsize(self.dtype)
        require_result_memory(backend, nbytes, f"Holding {total:,} trials", "Lower n_trials")
        budget = get_memory_budget(backend)
        methods = [method for trials in batches for method in self._create_methods(trials, budget)]
        chunks, worker_count = self._plan_chunks(methods, total, budget)
        results = [backend.empty((total, width), self.dtype) for width in batches[0].widths]

        def run_chunk(span: slice) -> tuple[Array, ...]:
            method, first = chunks[span.start][1:]
            return method.run_trials(slice(span.start - first, span.stop - first))

        def store_chunk(span: slice, outputs: tuple[Array, ...]) -> None:
            for result, part in zip(results, outputs, strict=True):
                result[span, :] = backend.cast(part, self.dtype)

        slices = [span for span, _, _ in chunks.values()]
        if self.client is None:
            map_reduce(
                backend,
                slices,
                lambda span: store_chunk(span, run_chunk(span)),
                worker_count=worker_count,
            )
        else:
            for span, outputs in map_on_cluster(self.client, backend, slices, run_chunk):
                store_chunk(span, outputs)
        grouped, stop = [], 0
        for trials in batches:
            start, stop = stop, stop + len(trials)
            shape = (len(trials.spikes), trials.trials_per_set, -1)
            grouped.append([backend.xp.reshape(x[start:stop, :], shape) for x in results])
        return grouped

    def _create_methods(self, trials: Trials, budget: Budget) -> Sequence[_Method]:
        if self.method == "banded":
            return create_banded_methods(trials, budget)
        arguments = (trials, self.noise, self.directions, self.dtype)
        if self.estimator is None:
            return [DenseMethod(*arguments)]
        return [EstimatorMethod(*arguments, self.estimator)]

    def _plan_chunks(
        self, methods: Sequence[_Method], total: int, budget: Budget
    ) -> tuple[dict[int, tuple[slice, _Method, int]], int]:
        """Return {start: (span, method, the method's first trial)}, and the worker count."""
        backend, profile = self.backend, self.backend.profile
        if self.client is not None:  # Each chunk then runs on one thread of a worker.
            profile = replace(profile, threads=1, max_workers=1)
        chunks, first, worker_count = {}, 0, profile.max_workers
        for method in methods:
            count = len(method.trials)
            block_bytes = min(method.block_size, count) * method.trial_bytes
            require_memory(backend, block_bytes, "The smallest batch of trials", method.remedy)
            best_batch = max(1, method.chunk_size // method.block_size)
            total_blocks = math.ceil(total / method.block_size)
            plan = plan_items(profile, budget.total, total_blocks, block_bytes, best_batch)
            worker_count = min(worker_count, plan.worker_count)
            block_count = math.ceil(count / method.block_size)
            chunk_count = math.ceil(block_count / plan.block_size)
            size = math.ceil(block_count / chunk_count) * method.block_size
            for span in generate_slices(first + count, size, first):
                chunks[span.start] = (span, method, first)
            first += count
        return chunks, worker_count


def format_function(function: Any) -> str:
    """Return the text that stands for a callable in `settings`. No argument accepts it."""
    return f"<function {getattr(function, '__name__', type(function).__name__)}>"


def _copy_random_state(random_state: Seed) -> Seed:
    """Return an integer seed, or else a Generator in the state that the run starts from."""
    if isinstance(random_state, int | np.integer):
        return int(random_state)
    return copy.deepcopy(check_random_state(random_state))


def _resolve_method(method: str, model: SpikedModel, noise: Noise, estimator: Any) -> str:
    """Resolve "auto" to "banded" or "dense"."""
    check_choice("method", method, ("auto", "banded", "dense"))
    conflicts = {
        f"is exact for Gaussian noise only, and noise={noise!r}": noise != "gaussian",
        "needs white noise, and noise_variances is given": model.noise_variances is not None,
        "never forms the data, which an estimator needs": estimator is not None,
    }
    conflict = next((reason for reason, applies in conflicts.items() if applies), None)
    if method == "banded" and conflict:
        raise ValueError(f"method='banded' {conflict}. Use method='dense'.")
    return "dense" if method == "dense" or conflict else "banded"
