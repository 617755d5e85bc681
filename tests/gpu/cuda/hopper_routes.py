"""Forces products down one of the Hopper routes, whatever their shape.

It is also a plugin that does so for the shared suite, where `all` spreads products over the routes:

    pytest -p tests.gpu.cuda.hopper_routes --backend cuda -m shared --hopper-route all
"""

import contextlib
import zlib
from unittest import mock

import pytest

from numgemm.core import cache
from numgemm.core.problems import A
from numgemm.gpu.cuda.hopper import routes, tiles
from numgemm.gpu.cuda.hopper.routes import HopperRoute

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
}


def nearest(route, problem):
    """`route`, changed as far as the problem needs."""
    if not routes.is_possible(problem):
        return None
    dtype = problem.dtypes[A]
    if route.tile not in tiles.tiles_for(dtype):
        return HopperRoute(tiles.MEDIUM, route.pair, transposes=route.transposes)
    steps = -(-problem.k // tiles.depth(dtype))
    return route._replace(splits=min(route.splits, steps))


@contextlib.contextmanager
def forced(name):
    """Yields the list of the routes that were taken."""
    taken = []

    def choose(problem, units):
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


@pytest.fixture(autouse=True)
def _forced_route(request):
    with forced(request.config.getoption("hopper_route")):
        yield
