"""The code for a `Decoding`, whose terms are read once and then applied to many elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from numgemm.codegen.convert import cast
from numgemm.codegen.evaluate import Reader, evaluate
from numgemm.codegen.target import current
from numgemm.codegen.values import Value, constant, multiply_add, select, vector_of
from numgemm.core.decoding import Decoding
from numgemm.core.dtypes import FLOAT4, FLOAT32, INTEGERS, UINT8, DType


class Decoder(NamedTuple):
    zero_point: Value | None = None
    scale: Value | None = None
    offset: Value | None = None

    @staticmethod
    def read(decoding: Decoding, load: Reader, number: Reader) -> Decoder:
        return Decoder(*(evaluate(term, load, number) if term else None for term in decoding))

    def __call__(self, x: Value, excess: float = 0.0) -> Value:
        """Beside a zero point, `x` may be too large by a whole `excess`: both come off at once, exactly."""
        if self.zero_point is not None:
            x = x - (self.zero_point + excess if excess else self.zero_point)
        if self.scale is None:
            return x if self.offset is None else self.offset
        return x * self.scale if self.offset is None else multiply_add(x, self.scale, self.offset)


def look_up(codes: Value, table: Sequence[int]) -> Value:
    """The entry of 16 that each byte of a vector names."""
    entries = vector_of([table[i % 16] for i in range(codes.lanes)], UINT8)
    if (found := current().fast("look_up", codes, entries)) is not None:
        return found
    choices = [constant(x, UINT8, codes.lanes) for x in table]
    for bit in (1, 2, 4, 8):
        choices = [select(codes & bit != 0, y, x) for x, y in zip(choices[::2], choices[1::2], strict=True)]
    return choices[0]


def as_factor(x: Value, dtype: DType) -> Value:
    """An element in the type that multiplies it. As an integer, a 4-bit float is its number of halves."""
    return cast(cast(x, FLOAT32) * 2 if x.dtype == FLOAT4 and dtype in INTEGERS else x, dtype)
