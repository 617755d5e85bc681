"""`fuse`, and the callable that it returns."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import pickle
from collections.abc import Callable
from operator import attrgetter
from sys import modules
from typing import Any

import numpy as np
from numba import cloudpickle

from numgemm.api import njit_refusals
from numgemm.api.signatures import Device, DTypeLike
from numgemm.calls.call import Call
from numgemm.core import dynamo
from numgemm.core.cache import imported
from numgemm.core.errors import Stale
from numgemm.core.tracing import tracing

_OPTIONS = ("out", "out_dtype", "device")
_MOST_VARIANTS = 64
# A check may fail before the guard that shows a trace to be another call's. Only a new trace can tell.
_DOUBTS = (Stale, TypeError, ValueError)


class Fused:
    """Calls a function of arrays as one program."""

    __module__: str
    __qualname__: str
    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._variants: tuple[Any, ...] = ()  # the last to be used first
        with contextlib.suppress(ValueError):  # Some built-in functions have no signature.
            parameters = {} if isinstance(function, np.ufunc) else inspect.signature(function).parameters
            taken = [
                name for name, x in parameters.items() if name in _OPTIONS and x.kind is not x.POSITIONAL_ONLY
            ]
            if taken:
                raise TypeError(f"fuse adds the keyword {taken[0]} itself: rename the function's parameter")

    def __call__(
        self,
        /,
        *arguments: Any,
        out: Any = None,
        out_dtype: DTypeLike | tuple[DTypeLike, ...] = None,
        device: Device = None,
        **named: Any,
    ) -> Any:
        if "torch._dynamo" in modules and dynamo.is_on():
            return dynamo.call_outside(self, *arguments, out=out, out_dtype=out_dtype, device=device, **named)
        function, variants = self.__wrapped__, self._variants
        if tracing.get() is not None:
            return imported("numgemm.capture").inline(function, arguments, named, out, out_dtype)
        for variant in variants:
            if (values := variant.read(function, arguments, named)) is not None:
                try:
                    result = variant.run(out, out_dtype, device, values)
                except _DOUBTS:
                    continue
                if variant is not variants[0]:
                    self._put_first(variant)
                return result
        return self._with_new_trace("run", arguments, named, out, out_dtype, device)

    def _put_first(self, variant: Any) -> None:
        self._variants = (variant, *[x for x in self._variants if x is not variant])[:_MOST_VARIANTS]

    def _with_new_trace(
        self, action: str, arguments: tuple[Any, ...], named: dict[str, Any], *options: Any
    ) -> Any:
        function = self.__wrapped__
        traced = imported("numgemm.capture").trace(function, arguments, named)
        variant = imported("numgemm.api.variants").Variant(traced)
        if (values := variant.read(function, arguments, named)) is not None:
            with contextlib.suppress(Stale):
                result = getattr(variant, action)(*options, values)
                self._put_first(variant)
                return result
        raise TypeError(f"{self!r} cannot be fused: what it reads changed while it was traced")

    def _describe(self, arguments: tuple[Any, ...], named: dict[str, Any]) -> Call:
        options = [named.pop(name, None) for name in _OPTIONS]
        for variant in self._variants:
            if (values := variant.read(self.__wrapped__, arguments, named)) is not None:
                with contextlib.suppress(*_DOUBTS):
                    return variant.describe(*options, values)
        return self._with_new_trace("describe", arguments, named, *options)

    @dynamo.untraced
    def explain(self, /, *arguments: Any, **keywords: Any) -> str:
        """A table of the launches that this call would make: their source lines, routes and bytes stored."""
        return imported("numgemm.api.explaining").explain(self._describe(arguments, keywords))

    @dynamo.untraced
    def prepare(self, /, *arguments: Any, **keywords: Any) -> None:
        """Compile every kernel that other sizes of these arguments can reach. It runs nothing."""
        imported("numgemm.api.explaining").prepare(self._describe(arguments, keywords))

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __repr__(self) -> str:
        return f"<fused {self.__wrapped__!r}>"

    def __copy__(self) -> Fused:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Fused:
        """As with a plain function, the copy reads the same globals, and a method gets a copy of `self`."""
        function = copy.deepcopy(self.__wrapped__, memo)
        return self if function is self.__wrapped__ else Fused(function)

    def __reduce__(self) -> Any:
        """By name if another process can import it, and else by value."""
        try:
            found = attrgetter(self.__qualname__)(modules[self.__module__])
        except (AttributeError, KeyError):
            found = None
        if found is self and self.__module__ != "__main__":
            return self.__qualname__
        owner = getattr(self.__wrapped__, "__self__", None)
        if any(x is self for x in getattr(owner, "__dict__", {}).values()):  # One pickler must see the cycle.
            return fuse, (self.__wrapped__,)
        return fuse, (_ByValue(self.__wrapped__),)


class _Method(functools.partial[Any]):
    """A fused method of an instance."""

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.func, name)
        return (
            functools.partial(found, *self.args) if name in ("explain", "prepare", "__wrapped__") else found
        )


njit_refusals.refuse_instances(Fused, "a fused function")


class _ByValue:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (cloudpickle.dumps(self._function),)


def fuse(function: Callable[..., Any]) -> Fused:
    """Run a function of NumPy arrays as one fused program, on any device.

    It gives what the plain function would give, or raises a `TypeError` that names the cause and the line.
    New sizes and new values in arithmetic need no new trace. The result also takes `out`, `out_dtype` and
    `device`.
    """
    if not callable(function):
        raise TypeError(f"fuse takes a function, not a {type(function).__name__}")
    return function if isinstance(function, Fused) else Fused(function)


fuse.__module__ = "numgemm"  # pickles name it
