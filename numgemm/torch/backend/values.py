"""What the rules do to symbols: PyTorch's conversions, and the order in which an array's axes are stored.

A trace stores each array in C order. So a rule computes on transposes whose axes are in the order that it
wants in memory, and gives a transpose back. That keeps a convolutional network's activations channels-last.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from numgemm.capture import operations
from numgemm.capture.dispatch import sizes_of, value_of
from numgemm.capture.functions.shapes import arranged, at_least, reshaped
from numgemm.capture.recorder import current, working
from numgemm.capture.symbols import Array, holding
from numgemm.core.dtypes import BOOL, FLOATS, NARROW_FLOATS, DType
from numgemm.graph import views
from numgemm.graph.terms import hint, on_sizes


class Reshape(NamedTuple):
    """One that is put off. PyTorch flattens each product's batch, which would end its epilogue."""

    source: Any
    shape: tuple[Any, ...]


def resolved(x: Any) -> Any:
    return _reshaped_in_order(*x) if type(x) is Reshape else x


def as_type(x: Any, dtype: DType) -> Any:
    """Of an array or a number. A 16-bit float is not rounded until it is stored."""
    if isinstance(x, Array) and x._dtype == dtype:
        return x
    recorder, value = current(), value_of(x)
    if value.dtype in FLOATS and dtype not in FLOATS and dtype != BOOL:
        return holding(recorder.add("truncate", dtype, recorder.strong(value).term), dtype, True)
    return holding(recorder.convert(value, dtype), dtype, True)


def rounded(x: Any, dtype: DType) -> Any:
    """For work that would tell a 16-bit float from the wider one that stands for it."""
    if dtype not in NARROW_FLOATS:
        return as_type(x, dtype)
    return holding(operations.rounded(current(), value_of(x), dtype), dtype, True)


def widened(x: Any, dtype: DType) -> Any:
    """In the type in which work on `dtype` is done. None stays."""
    return None if x is None else as_type(x, working(dtype))


@on_sizes
def require_same(size: int, wanted: int) -> int:
    if size != wanted:
        raise ValueError(f"an axis has the size {size}, where PyTorch's graph has {wanted}")
    return size


def resized(x: Any, shape: Sequence[Any]) -> Any:
    """With other terms for the same sizes."""
    if (wanted := sizes_of(shape)) == x._shape:
        return x
    for pair in zip(x._shape, wanted, strict=True):
        current().check(require_same, *pair)
    return x._viewed(wanted, views.whole(wanted))


def _moving_axes(x: Array) -> list[int]:
    """From the outermost in memory."""
    steps = (step for index in x._access for step in sorted(index.steps, key=lambda y: -abs(hint(y[1]))))
    return [*dict.fromkeys([axis for axis, _ in steps if x._shape[axis] != 1])]


def order_among(arrays: Sequence[Array], default: Sequence[int]) -> list[int]:
    """That of an array that was computed, and moves along every axis. Transposes come first."""
    moving = sorted({axis for x in arrays for axis in _moving_axes(x)})
    orders = [_moving_axes(x) for x in arrays if x._storage.node.root.op != "input"]
    found = iter(
        max([x for x in orders if len(x) == len(moving)], default=[i for i in default if i in moving])
    )
    return [next(found) if axis in moving else axis for axis in range(len(default))]


def restored(x: Array, order: Sequence[int]) -> Any:
    """Undoes `x.transpose(order)`."""
    return arranged(x, [order.index(axis) for axis in range(len(order))]) if order else x


def in_order(function: Callable[..., Any], default: Sequence[int], *operands: Any) -> Any:
    """Calls `function(order, *operands)` on transposes, which broadcast. It keeps their number of axes."""
    rank = len(default)
    arrays = {i: at_least(x, rank) for i, x in enumerate(operands) if isinstance(x, Array) and x._shape}
    order = order_among([*arrays.values()], default)
    result = function(
        order, *[arranged(arrays[i], order) if i in arrays else x for i, x in enumerate(operands)]
    )
    if type(result) is tuple:
        return tuple([restored(at_least(x, rank), order) for x in result])
    return restored(at_least(result, rank), order)


def _groups(old: views.Sizes, new: views.Sizes) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of axes, before and after a reshape, that have as many elements."""
    before, after = ([i for i, size in enumerate(x) if size != 1] for x in (old, new))
    while before or after:
        left, right = [before.pop(0)], [after.pop(0)]
        while excess := math.prod([hint(old[i]) for i in left]) - math.prod([hint(new[i]) for i in right]):
            (right if excess > 0 else left).append((after if excess > 0 else before).pop(0))
        yield left, right


def _reshaped_in_order(x: Any, shape: Sequence[Any]) -> Any:
    """Axes that merge or split keep their place in memory, if they are neighbours there."""
    old, new, order = x._shape, sizes_of(shape), _moving_axes(x)
    sizes = [size for size in (*old, *new) if size != 1]
    if order == sorted(order) or len(order) < len(old) - old.count(1) or min(map(hint, sizes)) < 2:
        return reshaped(x, new)
    groups = sorted(_groups(old, new), key=lambda group: order.index(group[0][0]))
    if [axis for left, _ in groups for axis in left] != order:
        return reshaped(x, new)
    for left, right in groups:  # Other sizes may fall into other groups, and then need another trace.
        current().check(
            require_same, views.count([old[i] for i in left]), views.count([new[i] for i in right])
        )
    axes = [axis for _, right in groups for axis in right]
    merged = reshaped(arranged(x, order), tuple([new[axis] for axis in axes]))
    return arranged(merged, [axes.index(axis) if axis in axes else None for axis in range(len(new))])
