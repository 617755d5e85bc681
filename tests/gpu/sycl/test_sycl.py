"""dpnp's and dpctl's arrays, queues, SPIR-V and failures."""

import concurrent.futures
import importlib
import math
import sys

import numpy as np
import pytest

import numgemm as ng
from numgemm.api import device_report
from numgemm.gpu.sycl import compiler, launcher, runtime, sites, spirv
from tests.gpu import devices
from tests.gpu.families import FAMILIES, kernels_of
from tests.gpu.spir_v import declares_float64
from tests.gpu.sycl.processes import python
from tests.harness import refused
from tests.operands import factors, random

ONES = np.ones((3, 3), np.float32)


@pytest.fixture
def dpnp(request):
    devices.opened(request, "sycl")
    return importlib.import_module("dpnp")


@pytest.fixture
def dpctl(dpnp):
    return runtime.dpctl()


@pytest.fixture
def pinned(dpnp):
    if not runtime.is_pinned():
        pytest.skip("numba-dpex compiles only for the pinned stack")


def _declares_float64(kernel):
    return declares_float64(compiler.compile_kernel(kernel, runtime.dpctl().SyclQueue()).code)


@pytest.mark.parametrize("family", FAMILIES)
def test_narrow_types_need_no_float64(pinned, family):
    for kernel in kernels_of(FAMILIES[family], devices.INTEL_GPU):
        assert not _declares_float64(kernel)


def test_float64_shows_in_spir_v(pinned):
    (kernel,) = kernels_of(lambda site: ng.binary("add", site.array((2,), "float64"), 1), devices.INTEL_GPU)
    assert _declares_float64(kernel)


def test_results_stay_in_their_library_and_on_their_queue(dpnp, dpctl):
    queue, (a, b) = dpctl.SyclQueue(property="in_order"), factors(5, 6, 7)
    for library, kind in ((dpnp, dpnp.ndarray), (runtime.tensor(), runtime.tensor().usm_ndarray)):
        result = ng.matmul(library.asarray(a, sycl_queue=queue), library.asarray(b, sycl_queue=queue))
        assert type(result) is kind and result.sycl_queue == queue
        np.testing.assert_allclose(library.asnumpy(result), a @ b, atol=1e-5)
        assert type(turned := ng.transpose(result)) is kind and turned.shape == result.shape[::-1]
    elsewhere = ng.matmul(dpnp.asarray(a), dpnp.asarray(b))  # it must not repeat the call above
    assert elsewhere.sycl_queue == dpnp.empty(1).sycl_queue
    assert type(ng.transpose(dpnp.ones((2, 3)).get_array())) is runtime.tensor().usm_ndarray


@pytest.mark.parametrize("usm_type", ["device", "shared", "host"])
def test_views_are_read_and_written_in_place(dpnp, usm_type):
    x = random((8, 10))
    there = dpnp.asarray(x, usm_type=usm_type)
    ng.binary("mul", there[5:1:-1, 1::2], 2, out=there[2:6, ::2])
    x[2:6, ::2] = 2 * x[5:1:-1, 1::2]
    np.testing.assert_array_equal(there.asnumpy(), x)
    np.testing.assert_array_equal(ng.binary("add", there[3, 2:], 0, device="cpu").asnumpy(), x[3, 2:])


def test_every_way_to_name_the_device(dpnp, dpctl):
    device = dpctl.select_default_device()
    listed = [name for name in ng.devices() if name.startswith("sycl")]
    assert f"sycl:{device.filter_string}" in listed
    for name in ("sycl", "sycl:cpu", *listed, device, dpctl.SyclQueue(device), dpnp.empty(1).device):
        result = ng.matmul(ONES, ONES, device=name)
        assert type(result) is np.ndarray and (result == 3).all()


def test_types_that_dpnp_lacks_stay_on_the_device(dpnp):
    x, w = factors(4, 9, 64)
    quantized = ng.quantize(dpnp.asarray(w), "int4", per="column", group_size=16)
    half = ng.binary("mul", dpnp.asarray(x), 1, out_dtype="bfloat16")
    expected = np.asarray(half, np.float32) @ quantized.dequantize().asnumpy()
    np.testing.assert_allclose(ng.matmul(half, quantized, out_dtype="float32").asnumpy(), expected, atol=1e-4)


def test_a_queue_in_another_context_is_another_device(dpnp, dpctl):
    device = dpctl.select_default_device()
    private = dpnp.asarray(ONES, sycl_queue=dpctl.SyclQueue(dpctl.SyclContext([device]), device))
    with refused(ValueError, "b", "context"):
        ng.matmul(dpnp.asarray(ONES), private)
    assert (ng.matmul(private, private).asnumpy() == 3).all()


def test_more_threads_than_one_submission_holds(dpnp):
    x = random(5000)
    with devices.choosing_again() as patch:
        patch.setattr(launcher, "MOST_THREADS", 1000)
        np.testing.assert_array_equal(ng.binary("add", dpnp.asarray(x), 1).asnumpy(), x + 1)


def test_more_addresses_and_numbers_than_the_arguments_hold(dpnp):
    arrays, scales = [random(50, "int16") for _ in range(5)], [2, 3, 5, 7, 11]
    with devices.choosing_again() as patch:
        patch.setattr(spirv, "MOST_WORDS", 2)
        patch.setattr(launcher, "stored_binary", lambda *key_and_compiler: key_and_compiler[-1]())
        for _ in range(2):
            result = ng.sum([*map(dpnp.asarray, arrays)], scales, out_dtype="float32").asnumpy()
            np.testing.assert_array_equal(result, np.dot(scales, arrays))
            arrays, scales = arrays[::-1], [scale + 1 for scale in scales]


def test_threads_may_share_a_queue(dpnp):
    x = dpnp.asarray(ONES)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda i: ng.matmul(x, x, bias=float(i)).asnumpy()[0, 0], range(100))
        assert list(results) == list(range(3, 103))


def test_each_failure_is_clear_and_the_next_call_works(dpnp):
    x = dpnp.asarray(ONES)
    with refused(ng.DeviceError, "sycl:level_zero:gpu:99"):
        ng.matmul(ONES, ONES, device="sycl:level_zero:gpu:99")
    with refused(ValueError, "b", "cpu"):
        ng.matmul(x, ONES)
    with refused(MemoryError, "bytes", "one buffer"):
        ng.binary("add", dpnp.broadcast_to(x[0, 0], (2**23, 2**23)), 1)
    out = dpnp.zeros_like(x)
    ng.matmul(x, x, out=out)
    out.get_array().flags.writable = False
    with refused(ValueError, "out", "read-only"):
        ng.matmul(x, x, out=out)
    assert (ng.matmul(x, x).asnumpy() == 3).all()


def test_read_only_arrays_are_read_but_never_written(dpnp):
    x, c = dpnp.ones(9, dtype="float32"), dpnp.zeros(9, dtype="float32")
    c.get_array().flags.writable = False
    with refused(ValueError, "c", "read-only"):
        ng.gemm("N", "N", 3, 3, 3, x, 3, x, 3, c, 3)
    assert not c.asnumpy().any()
    result = ng.binary("add", c, 1, out_dtype="bfloat16")
    assert (np.asarray(ng.binary("add", c, 2, out=result)) == 2).all()


def test_a_device_without_float64_says_so(dpnp):
    x, wide = dpnp.asarray(ONES), dpnp.asarray(ONES, dtype="int32")
    with devices.choosing_again() as patch:
        patch.setattr(sites.SyclSite, "has_float64", False)
        for call in (
            lambda: ng.matmul(ONES.astype("float64"), ONES, device="sycl"),
            lambda: ng.matmul(wide, wide, a_scale=0.5, out_dtype="float32"),
            lambda: ng.binary("div", wide, 2, out_dtype="float32"),
        ):
            with refused(ng.DeviceError, "float64"):
                call()
        result = ng.matmul(x, x, a_scale=0.1, post_ops=[lambda x: 0.1 * math.exp(x)])
        np.testing.assert_allclose(result.asnumpy(), 0.1 * math.exp(0.3), rtol=1e-5)
        assert (ng.matmul(x, x, a_scale=2.0, out_dtype="int64").asnumpy() == 6).all()
        assert (ng.sum([x, x], out_dtype="int64").asnumpy() == 2).all()
        assert ng.binary("lt", x.astype("uint8"), 1 + 1e-9).asnumpy().all()


def test_a_new_process_needs_no_variables_and_reuses_spir_v(dpnp, tmp_path):
    script = (
        "import sys, numpy, numgemm; from numgemm.gpu.sycl import compiler, spirv; {};"
        "x = numpy.ones(3, 'f4'); print(numgemm.matmul(x, x, device='sycl'))"
    )
    for step in ("pass", "del compiler.compile_kernel, spirv.compile_kernel"):
        assert python(script.format(step), NUMBA_CACHE_DIR=str(tmp_path)).stdout == "3.0\n"


@pytest.mark.parametrize("imports", ["numgemm, dpnp", "dpnp, numgemm"])
def test_either_import_order_and_an_exit_with_work_in_flight(dpnp, imports):
    if runtime.is_pinned():
        pytest.skip("the pinned dpnp cannot be imported before its libraries are loaded")
    script = f"import {imports}; x = dpnp.ones((512, 512), dtype='f4'); print(numgemm.matmul(x, x)[0, 0]);"
    assert python(script + "numgemm.matmul(x, numgemm.matmul(x, x))").stdout == "512.\n"


def test_another_translator_or_setting_has_its_own_spir_v(pinned, tmp_path, monkeypatch):
    described = compiler.toolchain()
    monkeypatch.setattr("numba_dpex.core.config.DPEX_OPT", 0)
    changed = compiler.toolchain()
    monkeypatch.delitem(sys.modules, "numba_dpex.core.config")
    assert changed != described == compiler.toolchain()
    monkeypatch.setenv("NUMBA_DPEX_OPT", "0")
    assert compiler.toolchain() == changed
    (tmp_path / "dpcpp_llvm_spirv-99.dist-info").mkdir()
    (tmp_path / "dpcpp_llvm_spirv-99.dist-info" / "METADATA").write_text("Version: 99\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(compiler, "installed_version", compiler.installed_version.__wrapped__)
    assert compiler.toolchain() != changed


def test_finding_the_cpu_device_hides_no_other_driver(dpnp, tmp_path):
    (tmp_path / "gpu.icd").write_text("libanother_driver.so\n")
    environment = {"OCL_ICD_VENDORS": str(tmp_path), "OCL_ICD_ENABLE_TRACE": "1"}
    run = python("import numgemm; print(numgemm.devices())", **environment)
    assert "sycl:opencl:cpu" in run.stdout and "add vendor libanother_driver.so" in run.stderr


def test_the_report_checks_results(dpnp, capsys, monkeypatch):
    assert device_report.report("sycl", 256)
    assert capsys.readouterr().out.count("| right |") == 7
    monkeypatch.setattr(device_report, "softmax", lambda x: x)
    assert not device_report.report("sycl", 256)
    assert capsys.readouterr().out.count("| WRONG |") == 1
