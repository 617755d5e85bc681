"""Lays a product out as the passes of a job, for a number of threads.

Most products have one pass. Threads that share b stage it in a pass before that one. Threads that
share K leave their sums to a pass after it, and a symmetric product is mirrored last.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from numgemm.core.compact import LONG_BLOCK, PANEL
from numgemm.core.dtypes import DType
from numgemm.core.problems import OUT
from numgemm.core.sizes import least
from numgemm.core.strides import Shape, Strides, ceil_div, round_up
from numgemm.cpu.kernels.driver import BlockedRecord
from numgemm.cpu.kernels.epilogues import has_plain_rows
from numgemm.cpu.kernels.side_tasks import GATHERED_BYTES, MIRROR_TILE, GatherRecord, StageRecord
from numgemm.cpu.kernels.tiny import TINY_ROWS, TINY_SCRATCH, TinyRecord
from numgemm.cpu.machine.vectors import LINE, PAGE
from numgemm.cpu.planning import sizes
from numgemm.cpu.planning.kits import Kit
from numgemm.cpu.planning.routes import BLOCKED, STREAM
from numgemm.cpu.planning.sizes import Blocks, Matrices, odd_lines
from numgemm.cpu.planning.tasks import Division, Extent
from numgemm.cpu.runtime.job import WHOLE, WORD, Header, Pass, Record

_GATHERED_COLUMNS = 1024
_TRANSPOSED_ROWS = 96  # of a transposed a that are staged at once, so that each of its lines is fetched once
_LOOKAHEAD_STRIPS = 16  # the last of a task, during which the next block of b is fetched
_SHALLOW = 32  # a tile with so little of K has no time to ask for the next one's sums
_MANY_UPDATES = 4  # of each sum, one for each block of K
_STRIDED_CYCLES = 48  # for staging 16 elements one at a time
_FETCHED_MATRIX_BYTES = 256  # the processor keeps up with a stack of smaller ones by itself


class TinyPasses:
    def __init__(
        self, kit: Kit, x: Matrices, shape: Shape, strides: Sequence[Strides], index: DType | None = None
    ) -> None:
        """With the type of an `index`, each row picks its own b."""
        self.kit, self.x, self.shape, self.strides = kit, x, shape, strides
        self.task = kit.task if index is None else kit.picking_task(index)
        (out, a, b), m, n, k, pace = x.itemsizes, x.m, x.n, x.k, kit.tuning.pace
        is_bare = x.epilogue_steps == 1 and (strides[OUT][-1] == out or n == 1)
        traffic = x.items * (m * n * out + m * k * a + k * n * b)
        # 10,000 of 16 x 16 on Zen 3: prefetching saves a tenth, and streaming a fifth.
        self.record = TinyRecord(
            epilogue=0 if is_bare else kit.epilogue,
            fetches=traffic > pace.fetched_stack_bytes and k * n * b >= _FETCHED_MATRIX_BYTES,
            streams=traffic > pace.streamed_stack_bytes
            and is_bare
            and strides[OUT][-3:] == (m * n * out, n * out, out)
            and m % TINY_ROWS == n * out % LINE == 0,
        )

    def divide(self, threads: int) -> list[Pass]:
        x, scratch_bytes = self.x, TINY_SCRATCH if self.record.epilogue else 0
        header = Header(
            task=self.task, threads=threads, k=x.k, task_items=x.items, scratch_bytes=scratch_bytes
        )
        if threads > 1:
            blocks = Blocks(TINY_ROWS, x.k, x.n)
            header.task_items, rows, columns = self.kit.divider.divide(x, blocks, threads).extent
            header.task_rows = round_up(ceil_div(rows, ceil_div(x.n, columns)), TINY_ROWS)
        return [Pass(header, self.record, self.shape, self.strides)]


class DividedPasses(ABC):
    """For the routes whose threads may share K."""

    blocks: Blocks
    epilogue: int

    def __init__(
        self, kit: Kit, x: Matrices, shape: Shape, strides: Sequence[Strides], symmetric: bool
    ) -> None:
        self.kit, self.x, self.shape, self.strides, self.task = kit, x, shape, strides, kit.task
        self.symmetric, self.sum_bytes = symmetric, x.sum_bytes

    @abstractmethod
    def main(self, threads: int, extent: Extent, epilogue: int) -> Pass: ...

    def divide(self, threads: int) -> list[Pass]:
        # Half the tasks of a symmetric product are empty, and the rest are uneven.
        shares = 4 * threads if self.symmetric and threads > 1 else threads
        passes = self._multiplying(threads, self.kit.divider.divide(self.x, self.blocks, shares))
        return [*passes, self._mirror(threads)] if self.symmetric else passes

    def _multiplying(self, threads: int, division: Division) -> list[Pass]:
        extent, depth, _ = division
        if depth < self.x.k:
            return self._sharing_k(threads, extent, depth)
        return [self.main(threads, extent, self._epilogue(extent))]

    def _epilogue(self, extent: Extent) -> int:
        """Sums that are often updated wait in scratch, or their lines would bounce between threads."""
        if self.epilogue or self.x.k <= _MANY_UPDATES * self.blocks.kc:
            return self.epilogue
        is_contested = extent[2] < self.x.n and extent[2] * self.sum_bytes <= PAGE
        return self.kit.epilogue if is_contested or self.kit.route is STREAM else 0

    def _share(self, main: Pass, slot: int, strides: Strides, size: int) -> None:
        """Have shared memory take the place of an array."""
        main.header.shared_slot, main.header.shared_bytes = slot, size
        main.strides = [
            *self.strides[:slot],
            (0,) * (len(self.shape) - 2) + strides,
            *self.strides[slot + 1 :],
        ]

    def _sharing_k(self, threads: int, extent: Extent, depth: int) -> list[Pass]:
        kit, m, n, size, parts = self.kit, self.x.m, self.x.n, self.sum_bytes, ceil_div(self.x.k, depth)
        pitch = odd_lines(n * size)
        part_bytes = odd_lines(m * pitch + GATHERED_BYTES)
        shared_bytes = round_up(parts * part_bytes, PAGE)
        main = self.main(threads, extent, 0)
        main.header.task_depth, main.header.part_bytes = depth, part_bytes
        self._share(main, OUT, (pitch, size), shared_bytes)
        threads = threads if parts * m * n * size // 4 >= kit.tuning.pace.parallel_cycles else 1
        rows = ceil_div(m, threads)
        columns = min(ceil_div(n, threads // ceil_div(m, rows)), _GATHERED_COLUMNS)
        header = Header(
            task=kit.gathering_task,
            threads=threads,
            task_rows=rows,
            task_columns=round_up(columns, GATHERED_BYTES // size),
            part_bytes=part_bytes,
            shared_bytes=shared_bytes,
            scratch_bytes=_GATHERED_COLUMNS * size + PAGE,
        )
        record = GatherRecord(epilogue=kit.epilogue, parts=parts, sums_pitch=pitch, symmetric=self.symmetric)
        return [main, Pass(header, record, self.shape, self.strides)]

    def _mirror(self, threads: int) -> Pass:
        kit, m, n = self.kit, self.x.m, self.x.n
        threads = threads if m * n >= kit.tuning.pace.parallel_cycles else 1
        header = Header(task=kit.mirroring_task, threads=threads, task_rows=MIRROR_TILE)
        return Pass(header, Record(), (m, n), self.strides[:1])


class Gathering(NamedTuple):
    """How the rows of `a` are staged from windows."""

    along_k: bool
    channels_in_place: int  # of a tap, or 0 if the windows are copied
    table: Sequence[int]


class BlockedPasses(DividedPasses):
    """For every route that `ProductTask` drives. Making one compiles the pieces of its main pass.

    With `any_size`, it also compiles those that smaller matrices of the same layout may need.
    """

    def __init__(
        self,
        kit: Kit,
        x: Matrices,
        shape: Shape,
        strides: Sequence[Strides],
        symmetric: bool,
        any_size: bool,
        gathering: Gathering | None = None,
    ) -> None:
        super().__init__(kit, x, shape, strides, symmetric)
        self.state, self.gathering = kit.enter_and_leave, gathering
        dot, (out, a, b), m, k = kit.dot, x.itemsizes, x.m, x.k
        self.blocks = blocks = sizes.choose_blocks(kit.route, dot, x, kit.tuning)
        blocks.spreads_k &= gathering is None
        mr, kc = blocks.mr, blocks.kc

        is_out_dense = strides[OUT][-1] == out
        rounds = kit.only_rounds and k <= kc and is_out_dense
        self.sum_bytes = out if rounds else x.sum_bytes
        is_bare = rounds or (x.epilogue_steps == 1 and (is_out_dense or x.n == 1))
        self.epilogue = 0 if is_bare else kit.epilogue

        self.lookahead_lines = lines = sizes.lookahead_lines(dot, x)
        heights = tuple(range(1, mr + 1)) if any_size else (least(m, mr), (m - 1) % mr + 1)
        self.direct_strips = self.staged_strips = self.staged_column_bytes = 0
        self.stage_a = self.stage_b = 0, 0
        is_indirect = gathering and gathering.channels_in_place
        staged_strips = kit.indirect_strips if is_indirect else kit.staged_strips
        shifts_b = kit.may_shift_b and kit.route is BLOCKED and m <= kit.tuning.pace.shifting_rows
        self.finishing_strip, self._strips = 0, staged_strips(lines, rounds)
        if shifts_b:
            self._strips = kit.staged_strips(lines, rounds, True)
        if is_in_place := kit.reads_b_in_place or shifts_b:
            table = self._strips if kit.is_b_ready or shifts_b else kit.converting_strips
            self.direct_strips = table.address(heights)
        if not is_in_place or (kit.has_edges and (any_size or k % dot.group or x.n % dot.lanes)):
            self.staged_strips = self._strips.address(heights)
            self.stage_b = kit.stage_b(x.b_along_k)
            self.staged_column_bytes = kit.staged_column_bytes(kc)
            if kit.route is BLOCKED and not symmetric:
                is_strided = not kit.source.panel and b not in strides[kit.b_slot][-2:]
                steps = 1 + x.b_along_k + 2 * bool(self.stage_b[1])
                x.staging = _STRIDED_CYCLES if is_strided else steps * dot.b.itemsize

        self.a_in_place = (
            kit.is_a_ready and x.a_along_k and strides[kit.a_slot][-1] == a and not blocks.spreads_k
        )
        # Integers past the end of a row add nothing, where floats might be NaN.
        may_overread = kit.is_exact and kit.route is BLOCKED and strides[kit.a_slot][-2] == k * a > 0
        self.spare_rows = ceil_div(kit.depth_unit, k) if may_overread else WHOLE
        if gathering:
            self.a_in_place = False
            self.stage_a = (kit.tap_finder, 0) if is_indirect else kit.stage_windows(gathering.along_k)
        elif any_size or not self.a_in_place or dot.uses_tiles or k % kit.depth_unit:
            self.stage_a = kit.stage_a(x.a_along_k)

    def finish_in_registers(self, any_size: bool) -> None:
        """Has the microkernel run the epilogue, where that repays compiling one more."""
        kit, x = self.kit, self.x
        if not (self.epilogue and kit.may_finish_in_registers) or self.symmetric:
            return
        is_simple = has_plain_rows(kit.kind.epilogue, self.strides)
        is_large = x.items * x.m * x.n >= kit.tuning.pace.finished_sums and x.m >= self.blocks.mr
        if (repays := is_simple and is_large and x.k <= self.blocks.kc) or any_size:
            self.finishing_strip = self._strips.finishing(kit.kind.epilogue) * repays

    def _multiplying(self, threads: int, division: Division) -> list[Pass]:
        if division.shares_b:
            return self._sharing_b(threads, division.extent)
        return super()._multiplying(threads, division)

    def main(self, threads: int, extent: Extent, epilogue: int, stages_b: bool = True) -> Pass:
        kit, x, blocks, sum_bytes = self.kit, self.x, self.blocks, self.sum_bytes
        dot, pace, unit, mr, kc = kit.dot, kit.tuning.pace, kit.column_unit, blocks.mr, blocks.kc
        (items, rows, columns), staged_column_bytes = extent, self.staged_column_bytes * stages_b
        nc, sum_rows = sizes.even_blocks(columns, blocks.nc // unit * unit, unit), mr if epilogue else 0
        if epilogue and x.k > kc:
            rows = sum_rows = sizes.even_blocks(rows, sizes.waiting_rows(nc, sum_bytes), mr)
        a_pitch = odd_lines(round_up(kc, max(dot.span, kit.depth_unit)) * dot.a.itemsize)
        is_one_block = x.k <= kc and x.n <= nc and x.a_along_k and not self.gathering
        fetches_next_a = x.items > 1 and is_one_block and mr < x.m <= pace.stacked_a_bytes // a_pitch
        a_rows = mr * (pace.a_chunk_bytes // (mr * a_pitch) or 1) if x.a_along_k else _TRANSPOSED_ROWS
        a_bytes = a_rows * a_pitch
        if self.gathering:
            a_rows, a_pitch, a_bytes = self._room_for_windows(self.gathering)
        a_offset, sums_pitch = nc * staged_column_bytes + LINE - 1 & -LINE, odd_lines(nc * sum_bytes)
        sums_offset = a_offset + a_bytes if self.stage_a[0] else a_offset
        result_bytes = x.items * x.m * x.n * sum_bytes // threads
        record = BlockedRecord(
            group_size=kit.kind.group_size,
            rows_ahead=sizes.rows_ahead(x, blocks, nc, pace),
            stream_ahead=pace.stream_ahead,
            fetches_next_a=fetches_next_a,
            spare_rows=self.spare_rows,
            fetches_sums=x.k > _SHALLOW or 2 * result_bytes > pace.far_result_bytes,
            fetches_result=result_bytes > pace.far_result_bytes
            and (not epilogue and nc >= x.n and self.strides[OUT][-2] == x.n * sum_bytes),
            epilogue=epilogue,
            a_slot=kit.a_slot,
            b_slot=kit.b_slot,
            symmetric=self.symmetric,
            sum_bytes=sum_bytes,
            kc=kc,
            nc=nc,
            spreads_k=blocks.spreads_k,
            mr=mr,
            nr=dot.nr,
            row_unit=kit.row_unit,
            depth_unit=kit.depth_unit,
            prefetch_depth=kit.prefetch_depth,
            lookahead_rows=_LOOKAHEAD_STRIPS * mr,
            lookahead_bytes=self.lookahead_lines * LINE if x.m > mr or dot.uses_tiles else 0,
            a_in_place=self.a_in_place and not (dot.uses_tiles and nc > pace.uncopied_columns),
            has_windows=self.gathering is not None,
            a_rows=mr if fetches_next_a else a_rows,
            a_pitch=a_pitch,
            stage_a=self.stage_a[0],
            decode_a=self.stage_a[1],
            b_is_packed=kit.source.panel > 0,
            compact_bytes=form.column_bytes(LONG_BLOCK) * PANEL
            if (form := kit.kind.compact) and stages_b
            else 0,
            b_depth_unit=dot.group if kit.has_edges else 1,
            b_column_unit=dot.lanes if kit.has_edges else 1,
            staged_column_bytes=staged_column_bytes,
            stage_b=self.stage_b[0],
            decode_b=self.stage_b[1],
            a_offset=a_offset,
            sums_offset=sums_offset,
            sums_pitch=sums_pitch,
            staged_strips=self.staged_strips,
            direct_strips=self.direct_strips,
            finishing_strip=self.finishing_strip,
        )
        header = Header(
            task=self.task,
            threads=threads,
            enter=self.state[0],
            leave=self.state[1],
            k=x.k,
            task_items=items,
            task_rows=rows,
            task_columns=columns,
            scratch_bytes=round_up(sums_offset + sum_rows * sums_pitch + 8 * LINE, PAGE),
        )
        return Pass(header, record, self.shape, self.strides, self.gathering.table if self.gathering else ())

    def _room_for_windows(self, gathering: Gathering) -> tuple[int, int, int]:
        """The rows that are staged at once, their pitch, and the bytes that staging touches."""
        dot, mr, kc = self.kit.dot, self.blocks.mr, self.blocks.kc
        pitch = odd_lines((round_up(kc, max(dot.span, self.kit.depth_unit)) + dot.span) * dot.a.itemsize)
        if channels := gathering.channels_in_place:
            addresses = round_up((kc // channels + 2) * WORD, LINE)
            return _LOOKAHEAD_STRIPS * mr, addresses, _LOOKAHEAD_STRIPS * mr * addresses + pitch
        rows = (
            mr * (2 * self.kit.tuning.pace.a_chunk_bytes // (mr * pitch) or 1)
            if gathering.along_k
            else _TRANSPOSED_ROWS
        )
        return rows, pitch, (rows + dot.span) * pitch

    def _sharing_b(self, threads: int, extent: Extent) -> list[Pass]:
        """All of b is staged as `pack` would lay it out."""
        kit, n, k, kc, column_bytes = self.kit, self.x.n, self.x.k, self.blocks.kc, self.staged_column_bytes
        blocks, unit = ceil_div(k, kc), kit.column_unit
        k_stride = round_up(ceil_div(round_up(n, unit) * column_bytes, kc), LINE)
        shared_bytes = round_up(blocks * kc * k_stride, PAGE)
        # Only the corner of a packed block can be found. Any other is cut down K, which keeps its rows whole.
        pieces = ceil_div(threads, blocks)
        rows = kc if kit.source.panel else round_up(ceil_div(kc, pieces), kit.dot.span)
        header = Header(
            task=kit.staging_task,
            threads=threads,
            k=k,
            task_depth=kc,
            task_rows=rows,
            task_columns=round_up(ceil_div(n, ceil_div(pieces, ceil_div(kc, rows))), unit),
            part_bytes=kc * k_stride,
            shared_bytes=shared_bytes,
        )
        record = StageRecord(
            group_size=kit.kind.group_size,
            slot=kit.b_slot,
            stage=self.stage_b[0],
            decode=self.stage_b[1],
            column_bytes=column_bytes,
            row_bytes=kit.dot.nr * (column_bytes // kc),
            depth_unit=kit.depth_unit,
        )
        main = self.main(threads, extent, self._epilogue(extent), stages_b=False)
        assert isinstance(main.record, BlockedRecord)
        main.record.direct_strips, main.record.b_is_packed = self.staged_strips, True
        self._share(main, kit.b_slot, (k_stride, column_bytes), shared_bytes)
        return [Pass(header, record, (kc, n), [strides[-2:] for strides in self.strides]), main]
