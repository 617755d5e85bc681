"""Elements pair up by position, so the labels that pandas and xarray put on a paired axis must agree."""

from __future__ import annotations

import itertools
import re
import sys
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from numgemm.calls.array_types import is_pandas, is_xarray

# The names that xarray and its readers give to a dimension that has none.
_DEFAULT_NAME = re.compile(r"(phony_)?dim_\d+|level_\d+|index|columns")


class Paired(NamedTuple):
    """An operand, and a key for each of its last axes. Axes with one key pair up, and None pairs with none.

    Without keys, it broadcasts: the last axis has the key -1, and so on.
    """

    name: str
    value: Any
    keys: Sequence[Hashable] | None = None


class _Axis(NamedTuple):
    place: int  # from the end
    size: int
    labels: Any  # a pandas index, or None
    name: Hashable
    is_dimension: bool  # xarray pairs axes by their names, and pandas does not


def is_labelled(value: Any) -> bool:
    return is_pandas(value) or is_xarray(value)


def labelled_axes(value: Any, depth: int = 64) -> list[list[_Axis]]:
    """Those of each labelled array in `value`, which may be a nest of lists."""
    if is_pandas(value):
        return [[_Axis(i, len(x), x, x.name, False) for i, x in enumerate(value.axes, -value.ndim)]]
    if is_xarray(value):
        indexes, sizes = getattr(value, "indexes", {}), zip(value.dims, value.shape, strict=True)
        return [[_Axis(i, n, indexes.get(x), x, True) for i, (x, n) in enumerate(sizes, -value.ndim)]]
    if depth and isinstance(value, list | tuple) and not {*map(type, value)} <= {int, float}:
        return [axes for item in value for axes in labelled_axes(item, depth - 1)]
    return []


def require_agreement(operands: Iterable[Paired]) -> None:
    if "pandas" not in sys.modules:  # which xarray imports too
        return
    met: dict[Hashable, list[tuple[int, str, _Axis]]] = defaultdict(list)
    sources = itertools.count()
    for name, value, keys in operands:
        for axes in labelled_axes(value):
            source = next(sources)
            for axis in axes:
                key = axis.place if keys is None else keys[axis.place] if -axis.place <= len(keys) else None
                if key is not None:
                    _join(met[key], source, name, axis)


def _join(earlier: list[tuple[int, str, _Axis]], source: int, name: str, axis: _Axis) -> None:
    for other_source, other_name, other in earlier:
        if other_source != source and (difference := _difference(other, axis)):
            raise ValueError(
                f"axis {other.place} of {other_name} pairs with axis {axis.place} of {name}, but their "
                f"labels differ: {difference}. Align them first, or pass .to_numpy() to pair by position"
            )
    # An axis that adds nothing is left out, so that a long list of arrays takes linear time.
    if not any(_is_like(axis, other) for _, _, other in earlier):
        earlier.append((source, name, axis))


def _is_like(x: _Axis, y: _Axis) -> bool:
    if (x.size, x.name, x.is_dimension) != (y.size, y.name, y.is_dimension):
        return False
    return x.labels is y.labels or (x.labels is not None and x.labels.equals(y.labels))


def _difference(x: _Axis, y: _Axis) -> str | None:
    are_named = all(z.name is not None and not _DEFAULT_NAME.fullmatch(str(z.name)) for z in (x, y))
    if are_named and (x.is_dimension or y.is_dimension) and x.name != y.name:
        return f"the dimensions are named {x.name!r} and {y.name!r}"
    # One element that is broadcast has no counterpart, and other sizes that differ are a fault of the shapes.
    if x.labels is None or y.labels is None or x.size != y.size or x.labels.equals(y.labels):
        return None
    return f"{_first_few(x.labels)} and {_first_few(y.labels)}"


def _first_few(labels: Any) -> str:
    return f"[{', '.join(map(repr, labels[:4].tolist()))}{', ...' * (len(labels) > 4)}]"
