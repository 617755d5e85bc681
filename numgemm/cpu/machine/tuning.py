"""All that the planners know of a machine, in one record.

Its sizes follow from the caches, and a small table corrects it where a microarchitecture truly differs.
Any other processor gets the defaults, which are the choices that lose least anywhere.

Floats give other bits when they are added in another order. So the choices that fix that order (`Order`)
are kept apart from those that only change the speed (`Pace`), and only the latter may ever be timed.
"""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

from numgemm.cpu.machine import measured
from numgemm.cpu.machine.processor import cache_bytes, processor
from numgemm.cpu.machine.setting import Setting

KIB, MIB = 2**10, 2**20
NEVER = 2**62  # as a threshold


@dataclass(frozen=True, kw_only=True)
class Order:
    """Choices that may change a result's last bits. Depths count words of K."""

    uses_bfloat16_dots: bool = True  # on vectors, where two fused multiply-adds may be quicker
    uses_direct_routes: bool = True

    # Routes win up to these sizes.
    tiny_products: int = 2**15
    tiny_dot_products: int = 2**9  # against a dot instruction
    inner_rows: int = 12
    stream_rows: int = 6
    # Emerald Rapids, 2048 x 13 x 512 in 8 bits: 96 GOP/s on vectors, and 41 on tiles.
    vector_k: int = 32

    near_bytes: int = 1536 * KIB  # of a b that the caches are likely to hold
    far_bytes: int = 8 * MIB  # of operands that no cache is likely to hold
    # More rows of b than this, a power of two apart, evict each other from the first-level cache.
    # Zen 3, 4 x 4096 x 4096 in float32: 39 GOP/s with 8, and 24 with 16.
    stream_depth: int = 8
    # Up to this many columns, a streamed block takes rows from all over K, which makes long runs of memory.
    spread_columns: int = 0
    # Rows of b that are this short are streamed in blocks of this size.
    # Zen 4, 8 of 4 x 3001 x 128 in float32: 0.36 ms, against 0.50 in blocks of 8 rows.
    short_row_bytes: int = KIB
    short_rows_block_bytes: int = 32 * KIB
    # Up to this many rows, fetching b counts, and it comes fastest in long runs of few of its rows.
    # Zen 3, 30 x 14336 x 2048 in float32: 68 GOP/s in blocks 64 deep, and 52 in blocks 512 deep.
    few_rows: int = 72
    few_rows_depth: int = 64
    # The bytes in a column of b's block when a is transposed: wider blocks transpose a less often.
    # Zen 3, x.T @ x: 166 GOP/s against 153.
    transposed_column_bytes: int

    # These decide whether threads split K.
    pass_cycles: int = 20_000  # what a further pass costs
    parts_bytes: int = 4 * MIB  # the most that the parts' sums may take
    pooled_bytes: int = MIB  # for each thread, of a b that they stage together


@dataclass(frozen=True, kw_only=True)
class Pace:
    """Choices that change no bit of any result."""

    parallel_cycles: int = 30_000  # the work that repays a parallel launch

    # The size of b's blocks. With few strips of a, the next block is on its way for most of the time.
    few_strips: int = 24
    few_strips_block_bytes: int
    block_bytes: int
    # From this many rows, fewer passes over a beat a float block that fits the second-level cache.
    many_rows: int = NEVER
    many_rows_block_bytes: int = MIB

    # So much of a is taken at once, which spares short strips most of the driver's work.
    a_chunk_bytes: int = 8 * KIB
    # In a stack, the next matrix of a is fetched whole if it is no larger.
    # Zen 4, 2048 of 27 x 128 x 27 in float32: 7.2 ms against 10.7.
    stacked_a_bytes: int = 128 * KIB
    # Tiles load fastest from the start of a line, which repays a copy of a in any wider block.
    uncopied_columns: int = 64
    # Up to this many rows, a microkernel shifts the bytes of a packed b itself, and none is staged.
    shifting_rows: int = 64
    finished_sums: int = 2**14  # of a product that repays a microkernel with its epilogue inside
    # What tasks may cost for being smaller, on many threads. They let a quick thread relieve a slow one.
    finer_percent: int = 8

    stream_ahead: int = 2048  # how many bytes ahead a kernel asks for each long run of b
    followed_row_bytes: int = NEVER  # the processor's own prefetcher follows rows of b that are so long
    far_result_bytes: int  # for each thread, of a result that its own caches cannot hold

    wavefront_bytes: int  # for each thread, which keep a slab from one elementwise step to the next

    # From so much traffic, results are stored past the caches. Zen 3, adding 51 MB arrays: 9 ms against 13.
    streamed_bytes: int
    streamed_stack_bytes: int = NEVER  # the same for stacks of tiny matrices
    fetched_stack_bytes: int = 16 * MIB  # such a stack is asked for ahead


@dataclass(frozen=True, eq=False)  # a key of the planners' memos, so it hashes by identity
class Tuning:
    order: Order
    pace: Pace

    def but(self, **choices: Any) -> Tuning:
        order = {name: choices.pop(name) for name in vars(self.order).keys() & choices.keys()}
        return Tuning(dataclasses.replace(self.order, **order), dataclasses.replace(self.pace, **choices))


_INTEL = {"uses_bfloat16_dots": False}
# By published peak rates, their `smmla` does no more than `sdot`, and Apple's `bfdot` less than FMA.
_WITHOUT_MMLA = {"uses_bfloat16_dots": False}
_ZEN = {
    "stream_ahead": 512,  # asking from afar disturbs its own prefetcher
    # A core reaches only the 32 MiB of its own die, though glibc may count them all.
    "streamed_bytes": 48 * MIB,
    "streamed_stack_bytes": 24 * MIB,
    "wavefront_bytes": 2 * MIB,  # Its third-level cache is as quick for stencils as its second.
}
_ZEN3 = _ZEN | {
    "spread_columns": 4096,  # 64 of 1 x 2017 x 256: 11 ms against 21. Later ones lose by it
    "followed_row_bytes": 2 * KIB,
    "many_rows": 768,  # 2048 x 2048 x 2048 in float32: 85 GOP/s with blocks of 1 MiB, and 80 with 256 KiB
}
_ZEN4 = _ZEN | {
    "far_result_bytes": 32 * MIB,  # Its third-level cache keeps up with the stores.
    "shifting_rows": 256,  # It has pipes to spare beside the multipliers.
}
# 4 x 4096 x 12600 loses a quarter in float32 by asking for its rows, and is far quicker so in 8 bits.
_ZEN5 = _ZEN4 | {"followed_row_bytes": 8 * KIB}

# By LLVM's name for the processor, up to any hyphen.
MICROARCHITECTURES: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("znver1", "znver2", "znver3"), _ZEN3),
    "znver4": _ZEN4,
    "znver5": _ZEN5,
    **dict.fromkeys(("cooperlake", "sapphirerapids", "emeraldrapids", "graniterapids"), _INTEL),
    **dict.fromkeys(("apple", "cyclone", "oryon"), _WITHOUT_MMLA),
}


def for_processor(name: str, level2_bytes: int, level3_bytes: int) -> Tuning:
    """A cache whose size is not known has 0."""
    # Two threads often share a larger one.
    level2 = min(max(level2_bytes or 512 * KIB, 256 * KIB), MIB)
    pace = Pace(
        few_strips_block_bytes=level2 // 4,
        block_bytes=level2 // 2,
        far_result_bytes=2 * level2,
        wavefront_bytes=level2,
        streamed_bytes=(level3_bytes or 32 * MIB) * 3 // 2,
    )
    corrections = MICROARCHITECTURES.get(name.partition("-")[0], {})
    return Tuning(Order(transposed_column_bytes=level2 // 768), pace).but(**corrections)


def defaults() -> Tuning:
    return for_processor(processor()[1], *cache_bytes())


@functools.cache
def _of_this_machine() -> Tuning:
    usual = defaults()
    return Tuning(usual.order, dataclasses.replace(usual.pace, **measured.load(usual)))


_setting = Setting(_of_this_machine)
current, forced = _setting.current, _setting.forced
