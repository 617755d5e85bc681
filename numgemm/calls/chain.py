"""A chain of post-ops: gathered from a call, then added to a formula."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numgemm.calls.call import Call
from numgemm.calls.post_ops import COMPARISONS, Accumulate, Beta, Binary, Eltwise, Prelu
from numgemm.calls.tracing import trace
from numgemm.core.dtypes import BOOL
from numgemm.core.formula import Formula
from numgemm.core.strides import Shape
from numgemm.lowering.operands import Argument, Recipe, require_broadcast

MAX_POST_OPS = 32


class Stage(NamedTuple):
    """A post-op without its values. `detail` is the function's name, or a user's formula."""

    kind: str
    detail: Any
    arguments: tuple[Argument, ...]


class Traced(NamedTuple):
    """A user's function, as it was when it was traced."""

    formula: Formula


PostOp = Eltwise | Binary | Accumulate | Prelu | Traced


def normalise(post_ops: Any) -> list[PostOp]:
    if not isinstance(post_ops, list | tuple):
        raise TypeError(f"post_ops must be a list of post-ops, such as ['relu'], not {post_ops!r}")
    if len(post_ops) > MAX_POST_OPS and len(post_ops) > MAX_POST_OPS + (type(post_ops[0]) is Beta):
        raise ValueError(f"post_ops holds {len(post_ops)} post-ops: at most {MAX_POST_OPS} are allowed")
    return [op if isinstance(op, PostOp) else _from_shorthand(op) for op in post_ops]


def _from_shorthand(op: Any) -> PostOp:
    if isinstance(op, str):
        return _named(op)
    if callable(op) and not isinstance(op, type):
        return Traced(trace(op))
    raise TypeError(f"post_ops must hold names, Eltwise, Binary, Accumulate, Prelu or functions, not {op!r}")


_named = functools.cache(Eltwise)


def operand_of(op: PostOp) -> Any:
    return op.operand if isinstance(op, Binary) else op.slope if isinstance(op, Prelu) else None


def map_operand(op: PostOp, function: Callable[[Any], Any]) -> PostOp:
    if isinstance(op, Binary):
        return Binary(op.op, function(op.operand))
    return Prelu(function(op.slope)) if isinstance(op, Prelu) else op


def gather(
    call: Call, post_ops: Sequence[PostOp], out: Any, argument: Callable[[str, Any], Argument]
) -> tuple[Stage, ...]:
    stages = []
    for place, op in enumerate(post_ops):
        if isinstance(op, Eltwise):
            stage = Stage("eltwise", op._function, tuple(map(call.number, op._numbers)))
        elif isinstance(op, Binary):
            stage = Stage("binary", op.op, (argument(f"post_ops[{place}]'s operand", op.operand),))
        elif isinstance(op, Prelu):
            stage = Stage("prelu", None, (argument(f"post_ops[{place}]'s slope", op.slope),))
        elif isinstance(op, Traced):
            stage = _gather_function(call, op.formula)
        elif out is None:
            raise ValueError(f"post_ops[{place}] is Accumulate, which adds to out: pass out=")
        else:
            whole = op.scale in (0, 1)  # such a scale can leave an integer product exact
            scale = call.number(int(op.scale) if whole else float(op.scale))
            zero_point = call.argument("zero_point", operator.index(op.zero_point))
            stage = Stage("accumulate", whole, (argument("out", out), scale, zero_point))
        stages.append(stage)
    return tuple(stages)


def _gather_function(call: Call, formula: Formula) -> Stage:
    """Its constants become run-time numbers, so that a closure over a new value compiles nothing."""
    numbers = tuple(call.number(float.fromhex(str(s.detail))) for s in formula if s.op == "constant")
    blank = tuple(step._replace(detail=None) if step.op == "constant" else step for step in formula)
    return Stage("function", blank, numbers)


def apply(recipe: Recipe, x: int, stages: Sequence[Stage], shape: Shape) -> int:
    """Add the stages to a formula whose result has `shape`. They work in the type of `x`."""
    dtype = recipe.dtype(x)
    for place, (kind, detail, arguments) in enumerate(stages):
        if kind in ("binary", "prelu"):
            require_broadcast(f"post_ops[{place}]'s operand", arguments[0], shape)
        terms = [recipe.read(argument, dtype) for argument in arguments]
        if kind == "eltwise":
            x = recipe.apply("mul", recipe.apply(detail, x, *terms[:-1]), terms[-1])
        elif kind == "binary":
            x = recipe.cast(combine(recipe, detail, x, terms[0]), dtype)
        elif kind == "prelu":
            negative = recipe.test("lt", x, recipe.constant(0, dtype))
            x = recipe.apply("select", negative, recipe.apply("mul", terms[0], x), x)
        elif kind == "accumulate":
            old, scale, zero_point = terms
            added = recipe.apply("multiply_add", scale, recipe.apply("sub", old, zero_point), x)
            x = recipe.apply("select", recipe.test("eq", scale, recipe.constant(0, dtype)), x, added)
        else:
            x = _inline(recipe, x, detail, terms)
    return x


def combine(recipe: Recipe, op: str, x: int, y: int) -> int:
    return recipe.test(op, x, y) if op in COMPARISONS else recipe.apply(op, x, y)


def _inline(recipe: Recipe, x: int, function: Formula, constants: list[int]) -> int:
    terms: list[int] = []
    numbers = iter(constants)
    for op, dtype, arguments, detail in function:
        if op in ("input", "constant"):
            terms.append(x if op == "input" else next(numbers))
        else:
            retyped = BOOL if dtype == "bool" else recipe.dtype(x)
            terms.append(recipe.add(op, retyped, *(terms[i] for i in arguments), detail=detail))
    return recipe.apply("traced", terms[-1])
