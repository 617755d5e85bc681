"""The sites in host memory: NumPy's arrays and PyTorch's CPU tensors. Both run the CPU back end."""

from __future__ import annotations

import functools
import math
import os
import sys
from collections.abc import Callable, Hashable
from types import ModuleType
from typing import Any

import numpy as np

from numgemm.core import dlpack
from numgemm.core.arrays import Array, DeviceArray, HostArray
from numgemm.core.cache import imported
from numgemm.core.dtypes import BEYOND_NUMPY, NIBBLES, SUPPORTED, UINT8, DType, parse
from numgemm.core.problems import Problem
from numgemm.core.script import Replay, Script, Template
from numgemm.core.site import Site
from numgemm.core.strides import Shape, dense
from numgemm.core.tensors import check_tensor, plain_empty
from numgemm.cpu.runtime import thread_count

# Where memory is overcommitted, a larger allocation succeeds, and the process is killed as it fills it.
_PHYSICAL_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if os.name == "posix" else 2**63


def backend() -> ModuleType:
    return imported("numgemm.cpu.backend")


def _require_room(shape: Shape, dtype: DType) -> None:
    size = math.prod(shape) * dtype.itemsize
    if size > _PHYSICAL_BYTES or (not size and math.prod(filter(None, shape)) * dtype.itemsize >= 2**63):
        raise MemoryError(f"a result of shape {shape} and type {dtype} is larger than this machine's memory")


class NumpySite(Site):
    device = "cpu"
    has_tensors = False  # Calls on tensors keep to PyTorch's limit on threads, and may borrow its own.

    def view(self, name: str, value: Any) -> HostArray:
        """An array of one of NumPy's own types keeps its byte order, even if that is not the host's."""
        try:
            array = dlpack.view(name, value) if dlpack.offers_only_dlpack(value) else np.asarray(value)
        except ValueError as error:
            raise ValueError(f"{name} is not a rectangular array: {error}") from None
        if array.dtype in SUPPORTED:
            return array
        if array.dtype == object and type(value).__module__.startswith(("scipy.sparse", "sparse")):
            raise TypeError(f"{name} is a sparse {type(value).__name__}: pass a dense array")
        if array.dtype == object and not array.shape:
            raise TypeError(f"{name} must be an array or a number, not this {type(value).__name__} object")
        if array.dtype == object and hasattr(value, "dtypes"):
            kinds = ", ".join(sorted(set(map(str, np.ravel(value.dtypes)))))
            raise TypeError(
                f"{name} has columns of {kinds}, and NumPy holds nullable or mixed types only as objects: "
                f"pass its .to_numpy(dtype=float, na_value=np.nan)"
            )
        if array.dtype == object:
            raise TypeError(
                f"{name} has the dtype object, as it holds Python objects or integers past 64 bits: "
                f"convert it with np.asarray({name}, float)"
            )
        dtype = parse(f"the dtype of {name}", array.dtype)
        return array.astype(dtype) if dtype in BEYOND_NUMPY else array

    def export(self, array: Any) -> Any:
        if type(array) is DeviceArray:  # beside a tensor, whose site allocated it
            array = TORCH.download(array)
        return array if array.shape else array[()]

    def empty(self, shape: Shape, dtype: DType) -> HostArray:
        _require_room(shape, dtype)
        return np.empty(shape, dtype)

    def allocator(self, shape: Shape, dtype: DType) -> Callable[[], Array]:
        _require_room(shape, dtype)
        return functools.partial(np.empty, shape, dtype)

    def upload(self, array: HostArray) -> HostArray:
        return np.asarray(array, order="C")

    def download(self, array: Any) -> HostArray:
        return array

    def compile(self, script: Script) -> Replay:
        _require_room((script.arena_bytes,), UINT8)
        return backend().compile_script(script, self.has_tensors)

    def template(self, script: Script) -> Template:
        _require_room((script.arena_bytes,), UINT8)
        return backend().template(script, self.has_tensors)

    def circumstances(self) -> int:
        return thread_count.for_this_call(self.has_tensors)

    def implementation(self, problem: Problem) -> str:
        return backend().prepare(problem).implementation

    def prepare_all(self, problem: Problem) -> None:
        backend().prepare_all(problem)

    def pack(self, b: Any, group_size: int | None = None) -> tuple[HostArray, Hashable]:
        return backend().pack(b, group_size, self.has_tensors)

    def unpack(self, data: Any, layout: Hashable, shape: Shape, dtype: DType) -> HostArray:
        return backend().unpack(data, layout, shape, dtype)


class _TensorMemory:
    """`Tensor.numpy` would forbid resizing the tensor ever after."""

    def __init__(self, tensor: Any, itemsize: int) -> None:
        self._tensor = tensor
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr() or itemsize, False),  # NumPy refuses the 0 of an empty one
            "shape": tuple(tensor.shape),
            "strides": tuple(itemsize * step for step in tensor.stride()),
            "typestr": f"=u{itemsize}",
        }


class TorchSite(NumpySite):
    has_tensors = True

    def view(self, name: str, value: Any) -> HostArray:
        check_tensor(name, value)
        dtype = _tensor_type(name, value.dtype)
        return np.asarray(_TensorMemory(value, dtype.itemsize)).view(dtype)

    def allocator(self, shape: Shape, dtype: DType) -> Callable[[], Array]:
        """A tensor over NumPy's memory could not be resized."""
        if dtype in NIBBLES:
            return super().allocator(shape, dtype)
        _require_room(shape, dtype)
        torch, strides = sys.modules["torch"], dense(shape, dtype.itemsize)
        tensor_type, place = getattr(torch, dtype.name), torch.device("cpu")

        def allocate() -> DeviceArray:
            tensor = plain_empty(shape, tensor_type, place)
            return tuple.__new__(DeviceArray, (tensor.data_ptr(), shape, strides, dtype, tensor))

        return allocate

    def download(self, array: Any) -> HostArray:
        if type(array) is not DeviceArray:
            return array
        return np.asarray(_TensorMemory(array.owner, array.dtype.itemsize)).view(array.dtype)

    def export(self, array: Any) -> Any:
        if type(array) is DeviceArray:
            return array.owner
        torch = sys.modules["torch"]
        if array.dtype in NIBBLES:  # PyTorch has no such type, and NumPy's array is on the same device
            return array
        if array.dtype in BEYOND_NUMPY:
            return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
        return torch.from_numpy(array)


@functools.cache
def _tensor_type(name: str, dtype: Any) -> DType:
    return parse(f"the dtype of {name}", dtype)


NUMPY, TORCH = NumpySite(), TorchSite()
