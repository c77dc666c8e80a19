"""The parts of a benchmark: karhunen's call, the peers' calls, and the error metric."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple


class Accuracy(NamedTuple):
    """A result's error or, for random draws, its Kolmogorov-Smirnov distance and p-value."""

    error: float | None = None
    law_distance: float | None = None
    law_p_value: float | None = None


class ErrorMetric(NamedTuple):
    """Compares results with an independent float64 reference. `description` says how, in words."""

    description: str
    evaluate: Callable[[Any], Accuracy]


@dataclass(frozen=True)
class Peer:
    """A way to get the same result without karhunen.

    Attributes
    ----------
    name : its name in the report, in which "{library}" stands for numpy, torch or cupy
    call : takes the spec's inputs, and returns a result that the error metric can read
    runs_on : "host" for NumPy only, "gpu" for each GPU backend, or "all" for every backend
    repeats : multiplies its time, where it runs only a part of the work
    landmark_counts : if any, `call` takes a `count` too, and gets the least that meets `max_error`
    """

    name: str
    call: Callable[..., Any]
    runs_on: Literal["host", "gpu", "all"] = "host"
    repeats: float = 1
    landmark_counts: Sequence[int] = ()


@dataclass(frozen=True)
class BenchmarkSpec:
    """Our call and the peers' calls, to be timed on the same input.

    Attributes
    ----------
    inputs : the NumPy arrays that the calls take
    call : karhunen's call, which takes the inputs on any backend
    peer_call, peer_name, peer_repeats : the `call`, `name` and `repeats` of the most usual peer
    models : our estimator and the usual peer's, unfitted, if the calls use estimators
    peers : every peer, the usual one first
    make_metric : makes the `ErrorMetric` from the rows in float64, as they were before any rounding
    max_error : the error that a peer must reach, if the job sets one
    effective_settings : the values of the settings that a small input can lower, such as k
    """

    inputs: tuple[Any, ...]
    call: Callable[..., Any]
    peer_call: Callable[..., Any]
    peer_name: str = "scikit-learn"
    peer_repeats: float = 1
    models: tuple[Any, ...] = ()
    peers: Sequence[Peer] = ()
    make_metric: Callable[[Any], ErrorMetric] | None = None
    max_error: float | None = None
    effective_settings: dict[str, int] = field(default_factory=dict)

    @classmethod
    def from_peers(
        cls, peers: Sequence[Peer], inputs: tuple[Any, ...], call: Callable[..., Any], **fields: Any
    ) -> "BenchmarkSpec":
        """Create the spec whose usual peer is the first of `peers`."""
        primary = peers[0]
        name = primary.name.format(library="numpy")
        return cls(inputs, call, primary.call, name, primary.repeats, peers=peers, **fields)


@dataclass(frozen=True)
class Workload:
    """One method to time, and the data to time it on.

    Attributes
    ----------
    make_spec : makes the `BenchmarkSpec` from a matrix. Its keyword-only parameters are settings
    make_data : makes the built-in matrix with a given number of rows, and optionally `d` columns
    default_rows : the default number of rows of the built-in matrix
    max_rows : the largest sample that is taken of a user's matrix
    reads_data : False for a simulation, which uses only the number of rows
    takes_stacks : whether the input may be a stack of matrices
    takes_sparse : whether sparse input is timed as it is, and not as a dense copy
    is_pairwise : whether its input, its reference or its peers hold n × n matrices
    """

    make_spec: Callable[..., BenchmarkSpec]
    make_data: Callable[..., Any]
    default_rows: int
    max_rows: int = 200_000
    reads_data: bool = True
    takes_stacks: bool = False
    takes_sparse: bool = False
    is_pairwise: bool = False

    @property
    def defaults(self) -> dict[str, Any]:
        """The settings that it takes, with their default values."""
        parameters = inspect.signature(self.make_spec).parameters.values()
        return {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}
