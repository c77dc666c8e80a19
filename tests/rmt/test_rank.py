import matplotlib.pyplot as plt
import numpy as np
import pytest
from sklearn.datasets import load_wine
from sklearn.decomposition._pca import _assess_dimension
from sklearn.model_selection import PredefinedSplit, cross_val_score

from karhunen import PCA, config_context, plot, sample_spiked, select_rank
from karhunen.rmt._rank.spectral_rules import select_by_gavish_donoho

RULES = ["parallel", "marchenko-pastur", "tracy-widom", "gavish-donoho", "mle", "cv", "elbow"]


@pytest.mark.parametrize("method", RULES)
@pytest.mark.parametrize("shape", [(200, 40), (60, 150)])
def test_each_rule_finds_strong_spikes_alike_on_every_backend(backend, dtype, method, shape):
    X = (3 * sample_spiked(*shape, [60, 45, 30], random_state=2).X + 100).astype(dtype)
    actual, expected = (
        select_rank(backend.to_device(X), method),
        select_rank(X.astype(np.float64), method),
    )
    assert actual.rank == 3
    assert actual.noise_variance == pytest.approx(9, rel=0.05)
    exact = np.linalg.eigvalsh(np.cov(X.T))[::-1][: min(shape[0] - 1, shape[1])]
    np.testing.assert_allclose(actual.eigenvalues, exact, rtol=1e-4)
    for name in ("thresholds", "p_values", "scores"):
        if getattr(expected, name) is not None:
            np.testing.assert_allclose(
                getattr(actual, name)[:9], getattr(expected, name)[:9], rtol=1e-3, atol=1e-9
            )
    assert f"Rank 3 by the {method!r} rule" in str(actual)


@pytest.mark.parametrize("method", ["parallel", "tracy-widom"])
@pytest.mark.parametrize("shape", [(90, 40), (40, 90)])
def test_false_alarms_are_near_the_level(rng, method, shape):
    options = {"level": 0.2, "n_permutations": 9, "random_state": rng}
    alarms = [
        select_rank(rng.standard_normal(shape), method, **options).rank > 0 for _ in range(300)
    ]
    assert np.mean(alarms) == pytest.approx(0.2, abs=0.07)


@pytest.mark.parametrize("method", ["tracy-widom", "mle", "cv"])
def test_shares_that_sum_to_one_are_not_signal(method):
    X = sample_spiked(300, 30, [9, 6], random_state=0).X
    assert select_rank(X - X.mean(1, keepdims=True) + 1 / 30, method).rank == 2


def test_minkas_evidence_equals_scikit_learns():
    actual = select_rank(sample_spiked(80, 12, [5, 2], random_state=0).X, "mle")
    expected = [_assess_dimension(actual.eigenvalues, k, 80) for k in range(1, 12)]
    np.testing.assert_allclose(np.diff(actual.scores[1:]), np.diff(expected), atol=1e-8)


@pytest.mark.parametrize("standardize", [False, True])
def test_held_out_scores_equal_cross_validating_pca(standardize):
    X = 5 * sample_spiked(100, 12, [5, 2], random_state=0).X
    folds = PredefinedSplit(np.random.default_rng(0).permutation(100) % 5)
    expected = [
        cross_val_score(PCA(k, standardize=standardize), X, cv=folds).mean() for k in range(12)
    ]
    np.testing.assert_allclose(select_rank(X, "cv", standardize=standardize).scores, expected)


def test_gavish_donoho_factor_of_a_square_matrix():
    threshold = select_by_gavish_donoho(np.ones(9), (9, 9)).thresholds[0]
    assert threshold**0.5 == pytest.approx(2.858, abs=1e-3)


def test_cross_validation_stays_inside_the_budget(backend, rng):
    X, budget = backend.to_device(rng.standard_normal((100_000, 32), np.float32)), 16 * 2**20
    with config_context(memory_budget=budget):
        assert backend.backend.measure_peak_bytes(lambda: select_rank(X, "cv")) <= budget


@pytest.mark.parametrize("method", ["sign-flip", *RULES])
def test_constant_columns_exact_rank_and_extreme_units(dtype, rng, method):
    X = sample_spiked(200, 30, [20, 12], random_state=1).X
    assert select_rank(np.c_[X, np.ones((200, 20))].astype(dtype), method).rank == 2
    assert select_rank((X * 1e-22).astype(dtype), method).rank == 2
    flat = rng.standard_normal((200, 3)) @ rng.standard_normal((3, 30))
    assert select_rank(flat.astype(dtype), method).rank == 3
    assert select_rank(np.ones((20, 4), dtype), method).rank == 0
    assert select_rank(X[:, :1].astype(dtype), method).rank == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "kaiser"}, "method='kaiser'"),
        ({"level": 5}, "level=5"),
        ({"level": 0.001, "method": "parallel"}, "n_permutations=99.*at least 999"),
        ({"level": 0.001, "n_permutations": 19}, "n_permutations=19.*at least 999"),
        ({"level": 1e-9}, "over 100,000 flips"),
        ({"n_permutations": 3 * 10**8}, "n_permutations=300000000 exceeds"),
        ({"n_permutations": 3 * 10**8, "method": "parallel"}, "n_permutations=300000000 exceeds"),
        ({"n_permutations": 3e8}, "must be an integer"),
        ({"method": "cv"}, "at least 10 rows"),
    ],
)
def test_bad_arguments(rng, arguments, message):
    with pytest.raises(ValueError, match=message):
        select_rank(rng.random((9, 4)), **arguments)


@pytest.fixture
def _close_figures():
    yield
    plt.close("all")


@pytest.mark.usefixtures("_close_figures")
def test_plots_of_the_spectrum(backend):
    X = backend.to_device(sample_spiked(300, 100, [8, 3], random_state=0).X)
    test = select_rank(X)
    values, signal, reference = plot.scree(X, 10).axes[0].lines
    np.testing.assert_array_equal(values.get_ydata(), test.eigenvalues[:10])
    np.testing.assert_array_equal(reference.get_ydata(), test.thresholds[:10])
    assert len(signal.get_xdata()) == 2
    assert reference.get_label() == "threshold of the sign-flip rule"
    assert reference.axes.get_ylabel() == "variance after rescaling"
    edge = plot.scree(X, 10, method="marchenko-pastur").axes[0].lines[2]
    assert edge.get_ydata()[2] == pytest.approx(2.49, abs=0.05)
    test = select_rank(X, "tracy-widom")
    density, spikes = plot.spectrum(X).axes[0].lines
    assert np.trapezoid(*density.get_data()[::-1]) == pytest.approx(1, abs=0.01)
    np.testing.assert_allclose(spikes.get_xdata(), test.eigenvalues[:2])


@pytest.mark.usefixtures("_close_figures")
def test_plots_of_a_model():
    wine = load_wine(as_frame=True)
    X = wine.data.rename(columns={"flavanoids": "$a_$"})
    model, labels = PCA(3, standardize=True).fit(X), wine.target_names[wine.target]
    ax = plot.scores(model, X, color=labels, components=(2, 0)).axes[0]
    drawn = sorted(ax.collections[0].get_offsets().tolist())
    assert drawn == sorted(model.transform(X)[:, [2, 0]].tolist())
    assert ax.get_ylabel() == "PC1 (36.2%)"
    bars = plot.loadings(model).axes[0].patches
    np.testing.assert_allclose([bar.get_width() for bar in bars], model.loadings_[:, :2].T.ravel())
    figure = plot.biplot(model, X, color=X.proline)
    figure.canvas.draw()
    assert r"\$a_\$" in [text.get_text() for text in figure.axes[0].texts]
    with pytest.raises(ValueError, match="components=3 exceeds"):
        plot.scores(model, X, components=(0, 3))
