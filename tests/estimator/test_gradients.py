"""On Torch, the methods that act on each row are differentiable in X."""

import numpy as np
import pytest
import torch
from sklearn.base import clone

import karhunen as k
from karhunen._backend import get_backend

KERNELS = ["rbf", "laplacian", "matern", "chi2", "tanimoto", "poly", "linear", "cosine"]
MODELS = [
    k.PCA(2, whiten=True, standardize=True),
    k.ProbabilisticPCA(2),
    k.FactorAnalysis(1),
    k.PCR(2),
    k.Ridge(),
    k.PLSRegression(2),
    k.RandomFourierFeatures(5, random_state=0),
    k.GaussianRandomProjection(2, random_state=0),
    k.SparseRandomProjection(2, random_state=0),
    k.NystromKernelPCA(2, n_landmarks=10, random_state=0, preimage="ridge"),
    k.KernelPCA(2, kernel="matern", nu=0.5),
    k.KernelPCA(2, kernel=lambda a, b: (1 + a @ b.mT) ** 2),
    *(k.KernelPCA(2, kernel=name) for name in KERNELS),
]
METHODS = [
    "transform",
    "reconstruction_error",
    "predict",
    "predict_path",
    "score_samples",
    "mahalanobis",
]


@pytest.fixture
def device(request):
    """The GPU, if the run has one."""
    on_torch = [p.backend for p in request.config.backend_fixtures if p.name.startswith("torch")]
    return on_torch[-1].device if on_torch else "cpu"


@pytest.fixture
def X(rng, device):
    factor = rng.random((60, 1))
    return torch.tensor(factor + rng.random((60, 4)) * np.arange(1, 5) / 2, device=device)


def compute_central_differences(function, X, weights, step=1e-6):
    """Central differences of Σ weights·function(X), one column at a time."""
    steps = step * torch.eye(X.shape[1], dtype=X.dtype, device=X.device)
    changes = [(function(X + e) - function(X - e)) * weights for e in steps]
    return torch.stack([c.reshape(len(X), -1).sum(1) for c in changes], 1) / (2 * step)


def assert_gradient(function, X, rtol=1e-5):
    leaf = X.clone().requires_grad_()
    result = function(leaf)
    assert torch.equal(result, function(X))
    weights = torch.linspace(1, 2, result.numel(), device=X.device).reshape(result.shape)
    (result * weights).sum().backward()
    expected = compute_central_differences(function, X, weights)
    assert expected.abs().max() > 0
    torch.testing.assert_close(leaf.grad, expected, rtol=0, atol=rtol * expected.abs().max().item())


@pytest.mark.parametrize(
    "model", MODELS, ids=lambda m: f"{type(m).__name__}{getattr(m, 'kernel', '')}"[:22]
)
def test_gradients_equal_central_differences(X, model):
    model = clone(model).fit(X[:50], X[:50, 0] - X[:50, 3] ** 2)
    for name in METHODS:
        if hasattr(model, name):
            assert_gradient(getattr(model, name), X[50:])
    if hasattr(model, "inverse_transform"):
        assert_gradient(model.inverse_transform, model.transform(X[50:]), rtol=1e-3)


@pytest.mark.parametrize("nu", [0.5, 1.5])
def test_the_gradient_is_finite_at_a_training_row(X, nu):
    leaf = X.clone().requires_grad_()
    k.KernelPCA(2, kernel="matern", nu=nu).fit(X).transform(leaf).square().sum().backward()
    assert leaf.grad.isfinite().all()
    assert leaf.grad.any()


def test_leading_axes_float32_and_second_derivatives(X):
    model = k.PCA(2).fit(X.float())
    leaf = X.float().reshape(6, 10, 4).requires_grad_()
    (gradient,) = torch.autograd.grad(
        model.reconstruction_error(leaf).sum(), leaf, create_graph=True
    )
    V = model.components_
    outside = torch.eye(4, device=X.device) - V.T @ V
    torch.testing.assert_close(gradient, 2 * (leaf - model.mean_) @ outside)
    gradient[..., 0].sum().backward()
    torch.testing.assert_close(leaf.grad, 2 * outside[0].expand(6, 10, 4))
    kernel = k.KernelPCA(2).fit(X)
    assert torch.autograd.gradgradcheck(kernel.transform, (X[:2] + 0.1).requires_grad_())


def test_fitting_stays_outside_the_graph(X):
    leaf = X.clone().requires_grad_()
    model = k.PCA(2)
    assert not model.fit_transform(leaf).requires_grad
    assert not model.components_.requires_grad
    with torch.no_grad():
        assert not model.transform(leaf).requires_grad
    scores, V = model.transform(leaf), model.components_
    model.fit(X.flip(1))  # The backward pass has to use the model of the forward pass.
    scores *= 2
    scores[:, 0].sum().backward()
    torch.testing.assert_close(leaf.grad, 2 * V[0].expand(60, 4))


def test_the_backward_pass_keeps_to_the_budget(rng, device):
    X = torch.tensor(rng.standard_normal((6000, 3)), device=device)
    model = k.NystromKernelPCA(2, n_landmarks=200, landmarks="uniform", random_state=0).fit(X[:900])
    leaf = X.clone().requires_grad_()
    with k.config_context(memory_budget="2 MiB"):
        loss = model.transform(leaf).sum()
        assert get_backend(X).measure_peak_bytes(loss.backward) < 2 * 2**20 < 8 * 6000 * 200
    torch.testing.assert_close(
        leaf.grad, compute_central_differences(model.transform, X, 1.0), rtol=0, atol=1e-6
    )


def test_a_missing_gradient_is_an_error(X):
    def compute_numpy_kernel(a, b):
        return a.detach() @ b.mT

    for model in (k.Isomap(), k.KernelPCA(2, kernel=compute_numpy_kernel)):
        loss = model.fit(X).transform(X.clone().requires_grad_()).sum()
        with pytest.raises(RuntimeError, match="no gradient"):
            loss.backward()


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_other_modes_are_refused_and_not_zero(X):
    transform = k.PCA(2).fit(X).transform
    for mode in (torch.func.jacfwd, torch.func.jacrev, torch.func.vmap):
        with pytest.raises(TypeError, match=r"torch\.autograd\.grad"):
            mode(transform)(X.reshape(6, 10, 4))


@pytest.mark.parametrize("model", [k.PCA(2), k.KernelPCA(2), k.NystromKernelPCA(2, n_landmarks=9)])
def test_a_model_fitted_in_inference_mode(X, model):
    with torch.inference_mode():
        model.fit_transform(X.clone())
    assert_gradient(model.reconstruction_error, X[:5] + 0.1)


def test_the_distance_of_the_mean_has_a_gradient_of_zero(X):
    model = k.PCA(2).fit(X)
    leaf = model.mean_[None].clone().requires_grad_()
    model.mahalanobis(leaf).sum().backward()
    assert not leaf.grad.any()


@pytest.mark.parametrize(
    ("model", "method"),
    [
        (k.PCA(2), "reconstruction_error"),
        (k.NystromKernelPCA(2, n_landmarks=9), "transform"),
        (k.Ridge(), "predict"),
    ],
)
# Dynamo reads `.grad` of each tensor that crosses a graph break.
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor")
def test_a_compiled_loss_has_the_eager_value_and_gradient(X, model, method):
    model.fit(X, X[:, 0])

    def run_step(rows):
        loss = getattr(model, method)(rows.sin()).square().mean()
        loss.backward()
        return loss.detach(), rows.grad

    torch.compiler.reset()
    actual = torch.compile(run_step, backend="eager")(X.clone().requires_grad_())
    torch.testing.assert_close(actual, run_step(X.clone().requires_grad_()))


def test_compiled_code_may_read_a_lazy_attribute_and_call_a_function(X):
    model = k.PCA(2).partial_fit(X[:30]).partial_fit(X[30:])

    def compute_spectrum(rows):
        return k.linalg.thin_svd(rows @ model.components_.mT).S

    actual = torch.compile(compute_spectrum, backend="eager")(X)
    torch.testing.assert_close(actual, torch.linalg.svdvals(X @ k.PCA(2).fit(X).components_.mT))
