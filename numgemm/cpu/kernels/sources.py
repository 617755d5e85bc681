"""Reads `b`, however it is stored, as the vectors of words that a dot instruction takes.

The same code feeds the kernel directly, when few rows make `b` worth reading only once, and
fills the staging buffer when many rows reuse it.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from numgemm.codegen.control import load
from numgemm.codegen.convert import cast
from numgemm.codegen.decoding import Decoder, look_up
from numgemm.codegen.values import Value, constant, shuffle, vector_of
from numgemm.core.compact import Compact
from numgemm.core.decoding import PLAIN, Decoding
from numgemm.core.dtypes import (
    BFLOAT16,
    BOOL,
    BYTES,
    FLOAT4,
    FLOAT8S,
    FLOAT32,
    INT8,
    INT16,
    INT32,
    NIBBLES,
    SIGNED,
    UINT8,
    UINT32,
    DType,
    bits,
    integer,
    raw_type,
)
from numgemm.cpu.machine.dots import Dot
from numgemm.cpu.machine.native import pinned, target
from numgemm.cpu.machine.vectors import from_raw, interleave, part, prefetch, read
from numgemm.cpu.runtime.job import COLUMNS, Frame

# Gives vector v of word w in one step along K.
StepReader = Callable[[int, int], Value]

# Zen 3, 256 x 1024 x 1024: scaling sums and not weights costs 1% in groups of 128, and 15% in groups of 32.
_LONG_GROUP = 64

# In a float32 with one of these exponents, the nibble at that place of the last 16 bits counts in ones.
_NIBBLE_EXPONENTS = [(127 + 23 - 4 * place) << 23 for place in range(4)]

_FLOAT4_VALUES = np.arange(16, dtype=UINT8).view(FLOAT4).astype(FLOAT32)


class Source(NamedTuple):
    """A plain array with dense rows or, with `panel`, a run of panels `[K / group][panel][group]`.

    In a word of eight nibbles, byte i has element i in its low half and element i + 4 in its high one.
    """

    dtype: DType
    group: int = 1
    panel: int = 0
    shift: int = 0  # the dot's
    compact: Compact | None = None  # Then kernels of its own read it.

    @staticmethod
    def staged(dot: Dot) -> Source:
        return Source(dot.b, dot.group, dot.nr)

    def lies_as_staged(self, dot: Dot) -> bool:
        """Bytes of the other sign do too, since one instruction shifts them."""
        is_shifted = self.shift != 0 and self.dtype in BYTES
        return (self._replace(dtype=dot.b, shift=0) if is_shifted else self) == Source.staged(dot)

    def step(self, dot: Dot) -> int:
        """The elements along K that are read together."""
        return max(self.group, dot.group)

    def k_stride(self, given: Value) -> Value | int:
        return self.panel * bits(self.dtype) // 8 if self.panel else given

    def offset(self, column: int, column_stride: Value) -> Value | int:
        if not self.panel:
            return column * self.dtype.itemsize
        within = column % self.panel
        return column_stride * (column - within) + within * self.group * bits(self.dtype) // 8

    def words(
        self, dot: Dot, corner: Value, k_stride: Value | int, column_stride: Value, width: int
    ) -> StepReader:
        """One step of `width` columns from `corner`. Nothing is loaded until it is asked for."""
        lanes = dot.lanes

        @functools.cache
        def fetch(k: int, column: int, dtype: DType, count: int) -> Value:
            return load(corner + k_stride * k + self.offset(column, column_stride), dtype, count)

        if self.dtype in FLOAT8S and self.panel:  # two vectors at once fill the 16-bit lanes on the way
            pair = functools.cache(lambda i: cast(fetch(0, 2 * i * lanes, self.dtype, 2 * lanes), dot.b))
            return lambda _, v: part(pair(v // 2), v % 2, lanes)
        if self.group == 1:
            return interleaving(
                dot, self, width, lambda k, column, count: fetch(k, column, raw_type(self.dtype), count)
            )
        if self.dtype == FLOAT4 and dot.lane == FLOAT32:
            return lambda word, v: _as_float32(fetch(0, v * lanes, UINT32, lanes) >> 4 * _nibble(word))
        if self.has_nibbles and dot.lane == FLOAT32:
            raised = self.raised_words(dot, corner, column_stride)
            return lambda word, v: raised(word, v) - self.excess(word)

        @functools.cache
        def unsigned_nibbles(v: int) -> Value:
            stored = fetch(0, v * lanes, UINT32, lanes)
            if self.dtype not in SIGNED:
                return stored
            flipped = stored ^ 0x88888888
            return pinned(flipped)  # or LLVM flips each half

        def vector(word: int, v: int) -> Value:
            if self.group == dot.group:
                return dot.b_words(fetch(0, v * lanes, self.dtype, lanes * self.group), self.shift)
            if self.has_nibbles and dot.group == 4:
                return self._nibbles_as_bytes(unsigned_nibbles(v), word)
            if self.dtype == FLOAT4:
                quad, first = divmod(word * dot.group, 4)
                halves = self._nibbles_as_bytes(unsigned_nibbles(v), quad).view(INT8)
                chosen = [4 * lane + first + k for lane in range(lanes) for k in range(dot.group)]
                return cast(shuffle(halves, chosen), dot.b).view(dot.lane)
            stored = fetch(0, v * lanes, integer(self.group * bits(self.dtype), self.dtype in SIGNED), lanes)
            rows = [cast(_extract(stored, self.dtype, word * dot.group + k), dot.b) for k in range(dot.group)]
            return interleave(rows).view(dot.lane)

        return vector

    @property
    def has_nibbles(self) -> bool:
        return self.dtype in NIBBLES and self.panel > 0

    def _nibbles_as_bytes(self, unsigned: Value, word: int) -> Value:
        raised = 8 * (self.dtype in SIGNED)
        x = (unsigned >> 4 * word & 0x0F0F0F0F).view(UINT8)
        if self.dtype == FLOAT4:
            return look_up(x, [int(2 * value) + self.shift for value in _FLOAT4_VALUES]).view(INT32)
        return (x - (raised - self.shift)).view(INT32)

    def raised_words(self, dot: Dot, corner: Value, column_stride: Value) -> StepReader:
        """Floats that exceed the nibbles by exactly `excess`. Each takes one mask, and no conversion."""

        @functools.cache
        def half(upper: bool, v: int) -> Value:
            stored = load(corner + self.offset(v * dot.lanes, column_stride), UINT32, dot.lanes)
            flips = functools.reduce(operator.or_, _NIBBLE_EXPONENTS, 0x8888 * (self.dtype in SIGNED))
            x = (stored >> 16 if upper else stored & 0xFFFF) ^ flips
            return pinned(x)  # or LLVM flips each nibble apart

        masks = [exponent | 15 << 4 * place for place, exponent in enumerate(_NIBBLE_EXPONENTS)]
        return lambda word, v: (half(_nibble(word) >= 4, v) & masks[_nibble(word) % 4]).view(FLOAT32)

    def excess(self, word: int) -> float:
        return 2.0 ** (23 - _nibble(word) % 4 * 4) + 8 * (self.dtype in SIGNED)


def _nibble(element: int) -> int:
    """An element's place among the nibbles of a word, counted from the lowest."""
    return element % 4 * 2 + element // 4


def interleaving(dot: Dot, source: Source, width: int, row: Callable[[int, int, int], Value]) -> StepReader:
    """Words from plain rows. `row(k, column, count)` gives raw elements, in whole panels if it pays."""
    span = dot.lanes if dot.group == 1 else min(width, dot.nr)

    @functools.cache
    def zipped(index: int) -> Value:
        return interleave([row(k, index * span, span) for k in range(dot.group)])

    def vector(word: int, v: int) -> Value:
        index, within = divmod(v, span // dot.lanes)
        elements = part(zipped(index), within, dot.lanes * dot.group)
        return dot.b_words(from_raw(elements, source.dtype), source.shift)

    return vector


def _as_float32(words: Value) -> Value:
    """The 4-bit float in the lowest nibble of each word, as a float32."""
    table = _FLOAT4_VALUES.view(UINT32)
    features = target().unit.features

    def permute(instruction: str, entries: list[int]) -> Value:
        held = vector_of(entries, UINT32).view(FLOAT32)
        return held.like(target().call(instruction, held.ir.type, held.ir, words.ir))

    if "avx512f" in features:
        return permute("llvm.x86.avx512.permvar.sf.512", table.tolist())
    if "avx2" not in features:
        return cast(cast(words, UINT8).view(FLOAT4), FLOAT32)
    # The nibble brings the sign, and its other bits cancel their copies in the table.
    marked = permute("llvm.x86.avx2.permps", [int(table[code]) ^ code << 28 for code in range(8)])
    return (marked.view(UINT32) ^ words << 28).view(FLOAT32)


def _extract(stored: Value, dtype: DType, index: int) -> Value:
    """One element of each stored word, widened to 32 bits."""
    width, word, index = bits(dtype), cast(stored, INT32), _nibble(index) if dtype in NIBBLES else index
    if dtype == BFLOAT16:
        return (word & 0xFFFF0000 if index else word << 16).view(FLOAT32)
    if dtype == INT8 and stored.dtype == INT16 and stored.lanes == 8:  # an instruction less than shifts
        pairs = cast(stored.view(INT8), INT16)
        if index:
            return pairs.view(INT32) >> 16
        first = constant(1, INT32, 8).view(INT16).ir
        return word.like(target().call("llvm.x86.avx2.pmadd.wd", word.ir.type, pairs.ir, first))
    if dtype in SIGNED:
        return (word << (32 - width * (index + 1))) >> (32 - width)
    element = ((word.view(UINT32) >> (width * index)) & ((1 << width) - 1)).view(INT32)
    return element != 0 if dtype == BOOL else element


def split_scale(decode: Decoding, group_size: int) -> tuple[Decoding, Decoding]:
    """What applies to each element, and what applies to a group's sums. Either may be plain."""
    if group_size < _LONG_GROUP:
        return decode, PLAIN
    return Decoding(decode.zero_point), decode._replace(zero_point=())


def decoder(frame: Frame, decoding: Decoding, row: Value, column: Value, lanes: int, count: Value) -> Decoder:
    """A decoder with the terms of `count` columns, in vectors of `lanes`. With no lanes it has one column."""

    def term(slot: int, dtype: DType) -> Value:
        place, stride = frame.element(slot, row, column), frame.job.stride(slot, COLUMNS)
        if not lanes:
            return load(place, dtype)
        prefetch(place + stride * 4 * lanes, level=1)
        return from_raw(read(place, stride, dtype, lanes, count), dtype)

    return Decoder.read(decoding, term, frame.number)
