"""Which device is chosen, whether it is trusted, and what other processes see."""

import types

import numba
import numpy as np
import pytest

import numgemm as ng
from numgemm.calls import placement
from numgemm.gpu.sycl import launcher, proof, runtime, sites
from tests.gpu import devices
from tests.gpu.sycl.processes import python
from tests.harness import check_binary, refused

ONES = np.ones((3, 3), np.float32)


@pytest.fixture(autouse=True)
def sycl(request):
    return devices.opened(request, "sycl")


def test_gpu_is_dpnps_default_and_not_its_opencl_twin(monkeypatch):
    def gpu(name):
        return types.SimpleNamespace(filter_string=name, is_gpu=True, device_type=dpctl.device_type.gpu)

    dpctl = runtime.dpctl()
    twin, default = gpu("opencl:gpu:0"), gpu("level_zero:gpu:0")
    monkeypatch.setattr(dpctl, "get_devices", lambda: [twin, default])
    monkeypatch.setattr(dpctl, "select_default_device", lambda: default)
    monkeypatch.setattr(dpctl, "SyclDevice", lambda name: twin)
    monkeypatch.setattr(placement, "_RUNTIMES", ("sycl",))
    assert placement._first_gpu.__wrapped__() == "sycl:level_zero:gpu:0"
    assert sites._select.__wrapped__("sycl:gpu") is default
    assert sites._select.__wrapped__("sycl:opencl:gpu") is twin


@pytest.fixture
def new_device(sycl, monkeypatch, tmp_path):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(proof, "_sound", set())
    return sycl


@pytest.mark.parametrize("idle", [["_submit"], ["_submit", "write"]], ids=["kernels", "copies too"])
def test_a_driver_that_runs_nothing_is_refused(new_device, idle):
    with devices.choosing_again() as patch:
        for name in idle:
            for kind in (launcher.Launcher, launcher.PinnedLauncher):
                patch.setattr(kind, name, lambda *arguments: None)
        if "write" in idle:
            patch.setattr(sites.SyclSite, "read", lambda *arguments: None)
        out, described = np.zeros_like(ONES), [ng.TensorDesc((3, 3), "float32")] * 3
        for call in (
            lambda: ng.binary("add", ONES, 1, out=out, device="sycl"),
            lambda: ng.pack(ONES, device="sycl"),
            lambda: ng.MatmulPlan(*described, device="sycl"),
        ):
            with refused(ng.DeviceError, "wrong", "sycl", out=out):
                call()
    check_binary(new_device, "add", ONES, 1)


def test_a_proof_is_remembered_for_its_driver(new_device, monkeypatch):
    prove, proofs, counts = proof.prove_portable, [], []
    monkeypatch.setattr(proof, "prove_portable", lambda site: proofs.append(prove(site)))
    for version in ("1", "1", "2"):
        with devices.choosing_again() as patch:
            patch.setattr(proof, "_sound", set())
            patch.setattr(proof, "driver_of", lambda device, version=version: version)
            check_binary(new_device, "add", ONES, 1)
        counts.append(len(proofs))
    assert counts == [1, 1, 2]


def test_children_see_nothing_of_the_cpu_device():
    script = """
        import multiprocessing, os, subprocess

        def seen():
            command = "env | grep -E '^O?CL_'"
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                spawned = pool.apply(subprocess.getoutput, (command,))
            ours = [name for name in os.environ if name.startswith(("OCL_", "CL_"))]
            return ours, spawned, subprocess.getoutput(command), os.system(command)

        import numba
        before, environment = seen(), dict(os.environ)
        import numgemm
        assert seen() == before and os.environ == environment
        assert "sycl:opencl:cpu:0" in numgemm.devices()
        import dpnp
        print(dpnp.exp(dpnp.zeros(3, dtype="f4")).sum())
        assert seen() == before
    """
    assert python(script).stdout.startswith("3.")


def test_a_users_own_list_of_drivers_is_kept():
    script = "import numgemm, os; print(numgemm.devices(), flush=True); os.system('echo $OCL_ICD_FILENAMES')"
    run = python(script, OCL_ICD_FILENAMES="libanother_driver.so")
    assert "opencl:cpu" not in run.stdout and run.stdout.endswith("\nlibanother_driver.so\n")


def test_a_fork_works_until_the_parent_has_used_a_device():
    script = """
        import os, signal, numpy, numgemm
        from numgemm.gpu.sycl import runtime
        runtime.dpctl()
        import dpnp

        def in_a_child(call):
            if not os.fork():
                signal.alarm(100)
                try:
                    print(call(), flush=True)
                except numgemm.DeviceError as error:
                    print("spawn" in str(error), flush=True)
                os._exit(0)
            os.wait()

        def multiply():
            return numgemm.matmul(x := dpnp.ones((300, 300), dtype="f4"), x).asnumpy()[0, 0]

        in_a_child(multiply)
        x, host = dpnp.ones((300, 300), dtype="f4"), numpy.ones(3, "f4")
        packed, y = numgemm.pack(x), numgemm.matmul(x, x)
        numgemm.matmul(x, x, out=y)
        in_a_child(lambda: numgemm.matmul(x, x, out=y))
        in_a_child(lambda: numgemm.matmul(x, x, device="cpu"))
        in_a_child(lambda: numgemm.matmul(host, host, device="sycl"))
        in_a_child(packed.unpack)
        in_a_child(lambda: numgemm.matmul(host, host))
        print(multiply())
    """
    assert python(script).stdout.split() == ["300.0", *["True"] * 4, "3.0", "300.0"]
