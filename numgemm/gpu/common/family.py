"""A family is a set of kernels that solve some problems, with the choice among them.

A site offers each problem to its families in order, the most specialised first. The portable ones come
last, and between them take everything. A family knows its site only as a `Machine`.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Protocol

from numgemm.core.problems import Problem
from numgemm.gpu.common.commands import Launch, Loaded
from numgemm.gpu.common.kernel import DeviceLimits, Kernel


def floor_power_of_two(x: int) -> int:
    return 1 << (max(x, 1).bit_length() - 1)


def ceil_power_of_two(x: int) -> int:
    return floor_power_of_two(2 * x - 1)


class Machine(Protocol):
    device: str

    @property
    def limits(self) -> DeviceLimits: ...

    def load(self, kernel: Kernel) -> Loaded:
        """Compile a kernel and bring it to the device, once."""


class Family(Protocol):
    def prepare(self, machine: Machine, problem: Problem) -> Launch | None:
        """The problem's launch, or None to leave the problem to the next family."""

    def prepare_all(self, machine: Machine, problem: Problem) -> None:
        """Load all that `prepare` could choose for these types and formulas."""


def first_launch(families: Iterable[Family], machine: Machine, problem: Problem) -> Launch:
    offers = (family.prepare(machine, problem) for family in families)
    return next(launch for launch in offers if launch is not None)
