"""The schedule of an indexed product: each tile has rows that picked the same matrix.

A kernel first sorts the rows by their index, and leaves a `Directory` in scratch. The product then counts
rows in that order, and looks up where each lies. Their order within a matrix changes from run to run, but no
sum depends on it. The host allows for the most tiles that any indices need, and spare groups do nothing.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from numgemm.codegen.control import Variable, loop, when
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, ValueLike, constant, minimum, select
from numgemm.core.dtypes import FLOATS, INT32, INT64, UINT64, DType, raw_type
from numgemm.core.errors import DeviceError
from numgemm.core.problems import OUT, A, Indexed, Product
from numgemm.core.sizes import greatest, least
from numgemm.core.strides import ceil_div
from numgemm.gpu.common.arguments import COLUMNS, ROWS, Arguments, Block, Strided
from numgemm.gpu.common.commands import Grid, Launch, Place, command, slots
from numgemm.gpu.common.family import Machine, ceil_power_of_two, floor_power_of_two
from numgemm.gpu.common.gathering import MOST_FOR_TILES, Gathered, Gathering, Row, Tap, gathering_of
from numgemm.gpu.common.kernel import WORD, GpuTarget, Kernel, Needs
from numgemm.gpu.common.runs import load_element, store_element
from numgemm.gpu.common.teams import Team

_LEAST_THREADS, _THREADS = 128, 1024
_MOST_TURNS = 2  # of a single group that does all the phases, beyond which a launch for each is quicker
_CLEAR, _COUNT, _ADD_UP, _PLACE = _PHASES = range(4)
_HALF = 32  # bits of a word that holds two counts
_TILE_BYTES = 3 * WORD
_MOST_ROWS = 2**31 - 1


class Directory(NamedTuple):
    """Where its parts start. Each is an array of words. Rows whose index is out of range come last."""

    counts: Any  # of each matrix's rows, and of those others
    starts: Any  # likewise: the first row, and in the high half the first tile
    ranks: Any  # for each row as it came: its rank among its matrix's, and that matrix in the high half
    offsets: Any  # for each slot and row: its distance from the slot's first element
    tiles: Any  # three words for each: its matrix, its first row and where that matrix's rows end

    @staticmethod
    def at(start: Any, matrices: Any, rows: Any, slots: int) -> Directory:
        ranks = start + (matrices + 1) * (2 * WORD)
        offsets = ranks + rows * WORD
        return Directory(
            start, start + (matrices + 1) * WORD, ranks, offsets, offsets + rows * (slots * WORD)
        )


def _word(array: Value, index: ValueLike, dtype: DType = INT64) -> Value:
    return load_element(array + (cast(index, INT64) if isinstance(index, Value) else index) * WORD, dtype)


class _Scattered(Strided):
    """Its rows' offsets lie in a table, and its row stride says only how they are aligned."""

    offsets: Value

    @staticmethod
    def of(matrix: Strided, offsets: Value) -> Strided:
        scattered = _Scattered(*matrix)
        scattered.offsets = offsets
        return scattered

    def at(self, row: Value, column: Value) -> Value:
        return self.address + _word(self.offsets, row) + cast(column, INT64) * self.column_stride

    def below(self, rows: Value) -> Strided:
        return self.of(self, self.offsets + cast(rows, INT64) * WORD)


class Picks(Gathered):
    """The directory stands in the last slot, in place of the indices."""

    words = 1

    def _count(self, axis: int) -> Value:
        return cast(self.size(axis), INT64)

    @property
    def _directory(self) -> Directory:
        matrices, rows = self._count(ROWS + 1), self._count(ROWS)
        return Directory.at(self.address(self.last_slot), matrices, rows, self.last_slot)

    def rows(self, slot: int, address: Value) -> Strided:
        offsets = self._directory.offsets + self._count(ROWS) * (slot * WORD)
        return _Scattered.of(self.matrix(slot, address), offsets)

    def row(self, matrix: Value, line: Value) -> Row:
        zero = constant(0, line.dtype)
        return Row(self.rows(A, self.address(A)).at(line, zero), zero, zero)

    def tap(self, k: Value, end: Value) -> Tap:
        zero = constant(0, k.dtype)
        return Tap(cast(k, INT64) * self.stride(A, COLUMNS), zero, zero + 1, k < end)

    def downs(self, rows: int) -> Value:
        return cast(_word(self._directory.starts, self._count(ROWS + 1)) >> _HALF, self.size(ROWS).dtype)

    def span(self, matrix: Value, down: Value, rows: int) -> tuple[Value, Value, Value]:
        entry = self._directory.tiles + cast(down, INT64) * _TILE_BYTES
        matrix, top, end = (_word(entry, field, down.dtype) for field in range(3))
        return matrix, top, end

    def tiles(self, columns: int, most: Value) -> Value:
        return self.downs(1) * ceil_div(self.size(COLUMNS), columns)

    @contextlib.contextmanager
    def if_needed(self, tile: Value, columns: int) -> Iterator[None]:
        self.gpu.await_earlier_kernels()
        with when(tile < self.tiles(columns, tile)):
            yield


@dataclass(frozen=True)
class SortingKernel(Kernel):
    """A counting sort. It runs some phases, and several only in a single group.

    Its slots are the problem's and then the directory. It also fills the rows whose index is out of range.
    """

    slots: int
    index: DType
    out: DType
    threads: int  # at most

    @property
    def block(self) -> Block:
        """Its fields are the first and last phases, the grid, the matrices, all rows, and a tile's."""
        return Block(self.slots + 1, 7)

    @property
    def needs(self) -> Needs:
        return Needs(self.threads, self.block.size(()), local_bytes=self.threads * WORD, starts_early=True)

    def emit(self, gpu: GpuTarget) -> None:
        arguments, last_slot, thread = Arguments(gpu, self.block), self.slots - 1, cast(gpu.thread(), INT64)
        first, last, groups, threads, matrices, rows, tile = arguments.fields()
        directory = Directory.at(arguments.address(self.slots), matrices, rows, last_slot)
        counts, starts, ranks, offsets, tiles = directory

        def during(phase: int, count: Value) -> Value:
            gpu.global_barrier()
            return select((first <= phase) & (last >= phase), count, 0)

        def each(count: Value) -> Iterator[Value]:
            return loop(gpu.group() * threads + thread, count, groups * threads)

        def locate(row: Value, slots: Any) -> dict[int, Value]:
            return arguments.locate(cast(row, INT32), slots, ROWS)[0]

        gpu.let_next_kernel_start()
        gpu.await_earlier_kernels()
        for matrix in each(during(_CLEAR, matrices + 1)):
            store_element(counts + matrix * WORD, constant(0))

        # Few matrices are counted in the group first, since atomic additions to one address take turns.
        are_few = matrices < threads
        for start in loop(gpu.group() * threads, during(_COUNT, rows), groups * threads):
            row, own = start + thread, Variable(constant(0, INT32))
            index = load_element(locate(minimum(row, rows - 1), [last_slot])[last_slot], self.index)
            matrix = select(
                cast(index, INT64).view(UINT64) < matrices.view(UINT64), cast(index, INT64), matrices
            )
            counter = cast(select(are_few, matrix, thread), INT32) * 4
            gpu.store_local(gpu.thread() * 4, own.value)
            gpu.barrier()
            with when(row < rows):
                own.value = gpu.count_up_locally(counter)
            gpu.barrier()
            with when((found := gpu.load_local(gpu.thread() * 4, INT32)) > 0):
                gpu.store_local(
                    gpu.thread() * 4, gpu.count_up(counts + select(are_few, thread, matrix) * WORD, found)
                )
            gpu.barrier()
            with when(row < rows):
                store_element(
                    ranks + row * WORD,
                    matrix << _HALF | cast(own.value + gpu.load_local(counter, INT32), INT64),
                )
            gpu.barrier()

        team, total = Team(gpu, cast(threads, INT32), constant(1, INT32)), Variable(0)
        for turn in loop(0, during(_ADD_UP, matrices + 1), threads):
            matrix = select(turn + thread < matrices, turn + thread, matrices)
            count = select(matrix < matrices, _word(counts, matrix), 0)
            before, more = team.scan("add", ceil_div(count, tile) << _HALF | count, constant(0))
            with when(turn + thread <= matrices):
                store_element(starts + matrix * WORD, total.value + before)
            total.value += more

        def halves(word: Value) -> tuple[Value, Value]:
            return word >> _HALF, word & (2**_HALF - 1)

        for row in each(placed := during(_PLACE, rows)):
            matrix, rank = halves(_word(ranks, row))
            (first_tile, top), count = halves(_word(starts, matrix)), _word(counts, matrix)
            for slot, address in locate(row, range(last_slot)).items():
                store_element(offsets + (rows * slot + top + rank) * WORD, address - arguments.address(slot))
            with when((rank % tile == 0) & (matrix < matrices)):
                for field, x in enumerate((matrix, top + rank, top + count)):
                    store_element(tiles + (first_tile + rank // tile) * _TILE_BYTES + field * WORD, x)

        missing = constant(-(self.out in FLOATS), raw_type(self.out))  # All ones are a NaN of any float.
        for row in loop(gpu.group(), select(_word(counts, matrices) > 0, placed, 0), groups):
            with when(_word(ranks, row) >> _HALF == matrices):
                start = locate(row, [OUT])[OUT]
                for column in loop(thread, arguments.size(COLUMNS), threads):
                    store_element(start + column * arguments.stride(OUT, COLUMNS), missing)


def grain(product: Product, is_padded: bool = False) -> int:
    """The `Gathering.grain` of an indexed product's rows. Padded ones may be read past their end."""
    (*steps, k_stride), size = product.strides[A], product.dtypes[A].itemsize
    length = 0 if is_padded else product.k * size
    return functools.reduce(operator.or_, steps, length) if k_stride == size else 1


def as_product(problem: Indexed, is_padded: bool = False) -> Product:
    product, matrices, leaps = problem
    rows, size = math.prod(product.batch) * product.m, product.dtypes[A].itemsize
    if rows > _MOST_ROWS or matrices > _MOST_ROWS:
        raise DeviceError(f"a GPU sorts at most {_MOST_ROWS} rows and matrices, not {rows} and {matrices}")
    downs = [functools.reduce(operator.or_, x[:-1]) for x in product.strides]
    strides = tuple(zip(leaps, downs, [x[-1] for x in product.strides], strict=True))
    is_along_k = product.strides[A][-1] == size or not downs[A]
    directory = Directory.at(Place(len(leaps) - 1), matrices, rows, len(leaps) - 1)
    tables = directory.offsets + A * rows * WORD, directory.counts
    suits_tiles = greatest(rows, product.k) < MOST_FOR_TILES
    gathering = Gathering(Picks, [grain(product, is_padded)], is_along_k, suits_tiles, problem, tables)
    return product._replace(batch=(matrices,), m=rows, strides=strides, gathering=gathering)


def count_downs(problem: Product, rows: int) -> int:
    """The most tiles of so many rows that any indices need."""
    return (problem.m + least(problem.batch[0], problem.m) * (rows - 1)) // rows


def after_sorting(machine: Machine, problem: Product, tile_rows: int, launch: Launch) -> Launch:
    """`launch` reads the directory of tiles of so many rows, if the problem needs one."""
    if not gathering_of(problem).has_picks:
        return launch
    (given, matrices, _), count = gathering_of(problem).origin, len(problem.dtypes)
    threads = floor_power_of_two(min(_THREADS, machine.limits.threads, machine.limits.local_bytes // WORD))
    kernel, start = SortingKernel(count, given.dtypes[-1], given.dtypes[OUT], threads), launch.spare
    threads = min(threads, ceil_power_of_two(greatest(greatest(matrices + 1, problem.m), _LEAST_THREADS)))
    of_matrices, of_rows = ceil_div(matrices + 1, threads), ceil_div(problem.m, threads)
    runs = [(x, x, groups) for x, groups in zip(_PHASES, (of_matrices, of_rows, 1, of_rows), strict=True)]
    if greatest(of_matrices, of_rows) <= _MOST_TURNS:
        runs = [(_CLEAR, _PLACE, 1)]
    strides = *given.strides, (0,) * len(given.shape)
    loaded, sorting = machine.load(kernel), []
    for first, last, groups in runs:
        fields = first, last, groups, threads, matrices, problem.m, tile_rows
        block = kernel.block.encode(fields, given.shape, strides)
        sorting.append(command(loaded, Grid(groups, threads=threads), *slots(count), start, block))
    tiles = Directory.at(start, matrices, problem.m, count - 1).tiles
    end = tiles + count_downs(problem, tile_rows) * _TILE_BYTES
    name = f"{launch.implementation}, rows sorted by index"
    return Launch(name, sorting + launch.using({count - 1: start}), end.offset)
