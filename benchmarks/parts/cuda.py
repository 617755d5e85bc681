"""PyTorch on an NVIDIA GPU: operands, and graphs that replay calls without the host's work."""

import importlib
from collections.abc import Callable
from typing import Any

from benchmarks.harness.case import Case

COLD_BYTES = 150_000_000  # three times an H100's second-level cache


def torch() -> Any:
    module = importlib.import_module("torch")
    if not module.cuda.is_available():
        raise NotImplementedError("these cases need a CUDA build of PyTorch")  # asv's way to skip
    return module


def cuda_case(group: str, name: str, contenders: Callable, **details: Any) -> Case:
    return Case(
        group, name, contenders, device="cuda", synchronize=lambda: torch().cuda.synchronize(), **details
    )


def normal(*shape: int, dtype: str = "float32") -> Any:
    return torch().randn(shape, device="cuda").to(getattr(torch(), dtype))


def captured(call: Callable[[Any], Any], operands: list[Any]) -> Callable[[], Any]:
    """What replays a call on each operand, and gives the last result. The call must have run before."""
    with torch().cuda.graph(graph := torch().cuda.CUDAGraph()):
        results = [call(operand) for operand in operands]

    def replay(_kept_alive: Any = (call, operands)) -> Any:  # a graph does not hold what it reads
        graph.replay()
        return results[-1]

    return replay
