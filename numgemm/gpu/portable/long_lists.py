"""The kernel that selects many of a row's best: it counts to find their bar, and sorts what passes that.

A group takes one segment of a row, after the best of earlier blocks. An entry is a key and a rank, which is
greater for an earlier place, so that no two tie.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from numgemm.codegen.control import Variable, choose, loop, repeat_while, when
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, constant, maximum, minimum, select
from numgemm.core.dtypes import BFLOAT16, FLOAT8S, FLOAT16, INT32, INT64, UINT32, UINT64, DType
from numgemm.gpu.common.arguments import divide
from numgemm.gpu.common.kernel import WORD, GpuTarget, Kernel, Needs
from numgemm.gpu.common.runs import assign, load_element, values_of
from numgemm.gpu.common.teams import Team
from numgemm.gpu.portable.ranking import Lists, Progress, rank_key, read_words
from numgemm.gpu.tiles.instructions import WARP

_LOADS_IN_FLIGHT = 8
# The last bits of a narrow float's key say nothing, so no pass counts them.
_EMPTY_BITS = {BFLOAT16: 16, FLOAT16: 13, **dict.fromkeys(FLOAT8S, 20)}
# Local memory starts with these counters. The team's words, the bins and the entries follow.
_COLLECTED, _BIN, _ABOVE, _IN_BIN, _COUNTERS = range(0, 20, 4)


class Candidates(NamedTuple):
    """A row for each row of the result. Equal values lie in the order of their columns."""

    values: Any
    pitch: Any  # in elements
    width: Any
    columns: Any  # that lie as the values do
    first_column: Any  # or -1, if `columns` has them


class Crew(NamedTuple):
    """What a group works with."""

    threads: Any
    digit_bits: Any
    bin_count: Any  # 2**digit_bits
    capacity: Any  # of entries in local memory

    @property
    def bins(self) -> Any:
        return _COUNTERS + self.threads * WORD

    @property
    def entries(self) -> Any:
        """A word of padding follows each 32 bins."""
        return self.bins + (self.bin_count + (self.bin_count >> 5)) * 4


def entry_bytes(dtype: DType) -> int:
    return 2 * WORD if dtype.itemsize == WORD else WORD


@dataclass(frozen=True)
class LongListKernel(Kernel):
    dtype: DType
    threads: int  # at most
    local_bytes: int

    @property
    def needs(self) -> Needs:
        words = sum([len(kind._fields) for kind in (Lists, Progress, Candidates, Crew)])
        return Needs(self.threads, words * WORD, local_bytes=self.local_bytes, starts_early=True)

    def emit(self, gpu: GpuTarget) -> None:
        gpu.await_earlier_kernels()
        gpu.let_next_kernel_start()
        segment = _Segment(gpu, self.dtype)
        count = segment.find_best()
        segment.sort(count)
        segment.write()


class _Segment:
    """Its barriers lie only in loops that the whole group takes alike."""

    def __init__(self, gpu: GpuTarget, dtype: DType) -> None:
        self._lists, self._earlier, source, crew = read_words(gpu, Lists, Progress, Candidates, Crew)
        self._gpu, self._dtype, self._source = gpu, dtype, source
        self._crew = Crew(*[cast(x, INT32) for x in crew])
        self._key = UINT64 if dtype.itemsize == WORD else UINT32
        row, part = divide(gpu.group(), self._lists.number)
        self._first, last = (source.width * x // self._lists.number for x in (part, part + 1))
        self._starts = row * self._earlier.kept, row * source.pitch + self._first
        self._before, self._length = cast(self._earlier.length, INT32), cast(last - self._first, INT32)
        self._total = self._before + self._length
        self._kept = minimum(cast(self._earlier.kept, INT32), self._total)

    def _value(self, is_new: Value | bool, index: Value) -> Value:
        size, arrays = self._dtype.itemsize, (self._earlier.values, self._source.values)
        old, new = (x + start * size for x, start in zip(arrays, self._starts, strict=True))
        start = (new if is_new else old) if isinstance(is_new, bool) else select(is_new, new, old)
        return load_element(start + cast(index.view(UINT32), INT64) * size, self._dtype)

    def _key_of(self, x: Value) -> Value:
        return rank_key(x, self._earlier.largest) & -(1 << _EMPTY_BITS.get(self._dtype, 0))

    def _each_entry(self) -> Iterator[tuple[Value, Value, Value]]:
        """Emits loops over this thread's keys and ranks, and whether each exists."""
        threads = self._crew.threads
        for is_new, count, loads in ((False, self._before, 1), (True, self._length, _LOADS_IN_FLIGHT)):
            top = (self._length if is_new else self._total) - 1
            for start in loop(self._gpu.thread(), count, threads * loads):
                places = [start + threads * i for i in range(loads)]
                for place, x in [(at, self._value(is_new, minimum(at, count - 1))) for at in places]:
                    yield self._key_of(x), (top - place).view(UINT32), place < count

    def find_best(self) -> Value:
        """Leaves them among some more in local memory, and counts those. Earlier blocks give a first bar."""
        gpu, kept, is_full = self._gpu, self._kept, self._before == self._kept
        bar, count = [Variable(constant(0, self._key)), Variable(constant(0, UINT32))], Variable(self._total)
        with when(is_full):
            assign(bar, (self._key_of(self._value(False, kept - 1)), self._length.view(UINT32)))
            count.value = 0
        collected = Variable(self._crew.capacity + 1)
        with repeat_while(lambda: collected.value > self._crew.capacity):
            above, bits = Variable(constant(0, INT32)), Variable(constant(0, INT32))
            with repeat_while(lambda: self._total >> bits.value != 0):
                bits.value += 1
            key_bits = [constant(x, INT32) for x in (8 * self._key.itemsize, _EMPTY_BITS.get(self._dtype, 0))]
            self._raise_bar(bar, 0, key_bits, above, count)
            self._raise_bar(bar, 1, (bits.value, constant(0, INT32)), above, count)
            self._collect(values_of(bar))
            collected.value = gpu.load_local(_COLLECTED, INT32)
            gpu.barrier()
            assign([*bar, count], (constant(0, self._key), constant(0, UINT32), self._total))
        return collected.value

    def _bin(self, index: Value) -> Value:
        return self._crew.bins + (index + (index >> 5)) * 4

    def _raise_bar(
        self, bar: Sequence[Variable], word: int, bits: Sequence[Value], above: Variable, count: Variable
    ) -> None:
        """Fixes that word's `bits` from the first, digit by digit, until few entries too many reach it."""
        gpu, crew, shift, low = self._gpu, self._crew, Variable(bits[0]), bar[word]
        dtype, enough = (
            low.value.dtype,
            minimum(maximum(self._kept + (self._kept >> 2) + 16, 64), crew.capacity),
        )
        with repeat_while(lambda: (count.value > enough) & (shift.value > bits[1])):
            below = maximum(shift.value - crew.digit_bits, bits[1])
            bins = constant(1, INT32) << shift.value - below
            for index in loop(gpu.thread(), bins, crew.threads):
                gpu.store_local(self._bin(index), constant(0, INT32))
            gpu.barrier()
            for *entry, exists in self._each_entry():
                digit = entry[word] - low.value >> cast(below, dtype)  # It wraps for an entry under the bar.
                counts = exists & (digit < cast(bins, dtype))
                with when(counts & (entry[0] == bar[0].value) if word else counts):
                    gpu.count_up_locally(self._bin(cast(digit, INT32)))
            gpu.barrier()
            self._find_bin(bins, above.value)
            low.value += cast(gpu.load_local(_BIN, INT32), dtype) << cast(below, dtype)
            above.value = gpu.load_local(_ABOVE, INT32)
            count.value, shift.value = above.value + gpu.load_local(_IN_BIN, INT32), below
            gpu.barrier()

    def _find_bin(self, bins: Value, above: Value) -> None:
        """The one with the last entry to keep. Each thread looks through some, from the highest."""
        gpu, threads, zero = self._gpu, self._crew.threads, constant(0, INT32)
        each, own = maximum(bins // threads, 1), Variable(zero)

        def own_bins() -> Iterator[tuple[Value, Value]]:
            for turn in loop(gpu.thread() * each, minimum((gpu.thread() + 1) * each, bins)):
                yield bins - 1 - turn, gpu.load_local(self._bin(bins - 1 - turn), INT32)

        for _, size in own_bins():
            own.value += size
        # Intel's OpenCL runtime of 2024 hangs or crashes on this kernel if it shuffles in sub-groups.
        team = Team(gpu, threads, zero + 1, _COUNTERS, shuffles=gpu.warp == WARP)
        before = Variable(above + team.scan("add", own.value, zero)[0])
        with when((before.value < self._kept) & (before.value + own.value >= self._kept)):
            for index, size in own_bins():
                with when((before.value < self._kept) & (before.value + size >= self._kept)):
                    for place, x in ((_BIN, index), (_ABOVE, before.value), (_IN_BIN, size)):
                        gpu.store_local(place, x)
                before.value += size
        gpu.barrier()

    def _collect(self, bar: Sequence[Value]) -> None:
        gpu = self._gpu
        with when(gpu.thread() == 0):
            gpu.store_local(_COLLECTED, constant(0, INT32))
        gpu.barrier()
        for key, rank, exists in self._each_entry():
            with when(exists & (key >= bar[0]), likely=False), when((key > bar[0]) | (rank >= bar[1])):
                place = gpu.count_up_locally(constant(_COLLECTED, INT32))
                with when(place < self._crew.capacity):
                    words = [cast(key, UINT64), cast(rank, UINT64)]
                    self._put(place, words if self._key == UINT64 else [words[0] << 32 | words[1]])
        gpu.barrier()

    def _offsets(self, place: Value) -> list[Value]:
        size = entry_bytes(self._dtype)
        return [self._crew.entries + place * size + word for word in range(0, size, WORD)]

    def _put(self, place: Value, words: Sequence[Value]) -> None:
        for offset, word in zip(self._offsets(place), words, strict=True):
            self._gpu.store_local(offset, word)

    def _get(self, place: Value) -> list[Value]:
        return [self._gpu.load_local(offset, UINT64) for offset in self._offsets(place)]

    def sort(self, count: Value) -> None:
        """A bitonic network whose pairs all put the better entry first, so those past the end never move."""
        gpu, run = self._gpu, Variable(constant(1, INT32))
        with repeat_while(lambda: run.value < count):
            gap, mask = Variable(run.value), Variable(2 * run.value - 1)
            with repeat_while(lambda: gap.value > 0):
                pairs = (count >> 1) + gap.value
                for pair in loop(gpu.thread(), pairs, self._crew.threads):
                    first = pair + (pair & -gap.value)
                    with when((second := first ^ mask.value) < count):
                        x, y = self._get(first), self._get(second)
                        with when(
                            y[0] > x[0] if len(x) == 1 else select(y[0] == x[0], y[1] > x[1], y[0] > x[0])
                        ):
                            self._put(first, y)
                            self._put(second, x)
                gpu.barrier()
                gap.value >>= 1
                mask.value = gap.value
            run.value <<= 1

    def write(self) -> None:
        source, earlier = self._source, self._earlier
        for place in loop(self._gpu.thread(), self._kept, self._crew.threads):
            index = self._length - 1 - cast(self._get(place)[-1], INT32)
            index = select(is_new := index >= 0, index, index + self._before)
            old, new = (
                x + start * WORD
                for x, start in zip((earlier.columns, source.columns), self._starts, strict=True)
            )
            column = choose(
                is_new & (source.first_column >= 0),
                lambda: source.first_column + self._first + cast(index, INT64),  # noqa: B023
                lambda: load_element(select(is_new, new, old) + cast(index, INT64) * WORD, INT64),  # noqa: B023
            )
            self._lists.put(
                self._gpu.group() * self._lists.room + cast(place, INT64), self._value(is_new, index), column
            )
