"""The portable products on an NVIDIA GPU, which would otherwise choose its tensor cores."""

from collections.abc import Iterator
from functools import partial
from unittest import mock

import numpy as np

import numgemm as ng
from benchmarks.cases.gpu.portable import entries
from benchmarks.harness.case import Case, Contender
from benchmarks.parts.cuda import cuda_case, normal, torch
from numgemm.core.cache import forgetters
from numgemm.gpu.site import GpuSite

# Batch, M, K, N, and whether b is stored transposed.
PRODUCTS = {
    "4096^3": ((), 4096, 4096, 4096, False),
    "4097^3": ((), 4097, 4097, 4097, False),
    "1024^3": ((), 1024, 1024, 1024, False),
    "one token": ((), 1, 4096, 16384, True),
    "4 beams": ((), 4, 4096, 16384, False),
    "30 x 14336 x 4096": ((), 30, 14336, 4096, False),
    "2048 of 40 x 64 x 40": ((2048,), 40, 64, 40, False),
    "1,000,000 of 4^3": ((1_000_000,), 4, 4, 4, False),
}


def product(shape: tuple, peers: frozenset[str]) -> Iterator[Contender]:
    batch, m, k, n, transposed = shape
    a, b = normal(*batch, m, k), normal(*batch, n, k).mT if transposed else normal(*batch, k, n)
    torch().backends.cuda.matmul.allow_tf32 = False
    calls = {"numgemm": partial(ng.matmul, a, b), "cuBLAS": partial(torch().matmul, a, b)}
    ours, *others = entries(a.double() @ b.double(), a.dtype, calls, peers)
    # The first call chooses the kernel, and later ones repeat that choice.
    with mock.patch("numgemm.gpu.cuda.sites.CudaSite.families", GpuSite.families):
        for forget in forgetters:
            forget()
        ours.call()
    yield ours
    yield from others


def cases() -> Iterator[Case]:
    for name, shape in PRODUCTS.items():
        operations = 2 * int(np.prod((*shape[0], *shape[1:4])))
        target = 0.75 if name == "4096^3" else None
        yield cuda_case(
            "portable", f"float32 {name}", partial(product, shape), operations=operations, target=target
        )


CASES = list(cases())
