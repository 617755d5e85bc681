"""Kinds of call that are easily slow on an NVIDIA GPU, beside PyTorch, by device time."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numgemm as ng
from benchmarks.cases.gpu.sweep import contenders
from benchmarks.parts.cuda import cuda_case, torch
from benchmarks.parts.draws import FUSED, Draw, Operand, ours, through_fuse

SIDE = 4096


def stack(side: int, dtype: str) -> Draw:
    operands = [Operand((2**24 // side**2, side, side), dtype)] * 2
    return Draw("", operands, ng.matmul, lambda a, b: a @ b)


def search(m: int, depth: int, n: int, k: int, dtype: str) -> Draw:
    operands = [Operand((m, depth), dtype), Operand((depth, n), dtype, "T")]
    return Draw(f"k = {k}", operands, lambda a, b: ng.top_k(a, b, k)[0], lambda a, b: (a @ b).topk(k)[0])


def fused(name: str, dtype: str, layouts: str) -> Draw:
    """The peer is compiled, and gives a C-ordered result as numgemm does."""
    function, compiled = FUSED[name], dict[Any, Callable]()

    def eager(x: Any, y: Any) -> Any:
        return function(torch(), x, y).contiguous()

    def theirs(x: Any, y: Any) -> Any:
        if x.itemsize == 8:
            return eager(x, y)
        if not compiled:
            torch().compiler.reset()
            compiled[0] = torch().compile(eager, dynamic=False)
        return compiled[0](x, y)

    operands = [Operand((SIDE, 2 * SIDE), dtype, layout) for layout in layouts]
    return Draw(name, operands, through_fuse(function), theirs)


def contraction(subscripts: str, dtype: str, *shapes: tuple[int, ...]) -> Draw:
    operands = [Operand(shape, dtype) for shape in shapes]
    return Draw(subscripts, operands, ours("einsum", subscripts), lambda *x: torch().einsum(subscripts, *x))


def attention(width: int, variant: str = "", items: int = 1, rows: int = 2048) -> Draw:
    """On 2048 keys. The peer is given a bfloat16 copy of an fp8 cache."""
    heads, narrow = 2048 // width, variant == "an fp8 cache"
    operands = [Operand((items, heads, n, width), "bfloat16") for n in (rows, 2048, 2048)]
    operands += [Operand((1, heads, 2048, 2048), "bfloat16")] * (variant == "a bias")

    def prepared(q: Any, *rest: Any) -> tuple[Any, ...]:
        fp8 = torch().float8_e4m3fn
        return q, *[x.copy_(x.to(fp8)).to(fp8) if narrow else x for x in rest]

    return Draw(
        variant,
        operands,
        lambda q, k, v, bias=None: ng.attention(q, k, v, mask=bias),
        lambda *x: torch().nn.functional.scaled_dot_product_attention(*x),
        prepared=prepared,
    )


def draws() -> Iterator[tuple[str, Draw, float | None]]:
    for dtype in ("bfloat16", "float32"):
        yield from (("stack", stack(side, dtype), 0.7) for side in (32, 48, 50, 64, 80, 99, 100))
        for sizes in [
            (1, 128, 10**6, 2048),
            (32, 128, 10**6, 100),
            (256, 128, 10**5, 1000),
            (2000, 64, 20_000, 500),
            (20_000, 128, 2048, 100),
        ]:
            yield "top_k", search(*sizes, dtype), 0.7
        for name, layouts in [
            ("axpby", "CC"),
            ("swiglu", "CC"),
            ("swiglu", "CT"),
            ("axpby", "TT"),
            ("column sums", "CC"),
            ("row peaks", "CT"),
        ]:
            yield "fuse", fused(name, dtype, layouts), 0.9
        yield "einsum", contraction("ij,ij->j", dtype, *[(SIDE, SIDE)] * 2), 0.9
    yield "einsum", contraction("ij,j->i", "complex64", (SIDE, SIDE), (SIDE,)), None
    for draw in (attention(512), attention(256), attention(128, "a bias"), attention(128, "an fp8 cache")):
        yield "attention", draw, None
    yield "attention", attention(128, "an fp8 cache", items=16, rows=1), None


CASES = [
    cuda_case("gpu-awkward", f"{name} {draw.title()}", partial(contenders, draw), series=name, target=target)
    for name, draw, target in draws()
]
