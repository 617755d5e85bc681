"""Chooses what the function gets for each kind of value, and checks its calls of libraries."""

from __future__ import annotations

import enum
import functools
import types
from typing import Any

import numpy as np

from numgemm.capture.surroundings import objects
from numgemm.capture.surroundings.constants import is_constant, is_plain_enum, pin
from numgemm.capture.surroundings.containers import Dict, List, whole
from numgemm.capture.surroundings.functions import (
    call_cached,
    check_error_modes,
    copy_function,
    is_copy,
    shadow_module,
    with_dispatch,
    with_errstate,
)
from numgemm.capture.surroundings.libraries import Opaque, callee, is_replaced_where_called
from numgemm.capture.surroundings.origins import (
    ARRAY_LIBRARIES,
    is_distribution,
    is_fused,
    is_library,
    is_unfollowed_function,
    is_written_in_c,
    objection,
    package_of,
)
from numgemm.capture.surroundings.places import Place, Record, Step
from numgemm.capture.surroundings.results import plain

_NUMBERS = (int, float, complex, np.generic)
_CACHED = type(functools.cache(len))


class Surroundings(Record):
    def substitute(self, place: Place) -> Any:
        value, kind, parent = place.value, place.kind, place.parent
        is_whole_argument = place.is_argument and parent is not None and parent.step is Step.GIVEN
        if self.tracer.is_leaf(value, is_whole_argument):
            if issubclass(kind, (*_NUMBERS, tuple, list)):
                return self._leaf(place)
            return self._by_identity(place, self._leaf)
        if kind is tuple:
            return tuple([item.seen() for item in place.items()])
        if kind is slice:
            return slice(*[place.field(name).seen() for name in ("start", "stop", "step")])
        if is_constant(value):
            return pin(place)
        if issubclass(kind, type):
            return self._class(place.fix())
        if kind is np.ufunc:
            return place.fix()
        if kind is types.MethodType:
            return types.MethodType(place.field("__func__").seen(), place.field("__self__", "self").seen())
        if kind in (types.BuiltinMethodType, types.MethodWrapperType) and _has_instance(value):
            owner, name = place.field("__self__", place.name), pin(place.field("__name__"))
            return lambda *arguments, **keywords: getattr(owner.seen(), name)(*arguments, **keywords)
        if kind in (staticmethod, classmethod):
            return kind(place.field("__func__", place.name).seen())
        if kind is property:
            return property(*(place.field(name, place.name).seen() for name in ("fget", "fset", "fdel")))
        if is_unfollowed_function(value):
            sees_its_caller = any(place.fix() is function for function in (locals, vars, dir))
            return value if sees_its_caller else callee(self, value)
        return self._by_identity(place, self._shadow)

    def _by_identity(self, place: Place, make: Any) -> Any:
        first = self.merge(place)
        if first is not place:
            return first.seen()
        place.is_distinct = True
        return make(place)

    def _leaf(self, place: Place) -> Any:
        self.leaves.append(place)
        return self.tracer.leaf(place.value, place.name, place.is_argument)

    def _class(self, cls: type) -> Any:
        check = self.tracer.class_check(cls)
        self.last_checks.append(lambda: check() if "class" in self.habits else None)
        if is_library(cls) or is_written_in_c(cls):
            return callee(self, cls) if objection(cls) or cls is np.errstate else cls
        if issubclass(cls, BaseException) or (issubclass(cls, enum.Enum) and is_plain_enum(cls)):
            return cls
        return objects.mirror(self, cls) if objects.can_mirror(cls) else callee(self, cls)

    def _shadow(self, place: Place) -> Any:
        value, kind = place.value, place.kind
        if kind in (list, dict):
            return place.adopt((List if kind is list else Dict)(place))
        if kind is types.FunctionType:
            return (
                value
                if is_copy(value)
                else with_errstate(place) or with_dispatch(place) or copy_function(place)
            )
        if kind is _CACHED:
            return lambda *arguments, **keywords: call_cached(place, *arguments, **keywords)
        if kind is types.MappingProxyType:
            return types.MappingProxyType(place.through(dict).seen())
        if issubclass(kind, types.ModuleType):
            return shadow_module(place)
        if issubclass(kind, functools.partial) and is_library(kind):  # A fused method is one too.
            function, arguments, keywords = (
                place.field(name).seen() for name in ("func", "args", "keywords")
            )
            return place.adopt(functools.partial(function, *arguments, **whole(keywords)))
        if package_of(kind) == "numba" and hasattr(value, "py_func"):
            return place.own("py_func").seen()
        if is_fused(value):
            place.own("__wrapped__").seen()
            return callee(self, value)
        return objects.shadow_instance(place)

    def call(self, function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        self.require_followable(function)
        if function is type and len(arguments) == 1 and not self.tracer.is_symbol(arguments[0]):
            return self._type(arguments[0])
        if function is map and arguments and is_replaced_where_called(arguments[0]):
            arguments = callee(self, arguments[0]), *arguments[1:]
        if function is print and type(keywords.get("file")) is Opaque:
            keywords["file"] = self.origins[id(keywords["file"])].value
        if function is np.errstate or function is np.seterr:
            check_error_modes(self, (*arguments, *keywords.values()))
        if package_of(function) in ARRAY_LIBRARIES and not is_fused(function):
            arguments, keywords = plain(self, (arguments, keywords), is_result=False)
        result = self.tracer.library(function)(*arguments, **keywords)
        return callee(self, result) if is_distribution(result) else result

    def _type(self, value: Any) -> Any:
        if type(value) in (List, Dict, Opaque) or isinstance(value, types.ModuleType | objects.Instance):
            return value.__class__
        if isinstance(value, objects.Mirror):
            return type(objects.real_class(value))
        return self.tracer.library(type)(value)


def _has_instance(method: Any) -> bool:
    is_function = getattr(method, "__module__", None) is not None
    return not is_function and not isinstance(method.__self__, types.ModuleType | type | None)
