"""Surroundings for code that is traced again at each call, and so may read and change what it likes."""

from __future__ import annotations

import functools
import inspect
import types
from typing import Any

from numgemm.capture.surroundings.origins import is_fused, is_library, is_unfollowed_function, objection
from numgemm.capture.surroundings.places import Place
from numgemm.capture.surroundings.substitutes import Surroundings

_CODE = (types.FunctionType, types.MethodType, types.BuiltinFunctionType, types.ModuleType, functools.partial)


def _is_random(value: Any) -> bool:
    return "random numbers" in (objection(value) or "")


class Lenient(Surroundings):
    """It replaces only code, so that libraries take symbols, and still refuses random numbers."""

    def substitute(self, place: Place) -> Any:
        value, kind = place.value, place.kind
        if kind in (float, int, list, dict):
            return value
        is_code = issubclass(kind, _CODE) or is_unfollowed_function(value) or hasattr(kind, "py_func")
        is_code = is_code or is_fused(value) or (issubclass(kind, type) and is_library(value))
        held = () if is_code or issubclass(kind, type) else (value, *getattr(value, "__dict__", {}).values())
        if is_code or any(_is_random(type(x)) for x in held):
            return super().substitute(place)
        method = inspect.getattr_static(kind, "__call__", None)
        if place.parent is None and inspect.isfunction(method) and not is_library(method):
            return types.MethodType(self.constant(method, "__call__").seen(), value)
        return value

    def require_followable(self, function: Any) -> None:
        if _is_random(function):
            super().require_followable(function)

    def check_changes(self) -> None:
        """What it changed was a copy, or is read again at the next call."""
