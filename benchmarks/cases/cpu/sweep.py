"""A hunt for slow shapes: `matmul` and `binary` on random sizes, layouts and types.

The variable SWEEP_SEED draws other cases. Every contender fills a C-ordered result.
"""

import math
import os
from collections.abc import Callable, Iterator
from functools import partial
from random import Random

import numpy as np

import numgemm as ng
from benchmarks.harness.case import Case, Contender
from benchmarks.parts.data import agrees, as_tensor, blank, product_check, random

Shape = tuple[int, ...]
Operand = tuple[Shape, str]  # with its layout

CASES_OF_EACH = 120
LAYOUTS = ["C", "C", "C", "C", "T", "T", "F", "padded", "stepped"]
OPS = {"add": ("add", "add"), "mul": ("multiply", "mul"), "max": ("maximum", "maximum")}  # NumPy's, PyTorch's


def laid_out(operand: Operand, dtype: str, seed: int) -> np.ndarray:
    shape, layout = operand
    if layout == "F":
        return random(shape[::-1], dtype, seed).T
    if layout == "T" and len(shape) > 1:
        return random((*shape[:-2], shape[-1], shape[-2]), dtype, seed).swapaxes(-1, -2)
    step, gap = 1 + (layout == "stepped"), 5 * (layout == "padded")
    return random((*shape[:-1], shape[-1] * step + gap), dtype, seed)[..., : shape[-1] * step : step]


def entered(
    ours: Callable, names: tuple[str, str], arrays: list[np.ndarray], check: Callable, peers: frozenset[str]
) -> Iterator[Contender]:
    """`arrays` are both operands and the result."""
    x, y, out = arrays

    def is_right() -> bool:
        verdict = check()
        out[...] = blank((), out.dtype)  # for the next contender
        return verdict

    yield Contender("numgemm", partial(ours, x, y, out=out), is_right)
    if "numpy" in peers:
        yield Contender("NumPy", partial(getattr(np, names[0]), x, y, out=out), is_right)
    if "torch" in peers:
        import torch

        call = partial(getattr(torch, names[1]), as_tensor(x), as_tensor(y), out=as_tensor(out))
        yield Contender("PyTorch", call, is_right)


def product(operands: list[Operand], dtype: str, peers: frozenset[str]) -> Iterator[Contender]:
    a, b = (laid_out(operand, dtype, seed) for seed, operand in enumerate(operands))
    out = blank((*a.shape[:-1], b.shape[-1]), dtype)
    return entered(ng.matmul, ("matmul", "matmul"), [a, b, out], product_check(a, b, out), peers)


def binary(op: str, operands: list[Operand], dtype: str, peers: frozenset[str]) -> Iterator[Contender]:
    x, y = (laid_out(operand, dtype, seed) for seed, operand in enumerate(operands))
    expected = getattr(np, OPS[op][0])(x, y)
    out = blank(expected.shape, dtype)
    return entered(partial(ng.binary, op), OPS[op], [x, y, out], partial(agrees, out, expected), peers)


def draw_sizes(draw: Random, count: int, fits: Callable[..., bool]) -> Shape:
    """Each is 1 to 5 a quarter of the time, and otherwise spread evenly over the orders of magnitude."""
    while True:
        sizes = [
            draw.randint(1, 5) if draw.random() < 0.25 else round(2 ** draw.uniform(2, 15))
            for _ in range(count)
        ]
        if fits(*sizes):
            return tuple(sizes)


def is_fair_product(m: int, k: int, n: int, items: int = 1) -> bool:
    return 1e5 <= items * m * k * n <= 2e8 and items * (m * k + k * n + m * n) <= 3e6


def label(number: int, op: str, dtype: str, operands: list[Operand]) -> str:
    described = ("x".join(map(str, shape)) + f" {layout}" for shape, layout in operands)
    return f"{number} {op} {dtype} {', '.join(described)}"


def cases(draw: Random) -> Iterator[Case]:
    for number in range(CASES_OF_EACH):
        m, k, n, *batch = draw_sizes(draw, draw.choice([3, 3, 4]), is_fair_product)
        dtype = draw.choice(["float32", "float32", "float64"])
        operands = [(shape, draw.choice(LAYOUTS)) for shape in ((*batch, m, k), (*batch, k, n))]
        name = label(number, "matmul", dtype, operands)
        yield Case("other-shapes", name, partial(product, operands, dtype), "matmul", 0.6)

        shape = draw_sizes(draw, draw.randint(2, 4), lambda *sizes: 3e4 <= math.prod(sizes) <= 2e6)
        other = shape if draw.random() < 0.4 else tuple(draw.choice([1, size]) for size in shape)
        dtype = draw.choice(["float32", "float32", "float64", "float16", "int32", "uint8"])
        op = "max" if dtype == "uint8" else draw.choice(list(OPS))  # the peers wrap where numgemm saturates
        operands = [(shape, draw.choice(LAYOUTS)), (other, draw.choice(LAYOUTS))]
        name = label(number, op, dtype, operands)
        yield Case("other-shapes", name, partial(binary, op, operands, dtype), "binary", 0.6)


CASES = list(cases(Random(int(os.environ.get("SWEEP_SEED", "0")))))
