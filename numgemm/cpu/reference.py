"""The reference kernels as Numba's parallel loops. `gpu/reference.py` has the same as numba-dpex kernels.

Arrays are flat. An operand `x` comes with `x_at`: its offset, and its stride along each axis, in elements.
`zero` has the type that is computed in. The functions come from `core/scalar_maths.py`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numba
from numba import prange

Function = Callable[..., Any]

_compiled = functools.cache(numba.njit(error_model="numpy"))


@numba.njit
def _place(at: Any, item: Any, row: Any, column: Any) -> int:
    return at[0] + item * at[1] + row * at[2] + column * at[3]


@numba.njit
def _broadcast_place(at: Any, shape: Any, index: Any) -> int:
    place = at[0]
    for axis in range(len(shape) - 1, -1, -1):
        place += index % shape[axis] * at[axis + 1]
        index //= shape[axis]
    return place


@functools.cache
def gemm(wrap: Function, activation: Function, store: Function) -> Function:
    wrap, activation, store = _compiled(wrap), _compiled(activation), _compiled(store)

    @numba.njit(parallel=True, error_model="numpy")
    def loops(
        batch: int, m: int, n: int, k: int, zero: Any, factors: Any, limits: Any,
        a: Any, a_at: Any, a_zero: Any, a_zero_at: Any, b: Any, b_at: Any, b_zero: Any, b_zero_at: Any,
        bias: Any, bias_at: Any, c_zero: Any, c_zero_at: Any, c: Any, c_at: Any,
    ) -> None:  # fmt: skip
        alpha, beta = factors[0], factors[1]
        for line in prange(batch * m):
            item, i = divmod(numba.int64(line), m)
            for j in range(n):
                total = zero
                for p in range(k):
                    left = zero + a[_place(a_at, item, i, p)] - a_zero[_place(a_zero_at, item, i, p)]
                    right = zero + b[_place(b_at, item, p, j)] - b_zero[_place(b_zero_at, item, p, j)]
                    total += left * right
                x = alpha * wrap(total) + bias[_place(bias_at, item, i, j)]
                if beta != 0:
                    x += beta * c[_place(c_at, item, i, j)]
                x = activation(x) + c_zero[_place(c_zero_at, item, i, j)]
                store(c, _place(c_at, item, i, j), x, limits[0], limits[1])

    return loops


@functools.cache
def binary(operation: Function, activation: Function, store: Function) -> Function:
    operation, activation, store = _compiled(operation), _compiled(activation), _compiled(store)

    @numba.njit(parallel=True, error_model="numpy")
    def loops(
        shape: Any, zero: Any, limits: Any,
        x: Any, x_at: Any, y: Any, y_at: Any, scales: Any, out: Any,
    ) -> None:  # fmt: skip
        for index in prange(len(out)):
            left = scales[0] * x[_broadcast_place(x_at, shape, numba.int64(index))]
            right = scales[1] * y[_broadcast_place(y_at, shape, numba.int64(index))]
            store(out, index, activation(operation(left, right) - zero), limits[0], limits[1])

    return loops


@functools.cache
def sum(store: Function) -> Function:
    store = _compiled(store)

    @numba.njit(parallel=True, error_model="numpy")
    def loops(limits: Any, arrays: Any, scales: Any, out: Any) -> None:
        for index in prange(len(out)):
            total = scales[0] * arrays[0, index]
            for term in range(1, len(scales)):
                total += scales[term] * arrays[term, index]
            store(out, index, total, limits[0], limits[1])

    return loops


def launch(loops: Function, count: int, *arguments: Any) -> None:
    loops(*arguments)
