"""Quantised layers on the CPU: a fused int8 layer, weight-only decoding, and `quantize` itself."""

import itertools
import math
from collections.abc import Iterator
from functools import partial

import numpy as np

import numgemm as ng
from benchmarks.harness.case import Case, Contender
from benchmarks.parts.data import agrees, blank, product_check, random
from benchmarks.parts.products import Product, weights_for_onednn
from peers import onednn

# Weights take turns among copies of this total size, so that no processor's cache still holds them.
UNCACHED_BYTES = 512 << 20


def fused_layer(product: Product, peers: frozenset[str]) -> Iterator[Contender]:
    a, b = product.operands()
    b_scale = (random((1, product.n), "float32", seed=2) + 2) * np.float32(1e-4)
    bias = random((1, product.n), "float32", seed=3)
    layer = {"a_scale": 0.02, "a_zero_point": 128, "b_scale": b_scale, "bias": bias, "out_scale": 0.02}

    def is_right(weights: np.ndarray, out: np.ndarray) -> bool:
        rows = slice(None, None, 37)
        x = (a[rows] - 128.0) @ weights.astype(np.float64) * 0.02 * b_scale + bias
        gelu = 0.5 * x * (1 + np.vectorize(math.erf)(x / math.sqrt(2)))
        return agrees(out[rows], np.clip(np.rint(gelu / 0.02), -128, 127), tolerance=1)

    out = blank((product.m, product.n), "int8")
    call = partial(ng.matmul, a, ng.pack(b), post_ops=["gelu"], out=out, **layer)
    yield Contender("numgemm", call, partial(is_right, b, out))
    if "onednn" in peers:
        (b, allowance), out = weights_for_onednn(b), blank(out.shape, "int8")
        call = onednn.matmul(a, b, out, post_ops=[onednn.Eltwise("gelu_erf")], reorder_weights=True, **layer)
        yield Contender("oneDNN packed", call, partial(is_right, b, out), allowance)


def uncached_token(
    dtype: str, group_size: int | None, product: Product, peers: frozenset[str]
) -> Iterator[Contender]:
    x, w = product.operands()
    quantized = ng.quantize(w, dtype, per="column", group_size=group_size)
    count = UNCACHED_BYTES // ng.pack(quantized).nbytes
    packs, out = itertools.cycle([ng.pack(quantized) for _ in range(count)]), product.new_out()
    is_right = product_check(x, quantized.dequantize(), out)
    yield Contender("numgemm", lambda: ng.matmul(x, next(packs), out=out), is_right)

    def numpy_float32(order: str) -> Contender:
        copies = itertools.cycle([w.copy(order) for _ in range(UNCACHED_BYTES // w.nbytes)])
        out, name = product.new_out(), f"NumPy float32 {order}"
        return Contender(name, lambda: np.matmul(x, next(copies), out=out), product_check(x, w, out))

    if "numpy" in peers:
        yield from map(numpy_float32, "CF")


def grouped_prefill(product: Product, peers: frozenset[str]) -> Iterator[Contender]:
    x, w = product.operands()
    for name, dtype, group_size in [
        ("numgemm", "int4", 128),
        *[("numgemm int8", "int8", None)] * bool(peers),
    ]:
        weights = ng.quantize(w, dtype, per="column", group_size=group_size)
        call, expected = (
            partial(ng.matmul, x, ng.pack(weights), a_quantize="int8"),
            x[0] @ weights.dequantize(),
        )
        yield Contender(name, call, lambda f=call, y=expected: np.corrcoef(f()[0], y)[0, 1] > 0.999)


def quantize_rows(shape: tuple[int, int], peers: frozenset[str]) -> Iterator[Contender]:
    x = random(shape, "float32")

    def with_numpy() -> np.ndarray:
        scale = np.abs(x).max(axis=1, keepdims=True) / np.float32(127)
        return np.clip(np.rint(x / scale), -128, 127).astype(np.int8)

    exact = x * 127.0 / np.abs(x).max(axis=1, keepdims=True).astype(np.float64)
    call = partial(ng.quantize, x, per="row")
    yield Contender("numgemm", call, lambda: agrees(call().values, exact, tolerance=0.501))
    if "numpy" in peers:
        yield Contender("NumPy", with_numpy, lambda: agrees(with_numpy(), exact, tolerance=0.501))


TOKEN = Product(1, 4096, 4096)
CASES = [
    Product(384, 1024, 4096, "uint8").case(
        "quantized", "fused int8 layer with gelu", fused_layer, target=0.95
    ),
    TOKEN.case(
        "quantized",
        "one token, uncached int8 weights",
        partial(uncached_token, "int8", None),
        target=3.0,
        traffic=4096 * 4096,
        footprint=UNCACHED_BYTES,
    ),
    TOKEN.case(
        "quantized",
        "one token, uncached int4 weights in groups of 128",
        partial(uncached_token, "int4", 128),
        target=5.0,
        traffic=4096 * 4096 // 2 + 4096 // 128 * 4096 * 4,
        footprint=UNCACHED_BYTES,
    ),
    *(
        TOKEN.case(
            "quantized",
            f"one token, uncached {dtype} weights",
            partial(uncached_token, dtype, None),
            traffic=4096 * 4096,
            footprint=UNCACHED_BYTES,
        )
        for dtype in ("float8_e4m3fn", "float8_e5m2")
    ),
    TOKEN.case(
        "quantized",
        "one token, uncached float4_e2m1fn weights in groups of 128",
        partial(uncached_token, "float4_e2m1fn", 128),
        traffic=4096 * 4096 // 2 + 4096 // 128 * 4096 * 4,
        footprint=UNCACHED_BYTES,
    ),
    Product(256, 4096, 14336).case(
        "quantized", "a_quantize, int4 in groups of 128", grouped_prefill, target=0.7
    ),
    Case(
        "quantized",
        "quantize per row 1024 x 1536",
        partial(quantize_rows, (1024, 1536)),
        target=5.0,
        traffic=1024 * 1536 * 5,
    ),
]
