"""Imports Intel's packages, of either stack.

The current stack is dpctl from 0.22, whose kernels llvmlite compiles. The pinned one is dpctl 0.17 with
numba-dpex, whose wheels do not find their own libraries.
"""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import os
import re
import sys
from pathlib import Path
from typing import Any, cast

from numgemm.core import opencl
from numgemm.core.errors import DeviceError
from numgemm.gpu.common.binaries import installed_version

INSTALL = "SYCL devices need numgemm's `dpnp` or `sycl` extra (pip install '.[dpnp]'), on x86-64 Linux"

_FIRST_CURRENT = [0, 22]

# In the order of their dependencies.
_LIBRARIES = ("sycl.so.7", "tbb.so.12")
# dpnp's. They use each other's symbols, so they must be lazy and global.
_MKL = (
    *("core.so.2", "tbb_thread.so.2", "intel_ilp64.so.2"),
    *(f"sycl_{domain}.so.4" for domain in ("blas", "lapack", "dft", "rng", "stats", "vm")),
)


def is_pinned() -> bool:
    if (version := installed_version("dpctl")) is None:
        raise DeviceError(f"{INSTALL}: dpctl is not installed")
    if [*map(int, re.findall(r"\d+", version))] >= _FIRST_CURRENT:
        return False
    if installed_version("numba-dpex") is None:
        raise DeviceError(f"{INSTALL}: dpctl {version} is older than 0.22, and numba-dpex is not installed")
    return True


@functools.cache
def dpctl() -> Any:
    """The module. After this, `import dpnp` works on the pinned stack too."""
    needs_libraries = is_pinned() and "dpctl" not in sys.modules
    try:
        if needs_libraries:
            _load_libraries()
        for name in ("dpctl.memory", "dpctl.utils", _tensor_name()):
            importlib.import_module(name)
    except (ImportError, OSError) as error:
        raise DeviceError(f"{INSTALL}: {error}") from error
    return sys.modules["dpctl"]


def spirv_builder() -> tuple[Any, type[Exception]]:
    """The function that builds a bundle of kernels, and its error. Releases after 0.22 rename both."""
    if importlib.util.find_spec("dpctl.compiler"):
        module = importlib.import_module("dpctl.compiler")
        return module.create_kernel_bundle_from_spirv, module.SyclKernelBundleCompilationError
    module = importlib.import_module("dpctl.program")
    return module.create_program_from_spirv, module.SyclProgramCompilationError


@functools.cache
def tensor() -> Any:
    """The module of `usm_ndarray`."""
    dpctl()
    return sys.modules[_tensor_name()]


def require_own_process() -> None:
    """Call it before each use of a queue. A forked child has its parent's queues, but not their threads."""
    if _first_user() != os.getpid():
        raise DeviceError(
            "SYCL devices cannot be used in a process that was forked after its parent had used one: "
            "start it with multiprocessing's 'spawn' or 'forkserver' method"
        )


_first_user = functools.cache(os.getpid)


def _tensor_name() -> str:
    return "dpctl.tensor" if is_pinned() else "dpnp.tensor"


def _load_libraries() -> None:
    folder = cast(Path, opencl.wheel_libraries())
    opencl.load_loader(folder)
    for name in _LIBRARIES:
        ctypes.CDLL(f"{folder}/lib{name}")
    for name in _MKL:
        ctypes.CDLL(f"{folder}/libmkl_{name}", os.RTLD_LAZY | os.RTLD_GLOBAL)
