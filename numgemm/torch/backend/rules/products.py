"""Linear layers and other products. They keep the batch axes that PyTorch has flattened."""

from __future__ import annotations

from typing import Any

from numgemm.api.functions import matmul
from numgemm.api.products import indexed_matmul
from numgemm.capture.dispatch import sizes_of
from numgemm.capture.recorder import Unsupported
from numgemm.core.dtypes import FLOATS
from numgemm.torch.backend.rules.table import Wanted, as_packed, rule
from numgemm.torch.backend.values import Reshape, as_type, resolved


def require_floats(wanted: Wanted) -> None:
    if wanted.dtype not in FLOATS:
        raise Unsupported("it multiplies integers")


def unflattened(x: Any, kept: int) -> Any:
    """What it is a reshape of, if that has the same last axes."""
    if type(x) is Reshape and x.source.ndim > kept and x.source._shape[-kept:] == sizes_of(x.shape[-kept:]):
        return x.source
    return resolved(x)


@rule("mm.default", takes_reshapes=True)
def mm(wanted: Wanted, a: Any, b: Any) -> Any:
    require_floats(wanted)
    return Reshape(matmul(unflattened(a, 1), resolved(b), out_dtype=wanted.dtype), wanted.shape)


@rule("addmm.default", takes_reshapes=True)
def addmm(wanted: Wanted, bias: Any, a: Any, b: Any, *, beta: Any, alpha: Any) -> Any:
    require_floats(wanted)
    bias, b = resolved(bias), resolved(b)
    if beta == 1 and alpha == 1 and bias.ndim == 1:
        return Reshape(matmul(unflattened(a, 1), b, bias=bias, out_dtype=wanted.dtype), wanted.shape)
    product = resolved(a) @ b if alpha == 1 else resolved(a) @ b * alpha
    return product if beta == 0 else product + bias * beta


@rule("bmm.default", takes_reshapes=True)
def bmm(wanted: Wanted, a: Any, b: Any) -> Any:
    """It is NumPy's product, in which a trace can find attention."""
    require_floats(wanted)
    left, right = unflattened(a, 2), unflattened(b, 2)
    if left._shape[:-2] != right._shape[:-2]:
        left, right = resolved(a), resolved(b)
    return Reshape(as_type(left @ right, wanted.dtype), wanted.shape)


@rule("numgemm::linear", matrix=as_packed)
def packed_linear(wanted: Wanted, x: Any, matrix: Any, bias: Any, activations: Any) -> Any:
    return matmul(x, matrix, bias=bias, a_quantize=activations, out_dtype=wanted.dtype)


@rule("numgemm::indexed_linear", matrix=as_packed)
def packed_experts(wanted: Wanted, x: Any, stack: Any, bias: Any, activations: Any, index: Any) -> Any:
    return indexed_matmul(x, stack, index, bias=bias, a_quantize=activations, out_dtype=wanted.dtype)


@rule("numgemm::product")
def plain_product(wanted: Wanted, x: Any, b: Any, bias: Any, index: Any) -> Any:
    options: Any = {"bias": bias, "out_dtype": wanted.dtype}
    return matmul(x, b, **options) if index is None else indexed_matmul(x, b, index, **options)
