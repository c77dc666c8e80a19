"""The default rank rule. benchmarks/rank_error_rates.py measures its rates on 200 draws."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from matplotlib.figure import Figure
from rank_cases import (
    CASES,
    DOMINANT,
    NULLS,
    STRONG,
    STRUCTURED_NULLS,
    WEAK,
    draw_counts_with_empty_rows,
    draw_multivariate_t,
    draw_skewed_rows,
    draw_spiked,
    draw_unbalanced_dummies,
    draw_with_large_row,
)
from scipy.stats import binom
from sklearn import datasets

from karhunen import config_context, plot, select_rank
from karhunen.cli import main

SHAPES = [(150, 50), (50, 150)]


def select_ranks(draw, count, *arguments, **options):
    data, flips = np.random.default_rng(0), np.random.default_rng(1)
    return np.array(
        [
            select_rank(draw(data), *arguments, random_state=flips, **options).rank
            for _ in range(count)
        ]
    )


def assert_max_rate(events, rate):
    """A true rate of `rate` fails this for one seed in a hundred at most."""
    assert events.sum() <= binom.isf(0.01, len(events), rate)


def draw_count_blocks(rng, n=600, d=240):
    """Three groups of rows, each with its own frequent columns, and a fourth with none."""
    means = np.full((n, d), 0.02)
    for j in range(3):
        means[j * n // 4 : (j + 1) * n // 4, 40 * j : 40 * (j + 1)] = 0.25
    return rng.poisson(means).astype(np.float64)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", NULLS)
def test_false_alarms_are_at_most_a_tenth(name, shape):
    assert_max_rate(
        select_ranks(lambda rng: NULLS[name](rng, *shape), 15, n_permutations=19) > 0, 0.1
    )


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", STRONG)
def test_strong_signal_gets_its_rank_in_85_percent(name, shape):
    actual = select_ranks(lambda rng: STRONG[name](rng, *shape), 8, n_permutations=19)
    assert_max_rate(actual != 3, 0.15)


def test_a_weak_spike_is_found_about_as_often_as_by_parallel_analysis():
    """That finds it in 60%, and the aim is to be within 12 points."""
    (draw,) = WEAK.values()
    assert_max_rate(select_ranks(lambda rng: draw(rng, 150, 50), 30) != 1, 1 - 0.48)


def test_a_weak_spike_is_found_after_a_dominant_one():
    (draw,) = DOMINANT.values()
    assert_max_rate(select_ranks(draw, 5, n_permutations=19) != 2, 0.05)


def test_a_spike_is_found_in_skewed_noise_with_unequal_rows(backend, rng):
    X = draw_skewed_rows(rng, 5000, 20)
    assert select_rank(backend.to_device(X), n_permutations=19).rank == 0
    # Adding one column to another gives the pair a correlation of 0.7.
    X[:, 0] += X[:, 1]
    assert select_rank(backend.to_device(X), n_permutations=19).rank == 1


def test_a_higher_level_allows_more_false_alarms_but_bounds_them():
    actual = select_ranks(
        lambda rng: rng.standard_normal((60, 20)), 100, level=0.3, n_permutations=9
    )
    assert_max_rate(actual > 0, 0.3)
    assert np.sum(actual > 0) > binom.isf(0.01, len(actual), 0.05)


@pytest.mark.parametrize(
    ("draw", "rank"),
    [
        (lambda rng: draw_multivariate_t(rng, 200, 30), 0),
        (lambda rng: draw_with_large_row(rng, 200, 30), 0),
        (lambda rng: NULLS["counts over their row's depth"](rng, 500, 100), 0),
        (lambda rng: np.c_[draw_spiked(rng, 500, 19, [12, 8, 5]), rng.normal(0, 20, 500)], 3),
        (lambda rng: draw_spiked(rng, 300, 30, [300, 8, 5]), 3),
    ],
    ids=["t(5)", "one large row", "counts", "other units", "dominant"],
)
def test_data_that_mislead_parallel_analysis(draw, rank):
    assert_max_rate(select_ranks(draw, 8, n_permutations=19) != rank, 0.1)
    assert np.mean(select_ranks(draw, 5, "parallel", n_permutations=19) != rank) > 0.5


def assert_same_evidence(actual, expected, rtol):
    assert actual.rank == expected.rank
    np.testing.assert_allclose(actual.eigenvalues[:8], expected.eigenvalues[:8], rtol=rtol)
    np.testing.assert_allclose(actual.thresholds[:8], expected.thresholds[:8], rtol=rtol)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", ["multivariate t(5)", "spikes of 950, 25 and 16"])
def test_every_backend_gives_the_same_evidence(backend, dtype, rng, name, shape):
    X = CASES[name](rng, *shape).astype(dtype)
    actual = select_rank(backend.to_device(X), n_permutations=19)
    assert_same_evidence(actual, select_rank(X.astype(np.float64), n_permutations=19), 1e-3)


@pytest.mark.parametrize("shape", [(3000, 40), (40, 3000)])
def test_the_budget_does_not_change_the_evidence(rng, shape):
    X = STRONG["three spikes, rows of unequal scale"](rng, *shape)
    with config_context(memory_budget=2 * 2**20):
        actual = select_rank(X)
    assert_same_evidence(actual, select_rank(X), 2e-3)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_columns_units_and_offsets_do_not_matter(rng, shape):
    X = STRONG["spikes of 950, 25 and 16"](rng, *shape)
    units = 10.0 ** rng.integers(-30, 30, shape[1])
    expected = select_rank(X)
    assert_same_evidence(select_rank((X + 1000) * units), expected, 1e-6)
    assert_same_evidence(select_rank(X, standardize=True), expected, 0)


def test_the_seed_moves_the_thresholds_only(rng):
    X = draw_spiked(rng, 150, 50, [12, 8])
    first, again, other = (select_rank(X, random_state=seed) for seed in (1, 1, 2))
    assert_same_evidence(again, first, 0)
    np.testing.assert_allclose(other.eigenvalues, first.eigenvalues, rtol=2e-3)
    assert other.thresholds[0] != first.thresholds[0]


@pytest.mark.parametrize("is_wide", [False, True])
def test_sparse_data_give_the_dense_answer(rng, is_wide):
    X = draw_count_blocks(rng).T if is_wide else draw_count_blocks(rng)
    actual, expected = select_rank(scipy.sparse.csr_array(X)), select_rank(X)
    assert expected.rank == 3
    # The sparse rule samples the zeros, so its scales and its null are not quite the same.
    assert_same_evidence(actual, expected, 0.1)


@pytest.mark.parametrize("shape", [(300, 120), (120, 300)])
def test_sparse_noise_whose_rare_columns_and_rows_are_empty(shape):
    def draw_noise(rng):
        X = rng.poisson(0.008 * rng.lognormal(0, 0.7, shape[1]), shape)
        assert not X.any(axis=0).all()
        assert not X.any(axis=1).all()
        return scipy.sparse.csr_array(X)

    assert_max_rate(select_ranks(draw_noise, 10, n_permutations=19) > 0, 0.1)


def append_total_column(X):
    return np.c_[X, X.sum(axis=1)]


MORE_NULLS = {name: draw for name, draw in STRUCTURED_NULLS.items() if "20,000" not in name} | {
    "rounded shares": lambda rng: rng.dirichlet(np.ones(8), 2000).round(3),
    "float32 shares": lambda rng: rng.dirichlet(np.ones(3), 2000).astype(np.float32),
    "one category": lambda rng: draw_unbalanced_dummies(rng, 1000, [10]),
    "one category less a level": lambda rng: draw_unbalanced_dummies(rng, 1000, [10])[:, 1:],
    "sparse dummies": lambda rng: scipy.sparse.csr_array(
        draw_unbalanced_dummies(rng, 1000, [2, 3, 5, 10])
    ),
    "dummies beside numbers": lambda rng: np.c_[
        draw_unbalanced_dummies(rng, 500, [2, 4]), rng.random((500, 9))
    ],
    "a total": lambda rng: append_total_column(rng.standard_normal((1000, 10))),
    "sparse tall counts": lambda rng: scipy.sparse.csr_array(
        draw_counts_with_empty_rows(rng, 300, 120)
    ),
    "sparse wide counts": lambda rng: scipy.sparse.csr_array(
        draw_counts_with_empty_rows(rng, 120, 300)
    ),
    "mostly padding": lambda rng: np.r_[rng.poisson(0.05, (300, 60)), np.zeros((400, 60))],
}


@pytest.mark.parametrize("name", MORE_NULLS)
def test_dependencies_empty_rows_and_skew_are_not_signal(name):
    assert_max_rate(select_ranks(MORE_NULLS[name], 10, n_permutations=19) > 0, 0.1)


def test_signal_is_found_despite_dependencies(backend, rng):
    amounts = np.exp(0.2 * draw_spiked(rng, 500, 20, [12, 8, 5]))
    X = np.c_[
        amounts / amounts.sum(axis=1, keepdims=True),
        draw_unbalanced_dummies(rng, 500, [2, 4]),
        np.ones(500),
    ]
    assert select_rank(backend.to_device(X), n_permutations=19).rank == 3


def test_rows_of_padding_do_not_change_the_evidence(backend, rng):
    X = draw_spiked(rng, 150, 20, [12, 8]) + 5
    actual = select_rank(backend.to_device(np.r_[X, np.zeros((200, 20))]))
    assert actual.n_samples == 150
    assert_same_evidence(actual, select_rank(X), 1e-3)


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("shape", [(300, 30), (60, 150)])
@pytest.mark.parametrize("columns", [slice(None), slice(15)], ids=["a row", "part of a row"])
@pytest.mark.parametrize("fill", [1e20, 9.97e36])
def test_a_fill_row_leaves_the_evidence_of_the_others(rng, fill, columns, shape, form):
    X = draw_spiked(rng, *shape, [60, 40, 25]).astype(np.float32)
    expected = select_rank(X[1:], n_permutations=19)
    X[0, columns] = fill
    actual = select_rank(form(X), n_permutations=19)
    assert actual.rank == 3
    np.testing.assert_allclose(actual.eigenvalues[:3], expected.eigenvalues[:3], rtol=0.25)


def test_a_fill_row_whose_squares_would_underflow_the_others_is_refused(rng):
    X = draw_spiked(rng, 100, 20, [20])
    X[7] = 1e200
    with pytest.raises(ValueError, match=r"Row 7 .*fill values"):
        select_rank(X)


@pytest.mark.parametrize("shape", [(1100, 100), (100, 1100)])
def test_more_eigenvalues_extend_the_same_evidence(rng, shape):
    X = draw_spiked(rng, *shape, [90, 50])
    usual, actual = select_rank(X), select_rank(X, min_eigenvalues=1000)
    assert_same_evidence(actual, usual, 0)
    assert len(usual.eigenvalues) < len(actual.eigenvalues) == min(shape[0] - 1, shape[1])
    assert len(actual.thresholds) == len(actual.p_values) == len(actual.eigenvalues)
    assert np.all(np.diff(actual.eigenvalues) < 0)


def test_the_scree_plot_has_as_many_points_as_asked(rng):
    (ax,) = plot.scree(draw_spiked(rng, 2000, 100, [9, 5]), 40, ax=Figure().subplots()).axes
    assert [len(line.get_xdata()) for line in ax.lines] == [40, 2, 40]
    assert ax.get_yscale() == "linear"


@pytest.mark.parametrize("method", ["sign-flip", "tracy-widom"])
def test_a_dominant_component_gives_the_scree_plot_a_logarithmic_axis(rng, method):
    X = draw_spiked(rng, 300, 30, [300, 8, 5])
    (ax,) = plot.scree(X, method=method, ax=Figure().subplots()).axes
    values = ax.lines[0].get_ydata()
    assert ax.get_yscale() == "log"
    assert values[-1] / 10 < ax.get_ylim()[0] < values[-1] < values[0] < ax.get_ylim()[1]


@pytest.mark.parametrize("shape", [(12_000, 100), (100, 12_000)])
def test_a_memory_map_stays_inside_the_budget(rng, tmp_path, shape):
    np.save(tmp_path / "X.npy", draw_spiked(rng, *shape, [900, 600]).astype(np.float32))
    X, budget = np.load(tmp_path / "X.npy", mmap_mode="r"), 8 * 2**20
    with config_context(memory_budget=budget):
        tracemalloc.start()
        actual = select_rank(X)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert actual.rank == 2
    assert peak <= budget


@pytest.mark.parametrize(
    "X",
    [
        np.zeros((5, 5)),
        np.eye(3),
        np.eye(40),
        np.arange(9.0)[:, None],
        np.random.default_rng(0).random((3, 2)),
        np.random.default_rng(0).random((3, 50)),
        scipy.sparse.csr_array((50, 40)),
    ],
    ids=lambda X: str(X.shape),
)
def test_tiny_and_empty_data_have_no_signal(X):
    actual = select_rank(X)
    assert actual.rank == 0
    assert np.isfinite(actual.eigenvalues).all()
    assert str(actual).startswith("Rank 0 ")


@pytest.mark.parametrize("name", ["wine", "breast_cancer", "digits"])
def test_real_data_stay_near_standardised_parallel_analysis(name):
    X = getattr(datasets, f"load_{name}")().data
    rank = select_rank(X).rank
    parallel = select_rank(X, "parallel", standardize=True, n_permutations=19).rank
    assert abs(rank - parallel) <= max(2, parallel / 3)
    assert rank < X.shape[1] / 2


@pytest.mark.parametrize("name", STRONG)
def test_the_evidence_agrees_with_the_rank_and_says_that_it_is_rescaled(rng, name):
    actual = select_rank(STRONG[name](rng, 150, 50))
    assert (actual.method, actual.is_rescaled, actual.caveat) == ("sign-flip", True, None)
    assert np.isnan(actual.noise_variance)
    assert list((actual.eigenvalues > actual.thresholds)[:4]) == [True, True, True, False]
    assert list(actual.p_values[:4] <= 0.05) == [True, True, True, False]
    heading, _, _, *table = str(actual).splitlines()
    assert heading == (
        "Rank 3 by the 'sign-flip' rule; the evidence is for rescaled rows and columns."
    )
    assert sum(line.endswith("signal") for line in table) == 3


def test_it_is_the_default_of_the_command(rng, tmp_path, capsys):
    np.save(tmp_path / "X.npy", draw_spiked(rng, 300, 30, [300, 8, 5]))
    assert main(["rank", str(tmp_path / "X.npy")]) == 0
    assert "Rank 3 by the 'sign-flip' rule" in capsys.readouterr().out
