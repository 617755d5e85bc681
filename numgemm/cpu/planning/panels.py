"""The layout of a `PackedMatrix`: `[slab of K][panel][K / group][column][group]`, in `b`'s own type.

A slab is as deep as a block of K, so each block is one run of memory, and the order of
summation depends only on `b`. The matrices of a stack follow one another.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numgemm.core.arrays import HostArray, aligned_bytes
from numgemm.core.compact import PANEL, Compact
from numgemm.core.dtypes import (
    BFLOAT16,
    BYTES,
    FLOAT32,
    INT32,
    NIBBLES,
    UINT8,
    DType,
    bits,
    raw_type,
)
from numgemm.core.problems import Spacing
from numgemm.core.product_types import accumulator
from numgemm.core.site import Columns
from numgemm.core.strides import Shape, Strides, ceil_div, round_up
from numgemm.cpu.kernels.packing import PackRecord, PackTask
from numgemm.cpu.kernels.sources import Source
from numgemm.cpu.machine import native
from numgemm.cpu.machine.dots import choose_dot
from numgemm.cpu.machine.isa import InstructionSet
from numgemm.cpu.planning.routes import NARROW
from numgemm.cpu.planning.sizes import even_blocks, greatest_depth, whole_groups
from numgemm.cpu.runtime.job import Command, Header, Pass

_TASK_COLUMNS = 4096  # a multiple of any panel
_PARALLEL_BYTES = 2**21


class Panels(NamedTuple):
    """Without a `source`, `b` is too narrow for panels and is stored transposed."""

    isa: InstructionSet
    source: Source | None
    slab: int
    strides: Strides  # that find the corner of a block, as those of a plain array would

    @property
    def compact(self) -> Compact | None:
        return self.source.compact if self.source else None

    def columns(self, k: int, n: int, dtype: DType) -> Columns:
        if form := self.compact:
            spacing = Spacing(n, 0, PANEL, PANEL * form.column_bytes(k))
            return Columns(1, (k // form.length,), (form.block_bytes,), spacing, form)
        if self.source is None:
            return Columns(dtype.itemsize, (k,), self.strides[:1], Spacing(n, self.strides[1], n, 0))
        _, group, panel = self.source[:3]
        word, depth = group * bits(dtype) // 8, self.slab // group
        shape, strides = (ceil_div(k, self.slab), depth), (self.slab * self.strides[0], panel * word)
        return Columns(word, shape, strides, Spacing(n, word, panel, (depth - 1) * panel * word))


def choose_layout(
    isa: InstructionSet, shape: Shape, dtype: DType, group_size: int | None = None
) -> tuple[Panels, Shape]:
    """The layout, and the padded shape."""
    (k, n), floats = shape, choose_dot(isa, FLOAT32, FLOAT32, FLOAT32)
    if n <= NARROW and dtype not in NIBBLES:
        return Panels(isa, None, greatest_depth(floats), (dtype.itemsize, k * dtype.itemsize)), shape
    a = UINT8 if dtype in BYTES else FLOAT32 if dtype in NIBBLES else dtype
    dot = choose_dot(isa, a, dtype, accumulator(a, dtype, 1))
    group = 8 if dtype in NIBBLES else 2 if dtype == BFLOAT16 else dot.group
    slab = even_blocks(k, greatest_depth(dot), 16) if k > greatest_depth(dot) else k
    unit = choose_dot(isa, UINT8, dtype, INT32).depth_unit if dtype in NIBBLES else dot.depth_unit
    slab, width = round_up(max(slab, 1), max(group, unit)), round_up(n, max(dot.nr, floats.nr))
    if group_size and dtype.itemsize == 1:
        slab = whole_groups(k, greatest_depth(dot), group_size)
    strides = (width * bits(dtype) // 8, slab * bits(dtype) // 8)
    return Panels(isa, Source(dtype, group, dot.nr), slab, strides), (round_up(k, slab), width)


def compact_layout(isa: InstructionSet, form: Compact, k: int) -> Panels:
    """Its kernels find a block's place along K themselves."""
    return Panels(isa, Source(form.dtype, 4, PANEL, compact=form), k, (0, form.column_bytes(k)))


def pack(
    isa: InstructionSet, b: HostArray, group_size: int | None, run: Callable[[Command, list[Any]], None]
) -> tuple[HostArray, Panels]:
    *stack, k, n = b.shape
    layout, shape = choose_layout(isa, (k, n), b.dtype, group_size)
    if layout.source is None:
        return b.swapaxes(-1, -2).copy(), layout
    data = aligned_bytes((*stack, shape[0] * shape[1] * bits(b.dtype) // 8))
    if data.size:
        along_k = 0 < abs(b.strides[-2]) < abs(b.strides[-1])
        task = native.address(PackTask(isa.unit, bits(b.dtype), *layout.source[1:3], along_k))
        sizes, strides = PackRecord(k=k, n=n), (data.strides[:-1] + layout.strides, b.strides)

        def divide(count: int) -> list[Pass]:
            header = Header(task=task, threads=count, task_rows=layout.slab, task_columns=_TASK_COLUMNS)
            return [Pass(header, sizes, (*stack, *shape), strides)]

        run(Command(f"cpu {isa.name} pack", divide, data.size, data.size >= _PARALLEL_BYTES), [data, b])
    return data, layout


def unpack(data: HostArray, layout: Panels, shape: Shape, dtype: DType) -> HostArray:
    if layout.source is None:
        return data.swapaxes(-1, -2).copy()
    (*stack, k, n), (_, group, panel, *_) = shape, layout.source
    depth, width, b = round_up(k, layout.slab), layout.strides[0] * 8 // bits(dtype), np.empty(shape, dtype)
    word = group // 2 if dtype in NIBBLES else group
    stored = (depth // layout.slab, width // panel, layout.slab // group, panel, word)
    for index in np.ndindex(*stack):
        rows = data[index].view(raw_type(dtype)).reshape(stored).transpose(0, 2, 4, 1, 3)
        if dtype in NIBBLES:
            rows = np.stack([rows & 15, rows >> 4], axis=2)
        b[index].view(raw_type(dtype))[...] = rows.reshape(depth, width)[:k, :n]
    return b
