"""`matmul` inside `@numba.njit`. tests/process covers `cache=True`."""

import numba
import numpy as np
import pytest
from numba.core.errors import TypingError

import numgemm as ng
from tests import oracle
from tests.harness import tiers, untouched
from tests.operands import factors, full, place, poisoned, random


@numba.njit
def product(a, b):
    return ng.matmul(a, b)


@numba.njit
def layer(a, b, bias, out):
    return ng.matmul(a, b, bias=bias, out=out)


def test_integers_and_batches():
    p = np.array([[1, 2], [3, 4]])
    assert product(p, p).tolist() == [[7, 10], [15, 22]]
    np.testing.assert_array_equal(product(np.ones((2, 1, 3)), np.ones((3, 2))), np.full((2, 1, 2), 3.0))


@pytest.mark.parametrize(
    ("a_type", "b_type"),
    tiers(
        [("float32", "float32"), ("uint8", "int8")],
        exhaustive=[("bool", "bool"), ("int16", "float32"), ("int32", "int32")],
    ),
)
def test_types_and_sizes(a_type, b_type):
    for m, n, k in [(4, 4, 4), (3, 5, 7), (1, 131, 70), (131, 2, 70), (150, 131, 700), (0, 3, 3), (3, 3, 0)]:
        a, b = factors(m, n, k, a_type, b_type)
        oracle.matmul(a, b).check(product(a, b))


def test_a_long_sum_of_bytes_is_exact_or_refused():
    a, b = full((1, 140_000), 255, "uint8"), full((140_000, 1), -128, "int8")
    assert layer(a, b, None, np.zeros((1, 1), np.int64)).item() == -255 * 128 * 140_000
    try:
        assert product(a, b).item() == -255 * 128 * 140_000
    except ValueError as error:  # a compiled caller's result type cannot depend on K
        assert "out" in str(error)


def test_wide_sums_and_terms_do_not_wrap():
    for m, n, k in [(1, 1, 511), (1, 1, 512), (5, 70, 600), (70, 5, 600), (40, 40, 600)]:
        a, b, out = full((m, k), -32768, "int16"), full((k, n), -128, "int8"), poisoned((m, n), "uint64")
        assert (layer(a, b, np.uint64(2**63), out) == 2**63 + k * 2**22).all()


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    tiers(
        [((9,), (9,)), ((9,), (3, 9, 5)), ((1, 4, 9), (3, 9, 5))],
        exhaustive=[((9,), (9, 5)), ((4, 9), (9,)), ((3, 4, 9), (9,)), ((4, 9), (3, 9, 5))],
    ),
    ids=str,
)
def test_ranks(a_shape, b_shape):
    a, b = random(a_shape), random(b_shape)
    result = product(a, b)
    oracle.matmul(a, b).check(np.float32(result) if type(result) is float else result)  # as Numba boxes it


def test_bias_out_strides_and_overlap():
    for n in (4, 90):
        a, b, bias = (place(random(shape), "stepped") for shape in [(n, n), (n, n), n])
        for out in (poisoned((n, n), "float32", "reversed"), a, b.T):
            expected = oracle.matmul(a, b, bias=bias)
            with untouched([a, b, bias, out], but=out):
                layer(a, b, bias, out)
            expected.check(out)


def test_bad_shapes_are_refused():
    a, b, bias, out = (place(random(shape), "stepped") for shape in [(3, 4), (4, 5), 5, (3, 5)])
    overlapping = np.lib.stride_tricks.as_strided(out, (3, 5), (4, 4))
    for arguments in [
        (a, b[:3], bias, out),
        (a, b, bias[:4], out),
        (a, b, bias, out[:2]),
        (a, b, bias, overlapping),
    ]:
        with untouched([out]), pytest.raises(ValueError):
            layer(*arguments)


def test_inside_prange():
    @numba.njit(parallel=True)
    def products(a, b, out):
        for i in numba.prange(len(a)):
            ng.matmul(a[i], b[i], out=out[i])

    a, b, out = random((12, 150, 140)), random((12, 140, 130)), poisoned((12, 150, 130), "float32")
    products(a, b, out)
    oracle.matmul(a, b).check(out)


@numba.njit
def scaled(a, b, a_scale, b_scale, out_scale, out):
    return ng.matmul(
        a, b, bias=0.5, out=out, out_dtype=np.float32, a_scale=a_scale, b_scale=b_scale, out_scale=out_scale,
        post_ops=("hardswish", "relu"),
    )  # fmt: skip


def check_scaled(a, b, a_scale, b_scale, out_scale, out=None):
    terms = {"bias": 0.5, "a_scale": a_scale, "b_scale": b_scale, "out_scale": out_scale}
    expected = oracle.matmul(a, b, post_ops=["hardswish", "relu"], out_dtype="float32", **terms)
    expected.check(scaled(a, b, a_scale, b_scale, out_scale, out))


@pytest.mark.parametrize(
    ("m", "n", "k"),
    tiers([(3, 5, 7)], exhaustive=[(1, 131, 70), (131, 2, 70), (150, 131, 700), (3, 3, 0), (2, 2, 140_000)]),
)
def test_scales_and_post_ops(m, n, k):
    a, b = random((2, m, k), "uint8"), random((k, n), "int8")
    for rows, columns in [((2, m, 1), (1, 1, n)), ((1, m, 1), (2, 1, n))]:  # only the first folds the batch
        check_scaled(a, b, random(rows), random(columns), 0.3)
    for name, rows, columns in [("a_scale", (1, 1, n + 1), (1, 1, n)), ("b_scale", (1, m, 1), (1, 2, n))]:
        with pytest.raises(ValueError, match=name):
            scaled(a, b, random(rows), random(columns), 0.3, None)


@pytest.mark.exhaustive
def test_scales_beside_vectors_and_on_out():
    check_scaled(random((4, 9)), random(9), random((4, 1)), 2, random(4))
    check_scaled(random(9), random((3, 9, 5)), np.array(0.5), random((3, 1, 5)), random((3, 5)))
    a, b, out = random((90, 9)), random((9, 90)), random((90, 90))
    check_scaled(a, b, out[::-1, :1], None, None, out)
    with untouched([out]), pytest.raises(ValueError, match="out_scale"):
        scaled(a, b, None, None, random(7), out)


@pytest.mark.exhaustive
def test_every_spelling_gives_the_python_calls_result():
    def spellings(a, b):
        return (
            ng.matmul(a, b, out_dtype="int8", out_scale=300.0, post_ops=["relu"]),
            ng.matmul(a, b, out_dtype=a.dtype, b_scale=0.01, post_ops=["abs", "sqrt", "gelu"]),
            ng.matmul(a, b, out_dtype=float, post_ops=()),
            ng.matmul(a, b, a_scale=0.25),
        )

    a, b = factors(5, 7, 9, "uint8", "int8")
    for ours, theirs in zip(numba.njit(spellings)(a, b), spellings(a, b), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.exhaustive
def test_a_list_of_post_ops_that_changed_is_refused():
    @numba.njit
    def changing(a):
        names = ["relu"]
        names[0] = "tanh"
        return ng.matmul(a, a, post_ops=names)

    with pytest.raises(ValueError, match="post_ops must be constant"):
        changing(np.ones((2, 2)))


doubled = ng.fuse(lambda x: x * 2)


def plan():
    return ng.MatmulPlan(*[ng.TensorDesc((2, 2), "float32")] * 3)


@pytest.mark.parametrize(
    ("function", "make", "words"),
    [
        (lambda a, x: ng.matmul(a, a, a_zero_point=x), int, "matmul does not support a_zero_point"),
        (lambda a, x: ng.matmul(a, a, post_ops=(x,)), lambda: "relu", "post_ops must be constant names"),
        (
            lambda a, x: ng.matmul(a, a, post_ops=(x,)),
            lambda: ng.Eltwise("relu"),
            "post_ops must be constant",
        ),
        (lambda a, x: ng.matmul(a, a, post_ops=("rellu",)), int, "post_ops has no Eltwise .* 'rellu'"),
        (lambda a, x: ng.matmul(a, a, out_dtype="float16"), int, "out_dtype cannot be float16"),
        (lambda a, x: ng.matmul(a, a, out_dtype=np.complex64), int, ".*complex64"),
        (lambda a, x: ng.matmul(a, a, out=a, out_dtype=np.int8), int, "out_dtype is int8, but out holds"),
        (lambda a, x: ng.matmul(a, x), lambda: np.ones((2, 2), complex), "b must be a real array.*complex"),
        (lambda a, x: ng.matmul(a, x), lambda: ng.pack(random((2, 2))), "b must be .*PackedMatrix"),
        (lambda a, x: ng.softmax(a, axis=0), int, "numgemm.softmax is not supported"),
        (lambda a, x: ng.einsum("ii", a), int, "numgemm.einsum is not supported"),
        (lambda a, x: ng.Eltwise("relu", 0.1), int, "numgemm.Eltwise is not supported"),
        (lambda a, x: doubled(a, out=a), int, "a fused function is not supported"),
        (lambda a, x: x(a), lambda: doubled, "a fused function is not supported"),
        (lambda a, x: ng.matmul(a, a, post_ops=(doubled,)), int, "post_ops must be constant names"),
        (lambda a, x: a @ x, lambda: ng.pack(random((2, 2))), "a numgemm.PackedMatrix is not supported"),
        (lambda a, x: x(a, a), plan, "a numgemm.MatmulPlan is not supported"),
        (lambda a, x: x.values, lambda: ng.Quantized(np.int8([1]), 0.5), "a numgemm.Quantized is not"),
    ],
)
def test_what_is_not_supported_is_named(function, make, words):
    with pytest.raises(TypingError, match=f"inside @njit, {words}"):
        numba.njit(function)(np.ones((2, 2)), make())


@pytest.mark.parametrize("package", ["numgemm", "numgemm.torch"])
def test_every_other_public_name_is_refused(package):
    module = pytest.importorskip(package)
    for name in sorted(set(module.__all__) - {"matmul", "RUNTIME", "DeviceError"}):
        function = getattr(module, name)
        with pytest.raises(TypingError, match=f"inside @njit, {package}.{name} is not supported"):
            numba.njit(lambda x: function(x))(1)  # noqa: B023


def test_object_mode_still_reaches_them():
    multiply = plan()

    @numba.njit
    def outside(a):
        with numba.objmode(result="float32[:, ::1]"):
            result = doubled(multiply(a, a))
        return result

    assert (outside(np.ones((2, 2), np.float32)) == 4).all()
