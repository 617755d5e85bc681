"""The encoder of examples/embed.py on 32 sentences of 32 tokens, with random weights of MiniLM's shapes."""

import runpy
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from . import machine
from .case import Case, Contender
from .data import random

SENTENCES, TOKENS, WIDTH, DEPTH = 32, 32, 384, 6


def encoders(mode: str, peers: frozenset[str]) -> Iterator[Contender]:
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "encoder.py"))

    def layer(seed: int) -> tuple:
        shapes = [
            (WIDTH, 3 * WIDTH),
            (WIDTH, WIDTH),
            (WIDTH, 4 * WIDTH),
            (4 * WIDTH, WIDTH),
            (WIDTH,),
            (WIDTH,),
        ]
        weights = [random(shape, "float32", seed) / 16 + (len(shape) == 1) for shape in shapes]
        return example["Layer"](
            *(example["Affine"](w, random(w.shape[-1:], "float32") / 16) for w in weights)
        )

    layers = [layer(seed) for seed in range(DEPTH)]
    inputs = random((SENTENCES * TOKENS, WIDTH), "float32"), np.ones((SENTENCES, TOKENS), bool)
    plain = partial(example["numpy_encoder"], layers, *inputs)
    fused = partial(example["FusedEncoder"](layers, example["MODES"][mode]), *inputs)

    def is_right() -> bool:
        return np.corrcoef(fused().ravel(), plain().ravel())[0, 1] > (0.99999 if mode == "float32" else 0.999)

    yield Contender("numgemm", fused, is_right)
    if "numpy" in peers:
        allowance = 1.8 / 2.5 if mode == "int8" and not machine.has_vnni() else 1.0
        yield Contender("NumPy float32", plain, lambda: True, allowance)


TARGETS = {"float32": 1.3, "bfloat16": None, "int8-weights": None, "int8": 2.5}
CASES = [Case("encoder", f"MiniLM {m}", partial(encoders, m), target=target) for m, target in TARGETS.items()]
