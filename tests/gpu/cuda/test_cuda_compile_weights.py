"""The routes and cubins of quantised weights for each generation, which need no GPU."""

import pytest

import numgemm as ng
from numgemm.gpu.cuda import mma
from numgemm.gpu.cuda.hopper import weights as hopper_weights
from numgemm.gpu.matrix.weights.kernel import WeightKernel
from tests.gpu.cuda.generations import Generation, assert_no_spills
from tests.harness import tiers

HOPPER = (9, 0)


class WithWeights(Generation):
    def __init__(self, capability):
        family = hopper_weights.family() if capability == HOPPER else mma.weights(capability)
        super().__init__(capability, family)

    @property
    def weight_kernels(self):
        return [kernel for kernel in self.kernels if isinstance(kernel, WeightKernel)]


def called(capability, shape, a_type, b_type, group_size=None, offset=False):
    site, (m, k, n) = WithWeights(capability), shape
    terms = (-(-k // group_size) if group_size else 1, n)
    zero_point = site.array(terms, "uint8") if b_type.startswith("uint") else None
    offset = site.array(terms) if offset else None
    b = ng.pack(ng.Quantized(site.array((k, n), b_type), site.array(terms), zero_point, group_size, offset))
    site.kernels.clear()  # Those were for packing.
    ng.matmul(site.array((m, k), a_type), b, post_ops=["gelu"])
    return site


@pytest.mark.parametrize(
    ("capability", "rows", "form"),
    [
        ((7, 5), 1, ("float16", "uint4", 128)),
        ((7, 5), 2048, ("int8", "int4", 32)),
        ((8, 0), 16, ("bfloat16", "int8")),
        ((8, 0), 2048, ("bfloat16", "uint4", 128)),
        ((8, 6), 64, ("float32", "int4", 32, True)),
        ((8, 9), 2048, ("float16", "float8_e4m3fn")),
        (HOPPER, 1, ("bfloat16", "uint4", 32, True)),
        (HOPPER, 2048, ("bfloat16", "uint4", 32, True)),
        (HOPPER, 256, ("bfloat16", "int8")),
        (HOPPER, 2048, ("bfloat16", "uint4", 128)),
        (HOPPER, 2048, ("int8", "uint4", 32, True)),
        ((10, 0), 16, ("bfloat16", "float4_e2m1fn", 32)),
        ((12, 0), 2048, ("bfloat16", "uint4", 128)),
    ],
    ids=str,
)
def test_each_generation_compiles_without_spills(capability, rows, form):
    (kernel,) = called(capability, (rows, 4096, 14336), *form).weight_kernels
    assert_no_spills(kernel, capability)


@pytest.mark.parametrize("capability", tiers(exhaustive=[((8, 0),), (HOPPER,)]), ids=str)
def test_every_tile_compiles_without_spills(capability):
    site = called(capability, (1, 4096, 4096), "bfloat16", "uint4", 128)
    for kernel in site.family.kernels(site.problem, site.limits):
        assert_no_spills(kernel, capability)


@pytest.mark.parametrize(
    ("shape", "route"),
    [
        ((1, 4096, 14336), "8x32"),
        ((16, 14336, 4096), "16x32"),
        ((192, 14336, 4096), "96x128, K in 2 parts"),
        ((384, 4096, 14336), "192x128"),
        ((2048, 4096, 14336), "256x128"),
        ((256, 14336, 4096), "128x128, K in 2 parts"),
    ],
    ids=str,
)
def test_tiles_fill_an_h100(shape, route):
    assert called(HOPPER, shape, "bfloat16", "uint4", 128).launch.implementation.endswith(f"weights {route}")


@pytest.mark.parametrize(
    ("capability", "shape", "form"),
    [
        ((7, 5), (64, 4096, 4096), ("bfloat16", "int8")),
        ((8, 0), (64, 4096, 4096), ("bfloat16", "int4", 24)),
        ((8, 0), (64, 4096, 4096), ("int8", "int4", 256)),
        ((8, 0), (64, 4096, 4096), ("float32", "float8_e5m2")),
        ((8, 0), (64, 2**15 + 1, 4096), ("uint8", "int4")),
        ((8, 0), (64, 2**28, 64), ("bfloat16", "int8")),
        (HOPPER, (64, 0, 4096), ("bfloat16", "int8")),
        (HOPPER, (2, 64, 64), ("float32", "int8")),
    ],
    ids=str,
)
def test_what_is_left_to_the_portable_kernels(capability, shape, form):
    assert not called(capability, shape, *form).weight_kernels


@pytest.mark.parametrize("capability", [(8, 0), HOPPER], ids=str)
def test_a_plan_loads_the_kernels_of_other_shapes(capability):
    form = "float32", "uint4", 128
    site = called(capability, (2, 256, 2), *form)
    site.prepare_all(site.problem)
    for shape in [(16, 14336, 2048), (64, 14336, 1024), (2048, 4096, 4096)]:
        other = called(capability, shape, *form)
        assert other.weight_kernels and set(other.kernels) <= set(site.kernels)


@pytest.mark.parametrize("group_size", [192, 1000])
def test_a_plan_loads_the_kernels_of_a_single_group(group_size):
    form = "bfloat16", "uint4", group_size
    site = called((8, 0), (2, 2048, 2), *form)
    site.prepare_all(site.problem)
    assert set(called((8, 0), (4096, group_size, 4096), *form).weight_kernels) <= set(site.kernels)
