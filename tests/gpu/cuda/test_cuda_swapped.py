"""Convolutions, attention and experts on CUDA: moves, 16-bit floats, gradients and graphs."""

import copy

import pytest

from tests.gpu import devices

torch = pytest.importorskip("torch")

from numgemm.torch import accelerate  # noqa: E402
from tests.pytorch.conftest import lazy_kernels  # noqa: E402, F401
from tests.pytorch.layers import INT8  # noqa: E402
from tests.pytorch.test_kinds import KINDS, built  # noqa: E402


@pytest.fixture(autouse=True)
def on_cuda(request):
    devices.opened(request, "cuda")
    torch.manual_seed(0)
    torch.compiler.reset()


def assert_near(x, y, most):
    assert x.shape == y.shape and (x.cpu().double() - y.cpu()).norm() < most * y.cpu().norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_a_moved_layer_gives_the_cpus_results_and_gradients(kind, dtype):
    model, twin, x = built(kind, "cpu", **INT8)
    x, most = x.to(dtype).float().requires_grad_(), 1e-4 if dtype is torch.float32 else 1e-2
    moved, model = x.detach().to("cuda", dtype).requires_grad_(), model.to("cuda", dtype)
    for each, given in ((model, moved), (twin, x)):
        each(given).sin().sum().backward()
    assert_near(model(moved.detach()), twin(x), most)
    assert_near(moved.grad, x.grad, 3 * most)


@pytest.mark.parametrize("kind", ["conv", "grouped", "attention", "experts"])
@torch.no_grad()
def test_a_users_graph_follows_a_load(kind):
    (model, _, x), (source, _, _) = built(kind, "cuda", **INT8), built(kind, "cuda", **INT8)
    model(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = model(x)
    model.load_state_dict(source.state_dict())
    graph.replay()
    assert torch.equal(y, source(x))


@pytest.mark.parametrize("kind", ["conv", "attention", "experts"])
def test_preparing(kind, monkeypatch):
    monkeypatch.undo()
    original, x = KINDS[kind][0]().eval(), torch.randn(3, *KINDS[kind][1])
    assert_near(accelerate(copy.deepcopy(original).cuda())(x.cuda()), original(x), 1e-4)
