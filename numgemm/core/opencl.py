"""Makes the CPU device of Intel's wheels visible. OpenCL lists its drivers once, at anyone's first use."""

from __future__ import annotations

import importlib.util
import os
from pathlib import Path

from llvmlite import binding


def wheel_libraries() -> Path | None:
    """Intel's wheels put them in the `lib` that holds `python3.x/site-packages/dpctl`."""
    spec = importlib.util.find_spec("dpctl")
    return Path(os.path.normpath(f"{spec.origin}/../../../..")) if spec else None


def announce_cpu_device() -> None:
    """It loads nothing, and changes nothing where those wheels are not installed."""
    if not (folder := wheel_libraries()) or not (driver := folder / "libintelocl.so").exists():
        return
    # The wheel's .icd file names a path that does not exist. The loader adds this to the system's drivers.
    os.environ.setdefault("OCL_ICD_FILENAMES", str(driver))
    # On processors that it does not know, the CPU device aborts unless it is told the instruction set.
    features = binding.get_host_cpu_features()
    if features.get("sse4a") and features.get("avx2"):  # only AMD's have SSE4a
        os.environ.setdefault("CL_CONFIG_CPU_TARGET_ARCH", "skx" if features.get("avx512f") else "core-avx2")
