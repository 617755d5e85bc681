"""Rules for the elementwise problems that pass through scratch: which arrays do, and in what boxes."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import NamedTuple

from numgemm.core.dtypes import DType, raw_type
from numgemm.core.strides import Shape, Strides
from numgemm.cpu.kernels.boxes import MoveTile
from numgemm.cpu.kernels.tiles import CopyTile
from numgemm.cpu.machine import native
from numgemm.cpu.machine.isa import PORTABLE, VectorUnit

_MOST_SLOTS = 63  # each has a bit of a word
_BOX_BYTES, _CROSSWISE_BYTES, _CROSSWISE_ROWS = 2**13, 2**16, 64
_SHORT_ROW_BYTES = 768  # copying it costs less than the kernel's ragged end
_SHORT_AXIS = 8


class Boxes(NamedTuple):
    shape: Shape  # the problem's, perhaps in another order
    strides: Sequence[Strides]
    box: tuple[int, int, int]
    staged: list[int]
    repeated: list[int]
    is_flat: bool


def choose(shape: Shape, sizes: list[int], strides: Sequence[Strides]) -> Boxes | None:
    """For arrays with items of these `sizes`. None if the kernel does well on them where they lie."""
    strided = [slot for slot, size in enumerate(sizes) if strides[slot][-1] not in (0, size)]
    widest = max(sizes)
    is_short = shape[-1] * widest <= _SHORT_ROW_BYTES
    if len(sizes) > _MOST_SLOTS or not (strided or is_short):
        return None
    shape, strides, area = (1, 1, *shape), [(0, 0, *steps) for steps in strides], _BOX_BYTES // widest
    height, last = max(area // shape[-1], 1), len(shape) - 1
    for steps in [strides[slot] for slot in strided]:
        axes = [axis for axis in range(last) if steps[axis] and (shape[axis] >= _SHORT_AXIS or not is_short)]
        densest = min([last, *axes], key=lambda axis: abs(steps[axis]))
        if densest != last:  # it becomes the rows, so that a box uses all of each line that it fetches
            order = [*(axis for axis in range(last) if axis != densest), densest, last]
            shape, strides = tuple(shape[i] for i in order), [tuple(s[i] for i in order) for s in strides]
            area = min(_CROSSWISE_BYTES // widest, max(area, _CROSSWISE_ROWS * shape[-1]))
            height = _CROSSWISE_ROWS
            break
    if is_short:
        return _flat(shape, sizes, strides, area)
    height = min(height, shape[-2])
    return Boxes(shape, strides, (1, height, min(area // height, shape[-1])), strided, [], False)


def _flat(shape: Shape, sizes: list[int], strides: Sequence[Strides], area: int) -> Boxes:
    """Boxes of whole rows, in which an array stays in place if it is one run or one element."""
    items, rows, columns = shape[-3:]
    depth = min(area // (rows * columns), items) if 4 * rows * columns <= area else 1
    staged = [
        slot
        for slot, (size, (*_, item, pitch, step)) in enumerate(zip(sizes, strides, strict=True))
        if step not in (0, size) or pitch != step * columns or (depth > 1 and item != pitch * rows)
    ]
    height = min(area // columns, rows)
    repeated = [slot for slot in staged if strides[slot][-2] == 0 and height < rows]
    return Boxes(shape, strides, (depth, height, columns), staged, repeated, True)


@functools.cache  # jobs hold its address
def movers(unit: VectorUnit, dtypes: tuple[DType, ...]) -> ctypes.Array[ctypes.c_int64]:
    words: list[int] = []
    for raw in map(raw_type, dtypes):
        words += raw.itemsize, native.address(MoveTile(unit, raw)), native.address(CopyTile(PORTABLE, raw))
    return (ctypes.c_int64 * len(words))(*words)
