"""The back end's table, an operator at a time: values, types and strides are eager PyTorch's."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from numgemm.torch.attention import attend
from numgemm.torch.backend.decompositions import decompositions
from numgemm.torch.backend.segments import with_programs
from tests.pytorch.compiling import as_traced, check

pytestmark = [pytest.mark.one_isa, pytest.mark.slow]

INF = math.inf


def matrices(device, dtype=torch.float32):
    return [
        (torch.randn(n, 6, device=device).to(dtype), torch.randn(n, 6, device=device).to(dtype))
        for n in (5, 9)
    ]


def images(device):
    first, second = torch.randn(2, 4, 9, 8, device=device), torch.randn(3, 4, 12, 11, device=device)
    return (first,), (second.contiguous(memory_format=torch.channels_last),)


def test_functions_of_one_value(device):
    names = """abs neg sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh
        tanh asinh acosh atanh erf erfc sigmoid floor ceil trunc round reciprocal sign frac logit
        nan_to_num"""
    activations = "relu relu6 leaky_relu elu selu celu softplus hardtanh hardsigmoid logsigmoid softshrink"
    functions = [getattr(torch, x) for x in names.split()] + [getattr(F, x) for x in activations.split()]
    gated = [F.gelu, F.silu, F.mish, F.hardswish, lambda x: F.gelu(x, approximate="tanh")]
    x = torch.tensor([-3.5, -2.5, -0.7, -0.0, 0.0, 0.3, 0.5, 1.5, 4.0, math.nan], device=device)
    ends = torch.tensor([-INF, INF], device=device)
    check(lambda x, y: [f(y) for f in functions] + [f(x) for f in gated], (x, torch.cat([x, ends])))


def test_arithmetic(device):
    def arithmetic(x, y):
        return (
            torch.add(x, y, alpha=2.5) - 3 * (1 - y) / x,
            x.abs() ** y + 2**x + x**3 + x.abs() ** -0.5 + x.abs() ** 1.7,
            torch.maximum(x, y) + torch.atan2(x, y) + x.clamp(min=y) + x.clamp(-0.5, 0.5) + y.clamp_max(0.1),
            x // y + x % y + torch.fmod(x, y) + torch.div(x, y, rounding_mode="trunc"),
            torch.lerp(x, y, 0.3) + torch.addcmul(x, x, y, value=2) + F.prelu(x, y[0]),
            torch.where((x > y) ^ (x <= 0) | torch.logical_not(y != 0), x, 2.0).masked_fill(y > 1, -INF),
            F.glu(x) + F.threshold(y[:, :3], 0.1, 20),
        )

    check(arithmetic, *matrices(device))


def test_types_are_promoted_as_in_pytorch(device):
    def mixed(i, u, h, d, flags):
        return (
            (
                i / 2,
                i * 0.5,
                i + u,
                u * 3 + 200,
                i // 4,
                i % -4,
                torch.div(i, 4, rounding_mode="trunc"),
                i**2,
            ),
            (
                h * 2.5,
                h + i,
                h * d,
                d * i,
                flags + flags,
                flags * 2,
                ~flags,
                torch.sigmoid(i),
                i.sum(),
                u.sum(0),
            ),
            (i > 0.5, h == 0.1, (h * 3).to(torch.int32), h.bool(), (h * 1e3).half(), i.float().mean()),
        )

    i = torch.tensor([-7, -1, 0, 9], dtype=torch.int32, device=device)
    u = torch.tensor([0, 3, 100, 255], dtype=torch.uint8, device=device)
    h = torch.tensor([0.1, -2.5, 0, 100], dtype=torch.bfloat16, device=device)
    check(mixed, (i, u, h, torch.tensor(1.25, dtype=torch.float64), i > 0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_norms_and_softmax(device, dtype):
    def norms(x, y):
        return (
            F.layer_norm(x, (6,), y[0], y[1]),
            F.rms_norm(x, (6,), y[0], 1e-6),
            x.softmax(0),
            F.gelu(x @ y.T),
        )

    check(norms, *matrices(device, dtype), dynamic=True)


def test_reductions(device):
    def reductions(x, y):
        return (
            (
                x.sum(0),
                x.mean((0, 1), keepdim=True),
                x.prod(1),
                x.amax(1),
                x.min(),
                (x > 0).any(1),
                (x > -2).all(),
            ),
            (
                *x.max(1),
                *x.topk(3),
                *x.topk(2, 0, False),
                x.argmin(0),
                x.argmax(),
                x.var(1),
                *torch.std_mean(x, 0, correction=0),
                x.cumsum(1),
            ),
            (x.logsumexp(1), x.log_softmax(1), F.normalize(x), F.layer_norm(x, x.shape, y)),
            x.masked_fill(y[:, :1] > 0, -INF).softmax(1),
        )

    check(reductions, *matrices(device), dynamic=True)


def test_views_and_joins(device):
    def moves(x, y):
        z = x.clone()
        z[1:3] = y[:2]
        z[:, -1] = 7
        views = (x.T[1:, ::2], x[-1], x[None, :, None].expand(2, -1, 3, -1), x.diagonal(1), x.unfold(1, 3, 2))
        return (
            [
                view + 1
                for view in (*views, *x.chunk(2, 1), *x.split([1, 5], 1), x.unbind(1)[2], x.T.reshape(-1))
            ],
            (z, torch.cat([x, y.double(), x.new_empty(0)]), torch.stack([x, y], 1), x.flip(0), x.roll(2, 1)),
            (
                x.repeat(2, 1, 2),
                x.tril(1),
                F.pad(x, (1, -2, 0, 3), value=2),
                F.pad(x[None], (2, 1), "reflect"),
            ),
            (
                torch.arange(2, x.shape[0] * 3, 3, device=x.device) + x[0, 0],
                torch.full_like(x, 3) + y.shape[0],
            ),
        )

    check(moves, *matrices(device), dynamic=True)


def test_gathers(device):
    def gathers(x, rows, columns):
        return (
            F.embedding(columns, x.T),
            x.index_select(0, rows),
            x.gather(1, columns),
            x[rows - 3],
            x[:, columns],
            x[rows[:, None], columns],
        )

    rows, columns = torch.tensor([4, 0, 2], device=device), torch.randint(6, (3, 2), device=device)
    check(gathers, *[(x, rows, columns) for x, _ in matrices(device)], dynamic=True)


def test_products(device):
    def products(x, y):
        stack = torch.stack([x, y])
        return (
            F.linear(stack, y, y[:, 0]).relu(),
            torch.addmm(x[:, :1], x, y.T, beta=0.5, alpha=2),
            x @ y[0],
            stack @ stack.mT,
            torch.baddbmm(x[:, :1], stack, stack.mT, beta=2),
            torch.einsum("bik,jk->ijb", stack, y),
        )

    check(products, *matrices(device), dynamic=True)


def test_attention(device):
    def attention(q, k, v, mask):
        attend, repeated = F.scaled_dot_product_attention, [x.repeat_interleave(2, 1) for x in (k, v)]
        return (
            attend(q, *repeated, mask),
            attend(q, *repeated, mask * 3.0, scale=0.2),
            attend(q, *repeated, is_causal=True),
            attend(q, q, q, is_causal=True),
            ((q @ q.mT) / 4 + mask[..., :1]).softmax(-1) @ q,
            attend(q, k, v, enable_gqa=True).contiguous(),
        )

    def call(m, n):
        q, k, v = (torch.randn(2, heads, size, 16, device=device) for heads, size in ((4, m), (2, n), (2, n)))
        mask = torch.rand(2, 1, m, n, device=device) < 0.7
        mask[0, 0, 1] = False
        return q, k, v, mask

    check(attention, call(5, 8), call(7, 24), dynamic=True)


def test_numgemms_attention_with_a_cap_and_sinks(device):
    q, k, v = torch.randn(3, 2, 4, 5, 16, device=device)
    check(lambda *x: attend(*x[:3], None, True, 0.5, 2.0, x[3], 0), (q, k, v, torch.randn(4, device=device)))


def test_pooling_and_resizing(device):
    def pools(x):
        return (
            F.max_pool2d(x, 3, 2, 1),
            F.max_pool2d(x, (2, 3), dilation=2, ceil_mode=True),
            F.max_pool1d(x[0], 2),
            F.avg_pool2d(x, 2),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
            F.avg_pool2d(x, 3, 1, 1, False, False),
            F.adaptive_avg_pool2d(x, 1),
            F.adaptive_avg_pool2d(x[..., :9, :8], (3, 2)),
            F.pixel_shuffle(x, 2),
            F.interpolate(x, scale_factor=2),
            as_traced(F.interpolate(x, (5, 6), mode="bilinear")),
        )

    check(pools, *images(device), dynamic=False)


def test_convolutions_and_their_norms(device):
    w, terms = torch.randn(6, 4, 3, 2, device=device), torch.rand(4, 6, device=device) + 0.5

    def convolutions(x):
        y = F.conv2d(x, w, terms[0], stride=(2, 1), padding=1)
        return (
            F.batch_norm(y, *terms).relu(),
            F.group_norm(y, 3, terms[1], terms[2]),
            F.instance_norm(y).contiguous(),
            F.conv2d(x, w[:, :2], dilation=2, groups=2),
            F.conv1d(x.flatten(2), w[..., 0], padding="same"),
            y.flatten(2).transpose(1, 2) + terms[3],
        )

    check(convolutions, *images(device), dynamic=True)


def traced(function, *arguments):
    """As a program, from operators that the CPU lacks. Only their shapes are worked out."""
    graph = make_fx(function, decompositions(), tracing_mode="fake")(*arguments)
    graph.graph.eliminate_dead_code()
    return with_programs(graph)(*arguments)


def test_the_operators_that_only_cuda_chooses():
    (q, k, v), bias, terms = torch.randn(3, 2, 4, 8, 16), torch.randn(2, 4, 8, 8), torch.rand(4, 4) + 0.5
    aten, plain = torch.ops.aten, F.scaled_dot_product_attention

    def on_cuda(q, k, v, bias, terms):
        return (
            aten._scaled_dot_product_flash_attention(q, k, v, 0.0, True, scale=0.3)[0],
            aten._scaled_dot_product_efficient_attention(q, k, v, bias, False)[0],
            aten._scaled_dot_product_cudnn_attention(q, k, v, None, False, 0.0, True)[0],
            aten.cudnn_batch_norm(q, *terms, False, 0.1, 1e-5)[0],
            aten._fused_rms_norm(q, [16], k[0, 0, 0], 1e-6)[0],
        )

    expected = (
        plain(q, k, v, is_causal=True, scale=0.3),
        plain(q, k, v, bias),
        plain(q, k, v, is_causal=True),
        F.batch_norm(q, *terms[2:], *terms[:2]),
        F.rms_norm(q, [16], k[0, 0, 0], 1e-6),
    )
    torch.testing.assert_close(traced(on_cuda, q, k, v, bias, terms), expected)
