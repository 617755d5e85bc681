"""Saving, loading, copying, moving and casting layers."""

import copy
import io
import pickle
import weakref

import pytest
import torch
from torch import nn

from numgemm.torch import Linear, accelerate
from tests.harness import refused
from tests.pytorch.layers import (
    GROUPS,
    INT8,
    SAMPLES,
    K,
    N,
    assert_close,
    check_layer,
    layer_on,
    mlp_on,
    packed_of,
)

safetensors = pytest.importorskip("safetensors.torch")

pytestmark = pytest.mark.one_isa

EACH_KIND = pytest.mark.parametrize("options", [{}, INT8, GROUPS], ids=str)


def assert_same_state(x, y):
    assert x.keys() == y.keys()
    assert all(x[key].dtype == y[key].dtype and torch.equal(x[key].cpu(), y[key].cpu()) for key in x)


@EACH_KIND
def test_a_state_dict_passes_through_safetensors(device, options):
    source, x = accelerate(mlp_on(device), **options), torch.randn(3, K, device=device)
    state = source.state_dict()
    assert all(type(tensor) is torch.Tensor and tensor.device == device for tensor in state.values())
    for place in (device, "cpu"):
        target = accelerate(mlp_on(place), **options)
        target(x.to(place))
        target.load_state_dict(loaded := safetensors.load(safetensors.save(state)))
        for tensor in loaded.values():
            tensor.zero_()
        assert_same_state(target.state_dict(), state)
        assert torch.equal(target.to(device)(x), source(x))


@EACH_KIND
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_into_a_state_dict_reaches_the_layer(device, options, mode):
    layer, x = layer_on(device, bias=False, **options), torch.randn(3, K, device=device)
    key, y = "weight_scale" if options else "weight", layer(x)
    with mode():
        layer.state_dict()[key].mul_(2)
        layer.state_dict()[key].data.mul_(2)
        assert torch.equal(layer(x), 4 * y)
        first, second = layer.state_dict(), layer.state_dict()
        for state, factor in ((first, 8), (first, 16), (second, 32)):
            state[key][:] *= 2
            assert torch.equal(layer(x), factor * y)
        layer.load_state_dict(first)
        first[key].div_(32)
        assert torch.equal(layer(x), y)
        layer.load_state_dict(layer_on(device, bias=False, **options).state_dict())
        y = layer(x)
        first[key].zero_()
        assert torch.equal(layer(x), y)


@EACH_KIND
def test_a_layer_keeps_no_state_dict_that_was_dropped(device, options):
    layer = layer_on(device, **options)
    state = layer.state_dict()
    (loan,) = map(weakref.ref, packed_of(layer).contents._loans)
    del state
    assert loan() is None


def sample_model():
    """Its weights are whole multiples of their scales."""
    ramp = torch.tensor([[0.0, 1, 15, 7, 15], [-30, 0, -4, -6, 30]])
    weights = {"plain": ramp, "int8": torch.tensor([[127.0, -3, 0, 1, 2], [-254, 2, 4, 6, 8]]), "uint4": ramp}
    weights["int4"] = torch.tensor([[7.0, -1, 2, -7, 14], [-14, 2, 4, 6, -7]])
    model = nn.ModuleDict()
    for name in weights:
        options = {} if name == "plain" else {"weights": name, "group_size": None if name == "int8" else 4}
        model[name] = Linear.from_torch(nn.Linear(5, 2), **options)
    return model, weights


def test_the_samples_of_format_1_load(device):
    model, weights = sample_model()
    model.to(device).load_state_dict(safetensors.load_file(SAMPLES / "state-v1.safetensors"))
    for opened in (model, torch.load(SAMPLES / "model-v1.pt", device, weights_only=False)):
        for name, layer in opened.items():
            assert torch.equal(layer.weight.cpu(), weights[name]) and layer.bias.tolist() == [1, -1]
    assert model["int4"].state_dict()["weight_values"].tolist() == [[0xF7, 0x92, 0x07], [0x19, 0x32, 0x09]]


def test_the_sample_of_an_exported_program_opens():
    stored = safetensors.load_file(SAMPLES / "program-v1-results.safetensors")
    assert_close(torch.export.load(SAMPLES / "program-v1.pt2").module()(stored["x"]), stored["y"])


def test_a_layer_takes_the_stored_format_and_its_graphs_follow(device):
    layer, x = layer_on(device), torch.randn(3, K, device=device)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for options in (GROUPS, INT8, GROUPS, {"weights": "uint4", "group_size": 18}):
        compiled(x)
        layer.load_state_dict((source := layer_on(device, **options)).state_dict())
        assert_same_state(layer.state_dict(), source.state_dict())
        assert torch.equal(compiled(x), source(x))


@pytest.mark.filterwarnings("ignore")
def test_a_trace_follows_a_load(device):
    layer, source, x = layer_on(device, **INT8), layer_on(device, **INT8), torch.randn(3, K, device=device)
    traces = torch.jit.trace(layer, x), torch.fx.symbolic_trace(layer)
    layer.load_state_dict(source.state_dict())
    assert all(torch.equal(traced(x), source(x)) for traced in traces)


def test_a_buffer_that_loading_leaves_on_the_meta_device_is_refused(device):
    class Scaled(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Embedding(5, K), nn.Linear(K, N))
            self.register_buffer("places", torch.arange(5), persistent=False)

        def forward(self):
            return super().forward(self.places)

    source = accelerate(Scaled().to(device), **INT8)
    with torch.device("meta"):
        model = accelerate(Scaled(), **INT8)
    assert model().is_meta
    model.load_state_dict(source.state_dict(), assign=True)
    with refused(RuntimeError, "places", "meta"):
        model()
    model.places = source.places
    assert torch.equal(model(), source())
    model[1].bias = nn.Parameter(torch.empty(N, device="meta"))
    with refused(ValueError, "bias", "meta"):
        model()


def test_plain_weights_have_nn_linears_state_dict(device):
    original, layer = nn.Linear(K, N, device=device), layer_on(device)
    layer.load_state_dict(original.state_dict())
    assert_same_state(layer.state_dict(), original.state_dict())


def test_a_state_dict_of_another_kind_is_refused_and_changes_nothing(device):
    layer = layer_on(device, **GROUPS)
    own = layer.state_dict()
    other = layer_on(device, **GROUPS).state_dict()

    def with_format(old, new):
        text = bytes(other["weight_format"].tolist()).replace(old, new)
        return other | {"weight_format": torch.tensor(list(text), dtype=torch.uint8)}

    for state, words in [
        (Linear.from_torch(nn.Linear(K + 1, N), **GROUPS).state_dict(), [str(K + 1), str(K)]),
        (nn.Linear(K, N).state_dict(), ["not quantised", "before accelerate"]),
        (other | {"weight_values": other["weight_values"][:, 1:]}, ["values", "shape"]),
        (other | {"weight_scale": other["weight_scale"].half()}, ["scale", "torch.float16"]),
        (other | {"weight_zero_point": other["weight_zero_point"] + 16}, ["zero_point", "range"]),
        ({key: x for key, x in other.items() if "scale" not in key}, ["scale"]),
        ({key: x for key, x in other.items() if "format" not in key}, ["weight_format"]),
        (with_format(b'"version":1', b'"version":3'), ["version 3", "upgrade"]),
        (with_format(b"{", b""), ["damaged"]),
        (with_format(b"uint4", b"uint3"), ["damaged"]),
        (with_format(b":16", b":0"), ["damaged"]),
    ]:
        with refused(RuntimeError, *words):
            layer.load_state_dict(state, strict=False)
        assert_same_state(layer.state_dict(), own)
    floats = {"weight_format": with_format(b"uint4", b"float8_e5m2")["weight_format"]}
    with refused(RuntimeError, "activations", "float8_e5m2"):
        layer_on(device, weights="int8", activations="int8").load_state_dict(own | floats)
    report = layer.load_state_dict({"bias": own["bias"], "extra": own["bias"]}, strict=False)
    assert ({*report.missing_keys, "bias"}, report.unexpected_keys) == (own.keys(), ["extra"])


@EACH_KIND
def test_copies_are_equal_and_independent(device, options):
    model, x = accelerate(mlp_on(device), **options), torch.randn(3, K, device=device)
    expected = model(x)
    torch.save(model, file := io.BytesIO())
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    copies += [torch.load(io.BytesIO(file.getvalue()), place, weights_only=False) for place in (None, "cpu")]
    assert copies[-1][0].weight.is_cpu
    model.load_state_dict(accelerate(mlp_on(device), **options).state_dict())
    assert not torch.equal(model(x), expected)
    assert all(torch.equal(each.to(device)(x), expected) for each in copies)


@pytest.mark.filterwarnings("ignore:Couldn.t retrieve source")
def test_the_file_format_that_fills_tensors_last_is_refused():
    torch.save(layer_on("cpu", **INT8), file := io.BytesIO(), _use_new_zipfile_serialization=False)
    with pytest.raises(ValueError, match="old format"):
        torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def test_a_cast_leaves_values_and_scales(device):
    layer = layer_on(device, **INT8)
    before = layer.state_dict()
    assert layer.half().weight.dtype == layer.bias.dtype == torch.float16
    assert_same_state(layer.state_dict(), before | {"bias": before["bias"].half()})
    check_layer(layer.to(torch.bfloat16), torch.randn(3, K, device=device, dtype=torch.bfloat16))


def test_a_cast_converts_plain_weights(device):
    layer = Linear.from_torch(original := nn.Linear(K, N, device=device))
    assert_same_state(layer.half().state_dict(), original.half().state_dict())


@EACH_KIND
def test_a_model_on_the_meta_device_loads_without_float_weights(device, options):
    source, x = accelerate(mlp_on(device), **options), torch.randn(3, K, device=device)
    assigned, emptied = accelerate(mlp_on("meta"), **options), copy.deepcopy(source).to("meta")
    assert assigned(x.to("meta")).shape == (3, K)
    with refused(RuntimeError, "meta", "assign=True"):
        assigned.load_state_dict(source.state_dict())
    assigned.load_state_dict(source.state_dict(), assign=True)
    emptied.to_empty(device=device).load_state_dict(source.state_dict())
    assert torch.equal(assigned(x), source(x)) and torch.equal(emptied(x), source(x))
