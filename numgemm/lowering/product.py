"""Checks a product's shapes, and lowers it to the problems that back ends solve.

Zero points of integers become a correction by each factor's sums along K, which are products too.
"""

from __future__ import annotations

from collections.abc import Container, Hashable, Sequence
from typing import NamedTuple

from numgemm.core import product_types
from numgemm.core.dtypes import FLOAT32, FLOAT64, INT8, INT64, INTEGERS, UINT8, DType
from numgemm.core.problems import ONE_GROUP, B, Product
from numgemm.core.strides import Shape, Strides, broadcast, broadcasts_to, ceil_div, merge_axes, stretch
from numgemm.lowering import elementwise, stages
from numgemm.lowering.epilogue import ProductFormulas, formulas
from numgemm.lowering.forms import PLAIN_FORM, Form
from numgemm.lowering.grouped import with_grouped_a
from numgemm.lowering.operands import Operand, fixed_number
from numgemm.lowering.product_request import Factor, Request
from numgemm.lowering.program import Program, Work
from numgemm.lowering.quantization import quantize
from numgemm.lowering.results import destination

# Below this size, mirroring half of x.T @ x saves nothing.
LEAST_SYMMETRIC = 48


class Geometry(NamedTuple):
    batch: Shape
    m: int
    n: int
    k: int
    has_m: bool  # a 1-D factor leaves its axis out of the result
    has_n: bool
    result: Shape


def measure(a: Shape, b: Shape) -> Geometry:
    if not a or not b:
        raise ValueError(f"a and b must have at least one dimension, not the shapes {a} and {b}")
    has_m, has_n = len(a) > 1, len(b) > 1
    if a[-1] != b[-1 - has_n]:
        raise ValueError(f"a of shape {a} and b of shape {b} disagree on K, the axis that is summed")
    batch = broadcast(a[:-2], b[:-2])
    if batch is None:
        raise ValueError(f"the batch axes of a, of shape {a}, and b, of shape {b}, do not broadcast")
    m, n = a[-2] if has_m else 1, b[-1] if has_n else 1
    return Geometry(batch, m, n, a[-1], has_m, has_n, batch + (m,) * has_m + (n,) * has_n)


def with_quantized_a(program: Program, request: Request) -> Request:
    """The same product once a launch has done what `a_quantize` asks."""
    if request.a_quantize is None:
        return request
    a = request.a.values
    values, scale, *zero_point = quantize(program, a, request.a_quantize, "row")
    factor = Factor(values, scale, zero_point[0] if zero_point else None)
    return request._replace(
        a=factor, a_quantize=None, dtype=a.dtype if request.dtype is None else request.dtype
    )


def lower(program: Program, request: Request) -> None:
    request, geometry, accumulator, found = prepare(program, request)
    out = destination(program, request.out, geometry.result, found.dtypes[0], exclusive=request.a + request.b)
    multiply(program, request, geometry, accumulator, found, out)


def prepare(
    program: Program, request: Request, form: Form = PLAIN_FORM
) -> tuple[Request, Geometry, DType, ProductFormulas]:
    """Checks a product, and adds the work that must precede it. The type is its accumulator."""
    geometry = measure(program.shapes[request.a.values.place], program.shapes[request.b.values.place])
    check_terms(program, request, geometry)
    if request.a_quantize is not None and request.a.values.dtype == FLOAT64:
        request = request._replace(had_float64=True)
    if request.a.sums is None:  # A convolution has made its own.
        request = (with_grouped_a if request.sums_groups else with_quantized_a)(program, request)
    a, b = request.a, request.b
    accumulator, loses_sign = request.accumulator(geometry.k)
    if accumulator in INTEGERS and not a.zero_point is b.zero_point is b.offset is None:
        request = _with_sums(program, request, geometry, loses_sign, form)
    return request, geometry, accumulator, formulas(request, accumulator, program.inputs.has_float64)


def multiply(
    program: Program,
    request: Request,
    geometry: Geometry,
    accumulator: DType,
    found: ProductFormulas,
    out: Operand,
    form: Form = PLAIN_FORM,
) -> None:
    if 0 not in geometry.result:
        operands = (out, *found.operands)
        if last := form.last_slots(operands):
            operands, found = (
                operands + last,
                found._replace(dtypes=(*found.dtypes, *[x.dtype for x in last])),
            )
        strides = slot_strides(program, geometry, found, operands)
        problem = problem_of(request, geometry, accumulator, found, strides, form.keeps_first_axis)
        program.work.append(Work(form.problem(problem, operands), operands, found.packer))


def slot_strides(
    program: Program, geometry: Geometry, found: ProductFormulas, operands: Sequence[Operand]
) -> list[Strides]:
    """Over the batch and two matrix axes, also where a factor is 1-D."""
    batch, _, _, k, has_m, has_n, shape = geometry
    rank, strides = len(batch) + 2, []
    for slot, (place, _, _) in enumerate(operands):
        sizes, steps = program.shapes[place], program.strides[place]
        if slot == B and not has_n:
            strides.append(stretch((k, 1), (*steps, 0), rank))
        elif (has_m and has_n) or slot in found.matrices:
            strides.append(stretch(sizes, steps, rank))
        else:
            steps = stretch(sizes, steps, len(shape)) + (0,) * (not has_n)
            strides.append(steps if has_m else (*steps[:-1], 0, steps[-1]))
    return strides


def problem_of(
    request: Request,
    geometry: Geometry,
    accumulator: DType,
    found: ProductFormulas,
    strides: list[Strides],
    keeps_first_axis: bool = False,
) -> Product:
    batch, m, n, k = geometry[:4]
    if keeps_first_axis:
        rest, m, inner = _fold_batch(batch[1:], m, [s[1:] for s in strides], found.b_side)
        batch, folded = (batch[0], *rest), tuple([s[:1] + own for s, own in zip(strides, inner, strict=True)])
    else:
        batch, m, folded = _fold_batch(batch, m, strides, found.b_side) if batch else ((), m, tuple(strides))
    is_bare = (
        len(strides) == B + 1 and request.a.zero_point is request.b.zero_point is None and not found.b_decode
    )
    return Product(
        batch, m, n, k, accumulator, found.dtypes, folded, found.epilogue, found.a_decode, found.b_decode,
        min(request.group_size or ONE_GROUP, ONE_GROUP), request.b_layout, request.symmetric and is_bare,
        found.group_sum,
    )  # fmt: skip


def _fold_batch(
    batch: Shape, m: int, strides: list[Strides], b_side: Container[int]
) -> tuple[Shape, int, tuple[Strides, ...]]:
    """Merge batch axes with each other, and into M where they share one `b`."""
    rows = [(*s[:-2], 0) if slot in b_side else s[:-1] for slot, s in enumerate(strides)]
    shape, merged = merge_axes((*batch, m), rows)
    if not shape or any([s[-1] for slot, s in enumerate(merged) if slot in b_side]):
        shape, merged = (*shape, 1), tuple([(*s, 0) for s in merged])
    folded = [
        new[:-1] + old[-2:] if slot in b_side else new + old[-1:]
        for slot, (old, new) in enumerate(zip(strides, merged, strict=True))
    ]
    return shape[:-1], shape[-1], tuple(folded)


def check_terms(program: Program, request: Request, geometry: Geometry) -> None:
    batch, m, n, k, _, _, result = geometry
    for name, factor in (("a", request.a), ("b", request.b)):
        for label in ("scale", "zero_point", "offset"):
            if not isinstance(term := getattr(factor, label), Operand):
                continue
            groups, shape = ceil_div(k, request.group_size) if request.group_size else 1, program.shape(term)
            if broadcasts_to(shape, target := (*batch, m, 1) if name == "a" else (*batch, groups, n)):
                continue
            advice = "it cannot vary along K" + (" without a group_size" if name == "b" else "")
            if name == "a" and shape == (m,):
                advice = f"for one value a row, give it the shape (M, 1), here ({m}, 1)"
            raise ValueError(f"{name}_{label} of shape {shape} does not broadcast to {target}: {advice}")
    program.require_broadcast("bias", request.bias, result)
    program.require_broadcast("out_scale", request.out_scale, result)
    program.require_broadcast("out_zero_point", request.out_zero_point, result)
    stages.check_shapes(program, request.stages, result)


def _with_sums(
    program: Program, request: Request, geometry: Geometry, loses_sign: bool, form: Form
) -> Request:
    """Each factor's zero point needs the other's sums along K."""
    a, b, k = request.a, request.b, geometry.k
    if loses_sign:
        left, right = (Factor(x.values, None, x.zero_point) for x in (a, b))
        unscaled = Request(left, right, dtype=FLOAT32, b_layout=request.b_layout)
        floating = FLOAT64 if program.inputs.has_float64 else FLOAT32
        request = request._replace(estimate=bare(program, unscaled, floating, form=form))
    if a.zero_point is not None and b.sums is None:
        b = b._replace(sums=column_sums(program, b.values, k, request.b_layout, form))
    if needs_row_sums := not b.zero_point is b.offset is None:
        ones, dtype = _ones(program, (k, 1), a.values.dtype), product_types.sums_type(a.values.dtype, k)
        a = a._replace(
            sums=bare(program, Request(Factor(a.values), Factor(ones), dtype=dtype), dtype, form=form)
        )
    has_both = a.zero_point is not None and needs_row_sums
    return request._replace(a=a, b=b, depth=fixed_number(k, INT64) if has_both else None)


def column_sums(program: Program, b: Operand, k: int, layout: Hashable, form: Form = PLAIN_FORM) -> Operand:
    ones, dtype = _ones(program, (1, k), b.dtype), product_types.sums_type(b.dtype, k)
    request = Request(Factor(ones), Factor(b), dtype=dtype, b_layout=layout)
    if not layout or len(program.shape(b)) == 2 or form is not PLAIN_FORM:
        return bare(program, request, dtype, form=form)
    count, _, n = program.shape(b)  # A product takes one packed matrix at a time.
    sums = program.new((count, 1, n), dtype)
    for i in range(count):
        matrix = program.view(b, (k, n), (0, 0), i * program.strides[b.place][0])
        row = program.view(sums, (1, n), (0, dtype.itemsize), i * n * dtype.itemsize)
        bare(program, request._replace(b=Factor(matrix)), dtype, row)
    return sums


def _ones(program: Program, shape: Shape, beside: DType) -> Operand:
    """Of the type that dot instructions pair with the factor's."""
    dtype = (UINT8 if beside == INT8 else INT8) if beside.itemsize == 1 else INT64
    return elementwise.fill(program, program.new(shape, dtype), 1)


def bare(
    program: Program,
    request: Request,
    accumulator: DType,
    out: Operand | None = None,
    form: Form = PLAIN_FORM,
) -> Operand:
    """A product that other work needs, in the accumulator that this chooses. It checks nothing."""
    geometry = measure(program.shape(request.a.values), program.shape(request.b.values))
    found = formulas(request, accumulator, program.inputs.has_float64)
    out = out or program.new(geometry.result, found.dtypes[0])
    multiply(program, request, geometry, accumulator, found, out, form)
    return out
