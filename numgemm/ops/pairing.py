"""Which axes of its operands each function pairs up. Each takes the arguments of the function's `gather`."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from numgemm.calls import chain
from numgemm.calls.array_types import is_xarray
from numgemm.calls.call import view
from numgemm.calls.labels import Paired, is_labelled
from numgemm.calls.post_ops import Binary, Prelu
from numgemm.containers.quantized import Quantized
from numgemm.core.strides import Shape, Strides
from numgemm.ops import subscripts
from numgemm.ops.matmul import Parts, Terms, parts_of

_BATCH = range(-64, -2)  # the keys of the axes before a matrix's


def _shape(name: str, value: Any) -> Shape:
    return tuple(value.shape if hasattr(value, "shape") else view(name, value)[1].shape)


def _post_ops(post_ops: Any, keys: Sequence[Hashable] | None = None) -> Iterator[Paired]:
    for place, op in enumerate(post_ops if isinstance(post_ops, list | tuple) else ()):
        yield Paired(f"post_ops[{place}]'s operand", chain.operand_of(op), keys)


def matmul(out: Any, a: Any, b: Any, *rest: Any) -> Iterator[Paired]:
    terms, left, right = Terms(*rest[: len(Terms._fields)]), parts_of("a", a), parts_of("b", b)
    m, n = "m" * (len(_shape("a", left.values)) > 1), "n" * (len(_shape("b", right.values)) > 1)
    yield Paired("a", left.values, (*_BATCH, "m", "k"))
    yield Paired("b", right.values, (*_BATCH, "k", *n))
    for name, keys, own in (("a", (*_BATCH, "m", None), left), ("b", (*_BATCH, None, "n"), right)):
        for term in ("scale", "zero_point", "offset"):
            for value in (getattr(own, term), getattr(terms, f"{name}_{term}", None)):
                yield Paired(f"{name}_{term}", value, keys)
    yield from _result_terms(rest, (*_BATCH, *m, *n))


def conv(out: Any, a: Any, b: Any, *rest: Any) -> Iterator[Paired]:
    """Windows move, so only channels pair with `b`, and only where all belong to one group."""
    left, right, groups = parts_of("a", a).values, parts_of("b", b).values, rest[-1][-1]
    is_whole = groups == 1 and len(_shape("b", right)) > 2
    yield Paired("a", left, (*[None] * 4, "k"))
    yield Paired("b", right, (*[None] * 3, "k" if is_whole else None, "n"))
    yield from _result_terms(rest, (*_BATCH, "m", "n"))


def indexed_matmul(out: Any, a: Any, b: Any, bias: Any, *rest: Any) -> Iterator[Paired]:
    rows = (*_BATCH, "m")
    yield Paired("a", parts_of("a", a).values, (*rows, "k"))
    yield Paired("b", parts_of("b", b).values, ("matrices", "k", "n"))
    yield from (Paired("bias", bias, ("matrices", "n")), Paired("index", rest[-1], rows))
    yield from _result_terms((None, *rest), (*rows, "n"))


def _result_terms(rest: Sequence[Any], keys: Sequence[Hashable]) -> Iterator[Paired]:
    """From the arguments of matmul's `gather` that follow `b`."""
    terms = Terms(*rest[: len(Terms._fields)])
    for name in ("bias", "out_scale", "out_zero_point"):
        yield Paired(name, getattr(terms, name), keys)
    yield from _post_ops(rest[len(Terms._fields)], keys)


def gemm(
    buffers: Iterable[tuple[str, Any, int, Shape, Strides]],
    a_zero_point: Any,
    b_zero_point: Any,
    post_ops: Any,
) -> Iterator[Paired]:
    """Each buffer comes with its name, and its matrices' offset, shape and strides, which count elements.

    A flat buffer labels an axis only where it is read as a vector along that one.
    """
    for name, buffer, offset, shape, strides in buffers:
        keys = (*_BATCH, *{"a": "mk", "b": "kn"}.get(name, "mn"))[-len(shape) :]
        axes = [axis for axis in zip(keys, shape, strides, strict=True) if axis[1] != 1 and axis[2]]
        if len(axes) == 1 and is_labelled(buffer) and buffer.ndim and 0 not in shape:
            ((key, size, step),) = axes
            places = offset + step * np.arange(size)
            yield Paired(name, buffer[places] if is_xarray(buffer) else buffer.take(places), (key,))
    yield Paired("a_zero_point", a_zero_point, (*_BATCH, "m", None))
    yield Paired("b_zero_point", b_zero_point, (*_BATCH, None, "n"))
    yield from _post_ops(post_ops, (*_BATCH, "m", "n"))


def binary(out: Any, op: Any, x: Any, y: Any, *rest: Any) -> Iterator[Paired]:
    yield from (Paired("x", x), Paired("y", y), *_post_ops(rest[2]))


def sum(out: Any, arrays: Any, *rest: Any) -> Iterator[Paired]:
    for place, x in enumerate(arrays if isinstance(arrays, Sequence) else ()):
        yield Paired(f"arrays[{place}]", x)


def normalise(out: Any, x: Any, weight: Any, bias: Any, *rest: Any) -> Iterator[Paired]:
    yield from (Paired("x", x), Paired("weight", weight), Paired("bias", bias))


def attention(out: Any, q: Any, k: Any, v: Any, mask: Any, *rest: Any) -> Iterator[Paired]:
    batch, heads = _BATCH[:-1], _shape("q", q)[-3:-2]
    groups = "heads" if heads in (_shape("k", k)[-3:-2], _shape("v", v)[-3:-2]) else "groups"
    yield Paired("q", q, (*batch, "heads", "m", "d"))
    yield Paired("k", k, (*batch, groups, "n", "d"))
    yield Paired("v", v, (*batch, groups, "n", "e"))
    yield Paired("mask", mask, (*batch, "heads", "m", "n"))
    yield Paired("sinks", rest[4], ("heads",))


def einsum(out: Any, text: str, operands: Sequence[Any], *rest: Any) -> Iterator[Paired]:
    names = [f"operands[{place}]" for place in range(len(operands))]
    letters, _ = subscripts.parse(text, [len(shape) for shape in map(_shape, names, operands)])
    return map(Paired, names, operands, letters)


def tensordot(out: Any, a: Any, b: Any, axes: tuple[subscripts.Axes], *rest: Any) -> Iterator[Paired]:
    letters, _ = subscripts.of_tensordot(axes[0], _shape("a", a), _shape("b", b))
    return map(Paired, "ab", (a, b), letters)


def foreign_operands(arguments: Sequence[Any], depth: int = 64) -> list[Any]:
    """All in a call's arguments that could be labelled or lazy, also inside lists, post-ops and weights."""
    found = []
    for x in arguments:
        if type(x) in _ORDINARY:
            continue
        if isinstance(x, Quantized | Parts):
            found += foreign_operands((x.values, x.scale, x.zero_point, x.offset), depth)
        elif isinstance(x, Binary | Prelu):
            found += foreign_operands((chain.operand_of(x),), depth)
        elif not isinstance(x, list | tuple):
            found.append(x)
        elif depth:
            found += foreign_operands(x, depth - 1)
    return found


_ORDINARY = frozenset((type(None), np.ndarray, bool, int, float, str))


def has_labels(foreign: Sequence[Any]) -> bool:
    """Whether there are two labelled arrays that could disagree."""
    return len(foreign) > 1 and len([*filter(is_labelled, foreign)]) > 1
