"""The matrix kernel against the oracle, for any table of instructions."""

import itertools

from numgemm.gpu.matrix import routes
from tests import specs
from tests.gpu.cuda.layers import check_quantised_layer
from tests.gpu.devices import choosing_again
from tests.harness import check_matmul
from tests.operands import array, place, poisoned, random
from tests.oracle.dtypes import FLOAT8S

# M, N and K. Multiples of 16 are read in chunks, those of 4 in words, and the others element by element.
SHAPES = [(272, 304, 528), (132, 76, 204), (131, 261, 203), (1, 70, 528), (70, 1, 16), (9, 5, 1)]


def steer(patch, size, shares=1, copies=False):
    """Every product that has an instruction takes the tile of this size. It gives the tiles taken."""
    taken = []

    def choose(problem, instruction, tiles, limits, aligned):
        taken.append(tiles[size])
        return routes.MatrixRoute(
            tiles[size], shares, (copies and not problem.gathering, copies and problem.b_layout is None)
        )

    patch.setattr(routes, "choose", choose)
    return taken


def steered(size, ways=((1, False), (3, True))):
    """Runs a loop's body with the factors in place, and then with them repacked and K in shares."""
    for shares, copies in ways:
        with choosing_again() as patch:
            taken = steer(patch, size, shares, copies)
            yield
        assert taken


def values(shape, dtype):
    """fp8 holds small whole numbers, whose sums are exact on any tensor core."""
    return array(random(shape, "int8", 7), dtype) if dtype in FLOAT8S else random(shape, dtype)


def check_orders_and_edges(gpu, size, a_type, b_type, shapes=SHAPES):
    for _ in steered(size):
        for m, n, k in shapes:
            a, b = values((m, k), a_type), values((k, n), b_type)
            for a_layout, b_layout in itertools.product(("C", "transposed"), repeat=2):
                check_matmul(gpu, place(a, a_layout), place(b, b_layout))
            check_matmul(gpu, a, specs.Packed(b))


def check_strides_and_batches(gpu, size, dtype):
    for _ in steered(size):
        a, b = random((72, 208), dtype), random((208, 144), dtype)
        for layout in ("padded", "padded_transposed", "stepped", "reversed"):
            check_matmul(gpu, place(a, layout), place(b, layout), out=poisoned((72, 144), dtype, layout))
        check_matmul(gpu, a[:, 1:201], b[:200, :136])
        check_matmul(gpu, a[:, :200], b[:200, 3:139])
        for k, (a_batch, b_batch) in itertools.product((136, 37), [((5,), (5,)), ((2, 1, 3), (4, 1))]):
            check_matmul(gpu, random((*a_batch, 40, k), dtype), random((*b_batch, k, 24), dtype))


def check_fused_layers(gpu, size, dtype):
    for _ in steered(size):
        for m, n in [(140, 272), (33, 75)]:
            post_ops = ["gelu", specs.Binary("add", random((2, m, n), dtype))]
            a, b = random((2, m, 400), dtype), random((2, 400, n), dtype)
            check_matmul(gpu, a, b, bias=random(n), post_ops=post_ops)
            check_quantised_layer(gpu, m, n)
