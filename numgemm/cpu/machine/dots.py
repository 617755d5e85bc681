"""The multiply-add instructions, and which one serves a pair of types.

Each works on words: a lane holds `group` elements that are neighbours along K, and adds their
products to one sum. Everything else about a kernel is the same for all of them.
"""

from __future__ import annotations

from typing import NamedTuple

from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, multiply_add
from numgemm.core.dtypes import (
    BFLOAT16,
    BOOL,
    BYTES,
    FLOAT32,
    FLOATS,
    INT8,
    INT16,
    INT32,
    INT64,
    UINT8,
    DType,
)
from numgemm.cpu.machine.isa import InstructionSet, VectorUnit
from numgemm.cpu.machine.native import target

TILE_ROWS = 16  # of an AMX register, each of 16 words


class Dot(NamedTuple):
    name: str
    unit: VectorUnit
    a: DType
    b: DType
    lane: DType
    extensions: tuple[str, ...] = ()
    # `b` is shifted by 128 into the signedness that the instruction needs, and sums start corrected for it.
    flips: bool = False

    @property
    def group(self) -> int:
        return self.lane.itemsize // self.a.itemsize

    @property
    def lanes(self) -> int:
        return self.unit.bytes // self.lane.itemsize

    @property
    def uses_tiles(self) -> bool:
        return "amx-tile" in self.extensions

    @property
    def mr(self) -> int:
        """Rows of the register tile. A 64-bit product needs spare registers for its three parts."""
        return 2 * TILE_ROWS if self.uses_tiles else 4 if self.lane == INT64 else 6

    @property
    def nr(self) -> int:
        return self.lanes * (2 if self.uses_tiles else self.unit.registers // 8)

    @property
    def depth_unit(self) -> int:
        return self.group * (TILE_ROWS if self.uses_tiles else 1)

    @property
    def products_per_cycle(self) -> int:
        return self.lanes * self.group * (TILE_ROWS if self.uses_tiles else 2)

    def a_words(self, x: Value) -> Value:
        return cast(x, self.a).view(self.lane)

    def b_words(self, x: Value, flips: bool) -> Value:
        x = cast(x, self.b)
        return (x ^ 0x80 if flips else x).view(self.lane)

    def add_products(self, sums: Value, a: Value, b: Value) -> Value:
        # Where multiplying and adding are two instructions, LLVM would regroup them and run out of registers.
        if self.name == "pmaddwd":
            return target().update(sums, "vpmaddwd $3, $4, $1; vpaddd $1, $0, $0", a, b)
        if self.name == "multiply":
            return target().update(sums + a * b, "") if self.unit.constraint else sums + a * b
        if self.name == "fma":
            return multiply_add(a, b, sums)
        if self.name == "fma_pairs":
            for half in (lambda x: x << 16, lambda x: x & 0xFFFF0000):
                sums = multiply_add(
                    half(a.view(INT32)).view(FLOAT32), half(b.view(INT32)).view(FLOAT32), sums
                )
            return sums
        bits, words = 8 * self.unit.bytes, (a.view(INT32).ir, b.view(INT32).ir)
        if self.name in ("sdot", "udot"):
            name, words = f"llvm.aarch64.neon.{self.name}.v4i32.v16i8", (a.view(INT8).ir, b.view(INT8).ir)
        elif self.name == "vdpbf16ps":
            name = f"llvm.x86.avx512bf16.dpbf16ps.{bits}"
        else:
            name = f"llvm.x86.avx512.{self.name}.{bits}"
            words = words[::-1] if self.a == INT8 else words  # the unsigned operand comes first
        return sums.like(target().call(name, sums.ir.type, sums.ir, *words))


def sum_type(accumulator: DType) -> DType:
    """Of sums in memory. Integers wrap alike whatever their sign."""
    return accumulator if accumulator in FLOATS else INT64 if accumulator.itemsize == 8 else INT32


def choose_dot(
    isa: InstructionSet, a: DType, b: DType, accumulator: DType, tiles: bool = True, along_k: bool = False
) -> Dot:
    """Sums of 8-bit products stay in 32 bits over one block of K, even when the accumulator has 64."""
    unit, has = isa.unit, isa.extensions
    tiles = tiles and "amx-tile" in has
    vnni = tuple(name for name in has if "vnni" in name)
    if accumulator in FLOATS:
        if a == b == BFLOAT16 and tiles:
            return Dot("tdpbf16ps", unit, a, b, FLOAT32, ("amx-tile", "amx-bf16", "avx512bf16"))
        if a == b == BFLOAT16 and "avx512bf16" in has:
            return Dot("vdpbf16ps", unit, a, b, FLOAT32, ("avx512bf16",))
        if a == b == BFLOAT16 and along_k:  # a shift and a mask widen both halves of a word
            return Dot("fma_pairs", unit, a, b, FLOAT32)
        return Dot("fma", unit, accumulator, accumulator, accumulator)
    if a in BYTES and b in BYTES:
        # A bool takes whichever sign spares the correction.
        like = "dotprod" in has
        b = b if b != BOOL else UINT8 if (a == INT8) != like else INT8
        a = a if a != BOOL else UINT8 if (b == INT8) != like else INT8
        if tiles:
            return Dot(
                f"tdpb{a.kind}{b.kind}d".replace("i", "s"), unit, a, b, INT32, ("amx-tile", "amx-int8")
            )
        if vnni:
            return Dot("vpdpbusd", unit, a, INT8 if a == UINT8 else UINT8, INT32, vnni, flips=a == b)
        if like:
            return Dot("sdot" if a == INT8 else "udot", unit, a, a, INT32, ("dotprod",), flips=a != b)
    elif accumulator.itemsize == 8:
        return Dot("multiply", unit, INT64, INT64, INT64)
    # Without VNNI bytes are widened too, since vpmaddubsw saturates.
    if {a, b} <= BYTES | {INT16} and "avx2" in unit.features:
        return Dot("vpdpwssd" if vnni else "pmaddwd", unit, INT16, INT16, INT32, vnni)
    return Dot("multiply", unit, INT32, INT32, INT32)
