"""Reads a convolution's windows where they lie, if they need no converting and each tap has many channels.

A staged row then holds only the address of each tap, and the microkernel takes one tap at a time.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from numgemm.codegen.control import Variable, branch, load, loop, repeat_while, store
from numgemm.codegen.values import Value, constant, minimum, select
from numgemm.core.dtypes import INT64, UINT64, DType
from numgemm.core.problems import Slide
from numgemm.cpu.kernels.outer import OuterStrip, RegisterTile
from numgemm.cpu.kernels.strips import Lookahead, StripArguments
from numgemm.cpu.kernels.windows import Windows, WindowTable, advance, digits, position
from numgemm.cpu.machine.native import Piece
from numgemm.cpu.runtime.job import WORD, Frame, Words, stack_words


@dataclass(frozen=True)
class TapFinder(Piece):
    """Stages the taps' addresses, with a `WindowStager`'s arguments. A row of padding comes last."""

    dtype: DType

    def emit(
        self,
        at: Value,
        row: Value,
        k: Value,
        rows: Value,
        depth: Value,
        padded: Value,
        target: Value,
        pitch: Value,
    ) -> None:
        windows, size, lanes = Windows(Frame(at)), self.dtype.itemsize, self.unit.bytes // WORD
        channels, space = windows.own.channels, windows.slides[2:]
        padding, fill = target + rows * pitch, windows.fill(self.dtype).splat(self.unit.bytes // size)
        for offset in loop(0, minimum(channels, depth) * size, self.unit.bytes):
            store(padding + offset, fill)

        *first_tap, skipped = digits(k, [*[slide.taps for slide in space], channels])
        count, tap = (skipped + depth + channels - 1) // channels, [Variable(x) for x in first_tap]
        offsets, *reaches = (stack_words(count + lanes) for _ in range(1 + len(space)))
        for t in loop(0, count):
            for slide, index, reach in zip(space, tap, reaches, strict=True):
                reach[t] = index.value * slide.dilation
            offsets[t] = sum(
                [reach[t] * x.stride for x, reach in zip(space, reaches, strict=True)], constant(0)
            )
            tap[-1].value += 1
            advance(tap, [slide.taps for slide in space])
        offsets[0] += skipped * size

        window, done, x = [Variable(i) for i in windows.at_row(row)], Variable(0), space[-1]
        with repeat_while(lambda: done.value < rows):
            now = [i.value for i in window]
            line, length = (
                windows.line(now, (constant(0),) * 2)[0],
                minimum(x.windows - now[-1], rows - done.value),
            )
            starts = [position(slide, i, 0) for slide, i in zip(space, now[2:], strict=True)]
            is_clear = _is_inside(space[0], starts[0]) & _is_inside(space[1], starts[1])
            for i in loop(0, length):
                starts[-1] = position(x, now[-1] + i, 0)
                corner, found = line + starts[-1] * x.stride, Words(target + (done.value + i) * pitch)

                def inside() -> None:
                    for t in loop(0, count * WORD, self.unit.bytes):
                        store(found.address + t, load(offsets.address + t, INT64, lanes) + corner)  # noqa: B023

                def at_an_edge() -> None:
                    for t in loop(0, count):
                        exists = [
                            (start + reach[t]).view(UINT64) < slide.size.view(UINT64)
                            for slide, start, reach in zip(space, starts, reaches, strict=True)  # noqa: B023
                        ]
                        found[t] = select(exists[0] & exists[1] & exists[2], corner + offsets[t], padding)  # noqa: B023

                branch(is_clear & _is_inside(x, starts[-1]), inside, at_an_edge)
            done.value += length
            window[-1].value += length
            advance(window, [slide.windows for slide in windows.slides])


def _is_inside(slide: Slide, start: Value) -> Value:
    return (start >= 0) & (start + (slide.taps - 1) * slide.dilation < slide.size)


@dataclass(frozen=True)
class IndirectStrip(OuterStrip):
    def tile(self, x: StripArguments, panels: list[Value], across: int, ahead: Lookahead) -> RegisterTile:
        return _IndirectTile(self, x, panels, across, ahead)


class _IndirectTile(RegisterTile):
    def compute(self, starts: Sequence[Value]) -> list[list[Value]]:
        x, totals, size = self.x, self._variables(starts), self.dot.a.itemsize
        channels = x.frame.job.table[WindowTable._fields.index("channels")]
        first, last, tap = Variable(0), Variable(channels - x.start % channels), Variable(x.a)
        with repeat_while(lambda: first.value < x.depth):
            self._rows = [
                load(tap.value + x.a_pitch * i, INT64) - first.value * size for i in range(self.strip.rows)
            ]
            self._run(totals, first.value, minimum(last.value, x.depth), ())
            first.value, last.value, tap.value = last.value, last.value + channels, tap.value + WORD
        return [[total.value for total in row] for row in totals]

    def _row_of_a(self, row: int) -> Value:
        return self._rows[row]
