"""A route is a way through a product, with its own microkernel. These pure rules choose one.

They look at shapes and strides, and never at the threads.
"""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from numgemm.core.sizes import least
from numgemm.cpu.machine.dots import Dot
from numgemm.cpu.machine.tuning import Order

NARROW = 4  # columns of a packed b that is kept transposed

_TINY_SIDE = 32  # the most that K and N may be, for the tiny task's scratch
_FEW_PRODUCTS = 128  # which repay no staging, whatever the layout
_DEEP = 8  # K for each row, from which adding up the lanes of inner products costs little
_LONGEST_DOT = 2**15


class CpuRoute(IntEnum):
    TINY = 0  # a small b, read in place by narrow vectors
    INNER = 1  # few rows; b is dense along K and is read in place
    STREAM = 2  # few rows; b is dense along N, or packed, and is converted in registers
    BLOCKED = 3  # blocks of b are staged, unless they were packed as the kernel reads them
    DOTS = 4  # one row and one column
    DIRECT_OUTER = 5  # floats with a short side, read in place by vectors along N
    DIRECT_INNER = 6  # likewise, along K


TINY, INNER, STREAM, BLOCKED, DOTS, DIRECT_OUTER, DIRECT_INNER = CpuRoute
DIRECT = DIRECT_OUTER, DIRECT_INNER

Choice = tuple[CpuRoute, bool]  # and whether it swaps the operands
Pair = tuple[bool, bool]
DIRECT_CHOICES = (DIRECT_OUTER, False), (DIRECT_OUTER, True), (DIRECT_INNER, False)


class RouteBounds(NamedTuple):
    """The sizes up to which each route wins for a dot instruction."""

    tiny_products: int
    inner_rows: int
    stream_rows: int


def bounds(dot: Dot, order: Order) -> RouteBounds:
    if dot.group == 1:
        return RouteBounds(order.tiny_products, order.inner_rows, order.stream_rows)
    return RouteBounds(order.tiny_dot_products, dot.mr, order.stream_rows)


def is_dot(items: int, k: int, is_dense: bool) -> bool:
    """Whether `DOTS` suits these dot products of floats. Threads share the K of one long dense one."""
    return k >= _DEEP and (k <= _LONGEST_DOT or items > 1 or not is_dense)


def for_plain_b(m: int, n: int, k: int, a_is_dense: Pair, b_is_dense: Pair, bounds: RouteBounds) -> Choice:
    """`a_is_dense` is for the axes (M, K), and `b_is_dense` for (K, N)."""
    if k <= _TINY_SIDE and n <= _TINY_SIDE:
        products = m * n * k
        if (
            n * k <= _TINY_SIDE
            or products <= _FEW_PRODUCTS
            or (b_is_dense[1] and products <= bounds.tiny_products)
        ):
            return TINY, False
    if (few := least(m, n)) <= max(bounds.inner_rows, bounds.stream_rows):
        is_swapped = n < m  # Few columns are few rows of the transposed product.
        along_k, across = a_is_dense[::-1] if is_swapped else b_is_dense
        if along_k and few <= bounds.inner_rows and k >= _DEEP * few:
            return INNER, is_swapped
        if across and few <= bounds.stream_rows:
            return STREAM, is_swapped
    return BLOCKED, False
