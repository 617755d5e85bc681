"""Turns a formula into code, for one GPU element or one CPU vector."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

from numgemm.codegen.convert import cast, saturate, truncate
from numgemm.codegen.operations import OPERATIONS
from numgemm.codegen.target import current
from numgemm.codegen.values import Value, constant, each_lane
from numgemm.core.dtypes import BY_NAME, DType
from numgemm.core.formula import Formula

# Gives the array element, or the number, in a slot.
Reader = Callable[[int, DType], Value]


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
            case "truncate":
                value = truncate(arguments[0], dtype)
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
    """`math` says `asin` where NumPy says `arcsin`. Only the gamma functions call a library."""
    if operation := OPERATIONS.get("arc" + name[1:] if name.startswith("a") else name):
        return operation(*arguments)
    return each_lane(lambda *scalars: current().library(getattr(math, name), *scalars), *arguments)
