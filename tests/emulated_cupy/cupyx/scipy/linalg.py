import numpy as np
import scipy.linalg
from cupy._array import allocate, launch, operand


def solve_triangular(
    a, b, trans=0, lower=False, unit_diagonal=False, overwrite_b=False, check_finite=False
):
    """cuBLAS's trsm, in a's precision. It divides by a zero pivot with no error."""
    if a.shape[:-2] != b.shape[: a.ndim - 2]:
        raise ValueError("incompatible batch count")
    matrices = operand(a)
    solution = operand(b).astype(a.dtype, order="F")
    columns = solution if b.ndim == a.ndim else solution[..., None]
    trsm = scipy.linalg.get_blas_funcs("trsm", dtype=a.dtype)
    options = {"lower": lower, "trans_a": trans not in (0, "N"), "diag": unit_diagonal}
    for index in np.ndindex(a.shape[:-2]) if solution.size else ():
        columns[index] = trsm(1.0, matrices[index], columns[index], **options)
    output = allocate(solution)
    launch("solve_triangular", a, b, output)
    return output
