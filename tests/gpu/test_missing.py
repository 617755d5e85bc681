"""What a user is told when a runtime is not there."""

import sys
import types

import pytest

import numgemm as ng
from numgemm.gpu.cuda import sites
from numgemm.gpu.cuda.toolchain import compiler, driver
from numgemm.gpu.sycl import runtime
from tests.harness import refused


@pytest.mark.parametrize(("installed", "mention"), [({}, "dpctl is not"), ({"dpctl": "0.19.0"}, "0.19.0")])
def test_without_either_sycl_stack(monkeypatch, installed, mention):
    monkeypatch.setattr(runtime, "dpctl", runtime.dpctl.__wrapped__)
    monkeypatch.setattr(runtime, "installed_version", installed.get)
    with refused(ng.DeviceError, "sycl", "pip install", mention):
        ng.matmul([1.0], [1.0], device="sycl")
    assert not any(name.startswith("sycl") for name in ng.devices())


def _no_driver(flags):
    raise RuntimeError("Failed to dlopen libcuda.so.1")


@pytest.mark.parametrize("module", [None, types.SimpleNamespace(cuInit=_no_driver)])
def test_without_nvidias_bindings_or_driver(monkeypatch, module):
    ng.devices()  # loads whichever other runtime there is
    monkeypatch.setattr(driver, "library", driver.library.__wrapped__)
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", module)
    with refused(ng.DeviceError, "cuda", "pip install", "driver"):
        ng.matmul([1.0], [1.0], device="cuda")
    assert not any(name.startswith("cuda") for name in ng.devices())


class OneGpuDriver:
    """Answers the questions that come before a context is made."""

    def __init__(self, capability, version):
        self.CUdevice_attribute = known = compiler.bindings("driver").CUdevice_attribute
        major = known.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
        self.cuDeviceGetCount, self.cuCtxGetDevice = lambda: (0, 1), lambda: (0, 0)
        self.cuDeviceGet, self.cuDriverGetVersion = lambda index: (0, index), lambda: (0, version)
        self.cuDeviceGetAttribute = lambda which, device: (0, capability[which != major])


@pytest.mark.parametrize(
    ("capability", "version", "mentions"),
    [
        ((7, 0), 13000, ["compute capability 7.0", "7.5"]),
        ((9, 0), 12080, ["driver", "12.8", "13.0"]),
        ((9, 0), 11040, ["driver", "11.4"]),
    ],
)
def test_old_hardware_and_old_drivers(monkeypatch, capability, version, mentions):
    pytest.importorskip("cuda.bindings")
    monkeypatch.setattr(driver, "cuda_release", lambda: 13)
    monkeypatch.setattr(driver, "library", lambda: OneGpuDriver((7, 5), 13000))
    assert "cuda:0" in ng.devices()
    monkeypatch.setattr(driver, "library", lambda: OneGpuDriver(capability, version))
    monkeypatch.setattr(driver, "device", driver.Device)
    monkeypatch.setattr(sites, "_driver_site", sites.DriverSite)
    with refused(ng.DeviceError, *mentions):
        ng.matmul([1.0], [1.0], device="cuda")
    assert "cuda:0" not in ng.devices()


@pytest.mark.parametrize("name", ["cuda:", "cuda:-1", "cuda:one"])
def test_a_malformed_name(name):
    with refused(ValueError, "device", name):
        ng.matmul([1.0], [1.0], device=name)


@pytest.mark.parametrize(
    ("name", "capability", "has_them"),
    [
        ("NVIDIA GeForce GTX 1660 SUPER", (7, 5), False),
        ("NVIDIA T600 Laptop GPU", (7, 5), False),
        ("NVIDIA GeForce RTX 2060", (7, 5), True),
        ("Tesla T4", (7, 5), True),
        ("NVIDIA GeForce MX570", (8, 6), True),
    ],
)
def test_a_card_without_tensor_cores_gets_the_portable_kernels(monkeypatch, name, capability, has_them):
    pytest.importorskip("cuda.bindings")
    stand_in = OneGpuDriver(capability, 13000)
    stand_in.cuDeviceGetName = lambda length, device: (0, name.encode().ljust(length, b"\0"))
    stand_in.cuDevicePrimaryCtxRetain = lambda device: (0, 1)
    monkeypatch.setattr(driver, "cuda_release", lambda: 13)
    monkeypatch.setattr(driver, "library", lambda: stand_in)
    site = object.__new__(sites.DriverSite)
    site.gpu = driver.Device(0)
    assert any("gpu.matrix" in type(family).__module__ for family in site.families) == has_them
