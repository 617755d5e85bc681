"""Weights that stand for `(values - zero_point) * scale + offset`."""

import pickle

import pytest

import numgemm as ng
from tests import oracle
from tests.harness import assert_same_bits, check_matmul, refused, tiers
from tests.operands import beside_unmapped_page, factors, random, scales
from tests.specs import Packed, Quantized


def with_offset(b, group_size, zero_point=None):
    shape = (-(-len(b) // group_size), b.shape[1]) if group_size else b.shape[-1:]
    return Quantized(
        b, scales(shape, 0.1), zero_point, group_size, beside_unmapped_page(random(shape), "end")
    )


@pytest.mark.parametrize(
    ("a_type", "b_type", "zero_point"),
    tiers(
        [],
        [("float32", "uint4", None)],
        [("bfloat16", "int8", 3), ("float16", "int4", -2), ("float64", "int16", 1)],
    ),
)
@pytest.mark.parametrize("group_size", tiers([70], [], [None, 7, 32, 128]))
def test_products(backend, a_type, b_type, zero_point, group_size):
    for m, n, k in [(1, 70, 131), (3, 33, 1100), (67, 83, 300), (5, 3, 37), (3, 4, 0)]:
        a, b = factors(m, n, k, a_type, b_type)
        weights = with_offset(b, group_size, zero_point)
        for right in (weights, Packed(weights)):
            check_matmul(backend, a, right)


@pytest.mark.parametrize("group_size", tiers([70], [], [32]))
def test_a_row_has_the_same_bits_among_any_others(group_size):
    a, b = factors(67, 83, 300, "float32", "uint4")
    weights = ng.pack(ng.Quantized(**vars(with_offset(b, group_size))))
    for rows in (1, 3):
        assert_same_bits(ng.matmul(a[:rows], weights), ng.matmul(a, weights)[:rows])


@pytest.mark.exhaustive
def test_scalars_vectors_and_batches(backend):
    a, b = random((3, 9, 33)), random((3, 33, 20), "int8")
    check_matmul(
        backend, a, Quantized(b, scales((3, 1, 20)), None, None, random((3, 1, 20))), bias=random(20)
    )
    check_matmul(backend, a, Quantized(b[0, :, 0], 0.5, 2, None, -7.0))
    check_matmul(backend, a[0, 0], Quantized(b[0], scales((3, 20)), None, 16, 1.5))


@pytest.mark.one_isa
def test_dequantize(backend):
    q = with_offset(random((70, 45), "uint4"), 32)
    oracle.dequantize(q).check(backend.call(lambda x, device=None: x.dequantize(), q))


def test_repeats_packing_pickles_and_dask_keep_it():
    a, b = factors(3, 70, 131, "float32", "uint4")
    spec = with_offset(b, 32)
    plain, q = ng.Quantized(b, spec.scale, None, 32), ng.Quantized(**vars(spec))
    other = ng.Quantized(b, spec.scale, None, 32, spec.offset + 1)
    for weights in [plain, plain, q, q, other] * 2:
        expected = oracle.matmul(a, Quantized(b, spec.scale, None, 32, weights.offset))
        for right in (weights, ng.pack(weights)):
            expected.check(ng.matmul(a, right))
            expected.check(ng.matmul(a, pickle.loads(pickle.dumps(right))))
    assert_same_bits(ng.pack(q).unpack().offset, q.offset)
    assert ng.pack(q).nbytes == ng.pack(plain).nbytes + q.offset.nbytes
    lazy = pytest.importorskip("dask.array").from_array(a, (2, 50))
    for spec in (with_offset(b, 32), with_offset(b, None)):
        oracle.matmul(a, spec).check(ng.matmul(lazy, ng.Quantized(**vars(spec))).compute())


def test_what_is_refused():
    b = random((8, 4), "int8")
    with refused(ValueError, "offset", "(3,)"):
        ng.Quantized(b, scales(4), offset=random(3))
    with refused(TypeError, "offset", "int8"):
        ng.Quantized(b, scales(4), offset=b[0])
    with refused(ValueError, "offset", "a"):
        ng.matmul(ng.Quantized(b, 0.5, offset=1.0), random((4, 3)))
    with refused(ValueError, "b_offset", "K"):
        ng.matmul(random((2, 8)), ng.Quantized(b, 0.5, offset=random((8, 1))))
