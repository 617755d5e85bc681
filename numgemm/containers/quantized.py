"""Narrow values with the scales and zero points that give them meaning."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from numgemm.calls.array_types import is_lazy
from numgemm.calls.call import Call, Held, home_of, shape_and_type, view
from numgemm.calls.labels import Paired, require_agreement
from numgemm.containers import pickling
from numgemm.containers.compact import CompactMatrix
from numgemm.core.dtypes import (
    FLOAT4,
    FLOAT8S,
    FLOAT32,
    FLOATS,
    INTEGERS,
    UINT8,
    DType,
    raw_type,
    value_range,
)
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
    _compact: ClassVar[Any] = (
        None  # Where it has one, its arrays are decoded from that when they are first read.
    )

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
        return shape_and_type("values", self.values)[0] if "values" in vars(self) else self._compact.shape

    @property
    def dtype(self) -> DType:
        return (
            shape_and_type("values", self.values)[1] if "values" in vars(self) else self._compact.form.dtype
        )

    @untraced
    def dequantize(self) -> Any:
        """The float32 array that this stands for, in the library and on the device of `values`."""
        call = Call(home_of(self.values))
        values = call.array("values", self.values)
        terms = tuple(call.term(name, getattr(self, name)) for name in _TERMS)
        return call.ask(_lower_dequantize, (values, terms, self.group_size)).run()

    def __reduce__(self) -> tuple[Any, ...]:
        if (matrix := compact_of(self)) is None:
            return super().__reduce__()
        return *self._reopening(), {"version": pickling.FORMAT_VERSION, "compact": matrix.encode()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        with pickling.reading("Quantized"):
            matrix = CompactMatrix.from_pickle(pickling.migrated("Quantized", state)["compact"])
        vars(self).update(vars(from_compact(matrix)))


class _Decoded:
    """Gives an array that an instance does not have yet."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: Any, owner: type) -> Any:
        if instance is None or instance._compact is None:
            return None
        for name, array in instance._compact.decode().items():
            vars(instance).setdefault(name, array)
        return vars(instance)[self._name]


for _name in ("values", "scale", "offset"):
    setattr(Quantized, _name, _Decoded(_name))


def from_compact(matrix: CompactMatrix) -> Quantized:
    size = matrix.form.group_size
    vars(made := object.__new__(Quantized)).update(_compact=matrix, group_size=size, _group_label=str(size))
    return made if matrix.data.size else Quantized(**matrix.decode(), group_size=size)


def compact_of(b: Any) -> CompactMatrix | None:
    """The blocks that `b` came from, unless its owner has written into the arrays that were decoded."""
    if not isinstance(b, Quantized) or (matrix := b._compact) is None:
        return None
    for name, original in matrix.decode().items() if "values" in vars(b) else ():
        now, raw = getattr(b, name), UINT8 if original is None else raw_type(original.dtype)
        if original is not None and not (
            now.dtype == original.dtype and np.array_equal(now.view(raw), original.view(raw))
        ):
            return None
    return matrix


def unchecked(group_size: int | None, values: Any, scale: Any, zero_point: Any = None) -> Quantized:
    """From arrays that are known to fit."""
    vars(made := object.__new__(Quantized)).update(
        values=values,
        scale=scale,
        zero_point=zero_point,
        offset=None,
        group_size=group_size,
        _group_label=str(group_size),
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
