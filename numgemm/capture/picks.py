"""Indexing by one integer. NumPy gives a view for a scalar, such as `argmax`'s, and a copy for an array.

A scalar that comes of elements takes a gather, which is made again after each write to its source.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from numgemm.capture.compounds import Complex, plain_arrays_in
from numgemm.capture.recorder import current
from numgemm.capture.symbols import Array, Block, fresh


def as_in_numpy(result: Any, getitem: Any, x: Any, key: Any) -> Any:
    if type(result) is Complex and type(x) is Complex:
        pairs = zip(plain_arrays_in(result), plain_arrays_in(x), strict=True)
        return Complex(*[as_in_numpy(part, getitem, source, key) for part, source in pairs])
    if type(result) is not Block or type(x) is not Block:
        return result
    items = [*key] if isinstance(key, tuple) else [key]
    is_view = result._storage is x._storage
    if any([isinstance(item, np.ndarray | list | tuple | range) for item in items]):
        return fresh(result._value) if is_view else result
    if not is_view and any([type(item) is Array for item in items]):
        result._storage.is_detached = True
        current().picks[result._storage] = x._storage.root, lambda: getitem(x, key)._node
    return result


def follow_writes() -> None:
    """Any two arrays from outside may overlap."""
    recorder = current()
    changed = [*recorder.written]
    for pick, (source, gather_again) in [*recorder.picks.items()]:
        if any([x is source or (x.is_outside and source.is_outside) for x in changed]):
            pick.rebind(gather_again())
            changed.append(pick)
            pick.order = None  # Its source's strides decide whether NumPy's reshapes of it are views.
            for reshape in pick.family()[1:]:
                reshape.doubted_at = recorder.line
