"""One layer, run eagerly."""

import gc
import pickle
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn

import numgemm as ng
from numgemm.torch import Linear
from tests.harness import refused, tiers
from tests.pytorch.layers import GROUPS, INT8, K, N, assert_close, check_layer, layer_on, packed_of

pytestmark = pytest.mark.one_isa

FORMATS = tiers(
    one_isa=[(None, None, 0), ("int8", None, 0.005), ("uint4", 16, 0.04)],
    exhaustive=[
        ("uint8", None, 0.005),
        ("int8", 8, 0.005),
        ("int4", None, 0.08),
        ("int4", 64, 0.08),
        ("float8_e4m3fn", None, 0.02),
        ("float8_e5m2", 16, 0.04),
        ("float4_e2m1fn", 32, 0.09),
    ],
)


@pytest.mark.parametrize(("weights", "group_size", "step"), FORMATS)
def test_formats(device, weights, group_size, step):
    original = nn.Linear(K, N, device=device)
    layer = Linear.from_torch(original, weights=weights, group_size=group_size)
    assert (layer.in_features, layer.out_features) == (K, N) and torch.equal(layer.bias, original.bias)
    assert (layer.weight - original.weight).abs().max() <= 2 * step * original.weight.abs().max()
    layer = pickle.loads(pickle.dumps(layer))
    for shape in [(K,), (1, K), (0, K), (2, 3, K)] * 2:
        y = check_layer(layer, x := torch.randn(shape, device=device))
        assert_close(y, nn.functional.linear(x, layer.weight, layer.bias))


@pytest.mark.exhaustive
@pytest.mark.parametrize("options", [{}, INT8, GROUPS], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_the_result_has_the_inputs_type(device, dtype, options):
    is_refused = (dtype, options) == (torch.float64, GROUPS)  # as in matmul
    layer = layer_on(device, False, torch.float32 if is_refused else dtype, **options).to(dtype)
    assert layer.weight.dtype == dtype and layer.bias is None
    x = torch.randn(K, 3, device=device, dtype=dtype).T
    check_layer(layer, x.float())
    if is_refused:
        with refused(TypeError, "float64", "uint4"):
            layer(x)
    else:
        check_layer(layer, x)


@pytest.mark.parametrize(
    ("weights", "activations", "group_size"),
    tiers(one_isa=[("int8", "int8", None)], exhaustive=[("int8", "uint8", None), ("int4", "int8", 32)]),
)
def test_activations(device, weights, activations, group_size):
    original, x = nn.Linear(K, N, device=device).requires_grad_(False), torch.randn(3, K, device=device)
    layer = Linear.from_torch(original, weights=weights, activations=activations, group_size=group_size)
    b = ng.quantize(original.weight.T, weights, per="column", group_size=group_size)
    expected = ng.matmul(x, b, bias=original.bias, a_quantize=activations)
    assert_close(layer(x), expected)
    assert_close(layer(x.requires_grad_()), expected)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize("options", [{}, INT8, GROUPS], ids=str)
def test_layers_with_no_features(device, options):
    for k, n in ((0, 3), (3, 0)):
        original, x = nn.Linear(k, n, device=device), torch.ones(2, k, device=device)
        layer = Linear.from_torch(original, **options)
        layer.load_state_dict(layer.state_dict())
        assert torch.equal(layer(x), original(x))


@pytest.mark.parametrize("options", [{}, GROUPS], ids=str)
def test_the_input_and_an_unfrozen_bias_get_gradients(device, options):
    layer, x = layer_on(device, **options), torch.randn(2, 3, K, device=device)
    expected, gradient = layer(x), torch.randn(2, 3, N, device=device)
    assert not expected.requires_grad
    assert torch.equal(y := layer.requires_grad_()(x.requires_grad_()), expected)
    y.backward(gradient)
    assert_close((x.grad, layer.bias.grad), (gradient @ layer.weight, gradient.sum((0, 1))))


def test_autocast(device):
    layer, x = layer_on(device, **INT8), torch.randn(3, K, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        y = layer(x)
    assert y.dtype == torch.bfloat16 and torch.equal(y, check_layer(layer, x.bfloat16()))


@pytest.mark.filterwarnings("ignore")
def test_other_tracers_and_tensors(device):
    layer, (x, y) = layer_on(device, **INT8), torch.randn(2, 3, K, device=device)
    for traced in (torch.jit.trace(layer, x), torch.fx.symbolic_trace(layer)):
        assert torch.equal(traced(y), layer(y))
    assert_close(torch.vmap(layer, in_dims=1)(x.T), layer(x))
    nested = layer(torch.nested.as_nested_tensor([x, y[:2]]))
    assert all(map(torch.equal, nested.unbind(), [layer(x), layer(y[:2])]))


def test_the_weight_is_dequantised_only_for_its_elements(device, monkeypatch):
    layer = layer_on(device, **INT8)
    with monkeypatch.context() as patch:
        patch.delattr(ng.PackedMatrix, "unpack")
        weight = layer.weight
        assert isinstance(weight, torch.Tensor) and not weight.requires_grad
        assert (weight.shape, weight.size(1), weight.dtype, weight.device) == (
            (N, K),
            K,
            torch.float32,
            device,
        )
    plain = weight.clone()
    assert type(plain) is torch.Tensor and weight.data.cpu().numpy().tolist() == plain.tolist()
    assert torch.equal(torch.cat([weight, weight])[N:], plain)


def test_the_weight_changes_only_by_assignment(device):
    layer = layer_on(device, **INT8)
    for write in (nn.init.zeros_, lambda w: w.data.mul_(2), lambda w: w.__setitem__(0, 1.0)):
        with torch.inference_mode(), refused(RuntimeError, "in place", "assign"):
            write(layer.weight)
    layer.weight = nn.Parameter(torch.full((N, K), 127.0, device=device))
    assert (layer.weight == 127).all() and "weight_values" in layer.state_dict()
    with refused(ValueError, "weight", "shape"):
        layer.weight = torch.ones(K, N)


def test_it_keeps_one_copy_of_its_weight_and_frees_it(device):
    original = nn.Linear(K, N, device=device)
    layer, weight = Linear.from_torch(original, **INT8), weakref.ref(original.weight.untyped_storage())
    layer(torch.ones(K, device=device, requires_grad=True)), layer.state_dict()
    assert [x.numel() for x in (*layer.parameters(), *layer.buffers())] == [N]
    packed = (
        weakref.ref(packed_of(layer).contents.current()._values.data.array)
        if device.type == "cpu"
        else weight
    )
    del original
    assert weight() is None
    del layer
    gc.collect()
    assert packed() is None


def test_bad_inputs(device):
    layer = layer_on(device, **INT8)
    for shape in ((), (K, 3)):
        with refused(ValueError, "input", f"in_features={K}"):
            layer(torch.ones(shape, device=device))
    with refused(TypeError, "input", "torch.int64"):
        layer(torch.ones(K, dtype=torch.int64, device=device))
    with refused(ValueError, "input", "meta"):
        layer(torch.ones(K, device="meta"))


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"weights": "int3"}, TypeError, ["weights", "int3"]),
        ({"weights": "float16"}, TypeError, ["weights", "float16"]),
        ({"activations": "int8"}, ValueError, ["activations", "integer weights"]),
        ({"weights": "int8", "activations": "int4"}, ValueError, ["activations", "int4"]),
        ({"weights": "float8_e5m2", "activations": "int8"}, ValueError, ["activations", "float8_e5m2"]),
        ({"group_size": 32}, ValueError, ["group_size", "quantised"]),
        ({"weights": "int4", "group_size": 0}, ValueError, ["group_size"]),
    ],
)
def test_bad_options(options, error, words):
    with refused(error, *words):
        layer_on("cpu", **options)


def test_bad_layers():
    with refused(TypeError, "layer", "Conv1d"):
        Linear.from_torch(nn.Conv1d(2, 2, 1))
    with refused(TypeError, "weight", "initialised"):
        Linear.from_torch(nn.LazyLinear(2))
    with refused(TypeError, "weight", "complex64"):
        layer_on("cpu", dtype=torch.complex64)


def test_importing_numgemm_does_not_import_pytorch():
    subprocess.run(
        [sys.executable, "-c", "import sys, numgemm; assert 'torch' not in sys.modules"], check=True
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_keeps_layers_of_one_shape_apart(device):
    layers = [Linear.from_torch(nn.Linear(8, 8, bias=False, device=device)) for _ in range(2)]
    model, x = nn.Sequential(*layers), torch.randn(3, 8, device=device)
    traced = torch.jit.trace(model, x, check_trace=False)
    for _ in range(3):  # It optimises the graph after the first calls.
        assert torch.equal(traced(x), model(x))
