"""The solvers' result types, and their shared conventions: signs, tolerances and quantiles."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from karhunen._arguments import check_number
from karhunen._backend import Array, Backend, DevicePickleMixin, DType, reduce_with_devices
from karhunen._data.source import ArrayRows

_TIE_TOLERANCE = 1e-3
_MIN_SKEWNESS = 5e-3
_TIE_BREAK_ROWS = 1000


class ConvergenceError(RuntimeError):
    """An iteration missed its tolerance, and no direct solver could take over.

    Examples
    --------
    >>> import numpy as np
    >>> from karhunen.linalg import ConvergenceError, top_eigh
    >>> try:
    ...     top_eigh(np.diag(np.linspace(1, 2, 200)), 2, solver="lanczos", max_iter=1)
    ... except ConvergenceError:
    ...     print("Raise max_iter.")
    Raise max_iter.
    """


class SVD(NamedTuple):
    """The factors of X ≈ U diag(S) Vh.

    Attributes
    ----------
    U : array of shape (..., n, k)
        The left singular vectors, as columns.
    S : array of shape (..., k)
        The singular values, descending.
    Vh : array of shape (..., k, d)
        The right singular vectors, as rows.

    Examples
    --------
    >>> import numpy as np
    >>> from karhunen.linalg import thin_svd
    >>> [factor.shape for factor in thin_svd(np.eye(5, 2))]
    [(5, 2), (2,), (2, 2)]
    """

    U: Array
    S: Array
    Vh: Array

    def __reduce__(self) -> tuple[Any, ...]:
        return reduce_with_devices(type(self), self)


@dataclass(frozen=True)
class Spectrum(DevicePickleMixin):
    """Leading eigenpairs and how they were computed. It unpacks as `values, vectors`.

    Attributes
    ----------
    values : array of shape (..., k)
        The eigenvalues, algebraically largest first.
    vectors : array of shape (..., n, k)
        The eigenvectors, as orthonormal columns.
    solver : {"dense", "lanczos"}
        The solver that gave the result.
    passes : int
        The number of products with the matrix. Forming it counts as one.
    residual : array of shape (..., k)
        ‖Av − λv‖ for each pair. The dense solver reports 0.

    Examples
    --------
    >>> import numpy as np
    >>> from karhunen.linalg import top_eigh
    >>> spectrum = top_eigh(np.diag([1.0, 2.0, 3.0]), 1)
    >>> spectrum.values.round(6), spectrum.solver
    (array([3.]), 'dense')
    """

    values: Array
    vectors: Array
    solver: str
    passes: int
    residual: Array

    def __getitem__(self, index: int) -> Array:
        return (self.values, self.vectors)[index]


@dataclass(frozen=True)
class EigenSolution(Spectrum):
    """A `Spectrum` in float64, with by-products that save the caller another pass.

    Attributes
    ----------
    images : (..., n, k), A @ vectors
    min_eigenvalue : (...,), the smallest eigenvalue, or from Lanczos an upper bound on it
    mean : the `mean` of the operator's last `Product`, or None
    """

    images: Array
    min_eigenvalue: Array
    mean: Array = None

    def take_leading(self, k: int) -> "EigenSolution":
        """The first k pairs."""
        names = ("values", "vectors", "residual", "images")
        return replace(self, **{name: getattr(self, name)[..., :k] for name in names})


def compute_sign_flips(backend: Backend, vectors: Array) -> Array:
    """±1 for each column, (..., 1, k), that makes its largest entry positive.

    Entries within 0.1% of the largest count as tied and the first of them decides, so that
    rounding cannot choose between entries that are equal by symmetry.
    """
    xp = backend.xp
    n = vectors.shape[-2]

    def reduce_rows(function: Callable[[Array, slice], Array], merge: Any) -> Array:
        if math.prod(vectors.shape) <= backend.profile.small_entries:  # Not worth planning a pass.
            return function(backend.make_contiguous(vectors), slice(0, n))
        rows = ArrayRows(vectors, backend)
        return rows.reduce_blocks(function, merge, row_scratch=2 * rows.row_bytes)

    largest = reduce_rows(
        lambda block, _: xp.max(xp.abs(block), axis=-2, keepdims=True), xp.maximum
    )

    def encode_first_tie(block: Array, span: slice) -> Array:
        """Encode each column's first tied entry as 2·index + (1 if negative).

        The minimum of these codes over all the blocks then gives that entry's sign in one pass.
        """
        codes = 2 * backend.arange(span)[:, None] + xp.astype(block < 0, xp.int64)
        tied = xp.abs(block) >= (1 - _TIE_TOLERANCE) * largest
        return xp.min(xp.where(tied, codes, 2 * n), axis=-2, keepdims=True)

    first = reduce_rows(encode_first_tie, xp.minimum)
    return 1 - 2 * xp.astype(first % 2, vectors.dtype)


def compute_skewness_signs(backend: Backend, scores: Array) -> Array:
    """±1 for each column of the float64 `scores` (n, k), that makes its third moment positive.

    Unlike the largest entry, that moment hardly moves with a small error in the scores. Where it is
    about 0, as for symmetric data, it is taken again with fixed random weights on the rows.
    """
    xp, n = backend.xp, scores.shape[0]
    scaled = scores / (xp.linalg.vector_norm(scores, axis=0) + 1e-300)
    cubes = scaled * scaled * scaled
    moments = backend.to_host(xp.sum(cubes, axis=0))
    if (is_tied := np.abs(moments) * math.sqrt(n) <= _MIN_SKEWNESS).any():
        cubes = cubes[:: math.ceil(n / _TIE_BREAK_ROWS), :]
        weights = backend.asarray(np.random.default_rng(0).standard_normal(cubes.shape[0]))
        moments = np.where(is_tied, backend.to_host(weights @ cubes), moments)
    return backend.asarray(np.where(moments < 0, -1.0, 1.0))


def resolve_tolerance(tol: float | None, backend: Backend, dtype: DType) -> float:
    """The relative accuracy required of each eigenvalue. None and 0 mean the dtype's default."""
    if tol is None or tol == 0:
        return 1e-8 if dtype == backend.xp.float64 else 1e-4
    return check_number("tol", tol, above=0, below=1)


def compute_quantiles(
    backend: Backend, samples: Array, levels: NDArray[np.float64]
) -> NDArray[np.float64]:
    """The same as `numpy.quantile`, with the sorting done on the samples' backend."""
    xp = backend.xp
    positions = levels * (samples.shape[0] - 1)
    neighbours = np.concat([np.floor(positions), np.ceil(positions)]).astype(np.int64)
    order_statistics = xp.take(xp.sort(samples, stable=False), backend.asarray(neighbours))
    low, high = backend.to_host(order_statistics).astype(np.float64).reshape(2, -1)
    return np.asarray(low + positions % 1 * (high - low))
