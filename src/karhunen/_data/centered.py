"""The data with its columns centred and scaled, without a copy."""

import math

import numpy as np

from karhunen._backend import Array, DType
from karhunen._data.moments import Weights
from karhunen._data.rows import Rows
from karhunen._data.source import SMALL_OFFSET, RowSource, Scales


class CenteredRows(Rows):
    """√weights·(X − mean)/scale, or its transpose. `mean` and `scale` (d,) are float64.

    `offset` is the length of the scaled mean, divided by the standard deviation against which the
    caller measures errors. Where it is small, a product is taken with X as it is stored and then
    corrected for the mean. That is faster, and keeps sparse data sparse.
    """

    def __init__(
        self,
        rows: RowSource,
        mean: Array,
        scale: Array | None,
        *,
        offset: float = math.inf,
        transposed: bool = False,
        dtype: DType = None,
        weights: Weights = None,
    ) -> None:
        backend = rows.backend
        source = rows.transpose() if transposed else rows
        super().__init__(backend, source.shape, rows.dtype if dtype is None else dtype)
        self._copy_schedule(source)
        self.peak_row_bytes = max(self.row_bytes, source.peak_row_bytes)
        self._source = source
        self._is_transposed = transposed
        self._scale = scale
        self._scaled_mean = mean if scale is None else mean / scale
        self._total_weight = len(rows) if weights is None else float(weights.sum())
        self._sqrt_weights = None if weights is None else backend.asarray(np.sqrt(weights))
        # A large mean is subtracted in two parts, so that it keeps its digits in float32.
        self._mean_parts = [backend.cast(mean, self.dtype)]
        if self.dtype != mean.dtype and offset > SMALL_OFFSET:
            remainder = mean - backend.to_float64(self._mean_parts[0])
            self._mean_parts.append(backend.cast(remainder, self.dtype))
        promoted = source if self.dtype == source.dtype else source.astype(self.dtype)
        factors = (self._sqrt_weights, None if scale is None else 1 / scale)
        scales = Scales(*reversed(factors)) if transposed else Scales(*factors)
        self._uncentred = promoted._make_uncentered(scales, offset)
        if self._uncentred is not None:
            self.product_dtype = self._uncentred.product_dtype

    @property
    def product_entries(self) -> float:
        if self._uncentred is None:
            return super().product_entries
        return self._uncentred.product_entries

    def read_block(self, span: slice) -> Array:
        def broadcast_values(values: Array, is_per_row: bool) -> Array:
            return self.backend.cast(values[span][:, None] if is_per_row else values, self.dtype)

        block = self.backend.cast(self._source.read_block(span), self.dtype)
        block = block - broadcast_values(self._mean_parts[0], self._is_transposed)
        for part in self._mean_parts[1:]:
            block -= broadcast_values(part, self._is_transposed)
        if self._scale is not None:
            block /= broadcast_values(self._scale, self._is_transposed)
        if self._sqrt_weights is not None:
            block *= broadcast_values(self._sqrt_weights, not self._is_transposed)
        return block

    def matmul(self, matrix: Array, offset: Array | None = None) -> Rows:
        if self._uncentred is None:
            return super().matmul(matrix, offset)
        if self._is_transposed:
            return self._uncentred.matmul(self._center_columns(matrix), offset).astype(self.dtype)
        mean_product = self._scaled_mean @ self.backend.to_float64(matrix)
        if (roots := self._sqrt_weights) is None:
            shift = mean_product if offset is None else mean_product + offset
            return self._uncentred.matmul(matrix, shift).astype(self.dtype)
        return self._uncentred.matmul(matrix, offset).map_with_index(
            lambda block, span: block - roots[span][:, None] * mean_product, dtype=self.dtype
        )

    def normal_matmul(self, matrix: Array, product_out: Array | None = None) -> Array:
        """Return the centred Xᵀ(X @ matrix). `mean` must be the mean of these rows."""
        if self._uncentred is None:
            return super().normal_matmul(matrix, product_out)
        if self._is_transposed:
            return self._center_columns(
                self._uncentred.normal_matmul(self._center_columns(matrix), product_out)
            )
        mean_product = self._scaled_mean @ matrix
        product = self._uncentred.normal_matmul(matrix, product_out)
        if product_out is not None:
            roots = 1.0 if self._sqrt_weights is None else self._sqrt_weights[:, None]
            product_out -= self.backend.cast(roots * mean_product, product_out.dtype)
        return product - self._total_weight * self._scaled_mean[:, None] * mean_product

    def _center_columns(self, matrix: Array) -> Array:
        """Project √weights out of `matrix` (n, columns), which is equivalent to centring X."""
        if (roots := self._sqrt_weights) is None:
            return matrix - self.backend.xp.mean(matrix, axis=0)
        weighted_mean = roots @ self.backend.to_float64(matrix) / self._total_weight
        return matrix - roots[:, None] * weighted_mean
