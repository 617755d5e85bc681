"""Keeps arrays alive until the device has finished with them.

dpctl's own way, `_submit_keep_args_alive`, is a task on the queue that takes the GIL. dpnp holds the GIL
while it waits for such tasks, as after a barrier, and the process then hangs. So a thread drops the arrays.
It polls, since a wait for an event can hold a lock that every submission needs.
"""

from __future__ import annotations

import queue
import threading
import time
from typing import Any

_POLL_SECONDS = 0.001

# Events, and what each keeps alive.
_pending: queue.SimpleQueue[tuple[Any, object]] = queue.SimpleQueue()


def _poll(event: Any) -> None:
    try:
        while event.execution_status.name != "complete":
            time.sleep(_POLL_SECONDS)
    except ValueError:  # dpctl has no status for work that failed
        event.wait()


def _release() -> None:
    while True:
        event, objects = _pending.get()
        if isinstance(event, threading.Event):
            event.set()
        else:
            _poll(event)
        del event, objects


_releaser, _starting = threading.Thread(target=_release, name="numgemm-sycl", daemon=True), threading.Lock()


def hold(objects: object, event: Any) -> None:
    if _releaser.ident is None:
        with _starting:
            if _releaser.ident is None:
                _releaser.start()
    _pending.put((event, objects))


def release_all() -> None:
    """Waits until all that is held now has been dropped."""
    if _releaser.is_alive():
        _pending.put((reached := threading.Event(), None))
        reached.wait()
