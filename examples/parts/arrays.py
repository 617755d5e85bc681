"""Where the examples keep their arrays: in CuPy on an NVIDIA GPU, and otherwise in NumPy."""

from types import ModuleType
from typing import Any

import numpy as np


def library(device: str) -> ModuleType:
    if not device.startswith("cuda"):
        return np
    import cupy

    cupy.cuda.Device(int(device.partition(":")[2] or 0)).use()
    return cupy


def on_host(x: Any) -> np.ndarray:
    return x if isinstance(x, np.ndarray) else x.get()
