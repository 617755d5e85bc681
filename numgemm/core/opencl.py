"""Makes the CPU device of Intel's wheels visible, in this process only.

OpenCL takes its settings from the environment, once, at anyone's first use. Child processes must not inherit
ours, so OpenCL is started as dpctl is imported, with the settings in place for just that moment.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.util
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from llvmlite import binding

# The loader does not find the first four, which it needs in this order.
_LOADER = ("intlc.so.5", "imf.so", "svml.so", "irng.so", "OpenCL.so.1")
_TARGET = "CL_CONFIG_CPU_TARGET_ARCH"
_MOST_PLATFORMS = 64
_CL_CONTEXT_PLATFORM, _CL_DEVICE_TYPE_CPU = 0x1084, 2


def wheel_libraries() -> Path | None:
    """Intel's wheels put them in the `lib` that holds `python3.x/site-packages/dpctl`."""
    spec = importlib.util.find_spec("dpctl")
    return Path(os.path.normpath(f"{spec.origin}/../../../..")) if spec else None


def load_loader(folder: Path) -> None:
    for name in _LOADER:
        ctypes.CDLL(f"{folder}/lib{name}")


def announce_cpu_device() -> None:
    """It loads nothing before dpctl is imported, and changes nothing where those wheels are not installed."""
    if not (folder := wheel_libraries()) or not (driver := folder / "libintelocl.so").exists():
        return
    if "dpctl" in sys.modules:
        _start(driver)
    else:
        sys.meta_path.insert(0, _BeforeDpctl(driver))


class _BeforeDpctl:
    """A finder that finds nothing. It watches for dpctl's parts, since a mere look for dpctl is no import."""

    def __init__(self, driver: Path) -> None:
        self._driver = driver

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if name.startswith("dpctl."):
            _start(self._driver)


@functools.cache
def _start(driver: Path) -> None:
    # The wheel's .icd file names a path that does not exist. The loader adds this to the system's drivers.
    settings = {"OCL_ICD_FILENAMES": str(driver)}
    # On processors that it does not know, the CPU device runs nothing unless it is told the instruction set.
    features = binding.get_host_cpu_features()
    if features.get("sse4a") and features.get("avx2"):  # only AMD's have SSE4a
        settings[_TARGET] = "skx" if features.get("avx512f") else "core-avx2"
    settings = {name: value for name, value in settings.items() if name not in os.environ}
    if not settings:
        return
    with contextlib.suppress(OSError):  # conda's loader lies elsewhere, or needs none of Intel's libraries
        load_loader(driver.parent)
    with contextlib.suppress(OSError), _for_native_code(settings):  # with no loader, dpctl lists no OpenCL
        # By its bare name, this is the loader that dpctl will get. It keeps the GIL, so no child starts.
        library, platforms = ctypes.PyDLL("libOpenCL.so.1"), (ctypes.c_void_p * _MOST_PLATFORMS)()
        library.clGetPlatformIDs(len(platforms), platforms, None)
        if _TARGET in settings:
            for platform in filter(None, platforms):
                _open_cpu_device(library, platform)


def _open_cpu_device(library: ctypes.CDLL, platform: int) -> None:
    """The device reads its instruction set when it gets its first context."""
    library.clCreateContextFromType.restype = ctypes.c_void_p
    properties, kind = (ctypes.c_size_t * 3)(_CL_CONTEXT_PLATFORM, platform), _CL_DEVICE_TYPE_CPU
    if context := library.clCreateContextFromType(properties, ctypes.c_uint64(kind), None, None, None):
        library.clReleaseContext(ctypes.c_void_p(context))


@contextlib.contextmanager
def _for_native_code(settings: dict[str, str]) -> Iterator[None]:
    """`os.environ` never holds them."""
    try:
        for name, value in settings.items():
            os.putenv(name, value)
        yield
    finally:
        for name in settings:
            os.unsetenv(name)
