"""The contenders on a plain matrix product, for any shape and type."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import numgemm as ng
from benchmarks.harness import machine
from benchmarks.harness.case import Case, Contender
from benchmarks.parts.data import as_tensor, blank, product_check, random
from peers import onednn

# Without VNNI, oneDNN buys speed with 16-bit pair sums that saturate, while numgemm stays exact.
INEXACT_ALLOWANCE = 0.85


@dataclass(frozen=True)
class Product:
    m: int
    k: int
    n: int
    # "uint8" means uint8 times int8.
    dtype: str = "float32"
    batch: tuple[int, ...] = ()
    transposed: bool = False
    packed: bool = False

    @property
    def out_dtype(self) -> str:
        return "int32" if self.dtype == "uint8" else self.dtype

    def operands(self) -> tuple[np.ndarray, np.ndarray]:
        a = random((*self.batch, self.m, self.k), self.dtype)
        b_dtype = "int8" if self.dtype == "uint8" else self.dtype
        if self.transposed:
            return a, random((*self.batch, self.n, self.k), b_dtype, seed=1).swapaxes(-1, -2)
        return a, random((*self.batch, self.k, self.n), b_dtype, seed=1)

    def new_out(self) -> np.ndarray:
        return blank((*self.batch, self.m, self.n), self.out_dtype)

    def case(self, group: str, name: str, contenders: Callable | None = None, **fields: Any) -> Case:
        count = math.prod(self.batch)
        read = (self.m + self.n) * self.k * np.dtype(self.dtype).itemsize
        written = self.m * self.n * np.dtype(self.out_dtype).itemsize
        work = {
            "operations": 2 * count * self.m * self.k * self.n,
            "traffic": count * (read + written),
            "peak_dtype": self.dtype,
        }
        return Case(group, name, partial(contenders or against_peers, self), **(work | fields))


def ours(product: Product, name: str = "numgemm") -> Contender:
    (a, b), out = product.operands(), product.new_out()
    weights = ng.pack(b) if product.packed else b
    return Contender(name, partial(ng.matmul, a, weights, out=out), product_check(a, b, out))


def numpy_peer(a: np.ndarray, b: np.ndarray, name: str = "NumPy") -> Contender:
    out = blank((*a.shape[:-1], b.shape[-1]), a.dtype)
    return Contender(name, partial(np.matmul, a, b, out=out), product_check(a, b, out))


def weights_for_onednn(b: np.ndarray) -> tuple[np.ndarray, float]:
    """Weights on which oneDNN's result can be checked, at the same speed, and the allowance against it."""
    if b.dtype == np.int8 and not machine.has_vnni():
        return b >> 1, INEXACT_ALLOWANCE
    return b, 1.0


def onednn_peers(product: Product) -> Iterator[Contender]:
    if product.dtype not in ("float32", "bfloat16", "float16", "uint8"):
        return
    a, b = product.operands()
    b, allowance = weights_for_onednn(b)
    for reordered in {False, product.packed}:
        out = product.new_out()
        try:
            primitive = onednn.matmul(a, b, out, reorder_weights=reordered)
        except onednn.Unimplemented:
            continue
        if primitive.is_tuned:
            name = "oneDNN packed" if reordered else "oneDNN"
            yield Contender(name, primitive, product_check(a, b, out), allowance)


def torch_is_tuned(product: Product) -> bool:
    import torch

    match product.dtype:
        case "bfloat16":
            return torch.ops.mkldnn._is_mkldnn_bf16_supported()
        case "float16":
            return torch.ops.mkldnn._is_mkldnn_fp16_supported()
        case "uint8":
            return not product.batch and machine.has_vnni(("avx512vnni",))
    return True


def torch_peer(product: Product) -> Contender:
    import torch

    (a, b), out = product.operands(), product.new_out()
    multiply = torch.matmul
    if product.dtype == "uint8":
        a, multiply = a.view(np.int8), torch._int_mm
    call = partial(multiply, as_tensor(a), as_tensor(b), out=as_tensor(out))
    return Contender("PyTorch", call, product_check(a, b, out))


def against_peers(product: Product, peers: frozenset[str]) -> Iterator[Contender]:
    """numgemm, then every peer that has a tuned kernel for the product."""
    yield ours(product)
    a, b = product.operands()
    tuned = []
    if "numpy" in peers and product.dtype in ("float32", "float64"):
        tuned.append(numpy_peer(a, b))
    if "onednn" in peers:
        tuned.extend(onednn_peers(product))
    if "torch" in peers and torch_is_tuned(product):
        tuned.append(torch_peer(product))
    yield from tuned
    if product.dtype in ("bfloat16", "float16") and not tuned:
        if "numpy" in peers:
            yield numpy_peer(a.astype(np.float32), b.astype(np.float32), "NumPy float32")
        # PyTorch's own 16-bit matrix-vector kernel needs no special instructions.
        if "torch" in peers and product.m == 1:
            yield torch_peer(product)
