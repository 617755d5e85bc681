"""Chooses how the matrix kernel runs a product. These are pure functions, and need no GPU."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from numgemm.core.problems import A, Product
from numgemm.core.strides import ceil_div
from numgemm.gpu.common.kernel import DeviceLimits
from numgemm.gpu.common.repack import Lines
from numgemm.gpu.common.runs import VECTOR_BYTES
from numgemm.gpu.matrix.instructions import Instruction
from numgemm.gpu.matrix.kernel import MatrixTile
from numgemm.gpu.matrix.panels import STEP_BYTES

_MOST = 2**30  # sizes and indices are int32
_LEAST_ACROSS = 64  # lines that must lie side by side to fill the banks of local memory


class MatrixRoute(NamedTuple):
    tile: MatrixTile
    shares: int = 1  # of K
    copies: tuple[bool, bool] = (False, False)  # whether `a` and `b` are repacked first


def orders(instruction: Instruction, lines: int) -> list[bool]:
    """Whether a panel of so many lines runs along K: the answers that have a kernel."""
    return [True, False] if instruction.transposes and lines >= _LEAST_ACROSS else [True]


def along_k(factor: Lines, instruction: Instruction, lines: int) -> bool:
    is_denser = factor.line_stride == 0 or 0 < abs(factor.k_stride) <= abs(factor.line_stride)
    return is_denser or False not in orders(instruction, lines)


def readable_k(factor: Lines) -> int:
    """A packed matrix has zeros up to the end of a chunk."""
    return factor.line_stride // factor.dtype.itemsize if factor.is_packed else factor.k


def has_chunks(factor: Lines, is_along_k: bool) -> bool:
    """Whether a panel can read it 16 bytes at a time, if its address is aligned."""
    axes = (readable_k(factor), factor.k_stride), (factor.lines, factor.line_stride)
    (width, step), (_, pitch) = axes if is_along_k else axes[::-1]
    return (
        step == factor.dtype.itemsize
        and not math.gcd(width * step, pitch, *factor.batch_strides) % VECTOR_BYTES
    )


def count(problem: Product, tile: MatrixTile) -> int:
    return math.prod(problem.batch) * ceil_div(problem.m, tile.rows) * ceil_div(problem.n, tile.columns)


def share_length(problem: Product, shares: int) -> int:
    depth = STEP_BYTES // problem.dtypes[A].itemsize
    return ceil_div(problem.k, shares * depth) * depth


def choose(
    problem: Product,
    instruction: Instruction,
    tiles: Sequence[MatrixTile],
    limits: DeviceLimits,
    aligned: Sequence[bool],
) -> MatrixRoute | None:
    """None for the portable kernels. `aligned` is about the addresses of `a` and `b`."""
    if not problem.k or max(problem.m, problem.n, problem.k, *(count(problem, x) for x in tiles)) > _MOST:
        return None
    if min(problem.m, problem.n) <= 8 or max(problem.m, problem.n) <= 24:
        return None
    tile = min(
        tiles,
        key=lambda t: ceil_div(count(problem, t), limits.units) * t.rows * t.columns * (1 + 64 / t.rows),
    )
    a, b = (
        not (ok and has_chunks(x, along_k(x, instruction, lines))) and not x.is_broadcast
        for x, lines, ok in zip(Lines.of(problem), tile[:2], aligned, strict=True)
    )
    return MatrixRoute(tile, 1, (a, b))
