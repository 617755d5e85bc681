"""Hopper's inline PTX. Addresses in shared memory are int32, and those in global memory int64."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from numgemm.codegen.control import Variable, loop, when
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, ValueLike, constant
from numgemm.core.dtypes import FLOAT8S, FLOATS, INT32, INT64, UINT32, DType
from numgemm.gpu.common.runs import VECTOR_BYTES, assign, values_of, vector
from numgemm.gpu.cuda.hopper.tiles import BOX_BYTES, LINE_BYTES, SLICES, part_type
from numgemm.gpu.cuda.toolchain.assembly import PTX_TYPES, emit
from numgemm.gpu.tiles.multipliers import BlockRows

# For each slice of K: the descriptor of `a`, or four words of `a` itself, and then the descriptor of `b`.
Factors = Sequence[Sequence[Value]]


def uniform(value: Value) -> Value:
    """A value that is the same across the warp, in a way that the assembler can see."""
    return emit("shfl.sync.idx.b32 $0, {0}, 0, 31, -1;", value, results=[INT32])[0]


def opaque(value: Value) -> Value:
    """The same int64, but what is computed from it is not lifted out of loops, where it would spill."""
    return emit("mov.b64 $0, {0};", value, results=[INT64])[0]


def pinned(words: Sequence[Value]) -> list[Value]:
    """The same words, which NVVM must have worked out by here."""
    return emit("", updated=words) if words else []


def is_elected() -> Value:
    """True in one lane of the warp, all of whose lanes must come here."""
    text = "{ .reg .pred chosen; elect.sync _|chosen, -1; selp.b32 $0, 1, 0, chosen; }"
    return emit(text, results=[INT32])[0] != 0


def largest_in_warp(value: Value) -> Value:
    return emit("redux.sync.max.s32 $0, {0}, -1;", value, results=[INT32])[0]


def sum_over_cluster(addresses: Sequence[Value], blocks: Value, dtype: DType) -> list[Value]:
    """For each address in shared memory, a vector of four words, added up over the blocks in their order."""
    totals = [Variable(constant(0, dtype, 4)) for _ in addresses]
    text = (
        "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, {0}, {1}; "
        "ld.shared::cluster.v4.b32 {$0, $1, $2, $3}, [remote]; }"
    )
    for rank in loop(constant(0, INT32), blocks):
        for total, address in zip(totals, addresses, strict=True):
            total.value += vector(emit(text, address, rank, results=[dtype] * 4))
    return values_of(totals)


def set_registers(count: int, grow: bool) -> None:
    emit(f"setmaxnreg.{'inc' if grow else 'dec'}.sync.aligned.u32 {count};")


def sync_warp() -> None:
    emit("bar.warp.sync -1;")


def sync_first_threads(count: int) -> None:
    emit(f"bar.sync 1, {count};")


def sync_cluster(ordered: bool = True) -> None:
    """Wait for every thread of the cluster, and if `ordered` for their writes."""
    emit(f"barrier.cluster.arrive{'' if ordered else '.relaxed'}; barrier.cluster.wait;")


def init_ring_barriers(
    start: Value, thread: Value, stages: int, fillers: ValueLike, readers: ValueLike
) -> None:
    """Each stage has 16 bytes: a barrier that its fillers arrive at, and then one for its readers."""
    with when(thread < stages):
        for offset, arrivals in ((0, fillers), (8, readers)):
            emit("mbarrier.init.shared::cta.b64 [{0}], {1};", start + thread * 16 + offset, arrivals)
        emit("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;")


def expect_bytes(barrier: Value, count: ValueLike) -> None:
    emit("mbarrier.arrive.expect_tx.shared::cta.b64 _, [{0}], {1};", barrier, count)


def arrive(barrier: Value) -> None:
    emit("mbarrier.arrive.shared::cta.b64 _, [{0}];", barrier)


def arrive_after_copies(barrier: Value, after_stores: bool) -> None:
    """Arrives once this thread's `cp.async`s have landed. Only an ordinary arrival also awaits its stores."""
    emit(f"cp.async.mbarrier.arrive{'' if after_stores else '.noinc'}.shared::cta.b64 [{{0}}];", barrier)
    if after_stores:
        arrive(barrier)


def show_to_wgmma() -> None:
    """Makes ordinary stores and copies visible to wgmma, which reads shared memory by another path."""
    emit("fence.proxy.async.shared::cta;")


def arrive_at_block(barrier: Value, rank: Value) -> None:
    text = (
        "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, {0}, {1}; "
        "mbarrier.arrive.shared::cluster.b64 _, [remote]; }"
    )
    emit(text, barrier, rank)


def wait_for_barrier(barrier: Value, parity: Value) -> None:
    text = (
        "{ .reg .pred done; RETRY: "
        "mbarrier.try_wait.parity.shared::cta.b64 done, [{0}], {1}; @!done bra RETRY; }"
    )
    emit(text, barrier, parity)


def copy_box(to: Value, tensor_map: Value, at: Sequence[Value], barrier: Value, to_pair: bool) -> None:
    """Start a copy from a 3-D tensor, to this block or to the same place in both blocks of a pair."""
    copy = "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
    operands = "[{0}], [{1}, {{3}, {4}, {5}}], [{2}]"
    text = f"{copy}.multicast::cluster {operands}, 3;" if to_pair else f"{copy} {operands};"
    emit(text, to, tensor_map, barrier, *at)


def descriptor(start: Value, offset: int, between_boxes: int = VECTOR_BYTES) -> Value:
    """wgmma's description of a factor that lies `offset` bytes after `start`.

    `start` and the fields count 16 bytes: the address (bit 0), the distance between boxes where K is
    not contiguous (bit 16), and that between groups of 8 lines (bit 32). Bit 62 is the 128-byte swizzle.
    """
    low = start + ((offset >> 4) + (between_boxes >> 4 << 16))
    return cast(low.view(UINT32), INT64) | ((8 * LINE_BYTES >> 4) << 32 | 1 << 62)


def slice_descriptor(start: Value, offset: int, k_major: bool, index: int) -> Value:
    """The descriptor of slice `index` of K, for data that lies in TMA's boxes."""
    offset += index * (LINE_BYTES if k_major else BOX_BYTES) // SLICES
    return descriptor(start, offset, VECTOR_BYTES if k_major else BOX_BYTES)


class Wgmma(NamedTuple):
    """What the instruction must be told of its factors."""

    a: DType
    b: DType
    a_k_major: bool = True
    b_k_major: bool = True
    gathers: bool = False  # `a` comes in registers

    @property
    def spelling(self) -> tuple[str, str]:
        """The end of its name, and its last operands."""
        types = ".".join(PTX_TYPES[part_type(dtype).name] for dtype in (self.a, self.b))
        if self.a not in FLOATS:
            return f"k32.s32.{types}", ""
        if self.a in FLOAT8S:
            return f"k32.f32.{types}", ", 1, 1"
        orders = [self.b_k_major] if self.gathers else [self.a_k_major, self.b_k_major]
        return f"k16.f32.{types}", ", 1, 1" + "".join(f", {int(not k_major)}" for k_major in orders)


def start_products(sums: Sequence[Value], wgmma: Wgmma, factors: Factors, keep: ValueLike) -> list[Value]:
    """Start `sums = (sums if keep else 0) + a @ b + ...`."""
    types, options = wgmma.spelling
    registers = ", ".join(f"${index}" for index in range(len(sums)))
    names = (f"{{{number}}}" for number in itertools.count(1))
    products = []
    for index, operands in enumerate(factors):
        *words, b = itertools.islice(names, len(operands))
        a = words[0] if len(words) == 1 else f"{{{', '.join(words)}}}"
        products.append(
            f"wgmma.mma_async.sync.aligned.m64n{2 * len(sums)}{types} "
            f"{{{registers}}}, {a}, {b}, {'1' if index else 'keep'}{options};"
        )
    text = (
        "{ .reg .pred keep; setp.ne.u32 keep, {0}, 0; wgmma.fence.sync.aligned; "
        f"{' '.join(products)} wgmma.commit_group.sync.aligned; }}"
    )
    return emit(text, keep, *itertools.chain(*factors), updated=sums)


def start_block_products(sums: BlockRows, wgmma: Wgmma, factors: Factors, keep: ValueLike) -> None:
    """`start_products` on a warp's two blocks of rows, whose pairs take turns in the instruction's list."""
    cells = [row[pair + i] for pair in range(0, len(sums[0]), 2) for row in sums for i in range(2)]
    assign(cells, start_products(values_of(cells), wgmma, factors, keep))


def wait_for_block_products(sums: BlockRows, later: int = 0) -> None:
    cells = [*itertools.chain(*sums)]
    assign(cells, wait_for_products(values_of(cells), later))


def wait_for_older_products() -> None:
    emit("wgmma.wait_group.sync.aligned 1;")


def wait_for_products(sums: Sequence[Value], later: int = 0) -> list[Value]:
    """So many `later` starts may still run. Passing the sums through keeps their readers after the wait."""
    return emit(f"wgmma.wait_group.sync.aligned {later};", updated=sums)
