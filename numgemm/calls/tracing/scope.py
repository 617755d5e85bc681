"""What traced code sees in place of its globals and built-ins: `math.exp` and its like accept no symbol."""

from __future__ import annotations

import builtins
import dis
import functools
import inspect
import itertools
import math
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np

from numgemm.calls.tracing import faults
from numgemm.calls.tracing.paths import Path, Tracer
from numgemm.calls.tracing.symbols import STAND_INS, Symbol, extreme, fused, on_symbols
from numgemm.calls.tracing.terms import FORMS


def _unfused(function: Callable[..., Any]) -> Callable[..., Any]:
    name = f"{function.__module__}.{function.__name__}".removeprefix("builtins.")
    return on_symbols(lambda path, *_, **__: path.tracer.refuse(f"{name} has no fused form"), function)


def _print(path: Path, *values: Any, **keywords: Any) -> None:
    """Text that is only printed cannot change the result."""
    print(*("<traced number>" if type(x) is Symbol else x for x in values), **keywords)


_MATH = {name: function for name, function in vars(math).items() if inspect.isbuiltin(function)}
_REPLACEMENTS: dict[int, Any] = {
    **{
        id(function): fused(name, function, faults.OF_MATH.get(name)) if name in FORMS else _unfused(function)
        for name, function in _MATH.items()
    },
    **{id(original): stand_in for original, stand_in in STAND_INS.items()},
    id(numba.float32): STAND_INS[np.float32],
    id(numba.float64): STAND_INS[np.float64],
    id(min): extreme("least", min),
    id(max): extreme("greatest", max),
    id(np.where): fused("where", np.where),
    id(hasattr): on_symbols(lambda path, x, name: hasattr(x.kind()(), name), hasattr),
    id(print): on_symbols(_print, print),
    id(id): _unfused(id),
}
_BUILTINS = {name: _REPLACEMENTS.get(id(value), value) for name, value in vars(builtins).items()}


class _Reading(NamedTuple):
    names: frozenset[str]  # of globals and attributes
    tests_identity: bool  # with anything but None


@functools.lru_cache(maxsize=1024)
def read_code(code: types.CodeType) -> _Reading:
    inner = [read_code(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    tests_identity = any(
        this.opname == "IS_OP"
        and (last.opname, last.argval, this.is_jump_target) != ("LOAD_CONST", None, False)
        for last, this in itertools.pairwise(dis.get_instructions(code))
    )
    return _Reading(
        frozenset(code.co_names).union(*(reading.names for reading in inner)),
        tests_identity or any(reading.tests_identity for reading in inner),
    )


def _is_random(value: Any) -> bool:
    """Whether it is a generator of random numbers, or a method of one."""
    is_method = type(value) in (types.MethodType, types.BuiltinMethodType)
    kind = type(value.__self__ if is_method else value)
    return str(kind.__module__).startswith(("random", "numpy.random")) and hasattr(kind, "random")


class _View:
    """An object whose attributes come from a function."""

    def __init__(self, look_up: Callable[[str], Any]) -> None:
        self.__look_up = look_up

    def __getattr__(self, name: str) -> Any:
        return self.__look_up(name)


class Scope:
    """The substitutes of one trace. Each object has one, so identity and shared variables still work."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._made: dict[int, tuple[Any, Any]] = {}  # holds each original, lest its id be reused
        self._builtins = _BUILTINS | {"__import__": lambda *given: self._substitute(__import__(*given))}
        self._modules: dict[int, dict[str, Any]] = {}
        self._generators: set[str] = set()  # the attributes that draw random numbers, in objects met so far
        self.met_jitted = False

    def entry(self, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        substitute = self._substitute(function)
        if substitute is function and inspect.isfunction(inspect.getattr_static(type(function), "__call__")):
            return self._substitute(function.__call__)  # type: ignore[operator]
        return substitute

    def _once(self, original: Any, make: Callable[[Any], Any]) -> Any:
        if id(original) not in self._made:
            self._made[id(original)] = original, make(original)
        return self._made[id(original)][1]

    def _substitute(self, value: Any) -> Any:
        if id(value) in _REPLACEMENTS:
            return _REPLACEMENTS[id(value)]
        return value if type(value) in (float, int) else self._once(value, self._make)

    def _make(self, value: Any) -> Any:
        if isinstance(value, types.ModuleType):
            return _View(lambda name: self._substitute(getattr(value, name)))
        if isinstance(value, types.FunctionType):
            return self._defer(value)
        if _is_random(value):
            return self._refuse_randomness if callable(value) else _View(self._refuse_randomness)
        if isinstance(value, functools.partial):
            function, *arguments = map(self._substitute, (value.func, *value.args))
            return functools.partial(function, *arguments, **self._substitute_each(value.keywords))
        if isinstance(value, types.MethodType):
            self._substitute(value.__self__)  # to note its generators
            return functools.partial(self._substitute(value.__func__), value.__self__)
        if hasattr(value, "py_func"):
            self.met_jitted = True
            return self._substitute(value.py_func)
        attributes = getattr(value, "__dict__", {})
        self._generators.update(name for name, held in attributes.items() if _is_random(held))
        return value

    def _substitute_each(self, values: dict[str, Any]) -> dict[str, Any]:
        return {name: self._substitute(value) for name, value in values.items()}

    def _refuse_randomness(self, *arguments: Any, **keywords: Any) -> None:
        self._tracer.refuse("it draws random numbers")

    def _defer(self, function: types.FunctionType) -> Callable[..., Any]:
        """It is rebuilt only when called, as it may refer to itself."""

        def call(*arguments: Any, **keywords: Any) -> Any:
            return self._once(call, lambda _: self._rebuild(function))(*arguments, **keywords)

        call.__name__, call.__dict__ = function.__name__, function.__dict__
        return call

    def _rebuild(self, function: types.FunctionType) -> types.FunctionType:
        reading, original = read_code(function.__code__), function.__globals__
        self._tracer.must_be_eager |= reading.tests_identity
        names = self._modules.setdefault(id(original), {"__builtins__": self._builtins})
        for name in (*reading.names, "__name__"):
            if name in original and name not in names:
                names[name] = self._substitute(original[name])
        cells = tuple(self._once(cell, self._copy_cell) for cell in function.__closure__ or ())
        defaults = tuple(map(self._substitute, function.__defaults__ or ()))
        if self._generators & reading.names:
            self._refuse_randomness()
        copy = types.FunctionType(function.__code__, names, None, defaults, cells)
        copy.__kwdefaults__ = self._substitute_each(function.__kwdefaults__ or {})
        return copy

    def _copy_cell(self, cell: types.CellType) -> types.CellType:
        return types.CellType(self._substitute(cell.cell_contents))
