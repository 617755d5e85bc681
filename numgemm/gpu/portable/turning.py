"""Elementwise work on inputs that are dense along another axis than the result, a tile at a time.

Threads read each input in its own order. Those of the other order then pass through local memory.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from numgemm.codegen.control import Variable, loop, when
from numgemm.codegen.convert import cast
from numgemm.codegen.evaluate import evaluate
from numgemm.codegen.values import Value, constant, minimum, select
from numgemm.core.dtypes import INT32, INT64, UINT32, UINT64, DType, raw_type
from numgemm.core.formula import Formula, loaded_slots
from numgemm.core.problems import OUT, Elementwise, Problem
from numgemm.core.strides import Shape, Strides, ceil_div
from numgemm.gpu.common.arguments import COLUMNS, ROWS, USUAL_AXES, Arguments, Block, Strided, split
from numgemm.gpu.common.commands import Grid, Launch
from numgemm.gpu.common.family import Machine
from numgemm.gpu.common.kernel import WORD, DeviceLimits, GpuTarget, Kernel, Needs
from numgemm.gpu.common.runs import from_words, load_element, store_element

_THREAD_BITS = 8
_THREADS = 1 << _THREAD_BITS
_LEAST_SIDE, _LEAST_ELEMENTS = 4, 2**14  # Less stays in the first-level cache, however it is read.
_SHORT_FORMULA, _LONG_FORMULA = 20, 100
_MOST_REGISTERS, _MOST_LEAN_REGISTERS = 40, 24  # for a thread's elements


class _Fields(NamedTuple):
    row_bits: Any  # A tile has 2**row_bits rows.
    column_bits: Any
    downs: Any
    acrosses: Any
    turned: Any  # has a bit for each slot that is dense along the rows' axis


class _Walk(NamedTuple):
    """A thread's elements in a tile. The i-th exists if `i * (down + across) < room`."""

    row: Value
    column: Value
    down: Value
    across: Value
    room: Value

    def places(self, matrix: Strided, count: int) -> list[tuple[Value, Value]]:
        """Each element's address, and whether it exists."""
        first = matrix.at(self.row, self.column)
        step = matrix.at(self.down, self.across) - matrix.address
        return [(first + step * i, (self.down + self.across) * i < self.room) for i in range(count)]

    def cells(self, pitch: Value, count: int, size: int) -> list[Value]:
        first, step = self.row * pitch + self.column, self.down * pitch + self.across
        return [(first + step * i) * size for i in range(count)]


@dataclass(frozen=True)
class TurningKernel(Kernel):
    block: Block
    formula: Formula
    each: int  # the elements of a thread

    @property
    def needs(self) -> Needs:
        cell = max(_cell(dtype).itemsize for dtype in loaded_slots(self.formula).values())
        size = self.block.size([self.formula])
        return Needs(_THREADS, size, (self.formula,), (self.each + 1) * _THREADS * cell, starts_early=True)

    def emit(self, gpu: GpuTarget) -> None:
        arguments, inputs = Arguments(gpu, self.block), loaded_slots(self.formula)
        fields = _Fields(*arguments.fields())
        rest, across = split(gpu.group(), fields.acrosses)
        rest, down = split(rest, fields.downs)
        addresses, _ = arguments.locate(rest, [OUT, *inputs])
        top, left = down << fields.row_bits, across << fields.column_bits
        corners = {slot: arguments.matrix(slot, x).at(top, left) for slot, x in addresses.items()}
        plain, turned = self._walks(gpu, fields, arguments.size(ROWS) - top, arguments.size(COLUMNS) - left)
        gpu.await_earlier_kernels()
        gpu.let_next_kernel_start()

        held: dict[int, list[Variable]] = {}
        for slot, dtype in inputs.items():
            walk = _Walk(
                *[select(fields.turned >> slot & 1 != 0, *x) for x in zip(turned, plain, strict=True)]
            )
            held[slot] = []
            for address, exists in walk.places(arguments.matrix(slot, corners[slot]), self.each):
                held[slot].append(cell := Variable(constant(0, _cell(dtype))))
                with when(exists):
                    cell.value = cast(load_element(address, raw_type(dtype)), _cell(dtype))
        pitch = cast((constant(1) << fields.column_bits) + 1, INT32)  # which puts a column in all the banks
        for slot, cells in held.items():
            dtype = _cell(inputs[slot])
            for _ in loop(0, fields.turned >> slot & 1):  # PoCL miscompiles barriers that a branch skips.
                for offset, cell in zip(turned.cells(pitch, self.each, dtype.itemsize), cells, strict=True):
                    gpu.store_local(offset, cell.value)
                gpu.barrier()
                for offset, cell in zip(plain.cells(pitch, self.each, dtype.itemsize), cells, strict=True):
                    cell.value = gpu.load_local(offset, dtype)
                gpu.barrier()
        for i, (address, exists) in enumerate(plain.places(arguments.matrix(OUT, corners[OUT]), self.each)):
            with when(exists):
                own = {slot: from_words([held[slot][i].value], dtype)[0] for slot, dtype in inputs.items()}
                store_element(address, evaluate(self.formula, lambda slot, _: own[slot], arguments.number))  # noqa: B023

    @staticmethod
    def _walks(gpu: GpuTarget, fields: _Fields, *left: Value) -> tuple[_Walk, _Walk]:
        """Neighbouring threads go along a row in the first, and down a column in the second."""
        thread, zero, walks = gpu.thread(), constant(0, INT32), []
        rows, columns = (cast(minimum(x, constant(_THREADS, INT64)), INT32) for x in left)
        for bits, near, far in ((fields.column_bits, columns, rows), (fields.row_bits, rows, columns)):
            bits = cast(bits, INT32)
            inner, outer = thread - (thread >> bits << bits), thread >> bits
            walks.append(
                (inner, outer, constant(_THREADS, INT32) >> bits, select(inner < near, far - outer, 0))
            )
        (column, row, down, room), (other_row, other_column, across, other_room) = walks
        return _Walk(row, column, down, zero, room), _Walk(other_row, other_column, zero, across, other_room)


def _cell(dtype: DType) -> DType:
    return UINT64 if dtype.itemsize == WORD else UINT32


def _kernel_for(problem: Problem, limits: DeviceLimits) -> TurningKernel | None:
    if not isinstance(problem, Elementwise) or not limits.is_gpu or limits.threads < _THREADS:
        return None
    formula, block = problem.formula, Block(len(problem.dtypes), len(_Fields._fields))
    registers = sum([_cell(dtype).itemsize // 4 for dtype in loaded_slots(formula).values()])
    most = _MOST_LEAN_REGISTERS if limits.is_lean else _MOST_REGISTERS
    each = 16 if 16 * registers <= most and len(formula) <= _SHORT_FORMULA and not limits.is_lean else 8
    if not 0 < each * registers <= most or len(formula) > _LONG_FORMULA or len(problem.shape) > USUAL_AXES:
        return None
    kernel = TurningKernel(block, formula, each)
    return kernel if kernel.needs.local_bytes <= limits.local_bytes else None


def densest_axis(shape: Shape, strides: Strides) -> int | None:
    """Of an array that moves along its last axis, if it is denser along another."""
    moving = [axis for axis, stride in enumerate(strides) if stride and shape[axis] > 1]
    axis = min(reversed(moving), key=lambda axis: abs(strides[axis]), default=None)
    return axis if strides[-1] and axis != len(shape) - 1 else None


def prepare_all(machine: Machine, problem: Problem) -> None:
    if kernel := _kernel_for(problem, machine.limits):
        machine.load(kernel)


def prepare(machine: Machine, problem: Problem) -> Launch | None:
    if not isinstance(problem, Elementwise) or math.prod(problem.shape) < _LEAST_ELEMENTS:
        return None
    axes = [densest_axis(problem.shape, strides) for strides in problem.strides]
    wanted = [axis for axis in axes if axis is not None and problem.shape[axis] >= _LEAST_SIDE]
    if not wanted or not (kernel := _kernel_for(problem, machine.limits)):
        return None
    axis, last = max(wanted, key=wanted.count), len(problem.shape) - 1
    order = [*[x for x in range(last) if x != axis], axis, last]
    shape, *strides = (tuple([own[x] for x in order]) for own in (problem.shape, *problem.strides))
    (*outer, rows, columns), bits = shape, (kernel.each * _THREADS - 1).bit_length()
    # Tiles are square, unless a side is short. No side has more elements than a group has threads.
    row_bits = max(min((rows - 1).bit_length(), bits // 2), bits - (columns - 1).bit_length())
    row_bits = max(min(row_bits, _THREAD_BITS), bits - _THREAD_BITS)
    downs, acrosses = ceil_div(rows, 1 << row_bits), ceil_div(columns, 1 << bits - row_bits)
    turned = sum([1 << slot for slot, own in enumerate(axes) if own == axis])
    fields, grid = (
        _Fields(row_bits, bits - row_bits, downs, acrosses, turned),
        Grid(math.prod(outer) * downs * acrosses),
    )
    command = kernel.block.command(machine.load(kernel), grid, fields, shape, strides)
    return Launch(f"{machine.device} elementwise in tiles", [command])
