"""The parameter block of every kernel: the host writes it, and the kernel reads it.

    a head | each slot's address | the kernel's own fields | the number of axes | the axes | numbers

Each axis has its size and a stride for each slot, from the last axis to the first. Sizes and strides
are thus never compiled in, and one kernel serves every shape, order and alignment.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

from numgemm.codegen.control import Variable, choose, loop
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, ValueLike, constant
from numgemm.core.dtypes import INT64, DType
from numgemm.core.formula import Formula, number_slots
from numgemm.core.problems import NUMBER_BYTES
from numgemm.core.strides import Shape, Strides, ceil_div
from numgemm.gpu.common.commands import Command, Grid, Loaded, Section, command, slots
from numgemm.gpu.common.kernel import WORD, GpuTarget

# Axes count from the last. Those before these two are the outer axes.
COLUMNS, ROWS = 0, 1

# Room for twelve dimensions and the blocks of any usual layout.
USUAL_AXES = 16


class Block(NamedTuple):
    """Where each part lies, in words."""

    slots: int
    fields: int
    axes: int = USUAL_AXES
    head: int = 0  # for what must be aligned, such as tensor maps

    def address(self, slot: int) -> int:
        return self.head + slot

    def field(self, index: int) -> int:
        return self.address(self.slots) + index

    @property
    def rank(self) -> int:
        return self.field(self.fields)

    def axis(self, axis: Any) -> Any:
        return axis * (1 + self.slots) + (self.rank + 1)

    def size(self, formulas: Iterable[Formula]) -> int:
        """The block's size in bytes, with the numbers that the formulas read."""
        numbers = max((slot + 1 for formula in formulas for slot in number_slots(formula)), default=0)
        return self.axis(self.axes) * WORD + numbers * NUMBER_BYTES

    def encode(self, fields: Sequence[int], shape: Shape, strides: Sequence[Strides]) -> Section:
        """All that lies between the addresses and the numbers."""
        axes = [word for axis in reversed(list(zip(shape, *strides, strict=True))) for word in axis]
        return Section([*fields, len(shape), *axes], self.axis(self.axes) - self.field(0))

    def command(
        self, loaded: Loaded, grid: Grid, fields: Sequence[int], shape: Shape, strides: Sequence[Strides]
    ) -> Command:
        """The command for a kernel whose block has no head, and whose slots are its problem's."""
        return command(loaded, grid, *slots(self.slots), self.encode(fields, shape, strides))


class Strided(NamedTuple):
    """One matrix of a slot."""

    address: Value
    row_stride: Value
    column_stride: Value

    def at(self, row: Value, column: Value) -> Value:
        return self.address + cast(row, INT64) * self.row_stride + cast(column, INT64) * self.column_stride

    def below(self, rows: Value) -> Strided:
        return self._replace(address=self.address + cast(rows, INT64) * self.row_stride)


class Arguments:
    """The block as a kernel sees it. One whose sizes all fit may read them as int32, which is quicker.

    A product's kernel finds its rows through this, so that a subclass can put them elsewhere.
    """

    words: ClassVar[int] = 0  # the last fields, which are a subclass's own

    def __init__(self, gpu: GpuTarget, block: Block, size_type: DType = INT64) -> None:
        self.gpu, self._block, self._size_type = gpu, block, size_type
        self.last_slot = block.slots - 1

    def _word(self, index: ValueLike, dtype: DType = INT64) -> Value:
        fixed = range(self._block.field(0) * WORD, self._block.axis(self._block.axes) * WORD)
        return self.gpu.fixed_parameter(fixed, index * WORD, dtype)

    def fields(self) -> list[Value]:
        count = self._block.fields - self.words
        return [self._word(self._block.field(i), self._size_type) for i in range(count)]

    def own(self, index: int, dtype: DType = INT64) -> Value:
        return self._word(self._block.rank - self.words + index, dtype)

    def address(self, slot: int) -> Value:
        return self.gpu.parameter(self._block.address(slot) * WORD)

    def size(self, axis: ValueLike) -> Value:
        return self._word(self._block.axis(axis), self._size_type)

    def stride(self, slot: int, axis: ValueLike) -> Value:
        return self._word(self._block.axis(axis) + (1 + slot))

    def number(self, slot: int, dtype: DType) -> Value:
        return self.gpu.parameter(self._block.axis(self._block.axes) * WORD + slot * NUMBER_BYTES, dtype)

    def locate(
        self, index: Value, slots: Iterable[int], first: int = ROWS + 1
    ) -> tuple[dict[int, Value], Value]:
        """Each slot's matrix at a flat index of the axes from `first`, and how often it passed their end."""
        addresses = {slot: Variable(self.address(slot)) for slot in slots}
        rest = Variable(index)
        for axis in loop(first, self._word(self._block.rank, index.dtype)):
            rest.value, position = divide(rest.value, cast(self.size(axis), index.dtype))
            for slot, address in addresses.items():
                address.value += cast(position, INT64) * self.stride(slot, axis)
        return {slot: address.value for slot, address in addresses.items()}, rest.value

    def matrix(self, slot: int, address: Value) -> Strided:
        return Strided(address, self.stride(slot, ROWS), self.stride(slot, COLUMNS))

    def rows(self, slot: int, address: Value) -> Strided:
        """The matrix of a slot whose rows are the result's."""
        return self.matrix(slot, address)

    def downs(self, rows: int) -> Value:
        """How many tiles of so many rows lie one below the other."""
        return ceil_div(self.size(ROWS), rows)

    def span(self, matrix: Value, down: Value, rows: int) -> tuple[Value, Value, Value]:
        """The matrix of such a tile, its first row, and where the rows end."""
        return matrix, down * rows, self.size(ROWS)

    def tiles(self, columns: int, most: Value) -> Value:
        """The number of tiles, which may be below the `most` that the host allowed for."""
        return most

    def if_needed(self, tile: Value, columns: int) -> contextlib.AbstractContextManager[None]:
        """A context whose body runs only if `tile` is below the number of tiles."""
        return contextlib.nullcontext()


def divide(x: Value, y: ValueLike) -> tuple[Value, Value]:
    quotient = x // y
    return quotient, x - quotient * y


def split(index: Value, size: Value) -> tuple[Value, Value]:
    """`divide`, for an index that is often less than `size`, and is then spared the division."""
    quotient = choose(index < size, lambda: constant(0), lambda: index // size)
    return quotient, index - quotient * size
