"""The rank rules that assume one noise variance say when that plainly fails."""

import warnings

import matplotlib.pyplot as plt
import numpy as np
import pytest
from rank_cases import CASES
from scipy.stats import binom
from sklearn.datasets import load_digits

from karhunen import plot, select_rank

ONE_VARIANCE = ["marchenko-pastur", "tracy-widom", "gavish-donoho", "mle", "cv"]
SHAPES = [(150, 50), (50, 150)]
UNEQUAL = [
    "counts over their row's depth",
    "multivariate t(5)",
    "one row 5 times larger",
    "unequal columns",
    "three spikes, rows of unequal scale",
]
EQUAL = ["Gaussian", "binary", "spikes of 12, 8 and 4", "spikes of 950, 25 and 16"]


def emits_warning(X, method):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        actual = select_rank(X, method)
    assert [str(warning.message) for warning in caught] == [actual.caveat] * bool(actual.caveat)
    return bool(caught)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", UNEQUAL)
@pytest.mark.parametrize("method", ONE_VARIANCE)
def test_unequal_noise_is_reported(rng, method, name, shape):
    assert sum(emits_warning(CASES[name](rng, *shape), method) for _ in range(3)) >= 2


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("method", ONE_VARIANCE)
def test_one_column_in_other_units_is_named(rng, method, shape):
    X = CASES["three spikes, one noise column 30 times larger"](rng, *shape)
    with pytest.warns(UserWarning, match=rf"a single column \({shape[1] - 1}, from 0\)"):
        select_rank(X, method)


@pytest.mark.parametrize("shape", [*SHAPES, (30, 12), (12, 30), (2000, 12), (12, 2000)])
def test_equal_noise_is_reported_once_in_fifty_at_most(rng, shape):
    reports = [emits_warning(CASES[name](rng, *shape), "tracy-widom") for name in EQUAL * 10]
    assert sum(reports) <= binom.isf(0.01, len(reports), 0.02)


@pytest.mark.parametrize("method", ONE_VARIANCE)
def test_the_digits_are_reported_in_a_warning_and_in_print(backend, method):
    with pytest.warns(UserWarning, match=f"{method!r} rule assumes.*method='sign-flip'") as caught:
        actual = select_rank(backend.to_device(load_digits().data), method)
    assert caught[0].filename == __file__
    assert actual.caveat in str(actual)


@pytest.mark.parametrize("method", ["sign-flip", "parallel", "elbow"])
def test_the_other_rules_make_no_such_assumption(rng, method):
    assert not emits_warning(CASES["unequal columns"](rng, 150, 50), method)


def test_standardising_removes_the_report_of_unequal_columns(rng):
    X = CASES["unequal columns"](rng, 150, 50)
    assert select_rank(X, "tracy-widom", standardize=True).caveat is None


def test_the_spectrum_is_drawn_without_a_law_that_does_not_hold():
    with pytest.warns(UserWarning, match="one variance"):
        figure = plot.spectrum(load_digits().data)
    plt.close(figure)
    (ax,) = figure.axes
    assert not ax.lines
    assert "does not apply" in ax.get_title()
    assert np.sum([bar.get_height() for bar in ax.patches]) == 61
