"""Repeats a call without validating it again, which takes longer than a small kernel does.

The full path stays the only place that knows the rules. When it has served a call with one launch
on the caller's own arrays, that launch is kept under a key of all that the path looked at: shapes,
strides, types, names and numbers. Only addresses differ on a repeat, so only they are checked.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from numpy import dtype, empty, generic, may_share_memory, ndarray

from numgemm.arrays import Array, address, overlapping_distances
from numgemm.cache import MEMO_SIZE
from numgemm.call import Call, Held
from numgemm.dtypes import DType
from numgemm.host import NUMPY
from numgemm.packed import PackedMatrix
from numgemm.placement import site_of
from numgemm.post_ops import Accumulate, Beta, Binary, Eltwise, Prelu
from numgemm.quantized import Quantized
from numgemm.site import Site
from numgemm.strides import Shape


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

    def forget(self) -> None:
        self._known.clear()
        self._plain.clear()

    def repeat_plain(self, out: Any, a: Any, b: Any) -> Any:
        """`repeat` for a product in NumPy with no other argument. It saves 1.2 us of 3.6 on Zen 3."""
        key = _plain_key(out, a, b)
        if key is None or (shortcut := self._plain.get(key)) is None:
            return None
        launch, numbers, shape, result_type = shortcut
        b = b if type(b) is ndarray else b._data
        if out is None:
            out = empty(shape, result_type)
        elif not (flags := out.flags).writeable or out is a or out is b:
            return None
        elif not (flags.owndata and a.flags.owndata and b.flags.owndata):
            if may_share_memory(out, a) or may_share_memory(out, b):
                return None
        launch((out, a, b), numbers)
        return out

    def repeat(self, arguments: Sequence[Any]) -> Any:
        """The result, or None if the call must take the full path. The first argument is `out`."""
        out = arguments[0]
        key: list[Any] = []
        arrays: list[Any] = [None] if out is None else []
        if not _describe(arguments, key, arrays) or not (shortcut := self._known.get(tuple(key))):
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
        if type(result) is ndarray:  # whose address takes a microsecond to read
            if not result.flags.writeable:
                return None
            for i, _ in apart:
                if may_share_memory(arrays[i], result):
                    return None
        else:
            for i, distances in apart:
                if arrays[i].address - result.address in distances:
                    return None
        launch(pick(arrays), numbers)
        return out

    def learn(self, arguments: Sequence[Any], call: Call) -> None:
        """Keep what the full path just did with these arguments, if doing it again would be right."""
        out = arguments[0]
        key: list[Any] = []
        arrays: list[Any] = [None] if out is None else []
        if call.launched is None or not call.repeatable or not _describe(arguments, key, arrays):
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
            call.site, result.shape, result.dtype, tuple(pairs), apart,
        )  # fmt: skip
        if slots in ([1, 2], [1, 1]) and not call.compared and all(x is None for x in arguments[3:]):  # a @ b
            if plain_key := _plain_key(*arguments[:3]):
                self._plain[plain_key] = launch, numbers, result.shape, result.dtype


def _plain_key(out: Any, a: Any, b: Any) -> tuple[Any, ...] | None:
    key: tuple[Any, ...]
    if type(a) is not ndarray:
        return None
    if type(b) is ndarray:
        key = a.shape, a.strides, a.dtype, b.shape, b.strides, b.dtype
    elif type(b) is PackedMatrix and b._scale is None and type(b._data) is ndarray:
        key = a.shape, a.strides, a.dtype, b._signature
    else:
        return None
    if out is None:
        return key
    return (key, out.shape, out.strides, out.dtype) if type(out) is ndarray else None


def listed(items: Any) -> Any:
    """In place of anything but a list, an argument that no shortcut knows."""
    return items if type(items) is tuple or type(items) is list else (...,)


def _identity(array: Array) -> tuple[Any, ...]:
    return type(array), address(array), array.shape, array.strides, array.dtype


def _describe(values: Iterable[Any], key: list[Any], arrays: list[Any]) -> bool:
    """Add to the key and collect the arrays. False for an argument that only the full path knows."""
    for x in values:
        if x is None:
            key.append(None)
        elif (kind := type(x)) is ndarray and (shape := x.shape):
            key.append((shape, x.strides, x.dtype))
            arrays.append(x)
        elif kind is str:
            key.append(x)
        elif kind is float or kind is int or kind is bool:
            key.append((kind, x or str(x)))  # -0.0 equals 0.0
        elif kind in _PARTS:
            label, parts = _PARTS[kind](x)
            key.append((kind, label))
            if not _describe(parts, key, arrays):
                return False
        elif not _describe_other(x, key, arrays):
            return False
    return True


# What each of these brings: a label for the key, and further arguments.
_PARTS: dict[type, Callable[[Any], tuple[Any, Iterable[Any]]]] = {
    **dict.fromkeys((Accumulate, Beta), lambda op: (None, (op.scale, op.zero_point))),
    Binary: lambda op: (op.op, (op.operand,)),
    Eltwise: lambda op: (op._function, op._numbers),
    PackedMatrix: lambda b: ((b._signature, b._group_size, b._site, len(b._parts)), b._parts),
    Prelu: lambda op: (None, (op.slope,)),
    Quantized: lambda x: (x.group_size, (x.values, x.scale, x.zero_point)),
}


def _describe_other(x: Any, key: list[Any], arrays: list[Any]) -> bool:
    if type(x) is Held:
        site, array = x.site, x.array
    elif (site := site_of(x)) is not NUMPY:
        try:
            array = site.view("", x)
        except (TypeError, ValueError):  # which the full path raises under the argument's name
            return False
        if type(array) is ndarray and not array.shape:  # a scalar on the host is passed by value
            return False
    elif isinstance(x, generic) or type(x) is ndarray:
        key.append((x.dtype, x.tobytes()))
        return True
    elif isinstance(x, type | dtype) or type(x).__module__ == "torch":  # it spells a type or a device
        key.append((type(x), x))
        return True
    else:
        return False
    key.append((site, array.shape, array.strides, array.dtype))
    arrays.append(array)
    return True
