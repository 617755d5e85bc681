"""Reads NumPy's ways to name axes: einsum's subscripts and lists, and tensordot's axes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from numgemm.core.strides import NUMPY_DIMENSIONS, Shape, as_index
from numgemm.lowering.contraction.tensors import LETTERS, without

# Ellipses and tensordot may have more axes than there are letters. Unicode leaves these for private use.
_LABELS = LETTERS + "".join([chr(0xE000 + index) for index in range(2 * NUMPY_DIMENSIONS)])

Axes = int | tuple[tuple[int, ...], tuple[int, ...]]


def parse(subscripts: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """A letter for each axis of each operand, and of the result. Ellipses get letters that are spare."""
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    terms, spare = inputs.split(","), without(_LABELS, subscripts)
    for term in (*terms, output):
        if wrong := without(term.replace("...", "", 1), _LABELS):
            raise ValueError(f"subscripts {subscripts!r} have a stray {wrong[0]!r}: use letters and '...'")
    if len(terms) != len(ranks):
        raise ValueError(f"subscripts {subscripts!r} are for {len(terms)} operands, not {len(ranks)}")
    unnamed = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    for place, (term, count) in enumerate(zip(terms, unnamed, strict=True)):
        if count < 0 or (count and "..." not in term):
            raise ValueError(f"operands[{place}] has {ranks[place]} dimensions, but the subscripts {term!r}")
    batch = spare[: max(unnamed)]
    if not arrow:
        output = "..." + "".join([letter for letter in LETTERS if inputs.count(letter) == 1])
    for letter in output.replace("...", ""):
        if output.count(letter) > 1 or letter not in inputs:
            fault = "more than once" if letter in inputs else "but no operand has it"
            raise ValueError(f"subscripts {subscripts!r} give the result {letter!r} {fault}")
    if batch and "..." not in output:
        raise ValueError(
            f"subscripts {subscripts!r} need '...' in the result, for the axes that it stands for"
        )
    labels = [term.replace("...", batch[len(batch) - n :]) for term, n in zip(terms, unnamed, strict=True)]
    return labels, output.replace("...", batch)


def from_lists(arguments: Sequence[Any]) -> tuple[str, tuple[Any, ...]]:
    """The subscripts and operands of `einsum(a, [0, 1], b, [1, 2], [0, 2])`."""
    if len(arguments) < 2:
        raise ValueError("einsum needs subscripts and an operand, or an operand and a list of its axes")
    subscripts = ",".join(map(_spelt, arguments[1::2]))
    if len(arguments) % 2:
        subscripts += "->" + _spelt(arguments[-1])
    return subscripts, tuple(arguments[:-1:2])


def _spelt(axes: Any) -> str:
    if not isinstance(axes, Iterable):
        raise TypeError(
            f"subscripts must be a string, or a list of integers after each operand, not {axes!r}"
        )
    numbers = [x if x is ... else as_index("each subscript", x) for x in axes]
    if any(x is not ... and x >= len(LETTERS) for x in numbers):
        raise ValueError(f"each subscript must be less than {len(LETTERS)}, not {numbers}")
    return "".join(["..." if x is ... else LETTERS[x] for x in numbers])


def plain_axes(axes: Any) -> Axes:
    """tensordot's, as Python's integers."""
    if not _is_sequence(axes):
        return as_index("axes", axes)
    if len(sides := [integers(side) for side in axes]) != 2 or len(sides[0]) != len(sides[1]):
        raise ValueError(f"axes must be an integer, or as many axes of a as of b, not {axes!r}")
    return sides[0], sides[1]


def of_tensordot(axes: Axes, left: Shape, right: Shape) -> tuple[list[str], str]:
    """As `parse`, for operands of these shapes."""
    if isinstance(axes, int):
        if axes > min(len(left), len(right)):
            raise ValueError(f"axes is {axes}, but a has the shape {left} and b has {right}")
        axes = tuple(range(-axes, 0)), tuple(range(axes))
    of_a = distinct_axes("a", axes[0], len(left))
    of_b = distinct_axes("b", axes[1], len(right))
    if [left[i] for i in of_a] != [right[i] for i in of_b]:
        raise ValueError(f"a of shape {left} and b of shape {right} disagree on the summed axes, {axes}")
    paired, x = dict(zip(of_b, of_a, strict=True)), _LABELS[: len(left)]
    y = "".join([_LABELS[paired.get(axis, len(left) + axis)] for axis in range(len(right))])
    return [x, y], without(x, y) + without(y, x)


def _is_sequence(x: Any) -> bool:
    return isinstance(x, Iterable) and getattr(x, "ndim", 1) > 0


def integers(axes: Any) -> tuple[int, ...]:
    return tuple([as_index("each of axes", x, None) for x in (axes if _is_sequence(axes) else [axes])])


def distinct_axes(name: str, axes: Sequence[int], rank: int) -> list[int]:
    """Counted from the first."""
    found = [axis % rank for axis in axes if -rank <= axis < rank]
    if len(set(found)) != len(axes):
        raise ValueError(f"axes {tuple(axes)} are not distinct axes of {name}, which has {rank} dimensions")
    return found
