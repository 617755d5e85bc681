"""What can be read about the processor: its name and features as LLVM spells them, and its caches."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
from typing import NamedTuple

from numba.core.registry import cpu_target

from numgemm.core.cache import exclusively


class _Query(NamedTuple):
    """How each system is asked for one of Arm's extensions."""

    linux: tuple[int, int]  # AT_HWCAP or AT_HWCAP2, and a bit of it
    macos: bytes
    windows: int  # PF_ARM_..._INSTRUCTIONS_AVAILABLE


_ARM_EXTENSIONS = {
    "dotprod": _Query((16, 20), b"hw.optional.arm.FEAT_DotProd", 43),
    "i8mm": _Query((26, 13), b"hw.optional.arm.FEAT_I8MM", 66),
    "bf16": _Query((26, 14), b"hw.optional.arm.FEAT_BF16", 68),
}


@functools.cache
def processor() -> tuple[str, str, str]:
    """The triple, name and features that Numba compiles for."""
    return exclusively(lambda: cpu_target.target_context.codegen().magic_tuple())


def arm_extensions() -> set[str]:
    """The extensions with dot instructions that the system reports. LLVM does not list them."""
    return {name for name, query in _ARM_EXTENSIONS.items() if _is_reported(query)}


def _is_reported(query: _Query) -> bool:
    if sys.platform == "win32":
        return bool(ctypes.WinDLL("kernel32").IsProcessorFeaturePresent(query.windows))
    if sys.platform == "darwin":
        answer, size = ctypes.c_int(0), ctypes.c_size_t(4)  # An unknown name leaves the answer at 0.
        ctypes.CDLL(None).sysctlbyname(query.macos, ctypes.byref(answer), ctypes.byref(size), None, None)
        return bool(answer.value)
    entry, bit = query.linux
    return sys.platform == "linux" and bool(ctypes.CDLL(None).getauxval(ctypes.c_ulong(entry)) >> bit & 1)


def cache_bytes() -> tuple[int, int]:
    """The sizes of the second-level and third-level caches, or zeros. Only glibc reports them."""
    with contextlib.suppress(AttributeError, OSError, ValueError):
        # _SC_LEVEL2_CACHE_SIZE and _SC_LEVEL3_CACHE_SIZE
        return max(os.sysconf(191), 0), max(os.sysconf(194), 0)
    return 0, 0
