"""TMA fills the stages, and the blocks of a cluster share K."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from numgemm.codegen.control import Variable, branch, choose, when
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, constant, minimum
from numgemm.core.dtypes import INT32, UINT8, DType
from numgemm.core.problems import OUT, A, B, Product
from numgemm.core.sizes import least
from numgemm.gpu.common.arguments import Block
from numgemm.gpu.common.commands import Command, Grid, Loaded, Place, command, slots
from numgemm.gpu.common.kernel import Needs
from numgemm.gpu.common.repack import Lines
from numgemm.gpu.common.runs import VECTOR_BYTES, scalars, vector
from numgemm.gpu.cuda.hopper import ptx
from numgemm.gpu.cuda.hopper.matrices import Matrix, Tensor
from numgemm.gpu.cuda.hopper.parameters import HEAD, MAP_ADDRESSES, prefetch_maps, tensor_map
from numgemm.gpu.cuda.hopper.tiles import BARRIER_BYTES
from numgemm.gpu.cuda.toolchain.assembly import shared_start
from numgemm.gpu.matrix.weights.transport import Course, Ending, Sides, Transport, in_lockstep
from numgemm.gpu.tiles.instructions import WARP
from numgemm.gpu.tiles.pipeline import Pipeline


class BoxCopies:
    """One thread asks for each plane of a sheet as a box."""

    def __init__(self, course: Course, fillers: int, readers: int = 1) -> None:
        self._course, gpu = course, course.gpu
        self._barriers = shared_start(gpu) + course.stages * course.stage_bytes
        a, b = (minimum(x.lines, x.sheet.lines) * x.sheet.chunks for x in course.windows)
        self._step_bytes = (a + b) * VECTOR_BYTES
        self.warp = ptx.uniform(gpu.thread() >> 5)
        ptx.init_ring_barriers(self._barriers, gpu.thread(), course.stages, fillers, readers)
        with when(gpu.thread() == WARP):
            prefetch_maps(gpu)
        gpu.barrier()
        gpu.let_next_kernel_start()
        gpu.await_earlier_kernels()

    def filled(self, step: Value) -> Value:
        return self._barriers + step % self._course.stages * 16

    def emptied(self, step: Value) -> Value:
        return self.filled(step) + 8

    def parity(self, step: Value) -> Value:
        return step // self._course.stages & 1

    def stage(self, step: Value) -> Value:
        return step % self._course.stages * self._course.stage_bytes

    def start(self, step: Value) -> None:
        """Starts the copies of a step. A whole warp must call it, since it elects one thread."""
        course, shared = self._course, shared_start(self._course.gpu) + self.stage(step)
        with when(ptx.is_elected()):
            ptx.expect_bytes(self.filled(step), self._step_bytes)
            for slot, (sheet, _, (first, line, matrix), *_) in reversed(list(enumerate(course.windows, A))):
                first += step * (sheet.chunks * VECTOR_BYTES)
                for byte in range(0, sheet.chunks * VECTOR_BYTES, sheet.span * VECTOR_BYTES):
                    at = first + byte, line, cast(matrix, INT32)
                    to = shared + (sheet.start + byte * sheet.lines)
                    ptx.copy_box(to, tensor_map(course.gpu, slot), at, self.filled(step), False)

    def wait_until_filled(self, step: Value) -> None:
        ptx.wait_for_barrier(self.filled(step), self.parity(step))


class _BoxPipeline(Pipeline):
    def __init__(self, course: Course, copies: BoxCopies) -> None:
        super().__init__(course.gpu, course.instruction, [], course.stages, course.stage_bytes)
        self._steps, self._copies, self._fetched = course.steps, copies, Variable(constant(0, INT32))

    def fetch(self, stage: Value) -> None:
        with when((self._copies.warp == 0) & (self._fetched.value < self._steps)):
            self._copies.start(self._fetched.value)
        self._fetched.value += 1

    def await_copies(self, pending: int) -> None:
        """Each stage has a barrier for that, which its readers wait on as late as they can."""


class ClusterEnding(Ending):
    """The blocks of a cluster each take some rows, and add up all their shares of those in the order of K."""

    def __init__(self, course: Course) -> None:
        self._gpu, self._threads = course.gpu, course.threads
        self.rank, self.ranks = cast(course.gpu.group(), INT32) % course.shares, course.shares

    def barrier(self) -> None:
        ptx.sync_first_threads(self._threads)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        branch(self.ranks > 1, ptx.sync_cluster, self.barrier)
        yield
        with when(self.ranks > 1):  # no block may leave while another reads it
            ptx.sync_cluster(ordered=False)

    def read(self, offsets: Sequence[Value], dtype: DType) -> Value:
        def of_all() -> Value:
            totals = ptx.sum_over_cluster([shared_start(self._gpu) + x for x in offsets], self.ranks, dtype)
            return vector([x for total in totals for x in scalars(total)])

        return choose(self.ranks > 1, of_all, functools.partial(super().read, offsets, dtype))


def _bytes_of(factor: Lines) -> Tensor | None:
    size, strides = factor.readable_k * factor.dtype.itemsize, (factor.batch_strides, factor.line_stride, 1)
    return Matrix(UINT8, factor.batch, factor.lines, size, *strides).in_place()


@dataclass(frozen=True)
class Boxes(Transport):
    head: ClassVar[int] = HEAD
    own_bytes: ClassVar[int] = BARRIER_BYTES
    clusters: ClassVar[bool] = True

    def adapt(self, needs: Needs) -> Needs:
        return needs._replace(starts_early=True, exact_architecture=True)

    def can_read(self, factor: Lines) -> bool:
        return factor.k_stride == factor.dtype.itemsize and _bytes_of(factor) is not None

    def run(self, course: Course) -> None:
        copies = BoxCopies(course, fillers=1)
        in_lockstep(course, _BoxPipeline(course, copies), ClusterEnding(course), copies.wait_until_filled)

    def command(
        self, loaded: Loaded, grid: Grid, block: Block, fields: Sequence[int], problem: Product, sides: Sides
    ) -> Command:
        strides, maps = list(problem.strides), []
        for slot, (factor, sheet) in enumerate(sides, A):
            tensor = _bytes_of(factor)
            assert tensor is not None
            # TMA is slow to fill lines with zeros. Stale ones only reach sums that are never stored.
            box = sheet.span * VECTOR_BYTES, least(sheet.lines, factor.lines), 1
            maps.append(tensor.map(Place(slot), box))
            strides[slot] = (*tensor.batch_steps, 0, 0)
        others, fixed = slots(block.slots)[B + 1 :], block.encode(fields, problem.shape, strides)
        return command(loaded, grid, *maps, Place(OUT), *MAP_ADDRESSES, *others, fixed)
