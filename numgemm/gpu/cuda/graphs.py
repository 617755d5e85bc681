"""Memory that a CUDA graph uses.

While a stream is captured, its work does not run: it is recorded with its addresses, and runs at each
replay. What a call would have freed on return must then last as long as the graph, and so must the
constants that it read: their owner cannot know that a graph has their addresses.
"""

from __future__ import annotations

import collections
import ctypes
import gc
import os
import threading
from ctypes import c_int, c_void_p
from typing import Any

from numgemm.gpu.cuda.toolchain import driver

# The driver reports a graph's end from a thread of its own, even while Python exits, so it cannot run
# Python code. It releases one of the interpreter's raw locks instead.
_new_lock = ctypes.PYFUNCTYPE(c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(c_int, c_void_p, c_int)(("PyThread_acquire_lock", ctypes.pythonapi))
_release = ctypes.PYFUNCTYPE(None, c_void_p)(("PyThread_release_lock", ctypes.pythonapi))
_free_lock = ctypes.PYFUNCTYPE(None, c_void_p)(("PyThread_free_lock", ctypes.pythonapi))


class Graph:
    """What one capture needs. It is dropped after the graph and all executables made from it."""

    def __init__(self, gpu: driver.Device, handle: int) -> None:
        self.gpu = gpu
        self.owners: list[Any] = []
        self.holds_constants = True  # false while a caller vouches that no replay outlives them
        self.pool: Any = None  # CuPy's, from which the graph's calls share their scratch
        self.lock = c_void_p(_new_lock())
        _acquire(self.lock, 0)
        cuda, on_end = driver.library(), ctypes.cast(_release, c_void_p).value
        with gpu.current():
            no_sync = cuda.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
            token = driver.call("cuUserObjectCreate", self.lock.value, on_end, 1, no_sync)
            move = cuda.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE
            driver.call("cuGraphRetainUserObject", handle, token, 1, move)


_graphs: collections.OrderedDict[int, Graph] = collections.OrderedDict()
_changing = threading.RLock()
_process = os.getpid()


def recording(gpu: driver.Device, stream: int) -> Graph | None:
    """The graph that `stream` is captured into. Each call also looks for graphs that have gone."""
    capture = driver.capture_of(stream)
    if capture is None and not _graphs:
        return None
    with _changing:
        if capture is None:
            _drop_finished(1)
            return None
        if capture.number not in _graphs:
            _drop_finished(len(_graphs))
            if _on_collection not in gc.callbacks:
                gc.callbacks.append(_on_collection)
            _graphs[capture.number] = Graph(gpu, capture.graph)
        return _graphs[capture.number]


def _drop_finished(most: int) -> None:
    """Each graph leaves the table while it is looked at, since a collection may run this again meanwhile."""
    for _ in range(most):
        if not _graphs:
            return
        number, graph = _graphs.popitem(last=False)
        if not _acquire(graph.lock, 0):
            _graphs[number] = graph
        else:
            _release(graph.lock)
            _free_lock(graph.lock)
            with graph.gpu.current():
                graph.owners.clear()
                if graph.pool is not None:
                    graph.pool.free_all_blocks()


def _on_collection(phase: str, details: dict[str, int]) -> None:
    """A full collection frees what finished graphs held, although no further call may come to look.

    It waits for no other thread, and keeps out of a forked child, which has no context.
    """
    if phase == "stop" and details["generation"] == 2 and os.getpid() == _process:
        if _changing.acquire(blocking=False):
            try:
                _drop_finished(len(_graphs))
            finally:
                _changing.release()
