"""Arrays put together from parts, or cut into them. Rolls and pads are joins of slices."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from numgemm.capture import host, operations
from numgemm.capture.dispatch import FUNCTIONS, as_array, axis_of, implements, is_sequence, size_of, sizes_of
from numgemm.capture.functions.creation import assigned, copy
from numgemm.capture.functions.indexing import getitem
from numgemm.capture.functions.shapes import at_least, expand_dims, ndim, ravel, require_size, reshaped
from numgemm.capture.recorder import Unsupported, current, working
from numgemm.capture.symbols import Array, holding, number, stretch
from numgemm.core.dtypes import DType
from numgemm.graph import views
from numgemm.graph.nodes import Node
from numgemm.graph.terms import Scalar, apply, on_sizes, settle
from numgemm.graph.views import along


@on_sizes
def _require_same(size: int, other: int) -> int:
    if size != other:
        raise ValueError(f"arrays of sizes {size} and {other} along one axis cannot be joined along another")
    return size


def _resized(shape: views.Sizes, axis: int, size: Scalar) -> views.Sizes:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _part(node: Node, axis: int, start: Scalar, size: Scalar, step: int = 1) -> Node:
    access = views.replaced(views.whole(node.shape), axis, along(axis, start, step))
    return current().view(node, _resized(node.shape, axis, size), access)


def _joined(parts: Sequence[Node], axis: int, dtype: DType, length: Scalar = None) -> Array:
    """The parts agree in type and in their other axes."""
    recorder, parts = current(), [x for x in parts if x.shape[axis] != 0] or parts[:1]
    shape = _resized(parts[0].shape, axis, sum([x.shape[axis] for x in parts]) if length is None else length)
    if len(parts) == 1:
        return holding(recorder.snapshot(recorder.view(parts[0], shape, views.whole(shape))), dtype)
    return holding(recorder.make("join", parts[0].dtype, shape, *parts, detail=axis), dtype)


@implements("concatenate", "concat")
def concatenate(arrays: Any, /, axis: Any = 0, *, dtype: Any = None) -> Array:
    recorder, given = current(), [ravel(x) if axis is None else as_array(x) for x in arrays]
    if not given or not all(x._shape for x in given):
        raise ValueError("concatenate needs at least one array, and each needs at least one dimension")
    if any(len(x._shape) != len(given[0]._shape) for x in given):
        raise ValueError("all the arrays must have the same number of dimensions")
    own = axis_of(axis or 0, len(shape := given[0]._shape))
    common = operations.common_type(*[x._value._replace(weak=None) for x in given])
    if dtype is not None:
        operations.require_same_kind(common, common := operations.parse_type("dtype", dtype))
    parts, are_alike = [], len({x._node.dtype for x in given} | {common}) == 1
    for x in given:
        for i, (size, other) in enumerate(zip(shape, x._shape, strict=True)):
            if i != own and size != other:
                recorder.check(_require_same, size, other)
        node = x._node if are_alike else recorder.cast(x._node, working(common))
        sizes = _resized(shape, own, x._shape[own])
        parts.append(recorder.view(node, sizes, tuple(map(along, range(len(sizes))))))
    return _joined(parts, own, common)


@implements("stack")
def stack(arrays: Any, axis: Any = 0, *, dtype: Any = None) -> Array:
    return concatenate([expand_dims(x, axis) for x in arrays], axis, dtype=dtype)


@implements("hstack")
def hstack(tup: Any, *, dtype: Any = None) -> Array:
    parts = [at_least(x, 1) for x in tup]
    return concatenate(parts, int(bool(parts) and ndim(parts[0]) > 1), dtype=dtype)


implements("vstack")(lambda tup, *, dtype=None: concatenate([at_least(x, 2) for x in tup], 0, dtype=dtype))
implements("dstack")(lambda tup: concatenate([*map(FUNCTIONS["atleast_3d"], tup)], 2))
implements("column_stack")(
    lambda tup: concatenate([x if ndim(x) > 1 else expand_dims(at_least(x, 1), 1) for x in tup], 1)
)
implements("append")(lambda arr, values, axis=None: concatenate([arr, values], axis))


@on_sizes
def _turned(shift: int, size: int) -> int:
    return shift % size if size else 0


@implements("roll")
def roll(a: Any, shift: Any, axis: Any = None) -> Array:
    x = as_array(a)
    if axis is None:
        return reshaped(roll(ravel(x), shift, 0), x._shape)
    shifts, axes = (
        sizes_of(shift),
        [axis_of(i, len(x._shape)) for i in (axis if is_sequence(axis) else (axis,))],
    )
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise ValueError(f"there are {len(shifts)} shifts for {len(axes)} axes")
    for _, by, own in zip(range(max(len(shifts), len(axes))), itertools.cycle(shifts), itertools.cycle(axes)):
        moved = apply(_turned, by, size := x._shape[own])
        parts = _part(x._node, own, size - moved, moved), _part(x._node, own, 0, size - moved)
        x = _joined(parts, own, x._dtype, size)
    return x if axes else copy(x)


def _pairs(given: Any, rank: int) -> list[tuple[Any, Any]]:
    """Before and after, for each axis."""
    rows = [*given] if is_sequence(given) and len(given) and is_sequence(given[0]) else [given]
    pairs = [[*x] if is_sequence(x) else [x] for x in rows]
    if len(pairs) not in (1, rank) or any(len(x) not in (1, 2) for x in pairs):
        raise ValueError(f"pad needs one pair, or one for each of {rank} axes")
    return [(x[0], x[-1]) for x in pairs] * (1 if len(pairs) == rank else rank)


@on_sizes
def _require_elements(size: int, width: int) -> int:
    if width and not size:
        raise ValueError("an empty axis cannot be padded with its own elements")
    return size


@implements("pad")
def pad(array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Array:
    recorder, x = current(), as_array(array)
    if mode not in ("constant", "edge", "wrap", "reflect", "symmetric"):
        raise Unsupported(f"it pads with mode={mode!r}")
    if mode != "constant" and (type(constant_values) is not int or constant_values):
        raise ValueError(f"mode={mode!r} takes no constant_values")
    rank = len(x._shape)
    for axis, (widths, values) in enumerate(
        zip(_pairs(pad_width, rank), _pairs(constant_values, rank), strict=True)
    ):
        before, after = sizes = sizes_of(widths)
        node, size = x._node, x._shape[axis]
        for width in sizes:
            recorder.check(require_size, width)
            recorder.check(_require_elements, size, width if mode != "constant" else 0)
        if mode == "constant":
            fills = (recorder.store(assigned(value, x._dtype), node.dtype) for value in values)
            left, right = (stretch(y, _resized(x._shape, axis, n)) for y, n in zip(fills, sizes, strict=True))
        elif mode == "edge":
            left, right = _part(node, axis, 0, before, 0), _part(node, axis, size - 1, after, 0)
        elif any(
            settle(apply(operator.gt, width + (mode == "reflect"), size)) for width in sizes if width != 0
        ):
            places = host.derive(_padded_places, number(size), tuple(map(number, sizes)), mode)
            x = getitem(x, (*[slice(None)] * axis, places))
            continue
        elif mode == "wrap":
            left, right = _part(node, axis, size - before, before), _part(node, axis, 0, after)
        else:
            edge = int(mode == "reflect")
            left, right = (
                _part(node, axis, before - 1 + edge, before, -1),
                _part(node, axis, size - 1 - edge, after, -1),
            )
        x = _joined([left, node, right], axis, x._dtype)
    return x if rank else copy(x)


def _padded_places(size: int, widths: tuple[int, int], mode: Any) -> Any:
    """For padding that is wider than the array."""
    return np.pad(np.arange(size), widths, mode)


@on_sizes
def _section(size: int, count: int) -> int:
    if size % count:
        raise ValueError("array split does not result in an equal division")
    return size // count


def _split(is_even: bool, ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Array]:
    own = axis_of(axis, len((x := as_array(ary))._shape))
    if is_sequence(indices_or_sections):
        ends = [None, *indices_or_sections, None]
    elif (count := operator.index(indices_or_sections)) <= 0:
        raise ValueError("the number of sections must be larger than 0")
    elif is_even:
        size, whole = current().check(_section, x._shape[own], count), views.whole(x._shape)
        shape = _resized(x._shape, own, size)
        return [x._viewed(shape, views.replaced(whole, own, along(own, size * i))) for i in range(count)]
    else:
        size, longer = divmod(number(x._shape[own]), count)
        ends = [size * i + number(apply(min, i, size_of(longer))) for i in range(count + 1)]
    return [getitem(x, (*[slice(None)] * own, slice(*pair))) for pair in itertools.pairwise(ends)]


implements("split")(split := functools.partial(_split, True))
implements("array_split")(functools.partial(_split, False))
implements("vsplit")(lambda ary, indices_or_sections: split(ary, indices_or_sections, 0))
implements("hsplit")(lambda ary, indices_or_sections: split(ary, indices_or_sections, int(ndim(ary) > 1)))
implements("dsplit")(lambda ary, indices_or_sections: split(ary, indices_or_sections, 2))
