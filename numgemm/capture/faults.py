"""Where Python's arithmetic raises. It matters only to a function that may handle the exception."""

from __future__ import annotations

import dis
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numgemm.capture.recorder import current, is_users
from numgemm.capture.surroundings.libraries import is_followed

# Gives each exception and its condition, for arguments that are symbols or plain numbers.
Faults = Callable[..., dict[type[Exception], Any]]

# The greatest arguments whose results fit a Python float, whatever type the kernel works in.
_EXP_LIMIT, _COSH_LIMIT = 709.782712893384, 710.4758600739439
_GAMMA_LIMIT, _LGAMMA_LIMIT = 171.6243769563027, 2.5599833278516383e305

# The first begins each `except`, `finally` and `with`, and the second an `except` that names a class.
_ANY_HANDLER, _EXCEPT = dis.opmap["PUSH_EXC_INFO"], dis.opmap["CHECK_EXC_MATCH"]


def may_be_handled() -> bool:
    """Whether any of the traced code that is now running has a handler for exceptions."""
    paths, frame = current().paths, sys._getframe()
    while (frame := frame.f_back) is not (paths and paths.frame) and frame is not None:  # type: ignore[assignment]
        if frame.f_code.co_exceptiontable and (is_users(frame) if paths else is_followed(frame)):
            if (_ANY_HANDLER if paths else _EXCEPT) in frame.f_code.co_code[::2]:
                return True
    return False


def raise_any(faults: Faults | None, operands: Sequence[Any]) -> None:
    """A post-op has a path for each exception. A fused function cannot branch on one."""
    if faults is None or not may_be_handled():
        return
    recorder = current()
    for exception, condition in faults(*operands).items():
        if recorder.paths is None and type(condition) is not bool:
            recorder.refuse(f"it may catch a {exception.__name__} that depends on an array's elements")
        if recorder.paths.branch(condition, is_fault=True) if recorder.paths else condition:
            raise exception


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
        OverflowError: finite & (np.power(abs(x), y / 1024) >= 2),
    }


def _pow(x: Any, y: Any) -> dict[type[Exception], Any]:
    faults = _power_operator(x, y)
    imaginary = _finite(x) & (x < 0) & (y % 1 > 0)
    return {ValueError: faults.pop(ZeroDivisionError) | imaginary, **faults}


def _pole_of_gamma(x: Any) -> Any:
    return (x <= 0) & (x % 1 == 0)


def _to_integer(x: Any) -> dict[type[Exception], Any]:
    return {ValueError: x != x, OverflowError: abs(x) == math.inf}


OF_OPERATORS: dict[str, Faults] = {
    **dict.fromkeys(("truediv", "floordiv", "mod"), lambda x, y: {ZeroDivisionError: y == 0}),
    "pow": _power_operator,
}

OF_MATH: dict[str, Faults] = {
    **dict.fromkeys(("log", "log2", "log10"), _log),
    **dict.fromkeys(("floor", "ceil", "trunc", "int", "round"), _to_integer),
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
