"""Each of GGUF's types as `from_gguf` and `pack` keep it, beside the same arrays in the usual panels."""

import dataclasses
import itertools
import pickle
import types
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import numgemm as ng
from benchmarks.harness.case import Case, Contender
from benchmarks.parts.data import random
from peers.gguf_files import QUANTISED_TYPES, random_blocks

SIDE = 4096
UNCACHED_BYTES = 256 << 20  # One row takes turns among copies of this total size.


def products(kind: str, rows: int, narrow: Any, peers: frozenset[str]) -> Iterator[Contender]:
    some = random_blocks(kind, (64, SIDE), 1.0, np.random.default_rng(0))
    data, stored = np.resize(some, (SIDE, some.shape[1])), types.SimpleNamespace(name=kind)
    q = ng.from_gguf(types.SimpleNamespace(name=kind, tensor_type=stored, shape=(SIDE, SIDE), data=data))
    x, layouts = random((rows, SIDE), "float32"), {"numgemm": ng.pack(q)}
    if peers:  # A new `Quantized` knows nothing of blocks.
        layouts["numgemm, usual panels"] = ng.pack(dataclasses.replace(q))
    expected = x[0] @ q.dequantize()
    for name, packed in layouts.items():
        stream, count = pickle.dumps(packed), UNCACHED_BYTES // packed.nbytes if rows == 1 else 1
        copies = itertools.cycle([pickle.loads(stream) for _ in range(count)])

        def call(copies: Any = copies) -> Any:
            return ng.matmul(x, next(copies), a_quantize=narrow)

        yield Contender(name, call, lambda call=call: np.corrcoef(call()[0], expected)[0, 1] > 0.999)


CASES = [
    Case(
        "gguf-types",
        f"{kind}, {rows} x {SIDE} x {SIDE}, {narrow or 'float32'}",
        partial(products, kind, rows, narrow),
        series=f"{rows} of {narrow or 'float32'}",
        operations=2 * rows * SIDE * SIDE,
    )
    for kind in QUANTISED_TYPES
    for narrow in (None, "int8")
    for rows in (1, 512)
]
