"""Python's own functions on traced numbers: its arithmetic, `math`, and a few built-ins."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from numgemm.capture import host
from numgemm.capture.dispatch import dispatch
from numgemm.capture.functions.elementwise import astype
from numgemm.capture.leaves import Numbers
from numgemm.capture.recorder import Unsupported, current
from numgemm.capture.symbols import Array, Block, Number, Symbol, number, term_of, weakly
from numgemm.core.dtypes import FLOAT64, INT64
from numgemm.graph.terms import Term, apply, hint, settle

PYTHON_NUMBERS = (Number, bool, int, float, complex)


def on_numbers(function: Callable[..., Any], *given: Any) -> Any:
    """It runs on the host at each call. What it gives steers the trace unless it is a number."""
    current().count_operation()
    result = apply(function, *map(term_of, given))
    if type(hint(result)) not in (int, float, complex):
        return settle(result)
    if function is operator.pow and type(result) is Term:  # Its type follows the values.
        settle(apply(type, result))
    return number(result)


def arithmetic(function: Callable[..., Any], x: Any, y: Any) -> Any:
    """Sizes that have had nothing added, or been multiplied by 1, stay the same terms."""
    if function in (operator.add, operator.sub, operator.mul, operator.floordiv):
        if type(hint(left := term_of(x))) is type(hint(right := term_of(y))) is int:
            if type(left) is Term or function is not operator.floordiv:
                current().count_operation()
                return number(function(left, right))
    return on_numbers(function, x, y)


def real_value(x: Any, convert: Callable[[Any], Any], reason: str) -> Any:
    """What Python needs as a real object, which then steers the trace."""
    try:
        found = x if type(x) is Number else host.derive(convert, x)
    except Unsupported:
        current().refuse(reason)
    return convert(settle(term_of(found)))


def _converter(kind: type) -> Callable[..., Any]:
    def converted(x: Array) -> Array:
        if x._shape:
            raise Unsupported(f"it makes a Python {kind.__name__} of a whole array, as math's functions do")
        return weakly(astype(x, FLOAT64 if kind is float else INT64), kind)

    def convert(*given: Any, **keywords: Any) -> Any:
        if len(given) != 1 or keywords or type(x := given[0]) not in (Number, Array, Block):
            return kind(*given, **keywords)
        if type(x) is Number:
            return x if x.__class__ is kind else on_numbers(kind, x)
        if host.recipe_of(None, given):
            return dispatch(kind.__name__, kind, None, given, {})
        return dispatch(kind.__name__, None, converted, given, {})

    return convert


to_float, to_int = _converter(float), _converter(int)


def _extreme(function: Callable[..., Any], beats: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """It needs no trace for each outcome."""

    def pick(best: Any, x: Any) -> Any:
        if type(best) in PYTHON_NUMBERS and type(x) in PYTHON_NUMBERS and best.__class__ is x.__class__:
            return on_numbers(function, best, x)
        is_scalar = all(
            type(y) in PYTHON_NUMBERS or (isinstance(y, Array) and not y._shape) for y in (best, x)
        )
        if is_scalar and not host.recipe_of(None, (best, x)):
            result = np.where(beats(x, best), x, best)[()]
            is_weak = all(type(y) in PYTHON_NUMBERS or y._weak for y in (best, x))
            return result.item() if is_weak else result
        return function(best, x)

    def extreme(*given: Any, **keywords: Any) -> Any:
        if keywords or len(given) < 2:
            return function(*given, **keywords)
        return functools.reduce(pick, given)

    return extreme


def _length(x: Any) -> Any:
    if type(x) is Block and x._shape:
        return number(x._shape[0])
    return host.derive(len, x) if type(x) is Numbers and x._recipe else len(x)


def _type(*given: Any, **keywords: Any) -> Any:
    return (
        given[0].__class__
        if len(given) == 1 and issubclass(type(given[0]), Symbol)
        else type(*given, **keywords)
    )


BUILT_INS: dict[Any, Callable[..., Any]] = {
    float: to_float,
    int: to_int,
    len: _length,
    type: _type,
    min: _extreme(min, operator.lt),
    max: _extreme(max, operator.gt),
}

_UFUNC_NAMES = {"pow": "power", "fabs": "abs"}


def of_math(function: Callable[..., Any]) -> Callable[..., Any]:
    name = function.__name__
    ufunc = getattr(np, _UFUNC_NAMES.get(name, "arc" + name[1:] if name.startswith("a") else name), None)
    if name in ("prod", "fsum", "dist", "sumprod"):  # They take sequences.
        return function

    def extended(*given: Any, **keywords: Any) -> Any:
        if keywords or not any(issubclass(type(x), Symbol) for x in given):
            return function(*given, **keywords)
        if host.recipe_of(None, given) and any(type(x) not in PYTHON_NUMBERS for x in given):
            return dispatch(name, function, None, given, {})
        numbers = [x if type(x) in PYTHON_NUMBERS else to_float(x) for x in given]
        if all(type(x) in PYTHON_NUMBERS for x in numbers):
            return on_numbers(function, *numbers)
        if (
            not isinstance(ufunc, np.ufunc)
            or ufunc.nin != len(given)
            or ufunc.nout > 1
            or name == "remainder"
        ):
            current().refuse(f"it uses math.{name} on an array's element: use NumPy's ufunc")
        result = ufunc(*numbers)
        return (
            (to_int if name in ("floor", "ceil", "trunc") else to_float)(result)
            if result.dtype != bool
            else result
        )

    return extended
