"""The examples' models on an NVIDIA GPU, on random weights. Generation's figures are for one token."""

import functools
from collections.abc import Callable, Iterator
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


def replayed(model: Any) -> Callable[[], Any]:
    """One step at a fixed position, which is all that a graph of this model can hold."""
    embedding = model.xp.asarray(model.embeddings.take(TOKENS[CACHED : CACHED + 1]))
    x = embedding.copy()
    with model.xp.cuda.Stream() as stream:
        stream.begin_capture()
        x[...] = embedding
        logits = model.logits(model.transform(x, CACHED)[-1])
        graph = stream.end_capture()

    def step(*kept_alive: Any) -> Any:
        graph.launch()
        return logits

    return partial(step, x, embedding)


def generation(weights: str, job: str, peers: frozenset[str]) -> Iterator[Contender]:
    model = model_in(weights)
    start, end = {"prefill": (0, PROMPT), "decoding": (CACHED, CACHED + STEPS)}.get(job, (CACHED, CACHED + 1))

    def logits(first: int, last: int) -> Any:
        return model.logits(model(TOKENS[first:last], first)[-1])

    logits(0, end - 8)
    expected = logits(end - 8, end).get()
    if job == "prefill":
        steps = [partial(logits, start, end)]
    elif job == "decoding":
        steps = [partial(logits, at, at + 1) for at in range(start, end)]
    else:
        logits(start, end)  # which loads the kernels
        steps = [replayed(model)]

    def call() -> np.ndarray:
        return [step().get() for step in steps][-1]

    yield Contender("numgemm", call, lambda: np.corrcoef(call(), expected)[0, 1] > 0.98, repeats=end - start)


def encoder(mode: str, peers: frozenset[str]) -> Iterator[Contender]:
    embed = example("embed")
    tensors, tokens = embed.random_tensors(), embed.as_bytes(embed.SENTENCES, 32)
    expected, call = embed.fused(tensors, mode, "cpu", *tokens)(), embed.fused(tensors, mode, "cuda", *tokens)
    yield Contender("numgemm", call, lambda: (call() * expected).sum(axis=1).min() > 0.999)


CASES = [
    Case("gpu-models", f"135M {weights}, {job}", partial(generation, weights, job), device="cuda")
    for weights in ("float32", "int8", "int4")
    for job in ("prefill", "decoding", "a step from a graph")
] + [
    Case("gpu-models", f"MiniLM {mode}, 32 x 32", partial(encoder, mode), device="cuda")
    for mode in ("float32", "bfloat16", "int8-weights", "int8")
]
