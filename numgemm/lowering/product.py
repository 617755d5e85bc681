"""Validates a described product and reduces it to the problem that back ends solve."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import NamedTuple

from numgemm.calls import chain
from numgemm.calls.call import describe_result
from numgemm.calls.chain import Stage
from numgemm.core import product_types
from numgemm.core.cache import memoized
from numgemm.core.dtypes import BOOL, FLOAT32, INT64, INTEGERS, UINT64, DType, working_float
from numgemm.core.formula import Formula
from numgemm.core.problems import ONE_GROUP, OUT, B, Product
from numgemm.core.site import Site
from numgemm.core.strides import Shape, Strides, broadcast, broadcasts_to, ceil_div, merge_axes, stretch
from numgemm.lowering import elementwise as engine
from numgemm.lowering.exact_sums import Addend, store_sum
from numgemm.lowering.operands import Argument, NumberPacker, Operand, Prepared, Recipe, require_broadcast


class Factor(NamedTuple):
    """`a` or `b`. `sums` are along K, and serve the other factor's zero point."""

    values: Operand
    zero_point: Argument | None = None
    scale: Argument | None = None
    sums: Operand | None = None


class Request(NamedTuple):
    a: Factor
    b: Factor
    accumulator: DType
    bias: Argument | None = None
    stages: tuple[Stage, ...] = ()
    out_scale: Argument | None = None
    out_zero_point: Argument | None = None
    depth: Argument | None = None  # K, when both factors have zero points
    group_size: int | None = None
    b_layout: Hashable = None
    symmetric: bool = False
    estimate: Operand | None = None  # of each sum, in floats, where the accumulator loses its sign


class _Geometry(NamedTuple):
    batch: Shape
    m: int
    n: int
    k: int
    has_m: bool  # a 1-D factor leaves its axis out of the result
    has_n: bool

    @property
    def result(self) -> Shape:
        return self.batch + (self.m,) * self.has_m + (self.n,) * self.has_n

    def matrix_strides(self, operand: Operand) -> Strides:
        return stretch(operand.shape, operand.strides, len(self.batch) + 2)

    def result_strides(self, operand: Operand) -> Strides:
        strides = list(stretch(operand.shape, operand.strides, len(self.result)))
        n = strides.pop() if self.has_n else 0
        m = strides.pop() if self.has_m else 0
        return (*strides, m, n)


def depth(a: Shape, b: Shape) -> int:
    """K, on which the factors must agree."""
    if not a or not b:
        raise ValueError(f"a and b must have at least one dimension, not the shapes {a} and {b}")
    if a[-1] != b[max(len(b) - 2, 0)]:
        raise ValueError(f"a of shape {a} and b of shape {b} disagree on K, the axis that is summed")
    return a[-1]


def _geometry(a: Shape, b: Shape) -> _Geometry:
    k, batch = depth(a, b), broadcast(a[:-2], b[:-2])
    if batch is None:
        raise ValueError(f"the batch axes of a, of shape {a}, and b, of shape {b}, do not broadcast")
    has_m, has_n = len(a) > 1, len(b) > 1
    return _Geometry(batch, a[-2] if has_m else 1, b[-1] if has_n else 1, k, has_m, has_n)


def widen(request: Request, asked: Callable[[], DType | None]) -> tuple[Request, bool]:
    """Sums of 16- and 32-bit integers wrap only in an exact product whose result has their own type.

    `asked` gives the result's type, if the caller chose it. Also says whether the sums need an `estimate`.
    """
    a, b = request.a, request.b
    if request.accumulator not in INTEGERS or max(x.values.dtype.itemsize for x in (a, b)) not in (2, 4):
        return request, False
    if asked() in (None, request.accumulator) and is_exact(request, None):
        return request, False
    accumulator, loses_sign = product_types.exact_accumulator(
        a.values.dtype, b.values.dtype, a.values.shape[-1], a.zero_point is not None, b.zero_point is not None
    )
    return request._replace(accumulator=accumulator), loses_sign


@memoized
def prepare(site: Site, request: Request, out: Operand | None, dtype: DType | None) -> Prepared:
    result, problem = reduce(request, out, dtype, site.has_float64)
    launch = engine.do_nothing if 0 in result.shape else site.prepare(problem)
    return Prepared(result, launch, NumberPacker(problem.epilogue, problem.a_decode, problem.b_decode))


def reduce(
    request: Request, out: Operand | None, dtype: DType | None, has_float64: bool = True
) -> tuple[Operand, Product]:
    a, b = request.a, request.b
    geometry = _geometry(a.values.shape, b.values.shape)
    _check_quantisation(request, geometry)
    exact = is_exact(request, out)
    result = describe_result(geometry.result, _default_dtype(request, exact), out, dtype)
    recipe = Recipe()
    if exact:
        epilogue = _exact_epilogue(recipe, request, result.dtype)
    else:
        usual = product_types.epilogue_float(a.values.dtype, b.values.dtype)
        epilogue = _float_epilogue(recipe, request, result, working_float(usual, result.dtype, has_float64))

    # Scales, zero points and sums keep both matrix axes, even when a factor is 1-D.
    matrices = {x.slot: x for x in (*a, *b) if isinstance(x, Operand)}
    if not geometry.has_n:
        matrices[B] = b.values._replace(shape=(geometry.k, 1), strides=(*b.values.strides, 0))
    operands = {OUT: result} | recipe.operands | matrices
    slots = range(len(operands))
    strides = [
        geometry.matrix_strides(operands[s]) if s in matrices else geometry.result_strides(operands[s])
        for s in slots
    ]
    floating = request.accumulator not in INTEGERS
    b_scale = b.scale if request.group_size else None
    b_side = {
        x.slot for x in (b.values, b.zero_point if floating else None, b_scale) if isinstance(x, Operand)
    }
    batch, m, folded = _fold_batch(geometry, strides, b_side)
    problem = Product(
        batch, m, geometry.n, geometry.k, request.accumulator, tuple(operands[s].dtype for s in slots),
        folded, epilogue,
        a_decode=_decode(request.accumulator, a.zero_point, None) if floating else (),
        b_decode=_decode(request.accumulator, b.zero_point, b_scale) if floating else (),
        b_layout=request.b_layout,
        symmetric=request.symmetric and len(operands) == B + 1 and a.zero_point is b.zero_point is None,
    )  # fmt: skip
    return result, problem._replace(group_size=min(request.group_size or ONE_GROUP, ONE_GROUP))


def _fold_batch(
    geometry: _Geometry, strides: list[Strides], b_side: set[int]
) -> tuple[Shape, int, tuple[Strides, ...]]:
    """Merge batch axes with each other, and into M where they share one `b`."""
    rows = [(*s[:-2], 0 if slot in b_side else s[-2]) for slot, s in enumerate(strides)]
    shape, merged = merge_axes((*geometry.batch, geometry.m), rows)
    if not shape or any(merged[slot][-1] for slot in b_side):
        shape, merged = (*shape, 1), tuple((*s, 0) for s in merged)
    folded = tuple(
        (*new[:-1], old[-2] if slot in b_side else new[-1], old[-1])
        for slot, (old, new) in enumerate(zip(strides, merged, strict=True))
    )
    return shape[:-1], shape[-1], folded


def _check_quantisation(request: Request, geometry: _Geometry) -> None:
    groups = ceil_div(geometry.k, request.group_size) if request.group_size else 1
    targets = {"a": (*geometry.batch, geometry.m, 1), "b": (*geometry.batch, groups, geometry.n)}
    for (name, target), factor in zip(targets.items(), (request.a, request.b), strict=True):
        for label, argument in (("scale", factor.scale), ("zero_point", factor.zero_point)):
            if argument is None or broadcasts_to(argument.shape, target):
                continue
            advice = "it cannot vary along K" + (" without a group_size" if name == "b" else "")
            if name == "a" and argument.shape == (geometry.m,):
                advice = f"for one value a row, give it the shape (M, 1), here ({geometry.m}, 1)"
            raise ValueError(
                f"{name}_{label} of shape {argument.shape} does not broadcast to {target}: {advice}"
            )
    for name in ("bias", "out_scale", "out_zero_point"):
        if getattr(request, name) is not None:
            require_broadcast(name, getattr(request, name), geometry.result)


def is_exact(request: Request, out: Operand | None) -> bool:
    return (
        request.accumulator in INTEGERS
        and request.a.scale is request.b.scale is request.out_scale is None
        and (request.bias is None or request.bias.dtype in INTEGERS)
        and (out is None or out.dtype in INTEGERS or not request.stages)
        and all(stage.kind == "accumulate" and stage.detail for stage in request.stages)
    )


def _default_dtype(request: Request, exact: bool) -> DType:
    a, b = request.a.values.dtype, request.b.values.dtype
    if not exact:
        return product_types.default_float_result(a, b, request.accumulator)
    terms = (request.a.zero_point, request.b.zero_point, request.bias, request.out_zero_point)
    return BOOL if a == b == BOOL and all(term is None for term in terms) else request.accumulator


def _decode(dtype: DType, zero_point: Argument | None, scale: Argument | None) -> Formula:
    if zero_point is None and scale is None:
        return ()
    recipe = Recipe()
    return recipe.finish(_apply(recipe, recipe.add("input", dtype), [("sub", zero_point), ("mul", scale)]))


def _sum_parts(recipe: Recipe, request: Request) -> list[int]:
    """Step 1's sum; or its int64 and its uint64 part, of which one is 0."""
    x = recipe.add("input", request.accumulator)
    if request.accumulator in INTEGERS:
        x = _correct_zero_points(recipe, x, request)
    if request.estimate is None:
        return [x]
    is_large = recipe.test("gt", recipe.read(request.estimate, FLOAT32), recipe.constant(2**62, FLOAT32))
    signed = recipe.apply("select", is_large, recipe.constant(0, INT64), x)
    return [signed, recipe.cast(recipe.apply("sub", x, signed), UINT64)]


def _exact_epilogue(recipe: Recipe, request: Request, dtype: DType) -> Formula:
    addends = [Addend(x, recipe.dtype(x)) for x in _sum_parts(recipe, request)]
    terms = (x for x in (request.bias, request.out_zero_point) if x is not None)
    addends += [Addend(recipe.read(x, INT64), x.dtype) for x in terms]
    for old, scale, zero_point in (stage.arguments for stage in request.stages):
        zero = recipe.constant(0, INT64)
        ignored = recipe.test("eq", recipe.read(scale, INT64), zero)
        for x, op in ((old, "add"), (zero_point, "sub")):
            addends.append(Addend(recipe.apply("select", ignored, zero, recipe.read(x, INT64)), x.dtype, op))
    return recipe.finish(store_sum(recipe, addends, dtype))


def _float_epilogue(recipe: Recipe, request: Request, result: Operand, working: DType) -> Formula:
    x, *rest = _sum_parts(recipe, request)
    b_scale = None if request.group_size else request.b.scale
    before = [("mul", request.a.scale), ("mul", b_scale), ("add", request.bias)]
    after = [("div", request.out_scale), ("add", request.out_zero_point)]
    if request.stages or any(argument is not None for _, argument in before + after):
        x = recipe.cast(x, working)
        for part in rest:
            x = recipe.apply("add", x, recipe.cast(part, working))
        x = chain.apply(recipe, _apply(recipe, x, before), request.stages, result.shape)
        x = _apply(recipe, x, after)
    return recipe.finish(recipe.store(x, result.dtype))


def _apply(recipe: Recipe, x: int, steps: list[tuple[str, Argument | None]]) -> int:
    for op, argument in steps:
        x = x if argument is None else recipe.apply(op, x, recipe.read(argument, recipe.dtype(x)))
    return x


def _correct_zero_points(recipe: Recipe, x: int, request: Request) -> int:
    """`sum (a - za)(b - zb) = sum ab - za (sum b - K zb) - zb sum a`, which holds when sums wrap."""

    def read(argument: Argument | None) -> int:
        assert argument is not None
        return recipe.read(argument, request.accumulator)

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
