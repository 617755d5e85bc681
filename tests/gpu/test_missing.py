"""What a user is told when a runtime is not there."""

import ctypes

import pytest

import numgemm as ng
from numgemm.gpu.cuda import sites
from numgemm.gpu.cuda.toolchain import driver
from numgemm.gpu.sycl import runtime
from tests.harness import refused


@pytest.mark.parametrize(("installed", "mention"), [({}, "dpctl is not"), ({"dpctl": "0.19.0"}, "0.19.0")])
def test_without_either_sycl_stack(monkeypatch, installed, mention):
    monkeypatch.setattr(runtime, "dpctl", runtime.dpctl.__wrapped__)
    monkeypatch.setattr(runtime, "installed_version", installed.get)
    with refused(ng.DeviceError, "sycl", "pip install", mention):
        ng.matmul([1.0], [1.0], device="sycl")
    assert not any(name.startswith("sycl") for name in ng.devices())


def test_without_nvidias_driver(monkeypatch):
    def missing(name, *options):
        raise OSError(f"{name}: cannot open shared object file")

    ng.devices()  # loads whichever other runtime there is
    monkeypatch.setattr(driver, "library", driver.library.__wrapped__)
    monkeypatch.setattr(ctypes, "CDLL", missing)
    with refused(ng.DeviceError, "cuda", "pip install", "driver"):
        ng.matmul([1.0], [1.0], device="cuda")
    assert not any(name.startswith("cuda") for name in ng.devices())


class OneGpuDriver:
    """Answers the questions that come before a context is made."""

    def __init__(self, capability, version):
        def answer(find):
            def function(result, *arguments):
                result._obj.value = find(*arguments)
                return 0

            return function

        self.cuDeviceGetCount, self.cuCtxGetDevice = answer(lambda: 1), answer(lambda: 0)
        self.cuDeviceGet, self.cuDriverGetVersion = answer(lambda index: index), answer(lambda: version)
        self.cuDeviceGetAttribute = answer(lambda which, device: capability[which - 75])


@pytest.mark.parametrize(
    ("capability", "version", "mentions"),
    [
        ((7, 0), 13000, ["compute capability 7.0", "7.5"]),
        ((9, 0), 12080, ["driver", "12.8", "13.0"]),
        ((9, 0), 11040, ["driver", "11.4"]),
    ],
)
def test_old_hardware_and_old_drivers(monkeypatch, capability, version, mentions):
    pytest.importorskip("numba_cuda")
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
