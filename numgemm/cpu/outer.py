"""The main microkernel: a tile of sums in registers, to which each word of K adds an outer product."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from numgemm.codegen.control import Variable, branch, load, loop, repeat_while, store, when
from numgemm.codegen.values import Operand, Value, select
from numgemm.cpu.native import stack
from numgemm.cpu.sources import Source, decoder
from numgemm.cpu.staging import each_group
from numgemm.cpu.strips import STREAMS, Lookahead, Operands, Strip
from numgemm.cpu.vectors import LINE, prefetch
from numgemm.dtypes import bits
from numgemm.formula import Formula
from numgemm.strides import ceil_div

UNROLL = 4  # words of K in one trip of the loop

# Two multiply-adds start in a cycle and each takes four, so a tile needs this many independent sums.
_BUSY_SUMS = 8

_PANEL_AHEAD = 512  # bytes

Decoder = Callable[[Value], Value]


@dataclass(frozen=True)
class OuterStrip(Strip):
    """A sum's products are added in the same order for any `rows`, `source` and place in the strip."""

    lookahead_lines: int
    source: Source
    decode: Formula = ()

    @property
    def _is_staged(self) -> bool:
        return self.source == Source.staged(self.dot) and not self.decode

    def multiply(self, x: Operands) -> None:
        dot, vectors = self.dot, self.dot.nr // self.dot.lanes
        starts, lookahead = self.corrections(x), Lookahead(x.frame, self.lookahead_lines)
        buffer, done, edge = stack(self.rows * vectors * dot.unit.bytes), Variable(0), Variable(x.columns)

        def tile(panels: list[Value], vectors: int, may_be_ragged: bool = False) -> None:
            js = [j + v * dot.lanes for j in panels for v in range(vectors)]
            sums = self._tile(x, panels, vectors, starts, lookahead)
            places = [(i, v, total) for i, row in enumerate(sums) for v, total in enumerate(row)]

            def whole() -> None:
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
            return
        room = dot.unit.registers // (4 if self.decode else 2)
        if (streams := min(ceil_div(room, self.rows * vectors), STREAMS)) > 1 and self.rows < 4:
            spacing = x.columns // (streams * dot.nr) * dot.nr
            for j in loop(0, spacing, dot.nr):
                tile([j + spacing * stream for stream in range(streams)], vectors)
        for width in range(vectors, 0, -1) if self._is_staged else [vectors]:
            while_left((width - 1) * dot.lanes + 1 if self._is_staged else 1, width, may_be_ragged=True)
        with when(edge.value < x.columns):
            self.store_buffered(x, buffer, edge.value, x.columns - edge.value)
        lookahead.save()

    def _tile(
        self, x: Operands, panels: list[Value], across: int, starts: Sequence[Value], lookahead: Lookahead
    ) -> list[list[Value]]:
        """The sums of `across` vectors from each of the columns in `panels`."""
        dot, source, vectors = self.dot, self.source, len(panels) * across
        sums = [[Variable(start.splat(dot.lanes)) for _ in range(vectors)] for start in starts]
        corners = [x.b + j * x.b_column_stride for j in panels]
        k_stride, step = source.k_stride(x.b_k_stride), source.step(dot)
        width, rows_ahead, stream_ahead = across * dot.lanes, x.frame.job.rows_ahead, x.frame.job.stream_ahead

        def add(k: Value, decoders: Sequence[Decoder] = ()) -> None:
            runs = [source.words(dot, at + k * k_stride, k_stride, x.b_column_stride) for at in corners]

            def words(word: int, v: int) -> Value:
                stored = runs[v // across](word, v % across)
                return decoders[v](stored) if decoders else stored

            for word in range(step // dot.group):
                a_place = x.a + (k + word * dot.group) * dot.a.itemsize
                a = functools.cache(lambda i, at=a_place: load(at + x.a_pitch * i, dot.lane).splat(dot.lanes))
                b = functools.cache(functools.partial(words, word))
                pairs = [(i, v) for i in range(self.rows) for v in range(vectors)]
                # Hold the shorter side in registers, and let the longer one pass through.
                for i, v in pairs if self.rows >= vectors else sorted(pairs, key=lambda pair: pair[1]):
                    sums[i][v].value = dot.add_products(sums[i][v].value, a(i), b(v))

        def fetch_ahead(k: Value, depth: int) -> None:
            """For the lines that `depth` elements of K from `k` cover, a little further on."""
            if not source.panel:
                lines = itertools.product(range(depth), range(0, width * source.dtype.itemsize, LINE))
                with when(rows_ahead != 0):
                    for row, offset in lines:
                        prefetch(corners[0] + (k + row + rows_ahead) * k_stride + offset, level=2)
                return
            ahead: Operand
            if len(panels) > 1:
                ahead, level = stream_ahead, 1
            elif self._is_staged and self.rows == dot.mr:
                if dot.unit.bytes == 32:  # Zen 3 measured no gain from it
                    return
                ahead, level = _PANEL_AHEAD, 1
            else:  # the next tile's panels
                ahead, level = width * x.b_column_stride, 2
            stored = min(width, source.panel)
            span = stored * bits(source.dtype) // 8
            for corner, column in itertools.product(corners, range(0, width, stored)):
                for offset in range(0, depth * span, LINE):
                    prefetch(corner + column * x.b_column_stride + ahead + k * span + offset, level)

        def run(first: Operand, last: Value, decoders: Sequence[Decoder] = ()) -> None:
            for k in loop(first, last, step):
                if not self._is_staged:
                    fetch_ahead(k, step)
                add(k, decoders)

        def run_group(group: Value, first: Value, last: Value) -> None:
            js = [j + c for j in panels for c in range(0, width, dot.lanes)]
            spans = [(x.column + j, dot.lanes, x.columns - j) for j in js]
            run(first, last, [decoder(x.frame, self.decode, group, *span) for span in spans])

        if self.decode:
            each_group(x.frame, x.start, x.depth, run_group)
        elif self._is_staged and width >= dot.nr:
            for j in panels:  # the next tile's sums
                is_last = j + width >= x.columns
                following = select(is_last, self.sum_at(x, self.rows, j * 0), self.sum_at(x, 0, j + width))
                for i in range(self.rows):
                    for offset in range(0, width * self.total.itemsize, LINE):
                        prefetch(following + x.sums_pitch * i + offset, level=1)
            unrolled = x.depth // (UNROLL * step) * (UNROLL * step)
            for k in loop(0, unrolled, UNROLL * step):
                lookahead.move()
                for word in range(UNROLL):
                    fetch_ahead(k + word * step, step)
                    add(k + word * step)
            run(unrolled, x.depth)
        else:
            run(0, x.depth)
        return [[total.value for total in row] for row in sums]
