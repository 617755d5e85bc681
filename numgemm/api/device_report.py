"""Checks and times a GPU beside its own array library, in a table that its owner can paste into an issue."""

from __future__ import annotations

import functools
import importlib
import importlib.metadata
import importlib.util
import platform
import timeit
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from numgemm.api.functions import binary, matmul, quantize
from numgemm.api.normalise import softmax
from numgemm.api.plan import MatmulPlan
from numgemm.calls.call import view
from numgemm.calls.placement import site_named
from numgemm.containers.descriptors import TensorDesc
from numgemm.containers.packed import pack
from numgemm.core.errors import DeviceError
from numgemm.cpu.sites import NUMPY

_PACKAGES = ("numgemm", "numba", "numpy", "cuda-bindings", "numba-dpex", "dpctl", "dpnp")
_LONGEST_CALL_SECONDS = 0.5  # of those that are repeated


class _Check(NamedTuple):
    name: str
    ours: Callable[..., Any]
    plain: Callable[..., Any]  # of an array library and the operands; NumPy's in float64 is the reference
    operands: tuple[Any, ...]
    tolerance: float = 1e-4  # relative to the largest element


def _checks(device: str, n: int) -> Iterator[_Check]:
    generator = np.random.default_rng(0)
    a, b = generator.standard_normal((2, n, n), np.float32)

    def product(xp: Any, x: Any, y: Any) -> Any:
        return x @ y

    def as_floats(xp: Any, x: Any, y: Any) -> Any:
        return x @ y if xp is np else xp.asarray(x, dtype=xp.float32) @ xp.asarray(y, dtype=xp.float32)

    def plain_softmax(xp: Any, x: Any) -> Any:
        return (powers := xp.exp(x)) / powers.sum(-1)[:, None]

    yield _Check(f"float32 product of {n}", matmul, product, (a, b))
    yield _Check(f"float16 product of {n}", matmul, product, (a.astype("f2"), b.astype("f2")), 2e-3)
    yield _Check("float32, ragged and transposed", matmul, product, (a[:97, :201], b[:113, :201].T))
    # Not every library multiplies bytes, so the peer converts them.
    whole = tuple(generator.integers(-128, 128, (2, n, n), np.int8))
    yield _Check(f"int8 product of {n}", matmul, as_floats, whole, 0)
    weights = quantize(b, "int4", per="column", group_size=32)
    packed = pack(weights, device=device)
    yield _Check(
        "one row, int4 weights", lambda x, _: matmul(x, packed), product, (a[:1], weights.dequantize())
    )
    yield _Check("add", functools.partial(binary, "add"), lambda xp, x, y: x + y, (a, b))
    yield _Check("softmax", softmax, plain_softmax, (a,))


def _library(device: str) -> tuple[Any, Callable[[Any], Any]]:
    """The array library for a device, and what copies an array there."""
    if device.startswith("sycl"):
        dpnp, queue = importlib.import_module("dpnp"), site_named(device, NUMPY).queue  # type: ignore[attr-defined]
        return dpnp, functools.partial(dpnp.asarray, sycl_queue=queue)
    if importlib.util.find_spec("cupy"):
        (cupy := importlib.import_module("cupy")).cuda.Device(int(device.partition(":")[2] or 0)).use()
        return cupy, cupy.asarray
    if not importlib.util.find_spec("torch"):
        raise DeviceError(f"the report on {device} needs CuPy or PyTorch to compare with")
    torch = importlib.import_module("torch")
    return torch, functools.partial(torch.as_tensor, device=device)


def _milliseconds(call: Callable[[], Any]) -> float:
    def finished() -> float:
        return float(call()[0, 0])  # reading an element waits for the device

    first = timeit.timeit(finished, number=1)
    return 1e3 * min(timeit.repeat(finished, number=1, repeat=7 if first < _LONGEST_CALL_SECONDS else 1))


def report(name: str, n: int = 1024) -> bool:
    """Prints it, and gives whether every result was right."""
    if (device := site_named(name, NUMPY).device) == "cpu":
        raise DeviceError("--device is for GPUs: without it, the CPU is checked")
    xp, upload = _library(device)
    installed = {
        (d.name or "").lower().replace("_", "-"): d.version for d in importlib.metadata.distributions()
    }
    versions = [f"{package} {installed[package]}" for package in _PACKAGES if package in installed]
    print(f"{device} on {platform.platform()}\n\nPython {platform.python_version()}, {', '.join(versions)}\n")
    print(f"Kernel: {MatmulPlan(*[TensorDesc((n, n), 'float32')] * 3, device=device).implementation}\n")
    print(f"| Work | numgemm | {xp.__name__} {xp.__version__} | Result |\n|---|---|---|---|")
    wrong = 0
    for title, ours, plain, operands, tolerance in _checks(device, n):
        arrays, expected = [*map(upload, operands)], plain(np, *(x.astype(np.float64) for x in operands))
        site, result = view("the result", ours(*arrays))
        is_right = np.abs(site.download(result) - expected).max() <= tolerance * np.abs(expected).max()
        wrong += not is_right
        calls = functools.partial(ours, *arrays), functools.partial(plain, xp, *arrays)
        times = " | ".join(f"{_milliseconds(call):.3f} ms" for call in calls)
        print(f"| {title} | {times} | {'right' if is_right else 'WRONG'} |", flush=True)
    return not wrong
