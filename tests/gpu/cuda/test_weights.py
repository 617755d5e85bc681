"""Quantised weights on tensor cores against the oracle, on each generation that this GPU can be."""

import contextlib
import itertools

import numpy as np
import pytest

import numgemm as ng
from numgemm.gpu.cuda.toolchain import driver
from numgemm.gpu.matrix.weights import routes
from tests import oracle
from tests.gpu.cuda.generations import held_to
from tests.gpu.devices import choosing_again, opened
from tests.harness import check, check_matmul
from tests.operands import array, factors, place, poisoned, random, scales
from tests.ops.test_grouped_integers import quantized_by_groups
from tests.oracle import dtypes
from tests.specs import Binary, Packed, Quantized

FP8, FP4 = "float8_e4m3fn", "float4_e2m1fn"
STORED = ["int8", "uint8", "int4", "uint4", FP8, "float8_e5m2", FP4]


@pytest.fixture(params=[(7, 5), (8, 0), (8, 9), (9, 0)], ids="{0[0]}.{0[1]}".format)
def cuda(request):
    backend = opened(request, "cuda")
    with held_to(request.param):
        yield backend


def half():
    return "bfloat16" if driver.device(0).capability >= (8, 0) else "float16"


@contextlib.contextmanager
def on_tile(index, shares=1):
    """Products take one of the kernels that could run them. The list gets how many there were."""
    counts = []

    def choose(problem, kernels, limits, copied):
        counts.append(len(kernels))
        return routes.WeightRoute(kernels[index % len(kernels)], shares)

    with choosing_again() as patch:
        patch.setattr(routes, "choose", choose)
        yield counts
    assert counts


def weights(b, group_size, zero_point=False, offset=False):
    shape = (-(-len(b) // group_size), b.shape[1]) if group_size else b.shape[-1:]
    zero_points = random(shape, b.dtype.name).astype("int32") if zero_point else None
    return Quantized(b, scales(shape, 0.1), zero_points, group_size, random(shape) if offset else None)


@pytest.mark.parametrize(
    ("a_type", "b_type", "group_size", "zero_point", "offset"),
    [(None, "uint4", 128, True, False), ("float16", "int8", None, False, False)]
    + [(None, "int4", 32, False, True), ("int8", "uint4", 64, True, True)]
    + [(None, "uint4", 32, True, True), ("float16", "int8", 128, False, True)]
    + [(None, "int4", 32, False, False), (None, "int8", 16, False, False)],
)
def test_every_tile(cuda, a_type, b_type, group_size, zero_point, offset):
    for index in itertools.count():
        for (m, n, k), shares in [
            ((137, 261, 1000), 1),
            ((3, 70, 3104), 1),
            ((9, 5, 1), 1),
            ((20, 64, 1600), 3),
        ]:
            a, b = factors(m, n, k, a_type or half(), b_type)
            with on_tile(index, shares) as counts:
                check_matmul(cuda, a, Packed(weights(b, group_size, zero_point, offset)))
        if index + 1 == counts[0]:
            break


@pytest.mark.parametrize("b_type", STORED)
@pytest.mark.parametrize("a_type", ["float16", None])
def test_every_stored_value_is_decoded_exactly(cuda, a_type, b_type):
    codes = np.arange(2 ** dtypes.bits(b_type), dtype="uint8").view(dtypes.dtype(b_type))
    k, a_type = 32, a_type or half()
    b = np.zeros((k, k * len(codes)), codes.dtype)  # one value a column, in each place along K
    b[np.arange(b.shape[1]) % k, np.arange(b.shape[1])] = np.repeat(codes, k)
    a = array(2.0 ** (np.arange(k) % 8)[None], a_type)
    with on_tile(0), np.errstate(invalid="ignore"):
        for right in (Packed(b), place(b, "transposed")):
            result = cuda.call(ng.matmul, a, right, out_dtype="float32")
            np.testing.assert_array_equal(result[0], b.astype("float32").sum(0) * np.resize(a[0], b.shape[1]))


@pytest.mark.parametrize(
    ("a_type", "b_type", "group_size", "zero_point", "offset"),
    [
        (None, "int8", 16, True, False),
        (None, "uint8", None, True, True),
        (None, "uint4", 48, True, False),
        (None, "int4", 384, True, False),
        (None, FP4, 32, False, False),
        (None, FP8, 128, False, True),
        (FP8, "int4", 64, False, False),
        ("int8", "int4", None, False, False),
        ("uint8", "uint4", None, True, False),
        ("int8", "int8", 32, False, False),
        ("int8", "int8", 16, False, False),
        ("uint8", "uint4", 16, True, True),
        ("int8", "int4", 128, True, False),
    ],
)
def test_formats(cuda, a_type, b_type, group_size, zero_point, offset):
    for index, (m, n, k) in [(1, (13, 75, 800)), (-1, (70, 136, 403))]:
        a, b = factors(m, n, k, a_type or half(), b_type)
        with on_tile(index):
            check_matmul(cuda, a, Packed(weights(b, group_size, zero_point, offset)))
            if index == 1:
                check_matmul(cuda, a, weights(b, group_size, zero_point, offset))


FP4_CASES = [("int8", 32, True), ("int8", None, False), ("uint8", 64, True)]


@pytest.mark.parametrize(("narrow", "group_size", "is_packed"), FP4_CASES)
def test_a_quantize_beside_four_bit_floats(cuda, narrow, group_size, is_packed):
    a, b = factors(13, 75, 800, "float32", FP4)
    b = weights(b, group_size)
    expected = oracle.matmul(quantized_by_groups(a, narrow, group_size or 800).astype("f4"), b)
    with on_tile(1):
        check(cuda, ng.matmul, expected, a, Packed(b) if is_packed else b, a_quantize=narrow)


def test_groups_beside_a_zero_point_of_a(cuda):
    a, b = factors(20, 72, 300, "uint8", "int8")
    with on_tile(-1):
        check_matmul(
            cuda, Quantized(a, scales((20, 1)), random((20, 1), "uint8")), Packed(weights(b, 32, True))
        )


def test_float32_keeps_its_accuracy_and_its_special_values(cuda):
    a, b = factors(21, 72, 4200, "float32", "uint4")
    a = abs(a)
    a[0, 5], a[1, 70], a[2, 4199], a[3] = np.inf, np.nan, -np.inf, 0
    a[3, 9], b[9] = np.finfo("float32").max, 1
    for index, right in itertools.product((0, -1), (b, weights(b, 64, True))):
        with on_tile(index) if half() == "bfloat16" else contextlib.nullcontext():
            check_matmul(cuda, a, Packed(right))


def test_strides_batches_and_the_epilogue(cuda):
    a, b = factors(40, 72, 208, half(), "int8")
    for index in (1, -1):
        with on_tile(index):
            for layout in ("C", "padded", "padded_transposed", "stepped", "reversed"):
                out = poisoned((40, 72), a.dtype.name, layout)
                check_matmul(cuda, place(a, layout), place(b, layout), out=out)
            check_matmul(cuda, a[:, 1:193], place(b, "transposed")[3:195])
            check_matmul(cuda, np.broadcast_to(a[0], a.shape), place(b, "transposed"))
            stacked = random((3, 1, 72, 208), "int8").transpose(0, 1, 3, 2)
            check_matmul(cuda, random((2, 40, 208), half()), stacked)
            post_ops = ["gelu", Binary("add", random((40, 72), half()))]
            check_matmul(cuda, a, Packed(weights(b, 64)), bias=random(72), post_ops=post_ops)
