"""The attention kernel: a group takes a tile of rows through the keys, as FlashAttention-2 does.

With few rows, the warps share each step's keys instead of the rows.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from numgemm.codegen.control import Variable, repeat_while, when
from numgemm.codegen.values import Value, constant, select
from numgemm.core.dtypes import INT32, UINT32
from numgemm.core.problems import KEYS, NUMBER_BYTES, QUERIES, VALUES
from numgemm.gpu.common.kernel import GpuTarget, Kernel, Needs
from numgemm.gpu.common.runs import assign, values_of
from numgemm.gpu.matrix.attention.group import AttentionDesign, WarpRows
from numgemm.gpu.matrix.attention.products import WarpProducts
from numgemm.gpu.matrix.attention.results import store_rows
from numgemm.gpu.matrix.attention.softmax import WarpSoftmax
from numgemm.gpu.tiles.pipeline import StageRing


class MatrixAttentionKernel(AttentionDesign, Kernel):
    products = WarpProducts

    @property
    def needs(self) -> Needs:
        tile, size = self.tile, self.block.size([]) + self.form.numbers * NUMBER_BYTES
        return Needs(tile.threads, size, (), tile.local_bytes, tile.resident, starts_early=True)

    def emit(self, gpu: GpuTarget) -> None:
        gpu.converts_float16 = True  # Every GPU with matrix instructions does.
        group = WarpRows(self, gpu)
        softmax, products = WarpSoftmax(group, self.products.zero_sums(group)), self.products(group)
        gpu.await_earlier_kernels()
        with when(group.fields.part_stride != 0):
            gpu.let_next_kernel_start()
        _sweep(group, softmax, products)
        store_rows(group, softmax, products)


class _Steps:
    """The first key of the step that is multiplied now, and of the `ahead` that follow it."""

    def __init__(self, group: WarpRows, ahead: int) -> None:
        self._group, self._firsts = group, [Variable(group.start)]
        if group.chart:
            self._coming = Variable(constant(0, UINT32))  # a bit for each of the next steps that is taken
            self._firsts[0].value = self._first_taken(group.start)
            for _ in range(ahead):
                self._firsts.append(Variable(self._first_taken(self._firsts[-1].value + group.stride)))

    def __getitem__(self, ahead: int) -> Value:
        return (
            self._firsts[ahead].value
            if self._group.chart
            else self._firsts[0].value + self._group.stride * ahead
        )

    def move_on(self) -> None:
        last = self._first_taken(self._firsts[-1].value + self._group.stride)
        assign(self._firsts, [*values_of(self._firsts[1:]), last])

    def _first_taken(self, key: Value) -> Value:
        """The first step from `key` on that the chart does not hide, or that lies past the last key."""
        if not (chart := (group := self._group).chart):
            return key
        found, coming, lane = Variable(key), self._coming, group.gpu.thread() % group.tile.warp
        with repeat_while(lambda: coming.value == 0):  # Each thread of a warp looks at one step.
            own = found.value + lane * group.stride
            coming.value = group.gpu.ballot((chart.seen(own) != 0) | (own >= group.stop))
            found.value += select(coming.value == 0, group.tile.warp * group.stride, 0)
        with repeat_while(lambda: coming.value & 1 == 0):
            found.value, coming.value = found.value + group.stride, coming.value >> 1
        coming.value >>= 1
        return found.value


def _sweep(group: WarpRows, softmax: WarpSoftmax, products: WarpProducts) -> None:
    gpu, tile, copiers, in_turns = group.gpu, group.tile, products.copiers, products.in_turns
    zero, ahead = constant(0, INT32), tile.stages - 1

    def fetch(slots: Sequence[int], key: Value, stage: Value) -> None:
        for slot in slots:
            copiers[slot].start(stage, group.keys(slot, key))

    def land(slot: int, stage: Value) -> None:
        copiers[slot].land(stage, group.keys(slot, zero))
        group.design.scoring.await_copies(2 * tile.stages - 2 if in_turns else 0)

    copiers[QUERIES].start(zero, queries := group.queries())
    copiers[QUERIES].land(zero, queries)
    ring, steps = StageRing(tile.stages, tile.stage_bytes), _Steps(group, ahead + in_turns)
    if in_turns:
        for stage, slot in itertools.product(range(tile.stages - 1), (KEYS, VALUES)):
            fetch([slot], steps[stage], zero + stage * tile.stage_bytes)
            land(slot, zero + stage * tile.stage_bytes)
        fetch([KEYS], steps[ahead], ring.written)
    else:
        fetch([KEYS, VALUES], steps[0], zero)
    if group.query_scale is not None:
        land(KEYS, ring.written)  # the queries were sent before these, so they have arrived too
        gpu.barrier()
        products.scale_queries(group.query_scale)

    with repeat_while(lambda: steps[0] < group.stop):
        mask = softmax.load_mask(key := steps[0])
        land(KEYS, ring.written)
        products.share_lines()
        coming = [VALUES] if in_turns else [KEYS, VALUES]
        scores = products.score(ring.read, functools.partial(fetch, coming, steps[ahead], ring.written))
        if in_turns:
            land(VALUES, ring.written)
            products.share_lines()
            fetch([KEYS], steps[ahead + 1], ring.read)
        softmax.add_step(scores, key, mask, functools.partial(products.add_values, ring.read))
        ring.turn()
        steps.move_on()
    group.design.scoring.await_copies(0)
