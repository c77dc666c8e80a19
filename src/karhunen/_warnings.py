"""Warnings that point at the user's code."""

import inspect
import warnings

# scikit-learn's pipelines and searches call an estimator through joblib.
_LIBRARIES = ("karhunen.", "sklearn.", "joblib.")


def emit_warning(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the line that called the library, past any number of wrappers."""
    level = 1
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith(_LIBRARIES):
        level += 1
        frame = frame.f_back
    warnings.warn(message, category, stacklevel=level)
