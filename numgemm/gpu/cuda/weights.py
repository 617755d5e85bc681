"""Quantised weights on NVIDIA's `mma.sync`: what their decoding needs of PTX, and their tiles."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from numgemm.codegen.values import Value
from numgemm.core.dtypes import UINT32
from numgemm.core.problems import A
from numgemm.gpu.cuda import mma
from numgemm.gpu.cuda.toolchain.assembly import PTX_TYPES, emit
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


@dataclass(frozen=True)
class WarpMultiplier(Multiplier):
    def permute(self, low: Value, high: Value, selector: Value) -> Value:
        return emit("prmt.b32 $0, {0}, {1}, {2};", low, high, selector, results=[UINT32], pure=True)[0]

    def multiply_add_pairs(self, x: Value, y: Value, z: Value) -> Value:
        name = PTX_TYPES[self.instruction.types[A].name]
        return emit(f"fma.rn.{name}x2 $0, {{0}}, {{1}}, {{2}};", x, y, z, results=[UINT32], pure=True)[0]


@functools.cache
def family(capability: Capability) -> WeightProducts:
    multipliers = tuple(map(WarpMultiplier, mma.family(capability).instructions))
    choices = tuple((tile, Transport(), multipliers) for tile in TILES)
    return WeightProducts("sm_{}{} weights".format(*capability), choices)
