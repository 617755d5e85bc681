"""softmax and the norms, against PyTorch's."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import numgemm as ng
from benchmarks.harness.case import Case, Contender
from benchmarks.parts.data import agrees, as_tensor, random

ELEMENTS = {"512 kB": 2**17, "16 MB": 2**22}


def expected(name: str, x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    x = x.astype(np.float64)
    if name == "softmax":
        return np.exp(x) / np.exp(x).sum(-1, keepdims=True)
    centred = x - x.mean(-1, keepdims=True) * (name == "layer_norm")
    scaled = centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-6) * weight
    return scaled + weight * (name == "layer_norm")


def contenders(name: str, shape: tuple[int, int], dtype: str, peers: frozenset[str]) -> Iterator[Contender]:
    """PyTorch's norms take no `out`, so both allocate their results, and with PyTorch's allocator."""
    x, weight = random(shape, dtype), random(shape[1:], dtype, seed=1)
    count = {"softmax": 0, "rms_norm": 1, "layer_norm": 2}[name]
    options, right = {"eps": 1e-6} if count else {}, expected(name, x[-3:], weight)
    wrap = as_tensor if "torch" in peers else np.asarray
    ours = partial(getattr(ng, name), wrap(x), *[wrap(weight)] * count, **options)
    yield Contender("numgemm", ours, lambda: agrees(np.asarray(ours(out_dtype="float32")[-3:]), right))
    if "torch" in peers:
        import torch

        function, terms = getattr(torch.nn.functional, name), [as_tensor(weight)] * count
        theirs = partial(function, as_tensor(x), shape[1:] if count else -1, *terms, **options)
        yield Contender("PyTorch", theirs, lambda: agrees(theirs()[-3:].float().numpy(), right, 0.02))


def cases() -> Iterator[Case]:
    for name, target in (("softmax", 1.1), ("layer_norm", 1.0), ("rms_norm", 1.0)):
        shapes = [(n, place, "float32") for n in (64, 768, 32_000) for place in ELEMENTS]
        for n, place, dtype in [*shapes, (4096, "512 kB", "bfloat16"), (4, "512 kB", "float32")]:
            shape, label = (ELEMENTS[place] // n, n), f"{name}, {dtype} rows of {n}, {place}"
            traffic = 2 * ELEMENTS[place] * np.dtype(dtype).itemsize
            yield Case("rows", label, partial(contenders, name, shape, dtype), name, target, traffic=traffic)
        yield Case(
            "rows", f"{name}, one row of 4 million", partial(contenders, name, (1, 2**22), "float32"), name
        )


CASES = list(cases())
