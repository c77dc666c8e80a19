import json
import pickle
import re
import runpy
import zipfile
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import pytest
from saved_models import (
    CASES,
    INPUTS,
    RESULTS,
    SAVED_DIRECTORY,
    SINCE_FORMAT_2,
    X,
    build_case,
    collect_outputs,
    read_archive,
)
from sklearn.base import BaseEstimator, clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GroupKFold, PredefinedSplit, ShuffleSplit

import karhunen as k
from karhunen._schema import NestedObject, get_fields
from karhunen._storage import FORMAT

RELEASED = [v for v in range(1, FORMAT + 1) if v == 1 or (SAVED_DIRECTORY / f"format-{v}").exists()]


def assert_same(actual, expected):
    for key in expected:
        assert actual[key].dtype == expected[key].dtype, key
        if expected[key].dtype.kind == "f":
            atol = 1e-5 if expected[key].dtype == np.float32 else 1e-9
            np.testing.assert_allclose(actual[key], expected[key], atol, atol, err_msg=key)
        else:
            np.testing.assert_array_equal(actual[key], expected[key], err_msg=key)


@pytest.mark.parametrize("name", CASES | RESULTS)
def test_saving_moving_and_pickling_keep_everything(backend, tmp_path, name):
    target_backend = backend.backend
    model = build_case(name, target_backend)
    expected = collect_outputs(name, model, target_backend)
    k.save(model, path := tmp_path / "model")
    assert_same(collect_outputs(name, k.load(path)), expected)
    assert_same(collect_outputs(name, k.load(path, target_backend), target_backend), expected)
    assert_same(collect_outputs(name, pickle.loads(pickle.dumps(model)), target_backend), expected)
    if name in CASES:
        assert_same(collect_outputs(name, model.to("torch"), "torch"), expected)
        assert_same(collect_outputs(name, model, target_backend), expected)
        assert clone(k.load(path)).get_params().keys() == model.get_params().keys()


@pytest.mark.parametrize(
    ("version", "name"),
    [
        (v, name)
        for v in RELEASED
        for name in CASES | RESULTS
        if v > 1 or name not in SINCE_FORMAT_2
    ],
)
def test_released_files_open_whole(version, name):
    directory = SAVED_DIRECTORY / f"format-{version}"
    with np.load(directory / f"{name}.expected.npz") as expected:
        assert_same(
            collect_outputs(name, k.load(directory / f"{name}.npz"), methods=expected), expected
        )


def test_every_estimator_has_a_released_file():
    classes = (getattr(k, name) for name in k.__all__)
    estimators = {c for c in classes if isinstance(c, type) and issubclass(c, BaseEstimator)}
    assert estimators == {type(model) for model, _ in CASES.values()}


def test_a_loaded_model_goes_on_where_it_stopped(tmp_path):
    k.save(
        k.PCA(2, random_state=(rng := np.random.default_rng(5))).partial_fit(X[:7]), tmp_path / "m"
    )
    model = k.load(tmp_path / "m")
    assert model.random_state.random() == rng.random()
    np.testing.assert_allclose(model.partial_fit(X[7:]).components_, k.PCA(2).fit(X).components_)


@pytest.mark.parametrize("name", CASES | RESULTS)
def test_every_attribute_is_a_parameter_or_a_declared_field(name):
    def assert_attributes_declared(model):
        declared = {f.attribute or key: f for key, f in get_fields(type(model)).items()}
        parameters = model.get_params(deep=False) if isinstance(model, BaseEstimator) else {}
        absent = {key for key, f in declared.items() if f.conditional and key not in vars(model)}
        # The backend is not state: `load` and `to` choose it.
        held = vars(model).keys() - {"backend", "_backend"}
        cached = {key for key in held if isinstance(getattr(type(model), key, 0), cached_property)}
        assert held - cached == {*parameters, *declared} - absent
        for key, field in declared.items():
            if isinstance(field, NestedObject) and getattr(model, key) is not None:
                assert_attributes_declared(getattr(model, key))

    collect_outputs(name, model := build_case(name))  # Using a model must not add to it either.
    assert_attributes_declared(model)


def test_renaming_an_attribute_leaves_the_file_the_same(tmp_path, monkeypatch):
    k.save(model := build_case("pca"), before := tmp_path / "before")
    fields = vars(k.PCA)["_own_fields"]
    vars(model)["_renamed"] = vars(model).pop(fields["subspace"].attribute)
    monkeypatch.setitem(fields, "subspace", replace(fields["subspace"], attribute="_renamed"))
    k.save(model, after := tmp_path / "after")
    np.testing.assert_equal(read_archive(after), read_archive(before))
    np.testing.assert_array_equal(k.load(before)._renamed.mean, model._renamed.mean)


@pytest.mark.parametrize("name", CASES | RESULTS)
def test_a_file_is_strict_json_with_no_private_name(tmp_path, name):
    k.save(build_case(name), path := tmp_path / "m")
    description, arrays = read_archive(path)
    text = json.dumps(description, allow_nan=False)
    assert not re.search(r'[".]_|karhunen', text)
    assert set(re.findall(r'"array": "(.*?)"', text)) == arrays.keys()


@pytest.mark.parametrize("form", ["array", "sparse"])
def test_a_shared_array_is_written_once(tmp_path, form):
    model = k.KernelPCA().fit(INPUTS[form])
    for _ in range(2):  # The second time, it is a loaded model that is saved.
        k.save(model, path := tmp_path / "m")
        assert (
            sum(np.array_equal(x.ravel(), X.ravel()) for x in read_archive(path)[1].values()) == 1
        )
        model = k.load(path)


@pytest.mark.parametrize("name", CASES)
def test_an_unfitted_estimator_stays_unfitted(tmp_path, name):
    k.save(model := CASES[name][0], tmp_path / "m")
    loaded = k.load(tmp_path / "m", "torch")
    assert vars(loaded).keys() == vars(model).keys()
    with pytest.raises(NotFittedError):
        loaded.to("numpy")


@pytest.mark.parametrize("is_fitted", [False, True])
def test_set_output_is_kept(tmp_path, is_fitted):
    model = k.PCA(2).set_output(transform="pandas")
    k.save(model.fit(X) if is_fitted else model, tmp_path / "m")
    loaded = k.load(tmp_path / "m")
    assert list((loaded if is_fitted else loaded.fit(X)).transform(X).columns) == ["pca0", "pca1"]


def test_parameters_keep_their_values_and_types(tmp_path):
    values = {"a.b": np.arange(3), "a": {"b": np.ones(2)}, "c": (np.nan, -np.inf, [np.inf, None])}
    k.save(k.KernelPCA(kernel_params=values), path := tmp_path / "m")
    np.testing.assert_equal(loaded := k.load(path).kernel_params, values)
    assert type(loaded["c"]) is tuple
    for cv in (ShuffleSplit(2, random_state=np.random.RandomState(1)), PredefinedSplit([0, 1] * 8)):
        k.save(k.Ridge(cv=cv), path)
        np.testing.assert_equal(list(k.load(path).cv.split(X)), list(cv.split(X)))
    with pytest.raises(ValueError, match=r"cv holds a GroupKFold.*set_params\(cv=None\)"):
        k.save(k.Ridge(cv=GroupKFold()), path)


def test_nan_and_infinite_state_is_kept(tmp_path):
    k.save(replace(build_case("rank"), noise_variance=np.nan), path := tmp_path / "m")
    assert np.isnan(k.load(path).noise_variance)
    k.save(model := k.ClassicalMDS(metric="chebyshev").fit(X), path)
    np.testing.assert_array_equal(k.load(path).transform(X), model.transform(X))


def test_a_file_of_format_1_can_be_saved_again(tmp_path):
    for name in (CASES | RESULTS).keys() - SINCE_FORMAT_2:
        k.save(k.load(SAVED_DIRECTORY / "format-1" / f"{name}.npz"), tmp_path / "m")
        with np.load(SAVED_DIRECTORY / "format-1" / f"{name}.expected.npz") as expected:
            assert_same(collect_outputs(name, k.load(tmp_path / "m"), methods=expected), expected)


def test_save_writes_nothing_that_load_would_reject(tmp_path):
    model = build_case("pca")
    model.mean_ = model.mean_[:2]
    with pytest.raises(ValueError, match=r"load would refuse it \(state.mean_"):
        k.save(model, tmp_path / "m")
    model = k.KernelPCA(kernel=lambda a, b: a @ b.T).fit(X).set_params(kernel="linear")
    with pytest.raises(ValueError, match="fitted with a function"):
        k.save(model, tmp_path / "m")
    with pytest.raises(TypeError, match="cannot save"):
        k.save(type("PCA", (k.PCA,), {})(), tmp_path / "m")
    assert not list(tmp_path.iterdir())


def test_the_page_on_the_format_is_current():
    docs = Path(__file__).parents[2] / "docs"
    tables = runpy.run_path(str(docs / "file_format.py"))["tables"]()
    page = (docs / "file-format.md").read_text(encoding="utf-8")
    assert page.endswith(tables), "Run python docs/file_format.py --write"


def test_a_failed_save_leaves_the_earlier_file(tmp_path, monkeypatch):
    (path := tmp_path / "m.npz").write_text("earlier")
    with pytest.raises(ValueError, match=r"kernel is a function.*kernel='precomputed'"):
        k.save(k.KernelPCA(kernel=lambda a, b: a @ b.T).fit(X), path)
    with pytest.raises(TypeError, match="the model first"):
        k.save(path, build_case("pca"))
    monkeypatch.setattr(zipfile.ZipFile, "open", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        k.save(build_case("pca"), path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


SIMULATIONS = {
    "draws": partial(k.simulate_spiked, 12, 4, 2, 3),
    "wigner": partial(k.rmt.simulate_wigner, 4, 2, 3),
    "curve": partial(k.phase_transition, 12, 4, [0, 2], 3),
    "diagram": partial(k.phase_diagram, 12, [0.5, 1], [0, 2], 3),
}


def assert_repeats(name, path, **options):
    """Save a run, repeat it from the loaded settings, and return those."""
    k.save(original := SIMULATIONS[name](**options), path)
    repeated = SIMULATIONS[name](**k.load(path).settings)
    field = "eigenvalue_mean" if name == "diagram" else "eigenvalues"
    np.testing.assert_array_equal(getattr(repeated, field), getattr(original, field), strict=True)
    return k.load(path).settings


@pytest.mark.parametrize("name", SIMULATIONS)
def test_a_saved_simulation_has_its_settings(tmp_path, name):
    options = {"noise": "student-t", "df": 6, "directions": 3, "random_state": 7}
    assert options.items() <= assert_repeats(name, tmp_path / "m", **options).items()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("draws", {"random_state": None, "dtype": np.float32, "method": "dense"}),
        ("draws", {"random_state": np.random.default_rng(3), "directions": [1, 2, 0, 0]}),
        ("curve", {"random_state": np.random.RandomState(3)}),
        ("diagram", {"model": "signal", "beta": 2, "center": True}),
    ],
)
def test_saved_settings_repeat_any_run(tmp_path, name, options):
    assert_repeats(name, tmp_path / "m", **options)


def test_a_noise_function_is_saved_by_name_and_is_not_taken_for_a_named_law(tmp_path):
    def uniform(rng, shape):
        return rng.random(shape)

    k.save(SIMULATIONS["draws"](noise=uniform), tmp_path / "m")
    with pytest.raises(ValueError, match="noise='<function uniform>' must be"):
        SIMULATIONS["draws"](**k.load(tmp_path / "m").settings)


@pytest.mark.parametrize("file", ["1/draws", "1/curve", "2/draws", "2/curve", "2/diagram"])
def test_an_older_simulation_migrates_without_settings(tmp_path, file):
    k.save(k.load(SAVED_DIRECTORY / f"format-{file}.npz"), tmp_path / "m")
    assert read_archive(tmp_path / "m")[0]["format"] == FORMAT
    assert k.load(tmp_path / "m").settings is None
