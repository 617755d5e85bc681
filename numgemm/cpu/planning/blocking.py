"""Gathers the pieces and sizes that the driver needs for a product into a job's header."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import math
from typing import Any, cast

from numgemm.core.dtypes import FLOAT32, FLOATS, HALVES
from numgemm.core.formula import Formula
from numgemm.core.problems import OUT, Product
from numgemm.core.strides import round_up
from numgemm.cpu.kernels.amx import TileState, TileStrip
from numgemm.cpu.kernels.driver import ProductTask
from numgemm.cpu.kernels.inner import InnerStrip
from numgemm.cpu.kernels.outer import UNROLL, OuterStrip
from numgemm.cpu.kernels.sources import Source, split_scale
from numgemm.cpu.kernels.staging import Decode, Stage
from numgemm.cpu.kernels.strips import STREAMS, Strip
from numgemm.cpu.machine import native
from numgemm.cpu.machine.dots import TILE_ROWS, Dot, sum_type
from numgemm.cpu.machine.isa import PORTABLE, core
from numgemm.cpu.machine.vectors import LINE
from numgemm.cpu.planning import sizes
from numgemm.cpu.planning.panels import Panels
from numgemm.cpu.planning.routes import Route
from numgemm.cpu.planning.sizes import Matrices
from numgemm.cpu.runtime.job import Header

# Of a transposed a, so that each of its lines is fetched once.
_TRANSPOSED_ROWS = 96


@functools.cache
def _table(tallest: Strip) -> Any:
    """A kernel's address for each height of strip, filled in as they are compiled."""
    return (ctypes.c_int64 * tallest.rows)()


def describe(problem: Product, route: Route, a_slot: int, b_slot: int) -> Matrices:
    layout = cast(Panels | None, problem.b_layout)
    a, b = ([abs(stride) or math.inf for stride in problem.strides[slot][-2:]] for slot in (a_slot, b_slot))
    is_in_panels = bool(layout and layout.source)
    return Matrices(
        math.prod(problem.batch), problem.m, problem.n, problem.k,
        (problem.dtypes[OUT].itemsize, problem.dtypes[a_slot].itemsize, problem.dtypes[b_slot].itemsize),
        a_along_k=a[1] <= a[0],
        b_along_k=route is Route.INNER or (route is Route.BLOCKED and b[0] < b[1] and not is_in_panels),
        fixed_depth=layout.slab if layout else 0,
        epilogue_steps=len(problem.epilogue),
        sum_bytes=sum_type(problem.accumulator).itemsize,
        decodes_b=bool(problem.b_decode),
    )  # fmt: skip


class Blocking:
    """With `any_size`, its pieces also serve any smaller matrices of the same layout."""

    def __init__(
        self,
        header: Header,
        problem: Product,
        matrices: Matrices,
        route: Route,
        dot: Dot,
        any_size: bool,
    ) -> None:
        self.matrices = matrices
        self.problem, self.route, self.dot, self.any_size = problem, route, dot, any_size
        self.blocks = sizes.choose_blocks(route, dot, self.matrices, core())
        packed = cast(Panels, problem.b_layout).source if problem.b_layout else None
        self.source = (packed or Source(problem.dtypes[header.b_slot]))._replace(flips=dot.flips)
        self.column_unit = STREAMS if route is Route.INNER else max(dot.nr, self.source.panel)
        mr = self.blocks.mr
        self.lookahead_lines = sizes.lookahead_lines(dot, matrices)
        self.header = header._replace(
            task=native.address(ProductTask(PORTABLE)),
            symmetric=problem.symmetric and route is Route.BLOCKED,
            kc=self.blocks.kc,
            spreads_k=self.blocks.spreads_k,
            mr=mr,
            nr=dot.nr,
            row_unit=TILE_ROWS if dot.uses_tiles else 1,
            prefetch_depth=dot.depth_unit if dot.uses_tiles else UNROLL * dot.group,
            lookahead_rows=16 * mr,
            lookahead_bytes=self.lookahead_lines * LINE if problem.m > mr or dot.uses_tiles else 0,
            stream_ahead=sizes.stream_ahead(core()),
            b_is_packed=bool(packed),
        )
        self.total = sum_type(problem.accumulator)
        if self._rounds_in_kernel():
            self.total = problem.dtypes[OUT]
            self._set(epilogue=0, sum_bytes=self.total.itemsize)
        self._add_b()
        self._add_a()
        if dot.uses_tiles:
            enter, leave = (native.address(TileState(dot.unit, is_release)) for is_release in (False, True))
            self._set(enter=enter, leave=leave)

    def _set(self, **fields: int) -> None:
        self.header = self.header._replace(**fields)

    def _rounds_in_kernel(self) -> bool:
        """Whether the epilogue would do nothing but round sums that are complete after one block."""
        problem, out = self.problem, self.problem.dtypes[OUT]
        return (
            self.route is Route.BLOCKED
            and problem.k <= self.blocks.kc
            and [step.op for step in problem.epilogue] == ["input", "store"]
            and (problem.accumulator == FLOAT32 and out in HALVES)
            and problem.strides[OUT][-1] == out.itemsize
        )

    def _strips(self, kind: type[Strip], *details: Any) -> int:
        """The address of a table in which the heights that this product needs are compiled."""
        m, mr, unit = self.problem.m, self.blocks.mr, self.header.row_unit
        tallest = kind(self.dot.unit, self.dot, self.total, max(mr, self.dot.mr), *details)
        table = _table(tallest)
        for height in range(1, mr + 1) if self.any_size else (min(m, mr), (m - 1) % mr + 1):
            if not table[index := (height - 1) // unit]:
                table[index] = native.address(dataclasses.replace(tallest, rows=(index + 1) * unit))
        return ctypes.addressof(table)

    def _decoder(self, formula: Formula, is_b: bool) -> int:
        return native.address(Decode(self.dot.unit, self.dot, formula, is_b)) if formula else 0

    def _add_b(self) -> None:
        problem, dot, source, lines = self.problem, self.dot, self.source, self.lookahead_lines
        if self.route is Route.INNER:
            self._set(direct_strips=self._strips(InnerStrip, source), depth_unit=dot.lanes * dot.group)
            return
        decode, scale = split_scale(problem.b_decode, problem.group_size)
        staged: tuple[Any, ...] = (
            (TileStrip, lines) if dot.uses_tiles else (OuterStrip, lines, Source.staged(dot), (), scale)
        )
        self._set(depth_unit=dot.depth_unit)
        if source == Source.staged(dot) and not decode:
            self._set(direct_strips=self._strips(*staged))
            return
        if self.route is Route.STREAM:
            self._set(direct_strips=self._strips(OuterStrip, 0, source, decode, scale))
            if source.panel:
                self._set(depth_unit=source.step(dot))
                return
            self._set(b_depth_unit=dot.group, b_column_unit=dot.nr)
            if not (self.any_size or problem.k % dot.group or problem.n % dot.nr):
                return
        depth = round_up(self.blocks.kc, max(dot.lanes * dot.group, source.group))
        self._set(
            staged_strips=self._strips(*staged),
            stage_b=native.address(Stage(dot.unit, dot, source, True, self.matrices.b_along_k)),
            decode_b=self._decoder(decode, is_b=True),
            staged_column_bytes=depth * dot.b.itemsize,
        )

    def _add_a(self) -> None:
        problem, dot, along_k = self.problem, self.dot, self.matrices.a_along_k
        dtype, stride = problem.dtypes[self.header.a_slot], problem.strides[self.header.a_slot][-1]
        # Wide integers wrap alike whatever their sign.
        is_ready = dtype == dot.a or (dtype.itemsize == dot.a.itemsize >= 4 and not {dtype, dot.a} & FLOATS)
        in_place = is_ready and stride == dtype.itemsize and not problem.a_decode
        in_place &= along_k and not self.blocks.spreads_k
        depth = round_up(self.blocks.kc, max(dot.lanes * dot.group, self.header.depth_unit))
        self._set(
            a_in_place=in_place,
            a_rows=self.blocks.mr if along_k else _TRANSPOSED_ROWS,
            a_pitch=odd_lines(depth * dot.a.itemsize),
        )
        if self.any_size or not in_place or dot.uses_tiles or problem.k % self.header.depth_unit:
            self._set(
                stage_a=native.address(Stage(dot.unit, dot, Source(dtype), False, along_k)),
                decode_a=self._decoder(problem.a_decode, is_b=False),
            )


def odd_lines(size: int) -> int:
    """A pitch at which rows do not compete for the same sets of a cache."""
    return round_up(size, LINE) | LINE
