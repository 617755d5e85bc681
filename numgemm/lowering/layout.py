"""oneDNN's blocked layout tags, and how to walk a blocked array with ordinary strides."""

from __future__ import annotations

import functools
import itertools
import math
import re
import string
from collections.abc import Iterator
from typing import NamedTuple

from numgemm.core.strides import MAX_DIMENSIONS, Shape, ceil_div

_ALIASES = re.compile(r"([nN][cC])(w|hw|dhw)((?:\d+[nc])+)")
_TAG = re.compile(r"([a-zA-Z]+)((?:[1-9]\d*[ab])+)")


class Digit(NamedTuple):
    """A physical axis: each index along it advances the logical `axis` by `step`."""

    axis: int
    step: int
    size: int  # 0 for the outermost digit of an axis, whose size depends on the shape


class Box(NamedTuple):
    """Logical indices that form a grid from `start`, with a size for each digit."""

    start: Shape
    sizes: Shape
    padding: bool


# The physical axes, outermost first.
Layout = tuple[Digit, ...]


@functools.lru_cache(maxsize=64)
def parse(tag: str) -> Layout:
    match = _TAG.fullmatch(_without_alias(tag))
    outer, inner = match.groups() if match else ("", "")
    blocks = [("ab".index(letter), int(size)) for size, letter in re.findall(r"(\d+)(.)", inner)]
    letters = string.ascii_lowercase[: min(len(outer), MAX_DIMENSIONS)]
    blocked = {"AB"[axis] for axis, _ in blocks}
    if not match or sorted(outer.lower()) != list(letters) or set(filter(str.isupper, outer)) != blocked:
        raise ValueError(
            f"layout must be 'plain' or a tag that blocks one or both of the first two axes, "
            f"such as 'aBcd16b', 'ABcd16a16b' or 'nChw8c', not {tag!r}"
        )
    digits = [*((letters.index(letter), 0) for letter in outer.lower()), *blocks]
    return tuple(
        Digit(axis, math.prod(finer for other, finer in digits[place + 1 :] if other == axis), size)
        for place, (axis, size) in enumerate(digits)
    )


def _without_alias(tag: str) -> str:
    match = _ALIASES.fullmatch(tag)
    if not match:
        return tag
    letters = str.maketrans("nNcC", "aAbB")
    return match[1].translate(letters) + "cde"[: len(match[2])] + match[3].translate(letters)


def rank(layout: Layout) -> int:
    return sum(not digit.size for digit in layout)


def physical_shape(layout: Layout, shape: Shape) -> Shape:
    if len(shape) != rank(layout):
        raise ValueError(f"the layout is for {rank(layout)} dimensions, but the shape is {shape}")
    return tuple(digit.size or ceil_div(shape[digit.axis], digit.step) for digit in layout)


def boxes(layout: Layout, shape: Shape) -> Iterator[Box]:
    """Cover the padded array with boxes that are each all data or all padding."""
    physical = physical_shape(layout, shape)
    for spans in itertools.product(*(_spans(layout, physical, axis, n) for axis, n in enumerate(shape))):
        sizes = {place: size for _, span_sizes, _ in spans for place, size in span_sizes.items()}
        yield Box(
            tuple(start for start, _, _ in spans),
            tuple(sizes.get(place, 1) for place in range(len(layout))),
            any(padding for _, _, padding in spans),
        )


def _spans(layout: Layout, physical: Shape, axis: int, size: int) -> list[tuple[int, dict[int, int], bool]]:
    """Along one axis: whole blocks, then ever finer remainders, then ever coarser padding."""
    places = [place for place, digit in enumerate(layout) if digit.axis == axis]
    spans, start = [], 0
    for place, padding in [(p, False) for p in places] + [(p, True) for p in reversed(places[1:])]:
        step = layout[place].step
        count = (-start % (step * physical[place]) if padding else size - start) // step
        if count:
            spans.append((start, {place: count} | {p: physical[p] for p in places if p > place}, padding))
            start += count * step
    return spans
