"""How arrays are kept inside packed matrices and plans, and written into their pickles.

A stored array is plain data: it depends on no processor, NumPy version or array library.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from numgemm.calls.call import Held, view
from numgemm.core.arrays import HostArray
from numgemm.core.dtypes import BY_NAME, NIBBLES, UINT8
from numgemm.core.site import Site

FORMAT_VERSION = 1


def check_version(what: str, version: int) -> None:
    if version != FORMAT_VERSION:
        raise ValueError(
            f"this {what} was pickled in format {version} by a newer numgemm; "
            f"this one reads format {FORMAT_VERSION}, so upgrade it"
        )


def hold(name: str, value: Any, site: Site) -> Any:
    """A private copy at `site`. None and scalars stay as they are."""
    if value is None or type(value) in (bool, int, float):
        return value
    host = _host_copy(name, value)
    return Held(site, site.keep(site.upload(host))) if host.ndim else host[()]


def release(value: Any, site: Site) -> Any:
    """A copy of what `hold` returned, as an array of `site`'s library."""
    return site.export(site.upload(_host_copy("", value))) if type(value) is Held else value


def _host_copy(name: str, value: Any) -> HostArray:
    source, array = view(name, value)
    return source.download(array).copy()


def encode(value: Any) -> Any:
    """What `hold` returned, with an array as (type, shape, little-endian bytes)."""
    if value is None or type(value) in (bool, int, float):
        return value
    array = value.site.download(value.array) if type(value) is Held else np.asarray(value)
    raw = np.ravel(array).view(f"u{array.itemsize}").astype(f"<u{array.itemsize}")
    if array.dtype in NIBBLES:
        pairs = np.pad(raw & 15, (0, raw.size % 2))
        raw = pairs[::2] | pairs[1::2] << 4
    return array.dtype.name, array.shape, raw.tobytes()


def decode(encoded: Any) -> Any:
    if not isinstance(encoded, tuple):
        return encoded
    name, shape, content = encoded
    dtype = BY_NAME[name]
    raw = np.frombuffer(content, f"<u{dtype.itemsize}").astype(f"u{dtype.itemsize}")
    if dtype in NIBBLES:
        raw = np.stack([raw & 15, raw >> 4], axis=1).astype(UINT8).ravel()[: math.prod(shape)]
    return raw.view(dtype).reshape(shape)
