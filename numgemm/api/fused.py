"""`fuse`, and the callable that it returns."""

from __future__ import annotations

import functools
import pickle
import sys
import types
import weakref
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from numba import cloudpickle

from numgemm.api import njit_refusals
from numgemm.api.lazy import any_is_lazy
from numgemm.api.repeats import Repeats
from numgemm.api.signatures import Device, DTypeLike
from numgemm.calls.fusing.scope import with_traced_math
from numgemm.core.cache import imported
from numgemm.ops.fuse import Traces


class Fused:
    """Calls a function of NumPy arrays as one kernel."""

    __module__: str
    __qualname__: str

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._traces = Traces(function)
        self._run = Repeats(functools.partial(_full_path, self._traces)).run
        self._methods: dict[int, Fused] = {}  # by the id of their instance

    def __call__(
        self,
        /,
        *arguments: Any,
        out: Any = None,
        out_dtype: DTypeLike | tuple[DTypeLike, ...] = None,
        device: Device = None,
        **named: Any,
    ) -> Any:
        if named:
            return self._run(out, out_dtype, device, tuple(named), *arguments, *named.values())
        return self._run(out, out_dtype, device, (), *arguments)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """As a method, it closes over its instance, which it does not keep alive."""
        if instance is None:
            return self
        if id(instance) not in self._methods:
            function, held = self._traces.function, weakref.proxy(instance)
            self._methods[id(instance)] = Fused(types.MethodType(with_traced_math(function), held))
            weakref.finalize(instance, self._methods.pop, id(instance), None)
        return types.MethodType(self._as_method, instance)

    def _as_method(self, instance: Any, /, *arguments: Any, **keywords: Any) -> Any:
        return self._methods[id(instance)](*arguments, **keywords)

    def __repr__(self) -> str:
        return f"<fused {self._traces.function!r}>"

    def __reduce__(self) -> Any:
        """By name if another process can import it, and else by value."""
        try:
            found = attrgetter(self.__qualname__)(sys.modules[self.__module__])
        except (AttributeError, KeyError):
            found = None
        if found is self and self.__module__ != "__main__":
            return self.__qualname__
        return fuse, (_ByValue(self._traces.function),)


njit_refusals.refuse_instances(Fused, "a fused function")


class _ByValue:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (cloudpickle.dumps(self._function),)


def _full_path(traces: Traces, *arguments: Any) -> Any:
    if any_is_lazy(arguments[4:]):
        return imported("numgemm.dask.fused").call(traces, *arguments)
    return traces.gather(*arguments)


def fuse(function: Callable[..., Any]) -> Fused:
    """Make one kernel of a function of NumPy arrays and Python scalars, on any device.

    It may use operators, elementwise ufuncs, `np.where`, `np.clip`, `astype`, `x.shape[-1]`, other fused
    functions, and `sum`, `mean`, `var`, `std`, `max`, `min`, `argmax` and `argmin` over the last axis. It
    runs once for each combination of types and ranks. The result also takes `out`, `out_dtype` and `device`.
    """
    if not callable(function):
        raise TypeError(f"fuse takes a function, not a {type(function).__name__}")
    return function if isinstance(function, Fused) else Fused(function)


fuse.__module__ = "numgemm"  # pickles name it
