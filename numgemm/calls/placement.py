"""Finds the site of an array, and the site that `device=` names. GPU libraries load only when used."""

from __future__ import annotations

import functools
import sys
from types import ModuleType
from typing import Any

import numpy as np

from numgemm.core.cache import imported
from numgemm.core.errors import DeviceError
from numgemm.core.site import Site
from numgemm.core.tensors import is_tensor
from numgemm.cpu.sites import NUMPY, TORCH

_RUNTIMES = ("cuda", "sycl")


def _runtime(name: str) -> ModuleType:
    """A GPU runtime's `sites` module. Importing it always works; its functions raise `DeviceError`.

    `site_of(array)` is the site of one of its arrays. `site_named(device, home)` is `home` if that
    is on the device, and otherwise a site there. `device_names(gpus_only)` lists the usable devices.
    """
    return imported(f"numgemm.gpu.{name}.sites")


def site_of(value: Any) -> Site:
    """Where an array lives. Whatever no other library claims is NumPy's."""
    if type(value) is np.ndarray:
        return NUMPY
    if is_tensor(value):
        if value.is_cuda:
            return _runtime("cuda").site_of(value)
        if value.is_xpu:
            raise DeviceError(
                f"PyTorch tensors on {value.device} are not read directly: "
                "pass dpnp.from_dlpack(tensor), and take the result back with torch.from_dlpack"
            )
        if not value.is_cpu:
            raise DeviceError(f"PyTorch tensors must be on the CPU or on CUDA, not on {value.device}")
        return TORCH
    # CuPy's interface may synchronise. JAX's type has one, which its arrays on the CPU lack.
    is_cupy = isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))
    if is_cupy or isinstance(getattr(value, "__cuda_array_interface__", None), dict):
        return _runtime("cuda").site_of(value)
    if hasattr(type(value), "__sycl_usm_array_interface__"):
        return _runtime("sycl").site_of(value)
    return NUMPY


def site_named(device: Any, home: Site) -> Site:
    """Where to run work on the arrays of `home` when the caller passes `device`."""
    library = type(device).__module__.partition(".")[0]
    if library in ("dpctl", "dpnp"):
        return _runtime("sycl").site_named(device, home)
    if library != "torch" and not isinstance(device, str):
        raise TypeError(f"device must be a string such as 'cpu' or 'gpu', or a dpctl device, not {device!r}")
    name = str(device)
    if name == home.device:
        return home
    if name == "cpu":
        return NUMPY
    if name == "gpu":
        name = _first_gpu()
    runtime = name.partition(":")[0]
    if runtime not in _RUNTIMES:
        raise _misnamed(device)
    return _runtime(runtime).site_named(name, home)


def check_device_name(device: Any) -> None:
    """For a device of another machine, which alone can tell whether it has one."""
    if not isinstance(device, str) or not (device in ("cpu", "gpu") or device.partition(":")[0] in _RUNTIMES):
        raise _misnamed(device)


def _misnamed(device: Any) -> ValueError:
    return ValueError(f"device must be 'cpu', 'gpu', 'cuda[:index]' or 'sycl[:filter]', not {device!r}")


@functools.cache
def _first_gpu() -> str:
    for runtime in _RUNTIMES:
        for name in _runtime(runtime).device_names(gpus_only=True):
            return name
    raise DeviceError(
        "device='gpu' found no usable GPU: install numgemm's `cuda` extra for NVIDIA GPUs "
        "or its `dpnp` extra for Intel GPUs, and the GPU's driver. "
        "device='cuda' or device='sycl' says what is wrong with each"
    )


def devices() -> list[str]:
    """The usable devices, as strings that `device=` accepts."""
    return ["cpu", *(name for r in _RUNTIMES for name in _runtime(r).device_names(gpus_only=False))]
