"""A driver may run nothing, or run a kernel wrongly, and report no error. So each device proves itself.

A few small results must equal NumPy's, which is remembered on disk for that device and driver. A device whose
portable kernels fail is refused. `xmx_proofs` has the proofs of the matrix kernels.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from numgemm.core import cache
from numgemm.core.arrays import HostArray
from numgemm.core.dtypes import FLOAT32, FLOATS, DType, value_range
from numgemm.core.errors import DeviceError
from numgemm.core.formula import SUM, FormulaBuilder, identity
from numgemm.core.problems import NUMBER_BYTES, OUT, A, B, Product, Rows
from numgemm.core.script import Binding
from numgemm.core.strides import Shape, dense
from numgemm.gpu.common.binaries import installed_version
from numgemm.gpu.common.commands import Launch
from numgemm.gpu.portable import products, rows
from numgemm.gpu.replay import Launches
from numgemm.gpu.site import GpuSite

# The batch, M, N and K. Each passes the edge of a tile.
_PORTABLE_SHAPE = 24, 70, 72, 100  # with enough groups for several to run at once
_ROWS_SHAPE = 24, 1000
_LARGEST_FLOAT = 16  # whole numbers up to this have exact sums, in any order
_FILL = 2**15 + 2**8  # which every type holds

_sound: set[Any] = set()  # devices


def require_sound(site: GpuSite, device: Any) -> None:
    """Raises `DeviceError` unless the portable kernels work on the site's `dpctl.SyclDevice`."""
    if device not in _sound:
        once(driver_of(device), lambda: prove_portable(site))
        _sound.add(device)


def driver_of(device: Any) -> Hashable:
    return device.name, device.driver_version, str(device.backend), installed_version("dpctl")


def once(key: Hashable, prove: Callable[[], None]) -> None:
    def proved() -> bytes:
        prove()
        return b"proved"

    cache.stored(f"{cache.digest(key)}.proof", proved)


def prove_portable(site: GpuSite) -> None:
    """Between them, these kernels use all that the others do: local memory, barriers and shuffles."""
    prove_product(site, (FLOAT32,) * 3, _PORTABLE_SHAPE, functools.partial(products.prepare, site))
    formula, x = FormulaBuilder(), whole_numbers(_ROWS_SHAPE, FLOAT32)
    element = formula.add("load", FLOAT32, detail=1)
    total = formula.apply("add", element, formula.reduce(SUM, element))
    steps = formula.finish(formula.add("write", FLOAT32, total, detail=OUT))
    launch = rows.prepare(site, Rows(x.shape, (FLOAT32,) * 2, (x.strides,) * 2, steps))
    compare(site, "a sum of rows", launch, x + x.sum(-1, keepdims=True), site.upload(x))


def prove_product(
    site: GpuSite, types: tuple[DType, ...], shape: Shape, prepare: Callable[[Product], Launch | None]
) -> None:
    count, m, n, k = shape
    a, b = whole_numbers((count, m, k), types[A]), whole_numbers((count, n, k), types[B])
    turned, batch = b.swapaxes(1, 2), (count,) if count > 1 else ()
    expected = np.einsum("bmk,bnk->bmn", a.astype(np.float64), b.astype(np.float64)).astype(types[OUT])
    strides = dense(expected.shape, expected.itemsize), a.strides, turned.strides
    kept = tuple(x[-2 - len(batch) :] for x in strides)
    problem = Product(batch, m, n, k, types[OUT], types, kept, identity(types[OUT]))
    compare(
        site, f"a product of {types[A]} and {types[B]}", prepare(problem), expected, *map(site.upload, (a, b))
    )


def whole_numbers(shape: Shape, dtype: DType) -> HostArray:
    low, high = (-_LARGEST_FLOAT, _LARGEST_FLOAT) if dtype in FLOATS else value_range(dtype)
    values = np.random.default_rng(shape).integers(low, high, shape, endpoint=True)
    return values.astype(np.float32).astype(dtype)


def compare(
    site: GpuSite, name: str, launch: Any, expected: HostArray, *operands: Any, numbers: Sequence[float] = ()
) -> None:
    """The operands are on the device, and the numbers are float32."""
    result = np.full(expected.shape, _FILL, expected.dtype)  # so that a copy that does nothing fails too
    encoded = b"".join(np.float32(x).tobytes().ljust(NUMBER_BYTES, b"\0") for x in numbers)
    out = site.upload(result)
    bindings = [Binding(slot, 0) for slot in range(len(operands) + 1)]
    site.replay(Launches([(launch, bindings, slice(0, len(encoded)))]))([out, *operands], encoded)
    site.read(result, out)
    if not np.array_equal(result, expected):
        raise DeviceError(f"{name} came out wrong on {site.device}, whose driver may need an update")
