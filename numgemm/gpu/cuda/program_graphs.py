"""A long list of commands as one CUDA graph, which the driver starts in the time of one kernel.

It is built node by node. A capture would be shorter to write, but while one lasts no thread may synchronise
the device. Each stream has a graph of its own, since the runs of one graph wait for each other.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
from typing import Any

import numpy as np

from numgemm.core.strides import round_up
from numgemm.gpu.cuda.player import BLOCK_ALIGNMENT, GraphState, Node
from numgemm.gpu.cuda.tables import GroupShape, in_clusters, offset_of, read_entries, read_header
from numgemm.gpu.cuda.toolchain import driver

_MOST_OWN_BYTES = 2**20


@functools.cache
def _edge(is_early: bool) -> Any:
    cuda = driver.library()
    edge = cuda.CUgraphEdgeData()
    if is_early:
        edge.from_port = cuda.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
        edge.type = int(cuda.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
    return edge


class ProgramGraph:
    """A chain of a table's commands, or of any that differs from it only in sizes.

    The player gives the nodes their blocks and grids. `is_whole` says that no other table shares the arena.
    """

    def __init__(self, gpu: driver.Device, table: bytes, is_whole: bool) -> None:
        arena = self._own_arena(gpu, read_header(table).arena_bytes) if is_whole else (0, 0)
        self._room = np.zeros(read_header(table).block_bytes + BLOCK_ALIGNMENT, np.uint8)
        self._block = ctypes.c_void_p(round_up(self._room.ctypes.data, BLOCK_ALIGNMENT))
        self._table = np.zeros(len(table), np.uint8)
        self._parameters: dict[tuple[int, GroupShape], Any] = {}
        words, previous = [], None
        with gpu.current():
            graph = int(driver.call("cuGraphCreate", 0))
            driver.destroy_with(self, gpu, "cuGraphDestroy", graph)  # Patches name its nodes, so it stays.
            for entry, shape in read_entries(table):
                parameters = self._describe(entry.function, shape)
                parameters.gridDimX = entry.groups
                previous = self._add(graph, parameters, shape, previous)
                words += [*Node(previous, parameters.getPtr()), *[0] * entry.fills]
            executable = int(driver.call("cuGraphInstantiate", graph, 0))
            driver.destroy_with(self, gpu, "cuGraphExecDestroy", executable)
        groups_at = offset_of("CUDA_KERNEL_NODE_PARAMS", "gridDimX")
        state = GraphState(0, executable, self._block.value, self._table.ctypes.data, groups_at, *arena)
        self._state = np.array([*state, *words], np.uint64)
        self.address: int = self._state.ctypes.data

    def _own_arena(self, gpu: driver.Device, needed: int) -> tuple[int, int]:
        """A new arena's address and size, or zeros. A pool's arena may move, which patches every node."""
        if 0 < needed <= _MOST_OWN_BYTES:
            with contextlib.suppress(MemoryError):
                self._arena = driver.Memory(gpu, size := 2 * needed)  # Later sizes may need more.
                return self._arena.address, size
        return 0, 0

    def _describe(self, function: int, shape: GroupShape) -> Any:
        if (key := (function, shape)) not in self._parameters:
            self._parameters[key] = parameters = driver.library().CUDA_KERNEL_NODE_PARAMS()
            shape.describe(parameters)
            parameters.func, parameters.kernelParams = function, ctypes.addressof(self._block)
        return self._parameters[key]

    def _add(self, graph: int, parameters: Any, shape: GroupShape, previous: int | None) -> int:
        node = int(driver.call("cuGraphAddKernelNode", graph, None, 0, parameters))
        if shape.cluster > 1:
            attribute = in_clusters(shape.cluster)
            self._call("cuGraphKernelNodeSetAttribute", node, int(attribute.id), attribute.value.getPtr())
        if previous is not None:
            ends, edge = [ctypes.c_void_p(x) for x in (previous, node)], _edge(shape.is_early).getPtr()
            self._call("cuGraphAddDependencies", graph, *map(ctypes.addressof, ends), edge, 1)
        return node

    @staticmethod
    def _call(name: str, *words: int) -> None:
        """The bindings of CUDA 12 and 13 spell these functions differently."""
        driver.check(driver.by_address(name)(*map(ctypes.c_void_p, words)), name)
