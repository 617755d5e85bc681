"""A hunt for slow cases: every function on random sizes, layouts and types, beside NumPy and PyTorch."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness.case import Case, Contender
from benchmarks.parts.data import as_tensor, blank, random
from benchmarks.parts.draws import Draw, Operand, Scale, draws, matcher

SCALE = Scale((1e5, 2e8), (3e4, 2e6), 15, ("float32", "float32", "float64"), ("float16", "int32", "uint8"))


def laid_out(x: Operand, seed: int) -> np.ndarray:
    if x.dtype == "complex64":
        return x.view_of(random((*x.stored_shape(), 2), "float32", seed).view(x.dtype)[..., 0])
    return x.view_of(random(x.stored_shape(), x.dtype, seed))


def contenders(draw: Draw, peers: frozenset[str]) -> Iterator[Contender]:
    arrays = [laid_out(x, seed) for seed, x in enumerate(draw.operands)]
    tensors = [*map(as_tensor, arrays)]
    matches, out = matcher(draw, tensors), draw.out and blank(draw.out, arrays[0].dtype)

    def contender(name: str, function: Callable, operands: Any, target: Any) -> Contender:
        call = partial(function, *operands, **({"out": target} if draw.out else {}))

        def is_right() -> bool:
            if draw.out:
                out[...] = blank((), out.dtype)
            return matches(as_tensor(np.asarray(call())))

        return Contender(name, call, is_right)

    yield contender("numgemm", draw.ours, draw.prepared(*arrays), out)
    if "numpy" in peers and draw.numpy:
        yield contender("NumPy", draw.numpy, arrays, out)
    if "torch" in peers:
        yield contender("PyTorch", draw.torch, tensors, draw.out and as_tensor(out))


CASES = [
    Case("other-shapes", title, partial(contenders, x), name, 0.6) for name, title, x in draws(SCALE, 12)
]
