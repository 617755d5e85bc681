"""The plain loops of `numgemm.reference`, which are the baseline, beside the tuned kernels."""

import importlib
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType

from benchmarks.harness.case import Case, Contender
from benchmarks.parts.data import agrees, blank, product_check, random

SIDE, ELEMENTS = 256, 2**20


def gemm(module: ModuleType) -> Contender:
    a, b, c = (
        random((SIDE, SIDE), "float32"),
        random((SIDE, SIDE), "float32", 1),
        blank((SIDE, SIDE), "float32"),
    )
    call = partial(module.gemm, "N", "N", SIDE, SIDE, SIDE, a.ravel(), SIDE, b.ravel(), SIDE, c.ravel(), SIDE)
    return Contender(module.__name__, call, product_check(a, b, c))


def binary(module: ModuleType) -> Contender:
    x, y = random((ELEMENTS // SIDE, SIDE), "float32"), random((SIDE,), "float32", 1)
    call = partial(module.binary, "add", x, y, post_ops=["relu"], out=(out := blank(x.shape, "float32")))
    return Contender(module.__name__, call, lambda: agrees(out, (x + y).clip(0)))


def total(module: ModuleType) -> Contender:
    x, y, out = (
        random((ELEMENTS,), "float32"),
        random((ELEMENTS,), "float32", 1),
        blank((ELEMENTS,), "float32"),
    )
    return Contender(
        module.__name__, partial(module.sum, [x, y], [2, 3], out=out), lambda: agrees(out, 2 * x + 3 * y)
    )


def contenders(make: Callable, modules: tuple[str, ...], peers: frozenset[str]) -> Iterator[Contender]:
    return (make(importlib.import_module(name)) for name in modules)


CALLS = {f"gemm {SIDE} float32": gemm, "binary with a row and relu": binary, "sum of 2": total}
KERNELS = {"tuned": ("numgemm", "numgemm.reference"), "plain loops": ("numgemm.reference",)}

CASES = [
    Case("reference", f"{name}, {label}", partial(contenders, make, modules))
    for name, make in CALLS.items()
    for label, modules in KERNELS.items()
]
