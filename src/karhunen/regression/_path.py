"""A regression's fits for every value of its parameter, in factored form."""

import math
from dataclasses import dataclass, replace

from karhunen._backend import Array, Backend, DType
from karhunen._data.centered import CenteredRows
from karhunen._data.rows import Rows
from karhunen._data.source import RowSource
from karhunen._execution.executor import generate_slices
from karhunen._schema import DeviceArray, FloatDType, Scalar, register_schema
from karhunen.linalg._moments import CentredQR
from karhunen.regression._reduced import ReducedProblem

_MAX_EXPANDED_RESPONSES = 10  # See `remove_row_space`.
_BLOCK_ENTRIES = 2**22  # Residuals held at once in cross-validation.


@register_schema(
    "path",
    x_mean=DeviceArray("d", "float64"),
    y_mean=DeviceArray("t", "float64"),
    basis=DeviceArray("d r", "float64"),
    gains=DeviceArray("p r", "float64"),
    loadings=DeviceArray("r t", "float64"),
    spread=Scalar(float),
    dtype=FloatDType(),
)
@dataclass(frozen=True)
class RegressionPath:
    """Fit p predicts y_mean + (x − x_mean)·`basis`·diag(`gains[p]`)·`loadings`, in float64.

    `basis` is (d, r), `gains` (fits, r) and `loadings` (r, t). `spread` is the least standard
    deviation of X along a direction in use, and `dtype` the least precision of a prediction.
    """

    backend: Backend
    x_mean: Array
    y_mean: Array
    basis: Array
    gains: Array
    loadings: Array
    spread: float
    dtype: DType

    @classmethod
    def from_basis(
        cls, reduced: ReducedProblem, basis: Array, gains: Array, loadings: Array
    ) -> "RegressionPath":
        """Build a path from a basis and loadings that apply to the scaled X and Y."""
        xp = reduced.backend.xp
        smallest = 0.0
        if reduced.rank:
            smallest = float(xp.min(reduced.x_scale) * reduced.singular_values[-1])
        return cls(
            reduced.backend,
            x_mean=reduced.x_mean,
            y_mean=reduced.y_mean,
            basis=basis / reduced.x_scale[:, None],
            gains=gains,
            loadings=loadings * reduced.y_scale,
            spread=smallest / math.sqrt(reduced.count),
            dtype=reduced.dtype,
        )

    @classmethod
    def from_component_counts(
        cls, reduced: ReducedProblem, basis: Array, loadings: Array, max_count: int
    ) -> "RegressionPath":
        """Build the fits on the first 0, 1, ..., `max_count` columns of the basis."""
        backend = reduced.backend
        counts = backend.arange(slice(0, max_count + 1))
        index = backend.arange(slice(0, basis.shape[1]))
        return cls.from_basis(reduced, basis, backend.to_float64(index < counts[:, None]), loadings)

    def __len__(self) -> int:
        return int(self.gains.shape[0])

    def select_fit(self, index: int) -> "RegressionPath":
        """Return the path that holds only the fit at `index`."""
        return replace(self, gains=self.gains[index : index + 1, :])

    def remove_row_space(self, *, is_over_counts: bool) -> "RegressionPath":
        """Return the same fits, with the coefficient vectors as the basis where that is useful.

        With fewer rows than columns the basis spans the training rows, which a fitted model
        should not retain. It is kept only if the coefficients would be larger and span the same
        space: at full rank, for many responses, or for a path over the counts of components.
        """
        backend, xp = self.backend, self.backend.xp
        d, rank = self.basis.shape
        fit_count = len(self)
        t = self.y_mean.shape[0]
        if fit_count * t > rank and (rank == d or t > _MAX_EXPANDED_RESPONSES or is_over_counts):
            return self
        fit_of_column = backend.arange(slice(0, fit_count * t)) // t
        return replace(
            self,
            basis=xp.reshape(self.compute_coefficients(), (fit_count * t, d)).mT,
            gains=backend.to_float64(fit_of_column == backend.arange(slice(0, fit_count))[:, None]),
            loadings=xp.tile(backend.eye(t), (fit_count, 1)),
        )

    def compute_coefficients(self) -> Array:
        """Compute every fit's coefficients, (fits, t, d)."""
        return self._predict_from_scores(self.basis, slice(0, len(self)))

    def compute_intercepts(self) -> Array:
        """Compute every fit's intercepts, (fits, t)."""
        at_mean = self._predict_from_scores(self.x_mean[None, :] @ self.basis, slice(0, len(self)))
        return self.y_mean - at_mean[..., 0]

    def predict_rows(self, rows: RowSource) -> Rows:
        """Return every fit's predictions as lazy rows (n, fits·t)."""
        xp = self.backend.xp
        coefficients = self.compute_coefficients()
        fit_count, t, d = coefficients.shape
        offset = float(xp.linalg.vector_norm(self.x_mean / self.spread)) if self.spread else 0.0
        dtype = xp.result_type(self.dtype, rows.dtype)
        centred = CenteredRows(rows, self.x_mean, None, offset=offset, dtype=dtype)
        products = centred.matmul(xp.reshape(coefficients, (fit_count * t, d)).mT)
        return products.subtract_row(-xp.tile(self.y_mean, (fit_count,)))

    def compute_errors(self, summary: CentredQR, unit: float) -> Array:
        """Compute each fit's mean squared error over `unit`², (fits,), on the rows of `summary`.

        The error is a quadratic form in [x, y], so the rows of the QR factor and one row for the
        shift of the mean give the same value as the data would.
        """
        xp = self.backend.xp
        d = self.x_mean.shape[0]
        t = self.y_mean.shape[0]
        mean_shift = (summary.origin - xp.concat([self.x_mean, self.y_mean])) + summary.offset
        rows = xp.concat([summary.factor / math.sqrt(summary.count), mean_shift[None, :]])
        scores = rows[:, :d] @ self.basis
        actual = rows[:, d:].mT
        groups = generate_slices(len(self), _BLOCK_ENTRIES // (t * max(scores.shape)) + 1)
        residuals = ((self._predict_from_scores(scores, group) - actual) / unit for group in groups)
        return xp.concat([xp.sum(residual * residual, axis=(1, 2)) / t for residual in residuals])

    def _predict_from_scores(self, scores: Array, fits: slice) -> Array:
        """Compute scores·diag(gains)·loadings for `fits`, as (fits, t, rows), by one product."""
        xp = self.backend.xp
        r, t = self.loadings.shape
        count = fits.stop - fits.start
        weights = xp.reshape(self.gains[fits, None, :] * self.loadings.mT, (count * t, r))
        return xp.reshape(weights @ scores.mT, (count, t, scores.shape[0]))
