"""Writes to a layer's weight take effect or raise, and a tied weight stays tied."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import numgemm as ng
from numgemm.torch import accelerate
from tests.harness import refused
from tests.pytorch.layers import GROUPS, INT8, K, N, assert_close, layer_on

pytestmark = pytest.mark.one_isa

VIEWS = [
    lambda w: w,
    lambda w: w[0],
    lambda w: w[1:, ::2],
    lambda w: w.detach(),
    lambda w: w.data,
    lambda w: w.T,
    lambda w: w.detach().data.t(),
    lambda w: w.view(-1),
    lambda w: w.view(torch.int32).view(torch.float32),
    lambda w: w.float().contiguous(),
    lambda w: w.chunk(2)[1],
    lambda w: next(iter(w)),
    lambda w: torch.as_tensor(w),
    lambda w: torch.diagonal(w),
    lambda w: w[0]._base,
]
WRITES = [
    torch.Tensor.zero_,
    nn.init.normal_,
    nn.init.zeros_,
    lambda w: w.data.copy_(torch.ones(())),
    lambda w: w.__setitem__(0, 1.0),
    lambda w: w.__imul__(2),
    lambda w: torch.add(w, 1, out=w),
    lambda w: torch._foreach_mul_([w], 2),
    lambda w: nn.functional.relu(w, inplace=True),
    lambda w: w.apply_(abs),
]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_write_through_any_view_raises(device, mode):
    layer = layer_on(device, **INT8)
    plain = layer.weight.clone()
    with mode():
        for view in VIEWS:
            assert torch.equal(view(layer.weight), view(plain))
            for write in WRITES:
                with refused(RuntimeError, "in place", "assign"):
                    write(view(layer.weight))
        for write in (nn.init.orthogonal_, lambda w: w.set_(plain + 1)):
            with refused(RuntimeError, "in place"):
                write(layer.weight)
        for pair in ((layer.weight, plain), (plain, layer.weight)):
            with refused(RuntimeError, "Cannot swap"):
                torch.utils.swap_tensors(*pair)
        with refused(ValueError, "out", "read-only"):
            ng.binary("add", plain, 1, out=layer.weight.detach())
    assert torch.equal(layer.weight, plain)


def test_numpys_view_is_read_only():
    weight = layer_on("cpu", **INT8).weight
    for array in (weight.numpy(), weight.detach().numpy(), np.asarray(weight[0]), np.asarray(weight)):
        with refused(ValueError, "read-only"):
            array[0] = 1
    assert weight.numpy().copy().flags.writeable and weight.double().numpy().flags.writeable


def test_a_view_reads_as_any_tensor_and_its_copies_are_plain(device):
    layer = layer_on(device, **INT8)
    view, plain = layer.weight.T, layer.weight.clone().T
    assert torch.equal(ng.pack(view).unpack(), plain) and torch.equal(view.to_sparse().to_dense(), plain)
    assert_close(torch.vmap(lambda x: x @ view)(plain.T), plain.T @ plain)
    for made in (
        view.clone(),
        view * 1,
        view[:, list(range(N))],
        copy.deepcopy(view),
        pickle.loads(pickle.dumps(view)),
    ):
        assert type(made) is torch.Tensor and torch.equal(made.add_(1), plain + 1)
    other = nn.Linear(K, N, device=device)
    other.load_state_dict({"weight": layer.weight.detach(), "bias": layer.bias})
    assert torch.equal(other.weight.T, plain)
    other.weight = nn.Parameter(layer.weight.detach())
    assert torch.equal(other.double().weight.T, plain.double())


def tied_on(device, options, is_head_first=False):
    table, head = nn.Embedding(N, K, device=device), nn.Linear(K, N, bias=False, device=device)
    head.weight = table.weight
    layers = [("table", table), ("head", head)]
    return accelerate(nn.ModuleDict(layers[:: -1 if is_head_first else 1]), **options)


def assert_in_step(model, head=None):
    x = torch.eye(K, device=model.table.weight.device, dtype=model.table.weight.dtype)
    assert ((model.head if head is None else head)(x).T - model.table.weight).abs().max() < 0.03


@pytest.mark.parametrize("is_head_first", [False, True])
@pytest.mark.parametrize("options", [{}, GROUPS], ids=str)
def test_a_tied_layer_follows_its_table(device, options, is_head_first):
    model = tied_on(device, options, is_head_first)
    torch.save(model, file := io.BytesIO())
    reopened = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    models = model, copy.deepcopy(model), reopened, copy.deepcopy(model).cpu().half().float().to(device)
    for each in models:
        each.load_state_dict({"table.weight": torch.randn(N, K)}, strict=False)
        assert_in_step(each)
        each.load_state_dict(tied_on(device, options).state_dict())
        assert_in_step(each)
        nn.init.normal_(each.table.weight)
    for each in models:
        assert_in_step(each)


@pytest.mark.parametrize("options", [{}, GROUPS], ids=str)
def test_a_tied_layer_follows_writes_through_data(device, options):
    model = tied_on(device, options)
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        held = each.table.weight.data
        each.table.weight.data[3] = each.table.weight.data[:3].mean(0)
        assert_in_step(each)
        held.normal_()
        assert_in_step(each)
        each.table.weight.data = torch.randn(N, K, device=device)
        assert_in_step(each)
    assert b"TiedParameter" not in pickle.dumps(model)


def test_a_tied_table_still_serves_as_a_parameter(device):
    model = tied_on(device, INT8)
    table = model.table.weight
    assert type(table.detach()) is type(model.state_dict()["table.weight"]) is torch.Tensor
    other = nn.Embedding.from_pretrained(table, freeze=False)
    other(torch.tensor([1], device=device)).sum().backward()
    torch.optim.SGD(other.parameters(), lr=1).step()
    assert torch.equal(other.weight, table)
    assert_in_step(model)

    def read():
        return model.table.weight.detach() + model.table.weight.data

    assert torch.equal(torch.compile(read, backend="aot_eager", fullgraph=True)(), 2 * table)


def test_a_tied_layer_follows_a_fused_optimiser(device):
    model = tied_on(device, INT8)
    model.table(torch.tensor([1], device=device)).sum().backward()
    torch.optim.AdamW([model.table.weight], lr=1, fused=True).step()
    assert_in_step(model)


def test_a_cast_of_the_table_leaves_a_tied_layers_values(device):
    model = tied_on(device, INT8)
    before = model.head.weight.clone()
    assert torch.equal(model.bfloat16().float().head.weight, before)


def test_a_compiled_layer_and_an_assigned_one_follow_too(device):
    model = tied_on(device, INT8)
    compiled = torch.compile(model.head, backend="aot_eager", fullgraph=True)
    for _ in range(2):
        for _ in range(2):
            model.table.load_state_dict({"weight": torch.randn(N, K)})
            assert_in_step(model, compiled)
        model.head.weight = model.table.weight = nn.Parameter(torch.randn(N, K, device=device))


def test_a_table_from_inference_mode_is_followed_on_loading(device):
    with torch.inference_mode():
        model = tied_on(device, INT8)
        model.load_state_dict({"table.weight": torch.randn(N, K)}, strict=False)
        assert_in_step(model)
