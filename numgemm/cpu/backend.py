"""The CPU back end's door: what the host's sites call."""

from __future__ import annotations

import functools
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from numgemm.core.arrays import HostArray
from numgemm.core.compact import COMPACT, Compact
from numgemm.core.dtypes import FLOATS, HALVES
from numgemm.core.formula import loaded_slots
from numgemm.core.problems import (
    OUT,
    A,
    Attention,
    B,
    Convolution,
    Elementwise,
    Gather,
    Indexed,
    Problem,
    Product,
    Rows,
    Scan,
    Selection,
)
from numgemm.core.script import Binding, Replay, Script, Template, planned_once
from numgemm.core.strides import Strides
from numgemm.cpu.machine import isa, tuning
from numgemm.cpu.planning import (
    attention,
    convolutions,
    elementwise,
    gathers,
    panels,
    picks,
    products,
    scans,
    selections,
    sweeps,
    wavefronts,
)
from numgemm.cpu.planning.panels import Panels
from numgemm.cpu.runtime import thread_count, threads
from numgemm.cpu.runtime.job import BoundCommand, Command, job_words

unpack = panels.unpack

_PLANNERS: dict[type, Callable[..., Command]] = {
    Attention: attention.prepare,
    Convolution: convolutions.prepare,
    Elementwise: elementwise.prepare,
    Indexed: picks.prepare,
    Gather: gathers.prepare,
    Product: products.prepare,
    Rows: sweeps.prepare,
    Scan: scans.prepare,
    Selection: selections.prepare,
}

_MAY_FAULT = Gather, Indexed


def prepare(problem: Problem) -> Command:
    return _PLANNERS[type(problem)](isa.current(), tuning.current(), problem)


def _fault_place(script: Script) -> int:
    """The index of the extra array where problems note an index out of range, or 0 if none can."""
    if not any([type(x.problem) in _MAY_FAULT for x in script.steps]):
        return 0
    return 1 + max([0, *(binding.array for x in script.steps for binding in x.bindings)])


def _planned(script: Script) -> list[BoundCommand]:
    plan, fault = planned_once(prepare, script), Binding(_fault_place(script), 0)
    return [
        BoundCommand(
            plan(problem), (*bindings, fault) if type(problem) in _MAY_FAULT else bindings, numbers.start
        )
        for problem, bindings, numbers in script.steps
    ]


def _job(commands: Sequence[BoundCommand], arena_bytes: int, count: int) -> bytes:
    words = job_words(commands, arena_bytes, count, threads.worker())
    return struct.pack(f"={len(words)}q", *words)


def _for_threads(script: Script, count: int) -> Script:
    return wavefronts.interleaved(script, count * tuning.current().pace.wavefront_bytes)


def _job_for(script: Script, commands: Sequence[BoundCommand] | None, count: int) -> bytes:
    """The `commands` are the script's, if it has been planned."""
    own = _for_threads(script, count)
    return _job(commands if commands and own is script else _planned(own), script.arena_bytes, count)


def compile_script(script: Script, on_tensors: bool) -> Replay:
    commands = _planned(script)
    if any([bound.command.is_parallel for bound in commands]):
        replay = threads.parallel(functools.partial(_job_for, script, commands), on_tensors)
    else:
        replay = threads.serial(_job(commands, script.arena_bytes, 1))
    return gathers.checking(replay, _fault_place(script))


def template(script: Script, on_tensors: bool) -> Template:
    count = thread_count.for_this_call(on_tensors)
    commands = _planned(_for_threads(script, count))
    words = job_words(commands, script.arena_bytes, count, threads.worker())
    fault_place = _fault_place(script)
    if not any([bound.command.is_parallel for bound in commands]):
        return Template(words, lambda job, _: gathers.checking(threads.serial(job), fault_place))

    def revive(job: bytes, its_script: Callable[[], Script]) -> Replay:
        def job_for(now: int) -> bytes:
            return job if now == count else _job_for(its_script(), None, now)

        return gathers.checking(threads.parallel(job_for, on_tensors), fault_place)

    return Template(words, revive)


def pack(b: HostArray, group_size: int | None, on_tensors: bool) -> tuple[HostArray, Panels]:
    def run(command: Command, arrays: list[Any]) -> None:
        bound = BoundCommand(command, [Binding(slot, 0) for slot in range(len(arrays))], 0)
        job = functools.partial(_job, [bound], 0)
        (threads.parallel(job, on_tensors) if command.is_parallel else threads.serial(job(1)))(arrays, b"")

    return panels.pack(isa.current(), b, group_size, run)


def compact_layout(form: Compact, k: int) -> Panels:
    return panels.compact_layout(isa.current(), form, k)


def prepare_all(problem: Problem) -> None:
    threads.compile_runtime()
    if isinstance(problem, Selection):
        for example in _examples(problem.product):
            prepare(problem._replace(product=example._replace(symmetric=False)))
    if isinstance(problem, Convolution):
        convolutions.prepare_all(isa.current(), tuning.current(), problem)
    if isinstance(problem, Indexed):  # Only the number of rows changes its kernels.
        for m in (1, 2**12):
            prepare(problem._replace(product=problem.product._replace(m=m)))
    if not isinstance(problem, Product):
        prepare(problem)
        if isinstance(problem, Elementwise):
            elementwise.compile_for_any_size(isa.current(), problem)
        return
    products.planner_for(isa.current(), tuning.current(), problem).compile_direct()
    for example in _examples(problem):
        products.prepare(isa.current(), tuning.current(), example, any_size=True)


def _compact_forms(problem: Product) -> list[Compact]:
    """The compact formats whose types and groups match those of the problem's `b`."""
    loaded = problem.b_decode.slots | loaded_slots(problem.group_sum)
    own = problem.dtypes[B], problem.group_size, [dtype for dtype in loaded.values() if dtype in FLOATS]
    return [x for x in COMPACT.values() if (x.dtype, x.group_size, [x.term_type] * x.terms) == own]


def _examples(problem: Product) -> Iterator[Product]:
    """Products of the same types and formulas that take every route, from every layout."""
    a, b = problem.dtypes[A], problem.dtypes[B]
    may_be_symmetric = a == b and len(problem.dtypes) == B + 1
    for m, n, k in (
        (2, 2, 2),
        (1, 1, 256),
        (2, 256, 256),
        (256, 2, 256),
        (32, 256, 256),
        (64, 256, 256),
        (256, 256, 16),
        (512, 512, 256),
    ):
        packed = panels.choose_layout(
            isa.current(), (k, n), b, problem.group_size if problem.group_sum else None
        )[0]
        compact = [compact_layout(form, k) for form in _compact_forms(problem) if k % form.length == 0]
        for a_order, b_order, layout in itertools.product((1, -1), (1, -1), (None, packed, *compact)):
            # No column of the result is next to another, so it needs the epilogue.
            strides: list[Strides] = [(2**20, 2**10)] * len(problem.dtypes)
            strides[A], strides[B] = (2**20, a.itemsize)[::a_order], (2**20, b.itemsize)[::b_order]
            sizes = problem._replace(batch=(), m=m, n=n, k=k, strides=tuple(strides))
            yield sizes._replace(b_layout=layout, symmetric=may_be_symmetric and m == n and not layout)
            if problem.dtypes[OUT] in HALVES:  # whose kernels may round for themselves
                strides[OUT] = (2**20, 2)
                yield sizes._replace(b_layout=layout, strides=tuple(strides))
