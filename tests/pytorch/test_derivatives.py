"""A derivative through a layer is right, or refused."""

import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad

from numgemm.torch import accelerate
from tests.harness import refused, tiers
from tests.pytorch.layers import INT8, K, N, assert_close, layer_on, mlp_on, with_weights_of

pytestmark = [pytest.mark.one_isa, pytest.mark.filterwarnings("ignore:.*torch.jit.script")]


def with_duals(model, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))))


def twice(model, x):
    return func.jvp(lambda x: func.jvp(lambda x: model(x).sin(), (x,), (x,))[1], (x,), (x.cos(),))


FORWARD = {
    "jvp": lambda model, x: func.jvp(model, (x,), (x.cos(),)),
    "jacfwd": lambda model, x: func.jacfwd(model)(x),
    "duals": with_duals,
    "twice": twice,
    "vmap": lambda model, x: torch.vmap(func.jacfwd(model))(x),
    "of_vmap": lambda model, x: func.jvp(torch.vmap(model), (x,), (x.cos(),)),
    "bias": lambda model, x: func.jacfwd(lambda b: func.functional_call(model, {"0.bias": b}, x))(x[0, :N]),
    "weight_read": lambda model, x: func.jacfwd(lambda x: x @ model[0].weight.T)(x),
}
BACKWARD = {
    "grad": lambda model, x: func.grad(lambda x: (model(x) + x).sum())(x),
    "jacrev": lambda model, x: func.jacrev(model)(x),
    "hessian": lambda model, x: func.hessian(lambda x: model(x).sin().sum())(x),
    "functional": lambda model, x: torch.autograd.functional.jvp(model, x, x),
    "of_jvp": lambda model, x: func.grad(lambda v: func.jvp(model, (x,), (v,))[1].sum())(x),
}


@pytest.fixture
def models(device):
    model = accelerate(mlp_on(device), **INT8)
    twin = with_weights_of(model, mlp_on(device)).requires_grad_(False)
    twin[0].bias, twin[2].bias = model[0].bias, model[2].bias
    return model, twin, torch.randn(3, K, device=device)


@pytest.mark.parametrize("way", FORWARD)
def test_forward_mode_is_right(models, way):
    model, twin, x = models
    model(x)
    for mode in (torch.enable_grad, torch.no_grad):
        with mode():
            assert_close(FORWARD[way](model, x), FORWARD[way](twin, x))


@pytest.mark.parametrize(
    ("way", "compiler"),
    tiers(
        one_isa=[("jvp", "aot_eager")],
        slow=[("jacfwd", "aot_eager"), ("duals", "aot_eager"), ("jvp", "eager")],
        exhaustive=[("jvp", "inductor"), ("jacfwd", "inductor"), ("duals", "inductor")],
    ),
)
def test_forward_mode_is_right_when_compiled(models, way, compiler):
    model, twin, x = models
    assert_close(torch.compile(FORWARD[way], backend=compiler)(model, x), FORWARD[way](twin, x))


def test_forward_mode_is_right_through_a_graph(models):
    model, twin, x = models
    for graph in (torch.export.export(model, (x,)).module(), torch.compile(model, backend="aot_eager")):
        assert_close(with_duals(graph, x), with_duals(twin, x))


@pytest.mark.parametrize("way", BACKWARD)
def test_reverse_mode_is_right(models, way):
    model, twin, x = models
    assert_close(BACKWARD[way](model, x), BACKWARD[way](twin, x))


def test_a_derivative_by_the_weight_is_refused(device):
    layer, x = layer_on(device, **INT8), torch.randn(3, K, device=device)
    expected, weight = layer(x), torch.randn(N, K, device=device)
    for way in (with_duals, FORWARD["jvp"], BACKWARD["jacrev"]):
        with refused(TypeError, "weight", "dual|wrapped"):
            way(lambda w: func.functional_call(layer, {"weight": w}, x), weight)
    with refused(RuntimeError, "frozen"):
        layer.weight.requires_grad_()
    func.functional_call(layer, {"weight": nn.Parameter(weight)}, x)
    assert torch.equal(layer(x), expected)
