"""The routes and cubins of convolutions and indexed products, which need no GPU."""

import re
from dataclasses import replace

import pytest

from numgemm.gpu.common.repack import Lines
from numgemm.gpu.cuda import mma
from numgemm.gpu.cuda.hopper import backend, tiles
from numgemm.gpu.cuda.hopper import weights as hopper_weights
from numgemm.gpu.matrix.kernel import MatrixKernel
from numgemm.gpu.matrix.weights.kernel import WeightKernel
from numgemm.gpu.site import GpuSite
from numgemm.gpu.tiles import windows
from tests.gpu.cuda.generations import Generation, assert_no_spills
from tests.gpu.cuda.test_cuda_compile_hopper import assemble
from tests.gpu.families import convolution, experts
from tests.harness import tiers

HOPPER = (9, 0)


class WithTensorCores(Generation):
    @property
    def families(self):
        own = mma.family(self.family), mma.weights(self.family)
        if self.family == HOPPER:
            own = backend.TensorCores(None), mma.beside_wgmma(), hopper_weights.family()
        return *own, *GpuSite.families.fget(self)


@pytest.fixture(autouse=True)
def _clusters(monkeypatch):
    monkeypatch.setattr(backend, "resident_clusters", lambda gpu, kernel, cluster: 132 // cluster)


def called(capability, call):
    call(site := WithTensorCores(capability, capability))
    return site


@pytest.mark.parametrize(
    ("capability", "call", "route"),
    [
        (HOPPER, convolution((32, 56, 56, 64), 3, 64), r"wgmma \d+x64"),
        (HOPPER, convolution((8, 64, 64, 512), 3, 512), "wgmma 128x256.*"),
        (HOPPER, convolution((32, 56, 56, 64), 3, 32), "wgmma 128x64"),
        (HOPPER, convolution((1, 7, 7, 512), 3, 512), r"wgmma \d+x64, K in \d parts"),
        (HOPPER, convolution((32, 224, 224, 3), 7, 64, stride=2), r"wgmma \d+x64"),
        (HOPPER, convolution((32, 14, 14, 1024), 3, 1024, groups=32), r"wgmma \d+x64, groups joined"),
        (HOPPER, convolution((32, 56, 56, 128), 3, 128, groups=32), "portable channels 8x4"),
        (HOPPER, convolution((32, 56, 56, 96), 7, 96, groups=96), "portable channels 4x8"),
        (HOPPER, convolution((8, 64, 64, 512), 3, 512, weights="int8"), r"weights \d+x\d+"),
        (HOPPER, convolution((32, 56, 56, 99), 3, 99, groups=99, stride=2), "portable channels 8x1"),
        (HOPPER, convolution((32, 56, 56, 64), 3, 64, "float32"), r"portable tiled \d+x\d+"),
        (HOPPER, convolution((1, 9, 9, 64), 3, 64, dilation=2**30), "portable direct 4x4.*"),
        ((8, 0), convolution((8, 64, 64, 512), 3, 512), "mma 128x256"),
        (HOPPER, experts(4096, 8, 128, 2048, 1536), r"wgmma 128x\d+, rows sorted by index"),
        (HOPPER, experts(16, 8, 128, 2048, 1536), r"wgmma 64x\d+, rows sorted by index"),
        (HOPPER, experts(16, 8, 128, 2048, 1536, weights="int4"), r"weights 8x32, a repacked, rows .*"),
        (HOPPER, experts(1, 8, 128, 2048, 1536, "float32"), r"portable direct \dx4, rows .*"),
        ((8, 0), experts(1, 8, 128, 2048, 1536), "mma 16x64, rows sorted by index"),
    ],
)
def test_routes(capability, call, route):
    assert re.fullmatch(rf"recorder (sm_\w+ )?{route}", called(capability, call).launch.implementation)


def test_the_rows_of_patches_are_read_in_chunks():
    for taps, has_chunks in ((16, True), (14, False)):
        problem = called(HOPPER, convolution((8, 224, 224, 3), taps, 768, stride=taps)).problem
        assert Lines.of(windows.as_product(problem))[0].has_chunks(along_k=True) == has_chunks


def test_a_convolution_needs_no_scratch_and_few_rows_are_sorted_in_one_launch():
    for call in (convolution((32, 56, 56, 64), 3, 64), convolution((32, 224, 224, 3), 7, 64, stride=2)):
        assert called(HOPPER, call).launch.scratch_bytes == 0
    assert [len(called(HOPPER, experts(x, 8, 128, 256, 256)).launch.commands) for x in (16, 4096)] == [2, 5]


@pytest.mark.parametrize("capability", [(8, 0), HOPPER], ids=str)
@pytest.mark.parametrize(
    "calls",
    [
        [
            convolution((n, size, size, c), 3, o)
            for n, size in [(1, 4), (32, 56)]
            for c, o in [(3, 64), (512, 512), (64, 3)]
        ],
        [
            convolution((2, 9, 9, c), w, o, groups=12)
            for w in (3, 7)
            for c, o in [(12, 12), (48, 48), (24, 36), (192, 192), (768, 768)]
        ],
        *(
            [experts(x, 2, 8, 512, n, weights=w) for x in (1, 50, 9000) for n in (3, 2048)]
            for w in (None, "int4")
        ),
    ],
)
def test_preparing_loads_the_kernels_of_other_sizes(capability, calls):
    site = called(capability, calls[0])
    site.prepare_all(site.problem)
    for call in calls:
        other = called(capability, call)
        loaded = {command.loaded.kernel for command in other.launch.commands}
        assert loaded <= set(site.kernels)


FINDING = tiles.tiles_for(tiles.BFLOAT16, finds_rows=True)
FUSED = {"post_ops": ["gelu"], "bias": 1.0}
SAMPLES = {
    "windows": convolution((8, 64, 64, 512), 3, 512, **FUSED),
    "filled": convolution((8, 64, 64, 512), 3, 512, "uint8", a_zero_point=3, **FUSED),
    "float8": convolution((8, 64, 64, 512), 3, 512, "float8_e4m3fn"),
    "picks": experts(4096, 8, 128, 2048, 1536, **FUSED),
}


@pytest.mark.parametrize(
    ("name", "tile"),
    tiers(
        [("windows", 0), ("filled", 4), ("picks", 0), ("picks", 5)],
        exhaustive=[
            (name, tile) for name in SAMPLES for tile in range(name in ("filled", "float8"), len(FINDING))
        ],
    ),
)
def test_wgmma_products_compile(name, tile):
    (kernel,) = (x for x in called(HOPPER, SAMPLES[name]).kernels if hasattr(x, "factors"))
    _assemble(replace(kernel, tile=FINDING[tile]))


@pytest.mark.parametrize(("items", "width"), [(32, 16), (1, 32)])
def test_joined_products_compile(items, width):
    (kernel,) = called(
        HOPPER, convolution((items, 14, 14, 512), 3, 512, groups=512 // width, **FUSED)
    ).kernels
    assert kernel.tile.joined == width
    _assemble(kernel)


def _assemble(kernel):
    registers, tile = assemble(kernel), kernel.tile
    producer, consumer = tile.registers
    assert registers * tile.threads * tile.max_residents <= 2**16
    assert registers * tile.threads == 32 * (4 * producer + tile.consumer_warps * consumer), (
        "they would wait for ever"
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("capability", [(7, 5), (8, 0), (8, 9), HOPPER, (12, 0)], ids=str)
@pytest.mark.parametrize(
    "form",
    [("float16", None), ("int8", None), ("float16", "int8"), ("float16", "int4"), ("int8", "int4")],
    ids=str,
)
def test_every_tile_on_mma_compiles_without_spills(capability, form):
    for call in (convolution((8, 64, 64, 512), 3, 512, *form), experts(4096, 8, 128, 2048, 1536, *form)):
        site = called(capability, call)
        site.prepare_all(site.problem)
        for kernel in {x for x in site.kernels if isinstance(x, MatrixKernel | WeightKernel)}:
            assert_no_spills(kernel, capability)


@pytest.mark.parametrize(
    ("capability", "call"),
    [
        ((7, 5), convolution((8, 64, 64, 512), 3, 512, "float16")),
        ((8, 0), SAMPLES["windows"]),
        ((8, 6), SAMPLES["filled"]),
        ((12, 0), SAMPLES["picks"]),
        (HOPPER, convolution((8, 64, 64, 512), 3, 512, weights="int8")),
        ((8, 0), convolution((1, 9, 9, 512), 3, 512, weights="int4")),
        (HOPPER, convolution((32, 56, 56, 128), 3, 128, groups=32)),
        ((8, 0), experts(4096, 8, 128, 2048, 1536, weights="int4")),
        (HOPPER, experts(4096, 8, 128, 2048, 1536, weights="int4")),
        (HOPPER, experts(4, 8, 128, 2048, 1536, weights="int4")),
        (HOPPER, convolution((8, 64, 64, 512), 3, 3, "float32")),
        (HOPPER, convolution((32, 56, 56, 96), 7, 96, groups=96, **FUSED)),
        ((7, 5), convolution((32, 56, 56, 96), 3, 96, "float32", groups=24, stride=2)),
    ],
)
def test_each_other_kernel_compiles_without_spills(capability, call):
    for command in called(capability, call).launch.commands:
        assert_no_spills(command.loaded.kernel, capability)
