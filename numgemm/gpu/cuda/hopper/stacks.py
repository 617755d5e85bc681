"""Stacks of small 16-bit matrices that TMA cannot address. Copying them would take longer than the product.

The `mma` kernel reads them in place, a whole matrix in each group.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from numgemm.core.dtypes import HALVES
from numgemm.core.problems import A, B, Problem, Product
from numgemm.gpu.common.kernel import DeviceLimits
from numgemm.gpu.common.repack import Lines
from numgemm.gpu.cuda import mma
from numgemm.gpu.matrix.family import MatrixProducts
from numgemm.gpu.matrix.kernel import MatrixTile
from numgemm.gpu.matrix.offers import Route
from numgemm.gpu.matrix.routes import MatrixRoute
from numgemm.gpu.tiles.instructions import Instruction
from numgemm.gpu.tiles.panels import WORD_BYTES

_TILES = (
    MatrixTile(64, 64, 2, 2, stages=2, resident=5, reads_ahead=False),
    MatrixTile(128, 128, 2, 4, stages=3, resident=2, reads_ahead=False),
)
_LEAST_ROWS, _MOST_K = 12, 512
_MOST_MATRICES = 2**30  # Indices are int32.


class SmallStacks(MatrixProducts):
    turns_a = False

    def instruction_for(self, problem: Problem) -> Instruction | None:
        if not isinstance(problem, Product) or problem.gathering or problem.dtypes[A] not in HALVES:
            return None
        return super().instruction_for(problem) if problem.b_layout is None else None

    def route(self, problem: Product, limits: DeviceLimits, aligned: Sequence[bool]) -> MatrixRoute | None:
        if not (self.instruction_for(problem) and any(problem.strides[B][:-2])):
            return None
        a, b = Lines.of(problem)
        if b.has_chunks(b.is_along_k) or not (a.is_along_k and _has_words(a) and _has_words(b)):
            return None  # Without a copy of `b`, wgmma is as quick.
        if not (0 < problem.k <= _MOST_K and limits.units <= math.prod(problem.batch) < _MOST_MATRICES):
            return None
        tile = next((x for x in _TILES if x.columns // 2 < problem.n <= x.columns), None)
        return Route(tile) if tile and _LEAST_ROWS <= problem.m <= tile.rows else None


def _has_words(factor: Lines) -> bool:
    step, pitch = (factor.k_stride, factor.line_stride)[:: 1 if factor.is_along_k else -1]
    return step == factor.dtype.itemsize and not any([x % WORD_BYTES for x in (pitch, *factor.batch_strides)])


@functools.cache
def family() -> SmallStacks:
    whole = mma.family((9, 0))
    return SmallStacks(whole.name, whole.instructions, tuple((tile,) for tile in _TILES))
