"""Plans a `Gather`, and turns an index that it found out of range into an error."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from numgemm.core.problems import INDICES, SOURCE, Gather
from numgemm.core.script import Replay
from numgemm.cpu.kernels.gathers import IS_SIGNED, PICKS_A_MATRIX, GatherRecord, GatherTask
from numgemm.cpu.machine import native
from numgemm.cpu.machine.isa import InstructionSet
from numgemm.cpu.machine.tuning import Tuning
from numgemm.cpu.planning.elementwise import cut_into_tasks
from numgemm.cpu.runtime.job import WHOLE, Command, Header, Pass

_LOOK_UP_CYCLES = 3


def prepare(isa: InstructionSet, tuning: Tuning, problem: Gather) -> Command:
    shape, dtypes, strides = problem[:3]
    task = native.address(
        GatherTask(isa.unit, dtypes[SOURCE], dtypes[INDICES], problem.compact, problem.scatters)
    )
    record, count, size = GatherRecord(**problem.spacing._asdict()), math.prod(shape), dtypes[SOURCE].itemsize
    cycles = count * _LOOK_UP_CYCLES
    if problem.compact:
        cycles = count * problem.compact.length
    elif strides[INDICES][-1] == 0 and strides[SOURCE][-1] == size:
        cycles = cycles // shape[-1] + count * size // 12

    def divide(threads: int) -> list[Pass]:
        header = Header(task=task, threads=threads, task_items=WHOLE)
        cut_into_tasks(header, shape, cycles)
        return [Pass(header, record, shape, (*strides, (0,) * len(shape)))]

    return Command(f"cpu {isa.name} gather", divide, cycles, cycles >= tuning.pace.parallel_cycles)


def checking(replay: Replay, place: int) -> Replay:
    """Gives each run the array for its fault, at `place`, which is past all that the script reads, or 0."""

    def run(arrays: list[Any], numbers: bytes) -> None:
        arrays.insert(place, fault := np.zeros(3, np.int64))  # A model's list is too long to copy.
        replay(arrays, numbers)
        del arrays[place]
        if fault[0]:
            kind, index, length = fault.tolist()
            index = index if kind & IS_SIGNED else index % 2**64
            if kind & PICKS_A_MATRIX:
                raise ValueError(f"index holds {index}, but b's matrices are numbered from 0 to {length - 1}")
            raise IndexError(f"index {index} is out of range for an axis of size {length}")

    return run if place else replay
