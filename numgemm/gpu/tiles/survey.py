"""A bool mask's survey, from which attention's groups learn which steps of keys they can skip.

For each tile of rows, a chart has two lines of bits, with one for each key: whether some row sees it, and
whether the mask hides it from some row. Matrices that share a mask share its chart, so the mask is read once.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from numgemm.codegen.control import Variable, loop, repeat_while, when
from numgemm.codegen.convert import cast
from numgemm.codegen.maths.floats import clamp
from numgemm.codegen.values import Value, constant, minimum, select
from numgemm.core.dtypes import BOOL, INT32, INT64, UINT8, UINT16, UINT32, integer
from numgemm.core.problems import MASK, NUMBER_BYTES, AttentionForm
from numgemm.core.strides import ceil_div, round_up
from numgemm.gpu.common.arguments import COLUMNS, ROWS, Arguments, Block, divide
from numgemm.gpu.common.kernel import WORD, GpuTarget, Kernel, Needs, spills_easily
from numgemm.gpu.common.runs import (
    Runs,
    assign,
    from_words,
    load_element,
    store_element,
    values_of,
    word_cells,
)
from numgemm.gpu.common.teams import Team
from numgemm.gpu.tiles.heads import HEADS, AttentionFields, HeadRows

# The chart's slot, before the scratch. The stride of its columns leads from one line of bits to the other.
CHART = -2

_RUN, _RUNS = 16, 16  # the keys of a thread, and the runs of a group
_MEMBERS = 4  # the threads that share a run's rows
_AHEAD = 4  # the rows that each loads together

GROUP_KEYS = _RUN * _RUNS  # to a multiple of which a chart's lines are padded


def _bits(words: Sequence[Value]) -> Value:
    """A bit for each byte of the words, which is set if the byte is not 0."""
    flags = [cast(x, UINT32) << index for index, x in enumerate(from_words(words, BOOL))]
    return functools.reduce(operator.or_, flags)


def _has_zero_byte(words: Sequence[Value]) -> Value:
    return functools.reduce(operator.or_, [(x - 0x01010101) & ~x for x in words]) & 0x80808080 != 0


@dataclass(frozen=True)
class SurveyKernel(Kernel):
    """The slots are attention's up to the mask, the chart and a scratch. The last field is a tile's rows."""

    is_windowed: bool

    @property
    def form(self) -> AttentionForm:
        return AttentionForm(has_mask=True, is_windowed=self.is_windowed)

    @property
    def block(self) -> Block:
        return Block(MASK + 3, len(AttentionFields._fields) + 1)

    @property
    def needs(self) -> Needs:
        size, threads = self.block.size([]) + self.form.numbers * NUMBER_BYTES, _RUNS * _MEMBERS
        return Needs(threads, size, (), threads * WORD, starts_early=True)

    def emit(self, gpu: GpuTarget) -> None:
        arguments, (member, run) = Arguments(gpu, self.block), divide(gpu.thread(), _RUNS)
        rows = HeadRows(arguments, [UINT8.name] * self.block.slots, self.form, arguments.fields()[-1])
        rest, across = divide(gpu.group(), ceil_div(rows.fields.n, GROUP_KEYS))
        rows.place(*divide(rest, rows.tiles), side=1)
        key = rows.origin + across * GROUP_KEYS + cast(run * _RUN, INT64)
        wanted = (constant(1, UINT32) << cast(clamp(rows.stop - key, 0, _RUN), UINT32)) - 1
        # Attention must not start early, or its groups pile up on the multiprocessors that are free first.
        gpu.await_earlier_kernels()

        found = Variable(constant(0, UINT32))
        with when(wanted != 0):
            ahead = _AHEAD // 2 if spills_easily(gpu.warp) else _AHEAD
            by_any, by_all = self._read(rows, key, cast(member, INT64), ahead)
            found.value = by_any & wanted | ~by_all << _RUN
        both = Team(gpu, constant(_MEMBERS, INT32), constant(_RUNS, INT32)).fold(
            [found.value], lambda x, y: [x[0] | y[0]]
        )[0]
        with when(member == 0):
            for line, bits in enumerate((both, both >> _RUN)):
                store_element(Chart(rows, _RUN).address(key, line), cast(bits, UINT16))

    def _read(self, rows: HeadRows, key: Value, member: Value, ahead: int) -> tuple[Value, Value]:
        """The keys that any of this thread's rows sees, and some that all do. It skips repeated rows."""
        by_any, by_all = word_cells(BOOL, _RUN), word_cells(BOOL, _RUN)
        assign(by_all, [constant(2**32 - 1, UINT32)] * len(by_all))
        first, count = rows.query_and_head(rows.top)[0], cast(minimum(rows.fields.n - key, _RUN), INT32)
        last = select(rows.arguments.stride(MASK, ROWS) == 0, first, rows.last_query())
        heads = select(rows.arguments.stride(MASK, HEADS) == 0, 1, rows.arguments.size(HEADS))

        def is_open() -> Value:
            """Once every key is seen and one is hidden, no further row changes what attention does."""
            return _has_zero_byte(values_of(by_any)) | ~_has_zero_byte(values_of(by_all))

        for head in loop(0, heads):
            query = Variable(first + member)
            with repeat_while(lambda query=query: (query.value <= last) & is_open()):  # type: ignore[misc]
                queries = [minimum(query.value + i * _MEMBERS, last) for i in range(ahead)]
                words = Runs(queries, key, count, _RUN).load(rows.line(MASK, constant(0), head), BOOL)
                for index, word in enumerate(words):
                    by_any[index % len(by_any)].value |= word
                    by_all[index % len(by_all)].value &= word
                query.value += ahead * _MEMBERS
        return _bits(values_of(by_any)), _bits(values_of(by_all))


def line_bytes(n: int) -> int:
    return round_up(n, GROUP_KEYS) // 8


def _in_register(x: Value) -> Callable[[], Value]:
    return lambda: x


class Chart:
    """A group's view of it. Its bits start at the origin of the tile's steps, which have `side` keys."""

    def __init__(
        self, rows: HeadRows, side: int, keep: Callable[[Value], Callable[[], Value]] = _in_register
    ) -> None:
        self._rows, self._side, self._slot = rows, side, CHART % len(rows.types)
        self._pitch = rows.arguments.stride(self._slot, ROWS)
        self._start = keep(rows.addresses[self._slot] + cast(rows.turn, INT64) * self._pitch)
        self._origin = keep(rows.origin) if rows.form.is_windowed else _in_register(rows.origin)

    @property
    def exists(self) -> Value:
        return self._pitch != 0

    def address(self, key: Value, line: int) -> Value:
        return (
            self._start()
            + cast(key - self._origin() >> 3, INT64)
            + self._rows.arguments.stride(self._slot, COLUMNS) * line
        )

    def _bits(self, key: Value, line: int) -> Value:
        return load_element(self.address(key, line), integer(self._side, signed=False))

    def seen(self, key: Value) -> Value:
        """The bits of the step's keys that some row sees. Past the group's last key there are none."""
        bits = Variable(constant(0, integer(self._side, signed=False)))
        with when(key < self._rows.stop):
            bits.value = self._bits(key, 0)
        return bits.value

    def needs_mask(self, key: Value) -> Value:
        return self._bits(key, 1) != 0
