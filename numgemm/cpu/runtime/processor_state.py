"""The few things that a thread asks of its processor and its system, beside arithmetic."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator

from llvmlite import ir

from numgemm.codegen.control import load, store, when
from numgemm.codegen.values import Value, constant
from numgemm.core.dtypes import INT64
from numgemm.cpu.machine.isa import is_arm, is_x86
from numgemm.cpu.machine.native import call_external, stack, target
from numgemm.cpu.runtime.job import WORD

# MXCSR with every exception masked, and its bits that only report exceptions.
_X86_DEFAULT, _X86_FLAGS = 0x1F80, 0x3F

_AFFINITY_BYTES = 128


def pause() -> None:
    """Tells the processor that this thread is spinning. A waiting loop calls it in each turn."""
    if is_x86():
        target().assembly("pause")
    elif is_arm():
        target().call("llvm.aarch64.isb", ir.VoidType(), ir.IntType(32)(15))


def current_core() -> Value:
    return call_external("sched_getcpu") & 0xFFFFFFFF if sys.platform == "linux" else constant(0)


def leave_core(core: Value) -> None:
    """Move this thread elsewhere if it is on `core`, and leave its affinity as it was.

    When another library's idle threads spin on all other cores, Linux wakes a thread on its waker's.
    """
    if sys.platform != "linux":
        return
    allowed = stack(_AFFINITY_BYTES)
    with when((current_core() == core) & (core < 8 * _AFFINITY_BYTES), likely=False):
        with when(call_external("sched_getaffinity", 0, _AFFINITY_BYTES, allowed) & 1 == 0):
            place = allowed + core // 64 * WORD
            word = load(place, INT64)
            for mask in (word & ~(constant(1) << core % 64), word):
                store(place, mask)
                call_external("sched_setaffinity", 0, _AFFINITY_BYTES, allowed)


@contextlib.contextmanager
def ieee_arithmetic() -> Iterator[None]:
    """Round to nearest and keep subnormals, whatever mode this thread's program has set."""
    if not (is_x86() or is_arm()):
        yield
        return
    place = stack(WORD)

    def set_mode(mode: Value) -> None:
        if is_x86():
            store(place, mode)
            target().assembly("ldmxcsr ($0)", place)
        else:
            register = target().builder.module.add_metadata(["fpcr"])
            target().call("llvm.write_register.i64", ir.VoidType(), register, mode.ir)

    if is_x86():
        store(place, constant(0))
        target().assembly("stmxcsr ($0)", place)
        theirs, default = load(place, INT64) & ~_X86_FLAGS, constant(_X86_DEFAULT)
    else:
        default = constant(0)
        theirs = default.like(target().call("llvm.aarch64.get.fpcr", default.ir.type))
    differs = theirs != default
    with when(differs, likely=False):
        set_mode(default)
    yield
    with when(differs, likely=False):
        set_mode(theirs)
