"""The family of attention on matrix instructions: which calls it takes, and how it shares them out."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from numgemm.core.cache import memoized
from numgemm.core.dtypes import BFLOAT16, BOOL, FLOAT8_E4M3, FLOAT8_E5M2, FLOAT32, HALVES, DType
from numgemm.core.problems import MASK, OUT, VALUES, Attention, AttentionForm, Problem
from numgemm.core.strides import ceil_div, round_up
from numgemm.gpu.common.commands import Grid, Launch, Place
from numgemm.gpu.common.family import Machine
from numgemm.gpu.common.kernel import RESERVED_BYTES, DeviceLimits
from numgemm.gpu.matrix.attention import turned
from numgemm.gpu.matrix.attention.group import WarpTile
from numgemm.gpu.matrix.attention.kernel import MatrixAttentionKernel
from numgemm.gpu.portable import attention
from numgemm.gpu.portable.joining import JoinKernel
from numgemm.gpu.tiles.instructions import Instruction
from numgemm.gpu.tiles.survey import SurveyKernel

_WIDTHS = (32, 48, 64, 80, 96, 128, 160, 192, 256)
_WIDER = (384, 512, 576)  # of keys, whose values then take a launch for each slice of the greatest width
_BYTES = FLOAT8_E4M3, FLOAT8_E5M2  # either 16-bit type holds them exactly
_EXACT_TERMS = 3  # of bfloat16, for a float32

_BAND_BYTES = 8 << 20  # of keys and values, which should stay in the cache
_FEW_ROWS = 32
_FEW_KEYS = 1024  # up to which the thin tile is the quicker way to fill an idle device
_MOST_ROUNDS = 5
_MOST_RESIDENT, _MOST_LEAN_WIDTH = 4, 128  # With wider heads, so many groups would spill.
_SURVEYED_SCORES = 2**17

_MOST = 2**30  # sizes and indices are int32

_Kernels = dict[WarpTile, MatrixAttentionKernel]


def tiles(width: int, is_direct: bool, is_crowded: bool, limits: DeviceLimits) -> list[WarpTile]:
    """For many rows, and for few. Keys that come through registers leave too few for 32 rows a warp.

    A mask or a cap crowds the registers too.
    """
    tall = [WarpTile(width, 16, 4, 1, side, 1, 2) for side in (64, 32) if side * width <= 64 * 192]
    tall.append(WarpTile(width, 16, 2, 1, 16, 1, 2))
    if is_direct and width <= 64 and not is_crowded:
        has_room = limits.local_bytes >= 3 * WarpTile(64, 32, 4, 1, 64, 1, 3).local_bytes
        tall.insert(0, WarpTile(width, 32, 4, 1, 64, 1, 3 if has_room else 2))
    elif is_direct and 64 < width <= 128:
        tall.insert(0, WarpTile(width, 32, 4, 1, *((32, 2) if is_crowded else (64, 1)), 2))
    thin = [WarpTile(width, 16, 1, shares, 16 * shares, 1, 2) for shares in (4, 2)]
    if is_direct:
        thin.insert(0, replace(thin[0], stages=2))
    return [x for both in (tall, thin) for x in [x for x in both if x.local_bytes <= limits.local_bytes][:1]]


def _in_more_groups(tile: WarpTile, limits: DeviceLimits) -> WarpTile:
    """An fp8 cache comes through registers, so only more groups keep more of it on its way."""
    has_room = _MOST_RESIDENT * (tile.local_bytes + RESERVED_BYTES) <= limits.local_bytes
    return replace(tile, resident=_MOST_RESIDENT) if has_room else tile


def wider_tiles(key_width: int, limits: DeviceLimits) -> list[WarpTile]:
    """For many rows and for few, or none if either does not fit."""
    tile = functools.partial(WarpTile, _WIDTHS[-1], 16, stages=1, resident=1, wider=key_width)
    kinds = [tile(8, 1, 32), tile(4, 1, 32), tile(2, 1, 16)], [tile(1, 4, 64), tile(1, 2, 32)]
    found = [x for kind in kinds for x in [x for x in kind if x.local_bytes <= limits.local_bytes][:1]]
    return found if len(found) == len(kinds) else []


def choose(problem: Attention, tall: WarpTile, thin: WarpTile, units: int) -> tuple[WarpTile, int]:
    """The tile, and into how many parts to split the keys."""
    count, matrices = problem.heads * problem.m, math.prod(problem.batch)
    is_few = count <= _FEW_ROWS or (
        4 * matrices * ceil_div(count, tall.rows) <= units and problem.n <= _FEW_KEYS
    )
    tile = thin if is_few else tall
    groups, steps = matrices * ceil_div(count, tile.rows), ceil_div(max(problem.n, 1), tile.side)
    if not is_few:  # its parts take much scratch, so they only fill an idle device
        return tile, attention.fewest_parts(groups, steps, units * tile.resident, 1)
    # With two stages, one group keeps a multiprocessor's loads going.
    slots = units if tile.stages > 1 else units * tile.resident
    return tile, attention.fewest_parts(groups, steps, slots, _MOST_ROUNDS)


@memoized
def _kernels(
    machine: Machine, family: MatrixAttention, dtypes: tuple[DType, ...], form: AttentionForm, size: int
) -> list[_Kernels]:
    """Loads the kernels of all lengths, for heads of this size. There are none for what it does not take.

    For a bool mask, those that follow a survey come after those that do not.
    """
    (result, q, k, v), by_type = dtypes[:MASK], {x.types: x for x in reversed(family.instructions)}
    is_rounded = q == v == result  # else the weights keep all their bits, which float16 lacks the range for
    weights = v if is_rounded else BFLOAT16
    scoring, weighing = by_type.get((FLOAT32, q, q)), by_type.get((FLOAT32, weights, weights))
    if not (scoring and weighing and q in HALVES and k in (q, *_BYTES) and v in (weights, *_BYTES)):
        return []
    width, has_bools = next(x for x in _WIDTHS + _WIDER if x >= size), form.has_mask and dtypes[MASK] == BOOL
    is_direct, terms = is_rounded and k == q and scoring.copies_ahead, 1 if is_rounded else _EXACT_TERMS
    kind: type[MatrixAttentionKernel]
    if width in _WIDER:
        kind, found = MatrixAttentionKernel, wider_tiles(width, machine.limits)
        if not (found and is_direct):
            return []
    elif scoring.holds_columns:
        kind, found = turned.TurnedAttentionKernel, turned.tiles(width, scoring.warp, machine.limits)
    else:
        is_crowded = form.has_mask or form.is_capped
        kind, found = MatrixAttentionKernel, tiles(width, is_direct, is_crowded, machine.limits)
        if k in _BYTES and v in _BYTES and scoring.converts_float8 and width <= _MOST_LEAN_WIDTH:
            found[1] = _in_more_groups(found[1], machine.limits)
    pairs = []
    for has_chart in (False, True)[: 1 + has_bools]:
        names = attention.slot_names(dtypes, FLOAT32, has_chart)
        tall, thin = (kind(scoring, weighing, terms, names, form, tile) for tile in found)
        pairs.append((family.adapt(tall) if family.adapt and width in _WIDTHS else tall, thin))
    surveys = [SurveyKernel(form.is_windowed)] * has_bools
    for kernel in (JoinKernel(FLOAT32, result), *surveys, *itertools.chain(*pairs)):
        machine.load(kernel)
    return [{kernel.tile: kernel for kernel in pair} for pair in pairs]


@dataclass(frozen=True, eq=False)
class MatrixAttention:
    name: str
    instructions: tuple[Instruction, ...]  # the best first
    adapt: Callable[[MatrixAttentionKernel], MatrixAttentionKernel] | None  # the kernel for many rows

    def kernels(self, machine: Machine, problem: Attention) -> list[_Kernels]:
        size = max(problem.d, min(problem.e, _WIDTHS[-1]))
        if problem.working != FLOAT32 or max(problem.d, problem.e) > _WIDER[-1]:
            return []
        return _kernels(machine, self, problem.dtypes, problem.form, int(size))

    def prepare(self, machine: Machine, problem: Problem) -> Launch | None:
        if not isinstance(problem, Attention):
            return None
        count, matrices, n = problem.heads * problem.m, math.prod(problem.batch), max(problem.n, 1)
        if max(count * matrices, 2 * n) >= _MOST or not (pairs := self.kernels(machine, problem)):
            return None
        is_surveyed = attention.is_worth_a_survey(problem, machine.limits.units, _SURVEYED_SCORES)
        tall, thin = kernels = pairs[is_surveyed]
        tile, parts = choose(problem, tall, thin, machine.limits.units)
        if problem.e <= tile.width:
            return self.launch(machine, problem, kernels[tile], parts)
        commands, launches = [], []
        for first in range(0, problem.e, tile.width):
            own = problem._replace(e=min(problem.e - first, tile.width))
            launches.append(self.launch(machine, own, kernels[tile], parts))
            commands += launches[-1].using(
                {x: Place(x, first * problem.strides[x][-1]) for x in (OUT, VALUES)}
            )
        return launches[0]._replace(commands=commands)

    def launch(
        self, machine: Machine, problem: Attention, kernel: MatrixAttentionKernel, parts: int
    ) -> Launch:
        tile, count, n = kernel.tile, problem.heads * problem.m, max(problem.n, 1)
        length = round_up(ceil_div(n, parts), tile.side)
        matrices = math.prod(problem.batch) * ceil_div(n, length)
        band = min(ceil_div(_BAND_BYTES, 4 * tile.key_width * length), matrices)
        name, groups = f"{self.name} attention {tile.rows}x{tile.side}", matrices * ceil_div(count, tile.rows)
        return attention.launch(
            machine, problem, name, kernel, Grid(groups), length, kernel.is_surveyed, matrices, band
        )

    def prepare_all(self, machine: Machine, problem: Problem) -> None:
        if isinstance(problem, Attention):
            self.kernels(machine, problem)
