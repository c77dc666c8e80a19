"""Orthogonalising a block of columns, against a basis and among themselves."""

import math

from karhunen._backend import Array, Backend
from karhunen._data.moments import compute_cross_product
from karhunen._data.source import ArrayRows
from karhunen.linalg._results import ConvergenceError

_ROUNDING_LEVEL = 1e-14  # Just above the relative rounding error of a float64 product.
_TINY = 1e-300  # Keeps the divisor of a zero column positive.
_MAX_SHIFTED_STEPS = 5  # A block that needs more is taken to have overflowed.


def compute_block_norms(backend: Backend, columns: Array) -> Array:
    """The Euclidean norms (..., 1, k) of columns (..., n, k)."""
    return backend.xp.linalg.vector_norm(columns, axis=-2, keepdims=True)


def project_out(backend: Backend, basis: Array, block: Array) -> tuple[Array, Array]:
    """QᵀB and B − QQᵀB, for an orthonormal `basis` Q (..., n, m) and a `block` B (..., n, k)."""
    flops = math.prod(basis.shape) * block.shape[-1]
    if flops < backend.profile.threaded_flops or backend.profile.max_workers == 1:
        coefficients = compute_cross_product(backend, basis, block)
        return coefficients, block - basis @ coefficients
    # Large products are split by rows, so that they run on several threads.
    rows = ArrayRows(basis, backend)
    coefficients = rows.reduce_blocks(
        lambda part, span: compute_cross_product(backend, part, block[..., span, :])
    )
    residual = rows.map_with_index(
        lambda part, span: block[..., span, :] - part @ coefficients, block.shape[-1]
    )
    return coefficients, residual.collect()


def orthonormalize_block(
    backend: Backend, block: Array, norms: Array, basis: Array | None, noise: Array
) -> Array:
    """Orthonormal columns that span `block` (..., n, k), which is already orthogonal to `basis`.

    `norms` (..., 1, k) are the columns' norms before the basis was projected out of them. Adding
    Gaussian `noise` at their rounding level supplies new directions if the block has lost rank.
    Shifted Cholesky QR, which cannot break down, is repeated until the block is nearly orthonormal,
    and one unshifted step finishes. See Fukaya, Kannan, Nakatsukasa, Yamamoto and Yanagisawa
    (2020), "Shifted Cholesky QR for computing the QR factorization of ill-conditioned matrices".
    """
    xp = backend.xp
    size, width = block.shape[-2:]
    identity = backend.eye(width)

    def whiten_block(block: Array, gram: Array) -> Array:
        lower = backend.cholesky(gram, check=False)  # A failure cannot pass the test below.
        identities = xp.broadcast_to(identity, gram.shape)
        return block @ backend.solve_lower(lower, identities, transposed=True)

    block = block / (norms + _TINY) + noise * (_ROUNDING_LEVEL / math.sqrt(size))
    for step in range(_MAX_SHIFTED_STEPS):
        if basis is not None and step > 0:
            block = project_out(backend, basis, block)[1]
        gram = compute_cross_product(backend, block, block)
        # By Gershgorin's theorem, this puts every eigenvalue of `gram` within 1/2 of 1.
        if step > 0 and float(xp.linalg.vector_norm(gram - identity, ord=math.inf)) < 0.5 / width:
            return whiten_block(block, gram)
        block = whiten_block(block, gram + _ROUNDING_LEVEL * width * gram * identity)
    raise ConvergenceError("The matrix's products overflowed. Rescale it.")
