"""The attention kernel: a group takes a tile of rows through the keys, as FlashAttention-2 does.

The rows of all heads that share their keys lie side by side in one tile. With few rows, the warps share each
step's keys instead of the rows.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from numgemm.codegen.control import Variable, loop, when
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, constant, select
from numgemm.core.dtypes import INT32, INT64
from numgemm.core.problems import KEYS, NUMBER_BYTES, QUERIES, VALUES
from numgemm.gpu.common.arguments import ROWS
from numgemm.gpu.common.kernel import GpuTarget, Kernel, Needs
from numgemm.gpu.matrix.attention.group import Design, Group
from numgemm.gpu.matrix.attention.products import Products
from numgemm.gpu.matrix.attention.results import store_rows
from numgemm.gpu.matrix.attention.softmax import Softmax


class MatrixAttentionKernel(Design, Kernel):
    products = Products

    @property
    def needs(self) -> Needs:
        tile, size = self.tile, self.block.size([]) + NUMBER_BYTES
        return Needs(tile.threads, size, (), tile.local_bytes, tile.resident, starts_early=True)

    def emit(self, gpu: GpuTarget) -> None:
        group = Group(self, gpu)
        softmax, products = Softmax(group), self.products(group)
        gpu.await_earlier_kernels()
        with when(group.fields.part_stride != 0):
            gpu.let_next_kernel_start()
        _sweep(group, softmax, products)
        store_rows(group, softmax, products)


def _sweep(group: Group, softmax: Softmax, products: Products) -> None:
    gpu, tile, instruction = group.gpu, group.tile, group.design.scoring
    lines, line_bytes, in_turns = products.lines, tile.line_bytes, products.in_turns
    size, zero, ahead = tile.side * line_bytes, constant(0, INT32), (tile.stages - 1) * tile.side
    starts = {KEYS: tile.rows * line_bytes, VALUES: tile.rows * line_bytes + tile.stages * size}

    def fetch(slots: Sequence[int], key: Value, stage: Value) -> None:
        for slot in slots:
            lines[slot].fetch(stage + starts[slot], group.stop - key, functools.partial(line, slot, key))

    def land(slot: int, stage: Value) -> None:
        lines[slot].land(stage + starts[slot])
        if instruction.copies_ahead:
            instruction.await_copies(2 * tile.stages - 2 if in_turns else 0)

    def line(slot: int, key: Value, own: Value, further: int) -> Value:
        stride = group.arguments.stride(slot, ROWS)
        return group.addresses[slot] + cast(key + own, INT64) * stride + stride * further

    def query(own: Value, further: int) -> Value:
        return group.line(QUERIES, group.addresses[QUERIES], group.top + own + further).address

    lines[QUERIES].fetch(zero, group.count - group.top, query)
    lines[QUERIES].land(zero)
    read, written = Variable(zero), Variable(zero + (tile.stages - 1) * size)
    if in_turns:
        for stage, slot in itertools.product(range(tile.stages - 1), (KEYS, VALUES)):
            fetch([slot], group.start + stage * tile.side, zero + stage * size)
            land(slot, zero + stage * size)
        fetch([KEYS], group.start + ahead, written.value)
    else:
        fetch([KEYS, VALUES], group.start, zero)
    if group.query_scale is not None:
        land(KEYS, written.value)  # the queries were sent before these, so they have arrived too
        gpu.barrier()
        lines[QUERIES].scale(tile.rows * line_bytes, group.query_scale)

    for key in loop(group.start, group.stop, tile.side):
        own, mask = read.value + group.share * (group.warp_keys * line_bytes), softmax.load_mask(key)
        land(KEYS, written.value)
        products.share_lines()
        coming = [VALUES] if in_turns else [KEYS, VALUES]
        scores = products.score(
            own + starts[KEYS], functools.partial(fetch, coming, key + ahead, written.value)
        )
        if in_turns:
            land(VALUES, written.value)
            products.share_lines()
            fetch([KEYS], key + (ahead + tile.side), read.value)
        softmax.add_step(scores, key, mask, functools.partial(products.add_values, own + starts[VALUES]))
        if tile.stages > 1:
            written.value = read.value
            read.value = select(read.value == ahead * line_bytes, 0, read.value + size)
    if instruction.copies_ahead:
        instruction.await_copies(0)
