"""Convolutions with a bias and a ReLU, on channels-last arrays and with weights that were laid out before."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import numgemm as ng
from benchmarks.cases.cpu.startup import PEAK, in_new_processes
from benchmarks.harness.case import Case, Contender, Probe
from benchmarks.parts.data import agrees, as_tensor, blank, random
from benchmarks.parts.layers import HELD_OUT_LAYERS, LAYERS, Layer
from benchmarks.parts.products import weights_for_onednn
from peers import onednn

A_SCALE, OUT_SCALE = 0.02, 0.05

SCRATCH = f"""
{PEAK}
import numpy as np, numgemm as ng
a, out = np.ones((2, 1, 512, 512, 64), np.float32)
b = np.ones((3, 3, 64, 64), np.float32)
ng.conv(a[:, :9, :9], b, padding=1)
before = peak()
ng.conv(a, b, padding=1, out=out)
print(peak() - before)
"""


class Operands:
    def __init__(self, layer: Layer, dtype: str) -> None:
        self.layer, self.is_integer = layer, dtype == "uint8"
        self.a, self.b = random(layer.a_shape, dtype), random(layer.b_shape, dtype.removeprefix("u"), seed=1)
        self.bias, self.scales = random((layer.outputs,), "float32", seed=2), {}
        if self.is_integer:
            b_scale = (random((layer.outputs,), "float32", seed=3) + 2) / np.float32(
                80 * self.b[..., 0].size ** 0.5
            )
            self.scales = {"a_scale": A_SCALE, "b_scale": b_scale, "out_scale": OUT_SCALE}

    def check(self, b: np.ndarray, result: Callable[[], np.ndarray]) -> Callable[[], bool]:
        def is_right() -> bool:
            places, out = self.layer.sample(), result().reshape(self.layer.out_shape)
            x = np.array([self.layer.sums_at(self.a, b, place) for place in places])
            found = np.array([out[place] for place in places])
            if not self.is_integer:
                return agrees(found, np.maximum(x + self.bias, 0))
            x = (x * A_SCALE * self.scales["b_scale"] + self.bias) / OUT_SCALE
            return agrees(found, np.clip(np.rint(x), 0, 255), tolerance=1)

        return is_right

    def new_out(self) -> np.ndarray:
        return blank(self.layer.out_shape, self.a.dtype)


def ours(x: Operands) -> Contender:
    """Panels cannot be cut at the edges of groups, so those are quickest with plain weights."""
    layer, out = x.layer, x.new_out()
    b = x.b if layer.groups > 1 else ng.pack(x.b.reshape(-1, layer.outputs))
    options = {"window": layer.window, "bias": x.bias, "post_ops": ("relu",), **layer.options, **x.scales}
    return Contender("numgemm", partial(ng.conv, x.a, b, out=out, **options), x.check(x.b, lambda: out))


def onednn_peer(x: Operands) -> Iterator[Contender]:
    (b, allowance), out = weights_for_onednn(x.b), x.new_out()
    options = {"bias": x.bias, "post_ops": [onednn.Eltwise("relu")], **x.layer.options, **x.scales}
    primitive = onednn.conv(x.a, b, out, reorder_weights=True, **options)
    if primitive.is_tuned:
        yield Contender(
            "oneDNN", primitive, x.check(b, lambda: out), allowance if x.layer.groups == 1 else 1.0
        )


def torch_peer(x: Operands) -> Contender:
    """Its channels-last kernels take no 1-D layer, so one gets a further axis."""
    import torch

    layer, (b, allowance), results = x.layer, weights_for_onednn(x.b), []
    lead = int(len(layer.space) == 1)
    rank, a, w = len(layer.space) + lead, as_tensor(x.a), as_tensor(b)
    a, w = (a[:, None], w[None]) if lead else (a, w)
    layout = torch.channels_last if rank == 2 else torch.channels_last_3d
    a, w = a.movedim(-1, 1), w.movedim((-1, -2), (0, 1)).contiguous(memory_format=layout)
    options = [
        [own] * lead + [getattr(layer, name)] * len(layer.space)
        for name, own in (("stride", 1), ("padding", 0), ("dilation", 1))
    ]
    if x.is_integer:
        with warnings.catch_warnings(action="ignore"):  # PyTorch has deprecated its quantised tensors.
            a = torch._make_per_tensor_quantized_tensor(a, A_SCALE, 0)
            scale = as_tensor(x.scales["b_scale"]).double()
            w = torch._make_per_channel_quantized_tensor(
                w.contiguous(), scale, torch.zeros(len(w), dtype=torch.int64), 0
            )
        packed = getattr(torch.ops.quantized, f"conv{rank}d_prepack")(
            w, as_tensor(x.bias), *options, layer.groups
        )
        run = partial(getattr(torch.ops.quantized, f"conv{rank}d_relu"), a, packed, OUT_SCALE, 0)
    else:
        convolve = partial(getattr(torch, f"conv{rank}d"), a, w, as_tensor(x.bias), *options, layer.groups)

        def run() -> torch.Tensor:
            return convolve().relu_()

    def call() -> None:
        results[:] = [run()]

    def result() -> np.ndarray:
        return (results[0].int_repr() if x.is_integer else results[0]).movedim(1, -1).numpy()

    return Contender("PyTorch", call, x.check(b, result), allowance if layer.groups == 1 else 1.0)


def contenders(layer: Layer, dtype: str, peers: frozenset[str]) -> Iterator[Contender]:
    yield ours(x := Operands(layer, dtype))
    if "onednn" in peers:
        yield from onednn_peer(x)
    if "torch" in peers:
        yield torch_peer(x)


def cases(group: str, layers: dict[str, Layer]) -> Iterator[Case]:
    for dtype, series in (("float32", "float32"), ("uint8", "8-bit")):
        for name, layer in layers.items():
            elements = sum(map(np.prod, (layer.a_shape, layer.b_shape, layer.out_shape)))
            work = {"operations": layer.operations, "traffic": int(elements) * np.dtype(dtype).itemsize}
            yield Case(
                group,
                f"{name} {series}",
                partial(contenders, layer, dtype),
                series,
                0.8,
                peak_dtype=dtype,
                **work,
            )


CASES = [
    *cases("conv", LAYERS),
    *cases("held-out-conv", HELD_OUT_LAYERS),
    Probe(
        "memory", "a convolution whose windows are 600 MB", partial(in_new_processes, SCRATCH), "bytes", 8e6
    ),
]
