"""Convolutions, attention's projections and experts, beside their originals with the same weights."""

import copy
import io
import itertools
import pickle

import pytest
import torch
from torch import func, nn

from numgemm.torch import accelerate
from tests.fresh import compiling_nothing
from tests.harness import refused, tiers
from tests.pytorch.layers import GROUPS, INT8, assert_close, with_weights_of

pytestmark = [pytest.mark.one_isa, pytest.mark.filterwarnings("ignore:.*(torch.jit.script|padding='same')")]


class Attends(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.inner = nn.MultiheadAttention(12, 3, **options)
        nn.init.normal_(self.inner.in_proj_bias)

    def forward(self, x):
        return self.inner(x, x[..., : self.inner.kdim].cos(), x, need_weights=False)[0]


class Routes(nn.Module):
    def __init__(self, name):
        super().__init__()
        transformers = pytest.importorskip("transformers")
        config = getattr(transformers, f"{name}Config")(
            hidden_size=16, intermediate_size=11, num_local_experts=3
        )
        config._experts_implementation = "eager"
        family = __import__(type(config).__module__.replace("configuration_", "modeling_"), fromlist=["*"])
        self.inner = getattr(family, f"{name}Experts")(config)
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.3)

    def forward(self, x):
        shares, chosen = x[:, :3].softmax(-1).topk(2)
        return self.inner(x, chosen, shares)


KINDS = {
    "conv": (lambda: nn.Conv2d(4, 6, (3, 2), (2, 1), 1), (4, 7, 6)),
    "grouped": (lambda: nn.Conv1d(4, 6, 3, padding=2, groups=2, padding_mode="reflect"), (4, 9)),
    "attention": (Attends, (5, 12)),
    "separate": (lambda: Attends(kdim=7, batch_first=True, add_bias_kv=True), (5, 12)),
    "experts": (lambda: Routes("Mixtral"), (16,)),
    "biased": (lambda: Routes("GptOss"), (16,)),
}
EACH_KIND = pytest.mark.parametrize(
    "kind", tiers(one_isa=["conv", "attention"], slow=["grouped", "separate", "experts", "biased"])
)


def built(kind, device, **options):
    """The accelerated layer, its twin and an input."""
    original = KINDS[kind][0]().to(device).eval()
    model = accelerate(copy.deepcopy(original), **options)
    twin = with_weights_of(model, original).requires_grad_(False)
    return model, twin, torch.randn(3, *KINDS[kind][1], device=device)


@EACH_KIND
@pytest.mark.parametrize("form", tiers(one_isa=["int8"], slow=["plain"], exhaustive=["groups"]))
def test_results_and_gradients(device, kind, form, monkeypatch):
    model, twin, x = built(kind, device, **{"plain": {}, "int8": INT8, "groups": GROUPS}[form])
    assert all(isinstance(new, type(old)) for new, old in zip(model.modules(), twin.modules(), strict=True))
    assert not any(
        x.requires_grad or x.dim() > 1 and "bias" not in name for name, x in model.named_parameters()
    )
    gradients = [torch.autograd.grad(each(x.requires_grad_()).sin().sum(), x) for each in (model, twin)]
    assert_close(*gradients)
    monkeypatch.delattr("numgemm.PackedMatrix.unpack")
    for rows in (x.detach(), x.detach()[:1]):
        assert_close(model(rows), twin(rows))


@EACH_KIND
def test_the_weights_are_the_originals(device, kind):
    original = KINDS[kind][0]().to(device)
    plain, state = accelerate(copy.deepcopy(original)), original.state_dict()
    torch.testing.assert_close(dict(plain.state_dict()), dict(state), rtol=0, atol=0)
    rounded = with_weights_of(accelerate(plain, **INT8), original).state_dict()
    assert any(key.endswith("_values") for key in plain.state_dict())
    torch.testing.assert_close(rounded, state, rtol=0, atol=0.01)


@EACH_KIND
def test_state_dicts_copies_and_pickles(device, kind):
    (model, twin, x), (other, _, _) = built(kind, device, **INT8), built(kind, device, **INT8)
    expected = model(x)
    other.load_state_dict(model.state_dict())
    torch.save(model, file := io.BytesIO())
    reopened = torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=False).to(device)
    for each in (other, copy.deepcopy(model), pickle.loads(pickle.dumps(model)), reopened):
        assert torch.equal(each(x), expected) and list(map(type, each.modules())) == list(
            map(type, model.modules())
        )
    assert b"numgemm.torch." not in pickle.dumps(model)
    for key, tensor in other.state_dict().items():
        if key.endswith("_scale"):
            tensor.mul_(2)
    assert_close(other(x), with_weights_of(other, twin)(x))
    assert not torch.allclose(other(x), expected, atol=1e-3)


@EACH_KIND
def test_float_weights_from_before_the_swap_load_whole(device, kind):
    model, _, x = built(kind, device, weights="int8", activations="int8")
    source = KINDS[kind][0]().to(device).eval()
    model.load_state_dict(source.state_dict())
    assert_close(model(x), source(x))
    for tensor in (*model.state_dict().values(), *source.state_dict().values()):
        tensor.mul_(0.5)
    assert_close(model(x), source(x))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["conv", "attention", "biased"])
def test_graphs(device, kind):
    model, twin, x = built(kind, device, **INT8)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    program = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim.AUTO}])
    torch.export.save(program, file := io.BytesIO())
    for graph in (compiled, torch.export.load(io.BytesIO(file.getvalue())).module()):
        for rows in (x, x[:2]):
            assert_close(graph(rows), twin(rows))
    assert_close(*[torch.autograd.grad(each(x.requires_grad_()).sin().sum(), x) for each in (compiled, twin)])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["conv", "biased"])
def test_other_derivatives(device, kind):
    model, twin, x = built(kind, device, **INT8)
    found = []
    for each in (model, twin):
        biases = {name: bias.requires_grad_() for name, bias in each.named_parameters() if "bias" in name}
        leaves, leaf = list(biases.values()), x.clone().requires_grad_()
        (first,) = torch.autograd.grad(each(leaf).sin().sum(), leaf, create_graph=True)
        call = lambda x, biases, each=each: func.functional_call(each, biases, x)  # noqa: E731
        found += [
            (
                torch.autograd.grad(first.square().sum(), [leaf, *leaves]),
                func.jvp(call, (x, biases), (x, biases)),
            )
        ]
    assert_close(*found)
    assert_close(torch.vmap(model)(torch.stack([x, -x])), torch.stack([twin(x), twin(-x)]))


@pytest.mark.alone
@pytest.mark.parametrize(
    "kinds", tiers(slow=["attention experts"], exhaustive=["conv grouped", "biased separate"])
)
def test_accelerate_compiles_all_that_a_request_can_reach(device, kinds, monkeypatch):
    monkeypatch.undo()
    models = {kind: accelerate(KINDS[kind][0]().to(device).eval(), **INT8) for kind in kinds.split()}
    with compiling_nothing():
        for (kind, model), size in itertools.product(models.items(), (*range(1, 20), 33, 100, 515)):
            shape = (
                (size, *KINDS[kind][1])
                if kind not in ("conv", "grouped")
                else (1 + size % 3, *KINDS[kind][1][:-1], 3 + size)
            )
            x = torch.randn(shape, device=device)
            for given in (x, x, x.movedim(1, -1).contiguous().movedim(-1, 1)):
                model(given)


CONVOLUTIONS = {
    "points": (nn.Conv2d, 1, {"stride": 2, "bias": False}),
    "same": (nn.Conv1d, 4, {"padding": "same", "dilation": 3}),
    "sparse": (nn.Conv1d, 3, {"stride": 4, "padding": 5, "dilation": 2}),
    "circular": (nn.Conv2d, (2, 3), {"padding": "same", "padding_mode": "circular"}),
    "depthwise": (nn.Conv2d, 3, {"stride": 2, "padding": (1, 2), "groups": 4, "padding_mode": "replicate"}),
    "valid": (nn.Conv2d, 3, {"padding": "valid", "dilation": (2, 1)}),
    "volume": (nn.Conv3d, (1, 3, 2), {"stride": (2, 1, 3), "padding": 1, "groups": 2}),
}


@pytest.mark.parametrize("name", tiers(one_isa=["points"], slow=CONVOLUTIONS))
def test_convolutions(device, name):
    kind, window, options = CONVOLUTIONS[name]
    axes = len((original := kind(4, 8, window, device=device, **options)).kernel_size)
    layer = accelerate(copy.deepcopy(original))
    for batch in ((2,), (), (0,)):
        x = torch.randn(*batch, 4, *(8, 7, 9)[:axes], device=device)
        assert_close(layer(x), original(x))
        assert_close(
            *[torch.autograd.grad(each(x.requires_grad_()).sin().sum(), x) for each in (layer, original)]
        )


@pytest.mark.parametrize("window", [1, 3])
@pytest.mark.parametrize("of_weight", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_convolution_has_pytorchs_memory_format(device, window, of_weight):
    original = nn.Conv2d(4, 6, window, device=device).requires_grad_(False)
    layers = (
        accelerate(copy.deepcopy(original)).to(memory_format=of_weight),
        accelerate(copy.deepcopy(original.to(memory_format=of_weight))).float(),
    )
    x = torch.randn(2, 4, 8, 7, device=device)
    for given in (
        x,
        x.to(memory_format=torch.channels_last),
        x.to(memory_format=torch.channels_last)[..., 1:],
        x.mT,
    ):
        for layer in (*layers, torch.compile(layers[0], backend="aot_eager")) if window == 3 else layers:
            torch.testing.assert_close(layer(given), original(given), check_stride=True)


def test_a_convolution_takes_8_bits_for_4_and_refuses_bad_inputs(device):
    layer = accelerate(nn.Conv2d(4, 6, 3, device=device), **GROUPS)
    assert "weights=int8" in repr(layer) and "kernel_size=(3, 3)" in repr(layer)
    for shape, word in (((2, 5, 8, 8), "in_channels=4"), ((4, 8), "2 more axes"), ((1, 4, 2, 8), "window")):
        with refused(ValueError, "input", word):
            layer(torch.ones(shape, device=device))


def test_a_convolution_that_cannot_be_swapped_is_left():
    with pytest.warns(FutureWarning):
        model = nn.Sequential(
            nn.utils.weight_norm(nn.Conv1d(2, 2, 1)),
            nn.Conv1d(2, 2, 1, dtype=torch.complex64),
            nn.Linear(9, 9),
        )
    assert [type(x) is nn.Conv1d for x in accelerate(model)] == [True, True, False]


@pytest.mark.parametrize("batch", [(), (2,)], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {"batch_first": True},
        {"bias": False, "add_zero_attn": True, "add_bias_kv": True, "vdim": 12, "kdim": 12},
    ],
    ids=str,
)
def test_attentions_arguments(device, batch, options):
    original = nn.MultiheadAttention(12, 3, device=device, **options).eval()
    layer, axis = accelerate(copy.deepcopy(original)), -2 if original.batch_first else 0
    q, k, v = (torch.randn(*batch, n, 12, device=device).movedim(-2, axis) for n in (4, 5, 5))
    padding, later = torch.randn(*batch, 5, device=device), torch.ones(4, 5, device=device).triu(1)
    for keywords in (
        {},
        {"key_padding_mask": padding > padding[..., :1], "attn_mask": later.bool()},
        {"key_padding_mask": padding, "attn_mask": torch.randn(3 * sum(batch or (1,)), 4, 5, device=device)},
        {"attn_mask": later.bool(), "is_causal": True},
    ):
        for more in ({}, {"need_weights": False}, {"average_attn_weights": False}):
            assert_close(layer(q, k, v, **keywords, **more), original(q, k, v, **keywords, **more))
    with refused(ValueError, "attn_mask", "(4, 5)"):
        layer(q, k, v, attn_mask=later[:1])
