"""What the back end of `torch.compile` meets only on CUDA. Its other tests are in the shared suite."""

import subprocess
import sys

import pytest

from tests.gpu import devices

torch = pytest.importorskip("torch")

from torch.nn.attention import SDPBackend, sdpa_kernel  # noqa: E402

from numgemm.torch import accelerate  # noqa: E402
from tests.pytorch.compiling import assert_alike, check, compiled  # noqa: E402
from tests.pytorch.conftest import lazy_kernels  # noqa: E402, F401

BAD_INDEX = """
import torch
from numgemm.torch.backend import compile_graph
look_up = torch.compile(lambda i, x: torch.nn.functional.embedding(i, x), backend=compile_graph)
for index in (2, {}):
    look_up(torch.tensor([0, index], device="cuda"), torch.ones(3, 8, device="cuda"))
    torch.cuda.synchronize()
    print("took", index, flush=True)
"""


@pytest.fixture(autouse=True)
def on_cuda(request):
    devices.opened(request, "cuda")
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield


@pytest.mark.parametrize("index", [3, -1])
def test_a_bad_index_is_an_assertion_on_the_device(index):
    done = subprocess.run([sys.executable, "-c", BAD_INDEX.format(index)], capture_output=True, text=True)
    assert "took 2" in done.stdout and f"took {index}" not in done.stdout
    assert "device-side assert" in done.stderr


@pytest.mark.parametrize("kernel", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION", "MATH"])
def test_whichever_attention_pytorch_chooses(kernel):
    def attend(x):
        return torch.nn.functional.scaled_dot_product_attention(*x.transpose(2, 3), is_causal=True)

    calls = [(torch.randn(3, 2, n, 4, 64, device="cuda", dtype=torch.float16),) for n in (24, 40)]
    with sdpa_kernel(getattr(SDPBackend, kernel)):
        check(attend, *calls)


def test_tensors_on_the_host_beside_those_on_the_device():
    def mixed(x, host, scalar):
        y = x * (scalar + 1) + host.relu().cuda()
        return y, y.sum().cpu() + 1, y.cpu() * host, scalar * 2

    arguments = torch.randn(3, 8, device="cuda"), torch.randn(8), torch.tensor(2.0)
    assert_alike(compiled(mixed)(*arguments), mixed(*arguments))


@pytest.mark.parametrize("options", [{}, {"weights": "int8"}], ids=str)
def test_a_users_graph_captures_it_and_follows_loads(options):
    def built():
        layers = torch.nn.Linear(64, 128), torch.nn.GELU(), torch.nn.LayerNorm(128)
        return accelerate(torch.nn.Sequential(*layers).cuda(), **options)

    model, x, graph = built(), torch.randn(8, 64, device="cuda"), torch.cuda.CUDAGraph()
    fast = check(model, (x,))
    with torch.cuda.graph(graph):
        y = fast(x)
    model.load_state_dict(built().state_dict())
    x.normal_()
    graph.replay()
    assert_alike(y, model(x))
