"""What a user is told when a runtime is not there."""

import ctypes
import importlib.util
import sys

import pytest

import numgemm as ng
from numgemm.gpu.cuda import driver
from numgemm.gpu.sycl import runtime
from tests.harness import refused


@pytest.mark.parametrize(("version", "mention"), [((3, 11, 0), "not installed"), ((3, 13, 1), "3.13")])
def test_without_numba_dpex(monkeypatch, version, mention):
    monkeypatch.setattr(runtime, "dpctl", runtime.dpctl.__wrapped__)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    monkeypatch.setattr(sys, "version_info", version)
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


@pytest.mark.parametrize("name", ["cuda:", "cuda:-1", "cuda:one"])
def test_a_malformed_name(name):
    with refused(ValueError, "device", name):
        ng.matmul([1.0], [1.0], device=name)
