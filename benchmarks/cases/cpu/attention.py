"""`attention` on the CPU beside PyTorch's `scaled_dot_product_attention`, and the memory that it takes."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

import numgemm as ng
from benchmarks.cases.cpu.startup import PEAK, in_new_processes
from benchmarks.harness.case import Case, Contender, Probe
from benchmarks.parts.data import random


class Layer(NamedTuple):
    batch: int
    heads: int
    groups: int
    m: int
    n: int
    d: int
    causal: bool = False
    is_padded: bool = False  # if so, its sentences fill from half of the keys to all
    window: int = 0  # the keys that a causal row sees, if not all. The peer gets a mask


LAYERS = {
    "encoder 32 x 12 x 128 x 64": Layer(32, 12, 12, 128, 128, 64),
    "MiniLM 32 x 12 x 128 x 32, padded": Layer(32, 12, 12, 128, 128, 32, is_padded=True),
    "causal prefill 8 x 2048 x 64": Layer(1, 8, 8, 2048, 2048, 64, causal=True),
    "causal prefill 8 in 2 groups x 2048 x 128": Layer(1, 8, 2, 2048, 2048, 128, causal=True),
    "a window of 512 in 4 x 4096 x 64": Layer(1, 4, 4, 4096, 4096, 64, causal=True, window=512),
    "one row of 32 in 8 groups x 4096 x 128": Layer(1, 32, 8, 1, 4096, 128),
    "one row of 9 in 3 groups x 4096 x 64": Layer(1, 9, 3, 1, 4096, 64),
}


def contenders(layer: Layer, dtype: str, peers: frozenset[str]) -> Iterator[Contender]:
    batch, heads, groups, m, n, d, causal, is_padded, window = layer
    q = random((batch, heads, m, d), dtype)
    k, v = (random((batch, groups, n, d), dtype, seed) for seed in (1, 2))
    mask = np.arange(n) < np.linspace(n, n // 2, batch).reshape(-1, 1, 1, 1) if is_padded else None

    scores = k[-1, -1].astype(np.float64) @ q[-1, -1, -1].astype(np.float64) / d**0.5
    weights = np.exp(scores - scores.max()) * (mask[-1, 0, 0] if is_padded else 1)
    weights[:-window] = 0
    last_row = weights @ v[-1, -1].astype(np.float64) / weights.sum()

    def is_right(row: np.ndarray) -> bool:
        return abs(row - last_row).max() < abs(last_row).max() * (1e-4 if dtype == "float32" else 2e-2)

    ours = partial(
        ng.attention, q, k, v, mask=mask, causal=causal, window=(window - 1, 0) if window else None
    )
    yield Contender("numgemm", ours, lambda: is_right(ours()[-1, -1, -1].astype(np.float32)))
    if "torch" in peers:
        import torch

        if window:
            mask = np.tri(m, n, dtype=bool) & ~np.tri(m, n, -window, dtype=bool)
        theirs = partial(
            torch.nn.functional.scaled_dot_product_attention,
            *(torch.from_numpy(x.astype(np.float32)).to(getattr(torch, dtype)) for x in (q, k, v)),
            attn_mask=None if mask is None else torch.from_numpy(mask),
            is_causal=causal and not window,
            enable_gqa=heads != groups,
        )
        yield Contender("PyTorch", theirs, lambda: is_right(theirs()[-1, -1, -1].float().numpy()))


# As in `startup`, the operands raise the resident set above any earlier peak.
SCRATCH = f"""
{PEAK}
import numpy as np, numgemm as ng
ng.attention(*np.ones((3, 9, 9), np.float32))
q, k, v, out = np.ones((4, 1, 32_000, 64), np.float32)
before = peak()
ng.attention(q, k, v, causal=True, out=out)
print(peak() - before)
"""


def cases() -> Iterator[Case | Probe]:
    for dtype in ("float32", "bfloat16"):
        for name, x in LAYERS.items():
            pairs = x.batch * x.heads * x.m * x.n * (2 if x.causal else 3 if x.is_padded else 4) // 4
            pairs = x.batch * x.heads * x.m * x.window or pairs
            elements = 2 * x.batch * (x.heads * x.m + x.groups * x.n) * x.d
            yield Case(
                "attention",
                f"{name} {dtype}",
                partial(contenders, x, dtype),
                dtype,
                target=1.2,
                operations=4 * pairs * x.d,
                traffic=elements * (4 if dtype == "float32" else 2),
                peak_dtype=dtype,
            )
    yield Case(
        "attention", "a small call", partial(contenders, Layer(1, 2, 2, 4, 8, 16), "float32"), limit=6e-6
    )
    yield Probe("memory", "attention at 32,000 tokens", partial(in_new_processes, SCRATCH), "bytes", 64e6)


CASES = list(cases())
