"""Arithmetic on shapes and strides. Strides count bytes everywhere but in `get_strides`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

Shape = tuple[int, ...]
Strides = tuple[int, ...]

MAX_DIMENSIONS = 12


def ceil_div(x: Any, y: Any) -> Any:
    """`x / y` rounded up, for Python's integers and for a kernel's. `y` is positive."""
    return (x + (y - 1)) // y


def round_up(size: Any, unit: Any) -> Any:
    return ceil_div(size, unit) * unit


def as_index(name: str, value: Any, least: int | None = 0) -> int:
    """`value` as a Python integer, which cannot wrap."""
    try:
        index = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if least is not None and index < least:
        raise ValueError(f"{name} must be at least {least}, not {index}")
    return index


def get_strides(mask: int, shape: Sequence[int]) -> Strides:
    """The element strides of a dense operand that varies along the axes whose bits are set in `mask`.

    Bit 0 is the first axis. The other axes, and those of size 1, get the stride 0.
    """
    if not isinstance(shape, Iterable):
        raise TypeError(f"shape must be a tuple of sizes, not {shape!r}")
    mask, sizes = as_index("mask", mask), [as_index("each size in shape", size) for size in shape]
    if mask >> len(sizes):
        raise ValueError(f"mask {mask:#b} names an axis that the shape {tuple(sizes)} does not have")
    stored = tuple(size if mask >> axis & 1 else 1 for axis, size in enumerate(sizes))
    return stretch(stored, dense(stored, 1), len(stored))


@functools.lru_cache(maxsize=256)
def dense(shape: Shape, itemsize: int) -> Strides:
    """The strides of a C-ordered array."""
    strides = []
    for size in reversed(shape):
        strides.append(itemsize)
        itemsize *= size
    return tuple(reversed(strides))


def broadcast(x: Shape, y: Shape) -> Shape | None:
    """The shape that both broadcast to, if there is one."""
    rank = max(len(x), len(y))
    pairs = list(zip((1,) * (rank - len(x)) + x, (1,) * (rank - len(y)) + y, strict=True))
    if any(i != j and 1 not in (i, j) for i, j in pairs):
        return None
    return tuple(j if i == 1 else i for i, j in pairs)


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    if len(shape) > len(target):
        return False
    for size, full in zip(reversed(shape), reversed(target), strict=False):
        if size != full and size != 1:
            return False
    return True


def stretch(shape: Shape, strides: Strides, rank: int) -> Strides:
    """The strides of an array once it is broadcast to `rank` axes."""
    kept = (0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True))
    return (0,) * (rank - len(shape)) + tuple(kept)


def merge_axes(shape: Shape, strides: Sequence[Strides]) -> tuple[Shape, tuple[Strides, ...]]:
    """Walk the same elements of every array, in the same order, with as few axes as possible."""
    axes: list[tuple[int, Strides]] = []
    for size, steps in zip(shape, zip(*strides, strict=True), strict=True):
        if size == 1:
            continue
        if axes and axes[-1][1] == tuple(size * step for step in steps):
            size *= axes.pop()[0]
        axes.append((size, steps))
    merged = tuple(tuple(steps[array] for _, steps in axes) for array in range(len(strides)))
    return tuple(size for size, _ in axes), merged


def extent(shape: Shape, strides: Strides, itemsize: int) -> tuple[int, int]:
    """The range of bytes that an array touches, relative to its first element."""
    if 0 in shape:
        return 0, 0
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return sum(min(r, 0) for r in reaches), sum(max(r, 0) for r in reaches) + itemsize


def may_overlap_itself(shape: Shape, strides: Strides, itemsize: int) -> bool:
    if 0 in shape:
        return False
    span = itemsize
    for stride, size in sorted((abs(stride), size) for stride, size in zip(strides, shape, strict=True)):
        if size > 1 and stride < span:
            return True
        span += (size - 1) * stride
    return False
