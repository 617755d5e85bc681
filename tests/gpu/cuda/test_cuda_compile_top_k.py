"""The routes and cubins of the selection on matrix instructions, which need no GPU."""

import itertools

import pytest

import numgemm as ng
from numgemm.gpu.cuda import mma
from numgemm.gpu.matrix.selection import routes
from numgemm.gpu.matrix.selection.family import MatrixSelections
from numgemm.gpu.matrix.selection.kernel import SelectionKernel
from tests.gpu.cuda.generations import Generation, assert_no_spills


class Selecting(Generation):
    most_allocated = 0

    def __init__(self, capability):
        super().__init__(capability, MatrixSelections(mma.family(capability)))

    def starter(self, kernel, grid):
        assert (grid.local_bytes or 0) <= kernel.needs.local_bytes <= self.limits.local_bytes
        return super().starter(kernel, grid)

    def empty(self, shape, dtype):
        if len(shape) == 1:
            self.most_allocated = max(self.most_allocated, shape[0])
        return super().empty(shape, dtype)


@pytest.fixture
def _never_in_blocks(monkeypatch):
    monkeypatch.setattr(routes, "_suits_blocks", lambda problem: False)


def kernels_for(site, m, n, k, dtype, **options):
    ng.top_k(site.array((m, 128), dtype), site.array((128, n), dtype), k, **options)
    return [kernel for kernel in site.kernels if isinstance(kernel, SelectionKernel)]


@pytest.mark.parametrize(
    ("capability", "m", "dtype"),
    [((7, 5), 1, "float16"), ((8, 0), 64, "int8"), ((8, 9), 4096, "float16"), ((9, 0), 10**6, "bfloat16")],
    ids=str,
)
@pytest.mark.usefixtures("_never_in_blocks")
def test_each_tile_compiles_without_spills(capability, m, dtype):
    site = Selecting(capability)
    (kernel,) = set(kernels_for(site, m, 10**5, 1, dtype, bias=site.array((10**5,))))
    assert_no_spills(kernel, capability)


@pytest.mark.parametrize("capability", [(7, 5), (9, 0)], ids=str)
@pytest.mark.usefixtures("_never_in_blocks")
def test_every_route_fills_its_lists_within_its_memory(capability):
    for m, n, k in itertools.product((1, 33, 5000), (70, 1000, 10**8), (1, 10, 70)):
        site = Selecting(capability)
        instruction = kernels_for(site, m, n, k, "float16")[0].instruction
        tile, shares, room = routes.choose(site.problem, instruction, site.limits)
        fewest = n if shares == 1 else (-(-n // tile.columns) // shares - 1) * tile.columns + 1
        assert room <= fewest and shares * room >= k
        assert site.most_allocated <= routes.MOST_SCRATCH_BYTES


@pytest.mark.parametrize(("m", "k", "passes"), [(1, 100, 2), (4096, 100, 2), (4096, 1, 1), (10**6, 100, 1)])
@pytest.mark.usefixtures("_never_in_blocks")
def test_many_shares_keep_short_lists(m, k, passes):
    assert len(kernels_for(Selecting((9, 0)), m, 10**6, k, "float16")) == passes


@pytest.mark.parametrize(
    ("n", "k", "dtype", "out_dtype"),
    [
        (10**6, 10, "float32", None),
        (10**6, 10, "float64", "float32"),
        (10**6, 10, "float8_e4m3fn", None),
        (10**6, 10, "int8", "int64"),
        (10**7, 1000, "float16", None),
        (300, 200, "float16", None),
        (20_000, 100, "float16", None),
    ],
)
def test_what_is_left_to_products_in_blocks(n, k, dtype, out_dtype):
    assert not kernels_for(Selecting((9, 0)), 64, n, k, dtype, out_dtype=out_dtype)
