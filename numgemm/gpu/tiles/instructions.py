"""What the kernels need to know of a matrix instruction, and what they ask of the runtime that has it.

A warp (Intel's sub-group) multiplies small matrices, called fragments, that are spread over its threads'
registers. They are made of blocks, of which each thread holds one piece. A block of a factor is a few lines
(rows of `a`, or columns of `b`) by a few bytes of K, and a block of sums is a few rows by a few columns.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value
from numgemm.core.dtypes import FLOAT8S, FLOAT32, DType
from numgemm.core.problems import OUT, A, B
from numgemm.gpu.common.kernel import GpuTarget
from numgemm.gpu.common.runs import from_words, rounded_pairs

Blocks = tuple[tuple[int, int], ...]


class Spread(NamedTuple):
    """How a block lies in a warp: each of its `lines` is cut into pieces for `threads` neighbours."""

    lines: int
    threads: int
    piece_bytes: int

    @property
    def line_bytes(self) -> int:
        return self.threads * self.piece_bytes

    def place(self, lane: Value) -> tuple[Value, Value]:
        """The line and the first byte of a thread's piece."""
        return lane // self.threads, lane % self.threads * self.piece_bytes


# The blocks that `load_blocks` reads, and the warp that holds them.
WARP, BLOCK_LINES = 32, 8
WORDS = Spread(BLOCK_LINES, WARP // BLOCK_LINES, 4)


@dataclass(frozen=True)
class Instruction(ABC):
    """`sums += a @ b`. Offsets count bytes of local memory."""

    types: tuple[DType, DType, DType]  # of the sums, `a` and `b`
    spreads: tuple[Spread, Spread, Spread]  # in the same order
    a_blocks: Blocks  # for each piece: which block of lines, and which of K
    b_blocks: Blocks
    sum_blocks: Blocks  # which block of rows, and which of columns
    copies_ahead: bool  # whether the GPU has `start_copy`
    converts_float8: bool = field(default=False, kw_only=True)  # in one instruction

    @property
    def warp(self) -> int:
        return self.spreads[A].lines * self.spreads[A].threads

    @property
    def holds_columns(self) -> bool:
        """Whether each thread holds one whole column of `b` and of the sums, as on XMX."""
        return self.spreads[B].threads == 1

    @property
    def extent(self) -> tuple[int, int, int]:
        """The instruction's rows, its columns and `a`'s K, each counted in blocks."""
        (rows, k), (columns, _) = max(self.a_blocks), max(self.b_blocks)
        return rows + 1, columns + 1, k + 1

    @property
    def sums_in_block(self) -> int:
        """How many of a block's sums each thread holds."""
        return self.spreads[OUT].piece_bytes // self.types[OUT].itemsize

    @property
    def transposes(self) -> bool:
        """Whether fragments can be read from lines that lie side by side, and not along K."""
        return self.types[A].itemsize == (2 if self.spreads[A] == WORDS else 8)

    @property
    def sums_coarsely(self) -> bool:
        """Whether it may keep as few as 13 bits of a sum, and so must start from zero every 128 of K."""
        return self.types[A] in FLOAT8S

    def place_of_sums(self, lane: Value) -> tuple[Value, Value]:
        """The row and the first column of a thread's sums in a block."""
        row, byte = self.spreads[OUT].place(lane)
        return row, byte // self.types[OUT].itemsize

    @abstractmethod
    def multiply(self, sums: Sequence[Value], a: Sequence[Value], b: Sequence[Value]) -> list[Value]: ...

    def multiply_add_pairs(self, x: Value, y: Value, z: Value) -> Value:
        """`x * y + z` on words of two of the instruction's 16-bit floats, subnormals included.

        It need not round: callers ask only for results that the type holds, or that underflow.
        """
        raise NotImplementedError

    def permute(self, low: Value, high: Value, selector: Value) -> Value:
        """A word of four of these eight bytes. Each hexadecimal digit of `selector` names one."""
        raise NotImplementedError

    def widen_pair(self, pair: Value, dtype: DType) -> Value:
        """Two 8-bit floats in a uint16, as a word of the instruction's 16-bit floats."""
        return rounded_pairs([cast(x, FLOAT32) for x in from_words([pair], dtype)], self.types[A])[0]

    def load_blocks(self, gpu: GpuTarget, offset: Value, transposes: bool) -> list[Value]:
        """A word of each of four blocks of `WORDS`. Each 8 threads give the offsets of one block's rows."""
        raise NotImplementedError

    def start_copy(
        self, gpu: GpuTarget, offset: Value, source: Value, size: Value, wanted: Value, room: int = 16
    ) -> None:
        """If `wanted`, fill `room` bytes of local memory, 4 or 16, with `size` global ones and then zeros."""
        raise NotImplementedError

    def await_copies(self, pending: int) -> None:  # noqa: B027
        """Close a batch of this thread's copies, if any, and wait for all but the last `pending` batches."""
