"""The formulas of a product: what decodes its factors, and what turns each sum into the result."""

from __future__ import annotations

from typing import Any, NamedTuple

from numgemm.core import product_types
from numgemm.core.cache import memoized
from numgemm.core.decoding import PLAIN, Decoding
from numgemm.core.dtypes import BY_NAME, FLOAT32, FLOAT64, INT64, INTEGERS, UINT64, DType, working_float
from numgemm.core.formula import Formula
from numgemm.core.problems import B
from numgemm.lowering import grouped, stages
from numgemm.lowering.exact_sums import Addend, store_sum
from numgemm.lowering.operands import Argument, NumberPacker, Operand, Recipe, Slots
from numgemm.lowering.product_request import Request, Sequel


class ProductFormulas(NamedTuple):
    dtypes: tuple[DType, ...]  # of every slot, the result's first
    epilogue: Formula
    a_decode: Decoding
    b_decode: Decoding
    group_sum: Formula
    operands: tuple[Operand, ...]  # from slot 1
    packer: NumberPacker
    matrices: frozenset[int]  # the slots that keep both matrix axes, even when a factor is 1-D
    b_side: frozenset[int]  # those whose rows are along K


@memoized
def formulas(request: Request, accumulator: DType, has_float64: bool) -> ProductFormulas:
    a, b, dtype = request.a, request.b, request.result_type(accumulator)
    recipe = Recipe(slots := Slots(a.values, b.values))
    group_sum = grouped.group_sum(slots, request) if request.sums_groups else ()  # first, for `A_SUMS`
    if request.is_exact and accumulator in INTEGERS:
        epilogue = _exact_epilogue(recipe, request, accumulator, dtype)
    else:
        least = FLOAT32 if group_sum else product_types.epilogue_float(a.values.dtype, b.values.dtype)
        least = FLOAT64 if request.had_float64 else least
        epilogue = _float_epilogue(
            recipe, request, accumulator, working_float(least, dtype, has_float64), dtype
        )
    if request.sequel is not None:
        epilogue = _followed_by(recipe, len(epilogue) - 1, request.sequel)
        dtype = BY_NAME[epilogue[-1].dtype]
    a_decode = b_decode = PLAIN
    inside: tuple[Argument | None, ...] = ()  # b's terms that apply within the sum
    if accumulator not in INTEGERS:
        inside = b.zero_point, b.scale if request.scales_inside else None, b.offset
        if not group_sum:
            a_decode = _decoding(slots, accumulator, a.zero_point)
            b_decode = _decoding(slots, accumulator, *inside)
    numbered = list(enumerate(slots.operands, 1))
    return ProductFormulas(
        (dtype, *(x.dtype for x in slots.operands)), epilogue, a_decode, b_decode, group_sum,
        tuple(slots.operands), slots.packer(),
        frozenset(slot for slot, x in numbered if x in (*a, *b, request.a_group_scale)),
        frozenset(slot for slot, x in numbered if slot == B or x in inside),
    )  # fmt: skip


def _followed_by(recipe: Recipe, result: int, sequel: Sequel) -> Formula:
    terms: list[int] = []
    for op, name, arguments, detail in sequel.formula:
        slot: Any = detail
        if op in ("load", "number"):
            terms.append(
                recipe.read(sequel.arrays[slot - 1] if op == "load" else sequel.numbers[slot], BY_NAME[name])
            )
        elif op == "input":
            terms.append(result)
        else:
            terms.append(recipe.add(op, BY_NAME[name], *[terms[x] for x in arguments], detail=detail))
    return recipe.finish(terms[-1])


def _decoding(slots: Slots, dtype: DType, *terms: Argument | None) -> Decoding:
    def reading(term: Argument) -> Formula:
        recipe = Recipe(slots)
        return recipe.finish(recipe.read(term, dtype))

    return Decoding(*(() if term is None else reading(term) for term in terms))


def _sum_parts(recipe: Recipe, request: Request, accumulator: DType) -> list[int]:
    """Step 1's sum; or its int64 and its uint64 part, of which one is 0."""
    x = recipe.add("input", accumulator)
    if accumulator in INTEGERS:
        x = _correct_zero_points(recipe, x, request)
    if request.estimate is None:
        return [x]
    is_large = recipe.test("gt", recipe.read(request.estimate, FLOAT32), recipe.constant(2**62, FLOAT32))
    signed = recipe.apply("select", is_large, recipe.constant(0, INT64), x)
    return [signed, recipe.cast(recipe.apply("sub", x, signed), UINT64)]


def _exact_epilogue(recipe: Recipe, request: Request, accumulator: DType, dtype: DType) -> Formula:
    addends = [Addend(x, recipe.dtype(x)) for x in _sum_parts(recipe, request, accumulator)]
    terms = (x for x in (request.bias, request.out_zero_point) if x is not None)
    addends += [Addend(recipe.read(x, INT64), x.dtype) for x in terms]
    for old, scale, zero_point in (stage.arguments for stage in request.stages):
        zero = recipe.constant(0, INT64)
        ignored = recipe.test("eq", recipe.read(scale, INT64), zero)
        for x, op in ((old, "add"), (zero_point, "sub")):
            addends.append(Addend(recipe.apply("select", ignored, zero, recipe.read(x, INT64)), x.dtype, op))
    return recipe.finish(store_sum(recipe, addends, dtype))


def _float_epilogue(
    recipe: Recipe, request: Request, accumulator: DType, working: DType, dtype: DType
) -> Formula:
    x, *rest = _sum_parts(recipe, request, accumulator)
    b_scale = None if request.scales_inside else request.b.scale
    has_offset = request.b.offset is not None and not request.scales_inside
    before = [("mul", request.a.scale), ("mul", None if has_offset else b_scale), ("add", request.bias)]
    after = [("div", request.out_scale), ("add", request.out_zero_point)]
    if request.stages or has_offset or any(argument is not None for _, argument in before + after):
        x = recipe.cast(x, working)
        for part in rest:
            x = recipe.apply("add", x, recipe.cast(part, working))
        x = x if request.sums_groups else grouped.halved(recipe, x, request)
        if has_offset:
            x = _scaled_and_offset(recipe, x, request)
        x = recipe.fold(stages.apply(recipe, recipe.fold(x, before), request.stages), after)
    return recipe.finish(recipe.store(x, dtype))


def _scaled_and_offset(recipe: Recipe, x: int, request: Request) -> int:
    """`x * b's scale + offset * sum (a - za)`, which `a`'s scale then multiplies as a whole."""
    a, b, depth = request.a, request.b, request.depth
    assert a.sums is not None
    x = recipe.fold(x, [("mul", b.scale)])
    sums = recipe.read(a.sums, INT64)
    if depth is not None:
        sums = recipe.apply("sub", sums, recipe.fold(recipe.read(depth, INT64), [("mul", a.zero_point)]))
    return recipe.apply("add", x, recipe.fold(recipe.cast(sums, recipe.dtype(x)), [("mul", b.offset)]))


def _correct_zero_points(recipe: Recipe, x: int, request: Request) -> int:
    """`sum (a - za)(b - zb) = sum ab - za (sum b - K zb) - zb sum a`, which holds when sums wrap."""

    def read(argument: Argument | None) -> int:
        assert argument is not None
        return recipe.read(argument, recipe.dtype(x))

    a, b = request.a, request.b
    if a.zero_point is not None:
        column_sums = read(b.sums)
        if b.zero_point is not None:
            shift = recipe.apply("mul", read(request.depth), read(b.zero_point))
            column_sums = recipe.apply("sub", column_sums, shift)
        x = recipe.apply("sub", x, recipe.apply("mul", read(a.zero_point), column_sums))
    if b.zero_point is not None:
        x = recipe.apply("sub", x, recipe.apply("mul", read(b.zero_point), read(a.sums)))
    return x
