"""A trace's nodes as Dask sees them: each has chunks, and says which of its arguments' a block needs."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import dask.array as da

from numgemm.capture.recorder import Leaf
from numgemm.core.dtypes import DType
from numgemm.core.strides import Shape
from numgemm.graph.nodes import Node, place_of
from numgemm.graph.views import Sizes

# The sizes of an axis's chunks. An axis with several is "split".
Cuts = tuple[int, ...]
Chunks = tuple[Cuts, ...]
# For each axis of an argument: the step's axis whose chunks it has, or None if each block needs all of it.
Follows = tuple[int | None, ...]


class Weights(NamedTuple):
    """A packed or quantised matrix, which a block's program gets in one piece."""

    leaf: Leaf
    value: Any
    boxed: Any  # as a Dask array of one object


@dataclass(eq=False)
class Step:
    """A block's program computes it, unless it has a `move`, which makes it of its arguments' Dask arrays.

    The axes that it reduces count as further ones, after those of its `shape`.
    """

    op: str
    dtype: DType
    shape: Sizes
    chunks: Chunks
    arguments: Sequence[Step] = ()
    detail: Any = None
    follows: Sequence[Follows] = ()
    whole: Container[int] = ()  # the axes that no program can compute a part of
    move: Callable[..., Any] | None = None
    order: int = field(default_factory=itertools.count().__next__)  # after its arguments'

    @property
    def sizes(self) -> Shape:
        return tuple(map(sum, self.chunks[: len(self.shape)]))

    def is_split(self, axis: int) -> bool:
        return len(self.chunks[axis]) > 1


def needs_several_blocks(arguments: Sequence[Step], follows: Sequence[Follows]) -> bool:
    """Whether an axis is split that each block would need all of."""
    return any(
        axis is None and x.is_split(own)
        for x, axes in zip(arguments, follows, strict=True)
        for own, axis in enumerate(axes)
    )


def broadcasting(own: Shape, sizes: Shape) -> Follows:
    lead = len(sizes) - len(own)
    return tuple([i if i >= 0 and size == sizes[i] else None for i, size in enumerate(own, lead)])


def even_cuts(size: int, most: int) -> Cuts:
    full, rest = divmod(size, max(most, 1))
    return (max(most, 1),) * full + (rest,) * (rest > 0 or not full)


def require_usual_mode(node: Node, work: str) -> None:
    """Dask's expression mode lacks it."""
    if getattr(da, "array_expr_enabled", bool)():
        refuse(node, f"Dask's expression mode has no {work} across chunks", "rechunk that axis to -1")


def refuse(node: Node, cause: str, advice: str) -> NoReturn:
    raise TypeError(f"the function cannot be lazy on Dask arrays{place_of(node.line)}: {cause}; {advice}")
