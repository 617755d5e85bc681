"""Pickles of each format, which every later release must open. Never make the samples again."""

import math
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
    with refused(ValueError, type(stored).__name__, 4, "upgrade"):
        object.__new__(type(stored)).__setstate__(stored.__getstate__() | {"version": 4})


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
    assert (old["version"], old["offset"], old["group_size"]) == (3, None, 2)
    assert old["values"] == ("uint4", (5, 3), bytes.fromhex("1032547698ba0c01"))


def rows(dtype):
    return counting(3, 3, dtype)


# Release 0.2 wrote each of these twice: as it is in protocol 4, and packed in protocol 5.
WEIGHTS = {
    "column": specs.Quantized(counting(5, 3, "int8"), counting(1, 3, "float32") + 1),
    "scalars": specs.Quantized(counting(5, 3, "uint8"), 0.5, 3),
    "int4": specs.Quantized(counting(5, 3, "int4"), rows("bfloat16"), None, 2),
    "uint4": specs.Quantized(counting(5, 3, "uint4"), rows("float16"), rows("uint8"), 2, rows("float16")),
    "mxfp4": specs.Quantized(
        counting(5, 3, "float4_e2m1fn"), array(2.0 ** rows("int8"), "float8_e8m0fnu"), None, 2
    ),
    "float8": specs.Quantized(counting(5, 3, "float8_e4m3fn"), np.float32(0.25)),
}
PLAIN_TYPES = "float64", "float16", "float8_e5m2", "int16", "bool"


@pytest.mark.parametrize("name", WEIGHTS)
def test_quantized_weights_of_release_0_2(name):
    for found in (sample(f"quantized-{name}", 2), sample(f"packed-{name}", 2).unpack()):
        for field, expected in vars(WEIGHTS[name]).items():
            if isinstance(expected, np.ndarray | np.generic):
                assert_same_bits(np.asarray(getattr(found, field)), np.asarray(expected))
            else:
                assert getattr(found, field) == expected


@pytest.mark.parametrize("dtype", PLAIN_TYPES)
def test_packed_matrices_of_release_0_2(dtype):
    assert_same_bits(sample(f"packed-{dtype}", 2).unpack(), counting(5, 11, dtype))


@pytest.mark.parametrize("kind", ["Q2_K", "Q3_K", "Q4_K", "Q5_1", "Q6_K", "IQ4_XS"])
def test_compact_blocks(kind):
    """Each is a stack of one matrix, whose 17 columns have these bytes in the file."""
    gguf = pytest.importorskip("gguf")
    length, size = gguf.GGML_QUANT_SIZES[stored := gguf.GGMLQuantizationType[kind]]
    blocks = np.uint8(np.arange(17 * size) * 151 % 251).reshape(1, 17, size)
    found = sample(f"quantized-{kind}" if kind == "Q5_1" else f"packed-{kind}", 3)
    found = found if kind == "Q5_1" else found.unpack()
    assert found.shape == (1, length, 17)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(found.dequantize(), gguf.dequantize(blocks, stored).mT)


def test_damaged_blocks_are_refused():
    state = sample("packed-Q2_K", 3).__getstate__()
    name, shape, content = state["compact"]
    for compact, mention in [
        ((name, shape, content[:-1]), "truncated"),
        ((name, (255, 17), content), "shape"),
        ((name, (256, -17), content), "shape"),
        (("Q1_K", shape, content), "upgrade"),
        ((name, shape), "damaged"),
    ]:
        with refused(ValueError, mention):
            reopen(ng.PackedMatrix, state | {"compact": compact})


def many_steps(v):
    v = abs(v) / 64 + 1
    library = math.sin(v) + math.log2(v) + math.erf(v) + math.lgamma(v) + math.exp(-v) + v**1.5
    return library + math.fmod(v, 3) + max(v, 2) if v > 1.25 else -v


@pytest.mark.slow
def test_a_plan_of_release_0_2():
    a, b, bias, out = (
        counting(4, 5, "uint8"),
        counting(5, 3, "int8"),
        counting(1, 3, "float32"),
        counting(4, 3, "float32"),
    )
    x = (a - 2.0) @ (b - np.int8([1, 0, 2])) * 0.5 * [1, 2, 3] + bias
    x = np.clip(x, -20, 400) * 2 * [3, 2, 1]
    x = np.vectorize(many_steps)(np.where(x >= 0, x, x / 4) + 0.5 * (out - 1)) / 4 + 7
    sample("plan-terms", 2)(a, b, bias, a_scale=0.5, operands=[np.float32([[3, 2, 1]])], out=out)
    np.testing.assert_allclose(out, x, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("version", [1, 2])
def test_a_plan_with_the_power_of_release_0_1(version):
    """Its post-op is `v ** (1 / 3) + v ** 0.0`. Release 0.2 opened it and wrote it again."""
    plan = sample("plan-power", version)
    found = plan(np.float32([[27], [8], [np.nan]]), np.float32([[1]]))
    np.testing.assert_array_equal(found, [[4], [3], [np.nan]])
    assert b"power" not in pickle.dumps(plan)


def reopen(kind, state):
    object.__new__(kind).__setstate__(state)


@pytest.mark.parametrize("name", ["packed-groups", "plan"])
def test_a_pickle_that_lacks_a_field_is_refused(name):
    kind, state = type(stored := sample(name)), stored.__getstate__()
    for field in state:
        with refused(ValueError, kind.__name__, "damaged", field, "again"):
            reopen(kind, {key: value for key, value in state.items() if key != field})
    with refused(ValueError, "damaged"):
        reopen(kind, [state])


def test_other_damage_is_refused():
    packed, plan = sample("packed-groups").__getstate__(), sample("plan").__getstate__()
    for change in ({"version": "2"}, {"values": None}, {"scale": None}, {"values": ("int8", (-1, -1), b"0")}):
        with refused(ValueError, "damaged"):
            reopen(ng.PackedMatrix, packed | change)
    for change in ({"terms": {}}, {"descriptors": ()}, {"post_ops": [[("abs", "float64", (3,), None)]]}):
        with refused(ValueError, "damaged"):
            reopen(ng.MatmulPlan, plan | change)
    with refused(ValueError, "sinc", "upgrade"):
        reopen(ng.MatmulPlan, plan | {"post_ops": [[("sinc", "float64", (), None)]]})
    with refused(ValueError, "Quantized", "damaged", "scale"):
        ng._reopen("Quantized", (np.int8([1]),))
    with refused(ValueError, "Sparse", "upgrade"):
        ng._reopen("Sparse", ())


def test_damaged_arrays_are_refused():
    state = sample("packed-int8").__getstate__()
    name, shape, content = state["values"]
    for values, mention in [
        ((name, shape, content[:-1]), "truncated"),
        ((name, shape, content * 2), "too long"),
        (("int3", shape, content), "int3"),
    ]:
        with refused(ValueError, mention):
            reopen(ng.PackedMatrix, state | {"values": values})
