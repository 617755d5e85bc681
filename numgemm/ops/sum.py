"""The full path of `sum`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from numgemm.calls.call import Call
from numgemm.containers.blocked import in_layout
from numgemm.core.cache import memoized
from numgemm.core.dtypes import DType
from numgemm.lowering import elementwise
from numgemm.lowering.layout import Layout
from numgemm.lowering.operands import Argument, BoundFormula, Operand, Recipe
from numgemm.lowering.program import Program
from numgemm.lowering.results import destination
from numgemm.ops.elementwise import ElementwiseCall, check_python_integers, read_scaled, sum_types

# One launch reads at most this many arrays, which bounds a kernel's size and its arguments.
_SUM_WIDTH = 16

Term = tuple[Argument, Argument | None]  # an array and its scale


class _Request(NamedTuple):
    operands: tuple[Argument, ...]
    scales: tuple[Argument | None, ...] | Operand  # or one array of them all
    working: DType
    dtype: DType
    out: Operand | None
    layout: Layout | None


def check_list(arrays: Any) -> None:
    if not isinstance(arrays, Sequence) or isinstance(arrays, str | bytes):
        kind = type(arrays).__name__
        raise TypeError(
            f"arrays must be a list of arrays, not a {kind}: to add one array's elements, use np.sum"
        )
    if not arrays:
        raise ValueError("arrays must hold at least one array, but is empty")


def gather(out: Any, arrays: Any, scales: Any, out_dtype: Any, device: Any) -> Call:
    check_list(arrays)
    call = ElementwiseCall(arrays, out, out_dtype, device)
    named = {f"arrays[{i}]": call.operand(f"arrays[{i}]", x) for i, x in enumerate(arrays)}
    operands = tuple(named.values())
    shape = call.shape(operands[0])
    for name, operand in named.items():
        if call.shape(operand) != shape:
            raise ValueError(f"{name} has the shape {call.shape(operand)}, but arrays[0] has {shape}")
    check_python_integers(call, named, "add")
    factors = _gather_scales(call, scales, len(operands))
    call.wrap_as_leader(shape)
    working, default = sum_types(operands, scales is not None, call.dtype, call.site.has_float64)
    dtype = default if call.dtype is None else call.dtype
    return call.ask(_lower, _Request(operands, factors, working, dtype, call.out, call.layout))


def _gather_scales(call: ElementwiseCall, scales: Any, count: int) -> tuple[Argument | None, ...] | Operand:
    if scales is None:
        return (None,) * count
    whole = None if isinstance(scales, list | tuple) else call.term("scales", scales)
    if whole is not None and len(call.shape(whole)) != 1:
        raise ValueError(f"scales must hold one number for each array, but has the shape {call.shape(whole)}")
    if (given := len(scales) if whole is None else call.shape(whole)[0]) != count:
        raise ValueError(f"scales holds {given} numbers for {count} arrays")
    if isinstance(whole, Operand):
        return whole
    if any(scale is None for scale in scales):
        raise TypeError(f"scales must hold numbers, not None: {scales}")
    return tuple(call.scale(f"scales[{i}]", scale) for i, scale in enumerate(scales))


def _lower(program: Program, request: _Request) -> None:
    operands, scales, working, dtype, out, layout = request
    shape, exclusive = program.shape(operands[0]), [scales]
    result = destination(program, out, shape, dtype, layout if out is None else out.layout, exclusive)
    if isinstance(scales, Operand):
        (step,) = program.strides[scales.place]
        scales = tuple(program.view(scales, (), (), i * step) for i in range(len(operands)))
    first, *rest = zip((in_layout(program, x, layout) for x in operands), scales, strict=True)
    # The first terms are added in an array of the working type.
    starts = range(0, max(len(rest), 1), _SUM_WIDTH - 1)
    partial = program.new(shape, working, layout) if len(starts) > 1 else result
    for start in starts:
        target, terms = (
            result if start == starts[-1] else partial,
            (first, *rest[start : start + _SUM_WIDTH - 1]),
        )
        build = _formula if start == 0 else _formula.__wrapped__  # type: ignore[attr-defined]
        elementwise.store(program, target, build(terms, working, target.dtype))
        first = partial, None


@memoized
def _formula(terms: tuple[Term, ...], working: DType, dtype: DType) -> BoundFormula:
    recipe = Recipe()
    scaled = (read_scaled(recipe, *term, working) for term in terms)
    return recipe.fused(functools.reduce(functools.partial(recipe.apply, "add"), scaled), dtype)
