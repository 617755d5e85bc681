"""Seeded random calls on many thread counts: `python -m tests.process.sweep ROUNDS [SEED]`.

A machine with few cores never divides work as a large one does, so this asks for up to 16 threads.
"""

import sys

import numpy as np

import numgemm as ng
from tests import oracle
from tests.backends import realize
from tests.operands import LAYOUTS, in_groups, place, random, reseed
from tests.specs import Packed

PAIRS = [("float32", "float32"), ("uint8", "int8"), ("float32", "uint4")]


def on_each_thread_count(choices, function):
    """The result, which must have the same bits each time."""
    results = []
    for count in (1, *choices.integers(2, 17, 2)):
        ng.set_num_threads(count)
        results.append(function())
        assert results[-1].tobytes() == results[0].tobytes(), f"other bits on {count} threads"
    return results[0]


def sizes(choices, work):
    """(batch, M, N, K) of any proportions, with about `work` as their product."""
    shares = choices.dirichlet([0.3, 1, 1, 1])
    return [int(min(work**share, 20_000)) for share in shares]


def product(choices):
    (a_type, b_type), (batch, m, n, k) = PAIRS[choices.integers(len(PAIRS))], sizes(choices, 3e7)
    if batch * max(m * n, m * k, n * k) > 2e6:
        return
    a_layout, b_layout = (choices.choice(["C", "C", "transposed", choices.choice(LAYOUTS)]) for _ in range(2))
    stacked = (batch,) * (b_type != "uint4" and choices.random() < 0.5)
    a, b = place(random((batch, m, k), a_type), a_layout), place(random((*stacked, k, n), b_type), b_layout)
    print(a_type, a.shape, a_layout, b_type, b.shape, b_layout, flush=True)
    if b_type == "uint4":
        b = in_groups(b, 32)
    pairs = [(a, b)] if stacked else [(a, b), (a, Packed(b))]
    for left, right in pairs + [(a[0], a[0].T)] * (a_type == "float32" and m < 1500):
        real = realize([left, right])
        oracle.matmul(left, right).check(on_each_thread_count(choices, lambda: ng.matmul(*real)))  # noqa: B023


def elementwise(choices):
    shape = sizes(choices, 6e5)
    x = place(random(shape), choices.choice(LAYOUTS))
    y = place(random([size if choices.random() < 0.6 else 1 for size in shape]), choices.choice(LAYOUTS))
    print(x.shape, x.strides, y.shape, y.strides, flush=True)
    np.testing.assert_array_equal(on_each_thread_count(choices, lambda: ng.binary("sub", x, y)), x - y)
    for per in ("tensor", "row", "column"):
        scale = on_each_thread_count(choices, lambda: ng.quantize(x, per=per).scale)  # noqa: B023
        oracle.quantization(x, "int8", per)[0].check(scale)


def sweep(rounds, seed=0):
    for turn in range(seed, seed + rounds):
        reseed(turn)
        (product if turn % 4 else elementwise)(np.random.default_rng(turn))


if __name__ == "__main__":
    sweep(*map(int, sys.argv[1:]))
