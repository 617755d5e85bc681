"""Has Numba compile a caller again if it cached that one with another build of numgemm.

Numba watches only the caller's own file, yet its cached code holds ours: the checks and a call's layout.
"""

from __future__ import annotations

import functools
import re
from typing import Any

from numba.core.caching import IndexDataCacheFile

from numgemm.core import cache

_PREFIX = "numgemm_matmul_for_"
_MARKS = re.compile(_PREFIX.encode() + rb"\w+")


@functools.cache
def mark() -> str:
    """Every compiled caller holds this word."""
    return _PREFIX + cache.digest("a compiled caller")


def _is_stale(entry: Any) -> bool:
    if isinstance(entry, bytes):
        return any(found != mark().encode() for found in _MARKS.findall(entry))
    return isinstance(entry, tuple) and any(map(_is_stale, entry))


def reject_stale_callers() -> None:
    load = IndexDataCacheFile.load

    def load_unless_stale(self: IndexDataCacheFile, key: Any) -> Any:
        return None if _is_stale(entry := load(self, key)) else entry

    IndexDataCacheFile.load = load_unless_stale  # type: ignore[method-assign]
