"""Print the tables of file-format.md from the declarations. With --write, update that page."""

import dataclasses
import inspect
import sys
from pathlib import Path

import karhunen
from karhunen import _schema as schema

HEADING = "## Estimators\n"


def format_shape(letters: str) -> str:
    return f"`({', '.join(letters.split())})`"


def describe_field(field: schema.Field, parts: dict[str, type]) -> tuple[str, str]:
    """What the field holds, and its shape or sizes."""
    match field:
        case schema.DeviceArrayOrFloat():
            return f"{field.dtype} array, or a float", format_shape(field.shape)
        case schema.DeviceArray():
            return f"{field.dtype} array", format_shape(field.shape)
        case schema.HostArray():
            return f"{field.dtype} array, on the host", format_shape(field.shape)
        case schema.HostSparse():
            return "csr, on the host", format_shape(field.shape)
        case schema.DataRows():
            return "rows", format_shape(field.shape)
        case schema.Scalar():
            return field.kind.__name__, f"is `{field.size}`" if field.size else ""
        case schema.HostCollection():
            return field.kind.__name__, ""
        case schema.FloatDType():
            return "dtype", ""
        case schema.NestedObject():
            names = [name for name, cls in parts.items() if issubclass(cls, field.base)]
            kind = f"`{names[0]}`" if len(names) == 1 else f"any {field.base.__name__.lower()}"
            sizes = ", ".join(f"its `{own}` is `{outer}`" for own, outer in field.sizes.items())
            return f"part: {kind}", sizes
    raise TypeError(f"A file cannot hold {field}.")


def format_section(name: str, cls: type, parts: dict[str, type]) -> str:
    lines = [f"### `{name}`", ""]
    if not dataclasses.is_dataclass(cls):
        parameters = ", ".join(f"`{parameter}`" for parameter in inspect.signature(cls).parameters)
        lines += [f"Parameters: {parameters}.", ""]
    if roles := [
        base.__name__.lower() for base in cls.__mro__ if base.__name__ in ("Kernel", "Metric")
    ]:
        lines += [f"A {' and a '.join(roles)}.", ""]
    fields = schema.get_fields(cls)
    lines += ["| Field | Holds | Shape |", "|---|---|---|"] if fields else ["It has no fields."]
    for key, field in fields.items():
        holds, sizes = describe_field(field, parts)
        holds += ", or null" * field.optional + ", or absent" * field.conditional
        lines.append(f"| `{key}` | {holds} | {sizes} |")
    return "\n".join(lines) + "\n"


def tables() -> str:
    """The page from `HEADING` to its end."""
    public = [getattr(karhunen, name) for name in karhunen.__all__]  # This registers every class.
    groups: dict[str, dict[str, type]] = {"Estimators": {}, "Results": {}, "Parts": {}}
    for name, cls in sorted(schema.CLASS_REGISTRY.items()):
        if any(isinstance(field, schema.Function) for field in schema.get_fields(cls).values()):
            continue
        group = (
            "Estimators"
            if cls in public
            else "Results"
            if name in karhunen.rmt.__all__
            else "Parts"
        )
        groups[group][name] = cls
    blocks = []
    for title, classes in groups.items():
        blocks.append(f"## {title}\n")
        blocks += [format_section(name, cls, groups["Parts"]) for name, cls in classes.items()]
    return "\n".join(blocks)


if __name__ == "__main__":
    if sys.argv[1:] == ["--write"]:
        page = Path(__file__).with_name("file-format.md")
        introduction = page.read_text(encoding="utf-8").partition(HEADING)[0]
        page.write_text(introduction + tables(), encoding="utf-8")
    else:
        print(tables(), end="")
