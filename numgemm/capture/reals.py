"""Python's arithmetic and `math` on numbers that come of an array's elements, and on whole arrays."""

from __future__ import annotations

import functools
import math
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from numgemm.capture import faults, operations
from numgemm.capture.compounds import Complex
from numgemm.capture.dispatch import implements, value_of
from numgemm.capture.functions.elementwise import astype, call_ufunc
from numgemm.capture.recorder import Unsupported, Value, current
from numgemm.capture.surroundings.libraries import is_followed
from numgemm.capture.symbols import Array, fresh, number, term_of, weakly
from numgemm.core.dtypes import FLOAT64, FLOATS, INT64
from numgemm.graph import terms

_MOST_UNROLLED_POWER = 8
_LOGICAL, _ON_BITS = ("and", "or", "xor"), ("and", "or", "xor", "invert", "lshift", "rshift")


def _strong(x: Any) -> Any:
    return fresh(x._value) if isinstance(x, Array) and x._weak else x


def _as_python(x: Any, kind: type) -> Any:
    """A whole array keeps its type, so it holds whole numbers as floats, as NumPy's `floor` does."""
    return x if x._shape else weakly(x, kind)


def operate(name: str, real: Callable[..., Any], ufunc: Any, *operands: Any) -> Any:
    """An operator whose operands are all Python's numbers."""
    kinds = [x.__class__ for x in operands]
    if name == "divmod":
        return operands[0] // operands[1], operands[0] % operands[1]
    if current().paths and name in _ON_BITS and (name not in _LOGICAL or {*kinds} != {bool}):
        raise Unsupported("it works on a number's bits, but &, | and ^ can join comparisons only")
    if complex in kinds:
        if current().paths and faults.may_be_handled():
            raise Unsupported("it may catch the errors of Python's complex arithmetic")
        if type(result := call_ufunc(ufunc, *operands)) is Complex:
            return Complex(weakly(result.real, float), weakly(result.imag, float))
        return weakly(result, float if result._dtype in FLOATS else bool)
    faults.raise_any(faults.OF_OPERATORS.get(name), operands)
    if (kind := type(real(*[each(1) for each in kinds]))) is not bool:
        operands = tuple(
            [weakly(x, int) if isinstance(x, Array) and x._weak is bool else x for x in operands]
        )
    if name == "pow" and (kind is float or current().paths):
        return weakly(_power(*operands), kind)
    return weakly(call_ufunc(ufunc, *map(_strong, operands)), kind)


def _step(op: str, *operands: Any, detail: str | None = None) -> Array:
    """An operation that no ufunc of NumPy's has."""
    recorder, values = current(), [value_of(x) for x in operands]
    dtype = common if (common := operations.common_type(*values)) in FLOATS else FLOAT64
    nodes = [recorder.convert(x, dtype) for x in values]
    return fresh(Value(recorder.add(op, nodes[0].dtype, *nodes, detail=detail), dtype))


def _power(x: Any, y: Any) -> Any:
    if not isinstance(y, Array) and isinstance(y, int) and 0 < y <= _MOST_UNROLLED_POWER:
        return functools.reduce(operator.mul, [_strong(x)] * int(y))
    return _step("python_power", x, y)


def _log(x: Any, base: Any = None) -> Any:
    if base is None:
        return np.log(x)
    if not isinstance(base, Array) and base in (2, 10):
        return np.log2(x) if base == 2 else np.log10(x)
    divisor = np.log(base) if isinstance(base, Array) else number(terms.apply(math.log, term_of(base)))
    return np.log(x) / divisor


_UFUNCS = """sqrt cbrt exp exp2 expm1 log2 log10 log1p sin cos tan sinh cosh tanh floor ceil trunc fabs fmod
    copysign degrees radians isnan isinf isfinite"""

# These go by their names in `math`, and `float`, `int` and `round` by their own.
MATH: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _UFUNCS.split()},
    **{name: getattr(np, f"arc{name[1:]}") for name in "asin acos atan atan2 asinh acosh atanh".split()},
    **{name: functools.partial(_step, name) for name in ("erf", "erfc")},
    **{name: functools.partial(_step, "library", detail=name) for name in ("gamma", "lgamma")},
    "hypot": lambda first, *others: functools.reduce(np.hypot, others, abs(first)),
    "log": _log,
    "pow": _power,
    "float": lambda x: x,
    "int": np.trunc,
    "round": np.rint,
}
_TO_INTEGERS = ("floor", "ceil", "trunc", "int", "round")


def apply(name: str, *given: Any) -> Any:
    """One of `MATH`. Scalars give Python's numbers, and whole arrays are taken element by element."""
    if not all([isinstance(x, Array | int | float | np.generic | np.ndarray) for x in given]):
        raise TypeError(f"{name} takes real numbers")
    if name in _TO_INTEGERS and given[0]._dtype not in FLOATS:
        return _as_python(astype(given[0], INT64), int)
    operands = [*map(_as_float, given)]
    if not any([isinstance(x, Array) and x._shape for x in operands]):
        faults.raise_any(faults.OF_MATH.get(name), operands)
    result = MATH[name](*operands)
    if name in _TO_INTEGERS and not result._shape and not current().paths:
        result = astype(result, INT64)
    return _as_python(result, int if name in _TO_INTEGERS else float if result._dtype in FLOATS else bool)


def _as_float(x: Any) -> Any:
    if not isinstance(x, Array):
        return x.item() if isinstance(x, np.generic) else x
    return _as_python(x if x._shape and x._dtype in FLOATS else astype(x, FLOAT64), float)


def round_to(x: Any, digits: Any) -> Any:
    scaled = _strong(x) * 10.0**digits
    return weakly(np.where(np.isfinite(scaled), np.rint(scaled) / 10.0**digits, x), x._weak)


@implements("ndarray.is_integer")
def is_integer(x: Any) -> Any:
    return weakly(np.floor(x) - x == 0, bool)


class Member:
    """A member of arrays. A Python number has its own, or lacks it for code that would catch the error."""

    _OWN = {"real": operator.pos, "imag": lambda x: x.__class__().imag, "conjugate": lambda x: x.__pos__}

    def __init__(self, name: str, member: Any) -> None:
        self._name, self._member = name, member

    def __get__(self, x: Any, owner: Any = None) -> Any:
        if x is not None and x._weak:
            if self._name in self._OWN:
                return self._OWN[self._name](x)
            if is_followed(sys._getframe(1)) and faults.may_be_handled():
                raise AttributeError
        return self._member.__get__(x, owner) if hasattr(self._member, "__get__") else self._member


def choose(condition: Any, x: Any, y: Any) -> Any:
    """Between two scalars, as `min` and `max` do."""
    if any([isinstance(z, np.generic | np.ndarray) for z in (x, y)]):
        return np.where(condition, x, y)[()]
    kind = max([x.__class__, y.__class__], key=(bool, int, float).index)
    return weakly(np.where(condition, _strong(x), _strong(y)), kind)
