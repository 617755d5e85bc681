"""From stored weights to the instruction's words, exactly and without their scales.

Four threads read the same 16 bytes of a column, and each picks the elements that the instruction expects of
it. So the weights need no special order, and the activations stay as they are.
"""

from __future__ import annotations

import struct
from typing import NamedTuple

from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, constant
from numgemm.core.dtypes import (
    ELEMENTS,
    HALVES,
    INT32,
    INTEGERS,
    NIBBLES,
    SIGNED,
    UINT16,
    UINT32,
    DType,
    bits,
)
from numgemm.gpu.common.kernel import GpuTarget
from numgemm.gpu.common.runs import scalars
from numgemm.gpu.tiles.instructions import Instruction

_BOTH = 0x10001  # repeats a half in a word
_SIGNS = 0x8000 * _BOTH
_HALVES = (0x03020100, 0x0C080604), (0xFDFEFF00, 0xF4F8FAFC)  # of the 4-bit floats, as bytes


def _pair(low: float, high: float) -> Value:
    """A word of two float16 numbers."""
    return constant(int.from_bytes(struct.pack("<2e", low, high), "little"), UINT32)


class Unpacking(NamedTuple):
    stored: DType
    paired: bool  # two a byte
    target: DType  # a 16-bit float or a byte
    counts_halves: bool = False  # whether 4-bit floats stand for integers that are twice as large
    is_unscaled: bool = False  # whether `exponent` is 0, at the price of more steps. It takes no zero point

    @property
    def chunk_blocks(self) -> int:
        """The blocks of K that 16 stored bytes make."""
        return self.target.itemsize << self.paired

    @property
    def exponent(self) -> int:
        """The words hold the weights times 2 to this."""
        if self.counts_halves:
            return -1 if self.target in HALVES else 0
        if self.is_unscaled:
            return 0
        if self.target not in HALVES:
            return 8 - bits(self.stored)
        return 1 - ELEMENTS[self.target].mantissa if self.stored in INTEGERS else 0

    @property
    def _excess(self) -> int:
        """What makes a signed integer unsigned."""
        return 1 << bits(self.stored) - 1 if self.stored in SIGNED else 0

    def _power(self, exponent: int) -> int:
        """The bits of 2 to `exponent`."""
        half = ELEMENTS[self.target]
        return half.bias + exponent << half.mantissa

    @property
    def ones(self) -> Value:
        """A word of weights that are 1."""
        return constant(self._power(self.exponent) * _BOTH, UINT32)

    def addend(self, zero_point: Value) -> Value:
        """The word that takes a float32 zero point off integers."""
        half = cast((zero_point + self._excess) * -(2.0**self.exponent), self.target)
        return cast(half.view(UINT16), UINT32) * _BOTH

    def read(self, gpu: GpuTarget, offset: Value) -> list[Value]:
        """A chunk; or this thread's word of it, where it is one block."""
        if self.chunk_blocks == 1:
            return [gpu.load_local(offset + gpu.thread() % 4 * 4, UINT32)]
        return scalars(gpu.load_local(offset, UINT32, 4))

    def pick(self, instruction: Instruction, chunk: list[Value], block: int, place: Value) -> Value:
        """The bytes of the word at one of a block's four places, repeated to fill a word."""
        if self.chunk_blocks == 1:
            return chunk[0]
        if self.chunk_blocks == 2:
            return instruction.permute(chunk[2 * block], chunk[2 * block + 1], place * 0x2222 + 0x1100)
        shift = 0 if self.stored in INTEGERS else 4  # both floats go to the top of their halves
        return instruction.permute(chunk[block] << shift, chunk[block], place * 0x1111 + 0x4400)

    def pick_all(self, instruction: Instruction, chunk: list[Value], block: int) -> list[Value]:
        """What `pick` gives for each of a block's four places, from a whole chunk."""
        if self.chunk_blocks == 1:
            return chunk
        return [self.pick(instruction, chunk, block, constant(place, INT32)) for place in range(4)]

    def decode(
        self, instruction: Instruction, word: Value, addend: Value | None, zero: Value | int = 0
    ) -> Value:
        """Constants that are joined to a run-time `zero` stay in registers, and are set up only once."""
        if self.target not in HALVES:
            return self._halves(instruction, word) if self.counts_halves else self._bytes(word)
        if self.stored not in INTEGERS:
            return self._float(instruction, word << 4 if self.stored in NIBBLES and not self.paired else word)
        # A small integer's bits are those of a subnormal float, which one multiplication makes normal.
        bias, high = ELEMENTS[self.target].bias, 4 * self.paired
        spread = 1 | 1 << 16 + high
        fields, flips = word & ((1 << bits(self.stored)) - 1) * spread, self._excess * spread
        if self.is_unscaled:  # An integer in the last bits of float16's 1024 is added to it.
            addend = _pair(-1024 - self._excess, -(1024 >> high) - self._excess)
            raised = fields ^ (_pair(1024, 1024) | flips | zero)
            return instruction.multiply_add_pairs(raised, _pair(1, 2**-high), addend | zero)
        subnormals = fields ^ (zero | flips) if flips else fields
        lift = constant(self._power(bias) | self._power(bias - high) << 16, UINT32)
        if addend is None:
            negative = self._power(self.exponent + bits(self.stored) - 1) | 0x8000
            addend = constant(negative * _BOTH, UINT32) | zero if self._excess else constant(0, UINT32)
        return instruction.multiply_add_pairs(subnormals, lift, addend)

    def _bytes(self, word: Value) -> Value:
        if self.stored not in NIBBLES:
            return word
        if not self.is_unscaled:
            return (word & 0x000F000F) << 4 | word & 0xF000F000 if self.paired else word << 4 & 0xF0F0F0F0
        low = word & 0x000F000F | word >> 4 & 0x0F000F00 if self.paired else word & 0x0F0F0F0F
        return low + (low & 0x08080808) * 0x1E if self.stored in SIGNED else low

    def _halves(self, instruction: Instruction, word: Value) -> Value:
        """Each nibble picks a byte from the table for either sign, and its sign then picks one of the two."""
        if self.paired:
            nibbles = word >> 8
        else:
            low = word & 0x0F0F0F0F
            nibbles = instruction.permute(low | low >> 4, low, constant(0x20, UINT32))
        positive, negative = (
            instruction.permute(constant(first, UINT32), constant(last, UINT32), nibbles & 0x7777)
            for first, last in _HALVES
        )
        return instruction.permute(positive, negative, nibbles >> 1 & 0x4444 | 0x3210)

    def _float(self, instruction: Instruction, word: Value) -> Value:
        """Widens the narrow float at the top of each half of the word to the instruction's 16-bit float."""
        element, half = ELEMENTS[self.stored], ELEMENTS[self.target]
        below, shift = 16 - element.bits, half.exponent - element.exponent
        if shift and element.bits == 8 and instruction.converts_float8:
            # Each byte fills its half, so the two lie side by side in the middle.
            return instruction.widen_pair(cast(word >> 8, UINT16), self.stored)
        magnitudes = word & (element.magnitudes << below) * _BOTH
        fields = magnitudes >> shift | word & _SIGNS
        if not shift:
            return fields
        if element.has_nan:  # only an infinity or a NaN carries into the sign's place
            ordinary = element.last_number - element.has_infinity
            carries = magnitudes + (element.magnitudes - ordinary << below) * _BOTH & _SIGNS
            fields |= carries - (carries >> half.exponent)
        lift = constant(self._power(half.bias - element.bias) * _BOTH, UINT32)
        return instruction.multiply_add_pairs(fields, lift, constant(_SIGNS, UINT32))

    def restored(self, total: Value) -> Value:
        """A sum of products with the words, as if with the weights."""
        return total >> self.exponent if total.dtype == INT32 else total * 2.0**-self.exponent
