"""Narrow values with the scales and zero points that give them meaning."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any

from numgemm.calls.array_types import is_lazy
from numgemm.calls.call import Call, Held, home_of, shape_and_type, view
from numgemm.calls.labels import Paired, require_agreement
from numgemm.core.dtypes import FLOAT4, FLOAT8S, FLOAT32, FLOATS, INTEGERS, DType, value_range
from numgemm.core.dynamo import untraced
from numgemm.core.names import Stored
from numgemm.core.strides import Shape, as_index, broadcasts_to, grouped_shape
from numgemm.lowering.groups import dequantize
from numgemm.lowering.operands import Argument, Operand
from numgemm.lowering.program import Program
from numgemm.lowering.results import destination

_TERMS = ("scale", "zero_point", "offset")
_VALUE_TYPES = INTEGERS | FLOAT8S | {FLOAT4}


@dataclass(frozen=True, eq=False)
class Quantized(Stored):
    """Stands for `(values - zero_point) * scale + offset`.

    With `group_size=G`, `values` is a matrix or a 3-D stack of them, and each G rows share a row of `scale`,
    `zero_point` and `offset`.
    `values` holds integers, or floats of 8 or 4 bits. Only a `b` can have an `offset`.
    """

    values: Any
    scale: Any
    zero_point: Any = None
    group_size: int | None = None
    offset: Any = None

    _group_label = "None"  # for keys

    @untraced
    def __post_init__(self) -> None:
        if isinstance(self.values, list | tuple | int):
            object.__setattr__(self, "values", view("values", self.values)[1])
        whole, dtype = shape_and_type("values", self.values)
        if dtype not in _VALUE_TYPES:
            raise TypeError(
                f"values must be integers or floats of 8 or 4 bits, not {dtype}: quantize() makes them"
            )
        target = whole
        if self.group_size is not None:
            size = as_index("group_size", self.group_size, least=1)
            vars(self).update(group_size=size, _group_label=str(size))
            target = grouped_shape(whole, size)
        check_zero_point("zero_point", self.zero_point, dtype)
        check_offset(self.offset)
        for name in _TERMS:
            value = getattr(self, name)
            shape = () if name != "scale" and value is None else shape_and_type(name, value)[0]
            if not broadcasts_to(shape, target):
                raise ValueError(
                    f"{name} of shape {shape} does not broadcast to {target}, "
                    f"for values of shape {whole} and group_size={self.group_size}"
                )
        if "pandas" in sys.modules:
            keys = None if self.group_size is None else ("groups", -1)
            terms = [Paired(name, getattr(self, name), keys) for name in _TERMS]
            require_agreement([Paired("values", self.values), *terms])

    @property
    def shape(self) -> Shape:
        return shape_and_type("values", self.values)[0]

    @property
    def dtype(self) -> DType:
        return shape_and_type("values", self.values)[1]

    @untraced
    def dequantize(self) -> Any:
        """The float32 array that this stands for, in the library and on the device of `values`."""
        call = Call(home_of(self.values))
        values = call.array("values", self.values)
        terms = tuple(call.term(name, getattr(self, name)) for name in _TERMS)
        return call.ask(_lower_dequantize, (values, terms, self.group_size)).run()


def unchecked(group_size: int | None, values: Any, scale: Any, zero_point: Any = None) -> Quantized:
    """From arrays that are known to fit."""
    vars(made := object.__new__(Quantized)).update(
        values=values, scale=scale, zero_point=zero_point, group_size=group_size, _group_label=str(group_size)
    )
    return made


def _lower_dequantize(
    program: Program, request: tuple[Operand, tuple[Argument | None, ...], int | None]
) -> None:
    values, terms, group_size = request
    shape = program.shape(values)
    for name, term in zip(_TERMS, terms, strict=True):  # whose owner could have reshaped it
        program.require_broadcast(
            name, term, shape if group_size is None else grouped_shape(shape, group_size)
        )
    dequantize(program, destination(program, None, shape, FLOAT32), values, terms, group_size)


def check_offset(offset: Any) -> None:
    if offset is None or type(offset) is int:
        return
    if (dtype := shape_and_type("offset", offset)[1]) not in FLOATS:
        raise TypeError(f"offset must hold floats, not {dtype}: an integer to subtract is a zero_point")


def check_zero_point(name: str, zero_point: Any, operand: DType | None, waits: bool = False) -> bool:
    """Its values must lie in the range of `operand`. True if an array was read for that.

    One on a device is read only by a caller that `waits` for the device anyway.
    """
    if zero_point is None:
        return False
    if operand is not None and operand not in INTEGERS:
        raise TypeError(f"{name} belongs to integer operands only, and this one is {operand}")
    if isinstance(zero_point, int):
        least = most = zero_point
    else:
        shape, dtype = shape_and_type(name, zero_point)
        if dtype not in INTEGERS:
            shown = dtype if shape else f"{zero_point!r}, a {dtype}"
            raise TypeError(f"{name} must be an integer or an array of integers, not {shown}")
        if operand in (None, dtype) or 0 in shape or type(zero_point) is Held or is_lazy(zero_point):
            return False
        site, array = view(name, zero_point)
        if site.device != "cpu" and not waits:
            return False
        host = site.download(array)
        least, most = int(host.min()), int(host.max())
    low, high = (least, most) if operand is None else value_range(operand)
    if least < low or most > high:
        outside = least if least < low else most
        raise ValueError(f"{name} holds {outside}, outside {operand}'s range of {low} to {high}")
    return not isinstance(zero_point, int) and bool(shape)
