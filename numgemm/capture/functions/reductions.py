"""Reductions over any axes, and their running forms."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numgemm.capture import operations
from numgemm.capture.dispatch import as_array, axes_of, axis_of, implements, value_of
from numgemm.capture.functions.creation import counting, filled
from numgemm.capture.functions.elementwise import astype, checked_mask, delivered
from numgemm.capture.functions.shapes import arranged, ravel
from numgemm.capture.recorder import Unsupported, current, working
from numgemm.capture.symbols import Array, holding, number, stretch, term_of
from numgemm.core.dtypes import BOOL, FLOAT64, FLOATS, INT64, UINT8, UINT64, DType
from numgemm.core.formula import MAXIMUM, MINIMUM, PRODUCT, SUM, Reduction
from numgemm.graph import views
from numgemm.graph.nodes import Node
from numgemm.graph.terms import apply, on_sizes
from numgemm.lowering import scans
from numgemm.lowering.fused.routines import Lowered
from numgemm.lowering.operands import Operand
from numgemm.lowering.program import Program

_MOST_SEARCHED = 64


def fold(reduction: Reduction, node: Node, axes: Sequence[int]) -> Node:
    """Where slabs may be needed, the first axis is folded apart, so that they can run along it."""
    recorder, moving = current(), sorted([axis for axis in axes if node.shape[axis] != 1])
    if len(moving) > 1 and len(moving) == len([x for x in node.shape if x != 1]) and _follows_a_sum(node):
        return recorder.fold(reduction, recorder.fold(reduction, node, moving[1:]), moving[:1])
    return recorder.fold(reduction, node, moving)


def _follows_a_sum(node: Node) -> bool:
    waiting = [node.base]
    for x in waiting:
        if x.op in ("fold", "call"):
            return True
        if x.is_map and len(waiting) < _MOST_SEARCHED:
            waiting += [y.base for y in x.arguments if len([n for n in y.base.shape if n != 1]) > 1]
    return False


def _finished(node: Node, dtype: DType, axes: Sequence[int], keepdims: Any, out: Any) -> Array:
    recorder = current()
    result = holding(recorder.cast(node, working(dtype)), dtype)
    if not keepdims:
        result = arranged(result, [axis for axis in range(len(node.shape)) if axis not in axes])
    return delivered(result._value, out, casting="unsafe")


def _masked(x: Array, where: Any, neutral: Any) -> Any:
    if where is True:
        return x
    mask = holding(stretch(current().convert(checked_mask(where), BOOL), x._shape), BOOL)
    return np.where(mask, x, filled((), neutral, x._dtype))


def _in_sum_type(x: Array, dtype: Any) -> tuple[Node, DType]:
    """Integers are added in 64 bits, and wrap to the result's type afterwards."""
    value = (x if dtype is None else astype(x, dtype))._value
    wide = value.dtype if value.dtype in FLOATS else UINT64 if value.dtype.kind == "u" else INT64
    return current().convert(value, wide), wide if dtype is None else value.dtype


def _total(
    reduction: Reduction,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = None,
    where: Any = True,
) -> Array:
    recorder, x = current(), as_array(a)
    node, result = _in_sum_type(_masked(x, where, reduction.start), dtype)
    total = fold(reduction, node, axes := axes_of(axis, len(x._shape)))
    if initial is not None:
        total = recorder.apply(
            reduction.combine, recorder.convert(astype(initial, result)._value, total.dtype), total
        )
    return _finished(total, result, axes, keepdims, out)


implements("sum")(functools.partial(_total, SUM))
implements("prod")(functools.partial(_total, PRODUCT))


def _as_floats(x: Array, given: Any) -> tuple[Node, DType]:
    usual = x._dtype if x._dtype in FLOATS else FLOAT64
    dtype = usual if given is None else operations.parse_type("dtype", given)
    if dtype not in FLOATS:
        raise Unsupported(f"it takes a mean or a variance with dtype={dtype}, which is no float")
    return current().convert(x._value, dtype), dtype


def _average(node: Node, axes: Sequence[int], where: Any, less: Any = None) -> Node:
    recorder, count = current(), views.count([node.shape[axis] for axis in axes])
    if where is not True:
        mask = stretch(recorder.convert(checked_mask(where), BOOL), node.shape)
        node = recorder.apply("select", mask, node, recorder.constant(0, node.dtype))
        divisor = recorder.cast(fold(SUM, recorder.cast(mask, INT64), axes), node.dtype)
        if less is not None:
            divisor = recorder.apply("sub", divisor, recorder.convert(value_of(less), node.dtype))
            divisor = recorder.apply("max", divisor, recorder.constant(0, node.dtype))
    elif less is None:
        divisor = recorder.number(count, node.dtype)
    elif isinstance(less, int | float) and type(less) is not Array:
        divisor = recorder.number(apply(max, term_of(number(count) - less), 0), node.dtype)
    else:
        divisor = recorder.convert(value_of(np.maximum(number(count) - less, 0)), node.dtype)
    return recorder.apply("div", fold(SUM, node, axes), divisor)


@implements("mean")
def mean(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: Any = False, *, where: Any = True
) -> Array:
    node, result = _as_floats(as_array(a), dtype)
    axes = axes_of(axis, len(node.shape))
    return _finished(_average(node, axes, where), result, axes, keepdims, out)


def _spread(
    finish: str | None,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = None,
    keepdims: Any = False,
    *,
    where: Any = True,
    correction: Any = None,
) -> Array:
    if correction is not None and ddof is not None and ddof != 0:
        raise ValueError("ddof and correction cannot both be given")
    recorder, (node, result) = current(), _as_floats(as_array(a), dtype)
    deviation = recorder.apply("sub", node, _average(node, axes := axes_of(axis, len(node.shape)), where))
    variance = _average(
        recorder.apply("mul", deviation, deviation), axes, where, ddof if correction is None else correction
    )
    return _finished(recorder.apply(finish, variance) if finish else variance, result, axes, keepdims, out)


implements("var")(functools.partial(_spread, None))
implements("std")(functools.partial(_spread, "sqrt"))


@on_sizes
def _require_elements(size: int) -> int:
    if size == 0:
        raise ValueError("an axis is empty, so it has no max or min")
    return size


def _comparable(x: Array, axes: Sequence[int]) -> Node:
    for axis in axes:
        current().check(_require_elements, x._shape[axis])
    return current().convert(x._value, UINT8 if x._dtype == BOOL else x._dtype)


def _extreme(
    reduction: Reduction,
    a: Any,
    axis: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = None,
    where: Any = True,
) -> Array:
    recorder, x = current(), as_array(a)
    if where is not True and initial is None:
        raise ValueError("a max or min with where= needs initial=")
    axes = axes_of(axis, len(x._shape))
    found = fold(reduction, _comparable(_masked(x, where, initial), axes if initial is None else ()), axes)
    if initial is not None:
        found = recorder.apply(reduction.combine, found, _comparable(astype(initial, x._dtype), ()))
    return _finished(found, x._dtype, axes, keepdims, out)


implements("max", "amax")(functools.partial(_extreme, MAXIMUM))
implements("min", "amin")(functools.partial(_extreme, MINIMUM))


def _place_of(
    reduction: Reduction, a: Any, axis: Any = None, out: Any = None, *, keepdims: Any = False
) -> Array:
    recorder, given = current(), as_array(a)
    if axis is None and len(given._shape) > 1 and given._node.base.op not in ("input", "own", "reshape"):
        # A reshape would store it all, so its rows compete first.
        row = _place_of(reduction, _extreme(reduction, given, -1))
        flat: Any = row * number(given._shape[-1]) + np.take(_place_of(reduction, given, -1), row)
        return delivered(
            (flat[(None,) * len(given._shape)] if keepdims else flat)._value, out, casting="unsafe"
        )
    x = ravel(given) if axis is None or not given._shape else given
    own = axis_of(axis or 0, rank := len(x._shape))
    node = _comparable(x, [own])
    wins = recorder.test("eq", node, fold(reduction, node, [own]))
    if x._dtype in FLOATS:  # A row with a NaN has it as its extreme, which equals nothing.
        wins = recorder.apply("bitwise_or", wins, recorder.test("ne", node, node))
    places = arranged(counting(x._shape[own]), [0, *[None] * (rank - own - 1)])._node
    first = fold(MINIMUM, recorder.apply("select", wins, places, recorder.constant(2**62, INT64)), [own])
    if x is not given and keepdims:
        first = recorder.view(first, (1,) * len(given._shape), (views.FIRST,))
    return _finished(first, INT64, [own], keepdims, out)


implements("argmax")(functools.partial(_place_of, MAXIMUM))
implements("argmin")(functools.partial(_place_of, MINIMUM))


def _truth(
    reduction: Reduction,
    a: Any,
    axis: Any = None,
    out: Any = None,
    keepdims: Any = False,
    *,
    where: Any = True,
) -> Array:
    recorder, x = current(), _masked(astype(a, BOOL), where, reduction is MINIMUM)
    axes = axes_of(axis, len(x._shape))
    return _finished(fold(reduction, recorder.cast(x._node, UINT8), axes), BOOL, axes, keepdims, out)


implements("any")(functools.partial(_truth, MAXIMUM))
implements("all")(functools.partial(_truth, MINIMUM))


def _cumulate(program: Program, source: Operand, axis: int, reduction: Reduction) -> None:
    program.results.append(target := program.new(program.shape(source), source.dtype))
    scans.cumulate(program, target, source, axis, reduction)


def _running(reduction: Reduction) -> Callable[..., Array]:
    def running(a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Array:
        x = ravel(a) if axis is None or not np.ndim(a) else as_array(a)
        node, result = _in_sum_type(
            x, x._dtype if dtype is None and reduction in (MAXIMUM, MINIMUM) else dtype
        )
        routine = Lowered("scan", _cumulate, axis_of(axis or 0, len(x._shape)), reduction)
        return _finished(current().call(routine, node.dtype, node.shape, node), result, (), True, out)

    return running


for _name, _reduction in (
    ("cumsum", SUM),
    ("cumprod", PRODUCT),
    ("maximum.accumulate", MAXIMUM),
    ("minimum.accumulate", MINIMUM),
):
    implements(_name)(_running(_reduction))
