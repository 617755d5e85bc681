"""Lets a fused function hand a traced scalar to `math`, whose own functions would ask for its value."""

from __future__ import annotations

import contextlib
import inspect
import math
import types
from collections.abc import Callable
from typing import Any

from numgemm.calls.fusing.symbols import accepting_scalars
from numgemm.calls.tracing.scope import read_code

_FUNCTIONS = {name: accepting_scalars(x) for name, x in vars(math).items() if inspect.isbuiltin(x)}
_REPLACEMENTS: dict[int, Any] = {
    id(math): types.SimpleNamespace(**(vars(math) | _FUNCTIONS)),
    **{id(getattr(math, name)): replacement for name, replacement in _FUNCTIONS.items()},
}


def _cell(cell: types.CellType) -> types.CellType:
    with contextlib.suppress(KeyError, ValueError):  # the latter if it is empty
        return types.CellType(_REPLACEMENTS[id(cell.cell_contents)])
    return cell


def with_traced_math(function: Callable[..., Any]) -> Callable[..., Any]:
    """A copy that shares all else with the function, and shares its globals too unless it names `math`."""
    if isinstance(function, types.MethodType):
        return types.MethodType(with_traced_math(function.__func__), function.__self__)
    if not isinstance(function, types.FunctionType):
        return function
    scope = function.__globals__
    found = {name: id(scope.get(name)) for name in read_code(function.__code__).names}
    replaced = {name: _REPLACEMENTS[key] for name, key in found.items() if key in _REPLACEMENTS}
    cells = tuple(map(_cell, function.__closure__ or ()))
    copy = types.FunctionType(
        function.__code__, scope | replaced if replaced else scope, None, function.__defaults__, cells
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
