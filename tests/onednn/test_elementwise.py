import numpy as np
import pytest

import numgemm as ng
from peers import onednn
from tests.harness import assert_same_bits
from tests.onednn.twin import assert_agree, compare
from tests.operands import poisoned, random

SHAPE = (2, 19, 5, 7)


@pytest.mark.parametrize("op", "add sub mul div min max ge gt le lt eq ne".split())
def test_binary_ops(op):
    # Few distinct values, so that some are equal; and no zero.
    x, y = (random(SHAPE, "int8", limit=3).astype(np.float32) + 0.5 for _ in range(2))
    compare("binary", op, x, y, shape=SHAPE)


@pytest.mark.parametrize("y_shape", [(1, 1, 1, 1), (1, 19, 1, 1), (2, 1, 5, 7), (1, 1, 1, 7)], ids=str)
def test_broadcasting_with_scales_and_post_ops(y_shape):
    post_ops = [ng.Eltwise("relu", 0.1), ng.Binary("add", random((1, 19, 1, 1)))]
    x, y = random(SHAPE), random(y_shape)
    compare("binary", "sub", x, y, shape=SHAPE, x_scale=0.5, y_scale=-3.0, post_ops=post_ops)


@pytest.mark.parametrize(("x_type", "y_type"), [("uint8", "uint8"), ("int8", "uint8")])
@pytest.mark.parametrize("scales", [{}, {"x_scale": 0.5, "y_scale": 0.25}], ids=["plain", "scaled"])
def test_bytes_saturate_and_round_half_to_even(x_type, y_type, scales):
    x, y = random(SHAPE, x_type), random(SHAPE, y_type)
    compare("binary", "add", x, y, shape=SHAPE, dtype=x_type, exact=True, **scales)


@pytest.mark.parametrize("count", [1, 3, 8])
def test_sum(count):
    compare("sum", [random(SHAPE) for _ in range(count)], random((count,)).tolist(), shape=SHAPE)


def test_sum_of_mixed_types():
    arrays = [random(SHAPE, dtype) for dtype in ("int8", "float32", "uint8")]
    compare("sum", arrays, [0.5, 2.0, -0.25], shape=SHAPE)


@pytest.mark.parametrize(
    ("tag", "shape"),
    [
        ("aBc8b", (2, 19, 5)),
        ("aBcd8b", SHAPE),
        ("aBcd16b", SHAPE),
        ("ABcd16a16b", SHAPE),
        ("aBcde16b", (*SHAPE, 3)),
    ],
)
def test_blocked_layouts_hold_the_same_bytes(tag, shape):
    x = random(shape)
    ours = ng.reorder(x, tag).data
    theirs = poisoned(ours.shape, "float32")
    onednn.reorder(x, onednn.Blocked(theirs, shape, tag))()
    assert_same_bits(ours, theirs)


def test_blocked_binary_leaves_the_same_padding():
    x, y = (ng.reorder(random(SHAPE), "nChw16c") for _ in range(2))
    ours = ng.binary("add", x, y, post_ops=["exp"]).data
    theirs = poisoned(ours.shape, "float32")
    blocked = (onednn.Blocked(data, SHAPE, "aBcd16b") for data in (x.data, y.data, theirs))
    onednn.binary("add", *blocked, post_ops=[onednn.Eltwise("exp")])()
    assert_agree(ours, theirs)
