"""Estimates of time as integers, and the choice of the least.

A tape of `core/sizes.py` can follow these. So it holds for all sizes that take one route, where a float or a
comparison of two estimates would tie it to a few.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from numgemm.core.sizes import least

_TICKS_A_MICROSECOND = 2**30


def ticks(microseconds: float) -> int:
    return round(microseconds * _TICKS_A_MICROSECOND)


def cheapest(costs: Sequence[int]) -> tuple[int, int]:
    """The index of the first of the least costs, and that cost."""
    count = len(costs)
    best = functools.reduce(least, [cost * count + index for index, cost in enumerate(costs)])
    return int(best % count), best // count
