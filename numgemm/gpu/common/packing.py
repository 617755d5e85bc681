"""Packed weights on a GPU: each column of `b` is a line, padded with zeros, that TMA can address.

4-bit values lie two to a byte, the earlier in the low half. The matrices of a stack follow one another.
"""

from __future__ import annotations

from dataclasses import dataclass

from numgemm.core.arrays import DeviceArray
from numgemm.core.dtypes import FLOAT32, NIBBLES, UINT4, UINT8, DType, bits
from numgemm.core.problems import B, Product, Spacing
from numgemm.core.site import Columns, Site
from numgemm.core.strides import ceil_div
from numgemm.gpu.common.gathering import gathering_of
from numgemm.lowering import elementwise
from numgemm.lowering.executable import copy_now, run_now
from numgemm.lowering.operands import Operand, Recipe
from numgemm.lowering.program import Program

_LINE_ALIGNMENT = 16


@dataclass(frozen=True)
class KMajor:
    def columns(self, k: int, n: int, dtype: DType) -> Columns:
        words = ceil_div(k, 2) if dtype in NIBBLES else k
        return Columns(dtype.itemsize, (words,), (dtype.itemsize,), Spacing(n, pitch(k, dtype), n, 0))


K_MAJOR = KMajor()
LAYOUTS = None, K_MAJOR  # that a plan's `b` may come in


def pitch(k: int, dtype: DType) -> int:
    """The bytes from one line to the next."""
    return ceil_div(k * bits(dtype), 8 * _LINE_ALIGNMENT) * _LINE_ALIGNMENT


def plain_strides(problem: Product) -> Product:
    """The problem with the strides of its packed `b`, if it has one."""
    if problem.b_layout is None:
        return problem
    dtype = problem.dtypes[B]
    leap = problem.strides[B][:1] if gathering_of(problem).has_picks else (0,) * len(problem.batch)
    own = (*leap, dtype.itemsize, pitch(problem.k, dtype))
    return problem._replace(strides=(*problem.strides[:B], own, *problem.strides[B + 1 :]))


def pack(site: Site, b: DeviceArray, data: DeviceArray) -> None:
    k = b.shape[-2]
    run_now(site, _clear, data)
    if b.dtype not in NIBBLES:
        copy_now(site, b, _matrix(data, k, b.dtype))
    elif k:
        run_now(site, _low_half, _matrix(data, ceil_div(k, 2), UINT8), _every_other_row(b, 0, UINT4))
        pairs = _matrix(data, k // 2, UINT8)
        run_now(site, _add_high_half, pairs, pairs, _every_other_row(b, 1, UINT4))


def unpack(site: Site, data: DeviceArray, b: DeviceArray) -> None:
    k, dtype = b.shape[-2], b.dtype
    if dtype not in NIBBLES:
        copy_now(site, _matrix(data, k, dtype), b)
    else:
        run_now(site, _low_half, _every_other_row(b, 0, UINT8), _matrix(data, ceil_div(k, 2), UINT4))
        run_now(site, _high_half, _every_other_row(b, 1, UINT8), _matrix(data, k // 2, UINT8))


def _matrix(data: DeviceArray, rows: int, dtype: DType) -> DeviceArray:
    *stack, n, line = data.shape
    strides = (*data.strides[:-2], dtype.itemsize, line)
    return data._replace(shape=(*stack, rows, n), strides=strides, dtype=dtype)


def _every_other_row(b: DeviceArray, first: int, dtype: DType) -> DeviceArray:
    (*stack, k, n), (*leaps, down, across) = b.shape, b.strides
    shape, strides = (*stack, (k - first + 1) // 2, n), (*leaps, 2 * down, across)
    return DeviceArray(b.address + first * down, shape, strides, dtype, b.owner)


def _clear(program: Program, data: Operand) -> None:
    elementwise.fill(program, data, 0)


def _low_half(program: Program, out: Operand, nibbles: Operand) -> None:
    recipe = Recipe()
    elementwise.store(program, out, recipe.fused(recipe.read(nibbles, UINT8), UINT8))


def _add_high_half(program: Program, out: Operand, pairs: Operand, nibbles: Operand) -> None:
    recipe = Recipe()
    terms = recipe.read(nibbles, UINT8), recipe.constant(16, UINT8), recipe.read(pairs, UINT8)
    elementwise.store(program, out, recipe.fused(recipe.apply("multiply_add", *terms), UINT8))


def _high_half(program: Program, out: Operand, pairs: Operand) -> None:
    recipe = Recipe()
    sixteenths = recipe.apply("mul", recipe.read(pairs, FLOAT32), recipe.constant(1 / 16, FLOAT32))
    elementwise.store(program, out, recipe.fused(recipe.cast(sixteenths, UINT8), UINT8))
