"""Steps of K pass through a ring of stages in local memory, so later ones arrive while one is multiplied."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Protocol

from numgemm.codegen.control import Variable, loop
from numgemm.codegen.values import Value, constant, select
from numgemm.core.dtypes import INT32
from numgemm.gpu.common.kernel import GpuTarget
from numgemm.gpu.common.runs import VECTOR_BYTES
from numgemm.gpu.tiles.instructions import Instruction
from numgemm.gpu.tiles.sources import ChunkCopier, MatrixSource


class Feed(Protocol):
    """What fills a part of each stage, step after step."""

    def fetch(self, stage: Value) -> None:
        """Starts the next step on its way."""

    def land(self, stage: Value) -> None:
        """Stores what came through registers, and moves on."""


class MatrixFeed:
    """Walks through a matrix, a sheet at a time: along its lines if they run along K, and else down them."""

    def __init__(self, copier: ChunkCopier, source: MatrixSource, along_k: bool = True) -> None:
        self.copier, self._first, self._along_k, sheet = copier, source, along_k, copier.sheet
        # What moves on is this thread's own address. The compiler cancels the skew, and so keeps no other.
        ((own, _),) = copier.find_own(source, range(1))
        self._address, self._skew = Variable(own), own - source.address
        self._left = Variable(source.length if along_k else source.lines)
        self._depth = sheet.chunks * VECTOR_BYTES // source.dtype.itemsize if along_k else sheet.lines
        self._step = (source.stride if along_k else source.line_stride) * self._depth

    @property
    def source(self) -> MatrixSource:
        moved, left = replace(self._first, address=self._address.value - self._skew), self._left.value
        return replace(moved, length=left) if self._along_k else replace(moved, lines=left)

    def gather(self, stage: Value) -> None:
        self.copier.gather(stage, self.source)

    def fetch(self, stage: Value) -> None:
        self.copier.start(stage, self.source)

    def land(self, stage: Value) -> None:
        self.copier.land(stage, self._first)
        self._address.value += self._step
        self._left.value -= self._depth


class StageRing:
    """The offsets of the stage that is read now, and of the one before it, which is free to be written."""

    def __init__(self, stages: int, stage_bytes: int) -> None:
        self._size, self._last = stage_bytes, (stages - 1) * stage_bytes
        self._read, self._written = Variable(constant(0, INT32)), Variable(constant(self._last, INT32))

    @property
    def read(self) -> Value:
        return self._read.value

    @property
    def written(self) -> Value:
        return self._written.value

    def turn(self) -> None:
        if self._last:
            self._written.value = self.read
            self._read.value = select(self.read == self._last, 0, self.read + self._size)


class Pipeline(StageRing):
    """All of a group's threads fill the stages, and go from step to step together.

    Feeds run `stages - 1` steps ahead, also past the end of K, where they must read nothing.
    """

    def __init__(
        self, gpu: GpuTarget, instruction: Instruction, feeds: Sequence[Feed], stages: int, stage_bytes: int
    ) -> None:
        super().__init__(stages, stage_bytes)
        self._gpu, self._instruction, self._feeds, self._stages = gpu, instruction, feeds, stages

    def fetch(self, stage: Value) -> None:
        for feed in self._feeds:
            feed.fetch(stage)

    def land(self, stage: Value) -> None:
        for feed in self._feeds:
            feed.land(stage)

    def await_copies(self, pending: int) -> None:
        """Waits for the copies of all fetched steps but the last `pending`."""
        self._instruction.await_copies(pending)

    def prime(self) -> None:
        """Fetches the first steps."""
        for stage in loop(constant(0, INT32), self._last, self._size):
            self.await_copies(self._stages - 2)
            self.fetch(stage)
            self.land(stage)

    def synchronise(self) -> None:
        """Waits until every thread may read the stage `read` and write the stage `written`."""
        self.await_copies(self._stages - 2)
        self._gpu.barrier()

    def advance(self) -> None:
        self.land(self.written)
        self.turn()

    @contextlib.contextmanager
    def step(self) -> Iterator[Value]:
        """Gives the stage to multiply. A later step is on its way meanwhile."""
        self.synchronise()
        self.fetch(self.written)
        yield self.read
        self.advance()
