"""What the operators' `weight` stands for. It is a list of tensors, of one of two kinds:

- A layer's handle: a tiny tensor that stands for its packed matrix. A compiled graph takes it as an input,
  so it follows the layer's later weights, and layers of one shape share their graphs.
- The stored parts, which an exported program must carry. They are packed on first use.
"""

from __future__ import annotations

import contextlib
import traceback
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from torch.utils import dlpack

from numgemm.containers.packed import PackedMatrix, sum_columns
from numgemm.core.dtypes import INTEGERS
from numgemm.torch import stored
from numgemm.torch.contents import Contents
from numgemm.torch.ties import version_of

# By a handle's storage: what it stands for, and the tensor that owns its memory.
_handles: weakref.WeakKeyDictionary[Any, tuple[Contents, Tensor]] = weakref.WeakKeyDictionary()
# The same by a handle's identity, which is quicker to find. A model has hundreds, and each call needs all.
_contents_by_id: dict[int, Contents] = {}
# By the storage of the first stored part: the matrix, and what the parts were when they were packed.
_packed_parts: weakref.WeakKeyDictionary[Any, tuple[PackedMatrix, object]] = weakref.WeakKeyDictionary()


def new_handle(contents: Contents, device: torch.device, dtype: torch.dtype) -> Tensor:
    # Inductor would write a constant of fewer axes into its code, by value.
    # TorchScript would merge handles that are equal, which NaN never is.
    memory = torch.full((1, 1), torch.nan, dtype=dtype, device=device)
    if memory.is_meta:
        return memory
    # With a storage of its own, the handle can go and free its matrix while a graph holds its address.
    handle = dlpack.from_dlpack(dlpack.to_dlpack(memory))
    _handles[handle.untyped_storage()] = contents, memory
    _contents_by_id[id(handle)] = contents
    weakref.finalize(handle, _contents_by_id.pop, id(handle))
    return handle


def matrix_of(weight: Sequence[Tensor], form: str) -> PackedMatrix:
    """While a CUDA graph is being captured, kernels need `matrix_for`."""
    contents = _contents_by_id.get(id(weight[0])) or _handles.get(weight[0].untyped_storage(), (None,))[0]
    return contents and contents.current() or _packed(weight, form)


@contextlib.contextmanager
def matrix_for(weight: Sequence[Tensor], form: str) -> Iterator[PackedMatrix]:
    """For the kernels that the block launches.

    Inductor replays a CUDA graph whenever its inputs have the addresses that it recorded. So the graph
    holds the memory of `weight`, which no other weight can then get. It need not hold a layer's matrix,
    and must not, since Inductor keeps its graphs long after their models have gone.
    """
    matrix = matrix_of(weight, form)
    if (graph := graph_being_captured(weight[0])) is None:
        yield matrix
        return
    contents, memory = _handles.get(weight[0].untyped_storage(), (None, None))
    graph.owners.append(memory if contents else list(weight))
    graph.holds_constants = not (contents and _is_in_inductors_graph())
    try:
        yield matrix
    finally:
        graph.holds_constants = True


def _is_in_inductors_graph() -> bool:
    """PyTorch gives an operator no sign that Inductor is warming up or recording a CUDA graph."""
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return "torch._inductor.cudagraph_trees" in modules


def graph_being_captured(tensor: Tensor) -> Any:
    if not tensor.is_cuda:
        return None
    from numgemm.gpu.cuda import graphs, sites  # which a machine with no GPU never loads

    site: Any = sites.site_of(tensor)
    return graphs.recording(site.gpu, site.stream())


def _packed(weight: Sequence[Tensor], form: str) -> PackedMatrix:
    storage = weight[0].untyped_storage()
    matrix, packed_from = _packed_parts.get(storage, (None, None))
    now = form, [(part.data_ptr(), part.stride(), version_of(part)) for part in weight]
    if matrix is None or packed_from != now:
        parts = dict(zip(stored.PARTS, weight, strict=False))
        try:
            matrix = _from_parts(stored.read_format(form), parts, weight[0].device)
        except ValueError as error:
            error.add_note("Only a graph from torch.export carries its weights when it is copied or saved.")
            raise
        _packed_parts[storage] = matrix, now
    return matrix


def _from_parts(form: stored.Format, parts: stored.Parts, device: torch.device) -> PackedMatrix:
    """What this thread allocates for Inductor's graphs comes from their pool, where nothing may stay."""
    if not _is_in_inductors_graph():
        return stored.from_parts(form, parts, device)

    def complete() -> PackedMatrix:
        matrix = stored.from_parts(form, parts, device)
        if matrix.dtype in INTEGERS and form.group_size is None:
            sum_columns(matrix)
        return matrix

    with ThreadPoolExecutor(1) as other_thread:
        return other_thread.submit(complete).result()
