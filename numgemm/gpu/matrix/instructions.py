"""What the matrix kernel needs to know of an instruction, and what it asks of the runtime that has it.

A warp multiplies small matrices, called fragments, that are spread over its threads' registers. They are
made of blocks, of which each thread holds one word. A block of a factor is 8 lines (rows of `a`, or
columns of `b`) by 16 bytes of K, and a block of sums is 8 x 8, in two words.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from numgemm.codegen.values import Value
from numgemm.core.dtypes import DType
from numgemm.gpu.common.kernel import GpuTarget

WARP = 32
BLOCK_LINES = 8

Blocks = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Instruction(ABC):
    """`sums += a @ b`. Offsets count bytes of local memory."""

    types: tuple[DType, DType, DType]  # of the sums, `a` and `b`
    a_blocks: Blocks  # for each register: which block of lines, and which of K
    b_blocks: Blocks
    sum_blocks: Blocks  # which block of rows, and which of columns
    copies_ahead: bool  # whether the GPU has `start_copy`

    @property
    def extent(self) -> tuple[int, int, int]:
        """In blocks: the rows, the columns and K."""
        (rows, k), (columns, _) = max(self.a_blocks), max(self.b_blocks)
        return rows + 1, columns + 1, k + 1

    @abstractmethod
    def multiply(self, sums: Sequence[Value], a: Sequence[Value], b: Sequence[Value]) -> list[Value]: ...

    @abstractmethod
    def place_of_sums(self, lane: Value) -> tuple[Value, Value]:
        """The row and the first column of a thread's two sums in a block."""

    @abstractmethod
    def load_blocks(self, gpu: GpuTarget, offset: Value, transposes: bool) -> list[Value]:
        """A word of each of four blocks. Each 8 threads give the offsets of one block's rows."""

    @abstractmethod
    def start_copy(self, gpu: GpuTarget, offset: Value, source: Value, size: Value, wanted: Value) -> None:
        """If `wanted`, fill 16 bytes of local memory with `size` bytes of global memory, and then zeros."""

    @abstractmethod
    def await_copies(self, pending: int) -> None:
        """Close a batch of this thread's copies, and wait for all but the last `pending` batches."""
