"""Print the tables of false alarms and power in docs/choosing-k.md. Arguments choose rules."""

import sys
import warnings
from pathlib import Path

import numpy as np
from sklearn import datasets

from karhunen import select_rank

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from rank_cases import CASES, DEPENDENT_NULLS, DOMINANT, RANKS, STRUCTURED_NULLS

RULES = "sign-flip parallel tracy-widom marchenko-pastur gavish-donoho mle cv elbow"
SHAPES = ((150, 50), (50, 150))
DRAWS = 200


def compute_percentage(rule, draw, rank, *shape):
    """Of draws with a false alarm on noise, or with exactly the right rank otherwise."""
    data, resamples = np.random.default_rng(0), np.random.default_rng(1)
    draws = (draw(data, *shape) for _ in range(DRAWS))
    ranks = np.array([select_rank(X, rule, random_state=resamples).rank for X in draws])
    return 100 * np.mean(ranks == rank if rank else ranks > 0)


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    rules = sys.argv[1:] or RULES.split()
    print_row("Data", *rules)
    print("|---" * (len(rules) + 1) + "|")
    for name in CASES:
        cells = (
            [compute_percentage(r, CASES[name], RANKS[name], *s) for s in SHAPES] for r in rules
        )
        print_row(name, *(f"{tall:g} / {wide:g}" for tall, wide in cells))
    for name, draw in (STRUCTURED_NULLS | DEPENDENT_NULLS).items():
        print_row(name, *(f"{compute_percentage(rule, draw, 0):g}" for rule in rules))
    for name, draw in DOMINANT.items():
        print_row(name, *(f"{compute_percentage(rule, draw, 2):g}" for rule in rules))
    for name in ("wine", "breast_cancer", "digits"):
        X = getattr(datasets, f"load_{name}")().data
        print_row(name, *(select_rank(X, rule, standardize=True).rank for rule in rules))
