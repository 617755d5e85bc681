"""Lowers a convolution as a product whose `a` is a view of windows, with a batch axis for its groups."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from numgemm.core.cache import memoized
from numgemm.core.dtypes import FLOAT32, FLOAT64, INT8, INT16, INT32, NIBBLES, UINT8, DType
from numgemm.core.problems import A, Convolution, Problem, Product, Slide
from numgemm.core.strides import Shape, ceil_div, dense, merge_axes, stretch
from numgemm.lowering import elementwise, product
from numgemm.lowering.forms import PLAIN_FORM, Form, with_result_seen, with_terms_seen
from numgemm.lowering.gathers import unpacked
from numgemm.lowering.grouped import require_short_groups
from numgemm.lowering.groups import split_groups
from numgemm.lowering.operands import Argument, BoundFormula, Operand, Recipe
from numgemm.lowering.product_request import Factor, Request
from numgemm.lowering.program import Program
from numgemm.lowering.quantization import quantize
from numgemm.lowering.results import destination
from numgemm.lowering.windows import Sliding, check_shapes, counts, meets_padding, slides_of, window_of

_ADVICE = "reshape b to (window x channels, outputs) before quantising it, and pass window="


class _Windows(Form):
    """`rows` stands for the windows of `a`, in the shape `([groups,] N, *spatial, K)`."""

    def __init__(self, program: Program, a: Factor, sliding: Sliding, window: Shape) -> None:
        shape, groups = program.shape(a.values), sliding.groups
        strides, channels = stretch(shape, program.strides[a.values.place], len(shape)), shape[-1] // groups
        space, self.keeps_first_axis = slides_of(sliding, shape, strides, window), groups > 1
        outer = Slide(groups, groups, channels * strides[-1]), Slide(shape[0], shape[0], strides[0])
        self._geometry = (*outer, *[Slide(1, 1, 0)] * (3 - len(space)), *space), channels, strides[-1]
        sizes = tuple([x.windows for x in (*outer[groups == 1 :], *space)])
        is_padded, k = any(map(meets_padding, space)), math.prod(window) * channels
        self._fill: tuple[Operand, ...] = ()
        if is_padded and a.zero_point is not None:
            self._fill = (_converted(program, a.zero_point, a.values.dtype),)
        taps = merge_axes((*window, channels), [(*[x.dilation * x.stride for x in space], strides[-1])])
        moves = tuple([x.step * x.stride for x in space])
        self.are_plain_rows = (
            groups == 1 and not is_padded and len(taps[0]) < 2 and len(merge_axes(sizes[1:], [moves])[0]) < 2
        )
        steps = (strides[0], *moves, *(taps[1][0] or (0,))) if self.are_plain_rows else (*dense(sizes, 1), 0)
        self.rows = program.view(a.values, (*sizes, k), steps)

    def last_slots(self, operands: Sequence[Operand]) -> tuple[Operand, ...]:
        return self._fill if operands[A] == self.rows else ()

    def problem(self, product: Product, operands: Sequence[Operand]) -> Problem:
        return (
            Convolution(product, *self._geometry, bool(self._fill)) if operands[A] == self.rows else product
        )


def lower(program: Program, request: Request) -> None:
    sliding, given = request.sliding, request.a + request.b
    assert sliding is not None
    a, b = program.shape(request.a.values), program.shape(request.b.values)
    check_shapes(sliding, a, b)
    window = window_of(sliding, a, b)
    shape = (a[0], *counts(sliding, a[1:-1], window), b[-1])
    request = _with_matrix(program, _with_scalar_terms(program, request), window, sliding.groups)
    product.check_terms(
        program,
        request,
        product.Geometry((), 1, b[-1], program.shape(request.b.values)[0], True, True, shape),
    )
    request = _with_integers(program, request)

    windows = _Windows(program, request.a, sliding, window)
    form = PLAIN_FORM if windows.are_plain_rows else windows
    by_group = functools.partial(_by_group, program, sliding.groups, len(a))
    factor = with_terms_seen(request.b, by_group)._replace(values=by_group(request.b.values))
    request = with_result_seen(request, by_group)._replace(
        a=request.a._replace(values=windows.rows), b=factor
    )
    if request.sums_groups:
        request = request._replace(a=request.a._replace(sums=_group_sums(program, request, form)))
    request, geometry, accumulator, found = product.prepare(program, request, form)
    out = destination(program, request.out, shape, found.dtypes[0], exclusive=given)
    product.multiply(program, request, geometry, accumulator, found, by_group(out), form)


def _by_group(program: Program, groups: int, rank: int, x: Operand) -> Operand:
    """Splits the last axis of an array that broadcasts to `rank` axes, and puts the groups first."""
    if groups == 1:
        return x
    *outer, last = (1,) * (rank - len(program.shape(x))) + program.shape(x)
    strides = stretch(program.shape(x), program.strides[x.place], rank)
    split = (1, 1) if last == 1 else (groups, last // groups)
    return program.view(x, (split[0], *outer, split[1]), (strides[-1] * split[1], *strides))


def _with_scalar_terms(program: Program, request: Request) -> Request:
    for name in ("scale", "zero_point"):
        if (term := getattr(request.a, name)) is not None and math.prod(shape := program.shape(term)) != 1:
            raise ValueError(f"a convolution's a_{name} is a scalar, not an array of shape {shape}")
    return request._replace(a=with_terms_seen(request.a, lambda x: program.view(x, (), ())))


def _with_matrix(program: Program, request: Request, window: Shape, groups: int) -> Request:
    """With `b` and its terms as a 2-D product takes them. Panels cannot be cut at the edges of groups."""
    values, size = request.b.values, request.group_size
    if request.b_layout and groups > 1:
        plain = request.b._replace(values=unpacked(program, values, request.b_layout))
        return request._replace(b=plain, b_layout=None)
    if len(shape := program.shape(values)) == 2:
        return request
    taps, (channels, outputs) = math.prod(window), shape[-2:]
    repeats = taps if size is not None else 1
    if size is not None and taps > 1 and channels % size:
        raise ValueError(f"group_size={size} does not divide b's {channels} channels: {_ADVICE}")

    def term(x: Operand) -> Operand:
        own = program.shape(x)
        if len(own) > len(shape) or math.prod(own[:-2]) != 1:
            raise ValueError(f"b's scales or zero points, of shape {own}, vary along the window: {_ADVICE}")
        x = program.view(x, own[-2:], program.strides[x.place][-2:])
        if repeats == 1 or (1, 1, *own)[-2] == 1:
            return x
        return _flattened(program, program.view(x, (taps, *own[-2:]), (0, *program.strides[x.place])))

    flat = with_terms_seen(request.b, term)._replace(values=_flattened(program, values))
    assert program.shape(flat.values)[-1] == outputs
    return request._replace(b=flat)


def _flattened(program: Program, x: Operand) -> Operand:
    """As 2-D. An array whose leading axes no single stride reaches is copied."""
    (*outer, last), strides = program.shape(x), program.strides[x.place]
    sizes, (steps,) = merge_axes(tuple(outer), [strides[:-1]])
    if len(sizes) < 2:
        return program.view(x, (math.prod(outer), last), (*(steps or (0,)), strides[-1]))
    raw = x._replace(dtype=UINT8) if x.dtype in NIBBLES else x
    copy = elementwise.copy(program, raw, program.new(program.shape(x), raw.dtype))
    return _flattened(program, copy._replace(dtype=x.dtype))


def _with_integers(program: Program, request: Request) -> Request:
    """Does what `a_quantize` asks. Sums of groups need `a` less its zero point, which takes 16 bits."""
    a, dtype = request.a, request.dtype
    if request.a_quantize is not None:
        dtype = a.values.dtype if dtype is None else dtype
        a = _quantized_items(program, source := a.values, request.a_quantize)
        request = request._replace(had_float64=source.dtype == FLOAT64)
    if request.sums_groups:
        require_short_groups(request, program.shape(request.b.values)[0])
        dtype = FLOAT32 if dtype is None else dtype
        if a.zero_point is not None:
            shifted = program.new(program.shape(a.values), INT16)
            elementwise.store(program, shifted, _difference(a.values, a.zero_point))
            a = Factor(shifted, a.scale)
    return request._replace(a=a, a_quantize=None, dtype=dtype)


def _quantized_items(program: Program, x: Operand, dtype: DType) -> Factor:
    """Each item is one row, with its elements in the order in which they lie."""
    shape, strides = program.shape(x), program.strides[x.place]
    order = sorted(range(1, len(shape)), key=lambda axis: -abs(strides[axis]))
    sizes = tuple([shape[axis] for axis in order])
    turned = program.view(x, (*sizes, shape[0]), tuple([strides[axis] for axis in (*order, 0)]))
    if len(merge_axes(sizes, [program.strides[turned.place][:-1]])[0]) > 1:
        return _quantized_items(program, elementwise.copy(program, x, program.new(shape, x.dtype)), dtype)
    columns = _flattened(program, turned)
    rows = program.view(columns, program.shape(columns)[::-1], program.strides[columns.place][::-1])
    values, *terms = quantize(program, rows, dtype, "row")
    steps = dict(zip((0, *order), dense((shape[0], *sizes), dtype.itemsize), strict=True))
    by_item = shape[:1] + (1,) * (len(shape) - 1)
    return Factor(
        program.view(values, shape, tuple([steps[axis] for axis in range(len(shape))])),
        *[program.view(term, by_item, dense(by_item, term.dtype.itemsize)) for term in terms],
    )


def _group_sums(program: Program, request: Request, form: Form) -> Operand:
    """Of each window's groups along K: a product with a matrix that marks each element's group."""
    rows, size = request.a.values, request.group_size
    k = program.shape(rows)[-1]
    marks = elementwise.fill(program, program.new((k, groups := ceil_div(k, size)), INT8), 0)
    lines, shifts = program.view(marks, (k,), (groups,)), program.view(marks, (groups,), (1,))
    for run, shift in split_groups(program, size, [lines], [shifts], 0):
        strides = program.strides[run.place]
        diagonal = program.view(
            run, program.shape(run), (strides[0] + 1, strides[1]), program.views[shift.place][1]
        )
        elementwise.fill(program, diagonal, 1)
    return product.bare(program, Request(Factor(rows), Factor(marks), dtype=INT32), INT32, form=form)


@memoized
def _difference(x: Operand, zero_point: Argument) -> BoundFormula:
    recipe = Recipe()
    return recipe.fused(recipe.fold(recipe.read(x, INT16), [("sub", zero_point)]), INT16)


@memoized
def _reading(x: Argument, dtype: DType) -> BoundFormula:
    recipe = Recipe()
    return recipe.fused(recipe.read(x, dtype), dtype)


def _converted(program: Program, x: Argument, dtype: DType) -> Operand:
    if isinstance(x, Operand) and x.dtype == dtype:
        return x
    elementwise.store(program, made := program.new(program.shape(x), dtype), _reading(x, dtype))
    return made
