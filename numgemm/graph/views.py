"""Every view but a reshape, as a map from the indices of what looks to those of what is looked at."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from numgemm.graph.terms import Scalar

Sizes = tuple[Scalar, ...]


class Index(NamedTuple):
    """`start`, and so many steps for each one along those of the viewer's axes.

    An axis that is broadcast only because its size is 1 in this call keeps a step of 0, so that its
    kernel is the same.
    """

    start: Scalar
    steps: tuple[tuple[int, Scalar], ...] = ()

    @property
    def plain_axis(self) -> int | None:
        """The viewer's axis that it follows one for one from 0, if there is one."""
        is_plain = self.start == 0 and len(self.steps) == 1 and self.steps[0][1] == 1
        return self.steps[0][0] if is_plain else None


# An index for each axis of what is looked at.
Access = tuple[Index, ...]

FIRST = Index(0)


def along(axis: int, start: Scalar = 0, step: Scalar = 1) -> Index:
    return Index(start, ((axis, step),))


def whole(shape: Sizes) -> Access:
    return tuple([FIRST if size == 1 else along(axis) for axis, size in enumerate(shape)])


def packed_axes(shape: Sizes) -> tuple[Sizes, Access]:
    """The axes that are not always of size 1, and the access that walks an array along them."""
    moving = [axis for axis, size in enumerate(shape) if size != 1]
    access = [along(moving.index(axis)) if axis in moving else FIRST for axis in range(len(shape))]
    return tuple([shape[axis] for axis in moving]), tuple(access)


def compose(inner: Access, outer: Access) -> Access:
    """`inner` looks at an array from a view, and `outer` looks at that view."""
    composed = []
    for start, steps in inner:
        total: dict[int, Scalar] = {}
        for axis, step in steps:
            start = start + outer[axis].start * step
            for outer_axis, outer_step in outer[axis].steps:
                total[outer_axis] = total.get(outer_axis, 0) + outer_step * step
        composed.append(Index(start, tuple([(axis, total[axis]) for axis in sorted(total)])))
    return tuple(composed)


def axes_in(access: Access) -> set[int]:
    return {axis for index in access for axis, _ in index.steps}


def replaced(access: Access, axis: int, index: Index) -> Access:
    return (*access[:axis], index, *access[axis + 1 :])


def count(sizes: Sequence[Scalar]) -> Scalar:
    return math.prod(sizes)
