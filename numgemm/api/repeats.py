"""Repeats a call without validating it again, which takes longer than a small kernel does.

The full path stays the only place that knows the rules. When it has served a call on just the arrays and
numbers that a walk over the arguments finds, its program is kept under that walk's key. The key holds
all that the full path looked at, and no address or value.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from sys import modules
from typing import Any, NamedTuple

from numgemm.api import repeat_keys
from numgemm.calls.call import Call
from numgemm.core import dynamo, tensors
from numgemm.core.arrays import address
from numgemm.core.cache import MEMO_SIZE, forget_with_kernels


class _Known(NamedTuple):
    run: Callable[[list[Any], list[Any]], None]
    results: list[int]
    export: Callable[[Any], Any]
    wrap: Callable[..., Any] | None
    has_tensors: bool


class Repeats:
    """`gather` is a function's full path. It takes `out` first, and gives a `Call` or a lazy result."""

    __slots__ = ("__weakref__", "_gather", "_known", "_walk")

    def __init__(self, gather: Callable[..., Any]) -> None:
        self._gather = gather
        self._known: dict[Hashable, _Known] = {}
        self._walk: Callable[[tuple[Any, ...]], Any] = lambda arguments: ()  # until there is a call to repeat
        forget_with_kernels(self)

    def clear(self) -> None:
        self._known.clear()

    def run(self, *arguments: Any) -> Any:
        if "torch._dynamo" in modules and dynamo.is_on():
            return dynamo.call_outside(self.run, *arguments)
        try:
            key, arrays, numbers = self._walk(arguments)
            run, results, export, wrap, has_tensors = self._known[key]
        except (
            KeyError,
            TypeError,
            ValueError,
            RuntimeError,
        ):  # the full path says what is wrong, if anything
            run = None
        if run is None or (has_tensors and tensors.are_watched()):
            return self._run_in_full(arguments)
        run(arrays, numbers)
        if not results:
            if has_tensors:
                tensors.note_written(arguments[0])
            return arguments[0]
        return wrap(*[export(arrays[index]) for index in results]) if wrap else export(arrays[results[0]])

    def _run_in_full(self, arguments: tuple[Any, ...]) -> Any:
        if not isinstance(call := self._gather(*arguments), Call):
            return call
        result = call.run()
        if call.repeatable and call.arrays:
            self._learn(arguments, call)
        return arguments[0] if result is None else result

    def _learn(self, arguments: tuple[Any, ...], call: Call) -> None:
        self._walk = repeat_keys.walk()
        try:
            key, arrays, numbers = self._walk(arguments)
            hash(key)
        except (TypeError, ValueError, RuntimeError):
            return
        if len(arrays) != len(call.arrays) or len(numbers) != len(call.numbers):
            return
        for found, used in zip(arrays, call.arrays, strict=True):
            if found is not used and address(found) != address(used):  # a copy
                return
        if len(self._known) >= MEMO_SIZE:
            self.clear()
        executable = call.executable
        has_tensors = any([tensors.is_tensor(getattr(x, "owner", None)) for x in arrays])
        self._known[key] = _Known(
            executable.run, executable.results, call.home.export, call.wrap, has_tensors
        )
