"""`softmax`, `layer_norm` and `rms_norm`: three short formulas over rows, and the path that they share."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from numgemm.calls.call import Call, home_of
from numgemm.calls.post_ops import as_real
from numgemm.core.cache import memoized
from numgemm.core.dtypes import FLOAT32, FLOATS, INT64, DType, promote, working_float
from numgemm.core.formula import MAXIMUM, SUM
from numgemm.core.strides import as_index
from numgemm.lowering import rows
from numgemm.lowering.operands import Argument, BoundFormula, Operand, Recipe
from numgemm.lowering.program import Program
from numgemm.lowering.results import destination


def _mean(recipe: Recipe, x: int) -> int:
    length = recipe.cast(recipe.add("length", INT64), recipe.dtype(x))
    return recipe.apply("div", recipe.reduce(SUM, x), length)


def _softmax(recipe: Recipe, x: int) -> int:
    zero, one, lowest = (recipe.constant(value, recipe.dtype(x)) for value in (0, 1, -math.inf))
    peak = recipe.reduce(MAXIMUM, x)
    is_hidden = recipe.test("eq", peak, lowest)  # a row of -inf gives zeros
    weights = recipe.apply(
        "exp_of_negative", recipe.apply("sub", x, recipe.apply("select", is_hidden, zero, peak))
    )
    share = recipe.apply("div", one, recipe.reduce(SUM, weights))
    return recipe.apply("mul", weights, recipe.apply("select", is_hidden, zero, share))


def _inverse_root(recipe: Recipe, variance: int, eps: int) -> int:
    root = recipe.apply("sqrt", recipe.apply("add", variance, eps))
    return recipe.apply("div", recipe.constant(1, recipe.dtype(root)), root)


def _rms_norm(recipe: Recipe, x: int, eps: int) -> int:
    return recipe.apply("mul", x, _inverse_root(recipe, _mean(recipe, recipe.apply("square", x)), eps))


def _layer_norm(recipe: Recipe, x: int, eps: int) -> int:
    # A large mean is rounded coarsely beside the spread, so what it misses is taken off too.
    near = recipe.apply("sub", x, _mean(recipe, x))
    missed = _mean(recipe, near)
    variance = recipe.apply(
        "sub", _mean(recipe, recipe.apply("square", near)), recipe.apply("square", missed)
    )
    variance = recipe.apply("max", variance, recipe.constant(0, recipe.dtype(x)))
    return recipe.apply("mul", recipe.apply("sub", near, missed), _inverse_root(recipe, variance, eps))


class _Request(NamedTuple):
    build: Callable[..., int]
    x: Operand
    weight: Argument | None
    bias: Argument | None
    eps: tuple[Argument, ...]
    axis: int
    out: Operand | None
    dtype: DType


def _gather(
    build: Callable[..., int],
    out: Any,
    x: Any,
    weight: Any,
    bias: Any,
    eps: Any,
    axis: Any,
    out_dtype: Any,
    device: Any,
) -> Call:
    call = Call(home_of(x), device)
    target, dtype = call.destination(out, out_dtype)
    source = call.array("x", x)
    if source.dtype not in FLOATS:
        raise TypeError(f"x must hold floats, not {source.dtype}")
    rank, axis = (
        len(shape := call.shape(source)),
        -1 if axis is None else as_index("axis", axis[0], least=None),
    )
    if not -rank <= axis < rank:
        raise ValueError(f"x of shape {shape} has no axis {axis}")
    weight = None if weight is None else call.argument("weight", weight)
    bias = None if bias is None else call.argument("bias", bias)
    numbers = () if build is _softmax else (call.number(as_real("eps", eps)),)
    request = _Request(
        build, source, weight, bias, numbers, axis, target, source.dtype if dtype is None else dtype
    )
    return call.ask(_lower, request)


# Each takes (out, x, weight, bias, eps, axis, out_dtype, device), with None for what it lacks.
gather_softmax, gather_layer_norm, gather_rms_norm = (
    functools.partial(_gather, build) for build in (_softmax, _layer_norm, _rms_norm)
)


def _lower(program: Program, request: _Request) -> None:
    shape = program.shape(request.x)
    program.require_broadcast("weight", request.weight, shape)
    program.require_broadcast("bias", request.bias, shape)
    result = destination(program, request.out, shape, request.dtype)
    if 0 not in shape:
        rows.store(program, shape, [result], _formula(request, program.inputs.has_float64), request.axis)


@memoized
def _formula(request: _Request, has_float64: bool) -> BoundFormula:
    recipe, working = Recipe(), working_float(promote(request.x.dtype, FLOAT32), request.dtype, has_float64)
    y = request.build(recipe, *(recipe.read(x, working) for x in (request.x, *request.eps)))
    for op, term in (("mul", request.weight), ("add", request.bias)):
        y = y if term is None else recipe.apply(op, y, recipe.read(term, working))
    return recipe.fused_rows((y, request.dtype))
