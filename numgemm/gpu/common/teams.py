"""Teams: the threads of a group that share one piece of work, and combine what each of them found."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from numgemm.codegen.control import Variable, loop, repeat_while
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, constant, minimum, select
from numgemm.core.dtypes import INT32, UINT32, UINT64, raw_type
from numgemm.gpu.common.kernel import WORD, GpuTarget
from numgemm.gpu.common.runs import assign, values_of

_RADIX = 8  # the members whose values meet in one pass through local memory

Combine = Callable[[Sequence[Value], Sequence[Value]], Sequence[Value]]


class Team:
    """`members` threads whose indices lie `spacing` apart. Both are powers of two that a group shares."""

    def __init__(
        self, gpu: GpuTarget, members: Value, spacing: Value, local_start: int = 0, shuffles: bool = True
    ) -> None:
        self._shuffles = shuffles and gpu.warp > 1
        self._gpu, self._spacing, self._span, self._local_start = gpu, spacing, members * spacing, local_start

    def fold(self, values: Sequence[Value], combine: Combine) -> list[Value]:
        """Every member gets the team's total, always in one order. All of the group must come here.

        It uses a word of local memory for each value and thread.
        """
        gpu, cells, distance = self._gpu, [Variable(x) for x in values], Variable(self._spacing)
        if self._shuffles:
            with repeat_while(lambda: distance.value < minimum(self._span, gpu.warp)):
                own = values_of(cells)
                assign(cells, combine(own, [self._exchange(x, distance.value) for x in own]))
                distance.value <<= 1

        def places(thread: Value) -> list[Value]:
            return [(thread * len(values) + i) * WORD + self._local_start for i in range(len(values))]

        def read(thread: Value) -> list[Value]:
            return [gpu.load_local(at, x.dtype) for at, x in zip(places(thread), values, strict=True)]

        with repeat_while(lambda: distance.value < self._span):
            near, far = distance.value, minimum(distance.value * _RADIX, self._span)
            for place, cell in zip(places(gpu.thread()), cells, strict=True):
                gpu.store_local(place, cell.value)
            gpu.barrier()
            first = gpu.thread() & ~(far - near)
            assign(cells, read(first))
            for step in loop(near, far, near):
                assign(cells, combine(values_of(cells), read(first + step)))
            gpu.barrier()
            distance.value = far
        return values_of(cells)

    def reduce(self, op: str, value: Value) -> Value:
        return self.fold([value], lambda x, y: [self._gpu.combine(op, x[0], y[0])])[0]

    def scan(self, op: str, value: Value, start: Value) -> tuple[Value, Value]:
        """The total of the members before this one, and that of all. It works as `fold` does."""
        gpu, before, total, distance = self._gpu, Variable(start), Variable(value), Variable(self._spacing)

        def add(other: Value, is_earlier: Value) -> None:
            before.value = select(is_earlier, gpu.combine(op, before.value, other), before.value)
            total.value = gpu.combine(op, total.value, other)

        if self._shuffles:
            with repeat_while(lambda: distance.value < minimum(self._span, gpu.warp)):
                add(self._exchange(total.value, distance.value), (gpu.thread() & distance.value) != 0)
                distance.value <<= 1
        with repeat_while(lambda: distance.value < self._span):
            near, far = distance.value, minimum(distance.value * _RADIX, self._span)
            gpu.store_local(gpu.thread() * WORD + self._local_start, total.value)
            gpu.barrier()
            first, total.value = gpu.thread() & ~(far - near), start
            for thread in loop(first, first + far, near):
                add(gpu.load_local(thread * WORD + self._local_start, value.dtype), thread < gpu.thread())
            gpu.barrier()
            distance.value = far
        return before.value, total.value

    def _exchange(self, value: Value, distance: Value) -> Value:
        raw = value.view(raw_type(value.dtype))
        low = cast(self._gpu.exchange(cast(raw, UINT32), distance), raw.dtype)
        if raw.dtype == UINT64:
            low |= cast(self._gpu.exchange(cast(raw >> 32, UINT32), distance), UINT64) << 32
        return low.view(value.dtype)


def join_team(
    gpu: GpuTarget, member_shift: Value, team_shift: Value, interleaved: Value
) -> tuple[Team, Value, Value]:
    """This thread's team, the team's index and its own in it. `interleaved` teams take turns."""
    members, teams, thread = (
        constant(1, INT32) << member_shift,
        constant(1, INT32) << team_shift,
        gpu.thread(),
    )
    return (
        Team(gpu, members, select(interleaved, teams, 1)),
        select(interleaved, thread & (teams - 1), thread >> member_shift),
        select(interleaved, thread >> team_shift, thread & (members - 1)),
    )
