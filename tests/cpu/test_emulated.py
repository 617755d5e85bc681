"""The kernels of the instruction sets with dot instructions, run on any processor."""

import pytest

import numgemm as ng
from tests import oracle, specs
from tests.backends import Backend
from tests.cpu.emulation import emulated
from tests.cpu.problems import launch_for
from tests.harness import check_conv, check_indexed, check_matmul
from tests.operands import beside_unmapped_page, factors, place, random, scales

CPU = Backend("cpu")


@pytest.mark.parametrize(
    ("name", "a_type", "b_type", "instruction"),
    [
        ("amx", "int8", "uint8", "tdpbsud"),
        ("amx", "bfloat16", "bfloat16", "tdpbf16ps"),
        ("avx_vnni", "int8", "int8", "vpdpbusd"),
        ("neon_dot", "uint8", "int8", "udot"),
        pytest.param("neon_mmla", "int8", "uint8", "usmmla", marks=pytest.mark.slow),
        pytest.param("neon_mmla", "bfloat16", "bfloat16", "bfmmla", marks=pytest.mark.slow),
        pytest.param("neon_mmla", "uint8", "int8", "usmmla", marks=pytest.mark.exhaustive),
        pytest.param("neon_mmla", "uint8", "uint8", "ummla", marks=pytest.mark.exhaustive),
        pytest.param("neon_mmla", "int8", "int8", "smmla", marks=pytest.mark.exhaustive),
        pytest.param("avx512_vnni", "uint8", "uint8", "vpdpbusd", marks=pytest.mark.exhaustive),
        pytest.param("avx512_bf16", "bfloat16", "bfloat16", "vdpbf16ps", marks=pytest.mark.exhaustive),
    ],
)
def test_ragged_products_over_several_blocks_of_k(name, a_type, b_type, instruction):
    a, b = factors(37, 75, 1101, a_type, b_type)
    with emulated(name):
        check_matmul(CPU, a, b)
        check_matmul(CPU, a, specs.Packed(b))
        check_matmul(CPU, a[:1], place(b, "F"))
        for rows in (16, 17, 31):  # which AMX reads in place when b is narrow
            check_matmul(CPU, beside_unmapped_page(a[:rows, :128], "end"), b[:128, :40])
        assert launch_for(a, b).implementation.split()[1:] == [name, "blocked", instruction]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "a_type"), [("amx", "uint8"), ("avx_vnni", "uint8"), ("avx_vnni", "int8")])
def test_windows_and_picked_matrices(name, a_type):
    with emulated(name):
        for channels in (3, 132):
            a, b = (
                beside_unmapped_page(random((1, 7, 9, channels), a_type), "end"),
                random((3, 3, channels, 40), "int8"),
            )
            check_conv(CPU, a, b, padding=1, a_zero_point=7)
        check_conv(CPU, random((1, 7, 9, 24), a_type), random((3, 3, 4, 24), "int8"), padding=1, groups=6)
        index = [0] * 35 + [2] * 17 + [3]
        check_indexed(CPU, random((53, 70), a_type), specs.Packed(random((4, 70, 40), "int8")), index)


@pytest.mark.parametrize(
    ("name", "a_type", "b_type"), [("amx", "int8", "uint8"), ("neon_dot", "uint8", "int8")]
)
def test_top_k(name, a_type, b_type):
    a, b = factors(37, 1500, 1101, a_type, b_type)
    expected = oracle.matmul(a, b)
    with emulated(name):
        for k in (1, 10, 40):
            oracle.check_best(expected, k, True, *ng.top_k(a, b, k))


@pytest.mark.parametrize(
    ("name", "b_type", "group_size", "instruction"),
    [
        ("amx", "int4", 32, "tdpbssd"),
        pytest.param("amx", "uint8", 128, "tdpbsud", marks=pytest.mark.exhaustive),
        pytest.param("amx", "int4", None, "tdpbssd", marks=pytest.mark.exhaustive),
        pytest.param("amx", "int8", 16, "vpdpbusd", marks=pytest.mark.exhaustive),
        pytest.param("avx_vnni", "int4", 32, "vpdpbusd", marks=pytest.mark.exhaustive),
        pytest.param("neon_dot", "int4", 32, "sdot", marks=pytest.mark.exhaustive),
        pytest.param("neon_mmla", "int4", 32, "smmla", marks=pytest.mark.exhaustive),
        pytest.param("neon_mmla", "uint8", 128, "usmmla", marks=pytest.mark.slow),
        pytest.param("neon_usdot", "uint8", 32, "usdot", marks=pytest.mark.exhaustive),
    ],
)
def test_groups_and_nibbles_beside_bytes(name, b_type, group_size, instruction):
    a, b = factors(37, 75, 1101, "int8", b_type)
    b = specs.Quantized(b, scales((-(-1101 // (group_size or 1101)), 75)), None, group_size)
    with emulated(name):
        check_matmul(CPU, a, b)
        for rows in (1, 37):
            check_matmul(CPU, a[:rows], specs.Packed(b))
        assert launch_for(a, ng.Quantized(**vars(b))).implementation.split()[1:] == [
            name,
            "blocked",
            instruction,
        ]
