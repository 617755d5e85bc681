"""A site with no device, which notes the kernels that calls would launch."""

import itertools
import types

import numpy as np

from numgemm.gpu.common.commands import Loaded
from numgemm.gpu.cuda.sites import CudaArray
from numgemm.gpu.cuda.streams import Bound
from numgemm.gpu.replay import in_turn
from numgemm.gpu.site import GpuSite
from tests.oracle import dtypes


class RecordingSite(GpuSite):
    device, limits = "recorder", None

    def __init__(self, limits):
        self.limits, self.kernels = limits, []
        self._addresses = itertools.count(1 << 44, 1 << 44)

    def array(self, shape, dtype="float32"):
        return self.export(self.empty(shape, np.dtype(dtypes.dtype(dtype))))

    def load(self, kernel):
        self.kernels.append(kernel)
        return Loaded(kernel, kernel.needs, None)

    def replay(self, launches):
        return in_turn(launches, self.starter, lambda size: self.empty((size,), np.dtype("uint8")))

    def starter(self, kernel, grid):
        def start(block, arrays):
            assert grid.groups > 0 and len(block) >= kernel.needs.parameter_bytes

        return start

    def allocate(self, shape, dtype):
        return next(self._addresses), None

    def export(self, array):
        raw = types.SimpleNamespace(__cuda_array_interface__={})
        return CudaArray(self, array._replace(owner=Bound(raw, None)), raw)

    def view(self, name, value):
        return value.array

    def read(self, target, source):
        target.fill(0)

    def write(self, target, source):
        pass
