"""Calls that take turns with another library's, whose idle threads want the same cores."""

import importlib
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import numgemm as ng
from benchmarks.harness.case import Case, Contender
from benchmarks.parts.data import as_tensor, blank, product_check, random

TURNS = 10


def _in_turns(first: Callable[[], object], second: Callable[[], object]) -> None:
    for _ in range(TURNS):
        first()
        second()


def beside(library: str, n: int, dtype: str, peers: frozenset[str]) -> Iterator[Contender]:
    """The peer takes both turns itself."""
    a, b = random((n, n), dtype), random((n, n), dtype, seed=1)
    out, other = blank((n, n), dtype), blank((n, n), dtype)
    if "torch" in peers:  # Its threads must stay out of the way, as in a program that has merely imported it.
        importlib.import_module("torch")
    wrap, multiply = (
        (as_tensor, importlib.import_module("torch").matmul)
        if library in peers & {"torch"}
        else (np.asarray, np.matmul)
    )
    theirs = partial(multiply, wrap(a), wrap(b), out=wrap(other))
    ours = partial(ng.matmul, wrap(a), wrap(b), out=wrap(out))
    yield Contender("numgemm", partial(_in_turns, ours, theirs), product_check(a, b, out), repeats=TURNS)
    if library in peers:
        yield Contender(
            "alone", partial(_in_turns, theirs, theirs), product_check(a, b, other), repeats=TURNS
        )


CASES = [
    Case(
        "neighbours",
        "512 float64 in turns with NumPy",
        partial(beside, "numpy", 512, "float64"),
        target=1 / 1.2,
    ),
    *(
        Case(
            "neighbours",
            f"{n} float32 in turns with PyTorch",
            partial(beside, "torch", n, "float32"),
            target=0.9,
        )
        for n in (128, 512)
    ),
]
