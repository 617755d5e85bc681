"""The product kernel. Blocks stay resident and walk over the tiles of the result.

One warp, the producer, keeps a ring of stages full with TMA, which reads zeros past the edges. Each
warpgroup of consumers multiplies 64 rows of the tile with wgmma and then runs the epilogue on them,
while the producer is already fetching the next tile.

Only types, the tile and the epilogue are compiled in: the operands' orders, pairs and splits are
parameters, so that a plan has few kernels to compile.
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

from numgemm.codegen.control import branch, when
from numgemm.core.dtypes import FLOAT32, DType
from numgemm.core.formula import Formula
from numgemm.gpu.common.arguments import Arguments
from numgemm.gpu.common.kernel import WORD, GpuTarget, Kernel, Needs
from numgemm.gpu.cuda.hopper import ptx
from numgemm.gpu.cuda.hopper.consumer import Consumer, variants
from numgemm.gpu.cuda.hopper.copiers import Copiers
from numgemm.gpu.cuda.hopper.epilogue import Epilogue
from numgemm.gpu.cuda.hopper.parameters import Parameters, block_for, prefetch_maps
from numgemm.gpu.cuda.hopper.producer import Producer
from numgemm.gpu.cuda.hopper.ranges import Record
from numgemm.gpu.cuda.hopper.schedule import Ring, Schedule
from numgemm.gpu.cuda.hopper.tiles import HopperTile


@dataclass(frozen=True)
class TensorCoreProduct(Kernel):
    tile: HopperTile
    factors: tuple[DType, DType]  # it serves them in either order
    out: DType
    epilogue: Formula
    slots: int
    kind: type[Arguments] = Arguments

    @property
    def needs(self) -> Needs:
        tile, dtype = self.tile, self.factors[0]
        return Needs(
            tile.threads,
            block_for(self.slots, self.kind).size([self.epilogue]) + WORD * (dtype == FLOAT32),
            (self.epilogue,),
            local_bytes=tile.shared_bytes(dtype, tile.stages(dtype, residents=1)),
            resident=tile.max_residents,
            exact_architecture=True,
            starts_early=True,
        )

    def emit(self, gpu: GpuTarget) -> None:
        tile, dtype, parameters = self.tile, self.factors[0], Parameters(gpu, self.slots, self.kind)
        schedule, ring = Schedule(parameters, tile, dtype), Ring(parameters, tile, dtype)
        producer = (Copiers if tile.finds_rows else Producer)(parameters, schedule, ring, tile, dtype)
        record = Record(gpu, self.needs) if dtype == FLOAT32 else None

        def produce() -> None:
            if tile.trades_registers:
                ptx.set_registers(tile.registers[0], grow=False)
            producer.run()
            with when(schedule.splits > 1):
                ptx.sync_cluster(ordered=False)  # to match the consumers' in `Staging.add_splits`

        def consume() -> None:
            if tile.trades_registers:
                ptx.set_registers(tile.registers[1], grow=True)
            consumer = Consumer(parameters, schedule, ring, tile, variants(tile, *self.factors))
            for index in schedule.tiles():
                sums = consumer.multiply(index)
                if record:
                    lowering = record.lowering
                    sums = [x * lowering * lowering for x in sums]
                epilogue = Epilogue(parameters, schedule, ring, schedule.place(index))
                epilogue.run(sums, self.epilogue, self.out)

        with when(gpu.thread() == 32):
            prefetch_maps(gpu)
        ring.initialise(gpu.thread(), producer.fillers, schedule.pair * tile.consumer_warps)
        gpu.barrier()
        with when(schedule.pair > 1):
            ptx.sync_cluster(ordered=False)
        gpu.let_next_kernel_start()
        gpu.await_earlier_kernels()
        with when(record.is_in_range) if record else contextlib.nullcontext():
            branch(schedule.warp < tile.consumer_warps, consume, produce)
        # No block may leave while another can still reach into its shared memory.
        with when(schedule.pair * schedule.splits > 1):
            ptx.sync_cluster(ordered=False)
