"""The attention kernel: a group takes a tile of rows through the keys, as FlashAttention-2 does.

With few rows, the warps share each step's keys instead of the rows.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from numgemm.codegen.control import loop, when
from numgemm.codegen.values import Value, constant
from numgemm.core.dtypes import INT32
from numgemm.core.problems import KEYS, NUMBER_BYTES, QUERIES, VALUES
from numgemm.gpu.common.kernel import GpuTarget, Kernel, Needs
from numgemm.gpu.matrix.attention.group import AttentionDesign, WarpRows
from numgemm.gpu.matrix.attention.products import WarpProducts
from numgemm.gpu.matrix.attention.results import store_rows
from numgemm.gpu.matrix.attention.softmax import WarpSoftmax
from numgemm.gpu.tiles.pipeline import StageRing


class MatrixAttentionKernel(AttentionDesign, Kernel):
    products = WarpProducts

    @property
    def needs(self) -> Needs:
        tile, size = self.tile, self.block.size([]) + NUMBER_BYTES
        return Needs(tile.threads, size, (), tile.local_bytes, tile.resident, starts_early=True)

    def emit(self, gpu: GpuTarget) -> None:
        group = WarpRows(self, gpu)
        softmax, products = WarpSoftmax(group), self.products(group)
        gpu.await_earlier_kernels()
        with when(group.fields.part_stride != 0):
            gpu.let_next_kernel_start()
        _sweep(group, softmax, products)
        store_rows(group, softmax, products)


def _sweep(group: WarpRows, softmax: WarpSoftmax, products: WarpProducts) -> None:
    gpu, tile, copiers, in_turns = group.gpu, group.tile, products.copiers, products.in_turns
    zero, ahead = constant(0, INT32), (tile.stages - 1) * tile.side

    def fetch(slots: Sequence[int], key: Value, stage: Value) -> None:
        for slot in slots:
            copiers[slot].start(stage, group.keys(slot, key))

    def land(slot: int, stage: Value) -> None:
        copiers[slot].land(stage, group.keys(slot, zero))
        group.design.scoring.await_copies(2 * tile.stages - 2 if in_turns else 0)

    copiers[QUERIES].start(zero, queries := group.queries())
    copiers[QUERIES].land(zero, queries)
    ring = StageRing(tile.stages, tile.stage_bytes)
    if in_turns:
        for stage, slot in itertools.product(range(tile.stages - 1), (KEYS, VALUES)):
            fetch([slot], group.start + stage * tile.side, zero + stage * tile.stage_bytes)
            land(slot, zero + stage * tile.stage_bytes)
        fetch([KEYS], group.start + ahead, ring.written)
    else:
        fetch([KEYS, VALUES], group.start, zero)
    if group.query_scale is not None:
        land(KEYS, ring.written)  # the queries were sent before these, so they have arrived too
        gpu.barrier()
        products.scale_queries(group.query_scale)

    for key in loop(group.start, group.stop, tile.side):
        mask = softmax.load_mask(key)
        land(KEYS, ring.written)
        products.share_lines()
        coming = [VALUES] if in_turns else [KEYS, VALUES]
        scores = products.score(ring.read, functools.partial(fetch, coming, key + ahead, ring.written))
        if in_turns:
            land(VALUES, ring.written)
            products.share_lines()
            fetch([KEYS], key + (ahead + tile.side), ring.read)
        softmax.add_step(scores, key, mask, functools.partial(products.add_values, ring.read))
        ring.turn()
    group.design.scoring.await_copies(0)
