"""The base class of the embeddings, and the validation of distance matrices."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from karhunen._backend import Array, get_backend, to_native_array
from karhunen._data.checks import check_finite, check_square, check_symmetric
from karhunen._data.inputs import as_rows, materialize_rows
from karhunen._data.rows import Rows
from karhunen._data.source import RowSource, enter_data_context
from karhunen._estimator import Transformer
from karhunen._estimator.decorators import model_method, support_set_output
from karhunen._execution.budget import require_result_memory
from karhunen._kernels.metrics import Metric, make_metric
from karhunen._schema import DeviceArray, Scalar, register_schema

# The rounding errors allowed in precomputed distances, relative to the largest. They ignore the
# dtype, since float32 distances are often converted or saved as text, and they allow for the
# cancellation in 1 − xᵀy, and in √(‖x‖² + ‖y‖² − 2xᵀy), which is worst on the diagonal.
_NEGATIVE_RTOL = 1e-3
_SYMMETRY_RTOL = 3e-4
_DIAGONAL_RTOL = 0.05


@register_schema(n_components_=Scalar(int, "k"), embedding_=DeviceArray("n k"))
class DistanceEmbedding(Transformer, ABC):
    """The base of the estimators that embed points from their pairwise distances."""

    _dask_support = "none"
    _is_differentiable = False
    metric: Any
    metric_params: Mapping[str, Any] | None
    embedding_: Array

    @abstractmethod
    def _check_parameters(self, rows: RowSource) -> None:
        """Validate the parameters and the memory requirement before the data are read."""

    @abstractmethod
    def _compute_embedding(self, rows: RowSource, metric: Metric) -> dict[str, Any]:
        """Compute the embedding, and return the fitted attributes by name."""

    @model_method
    def fit(self, X: Any, y: Any = None) -> Self:
        """Compute the embedding.

        Parameters
        ----------
        X : array-like of shape (n, d)
            Points, or with `metric="precomputed"` their distances: (n, n), or condensed as by
            `scipy.spatial.distance.pdist`.
        y : None
            Ignored.

        Returns
        -------
        self
            The fitted estimator.

        Raises
        ------
        ValueError
            If a parameter is invalid, X is not finite, or precomputed distances are invalid.
        MemoryError
            If the fit exceeds the memory budget.

        Notes
        -----
        Precomputed distances must be symmetric, non-negative and 0 on the diagonal, up to rounding.
        In any dtype, and relative to the largest distance, that allows a typical asymmetry of about
        10⁻⁴, entries down to −10⁻³ and a diagonal up to 0.05, which covers `1 - X @ X.T` and
        `torch.cdist` in float32.
        """
        is_condensed = self._is_precomputed and np.ndim(X) == 1
        rows = self._validate_training_rows(_to_square_form(X) if is_condensed else X)
        metric = make_metric(rows, self.metric, self.metric_params)
        if self._is_precomputed:
            check_square(rows, "A distance matrix")
        self._check_parameters(rows)
        with enter_data_context(rows, f"{type(self).__name__}.fit") as rows:
            max_magnitude = self._check_values(rows)
            if self._is_precomputed:
                check_symmetric(rows, max_magnitude, "A distance matrix", _SYMMETRY_RTOL)
                _check_diagonal(rows, float(max_magnitude[0, 0]))
            fitted = self._compute_embedding(rows, metric)
        self._store_fit(X, rows, n_components_=fitted["embedding_"].shape[1], **fitted)
        return self

    @support_set_output
    @model_method
    def fit_transform(self, X: Any, y: Any = None) -> Array:
        """Compute the embedding, and return it.

        Parameters
        ----------
        X : array-like of shape (n, d)
            Points, or with `metric="precomputed"` their distances: (n, n), or condensed as by
            `scipy.spatial.distance.pdist`.
        y : None
            Ignored.

        Returns
        -------
        array of shape (n, n_components)
            A copy of `embedding_`.
        """
        embedding = self.fit(X).embedding_
        with self._backend.enter_device():
            return self._backend.xp.asarray(embedding, copy=True)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = tags.input_tags.positive_only = self._is_precomputed
        tags.input_tags.sparse = not self._is_precomputed
        return tags

    @property
    def _is_precomputed(self) -> bool:
        return isinstance(self.metric, str) and self.metric == "precomputed"

    def _check_values(self, rows: RowSource) -> Array:
        """Reject non-finite values and invalid distances. Return the largest magnitude, (1, 1)."""
        xp = rows.backend.xp
        max_magnitude = check_finite(rows)
        if self._is_precomputed:
            if rows.omits_zeros:
                raise ValueError(
                    "X is a sparse distance matrix, whose omitted entries would be distances of 0. "
                    "Pass a dense matrix with metric='precomputed', or pass the points."
                )
            min_value = float(rows.reduce_blocks(lambda block, _: xp.min(block), xp.minimum))
            if min_value < -_NEGATIVE_RTOL * float(max_magnitude[0, 0]):
                raise ValueError(
                    f"Negative values in data: X holds {min_value:.3g}, and distances are at least "
                    "0. If these are similarities, use KernelPCA(kernel='precomputed')."
                )
        return max_magnitude


def _check_diagonal(rows: Rows, max_magnitude: float) -> None:
    xp = rows.backend.xp
    max_diagonal = float(
        rows.reduce_blocks(lambda b, span: xp.max(xp.linalg.diagonal(b[:, span])), xp.maximum)
    )
    if max_diagonal > _DIAGONAL_RTOL * max_magnitude:
        raise ValueError(
            f"A distance matrix must have zeros on its diagonal, and X has {max_diagonal:.3g} "
            "there. If these are similarities, use KernelPCA(kernel='precomputed')."
        )


def _to_square_form(condensed: Any) -> RowSource:
    """Expand condensed distances to (n, n), as SciPy's `squareform` does, on any backend."""
    backend = get_backend(condensed)
    xp = backend.xp
    entries = as_rows(to_native_array(condensed)[:, None])
    n = (1 + math.isqrt(1 + 8 * len(entries))) // 2
    if n * (n - 1) // 2 != len(entries):
        raise ValueError(
            f"A condensed distance matrix has n(n − 1)/2 entries, and {len(entries):,} is no such "
            f"number: {n:,} points have {n * (n - 1) // 2:,}."
        )
    nbytes = n * n * backend.get_itemsize(entries.dtype)
    require_result_memory(backend, nbytes, f"The square form for {n:,} points", "Pass the points")
    with backend.enter_scope():
        flat = entries.collect(copy=False)[:, 0]
        points = backend.arange(slice(0, n))
        # For i < j, the distance (i, j) is flat[starts[i] + j].
        starts = points * (2 * n - points - 3) // 2 - 1

        def expand_block(_: Array, span: slice) -> Array:
            row_index = points[span][:, None]
            index = xp.where(points > row_index, starts[span][:, None] + points, starts + row_index)
            is_diagonal = points == row_index
            index = xp.where(is_diagonal, 0, index)
            values = backend.cast(backend.gather(flat, index, 0), entries.dtype)
            return xp.where(is_diagonal, 0.0, values)

        placeholder = as_rows(backend.empty((n, 1), entries.dtype))
        return materialize_rows(placeholder.map_with_index(expand_block, n, row_scratch=16 * n))
