"""Data of a known rank, on which the rules of `select_rank` are tested and measured."""

import math

import numpy as np


def draw_spiked(rng, n, d, strengths):
    directions = np.linalg.qr(rng.standard_normal((d, len(strengths))))[0]
    factors = rng.standard_normal((n, len(strengths))) * np.sqrt(strengths)
    return rng.standard_normal((n, d)) + factors @ directions.T


def draw_over_threshold(rng, n, d, multiples):
    return draw_spiked(rng, n, d, math.sqrt(d / n) * np.array(multiples))


def draw_normalized_counts(rng, n, d):
    depth = rng.lognormal(0, 1, (n, 1))
    return rng.poisson(depth * rng.uniform(2, 8, d)) / depth


def draw_multivariate_t(rng, n, d):
    return rng.standard_normal((n, d)) / np.sqrt(rng.chisquare(5, (n, 1)) / 5)


def draw_with_large_row(rng, n, d):
    X = rng.standard_normal((n, d))
    X[0] *= 5
    return X


def draw_with_large_column(rng, n, d):
    return np.c_[draw_over_threshold(rng, n, d - 1, [24, 16, 10]), 30 * rng.standard_normal(n)]


def draw_unequal_rows(rng, n, d):
    return draw_over_threshold(rng, n, d, [24, 16, 10]) * rng.lognormal(0, 0.7, (n, 1))


def draw_unbalanced_dummies(rng, n, levels):
    """Of independent categories, whose levels differ in frequency."""
    return np.hstack([np.eye(m)[rng.choice(m, n, p=rng.dirichlet(np.full(m, 5)))] for m in levels])


def draw_counts_with_empty_rows(rng, n, d):
    X = rng.poisson(0.02 * rng.lognormal(0, 0.7, d), (n, d))
    X[::7] = 0
    X[:, ::9] = 0
    return X


def remove_covariates(rng, X, covariate_count, *, intercept=True):
    """The least-squares residuals of the columns of X on random covariates."""
    design = rng.standard_normal((len(X), covariate_count + intercept))
    design[:, : int(intercept)] = 1
    return X - design @ np.linalg.lstsq(design, X)[0]


def draw_residuals(rng, n, d, *, row_spread=0.0, intercept=True):
    X = rng.standard_normal((n, d)) * rng.lognormal(0, row_spread, (n, 1))
    return remove_covariates(rng, X, 2, intercept=intercept)


def draw_dummies(rng, n, variable_count, level_count):
    """Of independent categories, whose levels are equally frequent."""
    return np.eye(level_count)[rng.integers(level_count, size=(n, variable_count))].reshape(n, -1)


def draw_skewed_rows(rng, n, d):
    return (rng.exponential(size=(n, d)) - 1) * rng.lognormal(0, 1, (n, 1))


NULLS = {
    "Gaussian": lambda rng, n, d: rng.standard_normal((n, d)),
    "binary": lambda rng, n, d: 1.0 * (rng.random((n, d)) < 0.3),
    "counts over their row's depth": draw_normalized_counts,
    "multivariate t(5)": draw_multivariate_t,
    "one row 5 times larger": draw_with_large_row,
    "unequal columns": lambda rng, n, d: rng.standard_normal((n, d)) * rng.lognormal(0, 1, d),
    "t(3) entries": lambda rng, n, d: rng.standard_t(3, (n, d)),
    "lognormal entries": lambda rng, n, d: rng.lognormal(0, 1, (n, d)),
}
# Strengths are in units of the threshold √(d/n). For 300 × 30, the second is 300, 8 and 5.
STRONG = {
    "spikes of 12, 8 and 4": lambda rng, n, d: draw_over_threshold(rng, n, d, [12, 8, 4]),
    "spikes of 950, 25 and 16": lambda rng, n, d: draw_over_threshold(rng, n, d, [950, 25, 16]),
    "three spikes, one noise column 30 times larger": draw_with_large_column,
    "three spikes, rows of unequal scale": draw_unequal_rows,
}
WEAK = {"one spike of 2": lambda rng, n, d: draw_over_threshold(rng, n, d, [2])}
RANKS = dict.fromkeys(NULLS, 0) | dict.fromkeys(STRONG, 3) | dict.fromkeys(WEAK, 1)
CASES = NULLS | STRONG | WEAK
# Noise with shapes of its own, at which a small bias in the null would show.
STRUCTURED_NULLS = {
    "shares that sum to 1, 2000 × 8": lambda rng: rng.dirichlet(np.geomspace(0.5, 30, 8), 2000),
    "dummies of four categories, 1000 × 20": lambda rng: draw_unbalanced_dummies(
        rng, 1000, [2, 3, 5, 10]
    ),
    "counts with empty rows, 300 × 120": lambda rng: draw_counts_with_empty_rows(rng, 300, 120),
    "counts with empty rows, 120 × 300": lambda rng: draw_counts_with_empty_rows(rng, 120, 300),
    "rare binary entries, 5000 × 10": lambda rng: 1.0 * (rng.random((5000, 10)) < 0.1),
    "lognormal entries, 5000 × 10": lambda rng: rng.lognormal(0, 1, (5000, 10)),
    "exponential entries times a lognormal row scale, 5000 × 10": (
        lambda rng: draw_skewed_rows(rng, 5000, 10)
    ),
    "the same, 20,000 × 20": lambda rng: draw_skewed_rows(rng, 20_000, 20),
    "two covariates regressed out of unequal rows, 30 × 3000": (
        lambda rng: draw_residuals(rng, 30, 3000, row_spread=0.5)
    ),
    "the same transposed, 3000 × 30": lambda rng: draw_residuals(rng, 30, 3000, row_spread=0.5).T,
}
# Noise of one variance with dependent rows or columns, which every rule should allow for.
DEPENDENT_NULLS = {
    "two covariates regressed out, 30 × 3000": lambda rng: draw_residuals(rng, 30, 3000),
    "the same without an intercept": lambda rng: draw_residuals(rng, 30, 3000, intercept=False),
    "10 binary variables as dummies, 500 × 20": lambda rng: draw_dummies(rng, 500, 10, 2),
    "dummies of 4 levels, 100 × 200": lambda rng: draw_dummies(rng, 100, 50, 4),
    "each row twice, 200 × 50": lambda rng: np.tile(rng.standard_normal((100, 50)), (2, 1)),
    "each column twice, 50 × 200": lambda rng: np.tile(rng.standard_normal((50, 100)), 2),
}
DOMINANT = {"spikes of 300 and 1, 1000 × 100": lambda rng: draw_spiked(rng, 1000, 100, [300, 1])}
