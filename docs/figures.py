"""Draw the manual's pictures: `python docs/figures.py [PAGE.md ...]`, by default for every page.

Each picture comes from running its page's own examples. Either an example saves it, or
`illustrations.py` draws it from the variables that the examples leave.
"""

import re
import shlex
import sys
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import matplotlib.pyplot as plt
from illustrations import ILLUSTRATIONS
from PIL import Image

from karhunen import cli

DOCS = Path(__file__).resolve().parent


def run_examples(text: str) -> dict[str, Any]:
    """Run a page's Python and its commands that plot. Returns the Python's variables."""
    variables: dict[str, Any] = {}
    exec("\n".join(re.findall(r"(?s)```python\n(.*?)```", text)), variables)
    for command in re.findall(r"(?m)^(?:\$ )?karhunen (.*--plot .*)", text):
        if cli.main(shlex.split(command)) != 0:
            raise RuntimeError(f"This command failed: karhunen {command}")
    return variables


def draw_pictures(page: Path) -> None:
    """Write each picture that the page links to into docs/images."""
    text = page.read_text(encoding="utf-8")
    names = re.findall(r"images/([\w-]+\.png)\)", text)
    if not names:
        return
    with TemporaryDirectory() as directory, chdir(directory):
        variables = run_examples(text)
        for name in names:
            if name in ILLUSTRATIONS:
                ILLUSTRATIONS[name](variables).savefig(name)
            # A palette of 256 colours makes the file about a third of the size.
            picture = Image.open(name).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE)
            picture.save(DOCS / "images" / name, optimize=True)
    plt.close("all")


if __name__ == "__main__":
    plt.rcParams["savefig.dpi"] = 85
    chosen = [Path(name) for name in sys.argv[1:]]
    for page in chosen or [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))]:
        draw_pictures(page)
