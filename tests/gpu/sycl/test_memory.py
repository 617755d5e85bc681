"""The three kinds of USM, and what the driver is told of each allocation."""

import importlib
import itertools

import numpy as np
import pytest

import numgemm as ng
from numgemm.gpu.sycl import launcher, runtime, sites, spirv
from tests.gpu import devices
from tests.gpu.sycl.sample import SAMPLE
from tests.harness import refused
from tests.operands import random

USM_TYPES = ("device", "shared", "host")


@pytest.fixture
def sycl(request):
    return devices.opened(request, "sycl")


@pytest.fixture
def dpnp(sycl):
    return importlib.import_module("dpnp")


@pytest.fixture
def launches(sycl):
    """The words that each kernel reads, and the ranges of memory that its pointer arguments name."""
    kind, seen = launcher.PinnedLauncher if runtime.is_pinned() else launcher.Launcher, []
    starter, submit = kind.starter, kind._submit

    def noting_block(self, kernel, grid):
        start, read = starter(self, kernel, grid), list(self.load(kernel)[1].addresses)

        def noting(block, arrays):
            seen.append((np.frombuffer(block, "u8")[read].tolist(), []))
            start(block, arrays)

        return noting

    def noting_pointers(self, entry, table, owners, values, *sizes):
        seen[-1][1].extend(span(x) for x in values if hasattr(x, "_pointer"))
        submit(self, entry, table, owners, values, *sizes)

    with devices.choosing_again() as patch:
        patch.setattr(sites.SyclSite, "limits", devices.INTEL_GPU)
        patch.setattr(kind, "starter", noting_block)
        patch.setattr(kind, "_submit", noting_pointers)
        yield seen


def span(memory):
    return range(memory._pointer, memory._pointer + memory.nbytes)


@pytest.mark.parametrize("check", SAMPLE)
def test_every_address_lies_in_a_pointer_argument(sycl, launches, check):
    check(sycl)
    assert launches
    for words, spans in launches:
        addresses = [word for word in words if 2**40 < word < 2**48]  # no size, stride or number here is so
        assert addresses and all(any(address in x for x in spans) for address in addresses)


@pytest.mark.parametrize("usm_type", USM_TYPES)
def test_each_operand_is_a_pointer_argument(dpnp, launches, usm_type):
    """K is shared among groups, so the first kernel reads the factors and the second the bias."""
    shapes = (8, 2**14), (2**14, 8), (8,), (8, 8)
    a, b, bias, out = (dpnp.ones(shape, dtype="float32", usm_type=usm_type) for shape in shapes)
    ng.matmul(a[:, ::-1], b, bias=bias, out=out)
    assert (out.asnumpy() == 2**14 + 1).all()
    for arrays, (_, spans) in zip([(a, b), (bias, out)], launches[-2:], strict=True):
        assert {span(x.get_array().usm_data) for x in arrays} < set(spans)


def test_shared_memory_comes_first_where_the_arguments_run_out(dpnp, launches, monkeypatch):
    monkeypatch.setattr(spirv, "MOST_WORDS", 3)
    monkeypatch.setattr(launcher, "stored_binary", lambda *key_and_compiler: key_and_compiler[-1]())
    arrays = [random(50, "uint16") for _ in range(7)]
    there = [dpnp.asarray(x, usm_type="device" if i < 4 else "shared") for i, x in enumerate(arrays)]
    np.testing.assert_array_equal(ng.sum(there, out_dtype="float32").asnumpy(), np.sum(arrays, 0))
    assert launches[-1][1] == [span(x.get_array().usm_data) for x in there[4:]]
    with refused(ValueError, "shared", 3, 4, "usm_type"):
        ng.sum([dpnp.asarray(arrays[0], usm_type="host"), *there[1:]], out_dtype="float32")


@pytest.mark.parametrize(
    "call",
    [
        ng.matmul,
        lambda x, y: ng.matmul(x, x, bias=y),
        lambda x, y: ng.matmul(x, ng.pack(y)),
        lambda x, y: ng.matmul(x, ng.quantize(y, per="column")),
        lambda x, y: ng.matmul(x, y, device="cpu"),
        lambda x, y: ng.matmul(x, y, device=runtime.dpctl().SyclQueue()),
        lambda x, y: ng.matmul(x, y, a_scale=np.ones((3, 1), "float32"), out_dtype="bfloat16").raw,
        lambda x, y: ng.binary("add", x.get_array(), y.get_array()),
        lambda x, y: ng.einsum("ij,jk", x, y),
        lambda x, y: ng.rms_norm(x, y[0]),
        lambda x, y: ng.top_k(x, y, 2)[1],
        ng.fuse(lambda x, y: x * y),
    ],
)
def test_results_get_the_kind_of_memory_that_dpnps_do(dpnp, call):
    tensor, values = runtime.tensor(), random((3, 3))
    results = []
    for kinds in [*itertools.product(USM_TYPES, repeat=2)] * 2:  # the second round repeats calls
        x, y = (dpnp.asarray(values, usm_type=kind) for kind in kinds)
        result = call(x, y)
        assert result.usm_type == (x + y).usm_type, kinds
        results.append(tensor.asnumpy(getattr(result, "get_array", lambda: result)()))  # noqa: B023
    assert all(np.array_equal(results[0], result) for result in results)


@pytest.mark.parametrize("usm_type", ["shared", "host"])
def test_the_host_may_touch_such_memory_once_a_call_returns(dpnp, usm_type):
    def on_host(x):
        return np.ndarray(x.shape, x.dtype, x.get_array().usm_data)

    n = 512
    x, plain = (dpnp.ones((n, n), dtype="float32", usm_type=kind) for kind in (usm_type, "device"))
    for value in range(1, 4):
        x.sycl_queue.wait()
        on_host(x)[:] = value
        assert (on_host(ng.matmul(x, x)) == n * value**2).all()
        result = ng.matmul(plain, x)
        on_host(x)[:] = 0
        assert (result.asnumpy() == n * value).all()
        ng.matmul(plain, plain, out=x, device="cpu")
        assert (on_host(x) == n).all()
        ng.matmul(plain, plain)  # the next result's copy must not be left behind this
        assert (on_host(ng.binary("add", x, value, device="cpu")) == n + value).all()


@pytest.mark.parametrize("usm_type", USM_TYPES)
def test_the_cpu_works_on_memory_that_it_can_reach_where_that_lies(dpnp, monkeypatch, usm_type):
    host = random((60, 50))
    x, out = (
        dpnp.asarray(host, usm_type=usm_type) * 2,
        dpnp.zeros((50, 53), dtype="float32", usm_type=usm_type),
    )
    copies, read = [], sites.SyclSite.read
    monkeypatch.setattr(sites.SyclSite, "read", lambda *arguments: copies.append(read(*arguments)))
    if usm_type != "device":
        monkeypatch.delattr(sites.SyclSite, "write")
    ng.matmul(x.T, x, out=out[:, 2:52], device="cpu")
    assert len(copies) == 2 * (usm_type == "device")
    np.testing.assert_allclose(dpnp.asnumpy(out), np.pad(4 * host.T @ host, ((0, 0), (2, 1))), atol=1e-3)


def test_a_fused_function_on_the_cpu_writes_to_views_of_shared_memory(dpnp):
    def shift(later, earlier):
        later += 1
        return earlier * 2

    x, host = dpnp.arange(9, dtype="float32", usm_type="shared"), np.arange(9, dtype="float32")
    result = ng.fuse(shift)(x[1:], x[::-1], device="cpu")
    np.testing.assert_array_equal(dpnp.asnumpy(result), shift(host[1:], host[::-1]))
    np.testing.assert_array_equal(dpnp.asnumpy(x), host)


def test_kernels_have_their_own_names(sycl, monkeypatch):
    names, load = set(), launcher.Launcher.load
    monkeypatch.setattr(
        launcher.Launcher, "load", lambda *x: names.add((found := load(*x))[1].entry) or found
    )
    with devices.choosing_again():
        sycl.call(ng.binary, "add", random(5), 1.0)
    assert any("numgemm_ElementwiseKernel" in name for name in names)
