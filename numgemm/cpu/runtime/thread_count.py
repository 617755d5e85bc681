"""How many threads a call may use. It reads other libraries' limits, and never starts or changes them."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

import llvmlite
import numba
from numba.np.ufunc import parallel as numba_pool

from numgemm.core.strides import as_index
from numgemm.cpu.runtime.cores import usable_cores

# Importing threadpoolctl sets this variable, which child processes would inherit.
_had_variable = "KMP_DUPLICATE_LIB_OK" in os.environ
import threadpoolctl  # noqa: E402

if not _had_variable:
    os.environ.pop("KMP_DUPLICATE_LIB_OK", None)

MOST_THREADS = 1024

_NUMBA_THREADS = vars(numba.config)["NUMBA_NUM_THREADS"]

_chosen: int | None = None
_threadpoolctl_limit = MOST_THREADS


class _CallingThread(threading.local):
    limit = MOST_THREADS


_calling_thread = _CallingThread()


def set_num_threads(n: int | None) -> None:
    """Use up to `n` threads on the CPU, in the whole process. `None` restores the default."""
    global _chosen
    _chosen = None if n is None else as_index("n", n, least=1)
    _default.cache_clear()


def get_num_threads() -> int:
    """The count that `set_num_threads` chose, or else the default. Other libraries may lower it for a call.

    The default is `NUMBA_NUM_THREADS`, else `OMP_NUM_THREADS`, else the cores that the process's
    affinity and its container's quota allow.
    """
    return _chosen or _default()


@functools.cache
def _default() -> int:
    for name in ("NUMBA_NUM_THREADS", "OMP_NUM_THREADS"):
        first = os.environ.get(name, "").partition(",")[0].strip()  # OpenMP lists one for each nesting
        if first.isdecimal() and int(first):
            return int(first)
    return usable_cores()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_default.cache_clear)  # workers often pin themselves


def for_this_call(on_tensors: bool = False) -> int:
    if (threads := _chosen or _default()) == 1:
        return 1
    threads = min(threads, _threadpoolctl_limit, _calling_thread.limit)
    # `numba.get_num_threads` would start Numba's pool, which resets PyTorch's count.
    if numba_pool._is_initialized and (lowered := numba_pool._get_num_threads()) < _NUMBA_THREADS:  # type: ignore[attr-defined]
        threads = min(threads, lowered)
    return min(threads, sys.modules["torch"].get_num_threads()) if on_tensors else threads


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """Limits the calls that this thread makes to one thread each."""
    previous, _calling_thread.limit = _calling_thread.limit, 1
    try:
        yield
    finally:
        _calling_thread.limit = previous


class _Reported(int):
    """A count that remembers the limit behind it. threadpoolctl hands it back to lift its own."""

    limit: int


class _Controller(threadpoolctl.LibController):
    """threadpoolctl knows libraries by their files, and llvmlite's is the one that loads the kernels."""

    user_api = internal_api = "numgemm"
    filename_prefixes = ("libllvmlite", "llvmlite")

    def get_num_threads(self) -> int:
        count = _Reported(min(get_num_threads(), _threadpoolctl_limit))
        count.limit = _threadpoolctl_limit
        return count

    def set_num_threads(self, num_threads: Any) -> None:
        global _threadpoolctl_limit
        limit = getattr(num_threads, "limit", int(num_threads))
        _threadpoolctl_limit = min(limit, MOST_THREADS) if limit > 0 else MOST_THREADS

    def get_version(self) -> str:
        return f"llvmlite {llvmlite.__version__}"


threadpoolctl.register(_Controller)
