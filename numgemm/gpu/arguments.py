"""The parameter block of the portable kernels: the host writes it, and a kernel reads it.

It holds each slot's address, the kernel's own fields, the number of axes, each axis's size and
strides from the last axis to the first, and then the formulas' numbers. Sizes and strides are thus
never compiled in, and one kernel serves every shape, order and alignment.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from numgemm.codegen.control import Variable, loop
from numgemm.codegen.values import Operand, Value
from numgemm.dtypes import DType
from numgemm.formula import Formula, number_slots
from numgemm.gpu.kernel import WORD, GpuTarget, Start
from numgemm.problems import NUMBER_BYTES
from numgemm.strides import Shape, Strides

# Axes count from the last. Those before these two are the outer axes.
COLUMNS, ROWS = 0, 1

# Room for twelve dimensions and the blocks of any usual layout.
USUAL_AXES = 16


class Block(NamedTuple):
    """Where each part lies, in words."""

    slots: int
    fields: int
    axes: int = USUAL_AXES

    @property
    def rank(self) -> int:
        return self.slots + self.fields

    def axis(self, axis: Any) -> Any:
        return axis * (1 + self.slots) + (self.rank + 1)

    def size(self, formulas: Iterable[Formula]) -> int:
        """In bytes."""
        numbers = max((slot + 1 for formula in formulas for slot in number_slots(formula)), default=0)
        return self.axis(self.axes) * WORD + numbers * NUMBER_BYTES

    def encode(self, fields: Sequence[int], shape: Shape, strides: Sequence[Strides]) -> bytes:
        """All that lies between the addresses and the numbers."""
        axes = [word for axis in reversed(list(zip(shape, *strides, strict=True))) for word in axis]
        words = struct.pack(f"={len(fields) + 1 + len(axes)}q", *fields, len(shape), *axes)
        return words.ljust((self.axis(self.axes) - self.slots) * WORD, b"\0")


class KernelLaunch:
    """One kernel, and all of its block that does not change from call to call."""

    def __init__(self, implementation: str, start: Start, groups: int, block: Block, fixed: bytes) -> None:
        self.implementation = implementation
        self._start, self._groups, self._fixed, self._slots = start, groups, fixed, block.slots
        self._pack = struct.Struct(f"={block.slots}Q").pack

    def __call__(self, arrays: tuple[Any, ...], numbers: bytes) -> None:
        addresses = self._pack(*[array.address for array in arrays[: self._slots]])
        self._start(self._groups, addresses + self._fixed + numbers)


class Arguments:
    """The block as a kernel sees it."""

    def __init__(self, gpu: GpuTarget, block: Block) -> None:
        self._gpu, self._block = gpu, block

    def _word(self, index: Operand) -> Value:
        return self._gpu.parameter(index * WORD)

    def fields(self) -> list[Value]:
        return [self._word(self._block.slots + field) for field in range(self._block.fields)]

    def size(self, axis: Operand) -> Value:
        return self._word(self._block.axis(axis))

    def stride(self, slot: int, axis: Operand) -> Value:
        return self._word(self._block.axis(axis) + (1 + slot))

    def number(self, slot: int, dtype: DType) -> Value:
        return self._gpu.parameter(self._block.axis(self._block.axes) * WORD + slot * NUMBER_BYTES, dtype)

    def locate(self, index: Value, slots: Iterable[int]) -> tuple[dict[int, Value], Value]:
        """Each slot's matrix at a flat index of the outer axes, and how often the index passed their end."""
        addresses = {slot: Variable(self._word(slot)) for slot in slots}
        rest = Variable(index)
        for axis in loop(ROWS + 1, self._word(self._block.rank)):
            rest.value, position = divide(rest.value, self.size(axis))
            for slot, address in addresses.items():
                address.value += position * self.stride(slot, axis)
        return {slot: address.value for slot, address in addresses.items()}, rest.value

    def element(self, slot: int, matrix: Value, row: Value, column: Value) -> Value:
        return matrix + row * self.stride(slot, ROWS) + column * self.stride(slot, COLUMNS)


def divide(x: Value, y: Operand) -> tuple[Value, Value]:
    quotient = x // y
    return quotient, x - quotient * y
