"""The reference kernels against the oracle, and the tuned kernels against them."""

import importlib.util
import inspect

import numpy as np
import pytest

import numgemm as ng
from numgemm import reference
from tests import oracle
from tests.api.test_gemm import Buffer
from tests.harness import assert_same_bits, refused, tiers, untouched
from tests.operands import place, poisoned, random
from tests.specs import Accumulate

pytestmark = pytest.mark.one_isa

NAMES = "abs clip elu exp gelu gelu_tanh hardsigmoid hardswish log mish round sigmoid silu softplus sqrt tanh"


@pytest.fixture
def plain(backend):
    """Runs a reference function on the back end's device if it has one there, and else on the CPU."""
    if backend.device == "sycl" and importlib.util.find_spec("numba_dpex"):
        return backend.call
    return lambda function, *arguments, **keywords: function(*arguments, **keywords)


def assert_agree(tuned, stated):
    """Two results within the oracle's bounds may still differ by their roundings."""
    assert (tuned.dtype, tuned.shape) == (stated.dtype, stated.shape)
    if stated.dtype.kind == "f":
        np.testing.assert_allclose(tuned, stated, 2e-5, 2e-5 * np.nanmax(abs(stated), initial=0))
    else:
        assert abs(tuned.astype(object) - stated).max() <= 1


def test_they_have_the_public_signatures():
    for name in reference.__all__:
        assert inspect.signature(getattr(reference, name)) == inspect.signature(getattr(ng, name))


@pytest.mark.parametrize(
    ("types", "alpha", "beta", "post_ops"),
    tiers(
        one_isa=[("float32 float32 float32", 1.5, -0.5, ("relu",))],
        slow=[("uint8 int8 int32", 1, 1, ())],
        exhaustive=[
            ("uint8 int8 int8", 0.001, 0.5, ("gelu",)),
            ("int8 float32 float64", 1, 0, ()),
            ("int16 int16 int64", 1, 1, ()),
            ("int32 int32 int32", 1, 1, ()),
            ("bool bool uint8", 1, 0, ()),
        ],
    ),
)
def test_gemm(backend, plain, types, alpha, beta, post_ops):
    a_type, b_type, c_type = types.split()
    for order, transa, transb, mask in (
        ("C", False, True, 0b101),
        ("F", True, False, 0b010),
        ("F", False, False, 0),
    ):
        a = Buffer(3, 7, 9, a_type, (order == "C") != transa, 2, 1)
        b = Buffer(3, 9, 5, b_type, (order == "C") != transb, 1, 4)
        c = Buffer(3, 7, 5, c_type, order == "C", 3, 2)
        bias = random(40, "int32" if alpha == 1 else "float32", limit=100)
        shape = [size if mask >> axis & 1 else 1 for axis, size in enumerate((3, 7, 5))]
        zeros = {"a_zero_point": 3, "b_zero_point": random(5, b_type)} if b_type.startswith("int") else {}
        terms = {"bias": bias[2 : 2 + np.prod(shape)].reshape(shape), "out_zero_point": 7, **zeros}
        terms |= {
            "a_scale": None if alpha == 1 else alpha,
            "post_ops": [Accumulate(beta)] * (beta != 0) + [*post_ops],
        }
        expected = oracle.matmul(a.matrices, b.matrices, out=c.matrices, **terms)
        keywords = {"order": order, "alpha": alpha, "beta": beta, "batch": 3, "post_ops": post_ops, **zeros}
        keywords |= {"bias": bias, "bias_mask": mask, "offset_bias": 2, "c_zero_point": 7}
        for name, x in zip("abc", (a, b, c), strict=True):
            keywords |= {f"offset_{name}": x.offset, f"stride_{name}": x.stride}
        head, tuned = (transa, transb, 7, 5, 9, a.flat, a.ld, b.flat, b.ld), c.flat.copy()
        with untouched([a.flat, b.flat, c.flat], but=c.matrices):
            assert plain(reference.gemm, *head, c.flat, c.ld, **keywords) is c.flat
        expected.check(c.matrices)
        backend.call(ng.gemm, *head, tuned, c.ld, **keywords)
        (assert_same_bits if alpha == 1 and c.flat.dtype.kind != "f" else assert_agree)(tuned, c.flat)


@pytest.mark.slow
def test_gemm_wraps_32_bit_sums_and_may_overwrite_its_factor(backend, plain):
    a = random(16, "int32")
    expected, tuned = oracle.matmul(a.reshape(4, 4), a.reshape(4, 4)), a.copy()
    expected.check(plain(reference.gemm, "N", "N", 4, 4, 4, a, 4, a, 4, a, 4).reshape(4, 4))
    assert_same_bits(backend.call(ng.gemm, "N", "N", 4, 4, 4, tuned, 4, tuned, 4, tuned, 4), a)


@pytest.mark.parametrize(
    ("op", "types", "options"),
    [
        *tiers(
            one_isa=[("mul", "float32 int8", "scaled")],
            slow=[("sub", "uint8 uint8", ""), ("lt", "float32 float32", "")],
        ),
        *[
            pytest.param(op, "float64 int32", "", marks=pytest.mark.exhaustive)
            for op in "add div min max ge gt le eq ne".split()
        ],
        *[
            pytest.param("mul", f"{t} {t}", "", marks=pytest.mark.exhaustive)
            for t in ("uint32", "int64", "uint64", "bool")
        ],
        pytest.param("add", "float32 float32", "rounded", marks=pytest.mark.exhaustive),
    ],
)
def test_binary(backend, plain, op, types, options):
    x_type, y_type = types.split()
    options = {
        "scaled": {"x_scale": 0.5, "y_scale": -2, "post_ops": ["relu"]},
        "rounded": {"x_scale": 100, "out_dtype": "int8"},
    }.get(options, {})
    x = place(random((3, 1, 5), x_type), "F")
    for y in (random((4, 1), y_type), random((3, 4, 5), y_type), 1):
        stated = plain(reference.binary, op, x, y, **options)
        oracle.binary(op, x, y, **options).check(stated)
        assert_agree(backend.call(ng.binary, op, x, y, **options), stated)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [*NAMES.split(), "square"])
def test_activations(plain, name):
    x = np.float32([-80, -3.5, -2.5, -0.3, 0.4, 1.5, 2.5, 7, 80, np.nan])
    oracle.binary("add", x, 0, post_ops=[name]).check(plain(reference.binary, "add", x, 0, post_ops=[name]))


@pytest.mark.parametrize(
    ("types", "scales"), tiers(one_isa=[("float32 uint8", (0.5, -2))], slow=[("int8 uint8", None)])
)
def test_sum(backend, plain, types, scales):
    arrays = [random((4, 9), name) for name in types.split()]
    expected = oracle.sum(arrays, scales)
    out = poisoned(expected.shape, expected.dtype, "padded")
    assert plain(reference.sum, arrays, scales, out=out) is out
    expected.check(out)
    assert_agree(backend.call(ng.sum, arrays, scales), out)


def test_what_they_refuse():
    x, out = random((2, 8, 1, 1)), poisoned((2, 8, 1, 1), "float32")
    for arguments, keywords, mention in (
        ((x.astype("float16"), x), {}, "float16"),
        ((x, ng.reorder(x, "nChw8c")), {}, "BlockedArray"),
        ((x, x), {"post_ops": ["relu", "exp"]}, "post_ops"),
        ((x, x), {"post_ops": [ng.Eltwise("relu", 0.1)]}, "post_ops"),
    ):
        with refused(TypeError, mention, out=out):
            reference.binary("add", *arguments, out=out, **keywords)
    with refused(TypeError, "bfloat16"):
        reference.sum([x], out_dtype="bfloat16")
    with refused(ValueError, "a", "elements", out=(c := poisoned((4,), "float32"))):
        reference.gemm("N", "N", 2, 2, 2, random(3), 2, random(4), 2, c, 2)


def test_on_other_devices(backend):
    x = random(5)
    if backend.device == "cuda":
        with refused(TypeError, "cuda"):
            reference.sum([x, x], device="cuda")
    elif backend.device == "sycl" and not importlib.util.find_spec("numba_dpex"):
        with refused(ng.DeviceError, "numba-dpex", "sycl", "extra"):
            reference.sum([x, x], device="sycl")
    else:
        assert_same_bits(reference.sum([x, x], [1, 1], device=backend.device), x + x)
