"""`PackedMatrix.take`, and `x @ packed`."""

import numpy as np
import pytest

import numgemm as ng
from tests import oracle, specs
from tests.harness import assert_same_bits, refused, tiers
from tests.operands import random, scales
from tests.oracle import dtypes


def columns(b, indices):
    return np.moveaxis(b[:, indices], 0, -1)


def taken(backend, b, indices):
    return backend.call(lambda packed, indices, device=None: packed.take(indices), specs.Packed(b), indices)


@pytest.mark.parametrize("dtype", tiers(["int4"], ["bfloat16", "int8"], dtypes.ALL))
def test_columns_come_as_float32_rows(backend, dtype):
    for k, n in [(67, 145), (1100, 70), (5, 3), (0, 40)]:
        b, indices = random((k, n), dtype), np.array([[0, n - 1, 2], [-1, -n, 2]])
        assert_same_bits(backend.to_host(taken(backend, b, indices)), columns(b, indices).astype(np.float32))


@pytest.mark.one_isa
@pytest.mark.parametrize(
    ("shape", "group_size"),
    [
        ((3, 45), 32),
        ((1, 45), 32),
        ((3, 1), 32),
        ((45,), None),
        ((70, 1), None),
        ((70, 45), None),
        ((), None),
    ],
)
def test_every_term_applies(backend, shape, group_size):
    b, indices = random((70, 45), "uint4"), np.array([44, 3, -2, 3], np.int8)
    terms = scales(shape).astype(np.float16), random(shape, "uint8", 15), random(shape)
    scale, zero_point, offset = (
        np.repeat(np.broadcast_to(x, (3, 45)), 32, 0)[:70] if group_size else x for x in terms
    )
    expected = (b.astype(np.float64) - zero_point) * scale + offset
    found = taken(backend, specs.Quantized(b, *terms[:2], group_size, terms[2]), indices)
    np.testing.assert_allclose(backend.to_host(found), columns(expected, indices), rtol=2e-7, atol=4e-6)


@pytest.mark.one_isa
def test_indices_of_any_shape_and_kind(backend):
    b = random((9, 50), "int8")
    packed = backend.call(ng.pack, specs.Quantized(b, 0.5))
    many = random((2, 40), "int16", 49)
    for indices in (7, -50, np.uint64(49), np.array(3), [], [[1], [-2]], (4, 4), range(3), many, many.T[::2]):
        expected = columns(b, np.asarray(indices, np.int64)) * np.float32(0.5)
        assert_same_bits(backend.to_host(packed.take(indices)), expected)


def test_bad_indices_are_refused():
    packed = ng.pack(random((9, 50)))
    for index in (50, -51, 2**63, 2**70, -(2**70)):
        for indices in (index, [0, index], [-1] * 40 + [index]):
            with refused(IndexError, index, 50):
                packed.take(indices)
    with refused(IndexError, 2**64 - 1):
        packed.take(np.full(40, 2**64 - 1, np.uint64))
    with refused(IndexError, 0):
        ng.pack(random((9, 0))).take(0)
    for indices in (1.0, [0.0], True, [True], np.ones(2, bool), np.zeros(0), None, slice(2), "1", [None]):
        with refused(TypeError, "indices"):
            packed.take(indices)


def test_the_operator():
    x, b = random((2, 3, 9)), specs.Quantized(random((9, 50), "int8"), scales(50))
    packed = ng.pack(ng.Quantized(b.values, b.scale))
    oracle.matmul(x, b).check(x @ packed)
    with refused(ValueError, 8, 9):
        x[..., :8] @ packed
    with refused(TypeError, "PackedMatrix"):
        x * packed


def test_tensors_give_tensors():
    torch = pytest.importorskip("torch")
    x, b = random((3, 9)), random((9, 50))
    packed = ng.pack(torch.from_numpy(b))
    assert_same_bits(packed.take(torch.tensor([3, -1])).numpy(), columns(b, [3, -1]))
    oracle.matmul(x, b).check((torch.from_numpy(x) @ packed).numpy())
