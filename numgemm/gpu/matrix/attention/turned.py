"""Attention's two products, transposed, for an instruction whose threads hold whole columns of the sums.

A thread then has one query, with all its scores and sums. So its softmax needs no other thread, and its
weights are the next product's `b` as they are.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from numgemm.codegen.control import Variable, loop, when
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, constant, select
from numgemm.core.dtypes import FLOAT32, INT32, UINT16, UINT32
from numgemm.core.problems import KEYS, QUERIES, VALUES, A, B
from numgemm.core.strides import ceil_div
from numgemm.gpu.common.family import ceil_power_of_two
from numgemm.gpu.common.kernel import DeviceLimits, Needs
from numgemm.gpu.common.runs import from_words, scalars, split_floats, to_words, vector
from numgemm.gpu.matrix.attention.group import LANES, WarpRows, WarpTile
from numgemm.gpu.matrix.attention.kernel import MatrixAttentionKernel
from numgemm.gpu.matrix.attention.products import RowWords, WarpProducts
from numgemm.gpu.tiles.multipliers import BlockRows, Fragments, multiply, zero_sums

_DEPTH = 16  # the keys of one instruction, and of a warp in each step
_MOST_COLUMNS = 128  # whose sums a thread has the registers for


def tiles(width: int, warp: int, limits: DeviceLimits) -> list[WarpTile]:
    """The tile for many rows, and the tile for few."""
    slices = ceil_power_of_two(ceil_div(width, _MOST_COLUMNS))
    tile = functools.partial(WarpTile, width, warp, stages=1, resident=1, warp=warp, quad=1, slices=slices)
    tall = [tile(rows // warp, 1, _DEPTH) for rows in (64, 32)]
    thin = [tile(1, shares, _DEPTH * shares) for shares in (4, 2)]
    return [
        next(x for x in both if x.local_bytes <= limits.local_bytes and x.threads <= limits.threads)
        for both in (tall, thin)
    ]


class _TurnedProducts(WarpProducts):
    @staticmethod
    def zero_sums(group: WarpRows) -> BlockRows:
        """Each block is one vector. As scalars, Intel's compiler copies them all, and spills."""
        sizes = [LANES] * (group.tile.warp_columns // LANES) + [0, 0]
        return [[Variable(constant(0, FLOAT32, lanes)) for lanes in sizes]]

    def score(self, stage: Value, meanwhile: Callable[[], None]) -> BlockRows:
        meanwhile()
        group, instruction, zero = self._group, self._group.design.scoring, constant(0, INT32)
        scores = zero_sums(instruction, group.warp_keys, group.tile.warp)
        first = group.share * group.warp_keys
        # The loop has a run-time length, or Intel's compiler would unroll it, read far ahead and spill.
        for byte in loop(zero, 2 * cast(group.fields.d, INT32), 2 * _DEPTH):
            keys = Fragments(group.gpu, instruction, A, self.copiers[KEYS].sheet, stage + byte, first)
            queries = Fragments(group.gpu, instruction, B, self.copiers[QUERIES].sheet, byte, group.warp_top)
            multiply(instruction, scores, keys, queries, 2 * _DEPTH)
        return [[cell for (cell,) in scores]]

    def _own_mask(self, kept: Sequence[Value]) -> Value:
        """The mask of this thread's one or two lines of values. `kept` has a word for each pair of keys."""
        key, (word, *others) = self._group.row * (_DEPTH // self._group.tile.warp), kept
        for pair, other in enumerate(others, 1):
            word = select(key // 2 == pair, other, word)
        return word >> cast(key % 2 * 16, UINT32)

    def _values(self, stage: Value, first: int, mask: Value | None) -> list[Value]:
        """This thread's piece of each of a chunk's columns, which are the lines of `a`."""
        group, sheet, each = self._group, self.copiers[VALUES].sheet, _DEPTH // self._group.tile.warp
        corner = stage + sheet.corner(group.share * _DEPTH + group.row * each, group.warp_left // LANES)
        offsets = [sheet.beyond(corner, sheet.corner(key, first // LANES)) for key in range(each)]
        chunks = [from_words(scalars(group.gpu.load_local(x, UINT32, 4)), UINT16) for x in offsets]
        pieces = [to_words(elements)[0] for elements in zip(*chunks, strict=True)]
        return pieces if mask is None else [x & cast(mask, x.dtype) for x in pieces]

    def add_values(self, stage: Value, sums: BlockRows, weights: RowWords, kept: Sequence[Value]) -> None:
        group, instruction, (row,), (own,) = self._group, self._group.design.weighing, sums, weights
        dtype, mask = instruction.types[B], self._own_mask(kept) if kept else None
        terms = split_floats(own, dtype, group.design.terms)[::-1]
        rounded = [cast(x, FLOAT32) for x in from_words(terms[0], dtype)] if len(terms) == 1 else own
        row[-1].value += sum(rounded[1:], rounded[0])
        for first, cell in zip(range(0, group.tile.warp_columns, LANES), row, strict=False):
            # Without a branch around each block of columns, the compiler works on all at once, and spills.
            with when(group.e > group.warp_left + first):
                # Weights that keep all their bits get ordinary additions, whose rounding is known.
                values, is_apart = self._values(stage, first, mask), len(terms) > 1
                step = scalars(constant(0, FLOAT32, LANES) if is_apart else cell.value)
                for words in terms:
                    step = instruction.multiply(step, values, words)
                cell.value = cell.value + vector(step) if is_apart else vector(step)


class TurnedAttentionKernel(MatrixAttentionKernel):
    products = _TurnedProducts

    @property
    def needs(self) -> Needs:
        return super().needs._replace(doubles_registers=True)
