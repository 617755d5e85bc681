"""The instruction sets that kernels are generated for, and which of them this process may run.

They are read from the features of Numba's target, so `NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES`
select a lesser one.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from typing import NamedTuple

import numba

from numgemm.cpu.machine import tuning
from numgemm.cpu.machine.processor import arm_extensions, processor
from numgemm.cpu.machine.setting import Setting


class VectorUnit(NamedTuple):
    """A register file. Kernels that use no dot instruction depend on this alone."""

    name: str
    bytes: int
    registers: int
    features: tuple[str, ...] = ()
    # Switched off, so that a lesser unit gets the same code on a better processor.
    without: tuple[str, ...] = ()
    mask_bytes: int = 0  # the finest grain of its masked loads and stores, if it has any
    constraint: str = ""  # how inline assembly asks for one of its registers

    @property
    def has_free_masks(self) -> bool:
        """AVX2's take a register, and AMD's cores are slow to store through them."""
        return self.mask_bytes == 1


class InstructionSet(NamedTuple):
    name: str
    unit: VectorUnit
    extensions: tuple[str, ...] = ()  # LLVM's names for its dot instructions


_AVX2 = VectorUnit("avx2", 32, 16, ("avx2", "fma", "f16c"), ("avx512f", "avxvnni"), 4, "x")
_AVX512_FEATURES = (*_AVX2.features, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_AVX512 = VectorUnit("avx512", 64, 32, _AVX512_FEATURES, ("avx512vnni", "avx512bf16"), 1, "v")
_NEON = VectorUnit("neon", 16, 32, ("neon",), constraint="w")
PORTABLE = VectorUnit("portable", 16, 16, without=("avx",))

# Best first.
INSTRUCTION_SETS = (
    InstructionSet("amx", _AVX512, ("avx512vnni", "amx-tile", "amx-int8", "amx-bf16")),
    InstructionSet("avx512_bf16", _AVX512, ("avx512vnni", "avx512bf16")),
    InstructionSet("avx512_vnni", _AVX512, ("avx512vnni",)),
    InstructionSet("avx512", _AVX512),
    InstructionSet("avx_vnni", _AVX2, ("avxvnni",)),
    InstructionSet("avx2", _AVX2),
    InstructionSet("neon_mmla", _NEON, ("dotprod", "i8mm", "bf16")),
    InstructionSet("neon_usdot", _NEON, ("dotprod", "i8mm")),
    InstructionSet("neon_dot", _NEON, ("dotprod",)),
    InstructionSet("neon", _NEON),
    InstructionSet("portable", PORTABLE),
)


def is_x86() -> bool:
    return processor()[0].startswith("x86_64")


def is_arm() -> bool:
    return processor()[0].startswith(("aarch64", "arm64"))


@functools.cache
def _features() -> frozenset[str]:
    features = {name[1:] for name in processor()[2].split(",") if name.startswith("+")}
    if is_arm():
        features.add("neon")
        if vars(numba.config)["CPU_NAME"] is vars(numba.config)["CPU_FEATURES"] is None:
            features |= arm_extensions()
    return frozenset(features)


def _tiles_granted() -> bool:
    """Linux hands out AMX's state on request: arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)."""
    return sys.platform == "linux" and ctypes.CDLL(None).syscall(158, 0x1023, 18) == 0


@functools.cache
def runnable() -> tuple[InstructionSet, ...]:
    present = [isa for isa in INSTRUCTION_SETS if _features() >= {*isa.unit.features, *isa.extensions}]
    return tuple(isa for isa in present if "amx-tile" not in isa.extensions or _tiles_granted())


@functools.cache
def _best() -> InstructionSet:
    unwanted = set() if tuning.current().order.uses_bfloat16_dots else {"avx512bf16", "bf16"}
    return next(isa for isa in runnable() if unwanted.isdisjoint(isa.extensions))


_setting = Setting(_best)
current, forced = _setting.current, _setting.forced
