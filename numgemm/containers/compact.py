"""A compact matrix on the host: how its bytes are written, and read back as a `Quantized`'s arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from numgemm.containers import pickling
from numgemm.core.arrays import HostArray, aligned_bytes
from numgemm.core.compact import COMPACT, PANEL, QUADS, STEP, Compact
from numgemm.core.dtypes import FLOAT16, INT8, NIBBLES, UINT8, UINT32
from numgemm.core.strides import Shape, ceil_div
from numgemm.cpu.sites import NUMPY
from numgemm.lowering import elementwise
from numgemm.lowering.executable import run_now
from numgemm.lowering.operands import Operand, Recipe, fixed_number
from numgemm.lowering.program import Program

_WEIGHTS_AT_ONCE = 1 << 20  # so that the temporaries stay in the cache


class Fields(NamedTuple):
    """Of some blocks, which lie along the first axis of each array."""

    codes: HostArray  # a byte each
    units: tuple[HostArray, ...]
    multipliers: tuple[HostArray, ...] = ()  # for each byte of a group


class CompactMatrix:
    """It never changes, so a `Quantized` and all that is packed from it share one."""

    def __init__(self, form: Compact, shape: Shape) -> None:
        *stack, k, n = shape
        self.form, self.shape = form, shape
        self.data = aligned_bytes((*stack, ceil_div(n, PANEL) * PANEL * form.column_bytes(k)))

    def _runs(self) -> Iterator[tuple[tuple[Any, ...], HostArray]]:
        """A few panels at a time: the index of their columns in an array of `(..., N)`, and their blocks."""
        form, (*stack, k, _) = self.form, self.shape
        block = [
            ("units", FLOAT16, (form.terms, PANEL)),
            ("multipliers", UINT8, (form.length // form.group_size, form.multiplier_bytes, PANEL)),
            ("words", UINT32, (form.length // STEP, sum(form.planes), PANEL)),
        ]
        for index in np.ndindex(*stack) if self.data.size else ():
            count = ceil_div(_WEIGHTS_AT_ONCE, k * PANEL)
            panels = self.data[index].view(block).reshape(-1, k // form.length)
            for first in range(0, len(panels), count):
                yield (*index, slice(first * PANEL, (first + count) * PANEL)), panels[first : first + count]

    def fill(self, blocks: HostArray, read: Callable[[HostArray], Fields]) -> None:
        """From a file's blocks, of shape `(..., N, K / length)`."""
        for columns, target in self._runs():
            source = blocks[columns]
            if missing := -len(source) % PANEL:
                source = np.concatenate([source, np.zeros((missing, source.shape[1]), source.dtype)])
            codes, units, multipliers = read(source.ravel())
            run_now(NUMPY, _Shuffle(self.form, to_planes=True), target["words"], _quads(codes, target))
            for name, parts in (("multipliers", multipliers), ("units", units)):
                for i, part in enumerate(parts):
                    place = _by_column(target[name][..., i, :])
                    place[...] = np.ascontiguousarray(part).view(place.dtype).reshape(place.shape)

    def decode(self) -> dict[str, Any]:
        """New arrays: the `values`, `scale` and `offset` of a `Quantized`."""
        form, (*stack, k, n) = self.form, self.shape
        values = np.empty((*stack, n, k), UINT8)
        terms = [np.empty((*stack, k // form.group_size, n), form.term_type) for _ in range(form.terms)]
        for columns, source in self._runs():
            count = len(values[columns])
            values[columns] = self._values(source).reshape(-1, k)[:count]
            for term, found in zip(terms, self._terms(source), strict=True):
                term.swapaxes(-1, -2)[columns] = _by_column(found).reshape(-1, k // form.group_size)[:count]
        scale, offset = (*terms, None)[:2]
        return {"values": values.view(form.dtype).swapaxes(-1, -2), "scale": scale, "offset": offset}

    def _values(self, blocks: HostArray) -> HostArray:
        form = self.form
        codes = np.empty(blocks.size * PANEL * form.length, UINT8)
        run_now(NUMPY, _Shuffle(form, to_planes=False), _quads(codes, blocks), blocks["words"])
        if form.table:  # NumPy looks up two codes as soon as one.
            table = np.resize(np.array(form.table, np.uint16), 256)
            codes = (table[:16, None] << 8 | table).take(codes.view("<u2")).view(UINT8)
        return codes - form.bias & 15 if form.dtype in NIBBLES else codes - form.bias

    def _terms(self, blocks: HostArray) -> Iterator[HostArray]:
        stored, width = blocks["multipliers"], self.form.multiplier_bits
        for i in range(self.form.terms):
            term = blocks["units"][..., i : i + 1, :].astype(self.form.term_type)
            if width:
                times = stored[..., i, :].view(INT8) if width == 8 else stored[..., 0, :] >> 4 * i & 15
                with np.errstate(invalid="ignore"):  # an infinite unit times 0
                    term = term * times
            yield term

    def encode(self, wrap: Callable[[memoryview], Any] = bytes) -> tuple[str, Shape, Any]:
        return self.form.name, self.shape, wrap(self.data.reshape(-1).data.toreadonly())

    @staticmethod
    def from_pickle(encoded: tuple[str, Shape, Any]) -> CompactMatrix:
        """It is called inside `pickling.reading`."""
        if len(encoded) != 3 or len(encoded[1]) not in (2, 3):
            raise TypeError("its blocks are not a format, the shape of a matrix or a stack, and bytes")
        name, shape, content = encoded
        if name not in COMPACT:
            raise ValueError(f"the pickle holds blocks of {name}, a format of a newer numgemm, so upgrade it")
        form, (*stack, k, n) = COMPACT[name], shape
        if min(shape) < 1 or k % form.length:
            raise TypeError(f"blocks of {name} cannot have the shape {shape}")
        stored = pickling.decode(
            ("uint8", (*stack, ceil_div(n, PANEL) * PANEL * form.column_bytes(k)), content)
        )
        (matrix := CompactMatrix(form, tuple(shape))).data[...] = stored
        return matrix


@dataclass(frozen=True)
class _Shuffle:
    """Lowers the move of bits from quads to the words of planes, or back. Both lie along the fourth axis."""

    form: Compact
    to_planes: bool

    def __call__(self, program: Program, target: Operand, source: Operand) -> None:
        def word(x: Operand, index: int) -> Operand:
            (*shape, _, n), (*strides, step, across) = program.shape(x), program.strides[x.place]
            return program.view(x, (*shape, n), (*strides, across), index * step)

        moves = [
            ((quad, x.place), (x.word, x.shift), x.mask)
            for quad in range(QUADS)
            for x in self.form.bits_of(quad)
        ]
        recipes = [(Recipe(), list[int]()) for _ in range(program.shape(target)[3])]
        for *ends, mask in moves:
            (start, down), (end, up) = ends if self.to_planes else ends[::-1]
            recipe, parts = recipes[end]
            steps = zip(("right_shift", "bitwise_and", "left_shift"), (down, mask, up), strict=True)
            x = recipe.read(word(source, start), UINT32)
            parts.append(recipe.fold(x, [(op, fixed_number(number, UINT32)) for op, number in steps]))
        for index, (recipe, parts) in enumerate(recipes):
            joined = functools.reduce(functools.partial(recipe.apply, "bitwise_or"), parts)
            elementwise.store(program, word(target, index), recipe.fused(joined, UINT32))


def _quads(codes: HostArray, blocks: HostArray) -> HostArray:
    """A view of the columns' codes, with the axes of those blocks' words."""
    return np.moveaxis(codes.view(UINT32).reshape(len(blocks), PANEL, blocks.shape[1], -1, QUADS), 1, -1)


def _by_column(x: HostArray) -> HostArray:
    """A view of `(panel, block, ..., column)` as `(panel, column, block, ...)`."""
    return np.moveaxis(x, -1, 1)
