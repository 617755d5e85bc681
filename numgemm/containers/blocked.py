"""Arrays in oneDNN's blocked layouts, and `reorder`, which converts to and from them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from numgemm.calls.call import Call, home_of, shape_and_type
from numgemm.core.dtypes import DType
from numgemm.core.dynamo import untraced
from numgemm.core.names import Stored
from numgemm.core.site import Site
from numgemm.core.strides import Shape, as_index
from numgemm.lowering import elementwise
from numgemm.lowering import layout as layouts
from numgemm.lowering.layout import Layout
from numgemm.lowering.operands import Operand
from numgemm.lowering.program import Program
from numgemm.lowering.results import destination


@dataclass(frozen=True, eq=False)
class BlockedArray(Stored):
    """An array of the logical `shape`, held in `data` as the tag `layout` says, padded with zeros."""

    data: Any
    shape: Shape
    layout: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(as_index("each size in shape", size) for size in self.shape))
        layout_of("data", self)

    @property
    def dtype(self) -> DType:
        return shape_and_type("data", self.data)[1]

    def __array__(self, *arguments: Any, **keywords: Any) -> Any:
        raise TypeError(f"this BlockedArray is in the layout {self.layout}: use reorder(x, 'plain') first")


def _parse(tag: Any, shape: Shape) -> Layout:
    if not isinstance(tag, str):
        raise TypeError(f"layout must be a string such as 'nChw16c' or 'plain', not {tag!r}")
    layout = layouts.parse(tag)
    if layouts.rank(layout) != len(shape):
        raise ValueError(f"layout {tag!r} is for {layouts.rank(layout)} dimensions, not the shape {shape}")
    return layout


def layout_of(name: str, x: BlockedArray) -> Layout:
    """Also checks `data`, whose owner could have reshaped it."""
    layout = _parse(x.layout, x.shape)
    expected, actual = layouts.physical_shape(layout, x.shape), shape_and_type(name, x.data)[0]
    if actual != expected:
        raise ValueError(f"{name} has the shape {actual}, but {x.layout} holds {x.shape} as {expected}")
    return layout


def site_holding(x: Any) -> Site:
    return home_of(x.data if isinstance(x, BlockedArray) else x)


def gather(call: Call, name: str, x: BlockedArray) -> Operand:
    return call.array(name, x.data, layout_of(name, x), x.shape)


def in_layout(program: Program, x: Any, layout: Layout | None) -> Any:
    """An argument as it is, or a plain copy of one that is blocked in another layout."""
    if not isinstance(x, Operand) or x.layout in (None, layout):
        return x
    return elementwise.copy(program, x, program.new(program.shape(x), x.dtype))


@untraced
def reorder(x: Any, layout: str) -> Any:
    """A copy of `x` as a `BlockedArray` in `layout`, or as an ordinary array if that is `"plain"`."""
    call, plain = Call(site_holding(x)), isinstance(layout, str) and layout == "plain"
    source = gather(call, "x", x) if isinstance(x, BlockedArray) else call.array("x", x)
    result = call.ask(_lower_reorder, (source, None if plain else _parse(layout, call.shape(source)))).run()
    return result if plain else BlockedArray(result, call.shape(source), layout)


def _lower_reorder(program: Program, request: tuple[Operand, Layout | None]) -> None:
    source, layout = request
    result = destination(program, None, program.shape(source), source.dtype, layout)
    elementwise.copy(program, in_layout(program, source, layout or source.layout), result)
