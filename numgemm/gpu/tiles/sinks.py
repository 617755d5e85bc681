"""The sink of a stored product. Sums pass through local memory, so that the epilogue sees runs along rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from numgemm.codegen.control import loop, when
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, ValueLike, minimum
from numgemm.core.dtypes import INT64
from numgemm.core.formula import Formula, loaded_slots
from numgemm.core.problems import OUT
from numgemm.gpu.common.arguments import divide
from numgemm.gpu.common.kernel import GpuTarget
from numgemm.gpu.common.runs import VECTOR_BYTES, Run, scalars, values_of, vector
from numgemm.gpu.tiles.instructions import Instruction
from numgemm.gpu.tiles.multipliers import BlockRows
from numgemm.gpu.tiles.schedules import Extent, TilePlace

_MIXED_ROWS, _MIXED_COLUMNS = 4, 8


class LocalSums:
    """A tile's sums at the start of local memory. Neighbouring rows of a block lie in different banks."""

    def __init__(self, gpu: GpuTarget, instruction: Instruction, tile: Extent) -> None:
        self._gpu, self._instruction, self._dtype = gpu, instruction, instruction.types[OUT]
        self._pitch, self.lanes = tile.columns * self._dtype.itemsize, VECTOR_BYTES // self._dtype.itemsize

    def _offset(self, row: Value, column: Value, below: int = 0) -> Value:
        near = below % _MIXED_ROWS
        mixed = column ^ (row + near) % _MIXED_ROWS * _MIXED_COLUMNS
        return (row + near) * self._pitch + mixed * self._dtype.itemsize + (below - near) * self._pitch

    def write(self, sums: BlockRows, top: Value, left: Value) -> None:
        """Writes the sums of a warp, whose part of the tile starts at row `top` and column `left`."""
        instruction, spread, each = (
            self._instruction,
            self._instruction.spreads[OUT],
            self._instruction.sums_in_block,
        )
        row, column = instruction.place_of_sums(self._gpu.thread() % instruction.warp)
        for block, cells in enumerate(sums):
            for first in range(0, len(cells), each):
                offset = self._offset(row + top, column + left + first * spread.threads, block * spread.lines)
                self._gpu.store_local(offset, vector(values_of(cells[first : first + each])))

    def read(self, row: Value, column: Value) -> list[Value]:
        return scalars(self._gpu.load_local(self._offset(row, column), self._dtype, self.lanes))


def store_tile(
    place: TilePlace,
    tile: Extent,
    epilogue: Formula,
    read: Callable[[Value, Value], Sequence[Value]],
    *,
    lanes: int,
    thread: Value,
    threads: ValueLike,
    share_stride: Value,
    share: Value | None = None,
) -> None:
    """`read` gives the run of sums at a row and column of the tile.

    Each share of K has a result of its own. By default, the shares are an axis outside all others.
    """
    matrices, outermost = place.arguments.locate(place.matrix, [OUT, *loaded_slots(epilogue)])
    matrices[OUT] += cast(outermost if share is None else share, INT64) * cast(share_stride, INT64)
    first, column = divide(thread * lanes, tile.columns)
    with when(place.left + column < place.n):
        for row in loop(first, minimum(place.m - place.top, tile.rows), threads * lanes // tile.columns):
            run = Run(place.arguments, matrices, place.top + row, place.left + column, lanes)
            run.store_result(epilogue, read(row, column))
