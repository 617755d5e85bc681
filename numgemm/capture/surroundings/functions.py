"""Copies of functions that read shadows, and the shadows of modules."""

from __future__ import annotations

import builtins
import functools
import operator
import sys
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

from numgemm.capture.surroundings.bytecode import habits_of, is_only_called, uses
from numgemm.capture.surroundings.constants import is_constant, pin
from numgemm.capture.surroundings.containers import Dict, flat, real_key, watch, whole
from numgemm.capture.surroundings.libraries import FOLLOWED, as_loaded, callee, is_replaced_where_called
from numgemm.capture.surroundings.objects import real_class
from numgemm.capture.surroundings.origins import is_indexed, is_library, objection
from numgemm.capture.surroundings.places import MISSING, Place, Record

_ABOUT_THE_MODULE = ("__name__", "__package__", "__spec__", "__file__")
_DISPATCHER = functools.singledispatch(id).__code__  # type: ignore[attr-defined]


class _Names(dict[str, Any]):
    """The built-ins of copied functions. Their globals are empty, so every name is looked up here."""

    def __init__(self, place: Place) -> None:
        super().__init__(__import__=self._import, __build_class__=builtins.__build_class__)
        self[FOLLOWED] = True
        self.place = place
        self.globals = {name: place.value[name] for name in _ABOUT_THE_MODULE if name in place.value}
        self.globals["__builtins__"] = self

    def __missing__(self, name: str) -> Any:
        record, place = self.place.record, self.place.entry(name, name)
        if place.value is MISSING:
            place = record.constant(vars(builtins), "builtins").entry(name, name)
        if place.value is MISSING:
            raise KeyError(name)
        return as_loaded(record, place.seen(), sys._getframe(1))

    def _import(self, name: str, *arguments: Any, **keywords: Any) -> Any:
        module, record = __import__(name, *arguments, **keywords), self.place.record
        if sys.modules.get(module.__name__) is not module:
            return record.constant(module, name).seen()
        return record.constant(sys.modules, "sys.modules").entry(module.__name__, module.__name__).seen()


def is_copy(function: Any) -> bool:
    """Whether it was made here, or by code that was."""
    return type(function) is types.FunctionType and type(function.__builtins__) is _Names  # type: ignore


def _globals(function: Place) -> dict[str, Any]:
    record = function.record
    place = record.merge(function.field("__globals__", "globals()"), "globals")
    names = record.once(("globals", place.index), lambda: _Names(place))

    def check(name: str, line: str) -> None:
        if name in names.globals and names.globals[name] is not place.entry(name, name).seen():
            record.refuse_change(f"the global {name} ({line})")

    for name, line in uses(function.value.__code__, "DELETE_GLOBAL"):
        record.refuse_change(f"the global {name} ({line})")
    for name, line in uses(function.value.__code__, "STORE_GLOBAL"):
        record.last_checks.append(functools.partial(check, name, line))
    return names.globals


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _calls(code: types.CodeType, name: str, value: Any) -> bool:
    return is_replaced_where_called(value) and is_only_called(code, name)


def _variable(place: Place, name: str, code: types.CodeType) -> Any:
    return callee(place.record, place.fix()) if _calls(code, name, place.value) else place.seen()


def _fill(cell: types.CellType, place: Place, name: str, code: types.CodeType) -> None:
    held = place.field("cell_contents", name)
    if held.value is not MISSING:
        cell.cell_contents = _variable(held, name, code)

    def check(line: str) -> None:
        if _contents(cell) is not held.seen():
            place.record.refuse_change(f"the variable {name} ({line})")

    for stored, line in uses(code, "STORE_DEREF", "DELETE_DEREF"):
        if stored == name:
            place.record.last_checks.append(functools.partial(check, line))


def copy_function(place: Place) -> types.FunctionType:
    record, real, code = place.record, place.value, place.field("__code__").fix()
    record.habits |= habits_of(code)
    closure = place.field("__closure__") if code.co_freevars else None
    held = [record.merge(closure.item(index), "cell") for index in range(len(code.co_freevars)) if closure]

    # A variable that only calls a class gets its stand-in, and so a cell that no other code sees.
    cells = tuple(
        types.CellType()
        if _calls(code, name, _contents(x.value))
        else record.once(("cell", x.index), types.CellType)
        for x, name in zip(held, code.co_freevars, strict=True)
    )
    copy = place.adopt(types.FunctionType(code, _globals(place), real.__name__, None, cells))
    copy.__qualname__, copy.__module__, copy.__doc__ = real.__qualname__, real.__module__, real.__doc__
    for cell, cell_place, name in zip(cells, held, code.co_freevars, strict=True):
        _fill(cell, cell_place, name, code)
    if real.__defaults__:
        defaults = place.field("__defaults__")
        count, names = defaults.length(), code.co_varnames[: code.co_argcount]
        copy.__defaults__ = tuple(
            _variable(defaults.item(i, names[i]), names[i], code) for i in range(-min(count, len(names)), 0)
        )
    if real.__kwdefaults__:
        defaults = place.field("__kwdefaults__")
        copy.__kwdefaults__ = {x: _variable(defaults.entry(x, x), x, code) for x in real.__kwdefaults__}
    if place.namespace().length():
        vars(copy).update(whole(Dict(place.namespace())))
    watch(place, lambda: flat(vars(copy)))
    return copy


def with_errstate(place: Place) -> Any:
    """The shadow of a function that `np.errstate` decorates, or None for any other."""
    names, closure = place.value.__code__.co_freevars, place.value.__closure__
    if names != ("func", "self") or type(_contents(closure[1])) is not np.errstate:
        return None
    place.field("__code__").fix()
    function, state = (cell.field("cell_contents", place.name) for cell in place.field("__closure__").items())
    with np.errstate(all="ignore"):
        check_error_modes(place.record, state.fix()(np.geterr)().values())
    return state.value(function.seen())


def with_dispatch(place: Place) -> Any:
    """The shadow of a function of `functools.singledispatch`, or None. Each call asks the real registry."""
    if place.value.__code__ is not _DISPATCHER:
        return None

    def dispatch(cls: type) -> Any:
        ask = operator.methodcaller("__call__", real := real_class(cls))
        return place.own("dispatch").through(place.record.once(("dispatch", id(real)), lambda: ask)).seen()

    def shadow(*arguments: Any, **keywords: Any) -> Any:
        for cls in place.value.registry if place.record.tracer.is_symbol(arguments[0]) else ():
            place.record.tracer.class_check(cls)()
        return dispatch(arguments[0].__class__)(*arguments, **keywords)

    vars(shadow)["dispatch"] = dispatch
    return place.adopt(shadow)


def check_error_modes(record: Record, modes: Iterable[Any]) -> None:
    for mode in modes:
        if mode not in (None, "ignore", "warn", "print"):
            record.tracer.refuse(
                f"np.errstate or np.seterr asks NumPy for {mode!r} on errors, which kernels cannot do"
            )


def call_cached(place: Place, /, *arguments: Any, **keywords: Any) -> Any:
    """What `functools.cache` holds is outside state like any other, so each call asks the real cache."""
    values, named = real_key(place.record, (arguments, tuple(keywords.items())))
    ask = operator.methodcaller("__call__", *values, **dict(named))
    ask = place.record.once(("cached", values, named, repr(ask)), lambda: ask)
    held = place.through(ask, f"{place.name}(...)")
    held.is_argument = False
    return held.seen()


def _library_attribute(module: Place, name: str) -> Any:
    value = getattr(module.value, name)  # it may be imported only now
    place = module.own(name)
    if place.value is not value:
        place = module.record.constant(value, place.name)
    if is_constant(value):
        return pin(place) if type(value) is not float else place.fix()
    is_helper = not callable(value) and not isinstance(value, types.ModuleType | list | dict | np.ndarray)
    if is_helper and is_library(value) and not objection(value) and not is_indexed(value):
        return place.fix()  # such as `np.s_`
    return place.seen()


def shadow_module(place: Place) -> types.ModuleType:
    record, is_users = place.record, not is_library(place.value)
    if not is_users:
        place.fix()

    def read(name: str) -> Any:
        if name in ("__class__", "__spec__"):
            return getattr(place.value, name)
        if name == "__dict__":
            return place.namespace().seen()
        if not is_users:
            return _library_attribute(place, name)
        if place.own(name).value is not MISSING:
            return place.own(name).seen()
        if place.kind is not types.ModuleType:
            record.tracer.refuse(
                f"{place.name}.{name} is computed by its module's class, which is not followed"
            )
        if place.own("__getattr__").value is MISSING:
            raise AttributeError(f"module {place.value.__name__!r} has no attribute {name!r}")
        return place.own("__getattr__").seen()(name)

    class Module(types.ModuleType):
        def __getattribute__(self, name: str) -> Any:
            return as_loaded(record, read(name), sys._getframe(1))

        def __setattr__(self, name: str, value: Any) -> None:
            place.own(name).assign(value)

        def __delattr__(self, name: str) -> None:
            record.refuse_change(f"{place.name}.{name}")

    return place.adopt(Module(place.value.__name__))
