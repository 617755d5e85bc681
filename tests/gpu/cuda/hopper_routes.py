"""Forces products down one of the Hopper routes, whatever their shape.

It is also a plugin that does so for the shared suite, where `all` spreads products over the routes:

    pytest -p tests.gpu.cuda.hopper_routes --backend cuda -m shared --hopper-route all
"""

import contextlib
import zlib
from unittest import mock

import numpy as np
import pytest

from numgemm.core import cache
from numgemm.core.problems import A
from numgemm.gpu.cuda.hopper import routes, tiles
from numgemm.gpu.cuda.hopper.routes import HopperRoute
from tests.oracle import primitives
from tests.oracle.dtypes import FLOAT8S

ROUTES = {
    "large": HopperRoute(tiles.LARGE),
    "large_pairs": HopperRoute(tiles.LARGE, pair=2),
    "wide": HopperRoute(tiles.WIDE),
    "medium": HopperRoute(tiles.MEDIUM),
    "medium_pairs": HopperRoute(tiles.MEDIUM, pair=2),
    "medium_transposed": HopperRoute(tiles.MEDIUM, transposes=True),
    "small": HopperRoute(tiles.SMALL, residents=2),
    "tiny": HopperRoute(tiles.TINY),
    "tiny_crowded": HopperRoute(tiles.TINY, residents=3),
    "gathering": HopperRoute(tiles.TINY, residents=3, gathers=True),
    "gathering_split_transposed": HopperRoute(tiles.TINY, splits=2, gathers=True, transposes=True),
    "split_3": HopperRoute(tiles.TINY, splits=3),
    "split_8": HopperRoute(tiles.TINY, splits=8, residents=3),
    "shares_5": HopperRoute(tiles.TINY, residents=3, shares=5),
    "gathering_shares_transposed": HopperRoute(tiles.TINY, gathers=True, transposes=True, shares=2),
}


def nearest(route, problem):
    """`route`, changed as far as the problem needs."""
    if not routes.is_possible(problem):
        return None
    dtype = problem.dtypes[A]
    if route.tile not in tiles.tiles_for(dtype):
        return HopperRoute(tiles.MEDIUM, route.pair, transposes=route.transposes)
    steps = -(-problem.k // tiles.depth(dtype))
    return route._replace(splits=min(route.splits, steps), shares=min(route.shares, steps))


@contextlib.contextmanager
def forced(name):
    """Yields the list of the routes that were taken."""
    taken = []

    def choose(problem, limits):
        spread = list(ROUTES)[
            zlib.crc32(repr((problem.n, problem.k, problem.epilogue)).encode()) % len(ROUTES)
        ]
        taken.append(nearest(ROUTES[spread if name == "all" else name], problem))
        return taken[-1]

    with contextlib.ExitStack() as stack:
        for forget in cache.forgetters:
            forget()
            stack.callback(forget)
        stack.enter_context(mock.patch.object(routes, "choose", choose))
        yield taken


def pytest_addoption(parser):
    parser.addoption("--hopper-route", choices=[*ROUTES, "all"], default="all")


def cublas_error(a, b):
    """Its largest, on fp8 matrices, without fast accumulation. It cannot take two of e5m2."""
    torch = pytest.importorskip("torch")

    def on_gpu(x, name):
        padded = np.pad(np.nan_to_num(x.astype(np.float32)), [(0, -size % 16) for size in x.shape])
        return torch.tensor(padded, device="cuda").contiguous().to(getattr(torch, name))

    left, one = on_gpu(a, a.dtype.name), torch.ones((), device="cuda")
    right = on_gpu(b.T, b.dtype.name if a.dtype.name == FLOAT8S[0] else FLOAT8S[0]).T
    found = torch._scaled_mm(left, right, one, one, out_dtype=torch.float32, use_fast_accum=False)
    return (found - left.double() @ right.double()).abs().max().item()


@pytest.fixture(autouse=True)
def _forced_route(request, monkeypatch):
    """The suite's fp8 products are small, so only here do they meet the tensor cores and their bound."""
    in_float32 = primitives._float_product

    def float_product(a, a_zero_point, b, *terms):
        product = in_float32(a, a_zero_point, b, *terms)
        if {a.dtype.name, b.dtype.name} <= set(FLOAT8S):
            product.error += 2 * cublas_error(a, b)
        return product

    monkeypatch.setattr(primitives, "_float_product", float_product)
    with forced(request.config.getoption("hopper_route")):
        yield
