"""Runs a call that is written over NumPy arrays on any back end.

For a device, each array's whole allocation is copied there and the same view is rebuilt over the copy.
Strides, offsets, aliasing and guard bands thus reach the kernels as the test made them.
"""

import contextlib
import dataclasses
import importlib
import importlib.util

import numpy as np

import numgemm as ng
from tests import specs
from tests.operands import memory_of
from tests.oracle import dtypes

SYCL_AS_GPU = "sycl-as-gpu"


def leaves(x):
    """Every array and scalar in a nest of arguments."""
    if isinstance(x, specs.Spec):
        x = vars(x)
    if isinstance(x, dict):
        x = list(x.values())
    return [leaf for item in x for leaf in leaves(item)] if isinstance(x, list | tuple) else [x]


def realize(x, move=lambda array: array, device=None):
    """A nest of arguments with its specs made into numgemm's objects, and its arrays moved."""
    match x:
        case np.ndarray():
            return move(x)
        case dict():
            return {key: realize(value, move, device) for key, value in x.items()}
        case list() | tuple():
            return type(x)(realize(item, move, device) for item in x)
        case specs.OnHost():
            return x.array
        case specs.Packed():
            return ng.pack(realize(x.matrix, move, device), device=device)
        case specs.Blocked():
            return ng.reorder(move(x.array), x.layout)
        case specs.Spec():
            fields = [getattr(x, field.name) for field in dataclasses.fields(x)]
            return getattr(ng, type(x).__name__)(*realize(fields, move, device))
    return x


class Dpnp:
    lacks = dtypes.BEYOND_NUMPY
    reverses = True

    def __init__(self):
        self.dpnp = importlib.import_module("dpnp")
        self.tensor = importlib.import_module("numgemm.gpu.sycl.runtime").tensor()
        self.array_type = self.dpnp.ndarray

    def upload(self, memory):
        return self.tensor.asarray(memory, copy=True)

    def view(self, memory, like, offset):
        strides = [stride // like.itemsize for stride in like.strides] or None
        view = self.tensor.usm_ndarray(
            like.shape, like.dtype, buffer=memory.usm_data, strides=strides, offset=offset // like.itemsize
        )
        return self.dpnp.ndarray._create_from_usm_ndarray(view)

    def download(self, array):
        return self.dpnp.asnumpy(array)


class Torch:
    lacks = dtypes.NIBBLES
    reverses = False

    def __init__(self, device="cuda"):
        self.torch, self.device = importlib.import_module("torch"), device
        self.array_type = self.torch.Tensor

    def upload(self, memory):
        return self.torch.from_numpy(memory.copy()).to(self.device)

    def view(self, memory, like, offset):
        typed = memory[: len(memory) // like.itemsize * like.itemsize].view(
            getattr(self.torch, like.dtype.name)
        )
        return typed.as_strided(
            like.shape, [s // like.itemsize for s in like.strides], offset // like.itemsize
        )

    def download(self, array):
        dtype = dtypes.dtype(str(array.dtype).removeprefix("torch."))
        same_size = getattr(self.torch, f"int{8 * dtype.itemsize}")  # numpy() refuses bfloat16
        return array.view(same_size).cpu().numpy().view(dtype)


class Cupy:
    lacks = dtypes.BEYOND_NUMPY
    reverses = True

    def __init__(self):
        self.cupy = importlib.import_module("cupy")
        self.array_type = self.cupy.ndarray

    def upload(self, memory):
        return self.cupy.asarray(memory)

    def view(self, memory, like, offset):
        return self.cupy.ndarray(like.shape, like.dtype, memory.data + offset, like.strides)

    def download(self, array):
        return array.get()


def _can_hold(library, leaf):
    if isinstance(leaf, str | np.dtype):  # perhaps the name of the result's type
        return dtypes.name_of(leaf) not in library.lacks
    if not isinstance(leaf, np.ndarray):
        return True
    offsets = [*leaf.strides, leaf.ctypes.data - memory_of(leaf).ctypes.data if leaf.size else 0]
    return (
        leaf.dtype.name in dtypes.ALL
        and leaf.dtype.name not in library.lacks
        and leaf.dtype.isnative
        and all(offset % leaf.itemsize == 0 and (offset >= 0 or library.reverses) for offset in offsets)
    )


class Mirror:
    """Copies of host allocations in one array library, for the length of one call."""

    def __init__(self, library):
        self.library, self.copies, self.views = library, {}, {}

    def move(self, array):
        if id(array) not in self.views:
            memory = memory_of(array) if array.size else np.zeros(8, np.uint8)
            if memory.ctypes.data not in self.copies:
                self.copies[memory.ctypes.data] = memory, self.library.upload(memory)
            copy = self.copies[memory.ctypes.data][1]
            offset = array.ctypes.data - memory.ctypes.data if array.size else 0
            self.views[id(array)] = array, self.library.view(copy, array, offset)
        return self.views[id(array)][1]

    def copy_back(self):
        for memory, copy in self.copies.values():
            if not np.array_equal(memory, now := self.library.download(copy)):
                memory[:] = now

    def result_on_host(self, result):
        if type(result) is tuple:
            return tuple(map(self.result_on_host, result))
        assert not isinstance(result, np.ndarray | np.generic), "the result is not of the operands' library"
        for array, view in self.views.values():
            if result is view:
                return array
        return self.library.download(result) if isinstance(result, self.library.array_type) else result


@dataclasses.dataclass
class Backend:
    """`device` is what `device=` takes, and `libraries` hold arrays there, in order of preference."""

    device: str
    libraries: tuple = ()
    label: str = ""  # for the summary

    def call(self, function, *args, **kwargs):
        """`function(*args, **kwargs)` on this back end, with NumPy arrays in and out.

        Where no library can hold every array (bfloat16 in dpnp, say), all stay on the host and the call
        names the device. Objects such as a Quantized come back as they are: see `to_host`.
        """
        arguments = leaves([args, kwargs])
        library = next((x for x in self.libraries if all(_can_hold(x, leaf) for leaf in arguments)), None)
        if library is None:
            device = None if self.device == "cpu" else self.device
            if device and function is not ng.reorder and not isinstance(function, ng.MatmulPlan):
                kwargs["device"] = device
            return function(*realize(args, device=device), **realize(kwargs, device=device))
        mirror = Mirror(library)
        try:
            result = function(*realize(args, mirror.move), **realize(kwargs, mirror.move))
        finally:
            mirror.copy_back()
        return mirror.result_on_host(result)

    def to_host(self, array):
        for library in self.libraries:
            if isinstance(array, library.array_type):
                return library.download(array)
        return None if array is None else np.asarray(array)


def instruction_sets():
    return {isa.name: isa for isa in importlib.import_module("numgemm.cpu.machine.isa").runnable()}


def forced(isa_name):
    return importlib.import_module("numgemm.cpu.machine.isa").forced(instruction_sets()[isa_name])


def expand(options):
    """The back ends that the --backend options name. ValueError for an unknown one."""
    cpus = [f"cpu:{name}" for name in instruction_sets()]
    names = [name for option in options for name in (cpus if option == "cpu" else [option])]
    known = ["cpu", *cpus, "sycl", SYCL_AS_GPU, "pocl", "cuda"]
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"no back end {unknown[0]!r} here: choose from {', '.join(known)}")
    return list(dict.fromkeys(names))


def _open_device(name):
    # This raises if the device is missing. It also loads Intel's runtime, which the pinned dpnp needs.
    ng.matmul(np.ones((1, 1), np.float32), np.ones((1, 1), np.float32), device=name)
    if name == "sycl":
        return Backend(
            name, (Dpnp(),), f"sycl on {importlib.import_module('dpctl').SyclDevice().name.strip()}"
        )
    libraries = []
    if importlib.util.find_spec("torch") and importlib.import_module("torch").cuda.is_available():
        libraries.append(Torch())
    if importlib.util.find_spec("cupy"):
        libraries.append(Cupy())
    if not libraries:
        raise RuntimeError("--backend cuda needs CuPy or a CUDA build of PyTorch to hold its arrays")
    return Backend(name, tuple(libraries))


_devices = {}


@contextlib.contextmanager
def opened(name):
    if name.startswith("cpu:"):
        with forced(name.removeprefix("cpu:")):
            yield Backend("cpu")
    elif name == SYCL_AS_GPU:
        devices = importlib.import_module("tests.gpu.devices")
        with opened("sycl") as backend, devices.choosing_again() as patch:
            patch.setattr("numgemm.gpu.sycl.sites.SyclSite.limits", devices.INTEL_GPU)
            yield dataclasses.replace(backend, label=f"{backend.label} with a GPU's kernels")
    elif name == "pocl":
        with opened("sycl") as backend:
            platform = importlib.import_module("dpctl").SyclDevice().sycl_platform.name
            assert platform == "Portable Computing Language", f"the default SYCL device is on {platform}"
            yield backend
    else:
        if name not in _devices:
            _devices[name] = _open_device(name)
        yield _devices[name]
