"""Serves `matmul` to compiled callers, with no Python on the way once a kind of call has been seen.

A caller asks `state_for` once, and then calls the address in the state's first word with the
state, four `jitted.Stack`s (out, a, b, bias) and the place of a status. Callers are cached on
disk across releases, so that much must never change.

Calls that take one route through one layout share a job, which fits any sizes. Python makes it
when it is first needed.
"""

from __future__ import annotations

import ctypes
import functools
import struct
from dataclasses import dataclass

import numpy as np

from numgemm.codegen.control import Variable, load, loop, store, when
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, constant, select
from numgemm.core.dtypes import BY_NAME, INT64, UINT8, DType
from numgemm.core.problems import OUT, A, B, Product
from numgemm.core.strides import dense as dense_strides
from numgemm.cpu.machine import isa, native, tuning
from numgemm.cpu.machine.native import Piece, call, stack
from numgemm.cpu.machine.vectors import LINE
from numgemm.cpu.planning import products, routes
from numgemm.cpu.planning.routes import CpuRoute, RouteBounds
from numgemm.cpu.runtime import threads
from numgemm.cpu.runtime.job import BATCH, COLUMNS, ROWS, WHOLE, WORD, Job, Words, stack_words, write_job
from numgemm.cpu.runtime.scheduler import run_job
from numgemm.cpu.statuses import DONE, FAILED, TOO_DEEP
from numgemm.lowering import product
from numgemm.lowering.operands import Operand
from numgemm.lowering.product_request import Factor, Request
from numgemm.lowering.program import Inputs
from numgemm.lowering.results import lower

_BIAS, _SLOTS, _STACK_WORDS = 3, 4, 8

# The words of a state. The jobs follow, at the index of their kind.
_DISPATCH, _LEARN, _CODE, _GREATEST_K, _REFUSES_DEEPER, _BOUNDS = range(6)
_JOBS = _BOUNDS + len(RouteBounds._fields)

# The bits of a kind: which axes of out, a and b are dense, whether K is past the greatest, and the rule.
_DEEP, _RULE, _KINDS = 6, 7, 1 << 10

_LARGE = 2**20

Types = tuple[DType, DType, DType | None, DType | None]


def _reduce(types: Types, k: int) -> Product:
    a, b, bias, out = types
    shapes, operands = (
        [(2, k), (k, 2), (2, 2)],
        [Operand(*x) for x in enumerate((a, b, a if bias is None else bias))],
    )
    strides = tuple(dense_strides(shape, x.dtype.itemsize) for shape, x in zip(shapes, operands, strict=True))
    request = Request(
        Factor(operands[0]), Factor(operands[1]), None if bias is None else operands[2], dtype=out
    )
    problem = lower(product.lower, request, Inputs(tuple(shapes), strides)).work[-1].problem
    assert isinstance(problem, Product)
    return problem


def describe_types(*types: DType | None) -> tuple[int, DType]:
    """The number that stands for the types of a, b, bias and out, and the type of the result."""
    letters = "".join("--" if dtype is None else dtype.str[1:] for dtype in types)
    return int.from_bytes(letters.encode()), _reduce(types, 2).dtypes[OUT]  # type: ignore[arg-type]


def _types(code: int) -> Types:
    letters = code.to_bytes(8).decode()
    pairs = [letters[i : i + 2] for i in range(0, 8, 2)]
    return tuple(None if pair == "--" else BY_NAME[np.dtype(pair).name] for pair in pairs)  # type: ignore[return-value]


_kept: list[object] = []  # what native code holds the addresses of


def _keep(content: bytes) -> int:
    _kept.append(buffer := ctypes.create_string_buffer(content))
    return ctypes.addressof(buffer)


@functools.cache
def state_for(code: int) -> int:
    types = _types(code)
    problem, deep = _reduce(types, 2), _reduce(types, 2**33)
    greatest = 0
    for bit in reversed(range(62)):
        if _reduce(types, greatest | 1 << bit).accumulator == problem.accumulator:
            greatest |= 1 << bit
    learn = ctypes.cast(_learn, ctypes.c_void_p).value
    refuses_deeper = deep.dtypes[OUT] != problem.dtypes[OUT]
    words = native.address(Dispatch(isa.PORTABLE)), learn, code, greatest, refuses_deeper
    return _keep(struct.pack(f"={_JOBS}q{_KINDS * WORD}x", *words, *_planner(problem).bounds))


def _planner(problem: Product) -> products.Planner:
    return products.planner_for(isa.current(), tuning.current(), problem)


@ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.POINTER(ctypes.c_int64))
def _learn(code: int, kind: int, place: ctypes._Pointer[ctypes.c_int64]) -> None:
    problem = _reduce(_types(code), 2**33 if kind >> _DEEP & 1 else 2)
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
    only.header.task_items, only.strides = WHOLE, [(0, 0)] * _SLOTS  # each call has axes of its own
    place[0] = _keep(write_job([only], threads.worker())[0])


@dataclass(frozen=True)
class Dispatch(Piece):
    def emit(self, state_address: Value, stacks: Value, status: Value) -> None:
        state, x = (
            Words(state_address),
            [Words(stacks + slot * _STACK_WORDS * WORD) for slot in range(_SLOTS)],
        )
        items, m, n, k = x[OUT][1], x[OUT][2], x[OUT][3], x[A][3]
        strides = [[operand[4 + axis] for axis in range(3)] for operand in x]
        # A batch that shares one b is more rows of one product.
        folds = strides[B][0] == 0
        for slot in (OUT, A, _BIAS):
            folds &= (m == 1) | (strides[slot][0] == m * strides[slot][1])
        for slot in (OUT, A, _BIAS):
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
                call(state[_LEARN], state[_CODE], kind, state_address + (_JOBS + kind) * WORD)
            result.value = constant(FAILED)
            with when(state[_JOBS + kind] != 0):
                job = _fill_job(state[_JOBS + kind], (items, m, n), k, strides, is_swapped != 0)
                addresses = Words(stack(_SLOTS * WORD))
                for slot, operand in enumerate(x):
                    addresses[slot] = operand[0]
                ran = run_job(job, addresses, 0, constant(0), constant(0))
                result.value = select(ran, DONE, FAILED)
        store(status, result.value)


def _fill_job(
    learnt: Value, sizes: tuple[Value, Value, Value], k: Value, strides: list[list[Value]], is_swapped: Value
) -> Job:
    size = Job(learnt).axes_offset
    job = Job(stack_words(size // WORD + 3 * (_SLOTS + 1)).address)
    for offset in loop(0, size, LINE):  # the last line may run into the axes
        store(job.words.address + offset, load(learnt + offset, UINT8, LINE))
    job.set("k", k)
    batch, rows, columns = ([size, *(s[axis] for s in strides)] for axis, size in enumerate(sizes))
    for axis, plain, swapped in ((COLUMNS, columns, rows), (ROWS, rows, columns), (BATCH, batch, batch)):
        words = job.axis(axis)
        for index in range(_SLOTS + 1):
            words[index] = select(is_swapped, swapped[index], plain[index])
    return job
