"""The costs of launches, barriers and new sizes, which no public call shows apart from its work."""

import statistics
import timeit
from functools import partial

import numpy as np

import numgemm as ng
from benchmarks.cases.cpu.overhead import least_seconds
from benchmarks.harness.case import Probe
from benchmarks.parts.data import random
from numgemm.core.cache import forgetters
from numgemm.cpu.machine import tuning
from numgemm.cpu.sites import NUMPY
from numgemm.lowering import elementwise
from numgemm.lowering.executable import executable
from numgemm.lowering.operands import Operand
from numgemm.lowering.program import Inputs, Program


def _copies(program: Program, request: tuple[int, Operand, Operand]) -> None:
    for _ in range(request[0]):
        elementwise.copy(program, *request[1:])


def further_launch(threads: int) -> float:
    """What each more small pass adds to a program. On several threads, that is mostly the barrier."""
    arrays = [np.ones((threads, 32), np.float32)[:, :16] for _ in range(2)]
    inputs = Inputs(tuple(x.shape for x in arrays), tuple(x.strides for x in arrays))
    operands = [Operand(place, x.dtype) for place, x in enumerate(arrays)]
    with tuning.forced(tuning.current().but(parallel_cycles=0) if threads > 1 else tuning.current()):
        short, long = (executable(NUMPY, _copies, (count, *operands), inputs) for count in (1, 101))
        return (
            least_seconds(partial(long.run, arrays, [])) - least_seconds(partial(short.run, arrays, []))
        ) / 100


def launch_seconds() -> float:
    """A whole call that is as small as a parallel one can be made, less the same call on one thread."""
    x = np.ones((ng.get_num_threads(), 32), np.float32)[:, :16]
    with tuning.forced(tuning.current().but(parallel_cycles=0)):
        call = partial(ng.binary, "add", x, x, out=np.empty(x.shape, np.float32))
        parallel = min(timeit.repeat(call, number=1000, repeat=20))
    return (parallel - min(timeit.repeat(call, number=1000, repeat=20))) / 1000


def new_size_seconds() -> float:
    """What the first call on each length of a growing cache takes beyond the second."""
    q, cache = random((8, 1, 32), "float32"), random((2, 400, 32), "float32")
    calls = [partial(ng.attention, q, cache[:, :n], cache[:, :n], causal=True) for n in range(2, 400)]
    for forget in forgetters:
        forget()
    return statistics.median(timeit.timeit(call, number=1) - timeit.timeit(call, number=1) for call in calls)


CASES = [
    Probe("overhead", "a further launch of a program", partial(further_launch, 1), "seconds", 0.3e-6),
    Probe(
        "overhead",
        "a barrier between its passes",
        lambda: further_launch(ng.get_num_threads()),
        "seconds",
        2e-6,
    ),
    Probe("neighbours", "a parallel launch", launch_seconds, "seconds", 5e-6),
    Probe("attention", "a new size", new_size_seconds, "seconds", 15e-6),
]
