import doctest
import inspect
import os
import re
import shlex
import subprocess
import sys
from dataclasses import is_dataclass
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
from numpydoc.validate import validate

import karhunen
from karhunen.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def find_matches_by_page(pattern):
    texts = {page.name: page.read_text(encoding="utf-8") for page in PAGES}
    return {name: matches for name, text in texts.items() if (matches := re.findall(pattern, text))}


EXAMPLES = find_matches_by_page(r"(?s)```python\n(.*?)```")
NEW_KERNEL = EXAMPLES.pop("architecture.md")[0]
COMMANDS = find_matches_by_page(r"(?m)(?:^|bin/)karhunen ((?:embed|transform|rank|phase|bench) .*)")

# numpydoc's codes: https://numpydoc.readthedocs.io/en/latest/validation.html
DOCSTRING_CHECKS = {
    *("GL06", "GL07", "GL08"),  # The docstring exists, with known sections in the standard order.
    *("SS01", "SS03", "SS06"),  # The summary is one line that ends with a period.
    *("PR01", "PR02", "PR03", "PR04", "PR07", "PR10"),  # The parameters match the signature.
    *("RT01", "YD01"),  # A result has a Returns or Yields section.
}


def collect_public_objects():
    """Return the exported classes and functions by dotted name, each under its first name."""
    names = {}
    for module in (karhunen, karhunen.linalg, karhunen.rmt, karhunen.plot, karhunen.bench):
        for name in module.__all__:
            if callable(member := getattr(module, name)):
                names.setdefault(member, f"{module.__name__}.{name}")
    return {name: member for member, name in names.items()}


def collect_public_methods(objects):
    """Return the public methods that karhunen defines, including inherited ones, each once."""
    names = {}
    for class_name, cls in objects.items():
        if not inspect.isclass(cls):
            continue
        for name, method in inspect.getmembers(cls, inspect.isroutine):
            function = inspect.unwrap(getattr(method, "__func__", method))
            module_name = getattr(function, "__module__", None) or ""
            if not name.startswith("_") and module_name.startswith("karhunen"):
                names.setdefault(function, f"{class_name}.{name}")
    return {name: function for function, name in names.items()}


PUBLIC_OBJECTS = collect_public_objects()
PUBLIC_API = PUBLIC_OBJECTS | collect_public_methods(PUBLIC_OBJECTS)
DOCTESTS = {
    name: docstring
    for name, member in PUBLIC_API.items()
    if ">>>" in (docstring := inspect.getdoc(member) or "")
}


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


@pytest.mark.parametrize("name", PUBLIC_API)
def test_docstring_is_valid(name):
    checks = DOCSTRING_CHECKS | ({"EX01"} if name in PUBLIC_OBJECTS else set())
    member = PUBLIC_API[name]
    if inspect.isclass(member) and (is_dataclass(member) or issubclass(member, tuple | Exception)):
        checks -= {"PR01"}  # A result documents its fields under Attributes.
    if member.__doc__ is None and inspect.getdoc(member):
        checks -= {"GL08"}  # An override inherits its docstring.
    errors = [f"{code} {text}" for code, text in validate(name)["errors"] if code in checks]
    if errors:
        pytest.fail(f"{name}: {'; '.join(errors)}", pytrace=False)


@pytest.mark.parametrize("name", DOCTESTS)
def test_docstring_examples_run(name, tmp_path, monkeypatch):
    """The namespace is empty, so each example must import what it uses."""
    monkeypatch.chdir(tmp_path)
    test = doctest.DocTestParser().get_doctest(DOCTESTS[name], {}, name, None, None)
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    assert runner.run(test).failed == 0, name


@pytest.mark.parametrize("page", EXAMPLES)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = "\n".join(EXAMPLES[page])
    if "import h5py" in source:
        pytest.importorskip("h5py")
    exec(compile(source, page, "exec"), {})


def test_the_kernel_on_the_architecture_page_needs_no_other_change(tmp_path):
    """In a process of its own, since it registers itself."""
    check = """
import numpy as np, karhunen as k
from scipy.spatial.distance import cdist

X = np.random.default_rng(0).standard_normal((1500, 3))
k.save(k.NystromKernelPCA(3, kernel="cauchy", gamma=0.2).fit(X), "model.npz")
exact = k.KernelPCA(3, kernel="precomputed").fit(1 / (1 + 0.2 * cdist(X, X, "sqeuclidean")))
actual = np.sum(k.load("model.npz").transform(X) ** 2, axis=0)
np.testing.assert_allclose(actual, exact.eigenvalues_, rtol=0.01)
"""
    source = {"PYTHONPATH": str(ROOT / "src")}
    subprocess.run(
        [sys.executable, "-c", NEW_KERNEL + check],
        cwd=tmp_path,
        env=os.environ | source,
        check=True,
    )


@pytest.mark.parametrize("page", COMMANDS)
def test_commands_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for line in COMMANDS[page]:
        assert main(shlex.split(line)) == 0


def test_the_readme_links_every_page_and_gives_the_command_that_ci_runs():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert set(re.findall(r"\(docs/([\w-]+\.md)\)", readme)) == {
        p.name for p in ROOT.glob("docs/*.md")
    }
    (command,) = re.findall(r"(?m)^.*bin/nox$", readme)
    assert command in (ROOT / ".ci/run").read_text(encoding="utf-8").splitlines()
