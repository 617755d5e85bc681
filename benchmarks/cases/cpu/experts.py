"""`indexed_matmul` beside numgemm's own dense product of the same work, on weights that no cache holds."""

import itertools
from collections.abc import Iterator
from functools import partial

import numpy as np

import numgemm as ng
from benchmarks.harness.case import Case, Contender
from benchmarks.parts.data import agrees, blank, random
from benchmarks.parts.layers import EXPERTS, Experts

# The type of the weights, their group size and `a_quantize`.
FORMATS = {"float32": None, "int8": ("int8", None, "int8"), "int4 in groups of 32": ("int4", 32, "int8")}
STACK_BYTES = 256 << 20
ROWS_AN_EXPERT = 64


def contenders(
    experts: Experts, form: tuple | None, has_many: bool, peers: frozenset[str]
) -> Iterator[Contender]:
    """A token's dense product is as wide as all that it picks. That of many rows has the one matrix."""
    k, n, chosen = experts.k, experts.n, experts.chosen
    count = min(experts.matrices, STACK_BYTES // (k * n * (1 if form else 4)))
    experts, tokens = Experts(count, chosen, k, n), count * ROWS_AN_EXPERT // chosen if has_many else 1
    a, w, options = random((tokens, 1, k), "float32"), random((k, n), "float32", seed=1), {}
    if form:
        w, options = ng.quantize(w, form[0], per="column", group_size=form[1]), {"a_quantize": form[2]}

    def repeated(repeat: partial) -> ng.PackedMatrix:
        return ng.pack(
            ng.Quantized(repeat(w.values), repeat(w.scale), None, w.group_size) if form else repeat(w)
        )

    expected = a[-1, 0] @ (w.dequantize() if form else w)
    stack, out = (
        repeated(lambda x: np.broadcast_to(x, (count, *x.shape))),
        blank((tokens, chosen, n), "float32"),
    )
    indices = itertools.cycle([experts.index(tokens, seed) for seed in range(2 if has_many else 64)])

    def is_right(result: np.ndarray) -> bool:
        return agrees(result.reshape(-1, n)[-1], expected, 0.03 * abs(expected).max() if form else None)

    yield Contender(
        "numgemm",
        lambda: ng.indexed_matmul(a, stack, next(indices), out=out, **options),
        partial(is_right, out),
    )
    if not peers:
        return
    rows, width = (a.repeat(chosen, axis=1).reshape(-1, k), 1) if has_many else (a[0], chosen)
    copies = itertools.cycle(
        [repeated(lambda x: np.tile(x, width)) for _ in range(1 if has_many else count // chosen)]
    )
    dense = blank((len(rows), width * n), "float32")
    yield Contender(
        "numgemm dense", lambda: ng.matmul(rows, next(copies), out=dense, **options), partial(is_right, dense)
    )


CASES = [
    Case("experts", f"{name} {series}, {label}", partial(contenders, experts, form, has_many), label, target)
    for label, has_many, target in (("one token", False, 0.8), (f"{ROWS_AN_EXPERT} rows each", True, 0.65))
    for name, experts in EXPERTS.items()
    for series, form in FORMATS.items()
]
