"""Packed weights on a GPU: each column of `b` is a line, padded with zeros, that TMA can address.

4-bit values lie two to a byte, the earlier in the low half.
"""

from __future__ import annotations

from collections.abc import Callable

from numgemm.core.arrays import DeviceArray
from numgemm.core.dtypes import FLOAT32, NIBBLES, UINT4, UINT8, DType, bits
from numgemm.core.problems import OUT
from numgemm.core.site import Site
from numgemm.core.strides import ceil_div
from numgemm.lowering import elementwise as engine
from numgemm.lowering.operands import Operand, Recipe

K_MAJOR = "k-major"

_LINE_ALIGNMENT = 16


def pitch(k: int, dtype: DType) -> int:
    """The bytes from one line to the next."""
    return ceil_div(k * bits(dtype), 8 * _LINE_ALIGNMENT) * _LINE_ALIGNMENT


def pack(site: Site, b: DeviceArray, data: DeviceArray) -> None:
    k = b.shape[0]
    engine.prepare_fill(site, engine.describe(OUT, data), 0).launch((data,), b"")
    if b.dtype not in NIBBLES:
        engine.copy(site, b, _matrix(data, k, b.dtype))
    elif k:
        _run(site, _low_half, _matrix(data, ceil_div(k, 2), UINT8), _every_other_row(b, 0, UINT4))
        pairs = _matrix(data, k // 2, UINT8)
        _run(site, _add_high_half, pairs, pairs, _every_other_row(b, 1, UINT4))


def unpack(site: Site, data: DeviceArray, b: DeviceArray) -> None:
    k, dtype = b.shape[0], b.dtype
    if dtype not in NIBBLES:
        engine.copy(site, _matrix(data, k, dtype), b)
    else:
        _run(site, _low_half, _every_other_row(b, 0, UINT8), _matrix(data, ceil_div(k, 2), UINT4))
        _run(site, _high_half, _every_other_row(b, 1, UINT8), _matrix(data, k // 2, UINT8))


def _matrix(data: DeviceArray, rows: int, dtype: DType) -> DeviceArray:
    return data._replace(shape=(rows, data.shape[0]), strides=(dtype.itemsize, data.shape[1]), dtype=dtype)


def _every_other_row(b: DeviceArray, first: int, dtype: DType) -> DeviceArray:
    (k, n), (down, across) = b.shape, b.strides
    return DeviceArray(
        b.address + first * down, ((k - first + 1) // 2, n), (2 * down, across), dtype, b.owner
    )


def _run(site: Site, build: Callable[..., int], *arrays: DeviceArray) -> None:
    recipe, (out, *inputs) = Recipe(), (engine.describe(slot, array) for slot, array in enumerate(arrays))
    engine.prepare(site, out, recipe, build(recipe, *inputs)).launch(arrays, b"")


def _low_half(recipe: Recipe, nibbles: Operand) -> int:
    return recipe.read(nibbles, UINT8)


def _add_high_half(recipe: Recipe, pairs: Operand, nibbles: Operand) -> int:
    shifted = recipe.read(nibbles, UINT8), recipe.constant(16, UINT8)
    return recipe.apply("multiply_add", *shifted, recipe.read(pairs, UINT8))


def _high_half(recipe: Recipe, pairs: Operand) -> int:
    sixteenths = recipe.apply("mul", recipe.read(pairs, FLOAT32), recipe.constant(1 / 16, FLOAT32))
    return recipe.cast(sixteenths, UINT8)
