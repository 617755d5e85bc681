"""The cost of getting to a kernel: from Python, through a plan, and from inside ``@njit``."""

import itertools
import statistics
import time
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numba
import numpy as np

import numgemm as ng
from benchmarks.harness.case import Case, Contender, Probe
from benchmarks.parts.data import as_tensor, product_check
from benchmarks.parts.products import Product, ours


def from_python(product: Product, peers: frozenset[str]) -> Iterator[Contender]:
    yield ours(product)


def through_a_plan(product: Product, peers: frozenset[str]) -> Iterator[Contender]:
    (a, b), out = product.operands(), product.new_out()
    plan = ng.MatmulPlan(*(ng.TensorDesc(x.shape, x.dtype) for x in (a, b, out)))
    yield Contender("numgemm", partial(plan, a, b, out=out), product_check(a, b, out))


@numba.njit
def multiply_repeatedly(a: np.ndarray, b: np.ndarray, out: np.ndarray, repeats: int) -> None:
    for _ in range(repeats):
        ng.matmul(a, b, out=out)


def inside_njit(repeats: int, product: Product, peers: frozenset[str]) -> Iterator[Contender]:
    (a, b), out = product.operands(), product.new_out()
    call = partial(multiply_repeatedly, a, b, out, repeats)
    yield Contender("numgemm", call, product_check(a, b, out), repeats=repeats)


def njit_against_python(product: Product, peers: frozenset[str]) -> Iterator[Contender]:
    yield from inside_njit(1, product, peers)
    python = ours(product)

    def on_one_thread() -> None:
        threads = ng.get_num_threads()
        ng.set_num_threads(1)
        python.call()
        ng.set_num_threads(threads)

    yield Contender("Python call", on_one_thread, python.is_right)


def least_seconds(call: Callable[[], object]) -> float:
    call()
    return min(timeit.repeat(call, number=500, repeat=15)) / 500


def _small(*shape: int) -> np.ndarray:
    return np.ones(shape, np.float32)


def fused_layer(wrap: Callable[[np.ndarray], Any]) -> float:
    x, w, residual, bias = map(wrap, (*_small(3, 8, 8), _small(8)))
    return least_seconds(lambda: ng.matmul(x, w, bias=bias, post_ops=["gelu", ng.Binary("add", residual)]))


def changing_scale() -> float:
    (x, w), scales = _small(2, 8, 8), itertools.count(0.5)
    return least_seconds(lambda: ng.matmul(x, w, a_scale=next(scales)))


def quantizing() -> float:
    x = _small(8, 8)
    return least_seconds(lambda: ng.quantize(x, per="row"))


def through_gemm() -> float:
    a, b, c = _small(3, 64)
    return least_seconds(lambda: ng.gemm("N", "N", 8, 8, 8, a, 8, b, 8, c, 8, alpha=0.5, beta=0.5))


def new_size(call: Callable[[int], object]) -> float:
    """The median of what a first call takes more than a second, as a size grows by one."""
    extra = []
    for size in range(200, 600):
        start = time.perf_counter()
        call(size)
        middle = time.perf_counter()
        call(size)
        extra.append((middle - start) - (time.perf_counter() - middle))
    return statistics.median(extra)


def growing(heads: int) -> float:
    query, keys = _small(heads, 1, 64), _small(heads, 600, 64)
    return new_size(lambda size: ng.matmul(query, keys[:, :size].swapaxes(1, 2), a_scale=0.125))


def growing_layer() -> float:
    x, w, bias = _small(600, 16), _small(16, 40), _small(40)
    return new_size(lambda size: ng.matmul(x[:size], w, bias=bias, post_ops=["relu"]))


def growing_add() -> float:
    x = _small(600, 16)
    return new_size(lambda size: ng.binary("add", x[:size], x[0]))


def growing_contraction() -> float:
    x, w = _small(600, 16), _small(16, 40)
    return new_size(lambda size: ng.einsum("ij,jk->ki", x[:size], w))


def growing_function() -> float:
    x, normalise = _small(600), ng.fuse(lambda x: x / np.sqrt((x * x).mean(-1, keepdims=True)))
    return new_size(lambda size: normalise(x[:size]))


HOST_TIMES = [
    ("bias, gelu and a residual", partial(fused_layer, np.asarray), 5),
    ("the same on PyTorch's tensors", partial(fused_layer, as_tensor), 10),
    ("a Python scale that changes", changing_scale, 5),
    ("quantize", quantizing, 8),
    ("gemm with alpha and beta", through_gemm, 8),
    ("a new size: one head's scores", partial(growing, 1), 15),
    ("a new size: 12 heads' scores", partial(growing, 12), 15),
    ("a new size: a fused layer", growing_layer, 15),
    ("a new size: binary", growing_add, 15),
    ("a new size: einsum", growing_contraction, 15),
    ("a new size: a fused function", growing_function, 15),
]

CASES = [
    *(Probe("overhead", name, measure, "seconds", limit * 1e-6) for name, measure, limit in HOST_TIMES),
    Case("overhead", "8 x 8 through ng.matmul", partial(from_python, Product(8, 8, 8)), limit=6e-6),
    Case("overhead", "8 x 8 through a plan", partial(through_a_plan, Product(8, 8, 8)), limit=3e-6),
    Case("overhead", "4 x 4 inside @njit", partial(inside_njit, 1000, Product(4, 4, 4)), limit=0.2e-6),
    Case("overhead", "512 inside @njit", partial(njit_against_python, Product(512, 512, 512)), target=0.9),
]
