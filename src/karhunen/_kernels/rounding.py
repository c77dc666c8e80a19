"""How much rounding a kernel's entries carry, and so which precision its tiles need."""

import math
from dataclasses import dataclass

from karhunen._backend import HOST, Array, DType
from karhunen._data.checks import check_result
from karhunen._data.source import RowSource, sample_indices
from karhunen._kernels.base import Kernel
from karhunen._kernels.operator import OperatorCache

_ERROR_SAMPLE_ROWS = 192
OVERFLOW_REMEDY = (
    "Rescale X or drop its fill values, or change the metric or the kernel's gamma, degree or coef0"
)


@dataclass(frozen=True)
class RoundingEstimate:
    """The root mean square of a sample of entries (`entry_rms`), and of their float32 errors."""

    kernel: Kernel
    entry_rms: float
    float32_error: float

    @classmethod
    def from_sample(
        cls, kernel: Kernel, points: RowSource, reference_points: RowSource
    ) -> "RoundingEstimate":
        """Compare both precisions on a sample of the points, against `reference_points`."""
        indices = sample_indices(
            len(points), _ERROR_SAMPLE_ROWS if points.width < 4096 else _ERROR_SAMPLE_ROWS // 4
        )
        sample, operators = (
            points.select_rows(indices, local=True),
            OperatorCache(kernel, reference_points.take(indices)),
        )
        exact = operators.get_operator(kernel.backend.xp.float64).evaluate_rows(sample).collect()
        return cls.from_entries(kernel, sample, operators, exact)

    @classmethod
    def from_entries(
        cls, kernel: Kernel, points: RowSource, operators: OperatorCache, exact: Array
    ) -> "RoundingEstimate":
        """The same, given the float64 kernel between `points` and the reference points."""
        backend, xp = points.backend, points.backend.xp
        norms = [xp.linalg.vector_norm(exact)]
        if points.dtype == xp.float32:
            float32_entries = operators.get_operator(xp.float32).evaluate_rows(points).collect()
            norms.append(xp.linalg.vector_norm(exact - float32_entries))
        size, *errors = (
            backend.to_host(xp.stack(norms)) / math.sqrt(math.prod(exact.shape))
        ).tolist()
        check_result(HOST, size, "The kernel", OVERFLOW_REMEDY)
        # Products of several entries must stay in float32's range too.
        return cls(kernel, size, errors[0] if errors and 1e-12 < size < 1e12 else math.inf)

    def choose_dtype(self, amplification: float, tol: float) -> DType:
        """float32 if the entries' errors, times `amplification`, stay within `tol`."""
        backend, xp = self.kernel.backend, self.kernel.backend.xp
        eps = backend.get_eps(xp.float32)
        # The sample shows the typical error; the kernel knows the worst.
        typical, worst = (
            max(self.float32_error, eps * self.entry_rms / 4),
            eps * self.kernel.cancellation,
        )
        return xp.float32 if typical * amplification <= tol and worst <= tol / 2 else xp.float64

    def compute_noise_floor(self, n: int) -> float:
        """The level under which the eigenvalues of an n × n kernel matrix are rounding error."""
        return self.entry_rms * (4 * 2.0**-52 * n + 4 * self.kernel.resolution * math.sqrt(n))
