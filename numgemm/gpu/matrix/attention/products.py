"""A warp's two products: queries by keys, and weights by values.

Scores and weights never leave the registers, since a thread holds the same pairs of a block of sums as of a
block of `a`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from numgemm.codegen.control import Variable, when
from numgemm.codegen.values import Value, constant
from numgemm.core.dtypes import FLOAT32, INT32, UINT32
from numgemm.core.problems import KEYS, QUERIES, VALUES, A, B
from numgemm.gpu.common.kernel import GpuTarget
from numgemm.gpu.common.runs import VECTOR_BYTES, rounded_pairs, scalars, split_floats, vector
from numgemm.gpu.matrix.attention.group import QUAD, WarpRows
from numgemm.gpu.tiles.instructions import BLOCK_LINES
from numgemm.gpu.tiles.multipliers import BlockRows, Fragments, multiply, zero_sums
from numgemm.gpu.tiles.sources import copier_for

SQUARE = 2 * BLOCK_LINES  # the side of the four blocks that are loaded together

RowWords = list[list[Value]]  # for each block of rows


def across(gpu: GpuTarget, x: Value, distances: Iterable[int], join: Callable[..., Value]) -> Value:
    for distance in distances:
        x = join(x, gpu.exchange(x.view(UINT32), constant(distance, INT32)).view(x.dtype))
    return x


class WarpProducts:
    """The queries lie at the start of local memory. The stages of the keys follow, and then the values'."""

    # Whether keys and values each arrive while the other is multiplied. If not, both are copied straight
    # into the second of two stages, which spares a barrier.
    in_turns = True

    def __init__(self, group: WarpRows) -> None:
        self._group, design, tile = group, group.design, group.tile
        keys = tile.sheet(0, tile.rows).end
        values = keys + tile.stages * tile.stage_bytes
        room = 8 if tile.width <= 128 else 4  # beside the sums
        self.copiers = {
            slot: copier_for(instruction)(
                group.gpu, instruction, sheet, tile.threads, group.types[slot],
                staged=instruction.types[A], place=place, room=room,
            )
            for slot, instruction, sheet, place in [
                (QUERIES, design.scoring, tile.sheet(0, tile.rows), self._place_of_row),
                (KEYS, design.scoring, tile.sheet(keys, tile.side), group.place_of_key),
                (VALUES, design.weighing, tile.value_sheet(values), group.place_of_key),
            ]
        }  # fmt: skip

    @staticmethod
    def zero_sums(group: WarpRows) -> BlockRows:
        """The last two of each row hold its total, as if their values were 1."""
        return zero_sums(group.design.weighing, group.tile.warp_rows, group.tile.width + BLOCK_LINES)

    def _place_of_row(self, row: Any) -> Any:
        return row

    def share_lines(self) -> None:
        """Lets all warps multiply the lines that each thread has brought."""
        self._group.gpu.barrier()

    def scale_queries(self, power_of_two: Value) -> None:
        gpu, instruction, threads = self._group.gpu, self._group.design.scoring, self._group.tile.threads
        (factor,), size = (
            rounded_pairs([power_of_two] * 2, instruction.types[A]),
            self.copiers[QUERIES].sheet.end,
        )
        for first in range(0, size, threads * VECTOR_BYTES):
            with when((offset := gpu.thread() % threads * VECTOR_BYTES + first) < size):
                words = scalars(gpu.load_local(offset, UINT32, 4))
                scaled = [instruction.multiply_add_pairs(x, factor, constant(0, UINT32)) for x in words]
                gpu.store_local(offset, vector(scaled))

    def _own_keys(self, slot: int, stage: Value) -> Fragments:
        """This warp's share of a step's keys or values."""
        group, sheet, zero = self._group, self.copiers[slot].sheet, constant(0, INT32)
        instruction = group.design.scoring if slot == KEYS else group.design.weighing
        own = stage + group.share * sheet.corner(group.warp_keys, 0)
        return Fragments(group.gpu, instruction, B, sheet, own, zero, along_k=slot == KEYS)

    def score(self, stage: Value, meanwhile: Callable[[], None]) -> BlockRows:
        meanwhile()
        group, instruction, sheet = self._group, self._group.design.scoring, self.copiers[QUERIES].sheet
        scores = zero_sums(instruction, group.tile.warp_rows, group.warp_keys)
        queries = Fragments(group.gpu, instruction, A, sheet, constant(0, INT32), group.warp_top)
        multiply(instruction, scores, queries, self._own_keys(KEYS, stage), 2 * group.tile.key_width)
        return scores

    def total(self, sums: Sequence[Variable]) -> Value:
        """The total of a row's weights."""
        return sums[-1].value

    def add_values(self, stage: Value, sums: BlockRows, weights: RowWords, kept: Sequence[Value]) -> None:
        """Adds to the totals too. If there are words in `kept`, they mask each pair of keys' values."""
        group, instruction, staged = self._group, self._group.design.weighing, self._own_keys(VALUES, stage)
        terms = [split_floats(row, instruction.types[A], group.design.terms) for row in weights]
        (ones,), width = rounded_pairs([constant(1, FLOAT32)] * 2, instruction.types[A]), group.tile.width

        def add(sums: BlockRows, first: int) -> None:
            def values(block: int, key: int) -> Value:
                if (block := block + first // BLOCK_LINES) == width // BLOCK_LINES:
                    return ones
                return staged(block, key) & kept[key] if kept else staged(block, key)

            for term in reversed(range(group.design.terms)):
                own = functools.partial(lambda term, row, key: terms[row][term][key], term)
                multiply(instruction, sums, own, values, 2 * group.warp_keys)

        if group.design.terms == 1:
            add(sums, 0)
            return
        # The instruction rounds toward zero, which a long sum would show. Without a branch around each
        # square of columns, the compiler works on all of them at once, and spills.
        for first in range(0, width + 1, SQUARE):
            with when(group.e > first % width):
                step = zero_sums(instruction, group.tile.warp_rows, SQUARE if first < width else BLOCK_LINES)
                add(step, first)
                for row, news in zip(sums, step, strict=True):
                    for cell, new in zip(row[first // QUAD :], news, strict=False):
                        cell.value += new.value
