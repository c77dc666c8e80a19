"""The memory budget and the progress switch, local to a thread or task."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace

from karhunen._arguments import check_bytes, check_flag
from karhunen._backend import Backend
from karhunen._backend.override import set_context_variable
from karhunen._execution.planner import Budget, compute_default_budget


@dataclass(frozen=True)
class Config:
    memory_budget: int | None = None
    progress: bool | None = None


_CONFIG: ContextVar[Config] = ContextVar("karhunen.config", default=Config())  # noqa: B039


def get_config() -> Config:
    return _CONFIG.get()


@contextmanager
def config_context(
    *, memory_budget: float | str | None = None, progress: bool | None = None
) -> Iterator[None]:
    """Change settings for the calls that this thread makes inside a `with` block.

    Parameters
    ----------
    memory_budget : int or str, optional
        Bytes of scratch, which is memory beyond the input, the result and the fitted model, as a
        number or as text such as "4G" or "512 MiB". On the host the default is 256 MiB per
        thread, within half the free memory (a container's too), but at least 1 GiB. On a GPU it
        is half the free memory, within ``CUPY_GPU_MEMORY_LIMIT`` or Torch's per-process fraction.
    progress : bool, optional
        True always shows a progress bar and False never does. By default one appears after a
        second of work, at a terminal or in a notebook. It restarts with each pass over the data.

    Yields
    ------
    None
        The previous settings are restored when the block ends.

    Raises
    ------
    ValueError
        If `memory_budget` is not a size above 1 byte, or `progress` is not a bool.

    Notes
    -----
    Choosing a kernel's γ and estimating the Nyström error hold a sample of up to 1000 rows and
    about 20 MiB, whatever the budget.

    A file whose data take under an eighth of the budget is read once per call. Otherwise one
    thread reads at a time, in whole chunks. If a row of chunks takes over three eighths of the
    budget, it is read in parts, and each chunk is decoded once per part. A single chunk that
    exceeds the budget raises MemoryError.

    Examples
    --------
    >>> import karhunen
    >>> with karhunen.config_context(memory_budget="64M", progress=False):
    ...     U, s, Vh = karhunen.linalg.thin_svd([[3.0, 0.0], [0.0, 4.0]])
    >>> s.round(2)
    array([4., 3.])
    """
    config = get_config()
    if memory_budget is not None:
        config = replace(config, memory_budget=check_bytes("memory_budget", memory_budget))
    if progress is not None:
        config = replace(config, progress=check_flag("progress", progress))
    with set_context_variable(_CONFIG, config):
        yield


def get_memory_budget(backend: Backend) -> Budget:
    """Return the scratch memory allowed on `backend`."""
    total = get_config().memory_budget
    return Budget(total or compute_default_budget(backend.profile, backend.get_free_bytes))


def reserve_memory(backend: Backend, nbytes: int) -> AbstractContextManager[None]:
    """Take bytes that the caller holds out of the budget, for the length of a `with` block."""
    return config_context(memory_budget=get_memory_budget(backend).total - nbytes)


def require_memory(backend: Backend, nbytes: float, purpose: str, remedy: str) -> None:
    """Raise MemoryError if `nbytes` of scratch exceed the budget."""
    if nbytes > (budget_bytes := get_memory_budget(backend).total):
        raise MemoryError(
            f"{purpose} needs {_format_bytes(nbytes)} of scratch memory, and the budget is "
            f"{_format_bytes(budget_bytes)}. {remedy}, or raise memory_budget "
            "(karhunen.config_context)."
        )


def require_workspace(backend: Backend, nbytes: float, purpose: str, remedy: str) -> None:
    """Raise MemoryError if `nbytes` exceed the budget less the part reserved for blocks."""
    require_memory(backend, Budget.compute_total(nbytes), purpose, remedy)


def require_result_memory(backend: Backend, nbytes: float, purpose: str, remedy: str) -> None:
    """Raise MemoryError if a result, which the budget excludes, exceeds the device's memory."""
    # Skip small results, because the first query of the host's memory is slow.
    if nbytes > 2**24 and nbytes > (capacity := backend.get_total_bytes()):
        raise MemoryError(
            f"{purpose} needs {_format_bytes(nbytes)}, and {backend} has "
            f"{_format_bytes(capacity)} of memory in all. {remedy}."
        )


def _format_bytes(nbytes: float) -> str:
    power = min(max(int(nbytes).bit_length() - 1, 0) // 10, 4)
    return f"{nbytes / 1024**power:,.1f} {('bytes', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
