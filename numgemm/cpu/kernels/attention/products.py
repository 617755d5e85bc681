"""A panel's two products: keys with queries, and values with weights.

`a` is the keys or values, which have `outers` keys or columns. `b` and `c` have the panel's layout.
With `factors`, `c` is rescaled and added to, and without them it is written.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from numgemm.codegen.control import Variable, branch, load, loop, repeat_while, store
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, ValueLike, constant, maximum, minimum, multiply_add
from numgemm.core.dtypes import DType
from numgemm.core.strides import round_up
from numgemm.cpu.kernels.amx import load_tile, store_tile
from numgemm.cpu.kernels.attention.fetching import Queue
from numgemm.cpu.kernels.attention.panel import Panel
from numgemm.cpu.machine.dots import TILE_ROWS, Dot
from numgemm.cpu.machine.native import Piece, stack, target
from numgemm.cpu.machine.vectors import LINE, prefetch, totals
from numgemm.cpu.runtime.job import Frame

_BUSY_SUMS = 8  # two multiply-adds start in a cycle, and each takes four
# Into the second-level cache. Zen 4, one row against 100 MB: 4.1 ms, and 8.1 ms into the first.
_BYTES_AHEAD = 16384
_LINES_FOR_A_TILE_STEP = 4


class _Arguments(NamedTuple):
    frame: Frame
    a: Value
    outer_stride: Value
    k_stride: Value
    b: Value
    c: Value
    outers: Value
    depth: Value
    rows: Value
    factors: Value


@dataclass(frozen=True)
class PanelProduct(Piece):
    dot: Dot
    panel: Panel

    @property
    def extensions(self) -> tuple[str, ...]:
        return self.dot.extensions

    def emit(
        self,
        at: Value,
        a: Value,
        outer_stride: Value,
        k_stride: Value,
        b: Value,
        c: Value,
        outers: Value,
        depth: Value,
        rows: Value,
        factors: Value,
    ) -> None:
        self.multiply(_Arguments(Frame(at), a, outer_stride, k_stride, b, c, outers, depth, rows, factors))

    @abstractmethod
    def multiply(self, x: _Arguments) -> None: ...

    def zeros(self, count: int) -> list[Variable]:
        return [Variable(constant(0, self.dot.lane, self.dot.lanes)) for _ in range(count)]

    def vector(self, address: Value) -> Value:
        return load(address, self.dot.lane, self.dot.lanes)

    def in_runs(self, size: Value, widest: int, body: Callable[[Value, int], None]) -> None:
        """Covers `size` lanes by `body(offset in bytes, vectors)`, with ever fewer vectors."""
        done, vectors = Variable(0), widest
        while vectors:
            with repeat_while(lambda: size - done.value > (vectors - 1) * self.dot.lanes):  # noqa: B023
                body(done.value * self.dot.lane.itemsize, vectors)
                done.value += vectors * self.dot.lanes
            vectors //= 2


@dataclass(frozen=True)
class WideProduct(PanelProduct):
    """Outer products of single words of `a` with vectors of rows."""

    def multiply(self, x: _Arguments) -> None:
        widest = self.panel.rows // self.dot.lanes

        def run(offset: Value, vectors: int) -> None:
            done, tall = Variable(0), self.dot.mr if vectors == widest else _BUSY_SUMS

            def fits(height: int) -> Value:
                left = x.outers - done.value  # two tiles of 4 beat one of 6 and its remainder
                return (left >= height) & (left != 8) if height == 6 else left >= height

            for height in (tall, 4, 1):
                with repeat_while(lambda: fits(height)):  # noqa: B023
                    self._tile(x, done.value, height, offset, vectors, fetches=height == tall)
                    done.value += height

        self.in_runs(x.rows, widest, run)

    def _tile(
        self, x: _Arguments, first: Value, height: int, offset: Value, vectors: int, fetches: bool
    ) -> None:
        dot, pitch = self.dot, self.panel.line_bytes
        columns = [offset + v * dot.unit.bytes for v in range(vectors)]
        sums = [self.zeros(vectors) for _ in range(height)]
        starts = [x.a + (first + i) * x.outer_stride for i in range(height)]

        def add(word: Value) -> None:
            b = [self.vector(x.b + word * pitch + column) for column in columns]
            for start, row in zip(starts, sums, strict=True):
                a = load(start + word * (x.k_stride * dot.group), dot.lane).splat(dot.lanes)
                for total, words in zip(row, b, strict=True):
                    total.value = dot.add_products(total.value, a, words)

        words = x.depth // dot.group
        count: ValueLike = 0
        if fetches:
            lines, count = Queue(x.frame).take(words)
            for word in loop(0, count):
                prefetch(lines[word], level=2)
                add(word)
        for word in loop(count, words):
            add(word)

        def finish(rescales: bool) -> None:
            for v, column in enumerate(columns):
                factor = self.vector(x.factors + column) if rescales else None
                for i, row in enumerate(sums):
                    place, new = x.c + (first + i) * pitch + column, row[v].value
                    store(place, new if factor is None else multiply_add(self.vector(place), factor, new))

        branch(x.factors != 0, lambda: finish(True), lambda: finish(False))


@dataclass(frozen=True)
class TileProduct(PanelProduct):
    """A panel's product on AMX. `a` is dense along K, and both `a` and `c` have room for whole tiles."""

    def multiply(self, x: _Arguments) -> None:
        buffer = stack(2 * TILE_ROWS * 2 * LINE)

        def run(offset: Value, width: int) -> None:
            pairs = round_up(x.outers, TILE_ROWS) // (2 * TILE_ROWS) * (2 * TILE_ROWS)
            for start, stop, height in ((0, pairs, 2), (pairs, x.outers, 1)):
                for first in loop(start, stop, height * TILE_ROWS):
                    self._tiles(x, first, height, offset, width, buffer)

        self.in_runs(x.rows, 2, run)

    def _tiles(
        self, x: _Arguments, first: Value, height: int, offset: Value, width: int, buffer: Value
    ) -> None:
        """The sums take registers 0 to 3, `a` 4 and 5, and `b` 6 and 7."""
        dot, pitch = self.dot, self.panel.line_bytes
        tiles = [(i, v) for v in range(width) for i in range(height)]
        for i, v in tiles:
            target().assembly(f"tilezero %tmm{2 * i + v}")
        for k in loop(0, x.depth, dot.depth_unit):
            for i, v in tiles:
                if i == 0:
                    load_tile(6 + v, x.b + k // dot.group * pitch + offset + v * LINE, pitch, True)
                if v == 0:
                    a = x.a + (first + i * TILE_ROWS) * x.outer_stride + k * dot.a.itemsize
                    load_tile(4 + i, a, x.outer_stride, True)
                target().assembly(f"{dot.name} %tmm{6 + v}, %tmm{4 + i}, %tmm{2 * i + v}")
            Queue(x.frame).fetch(_LINES_FOR_A_TILE_STEP)
        corner = x.c + first * pitch + offset

        def to(place: Value, stride: int) -> None:
            for i, v in tiles:
                store_tile(2 * i + v, place + (i * TILE_ROWS * stride + v * LINE), stride)

        def add() -> None:
            to(buffer, 2 * LINE)
            factors = [self.vector(x.factors + offset + v * LINE) for v in range(width)]
            for i in loop(0, height * TILE_ROWS):
                for v, factor in enumerate(factors):
                    place, new = corner + i * pitch + v * LINE, self.vector(buffer + (2 * i + v) * LINE)
                    store(place, multiply_add(self.vector(place), factor, new))

        branch(x.factors != 0, add, lambda: to(corner, pitch))


def _distance(stride: Value, row_bytes: Value) -> Value:
    """The bytes from a row of keys or values to the row that is prefetched while it is read."""
    return stride * (constant(_BYTES_AHEAD) // maximum(row_bytes, LINE) + 1)


@dataclass(frozen=True)
class NarrowScores(PanelProduct):
    """Inner products of keys with rows of queries. Both are dense, and whole vectors long."""

    stored: DType

    def multiply(self, x: _Arguments) -> None:
        dot, rows = self.dot, self.panel.rows
        height = max(dot.lanes, _BUSY_SUMS) // rows
        ahead = _distance(x.outer_stride, x.depth * self.stored.itemsize)
        for first in loop(0, x.outers, height):
            # Past the edge, the last key stands in.
            keys = [x.a + minimum(first + j, x.outers - 1) * x.outer_stride for j in range(height)]
            sums = self.zeros(height * rows)
            for k in loop(0, x.depth, dot.span):
                queries = [self.vector(x.b + (x.depth * i + k) * dot.a.itemsize) for i in range(rows)]
                for j, key in enumerate(keys):
                    place = key + k * self.stored.itemsize
                    prefetch(place + ahead, level=2)
                    words = dot.b_words(load(place, self.stored, dot.span), shift=0)
                    for total, query in zip(sums[j * rows :], queries, strict=False):
                        total.value = dot.add_products(total.value, query, words)
            for index in range(0, len(sums), dot.lanes):
                place = x.c + first * self.panel.key_bytes + index * dot.lane.itemsize
                store(place, totals([total.value for total in sums[index : index + dot.lanes]]))


@dataclass(frozen=True)
class NarrowSums(PanelProduct):
    """Single weights times vectors of values, which are dense and whole vectors long."""

    stored: DType

    def multiply(self, x: _Arguments) -> None:
        dot, rows, size = self.dot, self.panel.rows, self.dot.lane.itemsize
        ahead = _distance(x.k_stride, x.outers * self.stored.itemsize)

        def run(offset: Value, vectors: int) -> None:
            sums = [self.zeros(vectors) for _ in range(rows)]
            for key in loop(0, x.depth):
                start = x.a + key * x.k_stride + offset // size * self.stored.itemsize
                step = dot.lanes * self.stored.itemsize
                prefetch(start + ahead, level=2, size=vectors * step)
                weights = [load(x.b + (key * rows + i) * size, dot.lane) for i in range(rows)]
                for v in range(vectors):
                    values = cast(load(start + v * step, self.stored, dot.lanes), dot.lane)
                    for row, weight in zip(sums, weights, strict=True):
                        row[v].value = multiply_add(weight, values, row[v].value)
            for i, row in enumerate(sums):
                factor = load(x.factors + i * size, dot.lane)
                for v, total in enumerate(row):
                    place = x.c + x.outers * (i * size) + offset + v * dot.unit.bytes
                    store(place, multiply_add(self.vector(place), factor, total.value))

        self.in_runs(x.outers, min(dot.unit.registers // 2 // rows, _BUSY_SUMS), run)
