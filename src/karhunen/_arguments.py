"""Checks of scalar arguments. Each error names the argument, its value and the bound."""

import math
import re
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np

type Seed = int | np.random.Generator | np.random.RandomState | None


def check_count(
    name: str, value: Any, *, minimum: int = 1, maximum: tuple[str, int] | None = None
) -> int:
    """Return `value` as an int from `minimum` to `maximum`, a bound's (name, value)."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name}={value!r} must be an integer of at least {minimum}.")
    if maximum is not None and int(value) > maximum[1]:
        raise ValueError(
            f"{name}={value} exceeds {maximum[0]}={maximum[1]}. Lower it to {maximum[1]} or less."
        )
    return int(value)


def check_number(
    name: str, value: Any, *, above: float = -math.inf, below: float = math.inf
) -> float:
    """Return `value` as a finite float strictly between the bounds."""
    if isinstance(value, bool) or not isinstance(value, Real) or not above < float(value) < below:
        bounds = []
        if above > -math.inf:
            bounds.append(f" above {above:g}")
        if below < math.inf:
            bounds.append(f" below {below:g}")
        raise ValueError(f"{name}={value!r} must be a finite number{' and'.join(bounds)}.")
    return float(value)


def check_bytes(name: str, value: Any) -> int:
    """Return a size in bytes, from a number or from text such as "4G". K is 1024."""
    if isinstance(value, str):
        match = re.fullmatch(r"(\d+\.?\d*(?:E\+?\d+)?) ?([KMGT]?)(?:I?B)?", value.strip().upper())
        if match is None:
            raise ValueError(f"{name}={value!r} must be a number of bytes, or a size such as '4G'.")
        value = float(match[1]) * 1024 ** " KMGT".index(match[2] or " ")
    return int(check_number(name, value, above=1))


def check_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name}={value!r} must be True or False.")
    return bool(value)


def check_choice(name: str, value: Any, choices: Collection[str], *, alternative: str = "") -> str:
    """Return `value`, one of `choices`. `alternative` describes what else the caller accepts."""
    if not isinstance(value, str) or value not in choices:
        allowed = ", ".join(map(repr, choices)) + (f", or {alternative}" if alternative else "")
        raise ValueError(f"{name}={value!r} must be one of {allowed}.")
    return value


def check_random_state(random_state: Seed) -> np.random.Generator:
    """Return a host generator for `random_state`, so that all backends get the same draws."""
    try:
        return np.random.default_rng(random_state)
    except (TypeError, ValueError):
        raise ValueError(
            f"random_state={random_state!r} must be None, an integer of at least 0, "
            "or a NumPy Generator or RandomState."
        ) from None
