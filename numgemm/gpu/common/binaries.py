"""Compiled GPU kernels on disk, named by all that went into them.

Importing a compiler takes a second, so a process that finds its kernels here imports none. A
compiler is therefore described from outside: by its packages' versions, its files and its settings.
"""

from __future__ import annotations

import functools
import importlib.metadata
from collections.abc import Callable, Hashable

import numba

from numgemm.core import cache
from numgemm.core.formula import is_private
from numgemm.gpu.common.kernel import Kernel

# Numba's settings that change the code that numba-dpex makes.
_SETTINGS = (
    "OPT", "DEBUG", "DEBUGINFO_DEFAULT", "BOUNDSCHECK", "EXTEND_VARIABLE_LIFETIMES", "LOOP_VECTORIZE",
    "SLP_VECTORIZE",
)  # fmt: skip


@functools.cache
def installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def stored_binary(
    kernel: Kernel, architecture: str, toolchain: Hashable, compile_: Callable[[], bytes]
) -> bytes:
    """A kernel's binary from the disk cache, which users' functions stay out of."""
    if any(is_private(formula) for formula in kernel.needs.formulas):
        return compile_()
    settings = tuple(getattr(numba.config, name, None) for name in _SETTINGS)
    name = cache.digest((architecture, toolchain, settings, kernel))
    return cache.stored(f"{name}.{architecture}", compile_)
