"""A regression problem on centred and scaled columns, in two equivalent forms.

`ReducedProblem` is diagonal in the basis of the principal components, and gives a whole path.
`NormalEquations` give one fit without that SVD: a regression finds a few directions that span its
coefficients, and the problem restricted to them has the same solution (the Rayleigh-Ritz method).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from karhunen._backend import Array, Backend, DType
from karhunen._data.inputs import as_rows
from karhunen._execution.executor import run_in_parallel
from karhunen.linalg._moments import compute_gram
from karhunen.linalg._precision import (
    ExtremeValues,
    compute_gram_spectrum,
    estimate_gram_error,
)
from karhunen.linalg._results import resolve_tolerance
from karhunen.linalg._scaling import compute_column_norms
from karhunen.linalg._svd import tall_svd

# Singular values below this fraction of the largest are recomputed after deflation.
_REFINEMENT_THRESHOLD = 1e-6

type SpanFinder = Callable[["NormalEquations"], Array]
"""A function that returns vectors (d, m) whose span contains a regression's coefficients."""


@dataclass(frozen=True)
class ColumnScaling:
    """The regression is of (Y − y_mean)/y_scale on (X − x_mean)/x_scale, with weighted rows.

    Attributes
    ----------
    n_rows, count : the number of rows, and their total weight
    x_mean, x_scale : (d,)
    y_mean, y_scale : (t,)
        Without standardising, X and Y are each scaled by one power of two, to avoid overflow.
    unit : that power of two for X, or 1 with standardising
    norms, y_norms : (d,) and (t,), those of the centred columns, with 0 for a constant one
    rounding : (d,), a bound on the norm of the rounding errors in each scaled column of X
    max_rank : a bound on the rank of the centred X
    dtype : the precision of the products, which is X's unless it has extreme values
    extremes : the extreme values for which float32 data was promoted, or None
    """

    backend: Backend
    n_rows: int
    count: float
    x_mean: Array
    y_mean: Array
    x_scale: Array
    y_scale: Array
    unit: float
    norms: Array
    y_norms: Array
    rounding: Array
    max_rank: int
    dtype: DType
    extremes: ExtremeValues | None

    @property
    def spreads(self) -> Array:
        """The root mean square deviation of each column of X, (d,)."""
        return self.norms / math.sqrt(self.count)

    @property
    def x_multipliers(self) -> Array:
        """The factors (d,) that scale the centred columns of X, with 0 for a constant column."""
        return self.backend.to_float64(self.norms > 0) / self.x_scale

    @property
    def y_multipliers(self) -> Array:
        """The corresponding factors (t,) for Y."""
        return self.backend.to_float64(self.y_norms > 0) / self.y_scale


@dataclass(frozen=True)
class ReducedProblem(ColumnScaling):
    """A least-squares problem reduced to diagonal form by the SVD of X.

    (X − x_mean)/x_scale = U·diag(singular_values)·axesᵀ, and `targets` = Uᵀ(Y − y_mean)/y_scale.
    Weighted rows are first multiplied by the square roots of their weights.
    Directions in which X varies only by rounding are left out, so they never get a coefficient.

    Attributes
    ----------
    singular_values, axes : (r,) and (d, r)
    targets : (r, t)
    """

    singular_values: Array
    axes: Array
    targets: Array

    @classmethod
    def from_matrices(
        cls, columns: ColumnScaling, X: Array, Y: Array, basis: Array | None = None
    ) -> "ReducedProblem":
        """Reduce any X and Y that have the XᵀX and XᵀY of the centred and scaled data.

        Given an orthonormal `basis` (d, m), X is the product of the data with it, and the
        coefficients are restricted to its span.
        """
        backend, xp = columns.backend, columns.backend.xp
        left, singular, axes = _compute_svd(backend, X, max(1, columns.max_rank), columns.dtype)
        if basis is not None:
            axes = basis @ axes
        targets = left.mT @ Y
        # No direction has more rounding than the worst column. This test avoids reading `axes`.
        is_above_rounding = (singular[-1] > xp.max(columns.rounding)) & xp.all(columns.norms > 0)
        if singular.shape[0] <= columns.max_rank and bool(is_above_rounding):
            return cls(**vars(columns), singular_values=singular, axes=axes, targets=targets)
        floor = compute_column_norms(backend, axes * columns.rounding[:, None])
        nonconstant_mask = backend.to_float64(columns.norms > 0)
        # Keep the directions that exceed their error and lie mainly in non-constant columns.
        retained = xp.nonzero((singular > floor) & (nonconstant_mask @ axes**2 > 0.5))[0]
        retained = retained[: min(retained.shape[0], columns.max_rank)]
        return cls(
            **vars(columns),
            singular_values=xp.take(singular, retained),
            axes=xp.take(axes, retained, axis=1) * nonconstant_mask[:, None],
            targets=xp.take(targets, retained, axis=0),
        )

    @property
    def rank(self) -> int:
        return int(self.singular_values.shape[0])

    @property
    def min_singular_ratio(self) -> float:
        """The least singular value over the largest, or 0 if one was lost in rounding."""
        if self.rank == 0:
            return 1.0
        has_full_rank = self.rank >= min(self.n_rows - 1, self.max_rank)
        return float(self.singular_values[-1] / self.singular_values[0]) if has_full_rank else 0.0


@dataclass(frozen=True)
class NormalEquations:
    """XᵀX (d, d) and XᵀY (d, t) for the centred and scaled columns. They hold no rows."""

    columns: ColumnScaling
    gram: Array
    cross: Array

    @property
    def tol(self) -> float:
        return resolve_tolerance(None, self.columns.backend, self.columns.dtype)

    def shift_diagonal(self, shift: Array | float) -> Array:
        """Return XᵀX + diag(shift), plus 1 for each constant column to keep it definite."""
        backend = self.columns.backend
        matrix = backend.make_contiguous(backend.xp.asarray(self.gram, copy=True))
        backend.add_to_diagonal(matrix, shift + backend.to_float64(self.columns.norms == 0))
        return matrix

    def restrict_to_span(
        self, find_span: SpanFinder, product_error: float
    ) -> ReducedProblem | None:
        """Restrict the problem to a span, or return None if the equations are too inaccurate.

        `product_error` is that of an entry of XᵀX, over the norms of its two columns.
        """
        columns, backend, xp = self.columns, self.columns.backend, self.columns.backend.xp
        if columns.max_rank == 0:
            return None
        squares = xp.linalg.diagonal(self.gram)
        # If XᵀX − diag(this) is definite, X has full rank, and no singular value is lost.
        min_diagonal = product_error / self.tol * squares + columns.rounding**2
        margin = self.shift_diagonal(-min_diagonal)
        is_accurate, vectors = run_in_parallel(
            backend, lambda: backend.is_definite(margin), lambda: find_span(self)
        )
        if not (is_accurate and math.isfinite(float(xp.sum(vectors)))):
            return None
        basis = self._orthonormalize_vectors(vectors)
        projected = basis.mT @ (self.gram @ basis)
        # Mixing columns of very different sizes loses the small ones' digits.
        values = backend.eigvalsh(projected)
        largest = xp.maximum(values[-1], xp.max(squares))
        if not bool(self.tol * values[0] > estimate_gram_error(backend, xp.float64) * largest):
            return None
        lower = backend.cholesky(projected)
        targets = backend.solve_lower(lower, basis.mT @ self.cross)
        return ReducedProblem.from_matrices(columns, lower.mT, targets, basis)

    def to_reduced_problem(self) -> ReducedProblem:
        """Reduce the full problem, at the cost of an eigendecomposition of size d."""
        columns, backend = self.columns, self.columns.backend
        lower = backend.cholesky(self.shift_diagonal(0.0))
        factor = lower.mT * backend.to_float64(columns.norms > 0)
        return ReducedProblem.from_matrices(columns, factor, backend.solve_lower(lower, self.cross))

    def _orthonormalize_vectors(self, vectors: Array) -> Array:
        """Return an orthonormal basis that spans `vectors`, and is 0 in the constant columns.

        QR adds a direction for each dependent vector. If that involved a constant column,
        the SVD could mix it with the others, and drop part of the fit with it.
        """
        backend, xp = self.columns.backend, self.columns.backend.xp
        nonconstant_indices = xp.nonzero(self.columns.norms)[0]
        Q = xp.linalg.qr(backend.gather(vectors, nonconstant_indices, 0))[0]
        basis = backend.full((Q.shape[1], vectors.shape[0]), 0.0)
        backend.put(basis, nonconstant_indices, Q.mT)
        return basis.mT


def _compute_svd(
    backend: Backend, X: Array, max_rank: int, dtype: DType
) -> tuple[Array, Array, Array]:
    """Compute the SVD of X as (U, S, V), given that its rank is at most `max_rank`.

    The eigendecomposition of the Gram matrix is about 3 times faster, and is used if accurate.
    """
    xp = backend.xp
    rank = min(*X.shape, max_rank)
    is_wide = X.shape[0] < X.shape[1]
    tall = X.mT if is_wide else X
    spectrum = compute_gram_spectrum(backend, compute_gram(as_rows(tall)), xp.float64)
    tol = resolve_tolerance(None, backend, dtype)
    is_accurate = spectrum.is_accurate(tol) & (spectrum.values > 0)
    if bool(xp.all(is_accurate[:rank])):
        singular = xp.sqrt(spectrum.values[:rank])
        short_vectors = spectrum.vectors[:, :rank]
        long_vectors = as_rows(tall).matmul(short_vectors / singular).collect()
        if is_wide:
            return short_vectors, singular, long_vectors
        return long_vectors, singular, short_vectors
    if is_wide:
        right, singular, left = tall_svd(as_rows(tall))
        return _refine_small_values(backend, X, left.mT, singular, right)
    left, singular, right = backend.svd(X)
    return _refine_small_values(backend, X, left, singular, right.mT)


def _refine_small_values(
    backend: Backend, X: Array, U: Array, S: Array, V: Array
) -> tuple[Array, Array, Array]:
    """Recompute the small singular triplets of X = U·diag(S)·Vᵀ, with the large ones deflated.

    An SVD's absolute error is about eps·S[0]. Without this step, one column in huge units, such
    as nanoseconds, would make the directions of all the other columns inaccurate.
    """
    xp = backend.xp
    large_count = int(xp.count_nonzero(_REFINEMENT_THRESHOLD * S[0] < S))
    if large_count in (0, S.shape[0]):
        return U, S, V
    small_vectors = V[:, large_count:]
    U, S, V = U[:, :large_count], S[:large_count], V[:, :large_count]
    for _ in range(2):  # The second projection removes the rounding error of the first.
        small_vectors = small_vectors - V @ (U.mT @ (X @ small_vectors) / S[:, None])
    image = X @ small_vectors
    image -= U @ (U.mT @ image)
    left, singular, rotation = backend.svd(image)
    left, singular, rotation = _refine_small_values(backend, image, left, singular, rotation.mT)
    return (
        xp.concat([U, left], axis=1),
        xp.concat([S, singular]),
        xp.concat([V, small_vectors @ rotation], axis=1),
    )
