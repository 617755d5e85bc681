"""Builds kernels and starts them, in order with dpnp's own work.

dpnp's queues run their work in any order. Each operation therefore waits for the events in the queue's
order manager and adds its own, and so does each kernel here. The pinned dpnp has no such manager and waits
for each operation, so there a launch waits too. So does one on shared or host memory, which the host may
read or write at any time without asking a queue.
"""

from __future__ import annotations

import ctypes
import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from numgemm.core import cache
from numgemm.core.arrays import HostArray
from numgemm.core.errors import DeviceError
from numgemm.gpu.common.binaries import stored_binary
from numgemm.gpu.common.commands import Grid
from numgemm.gpu.common.kernel import Kernel
from numgemm.gpu.replay import Start
from numgemm.gpu.sycl import compiler, lifetimes, runtime, spirv
from numgemm.gpu.sycl.sub_groups import with_sub_group

# Without it, an Intel GPU may be 2.5 units in the last place off, and quantised values would differ.
BUILD_OPTIONS = "-cl-fp32-correctly-rounded-divide-sqrt"
# The runtime counts threads in 32 bits.
MOST_THREADS = 2**31 - 1
# A larger upload is waited for, which spares the host a second copy.
_MOST_STAGED_BYTES = 2**20


class _Table(NamedTuple):
    """The part of a block that kernels read from the device's memory."""

    memory: Any
    source: bytearray
    copied: Any  # the event


class Launcher:
    """Starts kernels on one queue of the current stack. `device` is the device's name in errors."""

    def __init__(self, queue: Any, device: str) -> None:
        self._queue, self._device, self._dpctl = queue, device, runtime.dpctl()
        self._device_memory = self._dpctl.memory.MemoryUSMDevice
        self._table = functools.lru_cache(cache.MEMO_SIZE)(self._new_table)

    def load(self, kernel: Kernel) -> tuple[Any, spirv.Module]:
        key = self._queue.sycl_context, self._queue.sycl_device, kernel
        return cache.once(key, lambda: self._build(kernel))

    def starter(self, kernel: Kernel, grid: Grid) -> Start:
        entry, module = self.load(kernel)
        threads, (low, high), word = grid.threads or kernel.needs.threads, module.table, ctypes.c_ulonglong
        most, pointers = MOST_THREADS // threads, module.pointers

        def start(block: bytes, arrays: list[Any]) -> None:
            runtime.require_own_process()
            table, words = self._table(low, block[low:high]), memoryview(block).cast("Q")
            owners = [array.owner for array in arrays]
            memories = [owner.usm_data for owner in owners]
            if len(memories) > pointers:
                memories = self._reached(memories, [words[index] for index in module.addresses], pointers)
            values = [word(words[index]) for index in module.words] + memories
            values += [table.memory] * (pointers - len(memories))
            for first in range(0, grid.groups, most):
                size = min(grid.groups - first, most) * threads
                try:
                    self._submit(entry, table, owners, [word(first), *values], [size], [threads])
                except self._dpctl.SyclKernelSubmitError as error:
                    raise DeviceError(f"the driver of {self._device} refused to run a kernel") from error

        return start

    def write(self, memory: Any, source: HostArray, owner: Any) -> None:
        """Copies `source` into the `memory` of the new array `owner`. `source` may change on return."""
        if source.size > _MOST_STAGED_BYTES or self._is_on_host(owner.usm_data):
            return memory.copy_from_host(source)
        event = self._queue.memcpy_async(memory, staged := source.copy(), source.size)
        self._follow(self._managers[self._queue], event, (staged, owner))

    def _reached(self, memories: list[Any], addresses: list[int], most: int) -> list[Any]:
        """Up to `most` memories that hold an address. Device memory gives way, being always resident."""
        distinct = {range(x._pointer, x._pointer + x.nbytes): x for x in memories}
        reached = [x for span, x in distinct.items() if any(map(span.__contains__, addresses))]
        if len(reached) > most and (count := sum(map(self._is_on_host, reached))) > most:
            raise ValueError(
                f"a kernel on {self._device} can take {most} arrays of shared or host memory, "
                f"not {count}: give the others usm_type='device'"
            )
        return sorted(reached, key=self._is_on_host)[-most:]

    def _is_on_host(self, memory: Any) -> bool:
        return not isinstance(memory, self._device_memory)

    def _new_table(self, offset: int, content: bytes) -> _Table:
        source = bytearray(offset) + (content or b"\0")
        memory = self._dpctl.memory.MemoryUSMDevice(len(source), queue=self._queue)
        return _Table(memory, source, self._queue.memcpy_async(memory, source, len(source)))

    def _submit(
        self, entry: Any, table: _Table, owners: list[Any], values: list[Any], *sizes: Sequence[int]
    ) -> None:
        queue, managers = self._queue, self._managers
        manager, others = managers[queue], {x.sycl_queue for x in owners if x.sycl_queue != queue}
        earlier = [table.copied, *manager.submitted_events]
        for other in others:
            earlier += managers[other].submitted_events
        event = queue.submit_async(entry, [table.memory, *values], *sizes, earlier)
        self._follow(manager, event, (table, owners))
        for other in others:  # an event of its own, since dpnp reads an array once its queue is empty
            managers[other].add_event_pair((), other.submit_barrier([event]))
        if any([self._is_on_host(owner.usm_data) for owner in owners]):
            event.wait()

    def _follow(self, manager: Any, event: Any, held: tuple[Any, ...]) -> None:
        """Later work waits for the event, and `held` lives until then."""
        manager.add_event_pair((), event)
        lifetimes.hold(held, event)

    @functools.cached_property
    def _managers(self) -> Any:
        return self._dpctl.utils.SequentialOrderManager

    def _compile(self, kernel: Kernel) -> spirv.Module:
        return spirv.compile_kernel(kernel)

    def _toolchain(self) -> Any:
        return None  # llvmlite's version is in every name

    def _build(self, kernel: Kernel) -> tuple[Any, spirv.Module]:
        def compile_() -> bytes:
            code, *described = self._compile(kernel)
            return json.dumps(described).encode() + b"\0" + with_sub_group(code, kernel.needs)

        described, _, code = stored_binary(kernel, "spv", self._toolchain(), compile_).partition(b"\0")
        module, (build, refusal) = spirv.Module(code, *json.loads(described)), runtime.spirv_builder()
        try:
            bundle = build(self._queue, code, BUILD_OPTIONS)
        except refusal as error:
            raise DeviceError(f"the driver of {self._device} could not build a kernel") from error
        entry = bundle.get_sycl_kernel(module.entry)
        if entry.work_group_size < kernel.needs.threads:  # such a launch would silently run nothing
            raise DeviceError(
                f"{self._device} can run {entry.work_group_size} threads of a kernel "
                f"that needs {kernel.needs.threads}"
            )
        return entry, module._replace(code=b"")


class PinnedLauncher(Launcher):
    def write(self, memory: Any, source: HostArray, owner: Any) -> None:
        memory.copy_from_host(source)

    def _submit(
        self, entry: Any, table: _Table, owners: list[Any], values: list[Any], *sizes: Sequence[int]
    ) -> None:
        # numba-dpex passes an array as its size, item size, data, shape and strides.
        size, one = ctypes.c_longlong(len(table.source)), ctypes.c_longlong(1)
        self._queue.submit(entry, [size, one, table.memory, size, one, *values], *sizes, [table.copied])

    def _compile(self, kernel: Kernel) -> spirv.Module:
        return compiler.compile_kernel(kernel, self._queue)

    def _toolchain(self) -> Any:
        return compiler.toolchain()


@functools.lru_cache(maxsize=64)
def launcher(queue: Any, device: str) -> Launcher:
    return (PinnedLauncher if runtime.is_pinned() else Launcher)(queue, device)
