"""Convolutions beside cuDNN, and experts beside `torch._grouped_mm`, in bfloat16 and in device time."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numgemm as ng
from benchmarks.harness.case import Case, Contender
from benchmarks.parts.cuda import COLD_BYTES, captured, cuda_case, normal, torch
from benchmarks.parts.layers import EXPERTS, HELD_OUT_LAYERS, LAYERS, Experts, Layer

CALLS = 8  # in a graph, whose own launch would otherwise count
ITEMS = 32
LARGE_LAYERS = {
    "Stable Diffusion U-Net 64": Layer((64, 64), 320, 320, 3, items=8),
    "Stable Diffusion U-Net 16": Layer((16, 16), 1280, 1280, 3, items=8),
    "Stable Diffusion decoder": Layer((256, 256), 128, 128, 3, items=2),
    "Whisper-large second": Layer((3000,), 1280, 1280, 3, 2, items=8),
}


def contender(name: str, call: Callable[[Any], Any], operands: list[Any], expected: Any) -> Contender:
    call(operands[0])
    replay = captured(call, operands)
    return Contender(
        name,
        replay,
        lambda: bool((replay() - expected).norm() < 0.01 * expected.norm()),
        repeats=len(operands),
    )


def with_cudnn(layer: Layer, b: Any, is_channels_first: bool = False) -> Callable[[Any], Any]:
    """On channels-last tensors. PyTorch has those only from two axes of space on."""
    flat, torch().backends.cudnn.benchmark = len(layer.space) == 1, True
    weights = (b[None] if flat else b).movedim(-1, 0).contiguous().movedim(-1, 1)
    weights = weights.contiguous() if is_channels_first else weights
    options = {
        name: (int(name != "padding"), x) if flat and name != "groups" else x
        for name, x in layer.options.items()
    }
    function = torch().conv3d if len(layer.space) == 3 else torch().conv2d

    def convolve(a: Any) -> Any:
        result = function((a[:, None] if flat else a).movedim(-1, 1), weights, **options).movedim(1, -1)
        return result[:, 0] if flat else result

    return convolve


def channels_first(x: Any) -> Any:
    return x.movedim(-1, 1).contiguous().movedim(1, -1)


def convolving(layer: Layer, peers: frozenset[str], form: str = "") -> Iterator[Contender]:
    dtype, torch().backends.cudnn.allow_tf32 = form if form == "float32" else "bfloat16", False
    a, b = normal(*layer.a_shape, dtype=dtype), normal(*layer.b_shape, dtype=dtype)
    weights, options = b, dict[str, Any](layer.options)
    if form == "int8 weights":
        quantized = ng.quantize(b.flatten(0, -2), "int8", per="column")
        weights, b = ng.pack(quantized), quantized.dequantize().bfloat16().view(b.shape)
        options["window"] = layer.window
    if is_channels_first := form == "channels first":
        a, options["out"] = channels_first(a), channels_first(normal(*layer.out_shape, dtype=dtype))
    expected = with_cudnn(layer, b.float())(a.float())
    yield contender("numgemm", lambda x: ng.conv(x, weights, **options), [a] * CALLS, expected)
    if "torch" in peers:
        yield contender("cuDNN", with_cudnn(layer, b, is_channels_first), [a] * CALLS, expected)


def choosing(experts: Experts, tokens: int, is_int4: bool, peers: frozenset[str]) -> Iterator[Contender]:
    """The peer is given its rows sorted, and leaves them so. Each call picks anew, out of the cache."""
    a = normal(tokens, 1, experts.k, dtype="bfloat16")
    b = stack = normal(experts.matrices, experts.n, experts.k, dtype="bfloat16").mT
    if is_int4:
        stack = ng.quantize(b, "int4", per="column", group_size=128)
        b = stack.dequantize().bfloat16().mT.contiguous().mT
    count = CALLS if tokens > CALLS else CALLS * 4
    indices = [torch().from_numpy(experts.index(tokens, seed)).cuda() for seed in range(count)]
    expected = torch().empty((tokens, experts.chosen, experts.n), device="cuda")
    for matrix in range(experts.matrices):
        token, place = (indices[-1] == matrix).nonzero().T
        expected[token, place] = a[token, 0].float() @ b[matrix].float()
    stacks = [ng.pack(stack)]
    stacks += [ng.pack(stack) for _ in range(COLD_BYTES // stacks[0].nbytes)]
    pairs = [(stacks[call % len(stacks)], index) for call, index in enumerate(indices)]
    yield contender("numgemm", lambda pair: ng.indexed_matmul(a, *pair), pairs, expected)
    if "torch" in peers:
        orders = [index.flatten().argsort() for index in indices]
        ends = [index.flatten().bincount(minlength=experts.matrices).cumsum(0).int() for index in indices]
        pairs = [(a[order // experts.chosen, 0], x) for order, x in zip(orders, ends, strict=True)]
        expected = expected.flatten(0, 1)[orders[-1]]
        yield contender("_grouped_mm", lambda pair: torch()._grouped_mm(pair[0], b, pair[1]), pairs, expected)


def layer_cases(group: str, layers: dict[str, Layer]) -> list[Case]:
    return [
        cuda_case(
            group, f"{name}, {x.items} items", partial(convolving, x), target=0.6, operations=x.operations
        )
        for name, x in layers.items()
    ]


def in_batches(layers: dict[str, Layer]) -> dict[str, Layer]:
    return {name: replace(layer, items=ITEMS) for name, layer in layers.items()}


CASES = [
    *layer_cases("gpu-conv", in_batches(LAYERS) | LARGE_LAYERS),
    *layer_cases("gpu-conv-single", LAYERS),
    *layer_cases("gpu-conv-held-out", in_batches(HELD_OUT_LAYERS)),
    *(
        cuda_case("gpu-conv-forms", f"{name}, {form}", partial(convolving, layer, form=form), series=form)
        for form in ("float32", "int8 weights", "channels first")
        for name, layer in in_batches(LAYERS).items()
        if name in ("ResNet-50 res2 3x3", "ResNet-50 res5 3x3", "MobileNetV2 depthwise 14")
    ),
    *(
        cuda_case(
            "gpu-experts",
            f"{name}, {tokens} tokens" + ", int4" * is_int4,
            partial(choosing, experts, tokens, is_int4),
            series="int4" if is_int4 else "bfloat16",
            target=0.8 if not is_int4 else 1.5 if tokens <= 64 else None,
            operations=2 * tokens * experts.chosen * experts.k * experts.n,
        )
        for is_int4 in (False, True)
        for name, experts in EXPERTS.items()
        for tokens in (1, 8, 64, 512, 4096)
    ),
]
