"""Pickles of each format, which every later release must open. Never make the samples again."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import numgemm as ng
from tests import oracle, specs
from tests.harness import assert_same_bits, refused
from tests.operands import array, random


def sample(name, version=1):
    return pickle.loads((Path(__file__).parent / "samples" / f"{name}-v{version}.pickle").read_bytes())


def counting(rows, columns, dtype):
    return array(np.arange(rows * columns).reshape(rows, columns) % 13, dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_packed_matrices(backend, dtype):
    packed, b, a = sample(f"packed-{dtype}"), counting(5, 3, dtype), random((2, 5), dtype)
    assert_same_bits(packed.unpack(), b)
    oracle.matmul(a, b).check(ng.matmul(a, packed, device=backend.device))


def test_packed_groups(backend):
    weights = specs.Quantized(
        counting(5, 3, "uint4"), counting(3, 3, "float32") / 4, counting(3, 3, "uint8"), 2
    )
    a = random((2, 5))
    oracle.matmul(a, weights).check(ng.matmul(a, sample("packed-groups"), device=backend.device))


def test_a_plan():
    a, b, bias, residual = random((4, 5), "uint8"), random((5, 3), "int8", 3), random((1, 3)), random((4, 3))
    post_ops = [
        specs.Eltwise("relu", 0.25),
        specs.Binary("add", residual),
        specs.Prelu(0.5),
        lambda x: x if x > 1 else x * x / 64,
    ]
    expected = oracle.matmul(
        a, b, bias=bias, a_scale=0.125, a_zero_point=128, b_scale=counting(1, 3, "float32"), post_ops=post_ops
    )
    expected.check(sample("plan")(a, b, bias=bias, a_scale=0.125, operands=[residual]))


@pytest.mark.parametrize("name", ["packed-int8", "plan"])
def test_a_newer_format_is_refused(name):
    stored = sample(name)
    with refused(ValueError, type(stored).__name__, 3, "upgrade"):
        object.__new__(type(stored)).__setstate__(stored.__getstate__() | {"version": 3})


def with_offsets():
    scale, offset = counting(3, 3, "float16") / 4, -counting(3, 3, "float32")
    return specs.Quantized(counting(5, 3, "uint4"), scale, None, 2, offset)


def test_packed_offsets(backend):
    a = random((2, 5))
    oracle.matmul(a, with_offsets()).check(ng.matmul(a, sample("packed-offsets", 2), device=backend.device))


@pytest.mark.exhaustive
def test_a_grouped_plan():
    a, weights = random((2, 5)), with_offsets()
    found = sample("plan-groups", 2)(a, weights.values, b_scale=weights.scale)
    assert_same_bits(found, ng.matmul(a, ng.Quantized(**vars(weights)), a_quantize="int8"))


def test_version_1_migrates_to_what_would_be_written_now():
    old = sample("packed-groups").__getstate__()
    assert (old["version"], old["offset"], old["group_size"]) == (2, None, 2)
    assert old["values"] == ("uint4", (5, 3), bytes.fromhex("1032547698ba0c01"))


def test_damaged_arrays_are_refused():
    state = sample("packed-int8").__getstate__()
    name, shape, content = state["values"]
    for values, mention in [
        ((name, shape, content[:-1]), "truncated"),
        ((name, shape, content * 2), "too long"),
        (("int3", shape, content), "int3"),
    ]:
        with refused(ValueError, mention):
            object.__new__(ng.PackedMatrix).__setstate__(state | {"values": values})
