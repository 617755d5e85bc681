"""PyTorch's, CuPy's and Numba's arrays on an NVIDIA GPU: streams, allocators, great sizes and failures."""

import concurrent.futures
import types

import numpy as np
import pytest

import numgemm as ng
from tests.gpu import devices
from tests.harness import refused
from tests.operands import factors

ONES = np.ones((3, 3), np.float32)
BUSY_CYCLES = 10**9


@pytest.fixture
def torch(request):
    devices.opened(request, "cuda")
    return pytest.importorskip("torch")


@pytest.fixture
def cupy(request):
    devices.opened(request, "cuda")
    return pytest.importorskip("cupy")


@pytest.fixture
def cuda(request):
    devices.opened(request, "cuda")
    return pytest.importorskip("numba.cuda")


def test_results_are_of_the_first_operands_library(torch, cupy, cuda):
    a, b = factors(5, 6, 7)
    libraries = [
        (lambda x: torch.from_numpy(x).cuda(), lambda x: x.cpu().numpy()),
        (cupy.asarray, cupy.asnumpy),
        (cuda.to_device, lambda x: x.copy_to_host()),
    ]
    for upload, download in libraries:
        for other, _ in libraries:
            left = upload(a)
            result = ng.matmul(left, other(b))
            assert type(result) is type(left)
            np.testing.assert_allclose(download(result), a @ b, atol=1e-5)


def test_any_array_with_cudas_interface(cupy):
    there = cupy.asarray(ONES)
    described = there.__cuda_array_interface__ | {"data": (there.data.ptr, True)}
    x = types.SimpleNamespace(__cuda_array_interface__=described)
    assert (ng.matmul(x, x).copy_to_host() == 3).all()
    with refused(ValueError, "out", "read-only"):
        ng.binary("add", there, 1, out=x)


def test_such_an_array_without_numba_cuda(cupy, monkeypatch):
    monkeypatch.setattr("numgemm.gpu.cuda.sites.installed_version", lambda package: None)
    there = cupy.asarray(ONES)
    x = types.SimpleNamespace(__cuda_array_interface__=there.__cuda_array_interface__)
    result = ng.matmul(ng.matmul(x, x), x)
    assert (np.asarray(result) == 9).all() and (cupy.asarray(result) == 9).all()


def test_device_moves_operands_both_ways(torch):
    there = torch.ones(3, 3, device="cuda")
    assert "cuda:0" in ng.devices()
    for name in ("cuda", "cuda:0", "gpu", torch.device("cuda")):
        assert (ng.matmul(ONES, there, device=name) == 3).all()
    assert ng.matmul(torch.ones(3, 3), ONES, device="cuda").equal(torch.full((3, 3), 3.0))
    assert ng.matmul(there[:, ::2].T, there, device="cpu").equal(3 * there[:2])
    assert ng.matmul(there, ng.pack(ONES, device="cuda")).equal(3 * there)


def test_work_joins_pytorchs_stream_and_does_not_wait(torch):
    x, stream = torch.zeros(64, 8192, device="cuda"), torch.cuda.Stream()

    def work():  # the product splits K, which takes scratch
        return ng.matmul(ng.binary("add", x, 1), x.T)

    with torch.cuda.stream(stream):
        work()
        torch.cuda.synchronize()
        torch.cuda._sleep(BUSY_CYCLES)
        x.fill_(1)
        result = work()
        assert not stream.query()
        assert (result == 2 * 8192).all()


@pytest.mark.parametrize("library", ["cupy", "numba"])
def test_work_joins_other_libraries_streams(torch, cupy, cuda, library):
    stream = cupy.cuda.Stream(non_blocking=True)
    tensors = torch.zeros(2, 1000, device="cuda")
    x, out = cupy.asarray(tensors)
    if library == "numba":
        x, out = (cuda.as_cuda_array(y).bind(cuda.external_stream(stream.ptr)) for y in (x, out))
    ng.binary("add", x, 1, out=out)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
        torch.cuda._sleep(BUSY_CYCLES)
        tensors[0] = 5
    with stream if library == "cupy" else cupy.cuda.Stream.null:
        ng.binary("add", x, 1, out=out)
    assert not stream.done
    stream.synchronize()
    assert (tensors[1] == 6).all()


def test_calls_can_be_captured_in_a_graph(torch):
    x, graph = torch.ones(64, 8192, device="cuda"), torch.cuda.CUDAGraph()
    ng.matmul(x, x.T, post_ops=["relu"])
    with torch.cuda.graph(graph):
        result = ng.matmul(x, x.T, post_ops=["relu"])
    x.fill_(2)
    graph.replay()
    assert (result == 4 * 8192).all()


def test_results_come_from_the_callers_allocator(torch, cupy):
    for x, used in (
        (torch.ones(2**20, device="cuda"), torch.cuda.memory_allocated),
        (cupy.ones(2**20, "float32"), cupy.get_default_memory_pool().used_bytes),
    ):
        before = used()
        result = ng.binary("add", x, x)
        assert used() - before == 2**22
        del result
        assert used() == before


def test_4_bit_values_stay_on_the_device(torch):
    x, w = (torch.from_numpy(y).cuda() for y in factors(4, 9, 64))
    quantized = ng.quantize(w, "int4", per="column", group_size=16)
    assert np.asarray(quantized.values).dtype.name == "int4"
    for b in (quantized, ng.pack(quantized)):
        torch.testing.assert_close(ng.matmul(x, b), x @ quantized.dequantize(), atol=1e-4, rtol=0)


def test_threads_that_have_no_context(torch):
    x = torch.ones(3, 3, device="cuda")
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda i: ng.matmul(x, x, bias=float(i)), range(100)))
    assert [result[0, 0].item() for result in results] == list(range(3, 103))


def test_elementwise_work_past_32_bit_indices(torch):
    x = torch.randint(0, 100, (2**32 + 5,), dtype=torch.uint8, device="cuda")
    assert ng.binary("add", x, 1).equal(x + 1)
    x[-1] = 254
    assert ng.quantize(x, per="tensor").scale.item() == 2


@pytest.mark.parametrize(("m", "k", "n"), [(2**26 + 3, 40, 40), (2**27 + 1, 20, 1), (40, 16, 2**26 + 4)])
def test_products_past_32_bit_indices(torch, m, k, n):
    a, b = (torch.randint(-2, 3, shape, dtype=torch.int16, device="cuda") for shape in ((m, k), (k, n)))
    result = ng.matmul(a, b, out_dtype="int8")
    for part in (slice(100), slice(-100, None)):
        assert result[part, part].float().equal(a[part].float() @ b[:, part].float())


def test_a_sum_past_32_bit_indices(torch):
    x = torch.ones(2**31 + 7, dtype=torch.int8, device="cuda")
    assert ng.matmul(x, x).item() == 2**31 + 7


@pytest.mark.parametrize("size", [3, 33])
def test_more_batches_than_a_grid_axis_holds(torch, size):
    a, b = torch.randint(-4, 5, (2, 70_000, size, size), device="cuda").float()
    assert ng.matmul(a, b).equal(a @ b)


def test_each_failure_is_clear_and_the_next_call_works(torch, cupy, cuda):
    x = torch.ones(3, 3, device="cuda")
    with refused(ng.DeviceError, "cuda:99"):
        ng.matmul(ONES, ONES, device="cuda:99")
    with refused(ValueError, "b", "cpu", "cuda:0"):
        ng.matmul(x, ONES)
    with refused(TypeError, "y", "complex64"):
        ng.binary("add", x, x.to(torch.complex64))
    with refused(ValueError, "a", "aligned"):
        ng.matmul(cupy.ndarray(3, "float32", cupy.zeros(4, "float32").data + 1), x)
    freed = x.clone()
    freed.untyped_storage().resize_(0)
    with refused(ValueError, "b", "memory"):
        ng.matmul(x, freed)
    column = np.ones((2**20, 1), np.float32)
    for upload in (lambda y: torch.from_numpy(y).cuda(), cupy.asarray, cuda.to_device, np.asarray):
        with refused(MemoryError, "cuda:0", "bytes"):
            ng.matmul(upload(column), upload(column.T), device="cuda")
    assert ng.matmul(x, x).equal(3 * x)
