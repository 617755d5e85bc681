"""8-bit activations beside weights in groups: each group is summed in integers, and then scaled.

One launch before the product makes all that it needs of `a`. The sums of `a`'s groups serve the weights'
zero points and offsets. `a`'s own zero point is taken off there, which leaves integers of 16 bits.
"""

from __future__ import annotations

from numgemm.core.cache import memoized
from numgemm.core.dtypes import FLOAT32, FLOAT64, INT16, INT32, SIGNED, DType
from numgemm.core.formula import SUM, Formula
from numgemm.core.strides import ceil_div
from numgemm.lowering import rows
from numgemm.lowering.groups import split_groups
from numgemm.lowering.operands import Argument, BoundFormula, Operand, Recipe, Slots
from numgemm.lowering.product_request import Factor, Request
from numgemm.lowering.program import Program
from numgemm.lowering.quantization import quantized_terms, row_units

_LONGEST_GROUP = 2**15  # its sum fits 32 bits for any values and zero points


def require_short_groups(request: Request, k: int) -> None:
    if min(size := request.group_size or 0, k) > _LONGEST_GROUP:
        raise ValueError(f"beside an 8-bit a, group_size must be at most {_LONGEST_GROUP}, not {size}")


def with_grouped_a(program: Program, request: Request) -> Request:
    a, narrowed, size = request.a, request.a_quantize, request.group_size
    assert size is not None
    *outer, k = shape = program.shape(a.values)
    require_short_groups(request, k)
    groups = (*outer, ceil_div(k, size))
    is_shifted = a.zero_point is not None or (narrowed is not None and narrowed not in SIGNED)
    dtype = INT16 if is_shifted else narrowed
    made = [] if dtype is None else [program.new(shape, dtype)]
    terms = [program.new(groups, t) for t in ([INT32] if narrowed is None else [INT32, FLOAT32])]
    # Groups are added in float32, so a row that is beyond its range is brought into it, and scaled back.
    units = row_units(program, a.values) if a.values.dtype == FLOAT64 else None
    per_element = a.values, a.zero_point, units, *made
    for x, zero_point, unit, *results in split_groups(program, size, per_element, terms, -1):
        rows.store(program, program.shape(x), results, _formula(x, zero_point, unit, narrowed, dtype))
    default = FLOAT32 if narrowed is None else a.values.dtype
    return request._replace(
        a=Factor(made[0] if made else a.values, units or a.scale, None, terms[0]),
        a_quantize=None,
        a_group_scale=None if narrowed is None else terms[1],
        dtype=default if request.dtype is None else request.dtype,
    )


@memoized
def _formula(
    source: Operand,
    zero_point: Argument | None,
    unit: Operand | None,
    narrowed: DType | None,
    dtype: DType | None,
) -> BoundFormula:
    """The new values, if they have a `dtype`; their sum; and their scale, if they are quantised here."""
    recipe = Recipe(Slots(results=1 + (dtype is not None) + (narrowed is not None)))
    if narrowed is None:
        x, scale = recipe.fold(recipe.read(source, INT32), [("sub", zero_point)]), []
    else:
        x, own_scale, *own_zero_point = quantized_terms(recipe, source, narrowed, unit)
        x, scale = recipe.cast(x, INT32), [(own_scale, FLOAT32)]
        for term in own_zero_point:
            x = recipe.apply("sub", x, recipe.cast(term, INT32))
    values = [] if dtype is None else [(recipe.cast(x, dtype), dtype)]
    return recipe.fused_rows(*values, (recipe.reduce(SUM, x), INT32), *scale)


def halved(recipe: Recipe, x: int, request: Request) -> int:
    """Makes up for counting 4-bit floats in halves, if that was done."""
    return recipe.apply("mul", x, recipe.constant(0.5, recipe.dtype(x))) if request.counts_halves else x


def group_sum(slots: Slots, request: Request) -> Formula:
    """`(sum - zero_point * sum of a) * scale + offset * sum of a`, times the scale of `a`'s group."""
    recipe, a, b = Recipe(slots), request.a, request.b
    assert a.sums is not None
    x, of_a = recipe.add("input", INT32), recipe.read(a.sums, INT32, per_row=True)
    if b.zero_point is not None:
        x = recipe.apply("sub", x, recipe.fold(of_a, [("mul", b.zero_point)]))
    x = recipe.cast(x, FLOAT32)
    assert b.scale is not None
    x = recipe.apply("mul", x, halved(recipe, recipe.read(b.scale, FLOAT32), request))
    if b.offset is not None:
        x = recipe.apply("multiply_add", recipe.cast(of_a, FLOAT32), recipe.read(b.offset, FLOAT32), x)
    if request.a_group_scale is not None:
        x = recipe.apply("mul", x, recipe.read(request.a_group_scale, FLOAT32, per_row=True))
    return recipe.finish(x)
