"""Hand-written Torch for each kernel: no input validation, no error estimate, no memory plan.

Each function takes its iteration or landmark count as an argument, so that the caller can pass the
smallest one that reaches a given error.
"""

import torch

TILE_ENTRIES = 2**29


def compute_gram_svd(X, k=None):
    """(U, S, Vh) from the Gram matrix in float64. Accurate up to a condition number of 1e4."""
    wide = X.double()
    values, vectors = torch.linalg.eigh(wide.T @ wide)
    S, V = values.flip(0)[:k].sqrt(), vectors.flip(1)[:, :k]
    return X @ (V / S).to(X.dtype), S.to(X.dtype), V.T.to(X.dtype)


def compute_lowrank_svd(X, k, iteration_count):
    U, S, V = torch.svd_lowrank(X, q=2 * k, niter=iteration_count)
    return U[:, :k], S[:k], V[:, :k].T


def compute_subspace_svd(X, k, iteration_count):
    """Subspace iteration on XᵀX with Cholesky QR, which does not synchronize."""
    basis = X.new_empty(X.shape[1], 2 * k).normal_()
    for _ in range(iteration_count):
        basis = orthonormalize_columns(X.T @ (X @ basis))
    U, S, Vh = compute_gram_svd(X @ basis, k)
    return U, S, Vh @ basis.T


def orthonormalize_columns(block):
    wide = block.double()
    return (wide @ invert_cholesky_factor(wide.T @ wide)).to(block.dtype)


def invert_cholesky_factor(A, ridge=0.0):
    """Upper triangular W with Wᵀ(A + ridge·I)W = I."""
    identity = torch.eye(len(A), dtype=A.dtype, device=A.device)
    lower = torch.linalg.cholesky_ex(A + ridge * identity).L
    return torch.linalg.solve_triangular(lower.T, identity, upper=True)


def center_gram_matrix(K):
    column_means = K.mean(0)
    return (K - column_means).sub_(K.mean(1, keepdim=True) - column_means.mean())


def fit_pca(X, k):
    """The k largest variances and their axes."""
    centered = X - X.mean(0)
    values, vectors = torch.linalg.eigh((centered.T @ centered).double() / (len(X) - 1))
    return values.flip(0)[:k], vectors.flip(1)[:, :k]


def fit_kmeans(X, count, iteration_count=10):
    """Lloyd's algorithm on a sample of 32 rows per center."""
    generator = torch.Generator(X.device).manual_seed(0)
    sample = X[torch.randint(len(X), (32 * count,), generator=generator, device=X.device)]
    centers, ones = sample[:count], X.new_ones(len(sample), 1)
    for _ in range(iteration_count):
        labels = torch.addmm(centers.square().sum(1), sample, centers.T, alpha=-2).argmin(1)
        sizes = X.new_zeros(len(centers), 1).index_add_(0, labels, ones)
        sums = torch.zeros_like(centers).index_add_(0, labels, sample)
        centers = torch.where(sizes > 0, sums / sizes, centers)
    return centers


def generate_rbf_tiles(X, Y, gamma):
    """Row blocks of exp(−γ‖x − y‖²), each by one product and one in-place `exp`."""
    padding = -(X.shape[1] + 2) % 4  # Rows of a multiple of 16 bytes allow vector loads.

    def append_columns(rows, *columns):
        return torch.cat([rows, *columns, rows.new_zeros(len(rows), padding)], 1)

    norms = Y.square().sum(1, keepdim=True)
    right = gamma * append_columns(2 * Y, -norms, -torch.ones_like(norms))
    for block in X.split(max(1, TILE_ENTRIES // len(Y))):
        norms = torch.linalg.vector_norm(block, dim=1, keepdim=True).square_()
        yield (append_columns(block, torch.ones_like(norms), norms) @ right.T).exp_()


def fit_nystrom(X, k, gamma, landmark_count):
    """Eigenvalues and scores: k-means, features, covariance, `eigh`."""
    landmarks = fit_kmeans(X, landmark_count)
    landmark_gram = torch.cat([*generate_rbf_tiles(landmarks.double(), landmarks.double(), gamma)])
    whitening = invert_cholesky_factor(landmark_gram, 10 * torch.finfo(X.dtype).eps).to(X.dtype)
    scatter, sums = torch.zeros_like(landmark_gram), torch.zeros_like(landmark_gram[0])
    for tile in generate_rbf_tiles(X, landmarks, gamma):
        features = tile @ whitening
        scatter += features.T @ features
        sums += features.sum(0)
    values, vectors = torch.linalg.eigh(scatter - torch.outer(sums, sums) / len(X))
    values, vectors = values.flip(0)[:k], vectors.flip(1)[:, :k].to(X.dtype)
    offset = -(sums / len(X)).to(X.dtype) @ vectors
    if len(features) == len(X):
        return values, torch.addmm(offset, features, vectors)
    weights, tiles = whitening @ vectors, generate_rbf_tiles(X, landmarks, gamma)
    return values, torch.cat([torch.addmm(offset, tile, weights) for tile in tiles])


def fit_kernel_pca(X, k, gamma, pass_count):
    """Eigenvalues and scores by subspace iteration on HKH, started from Nyström's scores."""
    image = fit_nystrom(X, 32, gamma, 256)[1]
    for _ in range(pass_count):
        basis = orthonormalize_columns(image - image.mean(0))
        image = torch.cat([tile @ basis for tile in generate_rbf_tiles(X, X, gamma)])
        image -= image.mean(0)
    # With Y = HKH·Q, the eigenpairs of Y(QᵀY)⁻¹Yᵀ are more accurate than the Ritz pairs of Q.
    factor = image.double() @ invert_cholesky_factor(basis.double().T @ image.double())
    U, S, _ = compute_gram_svd(factor, k)
    return S.square(), (U * S).to(X.dtype)


def simulate_one_spike(n, d, spike, trial_count, row_count, device):
    """Largest eigenvalues and squared overlaps, from `row_count` rows of the tridiagonal model.

    It bisects on the pivots of σ − A, which are all positive only above the largest eigenvalue.
    """
    index = torch.arange(row_count, dtype=torch.float64, device=device)[:, None]

    def draw_squares(degrees):
        return torch._standard_gamma((degrees / 2).expand(-1, trial_count)).mul_(2 / n)

    diagonal, upper = draw_squares(n - index), draw_squares(d - 1 - index[:-1])
    diagonal[0] *= 1 + spike
    couplings = diagonal[:-1] * upper  # The squares of the off-diagonal entries.
    diagonal[1:] += upper
    low = diagonal.amax(0)
    high = low + 2 * couplings.amax(0).sqrt()
    pivots = torch.empty_like(diagonal)
    steps = list(zip(pivots[:-1], couplings, pivots[1:], strict=True))[::-1]

    def compute_pivots(shift):
        torch.sub(shift, diagonal, out=pivots)
        for pivot, coupling, next_pivot in steps:
            pivot.addcdiv_(coupling, next_pivot, value=-1)
        return pivots

    for _ in range(45):  # To 1e-13, the residual that `simulate_spiked` reaches.
        middle = (low + high) / 2
        is_above = compute_pivots(middle).amin(0) > 0
        low, high = torch.where(is_above, low, middle), torch.where(is_above, middle, high)
    squared_entries = (couplings / compute_pivots(high)[1:].square()).cumprod(0)
    return high, 1 / (1 + squared_entries.sum(0))
