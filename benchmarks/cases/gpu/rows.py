"""Work over rows, and attention, on an NVIDIA GPU, beside PyTorch."""

import importlib
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numgemm as ng
from benchmarks.cases.gpu.portable import ELEMENTS, host_seconds
from benchmarks.harness.case import Case, Contender, Probe
from benchmarks.parts.cuda import COLD_BYTES, captured, cuda_case, normal, torch

LENGTHS = (64, 256, 1024, 4096, 32_000)
# Batch, heads, groups, M, N and D, and whether it is causal.
ATTENTIONS = {
    "an encoder batch": (32, 12, 12, 512, 512, 64, False),
    "causal prefill of 2048": (1, 32, 8, 2048, 2048, 128, True),
    "causal prefill of 4 x 2048": (4, 32, 32, 2048, 2048, 128, True),
    "one row against 4096 keys": (16, 32, 8, 1, 4096, 128, False),
}
DECODINGS = {
    f"{batch} x {groups} groups of {n} keys": (batch, 32, groups, 1, n, 128, False)
    for batch, groups in [(1, 8), (1, 32), (16, 8)]
    for n in (1000, 4096, 32_000)
    if batch == 1 or n == 1000
}
# Groups of the 32 heads, and D. Each row sees the last `WINDOW` of `TOKENS` keys.
WINDOWS = {"8 groups": (8, 128), "32 groups": (32, 128), "8 groups, 64 wide": (8, 64)}
WINDOW, TOKENS, SOFTCAP = 1024, 8192, 50.0


def pair(expected: Any, ours: Callable, theirs: Callable, peers: frozenset[str]) -> Iterator[Contender]:
    """Both make a new result, since PyTorch's functions take no `out`."""

    def is_right(call: Callable) -> bool:
        result = call()
        tolerance = max(torch().finfo(result.dtype).eps, 1e-5) * 2 * expected.abs().max()
        return bool((result - expected).abs().max() <= tolerance)

    yield Contender("numgemm", ours, partial(is_right, ours))
    if "torch" in peers:
        yield Contender("PyTorch", theirs, partial(is_right, theirs))


def rows(name: str, dtype: str, length: int, peers: frozenset[str]) -> Iterator[Contender]:
    x, function = normal(ELEMENTS // length, length, dtype=dtype), getattr(torch().nn.functional, name)
    terms = [normal(length, dtype=dtype) for _ in range(["softmax", "rms_norm", "layer_norm"].index(name))]
    axis, options = ((length,), {"eps": 1e-5}) if terms else (-1, {})
    expected = function(x.float(), axis, *[term.float() for term in terms], **options)
    ours, theirs = (
        partial(getattr(ng, name), x, *terms, **options),
        partial(function, x, axis, *terms, **options),
    )
    return pair(expected, ours, theirs, peers)


def softmax(shape: tuple[int, ...], axis: int, peers: frozenset[str]) -> Iterator[Contender]:
    x = normal(*shape)
    return pair(x.double().softmax(axis), partial(ng.softmax, x, axis), partial(x.softmax, axis), peers)


def attention(sizes: tuple, dtype: str, peers: frozenset[str]) -> Iterator[Contender]:
    """Device time: a graph replays the call on enough copies of the keys to keep them out of the cache."""
    batch, heads, groups, m, n, d, causal = sizes
    q, first = normal(batch, heads, m, d, dtype=dtype), normal(2, batch, groups, n, d, dtype=dtype)
    caches = [first, *[first.clone() for _ in range(COLD_BYTES // first.nbytes)]]
    ours = partial(ng.attention, causal=causal)
    theirs = partial(
        torch().nn.functional.scaled_dot_product_attention, is_causal=causal, enable_gqa=heads != groups
    )

    def replayed(function: Callable) -> Callable:
        function(q, *first)
        return captured(lambda cache: function(q, *cache), caches)

    expected = torch().stack(
        [theirs(x.double(), k.double(), v.double()) for x, k, v in zip(q, *first, strict=True)]
    )
    for contender in pair(expected, replayed(ours), replayed(theirs), peers):
        yield replace(contender, repeats=len(caches))


def windowed(groups: int, d: int, form: str, peers: frozenset[str]) -> Iterator[Contender]:
    """The peer is compiled `flex_attention`, whose block mask is made beforehand."""
    flex = importlib.import_module("torch.nn.attention.flex_attention")
    q, (k, v) = normal(1, 32, TOKENS, d, dtype="bfloat16"), normal(2, 1, groups, TOKENS, d, dtype="bfloat16")

    def sees(batch: Any, head: Any, row: Any, key: Any) -> Any:
        return (key <= row) & (row - key < WINDOW)

    def capped(score: Any, *place: Any) -> Any:
        return SOFTCAP * (score / SOFTCAP).tanh() if form == "capped" else score

    places = torch().arange(TOKENS, device="cuda")
    mask = sees(0, 0, places[:, None], places)
    options = {"mask": mask} if form == "as a mask" else {"window": (WINDOW - 1, 0)}
    ours = partial(ng.attention, q, k, v, **options, softcap=SOFTCAP if form == "capped" else None)
    theirs = partial(
        torch().compile(flex.flex_attention, dynamic=False),
        q,
        k,
        v,
        score_mod=capped if form == "capped" else None,
        block_mask=flex.create_block_mask(sees, None, None, TOKENS, TOKENS, device="cuda"),
        enable_gqa=groups != 32,
    )

    def head(index: int) -> Any:
        keys, values = (x[0, index * groups // 32].float() for x in (k, v))
        scores = capped(q[0, index].float() @ keys.T / d**0.5)
        return scores.masked_fill(~mask, -torch().inf).softmax(-1) @ values

    return pair(torch().stack([*map(head, range(32))]), ours, theirs, peers)


def growing_cache_seconds() -> float:
    """Each call has a length that none had before."""
    q, (k, v) = normal(32, 1, 128, dtype="bfloat16"), normal(2, 8, 2200, 128, dtype="bfloat16")
    views, samples = [(k[:, :n], v[:, :n]) for n in range(2000, 2200)], []
    for cache in views:
        start = time.perf_counter()
        ng.attention(q, *cache)
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def cases() -> Iterator[Case | Probe]:
    for dtype, itemsize in (("float32", 4), ("bfloat16", 2)):
        for name in ("softmax", "layer_norm", "rms_norm"):
            for n in LENGTHS:
                details = {"series": name, "traffic": 2 * itemsize * ELEMENTS, "target": 0.95}
                yield cuda_case("gpu-rows", f"{name} {dtype} {n}", partial(rows, name, dtype, n), **details)
        for name, sizes in ATTENTIONS.items():
            yield cuda_case("gpu-attention", f"{name}, {dtype}", partial(attention, sizes, dtype))
    for name, sizes in DECODINGS.items():
        yield cuda_case(
            "gpu-attention", f"decoding, {name}", partial(attention, sizes, "bfloat16"), target=0.8
        )
    for name, sizes in WINDOWS.items():
        for form in ("plain", "as a mask", "capped"):
            yield cuda_case(
                "gpu-attention",
                f"a window of {WINDOW}, {name}, {form}",
                partial(windowed, *sizes, form),
                target=0.8 if form == "plain" else None,
            )
    for name, (shape, axis) in {
        "one row": ((ELEMENTS,), -1),
        "rows of 197": ((ELEMENTS // 197, 197), -1),
        "axis 0 of 8192 x 8192": ((8192, 8192), 0),
    }.items():
        yield cuda_case("gpu-rows", f"softmax, {name}", partial(softmax, shape, axis), traffic=8 * ELEMENTS)
    for name, call in {
        "softmax": lambda x: ng.softmax(x),
        "layer_norm": lambda x: ng.layer_norm(x, x, x),
        "attention": lambda x: ng.attention(x, x, x),
    }.items():
        yield Probe(
            "gpu-host", f"a warm {name}", partial(host_seconds, call), "seconds", 30e-6, device="cuda"
        )
    yield Probe(
        "gpu-host", "attention, a new length", growing_cache_seconds, "seconds", 300e-6, device="cuda"
    )


CASES = list(cases())
