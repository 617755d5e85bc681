"""Python's own functions on traced numbers: its arithmetic, `math`, and a few built-ins."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from numgemm.capture import faults, host, reals, surroundings
from numgemm.capture.compounds import Complex, Selected
from numgemm.capture.dispatch import as_array, dispatch
from numgemm.capture.leaves import Numbers, Weights, refuse_if_disguised
from numgemm.capture.recorder import Unsupported, current
from numgemm.capture.symbols import Array, Block, Number, Symbol, number, term_of, weakly
from numgemm.core.tracing import tracing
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
    if convert is bool and current().paths and not host.recipe_of(None, (x,)):
        return current().paths.branch(x)
    try:
        found = x if type(x) is Number else host.derive(convert, x)
    except Unsupported:
        current().refuse(reason)
    return convert(settle(term_of(found)))


def of_elements(function: Callable[..., Any], *given: Any) -> Any:
    """One of `math`'s functions, `float`, `int` or `round`. The host runs it on scalars that it can have."""
    name = function.__name__
    if host.recipe_of(None, given) and not any(type(x) is Block and x._shape for x in given):
        return dispatch(name, function, None, given, {})
    form = functools.partial(reals.apply, name) if name in reals.MATH else None
    return dispatch(name if form else f"math.{name}", None, form, given, {})


def _converter(kind: type) -> Callable[..., Any]:
    def convert(*given: Any, **keywords: Any) -> Any:
        if len(given) != 1 or keywords or type(x := given[0]) not in (Number, Array, Block):
            return kind(*given, **keywords)
        if type(x) is Number:
            return x if x.__class__ is kind else on_numbers(kind, x)
        return x if x._weak is kind else of_elements(kind, x)

    return convert


to_float, to_int = _converter(float), _converter(int)


def to_complex(*given: Any, **keywords: Any) -> Any:
    def converted(*scalars: Any) -> Complex:
        if len(scalars) > 1 and any(isinstance(x, complex | np.complexfloating) for x in scalars):
            raise Unsupported("it calls complex with parts that are complex themselves")
        parts = scalars if len(scalars) > 1 else (scalars[0].real, scalars[0].imag)
        if any(map(np.ndim, parts)):
            raise Unsupported("it makes a Python complex of a whole array")
        return Complex(*[weakly(as_array(x), float) for x in parts])

    if keywords or not any(issubclass(type(x), Symbol) for x in given):
        return complex(*given, **keywords)
    if all(type(x) in PYTHON_NUMBERS for x in given):
        return on_numbers(complex, *given)
    return dispatch("complex", complex, None if host.recipe_of(None, given) else converted, given, {})


def _must_branch(x: Any, y: Any) -> bool:
    """Whether the function could tell a copy of the winner from the winner itself."""
    habits, paths = surroundings.habits(), current().paths
    if "identity" in habits and (paths or {type(x), type(y)} <= {*PYTHON_NUMBERS}):
        return True
    may_raise = isinstance(x, np.generic) != isinstance(y, np.generic) and faults.may_be_handled()
    return bool(paths) and x.__class__ is not y.__class__ and ("type" in habits or may_raise)


def _extreme(function: Callable[..., Any], beats: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """It needs no trace for each outcome."""

    def pick(best: Any, x: Any) -> Any:
        if _must_branch(best, x):
            return function(best, x)
        if type(best) in PYTHON_NUMBERS and type(x) in PYTHON_NUMBERS and best.__class__ is x.__class__:
            return on_numbers(function, best, x)
        is_scalar = all(
            type(y) in PYTHON_NUMBERS or (isinstance(y, Array) and not y._shape) for y in (best, x)
        )
        if is_scalar and not host.recipe_of(None, (best, x)):
            return dispatch(function.__name__, None, reals.choose, (beats(x, best), x, best), {})
        return function(best, x)

    def extreme(*given: Any, **keywords: Any) -> Any:
        if keywords or len(given) < 2:
            return function(*given, **keywords)
        return functools.reduce(pick, given)

    return extreme


def _length(x: Any) -> Any:
    if type(x) in (Block, Complex, Selected) and x.ndim:
        return x.shape[0]
    return host.derive(len, x) if type(x) is Numbers and x._recipe else len(x)


def _type(*given: Any, **keywords: Any) -> Any:
    is_symbol = len(given) == 1 and issubclass(type(given[0]), Symbol)
    return given[0].__class__ if is_symbol else type(*given, **keywords)


def is_instance(x: Any, kinds: Any) -> bool:
    if (
        not (answer := isinstance(x, kinds))
        and issubclass(type(x), Symbol)
        and isinstance(x, np.ndarray | np.generic)
    ):
        refuse_if_disguised(kinds)
    return answer


def _has(x: Any, name: str) -> bool:
    """The symbol of a scalar or a list has more attributes than what it stands for."""
    is_richer = type(x) in (Number, Numbers) or (type(x) is Array and x._weak)
    is_richer = is_richer or (type(x) is Complex and not isinstance(x, np.ndarray))
    return hasattr(x.__class__ if is_richer else x, name)


def _get(x: Any, name: str, *default: Any) -> Any:
    return (
        default[0]
        if default and type(x) in (Number, Numbers, Array, Complex) and not _has(x, name)
        else getattr(x, name, *default)
    )


def placeholder(x: Any) -> str:
    if type(x) is Selected:
        return f"<traced {x._dtype}, selected by a mask>"
    if type(x) in (Numbers, Weights):
        return f"<traced {x.__class__.__name__}>"
    return f"<traced {x._dtype} of shape {tuple(map(hint, x._shape))}>"


def text(x: Any, convert: Callable[[Any], str]) -> str:
    """Text that may steer the function must be the real one. A log line or an error gets a placeholder."""
    if (recorder := tracing.get()) is None:
        return placeholder(x)
    is_known = type(x) not in (Selected, Weights) and host.recipe_of(None, (x,)) is not None
    is_scalar = type(x) in (Array, Complex) and not x._shape
    if not (is_known and is_scalar and convert is not repr) and surroundings.is_only_shown():
        return placeholder(x)
    if type(x) is Numbers:
        return convert(x._as_items())
    reason = "it turns its argument into text" if recorder.paths else "it makes text of an array's elements"
    if not is_known:
        recorder.refuse(f"{reason}, other than inside a call of print or of a logger")
    return real_value(x, lambda y: y if isinstance(y, str) else convert(y), reason)


def _print(*values: Any, **keywords: Any) -> None:
    """Text that is only printed cannot change a result, so it needs no array's value."""

    def shown(x: Any) -> Any:
        if type(x) is Numbers:
            return placeholder(x)
        if isinstance(x, Array):
            return "<traced number>" if current().paths else placeholder(x)
        return x

    print(*map(shown, values), **keywords)


BUILT_INS: dict[Any, Callable[..., Any]] = {
    float: to_float,
    int: to_int,
    complex: to_complex,
    len: _length,
    id: lambda x: current().refuse("it takes the id of a number") if type(x) is Array else id(x),
    print: _print,
    isinstance: is_instance,
    hasattr: _has,
    getattr: _get,
    type: _type,
    min: _extreme(min, operator.lt),
    max: _extreme(max, operator.gt),
}


def of_cmath(function: Callable[..., Any]) -> Callable[..., Any]:
    """It runs on the host, so it takes no element of an argument."""

    def extended(*given: Any, **keywords: Any) -> Any:
        if not any(issubclass(type(x), Symbol) for x in given):
            return function(*given, **keywords)
        return dispatch(f"cmath.{function.__name__}", function, None, given, keywords)

    return extended


def of_math(function: Callable[..., Any]) -> Callable[..., Any]:
    if function.__name__ in ("prod", "fsum", "dist", "sumprod"):  # They take sequences.
        return function

    def extended(*given: Any, **keywords: Any) -> Any:
        if keywords or not any(issubclass(type(x), Symbol) for x in given):
            return function(*given, **keywords)
        if all(type(x) in PYTHON_NUMBERS for x in given):
            return on_numbers(function, *given)
        return of_elements(function, *given)

    return extended
