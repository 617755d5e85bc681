"""Whether NumPy would lay a temporary out in C order, as a fused function does.

Most of NumPy's results follow their operands' strides. That shows only where a write must reach a reshape
and its source alike, which needs C order.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from numgemm.capture.compounds import Complex, plain_arrays_in
from numgemm.capture.recipes import items_in
from numgemm.capture.symbols import Array, Block, Order

_ALWAYS_IN_ORDER = ("copy", "flatten", "repeat", "numgemm", "fuse")
_IN_ANY_ORDER = ("indexing", "einsum", "asfortranarray")


def _order_of(x: Array) -> Order:
    axes = [axis for index in x._access for axis, _ in index.steps]
    if len([size for size in x._shape if size != 1]) < 2:
        return frozenset()
    if axes != sorted(axes):
        return None
    return x._storage.order if x._storage.source is None else _order_of(x._storage.source)


def note_order(result: Any, name: str, real: Any, arguments: Any, keywords: Any) -> None:
    if type(result) is Complex:
        for part in plain_arrays_in(result):
            note_order(part, name, real, arguments, keywords)
    if type(result) is not Block or len(result._shape) < 2:
        return
    root, given = result._storage.root, items_in((arguments, keywords))
    arrays = [x for item in given for x in plain_arrays_in(item) if type(x) is Block]
    if any([x._storage.root is root for x in arrays]):
        return
    if name in _IN_ANY_ORDER or any([type(x) is str and x == "F" for x in given]):
        root.order = None
    elif name == "matmul" and len(result._shape) == 2 or name in _ALWAYS_IN_ORDER and real is not np.copy:
        root.order = frozenset()
    else:
        orders = [*map(_order_of, arrays)]
        root.order = None if None in orders else frozenset().union(*orders)  # type: ignore[arg-type]
