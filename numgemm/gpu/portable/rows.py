"""The family of formulas over rows: it shares the rows among threads. One kernel serves most shapes."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from numgemm.core.dtypes import BY_NAME
from numgemm.core.formula import loaded_slots
from numgemm.core.problems import OUT, Problem, Rows
from numgemm.core.strides import ceil_div, round_up
from numgemm.core.sweeps import Sweeps
from numgemm.gpu.common.arguments import USUAL_AXES, Block
from numgemm.gpu.common.commands import SCRATCH, Grid, Launch, Place, command, slots
from numgemm.gpu.common.family import Machine, ceil_power_of_two, floor_power_of_two
from numgemm.gpu.common.kernel import WORD, DeviceLimits
from numgemm.gpu.common.runs import VECTOR_BYTES, lies_in_vectors
from numgemm.gpu.portable.sweeps import SweepFields, SweepKernel

_GROUP = 128  # threads, unless a team needs more
_HELD_RUNS = 4  # of one array, in a thread's registers: float32 softmax gave 1.0, and 0.85 with two
_CACHED_STEPS = 4  # through one array that is not held: with more, the rows leave the first-level cache
_PART_STEPS = 2  # at least
_LEAST_RUNS = 2  # that a team reads side by side
_SIDE_BY_SIDE, _LEAST_SIDE_BY_SIDE = 32, 4  # rows that run down memory
_MOST_STEPS = 256  # bounds a sum's error, and keeps a part's columns within 32 bits
_LEAST_STEPS_TO_SPLIT = 8  # each sweep of a split row costs a launch
_SECTOR_BYTES = 32
_MIXED_SIDE = 16  # rows of a group, and threads of each
_MANY_ROWS, _MANY_NARROW = 2**18, 10**7  # rows, or else elements, from which rows go abreast
_ABREAST_RUNS, _ABREAST_THREADS, _ABREAST_TEAMS = 4, 512, 8
_FULL_UNIT = 1024  # threads
# Past these many steps, more lanes would spill or only take longer to compile.
_SHORT_FORMULA, _LONG_FORMULA = 48, 100


def _reduces_one_array(sweeps: Sweeps) -> bool:
    return sum(sweeps.formula[term].op == "load" for term in sweeps.needed(sweeps.terms("reduce"))) == 1


def _wanted_steps(sweeps: Sweeps, kernel: SweepKernel) -> int:
    """That a thread takes through a row, while there are threads to add."""
    if not sweeps.reductions:
        return _PART_STEPS
    return _CACHED_STEPS if _reduces_one_array(sweeps) and kernel.runs < _HELD_RUNS else 1


def kernel_for(problem: Rows, limits: DeviceLimits) -> SweepKernel:
    block = Block(len(problem.dtypes) + 1, len(SweepFields._fields), max(USUAL_AXES, len(problem.shape)))
    formula, sweeps = problem.formula, Sweeps(problem.formula)
    moved = [formula[term] for term in sweeps.terms("load") + sweeps.element_writes]
    sizes = [BY_NAME[step.dtype].itemsize for step in moved] or [WORD]
    lanes = 2 if len(formula) > _LONG_FORMULA else min(VECTOR_BYTES // max(sizes), 8)
    is_light = len(formula) <= _SHORT_FORMULA and sum(sizes) * lanes <= 4 * VECTOR_BYTES
    is_light &= all(step.op != "library" and step.dtype != "float64" for step in formula)
    lanes, runs, threads = (lanes, 2, 1024) if is_light else (lanes, 1, 256)
    if is_light and _reduces_one_array(sweeps) and lanes * len(sweeps.terms("load")) <= 16:  # or it spills
        runs = _HELD_RUNS
    if limits.is_lean:  # more would spill
        runs = min(runs, 2, 8 // lanes)
    if not limits.is_gpu:  # a processor's compiler makes vectors of neighbouring threads
        lanes, runs, threads = 1, 1, 64
    threads = floor_power_of_two(min(threads, limits.threads, limits.local_bytes // WORD))
    return SweepKernel(block, formula, lanes, runs, threads)


def _abreast(problem: Rows, kernel: SweepKernel, limits: DeviceLimits) -> SweepKernel | None:
    """The kernel that takes several rows in each thread, if the formula is light and only reduces."""
    sweeps = Sweeps(problem.formula)
    has_registers = kernel.runs > 1 and not limits.is_lean and len(sweeps.terms("reduce")) <= 2
    if not (has_registers and sweeps.reductions) or sweeps.element_writes:
        return None
    threads = min(kernel.threads, _ABREAST_THREADS)
    return replace(kernel, runs=_ABREAST_RUNS, threads=threads, abreast=kernel.lanes)


def _gains_abreast(problem: Rows, lanes: int) -> bool:
    """One narrow element a thread keeps too few bytes in flight, and very many rows need fewer threads."""
    inputs, (*outer, n) = loaded_slots(problem.formula), problem.shape
    count, strides = math.prod(outer), {slot: problem.strides[slot] for slot in inputs}
    is_narrow = any([x.itemsize < 4 for x in inputs.values()])
    return (
        (count >= _MANY_ROWS or (is_narrow and count * n >= _MANY_NARROW))
        and outer[-1] % lanes == 0
        and any([x[-2] and x[-1] for x in strides.values()])
        and all([lies_in_vectors(inputs[slot], lanes, x[-1], *x[:-1]) for slot, x in strides.items()])
    )


def _leader(problem: Rows, sweeps: Sweeps) -> int:
    """The slot whose memory the threads follow. Inputs come first, since each sweep reads them."""
    written: list[Any] = [problem.formula[term].detail for term in sweeps.element_writes]
    slots = [*loaded_slots(problem.formula), *written]
    return min(slots, key=lambda slot: problem.strides[slot].count(0), default=0)


def _scatters(problem: Rows, interleaved: bool) -> bool:
    """Whether neighbouring threads read some array far apart. Steps are then so slow that splits repay."""
    strides = [problem.strides[slot][-1 - interleaved] for slot in loaded_slots(problem.formula)]
    return any(abs(stride) >= _SECTOR_BYTES for stride in strides)


def arrange(problem: Rows, kernel: SweepKernel, limits: DeviceLimits, is_mixed: bool = False) -> SweepFields:
    """If it `is_mixed`, a group reads some arrays in runs along its rows, and others across them."""
    sweeps, (*outer, n) = Sweeps(problem.formula), problem.shape
    outer[-1] //= kernel.abreast
    slot, count, step = _leader(problem, sweeps), math.prod(outer), kernel.step
    *between, along = problem.strides[slot]
    size, group = problem.dtypes[slot].itemsize, min(_GROUP, kernel.threads)
    widest, full = (_SIDE_BY_SIDE, _FULL_UNIT) if kernel.abreast == 1 else (_ABREAST_TEAMS, _ABREAST_THREADS)
    resident = limits.units * full
    interleaved = kernel.abreast > 1 or 0 < abs(between[-1]) < abs(along)
    spread = along != size or any(stride % (size * kernel.lanes) for stride in between)
    neighbours = max(outer[-1], min(count, _LEAST_SIDE_BY_SIDE)) if interleaved else 1
    teams = min(widest, ceil_power_of_two(neighbours), group)
    members = ceil_power_of_two(ceil_div(n, step * _wanted_steps(sweeps, kernel)))
    if not interleaved:
        members = max(members, min(ceil_power_of_two(ceil_div(n, kernel.lanes)), _LEAST_RUNS))
    else:  # Short columns are quicker with few threads each, as long as those fill the device.
        threads = resident * (1 + bool(sweeps.element_writes))
        members = min(members, ceil_power_of_two(ceil_div(threads, count)))
    members = min(members, (kernel.threads if sweeps.reductions else group) // teams)
    if is_mixed:
        interleaved, spread, teams = True, False, min(_MIXED_SIDE, group)
        members = min(ceil_power_of_two(ceil_div(n, step)), _MIXED_SIDE, kernel.threads // teams)
    teams = max(teams, group // members)
    bands, steps = ceil_div(count, teams), ceil_div(n, members * step)
    parts, room = ceil_div(steps, _MOST_STEPS), resident // (bands * teams * members)
    if not sweeps.reductions:
        parts = ceil_div(steps, _PART_STEPS) if sweeps.element_writes else 1
    elif room > 1 and (steps >= _LEAST_STEPS_TO_SPLIT or _scatters(problem, interleaved)):
        parts = max(parts, min(room, steps))
    length = round_up(ceil_div(max(n, 1), max(parts, 1)), members * step)
    shifts = members.bit_length() - 1, teams.bit_length() - 1
    return SweepFields(*shifts, interleaved, spread, bands, ceil_div(max(n, 1), length), length)


def _stages(sweeps: Sweeps, parts: int) -> list[tuple[int, int]]:
    """The first and last of each launch. Only a launch's end makes one group wait for another."""
    count = len(sweeps.reductions)
    if parts == 1:
        return [(0, count + 1)]
    launches = [(stage, stage) for stage in range(count)]
    if sweeps.row_writes and sweeps.terms("load_row"):  # a result may replace what other parts read
        return launches + [(count, count)] * bool(sweeps.element_writes) + [(count + 1, count + 1)]
    return [*launches, (count, count + 1)]


def prepare_all(machine: Machine, problem: Problem) -> None:
    if isinstance(problem, Rows):
        machine.load(kernel := kernel_for(problem, machine.limits))
        if abreast := _abreast(problem, kernel, machine.limits):
            machine.load(abreast)


def prepare(machine: Machine, problem: Problem) -> Launch | None:
    return launch(machine, problem) if isinstance(problem, Rows) else None


def launch(machine: Machine, problem: Rows, is_mixed: bool = False) -> Launch:
    kernel, sweeps = kernel_for(problem, machine.limits), Sweeps(problem.formula)
    if (abreast := _abreast(problem, kernel, machine.limits)) and _gains_abreast(problem, kernel.lanes):
        kernel = abreast
    fields = arrange(problem, kernel, machine.limits, is_mixed)
    strides = *problem.strides, (0,) * len(problem.shape)
    threads, loaded, commands = 1 << (fields.member_shift + fields.team_shift), machine.load(kernel), []
    totals = math.prod(problem.shape[:-1]) * fields.parts * len(sweeps.terms("reduce")) * (fields.parts > 1)
    places = *slots(kernel.block.slots - 1), SCRATCH if totals else Place(OUT)
    name = f"{machine.device} rows, {1 << fields.member_shift} threads each"
    name += f", {kernel.abreast} abreast" * (kernel.abreast > 1)
    name += f", in {fields.parts} parts" * (fields.parts > 1)
    for first, last in _stages(sweeps, fields.parts):
        is_wide = first < len(sweeps.reductions) + bool(sweeps.element_writes)
        grid = Grid(
            fields.bands * (fields.parts if is_wide else 1), local_bytes=threads * WORD, threads=threads
        )
        fixed = kernel.block.encode(
            fields._replace(first_stage=first, last_stage=last), problem.shape, strides
        )
        commands.append(command(loaded, grid, *places, fixed))
    return Launch(name, commands, totals * WORD)
