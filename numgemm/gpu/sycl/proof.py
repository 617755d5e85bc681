"""A driver may run nothing, or run a kernel wrongly, and report no error. So each device proves itself.

A few small results must equal NumPy's, which is remembered on disk for that device and driver. A device whose
portable kernels fail is refused. One that fails only on XMX gets the portable kernels.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

from numgemm.core import cache
from numgemm.core.arrays import HostArray
from numgemm.core.dtypes import FLOAT32, FLOATS, DType, value_range
from numgemm.core.errors import DeviceError
from numgemm.core.formula import SUM, FormulaBuilder, identity
from numgemm.core.problems import OUT, A, B, Problem, Product, Rows
from numgemm.core.script import Binding
from numgemm.core.strides import Shape, dense
from numgemm.gpu.common.binaries import installed_version
from numgemm.gpu.common.commands import Launch
from numgemm.gpu.common.family import Family, Machine, first_launch
from numgemm.gpu.matrix.family import MatrixProducts
from numgemm.gpu.matrix.routes import MatrixRoute
from numgemm.gpu.portable import products, rows
from numgemm.gpu.replay import Launches
from numgemm.gpu.site import GpuSite
from numgemm.gpu.sycl import xmx
from numgemm.gpu.tiles.instructions import Instruction

# The batch, M, N and K. Each passes the edge of a tile.
_PORTABLE_SHAPE = 24, 70, 72, 100  # with enough groups for several to run at once
_XMX_SHAPES = (1, 136, 144, 400), (1, 37, 131, 75)  # read in chunks, and element by element
_ROWS_SHAPE = 24, 1000
_LARGEST_FLOAT = 16  # whole numbers up to this have exact sums, in any order
_FILL = 2**30  # which no result reaches

_sound: set[Any] = set()  # devices


def require_sound(site: GpuSite, device: Any) -> None:
    """Raises `DeviceError` unless the portable kernels work on the site's `dpctl.SyclDevice`."""
    if device not in _sound:
        _once(_driver_of(device), lambda: _prove_portable(site))
        _sound.add(device)


def _driver_of(device: Any) -> Hashable:
    return device.name, device.driver_version, str(device.backend), installed_version("dpctl")


def _once(key: Hashable, prove: Callable[[], None]) -> None:
    def proved() -> bytes:
        prove()
        return b"proved"

    cache.stored(f"{cache.digest(key)}.proof", proved)


def _prove_portable(site: GpuSite) -> None:
    """Between them, these kernels use all that the others do: local memory, barriers and shuffles."""
    _prove_product(site, (FLOAT32,) * 3, _PORTABLE_SHAPE, functools.partial(products.prepare, site))
    formula, x = FormulaBuilder(), _whole_numbers(_ROWS_SHAPE, FLOAT32)
    element = formula.add("load", FLOAT32, detail=1)
    total = formula.apply("add", element, formula.reduce(SUM, element))
    steps = formula.finish(formula.add("write", FLOAT32, total, detail=OUT))
    launch = rows.prepare(site, Rows(x.shape, (FLOAT32,) * 2, (x.strides,) * 2, steps))
    _compare(site, "a sum of rows", launch, x + x.sum(-1, keepdims=True), x)


def _prove_product(
    site: GpuSite, types: tuple[DType, ...], shape: Shape, prepare: Callable[[Product], Launch | None]
) -> None:
    count, m, n, k = shape
    a, b = _whole_numbers((count, m, k), types[A]), _whole_numbers((count, n, k), types[B])
    turned, batch = b.swapaxes(1, 2), (count,) if count > 1 else ()
    expected = np.einsum("bmk,bnk->bmn", a.astype(np.float64), b.astype(np.float64)).astype(types[OUT])
    strides = dense(expected.shape, expected.itemsize), a.strides, turned.strides
    kept = tuple(x[-2 - len(batch) :] for x in strides)
    problem = Product(batch, m, n, k, types[OUT], types, kept, identity(types[OUT]))
    _compare(site, f"a product of {types[A]} and {types[B]}", prepare(problem), expected, a, b)


def _whole_numbers(shape: Shape, dtype: DType) -> HostArray:
    low, high = (-_LARGEST_FLOAT, _LARGEST_FLOAT) if dtype in FLOATS else value_range(dtype)
    values = np.random.default_rng(shape).integers(low, high, shape, endpoint=True)
    return values.astype(np.float32).astype(dtype)


def _compare(site: GpuSite, name: str, launch: Any, expected: HostArray, *operands: HostArray) -> None:
    result = np.full(expected.shape, _FILL, expected.dtype)  # so that a copy that does nothing fails too
    out = site.upload(result)
    bindings = [Binding(slot, 0) for slot in range(len(operands) + 1)]
    site.replay(Launches([(launch, bindings, slice(0, 0))]))([out, *map(site.upload, operands)], b"")
    site.read(result, out)
    if not np.array_equal(result, expected):
        raise DeviceError(f"{name} came out wrong on {site.device}, whose driver may need an update")


@dataclass(frozen=True)
class ProvenProducts(MatrixProducts):
    """The family of XMX products, each of whose instructions is proved when it is first wanted."""

    driver: Hashable  # and the device
    proved: set[Instruction] = field(default_factory=set)
    faults: list[DeviceError] = field(default_factory=list)

    def launch(self, machine: Machine, problem: Product, route: MatrixRoute) -> Launch:
        build = functools.partial(super().launch, machine, problem, route)
        return self._if_trusted(machine, problem, build) or first_launch([products], machine, problem)

    def prepare_all(self, machine: Machine, problem: Problem) -> None:
        self._if_trusted(machine, problem, functools.partial(super().prepare_all, machine, problem))

    def _if_trusted(self, machine: Machine, problem: Problem, build: Callable[[], Any]) -> Any:
        site, instruction = cast(GpuSite, machine), self.instruction_for(problem)
        if self.faults or not instruction:
            return None
        try:
            if instruction not in self.proved:
                _once((self.driver, instruction), lambda: self._prove(site, instruction))
                self.proved.add(instruction)
            return build()
        except DeviceError as error:
            _prove_portable(site)  # again, since the driver may have broken after their proof
            self.faults.append(error)
            if self.faults[0] is error:
                message = f"{machine.device} will use the portable kernels, since XMX failed there: {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
            return None

    def _prove(self, site: GpuSite, instruction: Instruction) -> None:
        for tile in self.tiles(instruction, site.limits):
            prepare = functools.partial(super().launch, site, route=MatrixRoute(tile))
            for shape in _XMX_SHAPES:
                _prove_product(site, instruction.types, shape, prepare)


@functools.cache
def families(device: Any, width: int) -> tuple[Family, ...]:
    """None for a device without XMX."""
    if not xmx.is_on(device, width):
        return ()
    return (ProvenProducts("xmx", xmx.instructions(width), xmx.TILES[width], _driver_of(device)),)
