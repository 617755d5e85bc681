"""Products, with NumPy's types."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from numgemm.capture import operations, primitives
from numgemm.capture.dispatch import as_array, implements
from numgemm.capture.functions.elementwise import delivered
from numgemm.capture.functions.reductions import fold
from numgemm.capture.functions.shapes import arranged, at_least
from numgemm.capture.leaves import Weights
from numgemm.capture.recorder import Value, current, working
from numgemm.capture.symbols import Array, holding
from numgemm.core.dtypes import BEYOND_NUMPY, BOOL, FLOAT32, FLOATS, INT64, DType, integer
from numgemm.core.formula import SUM
from numgemm.core.strides import MAX_DIMENSIONS
from numgemm.graph import views
from numgemm.graph.nodes import Node
from numgemm.graph.terms import Scalar, apply, on_sizes, settle
from numgemm.lowering.contraction.tensors import among, without
from numgemm.lowering.fused.routines import MatrixProduct
from numgemm.ops import contraction, subscripts


def _types(arrays: Sequence[Array]) -> tuple[DType, DType]:
    """Of the result, and of the sums. Narrow integers wrap afterwards, which gives the same."""
    result = operations.common_type(*[x._value._replace(weak=None) for x in arrays])
    if result in FLOATS:
        return result, working(result)
    return result, INT64 if result == BOOL else integer(max(8 * result.itemsize, 32), result.kind == "i")


def _factor(x: Array, accumulator: DType) -> Node:
    """Kernels widen floats themselves."""
    is_kept = accumulator in FLOATS and x._dtype in FLOATS
    return x._stored if is_kept else current().cast(x._node, accumulator)


def _finished(node: Node, dtype: DType, out: Any) -> Array:
    return delivered(Value(current().cast(node, working(dtype)), dtype), out)


@on_sizes
def _require_depth(left: int, right: int) -> int:
    if left != right:
        raise ValueError(f"the axes that a product sums over have the sizes {left} and {right}")
    return left


def _with_depth(x: Array, axis: int, depth: Scalar) -> Array:
    if x._shape[axis] == depth:
        return x
    current().check(_require_depth, depth, x._shape[axis])
    shape = list(x._shape)
    shape[axis] = depth
    return x._viewed(tuple(shape), tuple(map(views.along, range(len(shape)))))


def _matrix_product(a: Array, b: Array, accumulator: DType) -> Node:
    """Of stacks of matrices."""
    recorder, rank = current(), max(len(a._shape), len(b._shape))
    a, b = at_least(a, rank), at_least(_with_depth(b, -2, a._shape[-1]), rank)
    shape = (*recorder.broadcast(a._shape[:-2], b._shape[:-2]), a._shape[-2], b._shape[-1])
    (left, of_a), (right, of_b) = _unscaled(_factor(a, accumulator)), _unscaled(_factor(b, accumulator))
    result = recorder.call(MatrixProduct(accumulator), accumulator, shape, left, right)
    for op, *scalars in of_a + of_b:
        result = recorder.apply(op, result, *[recorder.cast(x, accumulator) for x in scalars])
    return result


def _unscaled(factor: Node) -> tuple[Node, list[tuple[Any, ...]]]:
    """An array in memory and the scalar steps that make the factor of it, which can follow the product."""
    recorder, steps = current(), []
    x = (whole := factor.arguments[0] if factor.op == "store" else factor).base
    while x.op in ("neg", "mul", "div") and x.dtype in FLOATS and x.position > recorder.last_write:
        array, *scalars = x.arguments[:: -1 if x.op == "mul" and x.arguments[1].shape else 1]
        if any(y.shape for y in scalars) or array.shape != x.shape:
            break
        steps.append((x.op, *scalars))
        x = array.arguments[0] if array.op == "cast" and array.position > recorder.last_write else array
    if not steps or x.base.is_map or x.dtype != factor.dtype:
        return factor, []
    return recorder.view(x, whole.shape, whole.detail) if whole.op == "view" else x, steps


@implements("ufunc.matmul", "linalg.matmul")
def matmul(x1: Any, x2: Any, /) -> Array:
    if type(x2) is Weights:
        return x2.__rmatmul__(x1)
    a, b = as_array(x1), as_array(x2)
    if not a._shape or not b._shape:
        raise ValueError("each operand of matmul must have at least one dimension")
    (dtype, accumulator), has_m, has_n = _types((a, b)), len(a._shape) > 1, len(b._shape) > 1
    dtype = FLOAT32 if dtype in BEYOND_NUMPY else dtype  # NumPy's matmul has no loop for those.
    if not has_m and not has_n:
        return _contracted([a, _with_depth(b, 0, a._shape[0])], ["k", "k"], "", dtype)
    a, b = a if has_m else arranged(a, [None, 0]), b if has_n else arranged(b, [0, None])
    product = holding(_matrix_product(a, b, accumulator), accumulator)
    rank = len(product._shape)
    kept = [*range(rank - 2), *[rank - 2] * has_m, *[rank - 1] * has_n]
    return _finished(arranged(product, kept)._node, dtype, None)


def _by_labels(x: Array, labels: str, order: str) -> Array:
    """With an axis for each of `order`. A repeated label is a diagonal."""
    sizes: dict[str, Scalar] = {}
    for label, size in zip(labels, x._shape, strict=True):
        if sizes.setdefault(label, size) != size:
            current().check(_require_depth, sizes[label], size)
    return x._viewed(
        tuple([sizes.get(y, 1) for y in order]), tuple([views.along(order.index(y)) for y in labels])
    )


def _contracted(
    arrays: Sequence[Array], labels: Sequence[str], result: str, dtype: Any = None, out: Any = None
) -> Array:
    recorder, (own, accumulator) = current(), _types(arrays)
    summed = without(dict.fromkeys("".join(labels)), result)
    # Where one operand has every label, there is no matrix to reuse, and elementwise work can join the sum.
    is_flat = not summed or any(not without(result + summed, x) for x in labels)
    is_matrix_by_vector = len(arrays) == 2 and result and any(not among(result, x) for x in labels)
    if len(arrays) == 2 and not (is_flat and not is_matrix_by_vector):
        if (node := _as_matrix_product(arrays, labels, result, summed, accumulator)) is not None:
            return _finished(node, dtype or own, out)
    if is_flat:
        lined_up = [_by_labels(x, names, result + summed) for x, names in zip(arrays, labels, strict=True)]
        node = functools.reduce(
            functools.partial(recorder.apply, "mul"), [recorder.cast(x._node, accumulator) for x in lined_up]
        )
        total = holding(fold(SUM, node, range(len(result), len(node.shape))), accumulator)
        return _finished(arranged(total, [*range(len(result))])._node, dtype or own, out)
    factors = tuple([holding(node := _factor(x, accumulator), node.dtype) for x in arrays])
    text = f"{','.join(labels)}->{result}"
    found = primitives.call(contraction.gather_einsum, (None, text, factors, None, accumulator, None))
    return _finished(found._node, dtype or own, out)


def _as_matrix_product(
    arrays: Sequence[Array], labels: Sequence[str], result: str, summed: str, accumulator: DType
) -> Node | None:
    """If one label is summed, which both operands have. Other labels that only one has join the batch."""
    if len(summed) != 1 or not all(summed in x for x in labels):
        return None
    depths = [x._shape[names.index(summed)] for x, names in zip(arrays, labels, strict=True)]
    if depths[0] != depths[1] and not settle(apply(operator.eq, *depths)):  # One is broadcast.
        return None
    m, n = (without(result, other)[-1:] or "?" for other in labels[::-1])
    if len(order := without(result, m + n)) + 2 > MAX_DIMENSIONS:
        return None
    a, b = (
        _by_labels(arrays[0], labels[0], order + m + summed),
        _by_labels(arrays[1], labels[1], order + summed + n),
    )
    product = holding(_matrix_product(a, b, accumulator), accumulator)
    return arranged(product, [(order + m + n).index(x) for x in result])._node


@implements("einsum")
def einsum(
    *operands: Any, out: Any = None, dtype: Any = None, optimize: Any = False, order: Any = "K"
) -> Array:
    text, given = (
        (operands[0], operands[1:]) if isinstance(operands[0], str) else subscripts.from_lists(operands)
    )
    arrays = [*map(as_array, given)]
    for place, x in enumerate(arrays if dtype is not None else ()):
        contraction.require_safe_cast(f"operands[{place}]", x._dtype, np.dtype(dtype))
        arrays[place] = x.astype(dtype)
    labels, result = subscripts.parse(text, [len(x._shape) for x in arrays])
    if len(arrays) == 1 and not without(labels[0], result) and out is None:
        return _by_labels(arrays[0], labels[0], result)
    return _contracted(arrays, labels, result, out=out)


def _summed_over(a: Array, b: Array, of_a: Sequence[int], of_b: Sequence[int], out: Any = None) -> Array:
    for i, j in zip(of_a, of_b, strict=True):
        b = _with_depth(b, j, a._shape[i])
    labels, result = subscripts.of_tensordot((tuple(of_a), tuple(of_b)), a._shape, b._shape)
    return _contracted([a, b], labels, result, out=out)


@implements("tensordot")
def tensordot(a: Any, b: Any, axes: Any = 2) -> Array:
    x, y, pairs = as_array(a), as_array(b), subscripts.plain_axes(axes)
    of_a, of_b = (range(-pairs, 0), range(pairs)) if isinstance(pairs, int) else pairs
    sides = ("a", of_a, x), ("b", of_b, y)
    summed = [subscripts.distinct_axes(name, own, len(z._shape)) for name, own, z in sides]
    return _summed_over(x, y, *summed)[...]


@implements("dot")
def dot(a: Any, b: Any, out: Any = None) -> Array:
    x, y = as_array(a), as_array(b)
    if not x._shape or not y._shape:
        return np.multiply(x, y, out=out)
    return _summed_over(x, y, [-1], [-min(2, len(y._shape))], out)


@implements("inner")
def inner(a: Any, b: Any, /) -> Array:
    x, y = as_array(a), as_array(b)
    return _summed_over(x, y, [-1], [-1]) if x._shape and y._shape else np.multiply(x, y)
