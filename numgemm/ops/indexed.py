"""The full path of `indexed_matmul`: matmul's arguments, and the matrix that each row picks."""

from __future__ import annotations

from typing import Any

from numgemm.calls.call import Call, view_as_stored
from numgemm.core.dtypes import BOOL, INT64, INTEGERS, NIBBLES, native
from numgemm.lowering import indexed
from numgemm.ops import matmul

_INDEX_TYPES = INTEGERS - NIBBLES - {BOOL}


def gather(*arguments: Any) -> Call:
    """The arguments of matmul's `gather`, and then the index."""
    call, index = matmul.gather(*arguments[:-1], takes_stack=True), arguments[-1]
    site, array = view_as_stored("index", index)
    is_pythons = isinstance(index, int | list | tuple | range)
    if is_pythons and 0 in array.shape:  # NumPy takes an empty list for floats.
        array = array.astype(INT64)  # type: ignore[union-attr]
    if native(array.dtype) not in _INDEX_TYPES:
        raise TypeError(f"index must hold integers, not {array.dtype}")
    picks = call.add(call.bring("index", site, array, from_host=is_pythons or not array.shape))
    return call.ask(indexed.lower, call.request._replace(picks=picks))
