"""Look-ups in sorted tables. A binary search is one gather for each halving."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from numgemm.capture.dispatch import as_array, call, implements
from numgemm.capture.functions.elementwise import store
from numgemm.core.dtypes import FLOAT64, INT64


def _is_before(x: Any, y: Any) -> Any:
    """NaN sorts last."""
    return (x < y) | (y != y) & (x == x)


@implements("searchsorted", "ndarray.searchsorted")
def searchsorted(a: Any, v: Any, side: str = "left") -> Any:
    table, values = as_array(a), as_array(v)
    if table.ndim != 1 or side not in ("left", "right"):
        raise ValueError("searchsorted takes a table of one dimension, and the side 'left' or 'right'")
    found, length = call("zeros", values.shape, INT64), table.shape[0]
    for bit in reversed(range(operator.index(length.bit_length()))):
        further = found + (1 << bit)
        entry = table[np.minimum(further, length) - 1]
        is_passed = _is_before(entry, values) if side == "left" else ~_is_before(values, entry)
        found = np.where(is_passed & (further <= length), further, found)
    return store(found, None)


@implements("interp")
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    points, knots, values = (as_array(y).astype(FLOAT64, copy=False) for y in (x, xp, fp))
    if knots.ndim != 1 or knots.shape != values.shape or knots.shape[0] == 0:
        raise ValueError("xp and fp must have one dimension and the same length, which is not 0")
    result = values[-1]
    if knots.shape[0] > 1:
        low = searchsorted(knots[1:-1], points, "right")
        (x0, x1), (y0, y1) = ((y[:-1][low], y[1:][low]) for y in (knots, values))
        slope = (y1 - y0) / (x1 - x0)
        between = slope * (points - x0) + y0
        # Beside an infinite value, NumPy tries the other end, and then a flat line.
        between = np.where(between == between, between, slope * (points - x1) + y1)
        between = np.where((between != between) & (y0 == y1) & (points == points), y0, between)
        result = np.where(points == knots[-1], result, np.where(points == x0, y0, between))
    result = np.where(points < knots[0], values[0] if left is None else left, result)
    return store(np.where(points > knots[-1], values[-1] if right is None else right, result), None)
