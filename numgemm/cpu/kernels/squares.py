"""Arm's matrix instructions, on a register tile.

Each adds two words of K to a square of sums: two rows by two columns. The factors stay staged as for a dot
instruction, and shuffles pair their words. The sums are the dot instruction's, bit for bit.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numgemm.codegen.control import load
from numgemm.codegen.values import Value, shuffle
from numgemm.cpu.machine.dots import Dot
from numgemm.cpu.machine.vectors import joined

# Shuffles of two vectors. Where b comes first, a square is transposed and has every other column.
_HALVES, _ALTERNATE = ((0, 1, 4, 5), (2, 3, 6, 7)), ((0, 4, 2, 6), (1, 5, 3, 7))
_ZIPPED = (0, 4, 1, 5), (2, 6, 3, 7)


def turn(dot: Dot, sums: Sequence[Sequence[Any]]) -> None:
    """Make each two rows of sums into squares, or the squares into rows again. An odd row stays as it is."""
    for upper, lower in zip(sums[::2], sums[1::2], strict=False):
        for x, y in zip(upper, lower, strict=True):
            both = x.value, y.value
            x.value, y.value = (
                shuffle(both[0], lanes, both[1]) for lanes in (_ALTERNATE if dot.is_b_first else _HALVES)
            )


def add_two_words(dot: Dot, sums: Sequence[Sequence[Any]], a: Sequence[Value], b: Sequence[Any]) -> None:
    """`a` has each row's address, and `b` a `StepReader` for each word."""
    rows = [load(place, dot.lane, 2) for place in a]
    pairs = [joined(x, y) for x, y in zip(rows[::2], rows[1::2], strict=False)]
    for v in range(len(sums[0])):
        words = [reader(0, v) for reader in b]
        for word in range(2 * (len(rows) % 2)):
            odd = shuffle(rows[-1], [word] * dot.lanes)
            sums[-1][v].value = dot.add_products(sums[-1][v].value, odd, words[word])
        for half, lanes in enumerate(_ALTERNATE if dot.is_b_first else _ZIPPED):
            columns = shuffle(words[0], lanes, words[1])
            for i, pair in enumerate(pairs):
                total, factors = sums[2 * i + half][v], (columns, pair) if dot.is_b_first else (pair, columns)
                total.value = dot.add_square(total.value, *factors)
