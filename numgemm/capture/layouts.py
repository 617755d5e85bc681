"""Whether NumPy would lay a temporary out in C order, as a fused function does.

Most of NumPy's results follow their operands' strides. That shows only where a write must reach a reshape
and its source alike, which needs C order.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from numgemm.capture.compounds import plain_arrays_in
from numgemm.capture.recipes import items_in
from numgemm.capture.symbols import Array, Order

_ALWAYS_IN_ORDER = ("copy", "flatten", "repeat", "numgemm", "fuse", "dot", "inner", "tensordot")
_IN_ANY_ORDER = ("indexing", "einsum", "asfortranarray")


def _order_of(x: Array) -> Order:
    axes = [axis for index in x._access for axis, _ in index.steps]
    if len([size for size in x._shape if size != 1]) < 2:
        return frozenset()
    if axes != sorted(axes):
        return None
    return x._storage.order if x._storage.source is None else _order_of(x._storage.source)


def _matrices_in(items: list[Any]) -> list[Array]:
    return [x for item in items for x in plain_arrays_in(item) if len(x._shape) > 1]


def note_order(result: Any, name: str, real: Any, arguments: Any, keywords: Any) -> None:
    if not (made := _matrices_in(items_in(result))):
        return
    given = items_in((arguments, keywords))
    order: Order = None
    is_product = name == "matmul" and len(made[0]._shape) == 2
    if name in _IN_ANY_ORDER or any([type(x) is str and x == "F" for x in given]):
        order = None
    elif is_product or (name in _ALWAYS_IN_ORDER and real is not np.copy):
        order = frozenset[int]()
    elif None not in (orders := [*map(_order_of, _matrices_in(given))]):
        order = frozenset[int]().union(*orders)  # type: ignore[arg-type]
    for root in {x._storage.root for x in made} - {
        x._storage.root for y in given for x in plain_arrays_in(y)
    }:
        root.order = order
