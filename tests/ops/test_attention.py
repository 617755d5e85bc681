"""`attention` on every back end."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import numgemm as ng
from tests import fresh, oracle
from tests.harness import check_attention, refused, tiers
from tests.operands import LAYOUTS, array, attention_operands, place, poisoned, random, reseed
from tests.oracle.bounds import to_float64

# Heads, groups, M, N, D and E: few rows and many, short caches and long, and ragged in every way.
SIZES = [
    (1, 1, 1, 1, 1, 1),
    (2, 2, 1, 37, 64, 64),
    (4, 2, 1, 300, 32, 128),
    (6, 2, 1, 131, 19, 45),
    (7, 1, 1, 1500, 16, 80),
    (2, 1, 7, 5, 3, 2),
    (2, 2, 33, 129, 64, 17),
    (3, 1, 50, 270, 40, 64),
    (1, 1, 150, 70, 33, 9),
    (1, 1, 20, 1100, 32, 32),
    (2, 1, 1, 140, 200, 72),
]
FEW_AND_MANY = [(4, 2, 1, 300, 32, 32), (3, 1, 1, 1100, 5, 7), (4, 2, 45, 200, 32, 21)]
MAIN_TYPES = tiers(["float32"], every_isa=["bfloat16"])


def flags(shape, share=0.5):
    """True in about that share of the elements."""
    return random(shape, "uint8") < 256 * share


@pytest.mark.parametrize(
    ("dtype", "cached", "result"),
    tiers(
        [("float32", None, None), ("float64", None, None)],
        one_isa=[
            ("float16", None, None),
            ("float32", "bfloat16", None),
            ("bfloat16", None, "float32"),
            ("float32", None, "float64"),
            ("float32", None, "int8"),
        ],
        exhaustive=[
            ("float32", "float16", "bfloat16"),
            ("float64", "bfloat16", None),
            ("bfloat16", "float32", None),
            ("float16", "float64", None),
        ],
        every_isa=[("bfloat16", None, None)],
    ),
)
def test_sizes_and_types(backend, dtype, cached, result):
    for sizes in SIZES:
        operands = [place(x) for x in attention_operands(*sizes, dtype, cached)]
        for causal in (False, True):
            check_attention(backend, *operands, causal=causal, out_dtype=result)


@pytest.mark.one_isa
def test_by_hand(backend):
    q, v = np.float32([[1, 0], [0, 0]]), np.float32([[4], [8]])
    k = np.float32([[np.log(3), 5], [0, 7]])
    np.testing.assert_allclose(backend.call(ng.attention, q, k, v, scale=1), [[5], [6]], 1e-6)
    np.testing.assert_allclose(backend.call(ng.attention, q, k, v, causal=True), [[4], [6]], 1e-6)
    np.testing.assert_allclose(backend.call(ng.attention, q[:1], k, v, causal=True, scale=1), [[5]], 1e-6)


@pytest.mark.one_isa
def test_batches_broadcast_and_heads_may_be_missing(backend):
    for q, k, v in [
        ((), (), ()),
        ((3,), (), ()),
        ((), (3,), (3,)),
        ((4,), (2,), ()),
        ((2, 1, 6), (3, 2), (2, 3, 2)),
        ((2,), (2,), (5, 2)),
        ((3, 2, 4), (1, 1, 4), (1, 1, 4)),
    ]:
        for m, n in [(1, 1030), (18, 9)]:
            check_attention(backend, random((*q, m, 8)), random((*k, n, 8)), random((*v, n, 5)))


@pytest.mark.one_isa
def test_empty_axes(backend):
    for axis in (0, 2, 3, 4, 5):
        for m in (1, 20):
            sizes = [4, 2, m, 6, 8, 5]
            sizes[axis] = 0
            check_attention(backend, *attention_operands(*sizes), causal=m > 1)
            check_attention(backend, *attention_operands(*sizes), mask=np.ones(sizes[3], bool))
    check_attention(backend, *attention_operands(4, 2, 3, 6, 8, 5, batch=(0,)))


@pytest.mark.parametrize("dtype", MAIN_TYPES)
def test_any_strides(backend, dtype):
    for sizes in FEW_AND_MANY:
        operands, mask = attention_operands(*sizes, dtype), flags((sizes[0], *sizes[2:4]))
        for layout in LAYOUTS:
            out = poisoned((sizes[0], sizes[2], sizes[5]), dtype, layout)
            check_attention(backend, *(place(x, layout) for x in operands), mask=place(mask, layout), out=out)
    q, k, v = random((2, 40, 3, 12, 32), dtype).transpose(2, 0, 3, 1, 4)  # as one projection leaves them
    check_attention(backend, q, k, v, out=poisoned((2, 40, 12, 32), dtype).transpose(0, 2, 1, 3))


@pytest.mark.parametrize("dtype", MAIN_TYPES)
def test_bool_masks(backend, dtype):
    for heads, groups, m, n, d, e in [*FEW_AND_MANY, (1, 1, 200, 400, 8, 8)]:
        operands = attention_operands(heads, groups, m, n, d, e, dtype, batch=(2,))
        distance = np.arange(n) - np.arange(n - m, n)[:, None]
        masks = [flags(shape) for shape in [(n,), (m, 1), (m, n), (heads, 1, n), (2, 1, 1, n)]]
        masks += [flags((2, heads, m, n), 0.02), abs(distance + 50) < 21, np.array(False)]
        for index, mask in enumerate(masks):
            check_attention(backend, *operands, mask=mask, causal=index % 3 == 2)


@pytest.mark.parametrize(
    ("dtype", "kind"),
    tiers(
        [("float32", "float32")], [("bfloat16", "bfloat16"), ("float32", "float64")], [("float64", "float16")]
    ),
)
def test_float_masks(backend, dtype, kind):
    for heads, groups, m, n, d, e in FEW_AND_MANY:
        operands = attention_operands(heads, groups, m, n, d, e, dtype)
        for shape in [(n,), (m, 1), (heads, m, n)]:
            mask = array(np.where(flags(shape), 3 * random(shape), -np.inf), kind)
            check_attention(backend, *operands, mask=mask, causal=len(shape) == 3, scale=-0.3)


@pytest.mark.one_isa
def test_the_lowest_float_hides_keys_unless_it_hides_them_all(backend):
    for sizes in FEW_AND_MANY:
        q, k, v = attention_operands(*sizes)
        mask = np.where(np.arange(sizes[3]) < 150, np.finfo(np.float32).min, np.float32(0))
        check_attention(backend, q, k, v, mask=mask)
        result = backend.call(ng.attention, q, k, v, mask=np.full_like(mask, mask[0]))
        oracle.attention(0 * q, k, v).check(result)


@pytest.mark.parametrize("dtype", MAIN_TYPES)
def test_padding_may_hold_anything(backend, dtype):
    for heads, groups, m, n, d, e in FEW_AND_MANY:
        keys = np.arange(n)
        for kept in (keys < n - 75, keys > 140, flags(n), (keys < 3) | (keys > 170), keys < 0):
            q, k, v = attention_operands(heads, groups, m, n, d, e, dtype)
            for x in (k, v):
                x[:, ~kept] = array(np.resize([np.nan, np.inf, -np.inf, 3e38], x[:, ~kept].shape), dtype)
            for mask in (kept, kept & flags((heads, m, n), 0.9)):
                assert np.isfinite(check_attention(backend, q, k, v, mask=mask).astype(np.float32)).all()


def test_a_row_that_sees_no_key_gives_zeros(backend):
    for heads, groups, m, n, d, e in FEW_AND_MANY:
        q, k, v = attention_operands(heads, groups, m, n, d, e)
        v[:, 0] = np.nan
        seeing = np.arange(heads * m).reshape(heads, m, 1) % 2 == 1
        for mask in (seeing, np.where(seeing, np.float32(0), np.float32(-np.inf))):
            result = backend.call(ng.attention, q, k, v, mask=mask)
            assert (result[~seeing[..., 0]] == 0).all()
            assert np.isnan(result[seeing[..., 0]]).all()
    assert (
        check_attention(backend, *attention_operands(2, 1, 200, 3, 8, 8), causal=True)[:, :197] == 0
    ).all()


@pytest.mark.parametrize("dtype", MAIN_TYPES)
def test_scales_and_steep_scores(backend, dtype):
    for sizes in FEW_AND_MANY:
        q, k, v = attention_operands(*sizes, dtype)
        for scale in (0.5, 0.25, -2.0, 0.0, 40.0, 1e-30, 3, np.float32(0.7)):
            check_attention(backend, q, k, v, scale=scale, causal=True)
        rising = array(np.linspace(-90, 90, sizes[3])[:, None] + 0 * k.astype(np.float32), dtype)
        check_attention(backend, q, rising, v)  # each block brings a new maximum, or none does


WIDE_RANGES = tiers(["float32"], ["float64"], every_isa=["bfloat16"])


def top_of(dtype):
    """A power of two, of which the type holds 15."""
    return 2.0 ** (1020 if dtype == "float64" else 124)


def check_scaled_values(backend, factor, q, k, v, **options):
    """The oracle gets the ordinary values, so that it cannot overflow itself. `factor` is a power of two."""
    result = backend.call(ng.attention, q, k, array(to_float64(v) * factor, v.dtype.name), **options)
    oracle.attention(q, k, v, **options).check(array(to_float64(result) / factor, v.dtype.name))


@pytest.mark.parametrize("dtype", WIDE_RANGES)
def test_equal_keys_give_their_value_however_large_or_small(backend, dtype):
    extremes = [1e308, -1e305, 1e-307] if dtype == "float64" else [1e36, -3e38, 1e-37]
    for m, n in [(1, 2), (1, 1000), (40, 1000), (3, 20_000)]:
        for value in extremes:
            q, k, v = (array(np.full((rows, 16), x), dtype) for rows, x in [(m, 1), (n, 1), (n, value)])
            result = backend.call(ng.attention, q, k, v)
            np.testing.assert_allclose(to_float64(result), to_float64(v[0, 0]), 1e-5)


@pytest.mark.parametrize("dtype", WIDE_RANGES)
def test_values_whose_sum_would_overflow(backend, dtype):
    for heads, groups, m, n, d, e in [*FEW_AND_MANY, (2, 1, 20, 1100, 8, 40)]:
        q, k, v = attention_operands(heads, groups, m, n, d, e, dtype, batch=(2,))
        v = array(np.clip(to_float64(v), -4, 4) + np.resize([8, 0, -8], e), dtype)
        factors = np.resize([top_of(dtype)] * 3 + [1.0], e)
        check_scaled_values(backend, factors, q, k, v, causal=True)
        if dtype == "float32":
            mask = np.where(flags((heads, m, n)), random((m, n)), np.float32(-np.inf))
            check_scaled_values(backend, factors, q, k, place(v, "transposed"), mask=mask, scale=-0.3)
        kept = flags(n) & (np.arange(n) > n // 2)
        k[..., ~kept, :] = v[..., ~kept, :] = np.nan
        check_scaled_values(backend, factors, q, k, v, mask=kept & flags((heads, m, 1), 0.8))


@pytest.mark.parametrize("dtype", WIDE_RANGES)
def test_huge_values_with_no_weight_leave_no_trace(backend, dtype):
    for m in (1, 40):
        q, k, v = attention_operands(2, 1, m, 600, 8, 8, dtype)
        q[..., 0], k[..., 0], k[:, :500, 0] = 1, 0, -3000
        expected = oracle.attention(q, k[:, 500:], v[:, 500:])
        v[:, :500] = 8 * top_of(dtype)
        expected.check(backend.call(ng.attention, q, k, v))


@pytest.mark.parametrize("dtype", WIDE_RANGES)
def test_products_that_only_the_scale_brings_into_range(backend, dtype):
    root = top_of(dtype) ** 0.5 * 2
    for sizes in FEW_AND_MANY:
        q, k, v = attention_operands(*sizes, dtype)
        for q_signed, k_signed in [(q, k), (abs(q) + 1, -abs(k) - 1)]:  # the second's all fall to -inf
            q_signed, k_signed = array(q_signed, dtype), array(k_signed, dtype)
            large = [array(to_float64(x) * root, dtype) for x in (q_signed, k_signed)]
            for scale in (1.25, -1.0):
                result = backend.call(ng.attention, *large, v, scale=scale / root**2)
                oracle.attention(q_signed, k_signed, v, scale=scale).check(result)
    q, k = (array(np.full((rows, 64), root / 2), dtype) for rows in (3, 5))  # with the default scale
    v = random((5, 8), dtype)
    for sign in (1, -1):
        oracle.attention(q[:, :0], k[:, :0], v).check(
            backend.call(ng.attention, q, array(sign * to_float64(k), dtype), v)
        )


def test_nan_reaches_only_the_rows_that_see_it(backend):
    for sizes in FEW_AND_MANY:
        q, k, v = attention_operands(*sizes)
        q[0, 0, 0] = k[-1, -1, 1] = np.nan
        assert np.isnan(check_attention(backend, q, k, v, causal=True)[[0, -1], [0, -1]]).all()


@pytest.mark.one_isa
def test_out_may_be_any_of_the_inputs(backend):
    for index in range(4):
        q, k, v, mask = arrays = [random((2, 150, 150)) for _ in range(4)]
        expected = oracle.attention(q, k, v, mask=mask)
        assert backend.call(ng.attention, q, k, v, mask=mask, out=arrays[index]) is arrays[index]
        expected.check(arrays[index])


@pytest.mark.one_isa
def test_a_repeated_call_follows_its_options(backend):
    operands = attention_operands(2, 1, 5, 9, 8, 8)
    for causal, scale in [(False, 0.5), (True, 0.5), (np.False_, 2.0), (np.True_, None), (False, None)] * 2:
        check_attention(backend, *operands, causal=causal, scale=scale)


@pytest.mark.one_isa
@pytest.mark.alone
def test_a_growing_cache_compiles_nothing(backend):
    q, k, v = attention_operands(4, 2, 40, 1200, 32, 32)
    for m in (1, 40):
        check_attention(backend, q[:, :m], k[:, :40], v[:, :40], causal=True)
    builds = fresh.builds()
    for n in (41, 42, 128, 129, 1200):
        check_attention(backend, q[:, :1], k[:, :n], v[:, :n], causal=True)
    assert fresh.builds() == builds


@pytest.mark.parametrize("dtype", tiers(["float32"], ["bfloat16"]))
@given(data=st.data())
def test_random_calls(backend, dtype, data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    groups, m, n, d, e = (data.draw(st.integers(1, most)) for most in (3, draw(3, 90), draw(9, 300), 70, 70))
    heads, batch = groups * draw(1, 2, 5), draw((), (2,))
    reseed((heads, m, n, d, e))
    operands = [
        place(x, draw(*LAYOUTS)) for x in attention_operands(heads, groups, m, n, d, e, dtype, None, batch)
    ]
    shape = [draw(1, size) for size in (*batch, heads, m, n)]
    mask = draw(None, flags(shape, 0.1), flags(shape, 0.9), random(shape, dtype))
    check_attention(backend, *operands, mask=mask, causal=draw(False, True), scale=draw(None, 1.5, -0.1))


@pytest.mark.parametrize(
    ("change", "error", "mentions"),
    [
        ({"q": np.ones((4, 3, 8), np.int32)}, TypeError, ["q", "int32"]),
        ({"v": np.ones((2, 6, 5), bool)}, TypeError, ["v", "bool"]),
        ({"k": np.ones(8, np.float32)}, ValueError, ["k", "2 dimensions"]),
        ({"k": np.ones((2, 6, 7), np.float32)}, ValueError, ["query", 8, 7]),
        ({"v": np.ones((2, 9, 5), np.float32)}, ValueError, ["6 keys", "9 values"]),
        ({"v": np.ones((4, 6, 5), np.float32)}, ValueError, ["k has 2 heads", "v has 4"]),
        ({"q": np.ones((3, 3, 8), np.float32)}, ValueError, ["3 heads", "multiple"]),
        ({"q": np.ones((2, 4, 3, 8)), "k": np.ones((3, 2, 6, 8))}, ValueError, ["broadcast"]),
        ({"mask": np.ones((3, 6), np.int64)}, TypeError, ["mask", "int64"]),
        ({"mask": np.ones((2, 3, 6), bool)}, ValueError, ["mask", "(4, 3, 6)"]),
        ({"mask": np.ones((2, 4, 3, 6), bool)}, ValueError, ["mask", "(4, 3, 6)"]),
        ({"causal": "yes"}, TypeError, ["causal", "str"]),
        ({"causal": np.ones((3, 6), bool)}, TypeError, ["causal"]),
        ({"scale": np.ones(3, np.float32)}, TypeError, ["scale", "(3,)"]),
        ({"scale": "big"}, TypeError, ["scale"]),
        ({"window": 3}, TypeError, ["window", "pair"]),
        ({"window": (1, 2, 3)}, ValueError, ["window", "pair", 3]),
        ({"window": (1.0, 2)}, TypeError, ["window", "integers"]),
        ({"window": (True, None)}, TypeError, ["window", "integers"]),
        ({"window": (np.ones(2, int), 0)}, TypeError, ["window", "(2,)"]),
        ({"window": (-1, 0)}, ValueError, ["window", "negative", "None"]),
        ({"softcap": 0}, ValueError, ["softcap", "positive"]),
        ({"softcap": np.nan}, ValueError, ["softcap", "nan"]),
        ({"softcap": np.inf}, ValueError, ["softcap", "finite"]),
        ({"softcap": True}, TypeError, ["softcap", "bool"]),
        ({"softcap": "50"}, TypeError, ["softcap"]),
        ({"sinks": np.ones(2, np.float32)}, ValueError, ["sinks", "(2,)", "(4,)"]),
        ({"sinks": np.ones((4, 1), np.float32)}, ValueError, ["sinks", "(4, 1)"]),
        ({"sinks": np.ones(4, np.int32)}, TypeError, ["sinks", "int32"]),
        ({"out_dtype": "float16"}, TypeError, ["out_dtype", "float16"]),
        ({"v": np.ones((2, 6, 4), np.float32)}, ValueError, ["out", "(4, 3, 4)"]),
    ],
)
@pytest.mark.one_isa
def test_refusals(backend, change, error, mentions):
    arguments = dict(zip("qkv", attention_operands(4, 2, 3, 6, 8, 5), strict=True)) | change
    out = poisoned((4, 3, 5), "float32")
    with refused(error, *mentions, out=out):
        backend.call(ng.attention, *[arguments.pop(name) for name in "qkv"], out=out, **arguments)
