"""Plans a product: picks its route, and gathers the pieces and block sizes into a job."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, cast

from numgemm.cpu import native, routes
from numgemm.cpu.amx import TileState, TileStrip
from numgemm.cpu.dots import TILE_ROWS, Dot, choose_dot
from numgemm.cpu.driver import MirrorTask, ProductTask
from numgemm.cpu.inner import INNER_COLUMNS, InnerStrip, inner_rows
from numgemm.cpu.isa import PORTABLE, InstructionSet, level2_bytes
from numgemm.cpu.job import BATCH, Header, write_axes
from numgemm.cpu.outer import UNROLL, OuterStrip
from numgemm.cpu.panels import Panels
from numgemm.cpu.routes import Route, Tasks
from numgemm.cpu.rows import RowKernel
from numgemm.cpu.sources import Source
from numgemm.cpu.staging import Decode, Stage
from numgemm.cpu.strips import Strip, lookahead_lines
from numgemm.cpu.threads import CpuLaunch, round_up, worker
from numgemm.cpu.tiny import TINY_SCRATCH, TinyTask
from numgemm.cpu.vectors import LINE, raw_type
from numgemm.dtypes import FLOATS, NIBBLES, DType, bits, integer
from numgemm.problems import OUT, A, B, Launch, Product


class Plan(NamedTuple):
    route: Route
    dot: Dot
    problem: Product  # transposed, if the route swaps the operands
    divide: Callable[[int], Header]


def prepare(isa: InstructionSet, problem: Product, any_size: bool = False) -> Launch:
    if problem.b_layout:
        layout = cast(Panels, problem.b_layout)
        strides = list(problem.strides)
        strides[B] = (0,) * len(problem.batch) + layout.strides
        isa, problem = layout.isa, problem._replace(strides=tuple(strides))
    route, dot, problem, divide = plan(isa, problem, *choose(isa, problem), any_size)
    implementation = f"cpu {isa.name} {route.name.lower()} {dot.name}"
    items, m, n, k = math.prod(problem.batch), problem.m, problem.n, problem.k
    traffic = sum(
        size * dtype.itemsize for size, dtype in zip((m * n, m * k, k * n), problem.dtypes, strict=False)
    )
    cycles = items * (
        m * n * k // dot.products_per_cycle + traffic // 32 + m * n * len(problem.epilogue) // 32
    )
    launch = CpuLaunch(implementation, divide, write_axes((*problem.batch, m, n), problem.strides), cycles)
    return _Mirrored(launch, problem) if problem.symmetric and route is Route.BLOCKED else launch


def is_dense(problem: Product, slot: int) -> tuple[bool, bool]:
    """Whether each of a matrix's axes steps by one element."""
    sizes = {OUT: (problem.m, problem.n), A: (problem.m, problem.k), B: (problem.k, problem.n)}[slot]
    (down, across), itemsize = problem.strides[slot][-2:], problem.dtypes[slot].itemsize
    return down == itemsize or sizes[0] == 1, across == itemsize or sizes[1] == 1


def _dot(isa: InstructionSet, problem: Product, tiles: bool = True) -> Dot:
    return choose_dot(isa, problem.dtypes[A], problem.dtypes[B], problem.accumulator, tiles)


def limits(isa: InstructionSet, problem: Product) -> routes.Limits:
    return routes.limits(_dot(isa, problem, tiles=False))


def choose(isa: InstructionSet, problem: Product) -> tuple[Route, bool]:
    """The route, and whether it swaps the operands."""
    layout, is_decoded = cast(Panels | None, problem.b_layout), bool(problem.a_decode or problem.b_decode)
    if layout and not layout.source:
        return (Route.BLOCKED, False) if is_decoded else (Route.INNER, True)
    if not layout and not is_decoded:
        sizes = problem.m, problem.n, problem.k
        rules = routes.rules(*sizes, is_dense(problem, A), is_dense(problem, B), limits(isa, problem))
        return next((route, is_swapped) for holds, route, is_swapped in rules if holds)
    dot, source = _dot(isa, problem), layout.source if layout else None
    can_stream = is_dense(problem, B)[1]
    if source:
        # The kernel reads a group's scales once, so a group must end where a step along K does.
        fits = problem.group_size % source.step(dot) == 0 and source.panel <= dot.nr
        can_stream = fits and not dot.uses_tiles
    is_few = problem.m <= min(dot.mr, limits(isa, problem).stream_rows)
    return Route.STREAM if can_stream and is_few else Route.BLOCKED, False


def _transposed(problem: Product) -> Product:
    """`b.T @ a.T`. Its a is still in slot `B`."""
    strides = tuple((*s[:-2], s[-1], s[-2]) for s in problem.strides)
    return problem._replace(m=problem.n, n=problem.m, strides=strides)


def plan(
    isa: InstructionSet, problem: Product, route: Route, is_swapped: bool, any_size: bool = False
) -> Plan:
    """With `any_size`, the job's pieces also serve any smaller matrices of the same layout."""
    a_slot, b_slot = (B, A) if is_swapped else (A, B)
    problem = _transposed(problem) if is_swapped else problem
    a, b, total = problem.dtypes[a_slot], problem.dtypes[b_slot], _in_memory(problem.accumulator)
    dot = choose_dot(isa, a, b, problem.accumulator, route is Route.BLOCKED, route is Route.INNER)
    is_bare = len(problem.epilogue) == 1 and is_dense(problem, OUT)[1]
    header = Header(
        worker=worker(),
        epilogue=0 if is_bare else native.address(RowKernel(isa.unit, problem.epilogue)),
        slots=len(problem.dtypes),
        axes=max(len(problem.batch) + 2, BATCH + 1),
        k=problem.k,
        a_slot=a_slot,
        b_slot=b_slot,
        group_size=problem.group_size,
        sum_bytes=total.itemsize,
    )
    if route is Route.TINY:
        header = header._replace(task=native.address(TinyTask(isa.unit, a, b, total)))
        return Plan(
            route, Dot("multiply", isa.unit, total, total, total), problem, _divide_tiny(header, problem)
        )
    return Plan(route, dot, problem, _Blocking(header, problem, route, dot, any_size).divide)


def _in_memory(accumulator: DType) -> DType:
    return accumulator if accumulator in FLOATS else integer(bits(accumulator), signed=True)


def _divide_tiny(header: Header, problem: Product) -> Callable[[int], Header]:
    def divide(threads: int) -> Header:
        sizes = Tasks(math.prod(problem.batch), problem.m, problem.n)
        items, rows, _ = routes.divide(sizes, Tasks(1, 4, problem.n), problem.n, 0, threads)
        return header._replace(
            task_items=items, task_rows=rows, scratch_bytes=TINY_SCRATCH * (header.epilogue != 0)
        )

    return divide


@functools.cache
def _table(tallest: Strip) -> Any:
    return (ctypes.c_int64 * tallest.rows)()


def _strips(tallest: Strip, row_unit: int, heights: Iterable[int]) -> int:
    """The address of a table of one kernel for each height, in which those of `heights` are compiled."""
    table = _table(tallest)
    for index in (-(-height // row_unit) - 1 for height in heights):
        table[index] = table[index] or native.address(
            dataclasses.replace(tallest, rows=(index + 1) * row_unit)
        )
    return ctypes.addressof(table)


class _Blocking:
    """The pieces and block sizes of every route but the tiny one."""

    def __init__(self, header: Header, problem: Product, route: Route, dot: Dot, any_size: bool) -> None:
        self.problem, self.route, self.dot, self.any_size = problem, route, dot, any_size
        layout = cast(Panels | None, problem.b_layout)
        packed = layout.source if layout else None
        stored = packed or Source(problem.dtypes[header.b_slot])
        self.source = stored._replace(flips=dot.flips)
        self.mr = inner_rows(dot.unit) if route is Route.INNER else dot.mr
        self.column_unit = INNER_COLUMNS if route is Route.INNER else max(dot.nr, stored.panel)
        down, across = (abs(stride) for stride in problem.strides[header.b_slot][-2:])
        self.b_along_k = not packed and route is not Route.STREAM and 0 < down < (across or math.inf)
        rows = 2**31 if layout else problem.m  # the other rows of a call must not change a row's sums
        self.kc = (
            layout.slab
            if layout and packed
            else routes.block_depth(route, dot, rows, problem.k, self.b_along_k)
        )
        self.nc = routes.block_width(route, dot, problem.m, self.kc, level2_bytes())
        self.header = header._replace(
            task=native.address(ProductTask(PORTABLE)),
            symmetric=problem.symmetric and route is Route.BLOCKED,
            kc=self.kc,
            mr=self.mr,
            nr=dot.nr,
            row_unit=TILE_ROWS if dot.uses_tiles else 1,
            prefetch_depth=dot.depth_unit if dot.uses_tiles else UNROLL * dot.group,
            lookahead_rows=16 * self.mr,
            lookahead_bytes=lookahead_lines(dot) * LINE * (problem.m > self.mr or self.any_size),
            b_is_packed=bool(packed),
        )
        self._add_b()
        self._add_a()
        if dot.uses_tiles:
            enter, leave = (native.address(TileState(dot.unit, is_release)) for is_release in (False, True))
            self._set(enter=enter, leave=leave)

    def _set(self, **fields: int) -> None:
        self.header = self.header._replace(**fields)

    def _table(self, kind: type[Strip], *details: Any) -> int:
        m, total = self.problem.m, _in_memory(self.problem.accumulator)
        heights = range(1, self.mr + 1) if self.any_size else {min(m, self.mr), (m - 1) % self.mr + 1}
        return _strips(kind(self.dot.unit, self.dot, total, self.mr, *details), self.header.row_unit, heights)

    def _add_b(self) -> None:
        problem, dot, source = self.problem, self.dot, self.source
        if self.route is Route.INNER:
            self._set(direct_strips=self._table(InnerStrip, source), depth_unit=dot.lanes * dot.group)
            return
        staged = (TileStrip,) if dot.uses_tiles else (OuterStrip, Source.staged(dot))
        self._set(depth_unit=dot.depth_unit)
        if source == Source.staged(dot) and not problem.b_decode:
            self._set(direct_strips=self._table(*staged))
            return
        if self.route is Route.STREAM:
            self._set(
                direct_strips=self._table(OuterStrip, source, problem.b_decode), depth_unit=source.step(dot)
            )
            if source.panel:
                return
            self._set(b_depth_unit=dot.group, b_column_unit=dot.nr)
            if not (self.any_size or problem.k % dot.group or problem.n % dot.nr):
                return
        self._set(
            staged_strips=self._table(*staged),
            stage_b=native.address(Stage(dot.unit, dot, source, True, self.b_along_k)),
            decode_b=native.address(Decode(dot.unit, dot, problem.b_decode, True)) if problem.b_decode else 0,
            staged_column_bytes=round_up(self.kc, max(dot.lanes * dot.group, source.group)) * dot.b.itemsize,
        )

    def _add_a(self) -> None:
        problem, dot, slot = self.problem, self.dot, self.header.a_slot
        dtype, (down, across) = problem.dtypes[slot], problem.strides[slot][-2:]
        is_ready = (
            _in_memory_or_same(dtype, dot)
            and not problem.a_decode
            and (across == dtype.itemsize or problem.k == 1)
        )
        # AMX reads whole tiles of rows, and twice as fast from the start of a line.
        in_place = is_ready and not dot.uses_tiles
        along_k = not 0 < abs(down) < abs(across) or problem.m <= 4
        pitch = round_up(
            round_up(self.kc, max(dot.lanes * dot.group, self.header.depth_unit)) * dot.a.itemsize, LINE
        )
        self._set(a_in_place=in_place, a_rows=self.mr if along_k else 96, a_pitch=pitch | LINE)
        if self.any_size or not in_place or problem.k % self.header.depth_unit:
            self._set(
                stage_a=native.address(Stage(dot.unit, dot, Source(dtype), False, along_k)),
                decode_a=native.address(Decode(dot.unit, dot, problem.a_decode, False))
                if problem.a_decode
                else 0,
            )

    def divide(self, threads: int) -> Header:
        problem, header, dot = self.problem, self.header, self.dot
        sizes = Tasks(math.prod(problem.batch), problem.m, problem.n)
        staging_rows = dot.products_per_cycle // (dot.lanes * dot.group) * 6
        units = Tasks(1, self.mr, max(self.column_unit, 16))
        task = routes.divide(
            sizes, units, self.nc, staging_rows, threads * (4 if header.symmetric and threads > 1 else 1)
        )
        nc = routes.even_blocks(
            task.columns, self.nc // self.column_unit * self.column_unit, self.column_unit
        )
        rows, sum_rows = task.rows, self.mr if header.epilogue else 0
        if header.epilogue and problem.k > self.kc:
            rows = sum_rows = routes.even_blocks(rows, routes.waiting_rows(nc, header.sum_bytes), self.mr)
        a_offset = round_up(nc * header.staged_column_bytes, LINE)
        sums_offset = a_offset + (header.a_rows * header.a_pitch if header.stage_a else 0)
        sums_pitch = round_up(nc * header.sum_bytes, LINE) | LINE
        return header._replace(
            task_items=task.items,
            task_rows=rows,
            task_columns=task.columns,
            nc=nc,
            a_offset=a_offset,
            sums_offset=sums_offset,
            sums_pitch=sums_pitch,
            scratch_bytes=round_up(sums_offset + sum_rows * sums_pitch + 8 * LINE, 4096),
        )


def _in_memory_or_same(dtype: DType, dot: Dot) -> bool:
    """Whether a dot instruction can read an array of `dtype` as it is."""
    return dtype == dot.a or (
        dtype.kind == "u" and dtype.itemsize == dot.a.itemsize >= 4 and dot.a not in FLOATS
    )


class _Mirrored:
    """Computes the upper half of a symmetric product, and then copies it onto the lower."""

    def __init__(self, upper: Launch, problem: Product) -> None:
        self.implementation, self._upper = f"{upper.implementation} symmetric", upper
        task = native.address(MirrorTask(PORTABLE, raw_type(problem.dtypes[OUT])))
        header = Header(worker(), task, slots=1, axes=BATCH + 1, task_rows=64, symmetric=True)
        axes = write_axes((problem.m, problem.n), problem.strides[:1])
        self._mirror = CpuLaunch("", lambda threads: header, axes, problem.m * problem.n)

    def __call__(self, arrays: tuple[Any, ...], numbers: bytes) -> None:
        self._upper(arrays, numbers)
        self._mirror(arrays, numbers)
