"""Quantised weights on tensor cores beside cuBLAS on bfloat16 ones, in device time and out of the cache."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numgemm as ng
from benchmarks.cases.gpu.hopper import case, random
from benchmarks.harness.case import Case, Contender
from benchmarks.parts.cuda import COLD_BYTES, captured, torch
from benchmarks.parts.products import Product

# The weights' type and group size, and a variant: what becomes of the bfloat16 activations, or offsets.
INT4, INT8 = ("uint4", 128, None), ("int8", None, None)
OTHERS = [
    ("int4", 32, None),
    ("float4_e2m1fn", 32, None),
    ("float8_e4m3fn", None, None),
    ("int8", None, "int8"),
    ("int4", 128, "int8"),
    ("int4", 32, "int8"),
    ("uint4", 128, "float32"),
]
# With their targets at many rows. They stand for Q4_0, GPTQ, Q4_K and Q6_K.
GROUPS = [
    (("int4", 32, None), 0.7),
    (("uint4", 32, None), 0.7),
    (("uint4", 32, "offsets"), 0.7),
    (("int8", 16, None), 0.5),
    *[((dtype, size, "int8"), 0.5) for dtype, size in (("int4", 128), ("uint4", 32), ("int8", 16))],
]
LEAST_CALLS = 8  # in a graph, whose own launch would otherwise count


def contender(name: str, multiply: Callable, a: Any, weights: list[Any], expected: Any) -> Contender:
    multiply(a, weights[0])
    weights = weights * -(-LEAST_CALLS // len(weights))
    replay = captured(partial(multiply, a), weights)

    def is_right() -> bool:
        return bool((replay() - expected).norm() < 0.02 * expected.norm())

    return Contender(name, replay, is_right, repeats=len(weights))


def contenders(form: tuple, product: Product, peers: frozenset[str]) -> Iterator[Contender]:
    (dtype, group_size, variant), a = form, random((product.m, product.k), "bfloat16")
    b = ng.quantize(random((product.n, product.k), "bfloat16").T, dtype, per="column", group_size=group_size)
    if variant == "offsets":
        b = ng.Quantized(b.values, b.scale, None, group_size, -b.scale * b.zero_point)
    packed, plain = ng.pack(b), b.dequantize().T.contiguous().bfloat16().T
    expected = a.float() @ plain.float()
    copies = [packed, *(ng.pack(b) for _ in range(COLD_BYTES // packed.nbytes))]
    ours = partial(ng.matmul, a_quantize="int8" if variant == "int8" else None)
    yield contender("numgemm", ours, a.float() if variant == "float32" else a, copies, expected)
    if "torch" in peers:
        yield contender("cuBLAS", torch().matmul, a, [plain, plain.clone()], expected)


def weights_case(group: str, form: tuple, m: int, k: int, n: int, target: float | None = None) -> Case:
    dtype, group_size, variant = form
    name = dtype + f" in groups of {group_size}" * bool(group_size)
    name += ", with offsets" if variant == "offsets" else f", {variant} a" * bool(variant)
    product = Product(m, k, n, "bfloat16")
    return case(group, f"{m} x {k} x {n}, {name}", product, partial(contenders, form), target=target)


CASES = [
    *(
        weights_case("gpu-quantized", form, m, k, n, few if m <= 16 else 0.9 if m <= 256 else 0.8)
        for form, few in ((INT4, 2.0), (INT8, 1.4))
        for k, n in ((4096, 14336), (14336, 4096))
        for m in (1, 16, 64, 128, 192, 256, 512, 2048)
    ),
    *(weights_case("gpu-formats", form, m, 4096, 14336) for form in OTHERS for m in (1, 16, 2048)),
    *(
        weights_case("gpu-few-rows", form, m, k, n, target)
        for form, target in ((INT4, 2.6), (INT8, 1.6))
        for k, n in ((3584, 18944), (18944, 3584), (4096, 4096))
        for m in (1, 12)
    ),
    *(
        weights_case("gpu-groups", form, m, 4096, 14336, target)
        for form, target in GROUPS
        for m in (128, 512, 2048)
    ),
]
