"""Turns a formula into code, for one GPU element or one CPU vector."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

from numgemm.codegen import maths
from numgemm.codegen.activations import ACTIVATIONS
from numgemm.codegen.convert import cast, saturate
from numgemm.codegen.target import builder, current
from numgemm.codegen.values import Value, constant, each_lane, maximum, minimum, multiply_add, select, unify
from numgemm.core.dtypes import BY_NAME, FLOAT32, DType
from numgemm.core.formula import Formula

# Gives the array element, or the number, in a slot.
Reader = Callable[[int, DType], Value]


def _keeping_nan(pick: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    return lambda x, y: select(y == y, pick(x, y), y) if x.is_float else pick(x, y)


OPERATIONS: dict[str, Callable[..., Value]] = {
    **ACTIVATIONS,
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    **{name: getattr(operator, name) for name in ("ge", "gt", "le", "lt", "eq", "ne")},
    "div": operator.truediv,
    "min": _keeping_nan(minimum),
    "max": _keeping_nan(maximum),
    "multiply_add": multiply_add,
    "select": select,
    "fmod": lambda x, y: Value(builder().frem(*(value.ir for value in unify(x, y))), x.dtype),
    "power": maths.power,  # only stored plans hold it
    "python_power": lambda x, y: select(unify(x, y)[1] == 0.0, 1.0, maths.power(x, y)),  # 1 even for NaN
    "log2": lambda x: maths.log_to_base(x, 2),
    "log10": lambda x: maths.log_to_base(x, 10),
    "hypot": maths.hypot,
    "to_float32": lambda x: cast(cast(x, FLOAT32), x.dtype),
    "erf": maths.erf,
    "copysign": lambda x, y: maths.copysign(*unify(x, y)),
    "floor": lambda x: current().intrinsic("floor", x),
    "ceil": lambda x: current().intrinsic("ceil", x),
}


def evaluate(formula: Formula, load: Reader, number: Reader, input_: Value | None = None) -> Value:
    """The formula's result. It is a scalar if all that it reads is."""
    values: dict[int, Value] = {}
    evaluate_terms(formula, range(len(formula)), values, load, number, input_)
    return values[len(formula) - 1]


def evaluate_terms(
    formula: Formula,
    terms: Iterable[int],
    values: dict[int, Value],
    load: Reader,
    number: Reader,
    input_: Value | None = None,
) -> None:
    """Add to `values` those of the terms that it lacks. It has any reduction, `length` and `column`."""
    for term in terms:
        if term in values:
            continue
        step = formula[term]
        dtype, arguments = BY_NAME[step.dtype], [values[argument] for argument in step.arguments]
        detail: Any = step.detail
        match step.op:
            case "input":
                assert input_ is not None
                value = cast(input_, dtype)
            case "load" | "load_row":
                value = load(detail, dtype)
            case "number":
                value = number(detail, dtype)
            case "constant":
                value = constant(float.fromhex(detail), dtype)
            case "cast":
                value = cast(arguments[0], dtype)
            case "store":
                value = saturate(arguments[0], dtype)
            case "traced" | "write":
                value = arguments[0]
            case "library":
                value = _library_call(detail, arguments)
            case _:
                value = OPERATIONS[step.op](*arguments)
        values[term] = value


def _library_call(name: str, arguments: list[Value]) -> Value:
    return each_lane(lambda *scalars: current().library(getattr(math, name), *scalars), *arguments)
