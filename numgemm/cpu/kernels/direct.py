"""Products of floats in which one side is too short to repay panels: both operands are read where they lie.

A row's last vector stops at the edge, so nothing is staged for that. A patch is a tile of sums in registers.
Its piece loops over the batch, the rows and the columns, so that a short K spends little on calls.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

from numgemm.codegen.control import Variable, branch, load, loop, store, when
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, as_value, constant, maximum, minimum, multiply_add, select
from numgemm.core.dtypes import DType
from numgemm.core.problems import OUT
from numgemm.core.strides import ceil_div, round_up
from numgemm.cpu.machine.native import Piece, call, stack
from numgemm.cpu.machine.vectors import blocks, joined, lanes_below, load_where, part, store_where, totals
from numgemm.cpu.runtime.job import BATCH, COLUMNS, ROWS, WORD, Frame, Record, Words, record

_BUSY_SUMS = 6  # independent ones, which hide most of a multiply-add's latency
_LONG = 32  # steps along K, from which a patch with fewer sums splits each of them

Sums = list[list[Variable]]


class _Stack(NamedTuple):
    corner: Value
    item: Value
    row: Value
    column: Value

    def at(self, item: Value | int, row: Value | int, column: Value | int) -> _Stack:
        return self._replace(corner=self.corner + self.item * item + self.row * row + self.column * column)


class _Vector(NamedTuple):
    """Its lanes are dealt evenly among the places."""

    places: list[Value]
    lanes: int
    mask: Value | None = None

    def read(self, dtype: DType) -> Value:
        if self.mask is not None:
            return load_where(self.places[0], dtype, self.mask)
        return reduce(joined, [load(place, dtype, self.lanes // len(self.places)) for place in self.places])

    def write(self, x: Value) -> None:
        for index, place in enumerate(self.places):
            own = part(x, index, self.lanes // len(self.places))
            store(place, own) if self.mask is None else store_where(place, own, self.mask)


@dataclass(frozen=True)
class Patch(Piece):
    a: DType
    b: DType
    total: DType
    rows: int
    lanes: tuple[int, ...]  # of each vector of sums in a row
    is_ragged: bool  # whether the last vector may be too wide

    @property
    def attributes(self) -> tuple[str, ...]:
        return ("optsize",)  # or LLVM copies the loops for each case, which doubles the time to compile

    def emit(self, at: Value, items: Value, rows: Value, columns: Value, width: Value, depth: Value) -> None:
        """`at` has the stacks of a, b and the sums, and then whether these hold earlier blocks of K."""
        words = Words(at)
        a, b, out = (_Stack(*(words[4 * x + i] for i in range(4))) for x in range(3))
        accumulates = words[12] != 0
        for item in loop(0, items):
            for i in loop(0, rows, self.rows):
                for j in loop(0, columns, width):
                    sums = self.multiply(a.at(item, i, 0), b.at(item, 0, j), width, depth)
                    write = partial(self.write, out.at(item, i, j), width, self.finished(sums))
                    branch(accumulates, partial(write, True), partial(write, False))

    @abstractmethod
    def multiply(self, a: _Stack, b: _Stack, width: Value, depth: Value) -> Sums: ...

    @abstractmethod
    def finished(self, sums: Sums) -> list[Value]: ...

    @abstractmethod
    def write(self, out: _Stack, width: Value, sums: list[Value], accumulates: bool) -> None: ...

    def _summed(self, steps: Value, add: Callable[[Sums, Value], None]) -> Sums:
        def zeros() -> Sums:
            return [[Variable(constant(0, self.total, n)) for n in self.lanes] for _ in range(self.rows)]

        sums, done, count = zeros(), Variable(0), ceil_div(_BUSY_SUMS, self.rows * len(self.lanes))
        if count > 1:
            with when(steps >= _LONG):
                chains, done.value = [sums, *(zeros() for _ in range(1, count))], steps - steps % count
                for step in loop(0, done.value, count):
                    for index, chain in enumerate(chains):
                        add(chain, step + index)
                for chain in chains[1:]:
                    for total, other in zip(_flat(sums), _flat(chain), strict=True):
                        total.value += other.value
        for step in loop(done.value, steps):
            add(sums, step)
        return sums


@dataclass(frozen=True)
class OuterPatch(Patch):
    """Vectors run along the rows of `b` and of the sums. `a` may have any strides."""

    def _vectors(self, start: Value, dtype: DType, width: Value) -> Iterator[_Vector]:
        """Where masks are dear, the last one steps back to end at the edge, or its upper half does."""
        for v, lanes in enumerate(self.lanes):
            first, size = v * self.lanes[0], dtype.itemsize
            if not self.is_ragged or v < len(self.lanes) - 1:
                yield _Vector([start + first * size], lanes)
            elif self.unit.has_free_masks:
                yield _Vector([start + first * size], lanes, lanes_below(width - first, lanes))
            elif first:
                yield _Vector([start + (width - lanes) * size], lanes)
            else:
                yield _Vector([start, start + (width - lanes // 2) * size], lanes)

    def multiply(self, a: _Stack, b: _Stack, width: Value, depth: Value) -> Sums:
        def add(sums: Sums, k: Value) -> None:
            vectors = self._vectors(b.at(0, k, 0).corner, self.b, width)
            right = [cast(x.read(self.b), self.total) for x in vectors]
            for i, row in enumerate(sums):
                left = cast(load(a.at(0, i, k).corner, self.a), self.total)
                for total, vector in zip(row, right, strict=True):
                    total.value = multiply_add(left, vector, total.value)

        return self._summed(depth, add)

    def finished(self, sums: Sums) -> list[Value]:
        return [total.value for total in _flat(sums)]

    def write(self, out: _Stack, width: Value, sums: list[Value], accumulates: bool) -> None:
        vectors = [
            x for i in range(self.rows) for x in self._vectors(out.at(0, i, 0).corner, self.total, width)
        ]
        if accumulates:  # first, since vectors may overlap, and a load would wait for a masked store
            sums = [x.read(self.total) + total for x, total in zip(vectors, sums, strict=True)]
        for x, total in zip(vectors, sums, strict=True):
            x.write(total)


@dataclass(frozen=True)
class InnerPatch(Patch):
    """Vectors run along K, and each makes one sum. The sums may have any strides."""

    def multiply(self, a: _Stack, b: _Stack, width: Value, depth: Value) -> Sums:
        lanes = self.lanes[0]

        def add(sums: Sums, k: Value, mask: Value | None = None, repeated: Value | None = None) -> None:
            def vector(x: _Stack, dtype: DType) -> Value:
                found = cast(_Vector([x.corner + k * dtype.itemsize], lanes, mask).read(dtype), self.total)
                return found if repeated is None else select(repeated, 0, found)

            right = [vector(b.at(0, 0, j), self.b) for j in range(len(self.lanes))]
            for i, row in enumerate(sums):
                left = vector(a.at(0, i, 0), self.a)
                for total, other in zip(row, right, strict=True):
                    total.value = multiply_add(left, other, total.value)

        sums, rest = self._summed(depth // lanes, lambda sums, step: add(sums, step * lanes)), depth % lanes
        with when(rest != 0):
            masked = partial(add, sums, depth - rest, lanes_below(rest, lanes))
            stepped_back = partial(add, sums, depth - lanes, None, lanes_below(lanes - rest, lanes))
            masked() if self.unit.has_free_masks else branch(depth < lanes, masked, stepped_back)
        return sums

    def finished(self, sums: Sums) -> list[Value]:
        vectors, results = [total.value for total in _flat(sums)], []
        while vectors:
            count = min(1 << len(vectors).bit_length() - 1, self.lanes[0], 4)
            added, vectors = totals(vectors[:count]), vectors[count:]
            results += [added.lane(lane) for lane in range(count)]
        return results

    def write(self, out: _Stack, width: Value, sums: list[Value], accumulates: bool) -> None:
        for index, total in enumerate(sums):
            place = out.at(0, *divmod(index, len(self.lanes))).corner
            store(place, load(place, self.total) + total if accumulates else total)


def _flat(sums: Sums) -> list[Variable]:
    return [total for row in sums for total in row]


@record
class DirectRecord(Record):
    epilogue: int  # 0 if sums go straight to the result
    a_slot: int
    b_slot: int
    symmetric: int
    mr: int  # of a whole patch
    nr: int
    block_items: int
    mc: int
    nc: int
    kc: int
    whole: int  # the addresses of patches
    right: int
    bottom: int
    corner: int
    # An operand that is not dense along the vectors has a `MoveTile`, and a place in the scratch.
    move_a: int
    a_offset: int
    a_item: int
    a_row: int
    a_column: int
    move_b: int
    b_offset: int
    b_item: int
    b_row: int
    b_column: int
    # Sums wait at the start of the scratch for an epilogue, or for a `MoveTile` to a strided result.
    move_sums: int
    sums_item: int
    sums_row: int
    sums_column: int


@dataclass(frozen=True)
class DirectTask(Piece):
    def emit(self, at: Value, items: Value, row: Value, rows: Value, column: Value, columns: Value) -> None:
        frame = Frame(at)
        job, own = frame.job, DirectRecord.of(frame)
        end = minimum(frame.first_k + job.task_depth, job.k)
        is_shallow = end - frame.first_k <= own.kc  # so that a staged block serves again
        for _, count in blocks(0, items, own.block_items):
            for j, width in blocks(column, column + columns, own.nc):
                to_diagonal = round_up(maximum(j + width - row, 0), own.mr)
                bottom = row + select(own.symmetric != 0, minimum(rows, to_diagonal), rows)
                for i, height in blocks(row, bottom, own.mc):
                    kept = _Stack(frame.scratch, own.sums_item, own.sums_row, own.sums_column)
                    out = _in_place(frame, OUT, i, j)
                    sums = _either(own.epilogue | own.move_sums != 0, kept, out)
                    for k, depth in frame.blocks(frame.first_k, end, own.kc):
                        a = _operand(frame, "a", (i, k), (count, height, depth), as_value(0) == 0)
                        b = _operand(frame, "b", (k, j), (count, depth, width), (i == row) | ~is_shallow)
                        _patches(frame, (a, b, sums), (count, height, width), depth, k != frame.first_k)
                    with when(own.move_sums != 0):
                        _move(own.move_sums, kept, out, (count, height, width))
                    with when(own.epilogue != 0):
                        for item in frame.items(count):
                            call(own.epilogue, at, i, height, j, width, kept.at(item, 0, 0).corner, kept.row)
                        frame.advance(BATCH, -count)
            frame.advance(BATCH, count)


def _either(condition: Value, x: _Stack, y: _Stack) -> _Stack:
    return _Stack(*(select(condition, *pair) for pair in zip(x, y, strict=True)))


def _in_place(frame: Frame, slot: Value | int, row: Value, column: Value) -> _Stack:
    strides = (frame.job.stride(slot, axis) for axis in (BATCH, ROWS, COLUMNS))
    return _Stack(frame.element(slot, row, column), *strides)


def _operand(
    frame: Frame, name: str, corner: tuple[Value, Value], shape: tuple[Value, Value, Value], is_new: Value
) -> _Stack:
    slot, move, offset, *strides = (
        getattr(DirectRecord.of(frame), field.format(name))
        for field in ("{}_slot", "move_{}", "{}_offset", "{}_item", "{}_row", "{}_column")
    )
    array, staged = _in_place(frame, slot, *corner), _Stack(frame.scratch + offset, *strides)
    with when((move != 0) & is_new):
        _move(move, array, staged, shape)
    return _either(move != 0, staged, array)


def _move(move: Value, old: _Stack, new: _Stack, shape: tuple[Value, Value, Value]) -> None:
    for item in loop(0, select(new.item == 0, 1, shape[0])):
        call(move, old.at(item, 0, 0).corner, *old[2:], new.at(item, 0, 0).corner, *new[2:], *shape[1:])


def _patches(
    frame: Frame, stacks: tuple[_Stack, ...], shape: tuple[Value, Value, Value], depth: Value, adds: Value
) -> None:
    own, (a, b, sums), (items, rows, columns) = DirectRecord.of(frame), stacks, shape
    words, down, across = Words(stack(13 * WORD)), rows - rows % own.mr, columns - columns % own.nr
    for index, word in enumerate([*a, *b, *sums, select(adds, 1, 0)]):
        words[index] = word
    for patches, i, height in (
        ((own.whole, own.right), 0, down),
        ((own.bottom, own.corner), down, rows - down),
    ):
        for patch, (j, count) in zip(patches, ((0, across), (across, columns - across)), strict=True):
            with when((height > 0) & (count > 0)):
                words[0], words[4], words[8] = (
                    x.corner for x in (a.at(0, i, 0), b.at(0, 0, j), sums.at(0, i, j))
                )
                call(patch, words.address, items, height, count, minimum(count, own.nr), depth)
