"""Loading weights: the seconds for each GB of packed weights, and the time of `take`."""

import pickle
import timeit
import types
from collections.abc import Callable
from functools import partial

import ml_dtypes
import numpy as np

import numgemm as ng
from benchmarks.harness.case import Probe
from benchmarks.parts.data import random

# Even 4-bit weights then exceed what malloc would reuse, so each load meets new pages, as a first one does.
K, N, GROUP = 4096, 16384, 32
GGUF_BLOCKS = {"Q8_0": (32, 34), "Q4_0": (32, 18), "Q4_K": (256, 144), "Q6_K": (256, 210)}  # weights, bytes


def least_seconds(call: Callable[[], object], number: int = 1) -> float:
    return min(timeit.repeat(call, number=number, repeat=4)) / number


def seconds_a_gigabyte(load: Callable[[], ng.PackedMatrix]) -> float:
    size = load().nbytes
    return least_seconds(load) / size * 1e9


def weights(dtype: str, shape: tuple[int, int] = (K, N), order: str = "C") -> object:
    def laid_out(rows: int, dtype: str) -> np.ndarray:
        return random((rows, shape[1]), dtype) if order == "C" else random((shape[1], rows), dtype).T

    if "float" in dtype:
        return laid_out(shape[0], dtype)
    values = laid_out(shape[0], "int8")
    values = (values & 15).view(ml_dtypes.int4) if dtype == "int4" else values
    return ng.Quantized(values, laid_out(shape[0] // GROUP, "float16"), None, GROUP)


def packing(dtype: str, order: str) -> float:
    return seconds_a_gigabyte(partial(ng.pack, weights(dtype, order=order)))


def unpickling(dtype: str, is_out_of_band: bool) -> float:
    buffers: list[pickle.PickleBuffer] = []
    stream = pickle.dumps(
        ng.pack(weights(dtype)), 5, buffer_callback=buffers.append if is_out_of_band else None
    )
    return seconds_a_gigabyte(partial(pickle.loads, stream, buffers=buffers))


def reading(kind: str) -> float:
    length, size = GGUF_BLOCKS[kind]
    data, tensor_type = random((N, K // length * size), "uint8"), types.SimpleNamespace(name=kind)
    tensor = types.SimpleNamespace(name="weight", tensor_type=tensor_type, shape=(K, N), data=data)
    return seconds_a_gigabyte(lambda: ng.pack(ng.from_gguf(tensor)))


def taking(count: int) -> float:
    table, tokens = (
        ng.pack(weights("int4", (576, 49152))),
        np.random.default_rng(0).integers(49152, size=count),
    )
    return least_seconds(partial(table.take, tokens), 20)


def for_a_gigabyte(name: str, measure: Callable[..., float], *arguments: object) -> Probe:
    return Probe("loading", f"{name}, a GB", partial(measure, *arguments), "seconds", limit=1.0)


CASES = [
    *(
        for_a_gigabyte(f"{dtype}, {name}", measure, dtype, option)
        for dtype in ("float32", "bfloat16", "int8", "int4")
        for name, measure, option in (
            ("pack from C order", packing, "C"),
            ("pack from K-major", packing, "F"),
            ("unpickle", unpickling, False),
            ("unpickle out of band", unpickling, True),
        )
    ),
    *(for_a_gigabyte(f"{kind}, from_gguf and pack", reading, kind) for kind in GGUF_BLOCKS),
    Probe("loading", "take 1 of 576 x 49152 int4", partial(taking, 1), "seconds", limit=20e-6),
    Probe("loading", "take 512 of 576 x 49152 int4", partial(taking, 512), "seconds", limit=2e-3),
]
