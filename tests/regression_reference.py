"""The three regressions as textbooks give them, in float64."""

import numpy as np

from karhunen import PLSRegression, Ridge


def fit_reference(model, X, Y, value=None):
    """The coefficients (t, d) and intercepts (t,), from the data themselves."""
    X, Y = X.astype(float), Y.reshape(len(Y), -1).astype(float)
    is_pls = isinstance(model, PLSRegression)
    sx = X.std(0, ddof=1) if model.scale else np.ones(X.shape[1])
    sy = Y.std(0, ddof=1) if model.scale and is_pls else 1
    A, B = (X - X.mean(0)) / sx, (Y - Y.mean(0)) / sy
    if isinstance(model, Ridge):
        penalty = (model.alpha if value is None else value) ** 0.5 * np.eye(X.shape[1])
        padded = np.r_[B, np.zeros((len(penalty), Y.shape[1]))]
        slopes = np.linalg.lstsq(np.r_[A, penalty], padded)[0]
    else:
        k = model.n_components if value is None else value
        directions, residual = np.linalg.svd(A, full_matrices=False)[2][:k].T, A
        for j in range(k * is_pls):
            directions[:, j] = np.linalg.svd(residual.T @ B)[0][:, 0]
            score = residual @ directions[:, j]
            residual = residual - np.outer(score, score @ residual) / (score @ score)
        slopes = directions @ np.linalg.lstsq(A @ directions, B)[0] if k else 0 * A.T @ B
    slopes = slopes / sx[:, None] * sy
    return slopes.T, Y.mean(0) - X.mean(0) @ slopes
