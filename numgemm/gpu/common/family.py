"""A family is a set of kernels that solve some problems, with the choice among them.

A site offers each problem to its families in order, the most specialised first. The portable ones come
last, and between them take everything. A family knows its site only as a `Machine`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

from numgemm.core.arrays import DeviceArray
from numgemm.core.dtypes import DType
from numgemm.core.problems import Launch, Problem
from numgemm.core.strides import Shape
from numgemm.gpu.common.kernel import DeviceLimits, Kernel


def floor_power_of_two(x: int) -> int:
    return 1 << (max(x, 1).bit_length() - 1)


def ceil_power_of_two(x: int) -> int:
    return floor_power_of_two(2 * x - 1)


class Grid(NamedTuple):
    """How one launch spreads over the device."""

    groups: int
    cluster: int = 1  # groups in a CUDA cluster
    local_bytes: int | None = None  # for each group, where less than the kernel's own figure will do
    threads: int | None = None  # likewise


# Launches a kernel on its grid. It takes the parameter block, whose excess is ignored.
Start = Callable[[bytes], None]


class Machine(Protocol):
    device: str

    @property
    def limits(self) -> DeviceLimits: ...

    def load(self, kernel: Kernel) -> object:
        """Compile a kernel and bring it to the device, once."""

    def starter(self, kernel: Kernel, grid: Grid) -> Start:
        """Load a kernel. It will run in order with the array library's own work."""

    def empty(self, shape: Shape, dtype: DType) -> DeviceArray:
        """Scratch, which may be dropped as soon as the kernels that use it are launched."""


class Family(Protocol):
    def prepare(self, machine: Machine, problem: Problem) -> Launch | None:
        """None leaves the problem to the next family."""

    def prepare_all(self, machine: Machine, problem: Problem) -> None:
        """Load all that `prepare` could choose for these types and formulas."""


def first_launch(families: Iterable[Family], machine: Machine, problem: Problem) -> Launch:
    offers = (family.prepare(machine, problem) for family in families)
    return next(launch for launch in offers if launch is not None)
