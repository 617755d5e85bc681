"""Post-ops once their values have been taken out, and how they join a formula."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from numgemm.core.dtypes import BY_NAME
from numgemm.core.formula import COMPARISONS, Formula
from numgemm.core.strides import Shape
from numgemm.lowering.operands import Argument, Recipe
from numgemm.lowering.program import Program


class Stage(NamedTuple):
    """`detail` is a function's name, maybe with its numbers; a formula; or whether a scale is 0 or 1."""

    kind: str
    detail: Any
    arguments: tuple[Argument, ...]


def check_shapes(program: Program, stages: Sequence[Stage], shape: Shape) -> None:
    for place, (kind, _, arguments) in enumerate(stages):
        if kind in ("binary", "prelu"):
            program.require_broadcast(f"post_ops[{place}]'s operand", arguments[0], shape)


def apply(recipe: Recipe, x: int, stages: Sequence[Stage]) -> int:
    """They work in the type of `x`."""
    dtype = recipe.dtype(x)
    for kind, detail, arguments in stages:
        if kind == "function":
            x = _inline(recipe, x, detail, arguments)
            continue
        terms = [recipe.read(argument, dtype) for argument in arguments]
        if kind == "named":
            detail, *terms = detail[0], *[recipe.constant(number, dtype) for number in detail[1:]]
        if kind in ("eltwise", "named"):
            x = recipe.apply("mul", recipe.apply(detail, x, *terms[:-1]), terms[-1])
        elif kind == "binary":
            x = recipe.cast(combine(recipe, detail, x, terms[0]), dtype)
        elif kind == "prelu":
            negative = recipe.test("lt", x, recipe.constant(0, dtype))
            x = recipe.apply("select", negative, recipe.apply("mul", terms[0], x), x)
        else:
            old, scale, zero_point = terms
            added = recipe.apply("multiply_add", scale, recipe.apply("sub", old, zero_point), x)
            x = recipe.apply("select", recipe.test("eq", scale, recipe.constant(0, dtype)), x, added)
    return x


def combine(recipe: Recipe, op: str, x: int, y: int) -> int:
    return recipe.test(op, x, y) if op in COMPARISONS else recipe.apply(op, x, y)


def _inline(recipe: Recipe, x: int, function: Formula, constants: Sequence[Argument]) -> int:
    terms: list[int] = []
    numbers = iter(constants)
    for op, dtype, arguments, detail in function:
        retyped = recipe.dtype(x) if dtype == "float64" else BY_NAME[dtype]
        if op in ("input", "constant"):
            terms.append(x if op == "input" else recipe.read(next(numbers), retyped))
        else:
            terms.append(recipe.add(op, retyped, *(terms[i] for i in arguments), detail=detail))
    return recipe.apply("traced", terms[-1])
