"""Atomic file writes, whose errors name the destination."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def wrap_write_errors(destination: Path | str) -> Iterator[None]:
    """Restate an `OSError` with the destination that the user gave, and keep its `errno`.

    A full disk is reported with no path at all, and other failures with a temporary file's.
    """
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else str(error)
        if isinstance(error, FileNotFoundError):
            cause = "its directory does not exist"
        failure = type(error)(f"cannot write {destination}: {cause}")
        failure.errno = error.errno
        raise failure from None


@contextmanager
def reserve_output_file(path: Path) -> Iterator[Path]:
    """Yield an empty temporary file, which replaces `path` if the block raises no error.

    It is created on entry, so that an unwritable `path` fails before the computation.
    """
    target = path.resolve()
    temporary_path = target.parent / f".karhunen-{secrets.token_hex(8)}.partial"
    with wrap_write_errors(path):
        if target.exists() and not target.is_file():
            raise OSError("it is not an ordinary file")
        temporary_path.touch(exist_ok=False)
    try:
        with wrap_write_errors(path):
            if target.exists():
                shutil.copymode(target, temporary_path)
            temporary_path.open("wb").close()  # The mode may be read-only.
        yield temporary_path
        with wrap_write_errors(path):
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """`reserve_output_file`, for a block that does nothing but write the file."""
    with reserve_output_file(path) as temporary_path, wrap_write_errors(path):
        yield temporary_path
