"""Exact nearest-neighbour search with `top_k`, against flat indexes and against products in blocks."""

import importlib.util
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import numgemm as ng
from benchmarks.cases.cpu.startup import in_new_processes
from benchmarks.harness.case import Case, Contender, Probe
from benchmarks.parts.data import agrees, as_tensor, product_check, random

# Of the peers' scores, at once. Much smaller blocks repeat too much, and larger ones leave the caches.
BLOCK_BYTES = 16 << 20
CACHED_COLUMNS = 1000

# What the peak of the resident set gains, on a table that is far larger than anything before it.
SCRATCH = """
import numpy as np, numgemm as ng
def peak():
    return 1024 * int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])
queries = np.ones((96, 8), np.float32)
ng.top_k(queries, np.ones((1000, 8), np.float32).T, 10)
table = np.ones((10_000_000, 8), np.float32)
before = peak()
assert (ng.top_k(queries, table.T, 10)[0] == 8).all()
print(peak() - before)
"""


class Search(NamedTuple):
    """`m` queries and a table of `n` rows, each of `depth` elements."""

    m: int
    depth: int
    n: int
    k: int
    dtype: str = "float32"
    is_euclidean: bool = False

    def operands(self) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """The queries, the table and the bias."""
        queries, table = random((self.m, self.depth), self.dtype), random((self.n, self.depth), self.dtype, 1)
        return queries, table, -0.5 * np.einsum("nk,nk->n", table, table) if self.is_euclidean else None

    def contender(self, name: str, call: Callable[[], Any]) -> Contender:
        """The call gives values and indices."""

        def is_right() -> bool:
            (queries, table, bias), rows = (
                self.operands(),
                np.linspace(0, self.m - 1, min(self.m, 8), dtype=int),
            )
            scores = np.einsum("mk,nk->mn", queries[rows], table, dtype=np.float64) + (
                0 if bias is None else bias
            )
            found = np.take_along_axis(scores, np.asarray(call()[1])[rows], 1)
            return agrees(found, -np.sort(-scores)[:, : self.k], 1e-5 * abs(scores).max())

        return Contender(name, call, is_right)

    def case(
        self, contenders: Callable[..., Iterator[Contender]], target: float | None, note: str = ""
    ) -> Case:
        name = f"top {self.k} of {self.m} x {self.depth} x {self.n} {self.dtype}{note}"
        operations, traffic = 2 * self.m * self.depth * self.n, (self.m + self.n) * self.depth
        return Case(
            "search", name, partial(contenders, self), target=target, operations=operations,
            traffic=traffic * np.dtype(self.dtype).itemsize, peak_dtype=self.dtype,
        )  # fmt: skip


def ours(search: Search) -> Contender:
    queries, table, bias = search.operands()
    return search.contender("numgemm", partial(ng.top_k, queries, table.T, search.k, bias=bias))


def in_blocks(search: Search, multiply: Callable[[np.ndarray, np.ndarray], Any]) -> tuple[Any, Any]:
    """`torch.topk` of each block of scores, and then of the blocks' best."""
    import torch

    (queries, table, bias), k = search.operands(), search.k
    height = min(search.m, max(1024, BLOCK_BYTES // 4 // search.n))
    width, results = BLOCK_BYTES // 4 // height, []
    for i in range(0, search.m, height):
        values, indices = [], []
        for j in range(0, search.n, width):
            scores = torch.as_tensor(multiply(queries[i : i + height], table[j : j + width]))
            if bias is not None:
                scores += as_tensor(bias[j : j + width])
            best = scores.max(1, keepdim=True) if k == 1 else scores.topk(min(k, scores.shape[1]))
            values.append(best.values)
            indices.append(best.indices + j)
        best = torch.cat(values, 1).topk(k)
        results.append((best.values, torch.cat(indices, 1).gather(1, best.indices)))
    return tuple(map(torch.cat, zip(*results, strict=True)))


def against_peers(search: Search, peers: frozenset[str]) -> Iterator[Contender]:
    yield ours(search)
    queries, table, _ = search.operands()
    if peers and importlib.util.find_spec("faiss"):
        import faiss

        faiss.omp_set_num_threads(ng.get_num_threads())
        # Its flat index is quicker than its 8-bit one, and holds such integers exactly.
        index = (faiss.IndexFlatL2 if search.is_euclidean else faiss.IndexFlatIP)(search.depth)
        index.add(table.astype(np.float32))
        yield search.contender("faiss", partial(index.search, queries.astype(np.float32), search.k))
    if "torch" in peers:
        import torch

        product = torch._int_mm if search.dtype == "int8" else torch.mm
        multiply = lambda x, y: product(as_tensor(x), as_tensor(y).T)  # noqa: E731
        yield search.contender("PyTorch in blocks", partial(in_blocks, search, multiply))
    if {"numpy", "torch"} <= peers and search.dtype == "float32":
        yield search.contender("NumPy in blocks", partial(in_blocks, search, lambda x, y: x @ y.T))


def against_the_product(search: Search, peers: frozenset[str]) -> Iterator[Contender]:
    """As many products, on a stretch of the table that stays in the caches with its scores."""
    yield ours(search)
    queries, table, _ = search.operands()
    out = ng.matmul(queries, b := table[:CACHED_COLUMNS].T)

    def products() -> None:
        for _ in range(search.n // CACHED_COLUMNS):
            ng.matmul(queries, b, out=out)

    yield Contender("matmul in cache", products, product_check(queries, b, out))


def small_call() -> float:
    a, b = random((2, 8, 8), "float32")
    ng.top_k(a, b, 2)
    return min(timeit.repeat(lambda: ng.top_k(a, b, 2), number=500, repeat=15)) / 500


NEIGHBOURS = [Search(1000, 384, 100_000, 10, dtype) for dtype in ("float32", "int8")]
CASES = [
    *(search.case(against_peers, 1.5) for search in NEIGHBOURS),
    *(search.case(against_the_product, 0.8, ", against the product alone") for search in NEIGHBOURS),
    Search(200_000, 32, 256, 1, is_euclidean=True).case(against_peers, 1.5, " (k-means)"),
    Search(1, 384, 100_000, 10).case(against_peers, None),
    Search(200, 128, 50_000, 1000).case(against_peers, None),
    Probe("search", "a small top_k", small_call, "seconds", 6e-6),
    Probe("memory", "top_k on 10 million columns", partial(in_new_processes, SCRATCH), "bytes", 64e6),
]
