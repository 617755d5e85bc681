"""The microkernel for few rows and a `b` that is dense along K: inner products, with no staging of `b`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

from numgemm.codegen.control import Variable, load, loop, when
from numgemm.codegen.values import Value, constant, minimum, select
from numgemm.core.dtypes import raw_type
from numgemm.core.strides import ceil_div
from numgemm.cpu.kernels.sources import Source
from numgemm.cpu.kernels.strips import STREAMS, Strip, StripArguments
from numgemm.cpu.machine.isa import VectorUnit
from numgemm.cpu.machine.vectors import from_raw, prefetch, read, totals


def inner_rows(unit: VectorUnit) -> int:
    return unit.registers * 3 // 4 // STREAMS


@dataclass(frozen=True)
class InnerStrip(Strip):
    """A sum's products are added in the same order for any `rows`, column and strides of `b`."""

    source: Source

    def multiply(self, x: StripArguments) -> None:
        dot, dtype = self.dot, self.source.dtype
        span, starts = dot.lanes * dot.group, self.corrections(x)
        whole = select(x.b_k_stride == dtype.itemsize, x.depth // span * span, 0)
        spacing, ahead = ceil_div(x.columns, STREAMS), x.hints.stream_ahead
        for first in loop(0, spacing):
            js = [first + spacing * stream for stream in range(STREAMS)]
            # Past the edge, the last column stands in.
            columns = [x.b + minimum(j, x.columns - 1) * x.b_column_stride for j in js]
            sums = [[Variable(constant(0, dot.lane, dot.lanes)) for _ in columns] for _ in starts]
            for k in loop(0, whole, span):
                places = [column + k * dtype.itemsize for column in columns]
                for place in places:
                    prefetch(place + ahead, level=1)
                self._add(x, k, sums, places, lambda place: load(place, raw_type(dtype), span))
            for k in loop(whole, x.depth, span):
                places = [column + k * x.b_k_stride for column in columns]
                rest = functools.partial(
                    read, stride=x.b_k_stride, dtype=dtype, lanes=span, count=x.depth - k
                )
                self._add(x, k, sums, places, rest)
            results = [
                totals([s.value for s in row]) + start for row, start in zip(sums, starts, strict=True)
            ]
            for stream, j in enumerate(js):
                with when(j < x.columns, likely=True):
                    self.store_whole(
                        x, [(self.sum_at(x, i, j), s.lane(stream)) for i, s in enumerate(results)]
                    )

    def _add(
        self,
        x: StripArguments,
        k: Value,
        sums: list[list[Variable]],
        places: list[Value],
        fetch: Callable[[Value], Value],
    ) -> None:
        dot = self.dot
        a = [load(x.a + x.a_pitch * i + k * dot.a.itemsize, dot.lane, dot.lanes) for i in range(self.rows)]
        for column, place in enumerate(places):
            b = dot.b_words(from_raw(fetch(place), self.source.dtype), self.source.shift)
            for row, words in zip(sums, a, strict=True):
                row[column].value = dot.add_products(row[column].value, words, b)
