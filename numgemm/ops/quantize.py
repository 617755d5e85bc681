"""`quantize`: finds each slice's range, then its scale and zero point, then the values."""

from __future__ import annotations

import functools
from typing import Any, Literal

from numgemm.calls.call import Call, home_of
from numgemm.containers.quantized import grouped_shape, split_groups, unchecked
from numgemm.core.cache import memoized
from numgemm.core.dtypes import (
    FLOAT32,
    FLOAT64,
    INT4,
    INT8,
    NIBBLES,
    SIGNED,
    UINT4,
    UINT8,
    DType,
    parse,
    promote,
    value_range,
)
from numgemm.core.strides import Shape, as_index, stretch
from numgemm.lowering import elementwise
from numgemm.lowering.operands import Fused, Operand, Recipe
from numgemm.lowering.program import Program

Per = Literal["tensor", "row", "column"]

# How far a slice reaches from 0: either way, downward, and upward.
_REACHES = ("size", "below", "above")


def gather(out: None, x: Any, dtype: Any, per: Per, group_size: Any, device: Any) -> Call:
    target = parse("dtype", dtype)
    if target not in (INT8, UINT8, INT4, UINT4):
        raise TypeError(f"dtype must be int8, uint8, int4 or uint4, not {target}")
    if not isinstance(per, str) or per not in ("tensor", "row", "column"):
        raise ValueError(f"per must be 'tensor', 'row' or 'column', not {per!r}")
    group_size = None if group_size is None else as_index("group_size", group_size[0], least=1)
    call = Call(home_of(x), device)
    if (source := call.array("x", x)).dtype in NIBBLES:
        raise TypeError(f"x cannot be {source.dtype}: 4-bit types are for weights only")
    call.wrap = functools.partial(unchecked, group_size)
    return call.ask(_lower, (source, target, per, group_size))


def _lower(program: Program, request: tuple[Operand, DType, Per, int | None]) -> None:
    source, target, per, group_size = request
    slices = _scale_shape(program.shape(source), per, group_size)

    def run(step: str, per_element: list[Operand], per_slice: list[Operand]) -> None:
        for operands in split_groups(program, group_size if per_element else None, per_element, per_slice):
            out, *inputs = operands[::-1] if step in _REACHES else operands  # a reach writes to its slice
            if step in _REACHES:
                shape = program.shape(inputs[0])
                out = program.view(
                    out, shape, stretch(program.shape(out), program.strides[out.place], len(shape))
                )
            elementwise.store(program, out, _formula(step, target, out.dtype, *inputs), step in _REACHES)

    reaches = []
    for step in _REACHES[:1] if target in SIGNED else _REACHES[1:]:
        reaches.append(elementwise.fill(program, program.new(slices, FLOAT32), 0))
        run(step, [source], reaches[-1:])
    terms = [program.new(slices, FLOAT32)]
    run("scale", [], terms + reaches)
    if target not in SIGNED:
        terms.append(program.new(slices, UINT8))
        run("zero point", [], [terms[1], reaches[0], terms[0]])
    program.results += [program.new(program.shape(source), target), *terms]
    run("values", [program.results[0], source], terms)


def _scale_shape(shape: Shape, per: Per, group_size: int | None) -> Shape:
    if group_size is not None:
        if per != "column":
            raise ValueError(f"group_size={group_size} needs per='column', not per={per!r}")
        return grouped_shape(shape, group_size)
    if per == "tensor":
        return ()
    if not shape:
        raise ValueError(f"per={per!r} needs an x with at least one dimension, not the shape {shape}")
    return (*shape[:-1], 1) if per == "row" or len(shape) == 1 else (*shape[:-2], 1, shape[-1])


@memoized
def _formula(step: str, target: DType, stored: DType, *inputs: Operand) -> Fused:
    recipe = Recipe()
    dtype = FLOAT64 if step == "values" and promote(inputs[0].dtype, FLOAT32) == FLOAT64 else FLOAT32
    x, *others = (recipe.read(operand, dtype) for operand in inputs)
    if step in _REACHES:
        if step != "size":
            x = recipe.apply("min" if step == "below" else "max", x, recipe.constant(0, dtype))
        return recipe.fused(recipe.apply("abs", x), stored)
    if step == "scale":
        return recipe.fused(_scale(recipe, [x, *others], value_range(target)[1]), stored)
    x = recipe.apply("div", x, others[0])
    return recipe.fused(recipe.apply("add", x, others[1]) if others[1:] else x, stored)


def _scale(recipe: Recipe, reaches: list[int], steps: int) -> int:
    def constant(value: float) -> int:
        return recipe.constant(value, FLOAT32)

    def finite_or(x: int, otherwise: int) -> int:
        return recipe.apply("select", recipe.test("lt", x, constant(float("inf"))), x, otherwise)

    shares = [recipe.apply("div", reach, constant(steps)) for reach in reaches]
    scale = shares[0]
    if len(reaches) == 2:  # their sum can overflow although the scale does not
        whole = recipe.apply("div", recipe.apply("add", *reaches), constant(steps))
        scale = finite_or(whole, recipe.apply("add", *shares))
    scale = finite_or(scale, constant(float("nan")))
    return recipe.apply("select", recipe.test("eq", scale, constant(0)), constant(1), scale)
