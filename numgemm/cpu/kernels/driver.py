"""The loops around the microkernels. They know no type and no instruction set.

A block of `b` (kc x nc) stays in the second-level cache while strips of `a` (mr x kc) pass it.
After the last block of K, the epilogue runs on each strip's sums while they are still near.
"""

from __future__ import annotations

from dataclasses import dataclass

from numgemm.codegen.control import Variable, choose, loop, when
from numgemm.codegen.values import Value, ValueLike, as_value, maximum, minimum, select
from numgemm.core.compact import LONG_BLOCK, PANEL
from numgemm.core.problems import OUT
from numgemm.core.strides import ceil_div, round_up
from numgemm.cpu.kernels.strips import Lookahead, StripRecord
from numgemm.cpu.machine.native import Piece, call
from numgemm.cpu.machine.vectors import LINE, blocks
from numgemm.cpu.runtime.job import BATCH, COLUMNS, ROWS, WHOLE, Frame, Words, record


@record
class BlockedRecord(StripRecord):
    """Addresses of pieces, and the sizes that steer them. Depths count elements along K."""

    epilogue: int  # 0 if sums go straight to the result
    a_slot: int
    b_slot: int
    symmetric: int
    sum_bytes: int
    kc: int  # the most that a block of b has
    nc: int
    spreads_k: int  # whether a block takes rows of b that are evenly spread over its part
    mr: int
    nr: int
    row_unit: int  # the tables of strips have an entry for each multiple of this
    depth_unit: int  # staged operands are padded to a multiple of this
    prefetch_depth: int  # what a strip covers between two moves of the lookahead
    lookahead_rows: int  # the last rows of a task, during which the next block of b is fetched
    lookahead_bytes: int  # the most that one move covers
    fetches_next_a: int  # whether the first half of a small matrix's strips fetch the next matrix of a
    a_in_place: int
    has_windows: int  # whether `stage_a` is a `WindowStager`
    spare_rows: int  # so many rows of a after a strip let it be read past its depth, where b has zeros
    a_rows: int  # staged at once
    a_pitch: int
    stage_a: int
    decode_a: int
    b_is_packed: int
    compact_bytes: int = 0  # of a long block of a compact b's panel
    b_depth_unit: int  # blocks of b that are read in place are multiples of these
    b_column_unit: int
    staged_column_bytes: int
    stage_b: int
    decode_b: int
    a_offset: int  # in the scratch, which starts with b
    sums_offset: int
    sums_pitch: int
    staged_strips: int  # the address of a table of pieces
    direct_strips: int  # the same for a b that is read in place, or 0
    finishing_strip: int  # a piece for strips of `mr` rows that also runs the epilogue, or 0


@dataclass(frozen=True)
class ProductTask(Piece):
    def emit(self, at: Value, items: Value, row: Value, rows: Value, column: Value, columns: Value) -> None:
        frame = Frame(at)
        job, own, end = frame.job, BlockedRecord.of(frame), column + columns
        depths = frame.first_k, minimum(frame.first_k + job.task_depth, job.k)
        for _ in frame.items(items):
            for j, width in frame.blocks(column, end, own.nc):
                to_diagonal = round_up(maximum(j + width - row, 0), own.mr)  # in whole strips
                bottom = row + select(own.symmetric != 0, minimum(rows, to_diagonal), rows)
                for k in loop(depths[0], maximum(depths[1], 1), own.kc):  # an empty K still has sums to write
                    with when(row < bottom):
                        _BlockOfB(frame, (row, bottom), (column, end), depths, j, width, k).multiply()


def stage(
    frame: Frame,
    pieces: tuple[Value, Value],
    source: tuple[Value, ...],
    outers: tuple[Value, Value],
    depths: tuple[Value, Value, Value],
    target: tuple[Value, Value],
) -> None:
    """Calls a `Stager`, and then its `Decode` if it has one.

    `outers` are the first and their count. `depths` are the first k, the depth and the padded depth.
    """
    (copy, decode), (k, depth, padded_depth) = pieces, depths
    with when(copy != 0):
        call(copy, *source, outers[1], depth, padded_depth, *target)
    with when(decode != 0):
        call(decode, frame.address, *outers, k, depth, *target)


class _BlockOfB:
    """One block of `b`, against all the task's rows."""

    def __init__(
        self,
        frame: Frame,
        rows: tuple[Value, Value],
        columns: tuple[Value, Value],
        depths: tuple[Value, Value],
        j: Value,
        width: Value,
        k: Value,
    ) -> None:
        self.frame, self.job, self.rows, self.columns = frame, frame.job, rows, columns
        job, own = self.job, BlockedRecord.of(frame)
        self.own, self.j, self.width, self.k, self.depth = own, j, width, k, minimum(depths[1] - k, own.kc)
        self.padded_depth = round_up(self.depth, own.depth_unit)
        self.is_last = k + self.depth == depths[1]
        # The order along K is free. With blocks as the finest axis, each row of b follows on from the last.
        is_spread = (own.spreads_k != 0) & (self.depth == own.kc)
        spacing = choose(is_spread, lambda: (depths[1] - depths[0]) // own.kc, lambda: as_value(1))
        self.first_row = choose(is_spread, lambda: depths[0] + (k - depths[0]) // own.kc, lambda: k)
        self.a_strides = job.stride(own.a_slot, ROWS), job.stride(own.a_slot, COLUMNS) * spacing
        self.b_strides = job.stride(own.b_slot, ROWS) * spacing, job.stride(own.b_slot, COLUMNS)
        # These columns are read in place, and the rest are staged.
        is_direct = (own.direct_strips != 0) & (self.depth % own.b_depth_unit == 0)
        self.direct = select(is_direct, width - width % own.b_column_unit, 0)
        self.moves_per_strip = maximum(ceil_div(width, own.nr) * (self.depth // own.prefetch_depth), 1)

    def multiply(self) -> None:
        frame, own, (top, bottom) = self.frame, self.own, self.rows
        depths = self.k, self.depth, self.padded_depth
        with when(self.direct < self.width):
            staged = (self.j + self.direct, self.width - self.direct)
            source = frame.element(own.b_slot, self.first_row, staged[0]), *self.b_strides[::-1]
            target = frame.scratch, own.staged_column_bytes
            stage(frame, (own.stage_b, own.decode_b), source, staged, depths, target)
        a_strides, buffer = self.a_strides, frame.scratch + own.a_offset
        ready_rows = self.job.size(ROWS) - select(self.depth == self.padded_depth, 0, own.spare_rows)
        turn = Variable(maximum(bottom - own.lookahead_rows, top))
        with when(own.fetches_next_a != 0):
            half = round_up((bottom - top) // 2, own.mr)
            corner = frame.element(own.a_slot, top, 0) + self.job.stride(own.a_slot, BATCH)
            self._aim(corner, (bottom - top, self.depth), a_strides, half)
            turn.value = top + half
        for first, count in frame.blocks(top, bottom, own.a_rows):
            a = frame.element(own.a_slot, first, self.first_row)
            # AMX reads whole tiles of rows, in the last strip too. Its strips are a power of two high.
            has_whole_tiles = (count - 1) & (own.mr - 1) >= own.row_unit - 1
            in_place = (own.a_in_place != 0) & (first + count <= ready_rows) & has_whole_tiles
            pitch = select(in_place, a_strides[0], own.a_pitch)
            with when(~in_place):
                ways = zip((frame.address, first, self.k), (a, *a_strides), strict=True)
                pieces, place = (own.stage_a, own.decode_a), [select(own.has_windows != 0, *x) for x in ways]
                stage(frame, pieces, tuple(place), (first, count), depths, (buffer, pitch))
            with when((first + count <= turn.value) & (own.fetches_next_a == 0)):
                self._aim(a + count * a_strides[0], (count, self.depth), a_strides, count)
            with when((first <= turn.value) & (turn.value < first + count)):
                self._aim_at_next_block(bottom - first)
            for i, height in blocks(first, first + count, own.mr):
                self._strip(select(in_place, a, buffer) + (i - first) * pitch, pitch, i, height)

    def _strip(self, a: Value, a_pitch: Value, i: Value, height: Value) -> None:
        frame, job, own = self.frame, self.job, self.own
        frame.words[Frame.STRIP_ROW] = i
        kept_row = select(job.k > own.kc, i - self.rows[0], 0)  # sums wait in scratch for the next block of K
        kept = frame.scratch + own.sums_offset + kept_row * own.sums_pitch
        sums = select(own.epilogue != 0, kept, frame.element(OUT, i, self.j))
        pitch = select(own.epilogue != 0, own.sums_pitch, job.stride(OUT, ROWS))
        skipped = choose(
            own.symmetric != 0, lambda: maximum(i - self.j, 0) // own.nr * own.nr, lambda: as_value(0)
        )

        finishes = (own.finishing_strip != 0) & (height == own.mr)

        def run(table: Value, b: tuple[ValueLike, ...], first: Value, last: Value) -> None:
            with when(first < last):
                entry = choose(own.row_unit == 1, lambda: height, lambda: ceil_div(height, own.row_unit)) - 1
                kernel = select(finishes, own.finishing_strip, Words(table)[entry])
                place = sums + first * own.sum_bytes, pitch
                extent = height, last - first, self.depth, self.k, self.j + first
                call(kernel, frame.address, a, a_pitch, *b, *place, *extent)

        run(
            own.direct_strips,
            (frame.element(own.b_slot, self.first_row, self.j), *self.b_strides),
            as_value(0),
            self.direct,
        )
        staged = (frame.scratch + skipped * own.staged_column_bytes, 0, own.staged_column_bytes)
        run(own.staged_strips, staged, self.direct + skipped, self.width)
        with when(self.is_last & (own.epilogue != 0) & ~finishes):
            columns = (self.j + skipped, self.width - skipped)
            call(own.epilogue, frame.address, i, height, *columns, sums + skipped * own.sum_bytes, pitch)

    def _aim_at_next_block(self, rows: Value) -> None:
        job, own, right = self.job, self.own, self.j + self.width
        ends_matrix = self.is_last & (right == self.columns[1])
        is_next_item = ends_matrix & (job.size(BATCH) > 1)
        # What lies beyond may be in another core's cache, where it should stay.
        stays = ends_matrix & ~is_next_item & ~self.frame.has_sequel
        k = select(stays, self.k, select(self.is_last, self.frame.first_k, self.k + self.depth))
        j = select(is_next_item, self.columns[0], select(self.is_last & ~stays, right, self.j))
        corner = self.frame.element(own.b_slot, k, j) + select(is_next_item, job.stride(own.b_slot, BATCH), 0)
        depth, width = minimum(job.k - k, own.kc), minimum(job.size(COLUMNS) - j, own.nc)
        # A block of a packed matrix is one run.
        is_packed = own.b_is_packed != 0
        strides = select(is_packed, WHOLE, self.b_strides[0]), self.b_strides[1]
        shape = select(is_packed, 1, depth), width
        # In a compact one, each panel has a run.
        is_compact, first, run = (
            own.compact_bytes != 0,
            *[x * own.compact_bytes // LONG_BLOCK for x in (k, depth)],
        )
        shape = select(is_compact, ceil_div(width, PANEL), shape[0]), select(is_compact, run, shape[1])
        strides = select(is_compact, PANEL * strides[1], strides[0]), select(is_compact, 1, strides[1])
        self._aim(corner + first, shape, strides, rows)

    def _aim(
        self, corner: Value, shape: tuple[Value, Value], strides: tuple[Value, Value], rows: Value
    ) -> None:
        """Have the kernels of the next `rows` rows fetch a block, at an even pace."""
        is_first_dense = abs(strides[0]) < abs(strides[1])
        runs, stride = (select(is_first_dense, pair[1], pair[0]) for pair in (shape, strides))
        run = select(is_first_dense, shape[0] * abs(strides[0]), shape[1] * abs(strides[1]))
        is_one_run = run == stride
        run, runs = select(is_one_run, run * runs, run) + (LINE - 1), select(is_one_run, 1, runs)
        moves = self.moves_per_strip * ceil_div(rows, self.own.mr)
        words, pace = self.frame.words, ceil_div(run, maximum(moves // maximum(runs, 1), 1))
        words[Lookahead.BASE], words[Lookahead.OFFSET] = corner, 0
        words[Lookahead.PACE] = minimum(pace, self.own.lookahead_bytes)
        words[Lookahead.RUN], words[Lookahead.STRIDE] = run, select(runs > 1, stride, 0)
