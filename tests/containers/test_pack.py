"""`pack` and `PackedMatrix`."""

import pickle
import tracemalloc

import numpy as np
import pytest

import numgemm as ng
from tests import oracle, specs
from tests.harness import assert_same_bits, refused, tiers
from tests.operands import LAYOUTS, beside_unmapped_page, factors, place, random, scales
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


@pytest.mark.parametrize("dtype", tiers(["int4"], ["float32", "bfloat16", "int8"], dtypes.ALL))
def test_any_source_packs_to_the_same_bytes(backend, dtype):
    for k, n in [(131, 70), (1100, 33), (9, 4200)]:
        b = random((k, n), dtype)
        sources = [place(b, layout) for layout in LAYOUTS]
        for side in ("start", "end"):
            sources += [beside_unmapped_page(b, side), beside_unmapped_page(b.T, side).T]
        first, *others = (ng.pack(source, device=backend.device) for source in sources)
        assert_same_bits(backend.to_host(first.unpack()), b)
        for other in others:  # padding included
            assert_same_bits(*(x._values.site.download(x._values.data.array) for x in (other, first)))
        assert_same_bits(ng.pack(repeated := np.broadcast_to(b[:, :1], b.shape)).unpack(), repeated)


@pytest.mark.parametrize("order", "CF")
def test_large_matrices_pack_with_no_copy_beside_them(order):
    b = np.asarray(random((1100, 4200), "int8"), order=order)
    ng.pack(b)
    tracemalloc.start()
    packed, peak = ng.pack(b), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.05 * packed.nbytes
    assert_same_bits(packed.unpack(), b)


@pytest.mark.one_isa
def test_terms_are_held_in_c_order_and_their_own_type(backend):
    terms = [place(random((3, 45), t, 15), "F") for t in ("float16", "uint4", "bfloat16")]
    packed = backend.call(ng.pack, specs.Quantized(random((70, 45), "uint4"), *terms[:2], 32, terms[2]))
    for each in (packed, pickle.loads(pickle.dumps(packed))):
        for held, term in zip((each._scale, each._zero_point, each._offset), terms, strict=True):
            assert held.array.strides == (45 * term.itemsize, term.itemsize)
            assert_same_bits(held.site.download(held.array), term)


@pytest.mark.one_isa
def test_protocol_5_hands_the_arrays_out_of_band(backend):
    b, scale, buffers = random((701, 401), "int4"), scales((22, 401)), []
    packed = backend.call(ng.pack, specs.Quantized(b, scale, None, 32))
    stream = pickle.dumps(packed, 5, buffer_callback=buffers.append)
    assert len(stream) < 500 and [x.raw().nbytes for x in buffers] == [(b.size + 1) // 2, scale.nbytes]
    assert all(x.raw().readonly for x in buffers)
    received = [bytearray(x) for x in buffers]
    copies = [
        pickle.loads(stream, buffers=received),
        *(pickle.loads(pickle.dumps(packed, p)) for p in (2, 5)),
    ]
    for memory in received:  # which the matrix must not share
        memory[:] = bytes(len(memory))
    for each in copies:
        assert_same_bits(backend.to_host(each.unpack().values), b)
        assert_same_bits(backend.to_host(each.unpack().scale), scale)


@pytest.mark.one_isa
def test_zero_points_are_checked_wherever_they_lie(backend):
    def pack_after_changing(values, zero_point, device=None):
        weights = ng.Quantized(values, 1.0, zero_point)
        zero_point[1] = 256
        return ng.pack(weights, device=device)

    with refused(ValueError, "zero_point", 256):
        backend.call(pack_after_changing, np.ones((3, 2), np.uint8), np.int32([1, 2]))
