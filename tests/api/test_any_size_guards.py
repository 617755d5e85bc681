"""A check or a choice that leaves no guard on a tape would be skipped for later sizes, valid or not."""

import functools
import math
from unittest import mock

import numpy as np
import pytest

import numgemm as ng
from numgemm.api import any_size
from numgemm.core import cache

pytestmark = pytest.mark.one_isa

SIZES = (0, 1, 1, 2, 3, 5, 8, 16, 17, 33, 48, 64, 70)
ORDINARY_CALLS = 12


class Arrays:
    """Makes one call's arrays. Past the ordinary calls, some have a wrong size, odd strides or one memory."""

    def __init__(self, seed, wrap):
        self.rng, self.is_wild, self.wrap = np.random.default_rng(seed), seed >= ORDINARY_CALLS, wrap
        self.sizes, self.memories = {}, []

    def sometimes(self, chance):
        return self.is_wild and self.rng.random() < chance

    def size(self, letter):
        drawn = int(self.rng.choice(SIZES if self.is_wild else SIZES[3:]))
        usual = (
            int(letter)
            if letter.isdigit()
            else self.sizes.setdefault(letter, drawn % 5 if letter in "bh" else drawn)
        )
        return drawn if self.sometimes(0.03) else 1 if self.sometimes(0.04) else usual

    def __call__(self, letters, dtype="float32"):
        shape, strides, span, start = [*map(self.size, letters)], [0] * len(letters), 1, 0
        for axis in self.rng.permutation(len(shape)) if self.sometimes(0.3) else range(len(shape))[::-1]:
            step = (
                int(self.rng.choice([0, 2, -1 if self.wrap is np.asarray else 3]))
                if self.sometimes(0.12)
                else 1
            )
            strides[axis] = step * span
            start -= min(strides[axis], 0) * max(shape[axis] - 1, 0)
            span *= max(abs(step) * shape[axis], 1)
        memory = self.memories[0] if self.memories and self.sometimes(0.3) else np.empty(0)
        if memory.dtype != dtype or len(memory) <= span:
            memory = self.rng.integers(
                0, 2 if dtype == "bool" else 100, span + 1 + 5000 * (not self.memories)
            )
            self.memories.append(memory := memory.astype(dtype))
        start, unit = start + self.sometimes(0.2), memory.itemsize
        return self.wrap(np.ndarray(shape, dtype, memory, start * unit, [x * unit for x in strides]))


@functools.cache
def packed(n):
    return ng.pack(ng.quantize(np.sin(np.arange(8.0 * n, dtype="f4")).reshape(8, n), per="column"))


CALLS = {
    "binary": lambda x: ng.binary("sub", x("mn"), x("n"), y_scale=x("1"), out=x("mn")),
    "sum": lambda x: ng.sum([x("mn"), x("mn"), x("mn")], x("3"), out=x("mn")),
    "matmul": lambda x: ng.matmul(x("mk"), x("kn"), out=x("mn")),
    "gram": lambda x: ng.matmul((a := x("km")).T, a),
    "batches": lambda x: ng.matmul(x("bmk"), x("bkn"), bias=x("n"), post_ops=[ng.Binary("add", x("m1"))]),
    "accumulate": lambda x: ng.matmul(x("mk"), x("k"), out=x("m"), post_ops=[ng.Accumulate()]),
    "zero_points": lambda x: ng.matmul(
        x("mk", "uint8"),
        x("kn", "int8"),
        a_zero_point=x("m1", "uint8"),
        b_zero_point=x("n", "int8"),
        b_scale=x("n"),
    ),
    "wide_zero_points": lambda x: ng.matmul(
        x("mk", "uint8"), x("kn", "int8"), b_zero_point=x("n", "int32") * 2
    ),
    "groups": lambda x: ng.matmul(x("m8"), ng.Quantized(x("8n", "int8"), x("2n"), group_size=4)),
    "packed": lambda x: ng.matmul(x("m8"), packed(x.size("n")), a_quantize="uint8", bias=x("n")),
    "top_k": lambda x: ng.top_k(x("mk"), x("kn"), 2, bias=x("n")),
    "attention": lambda x: ng.attention(
        x("bhm8"), x("b1n8"), x("b1n5"), mask=x("mn", "bool"), causal=True, out=x("bhm5")
    ),
    "softmax": lambda x: ng.softmax(x("mn"), axis=0, out=x("mn")),
    "layer_norm": lambda x: ng.layer_norm(x("bmn"), x("n"), x("n"), out=x("bmn")),
    "quantize": lambda x: ng.quantize(x("kn"), "uint8", per="column", group_size=8).dequantize(),
    "einsum": lambda x: ng.einsum("bii,ik,kb->ib", x("bii"), x("ik"), x("kb"), out=x("ib")),
    "tensordot": lambda x: ng.tensordot(x("bmk"), x("kbn"), ([0, 2], [1, 0])),
}
QUICK = ("binary", "sum")


def outcome(call, seed, wrap):
    """The bits of the results and of all the memory, and the error."""
    arrays, error, results = Arrays(seed, wrap), None, ()
    try:
        results = call(arrays)
    except (ValueError, TypeError) as raised:
        error = repr(raised)
    results = [*map(np.asarray, results if isinstance(results, tuple) else [results]), *arrays.memories]
    return error, [(x.shape, x.dtype, hash(x.tobytes())) for x in results]


def forget():
    for forgetter in cache.forgetters:
        forgetter()


def compare(name, count, wrap):
    forget()
    with mock.patch.object(any_size, "_FIRST_CREDIT", math.inf):
        patched = [outcome(CALLS[name], seed, wrap) for seed in range(count)]
    assert not any(error for error, _ in patched[:ORDINARY_CALLS]), patched[:ORDINARY_CALLS]
    for seed, found in enumerate(patched):
        forget()
        assert found == outcome(CALLS[name], seed, wrap), seed


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in QUICK else pytest.mark.exhaustive) for x in CALLS]
)
def test_any_sizes_and_strides_give_what_a_first_call_does(name):
    compare(name, 300, np.asarray)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", CALLS)
def test_tensors_do_too(name):
    compare(name, 300, pytest.importorskip("torch").from_numpy)
