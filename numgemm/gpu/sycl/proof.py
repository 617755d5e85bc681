"""The family of XMX products. No real device has run them for us, so each device must prove them first.

An instruction is trusted once a few small products agree with the portable kernel's, which is remembered on
disk for that device and driver. After a mismatch or a failed build, the device gets the portable kernels.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

from numgemm.core import cache
from numgemm.core.dtypes import FLOATS, DType, value_range
from numgemm.core.errors import DeviceError
from numgemm.core.formula import identity
from numgemm.core.problems import OUT, A, B, Launch, Problem, Product
from numgemm.gpu.common.family import Family, Machine, first_launch
from numgemm.gpu.matrix.family import MatrixProducts
from numgemm.gpu.matrix.routes import MatrixRoute
from numgemm.gpu.portable import products
from numgemm.gpu.site import GpuSite
from numgemm.gpu.sycl import xmx
from numgemm.gpu.sycl.lifetimes import HoldingLaunch
from numgemm.gpu.tiles.instructions import Instruction

# M, N and K. Each passes the edge of a tile; the first is read in chunks, and the second element by element.
_SHAPES = (136, 144, 400), (37, 131, 75)
_LARGEST_FLOAT = 16  # whole numbers up to this have exact sums, in any order


@dataclass(frozen=True)
class ProvenProducts(MatrixProducts):
    driver: Hashable  # and the device
    proved: set[Instruction] = field(default_factory=set)
    faults: list[DeviceError] = field(default_factory=list)

    def launch(self, machine: Machine, problem: Product, route: MatrixRoute) -> Launch:
        build = functools.partial(super().launch, machine, problem, route)
        return self._if_trusted(machine, problem, build) or first_launch([products], machine, problem)

    def prepare_all(self, machine: Machine, problem: Problem) -> None:
        self._if_trusted(machine, problem, functools.partial(super().prepare_all, machine, problem))

    def _if_trusted(self, machine: Machine, problem: Problem, build: Callable[[], Any]) -> Any:
        instruction = self.instruction_for(problem)
        if self.faults or not instruction:
            return None
        try:
            if instruction not in self.proved:
                name = cache.digest((self.driver, instruction))
                cache.stored(f"{name}.proof", lambda: self._prove(cast(GpuSite, machine), instruction))
                self.proved.add(instruction)
            return build()
        except DeviceError as error:
            self.faults.append(error)
            if self.faults[0] is error:
                message = f"{machine.device} will use the portable kernels, since XMX failed there: {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
            return None

    def _prove(self, site: GpuSite, instruction: Instruction) -> bytes:
        """Raises `DeviceError` unless every tile is right."""
        generator, types = np.random.default_rng(0), instruction.types

        def random(lines: int, k: int, dtype: DType) -> Any:
            low, high = (-_LARGEST_FLOAT, _LARGEST_FLOAT) if dtype in FLOATS else value_range(dtype)
            values = generator.integers(low, high, (lines, k), endpoint=True)
            return site.upload(values.astype(np.float32).astype(dtype))

        def result(launch: Any, shape: tuple[int, int], *factors: Any) -> Any:
            out = site.upload(np.full(shape, 2**30, types[OUT]))
            HoldingLaunch(launch)((out, *factors), b"")
            return site.download(out)

        for m, n, k in _SHAPES:
            a, b, size = random(m, k, types[A]), random(n, k, types[B]), types[OUT].itemsize
            strides = (n * size, size), a.strides, b.strides[::-1]
            problem = Product((), m, n, k, types[OUT], types, strides, identity(types[OUT]))
            expected = result(products.prepare(site, problem), (m, n), a, b)
            for tile in self.tiles(instruction, site.limits):
                launch = super().launch(site, problem, MatrixRoute(tile))
                if not np.array_equal(result(launch, (m, n), a, b), expected):
                    raise DeviceError(f"a product of {types[A]} and {types[B]} came out wrong")
        return b"proved"


@functools.cache
def families(device: Any, width: int) -> tuple[Family, ...]:
    """None for a device without XMX."""
    if not xmx.is_on(device, width):
        return ()
    driver = device.name, device.driver_version, str(device.backend)
    return (ProvenProducts("xmx", xmx.instructions(width), xmx.TILES[width], driver),)
