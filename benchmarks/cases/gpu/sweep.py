"""A hunt for slow cases on an NVIDIA GPU: every function on random sizes, layouts and types."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from benchmarks.harness.case import Contender
from benchmarks.parts.cuda import captured, cuda_case, torch
from benchmarks.parts.draws import Draw, Operand, Scale, draws, matcher

FLOATS = ("bfloat16", "bfloat16", "float16", "float32", "float32")
SCALE = Scale((3e7, 5e10), (1e6, 4e7), 17, FLOATS, ("float64", "int32", "uint8"))
CALLS = 6  # in a graph, whose own launch would otherwise count


def laid_out(x: Operand) -> Any:
    dtype = getattr(torch(), x.dtype)
    values = torch().randn(x.stored_shape(), device="cuda", dtype=dtype if dtype.is_complex else None)
    return x.view_of((values if dtype.is_complex or dtype.is_floating_point else 20 * values.abs()).to(dtype))


def contenders(draw: Draw, peers: frozenset[str]) -> Iterator[Contender]:
    torch().backends.cudnn.allow_tf32 = False
    tensors = [*map(laid_out, draw.operands)]
    own, matches = draw.prepared(*tensors), matcher(draw, tensors)

    def contender(name: str, function: Callable, operands: Any) -> Contender:
        out = {"out": tensors[0].new_zeros(draw.out)} if draw.out else {}
        (call := partial(function, *operands, **out))()
        replay = captured(lambda _: call(), [None] * CALLS)
        return Contender(name, replay, lambda: matches(replay()), repeats=CALLS)

    yield contender("numgemm", draw.ours, own)
    if "torch" in peers:
        yield contender("PyTorch", draw.torch, tensors)


CASES = [
    cuda_case("gpu-other-shapes", title, partial(contenders, x), series=name, target=0.5)
    for name, title, x in draws(SCALE, 8)
]
