"""Look-ups and replacements by tensors of indices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from numgemm.capture.dispatch import axis_of, call
from numgemm.capture.recorder import Unsupported, current
from numgemm.capture.symbols import writable_node
from numgemm.core.dtypes import INT64
from numgemm.lowering import gathers
from numgemm.lowering.fused.routines import Lowered
from numgemm.torch.backend.rules.shapes import cut
from numgemm.torch.backend.rules.table import Wanted, rule
from numgemm.torch.backend.values import Reshape, as_type


def _checked(wanted: Wanted, indices: Any, size: Any, counts_back: bool = False) -> Any:
    """NumPy counts a negative index from the end. Where PyTorch refuses one, it is put out of range."""
    if indices._dtype.kind != "i":
        raise Unsupported("it indexes with a mask")
    indices = as_type(indices, INT64)
    if wanted.conditions is not None:
        wanted.conditions.append((indices >= (-size if counts_back else 0)) & (indices < size))
        return indices
    return indices if counts_back else np.where(indices < 0, size, indices)


@rule("embedding")
def embedding(wanted: Wanted, weight: Any, indices: Any, *_: Any) -> Any:
    return index_select(wanted, weight, 0, indices)


@rule("index_select.default")
def index_select(wanted: Wanted, x: Any, dim: int, indices: Any) -> Any:
    return Reshape(cut(x, dim, _checked(wanted, np.atleast_1d(indices), x.shape[dim])), wanted.shape)


def _require_one_place(x: Any, index: Any, source: Any) -> None:
    if index._shape != (1,):
        raise Unsupported("it copies to several places")
    if (index._dtype, source._dtype) != (INT64, x._dtype):
        raise Unsupported("it has types that only PyTorch's tracing takes")


@rule("index_copy.default")
def index_copy(wanted: Wanted, x: Any, dim: int, index: Any, source: Any) -> Any:
    """Each place takes its old value or the new one. The look-up of the place checks the index."""
    _require_one_place(x, index, source)
    axis = axis_of(dim, x.ndim)
    places = call("arange", x.shape[axis])
    place = places[_checked(wanted, index, x.shape[axis])]
    return np.where((places == place)[(..., *[None] * (x.ndim - 1 - axis))], source, x)


class _Put(Lowered):
    writes = True


@rule("index_copy_.default")
def index_copy_in_place(wanted: Wanted, x: Any, dim: int, index: Any, source: Any) -> Any:
    """It gets only the writes that `writes.is_for_a_program` picks."""
    _require_one_place(x, index, source)
    axis = axis_of(dim, x.ndim)
    operands = source._stored, _checked(wanted, index, x.shape[axis])._stored
    current().call(_Put("index_copy", gathers.put, axis), x._dtype, (), writable_node(x), *operands)
    return x


@rule("gather.default")
def gather(wanted: Wanted, x: Any, dim: int, indices: Any, *, sparse_grad: bool) -> Any:
    axis = axis_of(dim, x.ndim)
    part = x[tuple([slice(None if i == axis else size) for i, size in enumerate(indices.shape)])]
    return np.take_along_axis(part, _checked(wanted, indices, x.shape[axis]), axis)


@rule("index.Tensor _unsafe_index.Tensor")
def index(wanted: Wanted, x: Any, indices: Sequence[Any]) -> Any:
    if any(each is not None and not each.ndim for each in indices):
        raise Unsupported("an index has no axes")
    pairs = zip(indices, x.shape, strict=False)
    return x[tuple([slice(None) if i is None else _checked(wanted, i, size, True) for i, size in pairs])]
