"""From a warp's sums to the result in global memory.

wgmma leaves a thread two columns here and two there. The sums pass through shared memory, 64 columns
at a time, so that a thread gets runs of neighbouring columns and the formula is compiled once, in a loop.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from numgemm.codegen.control import choose, load, loop, store, when
from numgemm.codegen.values import Value, ValueLike, constant, minimum
from numgemm.core.dtypes import BOOL, INT32, DType, raw_type
from numgemm.core.formula import Formula, loaded_slots
from numgemm.core.problems import OUT
from numgemm.gpu.common.arguments import Strided
from numgemm.gpu.common.kernel import LOCAL
from numgemm.gpu.common.runs import (
    VECTOR_BYTES,
    Runs,
    load_element,
    result_words,
    scalars,
    store_element,
    to_words,
    vector,
    vector_bytes,
)
from numgemm.gpu.cuda.hopper import ptx
from numgemm.gpu.cuda.hopper.parameters import Parameters
from numgemm.gpu.cuda.hopper.schedule import Ring, Schedule
from numgemm.gpu.cuda.hopper.tiles import BOX, STAGING_BYTES, WARP_ROWS
from numgemm.gpu.tiles.schedules import TilePlace

_SHARE = WARP_ROWS * BOX // 32  # a thread's part of the staging area, in sums
_RELAYED_ROWS = 4  # at once


class Staging:
    """A warp's 16 x 64 sums in shared memory."""

    def __init__(self, schedule: Schedule, ring: Ring, dtype: DType) -> None:
        self._schedule, self._dtype = schedule, dtype
        self._start = ring.staging + schedule.warp * STAGING_BYTES

    def address(self, row: Value, column: Value) -> Value:
        # Groups of four columns are shuffled so that neither `write` nor `read` has a bank conflict.
        group = (column >> 2) ^ (column >> 5) ^ ((row & 3) << 1)
        return self._start + row * (4 * BOX) + group * VECTOR_BYTES + (column & 3) * 4

    def position(self, index: ValueLike) -> tuple[Value, Value]:
        """The row and column of one of this thread's sums, as wgmma lays them out."""
        lane, place = self._schedule.lane, constant(0, INT32) + index
        return (lane >> 2) + (place & 2) * 4, (place >> 2) * 8 + (lane & 3) * 2 + (place & 1)

    def write(self, sums: Sequence[Value]) -> None:
        for index in range(0, _SHARE, 2):
            store(self.address(*self.position(index)), vector(sums[index : index + 2]), align=8, space=LOCAL)

    def read(self, row: Value, column: Value, count: int) -> list[Value]:
        addresses = [self.address(row, column + first) for first in range(0, count, 4)]
        groups = [load(address, self._dtype, 4, align=VECTOR_BYTES, space=LOCAL) for address in addresses]
        return [x for group in groups for x in scalars(group)]

    def put_back(self, rows: Sequence[Value], column: Value, words: Sequence[Value]) -> None:
        """The results of a run of each row take the place of its first four sums, if they fit."""
        each = len(words) // len(rows)
        for i, row in enumerate(rows if each * words[0].dtype.itemsize <= VECTOR_BYTES else ()):
            store(self.address(row, column), vector(words[i * each :][:each]), align=4 * each, space=LOCAL)

    def result(self, row: Value, column: Value, dtype: DType, width: int) -> Value:
        place = self.address(row, column & -width) + (column & width - 1) * dtype.itemsize
        return load(place, dtype, align=dtype.itemsize, space=LOCAL)

    def add_splits(self) -> Value:
        """One block of the cluster adds up this warp's rows, in the order of K. True in that block."""
        schedule = self._schedule
        adds = schedule.warp % schedule.splits == schedule.rank
        with when(schedule.splits > 1):
            ptx.sync_cluster()
            with when(adds):
                addresses = [
                    self._start + (schedule.lane + 32 * i) * VECTOR_BYTES for i in range(_SHARE // 4)
                ]
                totals = ptx.sum_over_cluster(addresses, schedule.splits, self._dtype)
                for total, address in zip(totals, addresses, strict=True):
                    store(address, total, align=VECTOR_BYTES, space=LOCAL)
        return adds


class Epilogue:
    """One warp's rows of one tile."""

    def __init__(self, parameters: Parameters, schedule: Schedule, ring: Ring, place: TilePlace) -> None:
        self._parameters, self._schedule, self._ring, self._place = parameters, schedule, ring, place
        self._m, self._n = place.m, place.n
        self._top = place.top + schedule.warp * WARP_ROWS

    def run(self, sums: Sequence[Value], formula: Formula, out: DType) -> None:
        staging, lane = Staging(self._schedule, self._ring, sums[0].dtype), self._schedule.lane
        loaded, chunks = loaded_slots(formula), len(sums) // _SHARE
        width = 8 if out.itemsize < 4 else 4  # of a run
        across = BOX // width
        down = 32 // across
        height = down * max(_elements_at_once(formula) // width, 1)

        has_work = self._top < self._m
        if chunks == 1:
            ptx.sync_warp()
            staging.write(sums)
            has_work &= staging.add_splits()
            ptx.sync_warp()
        with when(has_work):
            target, *sources = self._parameters.matrices(
                self._place.matrix, [OUT, *loaded], self._schedule.share
            )
            # A thread's own stores to rows that are not aligned would each touch a sector of their own.
            is_relayed = ((target.address | target.row_stride) & vector_bytes(out, width) - 1) != 0
            is_relayed &= (target.column_stride == out.itemsize) & constant(out.itemsize <= 4, BOOL)
            for offset in loop(0, minimum(self._n - self._place.left, chunks * BOX), BOX):
                left = self._place.left + offset
                for first in loop(0, minimum(self._m - self._top, WARP_ROWS), height):
                    rows, column = (
                        [first + lane // across + i for i in range(0, height, down)],
                        lane % across * width,
                    )
                    runs = _EdgeRuns(
                        [self._top + row for row in rows], left + column, width, self._m, self._n
                    )
                    # These loads are under way while the sums are staged.
                    operands = {s: runs.load(x, loaded[s]) for s, x in zip(loaded, sources, strict=True)}
                    if chunks > 1:
                        with when(first == 0):
                            self._stage(staging, sums, offset)
                    inputs = [x for row in rows for x in staging.read(row, column, width)]
                    words = result_words(formula, operands, self._parameters.arguments, inputs)
                    with when(~is_relayed):
                        runs.store(target, words, out, runs.inside)
                    with when(is_relayed):
                        staging.put_back(rows, column, words)
                with when(is_relayed):
                    self._relay(staging, target, left, out, width)

    def _relay(self, staging: Staging, target: Strided, left: Value, out: DType, width: int) -> None:
        """Stores the results that were put back, with neighbouring threads on neighbouring columns."""
        ptx.sync_warp()
        rows, columns = (
            minimum(self._m - self._top, WARP_ROWS),
            [self._schedule.lane + x for x in range(0, BOX, 32)],
        )
        for first in loop(0, rows, _RELAYED_ROWS):
            # Past the last row, a thread stores that one again.
            places = [(minimum(first + i, rows - 1), j) for j in columns for i in range(_RELAYED_ROWS)]
            found = [staging.result(*at, raw_type(out), width) for at in places]
            for j in columns:
                with when(left + j < self._n):
                    for (row, column), x in zip(places, found, strict=True):
                        if column is j:
                            store_element(target.at(self._top + row, left + j), x)

    def _stage(self, staging: Staging, sums: Sequence[Value], offset: Value) -> None:
        ptx.sync_warp()
        for first in range(0, len(sums), _SHARE):
            with when(offset == first // _SHARE * BOX):
                staging.write(sums[first : first + _SHARE])
        ptx.sync_warp()


def _elements_at_once(formula: Formula) -> int:
    """More hide the latency of loads, but take registers and compile time."""
    loaded_bytes = sum(dtype.itemsize for dtype in loaded_slots(formula).values())
    if loaded_bytes <= 4 and len(formula) <= 16:
        return 32
    return 16 if loaded_bytes <= 12 and len(formula) <= 32 else 8


class _EdgeRuns(Runs):
    """A thread's runs, which may lie past the edges. They are read in a loop that holds most registers."""

    def __init__(self, rows: Sequence[Value], column: Value, lanes: int, m: Value, n: Value) -> None:
        super().__init__([minimum(row, m - 1) for row in rows], minimum(column, n - 1), n - column, lanes)
        self.inside = [row < m for row in rows]

    def _step(self, matrix: Strided) -> Value:
        return ptx.opaque(matrix.column_stride)

    def _gather(self, matrix: Strided, starts: Sequence[Value], dtype: DType) -> list[Value]:
        """One load serves a run of what has one value a row, such as the scales of `a`."""
        one_by_one = functools.partial(super()._gather, matrix, starts, dtype)

        def repeated() -> Value:
            return vector(to_words([x for at in starts for x in [load_element(at, dtype)] * self._lanes]))

        return scalars(choose(matrix.column_stride == 0, repeated, lambda: vector(one_by_one())))
