"""Keeps the parts of float32 factors within the range in which the tensor cores lose nothing.

Each factor is multiplied by a power of two, its lift, which is guessed from a sample of its elements.
The copies then check every element. If one is out of range, the tensor cores do nothing and the
portable kernels take the product. All this passes through a record on the device, so the host never waits.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from numgemm.codegen.control import when
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, constant, maximum, select
from numgemm.core.dtypes import FLOAT32, INT32, INT64
from numgemm.core.problems import A, B, Product
from numgemm.core.strides import MAX_DIMENSIONS
from numgemm.gpu.common.arguments import COLUMNS, ROWS, Arguments, Block
from numgemm.gpu.common.commands import Command, Grid, Loaded, Patch, Place
from numgemm.gpu.common.family import Machine
from numgemm.gpu.common.kernel import WORD, GpuTarget, Kernel, Needs
from numgemm.gpu.common.runs import load_element, store_element
from numgemm.gpu.cuda.hopper import ptx

# These are exponents. The usual lift takes float32's last bit, 2**-149, to the least normal bfloat16.
# With a subnormal part, an H100 kept only 19 bits of a product.
_USUAL_LIFT = 23
_HEADROOM = 12  # above the largest element of the sample
_LEAST = -50  # under any other lift, products of smaller elements could underflow though they matter

_SAMPLES = 8  # of each factor, for each thread of a warp
_SCATTERS = 0xD1B54A33, 0xABC98389, 0x8CB92BA7  # fractions of 2**32 whose multiples cover three axes evenly

# The record's words. The flag has a cache line to itself, since many warps may write it as others read.
_LIFTS, _LEAST_LIFTED, _MOST_LIFTED, _LOWERING, _OUT_OF_RANGE = 0, 2, 3, 4, 32
RECORD_BYTES = 256


class Record:
    """The record that the kernels share. Its address is the last word of a kernel's parameters."""

    def __init__(self, gpu: GpuTarget, needs: Needs) -> None:
        self._address = gpu.parameter(needs.parameter_bytes - WORD)

    def _read(self, word: int) -> Value:
        return load_element(self._address + word * FLOAT32.itemsize, FLOAT32)

    def write(self, word: int, value: Value) -> None:
        store_element(self._address + word * FLOAT32.itemsize, value)

    def mark_out_of_range(self) -> None:
        with when(self.is_in_range):
            self.write(_OUT_OF_RANGE, constant(1, FLOAT32))

    @property
    def is_in_range(self) -> Value:
        return self._read(_OUT_OF_RANGE) == 0

    def lift(self, slot: int) -> Value:
        return self._read(_LIFTS + slot - A)

    @property
    def least(self) -> Value:
        return self._read(_LEAST_LIFTED)

    @property
    def most(self) -> Value:
        return self._read(_MOST_LIFTED)

    @property
    def lowering(self) -> Value:
        """The factor that undoes both lifts when applied twice. float32 may not hold its square."""
        return self._read(_LOWERING)


def with_record(bare: Command, record: Place) -> Command:
    return bare._replace(patches=(*bare.patches, Patch(bare.loaded.needs.parameter_bytes - WORD, record)))


_SAMPLE_BLOCK = Block(slots=B + 1, fields=3, axes=MAX_DIMENSIONS)


@dataclass(frozen=True)
class Sample(Kernel):
    """A kernel of one warp, which samples the factors and fills the record."""

    @property
    def needs(self) -> Needs:
        return Needs(32, _SAMPLE_BLOCK.size([]) + WORD, starts_early=True)

    def emit(self, gpu: GpuTarget) -> None:
        arguments, record = Arguments(gpu, _SAMPLE_BLOCK, INT32), Record(gpu, self.needs)
        count, k, most = arguments.fields()

        def scattered(sample: int, axis: int, size: Value) -> Value:
            fraction = cast(gpu.thread() + 32 * sample, INT64) * _SCATTERS[axis] & 0xFFFFFFFF
            return cast(fraction * cast(size, INT64) >> 32, INT32)

        matrices, _ = arguments.locate(scattered(0, 0, count), [A, B])
        gpu.let_next_kernel_start()
        gpu.await_earlier_kernels()
        lifts = []
        for slot, sizes in {A: (arguments.size(ROWS), k), B: (k, arguments.size(COLUMNS))}.items():
            matrix, largest = arguments.matrix(slot, matrices[slot]), constant(0, FLOAT32)
            for i in range(_SAMPLES):
                x = abs(
                    load_element(matrix.at(scattered(i, 1, sizes[0]), scattered(i, 2, sizes[1])), FLOAT32)
                )
                largest = maximum(largest, select(x < math.inf, x, 0))
            exponent = maximum((ptx.largest_in_warp(largest.view(INT32)) >> 23) - 126, -70)
            lifts.append(most - _HEADROOM - exponent | 1)  # odd, so that their mean is whole
        is_usual = (lifts[0] >= _USUAL_LIFT) & (lifts[1] >= _USUAL_LIFT)
        a, b = (select(is_usual, _USUAL_LIFT, lift) for lift in lifts)
        with when(gpu.thread() == 0):
            record.write(_OUT_OF_RANGE, constant(0, FLOAT32))
            record.write(_LEAST_LIFTED, select(is_usual, 0, constant(2.0**_LEAST, FLOAT32)))
            for word, power in {
                _LIFTS: a,
                _LIFTS + 1: b,
                _MOST_LIFTED: most,
                _LOWERING: -(a + b) >> 1,
            }.items():
                record.write(word, (power + 127 << 23).view(FLOAT32))


def sampling(machine: Machine, problem: Product) -> Command:
    """Fills the record that it is given."""
    most = (124 - problem.k.bit_length()) // 2  # no sum of such elements' parts overflows
    fields, shape = (math.prod(problem.batch), problem.k, most), problem.shape
    return _SAMPLE_BLOCK.command(machine.load(Sample()), Grid(1), fields, shape, problem.strides[: B + 1])


@dataclass(frozen=True)
class IfOutOfRange(Kernel):
    kernel: Kernel

    @property
    def needs(self) -> Needs:
        needs = self.kernel.needs
        return needs._replace(parameter_bytes=needs.parameter_bytes + WORD, starts_early=True)

    def emit(self, gpu: GpuTarget) -> None:
        gpu.let_next_kernel_start()
        gpu.await_earlier_kernels()
        with when(~Record(gpu, self.needs).is_in_range):
            self.kernel.emit(gpu)


class Standby:
    """A `Machine` whose kernels work only out of range. The record's address follows their numbers."""

    def __init__(self, machine: Machine) -> None:
        self._machine, self.device, self.limits = machine, machine.device, machine.limits

    def load(self, kernel: Kernel) -> Loaded:
        return self._machine.load(IfOutOfRange(kernel))
