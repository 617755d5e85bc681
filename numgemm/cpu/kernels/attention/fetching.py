"""A queue of cache lines that a task will soon need. The kernels ask for one at each step of their work."""

from __future__ import annotations

from numgemm.codegen.control import loop
from numgemm.codegen.values import Operand, Value, minimum
from numgemm.cpu.machine.vectors import LINE, prefetch
from numgemm.cpu.runtime.job import WORD, Frame, Words

QUEUE_BYTES = 4096 * WORD

_NEXT, _END = Frame.LOOKAHEAD, Frame.LOOKAHEAD + 1


class Queue:
    def __init__(self, frame: Frame) -> None:
        self.words = frame.words

    def clear(self, memory: Value) -> None:
        self.words[_NEXT] = self.words[_END] = memory

    def add(self, memory: Value, corner: Value, rows: Value, stride: Value, size: Value) -> None:
        """The lines of `rows` runs of `size` bytes, as far as there is room."""
        lines, end = (corner % LINE + size + (LINE - 1)) // LINE, self.words[_END]
        rows = minimum(rows, (memory + QUEUE_BYTES - end) // (lines * WORD))
        for line in loop(0, lines):
            for row in loop(0, rows):
                Words(end)[row * lines + line] = corner + row * stride + line * LINE
        self.words[_END] = end + rows * lines * WORD

    def take(self, most: Operand) -> tuple[Words, Value]:
        """Some lines, and how many."""
        first = self.words[_NEXT]
        count = minimum((self.words[_END] - first) // WORD, most)
        self.words[_NEXT] = first + count * WORD
        return Words(first), count

    def fetch(self, most: Operand) -> None:
        lines, count = self.take(most)
        for index in loop(0, count):
            prefetch(lines[index], level=2)
