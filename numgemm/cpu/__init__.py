"""The CPU back end. docs/architecture.md has its map."""

import os
import sys

# GNU OpenMP kills or hangs a forked child that uses the pool of its parent.
openmp_is_stale = False


def _note_fork() -> None:
    global openmp_is_stale
    openmp_is_stale = "numba.np.ufunc.omppool" in sys.modules or "torch" in sys.modules


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
