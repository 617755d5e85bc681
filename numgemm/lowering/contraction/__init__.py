"""Lowers a sum of products over labelled axes: checks its sizes, and finds its types and its order."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from numgemm.core.cache import memoized
from numgemm.core.dtypes import BOOL, FLOAT32, FLOATS, INT64, SIGNED, UINT64, DType, integer, promote
from numgemm.core.sizes import size_class
from numgemm.core.strides import NUMPY_DIMENSIONS, Shape
from numgemm.lowering import elementwise, product_request
from numgemm.lowering.contraction import complex_pairs, pairs
from numgemm.lowering.contraction.complex_pairs import OTHER_PART, PART
from numgemm.lowering.contraction.tensors import LETTERS, Space, Tensor, among, without
from numgemm.lowering.operands import Operand, Recipe
from numgemm.lowering.product_request import Factor
from numgemm.lowering.program import Program
from numgemm.lowering.results import destination

_MOST_SEARCHED = 4  # operands for which every order is tried


class Term(NamedTuple):
    """An operand and a letter for each of its axes. A complex one has `PART` last."""

    name: str
    operand: Operand
    labels: str


class Request(NamedTuple):
    terms: tuple[Term, ...]
    labels: str  # of the result
    out: Operand | None
    dtype: DType | None  # of the result or its parts, if the caller chose it
    bias: Term | None = None  # of a complex matmul
    computed_in: DType | None = None  # einsum's `dtype`, or that of its parts


def lower(program: Program, request: Request) -> None:
    terms, labels, out, _, bias, computed_in = request
    sizes = _sizes(program, terms)
    accumulator, dtype = _types(request, sizes)
    space = Space(program, sizes | {PART: 2, OTHER_PART: 2}, accumulator)
    shape = tuple([space.sizes[label] for label in labels])
    if out and PART in labels and program.shape(out) != shape:
        raise ValueError(f"out has the shape {program.shape(out)[:-1]}, but the result has {shape[:-1]}")
    read = [term.operand for term in (*terms, bias) if term]
    result = space.labelled(destination(program, out, shape, dtype, None, read, NUMPY_DIMENSIONS), labels)
    if 0 in shape:
        return
    wraps = computed_in is not None and _wraps(accumulator, computed_in)
    total = space.new(labels) if bias or wraps else result
    is_real_in_complex = PART in labels and not any(PART in term.labels for term in terms)
    if 0 in sizes.values() or is_real_in_complex:
        elementwise.fill(program, total.operand, 0)
    if 0 not in sizes.values():
        target = space.at(total, PART, 0) if is_real_in_complex else total
        _contract(space, [space.labelled(term.operand, term.labels) for term in terms], target)
    if bias:
        _add(space, total, space.labelled(bias.operand, bias.labels), result)
    elif wraps:
        recipe = Recipe()
        wrapped = recipe.read(space.view(total, result.strides), cast(DType, computed_in))
        elementwise.store(program, space.view(result, result.strides), recipe.fused(wrapped, dtype))


def _wraps(accumulator: DType, computed_in: DType) -> bool:
    """Whether sums must be cut to that integer type, as NumPy's are. Storing them would saturate."""
    return computed_in.kind in "iu" and not np.can_cast(accumulator, computed_in)


def _sizes(program: Program, terms: Sequence[Term]) -> dict[str, int]:
    """A size of 1 broadcasts between operands, but not along a diagonal."""
    found: dict[str, tuple[int, str]] = {}
    for name, operand, labels in terms:
        shape, own = program.shape(operand), dict[str, int]()
        described = f"{name}, of shape {shape[: len(without(labels, PART))]}"
        for label, size in zip(labels, shape, strict=True):
            if own.setdefault(label, size) != size:
                raise ValueError(f"{described}, repeats {label!r} on axes of sizes {own[label]} and {size}")
            known, source = found.get(label, (1, ""))
            if known == 1:
                found[label] = size, described
            elif size not in (1, known):
                raise ValueError(f"{source}, and {described}, have sizes {known} and {size} along one axis")
    return {label: size for label, (size, _) in found.items()}


def types_of(program: Program, request: Request) -> tuple[DType, DType]:
    """Of the accumulator and of the result, or of their parts."""
    return _types(request, _sizes(program, request.terms))


def _types(request: Request, sizes: dict[str, int]) -> tuple[DType, DType]:
    terms, labels, _, wanted, _, computed_in = request
    k = math.prod([sizes[label] for label in without(sizes, labels)])  # products make each element
    # Promotion is not associative, so it takes the types in an order of its own.
    types = sorted([x.operand.dtype for x in terms], key=lambda t: (t not in FLOATS, -t.itemsize, t.name))
    pair = product_request.Request(Factor(terms[0].operand), Factor(terms[-1].operand), dtype=wanted)
    if computed_in is not None and computed_in != BOOL:
        if (default := computed_in) in FLOATS:
            accumulator = promote(default, FLOAT32)
        elif len(terms) <= 2 and all(
            x.itemsize == 1 for x in types
        ):  # Their own sums are exact, and quicker.
            accumulator = pair.accumulator(k)[0]
        else:
            accumulator = integer(max(8 * default.itemsize, 32), default.kind == "i")
    elif len(terms) <= 2 and PART not in labels:
        accumulator = pair.accumulator(k)[0]
        only_moves = len(terms) == 1 and not without(terms[0].labels, labels)
        default = types[0] if only_moves else pair.result_type(accumulator)
    elif (default := functools.reduce(promote, types)) in FLOATS:
        accumulator = promote(default, FLOAT32)
    else:
        accumulator = INT64 if default in SIGNED or default == BOOL else UINT64
        default = BOOL if default == BOOL else accumulator
    return accumulator, wanted if wanted is not None else default if computed_in is None else computed_in


def _contract(space: Space, tensors: list[Tensor], target: Tensor) -> None:
    def needed(others: Sequence[Tensor]) -> str:
        return "".join([label for x in (target, *others) for label in x.strides])

    if len(tensors) == 1:
        pairs.reduce(space, tensors[0], target.order, target)
        return
    tensors = [pairs.reduce(space, x, needed(tensors[:i] + tensors[i + 1 :])) for i, x in enumerate(tensors)]
    for step in _path(space, tensors, target):
        x, *waiting = [tensors[i] for i in sorted(step)]
        tensors = [each for i, each in enumerate(tensors) if i not in step]
        while waiting:
            y, rest = waiting.pop(0), tensors + waiting
            x = complex_pairs.multiply(space, x, y, needed(rest), None if rest else target)
        tensors.append(x)


def _path(space: Space, tensors: Sequence[Tensor], target: Tensor) -> list[tuple[int, ...]]:
    """Each step takes those tensors from the list, and appends their contraction."""
    if len(tensors) == 2:
        return [(0, 1)]
    # NumPy's search knows only letters. It is not told of any further axes, which just costs time.
    letters = dict(
        zip(without(dict.fromkeys([y for x in tensors for y in x.strides]), PART), LETTERS, strict=False)
    )
    *terms, result = [among(x.strides, letters) for x in (*tensors, target)]
    shapes = tuple([tuple([size_class(space.sizes[label], 3) for label in labels]) for labels in terms])
    return _best_path(f"{','.join(terms)}->{result}".translate(str.maketrans(letters)), shapes)


@memoized
def _best_path(subscripts: str, shapes: tuple[Shape, ...]) -> list[tuple[int, ...]]:
    """The search takes far longer than a small contraction, so one serves a class of sizes."""
    # NumPy's own limit on intermediates would leave steps that only its plain loops can run.
    search = "optimal" if len(shapes) <= _MOST_SEARCHED else "greedy", 2**62
    shaped = [np.broadcast_to(False, shape) for shape in shapes]
    return np.einsum_path(subscripts, *shaped, optimize=search)[0][1:]


def _add(space: Space, total: Tensor, bias: Tensor, result: Tensor) -> None:
    if PART in bias.strides:
        space.combine("add", total, bias, result)
    else:
        space.combine("add", space.at(total, PART, 0), bias, space.at(result, PART, 0))
        space.copy(space.at(total, PART, 1), space.at(result, PART, 1))
