"""`binary` and `sum` on the CPU, on activations that fit in the last-level cache and on ones that do not."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import numgemm as ng
from benchmarks.harness.case import Case, Contender
from benchmarks.parts.data import agrees, blank, random
from peers import onednn

Shape = tuple[int, ...]

SHAPES = {"3 MB": (1, 256, 56, 56), "51 MB": (16, 256, 56, 56)}
CHECKED = np.s_[-1, ::15]

# Each works in place, which is the fastest way with NumPy.
ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0, out=x),
    "tanh": lambda x: np.tanh(x, out=x),
}


def contender(name: str, bind: Callable, shape: Shape, expected: np.ndarray) -> Contender:
    """`bind` takes the output and gives the call that fills it."""
    out = blank(shape, "float32")
    return Contender(name, bind(out), lambda: not np.isnan(out).any() and agrees(out[CHECKED], expected))


def addition(shape: Shape, y_shape: Shape, names: list[str], peers: frozenset[str]) -> Iterator[Contender]:
    x, y = random(shape, "float32"), random(y_shape, "float32", seed=1)
    expected = x[CHECKED].astype(np.float64) + y[CHECKED]
    for name in names:
        ACTIVATIONS[name](expected)

    def with_numpy(out: np.ndarray) -> None:
        np.add(x, y, out=out)
        for name in names:
            ACTIVATIONS[name](out)

    enter = partial(contender, shape=shape, expected=expected)
    yield enter("numgemm", lambda out: partial(ng.binary, "add", x, y, post_ops=names, out=out))
    if "numpy" in peers:
        yield enter("NumPy", lambda out: partial(with_numpy, out))
    if "onednn" in peers:
        yield enter("oneDNN", partial(onednn.binary, "add", x, y, post_ops=[*map(onednn.Eltwise, names)]))


def scaled_sum(shape: Shape, count: int, peers: frozenset[str]) -> Iterator[Contender]:
    arrays = [random(shape, "float32", seed) for seed in range(count)]
    scales = [1 / (index + 2) for index in range(count)]
    expected = np.tensordot(scales, [array[CHECKED] for array in arrays], axes=1)
    enter = partial(contender, shape=shape, expected=expected)
    yield enter("numgemm", lambda out: partial(ng.sum, arrays, scales, out=out))
    if "onednn" in peers:
        yield enter("oneDNN", partial(onednn.sum, arrays, scales))


def cases() -> Iterator[Case]:
    for size, shape in SHAPES.items():
        nbytes = 4 * math.prod(shape)
        for label, y_shape, names in [
            ("add", shape, []),
            ("add per channel", (1, shape[1], 1, 1), []),
            ("add and relu", shape, ["relu"]),
            ("add and tanh", shape, ["tanh"]),
        ]:
            contenders = partial(addition, shape, y_shape, names)
            traffic = 2 * nbytes + 4 * math.prod(y_shape)
            yield Case("elementwise", f"{label} {size}", contenders, "binary", target=0.95, traffic=traffic)
        for count in (3, 5, 8):
            contenders, traffic = partial(scaled_sum, shape, count), (count + 1) * nbytes
            yield Case(
                "elementwise", f"sum of {count} {size}", contenders, "sum", target=1.0, traffic=traffic
            )


CASES = list(cases())
