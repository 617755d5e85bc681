"""The matrix kernel's routes and cubins for each generation, which need no GPU."""

import re

import pytest

import numgemm as ng
from numgemm.gpu.common.repack import Repack
from numgemm.gpu.cuda import mma
from numgemm.gpu.cuda.hopper import stacks
from numgemm.gpu.cuda.toolchain.generations import VARIABLE, held_capability
from numgemm.gpu.matrix.kernel import MatrixKernel
from tests.gpu.cuda.generations import Generation, assert_no_spills

LARGE, SMALL, THIN = (4096, 4096, 4096), (640, 64, 640), (16, 4096, 14336)


def multiplying(capability):
    return Generation(capability, mma.family(capability))


def called(capability, shape, dtype, **options):
    site, (m, k, n) = multiplying(capability), shape
    ng.matmul(site.array((m, k), dtype), site.array((k, n), dtype), **options)
    return site


def kernel_for(*arguments, **options):
    return called(*arguments, **options).kernels[0]


@pytest.mark.parametrize(
    ("capability", "shape", "dtype", "runs_on"),
    [
        ((7, 5), LARGE, "float16", None),
        ((7, 5), SMALL, "int8", (9, 0)),
        ((8, 0), LARGE, "bfloat16", None),
        ((8, 0), LARGE, "float64", None),
        ((8, 6), THIN, "bfloat16", None),
        ((8, 7), LARGE, "int8", None),
        ((8, 9), LARGE, "float8_e4m3fn", None),
        ((9, 0), LARGE, "float64", None),
        ((10, 0), LARGE, "float64", None),
        ((10, 3), LARGE, "float8_e5m2", None),
        ((11, 0), SMALL, "float16", None),
        ((12, 0), LARGE, "float8_e4m3fn", None),
        ((12, 1), LARGE, "uint8", None),
    ],
    ids=str,
)
def test_each_generation_compiles_without_spills(capability, shape, dtype, runs_on):
    kernel = kernel_for(capability, shape, dtype, post_ops=["gelu"])
    assert isinstance(kernel, MatrixKernel)
    assert_no_spills(kernel, capability, runs_on)


@pytest.mark.parametrize(
    ("capability", "shape", "dtype"),
    [
        ((7, 5), LARGE, "bfloat16"),
        ((8, 0), LARGE, "float32"),
        ((8, 0), LARGE, "bool"),
        ((8, 6), LARGE, "float8_e4m3fn"),
        *((capability, LARGE, "float64") for capability in [(7, 5), (8, 6), (8, 9), (10, 3), (12, 0)]),
        ((8, 0), (1, 4096, 4096), "int8"),
        ((8, 0), (64, 2**31, 2**14), "int8"),
    ],
    ids=str,
)
def test_what_is_left_to_the_portable_kernels(capability, shape, dtype):
    assert not isinstance(kernel_for(capability, shape, dtype), MatrixKernel)


@pytest.mark.parametrize(
    ("shape", "dtype", "route"),
    [
        (LARGE, "bfloat16", "128x256"),
        ((4096, 4095, 4096), "bfloat16", "128x256, a repacked"),
        ((4096, 4096, 4095), "bfloat16", "128x256, b repacked"),
        (LARGE, "int8", "128x256, b repacked"),
        ((63, 63, 63), "bfloat16", r"\d+x64"),
        ((64, 65536, 64), "bfloat16", r"\d+x64, K in \d+ parts"),
        (THIN, "bfloat16", r"16x\d+(, K in \d+ parts)?"),
    ],
    ids=str,
)
def test_routes(shape, dtype, route):
    assert re.fullmatch(f"recorder sm_80 mma {route}", called((8, 0), shape, dtype).launch.implementation)


@pytest.mark.parametrize(("side", "tile"), [(20, None), (34, 64), (64, None), (100, 128), (130, None)])
def test_hopper_takes_small_stacks_that_are_not_aligned(side, tile):
    site = Generation((9, 0), stacks.family())
    ng.matmul(*[site.array((1000, side, side), "bfloat16")] * 2, post_ops=["gelu"])
    assert (site.launch.implementation == f"recorder sm_90 mma {tile}x{tile}") == bool(tile)
    assert isinstance(kernel := site.kernels[0], MatrixKernel) == bool(tile)
    if tile:
        assert_no_spills(kernel, (9, 0))


def test_a_lone_product_prepares_the_kernels_of_small_stacks():
    site, product = Generation((9, 0), stacks.family()), ng.fuse(lambda a, b: a @ b)
    product.prepare(*[site.array((1, 34, 34), "float16")] * 2)
    prepared = set(site.kernels)
    product(*[site.array((1000, 34, 34), "float16")] * 2)
    assert "mma" in site.launch.implementation and set(site.kernels) == prepared


def test_a_misaligned_address_is_repacked_when_it_comes():
    site = multiplying((8, 0))
    a, b, out = (site.array((4096, 4096), "float16") for _ in range(3))
    ng.matmul(a, b, out=out)
    assert Repack(a.dtype) not in site.kernels
    ng.matmul(site.export(a.array._replace(address=a.array.address + 2)), b, out=out)
    assert Repack(a.dtype) in site.kernels


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_a_plan_loads_the_kernels_of_other_shapes(dtype):
    site = multiplying((8, 0))
    ng.matmul(site.array((2, 2), dtype), site.array((2, 2), dtype))
    site.prepare_all(site.problem)
    assert {kernel_for((8, 0), shape, dtype) for shape in (LARGE, SMALL, THIN)} <= set(site.kernels)


@pytest.mark.parametrize(("value", "held"), [("", (8, 7)), ("8.7", (8, 7)), ("7.5", (7, 5))])
def test_holding_a_gpu_to_a_generation(monkeypatch, value, held):
    monkeypatch.setenv(VARIABLE, value)
    assert held_capability((8, 7)) == held


@pytest.mark.parametrize("value", ["9.0", "7.0", "8.1", "80", "ampere"])
def test_a_generation_that_the_gpu_cannot_be_held_to(monkeypatch, value):
    monkeypatch.setenv(VARIABLE, value)
    with pytest.raises(ValueError, match=rf"{VARIABLE}.*\(7.5, 8.0, 8.6\), not '{value}'"):
        held_capability((8, 6))
