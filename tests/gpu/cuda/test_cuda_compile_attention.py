"""The routes and cubins of attention on tensor cores, for each generation. They need no GPU."""

import pytest

import numgemm as ng
from numgemm.gpu.cuda import mma
from numgemm.gpu.cuda.hopper import attention as hopper_attention
from numgemm.gpu.cuda.toolchain.generations import SHARED_BYTES
from numgemm.gpu.matrix.attention.kernel import MatrixAttentionKernel
from tests.gpu.cuda.generations import Generation, assert_no_spills
from tests.harness import tiers


class Attending(Generation):
    def __init__(self, capability):
        family = hopper_attention.family() if capability == (9, 0) else mma.attention(capability)
        super().__init__(capability, family)

    def attend(self, d, dtype, cached=None, mask=None, m=4096, n=4096, **options):
        """The loaded kernels on tensor cores: for many rows and for few, then those for a survey."""
        q, k = self.array((32, m, d), dtype), self.array((8, n, d), cached or dtype)
        ng.attention(q, k, k, mask=mask and self.array((m, n), mask), **options)
        return [x for x in dict.fromkeys(self.kernels) if isinstance(x, MatrixAttentionKernel)]


@pytest.mark.parametrize(
    ("capability", "which", "call"),
    [
        ((7, 5), 0, (128, "float16")),
        ((8, 0), 1, (80, "float16", "float8_e4m3fn", "bool")),
        ((9, 0), 0, (128, "bfloat16")),
        ((9, 0), 1, (128, "bfloat16", "float8_e4m3fn")),
        ((9, 0), 0, (512, "bfloat16")),
        ((12, 0), 0, (128, "bfloat16")),
    ],
    ids=str,
)
def test_each_generation_compiles_without_spills(capability, which, call):
    assert_no_spills(Attending(capability).attend(*call)[which], capability)


@pytest.mark.exhaustive
@pytest.mark.parametrize("capability", SHARED_BYTES, ids=str)
@pytest.mark.parametrize(("d", "mask"), [(64, None), (128, None), (256, "bool")])
def test_the_largest_tiles_compile_without_spills(capability, d, mask):
    for kernel in Attending(capability).attend(d, "float16", mask=mask):
        assert_no_spills(kernel, capability)


@pytest.mark.parametrize(
    ("capability", "d", "names"),
    tiers(
        [((9, 0), 128, "window"), ((9, 0), 128, "mask")],
        exhaustive=[
            (capability, d, names)
            for capability in [(7, 5), (8, 0), (9, 0), (12, 0)]
            for d in (64, 128, 256)
            for names in ("window", "mask", "window softcap sinks")
        ],
    ),
    ids=str,
)
def test_windows_and_surveys_compile_without_spills(capability, d, names):
    site = Attending(capability)
    options = {"window": (1024, 0), "softcap": 50.0, "sinks": site.array((32,), "float32"), "mask": "bool"}
    dtype = "bfloat16" if capability >= (8, 0) else "float16"
    for kernel in site.attend(d, dtype, **{name: options[name] for name in names.split()})[-2:]:
        assert_no_spills(kernel, capability)


@pytest.mark.parametrize(
    ("m", "n", "is_surveyed"), [(1, 4096, False), (1, 100_000, True), (4096, 4096, True)]
)
def test_a_mask_is_surveyed_only_beside_much_work(m, n, is_surveyed):
    (site := Attending((9, 0))).attend(128, "bfloat16", mask="bool", m=m, n=n)
    assert ("surveyed" in site.launch.implementation) == is_surveyed


@pytest.mark.parametrize("capability", SHARED_BYTES, ids=str)
def test_both_tiles_fit_for_every_head_size(capability):
    for d in range(8, 257, 8):
        for mask in (None, "bool"):
            kernels = Attending(capability).attend(d, "float16", mask=mask)
            assert len(kernels) == (4 if mask else 2)
            assert max(x.needs.local_bytes for x in kernels) <= SHARED_BYTES[capability]


def test_the_first_call_loads_the_kernels_of_all_lengths():
    (site := Attending((9, 0))).attend(64, "bfloat16", m=1, n=1)
    loaded = set(site.kernels)
    for m, n in [(1, 30_000), (9, 500), (3000, 3000)]:
        site.attend(64, "bfloat16", m=m, n=n)
    assert set(site.kernels) == loaded


@pytest.mark.parametrize(
    ("capability", "call", "options"),
    [
        ((7, 5), (64, "bfloat16"), {}),
        ((7, 5), (64, "float16", "float8_e5m2"), {}),
        ((8, 0), (64, "float32", "bfloat16"), {}),
        ((8, 0), (64, "bfloat16", "float16"), {}),
        ((8, 0), (64, "float16"), {"out_dtype": "float32"}),
        ((8, 0), (64, "bfloat16"), {"out_dtype": "float64"}),
        ((8, 0), (584, "bfloat16"), {}),
        ((7, 5), (264, "float16"), {}),
        ((8, 0), (64, "bfloat16"), {"n": 2**31}),
    ],
    ids=str,
)
def test_what_is_left_to_the_portable_kernel(capability, call, options):
    assert not Attending(capability).attend(*call, **options)


@pytest.mark.parametrize(("m", "n", "is_split"), [(1, 4096, True), (1, 100, False), (1200, 4096, False)])
def test_keys_are_split_only_where_they_leave_the_device_idle(m, n, is_split):
    (site := Attending((9, 0))).attend(128, "bfloat16", m=m, n=n)
    assert ("parts" in site.launch.implementation) == is_split
