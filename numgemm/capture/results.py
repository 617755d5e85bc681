"""Takes the arrays out of what a function returns, and puts a call's own back in their places."""

from __future__ import annotations

import enum
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numgemm.capture import host
from numgemm.capture.compounds import Complex, Selected, plain_arrays_in
from numgemm.capture.dispatch import FUNCTIONS, as_any
from numgemm.capture.leaves import Numbers, is_leaf
from numgemm.capture.recorder import Unsupported, current
from numgemm.capture.symbols import Array, Block, Number, Symbol
from numgemm.graph.traces import Result

Builder = Callable[[Sequence[Any]], Any]


def is_value(x: Any) -> bool:
    return type(x) in (Array, Block, Complex, Selected, Number, Numbers, bool) or (
        not issubclass(type(x), Symbol) and is_leaf(x)
    )


def taken_apart(returned: Any, found: list[Any]) -> Builder:
    """It adds the arrays and numbers to `found`. The builder takes one for each of those."""
    if is_value(returned):
        found.append(returned)
        return operator.itemgetter(len(found) - 1)
    if isinstance(returned, str) and "<traced " in returned:
        raise Unsupported("it returns text that is made of an array's elements")
    if returned is None or isinstance(returned, str | bytes | np.dtype | enum.Enum | type):
        return lambda results: returned
    kind: Any = type(returned)
    if isinstance(returned, tuple | list) and not issubclass(kind, Symbol):
        items = [taken_apart(x, found) for x in returned]
        make = kind if issubclass(kind, list) else lambda parts: tuple.__new__(kind, parts)
        return lambda results: make([item(results) for item in items])
    is_dict = issubclass(kind, dict)
    slots = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ()) if name[:2] != "__"]
    if (
        issubclass(kind, Symbol)
        or callable(returned)
        or not (is_dict or slots or hasattr(returned, "__dict__"))
    ):
        raise Unsupported(f"it returns a {returned.__class__.__name__}")
    entries = {key: taken_apart(x, found) for key, x in (returned.items() if is_dict else ())}
    if any(issubclass(type(key), Symbol) for key in entries):
        raise Unsupported("it returns a dict whose keys depend on its arguments")
    names = itertools.chain(getattr(returned, "__dict__", ()), [x for x in slots if hasattr(returned, x)])
    fields = {name: taken_apart(getattr(returned, name), found) for name in names}
    factory = getattr(returned, "default_factory", None) if is_dict else None

    def build(results: Sequence[Any]) -> Any:
        made: Any = kind.__new__(kind) if is_dict or kind.__module__ == "types" else object.__new__(kind)
        if factory is not None:
            made.default_factory = factory
        for key, entry in entries.items():
            made[key] = entry(results)
        for name, field in fields.items():
            object.__setattr__(made, name, field(results))
        return made

    return build


def result_of(x: Any) -> Result:
    """An `out` may overlap an input, so a result is never one itself."""
    for part in (parts := plain_arrays_in(array := as_any(x))):
        host.fold(part)
    if type(array) is Complex:
        return result_of(FUNCTIONS["stack"](parts, -1))._replace(is_complex=True)
    node = array._node
    return Result(current().snapshot(node) if node.root.op == "input" else node, array._dtype)
