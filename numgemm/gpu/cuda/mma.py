"""NVIDIA's `mma.sync` instructions, which every GPU from compute capability 7.5 has, and their tiles."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value
from numgemm.core.dtypes import (
    BFLOAT16,
    FLOAT8_E4M3,
    FLOAT8_E5M2,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT8,
    INT32,
    UINT8,
    UINT32,
    DType,
)
from numgemm.core.problems import A
from numgemm.gpu.common.kernel import GpuTarget
from numgemm.gpu.common.runs import from_words, rounded_pairs
from numgemm.gpu.cuda.toolchain.assembly import PTX_TYPES, emit, shared_start
from numgemm.gpu.cuda.toolchain.compiler import Capability
from numgemm.gpu.matrix.attention.family import MatrixAttention
from numgemm.gpu.matrix.attention.kernel import MatrixAttentionKernel
from numgemm.gpu.matrix.family import MatrixProducts
from numgemm.gpu.matrix.kernel import MatrixTile
from numgemm.gpu.matrix.weights.design import WeightTile
from numgemm.gpu.matrix.weights.family import WeightProducts
from numgemm.gpu.matrix.weights.multiplier import Multiplier
from numgemm.gpu.matrix.weights.transport import Transport
from numgemm.gpu.tiles.instructions import WORDS, Instruction, Spread

_TURING, _AMPERE, _ORIN, _ADA, _HOPPER = (7, 5), (8, 0), (8, 7), (8, 9), (9, 0)
_QUICK_FLOAT64 = (_AMPERE, _HOPPER, (10, 0))  # the others run these instructions no quicker than plain ones

_BYTES = [(INT32, a, b) for a in (INT8, UINT8) for b in (INT8, UINT8)]
_FLOAT8S = [(FLOAT32, a, b) for a in (FLOAT8_E4M3, FLOAT8_E5M2) for b in (FLOAT8_E4M3, FLOAT8_E5M2)]
_DOUBLES = [(FLOAT64, FLOAT64, FLOAT64)]

# The blocks of a fragment and how they are spread, as the PTX manual's "Matrix Fragments" sections give them.
_ONE, _TALL, _DEEP = ((0, 0),), ((0, 0), (1, 0)), ((0, 0), (0, 1))
_SQUARE = ((0, 0), (1, 0), (0, 1), (1, 1))
_NARROW = Spread(8, 4, 8), WORDS, WORDS
_WIDE = Spread(8, 4, 16), Spread(8, 4, 8), Spread(8, 4, 8)

# The least capability, the shape, the types, and the fragments of `a`, `b` and the sums. The best is first.
_TABLE = (
    (_HOPPER, "m16n8k4", _DOUBLES, _WIDE, (_TALL, _ONE, _TALL)),
    (_ADA, "m16n8k32", _FLOAT8S, _NARROW, (_SQUARE, _DEEP, _TALL)),
    (_AMPERE, "m8n8k4", _DOUBLES, _WIDE, (_ONE, _ONE, _ONE)),
    (_AMPERE, "m16n8k16", [(FLOAT32, x, x) for x in (FLOAT16, BFLOAT16)], _NARROW, (_SQUARE, _DEEP, _TALL)),
    (_AMPERE, "m16n8k32", _BYTES, _NARROW, (_SQUARE, _DEEP, _TALL)),
    (_TURING, "m16n8k8", [(FLOAT32, FLOAT16, FLOAT16)], _NARROW, (_TALL, _ONE, _TALL)),
    (_TURING, "m8n8k16", _BYTES, _NARROW, (_ONE, _ONE, _ONE)),
)

WEIGHT_TILES = (
    WeightTile(8, 64, 2, 4, resident=2),
    WeightTile(16, 64, 2, 4, resident=2),
    WeightTile(16, 32, 1, 4, resident=2),
    WeightTile(32, 128, 4, resident=2),
    WeightTile(64, 128, 4, resident=2),
    WeightTile(128, 256, 8),
)


def _tiles(capability: Capability) -> tuple[tuple[MatrixTile, ...], ...]:
    # A step that comes through registers has arrived before the next starts, so two stages do.
    stages, deep = (3, 6) if capability >= _AMPERE else (2, 2)
    # 10.x and 11.0 widen fp8 to float16 in registers, which leaves fewer for the sums.
    lesser = (
        MatrixTile(128, 64, 4, 2, stages) if capability[0] in (10, 11) else MatrixTile(128, 128, 2, 4, stages)
    )
    return (
        (MatrixTile(128, 256, 2, 4, stages), lesser, MatrixTile(128, 64, 4, 2, stages)),
        (MatrixTile(64, 64, 2, 2, stages, resident=2),),
        (MatrixTile(16, 64, 1, 4, deep, resident=3),),
    )


@dataclass(frozen=True)
class Mma(Instruction):
    shape: str

    def multiply(self, sums: Sequence[Value], a: Sequence[Value], b: Sequence[Value]) -> list[Value]:
        names = (f"${index}" for index in itertools.count())
        total, left, right = ("{" + ", ".join(itertools.islice(names, len(x))) + "}" for x in (sums, a, b))
        types = ".".join(PTX_TYPES[dtype.name] for dtype in (*self.types, self.types[0]))
        text = f"mma.sync.aligned.{self.shape}.row.col.{types} {total}, {left}, {right}, {total};"
        return emit(text, *a, *b, updated=sums)

    def multiply_add_pairs(self, x: Value, y: Value, z: Value) -> Value:
        name = PTX_TYPES[self.types[A].name]
        return emit(f"fma.rn.{name}x2 $0, {{0}}, {{1}}, {{2}};", x, y, z, results=[UINT32], pure=True)[0]

    def permute(self, low: Value, high: Value, selector: Value) -> Value:
        return emit("prmt.b32 $0, {0}, {1}, {2};", low, high, selector, results=[UINT32], pure=True)[0]

    def widen_pair(self, pair: Value, dtype: DType) -> Value:
        if not self.converts_float8:
            return super().widen_pair(pair, dtype)
        text = f"cvt.rn.f16x2.{PTX_TYPES[dtype.name]}x2 $0, {{0}};"
        halves = emit(text, pair, results=[UINT32], pure=True)
        if self.types[A] == FLOAT16:
            return halves[0]
        return rounded_pairs([cast(x, FLOAT32) for x in from_words(halves, FLOAT16)], self.types[A])[0]

    def load_blocks(self, gpu: GpuTarget, offset: Value, transposes: bool) -> list[Value]:
        name = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposes}.shared.b16"
        return emit(name + " {$0, $1, $2, $3}, [{0}];", shared_start(gpu) + offset, results=[UINT32] * 4)

    def start_copy(
        self, gpu: GpuTarget, offset: Value, source: Value, size: Value, wanted: Value, room: int = 16
    ) -> None:
        caching = "cg" if room == 16 else "ca"  # Only whole chunks can bypass the first-level cache.
        text = (
            "{ .reg .pred wanted; setp.ne.u32 wanted, {3}, 0; "
            f"@wanted cp.async.{caching}.shared.global [{{0}}], [{{1}}], {room}, {{2}}; }}"
        )
        emit(text, shared_start(gpu) + offset, source, size, cast(wanted, INT32))

    def await_copies(self, pending: int) -> None:
        if self.copies_ahead:
            emit(f"cp.async.commit_group; cp.async.wait_group {pending};")


@functools.cache
def family(capability: Capability) -> MatrixProducts:
    instructions = [
        Mma(types, spreads, a, b, sums, capability >= _AMPERE, shape, converts_float8=capability >= _ADA)
        for least, shape, all_types, spreads, (a, b, sums) in _TABLE
        for types in all_types
        if capability >= least and (types not in _DOUBLES or capability in _QUICK_FLOAT64)
    ]
    return MatrixProducts("sm_{}{} mma".format(*capability), tuple(instructions), _tiles(capability))


@functools.cache
def beside_wgmma() -> MatrixProducts:
    """The one type that Hopper's own instructions lack."""
    whole = family(_HOPPER)
    return replace(whole, instructions=tuple(x for x in whole.instructions if x.types in _DOUBLES))


@functools.cache
def weights(capability: Capability) -> WeightProducts:
    multipliers = tuple(map(Multiplier, family(capability).instructions))
    choices = tuple((tile, Transport(), multipliers) for tile in WEIGHT_TILES)
    return WeightProducts("sm_{}{} weights".format(*capability), choices, choices[-3:])


def _in_short_steps(kernel: MatrixAttentionKernel) -> MatrixAttentionKernel:
    """Blackwell's code takes more registers, and would spill."""
    tile = kernel.tile
    return replace(kernel, tile=replace(tile, side=32, stages=2)) if tile.warp_rows == 32 else kernel


def _in_fewer_groups(kernel: MatrixAttentionKernel) -> MatrixAttentionKernel:
    """Orin has the memory for three, but its code would spill with a third of the registers."""
    return replace(kernel, tile=replace(kernel.tile, resident=min(kernel.tile.resident, 2)))


@functools.cache
def attention(capability: Capability) -> MatrixAttention:
    products = family(capability)
    adapt = _in_short_steps if capability[0] >= 10 else _in_fewer_groups if capability == _ORIN else None
    return MatrixAttention(products.name, products.instructions, adapt)
