"""The examples' models on an NVIDIA GPU, on random weights. Generation's figures are for one token."""

import functools
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks.cases.cpu.generation import CACHED, CONTEXT, PROMPT, STEPS
from benchmarks.harness.case import Case, Contender
from benchmarks.parts.examples import example

TOKENS = list(range(100, 100 + PROMPT))


@functools.lru_cache(1)
def model_in(weights: str) -> Any:
    generate = example("generate")
    return generate.Model(generate.at_random(weights), CONTEXT, "cuda")


def generation(weights: str, job: str, peers: frozenset[str]) -> Iterator[Contender]:
    model = model_in(weights)
    tokens, cache = model.move(np.array(TOKENS)), model.new_cache()
    start, end, step = (0, PROMPT, PROMPT) if job == "prefill" else (CACHED, CACHED + STEPS, 1)

    def logits(first: int, last: int) -> np.ndarray:
        return model.logits(tokens[first:last], cache, first).get()[0]

    def call() -> np.ndarray:
        return [logits(at, at + step) for at in range(start, end, step)][-1]

    logits(0, end - 8)
    expected = logits(end - 8, end)
    yield Contender("numgemm", call, lambda: np.corrcoef(call(), expected)[0, 1] > 0.98, repeats=end - start)


def encoder(mode: str, peers: frozenset[str]) -> Iterator[Contender]:
    embed = example("embed")
    tensors, tokens = embed.random_tensors(), embed.as_bytes(embed.SENTENCES, 32)
    expected, call = embed.fused(tensors, mode, "cpu", *tokens)(), embed.fused(tensors, mode, "cuda", *tokens)
    yield Contender("numgemm", call, lambda: (call() * expected).sum(axis=1).min() > 0.999)


CASES = [
    Case("gpu-models", f"135M {weights}, {job}", partial(generation, weights, job), device="cuda")
    for weights in ("float32", "int8", "int4")
    for job in ("prefill", "decoding")
] + [
    Case("gpu-models", f"MiniLM {mode}, 32 x 32", partial(encoder, mode), device="cuda")
    for mode in ("float32", "bfloat16", "int8-weights", "int8")
]
