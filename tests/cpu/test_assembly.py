"""Every instruction set's microkernels, compiled whether or not this processor can run them."""

import re

import pytest

from numgemm.core.dtypes import BFLOAT16, FLOAT32, FLOAT64, INT8, INT32, UINT8
from numgemm.cpu.kernels.amx import TileStrip
from numgemm.cpu.kernels.direct import OuterPatch
from numgemm.cpu.kernels.outer import UNROLL, OuterStrip
from numgemm.cpu.kernels.sources import Source
from numgemm.cpu.machine.dots import choose_dot
from numgemm.cpu.machine.isa import INSTRUCTION_SETS
from tests.cpu.assembly import compile_for, hot_loop

ISAS = {isa.name: isa for isa in INSTRUCTION_SETS}
X86, ARM = ("x86_64-unknown-linux-gnu", "x86-64"), ("aarch64-unknown-linux-gnu", "generic")
FLOATS, DOUBLES, HALVES = (FLOAT32,) * 3, (FLOAT64,) * 3, (BFLOAT16, BFLOAT16, FLOAT32)
MIXED, SIGNED = (UINT8, INT8, INT32), (INT8, INT8, INT32)


@pytest.mark.parametrize(
    ("name", "types", "instruction", "register"),
    [
        ("avx2", FLOATS, "vfmadd", "%ymm"),
        ("avx2", MIXED, "vpmaddwd", "%ymm"),
        ("avx_vnni", MIXED, "vpdpbusd", "%ymm"),
        ("avx512", FLOATS, "vfmadd", "%zmm"),
        ("avx512", DOUBLES, "vfmadd", "%zmm"),
        ("avx512", MIXED, "vpmaddwd", "%zmm"),
        ("avx512_vnni", SIGNED, "vpdpbusd", "%zmm"),
        ("avx512_bf16", HALVES, "vdpbf16ps", "%zmm"),
        ("neon", FLOATS, "fmla", ".4s"),
        ("neon_dot", SIGNED, "sdot", ".4s"),
        ("neon_dot", MIXED, "udot", ".4s"),
        ("neon_usdot", MIXED, "usdot", ".4s"),
        ("neon_mmla", SIGNED, "smmla", ".4s"),
        ("neon_mmla", MIXED, "usmmla", ".4s"),
        ("neon_mmla", HALVES, "bfmmla", ".4s"),
    ],
    ids=lambda x: x if isinstance(x, str) else f"{x[0]}-{x[1]}",
)
@pytest.mark.slow
def test_the_hot_loop_has_the_right_instruction_and_spills_no_vector(name, types, instruction, register):
    dot = choose_dot(ISAS[name], *types)
    kernel = OuterStrip(dot.unit, dot, dot.lane, dot.mr, 2, Source.staged(dot))
    loop = hot_loop(compile_for(kernel, *(ARM if "neon" in name else X86)), instruction)
    products = [line for line in loop if instruction in line and register in line]
    assert len(products) == UNROLL * dot.mr * dot.nr // dot.lanes // (2 if "mmla" in instruction else 1)
    assert not [line for line in loop if re.search(r"mm\d.*%r[sb]p|%r[sb]p.*mm\d|\bq\d+,.*\[(sp|x29)", line)]


@pytest.mark.parametrize(
    ("name", "instruction"), [("avx2", "vfmadd"), ("avx512", "vfmadd"), ("neon", "fmla")]
)
def test_a_whole_patch_spills_no_vector(name, instruction):
    dot = choose_dot(ISAS[name], *FLOATS)
    lanes = (dot.lanes,) * (dot.nr // dot.lanes)
    patch = OuterPatch(dot.unit, *FLOATS, dot.mr, lanes, is_ragged=name != "neon")
    loop = hot_loop(compile_for(patch, *(ARM if name == "neon" else X86)), instruction)
    assert sum(instruction in line for line in loop) == dot.mr * len(lanes)
    assert not [line for line in loop if re.search(r"mm\d.*%rsp|%rsp.*mm\d|\bq\d+,.*\[sp", line)]


@pytest.mark.parametrize(
    ("types", "instruction"), [(MIXED, "tdpbusd"), (SIGNED, "tdpbssd"), (HALVES, "tdpbf16ps")]
)
def test_amx_loads_four_tiles_for_four_products(types, instruction):
    dot = choose_dot(ISAS["amx"], *types)
    assembly = compile_for(TileStrip(dot.unit, dot, dot.lane, dot.mr, 16), *X86)
    step = max(re.split(r"^\.LBB", assembly, flags=re.M), key=lambda block: block.count(instruction))
    assert step.count(instruction) == step.count("tileloadd") == 4
