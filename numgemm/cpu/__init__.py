"""The CPU back end. docs/architecture.md has its map."""

import os
import sys
import threading

# The threading layers that would kill or hang this process, because it was forked.
stale_layers: set[str] = set()

_had_other_threads = False


def _before_fork() -> None:
    global _had_other_threads
    _had_other_threads = threading.active_count() > 1


def _in_child() -> None:
    # GNU OpenMP never survives a fork. TBB does, unless another thread was using it.
    if "numba.np.ufunc.omppool" in sys.modules or "torch" in sys.modules:
        stale_layers.add("omp")
    if "numba.np.ufunc.tbbpool" in sys.modules and _had_other_threads:
        stale_layers.add("tbb")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
