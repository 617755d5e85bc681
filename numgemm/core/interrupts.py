"""Keeps Ctrl-C prompt and harmless while work runs that Python cannot, or must not, interrupt.

Python runs signal handlers on the main thread only, between any two bytecodes. Inside a compiler their
exceptions leave locks held and LLVM half-way, and inside a kernel they never run. So such work goes to
another thread, and the main one only waits for it.
"""

from __future__ import annotations

import _thread
import contextvars
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from numba.core.compiler_lock import global_compiler_lock

Result = TypeVar("Result")

# A wait with no limit misses a signal that another thread took, and on Windows any signal.
_WAKING_SECONDS = 0.05


def run_aside(work: Callable[[], Result], stop: Callable[[], object] | None = None) -> Result:
    """The result of `work`. After an interrupt it runs on unseen, or else `stop` ends it and is waited for.

    It uses `_thread`, since `threading` starts and joins in Python, where an interrupt breaks it too.
    """
    if _thread.get_ident() != threading.main_thread().ident or sys.is_finalizing():
        return work()
    if global_compiler_lock.is_locked():  # Another thread would wait for ever for the lock that this one has.
        return work()
    results: list[Any] = []
    errors: list[BaseException] = []
    working, unfinished = _thread.allocate_lock(), _thread.allocate_lock()
    is_wanted = unfinished.acquire()

    def run() -> None:
        try:
            with working:
                if is_wanted:
                    results.append(work())
        except BaseException as error:
            errors.append(error)
        unfinished.release()

    try:
        try:
            _thread.start_new_thread(contextvars.copy_context().run, (run,))
        except RuntimeError:  # Python starts no thread during `atexit`, or past the system's limit.
            run()
        while not unfinished.acquire(timeout=_WAKING_SECONDS):
            pass
    except BaseException:
        is_wanted = False
        if stop:
            stop()
            working.acquire()
            working.release()
        raise
    if errors:
        raise errors.pop()
    return results[0]
