"""The methods that act on each row take (..., d)."""

import dask.array as da
import numpy as np
import pytest
import reference as ref
from sklearn.base import clone

import karhunen as k

METHODS = ["transform", "reconstruction_error", "predict", "score_samples", "is_outlier", "impute"]


@pytest.mark.parametrize(
    "model",
    [k.PCA(2), k.NystromKernelPCA(2, n_landmarks=9), k.ProbabilisticPCA(), k.PLSRegression()],
)
def test_each_row_gets_its_own_result(backend, rng, model):
    X = ref.draw_clusters(rng, 60, 5)
    model = clone(model).fit(backend.to_device(X), backend.to_device(X[:, 0]))
    scores = backend.to_numpy(model.transform(backend.to_device(X)))
    calls = [(getattr(model, name), X) for name in METHODS if hasattr(model, name)]
    for method, data in [*calls, (model.inverse_transform, scores)]:
        flat = backend.to_numpy(method(backend.to_device(data)))
        actual = backend.to_numpy(method(backend.to_device(data.reshape(3, 4, 5, -1))))
        assert actual.shape == (3, 4, 5, *flat.shape[1:])
        np.testing.assert_array_equal(actual.reshape(flat.shape), flat)


def test_views_lists_and_dask(rng):
    X = rng.standard_normal((6, 7, 4)).transpose(1, 0, 2)
    model = k.PCA(2).fit(X[0])
    expected = (X - model.mean_) @ model.components_.T
    for given in (X, X.tolist(), da.from_array(X, (3, 2, 4))):
        np.testing.assert_allclose(model.transform(given), expected, atol=1e-12)
    with pytest.raises(ValueError, match="3 features"):
        model.transform(X[..., :3])
    with pytest.raises(ValueError, match="2-D"):
        model.fit(X)


def test_a_subclass_sees_its_own_arguments(rng):
    class OfImages(k.PCA):
        def transform(self, images):
            return super().transform(images.reshape(len(images), -1))

    images = rng.standard_normal((9, 2, 3))
    assert OfImages(2).fit(images.reshape(9, 6)).transform(images).shape == (9, 2)
