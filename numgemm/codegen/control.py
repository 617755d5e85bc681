"""Run-time control flow and memory access for generated code."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from llvmlite import ir

from numgemm.codegen.target import builder
from numgemm.codegen.values import Value, ValueLike, as_value, llvm_type, unify
from numgemm.core.dtypes import BOOL, UINT8, DType


class Variable:
    """A value that loops and branches may change. LLVM keeps it in a register."""

    def __init__(self, initial: ValueLike) -> None:
        self._initial = as_value(initial)
        with builder().goto_entry_block():
            self._cell = builder().alloca(self._initial.ir.type)
        self.value = self._initial

    @property
    def value(self) -> Value:
        return self._initial.like(builder().load(self._cell))

    @value.setter
    def value(self, value: ValueLike) -> None:
        builder().store(unify(self._initial, value)[1].ir, self._cell)


@contextlib.contextmanager
def when(condition: Value, likely: bool | None = None) -> Iterator[None]:
    with builder().if_then(condition.ir, likely):
        yield


def branch(condition: Value, if_true: Callable[[], object], if_false: Callable[[], object]) -> None:
    with builder().if_else(condition.ir) as (then, otherwise):
        with then:
            if_true()
        with otherwise:
            if_false()


def choose(condition: Value, if_true: Callable[[], Value], if_false: Callable[[], Value]) -> Value:
    """Like `select`, but only the chosen side runs."""
    sides = []

    def run(side: Callable[[], Value]) -> None:
        sides.append((side(), builder().block))

    branch(condition, lambda: run(if_true), lambda: run(if_false))
    merged = builder().phi(sides[0][0].ir.type)
    for value, block in sides:
        merged.add_incoming(value.ir, block)
    return sides[0][0].like(merged)


def any_lane(condition: Value) -> Value:
    if not condition.lanes:
        return condition
    mask = builder().bitcast(condition.ir, ir.IntType(condition.lanes))
    return Value(builder().icmp_unsigned("!=", mask, mask.type(0)), BOOL)


def mend(usual: Value, is_rare: Value, general: Callable[[], Value]) -> Value:
    """`usual`, unless any lane is rare. Only then does `general` run, which must be right in all lanes."""
    result = Variable(usual)
    with when(any_lane(is_rare), likely=False):
        result.value = general()
    return result.value


@contextlib.contextmanager
def repeat_while(condition: Callable[[], Value]) -> Iterator[None]:
    """A loop that LLVM leaves as it is written: generators do their own unrolling and vectorising."""
    head, body, end = (builder().append_basic_block(name) for name in ("while", "do", "done"))
    builder().branch(head)
    builder().position_at_end(head)
    builder().cbranch(condition().ir, body, end)
    builder().position_at_end(body)
    yield
    builder().branch(head).set_metadata("llvm.loop", _no_transforms(builder().module))
    builder().position_at_end(end)


def loop(start: ValueLike, stop: ValueLike, step: ValueLike = 1) -> Iterator[Value]:
    """`for i in loop(...)` emits its body once, as a run-time loop over `range(start, stop, step)`."""
    first, limit, _ = unify(start, stop, step)
    index = Variable(first)
    with repeat_while(lambda: index.value < limit):
        now = index.value
        yield now
        index.value = now + step


def _no_transforms(module: ir.Module) -> ir.MDValue:
    hints = [
        module.add_metadata(["llvm.loop.unroll.disable"]),
        module.add_metadata(["llvm.loop.isvectorized", ir.IntType(32)(1)]),
    ]
    # A loop's node lists itself first, which `add_metadata` cannot express.
    node = ir.MDValue(module, [], name=str(len(module.metadata)))
    node.operands = (node, *hints)
    return node


def pointer(address: Value, type_: ir.Type, space: int = 0) -> ir.Value:
    return builder().inttoptr(address.ir, type_.as_pointer(space))


def load(address: Value, dtype: DType, lanes: int = 0, *, align: int = 1, space: int = 0) -> Value:
    """Read at a byte address, which is an integer, in one of LLVM's address spaces."""
    if dtype == BOOL:
        return load(address, UINT8, lanes, align=align, space=space) != 0
    return Value(builder().load(pointer(address, llvm_type(dtype, lanes), space), align=align), dtype)


def store(address: Value, value: Value, *, align: int = 1, space: int = 0) -> None:
    value = in_memory(value)
    builder().store(value.ir, pointer(address, value.ir.type, space), align=align)


def in_memory(value: Value) -> Value:
    """A value as memory holds it, where a bool takes a whole byte."""
    if value.dtype != BOOL:
        return value
    return Value(builder().zext(value.ir, llvm_type(UINT8, value.lanes)), UINT8)
