"""The best entries of a row so far, as a heap that lies in the row's own values and columns.

An entry is a key and a tag. The key is a signed integer as wide as the value, and grows as the value gets
better. The tag is twice the column, plus a float's sign bit, since both zeros have the key 0.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from numgemm.codegen.control import Variable, load, loop, repeat_while, store, when
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Operand, Value, constant, minimum, select
from numgemm.core.dtypes import ELEMENTS, FLOATS, INT64, SIGNED, DType, integer, value_range
from numgemm.cpu.runtime.job import WORD

_VACANT = 2**63 - 1  # the tag of a place that no column has taken yet


class Entry(NamedTuple):
    key: Value
    tag: Value

    def is_worse_than(self, other: Entry) -> Value:
        return (self.key < other.key) | ((self.key == other.key) & (self.tag > other.tag))

    @property
    def is_vacant(self) -> Value:
        return self.tag == _VACANT


class Ranking:
    """Turns values, given as signed integers of their bits, into entries and back."""

    def __init__(self, dtype: DType, largest: Value) -> None:
        self.dtype, self.bits = dtype, integer(8 * dtype.itemsize, signed=True)
        self.least, self.greatest = value_range(self.bits)
        self.reverses = cast(select(largest != 0, 0, -1), self.bits)
        # What turns an integer's bits into its key.
        self.flips = self.reverses ^ (0 if dtype in SIGNED else self.least)

    def _bits_of(self, number: float) -> int:
        return int(np.array(number, self.dtype).view(self.bits))

    def entry(self, bits: Value, column: Value) -> Entry:
        if self.dtype not in FLOATS:
            return Entry(bits ^ self.flips, column * 2)
        size = bits & self.greatest
        key = select((bits ^ self.reverses) < 0, -size, size)
        return Entry(
            select(size > ELEMENTS[self.dtype].last_number, self.least, key),
            column * 2 + cast(bits < 0, INT64),
        )

    def value(self, entry: Entry) -> Value:
        if self.dtype not in FLOATS:
            return entry.key ^ self.flips
        size = select(entry.key == self.least, self._bits_of(np.nan), abs(entry.key))
        return size | cast(entry.tag, self.bits) << 8 * self.dtype.itemsize - 1


class Heap:
    """Its first entry is its worst."""

    def __init__(self, ranking: Ranking, keys: Value, tags: Value, size: Value) -> None:
        self.ranking, self.keys, self.tags, self.size = ranking, keys, tags, size

    def __getitem__(self, place: Operand) -> Entry:
        bits = self.ranking.bits
        return Entry(load(self.keys + place * bits.itemsize, bits), load(self.tags + place * WORD, INT64))

    def __setitem__(self, place: Operand, entry: Entry) -> None:
        store(self.keys + place * self.ranking.bits.itemsize, entry.key)
        store(self.tags + place * WORD, entry.tag)

    def vacancy(self) -> Entry:
        return Entry(constant(self.ranking.least, self.ranking.bits), constant(_VACANT))

    def clear(self) -> None:
        for place in loop(0, self.size):
            self[place] = self.vacancy()

    def offer(self, entry: Entry) -> None:
        with when(self[0].is_worse_than(entry)):
            self._replace_worst(entry, self.size)

    def write_result(self, place: Operand, entry: Entry) -> None:
        self[place] = Entry(self.ranking.value(entry), entry.tag >> 1)

    def finish(self) -> None:
        """Leaves values and columns, best first."""
        for done in loop(1, self.size):
            left = self.size - done
            last = self[left]
            self.write_result(left, self[0])
            self._replace_worst(last, left)
        self.write_result(0, self[0])

    def _replace_worst(self, entry: Entry, size: Value) -> None:
        hole, child = Variable(0), Variable(0)

        def has_worse_child() -> Value:
            left, right = (minimum(2 * hole.value + side, size - 1) for side in (1, 2))
            # Arithmetic, since a branch here could never be predicted.
            child.value = left + cast(self[right].is_worse_than(self[left]), INT64)
            return (2 * hole.value + 1 < size) & self[child.value].is_worse_than(entry)

        with repeat_while(has_worse_child):
            self[hole.value] = self[child.value]
            hole.value = child.value
        self[hole.value] = entry
