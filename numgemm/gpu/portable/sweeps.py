"""The kernel for a formula over rows: a team of threads sweeps a row, or one part of it.

A row stays in the team's registers if it fits. If not, each sweep reads it again, and finds it in the cache.
Where a row has several parts, a launch does one sweep and leaves each part's totals in scratch, from which
later launches take them. Rows that run down memory may go abreast: a run then holds one element of each.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from numgemm.codegen.control import Variable, loop, when
from numgemm.codegen.convert import cast
from numgemm.codegen.evaluate import evaluate_terms
from numgemm.codegen.values import Value, constant, minimum, select
from numgemm.core.dtypes import BOOL, BY_NAME, INT32, INT64, DType
from numgemm.core.formula import Formula
from numgemm.core.sweeps import Sweeps, start_of
from numgemm.gpu.common.arguments import COLUMNS, ROWS, Arguments, Block, Strided, split
from numgemm.gpu.common.kernel import WORD, GpuTarget, Kernel, Needs
from numgemm.gpu.common.runs import (
    Runs,
    SpacedRun,
    assign,
    from_words,
    load_element,
    store_element,
    to_words,
    values_of,
    word_cells,
)
from numgemm.gpu.common.teams import join_team

_AHEAD = 2  # the runs that are loaded together, of what the first sweep did not load


class SweepFields(NamedTuple):
    """Python's integers on the host, and run-time ones in a kernel."""

    member_shift: Any  # a team has 2**member_shift threads
    team_shift: Any  # and a group 2**team_shift teams
    interleaved: Any  # whether neighbouring threads take neighbouring rows
    spread: Any  # whether a run's elements lie a team apart, where memory allows no vectors
    bands: Any  # the groups that cover all rows once
    parts: Any
    part_length: Any
    # The stages that this launch does: each sweep that reduces, the writing of elements, and that of rows.
    first_stage: Any = 0
    last_stage: Any = 0


@dataclass(frozen=True)
class SweepKernel(Kernel):
    """The block's last slot is the scratch. In each step, a thread takes `runs` runs of `lanes` elements."""

    block: Block
    formula: Formula
    lanes: int
    runs: int
    threads: int  # at most
    # A team takes one row, or `lanes` rows. That must divide the rows' last axis, and no element is written.
    abreast: int = 1

    @property
    def step(self) -> int:
        """The elements of one row that a thread takes in a step."""
        return self.lanes * self.runs // self.abreast

    @property
    def needs(self) -> Needs:
        size = self.block.size([self.formula])
        return Needs(self.threads, size, (self.formula,), self.threads * WORD, starts_early=True)

    def emit(self, gpu: GpuTarget) -> None:
        gpu.await_earlier_kernels()
        gpu.let_next_kernel_start()
        row = _Row(self, gpu)
        sweeps, fields = row.sweeps, row.fields
        with contextlib.ExitStack() as unfinished:
            for stage, terms in enumerate(sweeps.reductions):
                row.reduce(stage, terms)
                unfinished.enter_context(when(fields.last_stage > stage))
            stage = len(sweeps.reductions)
            if sweeps.element_writes:
                row.write_elements(stage)
            if sweeps.row_writes:
                with when(fields.last_stage > stage):
                    row.write_row()


class _Row:
    """A part of a row, or of the rows abreast, as one thread sees it.

    A team past the last row only keeps the others company.
    """

    def __init__(self, kernel: SweepKernel, gpu: GpuTarget) -> None:
        self._kernel, self._gpu, self._formula = kernel, gpu, kernel.formula
        self._arguments = arguments = Arguments(gpu, kernel.block)
        self.sweeps, self.fields = Sweeps(kernel.formula), SweepFields(*arguments.fields())
        fields = self.fields
        member_shift = cast(fields.member_shift, INT32)
        self._team, team, self._member = join_team(
            gpu, member_shift, cast(fields.team_shift, INT32), fields.interleaved != 0
        )
        self._members = constant(1, INT32) << member_shift
        self._gap_shift = select(fields.spread != 0, member_shift, 0)
        self._part, band = split(gpu.group(), fields.bands)
        index = (band << fields.team_shift) + cast(team, INT64)
        rest, row = split(index, arguments.size(ROWS) // kernel.abreast)
        steps = [step for step in kernel.formula if step.op in ("load", "load_row", "write")]
        types: dict[Any, DType] = {step.detail: BY_NAME[step.dtype] for step in steps}
        addresses, excess = arguments.locate(rest, types)
        self._is_real, self._start = excess == 0, self._part * fields.part_length
        self._length = select(
            self._is_real, cast(minimum(arguments.size(COLUMNS) - self._start, fields.part_length), INT32), 0
        )
        self._totals = arguments.address(kernel.block.slots - 1) + index * fields.parts * (
            len(self.sweeps.terms("reduce")) * kernel.abreast * WORD
        )
        self._lines: dict[Any, Strided] = {}
        for slot, address in addresses.items():
            matrix = arguments.matrix(slot, address)
            self._lines[slot] = matrix._replace(address=matrix.at(row * kernel.abreast, self._start))
        # The words of what the first sweep loads. They serve the later ones too, if it took just one step.
        self._held: list[dict[int, list[Variable]]] = []
        step_length = cast(self._members * kernel.step, INT64)
        self._is_stale = (fields.part_length > step_length) | (fields.first_stage > 0)
        lengths = dict.fromkeys(self.sweeps.terms("length"), arguments.size(COLUMNS))
        self._shared = [dict(lengths) for _ in range(kernel.abreast)]
        self._share(self.sweeps.terms("load_row"))

    def _share(self, wanted: Sequence[int]) -> None:
        """Work out what a whole row has in common, of all that `wanted` needs."""

        def load(row: int, slot: int, dtype: DType) -> Value:
            return load_element(self._lines[slot].below(constant(row)).address, dtype)

        terms = [x for x in self.sweeps.needed(wanted, self._shared[0]) if x not in self.sweeps.per_element]
        for row, shared in enumerate(self._shared):
            evaluate_terms(self._formula, terms, shared, functools.partial(load, row), self._arguments.number)

    def _load(self, run: SpacedRun, slot: int, dtype: DType) -> list[Value]:
        line, abreast = self._lines[slot], self._kernel.abreast
        if abreast == 1:
            return run.load(line, dtype)
        turned = Strided(line.address, line.column_stride, line.row_stride)
        return Runs([run.column], constant(0), constant(abreast, INT32), abreast).load(turned, dtype)

    def _sweep(self, stage: int, wanted: Sequence[int]) -> Iterator[tuple[SpacedRun, list[list[Value]]]]:
        """Emits a loop's body for each run that has elements. It gives the lanes of each wanted term."""
        self._share(wanted)
        lanes, runs, abreast = self._kernel.lanes, self._kernel.runs, self._kernel.abreast
        along, terms = lanes // abreast, self.sweeps.needed(wanted, self._shared[0])
        steps = [self._formula[term] for term in terms]
        loaded: dict[Any, DType] = {step.detail: BY_NAME[step.dtype] for step in steps if step.op == "load"}
        gap, stride = constant(1, INT32) << self._gap_shift, self._members * along
        first = select(self.fields.spread != 0, self._member, self._member * along)
        stop = select(self.fields.first_stage <= stage, self._length, 0)
        if not stage:
            self._held = [{slot: word_cells(x, lanes) for slot, x in loaded.items()} for _ in range(runs)]
        held = [slot for slot in loaded if slot in self._held[0]]
        others = [slot for slot in loaded if slot not in held]
        is_stale = self._is_stale if stage else constant(True, BOOL)

        def fetch(run: SpacedRun, words: dict[int, list[Variable]], slots: Sequence[int]) -> None:
            with when(run.column < stop):
                for slot in slots:
                    assign(words[slot], self._load(run, slot, loaded[slot]))

        for column in loop(first, stop, stride * runs):
            starts = [column + stride * i for i in range(runs)]
            step = [SpacedRun(at, (stop - at + gap - 1) >> self._gap_shift, along, gap) for at in starts]
            words = [own | {slot: word_cells(loaded[slot], lanes) for slot in others} for own in self._held]
            with when(is_stale):
                for run, cells in zip(step, words, strict=True):  # all loads start before any is used
                    fetch(run, cells, held)
            for i, (run, cells) in enumerate(zip(step, words, strict=True)):
                for ahead in range(i, min(i + _AHEAD, runs)) if i % _AHEAD == 0 else ():
                    fetch(step[ahead], words[ahead], others)
                with when(run.column < stop):
                    elements = {s: from_words([x.value for x in cells[s]], t) for s, t in loaded.items()}
                    found = [
                        self._element(terms, elements, k, run.column + gap * (k // abreast))
                        for k in range(lanes)
                    ]
                    yield run, [[values[term] for values in found] for term in wanted]

    def _element(
        self, terms: Sequence[int], runs: dict[int, list[Value]], lane: int, column: Value
    ) -> dict[int, Value]:
        values = dict.fromkeys(self.sweeps.terms("column"), self._start + cast(column, INT64))
        values |= self._shared[lane % self._kernel.abreast]
        evaluate_terms(self._formula, terms, values, lambda slot, _: runs[slot][lane], self._arguments.number)
        return values

    def reduce(self, stage: int, terms: Sequence[int]) -> None:
        gpu, fields, steps = self._gpu, self.fields, [self._formula[term] for term in terms]
        ops: list[Any] = [step.detail.combine for step in steps]  # type: ignore[attr-defined]
        starts = [constant(start_of(step), BY_NAME[step.dtype]) for step in steps]
        abreast, order = self._kernel.abreast, self.sweeps.terms("reduce")
        totals = {(i, row): Variable(x) for i, x in enumerate(starts) for row in range(abreast)}

        def place(part: Value, i: int, row: int) -> Value:
            return self._totals + ((part * len(order) + order.index(terms[i])) * abreast + row) * WORD

        for run, found in self._sweep(stage, [step.arguments[0] for step in steps]):
            cells = [[Variable(x) for x in lanes] for lanes in found]
            if abreast == 1:
                with when(run.count < self._kernel.lanes, likely=False):
                    for lanes, start in zip(cells, starts, strict=True):
                        assign(lanes, [select(run.count > i, x.value, start) for i, x in enumerate(lanes)])
            for (i, row), total in totals.items():
                combine = functools.partial(gpu.combine, ops[i])
                own = functools.reduce(combine, values_of(cells[i][row::abreast]))
                total.value = combine(total.value, own)
        is_stored = self._is_real & (fields.first_stage > stage)
        for part in loop(
            cast(self._member, INT64), select(is_stored, fields.parts, 0), cast(self._members, INT64)
        ):
            for (i, row), total in totals.items():
                stored = load_element(place(part, i, row), starts[i].dtype)
                total.value = gpu.combine(ops[i], total.value, stored)
        for (i, row), total in totals.items():
            self._shared[row][terms[i]] = self._team.reduce(ops[i], total.value)
        with when((fields.last_stage == stage) & self._is_real & (self._member == 0)):
            for i, row in totals:
                store_element(place(self._part, i, row), self._shared[row][terms[i]])

    def write_elements(self, stage: int) -> None:
        writes = self.sweeps.element_writes
        for run, found in self._sweep(stage, writes):
            for term, lanes in zip(writes, found, strict=True):
                run.store(self._result(term), to_words(lanes), lanes[0].dtype, [constant(True, BOOL)])

    def write_row(self) -> None:
        self._share(self.sweeps.row_writes)
        if self.sweeps.terms("load_row"):
            self._gpu.barrier()  # a result may replace what the other members read
        with when(self._is_real & (self._member == 0) & (self._part == 0)):
            for row, shared in enumerate(self._shared):
                for term in self.sweeps.row_writes:
                    store_element(self._result(term).below(constant(row)).address, shared[term])

    def _result(self, term: int) -> Strided:
        return self._lines[self._formula[term].detail]
