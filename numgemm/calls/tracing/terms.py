"""The fused form of each operator and function: the steps that it adds to a formula."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from numgemm.core.dtypes import BOOL, FLOAT64
from numgemm.core.formula import COMPARISONS, FormulaBuilder

_MAX_UNROLLED_POWER = 8


def lift(builder: FormulaBuilder, value: Term | float) -> int:
    """The step that holds `value` as a float."""
    return builder.cast(value.step, FLOAT64) if isinstance(value, Term) else builder.constant(value, FLOAT64)


def _operation(op: str, detail: str | None = None, swap: bool = False) -> Callable[..., Any]:
    result = BOOL if op in COMPARISONS else FLOAT64

    def apply(*values: Any) -> Term:
        builder = (values[0] if isinstance(values[0], Term) else values[1]).builder
        steps = [lift(builder, value) for value in (values[::-1] if swap else values)]
        return Term(builder, builder.add(op, result, *steps, detail=detail))

    return apply


def _logical(sign: str, op: str) -> Callable[[Any, Any], Any]:
    def apply(x: Any, y: Any) -> Any:
        for side in (x, y):
            if not (side.builder.dtype(side.step) == BOOL if isinstance(side, Term) else type(side) is bool):
                raise TypeError(f"{sign} can join comparisons only, not numbers: for a low bit, use % 2")
        return _operation("ne")(_operation(op)(x, y), 0)

    return apply


def _select(condition: Any, if_true: Any, if_false: Any) -> Any:
    if not isinstance(condition, Term):
        return if_true if condition else if_false
    builder = condition.builder
    steps = condition.truth(), lift(builder, if_true), lift(builder, if_false)
    return Term(builder, builder.apply("select", *steps))


def _extreme(beats: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """Python's `min` or `max`, without a path for each outcome."""
    return lambda *values: functools.reduce(lambda best, x: _select(beats(x, best), x, best), values)


def _power(x: Any, y: Any) -> Any:
    if isinstance(y, int) and 0 < y <= _MAX_UNROLLED_POWER:
        return functools.reduce(operator.mul, [x] * y)
    return _operation("python_power")(x, y)


def _modulo(x: Any, y: Any) -> Any:
    rest = _operation("fmod")(x, y)
    return _select((rest != 0) & ((rest < 0) != (y < 0)), rest + y, rest)


def _hypot(x: Any, y: Any) -> Any:
    return _operation("hypot")(x, y) if isinstance(x, Term) or isinstance(y, Term) else math.hypot(x, y)


def _log(x: Any, base: Any = None) -> Any:
    if base is None:
        return _operation("log")(x) if isinstance(x, Term) else math.log(x)
    if not isinstance(base, Term) and base in (2, 10):
        return _operation(f"log{base:.0f}")(x)
    return _log(x) / _log(base)


def _round_to_digits(x: Any, digits: int) -> Any:
    scaled = x * 10.0**digits
    return _select(abs(scaled) < math.inf, _operation("round")(scaled) / 10.0**digits, x)


class Term:
    """A step of a formula, whose operators add more steps. Plain numbers become constants."""

    __slots__ = ("builder", "step")

    def __init__(self, builder: FormulaBuilder, step: int) -> None:
        self.builder, self.step = builder, step

    def truth(self) -> int:
        return self.builder.cast(self.step, BOOL)

    def __rpow__(self, other: Any) -> Any:
        return _power(other, self)

    __add__, __sub__, __mul__, __truediv__ = (_operation(op) for op in ("add", "sub", "mul", "div"))
    __radd__, __rsub__ = _operation("add", swap=True), _operation("sub", swap=True)
    __rmul__, __rtruediv__ = _operation("mul", swap=True), _operation("div", swap=True)
    __ge__, __gt__, __le__, __lt__ = (_operation(op) for op in ("ge", "gt", "le", "lt"))
    __eq__, __ne__ = _operation("eq"), _operation("ne")  # type: ignore[assignment]
    __neg__, __abs__ = _operation("neg"), _operation("abs")
    __and__ = __rand__ = _logical("&", "min")
    __or__ = __ror__ = _logical("|", "max")
    __pow__, __mod__ = _power, _modulo


_VECTORISED = "exp log2 log10 sqrt tanh erf floor ceil copysign fmod add sub mul div neg min max round"
_FROM_LIBRARY = "sin cos tan asin acos atan atan2 sinh cosh asinh acosh atanh expm1 log1p erfc gamma lgamma"

# By their names in `math`, where it has them.
FORMS: dict[str, Callable[..., Any]] = {
    **{name: _operation(name) for name in (*_VECTORISED.split(), *COMPARISONS)},
    **{name: _operation("library", name) for name in _FROM_LIBRARY.split()},
    "hypot": lambda first, *others: functools.reduce(_hypot, others, abs(first)),
    "log": _log,
    "exp2": lambda x: _power(2.0, x),
    "cbrt": lambda x: _operation("copysign")(_power(abs(x), 1 / 3), x),
    "pow": _power,
    "square": lambda x: x * x,
    "fabs": abs,
    "trunc": lambda x: _select(x < 0, _operation("ceil")(x), _operation("floor")(x)),
    "degrees": lambda x: x * (180 / math.pi),
    "radians": lambda x: x * (math.pi / 180),
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
    "is_integer": lambda x: _operation("floor")(x) - x == 0,
    "mod": _modulo,
    "floordiv": lambda x, y: _operation("round")((x - _modulo(x, y)) / y),
    "round_to_digits": _round_to_digits,
    "and": _logical("&", "min"),
    "or": _logical("|", "max"),
    "xor": _logical("^", "ne"),
    "least": _extreme(operator.lt),
    "greatest": _extreme(operator.gt),
    "where": _select,
    "same": lambda x: x,
    "to_float32": _operation("to_float32"),
}
