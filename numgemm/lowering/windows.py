"""The geometry of a convolution: how its options and shapes give its windows."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from numgemm.core.problems import Slide
from numgemm.core.sizes import greatest
from numgemm.core.strides import Shape, Strides, ceil_div

SAME = "same"

Pairs = tuple[tuple[int, int], ...]


class Sliding(NamedTuple):
    """A call's options. An integer stands for every axis of space."""

    window: int | Shape | None
    stride: int | Shape
    padding: int | Pairs | str
    dilation: int | Shape
    groups: int


def _for_each_axis(name: str, option: Any, rank: int) -> tuple[Any, ...]:
    if not isinstance(option, tuple):
        return (option,) * rank
    if len(option) != rank:
        raise ValueError(
            f"{name} has {len(option)} items, but a has {rank} axes between its items and channels"
        )
    return option


def window_of(sliding: Sliding, a: Any, b: Any) -> Any:
    return b[:-2] if sliding.window is None else _for_each_axis("window", sliding.window, len(a) - 2)


def check_shapes(sliding: Sliding, a: Shape, b: Shape) -> None:
    if not 3 <= len(a) <= 5:
        raise ValueError(f"a must have the shape (N, *spatial, C) with 1 to 3 spatial axes, not {a}")
    groups = sliding.groups
    if len(b) not in (2, len(a)):
        raise ValueError(f"beside a of shape {a}, b must have {len(a)} dimensions, or 2, not the shape {b}")
    for name, size in (("channels of a", a[-1]), ("output channels of b", b[-1])):
        if size % groups:
            raise ValueError(f"groups={groups} does not divide the {size} {name}")
    if len(b) == 2 and sliding.window is None:
        raise ValueError(f"b of shape {b} is 2-D, so window= must give the window's shape")
    window = window_of(sliding, a, b)
    if len(b) > 2 and (window != b[:-2] or 0 in window):
        cause = "has an empty window" if window == b[:-2] else f"disagrees with window={sliding.window}"
        raise ValueError(f"b of shape {b} {cause}")
    wanted = a[-1] // groups * (math.prod(window) if len(b) == 2 else 1)
    if b[-2] != wanted:
        raise ValueError(
            f"b of shape {b} must have {wanted} along its last axis but one, for a of shape {a}, "
            f"a window of {window} and groups={groups}. Channels come last: transpose a channels-first array"
        )
    slides_of(sliding, a, a, window)


def counts(sliding: Sliding, sizes: Any, window: Any) -> tuple[Any, ...]:
    """Of the windows along each axis of space. It compares no size, so it serves symbolic ones."""
    rank = len(sizes)
    steps = _for_each_axis("stride", sliding.stride, rank)
    if sliding.padding == SAME:
        return tuple(map(ceil_div, sizes, steps))
    axes = zip(sizes, _pairs(sliding, rank), _extents(sliding, window), steps, strict=True)
    return tuple([(size + sum(pair) - extent) // step + 1 for size, pair, extent, step in axes])


def _extents(sliding: Sliding, window: Shape) -> list[int]:
    dilations = _for_each_axis("dilation", sliding.dilation, len(window))
    return [(taps - 1) * dilation + 1 for taps, dilation in zip(window, dilations, strict=True)]


def _pairs(sliding: Sliding, rank: int) -> Pairs:
    padding = sliding.padding
    return (
        ((padding, padding),) * rank if isinstance(padding, int) else _for_each_axis("padding", padding, rank)
    )


def slides_of(sliding: Sliding, a: Shape, strides: Strides, window: Shape) -> list[Slide]:
    """Over the axes of space."""
    sizes, rank, slides = a[1:-1], len(window), []
    steps, dilations = (_for_each_axis(x, getattr(sliding, x), rank) for x in ("stride", "dilation"))
    for axis, (count, extent) in enumerate(
        zip(counts(sliding, sizes, window), _extents(sliding, window), strict=True)
    ):
        if sliding.padding == SAME:
            before = greatest((count - 1) * steps[axis] + extent - sizes[axis], 0) // 2
        elif count < 1:
            raise ValueError(
                f"the window spans {extent} elements along axis {axis + 1}, but a of shape {a} has only "
                f"{sizes[axis] + sum(_pairs(sliding, rank)[axis])} there, padding included"
            )
        else:
            before = _pairs(sliding, rank)[axis][0]
        slides.append(
            Slide(count, sizes[axis], strides[axis + 1], window[axis], steps[axis], dilations[axis], before)
        )
    return slides


def meets_padding(slide: Slide) -> bool:
    last = (slide.windows - 1) * slide.step + (slide.taps - 1) * slide.dilation
    return slide.before > 0 or last >= slide.size
