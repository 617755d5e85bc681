"""Where the examples keep their arrays: in NumPy, in CuPy on an NVIDIA GPU, or in dpnp on a SYCL device."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np


def mover(device: str) -> Callable[..., Any]:
    """The `asarray` of that device's library."""
    kind, _, which = device.partition(":")
    if kind == "cuda":
        import cupy

        cupy.cuda.Device(int(which or 0)).use()
        return cupy.asarray
    if kind == "sycl":
        import dpnp

        return partial(dpnp.asarray, device=which or None)
    return np.asarray


def on_host(x: Any) -> np.ndarray:
    return x if isinstance(x, np.ndarray) else x.asnumpy() if hasattr(x, "asnumpy") else x.get()
