"""Quantising as one formula over rows: a slice's range, then its scale and zero point, then the values."""

from __future__ import annotations

import math
from typing import Literal

from numgemm.core.cache import memoized
from numgemm.core.dtypes import ELEMENTS, FLOAT32, FLOAT64, UINT8, DType, largest, promote
from numgemm.core.formula import Reduction
from numgemm.core.strides import Shape, grouped_shape, merge_axes
from numgemm.lowering import elementwise, rows
from numgemm.lowering.groups import split_groups
from numgemm.lowering.operands import BoundFormula, Operand, Recipe, Slots
from numgemm.lowering.program import Program

Per = Literal["tensor", "row", "column"]

# How far a slice reaches from 0.
_ABOVE, _BELOW = Reduction("max", 0.0), Reduction("min", 0.0)


def quantize(
    program: Program, x: Operand, dtype: DType, per: Per, group_size: int | None = None
) -> list[Operand]:
    """New arrays: the values, the scales, and the zero points of an unsigned type."""
    shape = program.shape(x)
    slices = _scale_shape(shape, per, group_size)
    values = program.new(shape, dtype)
    terms = [program.new(slices, FLOAT32)] + ([] if _is_signed(dtype) else [program.new(slices, UINT8)])
    if per == "tensor":
        parts, axis = [[*_flattened(program, values, x), *terms]], -1
    else:
        parts = list(split_groups(program, group_size, [values, x], terms))
        axis = -2 if per == "column" and len(shape) > 1 else -1
    for target, source, *found in parts:
        rows.store(program, program.shape(source), [target, *found], _formula(source, dtype), axis)
    return [values, *terms]


def _is_signed(dtype: DType) -> bool:
    return ELEMENTS[dtype].kind != "unsigned"


def _flattened(program: Program, values: Operand, x: Operand) -> list[Operand]:
    """Both as one row. An `x` whose elements no single stride reaches in order is copied first."""
    shape = program.shape(x)
    sizes, (strides,) = merge_axes(shape, [program.strides[x.place]])
    if len(sizes) > 1:
        x, strides = elementwise.copy(program, x, program.new(shape, x.dtype)), (x.dtype.itemsize,)
    flat = (math.prod(shape),)
    return [program.view(values, flat, (values.dtype.itemsize,)), program.view(x, flat, strides or (0,))]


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
def _formula(source: Operand, dtype: DType) -> BoundFormula:
    recipe = Recipe(Slots(results=2 if _is_signed(dtype) else 3))
    return recipe.fused_rows(*[(x, recipe.dtype(x)) for x in quantized_terms(recipe, source, dtype)])


def quantized_terms(recipe: Recipe, source: Operand, dtype: DType) -> list[int]:
    """A row's values, its scale, and the zero point of an unsigned type."""
    x, is_signed = recipe.read(source, FLOAT32), _is_signed(dtype)
    if is_signed:
        reaches = [recipe.reduce(_ABOVE, recipe.apply("abs", x))]
    else:
        reaches = [recipe.apply("abs", recipe.reduce(side, x)) for side in (_BELOW, _ABOVE)]
    scale = _scale(recipe, reaches, largest(dtype))
    working = FLOAT64 if promote(source.dtype, FLOAT32) == FLOAT64 else FLOAT32
    values = recipe.apply("div", recipe.read(source, working), recipe.cast(scale, working))
    if is_signed:
        return [recipe.store(values, dtype), scale]
    zero_point = recipe.store(recipe.apply("div", reaches[0], scale), UINT8)
    values = recipe.apply("add", values, recipe.cast(zero_point, working))
    return [recipe.store(values, dtype), scale, zero_point]


def _scale(recipe: Recipe, reaches: list[int], steps: float) -> int:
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
