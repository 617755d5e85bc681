"""Fixes how many threads run abreast, and their registers, which Intel's compiler would choose."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from numgemm.gpu.common.kernel import DeviceLimits, GpuTarget, Kernel, Needs

# SPIR-V's numbers. An instruction's first word holds its length and its operation.
_HEADER_WORDS = 5
_ENTRY_POINT, _EXECUTION_MODE, _CAPABILITY = 15, 16, 17
_SUBGROUP_SIZE, _SUBGROUP_DISPATCH = 35, 58
_DECORATE, _USER_SEMANTIC, _TYPES = 71, 5635, range(19, 40)
_VERSION_1_1 = 0x10100

# Intel's compiler reads this note, and gives each of an engine's threads 256 registers. Others ignore it.
_FOUR_THREADS = np.frombuffer(b"num-thread-per-eu 4\0", "<u4").tolist()


@dataclass(frozen=True)
class InSubGroups(Kernel):
    kernel: Kernel
    size: int

    @property
    def needs(self) -> Needs:
        return self.kernel.needs._replace(sub_group=self.size)

    @property
    def name(self) -> str:
        return self.kernel.name

    def emit(self, gpu: GpuTarget) -> None:
        gpu.warp = max(self.size, 1)
        self.kernel.emit(gpu)


def fitted(kernel: Kernel, limits: DeviceLimits) -> Kernel:
    """A kernel that names no sub-group size takes the device's."""
    return InSubGroups(kernel, kernel.needs.sub_group or limits.sub_group)


def with_sub_group(module: bytes, needs: Needs) -> bytes:
    """Adds the size to a module of one entry. numba-dpex has no way to pass it to its translator."""
    if not (size := needs.sub_group):
        return module
    words, at = np.frombuffer(module, "<u4").tolist(), _HEADER_WORDS
    while words[at] & 0xFFFF != _ENTRY_POINT:
        at += words[at] >> 16
    entry, end = words[at + 2], at + (words[at] >> 16)
    if needs.doubles_registers:  # Decorations end where the types start.
        while words[at] & 0xFFFF not in _TYPES:
            at += words[at] >> 16
        words[at:at] = 3 + len(_FOUR_THREADS) << 16 | _DECORATE, entry, _USER_SEMANTIC, *_FOUR_THREADS
    words[end:end] = 4 << 16 | _EXECUTION_MODE, entry, _SUBGROUP_SIZE, size
    words[_HEADER_WORDS:_HEADER_WORDS] = 2 << 16 | _CAPABILITY, _SUBGROUP_DISPATCH
    words[1] = max(words[1], _VERSION_1_1)
    return np.array(words, "<u4").tobytes()
