"""The family of running totals: a team of threads walks along a row, or along one part of it.

Where rows have several parts, a first launch leaves each part's total in scratch.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from numgemm.codegen.control import Variable, branch, loop, when
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, constant, minimum, select
from numgemm.core.dtypes import BOOL, INT32, INT64, DType
from numgemm.core.formula import Reduction
from numgemm.core.problems import OUT, SOURCE, Problem, Scan
from numgemm.core.sizes import greatest, least
from numgemm.core.strides import ceil_div, round_up
from numgemm.core.sweeps import neutral
from numgemm.gpu.common.arguments import COLUMNS, ROWS, USUAL_AXES, Arguments, Block, split
from numgemm.gpu.common.commands import SCRATCH, Grid, Launch, Place, command, slots
from numgemm.gpu.common.family import Machine, ceil_power_of_two, floor_power_of_two
from numgemm.gpu.common.kernel import WORD, DeviceLimits, GpuTarget, Kernel, Needs
from numgemm.gpu.common.runs import Runs, assign, from_words, load_element, store_element, to_words
from numgemm.gpu.common.teams import join_team

_THREADS, _RUN_BYTES = 256, 32
_SIDE_BY_SIDE = 32  # rows that run down memory
_GROUPS_PER_UNIT = 4
_LEAST_STEPS_TO_SPLIT = 8
_TOTALS = 2  # the slot of the scratch


class ScanFields(NamedTuple):
    """The fields that `SweepFields` also has mean the same here."""

    member_shift: Any
    team_shift: Any
    interleaved: Any
    bands: Any
    parts: Any
    part_length: Any
    totals_only: Any = 0


@dataclass(frozen=True)
class ScanKernel(Kernel):
    block: Block
    dtype: DType
    reduction: Reduction
    lanes: int
    threads: int

    @property
    def needs(self) -> Needs:
        return Needs(self.threads, self.block.size(()), local_bytes=self.threads * WORD)

    def emit(self, gpu: GpuTarget) -> None:
        arguments, dtype, lanes, op = (
            Arguments(gpu, self.block),
            self.dtype,
            self.lanes,
            self.reduction.combine,
        )
        fields, combine = ScanFields(*arguments.fields()), functools.partial(gpu.combine, op)
        shifts = cast(fields.member_shift, INT32), cast(fields.team_shift, INT32)
        team, place, member = join_team(gpu, *shifts, fields.interleaved != 0)
        member, members = cast(member, INT64), constant(1) << fields.member_shift
        part, band = split(gpu.group(), fields.bands)
        index = (band << fields.team_shift) + cast(place, INT64)
        outer, row = split(index, arguments.size(ROWS))
        addresses, excess = arguments.locate(outer, (OUT, SOURCE))
        out, source = (arguments.matrix(slot, address) for slot, address in addresses.items())
        first, totals = part * fields.part_length, arguments.address(_TOTALS) + index * fields.parts * WORD
        end = minimum(first + fields.part_length, arguments.size(COLUMNS))
        start, is_real = constant(neutral(self.reduction, dtype), dtype), excess == 0
        total = Variable(start)

        def steps() -> Iterator[tuple[Runs, Value, list[Value]]]:
            """The whole group takes each, so that it can meet at barriers."""
            for corner in loop(first, end, members * lanes):
                column = corner + member * lanes
                count = select(is_real, cast(minimum(end - column, lanes), INT32), 0)
                run, cells = Runs([row], column, count, lanes), [Variable(start) for _ in range(lanes)]
                with when(count > 0):
                    found = from_words(run.load(source, dtype), dtype)
                    assign(cells, [select(count > lane, x, start) for lane, x in enumerate(found)])
                yield run, count > 0, [*itertools.accumulate([x.value for x in cells], combine)]

        def add_own() -> None:
            for _, _, within in steps():
                total.value = combine(total.value, within[-1])

        def add_earlier() -> None:
            for earlier in loop(member, select(is_real, part, 0), members):
                total.value = combine(total.value, load_element(totals + earlier * WORD, dtype))

        def leave_total() -> None:
            with when(is_real & (member == 0)):
                store_element(totals + part * WORD, total.value)

        def write() -> None:
            for run, has_elements, within in steps():
                before, whole = team.scan(op, within[-1], start)
                before, total.value = combine(total.value, before), combine(total.value, whole)
                with when(has_elements):
                    run.store(
                        out, to_words([combine(before, x) for x in within]), dtype, [constant(True, BOOL)]
                    )

        with when(fields.parts > 1):
            branch(fields.totals_only != 0, add_own, add_earlier)
            total.value = team.reduce(op, total.value)
        branch(fields.totals_only != 0, leave_total, write)


def kernel_for(problem: Scan, limits: DeviceLimits) -> ScanKernel:
    block = Block(_TOTALS + 1, len(ScanFields._fields), max(USUAL_AXES, len(problem.shape)))
    dtype, threads = problem.dtypes[OUT], min(_THREADS, limits.threads, limits.local_bytes // WORD)
    lanes = _RUN_BYTES // (1 + limits.is_lean) // dtype.itemsize
    return ScanKernel(block, dtype, problem.reduction, lanes, floor_power_of_two(threads))


def arrange(problem: Scan, kernel: ScanKernel, limits: DeviceLimits) -> ScanFields:
    (*outer, n), (*_, down, along) = problem.shape, problem.strides[OUT]
    count, groups, interleaved = math.prod(outer), _GROUPS_PER_UNIT * limits.units, 0 < abs(down) < abs(along)
    teams = 1
    if interleaved:
        teams = max(min(_SIDE_BY_SIDE, ceil_power_of_two(count)), floor_power_of_two(count // groups))
    members = min(ceil_power_of_two(ceil_div(n, kernel.lanes)), max(kernel.threads // teams, 1))
    teams, step = kernel.threads // members, members * kernel.lanes
    bands, steps = ceil_div(count, teams), ceil_div(n, step)
    parts = greatest(least(groups // bands, steps // 2), 1) if steps >= _LEAST_STEPS_TO_SPLIT else 1
    length = round_up(ceil_div(n, parts), step)
    shifts = members.bit_length() - 1, teams.bit_length() - 1
    return ScanFields(*shifts, interleaved, bands, ceil_div(n, length), length)


def prepare_all(machine: Machine, problem: Problem) -> None:
    if isinstance(problem, Scan):
        machine.load(kernel_for(problem, machine.limits))


def prepare(machine: Machine, problem: Problem) -> Launch | None:
    if not isinstance(problem, Scan):
        return None
    kernel = kernel_for(problem, machine.limits)
    fields, strides = arrange(problem, kernel, machine.limits), (*problem.strides, (0,) * len(problem.shape))
    is_split, grid = fields.parts > 1, Grid(fields.bands * fields.parts)
    commands = [
        command(
            machine.load(kernel),
            grid,
            *slots(_TOTALS),
            SCRATCH if is_split else Place(OUT),
            kernel.block.encode(fields._replace(totals_only=totals_only), problem.shape, strides),
        )
        for totals_only in ((1, 0) if is_split else (0,))
    ]
    name = f"{machine.device} scan, {1 << fields.member_shift} threads each"
    totals = math.prod(problem.shape[:-1]) * fields.parts * is_split
    return Launch(name + f", in {fields.parts} parts" * is_split, commands, totals * WORD)
