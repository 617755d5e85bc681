"""Blocked layouts: `reorder`, and `binary` and `sum` over blocked operands."""

import pickle

import numpy as np
import pytest

import numgemm as ng
from tests import oracle
from tests.harness import assert_same_bits, tiers
from tests.operands import place, random
from tests.specs import Binary, Blocked

pytestmark = pytest.mark.one_isa

SHAPE = (3, 19, 4, 5)


def check_blocked(backend, result, expected, layout):
    assert isinstance(result, ng.BlockedArray)
    assert (result.layout, result.shape) == (layout, expected.shape)
    expected.map(lambda x: oracle.blocked_data(x, layout)).check(backend.to_host(result.data))


@pytest.mark.parametrize("dtype", tiers(["float32", "int8"], exhaustive=["bfloat16", "float64"]))
@pytest.mark.parametrize(
    ("layout", "shape"),
    [("nChw16c", SHAPE), ("nChw8c", (2, 16, 3, 3)), ("aBcd16b", (1, 1, 2, 2)), ("aBc8b", (2, 9, 5)),
     ("nCdhw16c", (2, 17, 2, 3, 2)), ("NChw16n16c", (17, 19, 2, 3)), ("ABcd16b16a", (3, 33, 1, 2)),
     ("Abcd4a", SHAPE), ("aB8b", (3, 5)), ("nChw16c", (0, 5, 2, 2))],
    ids=str,
)  # fmt: skip
def test_reorder_there_and_back(backend, layout, shape, dtype):
    x = random(shape, dtype)
    blocked = backend.call(ng.reorder, place(x, "padded"), layout)
    assert (blocked.shape, blocked.dtype, blocked.layout) == (shape, x.dtype, layout)
    assert_same_bits(backend.to_host(blocked.data), oracle.blocked_data(x, layout))
    assert_same_bits(backend.to_host(ng.reorder(blocked, "plain")), x)


def test_reorder_between_layouts(backend):
    x = random(SHAPE)
    for layout in ("nChw8c", "nChw16c", "NChw16n16c"):
        result = backend.call(ng.reorder, Blocked(x, "nChw16c"), layout)
        assert_same_bits(backend.to_host(result.data), oracle.blocked_data(x, layout))


@pytest.mark.parametrize(
    ("op", "post_ops"), [("sub", []), ("eq", []), ("div", []), ("add", ["exp"])], ids=str
)
def test_the_padding_of_a_result_is_zero(backend, op, post_ops):
    x, y = Blocked(random(SHAPE), "nChw16c"), Blocked(random(SHAPE), "nChw16c")
    result = backend.call(ng.binary, op, x, y, post_ops=post_ops)
    check_blocked(backend, result, oracle.binary(op, x, y, post_ops=post_ops), "nChw16c")


@pytest.mark.parametrize("layout", ["nChw8c", "NChw16n16c"])
def test_blocked_beside_plain_and_other_layouts(backend, layout):
    x = Blocked(random(SHAPE), layout)
    for y in [random(SHAPE), random((19, 1, 1)), random(5), Blocked(random(SHAPE), "nChw16c"),
              Blocked(random((1, 19, 1, 1)), layout), Blocked(random((3, 1, 4, 5)), layout)]:  # fmt: skip
        check_blocked(backend, backend.call(ng.binary, "sub", x, y), oracle.binary("sub", x, y), layout)
    plain = random(SHAPE)
    check_blocked(backend, backend.call(ng.binary, "sub", plain, x), oracle.binary("sub", plain, x), layout)


def test_a_blocked_post_op_operand(backend):
    x, z = random(SHAPE), random(SHAPE)
    result = backend.call(
        ng.binary, "sub", Blocked(x, "nChw8c"), 1, post_ops=[Binary("mul", Blocked(z, "nChw8c"))]
    )
    check_blocked(backend, result, oracle.binary("sub", x, 1, post_ops=[Binary("mul", z)]), "nChw8c")


def test_out_decides_the_layout(backend):
    x, y = Blocked(random(SHAPE), "nChw16c"), random(SHAPE)
    expected = oracle.binary("sub", x, y)
    check_blocked(backend, backend.call(ng.binary, "sub", x, y, out=Blocked(y, "nChw8c")), expected, "nChw8c")
    expected.check(backend.call(ng.binary, "sub", x, y, out=np.empty_like(y)))


def test_dirty_padding_neither_leaks_nor_stays():
    x = random(SHAPE)
    blocked = ng.reorder(x, "nChw16c")
    blocked.data[:, 1, :, :, 3:] = np.nan
    assert ng.binary("add", blocked, blocked, out=blocked) is blocked
    assert_same_bits(blocked.data, oracle.blocked_data(x + x, "nChw16c"))


@pytest.mark.parametrize("count", [3, 17])
def test_sum(backend, count):
    arrays = [
        random(SHAPE),
        *(Blocked(random(SHAPE), ("nChw8c", "nChw16c")[i % 2]) for i in range(count - 1)),
    ]
    weights = [0.5] * count
    check_blocked(backend, backend.call(ng.sum, arrays, weights), oracle.sum(arrays, weights), "nChw8c")


def test_pickle():
    x = random(SHAPE)
    assert_same_bits(ng.reorder(pickle.loads(pickle.dumps(ng.reorder(x, "nChw8c"))), "plain"), x)
