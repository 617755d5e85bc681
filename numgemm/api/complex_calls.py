"""A trace sees each complex array as a real one with a last axis of 2. This converts a call to and fro."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from numgemm.calls.array_types import is_lazy
from numgemm.calls.complex_views import as_parts, from_parts, is_complex, part_type
from numgemm.capture import Traced, for_each_result
from numgemm.capture.recorder import READ
from numgemm.core.errors import OtherKinds

_PARTS = {np.dtype(np.complex64): np.float32, np.dtype(np.complex128): np.float64}


class ComplexCalls:
    def __init__(self, traced: Traced) -> None:
        read = sum(x.source == READ for x in traced.leaves)
        self._leaves = [
            (x.place + (0 if x.source == READ else read), x.name, x.first_input in traced.trace.written)
            for x in traced.leaves
            if x.is_complex
        ]
        self._results = [x.is_complex for x in traced.trace.results]
        self._is_one_array = traced.returns is np.ndarray

    def __bool__(self) -> bool:
        return bool(self._leaves) or any(self._results)

    def values(self, values: Sequence[Any]) -> list[Any]:
        """Those that were read, and then those that were derived."""
        found = list(values)
        for place, name, is_written in self._leaves:
            if type(x := found[place]) is np.ndarray and x.dtype in _PARTS:
                found[place] = x[..., None].view(_PARTS[x.dtype])
            elif is_complex(x) and not is_lazy(x):
                found[place] = as_parts(name, x, is_written)
            else:
                raise OtherKinds
        return found

    def out(self, out: Any) -> Any:
        """One that does not suit the results comes back as it is, for the full path to refuse."""
        if out is None or isinstance(out, tuple) == self._is_one_array:
            return out
        if self._is_one_array:
            return _out_as_parts(out) if self._results[0] else out
        if len(out) != len(self._results):
            return out
        return tuple([_out_as_parts(x) if does else x for x, does in zip(out, self._results, strict=True)])

    def out_dtype(self, out_dtype: Any) -> Any:
        if out_dtype is None:
            return None
        listed = zip(for_each_result(out_dtype, len(self._results)), self._results, strict=True)
        return tuple([_part_of("out_dtype", x) if does and x is not None else x for x, does in listed])

    def results(self, new: Any, out: Any) -> Any:
        """`new` has the results for which there is no `out`."""
        if self._is_one_array:
            return from_parts(new) if out is None and self._results[0] else new
        wanted = [does for slot, does in enumerate(self._results) if out is None or out[slot] is None]
        return [from_parts(new[i]) if does else new[i] for i, does in enumerate(wanted)]


def _part_of(name: str, dtype: Any) -> Any:
    if (part := part_type(dtype)) is None:
        raise TypeError(f"{name} must be complex64 or complex128 for a complex result, not {dtype}")
    return part


def _out_as_parts(out: Any) -> Any:
    if out is None:
        return None
    _part_of("the dtype of out", getattr(out, "dtype", type(out).__name__))
    return as_parts("out", out, to_write=True)
