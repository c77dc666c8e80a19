"""t-SNE: the estimator, its initialisation, and gradient descent with momentum and gains."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from karhunen._arguments import Seed, check_choice, check_count, check_number, check_random_state
from karhunen._backend import Array, asarray
from karhunen._data.checks import check_finite, check_result
from karhunen._data.inputs import as_rows
from karhunen._data.source import RowSource
from karhunen._execution.budget import require_memory
from karhunen._execution.executor import report_steps
from karhunen._kernels.metrics import Metric
from karhunen._kernels.neighbors import build_neighbor_graph
from karhunen._schema import Scalar, register_schema
from karhunen.linalg._axes import Scaling
from karhunen.linalg._eigh import EigenSolver
from karhunen.linalg._pca_solvers import compute_principal_axes
from karhunen.manifold._base import DistanceEmbedding
from karhunen.manifold._mds import ClassicalScaling
from karhunen.manifold._tsne_gradient import Affinities, GridRepulsion, compute_exact_repulsion
from karhunen.pca._subspace import Subspace

type Repulsion = Callable[[Array], tuple[Array, Array]]

_EARLY_STEPS = 250
_INITIAL_STD = 1e-4  # The standard deviation of the initial embedding.
# The early momentum and the rule for the gains are those of the authors' implementation.
_EARLY_MOMENTUM = 0.5
_GAIN_INCREMENT = 0.2
_GAIN_DECAY = 0.8
_MIN_GAIN = 0.01
_MIN_MULTIRATE_POINTS = 4000  # With fewer points, single-rate descent converges sooner.
_DEFAULT_EXAGGERATION = 12


class Schedule(NamedTuple):
    """How often descent computes each force. See `MultirateGradient`."""

    weak_fraction: float
    """The fraction of the affinities' sum that counts as weak."""
    weak_period: int
    repulsion_period: int
    look_ahead: float
    """How far ahead each force is computed, as a fraction of its period."""
    late_momentum: float


SINGLE_RATE = Schedule(0.0, 1, 1, look_ahead=0.0, late_momentum=0.8)  # The authors' descent.
# Cached forces lower the gains, and the higher momentum compensates. A larger `weak_fraction` or
# longer periods end at a higher divergence.
MULTIRATE = Schedule(0.2, 4, 2, look_ahead=0.5, late_momentum=0.9)


@register_schema(
    "TSNE",
    kl_divergence_=Scalar(float),
    learning_rate_=Scalar(float),
    method_=Scalar(str),
    n_iter_=Scalar(int),
)
class TSNE(DistanceEmbedding):
    """Embed points so that neighbours stay close, by gradient descent on KL(P‖Q).

    P holds Gaussian affinities to each row's 3·perplexity + 1 nearest neighbours, and Q Cauchy ones
    between all the embedded points. The neighbours cost about 2·n²·d operations, and each step
    O(n·perplexity), or O(n²) with exact repulsion. Cluster sizes and the distances between clusters
    have no meaning, and there is no `transform`.

    Parameters
    ----------
    n_components : int, default=2
        The dimension of the embedding.
    perplexity : float, default=30.0
        The effective number of neighbours, from 1 to n − 1.
    early_exaggeration : float, default=12.0
        The factor on the attraction in the first 250 steps, or the first quarter if that is less.
    learning_rate : float or "auto", default="auto"
        "auto" is n/(4·early_exaggeration), and at least 50.
    max_iter : int, default=1000
        The number of steps.
    metric : str or callable, default="euclidean"
        The distance, as in `ClassicalMDS`.
    metric_params : dict, optional
        `p` for "minkowski", or keyword arguments for a callable.
    init : {"pca", "random"} or array-like of shape (n, n_components), default="pca"
        The initial embedding. For precomputed distances, "pca" is their classical scaling.
    method : {"auto", "exact", "fft", "barnes_hut"}, default="auto"
        How to sum the repulsion. "fft" interpolates it on a grid, for one or two components, with a
        gradient error of 1 or 2%. "auto" is "exact" up to 2,500 rows (20,000 on a GPU) or for more
        components, and otherwise "fft". "barnes_hut" means "auto".
    random_state : int, Generator or None, default=0
        The seed of the initial embedding.

    Attributes
    ----------
    embedding_ : array of shape (n, n_components)
        The coordinates of the points.
    kl_divergence_, learning_rate_ : float
        The final KL(P‖Q), and the learning rate in use.
    method_ : {"exact", "fft"}
        The method in use.
    n_components_, n_iter_ : int
        The dimension, and the number of steps.

    Notes
    -----
    From 4,000 rows, only the largest affinities, with four fifths of their sum, are evaluated at
    every step. The repulsion is evaluated every second step, and the other affinities every fourth.
    This needs short steps: with a `learning_rate` above n/24 or n/(2·`early_exaggeration`), every
    force is evaluated at every step, which takes up to twice as long.

    References
    ----------
    van der Maaten and Hinton (2008), "Visualizing data using t-SNE".

    Kobak and Berens (2019), "The art of using t-SNE for single-cell transcriptomics".

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from karhunen import TSNE
    >>> model = TSNE(perplexity=10, max_iter=250).fit(load_iris().data)
    >>> model.embedding_.shape, model.method_
    ((150, 2), 'exact')
    """

    def __init__(
        self,
        n_components: int = 2,
        *,
        perplexity: float = 30.0,
        early_exaggeration: float = 12.0,
        learning_rate: float | str = "auto",
        max_iter: int = 1000,
        metric: Any = "euclidean",
        metric_params: Mapping[str, Any] | None = None,
        init: Any = "pca",
        method: str = "auto",
        random_state: Seed = 0,
    ) -> None:
        self.n_components = n_components
        self.perplexity = perplexity
        self.early_exaggeration = early_exaggeration
        self.learning_rate = learning_rate
        self.max_iter = max_iter
        self.metric = metric
        self.metric_params = metric_params
        self.init = init
        self.method = method
        self.random_state = random_state

    def _check_parameters(self, rows: RowSource) -> None:
        n = len(rows)
        c = check_count("n_components", self.n_components, maximum=("n_samples", n))
        if not 1 <= check_number("perplexity", self.perplexity) <= n - 1:
            raise ValueError(
                f"perplexity={self.perplexity!r} must be from 1 to n_samples - 1 = {n - 1}. "
                "A third of that or less is usual."
            )
        check_number("early_exaggeration", self.early_exaggeration, above=0)
        check_count("max_iter", self.max_iter)
        self._resolve_learning_rate(n)
        method = check_choice("method", self.method, ("auto", "exact", "fft", "barnes_hut"))
        if method == "fft" and c > 2:
            raise ValueError(
                f"method='fft' supports 1 or 2 components, and n_components={c}. Use 'exact'."
            )
        if isinstance(self.init, str):
            check_choice("init", self.init, ("pca", "random"), alternative="an array")
        elif (shape := tuple(np.shape(self.init))) != (n, c):
            raise ValueError(f"init must have the shape ({n}, {c}), not {shape}.")
        purpose = f"t-SNE of {n:,} rows"
        remedy = "Embed a sample, lower the perplexity"
        require_memory(rows.backend, 96 * n * self._compute_neighbor_count(n), purpose, remedy)

    def _compute_embedding(self, rows: RowSource, metric: Metric) -> dict[str, Any]:
        backend, xp = rows.backend, rows.backend.xp
        n = len(rows)
        start = self._initialize_embedding(rows, metric)
        reference_points = metric.select_reference_points(rows, np.arange(n))
        metric = metric.calibrate_to_points(reference_points)
        k = self._compute_neighbor_count(n)
        neighbours = build_neighbor_graph(rows, metric, reference_points, k)
        rate = self._resolve_learning_rate(n)
        exaggeration = float(self.early_exaggeration)
        schedule = choose_schedule(n, rate, exaggeration)
        P = Affinities.from_neighbors(
            backend, neighbours, float(self.perplexity), xp.float32, schedule.weak_fraction
        )
        del neighbours, reference_points, metric
        method = self.method
        if method in ("auto", "barnes_hut"):
            is_small = n <= backend.profile.exact_repulsion_points
            method = "exact" if is_small or self.n_components > 2 else "fft"
        repulsion: Repulsion = (
            GridRepulsion(backend) if method == "fft" else partial(compute_exact_repulsion, backend)
        )

        embedding, divergence = minimize_divergence(
            P, repulsion, schedule, start, self.max_iter, rate, exaggeration
        )
        return {
            "embedding_": backend.cast(embedding, rows.dtype),
            "kl_divergence_": divergence,
            "learning_rate_": rate,
            "method_": method,
            "n_iter_": int(self.max_iter),
        }

    def _compute_neighbor_count(self, n: int) -> int:
        return min(n - 1, int(3 * self.perplexity + 1))

    def _resolve_learning_rate(self, n: int) -> float:
        if isinstance(self.learning_rate, str):
            check_choice(
                "learning_rate", self.learning_rate, ["auto"], alternative="a number above 0"
            )
            return max(n / float(self.early_exaggeration) / 4, 50.0)
        return check_number("learning_rate", self.learning_rate, above=0)

    def _initialize_embedding(self, rows: RowSource, metric: Metric) -> Array:
        backend, xp = rows.backend, rows.backend.xp
        n = len(rows)
        c = int(self.n_components)
        if not isinstance(self.init, str):
            init_rows = as_rows(asarray(self.init, backend), "init")
            check_finite(init_rows, "init")
            start = init_rows.collect()
            if bool(xp.all(start == start[:1, :])):
                raise ValueError(
                    "All rows of init are equal, so the gradient is 0. Use init='pca'."
                )
            return start
        rng = check_random_state(self.random_state)
        noise = backend.asarray(rng.standard_normal((n, c))) * _INITIAL_STD
        if self.init == "random":
            return noise
        solver = EigenSolver(1e-4, rng)
        k = min(c, *rows.shape)
        if self._is_precomputed:
            scores = ClassicalScaling.from_rows(rows, metric, k, solver).points
        else:
            axes = compute_principal_axes(rows, k, "auto", Scaling(False), solver)
            scores = Subspace.from_axes(axes, k, 1).compute_scores(rows, False).collect()
        scores = backend.to_float64(scores) / (float(xp.max(xp.abs(scores))) or 1.0)
        spreads = xp.std(scores, axis=0)
        # Add noise to each dimension with no spread, because the gradient along it would be 0.
        start = 0.01 * noise
        start[:, :k] = xp.where(spreads > 1e-6, scores / spreads[0] * _INITIAL_STD, start[:, :k])
        return start


def choose_schedule(n: int, rate: float, exaggeration: float) -> Schedule:
    """Cache forces only for many points and short steps, up to twice the default automatic rate.

    With long steps the weak forces are stiff too, and caching them makes the descent diverge.
    """
    has_short_steps = rate * max(exaggeration, _DEFAULT_EXAGGERATION) <= n / 2
    return MULTIRATE if n >= _MIN_MULTIRATE_POINTS and has_short_steps else SINGLE_RATE


def minimize_divergence(
    P: Affinities,
    repulsion: Repulsion,
    schedule: Schedule,
    start: Array,
    step_count: int,
    rate: float,
    exaggeration: float,
) -> tuple[Array, float]:
    """Descend from `start`, and return the centred float64 embedding (n, c) and its KL(P‖Q)."""
    backend, xp = P.backend, P.backend.xp
    Y = backend.gather(backend.cast(start, xp.float32).mT, P.order, 1)
    early_step_count = min(_EARLY_STEPS, step_count // 4)
    stages = [
        (early_step_count, exaggeration, _EARLY_MOMENTUM),
        (step_count - early_step_count, 1.0, schedule.late_momentum),
    ]
    with report_steps(step_count) as advance:
        for count, factor, momentum in stages:
            compute_gradient = MultirateGradient(P, repulsion, schedule, factor)
            velocity, gains = xp.zeros_like(Y), xp.ones_like(Y)
            for _ in range(count):
                gradient = compute_gradient(Y, velocity)
                # Raise the gain of each coordinate while its gradient keeps its sign.
                is_downhill = velocity * gradient < 0
                gains = xp.where(is_downhill, gains + _GAIN_INCREMENT, gains * _GAIN_DECAY)
                gains = xp.where(gains > _MIN_GAIN, gains, _MIN_GAIN)
                velocity = momentum * velocity - rate * gains * gradient
                Y += velocity
                advance(1)
    Y = backend.to_float64(check_result(backend, Y, "The embedding", "Lower learning_rate"))
    Y -= xp.mean(Y, axis=1, keepdims=True)
    return backend.gather(Y.mT, xp.argsort(P.order), 0), P.compute_divergence(Y, repulsion(Y)[1])


class MultirateGradient:
    """The gradient of KL(P‖Q) along a descent, with the attraction exaggerated.

    The strong affinities make the problem stiff, so their attraction is computed at every step.
    The other forces cost more and change slowly, so each is cached for a few steps. A force that
    lags would excite oscillations, so each is computed where the velocity will have taken the
    points halfway through its period. The stationary points are those of the true gradient.

    This is the multiple time stepping of molecular dynamics.
    """

    def __init__(
        self, P: Affinities, repulsion: Repulsion, schedule: Schedule, exaggeration: float = 1.0
    ) -> None:
        self._P = P
        self._repulsion = repulsion
        self._schedule = schedule
        self._exaggeration = exaggeration
        self._step = 0

    def __call__(self, Y: Array, velocity: Array) -> Array:
        """Compute the next step's gradient (c, n), from the points and their velocity (c, n)."""
        P, schedule = self._P, self._schedule
        displacement = schedule.look_ahead * velocity
        if self._step % schedule.repulsion_period == 0:
            force, total = self._repulsion(Y + schedule.repulsion_period * displacement)
            self._repulsive_force = force * P.backend.cast(4 / total, Y.dtype)
        if self._step % schedule.weak_period == 0:
            predicted = Y + schedule.weak_period * displacement
            self._weak_attraction = P.weak.compute_attraction(predicted)
        self._step += 1
        attraction = P.strong.compute_attraction(Y + displacement) + self._weak_attraction
        return 4 * self._exaggeration * attraction - self._repulsive_force
