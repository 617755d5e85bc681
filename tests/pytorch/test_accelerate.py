"""Which layers are swapped, and what they keep."""

import copy
import re
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from numgemm.torch import Linear, accelerate, report
from tests.harness import refused
from tests.pytorch.layers import (
    GROUPS,
    INT8,
    K,
    N,
    assert_close,
    check_layer,
    mlp_on,
    packed_of,
    with_weights_of,
)

pytestmark = pytest.mark.one_isa


def swapped(model):
    return [name for name, module in model.named_modules(remove_duplicate=False) if type(module) is Linear]


def nest():
    class Special(nn.Linear):
        pass

    return nn.ModuleDict(
        {"a": mlp_on("cpu"), "b": mlp_on("cpu"), "c": Special(2, 2), "head": nn.Linear(2, 2)}
    )


@pytest.mark.parametrize(
    ("skip", "expected"),
    [
        ((), ["a.0", "a.2", "b.0", "b.2", "head"]),
        (["*.2", "head"], ["a.0", "b.0"]),
        (["a"], ["b.0", "b.2", "head"]),
        ("[ab].?", ["head"]),
    ],
)
def test_skip(skip, expected):
    model = nest()
    assert accelerate(model, skip=skip) is model and swapped(model) == expected


def test_a_refusal_changes_nothing():
    model = nest()
    with refused(ValueError, "skip", "HEAD"):
        accelerate(model, skip=["a", "HEAD"])
    with refused(TypeError, "skip", "Linear"):
        accelerate(model, skip=[model.head])
    with refused(TypeError, "model", "dict"):
        accelerate({})
    prune.random_unstructured(model.head, "weight", 0.5)
    with refused(ValueError, "head", "pruning", "skip"):
        accelerate(model)
    model.b[2].forward = lambda x: x
    with refused(ValueError, "b.2", "forward", "skip"):
        accelerate(model)
    assert not swapped(model)


def test_a_shared_layer_stays_shared():
    shared, kept = nn.Linear(2, 2), nn.Linear(2, 2)
    model = accelerate(nn.Sequential(shared, shared, nn.Sequential(shared), kept, kept), skip=["4"])
    assert model[0] is model[1] is model[2][0] and swapped(model) == ["0", "1", "2.0"]
    assert type(shared) is nn.Linear and model[3] is kept


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "weights=float32, activations=None, group_size=None"),
        ({"weights": "int8", "activations": "int8"}, "weights=int8, activations=None, group_size=32"),
        ({"weights": "uint4", "group_size": 16}, "weights=int8, activations=None, group_size=32"),
        ({"weights": "float8_e5m2"}, "weights=int8, activations=None, group_size=32"),
        ({"weights": "int8", "group_size": 8, "activations": "int8"}, "activations=None, group_size=8"),
    ],
)
@pytest.mark.parametrize("sign", ["last", "tied", "named"])
def test_a_language_models_output_layer_is_spared(sign, options, expected):
    with torch.device("meta"):
        table, inner, head = nn.Embedding(50, 8), nn.Linear(8, 50), nn.Linear(8, 50)
        if sign == "tied":
            head.weight = table.weight
        name = "lm_head" if sign == "named" else "out"
        after = {} if sign == "last" else {"value": nn.Linear(8, 1)}
        model = accelerate(nn.ModuleDict({"table": table, "inner": inner, name: head, **after}), **options)
    assert expected in repr(model[name]) and repr(model.inner) == repr(Linear.from_torch(inner, **options))


def test_a_model_that_is_one_layer(device):
    model = nn.Linear(K, N, device=device)
    assert accelerate(model, **INT8) is model and type(model) is Linear
    check_layer(model, torch.randn(3, K, device=device))


def test_hooks_and_attributes_stay(device):
    model, x = mlp_on(device), torch.randn(3, K, device=device)
    model[0].note = "mine"
    handles = [
        model[0].register_forward_pre_hook(lambda module, given: given[0] * 2),
        model[2].register_forward_hook(lambda module, args, kwargs, y: y + 1, with_kwargs=True),
    ]
    hooked = accelerate(model, **INT8)(x)
    for handle in handles:
        handle.remove()
    assert torch.equal(hooked, model(x * 2) + 1) and model[0].note == "mine" and not model[0].training


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("skip", [(), ["layers.0"]], ids=str)
def test_pytorchs_encoder_calls_the_layers(device, skip, monkeypatch):
    def encoder():
        torch.manual_seed(1)
        return (
            nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2)
            .to(device)
            .eval()
        )

    model, x = accelerate(encoder(), skip=skip, **INT8), torch.randn(2, 5, 16, device=device)
    twin, padding = with_weights_of(model, encoder()), torch.arange(10, device=device).view(2, 5) > 7
    monkeypatch.delattr("numgemm.PackedMatrix.unpack")
    with torch.no_grad():
        assert_close(model(x), twin(x))
        assert_close(*(each(x, src_key_padding_mask=padding)[~padding] for each in (model, twin)))


@pytest.mark.parametrize("weights", ["int4", "uint4", "float4_e2m1fn"])
def test_4_bit_weights_refuse_a_float64_layer_before_any_swap(weights):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8).double())
    with refused(TypeError, "1", "float64", weights):
        accelerate(model, weights=weights)
    assert all(type(layer) is nn.Linear for layer in model)
    with refused(TypeError, "float64", weights):
        Linear.from_torch(model[1], weights=weights)


def test_float_layers_take_new_options_and_quantised_ones_stay(device):
    original = mlp_on(device)
    model = accelerate(copy.deepcopy(original), skip=["0"], **GROUPS)
    first = accelerate(model)[0]
    accelerate(model, **INT8)
    assert model[0] is first and "weights=uint4" in repr(model[2])
    assert torch.equal(first.weight, Linear.from_torch(original[0], **INT8).weight)


def test_the_report_and_the_warning():
    model = nest()
    model["table"], model["recurrent"] = nn.Embedding(999, 99), nn.RNN(2, 3)
    with pytest.warns(UserWarning, match=r"^5\d% .* Linear \(it was skipped") as caught:
        accelerate(model, skip=["a"], **GROUPS)
    assert caught[0].filename == __file__
    held = sum(packed_of(x).contents.current().nbytes for x in (model.b[0], model.b[2], model.head))
    assert {tuple(re.split(" {2,}", line)) for line in report(model).splitlines()} == {
        ("kind", "layers", "format", "bytes", "left because"),
        ("Linear", "2", "float32", f"{8 * K * N:,}", "it was skipped, or never accelerated"),
        ("Linear", "3", "uint4 in groups of 16", f"{held:,}"),
        ("RNN", "1", "float32", "60", "numgemm has no such layer"),
        ("Special", "1", "float32", "16", "a subclass may compute something else"),
    }
    with warnings.catch_warnings(action="error"):
        accelerate(model)
