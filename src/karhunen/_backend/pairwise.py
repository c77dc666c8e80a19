"""Sums over the features of a function of two entries, for all pairs of rows.

No matrix product gives city-block distances and their like. A plain loop over the features writes
a whole tile several times for each feature. So a group of features is one elementwise function,
which a GPU library compiles into a single kernel that reads and writes the tile once.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

FEATURES_PER_GROUP = 16


@dataclass(frozen=True)
class PairwiseTerm:
    """What one feature adds for a pair of rows. It is the key of its compiled kernel."""

    def __call__(self, xp: Any, x: Any, y: Any) -> Any:
        """A new array (a, b), from one feature of each block: x (a, 1) and y (1, b)."""
        raise NotImplementedError

    def accumulate_term(self, xp: Any, total: Any, term: Any) -> Any:
        return total + term


@dataclass(frozen=True)
class PowerOfDifference(PairwiseTerm):
    """|x − y|^power. For an infinite power, the terms are |x − y| and the largest is taken."""

    power: float

    def __call__(self, xp: Any, x: Any, y: Any) -> Any:
        difference = x - y
        if self.power == 2:
            return difference * difference
        if self.power in (1, math.inf):
            return xp.abs(difference)
        return xp.abs(difference) ** self.power

    def accumulate_term(self, xp: Any, total: Any, term: Any) -> Any:
        return xp.maximum(total, term) if self.power == math.inf else total + term


@cache
def make_group_function(xp: Any, term: PairwiseTerm) -> Callable[..., Any]:
    """The elementwise function of x₁, y₁, x₂, y₂, ..., and then of the total so far, if any.

    It takes positional arrays only, as `cupy.fuse` requires.
    """

    def accumulate_features(*arrays: Any) -> Any:
        total = term(xp, arrays[0], arrays[1])
        for j in range(2, len(arrays) - 1, 2):
            total = term.accumulate_term(xp, total, term(xp, arrays[j], arrays[j + 1]))
        if len(arrays) % 2:
            total = term.accumulate_term(xp, total, arrays[-1])
        return total

    return accumulate_features
