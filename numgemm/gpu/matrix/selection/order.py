"""A value becomes a score, which is greater if it is better, and with its column an entry.

An entry is a uint64 that is likewise greater: the score's key, a set bit, the column, and a zero's sign.
Without that bit it stands for an empty place.
"""

from __future__ import annotations

from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, constant, maximum, select
from numgemm.core.dtypes import FLOAT32, FLOATS, INT32, SIGNED, UINT32, UINT64, DType
from numgemm.gpu.portable.ranking import rank_key

MOST_COLUMNS = 2**30

_SIGN = 1 << 31
_LOWEST_FLOAT = 0x007F_FFFF  # the key of minus infinity


def is_empty(entry: Value) -> Value:
    return cast(entry, UINT32) < _SIGN


def empty_below(entry: Value) -> Value:
    """The lowest empty place that only entries with at least this one's score beat."""
    return entry >> 32 << 32


class Order:
    def __init__(self, dtype: DType, largest: Value) -> None:
        self.dtype, self._largest = dtype, largest
        self._sign = select(largest != 0, constant(1, FLOAT32), -1)

    def score(self, value: Value) -> Value:
        return cast(value, FLOAT32) * self._sign if self.dtype in FLOATS else rank_key(value, self._largest)

    def entry(self, score: Value, column: Value) -> Value:
        low = ~column.view(UINT32) << 1
        if score.is_float:
            low |= score.view(UINT32) >> 31
        return cast(rank_key(score, constant(1)), UINT64) << 32 | cast(low, UINT64)

    def column(self, entry: Value) -> Value:
        return (~cast(entry, UINT32) >> 1).view(INT32)

    def _score_of(self, key: Value) -> Value:
        return select(key >= _SIGN, key ^ _SIGN, ~key).view(FLOAT32) if self.dtype in FLOATS else key

    def value(self, entry: Value) -> Value:
        score = self._score_of(cast(entry >> 32, UINT32))
        if score.is_float:
            signed = (score.view(UINT32) | cast(entry, UINT32) << 31).view(FLOAT32)
            return cast(signed * self._sign, self.dtype)
        raw = score ^ select(self._largest != 0, constant(0, UINT32), -1)
        return cast((raw ^ _SIGN).view(INT32) if self.dtype in SIGNED else raw, self.dtype)

    def least(self, bar: Value, first: Value) -> tuple[Value, Value]:
        """The lowest score that may beat `bar` from column `first` on, and whether NaN may too."""
        key = cast(bar >> 32, UINT32)
        key = maximum(key + cast(self.column(bar) < first, UINT32), key)  # later columns lose a tie
        return self._score_of(maximum(key, _LOWEST_FLOAT) if self.dtype in FLOATS else key), key == 0
