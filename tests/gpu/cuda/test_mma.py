"""The matrix kernel against the oracle, on each generation that this GPU can stand in for."""

import itertools

import pytest

from numgemm.gpu.cuda.toolchain import driver
from numgemm.gpu.cuda.toolchain.generations import SHARED_BYTES
from numgemm.gpu.matrix import family
from tests import specs
from tests.gpu.cuda.layers import check_quantised_layer
from tests.gpu.devices import choosing_again, opened
from tests.harness import check_matmul
from tests.operands import factors, place, poisoned, random

TILES = {"7.5-large": ((7, 5), 0), "7.5-small": ((7, 5), 1), "8.0-large": ((8, 0), 0)}
TILES |= {"8.0-small": ((8, 0), 1), "8.9-large": ((8, 9), 0)}


@pytest.fixture(params=TILES)
def cuda(request):
    backend, (capability, which), taken = opened(request, "cuda"), TILES[request.param], []
    gpu = driver.device(0)
    if capability > gpu.capability or SHARED_BYTES[capability] > gpu.limits.local_bytes:
        pytest.skip("beyond this GPU")

    def choose(problem, instruction, limits):
        taken.append(family.tiles(instruction, limits)[which])
        return taken[-1]

    with choosing_again() as patch:
        patch.setattr(gpu, "capability", capability)
        patch.setattr(gpu, "limits", gpu.limits._replace(local_bytes=SHARED_BYTES[capability]))
        patch.setattr(family, "choose", choose)
        yield backend
    assert taken


@pytest.mark.parametrize("types", [("float16",) * 2, ("uint8", "int8")], ids="-".join)
def test_orders_and_edges(cuda, types):
    # Multiples of 16 are read in chunks, and the others element by element.
    for m, n, k in [(272, 304, 1040), (1168, 272, 80), (131, 261, 203), (1, 70, 528), (70, 1, 16), (9, 5, 1)]:
        a, b = factors(m, n, k, *types)
        for a_layout, b_layout in itertools.product(("C", "transposed"), repeat=2):
            check_matmul(cuda, place(a, a_layout), place(b, b_layout))
        check_matmul(cuda, a, specs.Packed(b))


def test_signs(cuda):
    for types in [("int8", "int8"), ("uint8", "uint8"), ("int8", "uint8")]:
        check_matmul(cuda, *factors(150, 272, 400, *types))


def test_strides_and_batches(cuda):
    a, b = factors(72, 136, 200, "float16")
    for layout in ("padded", "padded_transposed", "stepped", "reversed"):
        check_matmul(cuda, place(a, layout), place(b, layout), out=poisoned((72, 136), "float16", layout))
    wide_a, wide_b = factors(72, 144, 208, "float16")
    check_matmul(cuda, wide_a[:, 1:201], wide_b[:200, :136])
    check_matmul(cuda, wide_a[:, :200], wide_b[:200, 3:139])
    for k, (a_batch, b_batch) in itertools.product((136, 37), [((5,), (5,)), ((2, 1, 3), (4, 1))]):
        check_matmul(cuda, random((*a_batch, 40, k), "float16"), random((*b_batch, k, 24), "float16"))


def test_fused_layers(cuda):
    dtype = "bfloat16" if driver.device(0).capability >= (8, 0) else "float16"
    for m, n in [(140, 272), (33, 75)]:
        post_ops = ["gelu", specs.Binary("add", random((2, m, n), dtype))]
        a, b = random((2, m, 400), dtype), random((2, 400, n), dtype)
        check_matmul(cuda, a, b, bias=random(n), post_ops=post_ops)
        check_quantised_layer(cuda, m, n)
