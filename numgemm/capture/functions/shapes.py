"""Views: transposes, reshapes, broadcasts and windows."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from numgemm.capture.dispatch import as_array, axes_of, axis_of, implements, is_sequence, size_of, sizes_of
from numgemm.capture.recorder import Unsupported, current
from numgemm.capture.symbols import Array, Block, broadcasting, fresh, number
from numgemm.core.sizes import greatest, least
from numgemm.graph import views
from numgemm.graph.terms import Scalar, apply, hint, on_sizes, settle
from numgemm.graph.views import FIRST, Sizes, along


def arranged(x: Array, order: Sequence[int | None]) -> Block:
    """With these of its axes, and a new one for each None. Those that are left out are read at 0."""
    shape = tuple([1 if axis is None else x._shape[axis] for axis in order])
    return x._viewed(
        shape, tuple([along(order.index(i)) if i in order else FIRST for i in range(len(x._shape))])
    )


@implements("shape")
def shape_of(a: Any) -> tuple[Any, ...]:
    return tuple(map(number, as_array(a)._shape))


@implements("ndim")
def ndim(a: Any) -> int:
    return len(as_array(a)._shape)


@implements("size")
def size(a: Any, axis: Any = None) -> Any:
    shape = as_array(a)._shape
    return number(views.count([shape[i] for i in axes_of(axis, len(shape))]))


@implements("transpose", "permute_dims")
def transpose(a: Any, axes: Any = None) -> Array:
    rank = len((x := as_array(a))._shape)
    order = axes_of(axes, rank)[:: -1 if axes is None else 1]
    if len(order) != rank:
        raise ValueError(f"the axes {order} do not match an array of {rank} dimensions")
    return arranged(x, order) if rank else x


@implements("swapaxes")
def swapaxes(a: Any, axis1: Any, axis2: Any) -> Array:
    order = [*range(rank := ndim(a))]
    i, j = axis_of(axis1, rank), axis_of(axis2, rank)
    order[i], order[j] = j, i
    return transpose(a, order)


@implements("matrix_transpose", "linalg.matrix_transpose")
def matrix_transpose(x: Any, /) -> Array:
    return swapaxes(x, -1, -2)


@implements("moveaxis")
def moveaxis(a: Any, source: Any, destination: Any) -> Array:
    moved, places = (axes_of(x, ndim(a)) for x in (source, destination))
    order = [axis for axis in range(ndim(a)) if axis not in moved]
    for place, axis in sorted(zip(places, moved, strict=True)):
        order.insert(place, axis)
    return transpose(a, order)


@implements("expand_dims")
def expand_dims(a: Any, axis: Any = 0) -> Array:
    rank = ndim(a) + (len(axis) if is_sequence(axis) else 1)
    new, old = axes_of(axis, rank), iter(range(rank))
    return arranged(as_array(a), [None if i in new else next(old) for i in range(rank)])


@implements("squeeze")
def squeeze(a: Any, axis: Any = None) -> Array:
    shape = (x := as_array(a))._shape
    dropped = [i for i in axes_of(axis, len(shape)) if settle(apply(operator.eq, shape[i], 1))]
    if axis is not None and dropped != axes_of(axis, len(shape)):
        raise ValueError(f"an array of shape {shape} cannot be squeezed along {axis}")
    return arranged(x, [i for i in range(len(shape)) if i not in dropped])


def at_least(a: Any, rank: int) -> Array:
    own = ndim(x := as_array(a))
    return x if own >= rank else arranged(x, [*[None] * (rank - own), *range(own)])


def _for_each(function: Any, arrays: Sequence[Any]) -> Any:
    return function(arrays[0]) if len(arrays) == 1 else tuple(map(function, arrays))


implements("atleast_1d")(lambda *arrays: _for_each(lambda x: at_least(x, 1), arrays))
implements("atleast_2d")(lambda *arrays: _for_each(lambda x: at_least(x, 2), arrays))
implements("atleast_3d")(
    lambda *arrays: _for_each(
        lambda x: as_array(x) if ndim(x) > 2 else expand_dims(at_least(x, 2), 2), arrays
    )
)


@implements("flip")
def flip(m: Any, axis: Any = None) -> Array:
    shape = (x := as_array(m))._shape
    axes = axes_of(axis, len(shape))
    return x._viewed(
        shape, tuple([along(i, n - 1, -1) if i in axes else along(i) for i, n in enumerate(shape)])
    )


implements("flipud")(lambda m: flip(m, 0))
implements("fliplr")(lambda m: flip(m, 1))


@on_sizes
def require_size(size: int) -> int:
    if size < 0:
        raise ValueError("negative dimensions are not allowed")
    return size


def checked_shape(shape: Any) -> Sizes:
    for each in (sizes := sizes_of(shape)):
        current().check(require_size, each)
    return sizes


@implements("broadcast_to")
def broadcast_to(array: Any, shape: Any, subok: bool = False) -> Array:
    x, sizes = as_array(array), checked_shape(shape)
    return x._viewed(sizes, broadcasting(x._shape, sizes), writeable=False)


def broadcast_like(x: Array, shape: Sizes) -> Array:
    return broadcast_to(x, tuple(map(number, shape)))


@implements("broadcast_arrays")
def broadcast_arrays(*arrays: Any) -> tuple[Array, ...]:
    given = [*map(as_array, arrays)]
    shape = current().broadcast(*[x._shape for x in given])
    return tuple([broadcast_like(x, shape) for x in given])


@on_sizes
def _rest(total: int, known: int) -> int:
    if known <= 0 or total % known:
        raise ValueError(f"cannot reshape an array of size {total} into parts of {known}")
    return total // known


@on_sizes
def _require_count(total: int, wanted: int) -> int:
    if total != wanted:
        raise ValueError(f"cannot reshape an array of size {total} into a shape of size {wanted}")
    return total


def _resolved(old: Sizes, new: Sizes) -> Sizes:
    """With a size for the one that is negative. Sizes that both shapes have cancel out."""
    recorder = current()
    free = [i for i, x in enumerate(new) if hint(x) < 0 and settle(apply(operator.lt, x, 0))]
    if len(free) > 1:
        raise ValueError("can only specify one unknown dimension")
    left, others = list(old), []
    for each in [x for i, x in enumerate(new) if i not in free and x != 1]:
        if each in left:
            left.remove(each)
        else:
            others.append(each)
            settle(apply(operator.lt, each, 0))
    if free:
        recorder.check(_rest, 0, views.count([x for i, x in enumerate(new) if i not in free]))
        rest = recorder.check(_rest, views.count(left), views.count(others)) if others else views.count(left)
        return (*new[: free[0]], rest, *new[free[0] + 1 :])
    if others or any(x != 1 for x in left):
        recorder.check(_require_count, views.count(old), views.count(new))
    return new


@implements("reshape")
def reshape(a: Any, shape: Any = None, order: str = "C", *, newshape: Any = None, copy: Any = None) -> Array:
    if order != "C" or copy is not None:
        raise Unsupported("it reshapes with order= or copy=")
    x = as_array(a)
    return reshaped(x, _resolved(x._shape, sizes_of(newshape if shape is None else shape)))


def reshaped(x: Array, shape: Sizes) -> Array:
    """Splitting one axis is a view whatever the strides are, and so elementwise work can pass through it."""
    old, new = ([i for i, size in enumerate(sizes) if size != 1] for sizes in (x._shape, shape))
    access = [FIRST] * len(x._shape)
    for end in (0, -1):
        while old and new and x._shape[old[end]] == shape[new[end]]:
            access[old.pop(end)] = along(new.pop(end))
    if len(old) > 1 or bool(old) != bool(new):
        return x._reshaped(shape)
    for axis in old:
        steps = [(i, views.count([shape[j] for j in new if j > i])) for i in new]
        access[axis] = views.Index(0, tuple(steps))
    return x._viewed(shape, tuple(access))


def ravel(a: Any, order: str = "C") -> Array:
    return reshape(a, -1, order)


@implements("ravel")
def _ravel(a: Any, order: str = "C") -> Array:
    x = as_array(a)
    return ravel(fresh(x._value), order) if x._storage.root.is_part else dense_ravel(x, order)


def dense_ravel(a: Any, order: str = "C", step: int = 1) -> Array:
    """NumPy's own copies an array with gaps, so that writes do not pass between the two.

    `step` is the distance in elements that counts as no gap.
    """
    storage, whole = (x := as_array(a))._storage, views.whole(x._shape)
    is_dense = not storage.root.is_outside and (x._shape, x._access) == (storage.root.node.shape, whole)
    if is_dense or order != "C" or (count := views.count(x._shape)) == 1:
        return ravel(x, order)
    return x._reshaped((count,), step)


@on_sizes
def _windows(size: int, window: int) -> int:
    if not 0 <= window <= size:
        raise ValueError(f"a window of {window} does not fit an axis of size {size}")
    return size - window + 1


@implements("stride_tricks.sliding_window_view")
def sliding_window_view(x: Any, window_shape: Any, axis: Any = None, *, subok: bool = False) -> Array:
    shape, windows = list((array := as_array(x))._shape), sizes_of(window_shape)
    rank = len(shape)
    axes = (
        range(rank) if axis is None else [axis_of(i, rank) for i in (axis if is_sequence(axis) else (axis,))]
    )
    if len(axes) != len(windows):
        raise ValueError(f"window_shape has {len(windows)} sizes for {len(axes)} axes")
    steps: list[list[tuple[int, Scalar]]] = [[(i, 1)] for i in range(rank)]
    for new, (own, window) in enumerate(zip(axes, windows, strict=True), rank):
        shape[own] = current().check(_windows, shape[own], window)
        steps[own].append((new, 1))
    return array._viewed(
        (*shape, *windows), tuple([views.Index(0, tuple(x)) for x in steps]), writeable=False
    )


@on_sizes
def _shortest(x: int, y: int) -> int:
    return greatest(least(x, y), 0)


def diagonal_view(x: Array, offset: Any, first: int, second: int) -> Block:
    k = size_of(offset)
    down, right = (apply(on_sizes(greatest), side, 0) for side in (-k, k))
    others = [i for i in range(len(x._shape)) if i not in (first, second)]
    length = apply(_shortest, x._shape[first] - down, x._shape[second] - right)
    access = {first: along(len(others), down), second: along(len(others), right)}
    access |= {axis: along(i) for i, axis in enumerate(others)}
    return x._viewed((*[x._shape[i] for i in others], length), tuple([access[i] for i in sorted(access)]))


@implements("diagonal")
def diagonal(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Array:
    view = diagonal_view(as_array(a), offset, *axes_of((axis1, axis2), ndim(a)))
    view._writeable = False
    return view
