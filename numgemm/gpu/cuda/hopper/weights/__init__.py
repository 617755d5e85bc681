"""Quantised weights on Hopper: its tiles, and what fills and multiplies each."""

from __future__ import annotations

import functools

from numgemm.gpu.cuda import mma
from numgemm.gpu.cuda.hopper.weights.boxes import Boxes
from numgemm.gpu.cuda.hopper.weights.multiplier import WarpGroupMultiplier
from numgemm.gpu.cuda.hopper.weights.relay import Relay
from numgemm.gpu.matrix.weights.design import WeightTile
from numgemm.gpu.matrix.weights.family import WeightProducts
from numgemm.gpu.matrix.weights.multiplier import Multiplier

_FEW_ROWS = (
    WeightTile(8, 32, 1, 4, resident=4),
    mma.WEIGHT_TILES[1],
    WeightTile(16, 32, 1, 8),
    WeightTile(32, 32, 2, 4),
    WeightTile(8, 32, 1, 8, resident=2),
    WeightTile(16, 64, 4, 2, resident=3),
)
_PASSES = {32: 1, 64: 1, 96: 1, 128: 1, 192: 2, 256: 4}  # by a tile's rows
_MANY_ROWS = tuple(WeightTile(rows, 128, 8, passes=passes) for rows, passes in _PASSES.items())


@functools.cache
def family() -> WeightProducts:
    instructions = mma.family((9, 0)).instructions
    kinds = (_FEW_ROWS, Boxes(), Multiplier), (_MANY_ROWS, Relay(), WarpGroupMultiplier)
    choices = [(tile, way, tuple(map(kind, instructions))) for tiles, way, kind in kinds for tile in tiles]
    return WeightProducts("sm_90a weights", tuple(choices), mma.weights((9, 0)).for_windows)
