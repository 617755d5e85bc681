"""Lays a product out as the passes of a job, for a number of threads.

Most products have one pass. Threads that share b stage it in a pass before that one. Threads that
share K leave their sums to a pass after it, and a symmetric product is mirrored last.
"""

from __future__ import annotations

from numgemm.core.dtypes import raw_type
from numgemm.core.problems import OUT, Product
from numgemm.core.strides import Strides, ceil_div, round_up
from numgemm.cpu.kernels.rows import RowKernel
from numgemm.cpu.kernels.side_tasks import GATHERED_BYTES, MIRROR_TILE, GatherTask, MirrorTask, StageTask
from numgemm.cpu.machine import native
from numgemm.cpu.machine.dots import sum_type
from numgemm.cpu.machine.isa import PORTABLE, VectorUnit, core
from numgemm.cpu.machine.vectors import LINE, PAGE
from numgemm.cpu.planning import sizes
from numgemm.cpu.planning.blocking import Blocking, odd_lines
from numgemm.cpu.planning.routes import Route
from numgemm.cpu.planning.tasks import Divider, Division, Extent
from numgemm.cpu.runtime.job import Header, Pass
from numgemm.cpu.runtime.threads import PARALLEL_CYCLES

_GATHERED_COLUMNS = 1024


def _staging_task() -> int:
    return native.address(StageTask(PORTABLE))


def _gathering_task(unit: VectorUnit, problem: Product) -> int:
    return native.address(GatherTask(unit, sum_type(problem.accumulator)))


def _mirroring_task(problem: Product) -> int:
    return native.address(MirrorTask(PORTABLE, raw_type(problem.dtypes[OUT])))


def compile_side_tasks(unit: VectorUnit, problem: Product) -> None:
    _staging_task()
    _gathering_task(unit, problem)
    if problem.symmetric:
        _mirroring_task(problem)


class Passes:
    def __init__(self, blocking: Blocking, epilogue: RowKernel) -> None:
        self.blocking, self.epilogue = blocking, epilogue
        self.header, self.problem = blocking.header, blocking.problem
        self.shape = (*self.problem.batch, self.problem.m, self.problem.n)

    def divide(self, threads: int) -> list[Pass]:
        header, problem = self.header._replace(threads=threads), self.problem
        extent, depth, shares_b = self._division(threads)
        if shares_b:
            passes = self._sharing_b(header, extent)
        elif depth < problem.k:
            passes = self._sharing_k(header, extent, depth)
        else:
            passes = [self._main(header, extent)]
        return [*passes, self._mirror(threads)] if header.symmetric else passes

    def _division(self, threads: int) -> Division:
        blocking, (mr, _, widest, _) = self.blocking, self.blocking.blocks
        x, unit = blocking.matrices, blocking.column_unit
        if blocking.any_size:
            return Division(Extent(x.items, x.m, x.n), x.k, False)
        # Half the tasks of a symmetric product are empty, and the rest are uneven.
        shares = threads * (4 if self.header.symmetric and threads > 1 else 1)
        divider = Divider(blocking.dot, (mr, max(unit, 16)), max(widest, unit))
        return divider.divide(x._replace(staging=self._staging_cycles()), blocking.blocks, shares)

    def _staging_cycles(self) -> int:
        header, source = self.header, self.blocking.source
        if self.blocking.route is not Route.BLOCKED or not header.stage_b or header.symmetric:
            return 0
        if not header.b_is_packed and source.dtype.itemsize not in self.problem.strides[header.b_slot][-2:]:
            return 48  # one element at a time
        steps = 1 + self.blocking.matrices.b_along_k + 2 * bool(header.decode_b)
        return steps * self.blocking.dot.b.itemsize

    def _main(self, header: Header, extent: Extent, shared_strides: Strides = ()) -> Pass:
        blocking, (mr, kc, widest, _) = self.blocking, self.blocking.blocks
        # Lines of the result that many blocks of K update would bounce between neighbouring threads.
        is_contested = extent.columns < self.problem.n and extent.columns * header.sum_bytes <= PAGE
        waits = header.k > 4 * kc and (is_contested or blocking.route is Route.STREAM)
        if waits and header.shared_slot != OUT:
            header = header._replace(epilogue=native.address(self.epilogue))
        unit = blocking.column_unit
        nc = sizes.even_blocks(extent.columns, widest // unit * unit, unit)
        rows, sum_rows = extent.rows, mr if header.epilogue else 0
        if header.epilogue and header.k > kc:
            rows = sum_rows = sizes.even_blocks(rows, sizes.waiting_rows(nc, header.sum_bytes), mr)
        a_offset = round_up(nc * header.staged_column_bytes, LINE)
        sums_offset = a_offset + (header.a_rows * header.a_pitch if header.stage_a else 0)
        sums_pitch = odd_lines(nc * header.sum_bytes)
        x = blocking.matrices
        is_one_run = (
            not header.epilogue and self.problem.strides[OUT][-2] == x.n * header.sum_bytes and nc >= x.n
        )
        is_result_far = x.items * x.m * x.n * header.sum_bytes > 2 * core().level2_bytes * header.threads
        header = header._replace(
            task_items=extent.items,
            task_rows=rows,
            task_columns=extent.columns,
            nc=nc,
            # Tiles load fastest from the start of a line, which repays a copy that is read a few times.
            a_in_place=header.a_in_place and not (blocking.dot.uses_tiles and nc > 2 * header.nr),
            rows_ahead=sizes.rows_ahead(x, blocking.blocks, nc, core()),
            fetches_sums=is_result_far or x.k > 32,  # a shallow tile has no time to spare
            fetches_result=is_result_far and is_one_run,
            a_offset=a_offset,
            sums_offset=sums_offset,
            sums_pitch=sums_pitch,
            scratch_bytes=round_up(sums_offset + sum_rows * sums_pitch + 8 * LINE, PAGE),
        )
        strides = list(self.problem.strides)
        if shared_strides:
            strides[header.shared_slot] = (0,) * len(self.problem.batch) + shared_strides
        return Pass(header, self.shape, strides)

    def _sharing_b(self, header: Header, extent: Extent) -> list[Pass]:
        """All of b is staged as `pack` would lay it out."""
        n, kc, unit = self.problem.n, header.kc, self.blocking.column_unit
        blocks = ceil_div(header.k, kc)
        k_stride = round_up(ceil_div(round_up(n, unit) * header.staged_column_bytes, kc), LINE)
        header = header._replace(shared_bytes=round_up(blocks * kc * k_stride, PAGE))
        # Only the corner of a packed block can be found. Any other is cut down K, which keeps its rows whole.
        pieces, dot = ceil_div(header.threads, blocks), self.blocking.dot
        rows = kc if header.b_is_packed else round_up(ceil_div(kc, pieces), dot.lanes * dot.group)
        staging = header._replace(
            task=_staging_task(),
            task_depth=kc,
            task_rows=rows,
            task_columns=round_up(ceil_div(n, ceil_div(pieces, ceil_div(kc, rows))), unit),
            part_bytes=kc * k_stride,
            enter=0,
            leave=0,
        )
        main = header._replace(
            shared_slot=header.b_slot,
            direct_strips=header.staged_strips,
            b_is_packed=1,
            staged_column_bytes=0,
        )
        return [
            Pass(staging, (kc, n), [strides[-2:] for strides in self.problem.strides]),
            self._main(main, extent, (k_stride, header.staged_column_bytes)),
        ]

    def _sharing_k(self, header: Header, extent: Extent, depth: int) -> list[Pass]:
        m, n, size, parts = self.problem.m, self.problem.n, header.sum_bytes, ceil_div(header.k, depth)
        pitch = odd_lines(n * size)
        part_bytes = odd_lines(m * pitch + GATHERED_BYTES)
        header = header._replace(part_bytes=part_bytes, shared_bytes=round_up(parts * part_bytes, PAGE))
        main = header._replace(task_depth=depth, shared_slot=OUT, epilogue=0)
        threads = header.threads if parts * m * n * size // 4 >= PARALLEL_CYCLES else 1
        rows = ceil_div(m, threads)
        columns = min(ceil_div(n, threads // ceil_div(m, rows)), _GATHERED_COLUMNS)
        gathering = header._replace(
            threads=threads,
            task=_gathering_task(self.blocking.dot.unit, self.problem),
            epilogue=native.address(self.epilogue),
            task_rows=rows,
            task_columns=round_up(columns, GATHERED_BYTES // size),
            parts=parts,
            sums_pitch=pitch,
            scratch_bytes=_GATHERED_COLUMNS * size + PAGE,
            enter=0,
            leave=0,
        )
        return [self._main(main, extent, (pitch, size)), Pass(gathering, self.shape, self.problem.strides)]

    def _mirror(self, threads: int) -> Pass:
        problem = self.problem
        header = Header(
            threads=threads if problem.m * problem.n >= PARALLEL_CYCLES else 1,
            worker=self.header.worker,
            task=_mirroring_task(problem),
            task_rows=MIRROR_TILE,
        )
        return Pass(header, (problem.m, problem.n), problem.strides[:1])
