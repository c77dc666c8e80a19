"""Temporary changes to settings, undone in spite of overlapping calls, Ctrl-C and forks."""

import os
import threading
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any, cast

_as_manager = contextmanager(lambda generator: generator)


class _FinalizingExit:
    """A descriptor for `__exit__`, whose result is finalized when its `with` statement ends.

    A plain method is not enough: KeyboardInterrupt can be raised before its first line runs.
    """

    def __get__(self, manager: Any, owner: Any) -> Any:
        if manager is None:  # ExitStack looks the method up on the class.
            return owner.exit_context
        exit_callback = partial(manager.exit_context)
        manager.finalizer = weakref.ref(exit_callback, lambda _: manager.generator.close())
        return exit_callback


class _SafeManager:
    def __init__(self, generator: Generator[Any, None, None]) -> None:
        self.generator = generator
        self.finalizer: object = None
        self._manager = _as_manager(generator)

    def __enter__(self) -> Any:
        return self._manager.__enter__()

    def exit_context(self, *error: Any) -> bool | None:
        suppressed = self._manager.__exit__(*error)
        self.finalizer = None  # Python would swallow a Ctrl-C that arrived during the callback.
        return suppressed

    __exit__ = _FinalizingExit()


def safe_contextmanager[**P, T](
    function: Callable[P, Iterator[T]],
) -> Callable[P, AbstractContextManager[T]]:
    """`contextlib.contextmanager`, whose generator is closed at whatever moment Ctrl-C arrives.

    Python can raise KeyboardInterrupt on the last line of `__enter__` or the first of `__exit__`.
    The generator then stays suspended as long as the traceback lives, which in a notebook is
    until the next error. Here the end of the `with` statement closes it. Every context manager
    that wraps one of these needs this decorator too.
    """

    @wraps(function)
    def make_manager(*args: P.args, **kwargs: P.kwargs) -> AbstractContextManager[T]:
        generator = cast("Generator[T, None, None]", function(*args, **kwargs))
        return cast("AbstractContextManager[T]", _SafeManager(generator))

    return make_manager


@contextmanager
def set_context_variable[T](variable: ContextVar[T], value: T) -> Iterator[None]:
    """Set `variable` to `value` inside a `with` block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def call_with_lock[T](lock: "threading.RLock", function: Callable[..., T], *arguments: Any) -> T:
    """Call `function(*arguments)` while holding `lock`, and release it even on KeyboardInterrupt.

    From Python 3.14, `with lock:` can run a signal handler after the lock is acquired and before
    its release is scheduled (https://github.com/python/cpython/issues/148874).
    """
    try:
        lock.acquire()
        return function(*arguments)
    finally:
        try:  # noqa: SIM105 (A signal handler could run inside `suppress`, before the release.)
            lock.release()
        except RuntimeError:  # `acquire` was interrupted while another thread held the lock.
            pass


class SharedOverride[T, R]:
    """A process-wide setting that is overridden while any call runs, and then restored.

    If each call saved and restored the setting itself, one that entered second and exited last
    would restore the overridden value. `choose(original, requests)` returns the value to use, from
    the latest request of each thread.
    """

    _original: T

    def __init__(
        self, read: Callable[[], T], write: Callable[[T], None], choose: Callable[[T, list[R]], T]
    ) -> None:
        self._read, self._write, self._choose = read, write, choose
        self._lock = threading.RLock()  # A signal handler or a finaliser may make a call too.
        self._requests: dict[object, tuple[int, R]] = {}
        self._last_seen: object = object()
        self._writing = False
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=self._lock.acquire,
                after_in_parent=self._lock.release,
                after_in_child=self._remove_other_threads,
            )

    def get_original(self) -> T:
        """The program's own value, which the setting has whenever no call is running."""
        return call_with_lock(self._lock, self._read_original)

    @safe_contextmanager
    def apply_request(self, request: R) -> Iterator[None]:
        """Apply `request` for the length of the block."""
        key = object()
        try:
            call_with_lock(self._lock, self._add_request, key, request)
            yield
        finally:
            try:
                call_with_lock(self._lock, self._remove_request, key)
            except BaseException:  # Ctrl-C arrived part of the way through.
                call_with_lock(self._lock, self._remove_request, key)
                raise

    def _read_original(self) -> T:
        self._detect_external_change()
        return self._original

    def _add_request(self, key: object, request: R) -> None:
        self._detect_external_change()
        self._requests[key] = threading.get_ident(), request
        self._update_setting()

    def _remove_request(self, key: object) -> None:
        self._requests.pop(key, None)
        self._detect_external_change()
        self._update_setting()

    def _detect_external_change(self) -> None:
        """Outside calls, record a value that the program has written as the original."""
        if self._requests or self._writing:
            return
        if (current := self._read()) != self._last_seen:
            self._original = self._last_seen = current

    def _update_setting(self) -> None:
        """Write the value that the requests select. It is safe to repeat after an interrupt."""
        requests = list(dict(self._requests.values()).values())
        target = self._choose(self._original, requests) if requests else self._original
        if self._writing or target != self._last_seen:
            self._writing = True
            self._write(target)
            self._last_seen = self._read()
            self._writing = False

    def _remove_other_threads(self) -> None:
        """Only the thread that forked exists in the child, so no other call will ever end."""
        self._lock.release()
        for key, (thread, _) in list(self._requests.items()):
            if thread != threading.get_ident():
                self._remove_request(key)
