"""Stand-ins for what is not followed: a library's functions, and objects that cannot be looked into."""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from numgemm.capture.surroundings.bytecode import is_loading_callee
from numgemm.capture.surroundings.origins import is_indexed, is_library, objection
from numgemm.capture.surroundings.places import Place, Record

FOLLOWED = "__followed__"  # a name among the built-ins of followed code


class Callee:
    """It calls what the tracer has for a library's function."""

    def __init__(self, record: Record, function: Any) -> None:
        self._record, self._function = record, function

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self._record.call(self._function, arguments, keywords)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("__"):
            self._record.require_followable(self._function)
        value = getattr(self._function, name)
        if name == "__wrapped__" and (place := self._record.first_place(value)):
            return place.seen()
        return callee(self._record, value) if inspect.isroutine(value) else value

    def __get__(self, instance: Any, cls: Any = None) -> Any:
        binds = instance is not None and hasattr(type(self._function), "__get__")
        return types.MethodType(self, instance) if binds else self

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self

    def __getitem__(self, key: Any) -> Any:
        if is_indexed(self._function):
            return self._record.call(self._function.__getitem__, (key,), {})
        return self._function[key]

    def __instancecheck__(self, instance: Any) -> bool:
        return isinstance(instance, self._function)

    def __or__(self, other: Any) -> Any:
        return self._function | unwrapped(other)

    def __ror__(self, other: Any) -> Any:
        return other | self._function

    def __eq__(self, other: object) -> bool:
        return self is other or bool(self._function == other)

    def __hash__(self) -> int:
        return hash(self._function)

    def __repr__(self) -> str:
        return repr(self._function)


def callee(record: Record, function: Any) -> Callee:
    return record.once(("callee", id(function)), lambda: Callee(record, function))


def unwrapped(value: Any) -> Any:
    return value._function if type(value) is Callee else value


def is_followed(frame: types.FrameType) -> bool:
    return FOLLOWED in frame.f_builtins


def is_replaced_where_called(value: Any) -> bool:
    """Classes and ufuncs are compared and passed on as themselves, and have a stand-in only where called."""
    kind = type(value)
    return kind is np.ufunc or (issubclass(kind, type) and value is not super and is_library(value))


def as_loaded(record: Record, value: Any, frame: types.FrameType) -> Any:
    if is_replaced_where_called(value) and is_followed(frame) and is_loading_callee(frame):
        return callee(record, value)
    return value


class Opaque:
    """It may be passed around and tested with `is` and `isinstance`. Any other use is refused."""

    def __init__(self, kind: type, refuse: Callable[[], NoReturn]) -> None:
        object.__setattr__(self, "about", (kind, refuse))

    def __getattribute__(self, name: str) -> Any:
        kind, refuse = object.__getattribute__(self, "about")
        return kind if name == "__class__" else refuse()


def _refuse_use(self: Opaque, /, *arguments: Any, **keywords: Any) -> None:
    object.__getattribute__(self, "about")[1]()


_BINARY = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift".split()
for _name in (
    *"""call setattr delattr getitem setitem delitem iter next len contains bool index int float complex
    enter exit repr str format hash eq ne lt le gt ge neg abs""".split(),
    *_BINARY,
    *(f"r{name}" for name in _BINARY),
):
    setattr(Opaque, f"__{_name}__", _refuse_use)


def opaque(place: Place) -> Any:
    def refuse() -> NoReturn:
        if hasattr(place.kind, "__next__") and not hasattr(place.kind, "read"):
            place.record.refuse_change(f"the iterator {place.name}")
        reasons = (objection(base) or "" for base in place.kind.__mro__)
        place.record.tracer.refuse(
            next((reason for reason in reasons if "random numbers" in reason), None)
            or f"{place.name} is a {place.kind.__name__}, whose state cannot be followed"
        )

    return place.adopt(Opaque(place.kind, refuse))
