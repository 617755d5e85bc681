"""The full path of `attention`."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from numgemm.calls.call import Call, home_of
from numgemm.core.cache import memoized
from numgemm.core.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, INT64, INTEGERS, DType, working_float
from numgemm.core.problems import Attention, AttentionForm
from numgemm.core.strides import MAX_ELEMENTS, Shape, Strides, broadcast, broadcasts_to, merge_axes, stretch
from numgemm.lowering.operands import Number, NumberPacker, Operand, fixed_number
from numgemm.lowering.program import Program, Work
from numgemm.lowering.results import destination

_LONGEST_HEAD = 2**30  # kernels keep whole heads in scratch, and count along them in 32 bits
_LEAST_NORMAL = {dtype: float(np.finfo(dtype).smallest_normal) for dtype in (FLOAT32, FLOAT64)}


class Request(NamedTuple):
    inputs: tuple[Operand, ...]  # q, k, v, and the mask if there is one
    causal: bool
    scale: Number | None
    out: Operand | None
    dtype: DType
    window: tuple[Number | None, ...] = ()
    softcap: Number | None = None
    sinks: Operand | None = None


def gather(
    out: Any,
    q: Any,
    k: Any,
    v: Any,
    mask: Any,
    causal: Any,
    scale: Any,
    window: Any,
    softcap: Any,
    sinks: Any,
    out_dtype: Any,
    device: Any,
) -> Call:
    """`causal` comes in a tuple, unless it is false."""
    if causal and not isinstance(causal[0], int | np.bool_ | np.integer):
        raise TypeError(f"causal must be True or False, not a {type(causal[0]).__name__}")
    call = Call(home_of(q), device)
    target, dtype = call.destination(out, out_dtype)
    inputs: tuple[Operand, ...] = _floats(call, "q", q), _floats(call, "k", k), _floats(call, "v", v)
    if mask is not None:
        inputs += (call.array("mask", mask),)
        if (kind := inputs[-1].dtype) != BOOL and kind not in FLOATS:
            raise TypeError(f"mask must be bool, where true means attend, or a float to add, not {kind}")
    factor, sides = _number(call, "scale", scale), () if window is None else _window(call, window)
    if cap := _number(call, "softcap", softcap):
        if cap.dtype == BOOL:
            raise TypeError("softcap must be a positive number or None, not a bool")
        _cap(call.numbers[cap.place], FLOAT64)
    if sinks is not None and (sinks := call.array("sinks", sinks)).dtype not in FLOATS:
        raise TypeError(f"sinks must hold floats, not {sinks.dtype}")
    dtype = inputs[0].dtype if dtype is None else dtype
    request = Request(inputs, bool(causal and causal[0]), factor, target, dtype, sides, cap, sinks)
    return call.ask(lower, request)


def _number(call: Call, name: str, value: Any) -> Number | None:
    if isinstance(value, int) and not isinstance(value, bool):
        return call.number(value, INT64, int)
    number = call.term(name, value)
    if isinstance(number, Operand):
        raise TypeError(f"{name} must be a number on the host, not an array of shape {call.shape(number)}")
    return number


def _window(call: Call, window: Any) -> tuple[Number | None, ...]:
    if not isinstance(window, tuple | list):
        raise TypeError(f"window must be a pair (left, right), not a {type(window).__name__}")
    if len(window) != 2:
        raise ValueError(f"window must be a pair (left, right), but has {len(window)} items")
    sides = tuple([_number(call, "a side of window", side) for side in window])
    for side in filter(None, sides):
        if side.dtype not in INTEGERS or side.dtype == BOOL:
            raise TypeError(f"window must hold integers or None, not {window}")
        _side(call.numbers[side.place])
    return sides if any(sides) else ()


def _side(keys: int) -> int:
    if keys < 0:
        raise ValueError(f"a side of window cannot be negative, as {keys} is: None leaves it open")
    return min(keys, MAX_ELEMENTS)


def _cap(softcap: float, working: DType, power: int = 1) -> float:
    """Both it and its inverse are kept normal. No cap beyond that range acts otherwise on sound scores."""
    if not 0 < softcap < math.inf:
        raise ValueError(f"softcap must be positive and finite, or None for no cap, not {softcap}")
    least = _LEAST_NORMAL[working]
    return float(min(max(softcap, least), 1 / least) ** power)


def _floats(call: Call, name: str, value: Any) -> Operand:
    operand = call.array(name, value)
    if operand.dtype not in FLOATS:
        raise TypeError(f"{name} must hold floats, not {operand.dtype}")
    if len(shape := call.shapes[-1]) < 2:
        raise ValueError(f"{name} must have at least 2 dimensions, but has the shape {shape}")
    return operand


def _outer_axes(q: Shape, k: Shape, v: Shape) -> tuple[Shape, int] | str:
    """From the operands' own, the result's axes before its rows and the count of groups. Or the fault."""
    groups = (k or v or (1,))[-1]
    heads = q[-1] if q else groups
    if k and v and k[-1] != v[-1]:
        return f"k has {k[-1]} heads and v has {v[-1]}"
    if heads and (not groups or heads % groups):
        return f"q's {heads} heads are no multiple of the {groups} of k and v"
    batch = broadcast(q[:-1], k[:-1])
    if batch is None or (batch := broadcast(batch, v[:-1])) is None:
        return "their batch axes do not broadcast"
    return (*batch, heads) if q or k or v else (), groups


def _sizes(q: Shape, k: Shape, v: Shape) -> tuple[Shape, int]:
    if q[-1] != k[-1]:
        found: tuple[Shape, int] | str = f"a query has {q[-1]} elements and a key has {k[-1]}"
    elif k[-2] != v[-2]:
        found = f"there are {k[-2]} keys and {v[-2]} values"
    else:
        found = _outer_axes(q[:-2], k[:-2], v[:-2])
    if isinstance(found, str):
        raise ValueError(f"q of shape {q}, k of shape {k} and v of shape {v} do not fit: {found}")
    return found


def lower(program: Program, request: Request) -> None:
    inputs, causal, scale, out, dtype, window, softcap, sinks = request
    q, k, v, *masks = [program.shapes[x.place] for x in inputs]
    (outer, groups), m, (n, d), e = _sizes(q, k, v), q[-2], k[-2:], v[-1]
    if masks and not broadcasts_to(masks[0], (*outer, m, n)):
        raise ValueError(f"mask of shape {masks[0]} does not broadcast to the scores, {(*outer, m, n)}")
    if sinks:
        if (shape := program.shapes[sinks.place]) != (wanted := outer[-1:] or (1,)):
            raise ValueError(f"sinks of shape {shape} must hold one score for each head, as {wanted} does")
        inputs += (sinks,)
    operands = destination(program, out, (*outer, m, e), dtype, None, inputs), *inputs
    if 0 in outer or not m or not e:
        return
    if max(d, e) > _LONGEST_HEAD:
        raise ValueError(
            f"q of shape {q} and v of shape {v} have heads of {max(d, e)} elements, and at most 2**30 are "
            f"allowed: check that the last axis of each is one head's"
        )
    rank, heads = max(len(outer), 1) + 2, outer[-1] // groups if outer else 1
    strides = [stretch(program.shapes[x.place], program.strides[x.place], rank) for x in operands]
    if sinks:
        strides[-1] = (*strides[-1][2:], 0, 0)
    batch, leading = _by_group((*outer[:-1], groups), heads, tuple([steps[:-2] for steps in strides]))
    dtypes = tuple([x.dtype for x in operands])
    form = AttentionForm(bool(masks), bool(sinks), bool(softcap), bool(window))
    working, packer = _arithmetic(dtypes, (scale, softcap, *window), form, int(d), program.inputs.has_float64)
    in_full = tuple([first + steps[-2:] for first, steps in zip(leading, strides, strict=True)])
    problem = Attention(batch, heads, m, n, d, e, working, dtypes, in_full, causal, form)
    program.work.append(Work(problem, operands, packer))


def _by_group(batch: Shape, heads: int, strides: tuple[Strides, ...]) -> tuple[Shape, list[Strides]]:
    """The batch with the groups merged into it, and each slot's strides along that and a group's heads."""
    out, q, k, v, *others = strides
    by_head = [out[-1], q[-1], 0, 0, *[steps[-1] for steps in others]]
    out, q, *others = [(*steps[:-1], steps[-1] * heads) for steps in (out, q, *others)]
    batch, merged = merge_axes(batch, [out, q, k, v, *others])
    return batch, [(*steps, step * (heads > 1)) for steps, step in zip(merged, by_head, strict=True)]


@memoized
def _arithmetic(
    dtypes: tuple[DType, ...],
    given: tuple[Number | None, ...],
    form: AttentionForm,
    d: int,
    has_float64: bool,
) -> tuple[DType, NumberPacker]:
    """The working type, and the packer of what is `given`: the scale, the cap and the window's sides."""
    working = working_float(FLOAT64 if FLOAT64 in dtypes[1:4] else FLOAT32, dtypes[0], has_float64)
    scale, softcap, *sides = given
    numbers = [(scale or fixed_number(max(d, 1) ** -0.5), working)]
    for power in (1, -1):
        convert = functools.partial(_cap, working=working, power=power)
        numbers.append((softcap._replace(convert=convert) if softcap else fixed_number(1.0), working))
    numbers += [(x._replace(convert=_side) if x else fixed_number(MAX_ELEMENTS), INT64) for x in sides]
    return working, NumberPacker(numbers[: form.numbers])
