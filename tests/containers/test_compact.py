"""GGUF's types as compact blocks: their size, their products, and all else that takes a packed matrix."""

import copy
import dataclasses
import pickle
import tracemalloc
from unittest import mock

import numpy as np
import pytest

import numgemm as ng
from numgemm.core.compact import COMPACT
from numgemm.cpu.planning.tasks import Divider, Division
from tests import oracle
from tests.cpu.emulation import emulated
from tests.gguf_tensors import FORMATS, gguf, random_tensor, spec_of, written
from tests.harness import assert_same_bits, refused, tiers
from tests.operands import beside_unmapped_page, poisoned, random
from tests.ops.test_grouped_integers import quantized_by_groups


def loaded(folder, kind, k=512, n=45, device=None):
    """The packed matrix, and its description for the oracle. test_gguf.py holds that to the gguf package."""
    tensor = random_tensor(folder, kind, k, n)
    return ng.pack(ng.from_gguf(tensor), device=device), spec_of(ng.from_gguf(tensor))


def expected(a, b, narrow):
    return oracle.matmul(quantized_by_groups(a, narrow, b.group_size).astype("f4") if narrow else a, b)


@pytest.mark.parametrize("kind", FORMATS)
def test_each_type_packs_as_small_as_its_file(tmp_path, kind):
    tensor = random_tensor(tmp_path, kind, 1280, 192)
    packed, read = ng.pack(ng.from_gguf(tensor)), ng.from_gguf(tensor)
    assert read.values.shape == packed.shape == (1280, 192) and read.dtype == packed.dtype
    again = [packed, packed.unpack(), read, *(pickle.loads(pickle.dumps(x, 5)) for x in (packed, read))]
    for each in map(ng.pack, [*again, copy.deepcopy(read)]):
        assert tensor.n_bytes <= each.nbytes <= 1.1 * tensor.n_bytes
        for name in ("values", "scale", *["offset"] * (read.offset is not None)):
            assert_same_bits(getattr(each.unpack(), name), getattr(read, name))


@pytest.mark.parametrize(
    ("kind", "narrow"),
    tiers(
        [("Q3_K", "int8")],
        [("Q4_K", None)],
        [(kind, narrow) for kind in FORMATS for narrow in (None, "int8", "uint8")],
        slow=[("IQ4_XS", "int8"), ("Q2_K", "uint8"), ("Q5_1", "int8"), ("Q6_K", None)],
    ),
)
def test_products(backend, tmp_path, kind, narrow):
    for k, n in [(1280, 107), (256, 3)]:
        (packed, b), a = loaded(tmp_path, kind, k, n, backend.device), random((25, k))
        results = []
        for rows in (25, 1, 3):
            out = poisoned((rows, n), "float32")
            ng.matmul(a[:rows], packed, a_quantize=narrow, out=out, device=backend.device)
            expected(a[:rows], b, narrow).check(out)
            results.append(out[0])
        for row in results if backend.device == "cpu" else ():
            assert_same_bits(row, results[0])


@pytest.mark.parametrize(
    ("name", "kind", "narrow"),
    tiers(
        slow=[("amx", "Q4_K", "int8"), ("neon_dot", "Q6_K", "int8")],
        exhaustive=[
            (name, kind, narrow)
            for name in ("amx", "avx512", "avx_vnni", "neon_dot")
            for kind, narrow in [("Q6_K", "int8"), ("IQ4_NL", "int8"), ("Q2_K", "uint8"), ("Q5_K", None)]
        ],
    ),
)
def test_products_on_other_processors(tmp_path, name, kind, narrow):
    with emulated(name):
        (packed, b), a = loaded(tmp_path, kind, 1280, 107), random((37, 1280))
        for rows in (1, 37):
            expected(a[:rows], b, narrow).check(ng.matmul(a[:rows], packed, a_quantize=narrow))


@pytest.mark.parametrize("kind", tiers(["Q6_K"], [], ["Q2_K", "Q4_0", "Q5_K", "IQ4_NL"]))
def test_the_largest_products_overflow_no_narrow_sum(backend, tmp_path, kind):
    data = np.array(random_tensor(tmp_path, kind, 256, 20).data)
    blocks = data.reshape(-1, gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][1])
    blocks[:] = 255
    for start in FORMATS[kind][2]:
        blocks[:, start : start + 2] = 0, 0x3C
    q = ng.from_gguf(written(tmp_path, np.vstack([data, data]), kind))
    for a in (np.full((rows, 256), x, t) for rows in (1, 9) for x, t in [(-128, "int8"), (255, "uint8")]):
        oracle.matmul(a, spec_of(q)).check(ng.matmul(a, ng.pack(q), device=backend.device))


@pytest.mark.parametrize("dtype", tiers([], [], ["float32", "float64", "bfloat16", "int8", "bool"]))
def test_other_types_of_a_beside_a_given_zero_point(tmp_path, dtype):
    (packed, b), b_zero_point = loaded(tmp_path, "Q5_0"), random((16, 45), "int8", 5)
    for rows in (2, 20):
        a, options = beside_unmapped_page(random((rows, 512), dtype), "end"), {"bias": random(45)}
        shifted = dataclasses.replace(b, zero_point=b_zero_point)
        oracle.matmul(a, b, **options).check(ng.matmul(a, packed, **options))
        oracle.matmul(a, shifted).check(ng.matmul(a, packed, b_zero_point=b_zero_point))


@pytest.mark.parametrize("kind", tiers([], ["Q3_K"], COMPACT))
def test_take(backend, tmp_path, kind):
    tensor, indices = random_tensor(tmp_path, kind, 512, 45), np.array([[44, 0, 17], [-1, 16, 15]])
    packed = ng.pack(ng.from_gguf(tensor), device=backend.device)
    wanted = gguf.dequantize(tensor.data, tensor.tensor_type)[indices]
    np.testing.assert_array_equal(backend.to_host(packed.take(indices)), wanted)


@pytest.mark.one_isa
def test_another_device_takes_what_was_packed_for_the_cpu(backend, tmp_path):
    (packed, b), a = loaded(tmp_path, "Q4_K"), random((3, 512))
    for _ in range(2):
        oracle.matmul(a, b).check(ng.matmul(a, packed, device=backend.device))


@pytest.mark.parametrize("narrow", tiers([], ["int8"], [None]))
def test_threads_that_stage_it_together(tmp_path, monkeypatch, narrow):
    (packed, b), a = loaded(tmp_path, "Q3_K", 1280, 83), random((26, 1280))
    division = mock.Mock(return_value=Division((1, 24, 83), 1280, shares_b=True))
    monkeypatch.setattr(Divider, "divide", division)
    expected(a, b, narrow).check(ng.matmul(a, packed, a_quantize=narrow))
    assert division.called


def test_inside_a_fused_function(tmp_path):
    packed, _ = loaded(tmp_path, "Q3_K")

    def scores(tokens):
        return ng.matmul(packed.take(tokens), packed, a_quantize="int8")

    for tokens in ([3], [44, 0, -2]):
        assert_same_bits(ng.fuse(scores)(np.array(tokens)), scores(tokens))
    with refused(IndexError, 45):
        ng.fuse(scores)(np.array([45]))


@pytest.mark.parametrize("narrow", tiers([], ["int8"], [None]))
def test_a_stack_gives_each_row_what_its_matrix_does(tmp_path, narrow):
    data = random_tensor(tmp_path, "Q3_K", 512, 3 * 45).data.reshape(3, 45, -1)
    stack = ng.pack(ng.from_gguf(tensor := written(tmp_path, data, "Q3_K")))
    alone = [ng.pack(ng.from_gguf(tensor._replace(shape=tensor.shape[:2], data=x))) for x in data]
    a, index = random((25, 512)), np.array([2] * 24 + [1])
    wanted = [ng.matmul(x, alone[i], a_quantize=narrow) for x, i in zip(a, index, strict=True)]
    assert_same_bits(ng.indexed_matmul(a, stack, index, a_quantize=narrow), np.stack(wanted))


@pytest.mark.slow
def test_threads_dask_top_k_and_conv(tmp_path):
    (packed, b), a = loaded(tmp_path, "Q4_K", 4096, 48), random((300, 4096))
    results = []
    try:
        for threads in (1, 2, 7):
            ng.set_num_threads(threads)
            results.append(ng.matmul(a, packed, a_quantize="int8"))
    finally:
        ng.set_num_threads(None)
    lazy = pytest.importorskip("dask.array").from_array(a, (100, 1000))
    for result in (*results[1:], ng.matmul(lazy, packed, a_quantize="int8").compute()):
        assert_same_bits(result, results[0])
    assert_same_bits(ng.top_k(a, packed, 1, a_quantize="int8")[0][:, 0], results[0].max(1))
    for groups in (1, 2, 2):
        x, options = random((2, 5, 2048 * groups)), {"window": 2, "groups": groups, "padding": 1}
        wanted = ng.conv(x, ng.Quantized(**vars(b)).dequantize(), **options)
        for narrow, share in [(None, 1e-5), ("int8", 0.03)]:
            found = ng.conv(x, packed, a_quantize=narrow, **options)
            np.testing.assert_allclose(found, wanted, atol=share * abs(wanted).max())


@pytest.mark.slow
def test_a_plan_has_compiled_their_kernels(tmp_path, monkeypatch):
    (packed, b), a = loaded(tmp_path, "Q2_K"), random((30, 512))
    rows, terms = ng.RUNTIME, dict.fromkeys(("b_scale", "b_offset"), ng.TensorDesc((32, 45), "float32"))
    left, out = (ng.TensorDesc((rows, size), "float32") for size in (512, 45))
    plan = ng.MatmulPlan(left, ng.TensorDesc((512, 45), "uint4"), out, **terms)
    monkeypatch.setattr("numgemm.cpu.machine.native._load", None)
    for x in (a[:2], a):
        oracle.matmul(x, b).check(plan(x, packed))


@pytest.mark.parametrize("name", ["values", "scale", "offset"])
def test_what_is_written_into_its_arrays_counts(tmp_path, name):
    q = ng.from_gguf(random_tensor(tmp_path, "Q4_K", 256, 20))
    before, original = ng.pack(q), getattr(q, name).copy()
    getattr(q, name)[1] = 0
    for after in (ng.pack(q).unpack(), pickle.loads(pickle.dumps(q)), dataclasses.replace(q)):
        assert_same_bits(getattr(after, name), getattr(q, name))
    assert_same_bits(getattr(before.unpack(), name), original)


def test_a_stack_loads_with_no_copy_beside_it(tmp_path):
    tensor = written(
        tmp_path, random_tensor(tmp_path, "Q4_K", 512, 128 * 96).data.reshape(128, 96, -1), "Q4_K"
    )
    ng.from_gguf(tensor)
    tracemalloc.start()
    packed, peak = ng.pack(ng.from_gguf(tensor)), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.1 * packed.nbytes


def test_empty_tensors_and_a_second_scale(tmp_path):
    tensor = random_tensor(tmp_path, "Q6_K", 256, 2)
    for k, n in [(0, 3), (256, 0)]:
        q = ng.from_gguf(tensor._replace(shape=np.array([k, n]), data=tensor.data[:0]))
        np.testing.assert_array_equal(ng.matmul(random((2, k)), ng.pack(q)), np.zeros((2, n)))
    with refused(ValueError, "b_scale"):
        ng.matmul(random((1, 256)), ng.pack(ng.from_gguf(tensor)), b_scale=2.0)
