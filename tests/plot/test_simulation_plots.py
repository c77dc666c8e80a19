import matplotlib.pyplot as plt
import numpy as np
import pytest

from karhunen import (
    phase_diagram,
    phase_transition,
    plot,
    sample_spiked,
    simulate_spiked,
    simulate_wigner,
)


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def find_line(ax, label):
    (match,) = (each for each in ax.lines if each.get_label() == label)
    return match


def test_overlaid_curves_have_their_own_colours_and_one_legend_entry():
    figure = phase_transition(30, 10, n_trials=5).plot(label="first")
    phase_transition(30, n_trials=5, model="wigner").plot(figure.axes, label="second")
    assert [text.get_text() for text in figure.axes[0].get_legend().texts] == ["first", "second"]
    for ax in figure.axes:
        assert find_line(ax, "first").get_color() != find_line(ax, "second").get_color()


def test_sizes_collapse_at_the_threshold():
    window = np.array([-1, 0, 1])
    curves = [
        phase_transition(n, n, 1 + window / n ** (1 / 3), 2000, level=0.5, random_state=0)
        for n in (1000, 8000)
    ]
    for ax, spread in zip(plot.finite_size(curves).axes, (0.6, 0.12), strict=True):
        small, large = (find_line(ax, f"n = {n:,}").get_xydata() for n in (1000, 8000))
        np.testing.assert_allclose(small[:, 0], window, atol=1e-9)
        np.testing.assert_allclose(small, large, atol=spread)


def test_the_diagram_has_strengths_upward_and_the_threshold():
    diagram = phase_diagram(40, [1, 0.25], [0, 1, 2], 5)
    ax = diagram.plot().axes[0]
    np.testing.assert_array_equal(ax.collections[0].get_array(), diagram.overlap_mean[::-1].T)
    np.testing.assert_allclose(find_line(ax, "PCA's threshold").get_xydata(), [[0.25, 0.5], [1, 1]])


@pytest.mark.parametrize(
    ("draw", "label"),
    [
        (
            lambda: simulate_spiked(40, 90, 0, 60, n_eigenvalues=40, random_state=0),
            "limiting density",
        ),
        (lambda: simulate_wigner(40, 0, 60, n_eigenvalues=40, random_state=0), "limiting density"),
        (lambda: simulate_spiked(300, 100, 0, 4000, beta=2, random_state=0), "Tracy-Widom density"),
    ],
)
def test_a_histogram_of_draws_lies_on_its_law(draw, label):
    ax = plot.spectrum(draw(), bins=12).axes[0]
    centres = [bar.get_x() + bar.get_width() / 2 for bar in ax.patches]
    heights = np.array([bar.get_height() for bar in ax.patches])
    law = np.interp(centres, *find_line(ax, label).get_data())
    np.testing.assert_allclose(heights[1:], law[1:], atol=0.12 * heights.max())


@pytest.mark.parametrize(
    "draw",
    [
        lambda: sample_spiked(300, 100, 1e4, random_state=0).X,
        lambda: simulate_spiked(60, 20, 1e4, 20, n_eigenvalues=20, method="dense", random_state=0),
        lambda: simulate_wigner(20, 1e4, 20, n_eigenvalues=20, method="dense", random_state=0),
    ],
)
def test_a_huge_spike_leaves_the_bulk_a_third_of_the_axis(draw):
    ax = plot.spectrum(draw()).axes[0]
    edge = ax.lines[0].get_xdata()[-1]
    assert sum(bar.get_x() < edge for bar in ax.patches) >= 9
    assert (ax.transData + ax.transAxes.inverted()).transform([edge, 0])[0] > 1 / 3


def test_very_unequal_variances_each_show_their_share():
    variances = np.repeat([0.01, 1, 100], 10)
    draws = simulate_spiked(
        300, 30, 0, 10, n_eigenvalues=30, noise_variances=variances, random_state=0
    )
    ax = plot.spectrum(draws).axes[0]
    assert ax.get_xscale() == "log"
    heights, edges, _ = ax.patches[0].get_data()
    x, density = find_line(ax, "limiting density").get_data()
    drawn = np.sum((heights * np.diff(np.log(edges)))[edges[1:] < 0.1])
    law = np.trapezoid(density[x < 0.1], np.log(x[x < 0.1]))
    np.testing.assert_allclose([drawn, law], 1 / 3, atol=0.01)


@pytest.mark.parametrize(("ratios", "strengths"), [([1], [0, 1]), ([1, 2], [0]), ([1, 1.01], [2])])
def test_a_diagram_of_one_row_or_column_is_visible(ratios, strengths):
    mesh = phase_diagram(10, ratios, strengths, 2).plot().axes[0].collections[0]
    corners = mesh.get_coordinates()
    assert np.all(corners[1:, 1:] > corners[:-1, :-1])


def test_a_label_may_be_a_formula():
    figure = phase_transition(10, 5, [1], 2, level=0.5).plot(label="$n = 10$")
    assert figure.axes[0].get_legend().texts[0].get_text() == "$n = 10$"


def test_finite_size_takes_a_generator():
    figure = plot.finite_size(phase_transition(n, n, [1], 2, level=0.5) for n in (10, 20))
    assert [text.get_text() for text in figure.axes[0].get_legend().texts] == ["n = 10", "n = 20"]
