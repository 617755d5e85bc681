"""Quantised weights on NVIDIA's `mma.sync`: what their decoding needs of PTX, and their tiles."""

from __future__ import annotations

import functools

from numgemm.gpu.cuda import mma
from numgemm.gpu.cuda.toolchain.compiler import Capability
from numgemm.gpu.matrix.weights.design import WeightTile
from numgemm.gpu.matrix.weights.family import WeightProducts
from numgemm.gpu.matrix.weights.multiplier import Multiplier
from numgemm.gpu.matrix.weights.transport import Transport

TILES = (
    WeightTile(8, 64, 2, 4, resident=2),
    WeightTile(16, 64, 2, 4, resident=2),
    WeightTile(16, 32, 1, 4, resident=2),
    WeightTile(32, 128, 4, resident=2),
    WeightTile(64, 128, 4, resident=2),
    WeightTile(128, 256, 8),
)


@functools.cache
def family(capability: Capability) -> WeightProducts:
    multipliers = tuple(map(Multiplier, mma.family(capability).instructions))
    choices = tuple((tile, Transport(), multipliers) for tile in TILES)
    return WeightProducts("sm_{}{} weights".format(*capability), choices)
