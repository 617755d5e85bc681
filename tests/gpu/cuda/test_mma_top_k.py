"""The selection on matrix instructions against the oracle, in each tile and on two generations."""

import itertools

import numpy as np
import pytest

from numgemm.gpu.matrix.selection import routes
from tests import oracle
from tests.gpu.cuda.generations import held_to
from tests.gpu.devices import opened
from tests.harness import assert_same_bits
from tests.operands import array, factors, place, random, scales
from tests.ops.test_top_k import check_top_k
from tests.oracle import dtypes
from tests.specs import Binary, Packed

ROUTES = {
    "8.0-large": ((8, 0), 0),
    "8.0-tall": ((8, 0), 1),
    "7.5-middle": ((7, 5), 2),
    "8.0-small": ((8, 0), 3),
}


@pytest.fixture(params=ROUTES)
def cuda(request):
    """Lists are as short as they may be, so that most selections need their second pass."""
    backend, (capability, which), taken = opened(request, "cuda"), ROUTES[request.param], []

    def choose(problem, instruction, limits):
        tile = routes.tiles(instruction)[which]
        shares = max(1, min(problem.product.n // (2 * tile.columns), 40))
        taken.append(routes.SelectionRoute(tile, shares, -(-problem.kept // shares)))
        return taken[-1]

    with held_to(capability) as patch:
        patch.setattr(routes, "choose", choose)
        yield backend
    assert taken


def check_scores(cuda, scores, k, largest):
    """They come as the bias of a product of zeros, so they are exact."""
    (m, n), zeros = scores.shape, "float16" if scores.dtype.name in dtypes.FLOATS else "int8"
    a, b = np.zeros((m, 16), zeros), np.zeros((n, 16), zeros).T
    values, columns = check_top_k(cuda, a, b, k, largest, bias=scores, out_dtype=scores.dtype)
    assert_same_bits(columns, oracle.best_columns(scores, k, largest))


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_sizes(cuda, dtype):
    # One step of K, as many as stay in local memory, and more. Odd ones are read element by element.
    sizes = [(1, 20_001, 16), (150, 1100, 128), (37, 700, 400), (260, 131, 203), (3, 5, 1), (9, 256, 256)]
    for (m, n, depth), largest in itertools.product(sizes, (True, False)):
        a, b = factors(m, n, depth, dtype)
        for k in (1, min(n, 10), min(n, 37)):
            check_top_k(cuda, a, place(b, "transposed"), k, largest)
    a, b = factors(40, 700, 100, dtype)
    check_top_k(cuda, a, Packed(b), 3)


def test_orders_and_batches(cuda):
    check_top_k(cuda, *[place(x, "reversed") for x in factors(70, 700, 40, "float16")], 4)
    check_top_k(cuda, random((2, 3, 72, 136), "float16"), random((3, 136, 1000), "float16"), 4)
    check_top_k(cuda, place(random((136, 72), "float16"), "transposed"), random((72, 1000), "float16"), 4)


@pytest.mark.parametrize("dtype", ["bfloat16", "int32", "uint8"])
def test_ties_extremes_and_sorted_rows(cuda, dtype):
    if dtype in dtypes.FLOATS:
        pool = array([np.nan, -np.inf, -1.0, 0.0, 2.0**-133, 1.0, np.inf], dtype)
    else:
        low, high = dtypes.limits(dtype)
        pool = np.array([low, low + 1, high // 2, high // 2 + 1, high - 1, high], dtype)
    n, each = 4500, np.arange(len(pool))[:, None]
    constant, rising = each.repeat(n, 1), np.arange(n)[None] * len(pool) // n
    late = np.concatenate([constant[:, 3:], constant[::-1, :3]], 1)
    picks = np.random.default_rng(0).integers(0, len(pool), (6, n))
    scores = pool[np.concatenate([picks, constant, late, rising, rising[:, ::-1]])]
    for k, largest in itertools.product((1, 5, 40), (True, False)):
        check_scores(cuda, scores, k, largest)
        check_scores(cuda, scores[:, -41:].copy(), k, largest)


def test_both_zeros_tie_and_keep_their_signs(cuda):
    signs, a, b = (
        array([1, -1, -1, 1, -1] * 60, "float32"),
        np.zeros((2, 8), "f2"),
        np.zeros((300, 8), "f2").T,
    )
    for largest in (True, False):
        values, columns = check_top_k(cuda, a, b, 9, largest, b_scale=signs, out_dtype="float32")
        assert columns.tolist() == [list(range(9))] * 2
        assert_same_bits(values[1], 0 * signs[:9])


def test_terms_and_post_ops(cuda):
    a, b = factors(140, 900, 48, "uint8", "int8")
    terms = {"a_zero_point": random((140, 1), "uint8"), "a_scale": scales((140, 1)), "b_scale": scales(900)}
    post_ops = ["relu", Binary("mul", scales((140, 900)))]
    check_top_k(cuda, a, Packed(b), 6, bias=random(900), post_ops=post_ops, **terms)
