"""top_k on an NVIDIA GPU, beside PyTorch's product and `topk`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numgemm as ng
from benchmarks.harness.case import Contender
from benchmarks.parts.cuda import cuda_case, normal, torch

MILLION = 1_000_000
MOST_SCORES = 2**30  # that PyTorch stores at once
CHECKED_ROWS = 32

# M, K, N and k, and the types.
SEARCHES = {
    (4096, 128, MILLION, 10): ("bfloat16", "float16", "int8", "float32"),
    (4096, 128, MILLION, 1): ("bfloat16",),
    (4096, 128, MILLION, 100): ("bfloat16",),
    **{(m, 128, MILLION, k): ("bfloat16", "float32") for m in (1, 32) for k in (10, 100)},
    **{(1000, 384, 100_000, k): ("bfloat16", "float32") for k in (10, 100)},
    (1024, 4096, 50_000, 10): ("bfloat16",),
    (MILLION, 64, 256, 1): ("bfloat16", "float32"),
}


def search(sizes: tuple, dtype: str, peers: frozenset[str]) -> Iterator[Contender]:
    m, depth, n, k = sizes
    a, table = ((20 * normal(lines, depth)).to(getattr(torch(), dtype)) for lines in (m, n))
    expected = (a[:CHECKED_ROWS].double() @ table.double().T).topk(k).values
    product = torch()._int_mm if dtype == "int8" else torch().matmul

    def theirs() -> Any:
        return [product(rows, table.T).topk(k) for rows in a.split(MOST_SCORES // n)][0]

    def contender(name: str, call: Callable) -> Contender:
        def is_right() -> bool:
            return torch().allclose(call()[0][:CHECKED_ROWS].double(), expected, rtol=2**-7)

        return Contender(name, call, is_right)

    yield contender("numgemm", partial(ng.top_k, a, table.T, k))
    if "torch" in peers:
        yield contender("PyTorch", theirs)


CASES = [
    cuda_case(
        "gpu-top-k",
        "{} x {} x {}, k = {}, {}".format(*sizes, dtype),
        partial(search, sizes, dtype),
        target=4 if sizes == (4096, 128, MILLION, 10) and dtype != "float32" else None,
    )
    for sizes, dtypes in SEARCHES.items()
    for dtype in dtypes
]
