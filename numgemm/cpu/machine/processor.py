"""What can be read about the processor: its name and features as LLVM spells them, and its caches."""

from __future__ import annotations

import contextlib
import functools
import os

from numba.core.registry import cpu_target

from numgemm.core.cache import exclusively


@functools.cache
def processor() -> tuple[str, str, str]:
    """The triple, name and features that Numba compiles for."""
    return exclusively(lambda: cpu_target.target_context.codegen().magic_tuple())


def cache_bytes() -> tuple[int, int]:
    """Of the second and third levels, or 0. Only glibc tells them."""
    with contextlib.suppress(AttributeError, OSError, ValueError):
        # _SC_LEVEL2_CACHE_SIZE and _SC_LEVEL3_CACHE_SIZE
        return max(os.sysconf(191), 0), max(os.sysconf(194), 0)
    return 0, 0
