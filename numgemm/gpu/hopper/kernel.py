"""The product kernel. Blocks stay resident and walk over the tiles of the result.

One warp, the producer, keeps a ring of stages full with TMA, which reads zeros past the edges. Each
warpgroup of consumers multiplies 64 rows of the tile with wgmma and then runs the epilogue on them,
while the producer is already fetching the next tile.

Only types, the tile and the epilogue are compiled in: the operands' orders, pairs and splits are
parameters, so that a plan has few kernels to compile.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from numgemm.codegen.control import Variable, branch, loop, when
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, constant, select
from numgemm.dtypes import (
    BFLOAT16,
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOATS,
    HALVES,
    INT8,
    INT32,
    INT64,
    UINT8,
    UINT32,
    DType,
)
from numgemm.formula import Formula, loaded_slots, number_slots
from numgemm.gpu.hopper import ptx, splitting
from numgemm.gpu.hopper.epilogue import Epilogue
from numgemm.gpu.hopper.parameters import Parameters, Strided, block_bytes
from numgemm.gpu.hopper.schedule import Place, Ring, Schedule
from numgemm.gpu.hopper.tiles import BOX, BOX_BYTES, LINE_BYTES, Tile, depth, parts
from numgemm.gpu.kernel import GpuTarget, Kernel, Needs
from numgemm.gpu.runs import assign
from numgemm.problems import A, B

_SLICES = 4  # wgmma instructions in one step of K
_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 40, 232
_PTX_TYPES = {BFLOAT16: "bf16", FLOAT16: "f16", FLOAT32: "bf16", INT8: "s8", UINT8: "u8", BOOL: "u8"}


class Variant(NamedTuple):
    """What the wgmma instruction must be told."""

    a: DType
    b: DType
    a_k_major: bool = True
    b_k_major: bool = True

    @property
    def spelling(self) -> tuple[str, str]:
        types = f"{_PTX_TYPES[self.a]}.{_PTX_TYPES[self.b]}"
        if self.a not in FLOATS:
            return f"k32.s32.{types}", ""
        return f"k16.f32.{types}", f", 1, 1, {int(not self.a_k_major)}, {int(not self.b_k_major)}"


@dataclass(frozen=True)
class TensorCoreProduct(Kernel):
    tile: Tile
    factors: tuple[DType, DType]  # it serves them in either order
    out: DType
    epilogue: Formula
    slots: int

    @property
    def variants(self) -> list[Variant]:
        a, b = self.factors
        if a in HALVES:
            return [Variant(a, b, *orders) for orders in itertools.product((True, False), repeat=2)]
        return [Variant(a, b)] if a == b else [Variant(a, b), Variant(b, a)]

    @property
    def needs(self) -> Needs:
        tile, dtype = self.tile, self.factors[0]
        return Needs(
            tile.threads,
            block_bytes(self.slots, len(number_slots(self.epilogue))),
            (self.epilogue,),
            local_bytes=tile.shared_bytes(dtype, tile.stages(dtype, residents=1)),
            resident=tile.max_residents,
            exact_architecture=True,
        )

    def emit(self, gpu: GpuTarget) -> None:
        _Block(self, gpu).run()


class _Block:
    def __init__(self, kernel: TensorCoreProduct, gpu: GpuTarget) -> None:
        self.kernel, self.tile, self.dtype = kernel, kernel.tile, kernel.factors[0]
        self.parameters = Parameters(gpu, kernel.slots)
        self.sizes = self.parameters.sizes
        self.schedule = Schedule(self.parameters, self.tile, self.dtype)
        self.ring = Ring(self.parameters, self.tile, self.dtype)

    def run(self) -> None:
        schedule, thread = self.schedule, self.parameters.gpu.thread()
        with when(thread == 32):
            ptx.prefetch_map(self.parameters.tensor_map(A))
            ptx.prefetch_map(self.parameters.tensor_map(B))
        self.ring.initialise(thread, schedule.pair * self.tile.consumer_warps)
        self.parameters.gpu.barrier()
        with when(schedule.pair > 1):
            ptx.sync_cluster(ordered=False)
        ptx.let_next_kernel_start()
        ptx.wait_for_previous_kernel()
        branch(schedule.warp < self.tile.consumer_warps, self._consume, self._produce)
        # No block may leave while another can still reach into its shared memory.
        with when(schedule.pair * schedule.splits > 1):
            ptx.sync_cluster(ordered=False)

    def _offset(self, slot: int, part: int) -> int:
        """Where in a stage a factor's boxes start."""
        return (part * (self.tile.rows + self.tile.columns) + (slot == B) * self.tile.rows) * LINE_BYTES

    def _produce(self) -> None:
        schedule, ring = self.schedule, self.ring
        if self.tile.trades_registers:
            ptx.set_registers(_PRODUCER_REGISTERS, grow=False)
        prefetches = self.tile.trades_registers and loaded_slots(self.kernel.epilogue)
        with when(schedule.warp == self.tile.consumer_warps):
            for index in schedule.tiles():
                place = schedule.place(index)
                batches = self.parameters.batch_coordinates(place.batch)
                wanted = self.parameters.matrices(
                    place.batch, [self.sizes.prefetched_slot] * bool(prefetches)
                )
                for step in loop(schedule.first_step, schedule.end_step):
                    ring.wait_until_emptied()
                    with when(ptx.is_elected()):
                        self._fetch(place, batches, step)
                    for operand in wanted:
                        self._prefetch(operand, place, schedule.end_step - 1 - step)
                    ring.advance()
        with when(schedule.splits > 1):
            ptx.sync_cluster(ordered=False)  # the consumers' own, in `Staging.add_splits`

    def _fetch(self, place: Place, batches: Sequence[Value], step: Value) -> None:
        ring, sizes, count = self.ring, self.sizes, parts(self.dtype)
        sides = {A: (place.row, sizes.a_k_major, batches[0]), B: (place.column, sizes.b_k_major, batches[1])}

        def copy(slot: int, boxes: Sequence[Value | int], to_pair: bool = False) -> None:
            first, k_major, batch = sides[slot]
            for part, box in itertools.product(range(count), boxes):
                k, line = (step * count + part) * depth(self.dtype), first + box * BOX
                if self.dtype in HALVES:
                    k, line = select(k_major != 0, k, line), select(k_major != 0, line, k)
                to = ring.data + self._offset(slot, part) + box * BOX_BYTES
                ptx.copy_box(to, self.parameters.tensor_map(slot), (k, line, batch), ring.filled, to_pair)

        ptx.expect_bytes(ring.filled, sizes.stage_bytes)
        copy(A, range(self.tile.rows // BOX))
        boxes = self.tile.columns // BOX
        branch(
            self.schedule.pair > 1,
            lambda: copy(B, [self.schedule.rank + box for box in range(0, boxes, 2)], to_pair=True),
            lambda: copy(B, range(boxes)),
        )

    def _prefetch(self, operand: Strided, place: Place, steps_left: Value) -> None:
        """Bring a residual into L2 during the last steps, or all blocks would wait for memory together."""
        per_row, piece = self.tile.columns // BOX, steps_left * 32 + self.schedule.lane
        row, column = place.row + piece // per_row, place.column + piece % per_row * BOX
        inside = (piece < self.tile.rows * per_row) & (row < self.sizes.m) & (column < self.sizes.n)
        with when((self.sizes.prefetched_slot != 0) & inside):
            ptx.prefetch(operand.at(row, column))

    def _consume(self) -> None:
        kernel = self.kernel
        if self.tile.trades_registers:
            ptx.set_registers(_CONSUMER_REGISTERS, grow=True)
        zero = constant(0, FLOAT32 if self.dtype in FLOATS else INT32)
        sums = [Variable(zero) for _ in range(self.tile.columns // 2)]
        multiply = self._multiply_parts if self.dtype == FLOAT32 else self._multiply
        for index in self.schedule.tiles():
            _switch(self.sizes.variant, [functools.partial(multiply, sums, v) for v in kernel.variants])
            epilogue = Epilogue(self.parameters, self.schedule, self.ring, self.schedule.place(index))
            epilogue.run(_read(sums), kernel.epilogue, kernel.out, from_parts=self.dtype == FLOAT32)

    def _multiply(self, sums: list[Variable], variant: Variant) -> None:
        schedule, ring = self.schedule, self.ring
        previous = Variable(ring.emptied)
        for step in loop(schedule.first_step, schedule.end_step):
            ring.wait_until_filled()
            descriptors = self._descriptors(variant, [(0, 0)])
            assign(
                sums,
                ptx.start_products(_read(sums), *variant.spelling, descriptors, step - schedule.first_step),
            )
            ptx.wait_for_older_products()
            with when(step > schedule.first_step):
                self._release(previous.value)
            previous.value = ring.emptied
            ring.advance()
        assign(sums, ptx.wait_for_products(_read(sums)))
        self._release(previous.value)

    def _multiply_parts(self, sums: list[Variable], variant: Variant) -> None:
        zeros = [constant(0, FLOAT32)] * len(sums)
        of_step = [Variable(zero) for zero in zeros]
        assign(sums, zeros)
        for _ in loop(self.schedule.first_step, self.schedule.end_step):
            self.ring.wait_until_filled()
            descriptors = self._descriptors(variant, splitting.TERMS)
            started = ptx.start_products(_read(of_step), *variant.spelling, descriptors, keep=0)
            assign(of_step, ptx.wait_for_products(started))
            self._release(self.ring.emptied)
            assign(sums, [total.value + x.value for total, x in zip(sums, of_step, strict=True)])
            self.ring.advance()

    def _release(self, emptied: Value) -> None:
        """Tell each producer that writes to the stage that this warp has read it."""
        schedule = self.schedule
        with when(schedule.lane < schedule.pair):
            ptx.arrive_at_block(emptied, schedule.rank ^ schedule.lane)

    def _descriptors(self, variant: Variant, terms: Sequence[tuple[int, int]]) -> list[tuple[Value, Value]]:
        b = (self.ring.data & 0x3FFFF) >> 4
        a = b + (self.schedule.warp >> 2) * (BOX_BYTES >> 4)
        return [
            (
                _descriptor(a, self._offset(A, a_part), variant.a_k_major, index),
                _descriptor(b, self._offset(B, b_part), variant.b_k_major, index),
            )
            for a_part, b_part in terms
            for index in range(_SLICES)
        ]


def _descriptor(start: Value, offset: int, k_major: bool, index: int) -> Value:
    """wgmma's description of slice `index` of K, in boxes that lie `offset` bytes after `start`.

    `start` and the fields count 16 bytes: the address (bit 0), the distance between boxes where K is
    not contiguous (bit 16), and that between groups of 8 lines (bit 32). Bit 62 is the 128-byte swizzle.
    """
    offset += index * (LINE_BYTES if k_major else BOX_BYTES) // _SLICES
    low = start + ((offset >> 4) + ((1 if k_major else BOX_BYTES >> 4) << 16))
    return cast(low.view(UINT32), INT64) | ((8 * LINE_BYTES >> 4) << 32 | 1 << 62)


def _switch(index: Value, cases: Sequence[Callable[[], None]], first: int = 0) -> None:
    if first == len(cases) - 1:
        cases[first]()
    else:
        branch(index == first, cases[first], lambda: _switch(index, cases, first + 1))


def _read(variables: Sequence[Variable]) -> list[Value]:
    return [variable.value for variable in variables]
