"""Elementwise work beside PyTorch on an NVIDIA GPU, and the portable kernels beside dpnp on a SYCL device."""

import importlib
import itertools
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np

import numgemm as ng
from benchmarks.harness.case import Case, Contender, Probe
from benchmarks.parts.cuda import cuda_case, normal, torch
from benchmarks.parts.data import blank, product_check, random

ELEMENTS = 2**26  # 256 MB of float32


def entries(
    expected: Any, dtype: Any, calls: dict[str, Callable], peers: frozenset[str]
) -> Iterator[Contender]:
    """Each call takes `out=`. `expected` is more precise than `dtype`."""
    tolerance = max(torch().finfo(dtype).eps, 1e-5) * 2 * expected.abs().max()
    for name, call in calls.items():
        if name == "numgemm" or "torch" in peers:
            out = torch().full_like(expected, torch().nan, dtype=dtype)
            yield Contender(
                name, partial(call, out=out), lambda out=out: (out - expected).abs().max() <= tolerance
            )


def addition(dtype: str, y_shape: tuple[int, ...], peers: frozenset[str]) -> Iterator[Contender]:
    rows = 4 * ELEMENTS // getattr(torch(), dtype).itemsize // 4096
    x, y = normal(rows, 4096, dtype=dtype), normal(*(y_shape or (rows, 4096)), dtype=dtype)
    calls = {"numgemm": partial(ng.binary, "add", x, y), "PyTorch": partial(torch().add, x, y)}
    return entries(x.float() + y.float(), x.dtype, calls, peers)


def summation(count: int, peers: frozenset[str]) -> Iterator[Contender]:
    arrays, scales = [normal(ELEMENTS) for _ in range(count)], [1 / (i + 1) for i in range(count)]

    def with_torch(out: Any) -> None:
        for i in range(1, count):
            torch().add(out if i > 1 else arrays[0], arrays[i], alpha=scales[i], out=out)

    expected = sum(x.double() * scale for x, scale in zip(arrays, scales, strict=True))
    calls = {"numgemm": partial(ng.sum, arrays, scales), "PyTorch": with_torch}
    return entries(expected, arrays[0].dtype, calls, peers)


def chain(peers: frozenset[str]) -> Iterator[Contender]:
    x, y, gelu = normal(ELEMENTS), normal(ELEMENTS), torch().nn.functional.gelu

    def with_torch(out: Any) -> None:
        torch().mul(x, 0.5, out=out).add_(y, alpha=0.25)
        torch().ops.aten.gelu_(out)

    fused = partial(ng.binary, "add", x, y, x_scale=0.5, y_scale=0.25, post_ops=["gelu"])
    expected = gelu(0.5 * x.double() + 0.25 * y.double())
    return entries(expected, x.dtype, {"numgemm": fused, "PyTorch": with_torch}, peers)


def host_seconds(call: Callable[[Any], object]) -> float:
    """Runs of calls too short to fill the stream, so that the host never waits for the GPU."""
    x, samples = normal(64, 64), []
    for _ in range(21):
        torch().cuda.synchronize()
        start = time.perf_counter()
        for _ in range(100):
            call(x)
        samples.append((time.perf_counter() - start) / 100)
    return float(np.median(samples))


def sycl_product(size: int, peers: frozenset[str]) -> Iterator[Contender]:
    ng.devices()  # loads the runtime that the pinned dpnp needs
    dpnp = importlib.import_module("dpnp")
    a, b = (random((size, size), "float32", seed) for seed in (0, 1))
    operands = dpnp.asarray(a), dpnp.asarray(b)
    for name, function in {"numgemm": ng.matmul, "dpnp": dpnp.matmul}.items():
        out = dpnp.asarray(blank((size, size), "float32"))
        yield Contender(
            name, partial(function, *operands, out=out), lambda out=out: product_check(a, b, out.asnumpy())()
        )


def sycl_small_add(dtype: str, has_out: bool, peers: frozenset[str]) -> Iterator[Contender]:
    """So small that the time is the host's and the driver's. dpnp hands float32 to oneMKL, but not int32."""
    ng.devices()
    dpnp = importlib.import_module("dpnp")
    x = dpnp.ones((8, 8), dtype=dtype)
    for name, function in {"numgemm": partial(ng.binary, "add"), "dpnp": dpnp.add}.items():
        call = partial(function, x, x, out=dpnp.zeros_like(x) if has_out else None)
        yield Contender(name, call, lambda call=call: (call().asnumpy() == 2).all())


def sycl_wait() -> None:
    default_queue().wait()


@cache
def default_queue() -> Any:
    return importlib.import_module("dpnp").empty(0).sycl_queue


def cases() -> Iterator[Case | Probe]:
    size = 4 * ELEMENTS
    for name, contenders, passes, target in [
        ("add float32", partial(addition, "float32", ()), 3, 0.95),
        ("add bfloat16", partial(addition, "bfloat16", ()), 3, 0.95),
        ("add float16", partial(addition, "float16", ()), 3, 0.95),
        ("add a row", partial(addition, "float32", (4096,)), 2, 0.95),
        ("sum of 2", partial(summation, 2), 3, 0.95),
        ("sum of 4", partial(summation, 4), 5, 0.95),
        ("scaled add and gelu", chain, 3, 2.0),
    ]:
        yield cuda_case("gpu-elementwise", f"{name} 256 MB", contenders, traffic=passes * size, target=target)
    for name, call in {
        "matmul": lambda x: ng.matmul(x, x),
        "matmul, bias and gelu": lambda x: ng.matmul(x, x, bias=x, post_ops=["gelu"]),
        "binary": lambda x: ng.binary("add", x, x),
    }.items():
        yield Probe(
            "gpu-host", f"a warm {name}", partial(host_seconds, call), "seconds", 30e-6, device="cuda"
        )
    on_sycl = {"device": "sycl", "synchronize": sycl_wait}
    yield Case("sycl", "float32 1024^3", partial(sycl_product, 1024), operations=2 * 1024**3, **on_sycl)
    for dtype, has_out in itertools.product(("float32", "int32"), (False, True)):
        name = f"a warm add of {dtype}{' with out' * has_out}"
        yield Case("sycl-host", name, partial(sycl_small_add, dtype, has_out), target=0.5, **on_sycl)


CASES = list(cases())
