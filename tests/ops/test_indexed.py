"""Products whose rows pick their matrices."""

import numpy as np
import pytest

import numgemm as ng
from tests import oracle
from tests.harness import BAD_ARGUMENT, assert_same_bits, check_indexed, refused, tiers
from tests.operands import LAYOUTS, beside_unmapped_page, place, poisoned, random, scales
from tests.specs import Accumulate, Binary, Packed, Quantized

# Tokens, the matrices that each picks, all matrices, K and N.
SIZES = [(1, 4, 6, 70, 100), (9, 2, 5, 600, 40), (15, 2, 7, 733, 51), (150, 2, 7, 33, 50), (5, 3, 4, 20, 3)]


def picks(shape, matrices):
    """Some matrices get many rows, and the last gets none."""
    return (random(shape, "uint8").astype(np.int64) ** 2 * (matrices - 1)) >> 16


@pytest.mark.parametrize(
    ("a_type", "b_type"),
    tiers(
        [("float32", "float32")],
        slow=[("bfloat16", "bfloat16"), ("uint8", "int8")],
        exhaustive=[
            *[(t, t) for t in ("float64", "float16", "int8", "int16", "int32", "bool", "float8_e4m3fn")],
            *[("float32", t) for t in ("int8", "int4", "bfloat16")],
        ],
    ),
)
def test_types(backend, a_type, b_type):
    for tokens, chosen, matrices, k, n in SIZES:
        a, b = beside_unmapped_page(random((tokens, 1, k), a_type), "end"), random((matrices, k, n), b_type)
        for right in (beside_unmapped_page(b, "end"), Packed(b)):
            check_indexed(backend, a, right, picks((tokens, chosen), matrices))


@pytest.mark.parametrize("layout", tiers(one_isa=["transposed"], exhaustive=LAYOUTS[:-1]))
def test_layouts(backend, layout):
    for tokens, chosen, matrices, k, n in SIZES:
        a, b = place(random((tokens, chosen, k)), layout), place(random((matrices, k, n)), layout)
        index, out = (
            place(picks((tokens, chosen), matrices), layout),
            poisoned((tokens, chosen, n), "float32", layout),
        )
        check_indexed(backend, a, b, index, out=out)


@pytest.mark.one_isa
@pytest.mark.parametrize("dtype", tiers(["float32"], exhaustive=["float64", "bfloat16", "int8"]))
def test_tiny_matrices(backend, dtype):
    for tokens, chosen, k, n in [
        (1, 1, 1, 1),
        (7001, 1, 3, 2),
        (301, 3, 8, 31),
        (2, 5, 1, 32),
        (9, 1, 32, 1),
    ]:
        a, b = (beside_unmapped_page(random(x, dtype), "end") for x in ((tokens, 1, k), (6, k, n)))
        index, factor = picks((tokens, chosen), 7), Binary("mul", random((tokens, chosen, 1)))
        check_indexed(backend, a, b, beside_unmapped_page(index, "end"))
        check_indexed(backend, a, b[::-1], place(index, "F"), bias=random(n), post_ops=[factor])
        check_indexed(
            backend, a, place(b, "transposed"), index, out=poisoned((tokens, chosen, n), dtype, "F")
        )
        check_indexed(backend, a, b, index, bias=random((6, n)))


@pytest.mark.one_isa
def test_the_index_broadcasts_with_the_rows(backend):
    b = random((5, 20, 30))
    for rows, index in (((), ()), ((7,), ()), ((), (7,)), ((2, 1, 3), (4, 1)), ((0,), (0,)), ((3, 1), (0,))):
        check_indexed(backend, random((*rows, 20)), b, np.asarray(picks(index, 5)))
    for index in (3, [0, 4], [[1], [2]]):
        check_indexed(backend, random((2, 20)), b, index)
    check_indexed(backend, random((0, 20)), b, np.zeros(0, np.int64))
    check_indexed(backend, random((4, 0)), random((3, 0, 30)), picks(4, 3))


@pytest.mark.parametrize("dtype", tiers(slow=["int32"], exhaustive=["uint8", "int16", "uint64"]))
def test_types_of_the_index(backend, dtype):
    check_indexed(backend, random((40, 20)), random((5, 20, 30)), picks(40, 5).astype(dtype))


@pytest.mark.one_isa
def test_bias_is_picked_and_post_ops_follow_the_rows(backend):
    for tokens, chosen, matrices, k, n in SIZES[:4]:
        a, b, index = random((tokens, 1, k)), random((matrices, k, n)), picks((tokens, chosen), matrices)
        for bias, varying in ((random((matrices, n)), (tokens, chosen, 1)), (random(n), (tokens, 1, n))):
            post_ops, out = (
                ["silu", Binary("mul", random(varying)), Accumulate()],
                place(random((tokens, chosen, n))),
            )
            check_indexed(backend, a, Packed(b), index, bias=bias, post_ops=post_ops, out=out)


def weights(matrices, k, n, dtype, size, has_terms):
    shape = (matrices, -(-k // size) if size else 1, n)
    terms = (random(shape, "uint4").astype("uint8"), size, random(shape)) if has_terms else (None, size)
    return Quantized(random((matrices, k, n), dtype), scales(shape, 0.1), *terms)


@pytest.mark.parametrize(
    ("a_type", "dtype", "size", "has_terms"),
    tiers(
        slow=[("float32", "uint4", 32, True), ("int8", "uint4", 32, True)],
        exhaustive=[
            *[(a, "int8", None, False) for a in ("float32", "bfloat16", "uint8")],
            *[("bfloat16", "int4", 128, False), ("uint8", "uint8", None, True), ("uint8", "int4", 32, False)],
        ],
    ),
)
def test_quantized_stacks(backend, a_type, dtype, size, has_terms):
    for tokens, chosen, matrices, k, n in SIZES:
        a, b = random((tokens, 1, k), a_type), weights(matrices, k, n, dtype, size, has_terms)
        if a_type.endswith("int8"):
            a = Quantized(
                a, scales((tokens, 1, 1)), random((tokens, 1, 1), a_type) if a_type == "uint8" else None
            )
        for right in (b, Packed(b)):
            check_indexed(backend, a, right, picks((tokens, chosen), matrices))


@pytest.mark.parametrize(
    ("dtype", "size"), tiers(slow=[("int8", 32)], exhaustive=[("uint8", None), ("uint8", 32)])
)
def test_a_quantize_is_matmuls(backend, dtype, size):
    for tokens, chosen, matrices, k, n in SIZES[:4]:
        a, b = random((tokens, 1, k)), weights(matrices, k, n, "int4", size, False)
        index = picks((tokens, chosen), matrices)
        result = backend.call(ng.indexed_matmul, a, Packed(b), index, a_quantize=dtype)
        for matrix in set(index.flat):
            one = Packed(Quantized(b.values[matrix], b.scale[matrix], None, size))
            whole = np.broadcast_to(backend.call(ng.matmul, a, one, a_quantize=dtype), result.shape)
            np.testing.assert_allclose(
                result[index == matrix], whole[index == matrix], atol=2e-6 * abs(whole).max()
            )


def test_a_matrix_that_no_row_picks_is_not_read():
    first = beside_unmapped_page(random((32, 32)), "end")
    stack = np.lib.stride_tricks.as_strided(first, (2, 32, 32), (first.nbytes, *first.strides))
    for rows in (1, 40):
        a = random((rows, 32))
        oracle.matmul(a, first).check(ng.indexed_matmul(a, stack, np.zeros(rows, np.int64)))


@pytest.mark.one_isa
@pytest.mark.parametrize("side", [4, 64])
@pytest.mark.parametrize("bad", [-1, 5, 2**40])
def test_an_index_out_of_range(backend, bad, side):
    a, b = random((300, side)), random((5, side, side))
    index, out = picks(300, 5), poisoned((300, side), "float32")
    index[17] = bad
    if backend.device == "cpu":
        for target in (out, a):
            with refused(ValueError, "index", bad, 4, out=target):
                ng.indexed_matmul(a, b, index, out=target)
        return
    result, is_good = backend.call(ng.indexed_matmul, a, b, index), index != bad
    assert np.isnan(result[17]).all()
    oracle.indexed_matmul(a[is_good], b, index[is_good]).check(result[is_good])
    assert not backend.call(ng.indexed_matmul, a, b, index, out_dtype="int32")[17].any()


def test_a_bad_index_leaves_borrowed_threads_free():
    torch = pytest.importorskip("torch")
    a, b = torch.from_numpy(random((300, 64))), torch.from_numpy(random((5, 64, 64)))
    for _ in range(3):
        with refused(ValueError, "index"):
            ng.indexed_matmul(a, b, torch.full((300,), 7))
    oracle.matmul(a.numpy(), b[2].numpy()).check(ng.indexed_matmul(a, b, torch.full((300,), 2)))


@pytest.mark.one_isa
@pytest.mark.parametrize(("k", "n"), [(40, 50), (3, 5)])
def test_new_sizes_are_patched_in(backend, k, n):
    b = random((6, k, n))
    for tokens in (9, 12, 10, 310, 2, 17, 1, 300, 11):
        a, index = random((tokens, 1, k)), picks((tokens, 2), 6)
        oracle.indexed_matmul(a, b, index).check(backend.call(ng.indexed_matmul, a, b, index))


def test_same_bits_at_any_thread_count():
    before = ng.get_num_threads()
    try:
        for tokens, k, n in ((1, 700, 900), (900, 600, 70), (30, 20, 5000), (5, 9000, 61)):
            a, b, index, results = random((tokens, 1, k)), random((4, k, n)), picks((tokens, 2), 4), []
            for threads in (1, 2, 7):
                ng.set_num_threads(threads)
                results.append(ng.indexed_matmul(a, b, index))
                assert_same_bits(results[-1], results[0])
            for matrix in set(index.flat):
                oracle.matmul(a[(index == matrix).nonzero()[0], 0], b[matrix]).check(
                    results[0][index == matrix]
                )
    finally:
        ng.set_num_threads(before)


def test_few_columns_beside_a_long_k(backend):
    for (tokens, k, n), layout in [((300, 139, 1), "C"), ((700, 2100, 3), "stepped"), ((5, 70, 2), "F")]:
        a, b, post_ops = random((tokens, k)), random((3, k, n)), [Binary("mul", random((tokens, 1)))]
        check_indexed(backend, a, place(b, layout), picks(tokens, 3), bias=random((3, n)), post_ops=post_ops)


@pytest.mark.parametrize("k", tiers([2048], slow=[1400, 4096]))
@pytest.mark.slow
def test_blocks_whose_height_is_rounded_up_to_whole_tiles(backend, k):
    """So long a K limits a block's rows, and one matrix gets more than two blocks."""
    a, b, gate = random((768, k)), random((1, k, 64)), random((768, 1))
    check_indexed(backend, a, b, np.zeros(768, int), post_ops=[Binary("mul", gate)])


@pytest.mark.parametrize(
    ("a", "b", "index", "options", "mentions"),
    [
        ((3, 4), (4, 5), [0] * 3, {}, ["(E, K, N)", "(4, 5)"]),
        ((3, 4), (2, 5, 5), [0] * 3, {}, ["(3, 4)", "(2, 5, 5)"]),
        ((3, 4), (2, 4, 5), [[0, 1]] * 3, {}, ["index", "(3, 2)", "None"]),
        ((3, 4), (2, 4, 5), [0.0] * 3, {}, ["index", "float64"]),
        ((3, 4), (2, 4, 5), [True] * 3, {}, ["index", "bool"]),
        ((3, 4), (0, 4, 5), [0] * 3, {}, ["no matrix"]),
        ((3, 4), (2, 4, 5), [0] * 3, {"bias": np.ones((3, 5))}, ["bias", "(2, 5)"]),
        ((2, 4), (2, 4, 5), [0] * 2, {}, ["out", "(2, 5)"]),
    ],
)
def test_refusals(a, b, index, options, mentions):
    out = poisoned((3, 5), "float32")
    with refused(BAD_ARGUMENT, *mentions, out=out):
        ng.indexed_matmul(random(a), random(b), index, out=out, **options)
