"""Fused functions on the CPU, on arrays that fit in the last-level cache and on ones that do not."""

import importlib
import importlib.util
import time
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import numgemm as ng
from benchmarks.harness.case import Case, Contender, Probe
from benchmarks.parts.data import agrees, random

SHAPES = {"1 MB": (256, 1024), "64 MB": (16384, 1024)}
CHECKED = np.s_[::97]
NUMEXPR_FACTOR = 3.0


def blend(xp: Any, x: Any, y: Any) -> Any:
    return 2 * x + 3 * y


def swiglu(xp: Any, x: Any, y: Any) -> Any:
    return x * y / (1 + xp.exp(-y))


def gelu(xp: Any, x: Any, y: Any) -> Any:
    return 0.5 * x * (1 + xp.tanh(0.7978846 * (x + 0.044715 * x**3))) + y


def huber(xp: Any, x: Any, y: Any) -> Any:
    return xp.where(abs(x - y) < 1, 0.5 * (x - y) ** 2, abs(x - y) - 0.5)


def gated_norm(xp: Any, x: Any, y: Any) -> Any:
    z = swiglu(xp, x, y)
    return z / xp.sqrt((z * z).mean(axis=-1, keepdims=True) + 1e-6)


# numexpr's spelling of each. Its float literals would be float64, so they are passed as float32.
EXPRESSIONS = {
    blend: "2 * x + 3 * y",
    swiglu: "x * y / (1 + exp(-y))",
    gelu: "half * x * (1 + tanh(a * (x + b * x**3))) + y",
    huber: "where(abs(x - y) < 1, half * (x - y) ** 2, abs(x - y) - half)",
    gated_norm: None,
}
CONSTANTS = {"half": np.float32(0.5), "a": np.float32(0.7978846), "b": np.float32(0.044715)}


def contenders(function: Callable, shape: tuple[int, int], peers: frozenset[str]) -> Iterator[Contender]:
    """Each makes a new result, as `torch.compile` must."""
    x, y = random(shape, "float32"), random(shape, "float32", seed=1)
    expected = function(np, x[CHECKED].astype(np.float64), y[CHECKED].astype(np.float64))

    def enter(name: str, call: Callable[[], Any], allowance: float = 1.0) -> Contender:
        return Contender(name, call, lambda: agrees(np.asarray(call())[CHECKED], expected), allowance)

    yield enter("numgemm", partial(ng.fuse(partial(function, np)), x, y))
    if "numpy" in peers and EXPRESSIONS[function] and importlib.util.find_spec("numexpr"):
        evaluate = importlib.import_module("numexpr").evaluate
        yield enter(
            "numexpr", partial(evaluate, EXPRESSIONS[function], CONSTANTS | {"x": x, "y": y}), NUMEXPR_FACTOR
        )
    if "torch" in peers:
        torch = importlib.import_module("torch")
        compiled = torch.compile(function, dynamic=False)
        yield enter("torch.compile", partial(compiled, torch, torch.from_numpy(x), torch.from_numpy(y)))


def small_call() -> float:
    call = partial(ng.fuse(partial(gated_norm, np)), *random((2, 4, 16), "float32"))
    return min(timeit.repeat(call, number=1000, repeat=5)) / 1000


def small_step() -> float:
    @ng.fuse
    def step(u: np.ndarray, rate: float) -> None:
        u[1:-1] += rate * (u[2:] - 2 * u[1:-1] + u[:-2])

    call = partial(step, np.linspace(1, 2, 64) ** 2, 0.25)
    return min(timeit.repeat(call, number=1000, repeat=5)) / 1000


def new_function() -> float:
    """A constant that no cached kernel has makes it new."""
    x, novelty = random((4, 16), "float32"), time.time() % 1
    ng.fuse(partial(gated_norm, np))(x, x)
    return timeit.timeit(partial(ng.fuse(lambda x: gated_norm(np, x, x) + novelty), x), number=1)


CASES: list[Case | Probe] = [
    Probe("fuse", "a small fused call", small_call, "seconds", 3e-6),
    Probe("fuse", "a small fused call that writes in place", small_step, "seconds", 3e-6),
    Probe("fuse", "compiling a fused function", new_function, "seconds", 1.0),
]
CASES += [
    Case(
        "fuse",
        f"{function.__name__} {size}",
        partial(contenders, function, shape),
        "fuse",
        target=1.0,
        traffic=3 * 4 * shape[0] * shape[1],
    )
    for size, shape in SHAPES.items()
    for function in EXPRESSIONS
]
