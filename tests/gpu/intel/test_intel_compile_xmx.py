"""Intel's compiler turns the matrix kernel into `dpas` instructions, for Arc and for Max."""

import re

import pytest

import numgemm as ng
from numgemm.gpu.common.repack import Repack
from numgemm.gpu.matrix.family import MatrixProducts
from numgemm.gpu.matrix.kernel import MatrixKernel
from numgemm.gpu.sycl import xmx
from numgemm.gpu.tiles.panels import STEP_BYTES
from tests.gpu.devices import INTEL_GPUS
from tests.gpu.families import convolution, experts
from tests.gpu.intel.ocloc import build
from tests.gpu.matrix_checks import steered
from tests.gpu.recording import RecordingSite
from tests.gpu.spir_v import declares_float64

# The types of `a` and `b`, and the assembler's names for them.
TYPES = {"float16": "hf", "bfloat16": "bf", "int8": "b", "uint8": "ub"}
PAIRS = [("float16",) * 2, ("bfloat16",) * 2, *((a, b) for a in ("int8", "uint8") for b in ("int8", "uint8"))]


class WithXmx(RecordingSite):
    @property
    def families(self):
        width = self.limits.sub_group
        return MatrixProducts("xmx", xmx.instructions(width), xmx.TILES[width]), *super().families


@pytest.mark.parametrize("device", ["acm-g10", "pvc"])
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
            found = [x for x in built.inner_loop(r"\bdpas") if "dpas.8x8" in x]
            rows, columns = kernel.tile.warp_shape
            assert len(found) == rows // 8 * columns // built.sub_group * STEP_BYTES // 32
            # The assembler names `b` first.
            assert all(re.findall(r":(\w+)", x)[2:4] == [TYPES[t] for t in pair[::-1]] for x in found), found[
                0
            ]


@pytest.mark.parametrize("device", ["acm-g10", "pvc"])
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


@pytest.mark.parametrize("device", ["acm-g10", "pvc"])
def test_which_tile_is_chosen(device):
    for m, (tile,) in zip((4096, 20), xmx.TILES[INTEL_GPUS[device].sub_group], strict=True):
        site = WithXmx(INTEL_GPUS[device])
        ng.matmul(site.array((m, 4096), "bfloat16"), site.array((4096, 4096), "bfloat16"))
        assert site.kernels[0].tile == tile
