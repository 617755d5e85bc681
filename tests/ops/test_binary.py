"""`binary`: twelve ops, broadcasting, scales and mixed types."""

import itertools

import numpy as np
import pytest

import numgemm as ng
from tests.harness import check_binary, tiers
from tests.operands import LAYOUTS, array, beside_unmapped_page, place, poisoned, random
from tests.oracle import dtypes
from tests.oracle.post_ops import BINARY_OPS
from tests.specs import Accumulate, Binary, OnHost, Prelu


def awkward(dtype):
    if dtype in dtypes.FLOATS:
        return array([0.0, -0.0, 1, -1, 0.1, 6e4, np.inf, -np.inf, np.nan], dtype)
    low, high = dtypes.limits(dtype)
    return array([low, low + 1, 0, 1, high // 2, high - 1, high], dtype)


def test_int32_products_saturate_exactly_at_the_limits(backend):
    x = np.array([1, 2, 3, 255, 46340, 46341, 65536, 2**24 + 1, 2**30, 2**31 - 1])[:, None]
    edges = np.array([2**31, 2**32, 3 * 2**31])[:, None, None] // x + np.arange(-2, 3)
    y = np.concatenate([edges, -edges]).clip(-(2**31), 2**31 - 1).astype("int32")
    for sign in (1, -1):
        check_binary(backend, "mul", (sign * x).astype("int32"), y)
    check_binary(backend, "mul", y, -3)
    check_binary(backend, "mul", *random((2, 300), "int32", limit=30_000))


def every_pairing(x_type, y_type):
    x, y = (np.concatenate([awkward(t), random(30, t)]) for t in (x_type, y_type))
    return x[:, None], y


@pytest.mark.parametrize(
    ("op", "dtype"),
    tiers(
        every_unit=[("add", "float32"), ("max", "float32"), ("ne", "float32"), ("add", "uint8"),
                   ("mul", "int64")],
        one_isa=[(op, "float32") for op in BINARY_OPS]
        + [("sub", "uint8"), ("mul", "int8"), ("div", "int16"), ("min", "uint32"), ("add", "int32"),
           ("gt", "uint64"), ("eq", "int64"), ("add", "bool"), ("mul", "float16"), ("sub", "bfloat16"),
           ("div", "float64"), ("mul", "uint32")],
        exhaustive=itertools.product(BINARY_OPS, dtypes.STORABLE),
    ),
)  # fmt: skip
def test_ops(backend, op, dtype):
    check_binary(backend, op, *every_pairing(dtype, dtype))


@pytest.mark.parametrize(
    ("x_type", "y_type"),
    tiers(
        one_isa=[("int8", "uint8"), ("uint32", "int8"), ("float16", "bfloat16"), ("uint8", "float16"),
                 ("int32", "float32"), ("bool", "uint64")],
        exhaustive=[
            (x, y) for x, y in itertools.combinations(dtypes.STORABLE, 2)
            if not ("uint64" in (x, y) and (dtypes.is_signed(x) or dtypes.is_signed(y)))
        ],
    ),
)  # fmt: skip
def test_mixed_types(backend, x_type, y_type):
    check_binary(backend, "sub", *every_pairing(x_type, y_type))


@pytest.mark.one_isa
def test_integers_saturate_and_stay_exact(backend):
    assert backend.call(ng.binary, "add", array([200], "uint8"), array([100], "uint8")) == 255
    assert backend.call(ng.binary, "add", array([2**62 + 1], "int64"), 2) == 2**62 + 3
    check_binary(backend, "mul", awkward("uint32"), 2**32 - 1)
    check_binary(backend, "mul", awkward("int8"), -(2**40))
    check_binary(backend, "mul", *every_pairing("int32", "int32"), out_dtype="int64")


@pytest.mark.one_isa
@pytest.mark.parametrize(
    ("dtype", "scalar"),
    [("uint8", 100), ("uint8", -300), ("int8", 10**6), ("uint8", 0.5), ("float16", 2.5), ("bool", 2),
     ("float32", np.float64(0.1)), ("uint64", 2**64 - 1)],
)  # fmt: skip
def test_python_scalars_are_weak(backend, dtype, scalar):
    check_binary(backend, "sub", scalar, random(50, dtype))


@pytest.mark.one_isa
def test_narrow_integers_and_a_python_float_need_no_float64_for_a_narrow_result(backend):
    x = random(50, "uint8")
    result = check_binary(backend, "mul", x, 0.1, out_dtype="float32")
    np.testing.assert_array_equal(result, x * np.float32(0.1))
    assert check_binary(backend, "div", random(50, "int16"), random(50, "uint16")).dtype == np.float32


def test_two_scalars():
    assert ng.binary("add", 1, 2.5) == 3.5


@pytest.mark.parametrize(
    ("x_shape", "y_shape"),
    [((), ()), ((1,), (70,)), ((37, 1), (1, 45)), ((2, 19, 5, 7), (19, 1, 1)), ((2, 5, 7, 19), (19,)),
     ((3000, 3), (3,)), ((3000, 3), (3000, 1)), ((2, 1) * 6, (1, 2) * 6), ((0, 5), (1, 5)), ((3, 0), ()),
     ((1_000_003,), (1_000_003,)), ((3, 200_001), (3, 1)), ((700, 701), (701,))],
    ids=str,
)  # fmt: skip
def test_broadcasting(backend, x_shape, y_shape):
    x, y = random(x_shape), random(y_shape)
    check_binary(backend, "sub", place(x), place(y))
    check_binary(backend, "sub", place(y), place(x))


@pytest.mark.parametrize("dtype", tiers(["float32"], ["uint8"], ["bfloat16", "float64"]))
def test_any_strides(backend, dtype):
    for layout, other in itertools.product(LAYOUTS, ("C", "F")):
        x, y = random((3, 37, 45), dtype), random((3, 37, 45), dtype)
        check_binary(backend, "add", place(x, layout), place(y, other))
        check_binary(backend, "add", place(x, other), place(y, layout), out=poisoned(x.shape, dtype, layout))


@pytest.mark.parametrize("dtype", tiers(["float32", "uint8"], exhaustive=["float16", "float64"]))
def test_every_length_up_to_a_page_edge(backend, dtype):
    for size, side in itertools.product(range(1, 140), ("start", "end")):
        x, y, out = (beside_unmapped_page(random(size, dtype), side) for _ in range(3))
        check_binary(backend, "add", x, y, out=out)


@pytest.mark.one_isa
@pytest.mark.parametrize(
    "scale", [0.5, np.float32(0.5), np.float32([0.5]), OnHost(np.float32([0.5]))], ids=repr
)
def test_scales(backend, scale):
    check_binary(backend, "add", random((9, 50), "int8"), random(50, "uint8"), x_scale=scale, y_scale=-2)


def test_post_ops(backend):
    post_ops = ["swish", Binary("mul", random((9, 1))), Prelu(random(50)), Accumulate(0.5, 3)]
    out = place(random((9, 50), "int8"))
    check_binary(backend, "add", random((9, 50)), random(50), x_scale=30, post_ops=post_ops, out=out)


@pytest.mark.one_isa
def test_a_comparison_with_post_ops_gives_floats(backend):
    result = check_binary(backend, "gt", random(50, "int8"), 0, post_ops=[Binary("mul", 0.5)])
    assert result.dtype == np.float32
