"""Keeping `torch.compile` from tracing karhunen's Python code."""

import sys
from collections.abc import Callable
from functools import wraps


def disable_torch_tracing[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Make `function` run eagerly, as a graph break, when code under `torch.compile` calls it.

    `torch.compiler.disable` is applied in the call, because applying it here would import Torch.
    """

    @wraps(function)
    def call_eagerly(*arguments: P.args, **options: P.kwargs) -> T:
        if not _is_dynamo_active():
            return function(*arguments, **options)
        eager: Callable[P, T] = sys.modules["torch"].compiler.disable(function)
        return eager(*arguments, **options)

    return call_eagerly


def _is_dynamo_active() -> bool:
    """Whether Dynamo is tracing this frame, or has skipped it and will trace those below it."""
    if "torch._dynamo" not in sys.modules:
        return False
    torch = sys.modules["torch"]
    return bool(
        torch.compiler.is_compiling() or torch._C._dynamo.eval_frame.get_eval_frame_callback()
    )
