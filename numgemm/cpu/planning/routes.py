"""The routes of a product, and the pure rules that choose among them. They never depend on the threads."""

from __future__ import annotations

from enum import IntEnum
from typing import Any, NamedTuple

from numgemm.cpu.machine.dots import Dot

NARROW = 4  # columns of a packed b that is kept transposed


class Route(IntEnum):
    TINY = 0  # a small b, read in place by narrow vectors
    INNER = 1  # few rows; b is dense along K and is read in place
    STREAM = 2  # few rows; b is dense along N, or packed, and is converted in registers
    BLOCKED = 3  # blocks of b are staged, unless they were packed as the kernel reads them


class Limits(NamedTuple):
    """The sizes up to which each route wins for a dot instruction."""

    tiny_products: int
    inner_rows: int
    stream_rows: int


def limits(dot: Dot) -> Limits:
    return Limits(2**15 if dot.group == 1 else 2**9, 12 if dot.group == 1 else dot.mr, 6)


def rules(
    m: Any, n: Any, k: Any, a_is_dense: Any, b_is_dense: Any, limits: Any
) -> list[tuple[Any, Route, bool]]:
    """(condition, route, whether it swaps the operands), for a plain b. The first that holds wins.

    `a_is_dense` is for the axes (M, K), and `b_is_dense` for (K, N). The arguments are Python's
    numbers, or the run-time values of a call from `@njit`.
    """
    products = m * n * k
    is_little = (n * k <= 32) | (products <= 128)
    is_little |= b_is_dense[1] & (products <= limits.tiny_products)
    return [
        ((k <= 32) & (n <= 32) & is_little, Route.TINY, False),
        ((m <= n) & (m <= limits.inner_rows) & b_is_dense[0] & (k >= 8 * m), Route.INNER, False),
        ((n < m) & (n <= limits.inner_rows) & a_is_dense[1] & (k >= 8 * n), Route.INNER, True),
        ((m <= n) & (m <= limits.stream_rows) & b_is_dense[1], Route.STREAM, False),
        ((n < m) & (n <= limits.stream_rows) & a_is_dense[0], Route.STREAM, True),
        (k >= 0, Route.BLOCKED, False),
    ]
