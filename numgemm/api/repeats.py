"""Repeats a call without validating it again, which takes longer than a small kernel does.

The full path stays the only place that knows the rules. When it has served a call on just the arrays and
numbers that a walk over the arguments finds, its program is kept under that walk's key. The key holds
all that the full path looked at, and no address or value. `any_size` extends that to other sizes.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from sys import modules
from typing import Any, NamedTuple, cast

from numgemm.api import repeat_keys
from numgemm.api.any_size import SizeFamily
from numgemm.calls.call import Call
from numgemm.core import dynamo, tensors
from numgemm.core.arrays import address
from numgemm.core.cache import MEMO_SIZE, forget_with_kernels
from numgemm.core.errors import OtherKinds, Stale
from numgemm.lowering.executable import Executable


class _Known(NamedTuple):
    run: Callable[[list[Any], list[Any]], None]
    results: Sequence[int]
    export: Callable[[Any], Any]
    wrap: Callable[..., Any] | None
    has_tensors: bool


def _raise_stale(arrays: list[Any], numbers: list[Any]) -> None:
    raise Stale


_STALE = _Known(_raise_stale, (), id, None, False)


class Repeats:
    """`gather` is a function's full path. It takes `out` first, and gives a `Call` or a lazy result.

    With `any_size`, it keeps to `Call`'s rule on sizes, and so a repeat may have other ones.
    """

    __slots__ = ("__weakref__", "_any_size", "_families", "_gather", "_known", "_size", "_split", "_walk")

    def __init__(self, gather: Callable[..., Any], any_size: bool = True, size: int = MEMO_SIZE) -> None:
        self._gather, self._any_size, self._size = gather, any_size, size
        self._known: OrderedDict[Hashable, tuple[Any, ...]] = OrderedDict()
        self._families: OrderedDict[Hashable, tuple[SizeFamily, tuple[Any, ...]]] = OrderedDict()
        self._walk: Callable[[tuple[Any, ...]], Any] = lambda arguments: ()  # until there is a call to repeat
        forget_with_kernels(self)

    def clear(self) -> None:
        self._known.clear()
        self._families.clear()

    def run(self, *arguments: Any) -> Any:
        if "torch._dynamo" in modules and dynamo.is_on():
            return dynamo.call_outside(self.run, *arguments)
        try:
            key, arrays, numbers = self._walk(arguments)
            known = self._known.get(key)
        except (TypeError, ValueError, RuntimeError):  # The full path says what is wrong, if anything.
            return self._run_in_full(arguments)
        if known is None and (known := self._resized(key)) is None:
            try:
                return self._run_in_full(arguments)
            except OtherKinds:
                self._remember(self._known, key, _STALE)
                raise
        run, results, export, wrap, has_tensors = known
        if has_tensors and tensors.are_watched():
            return self._run_in_full(arguments)
        run(arrays, numbers)
        if has_tensors and arguments[0] is not None:
            tensors.note_written(arguments[0])
        if not results:
            return arguments[0]
        return wrap(*[export(arrays[index]) for index in results]) if wrap else export(arrays[results[0]])

    def _remember(self, table: OrderedDict[Hashable, Any], key: Hashable, value: Any) -> None:
        table[key] = value
        if len(table) > self._size:
            table.popitem(last=False)

    def _resized(self, key: Hashable) -> tuple[Any, ...] | None:
        kind, sizes = self._split(key)
        if (found := self._families.get(kind)) is None or (executable := found[0].executable(sizes)) is None:
            return None
        self._remember(self._known, key, known := (executable.run, *found[1]))
        return known

    def _run_in_full(self, arguments: tuple[Any, ...]) -> Any:
        if not isinstance(call := self._gather(*arguments), Call):
            return call
        walked = self._walk_like(arguments, call) if call.repeatable and call.arrays else None
        result = call.run() if walked is None else self._run_and_learn(arguments, call, *walked)
        return arguments[0] if result is None else result

    def _walk_like(self, arguments: tuple[Any, ...], call: Call) -> tuple[Hashable, list[Any]] | None:
        """The key and the arrays, if the walk finds just what the call has gathered."""
        self._split, self._walk = repeat_keys.walk()
        try:
            key, arrays, numbers = self._walk(arguments)
            hash(key)
        except (TypeError, ValueError, RuntimeError):
            return None
        if len(arrays) != len(call.arrays) or len(numbers) != len(call.numbers):
            return None
        for found, used in zip(arrays, call.arrays, strict=True):
            if (
                found is not used
                and getattr(found, "owner", None) is not used
                and address(found) != address(used)
            ):
                return None  # a copy
        return key, arrays

    def _run_and_learn(self, arguments: tuple[Any, ...], call: Call, key: Hashable, arrays: list[Any]) -> Any:
        kind, sizes = self._split(key)
        if family := self._families.get(kind):
            ranks = [len(x.shape) for x in arrays]
            call.executable = family[0].record(sizes, ranks, lambda: self._gather(*arguments))
        result = call.run()
        executable = cast(Executable, call.executable)
        has_tensors = any([tensors.is_tensor(getattr(x, "owner", None)) for x in arrays])
        known = _Known(executable.run, executable.results, call.home.export, call.wrap, has_tensors)
        self._remember(self._known, key, known)
        if self._any_size:
            if family is None:
                self._remember(self._families, kind, family := (SizeFamily(call.site), known[1:]))
            family[0].note_miss(sizes)
        return result
