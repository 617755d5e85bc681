"""The main microkernel: a tile of sums in registers, to which each word of K adds an outer product."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from numgemm.codegen.control import Variable, branch, load, loop, repeat_while, store, when
from numgemm.codegen.convert import cast
from numgemm.codegen.decoding import Decoder
from numgemm.codegen.values import Value, ValueLike, as_value, constant, multiply_add, select
from numgemm.core.decoding import PLAIN, Decoding
from numgemm.core.dtypes import HALVES, bits
from numgemm.core.formula import Formula
from numgemm.core.strides import ceil_div
from numgemm.cpu.kernels import squares
from numgemm.cpu.kernels.epilogues import RegisterEpilogue
from numgemm.cpu.kernels.sources import Source, StepReader, decoder
from numgemm.cpu.kernels.staging import each_group
from numgemm.cpu.kernels.strips import STREAMS, Lookahead, Strip, StripArguments
from numgemm.cpu.machine.native import stack
from numgemm.cpu.machine.vectors import LINE, across, blocks, joined, prefetch
from numgemm.cpu.runtime.job import Frame

UNROLL = 4  # words of K in one trip of the loop

# Two multiply-adds start in a cycle and each takes four, so a tile needs this many independent sums.
_BUSY_SUMS = 8

_PANEL_AHEAD = 512  # bytes

Sums = list[list[Any]]  # of what a tile's `_add_products` adds to


@dataclass(frozen=True)
class OuterStrip(Strip):
    """A sum's products are added in the same order for any `rows`, `source` and place in the strip."""

    lookahead_lines: int
    source: Source
    decode: Decoding = PLAIN  # maps each element of b
    scale: Decoding = PLAIN  # applies to the sums of each group
    epilogue: Formula = ()  # If it has one, K is a single block and it stores results, and no sums.

    @property
    def formula(self) -> Formula:
        return self.epilogue

    @property
    def is_staged(self) -> bool:
        return self.source.lies_as_staged(self.dot) and not self.decode

    @property
    def streamed_sums(self) -> int:
        """With few rows, so many registers are filled by reading several panels side by side."""
        return self.dot.unit.registers // (4 if self.source.has_nibbles or self.decode else 2)

    def tile(self, x: StripArguments, panels: list[Value], across: int, ahead: Lookahead) -> RegisterTile:
        return RegisterTile(self, x, panels, across, ahead)

    def multiply(self, x: StripArguments) -> None:
        dot, vectors = self.dot, self.dot.nr // self.dot.lanes
        starts, lookahead = self.corrections(x), Lookahead(x.frame, self.lookahead_lines)
        buffer, done, edge = stack(self.rows * vectors * dot.unit.bytes), Variable(0), Variable(x.columns)
        if self.epilogue:
            corner = x.frame.words[Frame.STRIP_ROW], x.column
            finishing = RegisterEpilogue(x.frame, self.epilogue, dot.lanes, corner, x.rows, self.rows)

        def tile(panels: list[Value], vectors: int, may_be_ragged: bool = False) -> None:
            current = self.tile(x, panels, vectors, lookahead)
            js, sums = current.columns, current.compute(starts)
            places = [(i, v, total) for i, row in enumerate(sums) for v, total in enumerate(row)]

            def whole() -> None:
                if self.epilogue:
                    for row, finish in zip(sums, finishing.rows_from(js[0]), strict=False):
                        for j, total in zip(js, row, strict=True):
                            finish(cast(total, self.total), j - js[0])
                elif self.total in HALVES and vectors % 2 == 0:  # one instruction rounds two vectors
                    pairs = [(i, v, joined(s, sums[i][v + 1])) for i, v, s in places if v % 2 == 0]
                    self.store_whole(x, [(self.sum_at(x, i, js[v]), s) for i, v, s in pairs])
                else:
                    self.store_whole(x, [(self.sum_at(x, i, js[v]), s) for i, v, s in places])

            def ragged() -> None:
                edge.value = js[0]
                for i, v, total in places:
                    store(buffer + (i * dot.nr + v * dot.lanes) * dot.lane.itemsize, total)

            done.value = js[-1] + dot.lanes
            branch(done.value <= x.columns, whole, ragged) if may_be_ragged else whole()

        def while_left(columns: int, vectors: int, may_be_ragged: bool = False) -> None:
            with repeat_while(lambda: x.columns - done.value >= columns):
                tile([done.value], vectors, may_be_ragged)

        if not self.source.panel:  # the driver stages the ragged edge of a plain array
            for panels in sorted({ceil_div(_BUSY_SUMS, self.rows * vectors), 1}, reverse=True):
                while_left(panels * dot.nr, panels * vectors)
            for narrower in sorted({vectors // 2, 1}, reverse=True):
                while_left(narrower * dot.lanes, narrower)
            return
        if (streams := min(ceil_div(self.streamed_sums, self.rows * vectors), STREAMS)) > 1 and self.rows < 4:
            spacing = x.columns // (streams * dot.nr) * dot.nr
            for j in loop(0, spacing, dot.nr):
                tile([j + spacing * stream for stream in range(streams)], vectors)
        for width in range(vectors, 0, -1) if self.is_staged else [vectors]:
            while_left((width - 1) * dot.lanes + 1 if self.is_staged else 1, width, may_be_ragged=True)
        with when(edge.value < x.columns):
            if self.epilogue:
                for i, j, sums in self.buffered(x, buffer, x.columns - edge.value):
                    next(finishing.rows_from(edge.value, i))(
                        cast(sums, self.total), j, x.columns - edge.value - j
                    )
            else:
                self.store_buffered(x, buffer, edge.value, x.columns - edge.value)
        lookahead.save()


class RegisterTile:
    """The sums of `across` vectors from each of the columns in `panels`."""

    def __init__(
        self, strip: OuterStrip, x: StripArguments, panels: list[Value], across: int, lookahead: Lookahead
    ) -> None:
        self.strip, self.x, self.panels, self.across, self.lookahead = strip, x, panels, across, lookahead
        self.dot, self.source = strip.dot, strip.source
        self.corners = [x.b + j * x.b_column_stride for j in panels]
        self.width = across * self.dot.lanes
        self.columns = [j + c for j in panels for c in range(0, self.width, self.dot.lanes)]
        self.k_stride, self.step = self.source.k_stride(x.b_k_stride), self.source.step(self.dot)
        self.rows_ahead, self.stream_ahead = x.hints.rows_ahead, x.hints.stream_ahead
        self.is_hot = strip.is_staged and self.width >= self.dot.nr
        self.is_unrolled = self.is_hot or (strip.is_staged and strip.rows == self.dot.mr and len(panels) == 1)
        self.has_squares = self.is_hot and self.dot.uses_squares and strip.rows > 1
        self.line = ceil_div(LINE, self.k_stride) if isinstance(self.k_stride, int) else 1  # of a panel's K
        if self.is_hot and not strip.epilogue:
            with when(x.hints.fetches_sums != 0):
                self._fetch_next_sums()

    def compute(self, starts: Sequence[Value]) -> list[list[Value]]:
        strip, x, lanes = self.strip, self.x, self.dot.lanes
        totals = self._variables(starts)

        def add_group(group: Value, first: Value, last: Value) -> None:
            def read(decoding: Decoding, j: Value) -> Decoder:
                return decoder(x.frame, decoding, group, x.column + j, lanes, x.columns - j)

            decoders = [read(strip.decode, j) for j in self.columns if strip.decode]
            sums = self._variables(starts) if strip.scale else totals
            self._run(sums, first, last, decoders)
            row_sums = self._row_sums(first, last) if strip.scale.offset else []
            for v, j in enumerate(self.columns if strip.scale else ()):
                _, scale, offset = read(strip.scale, j)
                assert scale is not None
                for i in range(strip.rows):
                    scaled = sums[i][v].value * scale
                    totals[i][v].value += (
                        scaled if offset is None else multiply_add(row_sums[i], offset, scaled)
                    )

        if strip.decode or strip.scale:
            each_group(x.frame, x.start, x.depth, add_group)
        else:
            self._run(totals, as_value(0), x.depth, ())
        return [[total.value for total in row] for row in totals]

    def _row_sums(self, first: Value, last: Value) -> list[Value]:
        """Of `a` over a group, which is all that an offset multiplies."""
        x, dot, whole = self.x, self.dot, last - (last - first) % self.dot.lanes

        def add(sums: list[Variable], k: Value) -> None:
            for i, total in enumerate(sums):
                total.value += load(x.a + x.a_pitch * i + k * dot.a.itemsize, dot.a, total.value.lanes)

        vectors = [Variable(constant(0, dot.a, dot.lanes)) for _ in range(self.strip.rows)]
        for k in loop(first, whole, dot.lanes):
            add(vectors, k)
        sums = [Variable(across(Value.__add__, vector.value)) for vector in vectors]
        for k in loop(whole, last):
            add(sums, k)
        return [total.value for total in sums]

    def _variables(self, starts: Sequence[Value]) -> Sums:
        return [[Variable(start.splat(self.dot.lanes)) for _ in self.columns] for start in starts]

    def _run(self, sums: Sums, first: Value, last: Value, decoders: Sequence[Decoder]) -> None:
        trip = UNROLL * self.step if self.is_unrolled else self.line if len(self.panels) > 1 else 0
        if trip > self.step:
            start, first = first, first + (last - first) // trip * trip
            with self._in_squares(sums):
                for k in loop(start, first, trip):
                    self._trip(sums, k, trip, decoders)
        elif self.strip.is_staged and len(self.panels) == 1:  # a narrow corner, not worth unrolling
            for start, depth in blocks(first, last, UNROLL * self.step):
                self.lookahead.move()
                for k in loop(start, start + depth, self.step):
                    self._add(sums, k, decoders)
            return
        for k in loop(first, last, self.step):
            if not self.strip.is_staged:
                self._fetch_ahead(k)
            self._add(sums, k, decoders)

    @contextlib.contextmanager
    def _in_squares(self, sums: Sums) -> Iterator[None]:
        """Within it, the sums lie as `_trip` takes them."""
        squares.turn(self.dot, sums if self.has_squares else ())
        yield
        squares.turn(self.dot, sums if self.has_squares else ())

    def _trip(self, sums: Sums, k: Value, depth: int, decoders: Sequence[Decoder] = ()) -> None:
        if self.is_unrolled:
            self.lookahead.move()
        for offset in range(0, depth, self.step):
            if offset % self.line == 0:
                self._fetch_ahead(k + offset)
            if not self.has_squares:
                self._add(sums, k + offset, decoders)
            elif offset % (2 * self.step) == 0:
                a = [self._row_of_a(i) + (k + offset) * self.dot.a.itemsize for i in range(len(sums))]
                b = [self._words(k + offset + word * self.step, ()) for word in range(2)]
                squares.add_two_words(self.dot, sums, a, b)

    def _add(self, sums: Sums, k: Value, decoders: Sequence[Decoder]) -> None:
        dot, rows, vectors = self.dot, len(sums), len(self.columns)
        words = self._words(k, decoders)
        for word in range(self.step // dot.group):
            offset = (k + word * dot.group) * dot.a.itemsize
            a = functools.cache(lambda i, at=offset: load(self._row_of_a(i) + at, dot.lane).splat(dot.lanes))
            b = functools.cache(functools.partial(words, word))
            pairs = list(itertools.product(range(rows), range(vectors)))
            # Hold the shorter side in registers, and let the longer one pass through.
            for i, v in pairs if rows >= vectors else sorted(pairs, key=lambda pair: pair[1]):
                self._add_products(sums[i][v], a(i), b(v))

    def _add_products(self, sums: Any, a: Value, b: Value) -> None:
        sums.value = self.dot.add_products(sums.value, a, b)

    def _words(self, k: Value, decoders: Sequence[Decoder]) -> StepReader:
        source, dot, column_stride = self.source, self.dot, self.x.b_column_stride
        corners = [corner + k * self.k_stride for corner in self.corners]
        merges = source.has_nibbles and self.strip.decode.zero_point
        if merges:
            runs = [source.raised_words(dot, corner, column_stride) for corner in corners]
        else:
            runs = [source.words(dot, corner, self.k_stride, column_stride, self.width) for corner in corners]

        def vector(word: int, v: int) -> Value:
            stored = runs[v // self.across](word, v % self.across)
            if merges:
                return decoders[v](stored, source.excess(word))
            return decoders[v](stored) if decoders else stored

        return vector

    def _row_of_a(self, row: int) -> Value:
        return self.x.a + self.x.a_pitch * row

    def _fetch_next_sums(self) -> None:
        strip, x = self.strip, self.x
        for j in self.panels:
            following = strip.sums_after(x, j, self.width)
            for i in range(strip.rows):
                prefetch(following + x.sums_pitch * i, level=1, size=self.width * strip.total.itemsize)

    def _fetch_ahead(self, k: Value) -> None:
        """For the lines that the step from `k` covers, a little further on."""
        source, column_stride = self.source, self.x.b_column_stride
        if not source.panel:
            x, size = self.x, source.dtype.itemsize
            # A block of whole rows is one run, which comes fastest in order.
            is_run = x.b_k_stride == x.columns * size
            corner = (
                x.b + self.rows_ahead * self.k_stride + self.panels[0] * size * select(is_run, x.depth, 1)
            )
            pitch = select(is_run, self.width * size, self.k_stride)
            with when(self.rows_ahead != 0):
                for row in range(self.step):
                    prefetch(corner + (k + row) * pitch, level=2, size=self.width * size)
            return
        ahead: ValueLike
        if len(self.panels) > 1 or self.strip.rows <= 2:
            # Zen 4, one row against int8 in memory: 19 GB/s so, and 16 from nearer into the first level.
            ahead, level = 4 * self.stream_ahead, 2
        elif self.strip.is_staged and self.strip.rows == self.dot.mr:
            if self.dot.unit.bytes == 32:  # Zen 3 measured no gain from it
                return
            ahead, level = _PANEL_AHEAD, 1
        else:  # the next tile's panels, which after the last tile are in the next block of K
            (j,), x = self.panels, self.x
            below = x.depth * x.b_k_stride - j * column_stride
            ahead, level = select(j + self.width < x.columns, self.width * column_stride, below), 2
        stored = min(self.width, source.panel)
        span = stored * bits(source.dtype) // 8
        for corner, column in itertools.product(self.corners, range(0, self.width, stored)):
            prefetch(corner + column * column_stride + ahead + k * span, level, size=self.step * span)
