"""What the generations of Intel's GPUs offer a kernel.

A hardware thread runs a sub-group of our threads abreast, on 128 registers that they all share. In the
narrowest sub-group a register holds one word of each, so each has 128 words; in one twice as wide, 64.
Kernels therefore ask for the narrowest, which is also the matrix units' width and tells generations apart.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from numgemm.gpu.common.kernel import DeviceLimits

_REGISTERS = 128


class Generation(NamedTuple):
    engines: int  # in a core, which is what a group occupies. The driver counts engines
    threads: int  # in a group: 32 sub-groups, which leave room on a core for another


# By the narrowest sub-group.
GENERATIONS = {
    8: Generation(engines=16, threads=256),  # Xe-LP, and Arc's A series
    16: Generation(engines=8, threads=512),  # Max, and Xe2
}


def limits_of(device: Any) -> DeviceLimits:
    """A `dpctl.SyclDevice`'s limits. A CPU, or a GPU of unknown width, leaves sub-groups to its compiler."""
    threads = min(device.max_work_group_size, device.max_work_item_sizes1d[0])
    limits = DeviceLimits(device.max_compute_units, threads, device.local_mem_size, _REGISTERS, device.is_gpu)
    width = min(device.sub_group_sizes, default=0)
    if not device.is_gpu or width not in GENERATIONS:
        return limits
    engines, most = GENERATIONS[width]
    return limits._replace(units=max(limits.units // engines, 1), threads=min(threads, most), sub_group=width)
