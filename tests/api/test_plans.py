"""`MatmulPlan`: validated and compiled when it is made."""

import concurrent.futures
import copy
import dataclasses
import itertools
import pickle

import numpy as np
import pytest

import numgemm as ng
from numgemm import RUNTIME, TensorDesc
from tests import oracle, specs
from tests.fresh import compiling_nothing
from tests.harness import assert_same_bits, check, refused, tiers
from tests.operands import factors, full, place, poisoned, random, scales

ANY = (RUNTIME, RUNTIME)
SIZES = [
    (1, 1, 1),
    (4, 4, 4),
    (1, 300, 200),
    (5, 300, 200),
    (300, 1, 200),
    (300, 3, 200),
    (90, 90, 2),
    (150, 140, 130),
    (3, 3, 0),
    (0, 3, 3),
]


def plan_of(a, b, out, dtype="float32", **keywords):
    return ng.MatmulPlan(TensorDesc(a, dtype), TensorDesc(b, dtype), TensorDesc(out, dtype), **keywords)


def run(backend, plan, expected, a, b, **keywords):
    """Counts the kernels of the plan's calls alone: packing `b` may compile its own."""

    def call(*args, device=None, **kwargs):
        with compiling_nothing():
            return plan(*args, **kwargs)

    check(backend, call, expected, a, b, **keywords)


@pytest.mark.alone
@pytest.mark.slow
def test_calls_never_compile(backend):
    post_ops = [specs.Eltwise("hardswish"), "square"]
    plan = plan_of(ANY, ANY, ANY, post_ops=["hardswish", "square"], device=backend.device)
    for m, n, k in SIZES:
        a, b = factors(m, n, k)
        expected = oracle.matmul(a, b, post_ops=post_ops)
        run(backend, plan, expected, a, specs.Packed(b))
        for layout in ("C", "F", "stepped", "unaligned"):
            run(backend, plan, expected, place(a, layout), b)
            run(backend, plan, expected, a, place(b, layout), out=poisoned((m, n), "float32", layout))
    x = random((150, 150))
    run(backend, plan, oracle.matmul(x.T, x, post_ops=post_ops), x.T, x)
    run(backend, plan, oracle.matmul(x, x, post_ops=post_ops), x, x, out=x)
    run(
        backend,
        plan,
        oracle.matmul(x[:9, :9], x[:9, :9], post_ops=post_ops),
        x[:9, :9],
        x[:9, :9],
        out=x[:9, :9].T,
    )


@pytest.mark.one_isa
@pytest.mark.alone
def test_values_and_described_terms(backend):
    b_scale, slope = scales(45, 0.01), random(45)
    plan = ng.MatmulPlan(
        TensorDesc((RUNTIME, 67), "uint8"),
        TensorDesc((67, 45), "int8"),
        TensorDesc((RUNTIME, 45), "float32"),
        bias=TensorDesc((1, 45), "float32"),
        a_scale=TensorDesc((RUNTIME, 1), "float32"),
        a_zero_point=TensorDesc((), "uint8"),
        b_scale=b_scale,
        device=backend.device,
        post_ops=[ng.Prelu(slope), ng.Binary("add", TensorDesc((RUNTIME, 45), "float32"))],
    )
    assert plan.accumulator_dtype == np.int32
    assert backend.device.partition(":")[0] in plan.implementation
    kept = {"b_scale": b_scale.copy(), "post_ops": [specs.Prelu(slope.copy())]}
    b_scale[...] = slope[...] = 0  # the plan has its own copies
    for same_plan in (plan, pickle.loads(pickle.dumps(plan))):
        for m in (1, 5, 5, 70):
            a, b = factors(m, 45, 67, "uint8", "int8")
            terms = {"bias": random((1, 45)), "a_scale": scales((m, 1)), "a_zero_point": m}
            residual = random((m, 45))
            post_ops = [*kept["post_ops"], specs.Binary("add", residual)]
            expected = oracle.matmul(a, b, b_scale=kept["b_scale"], post_ops=post_ops, **terms)
            for right in (b, specs.Packed(b)):
                run(backend, same_plan, expected, a, right, operands=[residual], **terms)


@pytest.mark.one_isa
@pytest.mark.alone
@pytest.mark.slow
def test_quantized_operands_fill_described_scales(backend):
    plan = ng.MatmulPlan(
        TensorDesc((RUNTIME, 67), "float32"),
        TensorDesc((67, 45), "int8"),
        TensorDesc((RUNTIME, 45), "float32"),
        b_scale=TensorDesc((1, 45), "float32"),
        device=backend.device,
    )
    a, b = factors(5, 45, 67, "float32", "int8")
    for scale in (scales((1, 45)), scales(45), np.float32(0.5), 0.25):
        weights = specs.Quantized(b, scale)
        for right in (weights, specs.Packed(weights)):
            run(backend, plan, oracle.matmul(a, weights), a, right)


@pytest.mark.one_isa
@pytest.mark.alone
@pytest.mark.slow
def test_a_runtime_k_may_widen_the_accumulator(backend):
    plan = ng.MatmulPlan(*(TensorDesc(ANY, t) for t in ("uint8", "uint8", "int64")), device=backend.device)
    assert plan.accumulator_dtype == np.int32
    for k in (9, 140_000):
        a, b = full((2, k), 255, "uint8"), full((k, 3), 255, "uint8")
        run(backend, plan, oracle.matmul(a, b, out_dtype="int64"), a, b)


@pytest.mark.one_isa
@pytest.mark.slow
@pytest.mark.alone
def test_a_wide_result_widens_16_bit_sums(backend):
    descriptors = (TensorDesc(ANY, t) for t in ("uint16", "uint8", "int64"))
    plan = ng.MatmulPlan(*descriptors, a_zero_point=65535, device=backend.device)
    for k in (9, 600):
        a, b = full((2, k), 0, "uint16"), full((k, 3), 255, "uint8")
        run(backend, plan, oracle.Expected.exactly(np.full((2, 3), -65535 * 255 * k), "int64"), a, b)


@pytest.mark.one_isa
@pytest.mark.alone
@pytest.mark.slow
def test_bytes_with_a_few_rows_or_columns_never_compile(backend):
    plan = ng.MatmulPlan(*(TensorDesc(ANY, t) for t in ("int8", "uint8", "int32")), device=backend.device)
    for few, orders in itertools.product((2, 5, 12, 20), itertools.product("CF", repeat=2)):
        for m, n in [(few, 100), (100, few)]:
            a, b = map(place, factors(m, n, 768, "int8", "uint8"), orders)
            run(backend, plan, oracle.matmul(a, b), a, b)


@pytest.mark.one_isa
@pytest.mark.alone
def test_batches(backend):
    plan = plan_of((RUNTIME, 1, 4, 5), (RUNTIME, 3, 5, 6), (RUNTIME, 3, 4, 6), device=backend.device)
    for count in (0, 1, 200):
        a, b = random((count, 1, 4, 5)), random((count, 3, 5, 6))
        run(backend, plan, oracle.matmul(a, b), a, b)
    assert plan_of((1, 4, 5), (0, 5, 6), (0, 4, 6))(random((1, 4, 5)), random((0, 5, 6))).shape == (0, 4, 6)


def test_a_plan_with_a_function_pickles_and_threads_share_it():
    plan = pickle.loads(pickle.dumps(plan_of(ANY, ANY, ANY, post_ops=[lambda x: x * 2 if x > 0 else x])))
    pairs = [factors(m, 40, 30) for m in range(1, 60)] * 3
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for (a, b), result in zip(pairs, pool.map(lambda pair: plan(*pair), pairs), strict=True):
            product = ng.matmul(a, b)
            assert_same_bits(result, np.where(product > 0, product * 2, product))


def test_descriptors_are_values():
    descriptor = TensorDesc([RUNTIME, np.int64(3)], np.float32)
    assert descriptor == TensorDesc((RUNTIME, 3), "float32") == pickle.loads(pickle.dumps(descriptor))
    assert hash(descriptor) == hash(copy.deepcopy(descriptor))
    assert pickle.loads(pickle.dumps(RUNTIME)) is RUNTIME


@pytest.mark.parametrize(
    ("a", "b", "out", "bias", "mention"),
    [
        ((3,), (3,), (3,), None, "dimensions"),
        ((1,) * 13, (1,) * 13, (1,) * 13, None, "dimensions"),
        ((2, 3, 4), (4, 5), (2, 3, 5), None, "dimensions"),
        ((3, 4), (4, 5), (3, 5), (5,), "dimensions"),
        ((3, 4), (4, 5), (2, 5), None, "M"),
        ((3, 4), (4, 5), (RUNTIME, 5), None, "M"),
        ((3, 4), (4, 5), (3, 6), None, "N"),
        ((3, 4), (RUNTIME, 5), (3, 5), None, "K"),
        ((3, 4), (4, 5), (3, 5), (3, 2), "bias"),
        ((3, 4), (4, 5), (3, 5), (RUNTIME, 5), "bias"),
        ((2, 3, 4), (3, 4, 5), (3, 3, 5), None, "batch"),
        ((1, 3, 4), (1, 4, 5), (2, 3, 5), None, "batch"),
        ((1, 3, 4), (0, 4, 5), (1, 3, 5), None, "batch"),
        ((RUNTIME, 3, 4), (1, 4, 5), (RUNTIME, 3, 5), None, "RUNTIME"),
        ((RUNTIME, 3, 4), (RUNTIME, 4, 5), (RUNTIME, 3, 5), (2, 1, 5), "bias"),
    ],
    ids=str,
)
def test_descriptors_that_break_a_rule(a, b, out, bias, mention):
    with refused(ValueError, mention, a, out):
        plan_of(a, b, out, bias=bias and TensorDesc(bias, "float32"))


def test_terms_are_validated_when_the_plan_is_made():
    with refused(ValueError, "b_scale", "(4,)"):
        plan_of((3, 4), (4, 5), (3, 5), b_scale=scales(4))
    with refused(TypeError, "a_zero_point", "float32"):
        plan_of((3, 4), (4, 5), (3, 5), a_zero_point=1)
    with refused(ValueError, "a_scale", "(M, 1)"):
        plan_of((RUNTIME, 4), (4, 5), (RUNTIME, 5), a_scale=TensorDesc((RUNTIME,), "float32"))
    with refused(TypeError, "a", "TensorDesc"):
        ng.MatmulPlan(*factors(2, 2, 2), TensorDesc((2, 2), "float32"))


def test_calls_are_checked_against_the_descriptors():
    plan = plan_of((RUNTIME, 4), (4, 5), (RUNTIME, 5), bias=TensorDesc((1, 5), "float32"))
    (a, b), bias, out = factors(3, 5, 4), random((1, 5)), poisoned((3, 5), "float32")
    plan(a, b, bias=bias)
    for error, mentions, changes in [
        (TypeError, ("a", "float64", "float32"), {"a": a.astype(np.float64)}),
        (ValueError, ("a", "(4,)"), {"a": a[0]}),
        (ValueError, ("b", "(4, 4)", "(4, 5)"), {"b": b[:, :4]}),
        (ValueError, ("bias",), {"bias": None}),
        (ValueError, ("bias", "(3, 5)"), {"bias": random((3, 5))}),
        (ValueError, ("out", "(2, 5)"), {"out": out[:2]}),
        (TypeError, ("out", "int32"), {"out": out.view(np.int32)}),
        (ValueError, ("a_scale", "TensorDesc"), {"a_scale": 2.0}),
        (ValueError, ("operands",), {"operands": [bias]}),
        (TypeError, ("alpha",), {"alpha": 2.0}),
    ]:
        keywords = {"a": a, "b": b, "bias": bias, "out": out} | changes
        with refused(error, *mentions, out=out):
            plan(keywords.pop("a"), keywords.pop("b"), **keywords)


def run_like_matmul(backend, plan, a, b, a_quantize, whole=None, **keywords):
    """The oracle has no `a_quantize`. matmul runs second, so that it compiles nothing for the plan."""

    def call(*args, device=None, **kwargs):
        with compiling_nothing():
            return plan(*args, **kwargs)

    found = backend.call(call, a, b, **keywords)
    assert_same_bits(
        found, backend.call(ng.matmul, a, whole or b, a_quantize=a_quantize, out_dtype="float32")
    )


def grouped_plan(k, groups, b_type="uint4", a_type="float32", n=RUNTIME, terms=("b_scale",), **keywords):
    types = {"b_scale": "float32", "b_zero_point": "uint8", "b_offset": "float32"}
    return ng.MatmulPlan(
        TensorDesc((RUNTIME, k), a_type),
        TensorDesc((k, n), b_type),
        TensorDesc((RUNTIME, n), "float32"),
        **{name: TensorDesc((groups, n), types[name]) for name in terms},
        **keywords,
    )


@pytest.mark.parametrize(
    ("a_type", "a_quantize", "b_type", "size", "term"),
    tiers(
        exhaustive=[
            ("float32", None, "uint4", 32, "b_zero_point"),
            ("float32", None, "int8", 128, "b_offset"),
            ("float32", "int8", "uint4", 32, "b_offset"),
            ("float32", "uint8", "int8", 16, "b_scale"),
            ("int8", None, "uint4", 10, "b_zero_point"),
            ("float32", "uint8", "int8", None, "b_offset"),
        ]
    ),
)
@pytest.mark.alone
def test_quantized_weights_of_any_size_never_compile(backend, a_type, a_quantize, b_type, size, term):
    keywords = {"a_quantize": a_quantize, "group_size": size, "device": backend.device}
    plan = grouped_plan(RUNTIME, RUNTIME if size else 1, b_type, a_type, terms={"b_scale", term}, **keywords)
    for m, n, k in [*SIZES, (2, 70, 2100)]:
        (a, b), shape = factors(m, n, k, a_type, b_type), (-(-k // size) if size else 1, n)
        zero_point = random(shape, "uint8", 15) if term == "b_zero_point" else None
        offset = random(shape) if term == "b_offset" else None
        weights = specs.Quantized(b, scales(shape), zero_point, size, offset)
        for right in (weights, specs.Packed(weights), dataclasses.replace(weights, values=place(b, "F"))):
            run_like_matmul(backend, plan, a, right, a_quantize)
        run_like_matmul(backend, plan, place(a, "F"), specs.Packed(weights), a_quantize)


@pytest.mark.one_isa
@pytest.mark.alone
@pytest.mark.slow
def test_groups_follow_from_the_scale(backend):
    plan = grouped_plan(70, 3, n=45, terms=("b_scale", "b_offset"), a_quantize="int8", device=backend.device)
    for same_plan, m in itertools.product((plan, pickle.loads(pickle.dumps(plan))), (1, 1, 40)):
        a, b = factors(m, 45, 70, "float32", "uint4")
        weights = specs.Quantized(b, scales((3, 45)), None, 32, random((3, 45)))
        for right in (weights, specs.Packed(weights)):
            run_like_matmul(backend, same_plan, a, right, "int8")
    scale, offset = weights.scale, weights.offset
    for error, mentions, right, keywords in [
        (ValueError, ("group_size=24", 32), ng.Quantized(b, scale, None, 24, offset), {}),
        (ValueError, ("group_size",), b, {"b_scale": scale, "b_offset": offset}),
        (ValueError, ("b_offset",), ng.Quantized(b, scale, None, 32), {}),
        (ValueError, ("b_offset",), ng.Quantized(b, scale, None, 32, offset), {"b_offset": offset}),
        (TypeError, ("b_offset", "float64"), ng.Quantized(b, scale, None, 32, offset.astype(float)), {}),
    ]:
        with refused(error, *mentions):
            plan(a, right, **keywords)


@pytest.mark.one_isa
@pytest.mark.alone
@pytest.mark.slow
def test_a_plain_b_takes_the_groups_and_offset_of_the_plan(backend):
    (a, b), scale, offset = factors(3, 45, 70, "float32", "uint4"), scales((3, 45)), random((3, 45))
    plan = grouped_plan(70, 3, n=45, a_quantize="int8", b_offset=offset, group_size=32, device=backend.device)
    whole = specs.Quantized(b, scale, None, 32, offset)
    for same_plan in (plan, plan, pickle.loads(pickle.dumps(plan))):
        run_like_matmul(backend, same_plan, a, b, "int8", whole, b_scale=scale)
    with refused(ValueError, "group_size"):  # its blocks of K may cut a group
        plan(a, ng.pack(b), b_scale=scale)
    with refused(ValueError, "b_offset", "TensorDesc"):
        plan(a, ng.Quantized(b, scale, None, 32, offset))


def test_groups_are_validated_when_the_plan_is_made():
    for error, mentions, arguments, keywords in [
        (ValueError, ("group_size", "RUNTIME"), (RUNTIME, RUNTIME), {}),
        (ValueError, ("group_size",), (70, 4 * 70), {}),
        (ValueError, ("b_scale", "(3, 45)"), (70, 3), {"group_size": 16, "n": 45}),
        (ValueError, ("group_size", 0), (70, 3), {"group_size": 0}),
        (ValueError, ("group_size", "b_scale"), (70, 3), {"group_size": 32, "terms": ()}),
        (ValueError, ("b_offset", "b_scale"), (70, 1), {"terms": ("b_offset",)}),
        (TypeError, ("offset", "int8"), (70, 1), {"b_offset": TensorDesc((), "int8")}),
        (ValueError, ("a_quantize", "int4"), (70, 1), {"a_quantize": "int4"}),
    ]:
        with refused(error, *mentions):
            grouped_plan(*arguments, **keywords)
