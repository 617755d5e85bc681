"""Random calls of every function, for the sweeps that hunt slow cases on the CPU and on a GPU.

The variable SWEEP_SEED draws other calls. PyTorch in float64 gives the results that all must match.
"""

import functools
import importlib
import math
import os
from collections.abc import Callable, Iterator
from functools import partial
from random import Random
from typing import Any, NamedTuple

import numpy as np

import numgemm as ng

Shape = tuple[int, ...]
LAYOUTS = ["C", "C", "C", "C", "T", "T", "F", "padded", "stepped"]
OPS = {"add": ("add", "add"), "mul": ("multiply", "mul"), "max": ("maximum", "maximum")}  # NumPy's, PyTorch's
CONTRACTIONS = (
    "ij,ij->i ij,ij->j i,i-> i,j->ij ij,j->i ij,i->j ijk,jl->ilk ijk,ijl->ikl ijk,kj->i ijk->ki".split()
)
# Each takes NumPy or PyTorch, and two arrays.
FUSED: dict[str, Callable[..., Any]] = {
    "axpby": lambda xp, x, y: 2 * x + 3 * y,
    "swiglu": lambda xp, x, y: x / (1 + xp.exp(-x)) * y,
    "column sums": lambda xp, x, y: (x * y).sum(0),
    "row peaks": lambda xp, x, y: xp.amax(x - y, -1),
    "centred": lambda xp, x, y: x - x.mean(0) + y,
    "error": lambda xp, x, y: ((x - y) ** 2).mean(),
    "running": lambda xp, x, y: xp.cumsum(x * y, -1),
}


class Operand(NamedTuple):
    shape: Shape
    dtype: str
    layout: str = "C"

    def stored_shape(self) -> Shape:
        *outer, last = self.shape
        if self.layout == "F":
            return self.shape[::-1]
        if self.layout == "T" and outer:
            return (*outer[:-1], last, outer[-1])
        return (*outer, last * (1 + (self.layout == "stepped")) + 5 * (self.layout == "padded"))

    def view_of(self, stored: Any) -> Any:
        """Of an array or a tensor."""
        if self.layout == "F":
            for axis in range(stored.ndim // 2):
                stored = stored.swapaxes(axis, -1 - axis)
            return stored
        if self.layout == "T" and stored.ndim > 1:
            return stored.swapaxes(-1, -2)
        step = 1 + (self.layout == "stepped")
        return stored[..., : self.shape[-1] * step : step]


class Draw(NamedTuple):
    """The functions take the operands. With an `out`, all fill a C-ordered result of that shape."""

    detail: str
    operands: list[Operand]
    ours: Callable[..., Any]
    torch: Callable[..., Any]
    numpy: Callable[..., Any] | None = None
    out: Shape | None = None
    prepared: Callable[..., Any] = lambda *arrays: arrays  # gives numgemm's operands, before any is timed

    def title(self) -> str:
        described = ("x".join(map(str, x.shape)) + f" {x.layout}" for x in self.operands[:2])
        return " ".join(filter(None, (self.detail, self.operands[0].dtype, ", ".join(described))))


class Scale(NamedTuple):
    """What suits a device: the least and the most work, and the types."""

    products: tuple[float, float]
    elements: tuple[float, float]
    longest_bits: int
    floats: tuple[str, ...]
    others: tuple[str, ...]  # of elementwise work


def ours(name: str, *leading: Any, **options: Any) -> Callable[..., Any]:
    """The function is looked up at the call, because asv also lists these calls on releases that lack it."""
    return lambda *operands: getattr(ng, name)(*leading, *operands, **options)


def through_fuse(function: Callable[..., Any]) -> Callable[..., Any]:
    """One of `FUSED` through `ng.fuse`, which is as late in being looked up."""
    made = functools.cache(lambda: ng.fuse(lambda x, y: function(np, x, y)))
    return lambda x, y: made()(x, y)


def _torch() -> Any:
    return importlib.import_module("torch")


def _functional() -> Any:
    return _torch().nn.functional


class Drawer:
    """A public method draws one call of the function with its name."""

    def __init__(self, random: Random, scale: Scale) -> None:
        self._random, self._scale, self._pick = random, scale, random.choice

    def _size(self) -> int:
        """It is 1 to 5 a fifth of the time, and as often round. Otherwise it is of any order of magnitude."""
        kind, size = self._random.random(), 2 ** self._random.uniform(2, self._scale.longest_bits)
        return (
            self._random.randint(1, 5)
            if kind < 0.2
            else round(size)
            if kind < 0.8
            else -(-int(size) // 32) * 32
        )

    def _sizes(self, count: int, fits: Callable[..., bool]) -> Shape:
        while not fits(*(sizes := tuple(self._size() for _ in range(count)))):
            pass
        return sizes

    def _fits(self, products: float, elements: float) -> bool:
        least, most = self._scale.products
        return least <= products <= most and elements <= 1.5 * self._scale.elements[1]

    def _fits_product(self, m: int, k: int, n: int, items: int = 1) -> bool:
        return self._fits(items * m * k * n, items * (m * k + k * n + m * n))

    def _shape(self, *ranks: int) -> Shape:
        least, most = self._scale.elements
        return self._sizes(self._pick(ranks), lambda *sizes: least <= math.prod(sizes) <= most)

    def _operands(self, *shapes: Shape, dtype: str | None = None) -> list[Operand]:
        dtype = dtype or self._pick(self._scale.floats)
        return [Operand(shape, dtype, self._pick(LAYOUTS)) for shape in shapes]

    def matmul(self) -> Draw:
        m, k, n, *batch = self._sizes(self._pick([3, 3, 4]), self._fits_product)
        operands = self._operands((*batch, m, k), (*batch, k, n))
        return Draw(
            "", operands, ng.matmul, lambda *x, **out: _torch().matmul(*x, **out), np.matmul, (*batch, m, n)
        )

    def layer(self) -> Draw:
        """Packed weights, with a bias and an activation."""
        m, k, n = self._sizes(3, self._fits_product)
        dtype = self._pick(self._scale.floats)
        return Draw(
            "",
            [Operand((m, k), dtype), Operand((k, n), dtype, "T"), Operand((n,), dtype)],
            lambda a, b, bias: ng.matmul(a, b, bias=bias, post_ops=["relu"]),
            lambda a, b, bias: _torch().addmm(bias, a, b).relu_(),
            prepared=lambda a, b, bias: (a, ng.pack(b), bias),
        )

    def binary(self) -> Draw:
        shape, dtype = self._shape(2, 3, 4), self._pick(self._scale.floats + self._scale.others)
        other = shape if self._random.random() < 0.4 else tuple(self._pick([1, size]) for size in shape)
        op = "max" if dtype == "uint8" else self._pick([*OPS])  # The peers wrap where numgemm saturates.
        return Draw(
            op,
            self._operands(shape, other, dtype=dtype),
            partial(ng.binary, op),
            lambda *x, **out: getattr(_torch(), OPS[op][1])(*x, **out),
            getattr(np, OPS[op][0]),
            shape,
        )

    def sum(self) -> Draw:
        def added(x: Any, y: Any, z: Any) -> Any:
            return x + y + z

        return Draw("", self._operands(*[self._shape(2, 3)] * 3), lambda *x: ng.sum(x), added, added)

    def softmax(self) -> Draw:
        axis = self._pick([-1, -1, *range(len(shape := self._shape(2, 3)))])
        return Draw(
            f"axis {axis}", self._operands(shape), lambda x: ng.softmax(x, axis), lambda x: x.softmax(axis)
        )

    def norm(self) -> Draw:
        name, shape = self._pick(["layer_norm", "rms_norm"]), self._shape(2, 3)
        (x,) = self._operands(shape)
        return Draw(
            name,
            [x, Operand(shape[-1:], x.dtype)],
            ours(name, eps=1e-2),
            lambda x, weight: getattr(_functional(), name)(x, shape[-1:], weight, eps=1e-2),
        )

    def quantize(self) -> Draw:
        per, axis = self._pick([("row", -1), ("column", -2)])
        return Draw(
            per,
            self._operands(self._shape(2), dtype="float32"),
            lambda x: ng.quantize(x, per=per).values,
            lambda x: (x / (x.abs().amax(axis, True) / 127)).round().to(_torch().int8),
        )

    def attention(self) -> Draw:
        width, share = self._pick([32, 64, 64, 80, 128, 128, 256]), self._pick([1, 1, 4])
        groups, m, n = self._sizes(
            3,
            lambda g, m, n: (
                m <= n and self._fits(2 * g * share * m * n * width, g * width * (share * m + 2 * n))
            ),
        )
        m, dtype = (n if (causal := n < 4 * m) else m), self._pick(self._scale.floats)
        shapes = (1, groups * share, m, width), *[(1, groups, n, width)] * 2
        return Draw(
            "causal" * causal,
            [Operand(shape, dtype) for shape in shapes],
            ours("attention", causal=causal),
            lambda *x: _functional().scaled_dot_product_attention(*x, is_causal=causal, enable_gqa=share > 1),
        )

    def top_k(self) -> Draw:
        m, depth, n = self._sizes(3, lambda m, depth, n: n > 32 and self._fits_product(m, depth, n))
        k = min(round(2 ** self._random.uniform(0, 11)), n // 4)
        return Draw(
            f"k = {k}",
            self._operands((m, depth), (depth, n)),
            lambda a, b: ng.top_k(a, b, k)[0],
            lambda a, b: (a @ b).topk(k)[0],
        )

    def einsum(self) -> Draw:
        terms = (subscripts := self._pick(CONTRACTIONS)).partition("->")[0].split(",")
        labels, (least, most) = sorted({*"".join(terms)}), self._scale.elements

        def shapes(*sizes: int) -> list[Shape]:
            return [
                tuple(sizes[labels.index(x)] for x in term)
                for term in (*terms, subscripts.partition("->")[2])
            ]

        def fits(*sizes: int) -> bool:
            return (
                least <= sum(map(math.prod, shapes(*sizes))) <= most
                and math.prod(sizes) <= self._scale.products[1]
            )

        sizes = self._sizes(len(labels), fits) if len(labels) > 1 else (math.prod(self._shape(2)),)
        return Draw(
            subscripts,
            self._operands(*shapes(*sizes)[:-1], dtype=self._pick([*self._scale.floats, "complex64"])),
            ours("einsum", subscripts),
            lambda *x: _torch().einsum(subscripts, *x).contiguous(),
            lambda *x: np.ascontiguousarray(np.einsum(subscripts, *x, optimize=len(labels) > 2)),
        )

    def conv(self) -> Draw:
        taps, stride, is_depthwise = (
            self._pick([1, 3, 3, 3, 5, 7]),
            self._pick([1, 1, 2]),
            self._random.random() < 0.25,
        )

        def fits(items: int, side: int, channels: int, outputs: int) -> bool:
            pixels, depth = items * side * side, taps * taps * channels
            work = pixels / stride**2 * depth * (8 if is_depthwise else outputs)
            return (
                items <= 64
                and side >= 7
                and self._fits(work, pixels * (channels + outputs) + depth * outputs)
            )

        items, side, channels, outputs = self._sizes(4, fits)
        groups, dtype = channels if is_depthwise else 1, self._pick(self._scale.floats)
        options: Any = {"stride": stride, "padding": taps // 2, "groups": groups}
        filters = (channels if is_depthwise else outputs, taps, taps, channels // groups)
        return Draw(
            f"stride {stride}",
            [Operand((items, side, side, channels), dtype), Operand(filters, dtype)],
            ours("conv", window=(taps, taps), **options),
            lambda x, w: _functional().conv2d(x.movedim(-1, 1), w.movedim(-1, 1), **options).movedim(1, -1),
            prepared=lambda x, w: (x, ng.pack(w.reshape(filters[0], -1).T)),
        )

    def indexed_matmul(self) -> Draw:
        """Every matrix has as many rows, so the peer takes a stack. It is told the rows' sorted order."""
        m, k, n, count = self._sizes(
            4, lambda m, k, n, count: count <= 256 and self._fits_product(m, k, n, count)
        )
        dtype = self._pick(self._scale.floats)

        @functools.cache
        def order(place: Any) -> Any:
            rows = np.random.default_rng(0).permutation(count * m)
            return rows if place is None else _torch().tensor(rows, device=place)

        def order_for(a: Any) -> Any:
            return order(None if isinstance(a, np.ndarray) else a.device)

        def theirs(a: Any, b: Any) -> Any:
            products = (a[order_for(a)].reshape(count, m, k) @ b).reshape(-1, n)
            result = np.empty_like(products) if isinstance(a, np.ndarray) else _torch().empty_like(products)
            result[order_for(a)] = products
            return result

        operands = [Operand((count * m, k), dtype), Operand((count, k, n), dtype, self._pick("CT"))]
        return Draw(
            "",
            operands,
            ours("indexed_matmul"),
            theirs,
            theirs,
            prepared=lambda a, b: (a, b, order_for(a).argsort() // m),
        )

    def fuse(self) -> Draw:
        function = FUSED[name := self._pick([*FUSED])]
        return Draw(
            name,
            self._operands(*[self._shape(2, 2, 3)] * 2),
            through_fuse(function),
            lambda x, y: function(_torch(), x, y),
            partial(function, np),
        )


# The share of each function among the calls.
WEIGHTS = {"matmul": 4, "binary": 3, "fuse": 3, "einsum": 2} | dict.fromkeys(
    ("layer", "sum", "softmax", "norm", "quantize", "attention", "top_k", "conv", "indexed_matmul"), 1
)


def draws(scale: Scale, rounds: int) -> Iterator[tuple[str, str, Draw]]:
    """Each has its function and its title."""
    drawer = Drawer(Random(int(os.environ.get("SWEEP_SEED", "0"))), scale)
    for number, name in enumerate([name for name, count in WEIGHTS.items() for _ in range(count)] * rounds):
        draw = getattr(drawer, name)()
        yield name, f"{number} {name} {draw.title()}", draw


def matcher(draw: Draw, tensors: list[Any]) -> Callable[[Any], bool]:
    """Whether a tensor is the draw's result, as nearly as its type allows."""
    torch = _torch()
    expected = draw.torch(*[x.to(torch.complex128 if x.is_complex() else torch.float64) for x in tensors])

    def matches(found: Any) -> bool:
        if not (found.is_floating_point() or found.is_complex()):
            return bool((found.double() - expected).abs().max() <= (found.dtype == torch.int8))
        # A lone sum of signed terms may cancel, which no type's precision bounds.
        size = max(expected.abs().max(), math.sqrt(tensors[0].numel()) / 4 * (expected.numel() < 8))
        error = (found.reshape(expected.shape) - expected).abs().max()
        return bool(error <= max(8 * torch.finfo(found.dtype).eps, 1e-4) * size)

    return matches
