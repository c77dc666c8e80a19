"""The `karhunen` command. NumPy is imported only after parsing, to keep --help fast."""

import importlib
import os
import signal
import sys
import warnings
from collections.abc import Sequence

from karhunen._files import wrap_write_errors
from karhunen.cli._arguments import build_parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    options = build_parser().parse_args(argv)
    # Raise KeyboardInterrupt for these signals, so that temporary output files are removed.
    previous_handlers = {
        number: signal.signal(number, signal.default_int_handler)
        for number in signal.Signals
        if number.name in ("SIGTERM", "SIGHUP")
        and signal.getsignal(number) != signal.SIG_IGN  # nohup ignores SIGHUP.
    }
    try:
        from karhunen._execution.budget import config_context

        command = importlib.import_module(f"{__name__}._{options.command}")
        with warnings.catch_warnings(), config_context(memory_budget=options.memory_budget):
            warnings.simplefilter("default", UserWarning)
            warnings.showwarning = lambda message, *_, **__: _print_error(f"warning: {message}")
            summary = getattr(command, f"run_{options.command}")(options)
        _print_summary(summary)
    except KeyboardInterrupt:
        _print_error("interrupted")
        return 130
    except (ImportError, MemoryError, OSError, RuntimeError, ValueError) as error:
        message = str(error)
        if path := getattr(error, "filename", None):
            message = f"cannot read {path}: {os.strerror(error.args[0])}"
        _print_error(f"error: {message}")
        return 1
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
    return 0


def _print_summary(lines: Sequence[str]) -> None:
    """Print the lines, with escapes for the characters that the terminal's encoding lacks."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    text = "\n".join(lines).encode(encoding, "backslashreplace").decode(encoding)
    with wrap_write_errors("the summary to standard output"):
        try:
            print(text, flush=True)
        except OSError:
            sys.stdout.close()  # Otherwise the flush at exit fails too, and changes the status.
            raise


def _print_error(message: str) -> None:
    """Print the message to standard error, on one line."""
    print(f"karhunen: {' '.join(message.split())}", file=sys.stderr)
