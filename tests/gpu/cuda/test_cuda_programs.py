"""Long programs on a GPU, where they run as graphs. The weights permute columns, so results are exact."""

import concurrent.futures

import numpy as np
import pytest

import numgemm as ng
from numgemm.calls.placement import site_of
from numgemm.gpu.cuda import launcher
from tests.gpu import devices
from tests.gpu.programs import chain
from tests.oracle import dtypes

LAYERS, RUNS = 16, 6


@pytest.fixture
def torch(request):
    devices.opened(request, "cuda")
    return pytest.importorskip("torch")


class Model:
    def __init__(self, torch, rows, width, dtype="bfloat16"):
        self.torch, self.shape, self.dtype = torch, (rows, width), getattr(torch, dtype)
        self.orders = [torch.randperm(width, device="cuda") for _ in range(LAYERS)]
        self.weights = [torch.eye(width, device="cuda", dtype=self.dtype)[:, x] for x in self.orders]

    def input(self, skipped=0):
        rows, width = self.shape
        values = self.torch.randint(-9, 9, (rows * width + skipped,), device="cuda").to(self.dtype)
        return values[skipped:].view(self.shape)

    def run(self, x, bias):
        out, site = self.torch.full_like(x, float("nan")), site_of(x)
        chain(site, *(site.view("x", y) for y in (out, x, *self.weights)), bias=float(bias))
        return out

    def expected(self, x, bias):
        for order in self.orders:
            x = x[:, order] + bias
        return x


@pytest.mark.parametrize(
    ("rows", "width", "dtype"),
    [(3, 20, "float16"), (4, 4096, "bfloat16"), (4096, 4096, "bfloat16"), (2048, 2048, "float32")],
)
def test_each_run_has_its_own_arrays_and_numbers(torch, monkeypatch, rows, width, dtype):
    built, graph = [], launcher.ProgramGraph
    monkeypatch.setattr(launcher, "ProgramGraph", lambda *x: built.append(1) or graph(*x))
    model = Model(torch, rows, width, dtype)
    inputs = [model.input(skipped) for skipped in (0, 1) for _ in range(RUNS)]
    torch.cuda._sleep(10**8)  # so that a graph is patched while its earlier runs still wait
    results = [model.run(x, index // 2 - 2) for index, x in enumerate(inputs)]
    assert built
    for index, (x, result) in enumerate(zip(inputs, results, strict=True)):
        assert result.equal(model.expected(x, index // 2 - 2))


@pytest.mark.parametrize("width", [256, 2048])
def test_new_sizes_are_patched_into_a_graph(torch, monkeypatch, width):
    built, graph = [], launcher.ProgramGraph
    monkeypatch.setattr(launcher, "ProgramGraph", lambda *x: built.append(1) or graph(*x))
    model = Model(torch, 600, width)
    x, counts = model.input(), [*range(1, 600, 5), *range(598, 1, -5)]
    expected, results = model.expected(x, 1), [model.run(x[:rows], 1) for rows in counts]
    assert 0 < len(built) < 20
    assert all(y.equal(expected[:rows]) for rows, y in zip(counts, results, strict=True))


@pytest.mark.parametrize("has_own_stream", [False, True])
def test_threads_share_a_program(torch, has_own_stream):
    model = Model(torch, 64, 256)
    torch.cuda.synchronize()

    def work(bias):
        with torch.cuda.stream(torch.cuda.Stream() if has_own_stream else None):
            inputs = [model.input() for _ in range(4 * RUNS)]
            results = [model.run(x, bias) for x in inputs]
            return all(y.equal(model.expected(x, bias)) for x, y in zip(inputs, results, strict=True))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))


@pytest.mark.parametrize("runs_before", [2, RUNS])
def test_inside_a_capture(torch, runs_before):
    model, stream, graph = Model(torch, 64, 256), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    x = model.input()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(runs_before):
            model.run(x, 1)
        with torch.cuda.graph(graph, stream=stream):
            results = [model.run(x, bias) for bias in (2, 3)]
        model.run(model.input(), 4)
        x.copy_(model.input())
        graph.replay()
        assert results[0].equal(model.expected(x, 2)) and results[1].equal(model.expected(x, 3))


@pytest.mark.parametrize(
    ("weights", "options"),
    [(None, {}), ("int8", {}), ("int4", {}), ("int8", {"a_quantize": "int8"})],
    ids=str,
)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_new_row_counts_are_exact_and_write_no_further(torch, weights, options, dtype):
    values = torch.randint(-7, 8, (1024, 1536), device="cuda", dtype=torch.int8)
    x = torch.randint(-9, 9, (3000, 1024), device="cuda").to(getattr(torch, dtype))
    x[:, 0] = 127  # so that a_quantize finds a scale of 1
    expected, stored = (x.double() @ values.double()).float(), values.to(x.dtype)
    if weights:
        on_host = values.cpu().numpy().astype(dtypes.dtype(weights))
        stored = ng.Quantized(on_host, np.ones((1, 1536), np.float32))
    packed = ng.pack(stored, device="cuda")
    for rows in [*range(1, 300), *range(300, 3000, 53)]:
        out = torch.full((rows + 300, 1536), float("nan"), device="cuda")
        ng.matmul(x[:rows], packed, out=out[:rows], **options)
        assert out[:rows].equal(expected[:rows]) and out[rows:].isnan().all(), rows


def test_a_growing_cache_keeps_its_bits(torch):
    q, k, v = (
        torch.randn(shape, device="cuda").bfloat16() for shape in [(32, 1, 128), *[(8, 3000, 128)] * 2]
    )
    patched = {n: ng.attention(q, k[:, :n], v[:, :n]) for n in range(1, 3000, 3)}
    for n in [*patched][::37]:
        with devices.choosing_again():
            assert ng.attention(q, k[:, :n], v[:, :n]).equal(patched[n]), n
