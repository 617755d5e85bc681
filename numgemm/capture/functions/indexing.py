"""Indexing, to read and to write, and the gathers."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from numgemm.capture import host, operations
from numgemm.capture.dispatch import as_array, axis_of, implements, size_of
from numgemm.capture.functions.creation import assigned, steps_between
from numgemm.capture.functions.shapes import arranged, ravel, reshaped, squeeze
from numgemm.capture.leaves import Numbers
from numgemm.capture.recorder import Unsupported, Value, current
from numgemm.capture.symbols import Array, Block, Number, fresh, holding, number, stretch, write
from numgemm.core.dtypes import BOOL, INT64
from numgemm.core.sizes import greatest, least
from numgemm.graph import views
from numgemm.graph.terms import Scalar, Term, apply, on_sizes
from numgemm.graph.views import Index, along
from numgemm.lowering import gathers
from numgemm.lowering.fused.routines import Lowered
from numgemm.lowering.operands import Operand
from numgemm.lowering.program import Program


@on_sizes
def _position(index: int, size: int) -> int:
    if not -size <= index < size:
        raise IndexError(f"index {index} is out of bounds for an axis of size {size}")
    return index + size if index < 0 else index


@on_sizes
def _bound(index: int, size: int, lowest: int) -> int:
    """A slice's end, from `lowest`, which is -1 for a slice that runs backwards."""
    return greatest(index + size, lowest) if index < 0 else least(index, size + lowest)


@on_sizes
def _shortened(size: int, by: int) -> int:
    return greatest(size - by, 0)


def sliced(size: Scalar, key: slice) -> tuple[Scalar, Scalar, int]:
    """The start, the length and the step."""
    if (step := 1 if key.step is None else operator.index(key.step)) == 0:
        raise ValueError("slice step cannot be zero")
    start, stop = (None if x is None else size_of(x) for x in (key.start, key.stop))
    if step > 0 and type(start) is not Term and (start or 0) >= 0:
        first = start or 0  # It may lie past the end, of a view that is then empty.
        if step == 1 and type(stop) is not Term and (stop is None or stop < 0):
            return first, apply(_shortened, size, first - (stop or 0)) if first or stop else size, 1
    else:
        first = size - 1 if start is None else apply(_bound, start, size, -(step < 0))
    last = (size if step > 0 else -1) if stop is None else apply(_bound, stop, size, -(step < 0))
    return first, apply(steps_between, first, last, step), step


def _item(key: Any) -> Any:
    """One of None, an ellipsis, a slice, a scalar on the host, and an array."""
    if key is None or key is ... or type(key) is slice:
        return key
    if isinstance(key, bool | np.bool_):
        raise Unsupported("it indexes with True or False")
    if type(key) in (int, Number) or (isinstance(key, np.integer) and type(key) is not Array):
        if not isinstance(key, int | np.integer):
            raise IndexError(
                f"only integers, slices, ..., None and arrays are indices, not {key.__class__.__name__}"
            )
        return size_of(key)
    if isinstance(key, str):
        raise Unsupported(f"it indexes an array with the name {key!r}")
    if (array := as_array(key))._dtype.kind not in "biu":
        if type(key) is not Block and not isinstance(key, np.ndarray) and array._shape and not len(key):
            return fresh(operations.astype(current(), array._value, INT64))
        raise IndexError(f"arrays used as indices must be of integer or boolean type, not {array._dtype}")
    if not array._shape and array._dtype != BOOL and host.recipe_of(None, (array,)):
        return size_of(array)
    return array


def _items(key: Any, rank: int) -> list[Any]:
    """One for each axis, and each new one. An ellipsis that stands for no axis stays."""
    is_tuple = isinstance(key, tuple) and (type(key) is not Numbers or key._kind is tuple)
    items = [*map(_item, key if is_tuple else (key,))]
    used = sum(len(x._shape) if _is_mask(x) else x is not None and x is not ... for x in items)
    if used > rank:
        raise IndexError(f"too many indices for an array of {rank} dimensions: {used}")
    places = [place for place, x in enumerate(items) if x is ...]
    if len(places) > 1:
        raise IndexError("an index can only have a single ellipsis")
    place = places[0] if places else len(items)
    return [*items[:place], *[slice(None)] * (rank - used), *items[place:]]


def _is_mask(x: Any) -> bool:
    return isinstance(x, Array) and x._dtype == BOOL


def _basic(x: Array, items: Sequence[Any]) -> tuple[Block, dict[int, Array]]:
    """The view, in which an axis that an array indexes stays whole, and those arrays by their axes."""
    shape: list[Scalar] = []
    access: list[Index] = []
    arrays = {}
    for item in items:
        if item is None or item is ...:
            shape += [1] * (item is None)
        elif type(item) is slice:
            start, length, step = sliced(x._shape[len(access)], item)
            access.append(along(len(shape), start, step))
            shape.append(length)
        elif isinstance(item, Array):
            arrays[len(shape)] = item
            for _ in item._shape if _is_mask(item) else [None]:
                shape.append(x._shape[len(access)])
                access.append(along(len(shape) - 1))
        else:
            position = current().check(_position, item, x._shape[len(access)])
            access.append(Index(item if type(item) is int and item >= 0 else position))
    return x._viewed(tuple(shape), tuple(access)), arrays


def _true_places(mask: np.ndarray[Any, Any], shape: tuple[int, ...]) -> Any:
    if mask.shape != shape:
        raise IndexError(f"a boolean index of shape {mask.shape} does not match axes of sizes {shape}")
    return np.nonzero(mask)


def _without_masks(x: Array, items: Sequence[Any]) -> list[Any]:
    found: list[Any] = []
    for item in items:
        if _is_mask(item):
            axis = sum(y is not None and y is not ... for y in found)
            sizes = tuple(map(number, x._shape[axis : axis + len(item._shape)]))
            if not sizes or not host.recipe_of(None, (item,)):
                raise Unsupported(
                    "it indexes with a mask, whose result has a shape that depends on elements: use np.where"
                )
            found += host.derive(_true_places, item, sizes)
        else:
            found.append(item)
    return found


@implements("getitem")
def getitem(x: Array, key: Any) -> Array:
    items = _without_masks(x, _items(key, len(x._shape)))
    view, arrays = _basic(x, items)
    if not arrays:
        return view if view._shape or any(item is ... for item in items) else fresh(view._value)
    # The indices' axes stand where the arrays did, unless a slice is between those. Integers count as arrays.
    advanced = [i for i, item in enumerate(items) if not (item is None or item is ... or type(item) is slice)]
    first = min(arrays) if advanced[-1] - advanced[0] + 1 == len(advanced) else 0
    others = [axis for axis in range(len(view._shape)) if axis not in arrays]
    source = arranged(view, [*others, *arrays])
    indices = _joined([*arrays.values()], source._shape[len(others) :])
    if len(arrays) > 1:
        source = reshaped(source, (*source._shape[: len(others)], views.count(source._shape[len(others) :])))
    rank, after = len(indices._shape), len(others) - first
    source = arranged(source, [*range(first), *[None] * rank, *range(first, len(others) + 1)])
    return gathered(source, arranged(indices, [*range(rank), *[None] * after]))


def _joined(arrays: Sequence[Any], sizes: views.Sizes) -> Array:
    """One index into axes that have been merged. It is out of range if any of its parts is."""
    if len(arrays) == 1:
        return arrays[0]
    try:
        current().broadcast(*[x._shape for x in arrays])
    except ValueError as error:
        raise IndexError(f"shape mismatch among the indexing arrays: {error}") from None
    flat: Any = 0
    fits: Any = True
    for x, size in zip(arrays, map(number, sizes), strict=True):
        fits = (x >= -size) & (x < size) & fits
        x = x.astype(INT64)
        flat = flat * size + np.where(x < 0, x + size, x)
    return np.where(fits, flat, number(views.count(sizes)))


def _take(program: Program, source: Operand, indices: Operand) -> None:
    (*shape, length), (*strides, step) = program.shape(source), program.strides[source.place]
    program.results.append(target := program.new(tuple(shape), source.dtype))
    gathers.take(program, target, program.view(source, tuple(shape), tuple(strides)), indices, length, step)


def gathered(source: Array, indices: Array) -> Array:
    """Along the source's last axis. Its others broadcast with the indices."""
    recorder, node = current(), source._node
    shape = recorder.broadcast(source._shape[:-1], indices._shape)
    operands = stretch(node, (*shape, source._shape[-1])), stretch(indices._node, shape)
    return holding(recorder.call(Lowered("take", _take), node.dtype, shape, *operands), source._dtype)


@implements("setitem")
def setitem(x: Array, key: Any, value: Any) -> None:
    view, arrays = _basic(x, _items(key, len(x._shape)))
    is_itself = type(value) is Block and value._storage is view._storage
    if is_itself and not arrays and (value._shape, value._access) == (view._shape, view._access):
        if not view._writeable:
            raise ValueError("assignment destination is read-only")
        return  # as after `x[i] += y`
    recorder, node = current(), assigned(value, x._dtype)
    if not arrays:
        if (extra := len(node.shape) - len(view._shape)) > 0:
            node = squeeze(holding(node, x._dtype), tuple(range(extra)))._node
        return write(view, node)
    (axis, mask), *others = arrays.items()
    if others or not _is_mask(mask):
        raise Unsupported("it assigns through an array of integers")
    if any(size != 1 for size in node.shape):
        raise Unsupported(
            "it assigns an array through a mask, so its shape depends on elements: use np.where"
        )
    rank = len(mask._shape)
    for size, full in zip(mask._shape, view._shape[axis:], strict=False):
        if size != full:
            recorder.check(require_match, size, full)
    chosen = arranged(mask, [*range(rank), *[None] * (len(view._shape) - axis - rank)])
    scalar = recorder.view(node, (), (views.FIRST,) * len(node.shape))
    write(view, operations.where(recorder, chosen._value, Value(scalar, x._dtype), view._value).term)


@on_sizes
def require_match(size: int, full: int) -> int:
    if size != full:
        raise IndexError(f"a boolean index of size {size} does not match an axis of size {full}")
    return size


def _indices(indices: Any) -> Array:
    array = as_array(indices)
    if array._dtype.kind not in "biu":
        raise TypeError(f"indices must be integers, not {array._dtype}")
    return fresh(operations.astype(current(), array._value, INT64)) if array._dtype == BOOL else array


@implements("take")
def take(a: Any, indices: Any, axis: Any = None, *, mode: str = "raise") -> Array:
    x, places = ravel(a) if axis is None else as_array(a), _indices(indices)
    own = axis_of(axis or 0, len(x._shape))
    if mode != "raise":
        size = number(x._shape[own])
        if mode not in ("clip", "wrap"):
            raise ValueError(f"mode must be 'raise', 'clip' or 'wrap', not {mode!r}")
        places = {"clip": lambda: np.clip(places, 0, size - 1), "wrap": lambda: places % size}[mode]()
    result = getitem(x, (*[slice(None)] * own, places))
    return result if result._storage is not x._storage else fresh(result._value)


@implements("take_along_axis")
def take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Array:
    x, places = ravel(arr) if axis is None else as_array(arr), as_array(indices)
    if places._dtype.kind not in "iu":
        raise IndexError(f"indices must be integers, not {places._dtype}")
    if (rank := len(x._shape)) != len(places._shape):
        raise ValueError("indices and arr must have the same number of dimensions")
    own = axis_of(axis or 0, rank)
    return gathered(arranged(x, [*[None if i == own else i for i in range(rank)], own]), places)
