"""The matrix kernel beside cuBLAS, in device time. Hopper runs it only for 64-bit floats, unless it is held:

NUMGEMM_CUDA_CAPABILITY=8.0 python -m benchmarks gpu-matrix
"""

from collections.abc import Callable, Iterator
from functools import partial

import numgemm as ng
from benchmarks.cases.gpu.hopper import agrees, blank, case, operands
from benchmarks.harness.case import Contender
from benchmarks.parts.cuda import COLD_BYTES, captured, torch
from benchmarks.parts.products import Product

MOST_CALLS = 8

HELD = {
    "4096^3": (Product(4096, 4096, 4096, "bfloat16"), 0.55),
    "4095^3": (Product(4095, 4095, 4095, "bfloat16"), None),
    "1024^3": (Product(1024, 1024, 1024, "bfloat16"), None),
    "64 x 8192 x 64": (Product(64, 8192, 64, "bfloat16"), None),
    "256 x 65536 x 256": (Product(256, 65536, 256, "bfloat16"), None),
    **{
        f"{m} x 4096 x 14336, b in {order} order": (
            Product(m, 4096, 14336, "bfloat16", (), order == "F"),
            None,
        )
        for m in (1, 16, 64)
        for order in "CF"
    },
    **{f"int8 4096^3, b in {x} order": (Product(4096, 4096, 4096, "int8", (), x == "F"), None) for x in "CF"},
}
WIDE = {
    **{f"4096^3, b in {x} order": (Product(4096, 4096, 4096, "float64", (), x == "F"), 0.8) for x in "CF"},
    "4095^3": (Product(4095, 4095, 4095, "float64"), None),
    "1024^3": (Product(1024, 1024, 1024, "float64"), None),
    "complex128 2048^3": (Product(2048, 2048, 2048, "complex128"), None),
}


def replayed(product: Product, peers: frozenset[str]) -> Iterator[Contender]:
    """A graph repeats the call on copies of `b`, which keep large weights out of the cache."""
    a, b = operands(product)
    copies = [b.clone() for _ in range(min(COLD_BYTES // b.nbytes + 1, MOST_CALLS))]
    wide = torch().promote_types(a.dtype, torch().float64)
    expected = a.to(wide) @ b.to(wide)

    def contender(name: str, multiply: Callable) -> Contender:
        multiply(a, b, out=blank(expected, product.dtype))
        out = blank(expected, product.dtype)
        replay = captured(partial(multiply, a, out=out), copies)
        parts = [torch().view_as_real(x) if x.is_complex() else x for x in (out, expected)]
        return Contender(name, replay, partial(agrees, *parts), repeats=len(copies))

    yield contender("numgemm", ng.matmul)
    if "torch" in peers:
        yield contender("cuBLAS", torch()._int_mm if product.dtype == "int8" else torch().matmul)


CASES = [
    case(group, name, product, replayed, target=target)
    for group, table in {"gpu-matrix": HELD, "gpu-float64": WIDE}.items()
    for name, (product, target) in table.items()
]
