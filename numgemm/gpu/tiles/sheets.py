"""How a factor's lines lie in a stage of local memory, so that a warp's accesses reach all the banks.

A sheet cuts its lines into chunks of 16 bytes. A thread works out one `corner` at run time, and reaches all
its other chunks by distances that are known when the kernel is compiled.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from numgemm.codegen.values import Value
from numgemm.core.strides import round_up
from numgemm.gpu.common.runs import VECTOR_BYTES
from numgemm.gpu.tiles.instructions import WORDS, Spread

BANK_CHUNKS = 8  # which cover local memory's banks once
BANK_BYTES = BANK_CHUNKS * VECTOR_BYTES


@dataclass(frozen=True)
class Sheet:
    """Lines lie in planes that are `span` chunks wide, and a chunk's place is xor-ed with its line's number.

    With blocks of `WORDS`, that is also how TMA writes a box and how wgmma reads one.
    """

    start: int
    lines: int
    chunks: int
    spread: Spread = WORDS  # of the blocks that will be read

    @property
    def span(self) -> int:
        return min(self.chunks, BANK_CHUNKS)

    @property
    def end(self) -> int:
        return self.start + self.lines * round_up(self.chunks, self.span) * VECTOR_BYTES

    def corner(self, line: Any, chunk: Any) -> Any:
        """A chunk's offset from `start`. It takes run-time values, or Python's integers."""
        grain = self.spread.line_bytes // VECTOR_BYTES
        period = min(self.spread.lines, self.span // grain)
        mixed = chunk % self.span ^ line // (BANK_CHUNKS // self.span) % period * grain
        return ((chunk // self.span * self.lines + line) * self.span + mixed) * VECTOR_BYTES

    def beyond(self, corner: Value, distance: int) -> Value:
        """The offset in the stage of what lies one corner past another. Their low bits must not carry."""
        return (corner ^ distance % BANK_BYTES) + (self.start + distance - distance % BANK_BYTES)


class PaddedSheet(Sheet):
    """Lines of any even number of chunks lie whole, one chunk apart. Reading them needs no xor."""

    @property
    def end(self) -> int:
        return self.start + self.corner(self.lines, 0)

    def corner(self, line: Any, chunk: Any) -> Any:
        return line * ((self.chunks + 1) * VECTOR_BYTES) + chunk * VECTOR_BYTES

    def beyond(self, corner: Value, distance: int) -> Value:
        return corner + (self.start + distance)
