"""The tiled product: a group stages lines of both factors in local memory, and each thread sums a block.

While one step of K is multiplied, the next is on its way from global memory to the other buffer. A thread
without the registers to carry it uses one buffer, and leaves it to other groups to fill the wait.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from numgemm.codegen.control import Variable, branch, loop, when
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, ValueLike, constant, minimum, select
from numgemm.core.dtypes import INT16, INT32, INT64, DType
from numgemm.gpu.common.arguments import divide
from numgemm.gpu.common.gathering import Gathered
from numgemm.gpu.common.kernel import GpuTarget, Kernel, Needs
from numgemm.gpu.common.runs import VECTOR_BYTES, Run, assign, scalars, values_of, vector
from numgemm.gpu.portable.factors import Arithmetic, FactorReader, GatheredReader, Sums, ThreadProduct
from numgemm.gpu.tiles.gathers import ROW_BYTES, RowTable

# The sweep that reads single elements takes misaligned factors and the end of K. Its loop stays short.
_RAGGED_UNROLL = 4


class Tile(NamedTuple):
    """Sizes are powers of two. A thread's runs lie a whole row of threads apart, so neighbours touch."""

    threads_down: int
    threads_across: int
    runs_down: int
    runs_across: int
    lanes: int
    depth: int  # the elements of K in one step
    unroll: int
    resident: int = 1
    buffers: int = 2

    @property
    def threads(self) -> int:
        return self.threads_down * self.threads_across

    @property
    def rows(self) -> int:
        return self.threads_down * self.runs_down * self.lanes

    @property
    def columns(self) -> int:
        return self.threads_across * self.runs_across * self.lanes

    def pitch(self, lines: int, dtype: DType) -> int:
        """The bytes of one k in local memory. The padding spreads a transposing store over the banks."""
        return (lines + self.lanes) * dtype.itemsize

    def buffer_bytes(self, dtype: DType) -> int:
        return self.depth * (self.pitch(self.rows, dtype) + self.pitch(self.columns, dtype))

    def local_bytes(self, dtype: DType) -> int:
        return self.buffers * self.buffer_bytes(dtype)


@dataclass(frozen=True)
class TiledKernel(Kernel):
    arithmetic: Arithmetic
    tile: Tile

    @property
    def needs(self) -> Needs:
        formulas, local = self.arithmetic.formulas, self.tile.local_bytes(self.arithmetic.accumulator)
        local += self.tile.rows * ROW_BYTES * issubclass(self.arithmetic.kind, Gathered)
        size = self.arithmetic.block.size(formulas)
        return Needs(self.tile.threads, size, formulas, local, self.tile.resident, starts_early=True)

    def emit(self, gpu: GpuTarget) -> None:
        gpu.await_earlier_kernels()
        tile, work, dtype, table = self.tile, ThreadProduct(gpu, self.arithmetic), self.arithmetic.lane, None
        _, outer, top, left, _, _ = own = work.place(gpu.group(), tile)
        a, b, start, stop = work.inputs(outer)
        if isinstance(a, GatheredReader):
            table = RowTable(a.arguments, tile.local_bytes(self.arithmetic.accumulator))
            table.write(own, tile.rows, gpu.thread(), tile.threads)
            gpu.barrier()
        b_offset = tile.depth * tile.pitch(tile.rows, dtype)
        panels = (
            _Panel(gpu, tile, dtype, a, top, tile.rows, 0, table),
            _Panel(gpu, tile, dtype, b, left, tile.columns, b_offset),
        )
        y, x = _place(gpu.thread(), tile)
        shape, group = (tile.runs_down * tile.lanes, tile.runs_across * tile.lanes), Variable(0)
        totals = sums = Sums(*shape, dtype)
        if self.arithmetic.group_sum:
            totals = Sums(*shape, self.arithmetic.accumulator)

        def row(i: ValueLike, y: Value = y) -> Value:
            return top + cast((y + i // tile.lanes * tile.threads_down) * tile.lanes + i % tile.lanes, INT64)

        def column(j: ValueLike, x: Value = x) -> Value:
            return left + cast(
                (x + j // tile.lanes * tile.threads_across) * tile.lanes + j % tile.lanes, INT64
            )

        def end_group(k: Value) -> None:
            """A group of scales is a whole number of steps."""
            with when(k >= minimum((group.value + 1) * work.fields.group_size, stop)):
                rows = [row(i, gpu.anew(y, k)) for i in range(shape[0])]
                columns = [column(j, gpu.anew(x, k)) for j in range(shape[1])]
                work.add_group(totals, sums, group.value, rows, columns)
                group.value += 1

        def multiply(buffer: Value, unroll: int, depth: ValueLike = tile.depth) -> None:
            for k in loop(constant(0, INT32), depth, unroll) if unroll < tile.depth else [0]:
                sums.add_outer_products(
                    (
                        panels[0].read(buffer, k + i, y, tile.runs_down),
                        panels[1].read(buffer, k + i, x, tile.runs_across),
                    )
                    for i in range(unroll)
                )

        def sweep(first: Value, last: Value, lanes: int, unroll: int) -> None:
            """Step `k` is staged while the one before it is multiplied."""
            stagers = [_Stager(panel, lanes, first, last) for panel in panels]
            buffer, size = Variable(constant(0, INT32)), tile.buffer_bytes(dtype)
            for k in loop(first, select(first < last, last + tile.depth, last), tile.depth):
                with when(k < last):
                    for stager in stagers:
                        stager.fetch(k)
                with when(k > first):
                    depth = tile.depth if lanes > 1 else cast(minimum(last - k, 0), INT32) + tile.depth
                    multiply(size - buffer.value, unroll, depth)
                    if self.arithmetic.group_sum:
                        end_group(k)
                with when(k < last):
                    for stager in stagers:
                        stager.stage(k, buffer.value)
                buffer.value = size - buffer.value
                gpu.barrier()

        def copy(k: Value, lanes: int) -> None:
            for panel in panels:
                panel.copy(k, stop, lanes)

        def take_turns(middle: Value) -> None:
            """Copies and multiplies in turn. With fixed lengths, Intel's compiler would unroll and spill."""
            for k in loop(start, stop, tile.depth):
                branch(k < middle, *(functools.partial(copy, k, lanes) for lanes in (tile.lanes, 1)))
                gpu.barrier()
                multiply(constant(0, INT32), tile.unroll, cast(minimum(stop - k, tile.depth), INT32))
                if self.arithmetic.group_sum:
                    end_group(k + tile.depth)
                gpu.barrier()

        middle = start  # whole runs can be read up to here
        if tile.lanes > 1:
            middle = select(work.has_vectors(a, b, tile.lanes), stop - (stop - start) % tile.depth, start)
        if tile.buffers == 1:
            take_turns(middle)
        else:
            if tile.lanes > 1:
                sweep(start, middle, tile.lanes, tile.unroll)
            sweep(middle, stop, 1, min(tile.unroll, _RAGGED_UNROLL))

        gpu.let_next_kernel_start()
        matrices = work.outputs(outer)
        first = gpu.anew(constant(0, INT32), stop)  # so that it stays a loop
        for run in loop(first, len(sums.cells) // tile.lanes):
            i, j = divide(run, tile.runs_across)
            corner = row(i), column(j * tile.lanes)
            with when((corner[0] < work.m) & (corner[1] < work.n)):
                place = Run(work.arguments, matrices, *corner, tile.lanes)
                place.store_result(self.arithmetic.epilogue, totals.run(run, tile.lanes))


def _place(thread: Value, tile: Tile) -> tuple[Value, Value]:
    """A thread's row and column. 32 neighbours cover 4 x 8, which reads the least local memory."""
    wide, tall = min(tile.threads_across, 8), min(tile.threads_down, 4)
    patch, inside = divide(thread, wide * tall)
    down, across = divide(patch, tile.threads_across // wide)
    return down * tall + inside // wide, across * wide + inside % wide


class _Panel(NamedTuple):
    """One factor's part of a buffer in local memory, with the lines side by side for each k."""

    gpu: GpuTarget
    tile: Tile
    dtype: DType
    factor: FactorReader
    first_line: Value
    lines: int
    start: int
    table: RowTable | None = None  # of a gathered factor's lines

    def fetch(self, address: Value, line: Value, k: Value, lanes: int) -> list[Value]:
        """A run of one of its lines, which lies at `address` unless the factor is gathered."""
        if self.table and isinstance(self.factor, GatheredReader):
            return self.factor.gather([self.table.read(line)], cast(k, INT32), lanes)[0]
        return self.factor.fetch(address, lanes)

    def offset(self, buffer: Value, k: ValueLike, line: Value) -> Value:
        return (
            buffer + line * self.dtype.itemsize + (k * self.tile.pitch(self.lines, self.dtype) + self.start)
        )

    def place(self, index: Value) -> tuple[Value, Value]:
        """The line and k of a step's element, counted as they lie in the factor's memory."""
        along_k, depth = self.factor.along_k, self.tile.depth
        line = select(along_k, index // depth, index % self.lines)
        return line, select(along_k, index % depth, index // self.lines)

    def _pieces(self, lanes: int) -> Iterator[tuple[int, int]]:
        each = min(lanes, VECTOR_BYTES // self.dtype.itemsize)
        return ((lane, each) for lane in range(0, lanes, each))

    def read(self, buffer: Value, k: ValueLike, thread: Value, runs: int) -> list[Value]:
        first, values = self.offset(buffer, k, thread * self.tile.lanes), []
        for line in range(0, self.lines, self.lines // runs):
            for lane, count in self._pieces(self.tile.lanes):
                offset = first + (line + lane) * self.dtype.itemsize
                values += scalars(self.gpu.load_local(offset, self.dtype, count if count > 1 else 0))
        if self.tile.buffers == 1 and self.factor.is_short:  # Intel's GPUs multiply 32 by 16 bits in one step
            return [cast(cast(x, INT16), INT32) for x in values]
        return values

    def _write_across(self, offset: Value, values: list[Value]) -> None:
        for lane, count in self._pieces(len(values)):
            self.gpu.store_local(offset + lane * self.dtype.itemsize, vector(values[lane : lane + count]))

    def _write_along_k(self, offset: Value, values: list[Value]) -> None:
        for lane, value in enumerate(values):
            self.gpu.store_local(offset + lane * self.tile.pitch(self.lines, self.dtype), value)

    def decoded(self, values: list[Value], line: Value, k: Value) -> list[Value]:
        """The decoded values of a run that lies inside the factor."""
        across = cast(~self.factor.along_k, INT64)
        return [self.factor.decode(x, line + across * lane, k) for lane, x in enumerate(values)]

    def copy(self, step: Value, stop: Value, lanes: int) -> None:
        """Fills the only buffer with a step, a run at a time, and keeps nothing in registers for the next."""
        gpu, tile, factor = self.gpu, self.tile, self.factor
        for index in loop(
            gpu.anew(gpu.thread(), step) * lanes, self.lines * tile.depth, tile.threads * lanes
        ):
            line, k = self.place(index)
            at = self.first_line + cast(line, INT64), step + cast(k, INT64)
            cells = [Variable(constant(0, self.dtype)) for _ in range(lanes)]
            with when((at[0] < factor.lines) & (at[1] < stop)):
                words = self.fetch(factor.address(*at), line, at[1], lanes)
                assign(cells, self.decoded(factor.unpack(words, lanes, at[1]), *at))
            self.write([(self.offset(constant(0, INT32), k, line), values_of(cells))])

    def write(self, runs: list[tuple[Value, list[Value]]]) -> None:
        """Each is an offset and its values."""
        if len(runs[0][1]) == 1:
            for run in runs:
                self._write_across(*run)
        else:
            branch(
                self.factor.along_k,
                lambda: [self._write_along_k(*run) for run in runs],
                lambda: [self._write_across(*run) for run in runs],
            )


class _Stager:
    """Carries a thread's share of each step to a panel, in runs that follow the factor's memory.

    What lies outside the factor is staged as zeros. Runs of several lanes need whole steps of K.
    """

    def __init__(self, panel: _Panel, lanes: int, first: Value, stop: Value) -> None:
        self._panel, self._lanes, self._stop = panel, lanes, stop
        tile, factor = panel.tile, panel.factor
        count = panel.lines * tile.depth // (tile.threads * lanes)
        self._words = [factor.word_cells(lanes) for _ in range(count)]

        # One address and a stride that all threads share, since an address for each run would spill.
        line, k = panel.place(panel.gpu.thread() * lanes)
        line_gap, k_gap = panel.place(constant(tile.threads * lanes, INT32))
        self._places = [(line + line_gap * run, k + k_gap * run) for run in range(count)]
        start = factor.address(panel.first_line + cast(line, INT64), first + cast(k, INT64))
        self._address, self._gap = Variable(start), factor.distance(cast(line_gap, INT64), cast(k_gap, INT64))
        self._lines = cast(minimum(factor.lines - panel.first_line, panel.lines), INT32)

    def _is_inside(self, step: Value, line: Value, k: Value) -> Value:
        if self._lanes > 1:
            return line < self._lines
        return (line < self._lines) & (k < cast(minimum(self._stop - step, self._panel.tile.depth), INT32))

    def fetch(self, step: Value) -> None:
        factor, address = self._panel.factor, self._address.value
        for (line, k), words in zip(self._places, self._words, strict=True):
            assign(words, [constant(0, word.value.dtype) for word in words])
            with when(self._is_inside(step, line, k)):
                assign(words, self._panel.fetch(address, line, step + cast(k, INT64), self._lanes))
            address += self._gap
        self._address.value += factor.distance(constant(0), constant(self._panel.tile.depth))

    def _values(self, step: Value, line: Value, k: Value, words: list[Variable]) -> list[Value]:
        factor, whole_k = self._panel.factor, step + cast(k, INT64)
        values = factor.unpack(values_of(words), self._lanes, whole_k)
        if not factor.is_encoded:
            return values
        cells = [Variable(value) for value in values]
        with when(self._is_inside(step, line, k)):
            assign(cells, self._panel.decoded(values, self._panel.first_line + cast(line, INT64), whole_k))
        return values_of(cells)

    def stage(self, step: Value, buffer: Value) -> None:
        panel = self._panel
        runs = [
            (panel.offset(buffer, k, line), self._values(step, line, k, words))
            for (line, k), words in zip(self._places, self._words, strict=True)
        ]
        panel.write(runs)
