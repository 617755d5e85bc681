"""Rules for the elementwise problems that pass through scratch: which arrays do, and in what boxes."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from numgemm.core.dtypes import NARROW_FLOATS, DType, raw_type
from numgemm.core.problems import OUT
from numgemm.core.strides import Shape, Strides
from numgemm.cpu.kernels.strided import PICKED_LANES, SMALL_STEPS
from numgemm.cpu.kernels.tiles import MoveTile
from numgemm.cpu.machine import native
from numgemm.cpu.machine.isa import VectorUnit
from numgemm.cpu.machine.vectors import ALIASING_BYTES, LINE

_MOST_SLOTS = 63  # each has a bit of a word
_BOX_BYTES, _CROSSWISE_BYTES, _CROSSWISE_ROWS = 2**13, 2**16, 64
_SHORT_ROW_BYTES = 768  # copying it costs less than the kernel's ragged end
_SHORT_AXIS = 8
_SMALL_BOX = 128  # elements, which cost less than starting on them does
_QUICK_ROW_BYTES = 1024  # up to which the kernel spends much of a row's time on starting it


class Boxes(NamedTuple):
    shape: Shape  # the problem's, perhaps in another order
    strides: Sequence[Strides]
    box: tuple[int, int, int]
    staged: list[int]
    repeated: list[int]
    joined: int  # see `BoxRecord`


def suits_strided_task(shape: Shape, sizes: list[int], strides: Sequence[Strides]) -> bool:
    """Where some step is small, and each row uses up the lines that it fetches."""
    if shape[-1] < PICKED_LANES or min(sizes) < 4:
        return False
    steps = [(s[-1], size) for size, s in zip(sizes, strides, strict=True)]
    return (
        strides[OUT][-1] == sizes[OUT]
        and any(step not in (0, size) for step, size in steps)
        and all(step in [near * size for near in SMALL_STEPS] for step, size in steps)
        and all(s[-1] == 0 or all(abs(s[-1]) <= abs(step) for step in s if step) for s in strides)
    )


def suits_plain_steps(shape: Shape, dtypes: Sequence[DType], strides: Sequence[Strides]) -> bool:
    """Where rows are short, or a row's one narrow float need then be converted only once.

    More than two inputs are likely to be a stencil's, which the usual kernel gives one index.
    """
    sizes = [dtype.itemsize for dtype in dtypes]
    if len(sizes) > 3 or strides[OUT][-1] != sizes[OUT] or _strided(sizes, strides, -1):
        return False
    converts = any([x in NARROW_FLOATS and s[-1] == 0 for x, s in zip(dtypes, strides, strict=True)])
    return shape[-1] * max(sizes) >= LINE and (converts or shape[-1] * max(sizes) <= _QUICK_ROW_BYTES)


def _strided(sizes: list[int], strides: Sequence[Strides], axis: int) -> list[int]:
    return [slot for slot, size in enumerate(sizes) if strides[slot][axis] not in (0, size)]


def _along_the_inputs(
    shape: Shape, sizes: list[int], strides: Sequence[Strides]
) -> tuple[Shape, Sequence[Strides]]:
    """Where several inputs are dense along another axis, it is less work to turn only the result."""
    count = len(_strided(sizes, strides, -1))
    for axis in range(len(shape) - 1) if count > 1 else ():
        if strides[OUT][axis] % ALIASING_BYTES != 0 and len(_strided(sizes, strides, axis)) < count:
            order = [*range(axis), *range(axis + 1, len(shape)), axis]
            return tuple(shape[i] for i in order), [tuple(s[i] for i in order) for s in strides]
    return shape, strides


def _with_many_items(shape: Shape, strides: Sequence[Strides]) -> tuple[Shape, Sequence[Strides]]:
    """A box has the last three axes. If they hold few elements, the longest other one becomes its items."""
    if len(shape) < 4 or math.prod(shape[-3:]) >= _SMALL_BOX:
        return shape, strides
    axis = max(range(len(shape) - 2), key=shape.__getitem__)
    shape, *strides = [(*x[:axis], *x[axis + 1 : -2], x[axis], *x[-2:]) for x in (shape, *strides)]
    return shape, strides


def choose(
    shape: Shape, sizes: list[int], strides: Sequence[Strides], is_short_formula: bool
) -> Boxes | None:
    """For arrays with items of these `sizes`. None if the kernel does well on them where they lie.

    A short formula is quick at the ends of rows.
    """
    shape, strides = _with_many_items(*_along_the_inputs(shape, sizes, strides))
    strided = _strided(sizes, strides, -1)
    widest = max(sizes)
    shape, strides, area = (1, 1, *shape), [(0, 0, *steps) for steps in strides], _BOX_BYTES // widest
    # Joining rows pays for longer ones where it stages nothing more for each box.
    is_free = all(s[-2] in (0, s[-1] * shape[-1]) or slot in strided for slot, s in enumerate(strides))
    is_short = shape[-1] * widest <= (
        (4 * LINE - 1 if is_short_formula else _SHORT_ROW_BYTES) if is_free else 2 * LINE - 1
    )
    if len(sizes) > _MOST_SLOTS or not (strided or is_short):
        return None
    height, last, depth = max(area // shape[-1], 1), len(shape) - 1, 1
    for steps in [strides[slot] for slot in strided]:
        axes = [axis for axis in range(last) if steps[axis] and (shape[axis] >= _SHORT_AXIS or not is_short)]
        densest = min([last, *axes], key=lambda axis: abs(steps[axis]))
        if densest != last:  # it joins the box, which then uses all of each line that it fetches
            order = [axis for axis in range(last + 1) if axis != densest]
            if is_short and densest != last - 1:
                order.insert(-2, densest)
                depth, area = min(2 * LINE // widest, shape[densest]), _CROSSWISE_BYTES // widest
            else:
                order.insert(-1, densest)
                area, height = (
                    min(_CROSSWISE_BYTES // widest, max(area, _CROSSWISE_ROWS * shape[-1])),
                    _CROSSWISE_ROWS,
                )
            shape, strides = tuple(shape[i] for i in order), [tuple(s[i] for i in order) for s in strides]
            break
    if is_short:
        return _joined(shape, sizes, strides, area, depth)
    height = min(height, shape[-2])
    return Boxes(shape, strides, (1, height, min(area // height, shape[-1])), strided, [], 0)


def _joined(shape: Shape, sizes: list[int], strides: Sequence[Strides], area: int, depth: int) -> Boxes:
    """Boxes of whole rows, in which an array stays in place if it is one run or one element."""
    items, rows, columns = shape[-3:]
    height = min(area // (depth * columns) or 1, rows)
    depth = min(max(area // (height * columns), depth), items) if height == rows else depth
    joins_items = depth > 1 and height == rows and rows * columns * max(sizes) <= _SHORT_ROW_BYTES
    staged = [
        slot
        for slot, (size, (*_, item, pitch, step)) in enumerate(zip(sizes, strides, strict=True))
        if step not in (0, size) or pitch != step * columns or (joins_items and item != pitch * rows)
    ]
    repeated = [slot for slot in staged if strides[slot][-2] == 0 and height < rows]
    return Boxes(shape, strides, (depth, height, columns), staged, repeated, 1 + joins_items)


@functools.cache  # jobs hold its address
def movers(unit: VectorUnit, dtypes: tuple[DType, ...]) -> ctypes.Array[ctypes.c_int64]:
    words: list[int] = []
    for raw in map(raw_type, dtypes):
        words += raw.itemsize, native.address(MoveTile(unit, raw))
    return (ctypes.c_int64 * len(words))(*words)
