"""Products whose rows of `a` do not lie in a matrix: what their families and their kernels know of them.

A convolution and an indexed product each reach the families as a `Product` with a `Gathering`. An element of
`a` then lies where its row and its tap say together, so a kernel finds each of those once.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from numgemm.codegen.control import when
from numgemm.codegen.values import Value, constant
from numgemm.core.dtypes import DType, raw_type
from numgemm.core.problems import A, Convolution, Indexed, Product
from numgemm.core.sizes import least
from numgemm.gpu.common.arguments import Arguments
from numgemm.gpu.common.commands import Place
from numgemm.gpu.common.runs import assign, load_words, to_words, values_of, word_cells

MOST_FOR_TILES = 2**30  # Kernels with tiles count rows, taps and coordinates in int32.


def load_run(address: Value, is_inside: Value, fill: Value, lanes: int) -> list[Value]:
    """The words of a run, or of the bits `fill` in place of one that is not there."""
    cells = word_cells(fill.dtype, lanes)
    assign(cells, to_words([fill] * lanes))
    with when(is_inside):
        assign(cells, load_words(address, fill.dtype, lanes))
    return values_of(cells)


class Row(NamedTuple):
    """One row of `a`. Each margin has a bit field for each axis, whose top bit a tap in the padding sets."""

    address: Value
    after: Value
    before: Value


class Tap(NamedTuple):
    """One place along K."""

    offset: Value
    fields: Value  # its index along each axis
    top_bits: Value  # of all fields
    exists: Value

    def find(self, row: Row) -> tuple[Value, Value]:
        """The element's address, and whether it is there."""
        outside = (row.after + self.fields | row.before - self.fields) & self.top_bits
        return row.address + self.offset, (outside == 0) & self.exists


class Gathered(Arguments, ABC):
    """A gathering kernel's arguments. The first word is the `grain`. Counts are typed as `line` or `k`."""

    is_filled = False

    @abstractmethod
    def row(self, matrix: Value, line: Value) -> Row: ...

    @abstractmethod
    def tap(self, k: Value, end: Value) -> Tap:
        """The tap at `k`. A tap at `end` or beyond is marked as not existing."""

    def fill(self, matrix: Value, dtype: DType) -> Value:
        """The bits of the padding."""
        return constant(0, raw_type(dtype))

    def has_runs(self, size: int) -> Value:
        """Whether each row can be read in aligned runs of so many bytes."""
        return ((self.own(0) | self.address(A)) & (size - 1)) == 0


class Gathering(NamedTuple):
    kind: type[Arguments] = Arguments  # how a kernel reads its block, which is all that is compiled in
    words: Sequence[int] = ()  # which follow the kernel's own fields
    is_along_k: bool = True  # whether memory is denser there than from row to row
    suits_tiles: bool = True  # if not, only the direct kernel takes it
    origin: Any = None  # the problem
    # For picks: words with each row's distance from `a`'s first element, and with each matrix's rows.
    tables: tuple[Place, Place] | tuple[None, None] = None, None
    joined: int = 0  # the channels of each group, where a family has joined several into one

    @property
    def grain(self) -> int:
        """A power of two divides it if runs of so many bytes are contiguous, whole and aligned in `a`."""
        return self.words[0]

    @property
    def has_windows(self) -> bool:
        return isinstance(self.origin, Convolution)

    @property
    def has_groups(self) -> bool:
        return self.has_windows and self.origin.slides[0].windows > 1

    @property
    def has_picks(self) -> bool:
        """Whether rows pick their matrices. Then the batch is the stack, and M counts all matrices' rows."""
        return isinstance(self.origin, Indexed)


_NONE = Gathering()


def gathering_of(problem: Product) -> Gathering:
    return problem.gathering or _NONE


def usual_rows(problem: Product) -> int:
    """The number of rows that meet one matrix of `b`, on average."""
    return problem.m // least(problem.batch[0], problem.m) if gathering_of(problem).has_picks else problem.m
