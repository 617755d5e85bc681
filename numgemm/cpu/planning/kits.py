"""A kit is all about a product that does not depend on its sizes: its dot instruction and its pieces.

Finding a piece's address means hashing its types and formulas, which takes longer than a small product.
So a kit looks each one up once, when a product first needs it, and that is also when it is compiled.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, NamedTuple

from numgemm.core.cache import lazy_attribute
from numgemm.core.compact import Compact
from numgemm.core.decoding import PLAIN, Decoding
from numgemm.core.dtypes import FLOAT32, FLOATS, HALVES, INT32, DType, raw_type
from numgemm.core.formula import Formula
from numgemm.core.problems import OUT, A, B
from numgemm.core.sizes import Table, least
from numgemm.core.strides import round_up
from numgemm.cpu.kernels.amx import TileState, TileStrip
from numgemm.cpu.kernels.compact import CompactStager, CompactStrip
from numgemm.cpu.kernels.direct import DirectTask, InnerPatch, OuterPatch
from numgemm.cpu.kernels.dot_products import DotsTask
from numgemm.cpu.kernels.driver import ProductTask
from numgemm.cpu.kernels.epilogues import Epilogue, suits_registers
from numgemm.cpu.kernels.grouped import GroupedStrip, GroupedTileStrip
from numgemm.cpu.kernels.indirect import IndirectStrip, TapFinder
from numgemm.cpu.kernels.inner import InnerStrip, inner_rows
from numgemm.cpu.kernels.outer import UNROLL, OuterStrip
from numgemm.cpu.kernels.side_tasks import GatherTask, MirrorTask, StageTask
from numgemm.cpu.kernels.sources import Source, split_scale
from numgemm.cpu.kernels.staging import Decode, Stager
from numgemm.cpu.kernels.strips import STREAMS, Strip
from numgemm.cpu.kernels.tiles import MoveTile
from numgemm.cpu.kernels.tiny import TINY_ROWS, TinyTask
from numgemm.cpu.kernels.windows import WindowStager
from numgemm.cpu.machine import native
from numgemm.cpu.machine.dots import TILE_ROWS, Dot, choose_dot, sum_type
from numgemm.cpu.machine.isa import PORTABLE, InstructionSet
from numgemm.cpu.machine.tuning import Tuning
from numgemm.cpu.planning.routes import (
    BLOCKED,
    DIRECT,
    DIRECT_INNER,
    DIRECT_OUTER,
    DOTS,
    INNER,
    STREAM,
    TINY,
    CpuRoute,
)
from numgemm.cpu.planning.sizes import greatest_depth
from numgemm.cpu.planning.tasks import Divider

_LEAST_COLUMNS = 16  # of a task
_INNER_PATCH = 4  # rows, and columns where there are registers for them
_FLAT_ROWS = 2
MODEST_BYTES = 32  # a wider vector may take two turns, and a narrower one is no quicker


class ProductKind(NamedTuple):
    """A `Product` without its sizes and strides, on a machine."""

    isa: InstructionSet
    tuning: Tuning
    accumulator: DType
    dtypes: tuple[DType, ...]
    epilogue: Formula
    a_decode: Decoding
    b_decode: Decoding
    group_size: int
    group_sum: Formula
    packed: Source | None  # if b is in panels

    def dot(self, a: DType, b: DType, matrix_units: bool, along_k: bool = False) -> Dot:
        if not self.group_sum:
            return choose_dot(self.isa, a, b, self.accumulator, matrix_units, along_k)
        form = self.compact
        dot = choose_dot(
            self.isa, a, b, INT32, matrix_units, False, self.group_size, form and form.value_range
        )
        # Codes widen soonest as they are, without a sign.
        return dataclasses.replace(dot, shift=form.bias) if form and dot.group < 4 else dot

    @property
    def compact(self) -> Compact | None:
        return self.packed.compact if self.packed else None


class StripTable:
    """A microkernel's address for each height of strip, filled in as they are compiled."""

    def __init__(self, tallest: Strip) -> None:
        self._tallest, self._unit = tallest, TILE_ROWS if tallest.dot.uses_tiles else 1
        self._addresses = Table(tallest.rows, self._compile)

    def _compile(self, index: int) -> int:
        return native.address(dataclasses.replace(self._tallest, rows=(index + 1) * self._unit))

    @functools.cache  # noqa: B019 (Tables last as long as the process.)
    def finishing(self, epilogue: Formula) -> int:
        """The address of its tallest microkernel, with an epilogue of its own."""
        return native.address(dataclasses.replace(self._tallest, epilogue=epilogue))  # type: ignore[call-arg]

    def address(self, heights: tuple[int, ...]) -> int:
        for height in heights:
            self._addresses[(height - 1) // self._unit]
        return self._addresses.address


_lasting_table = functools.cache(StripTable)  # jobs hold its address


class Kit:
    def __init__(self, kind: ProductKind, route: CpuRoute, is_swapped: bool, is_deep: bool) -> None:
        self.kind, self.route, self.is_swapped, self.tuning = kind, route, is_swapped, kind.tuning
        self.a_slot, self.b_slot = (B, A) if is_swapped else (A, B)
        self.out, self.a, self.b = (kind.dtypes[slot] for slot in (OUT, self.a_slot, self.b_slot))
        self.itemsizes = self.out.itemsize, self.a.itemsize, self.b.itemsize
        self.total, self.unit = sum_type(kind.accumulator), kind.isa.unit
        if route in (TINY, DOTS, *DIRECT):
            dot = Dot(
                "fma" if self.total in FLOATS else "multiply", self.unit, self.total, self.total, self.total
            )
        else:
            matrix_units = route is BLOCKED and (is_deep or self.total in FLOATS)
            dot = kind.dot(self.a, self.b, matrix_units, along_k=route is INNER)
        self.dot, self.name = dot, f"cpu {kind.isa.name} {route.name.lower()} {dot.name}"

        self.source = source = (kind.packed or Source(self.b))._replace(shift=dot.shift)
        self.column_unit = STREAMS if route is INNER else max(dot.nr, source.panel)
        self.mr = TINY_ROWS if route is TINY else inner_rows(dot.unit) if route is INNER else dot.mr
        if route is DIRECT_INNER:
            self.mr, self.column_unit = _INNER_PATCH, _INNER_PATCH if self.unit.registers > 16 else 2
        elif route is DIRECT_OUTER and dot.nr == 2 * dot.lanes:
            self.column_unit *= 2
        units = self.mr, max(self.column_unit, _LEAST_COLUMNS)
        self.divider = Divider(dot, self.total, units, kind.tuning)
        self.is_exact = self.total not in FLOATS
        self.row_unit = TILE_ROWS if dot.uses_tiles else 1
        self.prefetch_depth = dot.depth_unit if dot.uses_tiles else UNROLL * dot.group
        # Whether the epilogue does nothing but round, as a microkernel can.
        self.only_rounds = (
            route is BLOCKED
            and [step.op for step in kind.epilogue] == ["input", "store"]
            and (kind.accumulator == FLOAT32 and self.out in HALVES)
        )
        # Wide integers wrap alike whatever their sign.
        is_alike = self.a.itemsize == dot.a.itemsize >= 4 and not {self.a, dot.a} & FLOATS and self.a.isnative
        self.is_a_ready = (self.a == dot.a or is_alike) and not kind.a_decode

        self._decode, self._scale = split_scale(kind.b_decode, kind.group_size)
        # Staging leaves a compact b's terms beside its integers, and applies them to floats.
        self.term_bytes = 0
        if form := kind.compact:
            self._decode, self._scale = Decoding(kind.b_decode.zero_point), PLAIN
            self.term_bytes = form.terms * FLOAT32.itemsize * bool(kind.group_sum)
        self.is_b_ready = source == Source.staged(dot) and not self._decode
        self.reads_b_in_place = route is not BLOCKED or self.is_b_ready
        self.may_shift_b = (
            bool(dot.shift) and source.lies_as_staged(dot) and not (kind.b_decode or kind.group_sum)
        )
        # The blocks of a plain b that is streamed have ragged edges, which are staged.
        self.has_edges = route is STREAM and not source.panel
        self.depth_unit = dot.span if route is INNER else dot.depth_unit
        if route is STREAM and source.panel:
            self.depth_unit = source.step(dot)
        if kind.group_sum:
            self.depth_unit = self.prefetch_depth = dot.group_depth(kind.group_size)

        self.staged_strips = functools.cache(self._staged_strips)
        self.stage_a, self.stage_b = functools.cache(self._stage_a), functools.cache(self._stage_b)
        self.indirect_strips = functools.cache(self._indirect_strips)
        self.stage_windows = functools.cache(self._stage_windows)
        self._patches, self.mover = (
            Table(self.mr * self.column_unit, self._patch),
            functools.cache(self._mover),
        )

    def packed_depth(self, slab: int) -> int:
        """Of the blocks of a packed b. A compact one is a single slab, of which staging takes a part."""
        return least(slab, greatest_depth(self.dot)) if self.kind.compact and self.route is BLOCKED else slab

    def staged_column_bytes(self, depth: int) -> int:
        values = round_up(depth, max(self.dot.span, self.source.group)) * self.dot.b.itemsize
        return values + depth // self.kind.group_size * self.term_bytes if self.term_bytes else values

    @lazy_attribute
    def task(self) -> int:
        if self.route in DIRECT:
            return native.address(DirectTask(PORTABLE))
        whole = {TINY: TinyTask, DOTS: DotsTask}.get(self.route)
        return native.address(
            whole(self.unit, self.a, self.b, self.total) if whole else ProductTask(PORTABLE)
        )

    def picking_task(self, index: DType) -> int:
        return native.address(TinyTask(self.unit, self.a, self.b, self.total, index))

    @lazy_attribute
    def epilogue(self) -> int:
        # The bfloat16 dots flush subnormal numbers already, as the instruction that rounds to bfloat16 does.
        rounds_natively = "avx512bf16" in self.dot.extensions
        return native.address(Epilogue(self.unit, self.kind.epilogue, rounds_natively=rounds_natively))

    @lazy_attribute
    def enter_and_leave(self) -> tuple[int, int]:
        if not self.dot.uses_tiles:
            return 0, 0
        shaping = TileState(self.unit, False, self.depth_unit * self.dot.a.itemsize)
        return native.address(shaping), native.address(TileState(self.unit, True))

    def patch_columns(self, rows: int) -> int:
        """The most that a patch may have. Few rows leave registers for more vectors."""
        return self.dot.nr if self.route is DIRECT_OUTER and rows > _FLAT_ROWS else self.column_unit

    def patch(self, rows: int, columns: int) -> int:
        return self._patches[(columns - 1) * self.mr + rows - 1]

    def _patch(self, index: int) -> int:
        rows, columns = index % self.mr + 1, index // self.mr + 1
        head, lanes, size = (self.unit, self.a, self.b, self.total, rows), self.dot.lanes, self.total.itemsize
        if self.route is DIRECT_INNER:
            # So few sums wait for memory, and narrower vectors cross fewer lines and are added up sooner.
            lanes = min(lanes, MODEST_BYTES // size) if 1 in (rows, columns) else lanes
            return native.address(InnerPatch(*head, (lanes,) * columns, True))
        whole, rest = divmod(columns - 1, lanes)
        last = 1 << rest.bit_length()
        if self.unit.has_free_masks:
            last = max(last, min(lanes, (MODEST_BYTES if whole else 16) // size))
        elif whole:
            last = max(last, 16 // size)
        is_ragged = rest + 1 < last or self.unit.has_free_masks
        return native.address(OuterPatch(*head, (lanes,) * whole + (last,), is_ragged))

    def _mover(self, dtype: DType) -> int:
        return native.address(MoveTile(self.unit, raw_type(dtype)))

    def _staged_strips(self, lookahead_lines: int, rounds: bool, shifts_b: bool = False) -> StripTable:
        source = self.source if shifts_b else Source.staged(self.dot)
        return self._strips(self.out if rounds else self.total, lookahead_lines, source, PLAIN)

    @lazy_attribute
    def may_finish_in_registers(self) -> bool:
        is_plain = self.route is BLOCKED and not (self.dot.uses_tiles or self.kind.group_sum)
        return is_plain and suits_registers(self.kind.epilogue)

    @lazy_attribute
    def converting_strips(self) -> StripTable:
        """Those that read a b in place which is not as staging would leave it."""
        if self.route is INNER:
            return _lasting_table(InnerStrip(self.unit, self.dot, self.total, self.mr, self.source))
        if form := self.kind.compact:
            own = form, greatest_depth(self.dot), self._decode, self.kind.group_sum
            return _lasting_table(CompactStrip(self.unit, self.dot, self.total, self.mr, *own))
        return self._strips(self.total, 0, self.source, self._decode)

    def _strips(self, total: DType, lookahead_lines: int, source: Source, decode: Decoding) -> StripTable:
        head, uses_tiles = (self.unit, self.dot, total, self.dot.mr, lookahead_lines), self.dot.uses_tiles
        if not (group_sum := self.kind.group_sum):
            return _lasting_table(
                TileStrip(*head) if uses_tiles else OuterStrip(*head, source, decode, self._scale)
            )
        trip = self.depth_unit
        fields: Any = {"group_sum": group_sum, "trip": trip, "has_own_terms": bool(self.term_bytes)}
        if uses_tiles:
            return _lasting_table(GroupedTileStrip(*head, **fields))
        return _lasting_table(GroupedStrip(*head, source, is_one_trip=trip == self.kind.group_size, **fields))

    def _stage_a(self, along_k: bool) -> tuple[int, int]:
        return self._stager(Source(self.a), False, along_k, self.kind.a_decode)

    def _stage_windows(self, along_k: bool) -> tuple[int, int]:
        return self._stager(Source(self.a), False, along_k, self.kind.a_decode, WindowStager)

    @lazy_attribute
    def may_read_windows(self) -> bool:
        """Whether a plain microkernel, with no work on the rows of `a`, meets a staged b."""
        is_plain = not (self.dot.uses_tiles or self.dot.shift or self.kind.group_sum or self._scale)
        return self.route is BLOCKED and self.is_a_ready and is_plain

    @lazy_attribute
    def tap_finder(self) -> int:
        return native.address(TapFinder(self.unit, self.a))

    def _indirect_strips(self, lookahead_lines: int, rounds: bool) -> StripTable:
        head = self.unit, self.dot, self.out if rounds else self.total, self.dot.mr, lookahead_lines
        return _lasting_table(IndirectStrip(*head, Source.staged(self.dot)))

    def _stage_b(self, along_k: bool) -> tuple[int, int]:
        if form := self.kind.compact:
            return 0, native.address(CompactStager(self.unit, self.dot, form, self._decode))
        return self._stager(self.source, True, along_k, self._decode)

    def _stager(
        self, source: Source, is_b: bool, along_k: bool, decode: Decoding, kind: type[Stager] = Stager
    ) -> tuple[int, int]:
        """The piece that copies, and the one that then decodes, or 0."""
        copy = native.address(kind(self.unit, self.dot, source, is_b, along_k))
        return copy, native.address(Decode(self.unit, self.dot, decode, is_b)) if decode else 0

    @lazy_attribute
    def staging_task(self) -> int:
        return native.address(StageTask(PORTABLE))

    @lazy_attribute
    def gathering_task(self) -> int:
        return native.address(GatherTask(self.unit, self.total))

    @lazy_attribute
    def mirroring_task(self) -> int:
        return native.address(MirrorTask(PORTABLE, raw_type(self.out)))
