"""The direct product, for skinny and for small matrices, whose elements are used too seldom to stage.

A team of threads sums one small block of the result straight from global memory. Its members take
turns along K and then add up their sums; for a stack of small matrices, a team is one thread.
"""

from __future__ import annotations

from dataclasses import dataclass

from numgemm.codegen.control import Variable, loop, repeat_while, when
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, constant, minimum, select
from numgemm.dtypes import INT32, INT64
from numgemm.gpu.arguments import ceil_div, divide
from numgemm.gpu.factors import Arithmetic, Factor, Sums, Work
from numgemm.gpu.kernel import GpuTarget, Kernel, Needs
from numgemm.gpu.runs import Run, assign
from numgemm.problems import OUT


@dataclass(frozen=True)
class DirectKernel(Kernel):
    """A block has `rows` rows, which is 1 or `lanes`, and `lanes` columns. `threads` is a power of two."""

    arithmetic: Arithmetic
    rows: int
    lanes: int
    threads: int

    @property
    def needs(self) -> Needs:
        formulas, sums = self.arithmetic.formulas, self.threads * self.rows * self.lanes
        size = self.arithmetic.block.size(formulas)
        return Needs(self.threads, size, formulas, sums * self.arithmetic.accumulator.itemsize)

    def emit(self, gpu: GpuTarget) -> None:
        work, lanes, thread = Work(gpu, self.arithmetic), self.lanes, gpu.thread()
        shift = cast(work.fields.team_shift, INT32)
        members, teams = constant(1, INT32) << shift, constant(self.threads, INT32) >> shift
        # Neighbouring threads follow the larger factor's memory: along K, or from block to block.
        interleaved = work.fields.teams_interleave != 0
        member = select(interleaved, thread // teams, thread & (members - 1))
        team = select(interleaved, thread & (teams - 1), thread >> shift)
        block = gpu.group() * cast(teams, INT64) + cast(team, INT64)
        rest, across = divide(minimum(block, work.fields.blocks - 1), ceil_div(work.n, lanes))
        outer, down = divide(rest, ceil_div(work.m, self.rows))
        top, left = down * self.rows, across * lanes
        a, b, start, stop = work.inputs(outer)
        sums = Sums(self.rows, lanes, self.arithmetic.accumulator)

        def sweep(first: Value, last: Value, depth: int) -> None:
            for k in loop(first + cast(member, INT64) * depth, last, cast(members, INT64) * depth):
                patches = _Patch(a, top, self.rows, k, depth), _Patch(b, left, lanes, k, depth)
                sums.add_outer_products(zip(*(patch.by_k() for patch in patches), strict=True))

        if lanes > 1:
            middle = select(work.has_vectors(a, b, lanes), stop - (stop - start) % lanes, start)
            sweep(start, middle, lanes)
            start = middle
        sweep(start, stop, 1)
        self._add_up(gpu, sums, member, members, select(interleaved, teams, 1))

        with when((member == 0) & (block < work.fields.blocks)):
            matrices = work.outputs(outer)
            for row in loop(constant(0, INT32), cast(minimum(work.m - top, self.rows), INT32)):
                place = Run(work.arguments, matrices, top + cast(row, INT64), left, lanes)
                place.store(OUT, place.evaluate(self.arithmetic.epilogue, sums.run(row, lanes)))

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


class _Patch:
    """`depth` elements of each of a few lines. Making it starts the loads; `by_k` waits for them."""

    def __init__(self, factor: Factor, first: Value, count: int, k: Value, depth: int) -> None:
        self._factor, self._k, self._depth = factor, k, depth
        self._lines = [minimum(first + i, factor.lines - 1) for i in range(count)]
        self._square = count == depth > 1 and not factor.paired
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
