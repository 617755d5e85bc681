"""`PackedMatrix.take`: its indices are checked on the host, so that every device raises the same errors."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from numgemm.calls.array_types import admit
from numgemm.calls.call import view
from numgemm.core.arrays import HostArray
from numgemm.core.dtypes import BOOL, FLOAT32, INT64, INTEGERS, UINT64
from numgemm.lowering.gathers import take_columns
from numgemm.lowering.operands import Argument, Operand
from numgemm.lowering.program import Program

_INDEX_TYPES = INTEGERS - {BOOL}


def columns_at(indices: Any, n: int) -> HostArray:
    """The int64 columns, from -`n` to `n` - 1, on the host."""
    if isinstance(indices, int | list | tuple | range):
        host = np.asarray(admit("indices", indices)[1])
        is_integer = host.dtype in _INDEX_TYPES or not host.size
        if not is_integer:  # NumPy has no integer type for some integers
            host = np.asarray(indices, object)
            is_integer = all(type(x) is int or isinstance(x, np.integer) for x in host.flat)
        shown: Any = None if is_integer else np.asarray(indices).dtype
    else:
        site, array = view("indices", indices)
        host, is_integer, shown = site.download(array), array.dtype in _INDEX_TYPES, array.dtype
    if not is_integer:
        raise TypeError(f"indices must be integers, not {shown}")
    flat = host.ravel()
    flat = flat if flat.dtype in (INT64, UINT64, object) else flat.astype(INT64)
    # Reductions take NumPy longer than a few tokens take in all.
    ends = flat.tolist() if len(flat) < 32 else [int(flat.min()), int(flat.max())]
    least, most = min(ends, default=0), max(ends, default=-1)
    if least < -n or most >= n:
        raise IndexError(f"index {most if most >= n else least} is out of range for a matrix of {n} columns")
    return flat.astype(INT64).reshape(host.shape)


def lower_take(
    program: Program, request: tuple[Operand, Hashable, tuple[Argument | None, ...], int | None, Operand]
) -> None:
    values, *_, indices = request
    program.results.append(rows := program.new((*program.shape(indices), program.shape(values)[0]), FLOAT32))
    take_columns(program, rows, *request)
