"""Turns each kernel of a schedule into problems."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from numgemm.core.dtypes import FLOAT64
from numgemm.core.formula import SUM, Reduction
from numgemm.core.strides import Shape, ceil_div, merge_axes, round_up
from numgemm.graph import views
from numgemm.graph.formulas import KernelFormula, formula_of
from numgemm.graph.fusion import box_of
from numgemm.graph.kernels import Box, Kernel, Slabs, is_fresh
from numgemm.graph.nodes import Node, Place
from numgemm.lowering import elementwise, rows
from numgemm.lowering.fused import boxes
from numgemm.lowering.fused.arithmetic import Arithmetic
from numgemm.lowering.fused.memory import Memory
from numgemm.lowering.fused.routines import MatrixProduct, Splicer
from numgemm.lowering.operands import BoundFormula, Number, NumberPacker, Operand
from numgemm.lowering.product import LEAST_SYMMETRIC
from numgemm.lowering.product_request import Sequel

_LONG_RUN = 16  # elements, which fill a vector
_LEAST_REUSE = 16  # of an array that is worth laying out anew
# A product packs its factors for each slab, and each takes planning. So slabs may grow by the last factor.
_LEAST_PRODUCT_ROWS, _MOST_SLABS, _MOST_GROWTH = 256, 256, 4


class Launcher:
    def __init__(self, memory: Memory, arithmetic: Arithmetic) -> None:
        self.memory, self.arithmetic = memory, arithmetic
        self.program, self.schedule = memory.program, memory.schedule
        self._splicer = Splicer(self.program)
        self._origins: list[Kernel | None] = []
        self._written_reshapes: set[Node] = set()

    def launch_all(self) -> list[Kernel | None]:
        kernels = [x for x in self.schedule.kernels if isinstance(x, Kernel)]
        targets = [x.target.node for kernel in kernels for x in kernel.outputs]
        for node in targets + [x.node.target.base for x in kernels if x.node and x.node.target]:
            while node.op == "reshape":
                self._written_reshapes.add(node)
                node = node.arguments[0].base
        idle = self._idle()
        for kernel in self.schedule.kernels:
            if isinstance(kernel, Slabs):
                if not idle.issuperset([x for x, _ in kernel.kernels]):
                    self._slabs(kernel)
            elif kernel not in idle:
                self._kernel(kernel, self._whole(kernel))
        self.memory.bring_home()
        return self._origins + [None] * (len(self.program.work) - len(self._origins))

    def _idle(self) -> set[Kernel]:
        """Those that only lead to empty arrays, whose other axes may be endless."""
        schedule, idle, read = self.schedule, set(), {*self.schedule.placed}
        for each in reversed(schedule.kernels):
            for kernel in [x for x, _ in each.kernels[::-1]] if isinstance(each, Slabs) else [each]:
                if kernel.node is not None:  # It still makes its checks.
                    is_needed = 0 not in self.memory.sizes((kernel.node.target or kernel.node).shape)
                else:
                    sizes = self.memory.sizes(kernel.shape)
                    is_needed = any(
                        (node in read or node.op == "result" or not is_fresh(node))
                        and 0 not in [sizes[axis] for axis in views.axes_in(access)]
                        for _, (node, access) in kernel.outputs
                    )
                    idle |= set() if is_needed else {kernel}
                read.update([x.node for x in kernel.loads if is_needed])
        return idle

    def _kernel(self, kernel: Kernel, box: Box) -> None:
        if kernel.node is None:
            self._formula(kernel, box)
        elif kernel.node.op == "reshape":
            self.memory.reshape(kernel.node, kernel.node in self._written_reshapes)
        else:
            self._call(kernel.node)
        self._note_origin(kernel)

    def _whole(self, kernel: Kernel) -> Box:
        is_deep = kernel.product is not None and kernel.product.node.detail.is_matrix_product
        return boxes.whole(self.memory.sizes([*map(kernel.length, range(len(kernel.shape) + is_deep))]))

    def _note_origin(self, kernel: Kernel) -> None:
        self._origins += [kernel] * (len(self.program.work) - len(self._origins))

    def _slabs(self, slabs: Slabs) -> None:
        memory, (first, axis) = self.memory, slabs.kernels[0]
        size = self._slab_size(slabs, length := memory.values[first.length(axis)])
        starts, arrays = range(0, length, size), {}
        for node, own in slabs.local.items():
            arrays[node] = self.program.new(
                boxes.along(boxes.whole(memory.sizes(node.shape)), own, 0, size).sizes, node.dtype
            )
        sums = {x.outputs[0].target.node: x for x, own in slabs.kernels if x.sums_along(own)}
        homes = {node: memory.array(node) for node in sums}
        totals = {
            node: self.program.new((len(starts), *memory.sizes(node.shape)), node.dtype) for node in sums
        }
        for index, start in enumerate(starts):
            for node, own in slabs.local.items():
                memory.keep_slab(node, arrays[node], own, start)
            for node, array in totals.items():
                step, *strides = self.program.strides[array.place]
                memory.put(
                    node, self.program.view(array, memory.sizes(node.shape), tuple(strides), index * step)
                )
            for kernel, own in slabs.kernels:
                self._kernel(kernel, boxes.along(self._whole(kernel), own, start, min(size, length - start)))
        for node, kernel in sums.items():
            memory.put(node, homes[node])
            rows.combine(
                self.program, totals[node], 0, homes[node], kernel.folds[0].detail[0] if kernel.folds else SUM
            )
            self._note_origin(kernel)

    def _slab_size(self, slabs: Slabs, length: int) -> int:
        memory, (_, slab_bytes, forced) = self.memory, self.schedule.thresholds
        if forced is not None:  # The program is only compiled.
            return int(length)
        for matrix, axis in slabs.shared.items():
            steps = [*map(abs, self.program.strides[memory.array(matrix).place])]
            if steps[axis] < max(steps):  # Its slabs would not be runs of memory.
                return int(length)
        widest = max(
            [
                math.prod(memory.sizes(x.shape)) * x.dtype.itemsize // memory.values[x.shape[axis]]
                for x, axis in (slabs.local | slabs.shared).items()
            ]
        )
        fitting = max(slab_bytes // widest, 1)
        packs = not slabs.shared and any(x.product and own >= len(x.shape) - 2 for x, own in slabs.kernels)
        wanted = max(ceil_div(length, _MOST_SLABS), _LEAST_PRODUCT_ROWS * packs)
        size = max(fitting, min(wanted, fitting * _MOST_GROWTH))
        if any(
            x.sums_along(own) for x, own in slabs.kernels
        ):  # Each slab leaves totals of the size of a row.
            size = max(size, _LONG_RUN, math.isqrt(int(length)) * bool(slabs.local))
        size = int(ceil_div(length, ceil_div(length, size)))
        return round_up(size, _LONG_RUN) if size > 4 * _LONG_RUN else size

    def _call(self, node: Node) -> None:
        memory, routine = self.memory, node.detail
        arrays, numbers = (
            [*map(memory.whole, node.arguments)],
            [*map(self.arithmetic.number, routine.numbers)],
        )
        if node.target is not None:
            meeting = [
                (place, x) for place, x in enumerate(arrays) if place and memory.may_meet(x, arrays[0])
            ]
            overlaps = [(place, memory.start_together(x, arrays[0])) for place, x in meeting]
            memory.note_write(node.target.base, None)
            return self._splicer.add(routine, arrays, numbers, overlaps=overlaps)
        extra = self.schedule.extras.get((node, 1))
        self._splicer.add(
            routine, arrays, numbers, [memory.array(node), memory.array(extra) if extra else None]
        )

    def _formula(self, kernel: Kernel, deep: Box) -> None:
        """A matrix product's box also has its summed axis."""
        memory, folded = self.memory, (kernel.row, *kernel.folded)
        whole = Box(*[x[: len(kernel.shape)] for x in deep])
        is_empty = [size == 0 for size in whole.sizes]
        if any([empty for axis, empty in enumerate(is_empty) if axis not in folded]):
            return
        if kernel not in self.schedule.formulas:
            found = formula_of(kernel, self.schedule)
            self.schedule.formulas[kernel] = found, self.arithmetic.packer(found.numbers)
        found, packer = self.schedule.formulas[kernel]
        parts = self._boxes(kernel, whole)
        loads = [[memory.located(x, box) for x in found.loads] for box in parts]
        factors = self._factors(kernel, deep) if kernel.product else []
        targets, detours = [], []
        for _, target in kernel.outputs:
            if not is_fresh(target.node):
                written = memory.box(box_of(target.access, kernel.shape))
                if not self._is_read_meanwhile(kernel, target, whole, parts, loads, factors):
                    memory.note_write(target.node, written)
                elif not memory.swaps(target.node, written):
                    memory.note_write(target.node, written)
                    array = memory.located(target, whole)
                    detours.append((stand_in := memory.new_like(array), array))
                    targets.append([memory.within(stand_in, box) for box in parts])
                    continue
            targets.append([memory.located(target, box) for box in parts])
        for box, read, *results in zip(parts, loads, *targets, strict=True):
            if kernel.product:
                self._multiply(kernel.product, found, factors, read, results[0])
            else:
                self._store(kernel, found, packer, box.sizes, read, results)
        for pair in detours:
            elementwise.copy(self.program, *map(self._without_repeats, pair))

    def _boxes(self, kernel: Kernel, whole: Box) -> list[Box]:
        memory, parts = self.memory, [whole]
        if (skipped := memory.box(kernel.skipped)) is not None:
            moving = [axis for axis, size in enumerate(kernel.outputs[0].target.node.shape) if size != 1]
            if 0 not in skipped.sizes:
                parts = boxes.around(
                    Box(*[tuple([x[axis] for axis in moving]) for x in skipped]), whole.sizes
                )
        cuts = {axis: memory.sizes([*own]) for axis, own in kernel.cuts.items()}
        return [piece for part in parts for piece in boxes.cut(part, cuts)] if cuts else parts

    def _is_read_meanwhile(
        self,
        kernel: Kernel,
        target: Place,
        whole: Box,
        parts: Sequence[Box],
        loads: Sequence[Sequence[Operand]],
        factors: Sequence[Operand],
    ) -> bool:
        """A kernel may read each element of its target only just before it stores that one."""
        memory = self.memory
        written = memory.located(target, whole)
        by_row = kernel.row is not None and kernel.row not in views.axes_in(target.access)
        for box, read in zip(parts, loads, strict=True):
            for x in read:
                if memory.may_meet(x, written) and (
                    by_row or not memory.coincide(x, memory.within(written, box))
                ):
                    return True
        return any(memory.may_meet(x, written) for x in factors)

    def _without_repeats(self, x: Operand) -> Operand:
        shape, strides = self.program.shape(x), self.program.strides[x.place]
        return self.program.view(
            x, tuple([n if step else 1 for n, step in zip(shape, strides, strict=True)]), strides
        )

    def _store(
        self,
        kernel: Kernel,
        found: KernelFormula,
        packer: NumberPacker,
        shape: Shape,
        loads: Sequence[Operand],
        results: Sequence[Operand],
    ) -> None:
        if len(shape) > 1 and not kernel.folded and math.prod(shape) > self.schedule.thresholds.large:
            loads = [
                self._dense_along(x, len(shape) - 1 if kernel.row is None else kernel.row) for x in loads
            ]
        bound = BoundFormula(found.formula, tuple(loads), packer)
        if kernel.folded:
            self._fold_many(shape, len(kernel.folded), results[0], bound, kernel.folds[0].detail[0])
        elif found.is_over_rows:
            rows.store(self.program, shape, results, bound, kernel.row)
        else:
            elementwise.store(self.program, results[0], bound)

    def _dense_along(self, x: Operand, axis: int) -> Operand:
        """A small array that is read again and again, such as a pairwise sum's points, is made dense."""
        shape, strides = self.program.shape(x), self.program.strides[x.place]
        if strides[axis] in (0, x.dtype.itemsize) or shape[axis] < _LONG_RUN:
            return x
        if (
            math.prod([size for size, stride in zip(shape, strides, strict=True) if not stride])
            < _LEAST_REUSE
        ):
            return x
        copy = self.memory.new_in_order(x, [*range(axis), *range(axis + 1, len(shape)), axis])
        elementwise.copy(self.program, self._without_repeats(x), self._without_repeats(copy))
        return copy

    def _fold_many(
        self, shape: Shape, count: int, result: Operand, bound: BoundFormula, reduction: Reduction
    ) -> None:
        """The last axes are folded. Where they do not merge, one run of them goes before the rest."""
        program, kept, operands = self.program, len(shape) - count, (result, *bound.operands)
        strides = [program.strides[x.place] for x in operands]
        leader = min(strides, key=lambda steps: steps.count(0))
        order = sorted(range(kept, len(shape)), key=lambda axis: -abs(leader[axis]))
        sizes, merged = merge_axes(
            tuple([shape[i] for i in order]), [tuple([s[i] for i in order]) for s in strides]
        )
        if not sizes:
            sizes, merged = (1,), ((0,),) * len(merged)
        first = len(sizes) - 1 if sizes[-1] >= _LONG_RUN else max(range(len(sizes)), key=sizes.__getitem__)
        runs = [*range(first), *range(first + 1, len(sizes)), first]
        full = (*shape[:kept], *[sizes[i] for i in runs])
        target, *loads = [
            program.view(x, full, (*own[:kept], *[steps[i] for i in runs]))
            for x, own, steps in zip(operands, strides, merged, strict=True)
        ]
        totals = target if len(runs) == 1 else program.new((*full[:-1], 1), result.dtype)
        rows.store(program, full, [totals], bound._replace(operands=tuple(loads)))
        if totals is not target:
            rest = (*shape[:kept], math.prod(full[kept:-1]))
            source = program.view(
                totals, rest, (*program.strides[totals.place][:kept], result.dtype.itemsize)
            )
            rows.combine(
                self.program, source, kept, program.view(result, shape[:kept], strides[0][:kept]), reduction
            )

    # Products.

    def _factors(self, kernel: Kernel, deep: Box) -> list[Operand]:
        assert kernel.product is not None
        memory, (node, access) = self.memory, kernel.product
        if not node.detail.is_matrix_product:
            arrays = [*map(memory.whole, node.arguments)]
            if node.detail.by_row and (axis := access[-2].plain_axis) is not None:
                for place in node.detail.by_row:
                    arrays[place] = self._rows_of(arrays[place], deep.starts[axis], deep.sizes[axis], node)
            return arrays
        *batch, m, n = [index.plain_axis for index in access]
        a, b = (memory.located(x, deep) for x in self.schedule.operands[kernel.product])
        return [
            self._arranged(a, [*batch, m, len(kernel.shape)]),
            self._arranged(b, [*batch, len(kernel.shape), n]),
        ]

    def _rows_of(self, x: Operand, start: int, count: int, product: Node) -> Operand:
        shape, rows = self.program.shape(x), self.memory.values[product.shape[-2]]
        if count == rows or shape[-2] == 1:
            return x
        if shape[-2] != rows:
            raise ValueError(f"an operand of shape {shape} does not broadcast to a product of {rows} rows")
        return self.memory.within(x, boxes.along(boxes.whole(shape), len(shape) - 2, start, count))

    def _arranged(self, x: Operand, axes: Sequence[int | None]) -> Operand:
        shape, strides = self.program.shape(x), self.program.strides[x.place]
        sizes = tuple([1 if axis is None else shape[axis] for axis in axes])
        return self.program.view(x, sizes, tuple([0 if axis is None else strides[axis] for axis in axes]))

    def _multiply(
        self,
        product: Place,
        found: KernelFormula,
        factors: list[Operand],
        loads: Sequence[Operand],
        result: Operand,
    ) -> None:
        routine: Any = product.node.detail
        axes = [index.plain_axis for index in product.access]
        arrays = [*factors, *[self._arranged(x, axes) for x in (*loads, result)]]
        if routine.is_matrix_product and self._is_gram(*factors):
            routine = MatrixProduct(product.node.dtype, is_symmetric=True)
        scalars = [*routine.numbers, *[x for x, _ in found.numbers]]
        sequel = Sequel(
            found.formula,
            tuple([Operand(place, x.dtype) for place, x in enumerate(loads, len(factors))]),
            tuple([Number(place, FLOAT64, None) for place in range(len(routine.numbers), len(scalars))]),
        )
        self._splicer.add(routine, arrays, [*map(self.arithmetic.number, scalars)], sequel=sequel)

    def _is_gram(self, a: Operand, b: Operand) -> bool:
        shapes, strides = self.program.shapes, self.program.strides
        if len(shapes[a.place]) != 2 or a.dtype != b.dtype or not self.memory.is_one_view(a, b):
            return False
        is_mirrored = (shapes[a.place][::-1], strides[a.place][::-1]) == (shapes[b.place], strides[b.place])
        return is_mirrored and shapes[a.place][0] >= LEAST_SYMMETRIC
