"""Runs a lowering on any back end, on views of the allocations that the test made."""

import numpy as np

from numgemm.calls.placement import site_named
from numgemm.core.arrays import DeviceArray
from numgemm.core.dtypes import native
from numgemm.core.sizes import Tape
from numgemm.cpu.sites import NUMPY
from numgemm.lowering.executable import executable
from numgemm.lowering.operands import Operand
from numgemm.lowering.program import Inputs
from numgemm.lowering.results import lower
from numgemm.lowering.scripts import write_script
from tests.harness import untouched
from tests.operands import memory_of


def _spread(program, request):
    request[0](program, *request[1])


def _request(lowering, arrays):
    return lowering, tuple(Operand(place, native(x.dtype)) for place, x in enumerate(arrays))


def run(backend, lowering, out, *inputs):
    """`lowering(program, out, *inputs)`, which may write only the elements of `out`."""
    site, arrays = site_named(backend.device, NUMPY), [out, *inputs]
    swapped = tuple(place for place, x in enumerate(arrays) if not x.dtype.isnative)
    described = Inputs(tuple(x.shape for x in arrays), tuple(x.strides for x in arrays), swapped=swapped)
    compiled = executable(site, _spread, _request(lowering, arrays), described)
    with untouched(arrays, but=out):
        if site is NUMPY:
            compiled.run(arrays, [])
            return out
        memories = [memory_of(x) if x.size else np.zeros(8, np.uint8) for x in arrays]
        copies = [site.upload(memory) for memory in memories]
        offsets = [
            (x.ctypes.data - m.ctypes.data) * bool(x.size) for x, m in zip(arrays, memories, strict=True)
        ]
        views = [
            DeviceArray(copy.address + offset, x.shape, x.strides, x.dtype, copy.owner)
            for x, copy, offset in zip(arrays, copies, offsets, strict=True)
        ]
        compiled.run(views, [])
        for memory, copy in zip(memories, copies, strict=True):
            memory[:] = site.download(copy)
    return out


def _recorded(lowering, arrays):
    tape = Tape([size for x in arrays for size in x.shape])
    sizes = iter(tape.inputs)
    shapes = tuple(tuple(next(sizes) for _ in x.shape) for x in arrays)
    program = lower(_spread, _request(lowering, arrays), Inputs(shapes, tuple(x.strides for x in arrays)))
    return tape, NUMPY.template(write_script(program)[0])


def pinned_sizes(lowering, *arrays):
    """The sizes that a tape of the CPU's planning would hold for alone."""
    return [size.value for size in _recorded(lowering, arrays)[0].inputs if size.is_pinned]


def run_from_template(lowering, *arrays):
    words, revive = _recorded(lowering, arrays)[1]
    revive(np.array([int(word) for word in words]).tobytes(), None)(list(arrays), b"")
