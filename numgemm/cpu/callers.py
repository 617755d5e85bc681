"""Serves `matmul` to compiled callers, with no Python on the way once a kind of call has been seen.

A caller asks `state_for` once, and then calls the address in the state's first word with the
state, some `jitted.Stack`s and the place of a status. The stacks are those of out, a, b, bias, a_scale,
b_scale and out_scale, as far as the last that it has. Callers are cached on disk across releases, so that
much must never change.

Calls that take one route through one layout share a job, which fits any sizes. Python makes it
when it is first needed.
"""

from __future__ import annotations

import ctypes
import functools
import struct
from dataclasses import dataclass
from typing import NamedTuple

from numgemm.codegen.control import Variable, loop, store, when
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, constant, select
from numgemm.core.dtypes import INT64, DType
from numgemm.core.problems import OUT, A, B, Product
from numgemm.core.script import Binding
from numgemm.core.strides import dense as dense_strides
from numgemm.cpu.machine import isa, native, tuning
from numgemm.cpu.machine.native import Piece, call, stack
from numgemm.cpu.planning import products, routes
from numgemm.cpu.planning.routes import CpuRoute, RouteBounds
from numgemm.cpu.runtime import threads
from numgemm.cpu.runtime.job import (
    BATCH,
    COLUMNS,
    PROLOGUE_BYTES,
    ROWS,
    WHOLE,
    WORD,
    BoundCommand,
    Command,
    Job,
    Words,
    job_words,
    stack_words,
)
from numgemm.cpu.runtime.scheduler import run_job
from numgemm.cpu.statuses import DONE, FAILED, TOO_DEEP
from numgemm.lowering import product
from numgemm.lowering.operands import Operand
from numgemm.lowering.product_request import Factor, Request
from numgemm.lowering.program import Inputs, Work
from numgemm.lowering.results import lower
from numgemm.lowering.stages import Stage

_STACK_WORDS = 8

# The words of a state. The jobs follow, at the index of their kind.
_DISPATCH, _LEARN, _NUMBERS, _GREATEST_K, _REFUSES_DEEPER, _BOUNDS = range(6)
_JOBS = _BOUNDS + len(RouteBounds._fields)

# The bits of a kind: which axes of out, a and b are dense, whether K is past the greatest, and the rule.
_DEEP, _RULE, _KINDS = 6, 7, 1 << 10

_LARGE = 2**20

_Learner = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.POINTER(ctypes.c_int64))


class Signature(NamedTuple):
    """What is known of a call when its caller compiles."""

    out: DType | None
    inputs: tuple[DType | None, ...]  # in the order of their stacks
    stages: tuple[Stage, ...] = ()


def _lower(signature: Signature, k: int) -> tuple[Product, Work]:
    """A scalar is an array whose strides are 0, so the only numbers are the post-ops' own."""
    shapes = (2, k), (k, 2), (2, 2), (2, 1), (1, 2), (2, 2)
    operands = [
        None if dtype is None else Operand(place, dtype) for place, dtype in enumerate(signature.inputs)
    ]
    a, b, bias, a_scale, b_scale, out_scale = operands
    assert a is not None and b is not None
    strides = tuple(
        dense_strides(shape, (x or a).dtype.itemsize) for shape, x in zip(shapes, operands, strict=True)
    )
    request = Request(
        Factor(a, a_scale), Factor(b, b_scale), bias, signature.stages, out_scale, dtype=signature.out
    )
    (work,) = lower(product.lower, request, Inputs(shapes, strides)).work
    assert isinstance(work.problem, Product)
    return work.problem, work


def result_type(signature: Signature) -> DType:
    return _lower(signature, 2)[0].dtypes[OUT]


_kept: list[object] = []  # what native code holds the addresses of


def _keep(content: bytes) -> int:
    _kept.append(buffer := ctypes.create_string_buffer(content))
    return ctypes.addressof(buffer)


@functools.cache
def state_for(signature: Signature) -> int:
    (problem, (_, operands, packer)), (deep, _) = _lower(signature, 2), _lower(signature, 2**33)
    greatest = 0
    for bit in reversed(range(62)):
        if _lower(signature, greatest | 1 << bit)[0].accumulator == problem.accumulator:
            greatest |= 1 << bit
    _kept.append(learner := _Learner(functools.partial(_learn, problem, deep)))
    dispatch = Dispatch(isa.PORTABLE, (OUT, *(1 + x.place for x in operands[1:])))
    learn, refuses_deeper = (
        ctypes.cast(learner, ctypes.c_void_p).value,
        deep.dtypes[OUT] != problem.dtypes[OUT],
    )
    words = native.address(dispatch), learn, _keep(packer([])), greatest, refuses_deeper
    return _keep(struct.pack(f"={_JOBS}q{_KINDS * WORD}x", *words, *_planner(problem).bounds))


def _planner(problem: Product) -> products.Planner:
    return products.planner_for(isa.current(), tuning.current(), problem)


def _learn(shallow: Product, deep: Product, kind: int, place: ctypes._Pointer[ctypes.c_int64]) -> None:
    problem = deep if kind >> _DEEP & 1 else shallow
    planner, (route, is_swapped) = _planner(problem), routes.OUTCOMES[kind >> _RULE]
    bounds = planner.bounds
    few = {CpuRoute.INNER: bounds.inner_rows, CpuRoute.STREAM: bounds.stream_rows}.get(route, _LARGE)
    m, n = (_LARGE, few) if is_swapped else (few, _LARGE)
    strides = tuple(
        tuple(dtype.itemsize if kind >> (2 * slot + axis) & 1 else _LARGE for axis in (0, 1))
        for slot, dtype in enumerate(problem.dtypes)
    )
    example = problem._replace(m=m, n=n, k=_LARGE, strides=strides)
    (only,) = planner.plan(example, route, is_swapped, any_size=True).divide(1)
    only.header.task_items, only.strides = WHOLE, [(0, 0)] * len(strides)  # each call has axes of its own
    bound = BoundCommand(
        Command("", lambda _: [only], 0, False), [Binding(i, 0) for i in range(len(strides))], 0
    )
    words = job_words([bound], 0, 1, threads.worker())
    place[0] = _keep(struct.pack(f"={len(words)}q", *words))


@dataclass(frozen=True)
class Dispatch(Piece):
    places: tuple[int, ...]  # of each slot, among the stacks

    def emit(self, state_address: Value, stacks: Value, status: Value) -> None:
        state, x = (
            Words(state_address),
            [Words(stacks + place * _STACK_WORDS * WORD) for place in self.places],
        )
        items, m, n, k = x[OUT][1], x[OUT][2], x[OUT][3], x[A][3]
        strides = [[operand[4 + axis] for axis in range(3)] for operand in x]
        # A batch that shares one b is more rows of one product.
        folds, others = strides[B][0] == 0, [slot for slot in range(len(x)) if slot != B]
        for slot in others:
            folds &= (m == 1) | (strides[slot][0] == m * strides[slot][1])
        for slot in others:
            strides[slot][1] = select(folds & (m == 1), *strides[slot][:2])
        items, m = select(folds, 1, items), select(folds, items * m, m)

        dense = [
            [(strides[slot][1 + axis] == x[slot][7]) | (size == 1) for axis, size in enumerate(sizes)]
            for slot, sizes in enumerate([(m, n), (m, k), (k, n)])
        ]
        bounds = [state[i] for i in range(_BOUNDS, _JOBS)]
        rule, is_deep, is_swapped = constant(0), k > state[_GREATEST_K], constant(0)
        for index, holds in reversed([*enumerate(routes.conditions(m, n, k, dense[A], dense[B], bounds))]):
            rule = select(holds, index, rule)
            is_swapped = select(holds, int(routes.OUTCOMES[index][1]), is_swapped)
        kind = rule << _RULE
        for bit, flag in enumerate([*dense[OUT], *dense[A], *dense[B], is_deep]):
            kind |= cast(flag, INT64) << bit

        result = Variable(select(is_deep & (state[_REFUSES_DEEPER] != 0), TOO_DEEP, DONE))
        with when((result.value == DONE) & (items * m * n > 0)):
            with when(state[_JOBS + kind] == 0, likely=False):
                call(state[_LEARN], kind, state_address + (_JOBS + kind) * WORD)
            result.value = constant(FAILED)
            with when(state[_JOBS + kind] != 0):
                job = _fill_job(state[_JOBS + kind], (items, m, n), k, strides, is_swapped != 0)
                addresses = Words(stack((len(x) + 1) * WORD))
                for slot, operand in enumerate(x):
                    addresses[slot + 1] = operand[0]
                ran = run_job(job, addresses, state[_NUMBERS], *[constant(0)] * 3)
                result.value = select(ran, DONE, FAILED)
        store(status, result.value)


def _fill_job(
    learnt: Value, sizes: tuple[Value, Value, Value], k: Value, strides: list[list[Value]], is_swapped: Value
) -> Value:
    count = (PROLOGUE_BYTES + Job(learnt + PROLOGUE_BYTES).axes_offset) // WORD + 5 * len(strides) + 3
    copy = stack_words(count)
    for word in loop(0, count):
        copy[word] = Words(learnt)[word]
    job = Job(copy.address + PROLOGUE_BYTES)
    job.set("k", k)
    batch, rows, columns = ([size, *(s[axis] for s in strides)] for axis, size in enumerate(sizes))
    for axis, plain, swapped in ((COLUMNS, columns, rows), (ROWS, rows, columns), (BATCH, batch, batch)):
        words = job.axis(axis)
        for index in range(len(strides) + 1):
            words[index] = select(is_swapped, swapped[index], plain[index])
    return copy.address
