"""`pack` and `PackedMatrix`."""

import pickle

import numpy as np
import pytest

import numgemm as ng
from tests import oracle, specs
from tests.harness import assert_same_bits, tiers
from tests.operands import factors, place, random, scales
from tests.oracle import dtypes


@pytest.mark.parametrize(
    "dtype", tiers(["float32", "int8", "int4"], ["bfloat16", "uint8", "bool"], dtypes.ALL)
)
def test_unpack_and_pickle_give_the_values_back(backend, dtype):
    for shape in [(1, 1), (67, 45), (3, 300), (1100, 17), (0, 5), (5, 0)]:
        b = random(shape, dtype)
        packed = backend.call(ng.pack, place(b, "padded_transposed"))
        assert (packed.shape, packed.dtype) == (shape, b.dtype)
        assert packed.device in ng.devices() and packed.device.startswith(backend.device.partition(":")[0])
        assert_same_bits(backend.to_host(packed.unpack()), b)
        assert_same_bits(backend.to_host(pickle.loads(pickle.dumps(packed)).unpack()), b)


@pytest.mark.parametrize(("dtype", "size"), [("float32", 4), ("int8", 1), ("int4", 0.5)])
def test_packing_does_not_widen(backend, dtype, size):
    assert 1 <= backend.call(ng.pack, random((768, 768), dtype)).nbytes / (768 * 768 * size) < 1.1


@pytest.mark.one_isa
def test_scales_survive_packing_and_pickling(backend):
    weights = specs.Quantized(random((70, 45), "uint4"), scales((3, 45)), random((3, 45), "uint8", 15), 32)
    packed, a = pickle.loads(pickle.dumps(backend.call(ng.pack, weights))), random((5, 70))
    oracle.matmul(a, weights).check(ng.matmul(a, packed, device=backend.device))
    oracle.matmul(a, weights).check(ng.matmul(a, packed, device="cpu"))


def test_it_holds_its_own_copy():
    a, b = factors(5, 45, 67, "float32", "int8")
    weights = ng.Quantized(b, scales(45))
    packed = ng.pack(weights)
    before = ng.matmul(a, packed)
    for q in (weights, packed.unpack()):
        q.values[...], q.scale[...] = 0, 0
    assert_same_bits(ng.matmul(a, packed), before)
    assert before.any()


def test_it_is_immutable():
    packed = ng.pack(np.ones((2, 3), np.float32))
    for name in ("shape", "dtype", "nbytes", "device", "other"):
        with pytest.raises(AttributeError):
            setattr(packed, name, 1)
