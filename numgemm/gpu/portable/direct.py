"""The direct product, for skinny and for small matrices, whose elements are used too seldom to stage.

A team of threads sums one small patch of the result straight from global memory. Its members take
turns along K and then add up their sums; for a stack of small matrices, a team is one thread.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from numgemm.codegen.control import Variable, loop, repeat_while, when
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, ValueLike, constant, minimum, select
from numgemm.core.dtypes import INT32, INT64
from numgemm.core.strides import ceil_div
from numgemm.gpu.common.gathering import Row
from numgemm.gpu.common.kernel import GpuTarget, Kernel, Needs
from numgemm.gpu.common.runs import Run, assign
from numgemm.gpu.portable.factors import Arithmetic, FactorReader, GatheredReader, Sums, ThreadProduct


class Patch(NamedTuple):
    """A step reads `depth` elements of each line. Only a cube can read a factor across its lines too."""

    rows: int
    columns: int
    depth: int
    ahead: int = 1  # the steps that are loaded together where memory allows no vectors

    @property
    def lanes(self) -> int:
        return self.depth


@dataclass(frozen=True)
class DirectKernel(Kernel):
    arithmetic: Arithmetic
    patch: Patch
    threads: int  # a power of two

    @property
    def needs(self) -> Needs:
        formulas, sums = self.arithmetic.formulas, self.threads * self.patch.rows * self.patch.columns
        size = self.arithmetic.block.size(formulas)
        local_bytes = sums * self.arithmetic.accumulator.itemsize
        return Needs(self.threads, size, formulas, local_bytes, resident=2, starts_early=True)

    def emit(self, gpu: GpuTarget) -> None:
        gpu.await_earlier_kernels()
        work, (rows, columns, depth), thread = (
            ThreadProduct(gpu, self.arithmetic),
            self.patch[:3],
            gpu.thread(),
        )
        shift = cast(work.fields.team_shift, INT32)
        members, teams = constant(1, INT32) << shift, constant(self.threads, INT32) >> shift
        # Neighbouring threads follow the larger factor's memory: along K, or from patch to patch.
        interleaved = work.fields.interleaved != 0

        def member_and_patch(thread: Value) -> tuple[Value, Value]:
            team = select(interleaved, thread & (teams - 1), thread >> shift)
            patch = gpu.group() * cast(teams, INT64) + cast(team, INT64)
            return select(interleaved, thread // teams, thread & (members - 1)), patch

        member, patch = member_and_patch(thread)
        _, outer, top, left, _, _ = work.place(minimum(patch, work.fields.patches - 1), self.patch)
        a, b, start, stop = work.inputs(outer)
        found = (
            [a.row(minimum(top + i, work.m - 1)) for i in range(rows)]
            if isinstance(a, GatheredReader)
            else []
        )
        sums, turn = Sums(rows, columns, self.arithmetic.accumulator), cast(member, INT64)

        def sweep(sums: Sums, first: Value, last: Value, turn: ValueLike, turns: ValueLike) -> None:
            middle = select(work.has_vectors(a, b, depth), last - (last - first) % depth, first)

            def add(ks: Sequence[Value], step: int) -> None:
                """All the loads start before any sum waits."""
                pairs = [(_Slab(a, top, rows, k, step, found), _Slab(b, left, columns, k, step)) for k in ks]
                for slabs in pairs:
                    sums.add_outer_products(zip(*(slab.by_k() for slab in slabs), strict=True))

            for start in loop(first + turn * depth, middle, turns * depth) if depth > 1 else ():
                add([start], depth)
            k = Variable((middle if depth > 1 else first) + turn)
            for count in sorted({self.patch.ahead, 1}, reverse=True):
                with repeat_while(lambda: k.value + turns * (count - 1) < last):  # noqa: B023
                    add([k.value + turns * i for i in range(count)], 1)
                    k.value += turns * count

        if self.arithmetic.group_sum:  # members take turns by whole groups
            size, integers = work.fields.group_size, Sums(rows, columns, INT32)
            lines = [top + i for i in range(rows)], [left + j for j in range(columns)]
            for group in loop(turn, ceil_div(stop, size), cast(members, INT64)):
                sweep(integers, group * size, minimum(group * size + size, stop), 0, 1)
                work.add_group(sums, integers, group, *lines)
        else:
            sweep(sums, start, stop, turn, cast(members, INT64))
        gpu.let_next_kernel_start()
        # The member and the patch are worked out again, since Panther Lake would spill to keep them.
        member, patch = member_and_patch(gpu.anew(thread, stop))
        self._add_up(gpu, sums, member, members, select(interleaved, teams, 1))

        with when((member == 0) & (patch < work.fields.patches)):
            matrices = work.outputs(outer)
            for row in loop(constant(0, INT32), cast(minimum(work.m - top, rows), INT32)):
                place = Run(work.arguments, matrices, top + cast(row, INT64), left, columns)
                place.store_result(self.arithmetic.epilogue, sums.run(row, columns))

    def _add_up(self, gpu: GpuTarget, sums: Sums, member: Value, members: Value, spacing: Value) -> None:
        """Leave the team's total with its first member. Each of the others writes once, to its own place."""
        dtype, half = self.arithmetic.accumulator, Variable(members >> 1)

        def places(thread: Value) -> list[Value]:
            return [(thread + cell * self.threads) * dtype.itemsize for cell in range(len(sums.cells))]

        with repeat_while(lambda: half.value > 0):
            with when((member >= half.value) & (member < half.value * 2)):
                for place, total in zip(places(gpu.thread()), sums.values, strict=True):
                    gpu.store_local(place, total)
            gpu.barrier()
            with when(member < half.value):
                theirs = [gpu.load_local(at, dtype) for at in places(gpu.thread() + half.value * spacing)]
                assign(sums.cells, [x + y for x, y in zip(sums.values, theirs, strict=True)])
            half.value >>= 1


class _Slab:
    """`depth` elements of each of a few lines. Making it starts the loads; `by_k` waits for them."""

    def __init__(
        self, factor: FactorReader, first: Value, count: int, k: Value, depth: int, rows: Sequence[Row] = ()
    ) -> None:
        self._factor, self._k, self._depth = factor, k, depth
        self._lines = [minimum(first + i, factor.lines - 1) for i in range(count)]
        self._square = count == depth > 1 and not factor.paired and not rows
        if isinstance(factor, GatheredReader):
            self._words = factor.gather(rows, k, depth)
            return
        addresses = [factor.address(line, k) for line in self._lines]
        if self._square:  # the runs may lie across the lines instead
            across = [factor.address(first, k + i) for i in range(depth)]
            addresses = [select(factor.along_k, *pair) for pair in zip(addresses, across, strict=True)]
        self._words = [factor.fetch(address, depth) for address in addresses]

    def by_k(self) -> list[list[Value]]:
        factor, k = self._factor, self._k
        runs = [factor.unpack(words, self._depth, k) for words in self._words]

        def element(line: int, i: int) -> Value:
            x = select(factor.along_k, runs[line][i], runs[i][line]) if self._square else runs[line][i]
            return factor.decode(x, self._lines[line], k)

        return [[element(line, i) for line in range(len(runs))] for i in range(self._depth)]
