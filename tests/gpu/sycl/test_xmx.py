"""The matrix kernel on XMX, which the CPU device emulates, and the proof that guards it."""

import contextlib
import os
import types

import numba
import pytest

import numgemm as ng
from numgemm.core.errors import DeviceError
from numgemm.gpu.matrix.kernel import MatrixKernel
from numgemm.gpu.sycl import proof, runtime, sites, xmx
from tests.gpu import devices
from tests.gpu import matrix_checks as checks
from tests.gpu.sycl.emulated_xmx import Emulated, Wrong
from tests.harness import check_matmul
from tests.operands import factors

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
        started.extend([kernel] * isinstance(kernel, MatrixKernel))
        return start

    with devices.choosing_again() as patch:
        patch.setattr(sites.SyclSite, "limits", devices.INTEL_GPUS[name])
        patch.setattr(sites.SyclSite, "starter", noting)
        patch.setattr(runtime.dpctl().utils, "intel_device_info", lambda device: {"device_id": identifier})
        patch.setattr(xmx, "Xmx", instruction)
        device = types.SimpleNamespace(name=name, driver_version=driver_version, backend="opencl")
        families = proof.families.__wrapped__(device, devices.INTEL_GPUS[name].sub_group)
        patch.setattr(proof, "families", lambda *_: families)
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
