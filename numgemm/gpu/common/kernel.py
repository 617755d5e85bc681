"""What a GPU kernel is, and the machine that it is written against.

A kernel runs as a row of groups of threads, and takes one argument: a block of bytes that holds its
addresses, sizes and numbers. Each runtime wraps `Kernel.emit` in an entry, and compiles that.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from llvmlite import ir

from numgemm.codegen.evaluate import OPERATIONS
from numgemm.codegen.target import Target
from numgemm.codegen.values import Value, ValueLike, as_value, llvm_type
from numgemm.core.dtypes import BOOL, INT64, UINT8, DType
from numgemm.core.formula import Formula

# NVVM and SPIR number these address spaces alike.
GLOBAL, LOCAL = 1, 3

WORD = 8
RESERVED_BYTES = 1024  # of local memory, which NVIDIA's driver keeps for each resident group


class DeviceLimits(NamedTuple):
    """What a device offers."""

    units: int  # multiprocessors, or compute units
    threads: int  # in a group
    local_bytes: int  # for a group
    registers: int = 255  # 32-bit words for a thread
    is_gpu: bool = True
    sub_group: int = 0  # on an Intel GPU, the threads that run abreast: 8 or 16

    @property
    def is_lean(self) -> bool:
        """Whether threads have too few registers for the shapes that were tuned on NVIDIA's GPUs."""
        return self.registers <= 128


class Needs(NamedTuple):
    """What a kernel asks of the compiler and the launch."""

    threads: int
    parameter_bytes: int
    formulas: tuple[Formula, ...] = ()
    local_bytes: int = 0
    resident: int = 1  # groups that must fit on a multiprocessor at once, which caps the registers
    exact_architecture: bool = False  # for instructions that only this compute capability has
    starts_early: bool = False  # it may set up while the previous kernel ends, and waits for that itself
    sub_group: int = 0  # on SYCL, the threads that must run abreast, if the device's own number will not do
    doubles_registers: bool = False  # on XMX, where half as many sub-groups then fit on a core


class Kernel(ABC):
    """Subclasses are frozen dataclasses of types, formulas and layout classes: each is its own key."""

    @property
    @abstractmethod
    def needs(self) -> Needs: ...

    @property
    def name(self) -> str:
        """What profilers show."""
        return f"numgemm_{type(self).__name__}"

    @abstractmethod
    def emit(self, gpu: GpuTarget) -> None:
        """Write the body of one thread."""


def spills_easily(warp: int) -> bool:
    """Whether the GPU is Xe-LP or Arc's A series, where code that works out many addresses at once spills."""
    return warp == 8


def c_name(function: Callable[..., float]) -> str:
    """What the devices' maths libraries call a function from `math`."""
    return "tgamma" if function.__name__ == "gamma" else function.__name__


class GpuTarget(Target, ABC):
    """The operations that a runtime supplies. Offsets count bytes."""

    parameters: ir.Value  # a pointer to the block's bytes
    local_memory: ir.Value  # a pointer to the bytes that a group shares
    warp = 1  # the neighbouring threads that can `exchange` values

    @abstractmethod
    def thread(self) -> Value:
        """This thread's index in its group, as an int32."""

    @abstractmethod
    def group(self) -> Value:
        """This group's index, as an int64."""

    @abstractmethod
    def barrier(self) -> None:
        """Wait for the whole group, and for its writes to local memory."""

    def global_barrier(self) -> None:
        """Wait for the whole group, and for its writes to both local and global memory."""
        self.barrier()

    @abstractmethod
    def count_up(self, address: Value, amount: Value) -> Value:
        """Add to the int32 in global memory, atomically. It gives what was there before."""

    @abstractmethod
    def count_up_locally(self, offset: Value) -> Value:
        """Add 1 to the int32 in local memory, atomically. It gives what was there before."""

    def exchange(self, word: Value, distance: Value) -> Value:
        """The uint32 of the thread whose index is this one's xor `distance`. The whole warp must call it."""
        raise NotImplementedError

    def anew(self, x: Value, counter: Value) -> Value:
        """The integer `x`, as if it followed from `counter`: no compiler works with it ahead of that.

        So a loop can work its addresses out again in each turn, where keeping them would spill. `counter`
        is an int64 that stems from a parameter and is never negative.
        """
        return x

    def any_in_warp(self, condition: Value) -> Value:
        """The whole warp must call it."""
        raise NotImplementedError

    def ballot(self, condition: Value) -> Value:
        """A uint32 with a bit for each thread of the warp where it holds. The whole warp must call it."""
        raise NotImplementedError

    def await_earlier_kernels(self) -> None:
        """A kernel that `starts_early` must come here before it touches global memory."""

    def let_next_kernel_start(self) -> None:
        """Let the next kernel set up while this one runs, if the next one `starts_early`."""

    def combine(self, op: str, x: Value, y: Value) -> Value:
        """One step of a reduction."""
        return OPERATIONS[op](x, y)

    def parameter(self, offset: ValueLike, dtype: DType = INT64) -> Value:
        if dtype == BOOL:
            return self.parameter(offset, UINT8) != 0
        return self._load(self.parameters, offset, dtype, 0)

    def fixed_parameter(self, part: range, offset: ValueLike, dtype: DType) -> Value:
        """A parameter within a `part` of the block that stays the same from call to call."""
        return self.parameter(offset, dtype)

    def load_local(self, offset: ValueLike, dtype: DType, lanes: int = 0) -> Value:
        return self._load(self.local_memory, offset, dtype, lanes)

    def store_local(self, offset: ValueLike, value: Value) -> None:
        place = self._pointer(self.local_memory, offset, value.ir.type)
        self.builder.store(value.ir, place, align=value.dtype.itemsize * max(value.lanes, 1))

    def _load(self, base: ir.Value, offset: ValueLike, dtype: DType, lanes: int) -> Value:
        place = self._pointer(base, offset, llvm_type(dtype, lanes))
        return Value(self.builder.load(place, align=dtype.itemsize * max(lanes, 1)), dtype)

    def _pointer(self, base: ir.Value, offset: ValueLike, type_: ir.Type) -> ir.Value:
        byte = self.builder.gep(base, [as_value(offset).ir], inbounds=True)
        return self.builder.bitcast(byte, type_.as_pointer(base.type.addrspace))
