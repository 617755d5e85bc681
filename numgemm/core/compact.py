"""Compact weights: blocks along K that hold their own scales, and values of any width up to 6 bits.

A compact matrix is panels of `PANEL` columns, each of which runs down the whole of K, block by block.
In a block, each of these holds one element for every column before the next one starts:

- the float16 units: of the scale, and then of the offset;
- for each group, the bytes of its multipliers. A term is its unit times its multiplier;
- for each `STEP` of K, the 32-bit words of each plane.

A code is the bits of all the planes, the first lowest. A step has eight quads of four neighbouring codes.
A plane of `w` bits has `w` words, whose byte i holds code i of `8 / w` quads, the earliest lowest.
This layout is the same on every processor, and pickles hold it.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from numgemm.core.dtypes import FLOAT16, FLOAT32, INT4, INT8, UINT4, DType

PANEL, STEP, QUADS = 16, 32, 8
LONG_BLOCK = 256


class Bits(NamedTuple):
    """Where one plane has its bits of a quad's codes."""

    word: int  # of the step
    shift: int  # in each of its bytes
    width: int
    place: int  # in a code

    @property
    def mask(self) -> int:
        return ((1 << self.width) - 1) * 0x01010101


class Compact(NamedTuple):
    """A weight is `(code - bias) * scale + offset`. With a table, its entry takes the place of the code."""

    name: str
    dtype: DType  # which holds the values, once they are decoded
    planes: tuple[int, ...]
    bias: int = 0
    table: tuple[int, ...] = ()
    group_size: int = 32
    terms: int = 1  # 2 with an offset
    multiplier_bits: int = (
        0  # 8 are signed, and 4 unsigned, the scale's lower. With none, a block is one group
    )

    @property
    def length(self) -> int:
        """Of a block, along K."""
        return LONG_BLOCK if self.multiplier_bits else STEP

    @property
    def term_type(self) -> DType:
        """It holds every scale and offset exactly."""
        return FLOAT32 if self.multiplier_bits else FLOAT16

    @property
    def value_range(self) -> tuple[int, int]:
        return -self.bias, (255 if self.table else (1 << sum(self.planes)) - 1) - self.bias

    @property
    def multiplier_bytes(self) -> int:
        """Of one column's group."""
        return self.terms * self.multiplier_bits // 8

    @property
    def multipliers_offset(self) -> int:
        return PANEL * self.terms * FLOAT16.itemsize

    @property
    def words_offset(self) -> int:
        return self.multipliers_offset + PANEL * self.multiplier_bytes * self.length // self.group_size

    @property
    def step_bytes(self) -> int:
        return PANEL * 4 * sum(self.planes)

    @property
    def block_bytes(self) -> int:
        return self.words_offset + self.length // STEP * self.step_bytes

    def column_bytes(self, k: int) -> int:
        return k // self.length * (self.block_bytes // PANEL)

    def bits_of(self, quad: int) -> Iterator[Bits]:
        place = 0
        for width in self.planes:
            yield Bits(place + quad * width // 8, quad * width % 8, width, place)
            place += width


_IQ4 = tuple(x + 128 for x in (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))

COMPACT = {
    x.name: x
    for x in (
        Compact("Q2_K", UINT4, (2,), group_size=16, terms=2, multiplier_bits=4),
        Compact("Q3_K", INT4, (2, 1), bias=4, group_size=16, multiplier_bits=8),
        Compact("Q4_0", INT4, (4,), bias=8),
        Compact("Q4_1", UINT4, (4,), terms=2),
        Compact("Q4_K", UINT4, (4,), terms=2, multiplier_bits=8),
        Compact("Q5_0", INT8, (4, 1), bias=16),
        Compact("Q5_1", INT8, (4, 1), terms=2),
        Compact("Q5_K", INT8, (4, 1), terms=2, multiplier_bits=8),
        Compact("Q6_K", INT8, (4, 2), bias=32, group_size=16, multiplier_bits=8),
        Compact("IQ4_NL", INT8, (4,), bias=128, table=_IQ4),
        Compact("IQ4_XS", INT8, (4,), bias=128, table=_IQ4, multiplier_bits=8),
    )
}
