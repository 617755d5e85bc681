"""Sources say where in global memory a sheet's lines are, and a copier brings them there in chunks."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from numgemm.codegen.control import loop, when
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, ValueLike, constant, select
from numgemm.core.dtypes import BOOL, INT32, INT64, UINT16, DType
from numgemm.gpu.common.arguments import divide
from numgemm.gpu.common.family import ceil_power_of_two
from numgemm.gpu.common.kernel import GpuTarget
from numgemm.gpu.common.runs import (
    VECTOR_BYTES,
    assign,
    from_words,
    gather_words,
    load_words,
    values_of,
    vector,
    word_cells,
)
from numgemm.gpu.tiles.instructions import Instruction
from numgemm.gpu.tiles.sheets import BANK_CHUNKS, Sheet


@dataclass(frozen=True)
class Source(ABC):
    """The lines of one step. A sheet gets zeros past each line's end, and for the missing lines it needs."""

    dtype: DType
    length: Value  # the elements from the step's first to a line's end
    stride: Value  # between a line's elements
    has_vectors: Value  # whether all chunks are contiguous, aligned, and wholly inside or outside

    @abstractmethod
    def find(self, line: Value, further: range, offset: Value) -> Iterator[tuple[Value, Value]]:
        """The address `offset` bytes into each line that lies so much `further` on, and whether it exists."""

    @property
    def is_denser_across(self) -> Value:
        """Whether an element lies nearer to that of the next line than to the next of its own."""
        return constant(True, BOOL)

    @property
    def fill(self) -> Value | None:
        """The word that a chunk that does not exist repeats, in place of zeros."""
        return None


def has_vectors(dtype: DType, length: Value, stride: Value, address_bits: Value, lanes: int) -> Value:
    """A chunk has `lanes` elements. Each line's address is a sum of the numbers or-ed into `address_bits`."""
    is_aligned = (address_bits & (lanes * dtype.itemsize - 1)) == 0
    return is_aligned & (length % lanes == 0) & (stride == dtype.itemsize)


@dataclass(frozen=True)
class MatrixSource(Source):
    """The rows of a matrix."""

    address: Value
    line_stride: Value
    lines: Value

    def find(self, line: Value, further: range, offset: Value) -> Iterator[tuple[Value, Value]]:
        address = (
            self.address + (cast(line, INT64) * self.line_stride + offset) + self.line_stride * further.start
        )
        for distance in further:
            yield address, self.lines - line > distance
            address += self.line_stride * further.step

    @property
    def is_denser_across(self) -> Value:
        return abs(self.line_stride) < abs(self.stride)


class ChunkCopier:
    """Each of `threads` carries some chunks of a sheet: straight there if the GPU can, or through registers.

    It widens 8-bit floats to `staged`. `place` permutes the bits of a line's number, and so says where in the
    sheet it lies. At most `room` chunks wait in a thread's registers.
    """

    def __init__(
        self,
        gpu: GpuTarget,
        instruction: Instruction,
        sheet: Sheet,
        threads: int,
        dtype: DType,
        *,
        staged: DType | None = None,
        place: Callable[[Any], Any] = lambda line: line,
        room: int | None = None,
        thread: Value | None = None,
    ) -> None:
        self._gpu, self._instruction, self.sheet, self.threads = gpu, instruction, sheet, threads
        self.thread = gpu.thread() if thread is None else thread
        self.dtype, self._staged, self._place = dtype, dtype if staged is None else staged, place
        self._lanes = VECTOR_BYTES // self._staged.itemsize
        # A team of neighbouring threads shares each line.
        self._team = team = max(min(BANK_CHUNKS, ceil_power_of_two(sheet.chunks)), threads // sheet.lines)
        self._line, self._chunk = self.thread // team, self.thread % team
        self._downs, self._acrosses = range(0, sheet.lines, threads // team), range(0, sheet.chunks, team)
        self._own = [*itertools.product(self._downs, self._acrosses)]
        self._is_direct = instruction.copies_ahead and dtype == self._staged
        self._cells = [] if self._is_direct else [word_cells(dtype, self._lanes) for _ in self._own[:room]]
        self._held: list[tuple[int, int]] = []  # which chunks are in those cells

    def _offset(self, stage: Value, down: int, across: int) -> Value:
        corner = self.sheet.corner(self._place(self._line), self._chunk)
        return stage + self.sheet.beyond(corner, self.sheet.corner(self._place(down), across))

    def _wants(self, source: Source, across: int) -> Value:
        left = self.sheet.chunks - across
        return source.has_vectors if self._team <= left else source.has_vectors & (self._chunk < left)

    def _store(self, offset: Value, words: Sequence[Value]) -> None:
        if self.dtype != self._staged:
            words = [self._instruction.widen_pair(pair, self.dtype) for pair in from_words(words, UINT16)]
        self._gpu.store_local(offset, vector(words))

    def find_own(self, source: Source, downs: range) -> Iterator[tuple[Value, Value]]:
        """This thread's first chunk in each of some of its lines."""
        return source.find(self._line, downs, cast(self._chunk * (self._lanes * self.dtype.itemsize), INT64))

    def start(self, stage: Value, source: Source) -> None:
        """Starts the whole sheet on its way."""
        self.gather(stage, source)
        self.fetch(stage, source)

    def _lines_read(self, source: Source) -> ValueLike:
        """How many of the sheet's first lines must be filled."""
        return self.sheet.lines

    def gather(self, stage: Value, source: Source) -> None:
        """Fills the sheet element by element, if the source has no vectors."""
        sheet, lanes, is_across = self.sheet, self._lanes, source.is_denser_across
        lines = select(is_across, constant(sheet.lines, INT32), self._lines_read(source))
        with when(~source.has_vectors, likely=False):
            for index in loop(self.thread, lines * sheet.chunks, self.threads):
                line = select(is_across, index % sheet.lines, index // sheet.chunks)
                chunk = select(is_across, index // sheet.lines, index % sheet.chunks)
                ((address, exists),) = source.find(line, range(1), cast(chunk * lanes, INT64) * source.stride)
                count, words = source.length - chunk * lanes, word_cells(self.dtype, lanes)
                with when(exists & (count > 0)):
                    assign(words, gather_words(address, source.stride, count, self.dtype, lanes))
                offset = stage + sheet.corner(self._place(line), chunk) + sheet.start
                self._store(offset, values_of(words))

    def fetch(self, stage: Value, source: Source, part: int = 0, parts: int = 1) -> None:
        """Starts one part of this thread's chunks on their way, if the source has vectors."""
        own = self._own[part * len(self._own) // parts : (part + 1) * len(self._own) // parts]
        downs = range(own[0][0], own[-1][0] + 1, self._downs.step) if own else range(0)
        size, fill, self._held = self._lanes * self.dtype.itemsize, source.fill, []
        for down, (line, exists) in zip(downs, self.find_own(source, downs), strict=True):
            for across in (x for x in self._acrosses if (down, x) in own):
                is_inside = exists & (source.length - self._chunk * self._lanes > across * self._lanes)
                address, wanted = line + across * size, self._wants(source, across)
                if self._is_direct:
                    offset, taken = self._offset(stage, down, across), cast(is_inside, INT32) * VECTOR_BYTES
                    if fill is not None:
                        with when(wanted & ~is_inside):
                            self._store(offset, [fill] * (size // fill.dtype.itemsize))
                        wanted &= is_inside
                    self._instruction.start_copy(self._gpu, offset, address, taken, wanted)
                    continue
                if len(self._held) == len(self._cells):
                    self.land(stage, source)
                    self._held = []
                cells = self._cells[len(self._held)]
                self._held.append((down, across))
                assign(cells, [constant(0, cell.value.dtype) if fill is None else fill for cell in cells])
                with when(is_inside & wanted):
                    assign(cells, load_words(address, self.dtype, self._lanes))

    def land(self, stage: Value, source: Source) -> None:
        """Stores the chunks that `fetch` left in registers."""
        for (down, across), cells in zip(self._held, self._cells, strict=False):
            with when(self._wants(source, across)):
                self._store(self._offset(stage, down, across), values_of(cells))


class RolledCopier(ChunkCopier):
    """Copies one chunk after another, and so holds no registers while a step is multiplied."""

    def fetch(self, stage: Value, source: Source, part: int = 0, parts: int = 1) -> None:
        sheet, lanes = self.sheet, self._lanes
        with when(source.has_vectors):
            for index in loop(self.thread, sheet.lines * sheet.chunks, self.threads):
                (line, chunk), words = divide(index, sheet.chunks), word_cells(self.dtype, lanes)
                offset = cast(chunk * (lanes * self.dtype.itemsize), INT64)
                ((address, exists),) = source.find(line, range(1), offset)
                if source.fill is not None:
                    assign(words, [source.fill] * len(words))
                with when(exists & (source.length > chunk * lanes)):
                    assign(words, load_words(address, self.dtype, lanes))
                self._store(stage + sheet.corner(self._place(line), chunk) + sheet.start, values_of(words))


def copier_for(instruction: Instruction) -> type[ChunkCopier]:
    """The copier for a kernel with much work beside its sums. On XMX, threads have half the registers."""
    return RolledCopier if instruction.holds_columns else ChunkCopier
