"""`karhunen rank`."""

from argparse import Namespace

from karhunen.cli._files import read_input
from karhunen.rmt import select_rank


def run_rank(options: Namespace) -> list[str]:
    data = read_input(options)
    settings = {"level": options.level, "standardize": options.standardize}
    selection = select_rank(data.rows, options.method, random_state=options.seed, **settings)
    return [*data.messages, str(selection)]
