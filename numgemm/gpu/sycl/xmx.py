"""Intel's XMX instructions, as `cl_intel_subgroup_matrix_multiply_accumulate` describes them.

Each multiplies 8 rows by as many columns as the sub-group has threads, over 32 bytes of K. A thread holds a
piece of every row of `a`, and one whole column of `b` and of the sums.
"""

from __future__ import annotations

import functools
import operator
import typing
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from numgemm.codegen.convert import cast
from numgemm.codegen.target import current
from numgemm.codegen.values import Value, multiply_add, select
from numgemm.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8, INT32, UINT8, UINT32
from numgemm.core.problems import OUT, A, B
from numgemm.gpu.common.runs import from_words, rounded_pairs, scalars, vector
from numgemm.gpu.matrix.attention.family import MatrixAttention
from numgemm.gpu.matrix.family import MatrixProducts
from numgemm.gpu.matrix.kernel import MatrixTile
from numgemm.gpu.matrix.weights.design import WeightTile
from numgemm.gpu.matrix.weights.family import WeightProducts
from numgemm.gpu.matrix.weights.multiplier import Multiplier
from numgemm.gpu.matrix.weights.transport import Transport
from numgemm.gpu.sycl import runtime
from numgemm.gpu.sycl.target import SyclTarget
from numgemm.gpu.tiles.instructions import Instruction, Spread

_K_BYTES = 32
_NAMES = {FLOAT16: "f16", BFLOAT16: "bf16", INT8: "i8", UINT8: "u8"}
_TYPES = [(FLOAT32, x, x) for x in (FLOAT16, BFLOAT16)]
_TYPES += [(INT32, a, b) for a in (INT8, UINT8) for b in (INT8, UINT8)]
_ROWS, _HALVES = tuple((row, 0) for row in range(8)), ((0, 0), (0, 1))

# For each size of sub-group, how the blocks of the sums, `a` and `b` are spread.
_TABLE = {
    8: (Spread(1, 8, 4), Spread(1, 8, 4), Spread(8, 1, 16)),
    16: (Spread(1, 16, 4), Spread(1, 16, 2), Spread(16, 1, 16)),
}

TILES = {
    8: (
        (MatrixTile(128, 64, 8, 4, stages=2, reads_ahead=False),),
        (MatrixTile(32, 64, 4, 8, stages=2, resident=2, reads_ahead=False),),
    ),
    16: (
        (MatrixTile(128, 128, 8, 4, stages=2, reads_ahead=False),),
        (MatrixTile(32, 64, 4, 4, stages=2, resident=2, reads_ahead=False),),
    ),
}

_WEIGHT_ROWS, _WEIGHT_COLUMNS = (8, 16, 32), 128  # of a tile, in which each thread has one column

# By PCI identifier. In sub-groups of 8: Arc A, Flex and Arrow Lake H have XMX. Of 16: all but Max 1550VG.
_NARROW_WITH_XMX, _WIDE_WITHOUT_XMX = {*range(0x5690, 0x56D0), 0x7D51, 0x7DD1}, {0x0BD4}


@dataclass(frozen=True)
class Xmx(Instruction):
    def multiply(self, sums: Sequence[Value], a: Sequence[Value], b: Sequence[Value]) -> list[Value]:
        operands = vector(a), vector([word for piece in b for word in scalars(piece)]), vector(sums)
        a_type, b_type = self.types[A], self.types[B]
        name = f"intel_sub_group_{_NAMES[a_type]}_{_NAMES[b_type]}_matrix_mad_k{_K_BYTES // a_type.itemsize}"
        # C++'s letters for short, int and their unsigned types, and for float.
        letters = (
            {2: "st", 4: "ij"}[self.spreads[A].piece_bytes][a_type == UINT8],
            "ij"[b_type == UINT8],
            "f" if self.types[OUT] == FLOAT32 else "i",
        )
        return scalars(self.call(name, _mangled(letters), *operands))

    def multiply_add_pairs(self, x: Value, y: Value, z: Value) -> Value:
        dtype = self.types[A]
        halves = zip(*(from_words([word], dtype) for word in (x, y, z)), strict=True)
        low, high = (multiply_add(*(cast(term, FLOAT32) for term in terms)) for terms in halves)
        if dtype == BFLOAT16:
            return low.view(UINT32) >> 16 | high.view(UINT32) & 0xFFFF0000
        return rounded_pairs([low, high], dtype)[0]

    def permute(self, low: Value, high: Value, selector: Value) -> Value:
        """Most selectors are constants, which leave a few shifts and masks."""
        digits = [selector.view(UINT32) >> 4 * place for place in range(4)]
        picked = [
            (select(x & 4 != 0, high, low) >> (x & 3) * 8 & 0xFF) << 8 * i for i, x in enumerate(digits)
        ]
        return functools.reduce(operator.or_, picked)

    def call(self, name: str, codes: str, a: Value, b: Value, sums: Value) -> Value:
        gpu = typing.cast(SyclTarget, current())
        return sums.like(gpu.built_in(name, codes, sums.ir.type, a.ir, b.ir, sums.ir, effect="convergent"))


def _mangled(letters: Sequence[str]) -> str:
    """Vectors of eight. A type that comes again is named by its first place."""
    return "".join(
        ("S_", "S0_")[letters.index(x)] if x in letters[:i] else f"Dv8_{x}" for i, x in enumerate(letters)
    )


def families(width: int) -> tuple[MatrixProducts, WeightProducts, MatrixAttention]:
    table = tuple(Xmx(types, _TABLE[width], _ROWS, _HALVES, _ROWS, copies_ahead=False) for types in _TYPES)
    tiles = [
        WeightTile(rows, _WEIGHT_COLUMNS, _WEIGHT_COLUMNS // width, warp=width, doubles_registers=True)
        for rows in _WEIGHT_ROWS
    ]
    choices = tuple((tile, Transport(), tuple(map(Multiplier, table))) for tile in tiles)
    return (
        MatrixProducts("xmx", table, TILES[width]),
        WeightProducts("xmx weights", choices, choices[1:]),
        MatrixAttention("xmx", table, None),
    )


def is_on(device: Any, width: int) -> bool:
    """Whether a `dpctl.SyclDevice`, whose narrowest sub-group is so wide, has XMX. dpctl does not say."""
    identifier = runtime.dpctl().utils.intel_device_info(device).get("device_id")
    if width == 8:
        return identifier in _NARROW_WITH_XMX
    return width == 16 and identifier is not None and identifier not in _WIDE_WITHOUT_XMX
