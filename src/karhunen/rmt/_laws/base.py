"""The base class of the distributions, and elementwise evaluation on any backend."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from karhunen._backend import HOST, Array, Backend, asarray, get_backend

_BISECTION_STEPS = 60  # Enough to exhaust the 53 bits of a float64.


def apply_elementwise(function: Callable[..., Array], *arguments: Any) -> Array:
    """Apply `function(backend, *arguments)`, with the arguments broadcast, flat and in float64.

    The first argument that is not on the host decides the backend, and the first array the float
    dtype. The result is NaN where an argument is. Numbers give a number.
    """
    backend = next((other for other in map(get_backend, arguments) if other != HOST), HOST)
    xp = backend.xp
    with backend.enter_scope():
        arrays = [asarray(x, backend) for x in arguments]
        for x in arrays:
            if not xp.isdtype(x.dtype, ("bool", "integral", "real floating")):
                raise ValueError(f"Expected real numbers, and got the dtype {x.dtype}.")
        dtype = backend.get_working_dtype(next((x for x in arrays if x.ndim), arrays[0]).dtype)
        shape = np.broadcast_shapes(*(tuple(x.shape) for x in arrays))
        flat = [xp.reshape(xp.broadcast_to(backend.to_float64(x), shape), (-1,)) for x in arrays]
        values = function(backend, *flat)
        for x in flat:
            values = xp.where(xp.isnan(x), math.nan, values)
        values = xp.reshape(backend.cast(values, dtype), shape)
    return values if values.ndim else values[()]


class Law(ABC):
    """A distribution on the real line. Its methods take a number or an array on any backend."""

    def pdf(self, x: Any) -> Array:
        """Evaluate the density of the continuous part, without any point mass.

        Parameters
        ----------
        x : float or array
            The points, on any backend.

        Returns
        -------
        float or array
            The density at `x`.
        """
        return apply_elementwise(self._pdf, x)

    def cdf(self, x: Any) -> Array:
        """Evaluate the cumulative distribution function.

        Parameters
        ----------
        x : float or array
            The points, on any backend.

        Returns
        -------
        float or array
            P(X ≤ x).
        """
        return apply_elementwise(self._cdf, x)

    def sf(self, x: Any) -> Array:
        """Evaluate the survival function, which is more accurate than 1 − cdf in the tail.

        Parameters
        ----------
        x : float or array
            The points, on any backend.

        Returns
        -------
        float or array
            P(X > x).
        """
        return apply_elementwise(self._sf, x)

    def ppf(self, q: Any) -> Array:
        """Evaluate the quantile function.

        Parameters
        ----------
        q : float or array
            The probabilities, on any backend.

        Returns
        -------
        float or array
            The smallest x with cdf(x) ≥ q.

        Raises
        ------
        ValueError
            If `q` is outside [0, 1].
        """
        return apply_elementwise(lambda b, q: self._invert_cdf(b, _check_unit_range(q), 1 - q), q)

    def isf(self, q: Any) -> Array:
        """Evaluate the inverse survival function.

        Parameters
        ----------
        q : float or array
            The probabilities, on any backend.

        Returns
        -------
        float or array
            The smallest x with sf(x) ≤ q.

        Raises
        ------
        ValueError
            If `q` is outside [0, 1].
        """
        return apply_elementwise(lambda b, q: self._invert_cdf(b, 1 - q, _check_unit_range(q)), q)

    @abstractmethod
    def support(self) -> tuple[float, float]:
        """Return the bounds of the set on which the density is positive.

        Returns
        -------
        tuple of float
            The lower and the upper bound.
        """

    @abstractmethod
    def _pdf(self, backend: Backend, x: Array) -> Array: ...

    @abstractmethod
    def _cdf(self, backend: Backend, x: Array) -> Array: ...

    @abstractmethod
    def _sf(self, backend: Backend, x: Array) -> Array: ...

    @abstractmethod
    def _invert_cdf(self, backend: Backend, lower_tail: Array, upper_tail: Array) -> Array:
        """The x with cdf(x) = `lower_tail` and sf(x) = `upper_tail`.

        The two add up to 1. Use the smaller, since the larger has lost digits to rounding.
        """


def _check_unit_range(q: Array) -> Array:
    if (invalid := q[(q < 0) | (q > 1)]).shape[0]:
        raise ValueError(f"q must hold probabilities, from 0 to 1; got {float(invalid[0]):g}.")
    return q


def bisect_root(is_below_root: Callable[[Array], Array], like: Array, low: Any, high: Any) -> Array:
    """Find by bisection, elementwise, the point in [low, high] where `is_below_root` turns false.

    The result has the shape and the backend of `like`. The ends are numbers or such arrays.
    """
    backend = get_backend(like)
    x = backend.full(like.shape, 0.0) + low
    step = high - low
    for _ in range(_BISECTION_STEPS):
        step = step / 2
        x = backend.xp.where(is_below_root(x + step), x + step, x)
    return x
