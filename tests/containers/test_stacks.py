"""Stacks of matrices in `quantize`, `Quantized` and `pack`."""

import pickle
import tracemalloc

import numpy as np
import pytest

import numgemm as ng
from numgemm.containers.packed import sum_columns
from tests import oracle, specs
from tests.harness import assert_same_bits, refused, tiers
from tests.operands import place, random, scales


def stored(packed):
    return packed._values.site.download(packed._values.data.array)


@pytest.mark.parametrize("dtype", tiers(["int4"], ["float32", "int8"], ["bfloat16", "float4_e2m1fn"]))
def test_a_stack_holds_each_matrix_as_it_packs_alone(backend, dtype):
    for shape in [(3, 67, 45), (2, 1100, 17), (4, 9, 3), (1, 5, 20), (0, 5, 20), (2, 0, 20), (2, 5, 0)]:
        b = random(shape, dtype)
        for source in (b, place(b, "padded_transposed")):
            packed = backend.call(ng.pack, source)
            assert (packed.shape, packed.nbytes) == (shape, stored(packed).nbytes)
            assert_same_bits(backend.to_host(packed.unpack()), b)
            for matrix, data in zip(b, stored(packed), strict=True):
                assert_same_bits(data, stored(backend.call(ng.pack, matrix)))
        assert_same_bits(backend.to_host(pickle.loads(pickle.dumps(packed)).unpack()), b)


@pytest.mark.one_isa
@pytest.mark.parametrize("group_size", [None, 32])
def test_each_matrix_is_quantised_as_it_is_alone(backend, group_size):
    def quantized(x):
        q = ng.quantize(x, "uint4", per="column", group_size=group_size, device=backend.device)
        again = pickle.loads(pickle.dumps(ng.pack(q, device=backend.device))).unpack()
        found = again.values, again.scale, again.zero_point, q.dequantize()
        return [backend.to_host(part) for part in found]

    x = random((3, 70, 45))
    for whole, *each in zip(quantized(x), *map(quantized, x), strict=True):
        assert_same_bits(whole, np.stack(each))


@pytest.mark.one_isa
def test_an_unpacked_stack_in_groups_is_a_batch_for_matmul(backend):
    b = specs.Quantized(random((3, 70, 45), "int4"), scales((3, 3, 45)), None, 32)
    for a in (random((3, 5, 70)), random((3, 5, 70), "int8")):
        for x, values, scale, found in zip(a, b.values, b.scale, backend.call(ng.matmul, a, b), strict=True):
            oracle.matmul(x, specs.Quantized(values, scale, None, 32)).check(found)


@pytest.mark.one_isa
def test_each_matrix_has_its_column_sums(backend):
    sum_columns(packed := backend.call(ng.pack, b := random((3, 70, 45), "int8")))
    sums = packed._values.site.download(packed._values.sums.array)
    np.testing.assert_array_equal(sums, b.sum(1, keepdims=True))


def test_a_stack_packs_with_no_copy_beside_it():
    b = random((128, 256, 192), "int4")
    ng.pack(b)
    tracemalloc.start()
    packed, peak = ng.pack(b), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.05 * packed.nbytes


def test_only_indexed_matmul_takes_a_packed_stack():
    packed, a = ng.pack(random((3, 8, 20))), random((3, 2, 8))
    for call in [
        lambda: ng.matmul(a, packed),
        lambda: a @ packed,
        lambda: ng.top_k(a, packed, 2),
        lambda: packed.take([0]),
        lambda: ng.fuse(lambda x: x @ packed)(a),
        lambda: ng.fuse(lambda i: packed.take(i))(np.arange(2)),
    ]:
        with refused(ValueError, "stack", "indexed_matmul"):
            call()
    with refused(ValueError, "2-D", "3-D"):
        ng.pack(random((2, 2, 2, 2)))
    with refused(ValueError, "scale", "(3, 2, 20)"):
        ng.Quantized(random((3, 8, 20), "int8"), scales((3, 20)), None, 4)
