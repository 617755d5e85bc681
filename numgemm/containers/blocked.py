"""Arrays in oneDNN's blocked layouts, and `reorder`, which converts to and from them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from numgemm.calls.call import Call, Held, describe_result, view
from numgemm.calls.placement import site_of
from numgemm.calls.post_ops import PickledByArguments
from numgemm.core.cache import memoized
from numgemm.core.dtypes import DType
from numgemm.core.site import Site
from numgemm.core.strides import Shape, as_index
from numgemm.lowering import elementwise as engine
from numgemm.lowering import layout as layouts
from numgemm.lowering.layout import Layout
from numgemm.lowering.operands import Argument, Operand, Prepared


@dataclass(frozen=True, eq=False)
class BlockedArray(PickledByArguments):
    """An array of the logical `shape`, held in `data` as the tag `layout` says, padded with zeros."""

    data: Any
    shape: Shape
    layout: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(as_index("each size in shape", size) for size in self.shape))
        layout_of("data", self)

    @property
    def dtype(self) -> DType:
        return view("data", self.data)[1].dtype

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
    expected, actual = layouts.physical_shape(layout, x.shape), view(name, x.data)[1].shape
    if actual != expected:
        raise ValueError(f"{name} has the shape {actual}, but {x.layout} holds {x.shape} as {expected}")
    return layout


def home_of(x: Any) -> Site:
    return site_of(x.data if isinstance(x, BlockedArray) else x)


def gather(call: Call, name: str, x: Any, layout: Layout | None) -> Argument:
    """A blocked array in any layout but `layout`, or a plain one, is described as plain."""
    if not isinstance(x, BlockedArray):
        return call.argument(name, x)
    own = layout_of(name, x)
    if own == layout:
        return call.array(name, x.data)._replace(shape=x.shape, layout=own)
    site, data = view(name, x.data)
    inner = Call(call.site)
    source = inner.add(call.bring(name, site, data))._replace(shape=x.shape, layout=own)
    return call.array(name, Held(call.site, inner.compute(_prepare(call.site, (source, None), None, None))))


def reorder(x: Any, layout: str) -> Any:
    """A copy of `x` as a `BlockedArray` in `layout`, or as an ordinary array if that is `"plain"`."""
    call, plain = Call(home_of(x)), isinstance(layout, str) and layout == "plain"
    if isinstance(x, BlockedArray):
        target = None if plain else _parse(layout, x.shape)
        source = gather(call, "x", x, target or layout_of("x", x))
    else:
        source = call.array("x", x)
        target = None if plain else _parse(layout, source.shape)
    result = call.run(_prepare, (source, target), None)
    return result if plain else BlockedArray(result, source.shape, layout)


@memoized
def _prepare(site: Site, request: tuple[Operand, Layout | None], *unused: Any) -> Prepared:
    source, layout = request
    return engine.prepare_copy(site, source, describe_result(source.shape, source.dtype, None, None, layout))
