"""Integer values with the scales and zero points that give them meaning."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from numgemm.calls.call import Call, Held, view
from numgemm.calls.placement import site_of
from numgemm.calls.post_ops import PickledByArguments
from numgemm.core.arrays import Array, restride
from numgemm.core.cache import memoized
from numgemm.core.dtypes import FLOAT32, INTEGERS, DType, value_range
from numgemm.core.problems import OUT
from numgemm.core.site import Site
from numgemm.core.strides import Shape, as_index, broadcasts_to, ceil_div, stretch
from numgemm.lowering import elementwise as engine
from numgemm.lowering.operands import Argument, Operand, Prepared, Recipe


@dataclass(frozen=True, eq=False)
class Quantized(PickledByArguments):
    """Stands for `(values - zero_point) * scale`.

    With `group_size=G`, `values` is 2-D and each G rows share a row of `scale` and `zero_point`.
    """

    values: Any
    scale: Any
    zero_point: Any = None
    group_size: int | None = None

    def __post_init__(self) -> None:
        values = view("values", self.values)[1]
        if isinstance(self.values, list | tuple | int):
            object.__setattr__(self, "values", values)
        if values.dtype not in INTEGERS:
            raise TypeError(f"values must be integers, not {values.dtype}: quantize() makes them from floats")
        target = values.shape
        if self.group_size is not None:
            object.__setattr__(self, "group_size", as_index("group_size", self.group_size, least=1))
            target = grouped_shape(values.shape, self.group_size)
        check_zero_point("zero_point", self.zero_point, values.dtype)
        for name, value in (("scale", self.scale), ("zero_point", self.zero_point)):
            shape = () if name == "zero_point" and value is None else view(name, value)[1].shape
            if not broadcasts_to(shape, target):
                raise ValueError(
                    f"{name} of shape {shape} does not broadcast to {target}, "
                    f"for values of shape {values.shape} and group_size={self.group_size}"
                )

    @property
    def shape(self) -> Shape:
        return tuple(view("values", self.values)[1].shape)

    @property
    def dtype(self) -> DType:
        return view("values", self.values)[1].dtype

    def dequantize(self) -> Any:
        """The float32 array that this stands for, in the library and on the device of `values`."""
        call = Call(site_of(self.values))
        values = call.array("values", self.values)
        scale = call.argument("scale", self.scale, from_host=True)
        shift = None if self.zero_point is None else call.argument("zero_point", self.zero_point, True)
        result = call.site.empty(values.shape, FLOAT32)
        for arrays in split_groups(self.group_size, [result, call.arrays[0]], call.arrays[1:]):
            described = [engine.describe(slot, array) for slot, array in enumerate(arrays)]
            terms = (described[x.slot] if isinstance(x, Operand) else x for x in (scale, shift))
            prepared = _prepare_dequantize(call.site, described[OUT], described[values.slot], *terms)
            prepared.launch(tuple(arrays), prepared.pack_numbers(call.numbers))
        return call.export(result)


@memoized
def _prepare_dequantize(
    site: Site, out: Operand, values: Operand, scale: Argument | None, zero_point: Argument | None
) -> Prepared:
    assert scale is not None
    recipe = Recipe()
    x = recipe.read(values, FLOAT32)
    if zero_point is not None:
        x = recipe.apply("sub", x, recipe.read(zero_point, FLOAT32))
    return engine.prepare(site, out, recipe, recipe.apply("mul", x, recipe.read(scale, FLOAT32)))


def grouped_shape(shape: Shape, group_size: int) -> Shape:
    if len(shape) != 2:
        raise ValueError(f"group_size={group_size} needs a 2-D array, not one of shape {shape}")
    return ceil_div(shape[0], group_size), shape[1]


def split_groups(size: int | None, per_row: list[Array], per_group: list[Array]) -> Iterator[list[Array]]:
    """Views that broadcast together, as (group, row in it, column): whole groups, then a short one."""
    if size is None:
        yield per_row + per_group
        return
    rows, columns = per_row[0].shape
    for first, count, height in ((0, rows // size, size), (rows // size, 1, rows % size)):
        if count and height and columns:
            yield [_group_view(x, first * size, count, height, columns) for x in per_row] + [
                _group_view(x, first, count, 1, columns) for x in per_group
            ]


def _group_view(array: Array, first_row: int, count: int, height: int, columns: int) -> Array:
    down, across = stretch(array.shape, array.strides, 2)
    return restride(array, (count, height, columns), (down * height, down, across), first_row * down)


def check_zero_point(name: str, zero_point: Any, operand: DType | None) -> bool:
    """On the host, its values must lie in the range of `operand`. True if an array was read for that."""
    if zero_point is None:
        return False
    if operand is not None and operand not in INTEGERS:
        raise TypeError(f"{name} belongs to integer operands only, and this one is {operand}")
    if isinstance(zero_point, int):
        least = most = zero_point
    else:
        site, array = (None, zero_point.array) if type(zero_point) is Held else view(name, zero_point)
        if array.dtype not in INTEGERS:
            shown = array.dtype if array.shape else f"{zero_point!r}, a {array.dtype}"
            raise TypeError(f"{name} must be an integer or an array of integers, not {shown}")
        if site is None or site.device != "cpu" or operand in (None, array.dtype) or 0 in array.shape:
            return False
        host = site.download(array)
        least, most = int(host.min()), int(host.max())
    low, high = (least, most) if operand is None else value_range(operand)
    if least < low or most > high:
        outside = least if least < low else most
        raise ValueError(f"{name} holds {outside}, outside {operand}'s range of {low} to {high}")
    return not isinstance(zero_point, int | np.generic)
