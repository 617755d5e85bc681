"""How many cores this process may keep busy: its affinity, less what its container's quota forbids."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from numgemm.core.strides import ceil_div

# The files of a control group that hold its quota and period, in versions 2 and 1.
_QUOTA_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))


def usable_cores(root: Path = Path("/")) -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([allowed, *_quotas(root)])


def _quotas(root: Path) -> Iterator[int]:
    for group in _control_groups(root):
        for names in _QUOTA_FILES:
            with contextlib.suppress(OSError, ValueError):  # an unlimited one says "max", or -1
                quota, period = map(int, " ".join((group / name).read_text() for name in names).split())
                if quota > 0:
                    yield ceil_div(quota, period)


def _control_groups(root: Path) -> Iterator[Path]:
    """The process's groups and their parents, which all limit it. A container sees its own as the top."""
    with contextlib.suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                group = Path(name.lstrip("/"))
                yield from (root / "sys/fs/cgroup" / controllers / x for x in (group, *group.parents))
