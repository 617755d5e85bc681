"""`attention`'s window, soft cap and sinks, and the keys that it skips, on every back end."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import numgemm as ng
from tests import fresh, oracle
from tests.harness import check_attention, counted_traces, refused, tiers
from tests.operands import LAYOUTS, array, attention_operands, place, random, reseed
from tests.ops.test_attention import FEW_AND_MANY, check_scaled_values, flags, top_of
from tests.oracle.bounds import to_float64

SIZES = [
    *FEW_AND_MANY,
    (2, 1, 7, 5, 3, 2),
    (1, 1, 300, 420, 8, 8),
    (1, 1, 150, 70, 8, 9),
    (2, 1, 9, 2100, 8, 8),
]
WINDOWS = [(0, 0), (20, None), (None, 3), (140, 37), (1000, 0), (2**70, 2**40)]
TYPES = tiers(["float32"], slow=["bfloat16", "float64"])


def all_three(heads, dtype="float32"):
    return {"window": (33, 2), "softcap": 1.5, "sinks": array(2 * random(heads), dtype)}


def test_by_hand(backend):
    q, k, v = np.float32([[1], [1]]), np.float32([[9], [0], [50]]), np.float32([[100], [4], [8]])
    options = {"window": (0, 1), "softcap": np.log(3), "sinks": np.float32([np.log(4)])}
    np.testing.assert_allclose(backend.call(ng.attention, q, k, v, **options), [[28 / 8], [24 / 7]], 1e-6)


@pytest.mark.parametrize("dtype", TYPES)
def test_all_three(backend, dtype):
    for sizes in SIZES:
        operands, options = attention_operands(*sizes, dtype), all_three(sizes[0], dtype)
        for index, window in enumerate(WINDOWS):
            check_attention(backend, *operands, **options | {"window": window}, causal=index == 3)


@pytest.mark.slow
@pytest.mark.one_isa
@pytest.mark.parametrize("name", ["window", "softcap", "sinks"])
def test_each_alone(backend, name):
    for sizes in SIZES:
        operands = attention_operands(*sizes, batch=(2,))
        for scale in (None, -3.0):
            check_attention(backend, *operands, scale=scale, **{name: all_three(sizes[0])[name]})


@pytest.mark.parametrize("kind", tiers(one_isa=["bool"], slow=["float32"]))
def test_with_masks(backend, kind):
    for heads, groups, m, n, d, e in SIZES:
        operands = attention_operands(heads, groups, m, n, d, e, batch=(2,))
        for shape, window in [((n,), (150, 0)), ((heads, m, n), (33, None))]:
            mask = flags(shape) if kind == "bool" else np.where(flags(shape), 3 * random(shape), -np.inf)
            options = all_three(heads) | {"window": window, "mask": array(mask, kind)}
            check_attention(backend, *operands, **options, scale=-0.7)


@pytest.mark.one_isa
def test_keys_before_every_window_may_hold_anything(backend):
    for heads, groups, m, n, d, e in [*FEW_AND_MANY, (1, 1, 300, 900, 8, 8)]:
        q, k, v = attention_operands(heads, groups, m, n, d, e)
        k[:, : n - m - 33] = v[:, : n - m - 33] = np.nan
        for mask in (None, flags((m, n), 0.9)):
            assert np.isfinite(check_attention(backend, q, k, v, mask=mask, **all_three(heads))).all()


@pytest.mark.parametrize("dtype", TYPES)
def test_caps_and_sinks_of_any_size(backend, dtype):
    for sizes in FEW_AND_MANY:
        operands, options = attention_operands(*sizes, dtype), all_three(sizes[0], dtype)
        for softcap, scale in [
            (1e-300, 1),
            (0.01, 1),
            (50, 9),
            (np.float32(7), 1),
            (1e6, 1),
            (1e300, 1),
            (3, 1e30),
        ]:
            check_attention(backend, *operands, **options | {"softcap": softcap}, scale=scale)
        for sinks in ([-np.inf, 200, -200, 30], [0, 1e30, -1e30, np.nan]):
            check_attention(backend, *operands, **options | {"sinks": array(sinks[: sizes[0]], dtype)})


@pytest.mark.one_isa
def test_a_row_that_sees_only_its_sink_gives_zeros(backend):
    q, k, v = attention_operands(2, 1, 200, 3, 8, 8)
    v[:, 0] = np.nan
    assert (backend.call(ng.attention, q, k, v, **all_three(2))[:, :195] == 0).all()
    assert (check_attention(backend, q, k[:, :0], v[:, :0], **all_three(2)) == 0).all()


@pytest.mark.parametrize("dtype", TYPES)
def test_values_whose_sum_would_overflow(backend, dtype):
    for sizes in FEW_AND_MANY:
        q, k, v = attention_operands(*sizes, dtype)
        v, options = array(np.clip(to_float64(v), -4, 4) + 8, dtype), all_three(sizes[0], dtype)
        for window in (options["window"], (700, 0)):
            check_scaled_values(backend, top_of(dtype), q, k, v, **options | {"window": window})


@pytest.mark.one_isa
def test_sinks_follow_their_heads(backend):
    for q, k in [((), ()), ((), (3,)), ((2, 1, 6), (3, 2)), ((4,), ())]:
        heads = (q or k or (1,))[-1]
        options = all_three(heads) | {"sinks": place(3 * random(heads), "stepped")}
        for m, n in [(1, 1030), (18, 9)]:
            check_attention(backend, random((*q, m, 8)), random((*k, n, 8)), random((*k, n, 5)), **options)


def hiding_whole_tiles(d, dtype, m=150, n=1300):
    """Operands, and masks for them. Some keys that no row sees lie amid those that rows do, and hold NaN."""
    q, k, v = attention_operands(4, 2, m, n, d, d, dtype, batch=(2,))
    rows, keys = np.arange(m)[:, None], np.arange(n)
    unused = (keys // 100 % 3 == 1) | (keys % 197 == 0)
    k[..., unused, :] = v[..., unused, :] = np.nan
    blocks = (rows // 40 + keys // 300) % 3 == np.arange(4)[:, None, None]
    padding = keys < np.reshape([n // 2, 0], (2, 1, 1, 1))
    band = (keys < 4) | (abs(keys - rows - n * 2 // 3) < 80)
    masks = blocks, padding, band, flags((m, n), 0.001), flags((m, n), 0.999), flags((m, n))
    return (q, k, v), [mask & ~unused for mask in masks]


@pytest.mark.one_isa
def test_masks_that_hide_whole_tiles(backend):
    operands, masks = hiding_whole_tiles(8, "float32")
    for mask in masks:
        for causal, layout in [(False, "C"), (True, "transposed")]:
            result = check_attention(backend, *operands, mask=place(mask, layout), causal=causal)
            assert np.isfinite(result).all()


@pytest.mark.one_isa
@pytest.mark.alone
def test_a_repeat_follows_its_numbers_and_compiles_nothing(backend):
    q, k, v = attention_operands(4, 2, 1, 1200, 32, 32)
    check_attention(backend, q, k[:, :40], v[:, :40], **all_three(4))
    builds = fresh.builds()
    for n, left, softcap in itertools.product((41, 129, 130, 1200), (8, 9, np.int64(900)), (2.0, 3.0)):
        options = all_three(4) | {"window": (left, 0), "softcap": softcap}
        check_attention(backend, q, k[:, :n], v[:, :n], **options)
    assert fresh.builds() == builds
    with refused(ValueError, "softcap"):
        backend.call(ng.attention, q, k, v, **options | {"softcap": -3.0})


@pytest.mark.one_isa
def test_one_trace_serves_every_window_cap_and_position(backend):
    @ng.fuse
    def step(q, k, v, sinks, position, left, softcap):
        seen = slice(None, position + 1)
        return ng.attention(q, k[:, seen], v[:, seen], window=(left - 1, 0), softcap=softcap, sinks=sinks)

    @ng.fuse
    def with_pair(q, k, v, sinks, window):
        return ng.attention(q, k, v, window=window, softcap=2.0, sinks=sinks)

    (q, k, v), sinks = attention_operands(4, 2, 1, 300, 32, 32), random(4)
    with counted_traces() as traces:
        for position, left, softcap in [(50, 9, 2), (51, 1, 50), (299, 200, 3), (200, 1000, 1)]:
            options = {"window": (left - 1, 0), "softcap": softcap, "sinks": sinks}
            expected = oracle.attention(q, k[:, : position + 1], v[:, : position + 1], **options)
            expected.check(backend.call(step, q, k, v, sinks, position, left, softcap))
        assert len(traces) == 1
        for window in [(5, 0), (70, 1), (0, 0)]:
            expected = oracle.attention(q, k, v, window=window, softcap=2.0, sinks=sinks)
            expected.check(backend.call(with_pair, q, k, v, sinks, window))
        assert len(traces) == 2
    for left, softcap, name in [(0, 2, "window"), (5, 0, "softcap"), (5, -2.0, "softcap")]:
        with refused(ValueError, name):
            backend.call(step, q, k, v, sinks, 50, left, softcap)


@pytest.mark.one_isa
@given(data=st.data())
def test_random_calls(backend, data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    groups, m, n, d, e = (
        data.draw(st.integers(1, most)) for most in (3, draw(3, 200), draw(9, 1300), 20, 20)
    )
    heads, batch = groups * draw(1, 2, 5), draw((), (2,))
    reseed((heads, m, n, d, e))
    operands = attention_operands(heads, groups, m, n, d, e, batch=batch)
    window = data.draw(st.integers(0, draw(3, 400))), draw(None, 0, 1, 70)
    options = all_three(heads) | {"window": window, "softcap": draw(0.3, 30)}
    mask = draw(None, flags([draw(1, size) for size in (*batch, heads, m, n)], draw(0.1, 0.9)))
    operands = [place(x, draw(*LAYOUTS)) for x in operands]
    check_attention(backend, *operands, **options, mask=mask, causal=draw(False, True))
