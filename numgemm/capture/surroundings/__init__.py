"""Follows what a traced function reads, or refuses.

The function runs as a copy that sees shadows of its arguments, globals, cells and defaults. A shadow records
each read as a place, and gives a symbol for an array or a number. Later calls visit the same places.
"""

from __future__ import annotations

import contextvars
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from numgemm.capture.surroundings import origins
from numgemm.capture.surroundings.bytecode import fate_of_value
from numgemm.capture.surroundings.constants import pin
from numgemm.capture.surroundings.functions import is_copy
from numgemm.capture.surroundings.lenient import Lenient
from numgemm.capture.surroundings.libraries import (
    Callee,
    callee,
    is_followed,
    is_replaced_where_called,
    unwrapped,
)
from numgemm.capture.surroundings.objects import Mirror
from numgemm.capture.surroundings.places import Record, Tracer
from numgemm.capture.surroundings.reader import Reader, reader_of
from numgemm.capture.surroundings.results import plain
from numgemm.capture.surroundings.substitutes import Surroundings

__all__ = ["Reader", "Tracer", "followed", "habits", "is_fused", "is_only_shown", "run"]

_current: contextvars.ContextVar[Record] = contextvars.ContextVar("surroundings")


def run(
    function: Callable[..., Any],
    arguments: tuple[Any, ...],
    keywords: dict[str, Any],
    tracer: Tracer,
    explore: Callable[[Any], Any] | None = None,
    is_lenient: bool = False,
) -> tuple[Any, Reader]:
    """Calls the function with a symbol in place of each leaf that it reads, or has `explore` call it.

    The reader takes a later call's function, arguments and keywords. It gives that call's leaves, in the
    order of the calls of `tracer.leaf`, or None if anything else that was read has changed.
    """
    token = _current.set(record := (Lenient if is_lenient else Surroundings)(tracer))
    try:
        with np.errstate(**record.errors):
            shadow, symbols, named = _shadows(record, function, arguments, keywords)
            result = explore(shadow) if explore else plain(record, shadow(*symbols, **named), is_result=True)
            record.check_changes()
        return result, reader_of(record, is_private=explore is not None)  # A post-op leaves nothing on disk.
    finally:
        _current.reset(token)
        record.close()


def is_fused(function: Any) -> bool:
    """Whether it is a fused function, or the shadow of one."""
    return origins.is_fused(unwrapped(function))


def habits() -> frozenset[str]:
    """Of all the code that this run has met."""
    return _current.get().habits


def is_only_shown() -> bool:
    """Whether the text that is being made can only reach a person: by a log line, an error or a debugger."""
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not run.__code__:
        if (fate := fate_of_value(frame)) in ("logged", "raised") or frame.f_globals.get("__name__") == "bdb":
            return True
        if fate == "kept" and is_followed(frame):
            return False
        frame = frame.f_back
    return frame is None


def _shadows(record: Record, function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    names = _parameter_names(function)
    positional, named = record.given(1, arguments, "arguments"), record.given(2, keywords, "keywords")
    symbols = [
        positional.item(i, names[i] if i < len(names) else "").seen() for i in range(positional.length())
    ]
    keys = map(pin, named.through(tuple).items()) if named.length() else ()
    named_symbols = {key: named.entry(key, key).seen() for key in keys}
    name = function.__name__ if type(function) is types.FunctionType else "self"
    return _as_callee(record, record.given(0, function, name).seen()), symbols, named_symbols


def _parameter_names(function: Any) -> tuple[str, ...]:
    if type(function) is types.MethodType:
        return _parameter_names(function.__func__)[1:]
    if type(function) is not types.FunctionType:
        return ()
    code = function.__code__
    return code.co_varnames[: code.co_argcount] or _parameter_names(vars(function).get("__wrapped__"))


def _as_callee(record: Record, shadow: Any) -> Any:
    return callee(record, shadow) if is_replaced_where_called(shadow) else shadow


def followed(function: Any) -> Any:
    """Inside a run, the form of a function, or of a module, whose reads are followed too."""
    record = _current.get()
    is_shadow = id(function) in record.origins or isinstance(type(function), Mirror)
    if is_shadow or is_copy(function) or type(function) is Callee:
        return function
    place = record.first_place(function)
    if place is None and type(function) is types.MethodType:
        return types.MethodType(followed(function.__func__), followed(function.__self__))
    place = place or record.constant(function, getattr(function, "__name__", "self"))
    return _as_callee(record, place.seen())
