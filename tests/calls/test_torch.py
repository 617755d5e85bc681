"""PyTorch's CPU tensors, in and out."""

import tracemalloc

import numpy as np
import pytest

import numgemm as ng
from tests.backends import Backend, Torch
from tests.harness import check_binary, check_matmul, check_sum, refused
from tests.operands import factors, place, poisoned, random, scales
from tests.specs import OnHost, Packed

torch = pytest.importorskip("torch")


@pytest.fixture
def tensors():
    return Backend("cpu", (Torch("cpu"),))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "int8"])
def test_products(tensors, dtype):
    a, b = factors(37, 45, 67, dtype)
    result = check_matmul(tensors, place(a, "padded"), place(b, "F"))
    check_matmul(tensors, a, Packed(b), out=poisoned(result.shape, result.dtype.name, "padded"))


def test_elementwise_beside_numpy_arrays(tensors):
    x, y = random((9, 50)), random(50)
    check_binary(tensors, "sub", x, OnHost(y))
    check_sum(tensors, [x, x, x], scales=scales(3).tolist())


def test_the_result_is_of_the_first_operands_library():
    tensor, array = torch.ones(2, 2), np.ones((2, 2), np.float32)
    for _ in range(2):
        assert type(ng.matmul(tensor, array)) is type(ng.binary("sub", 1.0, tensor)) is torch.Tensor
        assert type(ng.matmul(array, tensor)) is np.ndarray
    assert ng.matmul(tensor[0], tensor[0]).shape == ()
    assert ng.matmul(tensor, tensor, out_dtype=torch.bfloat16, device=tensor.device).dtype is torch.bfloat16
    assert type(ng.quantize(tensor, per="row").values) is type(ng.pack(tensor).unpack()) is torch.Tensor


def test_gemm_writes_into_a_tensor():
    c = torch.zeros(5)
    assert ng.gemm("N", "N", 2, 2, 1, torch.ones(2), 1, torch.tensor([2.0, 3]), 2, c, 2, offset_c=1) is c
    assert c.tolist() == [0, 2, 3, 2, 3]


def test_nothing_is_copied():
    x, out = torch.ones(2**20), torch.empty(2**20)
    ng.binary("add", x, x, out=out)
    tracemalloc.start()
    ng.binary("add", x[1:], x[1:], out=out[1:])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20 and (out == 2).all()


def test_a_tensor_that_requires_grad_is_refused_while_grad_is_on():
    x, weight = torch.ones(2, 2), torch.nn.Parameter(torch.ones(2, 2))
    with torch.no_grad():
        assert (ng.matmul(x, weight) == 2).all()
    with refused(ValueError, "b", "detach", "no_grad"):
        ng.matmul(x, weight)


def test_autograd_notices_a_tensor_that_was_overwritten():
    ones, flat, square = torch.ones(2, 2), torch.ones(4), ng.TensorDesc((2, 2), "float32")
    doubled, plan = ng.fuse(lambda x: x * 2), ng.MatmulPlan(square, square, square)
    writers = [
        lambda x: ng.matmul(ones, ones, out=x),
        lambda x: ng.matmul(x, x, out=x),
        lambda x: ng.gemm("N", "N", 2, 2, 2, flat, 2, flat, 2, x.view(4), 2),
        lambda x: ng.binary("add", ones, ones, out=x),
        lambda x: ng.binary("add", ones.numpy(), 1.0, out=x),
        lambda x: ng.sum([ones, ones], out=x),
        lambda x: ng.einsum("ij,jk", ones, ones, out=x),
        lambda x: doubled(ones, out=x),
        lambda x: plan(ones, ones, out=x),
    ]
    for write in writers * 2:
        x = torch.ones(2, 2)
        loss = (torch.ones(2, 2, requires_grad=True) * x).sum()
        write(x)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        with torch.inference_mode():
            assert (write(torch.ones(2, 2)) == 2).all()


def test_a_repeated_call_notices_what_changed_in_a_tensor():
    x = torch.arange(4.0).reshape(2, 2)
    for y in (x, x.T, x.flip(0), x.int(), x[:1].expand(2, 2)) * 2:
        assert torch.equal(ng.matmul(x, y).float(), x @ y.float())
    for value in (2.0, 3.0):
        assert torch.equal(ng.binary("mul", x, torch.tensor(value)), x * value)
    with refused(TypeError, "b", "negated"):
        ng.matmul(x, torch._neg_view(x.clone()))


def test_an_operand_can_still_be_resized():
    for dtype in (torch.float32, torch.bfloat16):
        x, y, out = (torch.ones(8, 8, dtype=dtype) for _ in range(3))
        for _ in range(2):
            ng.matmul(x, y, out=out), ng.pack(x), ng.quantize(y, per="row")
        assert all(tensor.resize_(16, 8).shape == (16, 8) for tensor in (x, y, out, ng.matmul(out, out)))


@pytest.mark.filterwarnings("ignore")
def test_what_pytorch_would_not_record_is_refused():
    from torch.autograd import forward_ad
    from torch.fx.experimental.proxy_tensor import make_fx

    def square(x):
        return ng.matmul(x, x)

    x = torch.ones(2, 2)
    square(x)
    with refused(TypeError, "a", "torch.jit.trace"):
        torch.jit.trace(square, x)
    with refused(TypeError, "a", "make_fx"):
        make_fx(square)(x)
    with forward_ad.dual_level():
        assert (square(x) == 2).all()
        with refused(TypeError, "a", "tangent"):
            square(forward_ad.make_dual(x, x))
    with refused(TypeError, "a", "vmap"):
        torch.vmap(square)(torch.ones(3, 2, 2))
    with refused(TypeError, "a", "torch.func"):
        torch.func.jvp(square, (x,), (x,))
    with refused(TypeError, "a", "functionalised"):
        torch.func.functionalize(square)(x)
    with refused(TypeError, "a", "masked"):
        square(torch.masked.masked_tensor(x, x > 0))
    with refused(TypeError, "a", "FakeTensor"):
        square(torch._subclasses.FakeTensorMode().from_tensor(x))


def test_a_call_on_plain_tensors_inside_a_transform():
    x = torch.ones(2, 2)
    ng.matmul(x, x)
    assert (torch.func.functionalize(lambda y: y + ng.matmul(x, x))(x) == 3).all()
    assert (torch.func.grad(lambda y: (y * ng.matmul(x, x)).sum())(x) == 2).all()


def test_a_view_of_a_storage_that_was_freed_or_shrunk():
    for size, fate in ((0, "freed"), (24, "shrunk")):
        flat = torch.ones(8)
        x = flat[4:].view(2, 2)
        ng.matmul(x, x)
        flat.untyped_storage().resize_(size)
        with refused(ValueError, "a", fate):
            ng.matmul(x, x)


def test_tensors_that_are_not_plain_memory():
    x = torch.ones(2, 2)
    with refused(TypeError, "a", "sparse"):
        ng.matmul(x.to_sparse(), x)
    with refused(TypeError, "y", "torch.complex64"):
        ng.binary("add", x, x.to(torch.complex64))
    ng.matmul(x, x.clone())
    freed = x.clone()
    freed.untyped_storage().resize_(0)
    with refused(ValueError, "b", "memory"):
        ng.matmul(x, freed)
    with refused(ng.DeviceError, "meta"):
        ng.matmul(x.to("meta"), x)
    with refused(ng.DeviceError, "dpnp.from_dlpack"):
        ng.matmul(x.as_subclass(type("OnAnIntelGpu", (torch.Tensor,), {"is_xpu": True})), x)
    with refused(ValueError, "out", "overlap"):
        ng.matmul(x, x, out=torch.ones(2).expand(2, 2))
