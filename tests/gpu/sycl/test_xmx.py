"""The matrix kernels on XMX, which the CPU device emulates, and the proofs that guard them."""

import contextlib
import itertools
import os
import types

import numba
import numpy as np
import pytest

import numgemm as ng
from numgemm.core.errors import DeviceError
from numgemm.gpu.matrix.attention import family as attention
from numgemm.gpu.matrix.attention.kernel import MatrixAttentionKernel
from numgemm.gpu.matrix.kernel import MatrixKernel
from numgemm.gpu.matrix.weights.kernel import WeightKernel
from numgemm.gpu.portable import attention as portable
from numgemm.gpu.sycl import runtime, sites, xmx, xmx_proofs
from tests.gpu import devices, gathering_checks
from tests.gpu import matrix_checks as checks
from tests.gpu.cuda import test_weights
from tests.gpu.sycl.emulated_xmx import Emulated, Wrong
from tests.harness import check_attention, check_matmul, tiers
from tests.operands import array, attention_operands, factors, random
from tests.ops.test_attention_options import all_three, hiding_whole_tiles
from tests.specs import Packed

# The CPU device has less local memory than a GPU, unless it reads this when it starts.
os.environ.setdefault("CL_CONFIG_CPU_FORCE_LOCAL_MEM_SIZE", "128KB")

pytestmark = pytest.mark.filterwarnings("error:.*XMX")

# ocloc's names, and PCI identifiers.
ARC, MAX, IRIS = ("acm-g10", 0x56A0), ("pvc", 0x0BDA), ("tgllp", 0x9A49)
LARGE, SMALL = range(2)
SHAPES = [(144, 160, 272), (37, 75, 139), (1, 3, 1)]


@pytest.fixture
def sycl(request):
    return devices.opened(request, "sycl")


@contextlib.contextmanager
def posing_as(gpu, instruction=Emulated, driver_version="1"):
    """A process that meets this GPU anew. It gives the matrix kernels that have been started."""
    (name, identifier), started, starter = gpu, [], sites.SyclSite.starter

    def noting(site, kernel, grid):
        start = starter(site, kernel, grid)
        started.extend([kernel] * isinstance(kernel, MatrixKernel | WeightKernel | MatrixAttentionKernel))
        return start

    with devices.choosing_again() as patch:
        patch.setattr(sites.SyclSite, "limits", devices.INTEL_GPUS[name])
        patch.setattr(sites.SyclSite, "starter", noting)
        patch.setattr(runtime.dpctl().utils, "intel_device_info", lambda device: {"device_id": identifier})
        patch.setattr(xmx, "Xmx", instruction)
        device = types.SimpleNamespace(name=name, driver_version=driver_version, backend="opencl")
        families = xmx_proofs.families.__wrapped__(device, devices.INTEL_GPUS[name].sub_group)
        patch.setattr(xmx_proofs, "families", lambda *_: families)
        yield started


@pytest.mark.parametrize(
    ("gpu", "a_type", "b_type"),
    [
        (ARC, "bfloat16", "bfloat16"),
        (ARC, "uint8", "int8"),
        (MAX, "float16", "float16"),
        (MAX, "int8", "uint8"),
    ],
    ids=str,
)
def test_orders_and_edges(sycl, gpu, a_type, b_type):
    with posing_as(gpu) as started:
        checks.check_orders_and_edges(sycl, LARGE, a_type, b_type, SHAPES)
    assert {kernel.instruction.warp for kernel in started} == {devices.INTEL_GPUS[gpu[0]].sub_group}


def test_strides_batches_and_layers(sycl):
    with posing_as(ARC) as started:
        checks.check_strides_and_batches(sycl, SMALL, "bfloat16")
        checks.check_fused_layers(sycl, SMALL, "bfloat16")
    assert started


@pytest.mark.parametrize(
    ("gpu", "tile", "types", "form"),
    tiers(
        [
            (ARC, 0, ("bfloat16", "uint4"), (32, True, True)),
        ],
        exhaustive=[
            (MAX, 1, ("int8", "int4"), (64, True)),
            (MAX, -1, ("float16", "int8"), (None,)),
            (MAX, 0, ("float32", "uint8"), (128, True)),
            (ARC, -1, ("uint8", "uint4"), (None, True)),
            (ARC, 1, ("float16", "float4_e2m1fn"), (32,)),
            (MAX, 0, ("bfloat16", "float8_e4m3fn"), (16, False, True)),
            (ARC, 0, ("int8", "int8"), (32,)),
        ],
    ),
    ids=str,
)
def test_quantised_weights(sycl, gpu, tile, types, form):
    with posing_as(gpu) as started:
        for (m, n, k), shares in [((37, 140, 600), 2), ((3, 5, 1), 1)]:
            a, b = factors(m, n, k, *types)
            with test_weights.on_tile(tile, shares):
                check_matmul(sycl, a, Packed(test_weights.weights(b, *form)))
    assert isinstance(started[-1], WeightKernel)


@pytest.mark.exhaustive
@pytest.mark.parametrize("b_type", test_weights.STORED)
@pytest.mark.parametrize(("gpu", "a_type"), [(ARC, "float16"), (MAX, "bfloat16")], ids=str)
def test_every_stored_value(sycl, gpu, a_type, b_type):
    with posing_as(gpu):
        test_weights.test_every_stored_value_is_decoded_exactly(sycl, a_type, b_type)


@pytest.mark.exhaustive
def test_gathered_rows_and_four_bit_floats_as_integers(sycl):
    layers = [((2, 4, 5, 16), (3, 3), 24, {"padding": 1}), ((1, 4, 17, 3), (5, 5), 19, {"padding": "same"})]
    with posing_as(MAX), test_weights.on_tile(0):
        gathering_checks.check_quantised_picks(sycl, "int8", "uint4", 32, [(20, 2, 4, 600, 37)])
        gathering_checks.check_quantised_windows(sycl, "bfloat16", "int8", None, layers)
        test_weights.test_a_quantize_beside_four_bit_floats(sycl, *test_weights.FP4_CASES[0])


def steer_attention(monkeypatch, which):
    """To the tall tile or the thin one, with the keys whole and in parts by turns."""
    parts = itertools.cycle((1, 2))
    monkeypatch.setattr(attention, "choose", lambda problem, *tiles: (tiles[which], next(parts)))


@pytest.mark.parametrize(
    ("gpu", "which", "types", "width", "mask_type"),
    tiers(
        [(ARC, 1, ("float16",), 32, "bool")],
        exhaustive=[
            (MAX, 0, ("bfloat16",), 80, None),
            (ARC, 0, ("bfloat16", "float8_e4m3fn"), 48, "float32"),
            (MAX, 1, ("bfloat16",), 32, "bool"),
            (ARC, 1, ("float16",), 160, None),
        ],
    ),
    ids=str,
)
def test_attention(sycl, gpu, which, types, width, mask_type, monkeypatch):
    steer_attention(monkeypatch, which)
    with posing_as(gpu) as started:
        for d, e, factor in [(width - 8, width, 1), (width - 3, 19, 1), (width, 8, 2.0**124)]:
            q, k, v = attention_operands(4, 2, 35, 90, d, e, *types)
            if types == ("bfloat16",):
                v = array((v.astype("float32").clip(-4, 4) + 8) * factor, "bfloat16")
            mask = mask_type and random((35, 90), mask_type).copy()
            if mask_type == "bool":
                v, hidden = v.copy(), [5, 22, 40]
                mask[:, hidden], v[:, hidden] = False, np.nan
            found = check_attention(sycl, q, k, v, mask=mask, causal=True, scale=-0.3 if e == 19 else None)
            assert np.isfinite(found).all()
    assert isinstance(started[-1], MatrixAttentionKernel)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("gpu", "which"), [(ARC, 0), (MAX, 1)], ids=str)
def test_attention_that_skips_keys(sycl, gpu, which, monkeypatch):
    steer_attention(monkeypatch, which)
    monkeypatch.setattr(portable, "is_worth_a_survey", lambda *_: True)
    operands, masks = hiding_whole_tiles(16, "float16", 20, 1100)
    with posing_as(gpu) as started:
        for index, mask in enumerate(masks):
            options = all_three(4) | {"window": (1000, 2), "mask": mask, "causal": index == 2}
            assert np.isfinite(check_attention(sycl, *operands, **options)).all()
    assert started[-1].is_surveyed


def check_weights(sycl):
    a, b = factors(20, 512, 1024, "bfloat16", "uint4")
    check_matmul(sycl, a, Packed(test_weights.weights(b, 32, True, True)))


def check_heads(sycl):
    check_attention(sycl, *attention_operands(2, 2, 20, 40, 32, 32, "float16"))


@pytest.mark.parametrize("check", [check_weights, check_heads])
def test_each_family_has_its_own_proof(sycl, check):
    with posing_as(ARC, Wrong), pytest.warns(RuntimeWarning, match="XMX.*came out wrong"):
        check(sycl)


def check_two_products(sycl):
    for dtype in ("bfloat16", "int8"):
        check_matmul(sycl, *factors(150, 272, 400, dtype))


@pytest.mark.parametrize(("instruction", "cause"), [(Wrong, "came out wrong"), (xmx.Xmx, "could not build")])
def test_a_device_that_fails_the_proof_warns_once(sycl, instruction, cause):
    # The CPU device lacks the real instruction.
    with posing_as(ARC, instruction), pytest.warns(RuntimeWarning, match=f"XMX.*{cause}") as caught:
        check_two_products(sycl)
    assert sum("XMX" in str(x.message) for x in caught) == 1


def test_a_driver_that_has_stopped_running_kernels_passes_no_proof(sycl, monkeypatch):
    monkeypatch.setattr(sites.SyclSite, "starter", lambda site, kernel, grid: lambda *_: None)
    with posing_as(ARC, driver_version="idle"), pytest.raises(DeviceError, match="came out wrong"):
        sycl.call(ng.matmul, *factors(150, 272, 400, "bfloat16"))


def test_a_build_that_fails_after_the_proof(sycl, monkeypatch):
    def load(site, kernel):
        if isinstance(kernel, MatrixKernel) and len(kernel.epilogue) > 1:
            raise DeviceError("no such luck")
        return real(site, kernel)

    real = sites.SyclSite.load
    monkeypatch.setattr(sites.SyclSite, "load", load)
    with posing_as(ARC), pytest.warns(RuntimeWarning, match="XMX.*no such luck"):
        check_two_products(sycl)


def test_a_proof_is_remembered_for_its_driver(sycl, monkeypatch, tmp_path):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    counts = []
    for version in ("1", "1", "2"):
        with posing_as(ARC, driver_version=version) as started:
            sycl.call(ng.matmul, *factors(150, 272, 400, "bfloat16"))
        counts.append(len(started))
    assert counts[0] == counts[2] > counts[1] == 1


@pytest.mark.parametrize("gpu", [IRIS, ("tgllp", 0x7D55), ("pvc", 0x0BD4)], ids=["Xe-LP", "Meteor", "1550VG"])
def test_a_gpu_without_xmx_is_not_asked(sycl, gpu):
    with posing_as(gpu, xmx.Xmx) as started:
        check_two_products(sycl)
    assert not started
