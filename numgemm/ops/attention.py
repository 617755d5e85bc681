"""The full path of `attention`."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from numgemm.calls.call import Call, home_of
from numgemm.core.cache import memoized
from numgemm.core.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, DType, working_float
from numgemm.core.problems import Attention
from numgemm.core.strides import Shape, Strides, broadcast, broadcasts_to, merge_axes, stretch
from numgemm.lowering.operands import Number, NumberPacker, Operand, fixed_number
from numgemm.lowering.program import Program, Work
from numgemm.lowering.results import destination

_LONGEST_HEAD = 2**30  # kernels keep whole heads in scratch, and count along them in 32 bits


class Request(NamedTuple):
    inputs: tuple[Operand, ...]  # q, k, v, and the mask if there is one
    causal: bool
    scale: Number | None
    out: Operand | None
    dtype: DType


def gather(
    out: Any, q: Any, k: Any, v: Any, mask: Any, causal: Any, scale: Any, out_dtype: Any, device: Any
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
    factor = call.term("scale", scale)
    if isinstance(factor, Operand):
        raise TypeError(f"scale must be a number on the host, not an array of shape {call.shape(factor)}")
    dtype = inputs[0].dtype if dtype is None else dtype
    return call.ask(lower, Request(inputs, bool(causal and causal[0]), factor, target, dtype))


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
    inputs, causal, scale, out, dtype = request
    q, k, v, *masks = [program.shapes[x.place] for x in inputs]
    (outer, groups), m, (n, d), e = _sizes(q, k, v), q[-2], k[-2:], v[-1]
    if masks and not broadcasts_to(masks[0], (*outer, m, n)):
        raise ValueError(f"mask of shape {masks[0]} does not broadcast to the scores, {(*outer, m, n)}")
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
    batch, leading = _by_group((*outer[:-1], groups), heads, tuple([steps[:-2] for steps in strides]))
    dtypes = tuple([x.dtype for x in operands])
    working, packer = _arithmetic(dtypes, scale, int(d), program.inputs.has_float64)
    in_full = tuple([first + steps[-2:] for first, steps in zip(leading, strides, strict=True)])
    problem = Attention(batch, heads, m, n, d, e, working, dtypes, in_full, causal)
    program.work.append(Work(problem, operands, packer))


def _by_group(batch: Shape, heads: int, strides: tuple[Strides, ...]) -> tuple[Shape, list[Strides]]:
    """The batch with the groups merged into it, and each slot's strides along that and a group's heads."""
    out, q, k, v, *mask = strides
    by_head = [out[-1], q[-1], 0, 0, *[steps[-1] for steps in mask]]
    out, q, *mask = [(*steps[:-1], steps[-1] * heads) for steps in (out, q, *mask)]
    batch, merged = merge_axes(batch, [out, q, k, v, *mask])
    return batch, [(*steps, step * (heads > 1)) for steps, step in zip(merged, by_head, strict=True)]


@memoized
def _arithmetic(
    dtypes: tuple[DType, ...], scale: Number | None, d: int, has_float64: bool
) -> tuple[DType, NumberPacker]:
    """The working type, and the packer of the scale."""
    working = working_float(FLOAT64 if FLOAT64 in dtypes[1:4] else FLOAT32, dtypes[0], has_float64)
    return working, NumberPacker([(scale or fixed_number(max(d, 1) ** -0.5), working)])
