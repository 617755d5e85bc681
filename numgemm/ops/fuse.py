"""The full path of a fused function."""

from __future__ import annotations

import inspect
import itertools
import sys
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from numgemm.calls import fusing
from numgemm.calls.call import Call, view_to_write
from numgemm.calls.fusing import Kind, Traced
from numgemm.calls.labels import is_labelled
from numgemm.core.arrays import Array, address, may_overlap
from numgemm.core.dtypes import DType
from numgemm.lowering import fusion
from numgemm.lowering.operands import Argument, Number, Operand
from numgemm.lowering.program import Program
from numgemm.ops import pairing
from numgemm.ops.elementwise import first_home

_OPTIONS = ("out", "out_dtype", "device")


class Traces:
    """A user's function, and its trace for each combination of types and ranks so far."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._made: dict[Hashable, Traced] = {}
        self._signature = None if isinstance(function, np.ufunc) else inspect.signature(function)
        for name, parameter in self._signature.parameters.items() if self._signature else ():
            if name in _OPTIONS and parameter.kind is not parameter.POSITIONAL_ONLY:
                raise TypeError(f"fuse adds the keyword {name} itself: rename the function's parameter")

    def find(self, kinds: Sequence[Kind | None], names: Sequence[str]) -> tuple[Traced, list[int]]:
        """The trace, and where each of its arguments is among the call's. The last of those have `names`."""
        count = len(kinds) - len(names)
        positional, named = tuple(range(count)), dict(zip(names, itertools.count(count)))
        if self._signature and names:
            bound = self._signature.bind(*positional, **named)
            positional, named = bound.args, bound.kwargs
        order = [*positional, *named.values()]
        key = tuple([kinds[i] for i in order]), tuple(named)
        if key not in self._made:
            self._made.setdefault(key, fusing.trace(self.function, *key))
        return self._made[key], order

    def gather(self, out: Any, out_dtype: Any, device: Any, names: Sequence[str], *values: Any) -> Any:
        if fusing.is_traced(values):
            return fusing.inline(
                self.function, values, names, out_dtype, out is not None or device is not None
            )
        call = Call(first_home([x for x in values if x is not None]), device)
        outs = _gather_outs(call, out, out_dtype)
        arguments = gather_arguments(call, names, values)
        traced, order = self.find([kind_of(call, x) for x in arguments], names)
        check_labels(traced, order, names, values)
        captured = [call.argument("an array that it closes over", x, from_host=True) for x in traced.captured]

        count = len(traced.trace.results)
        if out is not None and isinstance(out, tuple) != (traced.container is not None):
            wanted = "an array" if traced.container is None else f"a tuple of {count} arrays"
            raise TypeError(f"out must be {wanted}, as the function's result is, not a {type(out).__name__}")
        if outs and len(outs) != count:
            raise ValueError(f"out has {len(outs)} arrays, but there are {count} results")
        outs = outs or [None] * count
        if traced.container is not None:
            call.wrap = traced.collect if out is None else _beside(out, traced)
            call.repeatable &= out is None or None not in outs
        dtypes = result_types(call, traced, out_dtype, outs)
        ordered = (*[arguments[i] for i in order], *captured)
        return call.ask(_lower, fusion.Request(traced.trace, ordered, tuple(outs), dtypes))


def label(index: int, names: Sequence[str], count: int) -> str:
    return names[index - count] if index >= count - len(names) else f"argument {index + 1}"


def check_labels(traced: Traced, order: Sequence[int], names: Sequence[str], values: Sequence[Any]) -> None:
    if "pandas" in sys.modules and any(map(is_labelled, pairing.foreign_operands(values))):
        shown = [label(i, names, len(values)) for i in order]
        pairing.check_fused(traced.trace, shown, [values[i] for i in order])


def gather_arguments(call: Call, names: Sequence[str], values: Sequence[Any]) -> list[Argument | None]:
    return [
        None if x is None else call.argument(label(i, names, len(values)), x) for i, x in enumerate(values)
    ]


def kind_of(call: Call, x: Argument | None) -> Kind | None:
    if isinstance(x, Number):  # an integer's own type follows its value
        return Kind(np.dtype(x.weak) if x.weak else x.dtype, None, x.weak)
    return None if x is None else Kind(x.dtype, len(call.shape(x)))


def result_types(
    call: Call, traced: Traced, out_dtype: Any, outs: Sequence[Operand | None]
) -> tuple[DType, ...]:
    wanted = [call.destination(None, x)[1] for x in fusing.for_each_result(out_dtype, len(outs))]
    return tuple(
        out.dtype if out is not None else result.dtype if dtype is None else dtype
        for out, dtype, result in zip(outs, wanted, traced.trace.results, strict=True)
    )


def _beside(out: tuple[Any, ...], traced: Traced) -> Callable[..., Any] | None:
    """New results take the places of None in `out`."""

    def collect(*new: Any) -> Any:
        rest = iter(new)
        return traced.collect(*[next(rest) if x is None else x for x in out])

    return collect if any(x is None for x in out) else None


def _gather_outs(call: Call, out: Any, out_dtype: Any) -> list[Operand | None]:
    if out is None:
        return []
    if not isinstance(out, tuple):
        return [call.destination(out, *fusing.for_each_result(out_dtype, 1))[0]]
    if not out:
        raise ValueError("out is an empty tuple")
    outs = [
        call.destination(*pair)[0]
        for pair in zip(out, fusing.for_each_result(out_dtype, len(out)), strict=True)
    ]
    targets = [(place, *view_to_write("out", x)) for place, x in enumerate(out) if x is not None]
    for (i, site, x), (j, other_site, y) in itertools.combinations(targets, 2):
        if site.device == other_site.device and may_overlap(x, y):
            if np.shares_memory(_footprint(x), _footprint(y)):
                raise ValueError(f"out[{i}] and out[{j}] overlap each other")
            call.repeatable = False  # a repeat's key does not say how they interleave
    return outs


def _footprint(x: Array) -> Any:
    """An array at the same addresses, which must never be read."""
    described = {"shape": x.shape, "strides": x.strides, "typestr": f"|V{x.dtype.itemsize}"}
    return np.asarray(types.SimpleNamespace(__array_interface__=described | {"data": (address(x), True)}))


def _lower(program: Program, request: fusion.Request) -> None:
    overlaps = tuple([x for x in program.inputs.overlaps if x.operand not in request.outs])
    program.inputs = program.inputs._replace(overlaps=overlaps)  # the outs were found to share no byte
    fusion.lower(program, request)
