"""The shapes that the kernel and the host agree on, and the layout of shared memory."""

from __future__ import annotations

from typing import NamedTuple

from numgemm.core.dtypes import BFLOAT16, FLOAT32, DType
from numgemm.core.problems import B
from numgemm.gpu.common.kernel import RESERVED_BYTES
from numgemm.gpu.tiles.gathers import ROW_BYTES

# Operands arrive in boxes of 64 lines. A line is one span of the 128-byte swizzle.
BOX = 64
LINE_BYTES = 128
BOX_BYTES = BOX * LINE_BYTES
SLICES = 4  # wgmma instructions in one step of K

# A warp holds 16 rows of a tile, and passes them to the epilogue 64 columns at a time.
WARP_ROWS = 16
STAGING_BYTES = WARP_ROWS * BOX * 4

MAX_STAGES = 16
BARRIER_BYTES = 2 * 8 * MAX_STAGES
MULTIPROCESSOR_BYTES = 228 * 1024

# The products of a float32's parts: (part of a, part of b), where part 0 is the largest.
TERMS = ((2, 0), (0, 2), (1, 1), (1, 0), (0, 1), (0, 0))


def parts(dtype: DType) -> int:
    """The matrices that stand for one operand: see `repack`."""
    return 3 if dtype == FLOAT32 else 1


def part_type(dtype: DType) -> DType:
    return BFLOAT16 if dtype == FLOAT32 else dtype


def depth(dtype: DType) -> int:
    """The elements of K in one step."""
    return LINE_BYTES // part_type(dtype).itemsize


class HopperTile(NamedTuple):
    """What one block computes at a time. Each 64 rows have a warpgroup of consumers.

    Shared memory holds a ring of stages, each consumer warp's staging area, the ring's barriers,
    and the table of gathered rows.
    """

    rows: int
    columns: int
    max_residents: int  # blocks on one multiprocessor, which limits each thread's registers
    finds_rows: bool = False  # whether a warpgroup copies the rows of `a`, which lie in no matrix
    joined: int = 0  # the channels of each of the `groups` that share a step

    @property
    def consumer_warps(self) -> int:
        return self.rows // WARP_ROWS

    @property
    def trades_registers(self) -> bool:
        """Whether the producer is a whole warpgroup, so that it can give its registers away."""
        return self.rows > BOX or self.finds_rows

    @property
    def registers(self) -> tuple[int, int]:
        """The registers of a producer and of a consumer, once they have traded. All threads start equal."""
        if not self.finds_rows:
            return 40, 232
        return (56, 224) if self.columns > 2 * BOX else (88, 208 if self.rows > BOX else 168)

    @property
    def can_pair(self) -> bool:
        """Whether two blocks, one below the other, can each fetch half of `b` for both."""
        return self.rows > BOX and self.columns % (2 * BOX) == 0

    @property
    def can_gather(self) -> bool:
        """Whether the consumers can read `a` themselves, element by element, where TMA cannot."""
        return self.columns == BOX and not self.finds_rows

    @property
    def can_split(self) -> bool:
        """Whether blocks can add up parts of K, which needs the whole tile in the staging areas."""
        return self.columns == BOX

    @property
    def threads(self) -> int:
        return 32 * (self.consumer_warps + (4 if self.trades_registers else 1))

    def offset(self, slot: int, part: int) -> int:
        """Where in a stage the boxes of `a` or `b` start."""
        return (part * (self.rows + self.columns) + (slot == B) * self.rows) * LINE_BYTES

    def stage_bytes(self, dtype: DType) -> int:
        return parts(dtype) * (self.rows + self.columns) * LINE_BYTES

    def shared_bytes(self, dtype: DType, stages: int) -> int:
        others = self.consumer_warps * STAGING_BYTES + BARRIER_BYTES + self.finds_rows * self.rows * ROW_BYTES
        return stages * self.stage_bytes(dtype) + others

    def stages(self, dtype: DType, residents: int) -> int:
        room = MULTIPROCESSOR_BYTES // residents - RESERVED_BYTES - self.shared_bytes(dtype, 0)
        return min(room // self.stage_bytes(dtype), MAX_STAGES)


LARGE, WIDE, MEDIUM = HopperTile(128, 256, 1), HopperTile(128, 192, 1), HopperTile(128, 128, 1)
SMALL, TINY = HopperTile(64, 128, 2), HopperTile(64, 64, 3)
# Many convolutions have 64 outputs. The producers take the registers of a third small block.
_FINDING = tuple(
    x._replace(finds_rows=True)
    for x in (LARGE, WIDE, MEDIUM, HopperTile(128, 64, 1), SMALL, TINY._replace(max_residents=2))
)


def tiles_for(dtype: DType, finds_rows: bool = False, joined: int = 0) -> tuple[HopperTile, ...]:
    if joined:
        return tuple(x._replace(joined=joined) for x in _FINDING if x.columns == BOX)
    if finds_rows:
        return _FINDING[dtype.itemsize == 1 :]  # Beside the copiers, the largest spills in 8 bits.
    # A float32 product keeps two sets of sums in registers and three parts in each stage.
    return (MEDIUM,) if dtype == FLOAT32 else (LARGE, WIDE, MEDIUM, SMALL, TINY)
