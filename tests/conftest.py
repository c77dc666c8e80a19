"""One `backend` fixture over every backend asked for. One that is missing is an error."""

import importlib
import os

import numpy as np
import pytest
from backends import BackendFixture, create_backend_fixtures, detect_backends


def pytest_addoption(parser):
    parser.addoption(
        "--backends",
        help="comma-separated; by default numpy,torch,strict, and with a GPU cupy,torch:cuda. "
        "emulated-cupy and emulated-cupy:1 run the CuPy branch with no GPU",
    )


def pytest_configure(config):
    asked = config.getoption("--backends")
    try:
        config.backend_fixtures = create_backend_fixtures(
            asked.split(",") if asked else detect_backends()
        )
    except (ImportError, ValueError) as error:
        raise pytest.UsageError(str(error)) from None
    if not any(
        fixture.backend.is_gpu and not fixture.is_emulated for fixture in config.backend_fixtures
    ):
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported.


def pytest_report_header(config):
    return f"backends: {', '.join(fixture.label for fixture in config.backend_fixtures)}"


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        marked = [
            pytest.param(fixture, id=fixture.label, marks=pytest.mark.parity)
            for fixture in metafunc.config.backend_fixtures
        ]
        metafunc.parametrize("backend", marked)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """A process has the emulation of CuPy or the real one, and runs only the tests for that one."""
    for item in items:
        if "cupy" in item.fixturenames or item.get_closest_marker("emulated"):
            item.add_marker("emulated")
            item.add_marker("parity")
        if {"gpu", "torch_gpu"} & set(item.fixturenames):
            item.add_marker("counted")
    is_emulated = any(fixture.is_emulated for fixture in config.backend_fixtures)
    excluded = "real_cupy" if is_emulated else "emulated"
    config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker(excluded)])
    items[:] = [item for item in items if not item.get_closest_marker(excluded)]


@pytest.fixture
def cupy():
    """The emulation of CuPy."""
    return importlib.import_module("cupy")


@pytest.fixture(params=[np.float32, np.float64], ids=["float32", "float64"])
def dtype(request):
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True)
def _inputs_stay_unchanged():
    yield
    BackendFixture.check_inputs()
