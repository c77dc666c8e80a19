"""Keeping squares inside the float range. Data are divided by a power of two, which is exact."""

import math

from karhunen._backend import HOST, Array, Backend
from karhunen._data.checks import check_finite
from karhunen._data.moments import Weights
from karhunen._data.rows import Rows
from karhunen._data.source import ColumnStatistics, RowSource
from karhunen._data.weights import sum_weights

_SAFE_EXPONENT = 16  # Within 2¹⁶ of 1, even fourth powers can be summed in float32.


def compute_scale_factor(backend: Backend, magnitudes: Array) -> Array:
    """The power of two nearest to each float64 magnitude, or 1 where no scaling is needed."""
    xp = backend.xp
    exponents = xp.round(xp.log2(xp.where(magnitudes > 0, magnitudes, 1.0)))
    exponents = xp.where(exponents < 1023, exponents, 1023.0)
    return 2.0 ** xp.where(xp.abs(exponents) > _SAFE_EXPONENT, exponents, 0.0)


def rescale_to_safe_range(rows: Rows, max_magnitude: Array) -> tuple[Rows, Array]:
    """Return rows/unit and unit (..., 1, 1), given `max_magnitude` from `check_finite`."""
    backend = rows.backend
    host_unit = compute_scale_factor(HOST, backend.to_host(max_magnitude))
    unit = backend.asarray(host_unit)
    if (host_unit == 1).all():
        return rows, unit
    scaled = rows.map_blocks(
        lambda block: backend.to_float64(block) / unit, row_scratch=2 * rows.row_bytes
    )
    return scaled, unit


def compute_column_norms(backend: Backend, columns: Array) -> Array:
    """The norm of each column, even where its squares would leave the float range."""
    xp = backend.xp
    squares = backend.sum_of_products(columns, columns)
    if columns.dtype == xp.float64 and bool(xp.all((squares > 1e-200) & (squares < 1e200))):
        return xp.sqrt(squares)
    units = compute_scale_factor(backend, backend.to_float64(xp.max(xp.abs(columns), axis=0)))
    return units * xp.sqrt(xp.sum((backend.to_float64(columns) / units) ** 2, axis=0))


def has_squares_in_range(rows: Rows, mean: Array, norms: Array) -> bool:
    """Whether the columns' `norms`, found by squaring deviations in the rows' dtype, are valid."""
    xp = rows.backend.xp
    min_norm = math.sqrt(len(rows)) * (1e-14 if rows.dtype == xp.float32 else 1e-120)
    if not bool(xp.all((norms == 0) | ((norms > min_norm) & (norms < 1e140)))):
        return False
    # A column near 0 can appear constant because its squares have underflowed.
    indices = xp.nonzero((norms == 0) & (xp.abs(mean) < 1e8 * min_norm))[0]
    if indices.shape[0] == 0:
        return True
    columns = rows.map_blocks(lambda block: xp.take(block, indices, axis=1), indices.shape[0])
    return float(check_finite(columns.subtract_row(xp.take(mean, indices)))[0, 0]) == 0


def compute_safe_column_statistics(rows: RowSource, weights: Weights = None) -> ColumnStatistics:
    """The columns' means and norms at any magnitude. Extreme ones take two more passes."""
    xp = rows.backend.xp
    statistics = rows.compute_column_statistics(None, weights)
    spreads = statistics.norms / math.sqrt(sum_weights(len(rows), weights))
    is_moderate = compute_scale_factor(rows.backend, spreads) == 1
    is_far_from_underflow = (spreads > 0) | (xp.abs(statistics.mean) > 2.0**-_SAFE_EXPONENT)
    if bool(xp.all(xp.isfinite(spreads) & is_moderate & is_far_from_underflow)):
        return statistics
    max_magnitudes = rows.compute_column_max_abs()
    if not bool(xp.all(xp.isfinite(max_magnitudes))):
        check_finite(rows)
    units = compute_scale_factor(rows.backend, max_magnitudes)
    return rows.compute_column_statistics(units, weights)
