"""What the product kernel keeps in its parameter block.

The head holds the tensor maps of `a` and `b`. Two more slots, after the product's, stand for the last
coordinates of those maps: their addresses are 0, and their strides are the steps along the batch.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, llvm_type
from numgemm.core.dtypes import INT32, INT64
from numgemm.core.problems import OUT, A, B, Product
from numgemm.core.strides import MAX_DIMENSIONS, Strides
from numgemm.gpu.common.arguments import Arguments, Block, Strided
from numgemm.gpu.common.commands import MAP_BYTES, Section
from numgemm.gpu.common.gathering import gathering_of
from numgemm.gpu.common.kernel import WORD, GpuTarget
from numgemm.gpu.cuda.toolchain.assembly import emit

HEAD = 2 * MAP_BYTES // WORD
MAP_ADDRESSES = (0, 0)

Integer = TypeVar("Integer", int, Value)


class Sizes(NamedTuple, Generic[Integer]):
    """Everything about a route that is not compiled in."""

    m: Integer
    n: Integer
    k: Integer
    tiles: Integer  # here and in the next two, the tiles of a pair count as one
    tile_rows: Integer
    tile_columns: Integer
    clusters: Integer
    pair: Integer  # 1 or 2 blocks
    splits: Integer
    shares: Integer  # of K, each with its own clusters and its own result
    share_stride: Integer
    stages: Integer
    stage_bytes: Integer  # that arrive in each
    a_k_major: Integer
    b_k_major: Integer
    gathers: Integer
    variant: Integer  # of the wgmma instruction


def tensor_map(gpu: GpuTarget, slot: int) -> Value:
    return Value(gpu.builder.ptrtoint(gpu.parameters, llvm_type(INT64)), INT64) + (slot - A) * MAP_BYTES


def prefetch_maps(gpu: GpuTarget) -> None:
    for slot in (A, B):
        emit("prefetch.tensormap [{0}];", tensor_map(gpu, slot))


def block_for(slots: int, kind: type[Arguments]) -> Block:
    return Block(slots + len(MAP_ADDRESSES), len(Sizes._fields) + kind.words, MAX_DIMENSIONS, HEAD)


def fixed_part(problem: Product, sizes: Sizes[int], steps: Sequence[Strides]) -> Section:
    strides = [*problem.strides, *((*batch_steps, 0, 0) for batch_steps in steps)]
    kind, words, *_ = gathering_of(problem)
    return block_for(len(problem.dtypes), kind).encode((*sizes, *words), problem.shape, strides)


class Parameters:
    def __init__(self, gpu: GpuTarget, slots: int, kind: type[Arguments]) -> None:
        self.gpu, self.arguments = gpu, kind(gpu, block_for(slots, kind), INT32)
        self.arguments.last_slot -= len(MAP_ADDRESSES)
        self.sizes, self._map_slots = Sizes(*self.arguments.fields()), (slots, slots + 1)

    def matrices(self, batch: Value, slots: Sequence[int], share: Value | None = None) -> list[Strided]:
        addresses, _ = self.arguments.locate(batch, slots)
        if share is not None:
            addresses[OUT] += cast(share * self.sizes.share_stride, INT64)
        return [self.arguments.rows(slot, addresses[slot]) for slot in slots]

    def batch_coordinates(self, batch: Value) -> list[Value]:
        """The last coordinate of a matrix in each tensor map."""
        return [cast(x, INT32) for x in self.arguments.locate(batch, self._map_slots)[0].values()]
