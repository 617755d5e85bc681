"""Cuts ranges of indices into boxes."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping

from numgemm.core.strides import Shape
from numgemm.graph.kernels import Box


def whole(shape: Shape) -> Box:
    return Box((0,) * len(shape), shape)


def along(box: Box, axis: int, start: int, size: int) -> Box:
    starts, sizes = list(box.starts), list(box.sizes)
    starts[axis], sizes[axis] = start, size
    return Box(tuple(starts), tuple(sizes))


def around(inner: Box, shape: Shape) -> list[Box]:
    """All of an array but the inner box, in as long rows as can be."""
    if 0 in inner.sizes:
        return [whole(shape)]
    found, rest = [], whole(shape)
    for axis, (start, size, full) in enumerate(zip(*inner, shape, strict=True)):
        found += [along(rest, axis, 0, start), along(rest, axis, start + size, full - start - size)]
        rest = along(rest, axis, start, size)
    return [x for x in found if 0 not in x.sizes]


def cut(box: Box, cuts: Mapping[int, Iterable[int]]) -> list[Box]:
    found = [box]
    for axis, places in cuts.items():
        if not (places := list(places)):
            continue
        start, end = box.starts[axis], box.starts[axis] + box.sizes[axis]
        ends = [start, *sorted([x for x in places if start < x < end]), end]
        spans = [(low, high - low) for low, high in itertools.pairwise(ends) if low != high]
        found = [along(x, axis, *span) for x in found for span in spans]
    return found
