"""Tensor-core products beside cuBLAS, which PyTorch calls. The targets are for an H100 or an H200."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numgemm as ng
from benchmarks.cases.cpu.matmul import MODEL_SHAPES, OTHER_MODEL_SHAPES, square
from benchmarks.harness.case import Case, Contender
from benchmarks.parts.cuda import torch
from benchmarks.parts.data import TOLERANCES
from benchmarks.parts.products import Product


def random(shape: tuple[int, ...], dtype: str) -> Any:
    if dtype == "int8":
        return torch().randint(-128, 128, shape, device="cuda", dtype=torch().int8)
    return torch().randn(shape, device="cuda", dtype=getattr(torch(), dtype))


def operands(product: Product) -> tuple[Any, Any]:
    a = random((*product.batch, product.m, product.k), product.dtype)
    if product.transposed:
        return a, random((*product.batch, product.n, product.k), product.dtype).mT
    return a, random((*product.batch, product.k, product.n), product.dtype)


def blank(expected: Any, dtype: str) -> Any:
    if dtype == "int8":
        return torch().full_like(expected, -(2**31), dtype=torch().int32)
    return torch().full_like(expected, float("nan"), dtype=getattr(torch(), dtype))


def agrees(result: Any, expected: Any, roundings: int = 1) -> bool:
    tolerance = roundings * TOLERANCES.get(str(result.dtype).removeprefix("torch."), 0)
    return bool((result - expected).abs().max() <= tolerance * expected.abs().max())


def contender(name: str, multiply: Callable, product: Product) -> Contender:
    a, b = operands(product)
    expected = a.double() @ b.double()
    out = blank(expected, product.dtype)
    call = partial(multiply, a, ng.pack(b) if product.packed else b, out=out)
    return Contender(name, call, partial(agrees, out, expected))


def against_cublas(product: Product, peers: frozenset[str]) -> Iterator[Contender]:
    yield contender("numgemm", ng.matmul, product)
    if "torch" in peers:
        torch().backends.cuda.matmul.allow_tf32 = False
        multiply = torch()._int_mm if product.dtype == "int8" else torch().matmul
        yield contender("cuBLAS", multiply, replace(product, packed=False))


def against_our_bfloat16(product: Product, peers: frozenset[str]) -> Iterator[Contender]:
    yield contender("numgemm", ng.matmul, product)
    yield contender("our bfloat16", ng.matmul, replace(product, dtype="bfloat16"))


def fused_layer(product: Product, peers: frozenset[str], compiled: bool = False) -> Iterator[Contender]:
    def layer(a: Any, b: Any, bias: Any, residual: Any) -> Any:
        return torch().nn.functional.gelu(torch().addmm(bias, a, b)) + residual

    a, b = operands(product)
    b /= product.k**0.5
    bias, residual = random((product.n,), product.dtype), random((product.m, product.n), product.dtype)
    expected = layer(a.double(), b.double(), bias.double(), residual.double())
    out, post_ops = blank(expected, product.dtype), ["gelu", ng.Binary("add", residual)]
    ours = partial(ng.matmul, a, b, bias=bias, post_ops=post_ops, out=out)
    yield Contender("numgemm", ours, partial(agrees, out, expected))
    if "torch" in peers:
        theirs = partial(torch().compile(layer) if compiled else layer, a, b, bias, residual)
        name = "torch.compile" if compiled else "eager PyTorch"
        yield Contender(name, theirs, lambda: agrees(theirs(), expected, roundings=3))


def float8(product: Product, peers: frozenset[str], fast: bool = False) -> Iterator[Contender]:
    a, b = (x.to(torch().float8_e4m3fn) for x in operands(replace(product, dtype="float32")))
    scale, expected = torch().full((), 0.5, device="cuda"), a.double() @ b.double() / 4
    out = blank(expected, "bfloat16")
    ours = partial(ng.matmul, a, b, a_scale=scale, b_scale=scale, out=out)
    yield Contender("numgemm", ours, partial(agrees, out, expected))
    if "torch" in peers:
        options = {"out_dtype": out.dtype, "use_fast_accum": fast}
        theirs = partial(torch()._scaled_mm, a, b.T.contiguous().T, scale, scale, **options)
        yield Contender("cuBLAS", theirs, lambda: agrees(theirs(), expected, roundings=4))


def sprinkled(x: Any, value: float, share: float = 0.001) -> Any:
    return x.masked_fill(torch().rand_like(x) < share, value)


# What becomes of normal factors, and the target.
UNUSUAL: dict[str, tuple[Callable, float | None]] = {
    "0.1% NaN": (lambda a, b: (sprinkled(a, math.nan), b), 0.7),
    "0.1% infinite": (lambda a, b: (sprinkled(a, math.inf), b), 0.7),
    "near 1e15": (lambda a, b: (a * 1e15, b * 1e15), 0.7),
    "a few of 1e36": (lambda a, b: (sprinkled(a, 1e36, 1e-6), b), None),
}


def unusual(change: Callable, product: Product, peers: frozenset[str]) -> Iterator[Contender]:
    a, b = change(*operands(product))
    expected = (a.double() @ b.double()).float()
    tolerance = TOLERANCES["float32"] * expected.nan_to_num(0, 0, 0).abs().max().item()
    torch().backends.cuda.matmul.allow_tf32 = False
    for name, multiply in [("numgemm", ng.matmul), ("cuBLAS", torch().matmul)][: 1 + ("torch" in peers)]:
        out = torch().zeros_like(expected)
        is_right = partial(torch().allclose, out, expected, rtol=0, atol=tolerance, equal_nan=True)
        yield Contender(name, partial(multiply, a, b, out=out), is_right)


def case(
    group: str, name: str, product: Product, contenders: Callable = against_cublas, **fields: Any
) -> Case:
    def synchronize() -> None:
        torch().cuda.synchronize()

    on_gpu = {"device": "cuda", "synchronize": synchronize, "peak_dtype": None, "traffic": 0}
    return product.case(group, name, contenders, **on_gpu, **fields)


def large_cases() -> Iterator[Case]:
    large = partial(case, "hopper")
    for dtype in ("bfloat16", "float16"):
        for n, target in [(1024, 0.75), (2048, None), (4096, 0.95), (8192, 0.95)]:
            yield large(f"{n} {dtype}", square(n, dtype), target=target)
    for n, target in [(1024, None), (2048, None), (4096, 1.5), (8192, 1.5)]:
        yield large(f"{n} float32", square(n, "float32"), target=target)
    for name, (change, target) in UNUSUAL.items():
        yield large(f"4096 float32, {name}", square(4096, "float32"), partial(unusual, change), target=target)
    bytes_ = Product(8192, 8192, 8192, "int8", transposed=True)
    yield large("8192 fp8", bytes_, float8, target=0.9)
    yield large("8192 fp8, against fast accumulation", bytes_, partial(float8, fast=True))
    yield large("8192 fp8, b in C order", replace(bytes_, transposed=False), float8)
    for name, product in [
        ("", square(8192, "int8")),
        (", b transposed", Product(8192, 8192, 8192, "int8", transposed=True)),
    ]:
        yield large(f"8192 int8{name}", product)
        yield large(f"8192 int8{name}, against bfloat16", product, against_our_bfloat16, target=1.6)
    layer = Product(8192, 4096, 4096, "bfloat16")
    yield large("bias, gelu and residual", layer, fused_layer, target=1.1)
    yield large("bias, gelu and residual, against torch.compile", layer, partial(fused_layer, compiled=True))


def model_cases(group: str, shapes: dict[str, Product]) -> Iterator[Case]:
    for name, shape in shapes.items():
        for packed in (False,) if shape.batch else (False, True):
            series = "bfloat16 packed" if packed else "bfloat16"
            product = replace(shape, dtype="bfloat16", packed=packed)
            yield case(group, f"{name} {series}", product, series=series, target=0.5)


CASES = [
    *large_cases(),
    *model_cases("hopper-models", MODEL_SHAPES),
    *model_cases("hopper-other", OTHER_MODEL_SHAPES),
]
