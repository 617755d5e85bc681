"""Where Python's arithmetic raises. It matters only to a function that may handle the exception."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

# Gives each exception and its condition, for arguments that are terms or plain numbers.
Faults = Callable[..., dict[type[Exception], Any]]

# The greatest arguments whose results fit a Python float, whatever type the kernel works in.
_EXP_LIMIT, _COSH_LIMIT = 709.782712893384, 710.4758600739439
_GAMMA_LIMIT, _LGAMMA_LIMIT = 171.6243769563027, 2.5599833278516383e305


def _finite(x: Any) -> Any:
    return abs(x) < math.inf


def _overflows(size: Any, limit: float) -> dict[type[Exception], Any]:
    return {OverflowError: (size > limit) & (size < math.inf)}


def _log(x: Any, base: Any = math.e) -> dict[type[Exception], Any]:
    return {ValueError: (x <= 0) | (base <= 0), ZeroDivisionError: base == 1}


def _power_operator(x: Any, y: Any) -> dict[type[Exception], Any]:
    finite = _finite(x) & _finite(y)
    return {
        ZeroDivisionError: finite & (x == 0) & (y < 0),
        OverflowError: finite & (abs(x) ** (y / 1024) >= 2),
    }


def _pow(x: Any, y: Any) -> dict[type[Exception], Any]:
    faults = _power_operator(x, y)
    imaginary = _finite(x) & (x < 0) & (y % 1 > 0)
    return {ValueError: faults.pop(ZeroDivisionError) | imaginary, **faults}


def _pole_of_gamma(x: Any) -> Any:
    return (x <= 0) & (x % 1 == 0)


def to_integer(x: Any) -> dict[type[Exception], Any]:
    return {ValueError: x != x, OverflowError: abs(x) == math.inf}


OF_OPERATORS: dict[str, Faults] = {
    **dict.fromkeys(("div", "floordiv", "mod"), lambda x, y: {ZeroDivisionError: y == 0}),
    "pow": _power_operator,
}

OF_MATH: dict[str, Faults] = {
    **dict.fromkeys(("log", "log2", "log10"), _log),
    **dict.fromkeys(("floor", "ceil", "trunc"), to_integer),
    **dict.fromkeys(("sin", "cos", "tan"), lambda x: {ValueError: abs(x) == math.inf}),
    **dict.fromkeys(("asin", "acos"), lambda x: {ValueError: abs(x) > 1}),
    **dict.fromkeys(("exp", "expm1"), lambda x: _overflows(x, _EXP_LIMIT)),
    **dict.fromkeys(("sinh", "cosh"), lambda x: _overflows(abs(x), _COSH_LIMIT)),
    "exp2": lambda x: {OverflowError: (x >= 1024) & (x < math.inf)},
    "sqrt": lambda x: {ValueError: x < 0},
    "log1p": lambda x: {ValueError: x <= -1},
    "acosh": lambda x: {ValueError: x < 1},
    "atanh": lambda x: {ValueError: abs(x) >= 1},
    "gamma": lambda x: {
        ValueError: _pole_of_gamma(x) | (x == -math.inf),
        OverflowError: _overflows(x, _GAMMA_LIMIT)[OverflowError] | (abs(x) <= 2.0**-1024),
    },
    "lgamma": lambda x: {ValueError: _pole_of_gamma(x), **_overflows(x, _LGAMMA_LIMIT)},
    "fmod": lambda x, y: {ValueError: ((abs(x) == math.inf) | (y == 0)) & (x == x) & (y == y)},
    "pow": _pow,
}
