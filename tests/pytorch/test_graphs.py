"""torch.compile and torch.export."""

import io

import numpy as np
import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import numgemm as ng
from numgemm.torch import accelerate
from tests.harness import tiers
from tests.pytorch.layers import GROUPS, INT8, K, N, assert_close, layer_on, mlp_on, packed_of

pytestmark = pytest.mark.one_isa

COMPILERS = pytest.mark.parametrize("compiler", tiers(one_isa=["aot_eager"], exhaustive=["inductor"]))


@COMPILERS
def test_one_graph_serves_all_sizes_and_later_weights(device, compiler):
    model, counter = accelerate(mlp_on(device), **GROUPS), CompileCounterWithBackend(compiler)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=counter)
    for rows in (3, 5, 9):
        x = torch.randn(rows, K, device=device)
        assert torch.equal(compiled(x), model(x))
        model.load_state_dict(accelerate(mlp_on(device), **GROUPS).state_dict())
    assert counter.frame_count == 1


@COMPILERS
def test_a_compiled_layer_gives_its_inputs_gradient(device, compiler):
    layer, x = layer_on(device, **INT8), torch.randn(3, K, device=device, requires_grad=True)
    with torch.autocast(device.type, torch.bfloat16):
        y = torch.compile(layer, fullgraph=True, backend=compiler)(x)
        assert y.dtype == torch.bfloat16 and torch.equal(y, layer(x))
    y.sum().backward()
    torch.testing.assert_close(x.grad, layer.weight.sum(0).expand(3, K), rtol=0.01, atol=0.01)


class ReadsWeight(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(K, N)

    def forward(self, x):
        return self.layer(x.to(self.layer.weight.dtype)) @ self.layer.weight + self.layer(x)[..., :1]


def test_compiled_code_may_read_the_weight(device):
    model, x = accelerate(ReadsWeight().to(device), **INT8), torch.randn(3, K, device=device)
    assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(x), model(x))


@pytest.mark.parametrize(
    ("kind", "strict"),
    tiers(one_isa=[("groups", False), ("int8", True)], exhaustive=[("plain", False), ("groups", True)]),
)
def test_an_exported_program_carries_its_weights(device, kind, strict):
    model = accelerate(ReadsWeight().to(device), **{"plain": {}, "int8": INT8, "groups": GROUPS}[kind])
    x, y = torch.randn(3, K, device=device), torch.randn(7, K, device=device)
    expected = model(y)
    program = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim("rows")}], strict=strict)
    assert torch.equal(model(y), expected)
    torch.export.save(program, file := io.BytesIO())
    del model
    for each in (program, torch.export.load(io.BytesIO(file.getvalue()))):
        assert_close(each.module()(y), expected)
        held = sum(tensor.nbytes for tensor in (*each.constants.values(), *each.state_dict.values()))
        assert K * N // 2 < held < K * N * {"plain": 4, "int8": 1, "groups": 0.5}[kind] + 500


@pytest.mark.exhaustive
def test_the_operator_keeps_pytorchs_rules(device):
    layer = layer_on(device, **INT8)
    weight, form = list(packed_of(layer).parts().values()), packed_of(layer).form_text
    arguments = torch.randn(3, K, device=device), weight, form, layer.bias, None
    assert set(torch.library.opcheck(torch.ops.numgemm.linear, arguments).values()) == {"SUCCESS"}
    before = torch.ops.numgemm.dequantize(weight, form, torch.float32)
    weight[1] *= 2
    assert torch.equal(torch.ops.numgemm.dequantize(weight, form, torch.float32), 2 * before)


@pytest.mark.slow
def test_plain_calls_inside_a_compiled_function(device):
    w = torch.randn(K, N, device=device)

    def mixed(x):
        packed = ng.pack(ng.quantize(w * 2, per="column"))
        return ng.matmul(x * 2, packed) + 1, ng.matmul(x, packed.unpack().dequantize())

    compiled = torch.compile(mixed, backend="aot_eager")
    for rows in (3, 3, 5):
        x = torch.randn(rows, K, device=device)
        assert all(map(torch.equal, compiled(x), mixed(x)))


@pytest.mark.exhaustive
def test_the_other_doors_inside_a_compiled_function():
    doubled = ng.fuse(lambda v: np.exp(v) * 2)
    square = ng.TensorDesc((4, 4), "float32")
    plan, ones = ng.MatmulPlan(square, square, square), np.ones((4, 4), np.float32)

    def mixed(x):
        flat, out = (x + 1).flatten(), torch.empty(4, 4)
        ng.matmul(x, ones, out=out, post_ops=[ng.Eltwise("relu"), ng.Binary("mul", x), lambda v: v * v])
        return (
            out + 1,
            plan(x * 2, x),
            doubled(x + 1),
            ng.pack(x).take([1, 0]),
            ng.gemm("N", "T", 4, 4, 3, flat[1:], 4, flat, 4, torch.zeros(16), 4, offset_b=1) * 2,
            ng.reorder(ng.binary("add", ng.reorder(x.view(1, 4, 2, 2), "nChw8c"), 1.0), "plain"),
            ng.softmax(ng.sum([x, x])),
            ng.matmul(x, ng.Quantized((x * 9).char(), 0.5)),
        )

    compiled = torch.compile(mixed, backend="aot_eager")
    for x in torch.randn(3, 4, 4):
        assert all(map(torch.equal, compiled(x), mixed(x)))
