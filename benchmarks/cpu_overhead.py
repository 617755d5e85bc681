"""The cost of getting to a kernel: from Python, through a plan, and from inside ``@njit``."""

from collections.abc import Iterator
from functools import partial

import numba
import numpy as np

import numgemm as ng
from numgemm.cpu.runtime import thread_count

from .case import Case, Contender
from .data import product_check
from .products import Product, ours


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
        with thread_count.one_thread():
            python.call()

    yield Contender("Python call", on_one_thread, python.is_right)


CASES = [
    Case("overhead", "8 x 8 through ng.matmul", partial(from_python, Product(8, 8, 8)), limit=6e-6),
    Case("overhead", "8 x 8 through a plan", partial(through_a_plan, Product(8, 8, 8)), limit=3e-6),
    Case("overhead", "4 x 4 inside @njit", partial(inside_njit, 1000, Product(4, 4, 4)), limit=0.2e-6),
    Case("overhead", "512 inside @njit", partial(njit_against_python, Product(512, 512, 512)), target=0.9),
]
