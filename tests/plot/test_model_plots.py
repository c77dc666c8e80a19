"""Plots that take a fitted model."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from karhunen import PCA, FactorAnalysis, ProbabilisticPCA, plot


def test_scree_draws_the_variances_of_a_fitted_model(backend, rng):
    X = rng.normal(size=(50, 6))
    model = PCA(4).fit(backend.to_device(X))
    (line,) = plot.scree(model, 3, ax=Figure().subplots()).axes[0].lines
    np.testing.assert_allclose(line.get_ydata(), np.linalg.eigvalsh(np.cov(X.T))[:2:-1])
    with pytest.raises(ValueError, match="or a fitted model"):
        plot.scree(PCA())
    with pytest.raises(ValueError, match="method and standardize apply to data"):
        plot.scree(model, standardize=True)


@pytest.mark.parametrize("estimator", [FactorAnalysis, ProbabilisticPCA])
def test_loadings_of_a_latent_model(rng, estimator):
    X = rng.normal(size=(300, 2)) @ rng.normal(size=(2, 6)) + rng.normal(size=(300, 6))
    model = estimator(2).fit(frame := pd.DataFrame(X, columns=list("abcdef")))
    (ax,) = plot.loadings(model, ax=Figure().subplots()).axes
    np.testing.assert_allclose([bar.get_width() for bar in ax.patches], model.loadings_.T.ravel())
    assert [label.get_text() for label in ax.get_yticklabels()] == list("abcdef")
    assert plot.biplot(model, frame, ax=Figure().subplots()).axes[0].get_ylabel() == "factor 2"
