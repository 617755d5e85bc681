"""Repeats products of NumPy arrays without describing them again, which takes longer than a small one."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from numpy import empty, may_share_memory, ndarray

from numgemm import engine, product
from numgemm.cache import MEMO_SIZE
from numgemm.dtypes import SUPPORTED, DType
from numgemm.gathering import ProductCall, may_be_symmetric
from numgemm.host import NUMPY
from numgemm.packed import PackedMatrix
from numgemm.problems import OUT
from numgemm.product import Request

# Gathers (a, b, bias, out). All else that the call reads must be the same each time, and private.
Gatherer = Callable[[Any, Any, Any, Any], tuple[ProductCall, Request]]


class Shortcuts:
    def __init__(self, gather: Gatherer, out_dtype: DType | None = None) -> None:
        self._gather, self._out_dtype = gather, out_dtype
        self.known: dict[Hashable, Any] = {}

    def run(self, a: Any, b: Any, bias: Any, out: Any) -> Any:
        """The result, or None if the call must take the full path."""
        if type(a) is not ndarray:
            return None
        key: tuple[Any, ...]
        if type(b) is ndarray:
            data, key = b, (a.shape, a.strides, a.dtype, b.shape, b.strides, b.dtype)
        elif type(b) is PackedMatrix and b._scale is None and b._site.device == "cpu":
            data, key = b._data, (a.shape, a.strides, a.dtype, b._signature)
        else:
            return None
        if out is not None:
            if type(out) is not ndarray or not out.flags.writeable:
                return None
            if may_share_memory(out, a) or may_share_memory(out, data):
                return None
            key = (key, out.shape, out.strides, out.dtype)
        if bias is not None:
            if type(bias) is not ndarray or (out is not None and may_share_memory(out, bias)):
                return None
            key = (key, bias.shape, bias.strides, bias.dtype, None)
        found = self.known.get(key)
        if found is None:
            if len(self.known) >= MEMO_SIZE:
                self.known.clear()
            found = self.known[key] = self._learn(a, b, bias, out)
        if not found:
            return None
        launch, fixed, numbers, shape, dtype = found
        if out is None:
            out = empty(shape, dtype)
        launch((out, a, data, *fixed) if bias is None else (out, a, data, *fixed, bias), numbers)
        return out

    def _learn(self, a: Any, b: Any, bias: Any, out: Any) -> tuple[Any, ...]:
        arrays = [x for x in (a, b, bias, out) if type(x) is ndarray]
        if any(x.dtype not in SUPPORTED or not x.shape for x in arrays):
            return ()
        call, request = self._gather(a, b, bias, out)
        reads_values = (
            request.a.sums or request.b.sums or may_be_symmetric(request.a.values, request.b.values)
        )
        if call.site is not NUMPY or reads_values or any(s.kind == "accumulate" for s in request.stages):
            return ()
        described = None if out is None else engine.describe(OUT, out)
        result, launch, pack_numbers = product.prepare(NUMPY, request, described, self._out_dtype)
        fixed = tuple(call.arrays[2 : None if bias is None else -1])
        return (launch, fixed, pack_numbers(call.numbers), result.shape, result.dtype) if result.shape else ()
