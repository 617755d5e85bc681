"""Rearrangements across chunks, which Dask does itself."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import dask.array as da

from numgemm.core.strides import Shape
from numgemm.dask.fused.steps import Chunks, Step, even_cuts


class Walk(NamedTuple):
    """An `Index` of one call."""

    start: int
    strides: list[tuple[int, int]]


def stand_in(x: Step) -> Any:
    if x.op == "weights":
        return x.detail[0].value
    return da.empty(x.sizes, chunks=x.chunks[: len(x.shape)], dtype=x.dtype)


def with_chunks(x: da.Array, chunks: Chunks) -> da.Array:
    if x.chunks == chunks:
        return x
    return x.rechunk(chunks) if x.size else da.empty(x.shape, chunks=chunks, dtype=x.dtype)


def slicing(
    chunks: Chunks, walks: Sequence[Walk], sizes: Shape
) -> tuple[list[int | None], Chunks, Callable[..., Any]]:
    """For the elements that a view meets: the view's axis for each of theirs, their chunks, and the move.

    Where several of the view's axes walk along one, the longest has the chunks. The others are windows.
    """
    axes: list[int | None] = []
    found, windows = [], []
    for cuts, (_, strides) in zip(chunks, walks, strict=True):
        strides.sort(key=lambda x: -abs(x[1]) * (sizes[x[0]] - 1))
        axis, step = strides[0] if strides else (None, 1)
        size = 1 if axis is None else sizes[axis]
        axes.append(axis)
        windows += [i for i, _ in strides[1:]]
        found.append(cuts if size == sum(cuts) else even_cuts(size, -(-max(cuts) // abs(step))))
    return (
        [*axes, *windows],
        (*found, *[(sizes[i],) for i in windows]),
        functools.partial(_slice, walks, sizes),
    )


def _slice(walks: Sequence[Walk], sizes: Shape, x: da.Array) -> da.Array:
    for own, (start, strides) in enumerate(walks):
        spans = [step * (sizes[axis] - 1) for axis, step in strides]
        low, high = (start + sum([end(span, 0) for span in spans]) for end in (min, max))
        before = (slice(None),) * own
        x = x[(*before, slice(low, high + 1))]
        for span, (_, step) in [*zip(spans, strides, strict=True)][1:]:
            x = da.lib.stride_tricks.sliding_window_view(x, abs(span) + 1, own, automatic_rechunk=False)
            x = x[..., ::step]
        if strides:
            x = x[(*before, slice(None, None, strides[0][1]))]
    return x


def assign(walks: Sequence[Walk], old: da.Array, part: da.Array) -> da.Array:
    key = []
    for (start, ((axis, step),)), size in zip(walks, part.shape, strict=True):
        if step < 0:
            part = part[(*[slice(None)] * axis, slice(None, None, -1))]
        low = start + min(step * (size - 1), 0)
        key.append(slice(low, low + abs(step) * (size - 1) + 1, abs(step)))
    new = old.copy()
    new[tuple(key)] = part
    return new


def reshape(merged: Sequence[int], sizes: Shape, x: da.Array) -> da.Array:
    """Dask can merge axes, and split one, but not both at once."""
    return x.reshape((*x.shape[: merged[0]], -1, *x.shape[merged[-1] + 1 :])).reshape(sizes)


def join(axis: int, chunks: Chunks, *parts: da.Array) -> da.Array:
    aligned = [with_chunks(x, (*chunks[:axis], x.chunks[axis], *chunks[axis + 1 :])) for x in parts]
    return da.concatenate(aligned, axis)
