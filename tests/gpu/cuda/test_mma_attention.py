"""Attention on tensor cores against the oracle, on each generation that this GPU can stand in for."""

import itertools

import numpy as np
import pytest

import numgemm as ng
from numgemm.gpu.cuda.toolchain import driver
from numgemm.gpu.matrix.attention import family
from numgemm.gpu.portable import attention as portable
from tests import fresh
from tests.gpu.cuda.generations import held_to
from tests.gpu.devices import choosing_again, opened
from tests.harness import check_attention
from tests.operands import array, attention_operands, place, poisoned, random
from tests.ops.test_attention_options import WINDOWS, all_three, hiding_whole_tiles

# Heads, groups, M and N.
SIZES = [(4, 2, 1, 300), (3, 1, 7, 5), (2, 2, 150, 70), (6, 2, 50, 270), (1, 1, 200, 200)]


@pytest.fixture(params=["7.5", "8.0", "own"])
def cuda(request):
    """Every call runs with each tile, its keys whole and in parts, and a bool mask surveyed and not."""
    backend, gpu, choice, taken = opened(request, "cuda"), driver.device(0), [0, 1], []
    capability = gpu.capability if request.param == "own" else tuple(map(int, request.param.split(".")))

    def choose(problem, tall, thin, units):
        taken.append(problem)
        return (tall, thin)[choice[0]], choice[1]

    def check(q, k, v, **options):
        surveys = (False, True)[: 1 + (getattr(options.get("mask"), "dtype", None) == np.bool_)]
        for choice[:], is_surveyed in itertools.product([(0, 1), (0, 2), (1, 1), (1, 3)], surveys):
            taken.clear()
            with held_to(capability) as patch:
                patch.setattr(family, "choose", choose)
                patch.setattr(portable, "is_worth_a_survey", lambda *_, answer=is_surveyed: answer)
                result = check_attention(backend, q, k, v, **options)
            assert taken
        return result.astype(np.float32)

    check.dtype = "bfloat16" if capability > (8, 0) else "float16"
    return check


def flags(shape, share=0.5):
    return random(shape, "uint8") < 256 * share


@pytest.mark.parametrize(
    ("d", "e"), [(32, 32), (40, 40), (64, 17), (80, 80), (19, 96), (128, 128), (256, 136)]
)
def test_head_sizes(cuda, d, e):
    for index, sizes in enumerate(SIZES):
        cuda(*map(place, attention_operands(*sizes, d, e, cuda.dtype)), causal=index != 3)
    cuda(*attention_operands(2, 1, 3, 0, d, e, cuda.dtype))


@pytest.mark.parametrize("cuda", ["8.0", "own"], indirect=True)
@pytest.mark.parametrize(("d", "e"), [(512, 512), (576, 512), (64, 300), (300, 40)])
def test_wide_heads_take_a_launch_for_each_slice_of_the_values(cuda, d, e):
    for sizes in SIZES[::3]:
        q, k, v = attention_operands(*sizes, d, e, cuda.dtype)
        cuda(q, k, v, causal=True, mask=flags(sizes[2:]))


def test_strides_and_batches(cuda):
    operands = attention_operands(4, 2, 45, 200, 64, 64, cuda.dtype)
    for layout in ("transposed", "padded", "stepped"):
        cuda(*[place(x, layout) for x in operands], out=poisoned((4, 45, 64), cuda.dtype, layout))
    q, k, v = random((2, 140, 3, 3, 64), cuda.dtype).transpose(2, 0, 3, 1, 4)
    cuda(q, k, v, out=poisoned((2, 140, 3, 64), cuda.dtype).transpose(0, 2, 1, 3), causal=True)
    k[:, :, 77:] = v[:, :, 77:] = np.nan
    cuda(q[:, None, :, 76:77], k[:, :1, :77], v[0, :1, :77])


def test_masks(cuda):
    for heads, groups, m, n in [*SIZES[:4], (2, 1, 40, 192)]:
        q, k, v = attention_operands(heads, groups, m, n, 64, 64, cuda.dtype)
        for shape in [(m, 1), (heads, m, n)]:
            added = array(np.where(flags(shape), 3 * random(shape), -np.inf), cuda.dtype)
            cuda(q, k, v, mask=added, causal=len(shape) == 3, scale=-0.3)
        cuda(q, k, v, mask=flags((m, n), 0.02), causal=True, scale=-0.3)
        kept = flags(n) & (np.arange(n) // 64 != 1)
        k[:, ~kept], v[:, ~kept] = np.inf, np.nan
        for mask in (kept, kept & flags((heads, m, n), 0.9)):
            assert np.isfinite(cuda(q, k, v, mask=mask)).all()


@pytest.mark.parametrize("d", [64, 128])
def test_windows_caps_and_sinks(cuda, d):
    for sizes, window in zip([*SIZES, (1, 1, 300, 700)], WINDOWS[::-1], strict=True):
        q, k, v = attention_operands(*sizes, d, d, cuda.dtype)
        options = all_three(sizes[0], cuda.dtype)
        cuda(q, k, v, window=window, causal=sizes[0] == 6)
        k[:, : max(sizes[3] - sizes[2] - 33, 0)] = v[:, : max(sizes[3] - sizes[2] - 33, 0)] = np.nan
        for softcap, scale in [(1.5, -0.3), (50, 3), (1e9, None)]:
            assert np.isfinite(cuda(q, k, v, **options | {"softcap": softcap}, scale=scale)).all()


@pytest.mark.parametrize("kind", ["bool", "float32"])
def test_windows_caps_and_sinks_with_masks(cuda, kind):
    for heads, groups, m, n in SIZES:
        q, k, v = attention_operands(heads, groups, m, n, 64, 64, cuda.dtype)
        k[:, : max(n - m - 33, 0)] = v[:, : max(n - m - 33, 0)] = np.nan
        assert np.isfinite(cuda(q, k, v, mask=random((m, n), kind), **all_three(heads))).all()


@pytest.mark.parametrize("d", [64, 128])
def test_masks_that_hide_whole_tiles(cuda, d):
    operands, masks = hiding_whole_tiles(d, cuda.dtype, n=700)
    for index, mask in enumerate(masks):
        assert np.isfinite(cuda(*operands, mask=mask, causal=index % 3 == 2)).all()


def test_the_portable_kernel_follows_a_survey(request):
    backend, (operands, masks) = opened(request, "cuda"), hiding_whole_tiles(8, "float32")
    with choosing_again() as patch:
        patch.setattr(portable, "is_worth_a_survey", lambda *_: True)
        for mask, window in itertools.product(masks, (None, (700, 5))):
            assert np.isfinite(check_attention(backend, *operands, mask=mask, window=window)).all()


def test_steep_scores_and_nan(cuda):
    q, k, v = attention_operands(4, 2, 45, 300, 64, 64, cuda.dtype)
    for scale in (0.0, -2.0, 1e-30, 3.0, 40.0, 1e12):
        cuda(q, k, v, scale=scale, causal=True)
    cuda(q, array(np.linspace(-90, 90, 300)[:, None] + 0 * k.astype(np.float32), cuda.dtype), v)
    q[0, 0, 0] = k[-1, -1, 1] = np.nan
    assert np.isnan(cuda(q, k, v, causal=True)[[0, -1], [0, -1]]).all()
    v[:, 0] = np.nan
    assert (cuda(q, k[:, :3], v[:, :3], causal=True)[:, :42] == 0).all()


def test_sums_that_would_overflow(cuda):
    if cuda.dtype != "bfloat16":
        pytest.skip("float16's cannot")
    for d in (64, 128):
        q, k, v = (x.astype(np.float32) for x in attention_operands(4, 2, 45, 300, d, d, "bfloat16"))
        v = (v.clip(-4, 4) + 8) * np.resize([2.0**124, 1.0, -(2.0**124)], d)
        cuda(*(array(x, "bfloat16") for x in (q, k, v)), causal=True)
        cuda(*(array(x, "bfloat16") for x in (q, k, v)), window=(200, 0), sinks=random(4))
        cuda(*(array(x * 2.0**64, "bfloat16") for x in (q, k)), array(v, "bfloat16"), scale=-(2.0**-130))


@pytest.mark.parametrize("cuda", ["own"], indirect=True)
def test_other_results_and_narrow_caches_keep_the_weights_whole(cuda):
    if cuda.dtype != "bfloat16":
        pytest.skip("beyond this GPU")
    q, k, v = attention_operands(2, 1, 20, 9000, 64, 64, "bfloat16")
    for scale in (None, 1e-3):
        cuda(q, k, abs(v), scale=scale, out_dtype="float32")
    cuda(q, k[:, :64], array(np.eye(64), "bfloat16"), scale=1.0, out_dtype="float32")
    for dtype, cached in [("bfloat16", "float8_e4m3fn"), ("float16", "float8_e5m2")]:
        for d in (64, 52):
            cuda(*attention_operands(4, 2, 45, 300, d, d, dtype, cached), causal=True)


@pytest.mark.parametrize("cuda", ["8.0", "own"], indirect=True)
@pytest.mark.parametrize("cached", ["float8_e4m3fn", "float8_e5m2"])
def test_every_value_of_a_narrow_cache_is_widened_exactly(cuda, cached):
    """With one key, the result is its value."""
    v = np.arange(256, dtype=np.uint8).view(array(0.0, cached).dtype).reshape(2, 1, 128)
    found = cuda(random((2, 1, 128), "float16"), np.zeros_like(v), v)
    is_finite = np.isfinite(expected := v.astype(np.float32))
    np.testing.assert_array_equal(found[is_finite], expected[is_finite])
    assert not np.isfinite(found[~is_finite]).any()


@pytest.mark.alone
def test_new_lengths_compile_nothing(request):
    backend, (q, k, v) = opened(request, "cuda"), attention_operands(4, 2, 600, 1200, 96, 96, "float16")
    backend.call(ng.attention, q[:, :1], k[:, :1], v[:, :1])
    builds = fresh.builds()
    for m, n in [(1, 1200), (600, 600), (30, 129)]:
        check_attention(backend, q[:, :m], k[:, :n], v[:, :n], causal=True)
    assert fresh.builds() == builds
