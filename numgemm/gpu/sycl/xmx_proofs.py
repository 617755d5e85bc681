"""XMX's families, each of which proves itself when it is first wanted.

A device that fails any of these proofs, or fails to build such a kernel, gets the portable kernels.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import numpy as np

from numgemm.core.decoding import PLAIN, Decoding
from numgemm.core.dtypes import FLOAT32, HALVES, INT4, INT8, UINT4
from numgemm.core.errors import DeviceError
from numgemm.core.formula import FormulaBuilder, identity
from numgemm.core.problems import ONE_GROUP, Attention, AttentionForm, B, Problem, Product
from numgemm.core.strides import dense
from numgemm.gpu.common.commands import Launch
from numgemm.gpu.common.family import Family, Machine, first_launch
from numgemm.gpu.common.packing import plain_strides
from numgemm.gpu.matrix.attention.family import MatrixAttention
from numgemm.gpu.matrix.family import MatrixProducts
from numgemm.gpu.matrix.offers import Route
from numgemm.gpu.matrix.weights.family import WeightProducts
from numgemm.gpu.matrix.weights.multiplier import Multiplier
from numgemm.gpu.portable import products
from numgemm.gpu.site import GpuSite
from numgemm.gpu.sycl import proof, xmx
from numgemm.gpu.tiles.instructions import Instruction

Built = TypeVar("Built")
_Heads = tuple[Instruction, int]  # and their width

# Each size passes the edge of a tile. The first product is read in chunks, and the second is not.
_PRODUCT_SHAPES = (1, 136, 144, 400), (1, 37, 131, 75)
_M, _N, _K, _GROUP = 37, 131, 416, 32
_QUERIES, _KEYS = 70, 150
_SHARP = 2.0**10  # a scale at which a query's best key takes all the weight


def _for_products(site: GpuSite, family: MatrixProducts, problem: Problem) -> Iterable[Instruction]:
    return filter(None, [family.instruction_for(problem)])


def _prove_products(site: GpuSite, family: MatrixProducts, instruction: Instruction) -> None:
    for tile in family.tiles(instruction, site.limits):
        for shape in _PRODUCT_SHAPES:
            prepare = functools.partial(family.launch, site, route=Route(tile))
            proof.prove_product(site, instruction.types, shape, prepare)


def _for_weights(site: GpuSite, family: WeightProducts, problem: Problem) -> Iterable[Multiplier]:
    return {kernel.multiplier for kernel in family.kernels(problem, site.limits)}


def _prove_weights(site: GpuSite, family: WeightProducts, multiplier: Multiplier) -> None:
    """Checks a product of packed 4-bit integers. Beside floats they have groups, with whole-number scales."""
    sums, decoded, activations = multiplier.types
    a, b = (
        proof.whole_numbers((_M, _K), activations),
        proof.whole_numbers((_K, _N), INT4 if decoded == INT8 else UINT4),
    )
    scales, decoding, weights = [], PLAIN, b.astype(np.float64)
    if activations in HALVES:
        scales, formula = [proof.whole_numbers((_K // _GROUP, _N), FLOAT32)], FormulaBuilder()
        decoding = Decoding(scale=formula.finish(formula.add("load", FLOAT32, detail=B + 1)))
        weights *= scales[0].repeat(_GROUP, axis=0)
    expected, (packed, layout) = (a.astype(np.float64) @ weights).astype(sums), site.pack(site.upload(b))
    dtypes, strides = zip(*((x.dtype, x.strides) for x in (expected, a, b, *scales)), strict=True)
    problem = Product((), _M, _N, _K, sums, dtypes, strides, identity(sums), b_layout=layout)
    problem = plain_strides(problem._replace(b_decode=decoding, group_size=_GROUP if scales else ONE_GROUP))
    for kernel in family.kernels(problem, site.limits):
        launch, name = (
            family.launch(site, problem, Route(kernel)),
            f"a product of {activations} and {b.dtype}",
        )
        proof.compare(site, name, launch, expected, site.upload(a), packed, *map(site.upload, scales))


def _for_attention(site: GpuSite, family: MatrixAttention, problem: Problem) -> Iterable[_Heads]:
    pairs = family.kernels(site, problem) if isinstance(problem, Attention) else []
    kernels = [kernel for pair in pairs for kernel in pair.values()]
    return {(y, x.tile.width) for x in kernels for y in (x.scoring, x.weighing)}


def _prove_attention(site: GpuSite, family: MatrixAttention, subject: _Heads) -> None:
    """Keys are random signs, and each query is one of them. So it gets that key's value, exactly."""
    dtype, width, random = subject[0].types[B], subject[1], np.random.default_rng(0)
    k, v = (
        random.choice([-1.0, 1.0], (1, _KEYS, width)).astype(dtype),
        proof.whole_numbers((1, _KEYS, width), dtype),
    )
    chosen = random.permutation(_KEYS)[:_QUERIES]
    q, expected = k.take(chosen, axis=1), v.take(chosen, axis=1)
    strides = tuple((0, *dense(x.shape[1:], x.itemsize)) for x in (expected, q, k, v))
    problem = Attention(
        (), 1, _QUERIES, _KEYS, width, width, FLOAT32, (dtype,) * 4, strides, False, AttentionForm()
    )
    for kernel in family.kernels(site, problem)[0].values():
        launch, operands = family.launch(site, problem, kernel, 1), map(site.upload, (q, k, v))
        proof.compare(site, f"attention in {dtype}", launch, expected, *operands, numbers=[_SHARP])


@dataclass(frozen=True)
class _Proven:
    """`subjects` says what must be proved before a problem may run, and `prove` takes each of those."""

    family: Any
    subjects: Callable[[GpuSite, Any, Problem], Iterable[Hashable]]
    prove: Callable[[GpuSite, Any, Any], None]
    driver: Hashable  # and the device
    faults: list[DeviceError]  # of all its families
    proved: set[Hashable] = field(default_factory=set)

    def prepare(self, machine: Machine, problem: Problem) -> Launch | None:
        launch = self._if_trusted(machine, problem, lambda: self.family.prepare(machine, problem))
        if launch is None or (for_addresses := launch.realign) is None:
            return launch

        def realign(*aligned: bool) -> Launch:
            found = self._if_trusted(machine, problem, lambda: for_addresses(*aligned))
            return found or first_launch([products], machine, problem)

        return launch._replace(realign=realign)

    def prepare_all(self, machine: Machine, problem: Problem) -> None:
        self._if_trusted(machine, problem, lambda: self.family.prepare_all(machine, problem) or True)

    def _if_trusted(self, machine: Machine, problem: Problem, build: Callable[[], Built]) -> Built | None:
        """A family that declines proves nothing."""
        site = cast(GpuSite, machine)
        try:
            if self.faults or not (built := build()):
                return None
            for subject in set(self.subjects(site, self.family, problem)) - self.proved:
                key = self.driver, self.family.name, subject
                proof.once(key, functools.partial(self.prove, site, self.family, subject))
                self.proved.add(subject)
            return built
        except DeviceError as error:
            proof.prove_portable(site)  # The driver may have broken since their first proof.
            self.faults.append(error)
            if self.faults[0] is error:
                message = f"{machine.device} will use the portable kernels, since XMX failed there: {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
            return None


@functools.cache
def families(device: Any, width: int) -> tuple[Family, ...]:
    """The families on XMX, each proved before its first use. A device without XMX gets an empty tuple."""
    if not xmx.is_on(device, width):
        return ()
    plain, weights, attention = xmx.families(width)
    shared: tuple[Hashable, list[DeviceError]] = proof.driver_of(device), []
    return (
        _Proven(plain, _for_products, _prove_products, *shared),
        _Proven(weights, _for_weights, _prove_weights, *shared),
        _Proven(attention, _for_attention, _prove_attention, *shared),
    )
