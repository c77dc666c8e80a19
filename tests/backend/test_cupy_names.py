"""Every name and keyword of CuPy that the source uses exists in the real wheel."""

import ast
import importlib
import inspect
from functools import reduce
from pathlib import Path

import pytest

import karhunen

pytestmark = pytest.mark.real_cupy

SOURCE = Path(karhunen.__file__).parent


def get_dotted_name(node):
    if isinstance(node, ast.Attribute):
        return [*get_dotted_name(node.value), node.attr]
    return [getattr(node, "id", "?")]


def find_uses(paths, root):
    """Each dotted name under `root` in the source, with the keywords that it is called with."""
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            parts = get_dotted_name(node.func if isinstance(node, ast.Call) else node)
            if root in parts[:-1]:
                keywords = [keyword.arg for keyword in getattr(node, "keywords", [])]
                yield parts[parts.index(root) + 1 :], keywords


def read_source_signatures(module, *packages):
    directory = Path(importlib.import_module(module).__file__).parent.joinpath(*packages)
    trees = (ast.parse(path.read_text(encoding="utf-8")) for path in directory.glob("*.py"))
    functions = (node for tree in trees for node in tree.body if isinstance(node, ast.FunctionDef))
    return {function.name: {a.arg for a in function.args.args} for function in functions}


@pytest.mark.parametrize(
    ("module", "root", "pattern"),
    [
        ("array_api_compat.cupy", "xp", "**/*.py"),
        ("cupy", "cupy", "_backend/cupy_backend.py"),
        ("cupyx", "cupyx", "_backend/cupy_backend.py"),
    ],
)
def test_every_cupy_name_and_keyword_exists(module, root, pattern):
    matches = list(find_uses(SOURCE.glob(pattern), root))
    assert matches
    for parts, keywords in matches:
        if parts[0] == "scipy":  # It cannot be imported without cuBLAS, so it is read instead.
            assert (
                len(parts) < 3
                or set(keywords) <= read_source_signatures(module, *parts[:2])[parts[2]]
            )
            continue
        target = reduce(getattr, parts, importlib.import_module(module))
        if keywords and inspect.isfunction(target):
            inspect.signature(target).bind_partial(**dict.fromkeys(keywords))


def test_every_function_applied_in_place_is_a_cupy_ufunc():
    import cupy

    calls = (
        node
        for path in SOURCE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Call) and get_dotted_name(node.func)[-1] == "apply_in_place"
    )
    names = {
        n.value
        for call in calls
        for n in ast.walk(call.args[0])
        if isinstance(getattr(n, "value", 0), str)
    }
    assert "exp" in names
    assert all(isinstance(getattr(cupy, name), cupy.ufunc) for name in names)
