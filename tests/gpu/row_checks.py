"""Checks of the kernels for rows, attention and selection, at the sizes where a GPU's threads are regrouped.

A module runs them as it does those of `kernel_checks`.
"""

import itertools

import numpy as np
import pytest

import numgemm as ng
from numgemm.gpu.portable import rows, selection
from tests import oracle
from tests.gpu.devices import choosing_again
from tests.harness import assert_same_bits, check, check_attention, untouched
from tests.operands import attention_operands, factors, in_groups, place, random, scales
from tests.specs import Binary, Packed


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
def test_rows_for_teams_of_every_size(gpu, dtype):
    shapes = [(300, 1), (300, 3), (37, 24), (37, 64), (9, 200), (5, 1031), (3, 8200), (2, 3, 70_000)]
    for shape, layout in itertools.product(shapes, ("C", "F", "padded", "reversed")):
        x, (weight, bias) = place(random(shape, dtype), layout), random((2, shape[-1]), dtype)
        dense = np.ascontiguousarray(x)  # only then does NumPy sum in blocks
        check(gpu, ng.softmax, oracle.softmax(dense), x)
        check(gpu, ng.layer_norm, oracle.layer_norm(dense, weight, bias), x, weight, bias)


def test_a_split_row_has_the_same_bits_each_time(gpu):
    x = random(1_000_003)
    first = check(gpu, ng.softmax, oracle.softmax(x), x)
    for _ in range(3):
        assert_same_bits(gpu.call(ng.softmax, x), first)


def _statistics(x, y):
    gap = x - y
    return gap - gap.min(axis=-1, keepdims=True), gap.argmax(axis=-1), (gap * y).sum(axis=-1)


def test_several_results_from_two_arrays(gpu):
    for shape, layout in itertools.product([(300, 3), (9, 200), (3, 8200), (2, 70_000)], ("C", "F")):
        x, y = (place(random(shape, "int32", limit=1000), layout) for _ in range(2))
        for found, expected in zip(gpu.call(ng.fuse(_statistics), x, y), _statistics(x, y), strict=True):
            np.testing.assert_array_equal(found, expected)


def test_arrays_in_two_orders_pass_through_copies(gpu):
    x, y = (random((3, 300, 301), "int32", limit=1000) for _ in range(2))
    for layouts in [("F", "C"), ("transposed", "transposed")]:
        found = gpu.call(ng.fuse(_statistics), *map(place, (x, y), layouts))
        for ours, expected in zip(found, _statistics(x, y), strict=True):
            np.testing.assert_array_equal(ours, expected)


def test_arrays_in_two_orders_are_reduced_in_place(gpu):
    def peaks(x, y):
        return (x - y).max(-1), (x - y).argmax(-1), (x * y).sum(-1)

    for shape in [(3, 300, 301), (9, 40_004), (20_000, 17)]:
        x, y = (random(shape, "int32", limit=100) for _ in range(2))
        for ours, expected in zip(
            gpu.call(ng.fuse(peaks), x, place(y, "transposed")), peaks(x, y), strict=True
        ):
            np.testing.assert_array_equal(ours, expected)


@pytest.mark.parametrize("dtype", ["float16", "uint8", "float32"])
def test_rows_that_run_down_memory_go_abreast(gpu, dtype):
    """The values are small and whole, so their sums are exact."""

    def reduced(x, y, of_rows):
        terms = x.astype(np.float32) * y - of_rows
        return terms.sum(-2), terms.max(-2) + of_rows

    with choosing_again() as patch:
        patch.setattr(rows, "_MANY_ROWS", 0)
        for shape, skipped in [((3, 5, 40), 0), ((2, 301, 136), 0), ((9001, 8), 0), ((70, 24), 1)]:
            x = random((*shape[:-1], shape[-1] + 8), "uint8", limit=9).astype(dtype)[..., skipped:][
                ..., : shape[-1]
            ]
            for y in (x[..., ::-1, :], x[..., :1]):
                operands = x, y, x[(0,) * (x.ndim - 1)].astype(np.float32)
                for ours, expected in zip(
                    gpu.call(ng.fuse(reduced), *operands), reduced(*operands), strict=True
                ):
                    np.testing.assert_array_equal(ours, expected)
            np.testing.assert_array_equal(gpu.call(ng.fuse(lambda x: x.argmax(-2)), x), x.argmax(-2))


# Heads, groups, M, N, D and E. Each tile, with whole and ragged pieces, and with the keys in parts.
ATTENTIONS = [
    (2, 1, 64, 128, 64, 128),
    (3, 1, 50, 701, 67, 131),
    (2, 1, 70, 300, 24, 20),
    (4, 2, 1, 1100, 128, 64),
    (6, 2, 3, 9, 3, 1),
]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
def test_attention_in_each_tile(gpu, dtype):
    for sizes, layout, causal in itertools.product(ATTENTIONS, ("C", "transposed"), (False, True)):
        check_attention(gpu, *[place(x, layout) for x in attention_operands(*sizes, dtype)], causal=causal)


def test_padding_reaches_no_tile(gpu):
    for sizes in ATTENTIONS:
        q, k, v = attention_operands(*sizes, "float32")
        mask, is_padding = random(sizes[2:4], "uint8") < 200, random(sizes[3], "uint8") < 64
        mask[:, is_padding], k[..., is_padding, :], v[..., is_padding, :] = False, np.nan, np.nan
        mask[1:2] = False
        check_attention(gpu, q, k, v, mask=mask)


def _check_selection(gpu, a, b, k, largest=True, **terms):
    with untouched([a, b, terms]):
        found = gpu.call(ng.top_k, a, b, k, largest=largest, **terms)
    oracle.check_best(oracle.matmul(a, b, **terms), k, largest, *found)


@pytest.fixture
def small_scratch():
    with choosing_again() as patch:
        patch.setattr(selection, "SCRATCH_BYTES", 1 << 15)
        yield


def test_selection_carries_ties_from_block_to_block(gpu, small_scratch):
    for (m, n), largest in itertools.product([(1, 20_011), (70, 301)], (False, True)):
        a, b = random((m, 3), "int8", limit=3), random((3, n), "int8", limit=3)
        for k in (1, 10, 300) + (1500,) * (m == 1):
            _check_selection(gpu, a, b, k, largest)


def test_blocks_shrink_until_their_copies_fit(gpu):
    with choosing_again() as patch:
        patch.setattr(selection, "COPY_BYTES", 1 << 20)
        _check_selection(gpu, *factors(300, 1201, 1001, "float16"), 20)
        patch.setattr(selection, "COPY_BYTES", 0)
        _check_selection(gpu, *factors(301, 1201, 1001, "float16"), 20)


def test_every_operand_moves_with_its_block(gpu, small_scratch):
    for batch, m, n in [((2, 3), 5, 700), ((2,), 150, 333), ((7, 9), 1, 257)]:
        a, b = random((*batch, m, 40)), random((batch[-1], 40, n))
        post_ops = [Binary("mul", random((*batch, m, n)))]
        _check_selection(gpu, a, b, 4, a_scale=scales((m, 1)), bias=random(n), post_ops=post_ops)
    _check_selection(gpu, random((20, 70)), Packed(in_groups(random((70, 1001), "uint4"), 32)), 3)
    _check_selection(gpu, random((70, 96), "int8"), in_groups(random((96, 1001), "uint4"), 32), 3)


def test_lists_merge_in_several_rounds(gpu):
    a, b = factors(2, 70_001, 16, "bfloat16")
    for k in (3, 100, 70_001):
        _check_selection(gpu, a, np.asfortranarray(b), k)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int32"])
def test_long_lists_are_found_by_counting(gpu, dtype):
    """The scores come as the bias of a product of zeros, so they are exact."""
    for (m, n), k, largest in [((3, 40), 17, True), ((1, 20_011), 300, False), ((40, 5000), 2048, True)]:
        a, b, ramp = np.zeros((m, 1), dtype), np.zeros((1, n), dtype), np.arange(m * n).reshape(m, n) % 60_000
        tied, spoilt = random((m, n), "int8", limit=2).astype(dtype), random((m, n), dtype)
        spoilt[:, ::3] = 7 if dtype == "int32" else np.nan
        for scores in (ramp.astype(dtype), tied, spoilt):
            values, columns = gpu.call(ng.top_k, a, b, k, largest=largest, bias=scores, out_dtype=dtype)
            assert_same_bits(columns, oracle.best_columns(scores, k, largest))
            np.testing.assert_array_equal(values, np.take_along_axis(scores, columns, -1))
