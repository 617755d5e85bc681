"""Elementwise work on inputs that are dense along another axis than the result, a tile at a time.

Threads read each input in runs along its own order. Those of the other order then pass through local memory.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from numgemm.codegen.control import Variable, loop, when
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, constant, minimum, select
from numgemm.core.dtypes import BOOL, BY_NAME, INT32, INT64, DType, raw_type
from numgemm.core.formula import Formula, loaded_slots
from numgemm.core.problems import OUT, Elementwise, Problem
from numgemm.core.strides import Shape, Strides, ceil_div
from numgemm.gpu.common.arguments import COLUMNS, ROWS, USUAL_AXES, Arguments, Block, Strided, split
from numgemm.gpu.common.commands import Grid, Launch
from numgemm.gpu.common.family import Machine
from numgemm.gpu.common.kernel import DeviceLimits, GpuTarget, Kernel, Needs
from numgemm.gpu.common.runs import (
    VECTOR_BYTES,
    SpacedRun,
    assign,
    from_words,
    lies_in_vectors,
    result_words,
    scalars,
    values_of,
    word_cells,
)

_THREAD_BITS = 8
_THREADS = 1 << _THREAD_BITS
_LEAST_SIDE, _LEAST_ELEMENTS = 4, 2**14  # Less stays in the first-level cache, however it is read.
_LEAST_LINES, _LEAST_SCALARS = 12, 20
_LEAST_USED, _LEAST_USED_OF_MATRICES = 25, 40  # per cent of the tiles
_SHORT_FORMULA, _LONG_FORMULA = 40, 100
_MOST_REGISTERS, _MOST_LEAN_REGISTERS = 40, 24  # for a thread's elements
_MOST_LANES = 8


class _Fields(NamedTuple):
    row_bits: Any  # A tile has 2**row_bits rows.
    column_bits: Any
    downs: Any
    acrosses: Any
    turned: Any  # has a bit for each slot that is dense along the rows' axis


class _Walk(NamedTuple):
    """A thread's runs in a tile. They lie at one place in lines that are `step` apart."""

    place: Value
    line: Value
    step: Value
    room: Value  # the lines from the first to the array's edge, or 0 if that place lies past it

    def runs(self, lines: Strided, count: int) -> Iterator[tuple[Strided, Value]]:
        """Where each starts, and whether it exists."""
        first, leap = lines.at(self.line, self.place), lines.row_stride * cast(self.step, INT64)
        for i in range(count):
            yield lines._replace(address=first + leap * i), self.step * i < self.room


@dataclass(frozen=True)
class TurningKernel(Kernel):
    block: Block
    formula: Formula
    each: int  # the elements of a thread
    lanes: int = 1  # of a run. Both sides of the problem are multiples of it

    @property
    def needs(self) -> Needs:
        widest = max(dtype.itemsize for dtype in loaded_slots(self.formula).values())
        size = self.block.size([self.formula])
        return Needs(_THREADS, size, (self.formula,), self.each * _THREADS * widest, starts_early=True)

    def emit(self, gpu: GpuTarget) -> None:
        arguments, inputs, lanes = Arguments(gpu, self.block), loaded_slots(self.formula), self.lanes
        fields, count = _Fields(*arguments.fields()), self.each // lanes
        rest, across = split(gpu.group(), fields.acrosses)
        rest, down = split(rest, fields.downs)
        top, left, tiles = down << fields.row_bits, across << fields.column_bits, {}
        for slot, address in arguments.locate(rest, [OUT, *inputs])[0].items():
            matrix = arguments.matrix(slot, address)
            tiles[slot] = matrix._replace(address=matrix.at(top, left))
        rows, columns = arguments.size(ROWS) - top, arguments.size(COLUMNS) - left
        plain = self._walk(gpu, fields.column_bits, columns, rows)
        turned = self._walk(gpu, fields.row_bits, rows, columns)
        run = SpacedRun(constant(0), constant(lanes, INT32), lanes, constant(1))
        gpu.await_earlier_kernels()
        gpu.let_next_kernel_start()

        held = {slot: [word_cells(dtype, lanes) for _ in range(count)] for slot, dtype in inputs.items()}
        for slot, dtype in inputs.items():
            is_turned, (address, *strides) = fields.turned >> slot & 1 != 0, tiles[slot]
            walk = _Walk(*[select(is_turned, *pair) for pair in zip(turned, plain, strict=True)])
            lines = Strided(address, *[select(is_turned, *x) for x in (strides[::-1], strides)])
            for cells, (start, exists) in zip(held[slot], walk.runs(lines, count), strict=True):
                with when(exists):
                    assign(cells, run.load(start, dtype))
        for slot, dtype in inputs.items():
            for _ in loop(0, fields.turned >> slot & 1):  # PoCL miscompiles barriers that a branch skips.
                self._turn(gpu, cast(fields.column_bits, INT32), (turned, plain), held[slot], raw_type(dtype))
        # All results come before any store, so that their steps can overlap.
        words = [{slot: values_of(cells[i]) for slot, cells in held.items()} for i in range(count)]
        results = [result_words(self.formula, own, arguments, [None] * lanes) for own in words]
        for result, (start, exists) in zip(results, plain.runs(tiles[OUT], count), strict=True):
            with when(exists):
                run.store(start, result, BY_NAME[self.formula[-1].dtype], [constant(True, BOOL)])

    def _walk(self, gpu: GpuTarget, side_bits: Value, length: Value, lines: Value) -> _Walk:
        """Neighbouring threads take neighbouring runs of a line."""
        bits = cast(side_bits, INT32) - (self.lanes.bit_length() - 1)
        length, lines = (cast(minimum(x, _THREADS), INT32) for x in (length, lines))
        line = gpu.thread() >> bits
        place = (gpu.thread() - (line << bits)) * self.lanes
        return _Walk(place, line, constant(_THREADS, INT32) >> bits, select(place < length, lines - line, 0))

    def _turn(
        self, gpu: GpuTarget, bits: Value, walks: tuple[_Walk, _Walk], runs: list[list[Variable]], raw: DType
    ) -> None:
        (turned, plain), mixed = walks, (constant(1, INT32) << bits) - self.lanes

        def offset(row: Value, column: Value) -> Value:
            """Each run of rows has its columns in another order, which spreads a column over the banks."""
            return ((row << bits) + (column ^ row & mixed)) * raw.itemsize

        for i, cells in enumerate(runs):
            first = offset(turned.place, turned.line + turned.step * i)
            for lane, x in enumerate(from_words(values_of(cells), raw)):
                gpu.store_local(first + (constant(lane * raw.itemsize, INT32) << bits), x)
        gpu.barrier()
        for i, cells in enumerate(runs):
            at = offset(plain.line + plain.step * i, plain.place)
            assign(cells, scalars(gpu.load_local(at, cells[0].value.dtype, len(cells) * (len(cells) > 1))))
        gpu.barrier()


def _kernels(problem: Problem, limits: DeviceLimits) -> list[TurningKernel]:
    """The one for single elements, and then the one for vectors. There may be none."""
    if not isinstance(problem, Elementwise) or not limits.is_gpu or limits.threads < _THREADS:
        return []
    formula, block = problem.formula, Block(len(problem.dtypes), len(_Fields._fields))
    registers = sum([ceil_div(dtype.itemsize, 4) for dtype in loaded_slots(formula).values()])
    most = _MOST_LEAN_REGISTERS if limits.is_lean else _MOST_REGISTERS
    each = 16 if 16 * registers <= most and len(formula) <= _SHORT_FORMULA and not limits.is_lean else 8
    if not 0 < each * registers <= most or len(formula) > _LONG_FORMULA or len(problem.shape) > USUAL_AXES:
        return []
    kernel = TurningKernel(block, formula, each)
    lanes = min(VECTOR_BYTES // max(dtype.itemsize for dtype in problem.dtypes), _MOST_LANES)
    return [kernel, replace(kernel, lanes=lanes)] if kernel.needs.local_bytes <= limits.local_bytes else []


def densest_axis(shape: Shape, strides: Strides) -> int | None:
    """Of an array that moves along its last axis, if it is denser along another."""
    moving = [axis for axis, stride in enumerate(strides) if stride and shape[axis] > 1]
    axis = min(reversed(moving), key=lambda axis: abs(strides[axis]), default=None)
    return axis if strides[-1] and axis != len(shape) - 1 else None


def _has_vectors(problem: Elementwise, turned: int, lanes: int) -> bool:
    for slot, (dtype, (*outer, down, along)) in enumerate(zip(problem.dtypes, problem.strides, strict=True)):
        pitch, step = (along, down) if turned >> slot & 1 else (down, along)
        if not lies_in_vectors(dtype, lanes, *outer, pitch, step):
            return False
    return (problem.shape[-2] | problem.shape[-1]) % lanes == 0


def prepare_all(machine: Machine, problem: Problem) -> None:
    for kernel in _kernels(problem, machine.limits):
        machine.load(kernel)


def prepare(machine: Machine, problem: Problem) -> Launch | None:
    if not isinstance(problem, Elementwise) or math.prod(problem.shape) < _LEAST_ELEMENTS:
        return None
    axes = [densest_axis(problem.shape, strides) for strides in problem.strides]
    wanted = [axis for axis in axes if axis is not None and problem.shape[axis] >= _LEAST_SIDE]
    if not wanted or not (kernels := _kernels(problem, machine.limits)):
        return None
    axis, last = max(wanted, key=wanted.count), len(problem.shape) - 1
    order = [*[x for x in range(last) if x != axis], axis, last]
    shape, *strides = (tuple([own[x] for x in order]) for own in (problem.shape, *problem.strides))
    (*outer, rows, columns), bits = shape, (kernels[0].each * _THREADS - 1).bit_length()
    # Tiles are square, unless a side is short. No side has more elements than a group has threads.
    row_bits = max(min((rows - 1).bit_length(), bits // 2), bits - (columns - 1).bit_length())
    row_bits = max(min(row_bits, _THREAD_BITS), bits - _THREAD_BITS)
    downs, acrosses = ceil_div(rows, 1 << row_bits), ceil_div(columns, 1 << bits - row_bits)
    turned = sum([1 << slot for slot, own in enumerate(axes) if own == axis])
    has_vectors = _has_vectors(
        problem._replace(shape=shape, strides=tuple(strides)), turned, kernels[1].lanes
    )
    least_used = _LEAST_USED
    if axis == last - 1:  # The plain kernel then finds a narrow matrix's lines in the cache.
        if columns < _LEAST_LINES or (not has_vectors and (rows < _LEAST_LINES or columns < _LEAST_SCALARS)):
            return None
        least_used = _LEAST_USED_OF_MATRICES
    if 100 * rows * columns < least_used * downs * acrosses << bits:
        return None
    kernel, grid = kernels[has_vectors], Grid(math.prod(outer) * downs * acrosses)
    fields = _Fields(row_bits, bits - row_bits, downs, acrosses, turned)
    command = kernel.block.command(machine.load(kernel), grid, fields, shape, strides)
    return Launch(f"{machine.device} elementwise in tiles", [command])
