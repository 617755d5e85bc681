"""The task for a batch of dot products, each of one row and one column."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from numgemm.codegen.control import Variable, choose, load, loop, store, when
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, constant, multiply_add, select
from numgemm.core.dtypes import DType
from numgemm.core.problems import OUT, A, B
from numgemm.cpu.kernels.tiny import TinyRecord
from numgemm.cpu.machine.native import Piece, call
from numgemm.cpu.machine.vectors import across, from_raw, read
from numgemm.cpu.runtime.job import COLUMNS, ROWS, Frame

_CHAINS = 4  # of additions, which hide each other's latency
_BLOCK = 2048  # of K, summed apart so that rounding errors grow slowly


@dataclass(frozen=True)
class DotsTask(Piece):
    a: DType
    b: DType
    total: DType

    def emit(self, at: Value, items: Value, row: Value, rows: Value, column: Value, columns: Value) -> None:
        frame = Frame(at)
        epilogue, depth = TinyRecord.of(frame).epilogue, frame.job.k
        a_step, b_step = frame.job.stride(A, COLUMNS), frame.job.stride(B, ROWS)
        is_dense = (a_step == self.a.itemsize) & (b_step == self.b.itemsize)
        for _ in frame.items(items):
            total = Variable(constant(0, self.total))
            for k, count in frame.blocks(0, depth, _BLOCK):
                a, b = frame.addresses[A] + k * a_step, frame.addresses[B] + k * b_step
                strided = partial(self._strided, [(a, a_step, self.a), (b, b_step, self.b)], count)
                total.value += choose(
                    is_dense, partial(self._dense, [(a, self.a), (b, self.b)], count), strided
                )
            store(select(epilogue == 0, frame.addresses[OUT], frame.scratch), total.value)
            with when(epilogue != 0):
                call(epilogue, at, 0, 1, 0, 1, frame.scratch, 0)

    def _add(self, total: Variable, pair: list[Value]) -> None:
        total.value = multiply_add(cast(pair[0], self.total), cast(pair[1], self.total), total.value)

    def _strided(self, factors: list[tuple[Value, Value, DType]], depth: Value) -> Value:
        sums, whole = [Variable(constant(0, self.total)) for _ in range(_CHAINS)], depth - depth % _CHAINS
        for first, last, chains in ((0, whole, sums), (whole, depth, sums[:1])):
            for k in loop(first, last, len(chains)):
                for chain, total in enumerate(chains):
                    self._add(total, [load(x + (k + chain) * step, t) for x, step, t in factors])
        return _sum(sums)

    def _dense(self, factors: list[tuple[Value, DType]], depth: Value) -> Value:
        lanes = self.unit.bytes // self.total.itemsize
        sums = [Variable(constant(0, self.total, lanes)) for _ in range(_CHAINS)]
        whole = depth - depth % (_CHAINS * lanes)
        for k in loop(0, whole, _CHAINS * lanes):
            for chain, total in enumerate(sums):
                self._add(total, [load(x + (k + chain * lanes) * t.itemsize, t, lanes) for x, t in factors])
        for k in loop(whole, depth, lanes):
            rest = [
                from_raw(read(x + k * t.itemsize, t.itemsize, t, lanes, depth - k), t) for x, t in factors
            ]
            self._add(sums[0], rest)
        return across(Value.__add__, _sum(sums))


def _sum(chains: list[Variable]) -> Value:
    return sum((total.value for total in chains[1:]), chains[0].value)
