"""The kernels that select: one lists the best of each segment of a row, and the other merges lists.

A list holds values and their columns, best first. No two elements tie, since the lower column wins.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from numgemm.codegen.control import Variable, loop, repeat_while, when
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, constant, minimum, select
from numgemm.core.dtypes import BOOL, FLOAT32, FLOATS, INT32, INT64, NARROW_FLOATS, SIGNED, DType, integer
from numgemm.gpu.common.arguments import divide
from numgemm.gpu.common.kernel import WORD, GpuTarget, Kernel, Needs
from numgemm.gpu.common.runs import assign, load_element, store_element, values_of
from numgemm.gpu.common.teams import Team

_LOADS_IN_FLIGHT = 8
_NO_COLUMN = 2**31 - 1


class Lists(NamedTuple):
    """Addresses of `number` lists for each row, with room for `room` elements in each."""

    values: Any
    columns: Any
    lengths: Any
    number: Any
    room: Any

    def put(self, place: Value, value: Value, column: Value) -> None:
        store_element(self.values + place * value.dtype.itemsize, value)
        store_element(self.columns + place * WORD, column)


class Progress(NamedTuple):
    """The best of the blocks so far: a list for each row, with room for `kept`."""

    values: Any
    columns: Any
    length: Any
    kept: Any
    largest: Any


class Scores(NamedTuple):
    """A block of the product. Another block covers its first `seen` columns."""

    address: Any
    pitch: Any
    width: Any
    first_column: Any
    seen: Any
    segment: Any


def read_words(gpu: GpuTarget, *kinds: Any) -> list[Any]:
    """Reads a named tuple of each kind from the words that start the parameter block."""
    words = (gpu.parameter(index * WORD) for index in range(_size(*kinds) // WORD))
    return [kind(*(next(words) for _ in kind._fields)) for kind in kinds]


def _size(*kinds: Any) -> int:
    return sum(len(kind._fields) for kind in kinds) * WORD


def rank_key(x: Value, largest: Value) -> Value:
    """An unsigned integer that is greater for a better value. NaN's is 0."""
    width = max(8 * x.dtype.itemsize, 32)
    signed, unsigned, sign = integer(width, True), integer(width, False), 1 << (width - 1)
    if x.dtype in FLOATS:
        x = cast(x, FLOAT32) if x.dtype in NARROW_FLOATS else x
        raw = select(x == 0.0, 0, x.view(signed))
        key = (raw ^ ((raw >> (width - 1)) | sign)).view(unsigned)
    else:
        key = cast(x, signed).view(unsigned) ^ sign if x.dtype in SIGNED else cast(x, unsigned)
    key ^= select(largest != 0, constant(0, unsigned), -1)
    return select(x == x, key, 0) if x.is_float else key


def _beats(x: Sequence[Value], y: Sequence[Value]) -> Value:
    """Each is a key and a column."""
    return (x[0] > y[0]) | ((x[0] == y[0]) & (x[1] < y[1]))


def _chosen(condition: Value, x: Sequence[Value], y: Sequence[Value]) -> list[Value]:
    return [select(condition, *pair) for pair in zip(x, y, strict=True)]


@dataclass(frozen=True)
class _RankingKernel(Kernel):
    dtype: DType
    threads: int


class ShortlistKernel(_RankingKernel):
    """A group takes a segment. Each thread offers its best element, and only the winner looks again.

    The list ends at the first that the earlier blocks keep out, so most segments are read just once.
    """

    @property
    def needs(self) -> Needs:
        return Needs(self.threads, _size(Lists, Progress, Scores), local_bytes=2 * WORD * self.threads)

    def emit(self, gpu: GpuTarget) -> None:
        lists, progress, scores = read_words(gpu, Lists, Progress, Scores)
        dtype, team = self.dtype, Team(gpu, constant(self.threads, INT32), constant(1, INT32))
        row, segment = divide(gpu.group(), lists.number)
        first = scores.seen + segment * scores.segment
        line = scores.address + row * scores.pitch + first * dtype.itemsize
        length = cast(minimum(scores.width - first, scores.segment), INT32)

        def element(column: Value) -> Value:
            return load_element(line + cast(column, INT64) * dtype.itemsize, dtype)

        none = [constant(0, integer(max(8 * dtype.itemsize, 32), False)), constant(_NO_COLUMN, INT32)]
        is_full, bar = progress.length == progress.kept, [Variable(none[0]), Variable(0)]
        with when(is_full):
            last = (row + 1) * progress.kept - 1
            worst = rank_key(load_element(progress.values + last * dtype.itemsize, dtype), progress.largest)
            assign(bar, (worst, load_element(progress.columns + last * WORD, INT64)))
        offer, taken = [Variable(x) for x in none], [Variable(~none[0]), Variable(constant(-1, INT32))]
        must_look, goes_on, count = (
            Variable(constant(True, BOOL)),
            Variable(constant(True, BOOL)),
            Variable(0),
        )
        with repeat_while(lambda: goes_on.value):
            with when(must_look.value):
                assign(offer, none)
                for start in loop(gpu.thread(), length, self.threads * _LOADS_IN_FLIGHT):
                    columns = [start + i * self.threads for i in range(_LOADS_IN_FLIGHT)]
                    for column, x in [(at, element(minimum(at, length - 1))) for at in columns]:
                        found, best = (rank_key(x, progress.largest), column), values_of(offer)
                        is_left = (column < length) & _beats(values_of(taken), found)
                        assign(offer, _chosen(is_left & _beats(found, best), found, best))
            key, column = team.fold(values_of(offer), lambda x, y: _chosen(_beats(x, y), x, y))
            in_row = scores.first_column + first + cast(column, INT64)
            enters = (column != _NO_COLUMN) & (~is_full | _beats((key, in_row), values_of(bar)))
            must_look.value = enters & (column == offer[1].value)
            with when(must_look.value):
                place = gpu.group() * lists.room + count.value
                lists.put(place, element(column), in_row)
            assign(taken, (key, column))
            count.value += cast(enters, INT64)
            goes_on.value = enters & (count.value < lists.room)
        with when(gpu.thread() == 0):
            store_element(lists.lengths + gpu.group() * WORD, count.value)


class Merge(NamedTuple):
    rows: Any
    fan: Any  # the lists that become one
    span: Any  # the threads for each new list: one for each place in those lists, and in the earlier best


class MergeKernel(_RankingKernel):
    """A thread takes one element, whose new place is the number that beat it in all of the lists."""

    @property
    def needs(self) -> Needs:
        return Needs(self.threads, _size(Lists, Progress, Lists, Merge))

    def emit(self, gpu: GpuTarget) -> None:
        merged, progress, lists, merge = read_words(gpu, Lists, Progress, Lists, Merge)
        size = self.dtype.itemsize
        target, index = divide(gpu.group() * self.threads + cast(gpu.thread(), INT64), merge.span)
        row, bundle = divide(target, merged.number)
        first, fan = (
            row * lists.number + bundle * merge.fan,
            minimum(lists.number - bundle * merge.fan, merge.fan),
        )

        def source(which: Value) -> list[Value]:
            """The addresses and length of a list. The earlier best come after the bundle's own."""
            own, start = (first + which) * lists.room, row * progress.kept
            length = load_element(lists.lengths + (first + minimum(which, fan - 1)) * WORD, INT64)
            earlier = progress.values + start * size, progress.columns + start * WORD, progress.length
            return _chosen(
                which < fan, (lists.values + own * size, lists.columns + own * WORD, length), earlier
            )

        def entry(addresses: Sequence[Value], place: Value) -> tuple[Value, list[Value]]:
            value = load_element(addresses[0] + place * size, self.dtype)
            return value, [
                rank_key(value, progress.largest),
                load_element(addresses[1] + place * WORD, INT64),
            ]

        with when(row < merge.rows):
            with when(index == 0):
                total = Variable(0)
                for which in loop(0, fan):
                    total.value += source(which)[2]
                store_element(merged.lengths + target * WORD, minimum(total.value, merged.room))
            own = minimum(index // lists.room, fan)
            (*addresses, length), place = source(own), index - own * lists.room
            with when(place < length):
                (value, mine), rank, turn = entry(addresses, place), Variable(place), Variable(0)
                with repeat_while(lambda: (turn.value <= fan) & (rank.value < merged.room)):
                    # From both ends, where a sorted row has the lists that end the count.
                    other = select((turn.value & 1) == 0, fan - (turn.value >> 1), turn.value >> 1)
                    *theirs, count = source(other)
                    low, high = Variable(0), Variable(select(other == own, 0, count))
                    with repeat_while(lambda: low.value < high.value):
                        middle = (low.value + high.value) >> 1
                        is_beaten = _beats(entry(theirs, middle)[1], mine)
                        assign((low, high), _chosen(is_beaten, (middle + 1, high.value), (low.value, middle)))
                    rank.value += low.value
                    turn.value += 1
                with when(rank.value < merged.room):
                    merged.put(target * merged.room + rank.value, value, mine[1])
