"""Convolutions and indexed products on every route of an NVIDIA GPU."""

import itertools

import numpy as np
import pytest

import numgemm as ng
from numgemm.core.problems import A
from numgemm.gpu.common.gathering import gathering_of
from numgemm.gpu.cuda.hopper import routes, tiles
from numgemm.gpu.cuda.toolchain import driver
from tests.gpu import gathering_checks as checks
from tests.gpu import matrix_checks
from tests.gpu.cuda.generations import held_to
from tests.gpu.cuda.test_weights import half, on_tile
from tests.gpu.devices import choosing_again, opened
from tests.harness import check_conv
from tests.operands import place, random
from tests.specs import Binary

HOPPER = (9, 0)
LARGE, WIDE, MEDIUM, TALL, SMALL, TINY = tiles.tiles_for(tiles.BFLOAT16, finds_rows=True)
ROUTES = [
    *map(routes.HopperRoute, (LARGE, WIDE, MEDIUM, TALL)),
    routes.HopperRoute(LARGE, pair=2),
    routes.HopperRoute(SMALL, residents=2),
    routes.HopperRoute(TINY, residents=2),
    routes.HopperRoute(TINY, splits=3),
    routes.HopperRoute(TALL, splits=2),
    routes.HopperRoute(TINY, residents=2, shares=3),
]


@pytest.fixture
def cuda(request):
    return opened(request, "cuda")


@pytest.fixture(params=ROUTES, ids=str)
def hopper(request, cuda):
    if driver.device(0).capability != HOPPER:
        pytest.skip("needs a Hopper GPU")
    route, taken = request.param, []

    def choose(problem, limits):
        if not (problem.gathering and routes.is_possible(problem)):
            return None
        tile = route.tile if route.tile in tiles.tiles_for(problem.dtypes[A], finds_rows=True) else MEDIUM
        if width := gathering_of(problem).joined:
            tile = (tile if tile.columns == tiles.BOX else TALL)._replace(joined=width)
        steps = -(-problem.k // tiles.depth(problem.dtypes[A]))
        pair = 1 if gathering_of(problem).has_picks or not tile.can_pair else route.pair
        shares = min(route.shares, steps) if routes.can_share(problem, tile) else 1
        taken.append(route._replace(tile=tile, splits=min(route.splits, steps), pair=pair, shares=shares))
        return taken[-1]

    with choosing_again() as patch:
        patch.setattr(routes, "choose", choose)
        yield cuda
    assert taken


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
def test_windows_on_wgmma(hopper, dtype):
    checks.check_windows(hopper, dtype)


def test_joined_groups(hopper):
    for width, groups, window in [(16, 8, (3, 3)), (32, 2, (2, 5)), (16, 4, (1, 1))]:
        options = {"padding": "same", "groups": groups}
        a, b = checks.layer((3, 9, 14, width * groups), window, width * groups, options, "bfloat16")
        a[0, 4, 4, width] = np.inf
        post_ops = [Binary("mul", random((3, 1, 1, width * groups)))]
        along_k = np.moveaxis(np.moveaxis(b, -1, 0).copy(), 0, -1)
        for left, right in [(a, b), (checks.channels_first(a), along_k), (a, place(b, "stepped"))]:
            check_conv(hopper, left, right, bias=random(width * groups), post_ops=post_ops, **options)


def test_filled_windows_on_wgmma(hopper):
    checks.check_filled_windows(hopper)


@pytest.mark.parametrize("types", [("bfloat16",), ("uint8", "int8")], ids="-".join)
def test_picks_on_wgmma(hopper, types):
    checks.check_picks(hopper, *types)


def test_padded_picks_on_wgmma(hopper):
    checks.check_padded_picks(hopper, "bfloat16")


def test_fused_picks_on_wgmma(hopper):
    checks.check_fused_picks(hopper, "float16")


@pytest.mark.parametrize("size", range(3))
@pytest.mark.parametrize(
    ("capability", "dtype"), [((7, 5), "float16"), ((8, 0), "bfloat16"), (HOPPER, "float64")], ids=str
)
def test_on_mma(cuda, capability, dtype, size):
    with held_to(capability):
        for _ in matrix_checks.steered(size):
            checks.check_windows(cuda, dtype)
            if capability != HOPPER:
                checks.check_filled_windows(cuda)
        for _ in matrix_checks.steered(size, [(1, False), (1, True)]):
            checks.check_picks(cuda, dtype)
            if capability != HOPPER:
                checks.check_padded_picks(cuda, dtype)


@pytest.mark.parametrize("capability", [(8, 0), HOPPER], ids=str)
@pytest.mark.parametrize(("a_type", "b_type", "group_size"), [(None, "int4", 128), ("int8", "uint4", 32)])
@pytest.mark.parametrize("first", range(3))
def test_quantised_picks_on_every_tile(cuda, capability, a_type, b_type, group_size, first):
    with held_to(capability):
        for index in itertools.count(first, 3):
            with on_tile(index, shares=1 + (capability == HOPPER and index % 2)) as counts:
                checks.check_quantised_picks(cuda, a_type or half(), b_type, group_size)
            if index + 3 >= counts[0]:
                break


@pytest.mark.parametrize("tile", range(3))
@pytest.mark.parametrize(
    "form", [(None, "int8", None), (None, "uint4", 32), ("int8", "int4", 64), ("int8", "int4", None)], ids=str
)
def test_quantised_windows_on_every_tile(cuda, form, tile):
    with on_tile(tile, shares=1 + tile % 2):
        checks.check_quantised_windows(cuda, form[0] or half(), *form[1:])


def test_sorting(cuda):
    checks.check_sorting(cuda, "float16")


@pytest.mark.parametrize("dtype", ["float64", "int8"])
def test_channels(cuda, dtype):
    checks.check_channels(cuda, dtype)


@pytest.mark.parametrize("tokens", [3, 900])
@pytest.mark.parametrize("is_quantised", [False, True])
def test_a_graph_reads_the_indices_at_each_replay(cuda, tokens, is_quantised):
    torch = pytest.importorskip("torch")
    a, b = (torch.randint(-7, 8, shape, device="cuda").half() for shape in [(tokens, 1, 256), (9, 256, 128)])
    index, stack = torch.zeros((tokens, 4), dtype=torch.int64, device="cuda"), b
    if is_quantised:
        stack = ng.pack(ng.Quantized(b.to(torch.int8), 1.0))
    ng.indexed_matmul(a, stack, index, out_dtype="float32")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = ng.indexed_matmul(a, stack, index, out_dtype="float32")
    for most in (9, 2, 9):
        index.random_(most)
        graph.replay()
        expected = torch.einsum("tk,ekn->ten", a[:, 0].double(), b.double())
        assert torch.equal(result.double(), expected.take_along_dim(index[..., None], 1))


def test_many_tiles_for_each_block_give_the_same_bits_every_time(cuda):
    """Whole numbers have exact sums, so a stage that is read too early or too late shows."""
    torch = pytest.importorskip("torch")
    for size, channels, outputs in [(56, 64, 64), (28, 128, 256), (14, 256, 512), (112, 3, 64)]:
        a = torch.randint(-3, 4, (32, size, size, channels), device="cuda").half()
        b = torch.randint(-3, 4, (3, 3, channels, outputs), device="cuda").half()
        padded = torch.nn.functional.pad(a, (0, 0, 1, 1, 1, 1)).double()
        taps = itertools.product(range(3), repeat=2)
        expected = sum(padded[:, i : i + size, j : j + size] @ b[i, j].double() for i, j in taps).float()
        for _ in range(30):
            assert torch.equal(ng.conv(a, b, padding=1, out_dtype="float32"), expected)
