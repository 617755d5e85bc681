"""Seeded random programs, on arrays with random chunks, against NumPy. Small integers keep sums exact."""

import random

import numpy as np
import pytest

import numgemm as ng
from tests.api.test_dask import computed, da
from tests.harness import tiers

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SIZES = (1, 2, 4, 5, 6, 6)


def some_slice(rng):
    if rng.random() < 0.4:
        return ":"
    start, stop = (rng.choice(["", "", 0, 1, 2, -1, -2, 4]) for _ in range(2))
    return f"{start}:{stop}:{rng.choice([1, 1, 1, 2, -1, -2])}"


def some_index(rng, shape):
    return ", ".join(
        str(rng.randrange(-n, n)) if n and rng.random() < 0.15 else some_slice(rng) for n in shape
    )


def some_statement(rng, new, known):
    x, y = rng.choice([*known][-3:]), rng.choice([*known])
    shape = known[x].shape
    axis = rng.randrange(rank := len(shape))
    axes, keep = tuple(rng.sample(range(rank), rng.randint(1, rank))), rng.random() < 0.5
    expressions = [
        f"{x} {rng.choice('+-*')} {y}",
        f"np.maximum({x}, {y}) + scale",
        f"np.where({x} > 0, {y}, len({x}))",
        f"{x}[..., None] - {y}",
        f"{x} + np.arange({x}.shape[-1])",
        f"{x}[{some_index(rng, shape)}]",
        f"{x}.transpose({rng.sample(range(rank), rank)})",
        f"{x}.{rng.choice(['sum', 'max', 'min'])}({axes}, keepdims={keep})",
        f"{x} - {x}.max({axis}, keepdims=True)",
        f"{x}.{rng.choice(['argmax', 'argmin'])}({axis}, keepdims={keep}) * 1.0",
        f"np.rint({x}.var({axes}, keepdims={keep}) * {np.prod([shape[i] for i in axes]) ** 2})",
        f"{x}.cumsum({axis})",
        f"{x} @ {y}",
        f"{x}.T @ {x}",
        f"np.tensordot({x}, {y}, 2)",
        f"np.concatenate([{x}, {y}], {axis})",
        f"np.roll({x}, {rng.randint(-3, 3)}, {axis})",
        f"np.pad({x}, (1, 2), '{rng.choice(['constant', 'edge'])}')",
        f"{x}.reshape({rng.choice([(-1,), (2, -1), (-1, 3), shape[::-1], (shape[0], -1)])})",
        f"np.broadcast_to({x}, (2, *{x}.shape))",
        f"np.diagonal({x}, {rng.randint(-1, 1)})",
        f"np.lib.stride_tricks.sliding_window_view({x}, 2, {axis})",
    ]
    key, value = some_index(rng, shape), rng.choice([y, "scale", f"{new}[{some_index(rng, shape)}]"])
    start = rng.choice([f"{x} * 2", f"np.zeros_like({x})"])
    writes = [f"{new} = {start}; {new}[{key}] {op} {z}" for op in ("=", "+=") for z in (value, f"{x}[{key}]")]
    return rng.choice([f"{new} = {expression}" for expression in expressions] + writes)


def some_program(rng, arguments):
    known, lines = dict(arguments), []
    while len(lines) < 5:
        line = some_statement(rng, new := f"t{len(lines)}", known)
        try:
            exec(line, scope := {"np": np, "scale": 3.0, **known})
        except (ValueError, IndexError):
            continue
        found = scope[new]
        if 0 < found.ndim < 5 and found.size < 600 and (np.abs(found) < 10**4).all():
            if found.size or rng.random() < 0.1:
                known[new] = found
                lines.append(line)
    return "\n    ".join([f"def program({', '.join(arguments)}, scale):", *lines, "return t4, t3, t2.sum()"])


def some_chunks(rng, shape):
    cuts = [sorted(rng.choices(range(n + 1), k=rng.choice([0, 1, 1, 2]))) for n in shape]
    return tuple(tuple(np.diff([0, *own, n]).tolist()) for own, n in zip(cuts, shape, strict=True))


@pytest.mark.parametrize("seed", tiers(one_isa=range(12), exhaustive=range(12, 400)))
def test_random_programs(seed):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    m, n = rng.choice(SIZES[2:]), rng.choice(SIZES)
    shapes = {"a": (m, n), "b": rng.choice([(n,), (n, m), (m, 1)]), "c": rng.choice([(m, n), (2, m, n)])}
    arguments = {name: numbers.integers(-3, 4, shape).astype(float) for name, shape in shapes.items()}
    exec(source := some_program(rng, arguments), scope := {"np": np})
    print(source)
    fused, expected = ng.fuse(scope["program"]), scope["program"](**arguments, scale=3.0)
    for _ in range(2):
        lazy = {
            name: da.from_array(x, some_chunks(rng, x.shape)) if name == "c" or rng.random() < 0.7 else x
            for name, x in arguments.items()
        }
        for result, right in zip(fused(**lazy, scale=3.0), expected, strict=True):
            np.testing.assert_array_equal(computed(result), right, strict=True)
