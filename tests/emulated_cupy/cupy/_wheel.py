"""Names and signatures, read from the source of the installed CuPy without importing it."""

import ast
import functools
import sys
from importlib.machinery import PathFinder
from pathlib import Path


@functools.cache
def _folder():
    emulation = Path(__file__).resolve().parents[1]
    elsewhere = [entry for entry in sys.path if Path(entry).resolve() != emulation]
    spec = PathFinder.find_spec("cupy", elsewhere)
    if spec is None:
        raise ImportError("The emulation of CuPy reads a real CuPy wheel. Install cupy-cuda13x.")
    return Path(spec.origin).parents[1]


@functools.cache
def _statements(module):
    """The top-level statements of a module, or none if it is compiled."""
    stem = _folder().joinpath(*module.split("."))
    for path in (stem.with_suffix(".py"), stem / "__init__.py"):
        if path.exists():
            return ast.parse(path.read_text(encoding="utf-8")).body
    return []


def _with_branches(statements):
    for node in statements:
        yield from _with_branches(node.body) if isinstance(node, ast.If) else [node]


def version():
    assignments = (node for node in _statements("cupy._version") if isinstance(node, ast.Assign))
    return next(assignments).value.value


@functools.cache
def names(module):
    """Each public name of a module, with the module and the name that it is taken from."""
    found = {}
    for node in _with_branches(_statements(module)):
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                found[alias.asname or alias.name] = (node.module, alias.name)
        elif isinstance(node, ast.FunctionDef):
            found[node.name] = (module, node.name)
        elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
            name = node.targets[0].id
            found[name] = found.get(getattr(node.value, "id", None), (module, name))
    return {name: origin for name, origin in found.items() if not name.startswith("_")}


@functools.cache
def argument_check(module, name):
    """A function that does nothing, but takes exactly the arguments that the wheel's takes."""
    module, name = names(module)[name]
    for node in _statements(module):
        if isinstance(node, ast.FunctionDef) and node.name == name:
            parameters = node.args
            for parameter in ast.walk(parameters):
                parameter.annotation = None
            nothing = ast.Constant(None)
            parameters.defaults = [nothing for _ in parameters.defaults]
            parameters.kw_defaults = [default and nothing for default in parameters.kw_defaults]
            check = eval(f"lambda {ast.unparse(parameters)}: None")
            check.__qualname__ = name
            return check
    return lambda *args, **kwargs: None  # A compiled function shows no signature.


def checked(module, name, function):
    """`function`, refusing the arguments that the wheel's `module.name` refuses."""

    @functools.wraps(function)
    def call(*args, **kwargs):
        argument_check(module, name)(*args, **kwargs)
        return function(*args, **kwargs)

    call.__module__ = module  # Where pickle looks for it.
    return call
