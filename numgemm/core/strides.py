"""Arithmetic on shapes and strides. Strides count bytes everywhere but in `get_strides`."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any

Shape = tuple[int, ...]
Strides = tuple[int, ...]

MAX_DIMENSIONS = 12
NUMPY_DIMENSIONS = 64  # Contractions and fused functions take as many as an array can have.
MAX_ELEMENTS = 2**48  # of an operand. No machine's addresses reach further, so only broadcasting gives more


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


def dense(shape: Shape, itemsize: int) -> Strides:
    """The strides of a C-ordered array."""
    strides = []
    for size in reversed(shape):
        strides.append(itemsize)
        itemsize *= size
    return tuple(strides[::-1])


def grouped_shape(shape: Shape, group_size: int) -> Shape:
    if len(shape) not in (2, 3):
        raise ValueError(f"group_size={group_size} needs a 2-D array or a 3-D stack, not the shape {shape}")
    return *shape[:-2], ceil_div(shape[-2], group_size), shape[-1]


def broadcast(x: Shape, y: Shape) -> Shape | None:
    """The shape that both broadcast to, if there is one."""
    if x == y or not y:
        return x
    rank, sizes = max(len(x), len(y)), []
    for i, j in zip((1,) * (rank - len(x)) + x, (1,) * (rank - len(y)) + y, strict=True):
        if i != j and i != 1 and j != 1:
            return None
        sizes.append(j if i == 1 else i)
    return tuple(sizes)


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    if len(shape) > len(target):
        return False
    if shape == target[len(target) - len(shape) :]:
        return True
    for size, full in zip(reversed(shape), reversed(target), strict=False):
        if size != full and size != 1:
            return False
    return True


def stretch(shape: Shape, strides: Strides, rank: int) -> Strides:
    """The strides of an array once it is broadcast to `rank` axes."""
    if 1 in shape:
        strides = tuple([0 if size == 1 else strides[axis] for axis, size in enumerate(shape)])
    return (0,) * (rank - len(shape)) + strides


def merge_axes(shape: Shape, strides: Sequence[Strides]) -> tuple[Shape, tuple[Strides, ...]]:
    """Walk the same elements of every array, in the same order, with as few axes as possible."""
    sizes: list[int] = []
    axes: list[Strides] = []
    for axis, steps in enumerate(zip(*strides)):  # noqa: B905 (the keyword takes longer than the loop)
        if (size := shape[axis]) == 1:
            continue
        if axes and axes[-1] == tuple([size * step for step in steps]):
            sizes[-1], axes[-1] = sizes[-1] * size, steps
        else:
            sizes.append(size)
            axes.append(steps)
    return tuple(sizes), tuple(zip(*axes)) if axes else ((),) * len(strides)  # noqa: B905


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
    for stride, size in sorted(zip(map(abs, strides), shape)):  # noqa: B905
        if size > 1 and stride < span:
            return True
        span += (size - 1) * stride
    return False
