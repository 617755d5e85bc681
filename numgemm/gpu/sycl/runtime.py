"""Loads Intel's runtime from its wheels, which do not find their own libraries."""

from __future__ import annotations

import ctypes
import functools
import importlib
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

from llvmlite import binding

from numgemm.core.errors import DeviceError

INSTALL = "SYCL devices need numgemm's `sycl` extra (pip install '.[sycl]'), on x86-64 Linux"

_NEWEST_PYTHON = (3, 11)

# In the order of their dependencies.
_LIBRARIES = ("intlc.so.5", "imf.so", "svml.so", "irng.so", "OpenCL.so.1", "sycl.so.7", "tbb.so.12")
# dpnp's. They use each other's symbols, so they must be lazy and global.
_MKL = (
    *("core.so.2", "tbb_thread.so.2", "intel_ilp64.so.2"),
    *(f"sycl_{domain}.so.4" for domain in ("blas", "lapack", "dft", "rng", "stats", "vm")),
)


@functools.cache
def dpctl() -> Any:
    """The module, with its devices in sight. After this, `import dpnp` works too."""
    if importlib.util.find_spec("numba_dpex") is None:
        if sys.version_info[:2] > _NEWEST_PYTHON:
            running = "{}.{}".format(*sys.version_info)
            raise DeviceError(f"{INSTALL}, and numba-dpex supports Python 3.11 at most: this is {running}")
        raise DeviceError(f"{INSTALL}: numba-dpex is not installed")
    try:
        if "dpctl" not in sys.modules:
            _load_libraries(Path(sys.prefix, "lib"))
        for name in ("dpctl.memory", "dpctl.program", "dpctl.tensor"):
            importlib.import_module(name)
    except (ImportError, OSError) as error:
        raise DeviceError(f"{INSTALL}: {error}") from error
    return sys.modules["dpctl"]


def _load_libraries(folder: Path) -> None:
    # The wheel's .icd file names a path that does not exist. The loader adds this to the system's drivers.
    os.environ.setdefault("OCL_ICD_FILENAMES", str(folder / "libintelocl.so"))
    # On processors that it does not know, the CPU device aborts unless it is told the instruction set.
    features = binding.get_host_cpu_features()
    if features.get("sse4a") and features.get("avx2"):  # only AMD's have SSE4a
        os.environ.setdefault("CL_CONFIG_CPU_TARGET_ARCH", "skx" if features.get("avx512f") else "core-avx2")
    for name in _LIBRARIES:
        ctypes.CDLL(str(folder / f"lib{name}"))
    for name in _MKL:
        ctypes.CDLL(str(folder / f"libmkl_{name}"), os.RTLD_LAZY | os.RTLD_GLOBAL)
