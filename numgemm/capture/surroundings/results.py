"""Turns shadows back into plain containers, for the tracer."""

from __future__ import annotations

import collections
import enum
import operator
import types
from typing import Any

from numgemm.capture.surroundings import objects
from numgemm.capture.surroundings.containers import Dict, List, whole
from numgemm.capture.surroundings.libraries import Callee, Opaque, unwrapped
from numgemm.capture.surroundings.origins import is_library
from numgemm.capture.surroundings.places import Record


def plain(record: Record, value: Any, is_result: bool) -> Any:
    """Containers of the real types, which hold symbols.

    For a library's arguments, the user's objects stay shadows, so that their methods are still followed.
    """
    open_ids: set[int] = set()

    def convert(x: Any) -> Any:
        if record.tracer.is_symbol(x):
            return x
        if id(x) in open_ids:
            record.tracer.refuse("a container holds itself")
        open_ids.add(id(x))
        converted = convert_once(whole(x) if type(x) in (List, Dict) else x)
        open_ids.remove(id(x))
        return converted

    def convert_once(x: Any) -> Any:
        kind, real = type(x), objects.real_class(type(x))
        if kind in (tuple, list):
            items = [convert(item) for item in x]
            return x if all(map(operator.is_, items, x)) else kind(items)
        if kind is dict:
            return {convert(key): convert(item) for key, item in x.items()}
        if real is not kind and issubclass(real, enum.Enum):
            return record.origins[id(x)].value if is_result else x
        if real is not kind and (is_result or is_library(real)):
            return rebuild(x, real)
        if not is_result:
            return x
        if kind in (
            collections.OrderedDict,
            collections.defaultdict,
            collections.deque,
            types.SimpleNamespace,
        ):
            return rebuild(x, kind)
        if issubclass(kind, objects.Mirror):
            return objects.real_class(x)
        if kind is Callee:
            return unwrapped(x)
        if kind is Opaque or id(x) in record.origins or kind in (types.FunctionType, types.GeneratorType):
            record.tracer.refuse(f"it returns a {x.__class__.__name__}")
        return x

    def rebuild(x: Any, real: type) -> Any:
        base = objects.c_base(real)
        parts = [] if base in (object, types.SimpleNamespace) else [*map(convert, objects.contents(x))]
        made = base.__new__(real, parts) if base is tuple else base.__new__(real)
        if base not in (object, types.SimpleNamespace, tuple):
            objects.fill(made, parts, x)
        held = objects.attributes(x) if type(x) is not real else getattr(x, "__dict__", {})
        for name, item in list(held.items()):
            object.__setattr__(made, name, convert(item))
        return made

    return convert(value)
