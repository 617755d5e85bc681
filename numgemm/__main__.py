"""``python -m numgemm``: what this machine has, then checked products beside NumPy.

``python -m numgemm tune`` fits the CPU's choices to this machine, in under a minute. It changes no result.
"""

from __future__ import annotations

import argparse
import functools
import importlib
import sys
import time
import timeit
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numba
import numpy as np

import numgemm as ng
from numgemm.cpu.machine import isa

_ROW = "{:<44} {:>10} {:>10} {:>8}  {}"
# NumPy's idle threads spin for about this long, on the cores that the next product needs.
_PAUSE_SECONDS = 0.15


class _Demo(NamedTuple):
    name: str
    ours: Callable[[], Any]
    numpy: Callable[[], Any]
    # The largest difference allowed, relative to the largest element.
    tolerance: float = 1e-5


def _demos(devices: list[str]) -> Iterator[_Demo]:
    generator = np.random.default_rng(0)

    def floats(*shape: int) -> Any:
        return generator.standard_normal(shape, np.float32)

    def product(name: str, a: Any, b: Any, device: str | None = None) -> _Demo:
        return _Demo(name, lambda: ng.matmul(a, b, device=device), lambda: a @ b)

    yield product("float32, 1024 x 1024 x 1024", floats(1024, 1024), floats(1024, 1024))
    yield product("float32, 100,000 products of 4 x 4", floats(100_000, 4, 4), floats(100_000, 4, 4))

    x, weights, bias = floats(16, 2048), floats(2048, 2048), floats(2048)
    yield _Demo(
        "16 rows, packed weights, bias and relu",
        functools.partial(ng.matmul, x, ng.pack(weights), bias=bias, post_ops=["relu"]),
        lambda: np.maximum(x @ weights + bias, 0),
    )

    a, b = generator.integers(-128, 128, (2, 384, 384), np.int8)
    yield _Demo(
        "int8, exact, 384 x 384 x 384", lambda: ng.matmul(a, b), lambda: np.matmul(a, b, dtype="i4"), 0
    )

    for device in devices[1:]:
        yield product(f"float32, 512 on {device}, with copies", floats(512, 512), floats(512, 512), device)


def _seconds(call: Callable[[], Any]) -> float:
    time.sleep(_PAUSE_SECONDS)
    return min(timeit.repeat(call, number=1, repeat=7))


def _describe(devices: list[str]) -> None:
    print(f"Processor   {llvm.get_host_cpu_name()}, {ng.get_num_threads()} threads")
    print(f"Can run     {', '.join(candidate.name for candidate in isa.runnable())}")
    print(f"Devices     {', '.join(devices)}")
    print(f"Versions    Numba {numba.__version__}, NumPy {np.__version__}")
    for label, dtypes in [("float32", ["float32"] * 3), ("int8", ["int8", "int8", "int32"])]:
        a, b, out = (ng.TensorDesc((1024, 1024), dtype) for dtype in dtypes)
        print(f"{label:<11} {ng.MatmulPlan(a, b, out).implementation}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser("python -m numgemm", description=__doc__)
    parser.add_argument("command", nargs="?", choices=["tune"])
    parser.add_argument("--device", help="check and time a GPU beside its own array library: sycl or cuda")
    options = parser.parse_args()
    if options.command and options.device:
        parser.error("tune is for the CPU, and takes no --device")
    return _tune() if options.command else _report(options.device) if options.device else _demonstrate()


def _report(device: str) -> int:
    try:
        return int(not importlib.import_module("numgemm.api.device_report").report(device))
    except (ng.DeviceError, ValueError) as error:
        sys.exit(str(error))


def _tune() -> int:
    try:
        importlib.import_module("numgemm.api.tuner").tune()
    except OSError as error:
        sys.exit(f"The choices could not be stored ({error}). Set NUMBA_CACHE_DIR to a writable folder.")
    return 0


def _demonstrate() -> int:
    devices = ng.devices()
    _describe(devices)
    print("\n" + _ROW.format("Product", "numgemm", "NumPy", "speed-up", "result"))
    wrong = 0
    for name, ours, numpy, tolerance in _demos(devices):
        result, expected = ours(), numpy()
        right = np.abs(result - expected).max() <= tolerance * np.abs(expected).max()
        wrong += not right
        mine, theirs = _seconds(ours), _seconds(numpy)
        figures = f"{mine * 1e3:.2f} ms", f"{theirs * 1e3:.2f} ms", f"{theirs / mine:.1f}x"
        print(_ROW.format(name, *figures, "agrees" if right else "WRONG"), flush=True)
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
