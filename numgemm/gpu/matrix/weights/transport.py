"""How the factors' lines get from global memory into a ring of stages, and when each is multiplied.

Here all threads copy some chunks, and go from step to step together.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from numgemm.codegen.control import Variable, loop, when
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, constant, select
from numgemm.core.dtypes import INT32, INT64, UINT32, DType
from numgemm.core.strides import Shape, Strides
from numgemm.gpu.common.arguments import Block, divide
from numgemm.gpu.common.commands import Command, Grid, Loaded
from numgemm.gpu.common.kernel import GpuTarget, Needs
from numgemm.gpu.common.repack import Lines
from numgemm.gpu.common.runs import VECTOR_BYTES, assign, load_words, scalars, vector, word_cells
from numgemm.gpu.matrix.routes import has_chunks
from numgemm.gpu.matrix.weights.stages import Sheet, TermFeed
from numgemm.gpu.tiles.instructions import Instruction


class Window(NamedTuple):
    """The part of a factor that a group reads."""

    sheet: Sheet
    address: Value  # of the matrix
    stride: Value  # between its lines
    first_line: Value
    lines: Value  # from there
    first_byte: Value
    bytes: Value  # likewise, in whole chunks. Zeros follow them


class Ending:
    """How the threads that multiplied get each other's totals. Here each share of K has its own result."""

    def __init__(self, gpu: GpuTarget) -> None:
        self._gpu = gpu
        self.rank, self.ranks = constant(0, INT32), constant(1, INT32)  # among the groups that share a result

    def barrier(self) -> None:
        self._gpu.barrier()

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        self.barrier()
        yield

    def read(self, offsets: Sequence[Value], dtype: DType) -> Value:
        """The four totals at each offset, in one vector."""
        return vector([x for offset in offsets for x in scalars(self._gpu.load_local(offset, dtype, 4))])


class Course(NamedTuple):
    """What a group is to do."""

    gpu: GpuTarget
    instruction: Instruction
    threads: int
    stages: int
    stage_bytes: int
    steps: Value
    windows: Sequence[Window]  # `a` and `b`
    terms: Sequence[TermFeed]
    shares: Value  # of K, which neighbouring groups take
    # Each of these three takes a step's stage.
    peek: Callable[[Value], list[Value]]  # reads its first weights
    start: Callable[[Value, Sequence[Value]], None]  # its products, with those weights or with none
    end: Callable[[Value], None]
    finish: Callable[[Ending], None]


class Filler:
    """One thread's part in filling the stages, step after step."""

    def __init__(self, course: Course) -> None:
        self._course, self._feeds = course, [_Feed(course, window) for window in course.windows]
        self._held: list[tuple[Value, Value, list[Variable]]] = []

    def fetch(self, stage: Value) -> None:
        self._held = [run for feed in self._feeds for run in feed.fetch(stage)]

    def end_fetch(self) -> None:
        """A barrier after this shows all threads the oldest step that is under way."""
        course = self._course
        for offset, wanted, words in self._held:
            with when(wanted):
                course.gpu.store_local(offset, vector([word.value for word in words]))
        if course.instruction.copies_ahead:
            course.instruction.await_copies(course.stages - 2)

    def await_step(self) -> None:
        """It comes before each step is read."""

    def close(self) -> None:
        if self._course.instruction.copies_ahead:
            self._course.instruction.await_copies(0)


class _Feed:
    def __init__(self, course: Course, window: Window) -> None:
        self._course, self._sheet, self._stride = course, window.sheet, window.stride
        rest, chunk = divide(course.gpu.thread(), self._sheet.span)
        plane, line = divide(rest, self._sheet.lines)
        self._chunk = chunk = plane * self._sheet.span + chunk
        self._own = self._sheet.corner(line, chunk) + self._sheet.start
        start = window.address + cast(window.first_line + line, INT64) * window.stride
        self._address = Variable(start + cast(window.first_byte + chunk * VECTOR_BYTES, INT64))
        self._lines, self._bytes = window.lines - line, Variable(window.bytes - chunk * VECTOR_BYTES)

    def fetch(self, stage: Value) -> list[tuple[Value, Value, list[Variable]]]:
        """What comes through registers: its offset, whether to store it, and its words."""
        gpu, instruction, threads = self._course[:3]
        sheet, held, first = self._sheet, [], stage + self._own
        for index in range(0, sheet.lines * sheet.chunks, threads):
            plane, line = divmod(index // sheet.span, sheet.lines)
            chunk = plane * sheet.span
            address = self._address.value + self._stride * line + chunk * VECTOR_BYTES
            has_data, wanted = self._bytes.value > chunk * VECTOR_BYTES, self._lines > line
            if index + threads > sheet.lines * sheet.chunks:
                wanted &= self._chunk < sheet.chunks - chunk
            offset = first + index * VECTOR_BYTES
            if instruction.copies_ahead:
                size = select(has_data, constant(VECTOR_BYTES, INT32), 0)
                instruction.start_copy(gpu, offset, address, size, wanted)
            else:
                words = word_cells(UINT32, 4)
                with when(has_data & wanted):
                    assign(words, load_words(address, UINT32, 4))
                held.append((offset, wanted, words))
        self._address.value += sheet.chunks * VECTOR_BYTES
        self._bytes.value -= sheet.chunks * VECTOR_BYTES
        return held


def in_lockstep(course: Course, filler: Filler, ending: Ending) -> None:
    """Terms wait in registers for a step, so that no thread waits for their loads."""
    gpu, size, ahead = course.gpu, course.stage_bytes, course.stages - 1
    thread, last = gpu.thread() % course.threads, ahead * size
    entries = [
        (feed, *divide(thread + first, feed.table.lines))
        for feed in course.terms
        for first in range(0, feed.table.entries, course.threads)
    ]

    def load(step: Value) -> list[list[Value]]:
        return [feed.load(step, piece, line) for feed, piece, line in entries]

    def store(stage: Value, step: Value, loaded: list[list[Value]]) -> None:
        for (feed, piece, line), elements in zip(entries, loaded, strict=True):
            with when(piece < feed.table.pieces):
                feed.store(stage, step, piece, line, elements)

    first_steps = [constant(step, INT32) for step in range(course.stages)]
    *early, coming = map(load, first_steps)
    for stage in loop(constant(0, INT32), last, size):
        filler.fetch(stage)
        filler.end_fetch()
    for step, loaded in zip(first_steps, early, strict=False):
        store(step * size, step, loaded)
    waiting = [[Variable(x) for x in elements] for elements in coming]
    read, written = Variable(constant(0, INT32)), Variable(constant(last, INT32))
    for step in loop(constant(0, INT32), course.steps):
        gpu.barrier()
        filler.fetch(written.value)
        store(written.value, step + ahead, [[cell.value for cell in cells] for cells in waiting])
        for cells, elements in zip(waiting, load(step + course.stages), strict=True):
            assign(cells, elements)
        filler.await_step()
        course.start(read.value, ())
        course.end(read.value)
        filler.end_fetch()
        written.value = read.value
        read.value = select(read.value == last, 0, read.value + size)
    filler.close()
    course.finish(ending)


class Described(NamedTuple):
    """A command, but for how it names the factors."""

    loaded: Loaded
    grid: Grid
    block: Block
    fields: Sequence[int]
    shape: Shape
    strides: Sequence[Strides]


@dataclass(frozen=True)
class Transport:
    head: ClassVar[int] = 0  # words of the parameter block
    own_bytes: ClassVar[int] = 0  # of local memory, after the stages
    clusters: ClassVar[bool] = False  # whether the groups with a tile's shares of K add them up themselves

    def adapt(self, needs: Needs) -> Needs:
        return needs

    def can_read(self, factor: Lines) -> bool:
        """If its address is aligned."""
        return has_chunks(factor, True)

    def run(self, course: Course) -> None:
        in_lockstep(course, Filler(course), Ending(course.gpu))

    def command(self, described: Described, factors: Sequence[Lines], sheets: Sequence[Sheet]) -> Command:
        loaded, grid, block, fields, shape, strides = described
        return block.command(loaded, grid, fields, shape, strides)
