"""Starts a kernel of any family. This is the last step of every warm call, so it is kept short."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_uint, c_void_p
from typing import Any

from numgemm.core.errors import DeviceError
from numgemm.gpu.common.family import Grid, Start
from numgemm.gpu.common.kernel import Kernel, Needs
from numgemm.gpu.cuda.toolchain import driver
from numgemm.gpu.cuda.toolchain.target import STARTS_EARLY

_CLUSTER_DIMENSION, _PROGRAMMATIC_STREAM_SERIALIZATION = 4, 6  # CUlaunchAttributeID
_MOST_GROUPS = 2**31 - 1
_STREAMS_KEPT = 8


class _Attribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_uint * 16))


class _Configuration(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("count", c_uint),
    )


def _configure(needs: Needs, grid: Grid, stream: int) -> Any:
    listed = [_Attribute(_PROGRAMMATIC_STREAM_SERIALIZATION, 0, (1,))] * needs.starts_early
    listed += [_Attribute(_CLUSTER_DIMENSION, 0, (grid.cluster, 1, 1))] * (grid.cluster > 1)
    shared_bytes = needs.local_bytes if grid.local_bytes is None else grid.local_bytes
    sizes = (grid.groups, 1, 1), (grid.threads or needs.threads, 1, 1)
    attributes = (_Attribute * len(listed))(*listed)
    return byref(_Configuration(*sizes, shared_bytes, stream, attributes, len(listed)))


def starter(gpu: driver.Device, kernel: Kernel, grid: Grid, stream: Callable[[], int]) -> Start:
    """Launches the kernel on whichever stream `stream` names at the time."""
    function, context, library = gpu.function(kernel), gpu.context, driver.library()
    push, pop, launch = library.cuCtxPushCurrent_v2, library.cuCtxPopCurrent_v2, library.cuLaunchKernelEx
    needs = kernel.needs if gpu.capability >= STARTS_EARLY else kernel.needs._replace(starts_early=False)
    configure = functools.lru_cache(_STREAMS_KEPT)(functools.partial(_configure, needs, grid))
    groups = grid.groups

    def start(block: bytes) -> None:
        if groups > _MOST_GROUPS:
            raise DeviceError(f"the work needs {groups} groups, and a CUDA grid holds {_MOST_GROUPS}")
        configuration, parameters = configure(stream()), byref(c_char_p(block))
        status = push(context)
        if not status:
            try:
                status = launch(configuration, function, parameters, None)
            finally:
                pop(None)
        if status:
            driver.check(status, "a launch")

    return start


@functools.cache
def resident_clusters(gpu: driver.Device, kernel: Kernel, cluster: int) -> int:
    """Fewer than the multiprocessors could hold, where the size of their groups is no multiple of it."""
    count, function = c_int(), gpu.function(kernel)
    configuration = _configure(kernel.needs._replace(starts_early=False), Grid(cluster, cluster), 0)
    with gpu.current():
        driver.call("cuOccupancyMaxActiveClusters", byref(count), function, configuration)
    return count.value
