"""Which tiles and which steps of K a block works on, and the ring of stages that feeds them."""

from __future__ import annotations

from collections.abc import Iterator

from numgemm.codegen.control import Variable, loop
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, ValueLike, constant, minimum, select
from numgemm.core.dtypes import FLOAT8S, INT32, DType
from numgemm.core.strides import ceil_div
from numgemm.gpu.common.arguments import divide
from numgemm.gpu.cuda.hopper import ptx
from numgemm.gpu.cuda.hopper.parameters import Parameters
from numgemm.gpu.cuda.hopper.tiles import BARRIER_BYTES, MAX_STAGES, STAGING_BYTES, HopperTile, depth
from numgemm.gpu.cuda.toolchain.assembly import shared_start
from numgemm.gpu.tiles.picks import Picks
from numgemm.gpu.tiles.schedules import TilePlace, in_bands

# Tiles go down bands of this many rows, so that the blocks that run together share operands in L2.
_BAND_ROWS = 2048


class Schedule:
    """A cluster is one block, a pair on tiles one below the other, or blocks that split one tile's K."""

    def __init__(self, parameters: Parameters, tile: HopperTile, dtype: DType) -> None:
        gpu, sizes, one = parameters.gpu, parameters.sizes, constant(1, INT32)
        self._parameters, self._sizes, self._tile = parameters, sizes, tile
        self.pair = sizes.pair if tile.can_pair else one
        self.splits = sizes.splits if tile.can_split else one
        block, blocks = cast(gpu.group(), INT32), self.pair * self.splits
        self._cluster, self.rank = block // blocks, block % blocks
        part, parts = self.rank % self.splits, self.splits
        self.share: Value | None = None
        if tile.can_split:
            self.share, self._cluster = divide(self._cluster, sizes.clusters)
            part, parts = part + self.share, parts * sizes.shares
        each, longer = divide(ceil_div(sizes.k, depth(dtype)), parts)
        self.first_step, self.end_step = (x * each + minimum(x, longer) for x in (part, part + 1))
        self.warp, self.lane = ptx.uniform(gpu.thread() >> 5), gpu.thread() & 31

    def tiles(self) -> Iterator[Value]:
        count = self._parameters.arguments.tiles(self._tile.columns, self._sizes.tiles)
        return loop(self._cluster, count, self._sizes.clusters)

    def place(self, index: Value) -> TilePlace:
        arguments, columns, tile = self._parameters.arguments, self._sizes.tile_columns, self._tile
        rows = arguments.downs(tile.rows) if isinstance(arguments, Picks) else self._sizes.tile_rows
        batch, index = index // (rows * columns), index % (rows * columns)
        band = minimum(constant(_BAND_ROWS // tile.rows, INT32) >> (self.pair - 1), rows)
        down, across = in_bands(index, rows, columns, band)
        batch, top, m = arguments.span(batch, down * self.pair + (self.rank & (self.pair - 1)), tile.rows)
        return TilePlace(arguments, batch, top, across * tile.columns, m, self._sizes.n)


class Ring:
    """One thread's position in the ring. Each stage has a barrier for `filled` and one for `emptied`."""

    def __init__(self, parameters: Parameters, tile: HopperTile, dtype: DType) -> None:
        gpu = parameters.gpu
        self._start = shared_start(gpu)
        if dtype in FLOAT8S:  # else the assembler works it out again in each step, which cost 3%
            self._start = ptx.uniform(self._start)
        self._stages, self._stage_bytes = parameters.sizes.stages, tile.stage_bytes(dtype)
        self.staging = self._start + self._stages * self._stage_bytes
        self._barriers = self.staging + tile.consumer_warps * STAGING_BYTES
        self.table = self._barriers + BARRIER_BYTES
        self._stage, self._parity = Variable(constant(0, INT32)), Variable(constant(0, INT32))

    def initialise(self, thread: Value, fillers: ValueLike, readers: Value) -> None:
        ptx.init_ring_barriers(self._barriers, thread, MAX_STAGES, fillers, readers)

    @property
    def data(self) -> Value:
        return self._start + self._stage.value * self._stage_bytes

    @property
    def filled(self) -> Value:
        return self._barriers + self._stage.value * 16

    @property
    def emptied(self) -> Value:
        return self.filled + 8

    def wait_until_filled(self) -> None:
        ptx.wait_for_barrier(self.filled, self._parity.value)

    def wait_until_emptied(self) -> None:
        """The first time round, this does not wait."""
        ptx.wait_for_barrier(self.emptied, self._parity.value ^ 1)

    def advance(self) -> None:
        wraps = self._stage.value + 1 == self._stages
        self._stage.value = select(wraps, 0, self._stage.value + 1)
        self._parity.value ^= cast(wraps, INT32)
