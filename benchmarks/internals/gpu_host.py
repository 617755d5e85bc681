"""What layers and long programs cost the host of an NVIDIA GPU."""

import importlib
import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from benchmarks.harness.case import Case, Contender, Probe
from benchmarks.parts.cuda import cuda_case, normal, torch
from numgemm.calls.call import Call, home_of
from numgemm.core import cache
from numgemm.lowering import product
from numgemm.lowering.product_request import Factor, Request
from numgemm.lowering.program import Program

WIDTH, ROWS, LAUNCHES = 1024, range(1, 1025), 300
FORMATS = {"bfloat16": {}, "int8": {"weights": "int8"}, "uint4": {"weights": "uint4", "group_size": 128}}


def layers(name: str) -> dict[str, Any]:
    theirs = torch().nn.Linear(WIDTH, WIDTH, device="cuda", dtype=torch().bfloat16).requires_grad_(False)
    ours = importlib.import_module("numgemm.torch").Linear.from_torch(theirs, **FORMATS[name])
    return {"numgemm": ours, "PyTorch": theirs}


def warm_layer(name: str, peers: frozenset[str]) -> Iterator[Contender]:
    """The product is so small that the host bounds it."""
    x = normal(16, WIDTH, dtype="bfloat16")
    for label, layer in layers(name).items():
        if label == "numgemm" or "torch" in peers:
            expected, call = x.float() @ layer.weight.float().T + layer.bias, partial(layer, x)
            yield Contender(label, call, lambda call=call, y=expected: (call() - y).abs().max() < 0.05)


def host_times(calls: Iterable[Callable[[], object]]) -> Iterator[float]:
    """The stream is empty before each call, so the host never waits."""
    for call in calls:
        torch().cuda.synchronize()
        start = time.perf_counter()
        call()
        yield time.perf_counter() - start


def new_row_counts(name: str, label: str, summary: Callable[[list[float]], float]) -> float:
    """Each count comes once. Our kernels are loaded first, since a compiler's time would swamp a mean."""
    layer, x = layers(name)[label], normal(max(ROWS), WIDTH, dtype="bfloat16")
    calls = [partial(layer, x[:rows]) for rows in ROWS]
    for call in calls if label == "numgemm" else ():
        call()
    for forget in cache.forgetters:
        forget()
    return summary([*host_times(calls)])


def _lower_chain(program: Program, request: Any) -> None:
    x, weights, bias = request
    for w in weights:
        program.results.clear()
        product.lower(program, Request(Factor(x), Factor(w), bias=bias))
        (x,) = program.results


def long_program(changes: bool) -> float:
    """Each product has its own weights. With `changes`, each also gets another number at each run."""
    x, weights = normal(16, 256, dtype="bfloat16"), normal(LAUNCHES, 256, 256, dtype="bfloat16") / 16
    call = Call(home_of(x))
    request = call.array("x", x), tuple(call.array("w", w) for w in weights), call.number(0.0)
    call.ask(_lower_chain, request).run()
    biases = itertools.count(0.0, float(changes))
    runs = [lambda: call.executable.run(call.arrays.copy(), [next(biases)])] * 50
    return statistics.median(host_times(runs))


def cases() -> Iterator[Case | Probe]:
    probe = partial(Probe, "gpu-host", unit="seconds", device="cuda")
    for name in FORMATS:
        yield cuda_case("gpu-host", f"a warm Linear, {name}", partial(warm_layer, name), target=1 / 1.1)
    theirs = partial(new_row_counts, "bfloat16", "PyTorch", statistics.median)
    yield probe("a new row count, nn.Linear: median", theirs, limit=1e-3)
    for name, summary in itertools.product(FORMATS, (statistics.median, statistics.mean)):
        ours = partial(new_row_counts, name, "numgemm", summary)
        yield probe(f"a new row count, {name}: {summary.__name__}", ours, limit=126e-6)
    yield probe(f"a program of {LAUNCHES} launches", partial(long_program, False), limit=100e-6)
    yield probe("the same with every launch patched", partial(long_program, True), limit=1e-3)


CASES = list(cases())
