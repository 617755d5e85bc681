"""Quantising as one formula over rows: a slice's range, then its scale and zero point, then the values."""

from __future__ import annotations

import functools
import math
from typing import Literal

from numgemm.core.cache import memoized
from numgemm.core.dtypes import ELEMENTS, FLOAT32, FLOAT64, UINT8, DType, largest, promote
from numgemm.core.formula import Reduction
from numgemm.core.strides import Shape, grouped_shape, merge_axes
from numgemm.lowering import elementwise, rows
from numgemm.lowering.groups import split_groups
from numgemm.lowering.operands import Argument, BoundFormula, Operand, Recipe, Slots
from numgemm.lowering.program import Program

Per = Literal["tensor", "row", "column"]

# How far a slice reaches from 0.
_ABOVE, _BELOW = Reduction("max", 0.0), Reduction("min", 0.0)

# Between these reaches, the scale for any type is a normal float32, and sums of its multiples are finite.
_FLOAT32_REACHES = 2.0**-100, 2.0**100


def quantize(
    program: Program, x: Operand, dtype: DType, per: Per, group_size: int | None = None
) -> list[Operand]:
    """New arrays: the values, the scales, and the zero points of an unsigned type."""
    shape = program.shape(x)
    slices = _scale_shape(shape, per, group_size)
    values = program.new(shape, dtype)
    terms = [program.new(slices, scale_type(x.dtype))] + (
        [] if _is_signed(dtype) else [program.new(slices, UINT8)]
    )
    if per == "tensor":
        parts, axis = [[*_flattened(program, values, x), *terms]], -1
    else:
        parts = list(split_groups(program, group_size, [values, x], terms))
        axis = -2 if per == "column" and len(shape) > 1 else -1
    for target, source, *found in parts:
        rows.store(program, program.shape(source), [target, *found], _formula(source, dtype), axis)
    return [values, *terms]


def scale_type(source: DType) -> DType:
    """float64 values may need a scale that float32 cannot hold. Any other scale is a float32 number still."""
    return FLOAT64 if source == FLOAT64 else FLOAT32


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


def quantized_terms(recipe: Recipe, source: Operand, dtype: DType, unit: Argument | None = None) -> list[int]:
    """A row's values, its scale in `unit`s, and the zero point of an unsigned type."""

    def read(wanted: DType) -> int:
        return recipe.fold(recipe.read(source, wanted), [("div", unit)])

    x, is_signed = read(scale_type(source.dtype)), _is_signed(dtype)
    if is_signed:
        reaches = [recipe.reduce(_ABOVE, recipe.apply("abs", x))]
    else:
        reaches = [recipe.apply("abs", recipe.reduce(side, x)) for side in (_BELOW, _ABOVE)]
    narrow = [recipe.cast(reach, FLOAT32) for reach in reaches]
    scale = _scale(recipe, narrow, largest(dtype))
    zero_point = None if is_signed else recipe.store(recipe.apply("div", narrow[0], scale), UINT8)
    if source.dtype == FLOAT64:
        is_far = _is_beyond_float32(recipe, functools.reduce(functools.partial(recipe.apply, "max"), reaches))
        wide = _scale(recipe, reaches, largest(dtype))
        scale = recipe.apply("select", is_far, wide, recipe.cast(scale, FLOAT64))
        if zero_point is not None:
            far_point = recipe.store(recipe.apply("div", reaches[0], wide), UINT8)
            zero_point = recipe.apply("select", is_far, far_point, zero_point)
    working = FLOAT64 if promote(source.dtype, FLOAT32) == FLOAT64 else FLOAT32
    values = recipe.apply("div", read(working), recipe.cast(scale, working))
    if zero_point is None:
        return [recipe.store(values, dtype), scale]
    values = recipe.apply("add", values, recipe.cast(zero_point, working))
    return [recipe.store(values, dtype), scale, zero_point]


def _is_beyond_float32(recipe: Recipe, reach: int) -> int:
    least, most = (recipe.constant(x, FLOAT64) for x in _FLOAT32_REACHES)
    return recipe.apply("bitwise_or", recipe.test("lt", reach, least), recipe.test("gt", reach, most))


def row_units(program: Program, x: Operand) -> Operand:
    """For each row of float64 values: 1, or its greatest size if that is beyond float32's range."""
    *outer, _ = shape = program.shape(x)
    rows.store(program, shape, [units := program.new((*outer, 1), FLOAT64)], _unit_formula(x))
    return units


@memoized
def _unit_formula(source: Operand) -> BoundFormula:
    recipe = Recipe()
    reach = recipe.reduce(_ABOVE, recipe.apply("abs", recipe.read(source, FLOAT64)))
    is_zero, one = recipe.test("eq", reach, recipe.constant(0, FLOAT64)), recipe.constant(1, FLOAT64)
    unit = recipe.apply("select", _is_beyond_float32(recipe, reach), reach, one)
    return recipe.fused_rows((recipe.apply("select", is_zero, one, unit), FLOAT64))


def _scale(recipe: Recipe, reaches: list[int], steps: float) -> int:
    def constant(value: float) -> int:
        return recipe.constant(value, recipe.dtype(reaches[0]))

    def finite_or(x: int, otherwise: int) -> int:
        return recipe.apply("select", recipe.test("lt", x, constant(float("inf"))), x, otherwise)

    shares = [recipe.apply("div", reach, constant(steps)) for reach in reaches]
    scale = shares[0]
    if len(reaches) == 2:  # their sum can overflow although the scale does not
        whole = recipe.apply("div", recipe.apply("add", *reaches), constant(steps))
        scale = finite_or(whole, recipe.apply("add", *shares))
    scale = finite_or(scale, constant(float("nan")))
    return recipe.apply("select", recipe.test("eq", scale, constant(0)), constant(1), scale)
