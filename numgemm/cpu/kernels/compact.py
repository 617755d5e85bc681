"""The pieces for a compact `b`: a microkernel for few rows, and the staging that lets the others read it.

Both add in the order of the usual microkernels, so a row has the same bits on either route.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from dataclasses import dataclass
from typing import NamedTuple

from numgemm.codegen.control import Variable, load, loop, store
from numgemm.codegen.decoding import Decoder
from numgemm.codegen.values import Value, constant
from numgemm.core.compact import PANEL, STEP, Compact
from numgemm.core.decoding import Decoding
from numgemm.core.dtypes import FLOAT32, FLOATS, DType
from numgemm.core.formula import Formula
from numgemm.core.problems import B
from numgemm.cpu.kernels.blocks import Block, dot_words, float_decoder, groups_of_step
from numgemm.cpu.kernels.grouped import GroupSums, Scaler, staged_terms
from numgemm.cpu.kernels.sources import decoder
from numgemm.cpu.kernels.strips import STREAMS, Strip, StripArguments
from numgemm.cpu.machine.dots import Dot
from numgemm.cpu.machine.native import Piece, pinned
from numgemm.cpu.machine.vectors import blocks, prefetch
from numgemm.cpu.runtime.job import COLUMNS, Frame

Totals = list[list[Variable]]  # by row and vector


@dataclass(frozen=True)
class CompactStager(Piece):
    """Stages a compact `b` straight from its blocks. It takes a `Decode`'s place, to know where they lie."""

    dot: Dot
    form: Compact
    decode: Decoding  # a zero point that the call gave, if any

    def emit(
        self, at: Value, outer: Value, outers: Value, start: Value, depth: Value, target: Value, stride: Value
    ) -> None:
        frame, dot, form = Frame(at), self.dot, self.form
        size, pitch = dot.lane.itemsize, frame.job.stride(B, COLUMNS)

        def stage_step(block: Block, j: Value, k: Value, step: Value) -> None:
            panel, within, quad = target + (j - j % dot.nr) * stride, j % dot.nr, block.quads(step)
            corner = panel + ((k + step * STEP) // dot.group * dot.nr + within) * size
            for group, quads in groups_of_step(form, step):
                index, terms, decode = k // form.group_size + group, block.terms(group), Decoder()
                if dot.lane in FLOATS:
                    row = start // form.group_size + index
                    given = decoder(frame, self.decode, row, outer + j, dot.lanes, outers - j)
                    decode = float_decoder(form, dot, terms, given.zero_point)
                else:
                    places = staged_terms(dot, panel + within * FLOAT32.itemsize, stride, index, form.terms)
                    for place, term in zip(places, terms, strict=True):
                        store(place, term)
                for q in quads:
                    for i, word in enumerate(dot_words(form, dot, quad(q)), q * 4 // dot.group):
                        store(corner + i * dot.nr * size, decode(word))

        for j in loop(0, outers, dot.lanes):
            column = (outer + j) % PANEL
            source = frame.addresses[B] + (outer + j - column) * pitch
            for k in loop(0, depth, form.length):
                block = Block(form, source + (start + k) // form.length * form.block_bytes, column, dot.lanes)
                for step in loop(0, form.length // STEP):
                    stage_step(block, j, k, step)


@dataclass(frozen=True)
class CompactStrip(Strip):
    """The microkernel for few rows. It takes all of K at once, so each panel is one long run of memory."""

    form: Compact
    depth: int  # of the blocks of K whose sums are added one by one
    decode: Decoding  # a zero point that the call gave, if any
    group_sum: Formula

    @property
    def lane(self) -> DType:
        return FLOAT32 if self.group_sum else self.dot.lane

    def multiply(self, x: StripArguments) -> None:
        vectors = self.rows * PANEL // self.dot.lanes
        streams, done = min(max(self.unit.registers // 4 // vectors, 1), STREAMS), constant(0)
        if streams > 1:
            spacing = x.columns // (streams * PANEL) * PANEL
            for j in loop(0, spacing, PANEL):
                _Tile(self, x, [j + spacing * stream for stream in range(streams)]).multiply()
            done = spacing * streams
        for j in loop(done, x.columns, PANEL):
            _Tile(self, x, [j]).multiply()


class _Group(NamedTuple):
    """One group of a tile's columns."""

    readers: list[Block]  # for each vector
    block: Value  # the block's index along K
    step: Value  # in the block
    place: Value  # the group's index in the block
    quads: range  # of the step


class _Tile:
    """The sums of the panels that start at these columns."""

    def __init__(self, strip: CompactStrip, x: StripArguments, panels: list[Value]) -> None:
        self.strip, self.x, self.dot, self.form = strip, x, strip.dot, strip.form
        self.corners = [x.b + j * x.b_column_stride for j in panels]
        self.within = range(0, PANEL, self.dot.lanes)  # the vectors of a panel
        self.columns = [j + column for j in panels for column in self.within]
        self.ahead = 4 * x.hints.stream_ahead
        if strip.group_sum:
            self.scaler = Scaler(x, strip.group_sum, panels, PANEL, self.dot.lanes, has_own_terms=True)

    def multiply(self) -> None:
        strip, x, form, lanes = self.strip, self.x, self.form, self.dot.lanes
        for first, depth in blocks(x.start, x.start + x.depth, strip.depth):
            totals = [
                [Variable(constant(0, strip.lane, lanes)) for _ in self.columns] for _ in range(strip.rows)
            ]
            for index in loop(first // form.length, (first + depth) // form.length):
                self._add_block(totals, index)
            part = dataclasses.replace(x, start=first)
            for i, row in enumerate(totals):
                for j, total in zip(self.columns, row, strict=True):
                    strip.store_ragged(part, strip.sum_at(x, i, j), total.value, x.columns - j)

    def _add_block(self, totals: Totals, index: Value) -> None:
        form, steps = self.form, self.form.length // STEP
        addresses = [corner + index * form.block_bytes for corner in self.corners]
        found = [Block(form, at, column, self.dot.lanes) for at in addresses for column in self.within]
        for step in loop(0, steps) if steps > 1 else [constant(0)]:
            for address in addresses:
                share = form.block_bytes // steps
                prefetch(address + step * share + self.ahead, level=2, size=share)
            for group, quads in groups_of_step(form, step):
                add = self._add_integers if self.strip.group_sum else self._add_floats
                add(totals, _Group(found, index, step, group, quads))

    def _a_words(self, group: _Group, quad: int) -> list[list[Value]]:
        """For each word of a quad, the word that each row of `a` multiplies it by."""
        x, dot = self.x, self.dot
        k = group.block * self.form.length + group.step * STEP + 4 * quad - x.start
        places = [x.a + (k + first) * dot.a.itemsize for first in range(0, 4, dot.group)]
        return [
            [load(at + x.a_pitch * i, dot.lane).splat(dot.lanes) for i in range(self.strip.rows)]
            for at in places
        ]

    def _row_of_terms(self, group: _Group) -> Value:
        return group.block * (self.form.length // self.form.group_size) + group.place

    def _add_floats(self, totals: Totals, group: _Group) -> None:
        x, dot, decoders, row = self.x, self.dot, [], self._row_of_terms(group)
        for j, block in zip(self.columns, group.readers, strict=True):
            given = decoder(x.frame, self.strip.decode, row, x.column + j, dot.lanes, x.columns - j)
            decoders.append(float_decoder(self.form, dot, block.terms(group.place), given.zero_point))
        for quad in group.quads:
            a, vectors = self._a_words(group, quad), range(len(decoders))
            b = functools.cache(
                lambda v, q=quad: dot_words(self.form, dot, group.readers[v].quads(group.step)(q))
            )
            pairs = list(itertools.product(vectors, range(len(a))))
            # One row's words stay in registers while the vectors pass. With more rows, the vectors stay.
            for v, word in pairs if len(totals) == 1 else sorted(pairs, key=lambda pair: pair[1]):
                weights = decoders[v](b(v)[word])
                for sums, left in zip(totals, a[word], strict=True):
                    sums[v].value = dot.add_products(sums[v].value, left, weights)
                # LLVM would otherwise start on every vector at once, and run out of registers.
                for sums in totals if totals[1:] or word == len(a) - 1 else ():
                    sums[v].value = pinned(sums[v].value)

    def _add_integers(self, totals: Totals, group: _Group) -> None:
        dot, scaler, row = self.dot, self.scaler, self._row_of_terms(group)
        of_columns, of_rows = scaler.of_columns(row), [scaler.of_row(i, row) for i in range(len(totals))]
        for first in range(0, len(self.columns), len(self.within)):
            vectors = range(first, first + len(self.within))
            sums = {v: [GroupSums(dot, scaler.start(own, dot)) for own in of_rows] for v in vectors}
            codes = {v: group.readers[v].quads(group.step) for v in vectors}
            for quad in group.quads:
                b = {v: dot_words(self.form, dot, codes[v](quad)) for v in vectors}
                for word, rows in enumerate(self._a_words(group, quad)):
                    for v in vectors:
                        for each, left in zip(sums[v], rows, strict=True):
                            each.add(left, b[v][word])
            for v in vectors:
                own = dict(zip(scaler.own_slots, group.readers[v].terms(group.place), strict=True))
                terms = of_columns(v) | own
                for total, each, of_row in zip(totals, sums[v], of_rows, strict=True):
                    total[v].value = scaler.added(total[v].value, each.value, terms | of_row)
