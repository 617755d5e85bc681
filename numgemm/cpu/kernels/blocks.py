"""Reads the blocks of a compact `b`. One reader serves every format, for products and for `take`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

from numgemm.codegen.control import load, loop, store
from numgemm.codegen.convert import cast
from numgemm.codegen.decoding import Decoder, look_up
from numgemm.codegen.values import Value, ValueLike, constant, shuffle
from numgemm.core.compact import PANEL, STEP, Compact
from numgemm.core.dtypes import FLOAT16, FLOAT32, FLOATS, INT8, INT32, UINT8, UINT32
from numgemm.cpu.machine.dots import Dot
from numgemm.cpu.machine.vectors import joined


class Block:
    """One block of `lanes` neighbouring columns, from `column` of the panel that has it at `address`."""

    def __init__(self, form: Compact, address: Value, column: ValueLike, lanes: int) -> None:
        self.form, self._address, self._column, self._lanes = form, address, column, lanes
        self._units = [
            cast(load(address + (column + i * PANEL) * 2, FLOAT16, lanes), FLOAT32) for i in range(form.terms)
        ]

    def terms(self, group: ValueLike) -> list[Value]:
        """The scale of one of its groups, and the offset if there is one."""
        form, lanes = self.form, self._lanes
        if not form.multiplier_bits:
            return self._units
        place = (
            self._address + form.multipliers_offset + group * (form.multiplier_bytes * PANEL) + self._column
        )
        if form.multiplier_bits == 8:
            multipliers = [load(place + i * PANEL, INT8, lanes) for i in range(form.terms)]
        else:
            both = cast(load(place, UINT8, lanes), INT32)
            multipliers = [both & 15, both >> 4]
        return [unit * cast(x, FLOAT32) for unit, x in zip(self._units, multipliers, strict=True)]

    def quads(self, step: ValueLike) -> Callable[[int], Value]:
        """Gives each quad of a step: a word for each column, whose bytes are its codes."""
        form = self.form
        corner = self._address + form.words_offset + step * form.step_bytes + self._column * 4
        word = functools.cache(lambda i: load(corner + i * 4 * PANEL, UINT32, self._lanes))

        def quad(index: int) -> Value:
            parts = [
                (
                    word(x.word) >> x.shift - x.place
                    if x.shift >= x.place
                    else word(x.word) << x.place - x.shift
                )
                & x.mask << x.place
                for x in form.bits_of(index)
            ]
            return functools.reduce(operator.or_, parts)

        return quad


def groups_of_step(form: Compact, step: Value) -> list[tuple[Value, range]]:
    """Each one's place in the block, and its quads."""
    count, quads = STEP // form.group_size, form.group_size // 4
    return [(step * count + i, range(i * quads, (i + 1) * quads)) for i in range(count)]


def as_bytes(form: Compact, quad: Value, shift: int) -> Value:
    """The values plus `shift`."""
    codes, addend = quad.view(UINT8), shift - form.bias
    return look_up(codes, [x + addend for x in form.table]) if form.table else codes + addend


def dot_words(form: Compact, dot: Dot, quad: Value) -> list[Value]:
    """The words that a dot instruction takes. Floats still have the bias, which `float_decoder` takes off."""
    x = as_bytes(form, quad, form.bias if dot.lane in FLOATS else dot.shift)
    if dot.group == 4:
        return [x.view(INT32)]
    size, zeros = 4 // dot.group, constant(0, UINT8, x.lanes)

    def widened(first: int) -> Value:
        lanes = [x.lanes if i % size else i - i % 4 + first + i % 4 // size for i in range(x.lanes)]
        return cast(shuffle(x, lanes, zeros).view(INT32), dot.lane)

    return [widened(first) for first in range(0, 4, dot.group)]


def float_decoder(form: Compact, dot: Dot, terms: list[Value], zero_point: Value | None) -> Decoder:
    """Every product of a code and a scale is exact, so the bias can join the offset."""
    scale, offset = (*[cast(x, dot.lane) for x in terms], None)[:2]
    if zero_point is not None:
        return Decoder(zero_point + form.bias, scale, offset)
    assert scale is not None and not (form.bias and offset is not None)
    return Decoder(None, scale, scale * -form.bias if form.bias else offset)


def dequantize(form: Compact, address: Value, column: Value, target: Value) -> None:
    """Stores one column's block as float32s."""
    block = Block(form, address, column, 1)
    for step in loop(0, form.length // STEP):
        quad = block.quads(step)
        for group, quads in groups_of_step(form, step):
            codes = _in_a_row([quad(q) for q in quads])
            decode = Decoder(None, *[term.lane(0) for term in block.terms(group)])
            values = cast(as_bytes(form, codes, 0).view(INT8), FLOAT32)
            store(target + group * form.group_size * FLOAT32.itemsize, decode(values))


def _in_a_row(vectors: list[Value]) -> Value:
    half = len(vectors) // 2
    return joined(_in_a_row(vectors[:half]), _in_a_row(vectors[half:])) if half else vectors[0]
