"""`quantize`: finds each slice's range, then its scale and zero point, then the values."""

from __future__ import annotations

from typing import Any

from numgemm.calls.call import Call
from numgemm.calls.placement import site_of
from numgemm.containers.quantized import Quantized, grouped_shape, split_groups
from numgemm.core.arrays import Array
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
from numgemm.core.site import Site
from numgemm.core.strides import Shape, as_index, stretch
from numgemm.lowering import elementwise as engine
from numgemm.lowering.operands import Operand, Prepared, Recipe


def quantize(
    x: Any, /, dtype: Any = "int8", *, per: str, group_size: int | None = None, device: Any = None
) -> Quantized:
    """Quantise to 8 or 4 bits, with a float32 scale for the `"tensor"`, each `"row"` or each `"column"`.

    Signed types are symmetric; unsigned ones get a zero point. `group_size=G`, with
    `per="column"` on a 2-D array, gives every G rows a scale of their own.
    """
    target = parse("dtype", dtype)
    if target not in (INT8, UINT8, INT4, UINT4):
        raise TypeError(f"dtype must be int8, uint8, int4 or uint4, not {target}")
    group_size = None if group_size is None else as_index("group_size", group_size, least=1)
    call = Call(site_of(x), device)
    described = call.array("x", x)
    if described.dtype in NIBBLES:
        raise TypeError(f"x cannot be {described.dtype}: 4-bit types are for weights only")
    site, source, slices = call.site, call.arrays[0], _scale_shape(described.shape, per, group_size)

    def run(step: str, per_element: list[Array], per_slice: list[Array]) -> None:
        for arrays in split_groups(group_size if per_element else None, per_element, per_slice):
            ordered = arrays[::-1] if step in _REACHES else arrays  # a reach writes to its slice
            operands = tuple(engine.describe(slot, array) for slot, array in enumerate(ordered))
            _prepare(site, step, target, operands).launch(tuple(ordered), b"")

    reaches = []
    for step in _REACHES[:1] if target in SIGNED else _REACHES[1:]:
        reaches.append(engine.full(site, slices, 0, FLOAT32))
        run(step, [source], reaches[-1:])
    terms = [site.empty(slices, FLOAT32)]
    run("scale", [], terms + reaches)
    if target not in SIGNED:
        terms.append(site.empty(slices, UINT8))
        run("zero point", [], [terms[1], reaches[0], terms[0]])
    values = site.empty(described.shape, target)
    run("values", [values, source], terms)
    scale, *zero_point = (call.export(term) for term in terms)
    return Quantized(call.export(values), scale, zero_point[0] if zero_point else None, group_size)


# How far a slice reaches from 0: either way, downward, and upward.
_REACHES = ("size", "below", "above")


def _scale_shape(shape: Shape, per: str, group_size: int | None) -> Shape:
    if not isinstance(per, str) or per not in ("tensor", "row", "column"):
        raise ValueError(f"per must be 'tensor', 'row' or 'column', not {per!r}")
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
def _prepare(site: Site, step: str, target: DType, operands: tuple[Operand, ...]) -> Prepared:
    recipe, (out, *inputs) = Recipe(), operands
    dtype = FLOAT64 if step == "values" and promote(inputs[0].dtype, FLOAT32) == FLOAT64 else FLOAT32
    x, *others = (recipe.read(operand, dtype) for operand in inputs)
    if step in _REACHES:
        if step != "size":
            x = recipe.apply("min" if step == "below" else "max", x, recipe.constant(0, dtype))
        rank = len(inputs[0].shape)
        everywhere = out._replace(shape=inputs[0].shape, strides=stretch(out.shape, out.strides, rank))
        return engine.prepare(site, everywhere, recipe, recipe.apply("abs", x), maximum=True)
    if step == "scale":
        return engine.prepare(site, out, recipe, _scale(recipe, [x, *others], value_range(target)[1]))
    x = recipe.apply("div", x, others[0])
    return engine.prepare(site, out, recipe, recipe.apply("add", x, others[1]) if others[1:] else x)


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
