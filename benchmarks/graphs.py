"""Device time: a CUDA graph replays calls without the host's work, on operands that outgrow the cache."""

from collections.abc import Callable
from typing import Any

from .gpu_portable import torch

COLD_BYTES = 150_000_000  # three times an H100's second-level cache


def captured(call: Callable[[Any], Any], operands: list[Any]) -> Callable[[], Any]:
    """What replays a call on each operand, and gives the last result. The call must have run before."""
    with torch().cuda.graph(graph := torch().cuda.CUDAGraph()):
        results = [call(operand) for operand in operands]

    def replay(_kept_alive: Any = (call, operands)) -> Any:  # a graph does not hold what it reads
        graph.replay()
        return results[-1]

    return replay
