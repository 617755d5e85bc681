"""Vector building blocks: reads and writes that stop at an edge, and rearrangements of lanes."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

from llvmlite import ir

from numgemm.codegen.control import branch, choose, in_memory, load, loop, pointer, store
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, ValueLike, as_value, constant, llvm_type, maximum, minimum, shuffle
from numgemm.core.dtypes import BOOL, INT32, INT64, UINT8, DType, integer, raw_type
from numgemm.cpu.machine.native import stack, target

LINE = 64  # bytes in a cache line
PAGE = 4096
ALIASING_BYTES = 2048  # Streams so far apart meet in the same sets of the first-level cache.

_I32 = ir.IntType(32)


def blocks(start: ValueLike, stop: Value, size: ValueLike) -> Iterator[tuple[Value, Value]]:
    """A run-time loop over the start and length of each block."""
    for first in loop(start, stop, size):
        yield first, minimum(stop - first, size)


def from_raw(x: Value, dtype: DType) -> Value:
    return x != 0 if dtype == BOOL else x.view(dtype)


def lane_indices(lanes: int) -> Value:
    return Value(ir.Constant(llvm_type(INT32, lanes), list(range(lanes))), INT32)


def lanes_below(count: Value, lanes: int) -> Value:
    return lane_indices(lanes) < cast(count, INT32)


def lane_bits(condition: Value) -> Value:
    """A word with a bit for each lane."""
    builder = target().builder
    bits = builder.bitcast(condition.ir, ir.IntType(condition.lanes))
    return Value(builder.zext(bits, llvm_type(INT64)), INT64)


def count_bits(word: Value) -> Value:
    return word.like(target().builder.ctpop(word.ir))


def lowest_bit(word: Value) -> Value:
    """The index of the lowest set bit. The word must not be 0."""
    return word.like(target().builder.cttz(word.ir, ir.IntType(1)(1)))


def highest_bit(word: Value) -> Value:
    """The index of the highest set bit. The word must not be 0."""
    return 63 - word.like(target().builder.ctlz(word.ir, ir.IntType(1)(1)))


def across(combine: Callable[[Value, Value], Value], x: Value) -> Value:
    """Folds the lanes into a scalar, by halves."""
    while x.lanes > 1:
        x = combine(part(x, 0, x.lanes // 2), part(x, 1, x.lanes // 2))
    return x.lane(0)


def read(address: Value, stride: ValueLike, dtype: DType, lanes: int, count: ValueLike) -> Value:
    """`count` elements `stride` bytes apart, as `raw_type`. The other lanes are 0, and are not read."""
    raw, size, count = raw_type(dtype), dtype.itemsize, maximum(minimum(count, lanes), 0)

    def one_by_one() -> Value:
        buffer = stack(lanes * size)
        store(buffer, constant(0, raw, lanes))
        for lane in loop(0, count):
            store(buffer + lane * size, load(address + lane * stride, raw))
        return load(buffer, raw, lanes)

    def masked() -> Value:
        grain, mask = _mask(count, size, lanes)
        return load_where(address, grain, mask).view(raw)

    def partial() -> Value:
        maskable = _maskable(stride, count, size, lanes)
        return one_by_one() if maskable is None else choose(maskable, masked, one_by_one)

    return choose((as_value(stride) == size) & (count == lanes), lambda: load(address, raw, lanes), partial)


def spaced(address: Value, raw: DType, lanes: int, step: int) -> Value:
    """Elements that are `step` apart, picked out of whole vectors. It reads nothing past the last."""
    if not step:
        return load(address, raw).splat(lanes)
    if step == -1:
        return shuffle(load(address - (lanes - 1) * raw.itemsize, raw, lanes), range(lanes)[::-1])
    starts = [min(n * lanes, (lanes - 1) * step + 1 - lanes) for n in range(step)]
    vectors = [load(address + start * raw.itemsize, raw, lanes) for start in starts]
    return picked(vectors, [(i // lanes, i - starts[i // lanes]) for i in range(0, lanes * step, step)])


def write(address: Value, stride: ValueLike, x: Value, count: ValueLike) -> None:
    """The first `count` lanes of `x`, `stride` bytes apart."""
    x = in_memory(x)
    raw, size, count = raw_type(x.dtype), x.dtype.itemsize, minimum(count, x.lanes)

    def one_by_one() -> None:
        buffer = stack(x.lanes * size)
        store(buffer, x)
        for lane in loop(0, count):
            store(address + lane * stride, load(buffer + lane * size, raw))

    def masked() -> None:
        grain, mask = _mask(count, size, x.lanes)
        store_where(address, x.view(grain), mask)

    def partial() -> None:
        maskable = _maskable(stride, count, size, x.lanes)
        one_by_one() if maskable is None else branch(maskable, masked, one_by_one)

    branch((as_value(stride) == size) & (count == x.lanes), lambda: store(address, x), partial)


def write_from(buffer: Value, address: Value, stride: Value, dtype: DType, lanes: int, count: Value) -> None:
    """As `write`, for a vector in memory. Where masks are dear, two overlapping moves copy a dense run."""
    raw, size = raw_type(dtype), dtype.itemsize

    def copy(width: int) -> None:
        for offset in (0, (count - width) * size):
            store(address + offset, load(buffer + offset, raw, width))

    def way() -> None:
        write(address, stride, load(buffer, raw, lanes), count)

    for power in range(0 if target().unit.has_free_masks else lanes.bit_length() - 1):
        suits = (stride == size) & (count >> power == 1)
        way = functools.partial(branch, suits, functools.partial(copy, 2**power), way)
    way()


def load_where(address: Value, dtype: DType, mask: Value) -> Value:
    """The other lanes are 0, and are not read. A unit without masks tests each lane."""
    raw = raw_type(dtype)
    zeros = constant(0, raw, mask.lanes).ir
    place = pointer(address, zeros.type)
    return Value(_masked("load", zeros.type, zeros.type, place, _I32(1), mask.ir, zeros), raw).view(dtype)


def store_where(address: Value, x: Value, mask: Value) -> None:
    bits = x.view(raw_type(x.dtype)).ir
    _masked("store", bits.type, ir.VoidType(), bits, pointer(address, bits.type), _I32(1), mask.ir)


def _maskable(stride: ValueLike, count: Value, size: int, lanes: int) -> Value | None:
    grain = target().unit.mask_bytes
    if not grain or size * lanes < 16:
        return None
    return (as_value(stride) == size) & (count * size % grain == 0)


def _mask(count: Value, size: int, lanes: int) -> tuple[DType, Value]:
    grain = max(size, target().unit.mask_bytes)
    return integer(8 * grain, signed=False), lanes_below(count * size // grain, lanes * size // grain)


def _masked(access: str, vector: ir.VectorType, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    suffix = f"v{vector.count}{vector.element}"
    return target().call(f"llvm.masked.{access}.{suffix}.p0{suffix}", result, *arguments)


def stream(address: Value, x: Value, align: int) -> None:
    """Store past the caches, which spares reading each line before it is written."""
    x, builder = in_memory(x), target().builder
    instruction = builder.store(x.ir, pointer(address, x.ir.type), align=align)
    instruction.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))


def prefetch(address: Value, level: int, size: int = 1, to_write: bool = False) -> None:
    """Ask for `size` bytes in the cache of `level` 1 or 2. It never faults, and reads nothing."""
    for offset in range(0, size, LINE):
        place = pointer(address + offset, llvm_type(UINT8))
        target().call(
            "llvm.prefetch.p0i8", ir.VoidType(), place, _I32(int(to_write)), _I32(4 - level), _I32(1)
        )


def part(x: Value, index: int, lanes: int) -> Value:
    return x if x.lanes == lanes else shuffle(x, range(index * lanes, (index + 1) * lanes))


def picked(vectors: Sequence[Value], sources: Sequence[tuple[int, int]]) -> Value:
    """Each lane comes from the vector, and the lane of it, that its source names."""
    x = shuffle(vectors[0], [lane for _, lane in sources])
    for n, vector in enumerate(vectors[1:], 1):
        x = shuffle(x, [x.lanes + lane if m == n else i for i, (m, lane) in enumerate(sources)], vector)
    return x


def joined(first: Value, second: Value) -> Value:
    return shuffle(first, range(2 * first.lanes), second)


def interleave(rows: Sequence[Value]) -> Value:
    """The first lane of each row, then the second of each, and so on. There are 1, 2 or 4 rows."""
    if len(rows) == 1:
        return rows[0]
    half, lanes = len(rows) // 2, rows[0].lanes
    unit = integer(8 * half * rows[0].dtype.itemsize, signed=False)
    first, second = interleave(rows[:half]).view(unit), interleave(rows[half:]).view(unit)
    return shuffle(first, [i // 2 + i % 2 * lanes for i in range(2 * lanes)], second).view(rows[0].dtype)


def transpose(rows: Sequence[Value]) -> list[Value]:
    """Transposes a square of vectors: within 16 bytes first, and then whole 16 bytes, as x86 does best."""
    rows, lanes = list(rows), len(rows)
    near = 16 // rows[0].dtype.itemsize
    for _ in range(near.bit_length() - 1):
        zipped = [i // near * near + i % near // 2 + i % 2 * lanes for i in range(lanes)]
        pairs = [(s + i, s + i + near // 2) for s in range(0, lanes, near) for i in range(near // 2)]
        rows = [shuffle(rows[x], [z + h for z in zipped], rows[y]) for x, y in pairs for h in (0, near // 2)]
    for _ in range((lanes // near).bit_length() - 1):
        evens = [i // near * 2 * near + i % near for i in range(lanes)]
        pairs = [(s + i, s + i + near) for s in range(0, lanes, 2 * near) for i in range(near)]
        rows = [shuffle(rows[x], [e + h for e in evens], rows[y]) for h in (0, near) for x, y in pairs]
    return rows


def totals(vectors: Sequence[Value]) -> Value:
    """A vector of the sum of each one's lanes, all added in the same order."""
    vectors, width = list(vectors), vectors[0].lanes
    count = len(vectors)
    while width > 1:
        width //= 2
        pairs = itertools.zip_longest(vectors[::2], vectors[1::2])
        span = vectors[0].lanes * min(len(vectors), 2)
        lower = [i for i in range(span) if i // width % 2 == 0]
        vectors = [shuffle(x, lower, y) + shuffle(x, [i + width for i in lower], y) for x, y in pairs]
    return vectors[0] if len(vectors) == 1 else shuffle(vectors[0], range(count), vectors[1])
