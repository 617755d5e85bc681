"""Turns a user's function of one float into a formula, by running it on a symbol.

A formula vectorises, runs on every device and keeps float32 work in float32, none of which holds
for a compiled scalar function. Each branch is taken both ways, and the outcomes join in a `select`.
"""

from __future__ import annotations

import builtins
import functools
import inspect
import math
import numbers
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

import numba
import numpy as np

from numgemm.dtypes import BOOL, FLOAT64
from numgemm.formula import Formula, FormulaBuilder

_MAX_PATHS = 512
_MAX_UNROLLED_POWER = 8


def trace(function: Callable[[Any], Any]) -> Formula:
    """Its float steps are typed float64, to be retyped by whoever uses it."""
    tracer = _Tracer()
    try:
        return tracer.finish(tracer.explore(_substitute(function), {}))
    except Exception as error:
        name = getattr(function, "__qualname__", repr(function))
        raise TypeError(
            f"post_ops: the function {name} cannot be fused ({type(error).__name__}: {error}). It must "
            f"map one float to one float, using arithmetic, branches and math.*"
        ) from error


class _Undecided(BaseException):
    """The function branched on a condition that this path has not settled."""


class _Tracer(FormulaBuilder):
    def __init__(self) -> None:
        super().__init__()
        self.decisions: dict[int, bool] = {}
        self._paths = 0

    def explore(self, function: Callable[[Any], Any], decisions: dict[int, bool]) -> int:
        self._paths += 1
        if self._paths > 2 * _MAX_PATHS or len(decisions) > 64:
            raise ValueError("it has too many paths, or a loop whose length depends on its argument")
        self.decisions = decisions
        try:
            return self.term(function(_Symbol(self, self.add("input", FLOAT64))))
        except _Undecided as undecided:
            condition = undecided.args[0]
        outcomes = [self.explore(function, {**decisions, condition: taken}) for taken in (True, False)]
        return self.apply("select", condition, *outcomes)

    def term(self, value: Any) -> int:
        if isinstance(value, _Symbol):
            return self.cast(value.term, FLOAT64)
        if not isinstance(value, numbers.Real | np.bool_):
            raise TypeError(f"{value!r} is not a real number")
        return self.constant(float(value), FLOAT64)


def _operation(op: str, detail: str | None = None, swap: bool = False) -> Callable[..., Any]:
    result = BOOL if op in ("ge", "gt", "le", "lt", "eq", "ne") else FLOAT64

    def apply(*values: Any) -> _Symbol:
        tracer = next(value.tracer for value in values if isinstance(value, _Symbol))
        terms = [tracer.term(value) for value in (values[::-1] if swap else values)]
        return _Symbol(tracer, tracer.add(op, result, *terms, detail=detail))

    return apply


def _logical(sign: str, op: str) -> Callable[[Any, Any], Any]:
    def apply(x: Any, y: Any) -> Any:
        for side in (x, y):
            if not (
                side.tracer.dtype(side.term) == BOOL if isinstance(side, _Symbol) else type(side) is bool
            ):
                raise TypeError(f"{sign} can join comparisons only, not numbers: for a low bit, use % 2")
        return _operation("ne")(_operation(op)(x, y), 0)

    return apply


def _select(condition: Any, if_true: Any, if_false: Any) -> Any:
    if not isinstance(condition, _Symbol):
        return if_true if condition else if_false
    tracer = condition.tracer
    terms = condition.truth(), tracer.term(if_true), tracer.term(if_false)
    return _Symbol(tracer, tracer.apply("select", *terms))


def _power(x: Any, y: Any) -> Any:
    if isinstance(y, int) and 0 < y <= _MAX_UNROLLED_POWER:
        return functools.reduce(operator.mul, [x] * y)
    return _operation("power")(x, y)


def _modulo(x: Any, y: Any) -> Any:
    rest = _operation("fmod")(x, y)
    return _select((rest != 0) & ((rest < 0) != (y < 0)), rest + y, rest)


def _floor_divide(x: Any, y: Any) -> Any:
    return _operation("round")((x - _modulo(x, y)) / y)


def _hypot(x: Any, y: Any) -> Any:
    """Without squaring either side, which could overflow."""
    long, short = _operation("max")(abs(x), abs(y)), _operation("min")(abs(x), abs(y))
    ratio = _select(short == long, 1.0, short / long)
    return long * _operation("sqrt")(1 + ratio * ratio)


def _truncate(x: Any) -> Any:
    return _select(x < 0, _operation("ceil")(x), _operation("floor")(x))


class _Symbol:
    """Stands for a float, or for the bool that a comparison gives."""

    def __init__(self, tracer: _Tracer, term: int) -> None:
        self.tracer, self.term = tracer, term

    def truth(self) -> int:
        return self.tracer.cast(self.term, BOOL)

    def __bool__(self) -> bool:
        if self.truth() not in self.tracer.decisions:
            raise _Undecided(self.truth())
        return self.tracer.decisions[self.truth()]

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any) -> Any:
        name = _NUMPY_NAMES.get(ufunc.__name__, ufunc.__name__.replace("arc", "a"))
        if method != "__call__" or name not in _FUNCTIONS:
            raise TypeError(f"np.{ufunc.__name__} has no fused form")
        return _FUNCTIONS[name](*(x if isinstance(x, _Symbol) else float(x) for x in inputs))

    def __round__(self, digits: int = 0) -> Any:
        return _operation("round")(self * 10.0**digits) / 10.0**digits

    def __rpow__(self, other: Any) -> Any:
        return _power(other, self)

    def __rmod__(self, other: Any) -> Any:
        return _modulo(other, self)

    def __rfloordiv__(self, other: Any) -> Any:
        return _floor_divide(other, self)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return _floor_divide(self, other), _modulo(self, other)

    def __float__(self) -> float:
        raise TypeError("it hands its argument to a function that has no fused form")

    def __pos__(self) -> _Symbol:
        return self

    __add__, __sub__, __mul__, __truediv__ = (_operation(op) for op in ("add", "sub", "mul", "div"))
    __radd__, __rsub__ = _operation("add", swap=True), _operation("sub", swap=True)
    __rmul__, __rtruediv__ = _operation("mul", swap=True), _operation("div", swap=True)
    __ge__, __gt__, __le__, __lt__ = (_operation(op) for op in ("ge", "gt", "le", "lt"))
    __eq__, __ne__ = _operation("eq"), _operation("ne")  # type: ignore[assignment]
    __neg__, __abs__ = _operation("neg"), _operation("abs")
    __and__ = __rand__ = _logical("&", "min")
    __or__ = __ror__ = _logical("|", "max")
    __xor__ = __rxor__ = _logical("^", "ne")
    __pow__, __mod__, __floordiv__ = _power, _modulo, _floor_divide


_VECTORISED = "exp sqrt tanh erf floor ceil copysign fmod add sub mul div neg min max ge gt le lt eq ne round"
_FROM_LIBRARY = "sin cos tan asin acos atan atan2 sinh cosh asinh acosh atanh expm1 log1p erfc gamma lgamma"
_log = _operation("log")

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: _operation(name) for name in _VECTORISED.split()},
    **{name: _operation("library", name) for name in _FROM_LIBRARY.split()},
    "hypot": lambda *sides: functools.reduce(_on_symbols(_hypot, math.hypot), sides, 0.0),
    "log": lambda x, base=None: _log(x) if base is None else _math("log")(x) / _math("log")(base),
    "log2": lambda x: _log(x) / math.log(2),
    "log10": lambda x: _log(x) / math.log(10),
    "exp2": lambda x: _power(2.0, x),
    "cbrt": lambda x: _operation("copysign")(_power(abs(x), 1 / 3), x),
    "pow": _power,
    "square": lambda x: x * x,
    "fabs": abs,
    "trunc": _truncate,
    "degrees": lambda x: x * (180 / math.pi),
    "radians": lambda x: x * (math.pi / 180),
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
}

_NUMPY_NAMES = {
    **{"subtract": "sub", "multiply": "mul", "divide": "div", "negative": "neg", "power": "pow"},
    **{"greater": "gt", "greater_equal": "ge", "less": "lt", "less_equal": "le", "equal": "eq"},
    **{"not_equal": "ne", "absolute": "fabs", "minimum": "min", "maximum": "max", "rint": "round"},
}


def _on_symbols(symbolic: Callable[..., Any], ordinary: Callable[..., Any]) -> Callable[..., Any]:
    def either(*values: Any, **keywords: Any) -> Any:
        return (symbolic if any(isinstance(x, _Symbol) for x in values) else ordinary)(*values, **keywords)

    return either


def _math(name: str) -> Callable[..., Any]:
    return _on_symbols(_FUNCTIONS[name], getattr(math, name))


def _unfused(function: Callable[..., Any]) -> Callable[..., Any]:
    def refuse(*values: Any, **keywords: Any) -> Any:
        raise TypeError(f"math.{function.__name__} has no fused form")

    return _on_symbols(refuse, function)


def _extreme(beats: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """Python's `min` or `max`, without a path for each outcome."""
    return lambda *values: functools.reduce(lambda best, x: _select(beats(x, best), x, best), values)


_FLOAT_TYPES = (float, np.float32, np.float64, numba.float32, numba.float64)
_REPLACEMENTS = {
    **{id(function): _unfused(function) for function in vars(math).values() if inspect.isbuiltin(function)},
    **{id(getattr(math, name)): _math(name) for name in _FUNCTIONS if hasattr(math, name)},
    **{id(kind): _on_symbols(operator.pos, kind) for kind in _FLOAT_TYPES},
    id(int): _on_symbols(_truncate, int),
    id(min): _on_symbols(_extreme(operator.lt), min),
    id(max): _on_symbols(_extreme(operator.gt), max),
    id(np.where): _select,
    id(__import__): lambda *arguments: _Module(__import__(*arguments)),
}
_BUILTINS = {name: _REPLACEMENTS.get(id(value), value) for name, value in vars(builtins).items()}


class _Module:
    def __init__(self, module: types.ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return _substitute(getattr(self._module, name))


def _substitute(value: Any) -> Any:
    """What traced code sees in place of `value`. `math.exp` and its like accept no symbol."""
    if id(value) in _REPLACEMENTS:
        return _REPLACEMENTS[id(value)]
    if isinstance(value, types.ModuleType):
        return _Module(value)
    if isinstance(value, functools.partial):
        return functools.partial(_substitute(value.func), *value.args, **value.keywords)
    if isinstance(value, types.MethodType):
        return functools.partial(_substitute(value.__func__), value.__self__)
    if isinstance(value, types.FunctionType):  # rebuilt only when called, as it may refer to itself
        return lambda *arguments, **keywords: _rebuild(value)(*arguments, **keywords)
    return _substitute(value.py_func) if hasattr(value, "py_func") else value


def _rebuild(function: types.FunctionType) -> types.FunctionType:
    scope = function.__globals__
    names = {name: _substitute(scope[name]) for name in _names(function.__code__) if name in scope}
    cells = tuple(types.CellType(_substitute(cell.cell_contents)) for cell in function.__closure__ or ())
    defaults = tuple(map(_substitute, function.__defaults__ or ()))
    copy = types.FunctionType(function.__code__, names | {"__builtins__": _BUILTINS}, None, defaults, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names(inner)
