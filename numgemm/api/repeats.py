"""Repeats a call without validating it again, which takes longer than a small kernel does.

The full path stays the only place that knows the rules. When it has served a call with one launch
on the caller's own arrays, that launch is kept under a key of all that the path looked at: shapes,
strides, types, names and numbers. Only addresses differ on a repeat, so only they are checked.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from numpy import empty, may_share_memory, ndarray

from numgemm.api.repeat_keys import describe
from numgemm.calls.call import Call
from numgemm.containers.packed import PackedMatrix
from numgemm.core.arrays import Array, address, overlapping_distances
from numgemm.core.cache import MEMO_SIZE
from numgemm.core.dtypes import DType
from numgemm.core.site import Site
from numgemm.core.strides import Shape
from numgemm.core.tensors import note_written
from numgemm.cpu.sites import NUMPY, backend


class _Shortcut(NamedTuple):
    """Its indices are into the arrays of a call: the result, then the arguments, then the constants."""

    launch: Callable[[tuple[Array, ...], bytes], None]
    pick: Callable[[list[Any]], tuple[Array, ...]]
    numbers: bytes
    site: Site
    shape: Shape
    dtype: DType
    # Pairs of arrays, and whether they must start at one address or must not.
    pairs: tuple[tuple[int, int, bool], ...]
    # Arrays that must not meet `out`, and the distances from it at which they would.
    apart: tuple[tuple[int, range], ...]


class Shortcuts:
    """`constants` are the arrays that calls read beside their arguments."""

    def __init__(self, constants: Iterable[Array] = ()) -> None:
        self._constants = list(constants)
        self._known: dict[tuple[Any, ...], _Shortcut] = {}
        self._plain: dict[tuple[Any, ...], tuple[Any, ...]] = {}
        self._glance: Callable[..., bytes] = lambda *arrays: b""  # until there is a product to repeat

    def forget(self) -> None:
        self._known.clear()
        self._plain.clear()

    def repeat_plain(self, out: Any, a: Any, b: Any) -> Any:
        """`repeat` for a product in NumPy with no other argument, whose key is built natively."""
        key, b = self._plain_key(out, a, b)
        if (shortcut := self._plain.get(key)) is None:
            return None
        launch, numbers, shape, result_type = shortcut
        if out is None:
            out = empty(shape, result_type)
        launch((out, a, b), numbers)
        return out

    def _plain_key(self, out: Any, a: Any, b: Any) -> tuple[tuple[str, bytes], Any]:
        """The key, and the array that holds `b`."""
        label = ""
        if type(b) is PackedMatrix and b._scale is None:
            label, b = b._label, b._data
        return (label, self._glance(a, b) if out is None else self._glance(out, a, b)), b

    def repeat(self, arguments: Sequence[Any]) -> Any:
        """The result, or None if the call must take the full path. The first argument is `out`."""
        out = arguments[0]
        key: list[Any] = []
        arrays: list[Any] = [None] if out is None else []
        if not describe(arguments, key, arrays) or not (shortcut := self._known.get(tuple(key))):
            return None
        launch, pick, numbers, site, shape, result_type, pairs, apart = shortcut
        arrays += self._constants
        for i, j, together in pairs:
            if (arrays[i] is arrays[j] or address(arrays[i]) == address(arrays[j])) != together:
                return None
        if out is None:
            arrays[0] = result = site.empty(shape, result_type)
            launch(pick(arrays), numbers)
            return site.export(result)
        result = arrays[0]
        if type(result) is ndarray and not result.flags.writeable:
            return None
        for i, distances in apart:
            if type(result) is type(arrays[i]) is ndarray:  # whose address takes a microsecond to read
                if may_share_memory(arrays[i], result):
                    return None
            elif address(arrays[i]) - address(result) in distances:
                return None
        launch(pick(arrays), numbers)
        if out is not result:
            note_written(out)
        return out

    def learn(self, arguments: Sequence[Any], call: Call) -> None:
        """Keep what the full path just did with these arguments, if doing it again would be right."""
        out = arguments[0]
        key: list[Any] = []
        arrays: list[Any] = [None] if out is None else []
        if call.launched is None or not call.repeatable or not describe(arguments, key, arrays, in_full=True):
            return
        result, launch, pack_numbers = call.launched
        arrays += self._constants
        if not result.shape or not call.arrays:
            return
        # Arguments that are the same view cannot be told apart, so a repeat must have them so too.
        first: dict[tuple[Any, ...], int] = {}
        twins = {i: first.setdefault(_identity(x), i) for i, x in enumerate(arrays) if x is not None}
        slots = [first.get(_identity(x), -1) for x in call.arrays]
        if -1 in slots:  # a copy, or the result of an earlier launch
            return
        pairs = [(i, twin, True) for i, twin in twins.items() if i != twin]
        if call.compared:
            pairs.append((slots[0], slots[1], address(call.arrays[0]) == address(call.arrays[1])))
        others = () if out is None else set(slots) - {0}
        apart = tuple((i, overlapping_distances(arrays[i], arrays[0])) for i in others)
        if len(self._known) >= MEMO_SIZE:
            self.forget()
        numbers = pack_numbers(call.numbers)
        self._known[tuple(key)] = _Shortcut(
            launch, itemgetter(0, *slots), numbers,
            call.home, result.shape, result.dtype, tuple(pairs), apart,
        )  # fmt: skip
        is_plain = slots in ([1, 2], [1, 1]) and not call.compared and all(x is None for x in arguments[3:])
        if is_plain and call.site is NUMPY:
            self._glance = backend().glance()
            (label, described), _ = self._plain_key(*arguments[:3])
            if described:
                self._plain[label, described] = launch, numbers, result.shape, result.dtype


def _identity(array: Array) -> tuple[Any, ...]:
    return type(array), address(array), array.shape, array.strides, array.dtype
