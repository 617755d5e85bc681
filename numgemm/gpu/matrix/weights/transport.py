"""How the factors' lines get from global memory into a ring of stages, and when each is multiplied.

Here all threads copy some chunks, and go from step to step together.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from numgemm.codegen.control import Variable, loop, when
from numgemm.codegen.values import Value, constant
from numgemm.core.dtypes import INT32, UINT8, DType
from numgemm.core.problems import Product
from numgemm.gpu.common.arguments import Block, divide
from numgemm.gpu.common.commands import Command, Grid, Loaded
from numgemm.gpu.common.kernel import GpuTarget, Needs
from numgemm.gpu.common.repack import Lines
from numgemm.gpu.common.runs import assign, scalars, values_of, vector
from numgemm.gpu.matrix.weights.stages import TermFeed
from numgemm.gpu.tiles.instructions import Instruction
from numgemm.gpu.tiles.pipeline import Feed, MatrixFeed, Pipeline
from numgemm.gpu.tiles.sheets import Sheet
from numgemm.gpu.tiles.sources import MatrixSource, copier_for

Sides = Sequence[tuple[Lines, Sheet]]  # `a` and `b`, each with the sheet that it fills


class Window(NamedTuple):
    """The part of a factor that a group reads."""

    sheet: Sheet
    source: MatrixSource  # of its bytes
    corner: tuple[Value, Value, Value]  # for TMA: its first byte and line, and what stands for its matrix
    lines: Value  # of the whole factor
    feeds: Sequence[Feed] = ()  # that gather its lines, in place of the source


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


def in_lockstep(
    course: Course, pipeline: Pipeline, ending: Ending, await_step: Callable[[Value], None]
) -> None:
    """Terms wait in registers for a step, so that no thread waits for their loads."""
    gpu, size, ahead = course.gpu, course.stage_bytes, course.stages - 1
    thread = gpu.thread() % course.threads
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
    pipeline.prime()
    for step, loaded in zip(first_steps, early, strict=False):
        store(step * size, step, loaded)
    waiting = [[Variable(x) for x in elements] for elements in coming]
    for step in loop(constant(0, INT32), course.steps):
        with pipeline.step() as stage:
            store(pipeline.written, step + ahead, [values_of(cells) for cells in waiting])
            for cells, elements in zip(waiting, load(step + course.stages), strict=True):
                assign(cells, elements)
            await_step(step)
            course.start(stage, ())
            course.end(stage)
    pipeline.await_copies(0)
    course.finish(ending)


@dataclass(frozen=True)
class Transport:
    head: ClassVar[int] = 0  # words of the parameter block
    own_bytes: ClassVar[int] = 0  # of local memory, after the stages
    clusters: ClassVar[bool] = False  # whether the groups with a tile's shares of K add them up themselves

    def adapt(self, needs: Needs) -> Needs:
        return needs

    def can_read(self, factor: Lines) -> bool:
        """Whether the factor can be read in place, provided that its address is aligned."""
        return factor.has_chunks(along_k=True)

    def run(self, course: Course) -> None:
        gpu, instruction = course.gpu, course.instruction
        feeds: list[Feed] = []
        for x in course.windows:
            feeds += x.feeds or [
                MatrixFeed(
                    copier_for(instruction)(gpu, instruction, x.sheet, course.threads, UINT8), x.source
                )
            ]
        pipeline = Pipeline(gpu, instruction, feeds, course.stages, course.stage_bytes)
        in_lockstep(course, pipeline, Ending(gpu), lambda step: None)

    def command(
        self, loaded: Loaded, grid: Grid, block: Block, fields: Sequence[int], problem: Product, sides: Sides
    ) -> Command:
        return block.command(loaded, grid, fields, problem.shape, problem.strides)
