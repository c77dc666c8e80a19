"""A model on one GPU works while another is the current device."""

import copy
import inspect
import pickle

import numpy as np
import pytest
import reference as ref
from backend.workloads import WORKLOADS

import karhunen
from karhunen import asarray
from karhunen._backend import get_backend
from karhunen.linalg import Moments, thin_svd, top_eigh

pytestmark = pytest.mark.emulated

# They configure the estimator or replace the fit.
NOT_CALLED = ("set_", "fit", "get_metadata_routing", "get_params")


def fit_model(name):
    X, y = (asarray(x, "cupy:1") for x in WORKLOADS[name].make_data(120, 8))
    return WORKLOADS[name].fit(X, y), X, y


def collect_public_results(model, X, y):
    """The value of every public attribute, and the result of every public method, by name."""
    arguments = {"X": X, "y": y, "n_samples": 5, "backend": "cupy:1", "random_state": 0}
    results = {}
    for name in dir(model):
        if name.startswith(("_", *NOT_CALLED)):
            continue
        member = getattr(model, name)
        if inspect.ismethod(member):
            parameters = inspect.signature(member).parameters
            given = {key: value for key, value in arguments.items() if key in parameters}
            if name == "inverse_transform":
                given["X"] = model.transform(X)
            if name == "partial_fit":
                member = type(model)(**model.get_params()).partial_fit(X).partial_fit
            member = member(**given)
        results[name] = member
    return results


def assert_same_on_device_1(cupy, actual, expected):
    assert actual.keys() == expected.keys()
    arrays = [name for name, value in expected.items() if isinstance(value, cupy.ndarray)]
    assert arrays
    for name in arrays:
        assert actual[name].device.id == 1, name
        np.testing.assert_array_equal(actual[name].get(), expected[name].get(), name)


# ProbabilisticPCA alone takes missing values, and takes them in only some of its methods.
@pytest.mark.parametrize("name", [name for name in WORKLOADS if not WORKLOADS[name].has_missing])
def test_every_public_member_works_and_survives_a_copy(cupy, name):
    model, X, y = fit_model(name)
    with cupy.cuda.Device(1):
        expected = collect_public_results(model, X, y)
    for same in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same_on_device_1(cupy, collect_public_results(same, X, y), expected)
        assert repr(same)
    assert cupy.cuda.runtime.getDevice() == 0


def test_a_model_moves_between_the_gpus(cupy):
    model, X, _ = fit_model("nystrom")
    scores = model.to("cupy:0").transform(asarray(X, "cupy:0"))
    assert scores.device.id == 0
    np.testing.assert_array_equal(scores.get(), model.transform(X).get())


def test_moments_merge(rng):
    X = rng.standard_normal((50, 4))
    first, second = (Moments.of(asarray(part, "cupy:1")) for part in (X[:20], X[20:]))
    scatter = first.merge(pickle.loads(pickle.dumps(second))).scatter
    assert scatter.device.id == 1
    ref.assert_rounding(scatter.get(), 49 * np.cov(X.T), np.float64)


@pytest.mark.parametrize("compute", [Moments.of, lambda A: top_eigh(A, 2), thin_svd])
def test_the_results_of_linalg_survive_a_copy(cupy, rng, compute):
    result = compute(asarray(np.cov(rng.standard_normal((6, 20))), "cupy:1"))

    def fields(thing):
        return thing._asdict() if isinstance(thing, tuple) else vars(thing)

    for same in (copy.copy(result), copy.deepcopy(result), pickle.loads(pickle.dumps(result))):
        assert type(same) is type(result)
        assert_same_on_device_1(cupy, fields(same), fields(result))


def test_moments_are_copied_without_the_host(cupy, rng, monkeypatch):
    moments = Moments.of(asarray(rng.standard_normal((20, 4)), "cupy:1"))
    monkeypatch.setattr(type(get_backend(moments.mean)), "to_host", None)
    copied = copy.deepcopy(moments)
    with cupy.cuda.Device(1):
        copied.scatter[...] = 0
    assert moments.scatter.get().all()


@pytest.mark.parametrize("simulate", [karhunen.simulate_spiked, karhunen.phase_transition])
def test_the_result_of_a_simulation(cupy, simulate):
    result = simulate(20, 10, [2.0, 1.0], 30, backend="cupy:1", random_state=0)

    def members(thing):
        return {name: getattr(thing, name) for name in dir(thing) if not name.startswith("_")}

    with cupy.cuda.Device(1):
        expected = members(result)
    for same in (result, pickle.loads(pickle.dumps(result))):
        assert_same_on_device_1(cupy, members(same), expected)
        assert str(same)
