"""The full path of `sum`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from numgemm.calls.call import Call, Held, describe_result, view
from numgemm.core.arrays import restride
from numgemm.core.cache import memoized
from numgemm.core.dtypes import DType
from numgemm.core.site import Site
from numgemm.lowering import elementwise as engine
from numgemm.lowering.layout import Layout
from numgemm.lowering.operands import Argument, Operand, Prepared, Recipe
from numgemm.ops.elementwise import ElementwiseCall, check_python_integers, read_scaled, sum_types

# One pass of `sum` reads at most this many arrays, which bounds a kernel's size and its arguments.
_SUM_WIDTH = 16


class _Sum(NamedTuple):
    operands: tuple[Argument, ...]
    scales: tuple[Argument | None, ...]
    working: DType
    default: DType
    layout: Layout | None


def run(arrays: Any, scales: Any, out_dtype: Any, out: Any, device: Any) -> tuple[Call, Any]:
    if not isinstance(arrays, Sequence) or isinstance(arrays, str | bytes):
        kind = type(arrays).__name__
        raise TypeError(
            f"arrays must be a list of arrays, not a {kind}: to add one array's elements, use np.sum"
        )
    if not arrays:
        raise ValueError("arrays must hold at least one array, but is empty")
    factors = _list_scales(scales, len(arrays))
    call = ElementwiseCall(arrays, out, device)
    named = {f"arrays[{i}]": call.operand(f"arrays[{i}]", x) for i, x in enumerate(arrays)}
    operands = tuple(named.values())
    call.shape = operands[0].shape
    for name, operand in named.items():
        if operand.shape != call.shape:
            raise ValueError(f"{name} has the shape {operand.shape}, but arrays[0] has {call.shape}")
    check_python_integers(call, named, "add")
    described = tuple(call.scale(f"scales[{i}]", factor) for i, factor in enumerate(factors))
    types = sum_types(operands, scales is not None, call.asked_type(out_dtype), call.site.has_float64)
    request = _Sum(operands, described, *types, call.layout)
    if len(operands) > _SUM_WIDTH:
        request = _renumber(call, call, _add_first_terms(call, request))
    return call, call.finish(_prepare_sum, request, out_dtype)


def _list_scales(scales: Any, count: int) -> Sequence[Any]:
    if scales is None:
        return [None] * count
    if not isinstance(scales, list | tuple):
        site, array = view("scales", scales)
        if len(array.shape) != 1:
            raise ValueError(f"scales must hold one number for each array, but has the shape {array.shape}")
        step = array.strides[0]
        scales = [Held(site, restride(array, (1,), (step,), i * step)) for i in range(array.shape[0])]
    if len(scales) != count:
        raise ValueError(f"scales holds {len(scales)} numbers for {count} arrays")
    if any(scale is None for scale in scales):
        raise TypeError(f"scales must hold numbers, not None: {scales}")
    return scales


def _add_first_terms(call: Call, request: _Sum) -> _Sum:
    """Replace all but the last terms by their sum, which stays in the working type."""
    operands, scales = request.operands[:1], request.scales[:1]
    slot = call.add(call.site.empty((0,), request.working)).slot  # holds one partial sum at a time
    for start in range(1, len(request.operands), _SUM_WIDTH - 1):
        taken = slice(start, start + _SUM_WIDTH - 1)
        part = request._replace(
            operands=operands + request.operands[taken], scales=scales + request.scales[taken]
        )
        if taken.stop < len(request.operands):
            inner = Call(call.site)
            prepared = _prepare_sum(call.site, _renumber(call, inner, part), None, request.working)
            call.arrays[slot - 1] = inner.compute(prepared)
            operands, scales = (prepared.result._replace(slot=slot),), (None,)
    return part


def _renumber(source: Call, target: Call, request: _Sum) -> _Sum:
    """Make the request's arrays and numbers the only ones that `target` has."""
    arrays, numbers, exclusive = source.arrays, source.numbers, source.exclusive
    target.arrays, target.numbers, target.exclusive = [], [], set()

    def carry(x: Any) -> Any:
        if not isinstance(x, Operand):
            return x and target.number(numbers[x.slot], x.dtype, x.weak)
        slot = target.add(arrays[x.slot - 1]).slot
        target.exclusive.update([slot] if x.slot in exclusive else [])
        return x._replace(slot=slot)

    return request._replace(
        operands=tuple(map(carry, request.operands)), scales=tuple(map(carry, request.scales))
    )


@memoized
def _prepare_sum(site: Site, request: _Sum, out: Operand | None, dtype: DType | None) -> Prepared:
    result = describe_result(request.operands[0].shape, request.default, out, dtype, request.layout)
    recipe = Recipe()
    terms = (
        read_scaled(recipe, *pair, request.working)
        for pair in zip(request.operands, request.scales, strict=True)
    )
    return engine.prepare(
        site, result, recipe, functools.reduce(functools.partial(recipe.apply, "add"), terms)
    )
