"""Norms, diagonals, and the products that are made of simpler ones."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np

from numgemm.capture import host
from numgemm.capture.dispatch import as_any, as_array, axes_of, axis_of, call, implements, size_of
from numgemm.capture.functions.creation import assigned, below_diagonal
from numgemm.capture.functions.numerics import inexact, result_type, squared_size
from numgemm.capture.functions.shapes import at_least, diagonal_view
from numgemm.capture.recorder import Unsupported, current
from numgemm.capture.symbols import Array, Block, holding
from numgemm.graph import views


def _order(ord: Any) -> Any:
    """One of NumPy's scalars becomes Python's number, on which the forms can branch."""
    try:
        return host.derive(operator.methodcaller("item"), ord) if type(ord) in (Array, Block) else ord
    except Unsupported:
        raise Unsupported("it takes a norm whose order comes from an array's elements") from None


@implements("linalg.vector_norm")
def vector_norm(x: Any, /, *, axis: Any = None, keepdims: Any = False, ord: Any = 2) -> Any:
    values, ord, over = inexact(x), _order(ord), {"axis": axis, "keepdims": keepdims}
    if isinstance(ord, str):
        raise ValueError(f"{ord!r} is no order of a vector's norm")
    if ord is None or ord == 2:
        return np.sqrt(squared_size(values).sum(**over))
    sizes = abs(values)
    if ord == 0:
        return (sizes != 0).astype(sizes.dtype).sum(**over)
    if ord == math.inf:
        return sizes.max(**over, initial=0)
    if ord == -math.inf:
        return sizes.min(**over)
    if ord == 1:
        return sizes.sum(**over)
    return ((sizes**ord).sum(**over) ** (1 / ord)).astype(sizes.dtype)


@implements("linalg.norm")
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Any:
    axes, ord = tuple(axes_of(axis, (values := inexact(x)).ndim)), _order(ord)
    if len(axes) == 1 or (axis is None and ord is None):
        return vector_norm(values, axis=axes, keepdims=keepdims, ord=ord)
    if len(axes) != 2:
        raise ValueError(f"norm takes one axis or two, not {len(axes)}")
    if ord in (None, "fro", "f"):
        return vector_norm(values, axis=axes, keepdims=keepdims)
    if ord in (2, -2, "nuc"):
        raise Unsupported(f"it uses linalg.norm with ord={ord!r}, which needs singular values")
    if ord not in (1, -1, math.inf, -math.inf):
        raise ValueError(f"{ord!r} is no order of a matrix's norm")
    sums = abs(values).sum(axes[abs(ord) != 1], keepdims=True)
    return sums.max(axes, keepdims=keepdims, initial=0) if ord > 0 else sums.min(axes, keepdims=keepdims)


implements("linalg.matrix_norm")(lambda x, /, *, keepdims=False, ord="fro": norm(x, ord, (-2, -1), keepdims))


@implements("trace")
def trace(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1, dtype: Any = None, out: Any = None) -> Any:
    return _without_product(as_any(a).diagonal(offset, axis1, axis2)).sum(-1, dtype, out)


def _without_product(diagonal: Any) -> Any:
    """One of a product needs only its own rows and columns of the factors."""
    if type(diagonal) is not Block or (node := diagonal._node).op != "view":
        return diagonal
    recorder, product = current(), node.base
    if product.op != "call" or not product.detail.is_matrix_product or len(product.shape) != 2:
        return diagonal
    if product.position < recorder.last_write or product.dtype != diagonal._dtype:
        return diagonal
    (a, b), (row, column), depth = product.arguments, node.detail, views.along(len(node.shape))
    shape = (*node.shape, a.shape[1])
    left, right = (
        recorder.cast(recorder.view(x, shape, access), product.dtype)
        for x, access in ((a, (row, depth)), (b, (depth, column)))
    )
    return holding(recorder.apply("mul", left, right), product.dtype).sum(-1, product.dtype)


implements("linalg.trace")(lambda x, /, *, offset=0, dtype=None: trace(x, offset, -2, -1, dtype))
implements("linalg.diagonal")(lambda x, /, *, offset=0: as_any(x).diagonal(offset, -2, -1))
implements("linalg.tensordot")(lambda x1, x2, /, *, axes=2: call("tensordot", x1, x2, axes))


@implements("diag")
def diag(v: Any, k: Any = 0) -> Any:
    if (x := as_array(v)).ndim == 2:
        return x.diagonal(k)
    if x.ndim != 1:
        raise ValueError("diag takes an array of 1 or 2 dimensions")
    side = size_of((padded := x if k == 0 else np.pad(x, (0, abs(k)))).shape[0])
    values = padded[:, None] if k > 0 else padded
    return np.where(below_diagonal(side, side) == -k, values, call("zeros", (), x.dtype))


@implements("fill_diagonal")
def fill_diagonal(a: Any, val: Any) -> None:
    if (x := as_array(a)).ndim != 2:
        raise Unsupported("it calls fill_diagonal on an array that is no matrix")
    if not np.ndim(val) and x._node.root.op not in ("input", "own"):  # A write would have it stored whole.
        x[...] = np.where(below_diagonal(*x._shape) == 0, holding(assigned(val, x._dtype), x._dtype), x)
        return
    target = diagonal_view(x, 0, 0, 1)
    if call("ndim", val) and (val := as_array(val).ravel()).shape not in (target.shape, (1,)):
        raise Unsupported("it has fill_diagonal repeat or cut its values")
    target[...] = val


@implements("cross")
def cross(a: Any, b: Any, axisa: Any = -1, axisb: Any = -1, axisc: Any = -1, axis: Any = None) -> Any:
    axisa, axisb, axisc = (axisa, axisb, axisc) if axis is None else (axis,) * 3
    u, v = np.moveaxis(as_any(a), axisa, -1), np.moveaxis(as_any(b), axisb, -1)
    if u.shape[-1] != 3 or v.shape[-1] != 3:
        raise Unsupported("it calls cross on vectors that have not 3 elements")
    return np.stack(
        [u[..., i] * v[..., j] - u[..., j] * v[..., i] for i, j in ((1, 2), (2, 0), (0, 1))], axisc
    )


implements("linalg.cross")(lambda x1, x2, /, *, axis=-1: cross(x1, x2, axis=axis))


@implements("kron")
def kron(a: Any, b: Any) -> Any:
    rank = max(as_array(a).ndim, as_array(b).ndim)
    x, y = at_least(a, rank), at_least(b, rank)
    blocks = x[(slice(None), None) * rank] * y[(None, slice(None)) * rank]
    return blocks.reshape([*map(operator.mul, x.shape, y.shape)]) if rank else blocks


@implements("ufunc.vecdot", "vecdot", "linalg.vecdot")
def vecdot(x1: Any, x2: Any, /, *, axis: Any = -1) -> Any:
    x, y = (np.moveaxis(z, axis_of(axis, z.ndim), -1) for z in map(as_any, (x1, x2)))
    if x.shape[-1] != y.shape[-1]:
        raise ValueError(f"vecdot cannot pair axes of the sizes {x.shape[-1]} and {y.shape[-1]}")
    return (x.conj() * y).sum(-1).astype(result_type(x, y))


implements("ufunc.matvec")(lambda x1, x2, /: (as_any(x1) @ as_any(x2)[..., :, None])[..., :, 0])
implements("ufunc.vecmat")(lambda x1, x2, /: (as_any(x1).conj()[..., None, :] @ as_any(x2).mT.mT)[..., 0, :])
implements("vdot")(lambda a, b, /: call("inner", as_any(a).ravel().conj(), as_any(b).ravel()))
implements("outer", "linalg.outer")(
    lambda a, b, out=None: np.multiply(as_any(a).ravel()[:, None], as_any(b).ravel(), out=out)
)


@implements("linalg.matrix_power")
def matrix_power(a: Any, n: Any) -> Any:
    if (x := as_any(a)).ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise np.linalg.LinAlgError("matrix_power takes square matrices")
    if (count := operator.index(n)) < 0:
        raise Unsupported("it uses linalg.matrix_power with a negative power, which needs an inverse")
    if count == 0:
        return np.broadcast_to(call("eye", x.shape[-1], dtype=x.dtype), x.shape).copy()
    squares = [x]
    for _ in range(count.bit_length() - 1):
        squares.append(squares[-1] @ squares[-1])
    return functools.reduce(operator.matmul, [y for bit, y in enumerate(squares) if count >> bit & 1])
