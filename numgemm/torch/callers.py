"""Finds out who is calling, where a library gives no other sign of it."""

from __future__ import annotations

import traceback


def is_called_from(module: str, function: str | None = None) -> bool:
    return any(
        frame.f_globals.get("__name__") == module and function in (None, frame.f_code.co_name)
        for frame, _ in traceback.walk_stack(None)
    )
