"""Arrays that repeat others: grids, tiles, and NumPy's functions that take square brackets."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from numgemm.capture import host
from numgemm.capture.dispatch import (
    as_any,
    as_array,
    axes_of,
    axis_of,
    call,
    implements,
    is_sequence,
    size_of,
)
from numgemm.capture.functions.numerics import result_type, weak_or_array
from numgemm.capture.functions.shapes import at_least
from numgemm.capture.recorder import Unsupported
from numgemm.capture.symbols import number


def _crossed(lines: Sequence[Any], axes: Sequence[int] = ()) -> list[Any]:
    """Each lies along an axis of its own."""
    rank = len(lines)
    return [
        x[(*[None] * axis, slice(None), *[None] * (rank - axis - 1))]
        for x, axis in zip(lines, axes or range(rank), strict=True)
    ]


@implements("meshgrid")
def meshgrid(*xi: Any, copy: Any = True, sparse: Any = False, indexing: str = "xy") -> Any:
    if indexing not in ("xy", "ij"):
        raise ValueError(f"indexing must be 'xy' or 'ij', not {indexing!r}")
    axes = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else ()
    grids: Any = _crossed([as_array(x).ravel() for x in xi], axes)
    grids = grids if sparse else call("broadcast_arrays", *grids)
    return tuple([x.copy() for x in grids]) if copy else grids


@implements("ix_")
def ix_(*args: Any) -> Any:
    lines = [*map(as_array, args)]
    if any(x.ndim != 1 or x._dtype.kind not in "iu" for x in lines):
        raise Unsupported("it gives ix_ something other than lines of integers")
    return tuple(_crossed(lines))


def _stacked(lines: Sequence[Any]) -> Any:
    return call("stack", call("broadcast_arrays", *_crossed(lines)))


@implements("indices")
def indices(dimensions: Any, dtype: Any = int, sparse: Any = False) -> Any:
    lines = [call("arange", size, dtype=dtype) for size in dimensions]
    return tuple(_crossed(lines)) if sparse else _stacked(lines)


def _bounds(key: Any) -> tuple[Any, Any, Any]:
    if type(key) is not slice or key.stop is None:
        raise Unsupported("it has a grid whose axis is no slice with an end")
    return 0 if key.start is None else key.start, key.stop, 1 if key.step is None else key.step


def _grid_line(key: Any) -> Any:
    """An imaginary step is a count."""
    start, stop, step = _bounds(key)
    if isinstance(step, complex):
        count = int(abs(step))
        return call("arange", count) * ((stop - start) / (count - 1) if count != 1 else 1.0) + start
    if all(isinstance(x, int) for x in (start, stop, step)):
        return call("arange", start, stop, step)
    return call("arange", call("arange", start, stop, step).shape[0]) * step + start


def _grid(is_open: bool, key: Any) -> Any:
    if type(key) is not tuple:
        return _grid_line(key) if isinstance(key.step, complex) else call("arange", *_bounds(key))
    dtype = result_type(*(lines := [*map(_grid_line, key)]))
    lines = [x.astype(dtype) for x in lines]
    return tuple(_crossed(lines)) if is_open else _stacked(lines)


implements("mgrid")(functools.partial(_grid, False))
implements("ogrid")(functools.partial(_grid, True))


def _piece(key: Any) -> Any:
    if isinstance(key, str):
        raise Unsupported(f"it gives r_ or c_ the directive {key!r}")
    if type(key) is not slice:
        return weak_or_array(key)
    start, stop, step = _bounds(key)
    if isinstance(step, complex):
        return call("linspace", start, stop, int(abs(step)))
    return call("arange", start, stop, step)


def _joined(as_columns: bool, key: Any) -> Any:
    dtype = result_type(*(pieces := [*map(_piece, key if type(key) is tuple else (key,))]))
    arrays = [np.atleast_1d(call("asarray", x, dtype)) for x in pieces]
    return np.concatenate([x[:, None] if as_columns and x.ndim == 1 else x for x in arrays], -as_columns)


implements("r_")(functools.partial(_joined, False))
implements("c_")(functools.partial(_joined, True))


def _repeated(x: Any, counts: Sequence[Any], is_tiled: bool) -> Any:
    """Each axis gets a second one to be broadcast along, and the two are then merged."""
    shape, key, counts = list[Any](), list[Any](), [number(size_of(count)) for count in counts]
    for size, count in zip(x.shape, counts, strict=True):
        is_once, order = type(count) is int and count == 1, -1 if is_tiled else 1
        shape += [size] if is_once else [size, count][::order]
        key += [slice(None)] if is_once else [slice(None), None][::order]
    return np.broadcast_to(x[tuple(key)], shape).copy().reshape([*map(operator.mul, x.shape, counts)])


@implements("tile")
def tile(A: Any, reps: Any) -> Any:
    counts = [*reps] if is_sequence(reps) else [reps]
    x = at_least(A, len(counts))
    return _repeated(x, [1] * (x.ndim - len(counts)) + counts, is_tiled=True)


@implements("repeat")
def repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    x = as_array(a).ravel() if axis is None else at_least(a, 1)
    own = axis_of(axis or 0, x.ndim)
    if is_sequence(repeats):
        if not host.recipe_of(None, (repeats,)):
            raise Unsupported("it gives repeat an array of counts, so that a shape depends on elements")
        return np.take(x, host.derive(_repeated_places, x.shape[own], repeats), own)
    return _repeated(x, [repeats if i == own else 1 for i in range(x.ndim)], is_tiled=False)


def _repeated_places(size: int, repeats: Any) -> Any:
    return np.arange(size).repeat(repeats)


@implements("rot90")
def rot90(m: Any, k: Any = 1, axes: Any = (0, 1)) -> Any:
    first, second = axes_of(axes, (x := as_any(m)).ndim)
    turns = operator.index((number(size_of(k)) if isinstance(k, np.integer) else k) % 4)
    flipped = np.flip(x, ((), second, (first, second), first)[turns])
    return flipped.swapaxes(first, second) if turns % 2 else flipped


@implements("unstack")
def unstack(x: Any, /, *, axis: Any = 0) -> Any:
    if not (array := as_any(x)).ndim:
        raise ValueError("unstack needs at least one dimension")
    return tuple(np.moveaxis(array, axis, 0))


def _centred(sign: int, x: Any, axes: Any = None) -> Any:
    own = axes_of(axes, (array := as_any(x)).ndim)
    return np.roll(array, [sign * (array.shape[i] // 2) for i in own], own)


implements("fft.fftshift")(functools.partial(_centred, 1))
implements("fft.ifftshift")(functools.partial(_centred, -1))
