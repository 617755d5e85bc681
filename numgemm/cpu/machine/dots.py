"""The multiply-add instructions ("dots"), and which one serves a pair of types.

Each works on words: a lane holds `group` elements that are neighbours along K, and adds their
products to one sum. Everything else about a kernel is the same for all of them.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from llvmlite import ir

from numgemm.codegen.convert import cast
from numgemm.codegen.decoding import as_factor
from numgemm.codegen.target import builder
from numgemm.codegen.values import Value, constant, llvm_type, multiply_add
from numgemm.core.cache import lazy_attribute
from numgemm.core.dtypes import (
    BFLOAT16,
    FLOAT4,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT8,
    INT16,
    INT32,
    INT64,
    NIBBLES,
    UINT8,
    DType,
    factor_range,
    value_range,
)
from numgemm.cpu.machine.isa import InstructionSet, VectorUnit
from numgemm.cpu.machine.native import pinned, target

TILE_ROWS = 16  # of an AMX register, each of 16 words

# LLVM's names for `vpmaddubsw` and `vpmaddwd`, by the bytes of a vector.
_PAIRS_OF_BYTES = {32: "avx2.pmadd.ub.sw", 64: "avx512.pmaddubs.w.512"}
_PAIRS_OF_HALVES = {32: "avx2.pmadd.wd", 64: "avx512.pmaddw.d.512"}

_GROUP_WORDS = 8
_LEAST_TILE_DEPTH = 32  # in groups that are shorter, scaling the sums takes all the time


@dataclass(frozen=True)
class Dot:
    """A row of `INSTRUCTIONS`, on a vector unit."""

    name: str
    unit: VectorUnit
    a: DType
    b: DType
    lane: DType
    extensions: tuple[str, ...] = ()
    # Added to `b`, which gives it the signedness that the instruction needs. Sums start corrected for it.
    shift: int = 0
    narrow_words: int = 0  # So many words' products can be added up in 16 bits, or none.

    @lazy_attribute
    def group(self) -> int:
        return self.lane.itemsize // self.a.itemsize

    @lazy_attribute
    def lanes(self) -> int:
        return self.unit.bytes // self.lane.itemsize

    @lazy_attribute
    def span(self) -> int:
        """The elements along K in a vector of words."""
        return self.lanes * self.group

    @lazy_attribute
    def uses_tiles(self) -> bool:
        return "amx-tile" in self.extensions

    @lazy_attribute
    def uses_squares(self) -> bool:
        """Whether a full tile has one of Arm's matrix instructions. `add_products` serves the others."""
        return self.name.endswith("mmla")

    @lazy_attribute
    def is_b_first(self) -> bool:
        """An instruction for bytes of mixed signs takes the unsigned ones first."""
        return (self.a, self.b) == (INT8, UINT8)

    @lazy_attribute
    def mr(self) -> int:
        """Rows of the register tile. A product in three parts needs spare registers."""
        is_cramped = self.lane == INT64 or (self.name == "pmaddubsw" and self.unit.registers < 32)
        return 2 * TILE_ROWS if self.uses_tiles else 4 if is_cramped else 6

    @lazy_attribute
    def nr(self) -> int:
        return self.lanes * (2 if self.uses_tiles else self.unit.registers // 8)

    @lazy_attribute
    def depth_unit(self) -> int:
        return self.group * (TILE_ROWS if self.uses_tiles else 1)

    @lazy_attribute
    def products_per_cycle(self) -> int:
        return self.span * (TILE_ROWS if self.uses_tiles else 2)

    def a_words(self, x: Value) -> Value:
        return cast(x, self.a).view(self.lane)

    def b_words(self, x: Value, shift: int) -> Value:
        x = as_factor(x, INT8 if x.dtype == FLOAT4 and shift else self.b)
        return (x.view(UINT8) + shift % 256 if shift else x).view(self.lane)

    def group_depth(self, group_size: int) -> int:
        """How much of a group of scales a kernel takes in one trip of its loop."""
        return math.gcd(group_size, self.depth_unit if self.uses_tiles else _GROUP_WORDS * self.group)

    def add_products(self, sums: Value, a: Value, b: Value) -> Value:
        emit = next(row.emit for row in INSTRUCTIONS if row.name == self.name and row.emit)
        return emit(self, sums, a, b)

    def add_square(self, sums: Value, rows: Value, columns: Value) -> Value:
        """Two words of two rows, times two words of two columns, for four sums in row order."""
        return pinned(_arm(self.name, sums, rows, columns))  # or LLVM reorders them, and spills

    def add_narrowly(self, pairs: Value | None, a: Value, b: Value) -> Value:
        """Adds products to the two 16-bit sums in each word, in one multiplication. None starts the sums."""
        products = _adding_pairs(_PAIRS_OF_BYTES, INT16, b.view(INT8), a.view(INT8))
        return products if pairs is None else pinned(pairs + products)

    def add_pairs(self, sums: Value | None, pairs: Value) -> Value:
        widened = _adding_pairs(_PAIRS_OF_HALVES, INT32, pairs, constant(1, INT16, pairs.lanes))
        return widened if sums is None else sums + widened


def _adding_pairs(names: dict[int, str], dtype: DType, x: Value, y: Value) -> Value:
    name, lanes = names[x.lanes * x.dtype.itemsize], x.lanes // 2
    return Value(target().call(f"llvm.x86.{name}", llvm_type(dtype, lanes), x.ir, y.ir), dtype)


def _fma(dot: Dot, sums: Value, a: Value, b: Value) -> Value:
    return multiply_add(a, b, sums)


def _fma_pairs(dot: Dot, sums: Value, a: Value, b: Value) -> Value:
    """A shift and a mask widen both halves of a word."""
    for half in (lambda x: x << 16, lambda x: x & 0xFFFF0000):
        sums = multiply_add(half(a.view(INT32)).view(FLOAT32), half(b.view(INT32)).view(FLOAT32), sums)
    return sums


# Where multiplying and adding are two instructions, LLVM would regroup them and run out of registers.
def _multiply(dot: Dot, sums: Value, a: Value, b: Value) -> Value:
    return pinned(sums + a * b)


def _pmaddwd(dot: Dot, sums: Value, a: Value, b: Value) -> Value:
    return target().update(sums, "vpmaddwd $3, $4, $1; vpaddd $1, $0, $0", a, b)


def _pmaddubsw(dot: Dot, sums: Value, a: Value, b: Value) -> Value:
    words, ones = (b, a) if dot.is_b_first else (a, b), constant(0x10001, INT32, dot.lanes)
    text = "vpmaddubsw $4, $3, $1; vpmaddwd $5, $1, $1; vpaddd $1, $0, $0"
    return target().update(sums, text, *words, ones)


def _intrinsic(name: str, view: DType, sums: Value, *words: Value) -> Value:
    return sums.like(target().call(name, sums.ir.type, sums.ir, *(x.view(view).ir for x in words)))


def _vdpbf16ps(dot: Dot, sums: Value, a: Value, b: Value) -> Value:
    return _intrinsic(f"llvm.x86.avx512bf16.dpbf16ps.{8 * dot.unit.bytes}", INT32, sums, a, b)


def _vnni(dot: Dot, sums: Value, a: Value, b: Value) -> Value:
    words = (b, a) if dot.is_b_first else (a, b)
    return _intrinsic(f"llvm.x86.avx512.{dot.name}.{8 * dot.unit.bytes}", INT32, sums, *words)


class _BFloat(ir.Type):
    """LLVM has this type, and llvmlite lacks it."""

    def _to_string(self) -> str:
        return "bfloat"


_BFLOATS = ir.VectorType(_BFloat(), 8)


def _arm(name: str, sums: Value, *words: Value) -> Value:
    if sums.dtype != FLOAT32:
        return _intrinsic(f"llvm.aarch64.neon.{name}.v4i32.v16i8", INT8, sums, *words)
    callee = f"llvm.aarch64.neon.{name}" + ".v4f32.v8bf16" * (name == "bfdot")
    factors = (builder().bitcast(x.ir, _BFLOATS) for x in words)
    return sums.like(target().call(callee, sums.ir.type, sums.ir, *factors))


def _neon(dot: Dot, sums: Value, a: Value, b: Value) -> Value:
    words = (b, a) if dot.is_b_first else (a, b)
    return _arm(dot.name.replace("mmla", "dot"), sums, *words)


class Instruction(NamedTuple):
    name: str
    a: DType
    b: DType
    lane: DType
    emit: Callable[[Dot, Value, Value, Value], Value] | None  # tiles have a kernel of their own
    needs: tuple[str, ...] = ()  # of the instruction set
    brings: tuple[str, ...] = ()  # further extensions, which every processor with it has
    only_along_k: bool = False
    only_narrow: bool = False  # with a b of more than 6 bits it would saturate


_AMX_INT8, _VNNI = ("amx-tile", "amx-int8"), (("avx512vnni",), ("avxvnni",))
_I8MM = ("dotprod", "i8mm")
_MMLA = (*_I8MM, "bf16")  # Asking for all three keeps them from `neon_usdot`.

# Of two instructions that are equally wide, the earlier is better.
INSTRUCTIONS = (
    Instruction("tdpbf16ps", BFLOAT16, BFLOAT16, FLOAT32, None, ("amx-tile", "amx-bf16"), ("avx512bf16",)),
    Instruction("vdpbf16ps", BFLOAT16, BFLOAT16, FLOAT32, _vdpbf16ps, ("avx512bf16",)),
    *(Instruction(name, BFLOAT16, BFLOAT16, FLOAT32, _neon, ("bf16",)) for name in ("bfmmla", "bfdot")),
    Instruction("fma_pairs", BFLOAT16, BFLOAT16, FLOAT32, _fma_pairs, only_along_k=True),
    *(Instruction("fma", t, t, t, _fma) for t in (FLOAT32, FLOAT64)),
    Instruction("tdpbusd", UINT8, INT8, INT32, None, _AMX_INT8),
    Instruction("tdpbsud", INT8, UINT8, INT32, None, _AMX_INT8),
    Instruction("tdpbssd", INT8, INT8, INT32, None, _AMX_INT8),
    Instruction("tdpbuud", UINT8, UINT8, INT32, None, _AMX_INT8),
    *(Instruction("vpdpbusd", UINT8, INT8, INT32, _vnni, needs) for needs in _VNNI),
    *(Instruction("vpdpbusd", INT8, UINT8, INT32, _vnni, needs) for needs in _VNNI),
    Instruction("ummla", UINT8, UINT8, INT32, _neon, _MMLA),
    Instruction("smmla", INT8, INT8, INT32, _neon, _MMLA),
    Instruction("usmmla", UINT8, INT8, INT32, _neon, _MMLA),
    Instruction("usmmla", INT8, UINT8, INT32, _neon, _MMLA),
    Instruction("udot", UINT8, UINT8, INT32, _neon, ("dotprod",)),
    Instruction("sdot", INT8, INT8, INT32, _neon, ("dotprod",)),
    Instruction("usdot", UINT8, INT8, INT32, _neon, _I8MM),
    Instruction("usdot", INT8, UINT8, INT32, _neon, _I8MM),
    Instruction("pmaddubsw", UINT8, INT8, INT32, _pmaddubsw, ("avx2",), only_narrow=True),
    Instruction("pmaddubsw", INT8, UINT8, INT32, _pmaddubsw, ("avx2",), only_narrow=True),
    *(Instruction("vpdpwssd", INT16, INT16, INT32, _vnni, needs) for needs in _VNNI),
    Instruction("pmaddwd", INT16, INT16, INT32, _pmaddwd, ("avx2",)),
    *(Instruction("multiply", t, t, t, _multiply) for t in (INT32, INT64)),
)


def sum_type(accumulator: DType) -> DType:
    """The type of sums in memory. Integers wrap alike whatever their sign, so signed types serve for all."""
    return accumulator if accumulator in FLOATS else INT64 if accumulator.itemsize == 8 else INT32


def _holds(element: DType, lane: DType, dtype: DType, values: tuple[int, int] | None = None) -> bool:
    """Whether an instruction's element can stand for an operand's."""
    if element == lane or lane in FLOATS:
        return element in (lane, dtype)
    (least, greatest), (low, high) = value_range(element), values or factor_range(dtype)
    return least <= low and high <= greatest


def choose_dot(
    isa: InstructionSet,
    a: DType,
    b: DType,
    accumulator: DType,
    matrix_units: bool = True,
    along_k: bool = False,
    group_size: int = 0,
    b_range: tuple[int, int] | None = None,
) -> Dot:
    """The widest exact instruction. Sums of 8-bit products always stay in 32 bits over one block of K.

    `matrix_units` allows AMX's tiles and Arm's matrix instructions.
    With a `group_size`, no word reaches over two groups. `b_range` is for values that do not fill their type.
    """
    lane = INT32 if accumulator not in FLOATS and a.itemsize == b.itemsize == 1 else sum_type(accumulator)
    matrix_units &= group_size % _LEAST_TILE_DEPTH == 0
    has, dots = {*isa.unit.features, *isa.extensions} - (set() if matrix_units else {"amx-tile"}), []
    b_range = b_range or (factor_range(b) if b in NIBBLES else None)
    span = b_range[1] - b_range[0] if b_range else 255
    for row in INSTRUCTIONS:
        suits = along_k >= row.only_along_k and (span < 64) >= row.only_narrow
        if suits and row.lane == lane and has >= {*row.needs} and _holds(row.a, lane, a):
            # Each word adds two products to a 16-bit sum, and each is at most 128 times the span.
            words = 1 << (128 // span).bit_length() - 1 if row.only_narrow and row.a == INT8 else 0
            dot = Dot(row.name, isa.unit, row.a, row.b, lane, row.needs + row.brings, 0, words)
            if _holds(row.b, lane, b, b_range):
                dots.append(dot)
            elif row.b.itemsize == b.itemsize == 1 and lane not in FLOATS:
                dots.append(replace(dot, shift=value_range(row.b)[0] - (b_range or value_range(b))[0]))
    return min(
        (dot for dot in dots if group_size % dot.group == 0 and (matrix_units or not dot.uses_squares)),
        key=lambda dot: (-dot.products_per_cycle, dot.name == "pmaddubsw", dot.shift != 0),
    )
