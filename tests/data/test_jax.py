"""JAX arrays go in by DLPack, and results come back as JAX arrays."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.base import clone

import karhunen as k


@pytest.fixture
def X(rng):
    return (rng.standard_normal((200, 6)) * np.arange(1, 7)).astype(np.float32)


def assert_same(actual, expected):
    assert isinstance(actual, jax.Array)
    assert (actual.dtype, actual.devices()) == (expected.dtype, jnp.zeros(1).devices())
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    "model", [k.PCA(2), k.KernelPCA(2), k.ProbabilisticPCA(), k.PLSRegression(), k.ClassicalMDS()]
)
def test_results_and_fitted_arrays(X, model, tmp_path):
    y = X[:, 0] + X[:, 5]
    plain = clone(model).fit(X, y)
    assert model.fit(jnp.asarray(X), jnp.asarray(y)) is model
    stacked = X.reshape(20, 10, 6)
    assert_same(model.transform(jnp.asarray(stacked)), plain.transform(stacked))
    arrays = [name for name, x in vars(plain).items() if name[0] != "_" and np.ndim(x) > 0]
    assert arrays
    for name in set(arrays) - {"loglike_"}:
        assert_same(getattr(model, name), getattr(plain, name))
        assert_same(getattr(pickle.loads(pickle.dumps(model)), name), getattr(plain, name))
    k.save(model, tmp_path / "model.npz")
    for on_numpy in (k.load(tmp_path / "model.npz"), model.to("numpy"), model.fit(X, y)):
        assert all(not isinstance(getattr(on_numpy, name), jax.Array) for name in arrays)
        np.testing.assert_allclose(on_numpy.transform(X), plain.transform(X), atol=1e-3)


def test_batches_properties_and_methods_without_data(X):
    model, plain = k.PCA(2), k.PCA(2).fit(X)
    for batch in np.split(X, 4):
        model.partial_fit(jnp.asarray(batch))
    assert_same(model.components_, plain.components_)
    assert_same(model.partial_fit(jnp.asarray(X)).loadings_, plain.partial_fit(X).loadings_)
    assert_same(model.get_covariance(), plain.get_covariance())
    assert str(model.summary()) == str(plain.summary())


def test_functions(X):
    J, S = jnp.asarray(X), X.T @ X / 200
    for actual, expected in zip(k.linalg.thin_svd(J), k.linalg.thin_svd(X), strict=True):
        assert_same(actual, expected)
    assert_same(k.linalg.randomized_svd(J, 2).U, k.linalg.randomized_svd(X, 2).U)
    assert_same(k.linalg.top_eigh(jnp.asarray(S), 2).vectors, k.linalg.top_eigh(S, 2).vectors)
    assert_same(k.linalg.double_center(jnp.asarray(S)), k.linalg.double_center(S))
    assert_same(k.rmt.denoise(J), k.rmt.denoise(X))
    assert_same(k.rmt.shrink_covariance(J), k.rmt.shrink_covariance(X))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.int32])
def test_other_dtypes(X, dtype, tmp_path):
    J = jnp.asarray(X).astype(dtype)
    model = k.PCA(2)
    assert_same(model.fit_transform(J), k.PCA(2).fit_transform(np.asarray(J, np.float32)))
    k.save(model, tmp_path / "model.npz")


def test_a_traced_value_is_rejected(X):
    model = k.PCA(2).fit(jnp.asarray(X))
    with pytest.raises(TypeError, match=r"outside jax\.jit"):
        jax.jit(model.transform)(X)


@pytest.mark.parametrize("name", ["components_", "loadings_"])
def test_a_lazy_attribute_may_be_first_read_inside_jit(X, name):
    model = k.PCA(2).partial_fit(jnp.asarray(X[:100])).partial_fit(jnp.asarray(X[100:]))
    expected = getattr(k.PCA(2).fit(X), name)
    assert_same(jax.jit(lambda factor: factor * getattr(model, name))(2), 2 * expected)
    assert_same(getattr(model, name), expected)
    assert_same(model.transform(jnp.asarray(X)), k.PCA(2).fit_transform(X))


def test_a_constant_array_may_be_transformed_inside_jit(X):
    constant = jnp.asarray(X, jnp.bfloat16)
    model = k.PCA(2).fit(constant)
    actual = jax.jit(lambda factor: factor * model.transform(constant))(1)
    assert_same(actual, np.asarray(model.transform(constant)))
