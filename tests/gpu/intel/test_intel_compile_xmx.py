"""Intel's compiler turns the matrix kernels into `dpas` instructions, for each generation that has XMX."""

import re

import pytest

import numgemm as ng
from numgemm.gpu.common.repack import Repack
from numgemm.gpu.matrix.attention.kernel import MatrixAttentionKernel
from numgemm.gpu.matrix.kernel import MatrixKernel
from numgemm.gpu.matrix.weights.kernel import WeightKernel
from numgemm.gpu.sycl import xmx
from numgemm.gpu.tiles.panels import STEP_BYTES
from tests.gpu.cuda.test_weights import on_tile
from tests.gpu.devices import INTEL_GPUS
from tests.gpu.families import attention, convolution, experts
from tests.gpu.intel.ocloc import build
from tests.gpu.matrix_checks import steered
from tests.gpu.recording import RecordingSite
from tests.gpu.spir_v import declares_float64
from tests.harness import tiers

DEVICES = [x for x in INTEL_GPUS if x != "tgllp"]

# The types of `a` and `b`, and the assembler's names for them.
TYPES = {"float16": "hf", "bfloat16": "bf", "int8": "b", "uint8": "ub"}
PAIRS = [("float16",) * 2, ("bfloat16",) * 2, *((a, b) for a in ("int8", "uint8") for b in ("int8", "uint8"))]


class WithXmx(RecordingSite):
    @property
    def families(self):
        return *xmx.families(self.limits.sub_group), *super().families


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
def test_the_inner_loop_has_dpas_and_nothing_spills(device, pair):
    site = WithXmx(INTEL_GPUS[device])
    layer = {"bias": site.array((4096,)), "post_ops": ["gelu"]}
    if pair == ("uint8", "int8"):
        layer |= {"a_zero_point": 3, "b_scale": site.array((4096,)), "out_dtype": "int8"}
    for size in (0,) if pair[0] == "int8" else (0, 1):
        for _ in steered(size, [(1, True)]):
            ng.matmul(site.array((4096, 4096), pair[0]), site.array((4096, 4096), pair[1]), **layer)
    kernels = [x for x in dict.fromkeys(site.kernels) if isinstance(x, MatrixKernel | Repack)]
    assert {type(x) for x in kernels} == {MatrixKernel, Repack}
    for kernel in kernels:
        built = build(kernel, device)
        assert built.sub_group == site.limits.sub_group and not built.spilled, built.log
        assert not declares_float64(built.module)
        if isinstance(kernel, MatrixKernel):
            # On Arc the compiler starts each run with a `dpas` of its own, which reads no sums.
            found = [x for x in built.inner_loop(r"\bdpas") if "dpas.8x8" in x and "null:" not in x]
            rows, columns = kernel.tile.warp_shape
            assert len(found) == rows // 8 * columns // built.sub_group * STEP_BYTES // 32
            # The assembler names `b` first.
            assert all(re.findall(r":(\w+)", x)[2:4] == [TYPES[t] for t in pair[::-1]] for x in found), found[
                0
            ]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "call",
    [
        convolution((8, 64, 64, 256), 3, 256),
        convolution((8, 64, 64, 256), 3, 256, "uint8", a_zero_point=3),
        experts(4096, 2, 8, 512, 512),
    ],
)
def test_gathered_rows_spill_nothing(device, call):
    site = WithXmx(INTEL_GPUS[device])
    for size in (0, 1):
        for _ in steered(size, [(1, True)]):
            call(site)
    kernels = {x for x in site.kernels if isinstance(x, MatrixKernel) and x.kind.words}
    assert len(kernels) == 2
    for kernel in kernels:
        assert not (built := build(kernel, device)).spilled, built.log


@pytest.mark.parametrize("device", DEVICES)
def test_which_tile_is_chosen(device):
    for m, (tile,) in zip((4096, 20), xmx.TILES[INTEL_GPUS[device].sub_group], strict=True):
        site = WithXmx(INTEL_GPUS[device])
        ng.matmul(site.array((m, 4096), "bfloat16"), site.array((4096, 4096), "bfloat16"))
        assert site.kernels[0].tile == tile


def _weights(a_type, b_type, group_size, has_terms=False):
    def call(site):
        groups = 4096 // (group_size or 4096), 4096
        zero_point, offset = (site.array(groups, x) if has_terms else None for x in ("int32", "float32"))
        b = ng.Quantized(site.array((4096, 4096), b_type), site.array(groups), zero_point, group_size, offset)
        for index in range(3):
            with on_tile(index):
                ng.matmul(
                    site.array((99, 4096), a_type), ng.pack(b), bias=site.array((4096,)), post_ops=["gelu"]
                )

    return call


def _heads(width, dtype, cache_type=None):
    return lambda site: ng.attention(
        site.array((8, 99, width), dtype),
        *[site.array((2, 4096, width), cache_type or dtype)] * 2,
        causal=True,
    )


CALLS = {
    "uint4": _weights("bfloat16", "uint4", 128, True),
    "bytes by int4": _weights("int8", "int4", 32),
    "heads of 128": _heads(128, "bfloat16"),
}
RARE_CALLS = {
    "int8": _weights("float16", "int8", None),
    "int4": _weights("float16", "int4", 32),
    "float32 by uint4": _weights("float32", "uint4", 32, True),
    "bytes by uint8": _weights("uint8", "uint8", 64, True),
    "fp8": _weights("bfloat16", "float8_e4m3fn", 128),
    "fp4": _weights("bfloat16", "float4_e2m1fn", 32),
    "windows": convolution((8, 64, 64, 256), 3, 256, weights="int4"),
    "experts": experts(4096, 2, 8, 512, 512, weights="int4"),
    **{f"heads of {width}": _heads(width, "float16") for width in (32, 64, 80, 96, 192, 256)},
    "an fp8 cache": _heads(128, "bfloat16", "float8_e4m3fn"),
    "a bool mask": attention(4096, "bfloat16", "bool"),
    "every option": attention(4096, "float16", "float32", has_options=True),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", tiers(CALLS, exhaustive=RARE_CALLS))
def test_weights_and_attention_have_dpas_and_spill_nothing(device, name):
    (CALLS | RARE_CALLS)[name](site := WithXmx(INTEL_GPUS[device]))
    kernels = [x for x in dict.fromkeys(site.kernels) if isinstance(x, WeightKernel | MatrixAttentionKernel)]
    built = {kernel.tile: build(kernel, device) for kernel in kernels}
    assert built and all(x.inner_loop(r"\bdpas") and not declares_float64(x.module) for x in built.values())
    assert not {tile: x.spilled for tile, x in built.items() if x.spilled}
