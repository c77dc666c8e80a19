"""From the arguments of `run` to the cases to time: workloads, settings, sizes and data."""

import math
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from karhunen._arguments import check_choice, check_count, check_number
from karhunen._backend import HOST, asarray
from karhunen._data.checks import check_finite
from karhunen._data.inputs import as_rows, get_stored_data
from karhunen._data.sparse import is_sparse
from karhunen._execution.budget import require_result_memory
from karhunen._execution.executor import enter_execution_context
from karhunen.bench.kernels import KERNELS, NON_NEGATIVE_KERNELS
from karhunen.bench.measurement import CHECKSUM_PREFIX, DENSIFIED_SUFFIX
from karhunen.bench.workloads import WORKLOADS

_MIN_ROWS = 50
_DEFAULT_SIZE_COUNT = 5
_BYTES_PER_PAIR = 32  # A reference holds up to four n × n matrices in float64.


class CaseInput(NamedTuple):
    """One workload on one input. `data` says where the rows came from."""

    workload: str
    settings: dict[str, Any]
    rows: Any
    data: str


def to_name_list(names: Sequence[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def validate_settings(**arguments: Any) -> dict[str, Any]:
    """Those of the job's settings that are not None, checked and as plain Python values."""
    checks: dict[str, Any] = {
        **dict.fromkeys(["k", "n_landmarks", "n", "d"], check_count),
        "landmarks": partial(check_choice, choices=("auto", "kmeans", "uniform", "rpcholesky")),
        "max_error": partial(check_number, above=0, below=1),
        "kernel": partial(check_choice, choices=KERNELS),
        "gamma": partial(check_number, above=0),
        "strength": check_number,
        "noise": partial(check_choice, choices=("gaussian", "rademacher")),
    }
    settings = {
        key: checks[key](key, value) for key, value in arguments.items() if value is not None
    }
    if {"n_landmarks", "max_error"} <= settings.keys():
        raise ValueError("max_error chooses the number of landmarks. Pass it or n_landmarks.")
    if settings.get("strength", 0) < 0:
        raise ValueError(f"strength={settings['strength']} must be at least 0.")
    return settings


def get_accepted_settings(names: Iterable[str]) -> set[str]:
    """The arguments of `run` that are a setting of any of these workloads."""
    workloads = [WORKLOADS[check_choice("workloads", name, WORKLOADS)] for name in names]
    return {_get_argument_name(key) for workload in workloads for key in workload.defaults}


def _get_argument_name(parameter: str) -> str:
    """The name that `run` has for a `make_spec` parameter."""
    return "n_landmarks" if parameter == "m" else parameter


@dataclass
class BenchmarkPlan:
    """The arguments of `run` that say what to time. Making it checks them."""

    X: Any
    workloads: Sequence[str] | None
    settings: dict[str, Any]
    shape: Sequence[int] | None
    rows: Sequence[int] | Mapping[str, Sequence[int]] | None
    scale: float
    n_sizes: int | None

    def __post_init__(self) -> None:
        self.scale = check_number("scale", self.scale, above=0)
        if self.rows is not None and (self.scale != 1 or self.n_sizes is not None):
            raise ValueError("rows lists every size. Pass it, or scale and n_sizes.")
        self._size_count = check_count(
            "n_sizes", _DEFAULT_SIZE_COUNT if self.n_sizes is None else self.n_sizes
        )
        if self.shape is not None:
            self.shape = _validate_shape(self.shape, self.X)
        self._source: Any = None
        self._is_sparse = False
        if self.X is not None:
            self._source = as_rows(self.X, batched=True)
            with enter_execution_context(self._source.backend, "bench"):
                check_finite(self._source)
                if len(self._source.shape) == 2:
                    self._is_sparse = is_sparse(get_stored_data(self._source.sample_rows(1)))
        self._full_shape = self.shape if self._source is None else self._source.shape
        self._is_stack = len(self._full_shape or ()) > 2
        self.names = self._select_workloads()
        self.sizes = {name: self._compute_sizes(name) for name in self.names}
        for name, sizes in self.sizes.items():
            self._require_memory(name, sizes[-1])

    def get_settings(self, name: str) -> dict[str, Any]:
        """Every setting that the workload takes, with the value given or else its default."""
        settings = WORKLOADS[name].defaults
        if "max_error" in settings and "max_error" in self.settings:
            del settings["m"]
            settings["landmarks"] = "auto"
        resolved = {
            key: self.settings.get(_get_argument_name(key), value)
            for key, value in settings.items()
        }
        return {key: value for key, value in resolved.items() if value is not None}

    def generate_cases(self, name: str) -> Iterator[CaseInput]:
        """The workload at each of its sizes, ascending. The smaller are samples of the largest."""
        sizes = self.sizes[name]
        source = self._source
        if source is None:
            source = as_rows(self._generate_data(name, sizes[-1]), batched=True)
        for size in sizes:
            with source.backend.enter_scope():
                if self._is_stack:
                    rows = asarray(source.collect()[:size, ...], HOST)
                elif self._uses_sparse(name):
                    rows = get_stored_data(source.sample_rows(size))
                else:
                    rows = asarray(source.sample_rows(size).collect(), HOST)
            yield CaseInput(name, self.get_settings(name), rows, self._describe_data(name, rows))

    def _uses_sparse(self, name: str) -> bool:
        return self._is_sparse and WORKLOADS[name].takes_sparse

    def _describe_data(self, name: str, rows: Any) -> str:
        if not WORKLOADS[name].reads_data:
            return "none"
        if self._source is None:
            return f"built-in, {rows.shape[-1]} features"
        checksum = 0
        for part in (rows.data, rows.indices, rows.indptr) if is_sparse(rows) else (rows,):
            checksum = zlib.crc32(np.ascontiguousarray(part, np.float32).data, checksum)
        is_densified = self._is_sparse and not is_sparse(rows)
        return f"{CHECKSUM_PREFIX} {checksum:08x}" + DENSIFIED_SUFFIX * is_densified

    def _require_memory(self, name: str, size: int) -> None:
        """Raise if `size` exceeds host memory, because the system would kill the process."""
        workload = WORKLOADS[name]
        row_shape = tuple(self._full_shape or ())[1:] or workload.make_data(1).shape[1:]
        is_dense = workload.reads_data and not self._uses_sparse(name)
        required_bytes = 16 * size * math.prod(row_shape) * is_dense
        required_bytes += _BYTES_PER_PAIR * size**2 * workload.is_pairwise
        require_result_memory(
            HOST, required_bytes, f"{name} on {size:,} rows", "Time a smaller size"
        )

    def _generate_data(self, name: str, size: int) -> Any:
        make_data = WORKLOADS[name].make_data
        row_shape = tuple(self.shape or ())[1:]
        rows = (
            make_data(size * math.prod(row_shape[:-1]), d=row_shape[-1])
            if row_shape
            else make_data(size)
        )
        if self.get_settings(name).get("kernel") in NON_NEGATIVE_KERNELS:
            rows = np.abs(rows)
        return rows.reshape(size, *row_shape) if self._is_stack else rows

    def _select_workloads(self) -> list[str]:
        """Those named, or else all that take every setting given, and sparse data as it is."""
        supported_by = {
            f"{key}={value!r}": [name for name in WORKLOADS if key in get_accepted_settings([name])]
            for key, value in self.settings.items()
        }
        stack_workloads = [name for name, workload in WORKLOADS.items() if workload.takes_stacks]
        if self._is_stack:
            supported_by["a stack"] = stack_workloads
        names = [
            check_choice("workloads", name, WORKLOADS) for name in to_name_list(self.workloads)
        ]
        if not names:
            names = [
                n for n in WORKLOADS if all(n in candidates for candidates in supported_by.values())
            ]
            names = [name for name in names if self._uses_sparse(name)] or names
        if not names:
            raise ValueError(
                f"No one workload takes {' and '.join(supported_by)}. Name the workloads."
            )
        for setting, candidates in supported_by.items():
            if set(names).isdisjoint(candidates):
                raise ValueError(
                    f"{setting} is for {', '.join(candidates)}. Name one, or leave it out."
                )
        if self._is_stack and not set(names) <= set(stack_workloads):
            raise ValueError(
                f"A stack of matrices can be timed only by {', '.join(stack_workloads)}."
            )
        return list(dict.fromkeys(names))

    def _compute_sizes(self, name: str) -> list[int]:
        workload = WORKLOADS[name]
        available = math.inf if self._source is None else self._source.shape[0]
        requested = self.rows.get(name) if isinstance(self.rows, Mapping) else self.rows
        if requested is not None:
            upper_bound = None if self._source is None else ("len(X)", int(available))
            sizes = sorted(
                {check_count("rows", n, maximum=upper_bound) for n in np.ravel(requested).tolist()}
            )
            if not sizes:
                raise ValueError("rows must list at least one size.")
            return sizes
        full_size = self.shape[0] if self.shape else workload.default_rows
        if self._source is not None:
            full_size = min(workload.max_rows, int(available))
        min_size = 1 if self._is_stack else min(_MIN_ROWS, full_size)
        largest = int(min(max(math.ceil(self.scale * full_size), min_size), available))
        return sorted({max(largest // 4**j, min_size) for j in range(min(self._size_count, 32))})


def _validate_shape(shape: Sequence[int], X: Any) -> list[int]:
    if X is not None:
        raise ValueError("shape is for the built-in data. With your own, pass rows or scale.")
    lengths = [check_count("shape", length) for length in np.ravel(shape).tolist()]
    if not 1 <= len(lengths) <= 3:
        raise ValueError(f"shape={shape!r} must be (n,), (n, d) or (matrices, n, d).")
    return lengths
