"""einsum and complex products, against NumPy and PyTorch. Every result is C-ordered."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import numgemm as ng
from benchmarks.harness.case import Case, Contender
from benchmarks.parts.data import as_tensor, random

# The subscripts, the usual size of an axis, and those that differ.
CONTRACTIONS = [
    ("ijk,jr->irk", 160, {"r": 32}),
    ("ijk,kr->ijr", 160, {"r": 32}),
    ("pqrs,qj->pjrs", 40, {}),
    ("aebf,dfce->abcd", 24, {}),
    ("bhid,bhjd->bhij", 128, {"b": 4, "h": 8, "d": 64}),
    ("ijk,jr,kr->ir", 160, {"r": 32}),
    ("ijk,ia,jb,kc->abc", 128, dict.fromkeys("abc", 24)),
]


def checked(name: str, call: Callable[[], object], expected: np.ndarray) -> Contender:
    bound = 1000 * np.finfo(expected.dtype).eps * np.abs(expected).max()
    return Contender(name, call, lambda: bool(np.abs(np.asarray(call()) - expected).max() <= bound))


def contraction(subscripts: str, shapes: list[tuple[int, ...]], peers: frozenset[str]) -> Iterator[Contender]:
    operands = [random(shape, "float32", seed) for seed, shape in enumerate(shapes)]
    einsum = partial(np.einsum, subscripts, *operands, optimize=True)
    expected = einsum()
    yield checked("numgemm", partial(ng.einsum, subscripts, *operands), expected)
    if "numpy" in peers:
        yield checked("NumPy", lambda: np.ascontiguousarray(einsum()), expected)
    if "torch" in peers:
        import torch

        tensors = list(map(as_tensor, operands))
        yield checked("PyTorch", lambda: torch.einsum(subscripts, *tensors).contiguous(), expected)


def complex_square(dtype: str, peers: frozenset[str]) -> Iterator[Contender]:
    a, b = (random((1024, 2048), np.finfo(dtype).dtype.name, seed).view(dtype) for seed in (0, 1))
    expected = a @ b
    yield checked("numgemm", partial(ng.matmul, a, b), expected)
    if "numpy" in peers:
        yield checked("NumPy", partial(np.matmul, a, b), expected)
    if "torch" in peers:
        yield checked("PyTorch", partial(as_tensor(a).matmul, as_tensor(b)), expected)


def cases() -> Iterator[Case]:
    for subscripts, usual, sizes in CONTRACTIONS:
        shapes = [tuple(sizes.get(x, usual) for x in term) for term in subscripts.split("->")[0].split(",")]
        yield Case("contractions", subscripts, partial(contraction, subscripts, shapes), "einsum", 0.9)
    for dtype in ("complex64", "complex128"):
        yield Case("contractions", f"{dtype} 1024^3", partial(complex_square, dtype), "complex", 0.9)


CASES = list(cases())
