"""The best entries of a row so far, which lie in the row's own values and columns until they are final.

An entry is a key and a tag. The key is a signed integer as wide as the value, and grows as the value gets
better. The tag is twice the column, plus a float's sign bit, since both zeros have the key 0.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from numgemm.codegen.control import Variable, branch, choose, load, loop, repeat_while, store, when
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, ValueLike, constant, maximum, minimum, select, shuffle
from numgemm.core.dtypes import BOOL, ELEMENTS, FLOATS, INT32, INT64, SIGNED, DType, integer, value_range
from numgemm.core.strides import round_up
from numgemm.cpu.machine.native import stack
from numgemm.cpu.machine.vectors import count_bits, lane_bits, lanes_below, read, write
from numgemm.cpu.runtime.job import WORD

RUNGS = 16
# Counting sorts a heap of so many entries sooner than sinking does, or of half as many with 64-bit keys.
_MOST_COUNTED, _COUNTED_AT_ONCE = 1024, 32

_VACANT = 2**63 - 1  # the tag of a place that no column has taken yet


class Entry(NamedTuple):
    key: Value
    tag: Value

    def is_worse_than(self, other: Entry) -> Value:
        return (self.key < other.key) | ((self.key == other.key) & (self.tag > other.tag))

    @property
    def is_vacant(self) -> Value:
        return self.tag == _VACANT


def _either(condition: Value, x: Entry, y: Entry) -> Entry:
    return Entry(select(condition, x.key, y.key), select(condition, x.tag, y.tag))


class Ranking:
    """Turns values, given as signed integers of their bits, into entries and back."""

    def __init__(self, dtype: DType, largest: bool) -> None:
        self.dtype, self.bits = dtype, integer(8 * dtype.itemsize, signed=True)
        self.least, self.greatest = value_range(self.bits)
        # The bits to flip in a value, so that the greater is the better. An integer is then its own key.
        if dtype in FLOATS:
            self.flips = 0 if largest else self.least
        else:
            self.flips = (0 if largest else -1) ^ (0 if dtype in SIGNED else self.least)

    def entry(self, bits: Value, column: Value) -> Entry:
        if self.dtype not in FLOATS:
            return Entry(bits ^ self.flips, column * 2)
        size = bits & self.greatest
        key = select((bits ^ self.flips) < 0, -size, size)
        return Entry(
            select(size > ELEMENTS[self.dtype].last_number, self.least, key),
            column * 2 + cast(bits < 0, INT64),
        )

    def value(self, entry: Entry) -> Value:
        if self.dtype not in FLOATS:
            return entry.key ^ self.flips
        nan = int(np.array(np.nan, self.dtype).view(self.bits))
        size = select(entry.key == self.least, nan, abs(entry.key))
        return size | cast(entry.tag, self.bits) << 8 * self.dtype.itemsize - 1

    def result(self, entry: Entry) -> Entry:
        """The value and the column."""
        return Entry(self.value(entry), entry.tag >> 1)


class Shortlist(ABC):
    """`size` keys and tags in memory, which hold nothing yet if it `is_new`."""

    def __init__(self, ranking: Ranking, keys: Value, tags: Value, size: Value, is_new: Value) -> None:
        self.ranking, self.keys, self.tags, self.size, self.is_new = ranking, keys, tags, size, is_new
        self.vacancy = Entry(constant(ranking.least, ranking.bits), constant(_VACANT))

    def __getitem__(self, place: ValueLike) -> Entry:
        bits = self.ranking.bits
        return Entry(load(self.keys + place * bits.itemsize, bits), load(self.tags + place * WORD, INT64))

    def __setitem__(self, place: ValueLike, entry: Entry) -> None:
        store(self.keys + place * self.ranking.bits.itemsize, entry.key)
        store(self.tags + place * WORD, entry.tag)

    def stored(self, place: ValueLike) -> Entry:
        return _either(self.is_new, self.vacancy, self[place])

    @abstractmethod
    def worst(self) -> Entry:
        """The entry to beat. While the list is open, it may be an earlier and so a worse one."""

    @abstractmethod
    def open(self) -> None: ...

    @abstractmethod
    def offer(self, entry: Entry) -> None: ...

    @abstractmethod
    def close(self, is_final: Value) -> None:
        """A final one holds values and columns, best first."""


class Ladder(Shortlist):
    """At most `RUNGS` entries, in order. While it is open they are vectors, so an offer takes no branch.

    Offers come in the order of their columns, so one that ties goes below, and no tags are compared.
    """

    def worst(self) -> Entry:
        return self.stored(self.size - 1)

    def open(self) -> None:
        self._rungs = [Variable(x.splat(RUNGS)) for x in self.vacancy]
        self._filled = Variable(0)
        with when(~self.is_new):
            for rungs, address, dtype in zip(
                self._rungs, (self.keys, self.tags), (self.ranking.bits, INT64), strict=True
            ):
                rungs.value = read(address, dtype.itemsize, dtype, RUNGS, self.size).view(dtype)
            self._filled.value = self.size - count_bits(lane_bits(self._rungs[1].value == _VACANT))

    def offer(self, entry: Entry) -> None:
        old, filled = Entry(*(rungs.value for rungs in self._rungs)), self._filled.value
        # The entry itself stands above the first rung.
        above = Entry(
            *(shuffle(x, [RUNGS, *range(RUNGS - 1)], y.splat(RUNGS)) for x, y in zip(old, entry, strict=True))
        )
        stays = (old.key >= entry.key) & lanes_below(filled, RUNGS)
        follows = (above.key >= entry.key) & lanes_below(filled + 1, RUNGS)
        self._rungs[0].value, self._rungs[1].value = _either(stays, old, _either(follows, entry, above))
        self._filled.value = filled + 1

    def close(self, is_final: Value) -> None:
        entries = Entry(*(rungs.value for rungs in self._rungs))
        for address, x in zip(
            (self.keys, self.tags), _either(is_final, self.ranking.result(entries), entries), strict=True
        ):
            write(address, x.dtype.itemsize, x, self.size)


class Heap(Shortlist):
    """Its first entry is its worst. It fills from its end, where entries have least far to sink."""

    def worst(self) -> Entry:
        return self.stored(0)

    def open(self) -> None:
        with when(self.is_new):
            for place in loop(0, self.size):
                self[place] = self.vacancy
        self._vacant = vacant = Variable(select(self.is_new, self.size, 0))
        self.is_new = constant(False, BOOL)
        with repeat_while(
            lambda: (vacant.value < self.size) & self[minimum(vacant.value, self.size - 1)].is_vacant
        ):
            vacant.value += 1

    def offer(self, entry: Entry) -> None:
        with when(self[0].is_worse_than(entry)):
            self._vacant.value = maximum(self._vacant.value - 1, 0)
            self._sink(entry, self._vacant.value, self.size)

    def close(self, is_final: Value) -> None:
        with when(is_final):
            most = _MOST_COUNTED // (1 + (self.ranking.bits == INT64))
            branch(self.size <= most, self._sort_by_counting, self._sort_by_sinking)
            for place in loop(0, self.size):
                self[place] = self.ranking.result(self[place])

    def _sort_by_sinking(self) -> None:
        for done in loop(1, self.size):
            left = self.size - done
            last, self[left] = self[left], self[0]
            self._sink(last, constant(0), left)

    def _sort_by_counting(self) -> None:
        """An entry goes after all that have a greater key, which vectors count without a branch."""
        bits, size = self.ranking.bits, self.size
        keys, tags = (stack(_MOST_COUNTED * x) for x in (bits.itemsize, WORD))
        ranks, taken = (stack(_MOST_COUNTED * INT32.itemsize) for _ in range(2))
        old = Heap(self.ranking, keys, tags, size, self.is_new)
        for place in loop(0, size):
            old[place] = self[place]
        for place in loop(size, round_up(size, _COUNTED_AT_ONCE)):
            old[place] = self.vacancy
        for first in loop(0, size, _COUNTED_AT_ONCE):
            own = load(keys + first * bits.itemsize, bits, _COUNTED_AT_ONCE)
            greater = Variable(constant(0, INT32, _COUNTED_AT_ONCE))
            store(taken + first * INT32.itemsize, greater.value)
            for other in loop(0, size):
                greater.value = select(old[other].key > own, greater.value + 1, greater.value)
            store(ranks + first * INT32.itemsize, greater.value)
        for place in loop(0, size):
            rank = cast(load(ranks + place * INT32.itemsize, INT32), INT64)
            equals = load(counter := taken + rank * INT32.itemsize, INT32)
            store(counter, equals + 1)
            self._insert(old[place], rank, rank + cast(equals, INT64))

    def _insert(self, entry: Entry, first: Value, end: Value) -> None:
        """Among the entries from `first` to `end`, which have its key."""
        hole = Variable(end)
        with repeat_while(
            lambda: (hole.value > first) & (self[maximum(hole.value - 1, first)].tag > entry.tag)
        ):
            self[hole.value] = self[hole.value - 1]
            hole.value -= 1
        self[hole.value] = entry

    def _sink(self, entry: Entry, place: Value, size: Value) -> None:
        hole, child = Variable(place), Variable(0)

        def has_worse_of_two() -> Value:
            left, right = (self[2 * hole.value + side] for side in (1, 2))
            # Arithmetic, since a branch here could never be predicted.
            child.value = 2 * hole.value + 1 + cast(right.key < left.key, INT64)
            with when(right.key == left.key, likely=False):
                child.value += cast(right.tag > left.tag, INT64)
            return self[child.value].is_worse_than(entry)

        def rise() -> None:
            self[hole.value] = self[child.value]
            hole.value = child.value

        with repeat_while(
            lambda: choose(2 * hole.value + 2 < size, has_worse_of_two, lambda: constant(False, BOOL))
        ):
            rise()
        child.value = size - 1
        with when((2 * hole.value + 2 == size) & self[child.value].is_worse_than(entry)):
            rise()
        self[hole.value] = entry
