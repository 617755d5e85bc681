"""`numgemm.torch` in CUDA graphs, Inductor's and a user's own, and on a full GPU."""

import copy
import gc
import weakref

import pytest

import numgemm as ng
from tests.gpu import devices

torch = pytest.importorskip("torch")

from numgemm.torch import accelerate  # noqa: E402
from tests.pytorch.conftest import lazy_kernels  # noqa: E402, F401
from tests.pytorch.layers import packed_of  # noqa: E402

K, N = 512, 4096
KINDS = {
    "plain": {},
    "int8": {"weights": "int8"},
    "column_sums": {"weights": "uint8", "activations": "uint8"},
    "groups": {"weights": "uint4", "group_size": 32},
}
kinds = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture
def x(request):
    devices.opened(request, "cuda")
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield torch.randn(8, K, device="cuda")


def built(kind):
    return accelerate(torch.nn.Sequential(torch.nn.Linear(K, N, device="cuda")), **KINDS[kind])


def assert_replays(compiled, x, expected):
    """Inductor warms up, records, and only then replays."""
    for _ in range(3):
        assert torch.equal(compiled(x), expected)


def matrix_of(model):
    return weakref.ref(packed_of(model[0]).contents.current()._values.data.array.owner)


@kinds
def test_inductors_graphs_follow_every_change_of_weights(x, kind):
    from torch._dynamo.utils import counters

    counters.clear()
    compiled = torch.compile(model := built(kind), mode="reduce-overhead", fullgraph=True)
    assert_replays(compiled, x, model(x))
    for assign in [False, True] * 4:
        model.load_state_dict((source := built(kind)).state_dict(), assign=assign)
        assert_replays(compiled, x, source(x))
    for _ in range(4):
        model[0].weight = torch.randn(N, K, device="cuda")
        assert_replays(compiled, x, model(x))
        model.cpu().load_state_dict((source := built(kind)).state_dict())
        model.cuda()
        assert_replays(compiled, x, source(x))
    model.load_state_dict(built("int8" if kind == "groups" else "groups").state_dict())
    assert_replays(compiled, x, model(x))
    assert not counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize("kind", ["int8", "groups"])
def test_a_new_model_takes_a_deleted_ones_place_and_memory(x, kind):
    for _ in range(6):
        model = built(kind)
        model[0].bias = None  # whose address would tell the models apart
        assert_replays(torch.compile(model, mode="reduce-overhead"), x, model(x))
        matrix = matrix_of(model)
        del model
        gc.collect()
        assert matrix() is None


@pytest.mark.parametrize("kind", ["int8", "column_sums"])
def test_an_exported_program_in_inductors_graphs(x, kind):
    for _ in range(3):
        program = torch.export.export(model := built(kind), (x,)).module()
        assert_replays(torch.compile(program, mode="reduce-overhead"), x, model(x))


@kinds
@pytest.mark.parametrize("door", ["eager", "operator"])
def test_a_users_graph_follows_loads_and_outlives_the_model(x, kind, door):
    model, graph = built(kind), torch.cuda.CUDAGraph()
    twin, first = copy.deepcopy(model), model(x)
    call = model if door == "eager" else torch.compile(model, backend="aot_eager")
    call(x)
    with torch.cuda.graph(graph):
        y = call(x)
    for _ in range(3):
        model.load_state_dict((source := built(kind)).state_dict())
        graph.replay()
        assert torch.equal(y, source(x))
    assert torch.equal(twin(x), first)
    matrix = matrix_of(model)
    model.half()
    del model, call
    gc.collect()
    torch.cuda.empty_cache()
    others = [torch.full((2**shift,), 7.0, device="cuda") for shift in range(22, 6, -1) for _ in range(64)]
    graph.replay()
    assert torch.equal(y, source(x))
    del graph, others
    for _ in range(50):  # the driver reports a graph's end from a thread of its own
        torch.cuda.synchronize()
        gc.collect()
        if matrix() is None:
            break
    assert matrix() is None


def test_a_graph_follows_a_tied_table_that_is_loaded(x):
    def tied():
        model = torch.nn.Sequential(torch.nn.Embedding(64, K), torch.nn.Linear(K, 64, bias=False)).cuda()
        model[1].weight = model[0].weight
        return accelerate(model, weights="int8")

    tokens = torch.arange(8, device="cuda")
    compiled = torch.compile(model := tied(), mode="reduce-overhead")
    for _ in range(3):
        model.load_state_dict({"0.weight": (source := tied())[0].weight}, strict=False)
        assert_replays(compiled, tokens, source(tokens))


def test_a_full_gpu_raises_pytorchs_error_too(x):
    model, rows = built("int8"), x[:1].expand(2**26, K)
    for call in (
        model,
        torch.compile(model, backend="aot_eager"),
        lambda x: ng.binary("add", x[:, None], x[:8]),
    ):
        with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory.") as caught:
            call(rows)
        assert isinstance(caught.value, MemoryError)
