"""Starts a kernel of any family. This is the last step of every warm call, so it is kept short."""

from __future__ import annotations

import functools
from collections.abc import Callable
from ctypes import byref, c_char_p, c_void_p
from typing import Any

from numgemm.core.errors import DeviceError
from numgemm.gpu.common.family import Grid, Start
from numgemm.gpu.common.kernel import Kernel, Needs
from numgemm.gpu.cuda.toolchain import driver
from numgemm.gpu.cuda.toolchain.target import STARTS_EARLY

_MOST_GROUPS = 2**31 - 1
_STREAMS_KEPT = 8


def _configure(needs: Needs, grid: Grid, stream: int) -> Any:
    cuda, attributes = driver.library(), []
    if needs.starts_early:
        attributes.append(early := cuda.CUlaunchAttribute())
        early.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
    if grid.cluster > 1:
        attributes.append(cluster := cuda.CUlaunchAttribute())
        cluster.id, sides = (
            cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
            cluster.value.clusterDim,
        )
        sides.x, sides.y, sides.z = grid.cluster, 1, 1
    launch = cuda.CUlaunchConfig()
    launch.gridDimX, launch.gridDimY, launch.gridDimZ = grid.groups, 1, 1
    launch.blockDimX, launch.blockDimY, launch.blockDimZ = grid.threads or needs.threads, 1, 1
    launch.sharedMemBytes = needs.local_bytes if grid.local_bytes is None else grid.local_bytes
    launch.hStream, launch.attrs, launch.numAttrs = stream, attributes, len(attributes)
    return launch


def starter(gpu: driver.Device, kernel: Kernel, grid: Grid, stream: Callable[[], int]) -> Start:
    """Launches the kernel on whichever stream `stream` names at the time."""
    function, context = c_void_p(gpu.function(kernel)), c_void_p(gpu.context)
    push, pop, launch = map(driver.by_address, ("cuCtxPushCurrent", "cuCtxPopCurrent", "cuLaunchKernelEx"))
    needs = kernel.needs if gpu.capability >= STARTS_EARLY else kernel.needs._replace(starts_early=False)
    groups = grid.groups

    @functools.lru_cache(_STREAMS_KEPT)
    def configure(stream: int) -> tuple[c_void_p, Any]:
        configuration = _configure(needs, grid, stream)
        return c_void_p(configuration.getPtr()), configuration

    def start(block: bytes) -> None:
        if groups > _MOST_GROUPS:
            raise DeviceError(f"the work needs {groups} groups, and a CUDA grid holds {_MOST_GROUPS}")
        (configuration, _), parameters = configure(stream()), byref(c_char_p(block))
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
    function = gpu.function(kernel)
    configuration = _configure(kernel.needs._replace(starts_early=False), Grid(cluster, cluster), 0)
    with gpu.current():
        return driver.call("cuOccupancyMaxActiveClusters", function, configuration)
