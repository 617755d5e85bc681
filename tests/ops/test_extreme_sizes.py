"""Empty arrays with long axes come back at once, and sizes that no memory holds are refused."""

import types

import numpy as np
import pytest

import numgemm as ng
from tests.harness import refused

pytestmark = pytest.mark.one_isa

LONG = 2**40


def empty(*shape, dtype=np.float32):
    return np.empty(shape, dtype)


def spread(*shape):
    return np.broadcast_to(np.ones(1, np.float32), shape)


centre = ng.fuse(lambda x: x - x.sum(-1, keepdims=True))


def test_empty_results(backend):
    tall, wide, ones = empty(LONG, 0), empty(0, LONG), np.ones(3, np.float32)
    for x in (tall, wide):
        for function in (centre, ng.softmax, ng.layer_norm):
            assert backend.call(function, x).shape == x.shape
        assert backend.call(centre, x, out=x) is x
        assert backend.call(ng.pack, x).unpack().shape == x.shape
    found, other = backend.call(ng.fuse(lambda x, y: (centre(x), y + 1)), tall, ones)
    assert (found.shape, other.tolist()) == (tall.shape, [2, 2, 2])
    assert backend.call(ng.matmul, tall, empty(0, 0, dtype="int8"), a_quantize="uint8").shape == tall.shape
    assert backend.call(ng.quantize, tall, per="column", group_size=32).shape == tall.shape


def test_empty_packed_matrices(backend):
    wide = ng.pack(empty(0, LONG, dtype="int8"), device=backend.device)
    assert ng.matmul(empty(0, 0, dtype="int8"), wide, a_zero_point=1, device=backend.device).shape == (
        0,
        LONG,
    )
    assert ng.pack(empty(LONG, 0, dtype="int4"), device=backend.device).take([]).shape == (0, LONG)


def test_the_best_of_empty_sums(backend):
    values, columns = backend.call(ng.top_k, empty(2, 0), empty(0, LONG), 3, bias=np.float32([[1], [2]]))
    assert (values.tolist(), columns.tolist()) == ([[1] * 3, [2] * 3], [[0, 1, 2]] * 2)
    assert backend.call(ng.top_k, empty(1, 0), empty(0, 3), 1, bias=np.float32([1, 2, 3]))[1] == 2


@pytest.mark.parametrize("kind", ["Q4_0", "Q4_K", "F32"])
def test_an_empty_gguf_tensor(kind):
    def tensor(*shape):
        described = {"tensor_type": types.SimpleNamespace(name=kind), "shape": np.array(shape, np.uint64)}
        return types.SimpleNamespace(name="w", data=empty(0), **described)

    for shape in ((0, LONG), (LONG, 0)):
        assert ng.from_gguf(tensor(*shape)).shape == shape
    with refused(ValueError, "w", "damaged"):
        ng.from_gguf(tensor(0, 2**63))


def test_absurd_sizes(backend):
    for size in (LONG, 2**54):
        with refused(ValueError, size, "heads", "last axis"):
            backend.call(ng.attention, spread(1, size), spread(1, size), spread(1, 1))
    for function, *operands in [
        (ng.matmul, spread(1, 2**54), spread(2**54, 1)),
        (ng.einsum, "i->", spread(2**54)),
        (ng.fuse(lambda x: x.sum()), spread(2**54)),
        (ng.attention, empty(1, 0), empty(2**54, 0), spread(2**54, 1)),
    ]:
        with refused(ValueError, 2**54, "2**48", "broadcast"):
            backend.call(function, *operands)
    with refused(ValueError, "batch", 2**70):
        ng.gemm("N", "N", 0, 0, 0, empty(0), 1, empty(0), 1, empty(0), 1, batch=2**70)
