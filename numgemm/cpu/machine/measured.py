"""The choices that `python -m numgemm tune` measured, in a file beside the compiled kernels.

Its name is a digest of the machine and of the defaults that the choices beat. So machines may share the
folder, and a release with other defaults starts afresh. A damaged file counts as none.
"""

from __future__ import annotations

import hashlib
import json
from pathlib import Path

from numgemm.core import cache
from numgemm.cpu.machine.processor import cache_bytes, processor


def _name(defaults: object) -> str:
    return "tuning_" + hashlib.sha256(repr((processor(), cache_bytes(), defaults)).encode()).hexdigest()[:32]


def load(defaults: object) -> dict[str, int]:
    return json.loads(cache.read(_name(defaults)) or "{}")


def save(defaults: object, choices: dict[str, int]) -> Path:
    return cache.write(_name(defaults), json.dumps(choices).encode())
