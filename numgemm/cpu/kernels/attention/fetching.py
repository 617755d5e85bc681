"""A queue of cache lines that a task will soon need. The kernels ask for one at each step of their work."""

from __future__ import annotations

from numgemm.codegen.control import Variable, loop, store
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, ValueLike, minimum, select
from numgemm.core.dtypes import INT64
from numgemm.core.strides import ceil_div
from numgemm.cpu.machine.native import target
from numgemm.cpu.machine.vectors import LINE, lane_indices, prefetch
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
        size, rows = select(stride == size, rows * size, size), select(stride == size, 1, rows)
        lines, lanes = ceil_div(corner % LINE + size, LINE), target().unit.bytes // WORD
        offsets = cast(lane_indices(lanes), INT64) * LINE
        end = Variable(self.words[_END])
        for row in loop(0, rows):
            count = minimum(lines, (memory + (QUEUE_BYTES - LINE) - end.value) // WORD)
            for line in loop(0, count, lanes):
                store(end.value + line * WORD, offsets + (corner + row * stride + line * LINE))
            end.value += count * WORD
        self.words[_END] = end.value

    def take(self, most: ValueLike) -> tuple[Words, Value]:
        """Removes up to `most` lines from the queue, and gives their addresses and their count."""
        first = self.words[_NEXT]
        count = minimum((self.words[_END] - first) // WORD, most)
        self.words[_NEXT] = first + count * WORD
        return Words(first), count

    def fetch(self, most: ValueLike) -> None:
        lines, count = self.take(most)
        for index in loop(0, count):
            prefetch(lines[index], level=2)
